//! Defines the tables of the log database: logs, uploaded code, and the reports in which jobs send their metrics and
//! checkpoints.
//!
//! These tables have a SQLite file or PostgreSQL connections of their own, so that their size does not slow other
//! calls.

use sea_orm::entity::prelude::*;

use crate::domain::artifacts::report::Reduction;

/// What a chunk of a log holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, EnumIter, DeriveActiveEnum)]
#[sea_orm(rs_type = "i32", db_type = "Integer")]
pub enum LogChunkKind {
    #[default]
    Output = 0,
    /// A note that some output is missing, because the launcher could not get it or the server's disk was full.
    Gap = 1,
    /// Marks where output was dropped because the log passed its size limit. Each replica of an attempt has at most one
    /// such marker.
    Dropped = 2,
    /// A note that replaces a replica's output once the log has expired.
    Expired = 3,
}

/// The pieces of a task's log, in one order across attempts and replicas.
pub mod log_chunk {
    use super::*;

    #[derive(Clone, Debug, Default, DeriveEntityModel)]
    #[sea_orm(table_name = "log_chunks")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        /// The bytes of the task's log up to the end of this chunk, including dropped bytes. Readers use this offset as
        /// their cursor.
        #[sea_orm(primary_key, auto_increment = false)]
        pub end_offset: i64,
        pub attempt: i32,
        pub replica: String,
        pub kind: LogChunkKind,
        /// The bytes of text in the chunk. For a `Dropped` chunk, the bytes that were dropped.
        pub size: i64,
        /// The number of line feeds in the chunk.
        pub lines: i64,
        /// When the last of the chunk's text was written, in Unix milliseconds.
        pub last_time: i64,
        /// A `LogText`, compressed with zstd. It is empty once those bytes have moved to the bucket.
        pub body: Vec<u8>,
        /// The `log_object` that holds the body, once the body has moved to the bucket.
        pub object_id: Option<Uuid>,
        /// Where the body starts and ends in that object, in bytes.
        pub object_start: i32,
        pub object_end: i32,
    }

    standalone!();
}

/// The objects that this installation has written, or has begun to write, to the bucket for logs.
pub mod log_object {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "log_objects")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: Uuid,
        /// Whether the leader must check that a chunk still refers to this object, and delete the object otherwise.
        pub may_be_unused: bool,
    }

    standalone!();
}

/// How far each replica's output has been stored. The row commits with the chunks, so no output is stored twice.
pub mod log_source {
    use super::*;

    #[derive(Clone, Debug, Default, DeriveEntityModel)]
    #[sea_orm(table_name = "log_sources")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub attempt: i32,
        #[sea_orm(primary_key, auto_increment = false)]
        pub replica: String,
        /// Whether all of the replica's output has been stored.
        pub complete: bool,
        /// Where collection resumes, in a form that only the launcher can read.
        pub position: Vec<u8>,
        /// The last bytes of the stored output, if they may be the beginning of a report that the next output
        /// completes.
        pub pending: Vec<u8>,
        /// When the replica last wrote output, in Unix milliseconds.
        pub output_time: Option<i64>,
        /// Whether the bodies of all the replica's chunks have moved to the bucket.
        pub is_in_bucket: bool,
    }

    standalone!();
}

/// How far each replica has reported its metrics.
///
/// A row with an empty `replica` has another purpose. For attempt 0, the row is a lock, which every writer of the
/// task's reports takes first. For any other attempt, its `step` is the step of the checkpoint that the attempt resumed
/// from, or -1 if that step is unknown or there was no checkpoint.
pub mod replica_progress {
    use super::*;

    #[derive(Clone, Debug, Default, DeriveEntityModel)]
    #[sea_orm(table_name = "reporters")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub attempt: i32,
        #[sea_orm(primary_key, auto_increment = false)]
        pub replica: String,
        /// The highest step that the replica has reported.
        pub step: i64,
        /// One line for each metric: `NAME<tab>LAST_STEP`, or only `NAME` if its last step equals the `step` column.
        pub names: String,
        /// When the server last received a new step from the replica, in Unix milliseconds.
        pub step_time: Option<i64>,
    }
    standalone!();
}

/// A summary of a job's reports. A job has a row only once a column differs from its default.
pub mod report_status {
    use super::*;

    #[derive(Clone, Debug, Default, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "report_status")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        /// Whether the job's metrics count their steps differently, such as one by batch and another by epoch.
        pub has_several_step_counts: bool,
        /// How many of the job's reports were refused.
        pub refused_count: i64,
        /// The reason for the most recent refusal.
        pub last_refusal: String,
        /// Whether the job started with a copy of the reports of a job that it continues.
        pub has_copied_reports: bool,
    }

    standalone!();
}

/// The result of each trial of a search at each rung, which is a step at which the trials are compared.
pub mod rung_result {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "rung_results")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub step: i64,
        /// The sweep whose trials are compared. For a rerun of a failed trial, it is the sweep that first ran the
        /// trial.
        pub sweep_id: Uuid,
        /// The value of the search's metric. Null for NaN, which SQLite cannot hold.
        pub value: Option<f64>,
        /// How many trials had a better value when this trial reached the rung.
        pub better_trials: i64,
        /// How many trials had reached the rung then, including this trial.
        pub compared_trials: i64,
    }

    standalone!();
}

/// One row for each metric of a job.
pub mod metric_series {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "series")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub name: String,
        /// How the replicas' values for one step are combined, such as by their mean.
        pub reduction: Reduction,
        /// How many `metric_point` rows the metric has.
        pub points: i64,
    }
    standalone!();
}

/// The value of each metric at each step, combined over the replicas as their reports arrive.
pub mod metric_point {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "points")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub name: String,
        #[sea_orm(primary_key, auto_increment = false)]
        pub step: i64,
        pub attempt: i32,
        /// Null for NaN, which SQLite cannot hold.
        pub value: Option<f64>,
        /// The sum of the weights of the combined values. A value's weight is the `batches` of its report.
        pub weight: f64,
        /// How many replicas' values have been combined.
        pub replicas: i32,
        /// Unix milliseconds.
        pub time: i64,
    }
    standalone!();
}

/// A job's list of checkpoints.
pub mod checkpoint {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "checkpoints")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub path: String,
        /// False if the checkpoint was only found in the job's `checkpoint_dir`.
        pub reported: bool,
        /// Whether only TensorFlow's state file has named the checkpoint.
        pub from_state_file: bool,
        pub attempt: i32,
        pub step: Option<i64>,
        /// Unix milliseconds.
        pub time: i64,
    }
    standalone!();
}

/// What each running replica used at the latest round of measurements.
pub mod replica_usage {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "replica_usage")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub attempt: i32,
        #[sea_orm(primary_key, auto_increment = false)]
        pub replica: String,
        pub vc: i64,
        pub owner: String,
        pub node: String,
        /// When the measurement becomes too old to show, in Unix milliseconds.
        pub expire_time: i64,
        /// A `MeasuredUsage`.
        pub body: Vec<u8>,
    }
    standalone!();
}

/// How busy each user's GPUs were in each hour. These rows are never deleted.
pub mod gpu_utilization {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "gpu_utilization")]
    pub struct Model {
        /// Hours since the Unix epoch.
        #[sea_orm(primary_key, auto_increment = false)]
        pub hour: i64,
        #[sea_orm(primary_key, auto_increment = false)]
        pub vc: i64,
        #[sea_orm(primary_key, auto_increment = false)]
        pub owner: String,
        #[sea_orm(primary_key, auto_increment = false)]
        pub gpu_type: String,
        /// GPUs times the milliseconds for which they were measured.
        pub measured_millis: i64,
        /// `measured_millis` times the mean utilization.
        pub busy_millis: i64,
    }
    standalone!();
}

/// When each user last made a call.
pub mod last_seen {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "last_seen")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub user_name: String,
        /// Unix milliseconds.
        pub time: i64,
    }
    standalone!();
}

/// The pieces of the archives that `code_upload` lists.
pub mod code_chunk {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "code_chunks")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub upload: Uuid,
        #[sea_orm(primary_key, auto_increment = false)]
        pub number: i32,
        pub body: Vec<u8>,
    }
    standalone!();
}
