//! The suite that needs a Kubernetes cluster, PostgreSQL and grpcurl. It fails if any is missing.
//! `tests/cluster/run` provides all three; `docs/testing.md` says how to bring your own.

#[path = "../contract/mod.rs"]
mod contract;
#[path = "../support/mod.rs"]
pub mod support;

mod api_faults;
mod buckets;
mod endings;
mod grpcurl;
mod log_faults;
mod pods;
mod proxy;
mod site;
mod starting;
mod teams;
