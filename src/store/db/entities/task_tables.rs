//! Defines the tables of tasks and sweeps, and of what belongs to them, such as attempts, events and uploaded code.

use sea_orm::entity::prelude::*;

use crate::{
    domain::spec::dependency::DependencyOutcome,
    proto::{CommandState, EventType, Reason, TaskKind, TaskState},
};

/// Tasks of every kind.
pub mod task {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "tasks")]
    pub struct Model {
        /// The number that orders tasks by submission, in lists and in the queue. It is the number of the task's first
        /// event, or for a job of a staged sweep a number that was set aside when the sweep was stored.
        #[sea_orm(primary_key, auto_increment = false)]
        pub seq: i64,
        pub id: Uuid,
        pub kind: TaskKind,
        /// The `VcId` of the task's virtual cluster.
        pub vc: i64,
        pub owner: String,
        pub state: TaskState,
        pub reason: Reason,
        /// A number that grows with every change to the task.
        pub version: i64,
        /// A hash of the owner and their request id.
        pub request_key: Option<Uuid>,
        /// When the task was created, in Unix nanoseconds.
        pub create_nanos: i64,
        pub priority: i32,
        pub preemptible: bool,
        /// The GPUs that the task requests, over all its replicas.
        pub gpus: i64,
        /// Unix milliseconds.
        pub end_time: Option<i64>,
        /// A copy of `end_time`. The copy is cleared once the task's log has expired.
        pub log_end_time: Option<i64>,
        /// The limit on the task's run time, in milliseconds.
        pub max_run_time: Option<i64>,
        /// The GPUs that count towards the owner's quota now. Null once the task has ended.
        #[sea_orm(column_name = "charge")]
        pub charged_gpus: Option<i64>,
        /// While the task backs off after a failure, the earliest time for its next attempt, in Unix milliseconds.
        pub retry_time: Option<i64>,
        /// The size of `status` and `spec` in bytes, so that a list can decide which tasks fit a page before it reads
        /// them.
        pub size: i64,
        /// The task's nearest ancestor that has not been deleted.
        pub parent: Option<Uuid>,
        pub sweep: Option<Uuid>,
        /// How many jobs of the task's sweep may run at once.
        pub max_parallel: Option<i32>,
        /// The id of the code upload that the task uses. Null once the task has ended.
        pub code: Option<String>,
        /// The task's `TaskShape`, which is what the scheduler needs to place the task, as of when the task last joined
        /// the queue.
        pub shape: Vec<u8>,
        /// A hash of the spec as it was sent. Empty without a request id.
        pub request_digest: Vec<u8>,
        /// A `StoredTask`.
        pub status: Vec<u8>,
        /// A `TaskSpec`. Its priority may be out of date, because the priority in effect is in `status`.
        pub spec: Vec<u8>,
        /// The `TaskSpec` as it was sent, with later updates. Null for a task that release 0.1.0 stored.
        pub submitted_spec: Option<Vec<u8>>,
        pub name: String,
        /// The job's parameters in its sweep, as `rows::tasks::parameter_entry` writes each of them.
        pub parameters: String,
        /// When the task first ran, in Unix milliseconds.
        pub start_time: Option<i64>,
        /// How long the task's ended attempts ran, in milliseconds. Null until the task has run.
        pub run_time: Option<i64>,
        /// When the attempt that is running now started, in Unix milliseconds.
        pub running_since: Option<i64>,
        /// For a job that continues another job, the key of the folder that both use.
        pub continued_folder: Option<Uuid>,
    }

    standalone!();
}

/// The replicas of each live attempt that has several. `rows::replicas` explains when a replica has a row.
pub mod replica {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "replicas")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_seq: i64,
        /// The replica's position in its attempt.
        #[sea_orm(primary_key, auto_increment = false)]
        pub position: i32,
        /// A length-prefixed `StoredReplica`.
        pub body: Vec<u8>,
    }

    standalone!();
}

/// The jobs of large sweeps whose tasks have not been created yet, in pages. `tasks::staged_sweeps` explains them.
pub mod staged_page {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "staged_pages")]
    pub struct Model {
        /// The `seq` of the page's first job. The other jobs get the numbers that follow.
        #[sea_orm(primary_key, auto_increment = false)]
        pub first_seq: i64,
        pub sweep: Uuid,
        pub vc: i64,
        pub owner: String,
        pub job_count: i32,
        /// When the sweep was stored, in Unix nanoseconds.
        pub create_nanos: i64,
        /// The `body` of a `SweepPage`.
        pub body: Vec<u8>,
        /// The ids of the tasks and sweeps that the page's jobs name as `parent` or in `after`, as 16 bytes each. It is
        /// null if the jobs name none.
        pub referenced_ids: Option<Vec<u8>>,
    }

    standalone!();
}

/// The labels of tasks. The primary key lets a list find the tasks that have a label, in the order of their `seq`.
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
        /// The `Attempt` when it ended, without its replicas' launch details.
        pub outcome: Option<Vec<u8>>,
        /// The `Attempt` when it was admitted, with its replicas' launch details.
        pub intent: Vec<u8>,
    }

    standalone!();
}

/// The attempts that held GPUs, CPU or memory, and have ended. These rows record usage, and are never deleted.
pub mod usage_span {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "spans")]
    pub struct Model {
        /// The number of the event that ended the attempt.
        #[sea_orm(primary_key, auto_increment = false)]
        pub seq: i64,
        pub vc: i64,
        pub vc_name: String,
        pub owner: String,
        pub gpu_type: String,
        pub preemptible: bool,
        pub gpus: i64,
        /// Unix milliseconds.
        pub start_time: i64,
        /// Unix milliseconds.
        pub end_time: i64,
        pub cpu_millis: i64,
        pub memory_bytes: i64,
        /// The task's labels when the attempt ended, as a JSON object.
        pub labels: String,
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
        /// The `seq` of the event's task. It is indexed in place of `task_id`, so that new tasks' events go to the end
        /// of the index.
        pub task_seq: i64,
        pub task_id: Uuid,
        pub vc: i64,
        pub owner: String,
        pub kind: EventType,
        /// An `Event`.
        pub body: Vec<u8>,
    }

    standalone!();
}

/// The deliveries of the last days, each of which is one notification for one channel.
pub mod delivery {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "deliveries")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: Uuid,
        /// The delivery's number, which orders deliveries by when they were queued.
        pub seq: i64,
        /// The channel's key in the directory.
        pub channel: String,
        /// The channel's `Channel::owner_key`.
        pub channel_owner: String,
        pub is_pending: bool,
        /// Whether the last try has failed.
        pub has_error: bool,
        /// Unix milliseconds.
        pub create_time: i64,
        /// The task or the sweep that the notification is about. Null for a notification about a node.
        pub task_id: Option<Uuid>,
        /// The virtual cluster of `task_id`.
        pub task_vc: i64,
        /// A `Delivery`.
        pub status: Vec<u8>,
        /// A `Notification`. Empty once the delivery is over.
        pub notification: Vec<u8>,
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
        pub state: CommandState,
        pub request_id: Option<String>,
        /// A `JobCommand`.
        pub body: Vec<u8>,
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

/// Sweeps, which are sets of jobs submitted together. A sweep's counts still include the jobs that have been deleted. A
/// sweep's row is deleted with the last of its jobs.
pub mod sweep {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "sweeps")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: Uuid,
        pub vc: i64,
        pub owner: String,
        /// A hash of the owner and their request id.
        pub request_key: Option<Uuid>,
        /// Unix milliseconds.
        pub create_time: i64,
        /// The sweep's jobs, and no other tasks, have a `seq` from `first_seq` to `last_seq`.
        pub first_seq: i64,
        pub last_seq: i64,
        /// How many of the sweep's jobs may run at once, or 0 for no limit.
        pub max_parallel: i32,
        /// How many jobs the sweep was submitted with.
        pub count: i32,
        pub succeeded: i32,
        pub failed: i32,
        pub killed: i32,
        pub deleted: i32,
        /// A hash of the request as it was sent.
        pub request_digest: Vec<u8>,
        /// Empty for a sweep that release 0.1.0 stored.
        pub name: String,
        /// How many of the `killed` jobs were stopped early by the sweep's search.
        pub stopped_early: i32,
        /// If the sweep reruns failed jobs, the sweep that first ran them.
        pub rerun_of: Option<Uuid>,
    }
    standalone!();
}

/// The entries of jobs' `after` lists whose outcomes have not been applied to those jobs yet.
pub mod pending_dependency {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "waits")]
    pub struct Model {
        /// The id of the job or sweep that is waited for.
        #[sea_orm(primary_key, auto_increment = false)]
        pub awaited: Uuid,
        /// The id of the job that waits.
        #[sea_orm(primary_key, auto_increment = false)]
        pub waiter: Uuid,
        /// Whether the waiter accepts any way of ending, and not only success.
        pub any_end: bool,
        /// How the awaited job or sweep ended, or null while that is undecided. The outcome is set in the same commit
        /// that decides it.
        #[sea_orm(column_name = "fate")]
        pub outcome: Option<DependencyOutcome>,
    }
    standalone!();
}

/// Uploaded archives of code. Their bytes are in `code_chunk`.
pub mod code_upload {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "uploads")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: Uuid,
        pub owner: String,
        /// The id by which specs name the upload.
        pub code: String,
        pub size: i64,
        /// False while the upload's chunks are being written or removed.
        #[sea_orm(column_name = "whole")]
        pub is_complete: bool,
        /// When the upload was last asked for or found to be in use, in Unix milliseconds.
        pub use_time: i64,
    }
    standalone!();
}
