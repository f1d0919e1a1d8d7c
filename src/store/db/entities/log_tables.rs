//! These tables have a SQLite file or PostgreSQL connections of their own, so that their size slows no call.

use super::*;
use crate::domain::artifacts::report::Reduction;

/// What a chunk of a log holds.
#[derive(Debug, Clone, Copy, PartialEq, EnumIter, DeriveActiveEnum)]
#[sea_orm(rs_type = "i32", db_type = "Integer")]
pub enum LogChunkKind {
    Output = 0,
    /// A note that some output is missing, because the launcher could not get it or the server's disk was full.
    Gap = 1,
    /// Stands where output was dropped for the size limit. Each replica of an attempt has at most one.
    Dropped = 2,
    /// A note that is all that is left of a replica's output once the log has expired.
    Expired = 3,
}

/// The pieces of a task's log, in one order across attempts and replicas.
pub mod log_chunk {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
    #[sea_orm(table_name = "log_chunks")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub task_id: Uuid,
        /// The bytes of the task's log up to the end of this chunk, dropped ones included. It is the cursor.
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
        /// A `LogText`, compressed with zstd.
        pub body: Vec<u8>,
    }

    standalone!();
}

/// How far each replica's output has been stored. The row commits with the chunks, so no output is stored twice.
pub mod log_source {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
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
        /// The end of the stored output, if it may be the beginning of a report.
        pub pending: Vec<u8>,
    }

    standalone!();
}

/// How far each replica has reported its metrics.
///
/// Two kinds of row have no replica. The row of attempt 0 is the lock that writers of the task's reports take first.
/// The row of any other attempt holds the step of the checkpoint that the attempt resumed from, or -1.
pub mod replica_progress {
    use super::*;

    #[derive(Clone, Debug, DeriveEntityModel)]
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
        pub refused_count: i64,
        pub last_refusal: String,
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
        pub reduction: Reduction,
        pub points: i64,
    }
    standalone!();
}

/// The value of each metric at each step, reduced over the replicas as their reports arrive.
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
        pub weight: f64,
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
        pub reported: bool,
        pub from_state_file: bool,
        pub attempt: i32,
        pub step: Option<i64>,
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
