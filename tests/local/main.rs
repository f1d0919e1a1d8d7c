//! This test suite needs nothing installed: it runs the real server on SQLite, with tasks as local processes.

#[path = "../contract/mod.rs"]
mod contract;
#[path = "../support/mod.rs"]
pub mod support;

mod access;
mod api;
mod backup;
mod channels;
mod cli;
mod confinement;
mod dashboard_sessions;
mod docs;
// This module is here only to be linted. A test compiles it by itself.
mod fake_nvml;
mod finding_tasks;
mod gateway;
mod gpu_usage;
mod grpc_web;
mod healing;
mod hostile_input;
mod identity;
mod idle;
mod import_cycles;
mod launcher;
mod layers;
mod matrix;
mod mock_endpoint;
mod overload;
mod queue;
mod reading_logs;
mod reference;
mod removed_users;
mod reruns;
mod scheduler;
mod serve;
mod site;
mod stalled_readers;
mod streams;
mod team_commands;
mod team_isolation;
mod teams;
mod telemetry;
mod tls;
mod uploads_and_sweeps;
mod wrong_results;
