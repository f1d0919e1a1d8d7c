//! These modules let the installation survive the loss of a server or of the database: leader election, notifications
//! between servers, backup and restore, and the move from SQLite to PostgreSQL.

pub(in crate::store) mod backup;
pub(in crate::store) mod copy_to_postgres;
pub(in crate::store) mod leader_election;
pub(in crate::store) mod notification_relay;
pub(in crate::store) mod restore;
