//! These modules let the installation survive the loss of a server or of the database: leader election, notifications
//! between servers, backup and restore.

pub(in crate::store) mod backup;
pub(in crate::store) mod leader_election;
pub(in crate::store) mod notification_relay;
pub(in crate::store) mod restore;
