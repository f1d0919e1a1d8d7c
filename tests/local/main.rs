//! The suite that needs nothing installed: the real server on SQLite, running local processes.

#[path = "../contract/mod.rs"]
mod contract;
#[path = "../support/mod.rs"]
pub mod support;

mod access;
mod api;
mod backup;
mod cli;
mod confinement;
mod docs;
mod layers;
mod gateway;
mod hostile;
mod identity;
mod idle;
mod launcher;
mod matrix;
mod mock;
mod overload;
mod queue;
mod reference;
mod removed_users;
mod research;
mod scheduler;
mod secrecy;
mod serve;
mod site;
mod stalled_readers;
mod streams;
mod team_commands;
mod teams;
mod telemetry;
mod tls;
mod web;
mod wrong_results;
