//! What must hold whichever launcher and database are used. Each suite runs these with its own `Site`.
//! A name that starts like `l4_` is a row of the table of failures in `docs/reference/testing.md`.

mod checkpoints;
mod code;
mod commands;
mod family;
mod folders;
mod formats;
mod jobs;
mod limits;
mod logs;
mod metrics;
mod operations;
pub mod recovery;
mod replicas;
mod restore;
mod scripts;
mod sessions;
mod stopping;
mod store;
mod store_logs;
mod sweeps;
pub mod walkthrough;
