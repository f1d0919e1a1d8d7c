//! These tests check what must hold with either database, and with either launcher. The launcher is the component that
//! runs tasks, as local processes or as pods.
//!
//! Both suites include this module, and each supplies its own `crate::site::Site`, which owns the server under test.
//! The server uses SQLite and local processes in `tests/local`, and PostgreSQL and pods in `tests/cluster`.
//! A test in which the launcher has no part creates its site `without_pods`, and gets local processes in both suites.

mod audit_log;
mod charge_back;
mod checkpoints;
mod child_tasks;
mod code;
mod commands;
mod continuations;
mod folders;
mod formats;
mod inputs;
mod inspection;
mod jobs;
mod limits;
mod logs;
mod metrics;
mod names;
mod notifications;
mod offboarding;
mod operations;
pub mod recovery;
mod replicas;
mod restore;
mod scripts;
mod searches;
mod sessions;
mod setup;
mod setup_files;
mod stopping;
mod store;
mod store_logs;
mod sweep_operations;
mod sweeps;
pub mod walkthrough;
