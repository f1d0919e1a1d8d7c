//! The tables. Blobs are protobuf messages; columns repeat what queries filter and sort by.

use sea_orm::entity::prelude::*;

/// What SeaORM asks of an entity that has no relations and no hooks.
macro_rules! standalone {
    () => {
        #[derive(Copy, Clone, Debug, EnumIter, DeriveRelation)]
        pub enum Relation {}

        impl ActiveModelBehavior for ActiveModel {}
    };
}

mod log_tables;
pub use log_tables::*;

/// One row. Every write locks it first, so events are numbered in the order of their commits.
pub mod installation {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "installation")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub row: i32,
        /// Tells our pods and processes from those of other servers.
        pub id: Uuid,
        pub last_event: i64,
        /// How far the expiry of events has come.
        pub pruned_event: i64,
        /// Of the audit log.
        pub last_record: i64,
        /// Of the directory.
        pub revision: i64,
        /// See `Keys`.
        pub secret_key: Vec<u8>,
        /// Whether `yard backup` made this database, and no server has started on it yet.
        pub is_backup: bool,
        /// Unix milliseconds: when a server last found that the database had been restored.
        pub restore_time: Option<i64>,
        /// The last event of the restored backup, until its unfinished tasks have been adopted or paused.
        pub last_backup_event: Option<i64>,
        /// The latest `create_nanos` of any task.
        pub latest_create_nanos: i64,
        /// The most by which a task's `create_nanos` lies before that of an older task, as servers' clocks differ.
        pub clock_lag_nanos: i64,
    }

    standalone!();
}

/// On PostgreSQL, one row once a server has led. A leader's transactions share its lock.
pub mod leadership {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "leadership")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub row: i32,
        pub term: i64,
        pub server: i32,
    }

    standalone!();
}

/// The entries of the directory. One that is deleted keeps its row, so that every copy learns of that.
pub mod directory_entry {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "directory")]
    pub struct Model {
        /// The name of the message in `body`.
        #[sea_orm(primary_key, auto_increment = false)]
        pub kind: String,
        #[sea_orm(primary_key, auto_increment = false)]
        pub key: String,
        /// The edit that last changed it.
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

/// Tasks of every kind.
pub mod task {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "tasks")]
    pub struct Model {
        /// The number of its first event: its place in lists and in the queue.
        #[sea_orm(primary_key, auto_increment = false)]
        pub seq: i64,
        pub id: Uuid,
        pub kind: i32,
        /// The uid of its virtual cluster.
        pub vc: i64,
        pub owner: String,
        pub state: i32,
        pub reason: i32,
        pub version: i64,
        /// A hash of its owner and their request id.
        pub request_key: Option<Uuid>,
        /// Since 1970.
        pub create_nanos: i64,
        pub priority: i32,
        pub preemptible: bool,
        pub gpus: i64,
        /// Unix milliseconds.
        pub end_time: Option<i64>,
        /// The same, until its log has expired.
        pub log_end_time: Option<i64>,
        /// Milliseconds.
        pub max_run_time: Option<i64>,
        /// The GPUs that count towards its owner's quota now. Null once it has ended.
        pub charge: Option<i64>,
        /// Unix milliseconds.
        pub retry_time: Option<i64>,
        /// The bytes of `status` and `spec`, so that a page can be cut before it is read.
        pub size: i64,
        /// Its nearest ancestor that is not deleted.
        pub parent: Option<Uuid>,
        pub sweep: Option<Uuid>,
        pub max_parallel: Option<i32>,
        /// The upload that it uses. Null once it has ended.
        pub code: Option<String>,
        /// Its `Shape` when it last joined the queue.
        pub shape: Vec<u8>,
        /// A hash of the spec as it was sent. Empty without a request id.
        pub request_digest: Vec<u8>,
        /// A `Task` with its latest attempt, but without spec and definitions.
        pub status: Vec<u8>,
        /// A `TaskSpec`. It never changes, so its priority is the first.
        pub spec: Vec<u8>,
        /// The `TaskSpec` as it was sent. Null for a task that release 0.1.0 stored.
        pub submitted_spec: Option<Vec<u8>>,
    }

    standalone!();
}

/// The labels of tasks, ordered for lists.
pub mod label {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "labels")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub key: String,
        #[sea_orm(primary_key, auto_increment = false)]
        pub value: String,
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_seq: i64,
        pub vc: i64,
        pub owner: String,
    }

    standalone!();
}

/// Every attempt of a task.
pub mod attempt {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "attempts")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub number: i32,
        /// The `Attempt` when it ended, without definitions.
        pub outcome: Option<Vec<u8>>,
        /// The `Attempt` when it was admitted, with definitions.
        pub intent: Vec<u8>,
    }

    standalone!();
}

/// The attempts that held GPUs and have ended. Nothing deletes them.
pub mod gpu_usage_span {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "spans")]
    pub struct Model {
        /// The number of the event that ended it.
        #[sea_orm(primary_key, auto_increment = false)]
        pub seq: i64,
        pub vc: i64,
        pub vc_name: String,
        pub owner: String,
        pub gpu_type: String,
        pub preemptible: bool,
        pub gpus: i64,
        /// These two are Unix milliseconds.
        pub start_time: i64,
        pub end_time: i64,
    }

    standalone!();
}

/// The event log.
pub mod event {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "events")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub seq: i64,
        /// The index is of this, since new tasks' events then go to its end.
        pub task_seq: i64,
        pub task_id: Uuid,
        pub vc: i64,
        pub owner: String,
        /// An `EventType`.
        pub kind: i32,
        /// An `Event`.
        pub body: Vec<u8>,
    }

    standalone!();
}

/// The commands that were added to jobs.
pub mod job_command {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "commands")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub number: i32,
        /// A `CommandState`.
        pub state: i32,
        pub request_id: Option<String>,
        /// A `JobCommand`.
        pub body: Vec<u8>,
    }

    standalone!();
}

/// The gateway's links and cookies.
pub mod browser_session {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "passes")]
    pub struct Model {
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

/// Deleted tasks whose logs and folders may still exist.
pub mod deleted_task {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "deleted_tasks")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: Uuid,
    }

    standalone!();
}

/// The counts outlast the jobs. The row goes with the last of them.
pub mod sweep {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "sweeps")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: Uuid,
        pub vc: i64,
        pub owner: String,
        /// As a task's.
        pub request_key: Option<Uuid>,
        /// Unix milliseconds.
        pub create_time: i64,
        /// Its jobs, and no other tasks, have a `seq` from the one to the other.
        pub first_seq: i64,
        pub last_seq: i64,
        pub max_parallel: i32,
        pub count: i32,
        pub succeeded: i32,
        pub failed: i32,
        pub killed: i32,
        pub deleted: i32,
        pub request_digest: Vec<u8>,
    }
    standalone!();
}

/// The entries of `after` that their jobs have not been told of.
pub mod pending_dependency {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "waits")]
    pub struct Model {
        /// A job or a sweep.
        #[sea_orm(primary_key, auto_increment = false)]
        pub awaited: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub waiter: Uuid,
        pub any_end: bool,
        /// A `Fate`. It commits with the end that it tells of.
        pub fate: Option<i32>,
    }
    standalone!();
}

/// Uploaded code.
pub mod code_upload {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "uploads")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: Uuid,
        pub owner: String,
        /// What specs call it.
        pub code: String,
        pub size: i64,
        /// False while its chunks are being written or removed.
        pub whole: bool,
        /// Unix milliseconds: when it was last asked for, or found to be in use.
        pub use_time: i64,
    }
    standalone!();
}
