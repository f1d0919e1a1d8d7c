//! Reads what the user gives to a command: spec files, settings files, arguments and secrets.

pub(crate) mod confirmation;
pub(crate) mod draft;
pub(crate) mod message_reader;
pub(crate) mod replica_args;
pub(crate) mod secret_input;
pub(crate) mod task_filter;
pub(crate) mod time_flag;
