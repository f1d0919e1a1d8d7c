//! Defines the tables about the installation as a whole: its counters, its leader, its directory, its audit log and its
//! browser sessions.

use sea_orm::entity::prelude::*;

/// The installation's identity and counters, in a single row. The lock on this row is the store's write lock: every
/// transaction that adds events takes it first, so events are numbered in the order of their commits.
pub mod installation {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "installation")]
    pub struct Model {
        /// Always 1, because the table has a single row.
        #[sea_orm(primary_key, auto_increment = false)]
        pub row: i32,
        /// Tells this installation's pods and processes from those of other installations.
        pub id: Uuid,
        /// The number of the newest event.
        pub last_event: i64,
        /// The number up to which events may have expired.
        pub pruned_event: i64,
        /// The number of the newest audit record.
        pub last_record: i64,
        /// The number of the newest edit of the directory.
        pub revision: i64,
        /// The key from which `InstallationKeys` derives its secrets.
        pub secret_key: Vec<u8>,
        /// Whether `yard backup` made this database, and no server has started on it yet.
        pub is_backup: bool,
        /// When a server last found that the database had been restored, in Unix milliseconds.
        pub restore_time: Option<i64>,
        /// The number of the restored backup's last event. It is cleared once each of the backup's unfinished tasks has
        /// been adopted (allowed to run on) or paused.
        pub last_backup_event: Option<i64>,
        /// The latest `create_nanos` of any task.
        pub latest_create_nanos: i64,
        /// The largest amount by which a task's `create_nanos` is earlier than that of a task submitted before it. This
        /// happens when servers' clocks differ.
        pub clock_lag_nanos: i64,
        /// The number up to which events have been turned into deliveries.
        pub notified_event: i64,
        /// When the newest quarantine that has been turned into deliveries began, in Unix nanoseconds.
        pub notified_quarantine_nanos: i64,
        /// The number of the newest delivery.
        pub last_delivery: i64,
        /// The number up to which audit records have expired.
        pub last_expired_record: i64,
    }

    standalone!();
}

/// The newest term (a numbered period in which one server leads), and that term's leader. The table has one row on
/// PostgreSQL, once a server has led. A leader's transactions hold a shared lock on the row, so that no new term can
/// begin while they are open.
pub mod leadership {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "leadership")]
    pub struct Model {
        /// Always 1, because the table has a single row.
        #[sea_orm(primary_key, auto_increment = false)]
        pub row: i32,
        pub term: i64,
        pub server: i32,
    }

    standalone!();
}

/// The entries of the directory: users, groups, tokens, virtual clusters and the like. A deleted entry keeps its row,
/// with no body, so that every server's cache learns of the deletion.
pub mod directory_entry {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "directory")]
    pub struct Model {
        /// The name of the protobuf message type in `body`.
        #[sea_orm(primary_key, auto_increment = false)]
        pub kind: String,
        #[sea_orm(primary_key, auto_increment = false)]
        pub key: String,
        /// The number of the edit that last changed the entry.
        pub revision: i64,
        pub body: Option<Vec<u8>>,
    }

    standalone!();
}

/// The audit log.
pub mod audit_record {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "audit")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub seq: i64,
        pub vc: Option<i64>,
        pub user_name: String,
        /// An `AuditRecord`.
        pub body: Vec<u8>,
    }

    standalone!();
}

/// Browser sessions, each of which gives access to one endpoint of a task through the gateway. A session starts as a
/// link that works once, and then becomes a cookie.
pub mod browser_session {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "passes")]
    pub struct Model {
        /// The hash of the link's or the cookie's secret.
        #[sea_orm(primary_key, auto_increment = false)]
        pub hash: String,
        pub task_id: Uuid,
        pub endpoint: String,
        pub user_name: String,
        pub token_id: String,
        pub is_link: bool,
        /// Unix milliseconds.
        pub expire_time: i64,
    }

    standalone!();
}
