//! Marshalyard is a gRPC control plane that lets teams share a GPU cluster.
//!
//! `docs/reference/architecture.md` describes the modules. A module may import only from the layers below its own, and
//! `tests/local/layers.rs` checks that.

pub mod api;
pub mod auth;
pub mod cli;
pub mod clock;
pub mod control;
pub mod domain;
pub mod gateway;
pub mod launcher;
pub mod messaging;
pub mod metrics;
pub mod notify;
pub mod plan;
pub mod private_file;
pub mod proto;
pub mod scheduler;
pub mod server;
pub mod store;
pub mod text_file;
pub mod tls_provider;
