//! Holds the commands that reach into a task's processes, files, ports and endpoints.

pub(crate) mod copy;
pub(crate) mod detached_commands;
pub(crate) mod endpoints;
pub(crate) mod exec;
pub(crate) mod list_files;
pub(crate) mod port_forward;
