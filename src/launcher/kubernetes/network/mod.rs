//! Manages the Services and NetworkPolicies through which peers and users reach a task's pods.

pub(crate) mod exposed_services;
pub(crate) mod network_policies;
pub(crate) mod peer_service;
