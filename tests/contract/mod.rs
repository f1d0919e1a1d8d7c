//! These tests check what must hold whichever launcher and database are used.
//!
//! Both suites include this module, and each supplies its own `crate::site::Site`, which owns the server under test. In
//! `tests/local` that is SQLite with local processes, and in `tests/cluster` it is PostgreSQL with pods.

mod checkpoints;
mod child_tasks;
mod code;
mod commands;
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
