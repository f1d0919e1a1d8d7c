//! Surviving the loss of a server or of the database: leader election, notifications between servers, backup and restore.

pub(crate) mod backup;
pub(crate) mod leader_election;
pub(crate) mod notification_relay;
pub(crate) mod restore;
