//! Holds the gRPC services, one file for each. `crate::api` has the steps that several services share.

pub(crate) mod acl;
pub(crate) mod cluster;
pub(crate) mod identity;
pub(crate) mod jobs;
pub(crate) mod notebooks;
pub(crate) mod notifications;
pub(crate) mod setup;
pub(crate) mod shells;
pub(super) mod sign_in;
pub(crate) mod tasks;
pub(crate) mod templates;
pub(crate) mod tensorboards;
