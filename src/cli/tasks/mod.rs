//! Holds the commands that show, follow and manage submitted tasks and sweeps.

pub(crate) mod events;
pub(crate) mod explain;
mod health;
pub(crate) mod inspect;
pub(crate) mod kill;
pub(crate) mod list;
pub(crate) mod logs;
pub(crate) mod manage;
pub(crate) mod priority;
mod search_metric;
pub(crate) mod sweep;
mod sweep_actions;
pub(crate) mod task_action;
pub(crate) mod update;
