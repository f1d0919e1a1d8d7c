//! Converts between a task's row and its `Task` message. A damaged row reads as a failed task, never as an error.

use prost::Message;
use sea_orm::{EntityTrait, QueryFilter, QuerySelect, sea_query::Expr};
use uuid::Uuid;

use super::task_status::{EncodedStatus, ReplicaStorage};
use crate::{
    domain::{
        Result,
        base::id::{TaskId, VcId},
        tenancy::quota::gpus_charged_to_owner,
    },
    proto::{Reason, Task, TaskKind, TaskSpec, TaskState},
    store::db::{entities::task, row_source::RowSource},
};

/// The columns that a `TaskRecord` is made from.
pub struct TaskRecordRow {
    pub seq: i64,
    pub id: Uuid,
    kind: TaskKind,
    vc: i64,
    owner: String,
    state: TaskState,
    pub version: i64,
    preemptible: bool,
    gpus: i64,
    sweep: Option<Uuid>,
    spec: Vec<u8>,
    status: EncodedStatus,
}

impl TaskRecordRow {
    /// Reads the rows of the tasks that meet `condition`.
    pub async fn load(source: &impl RowSource, condition: Expr) -> Result<Vec<Self>> {
        use task::Column::{Gpus, Id, Kind, Owner, Preemptible, Seq, Spec, State, Sweep, Vc, Version};
        let columns = [Seq, Id, Kind, Vc, Owner, State, Version, Preemptible, Gpus, Sweep, Spec];
        let query = task::Entity::find().select_only().columns(columns).filter(condition);
        let rows = source.rows(EncodedStatus::select(query, source.backend()), |row| {
            Ok(Self {
                seq: row.column()?,
                id: row.column()?,
                kind: row.column()?,
                vc: row.column()?,
                owner: row.column()?,
                state: row.column()?,
                version: row.column()?,
                preemptible: row.column()?,
                gpus: row.column()?,
                sweep: row.column()?,
                spec: row.column()?,
                status: EncodedStatus::read(row)?,
            })
        });
        rows.await
    }

    pub fn replica_storage(&self) -> ReplicaStorage {
        self.status.replica_storage()
    }
}

/// A decoded task, with the columns of its row that the `Task` message does not carry.
pub struct TaskRecord {
    pub id: TaskId,
    pub task: Task,
    /// The task's number in the order of submission. It is the primary key of the task's row.
    pub seq: i64,
    /// The sweep (a set of jobs submitted together) that the task belongs to, if any.
    pub sweep: Option<Uuid>,
    pub vc: VcId,
    /// The GPUs that count towards the owner's quota while the task is queued, starting, running or stopping.
    pub quota_gpus: u64,
    /// Whether the row is damaged and its `state` column does not yet say that the task has ended.
    pub is_newly_damaged: bool,
}

impl TaskRecord {
    /// Returns the virtual cluster and the owner, by which per-user limits are counted.
    pub fn account(&self) -> (VcId, String) {
        (self.vc, self.task.owner.clone())
    }

    /// Returns the value of the `charge` column: the GPUs that count towards the owner's quota now, or `None` once the
    /// task has ended.
    pub fn charged_gpus(&self) -> Option<u64> {
        self.task.gpus_charged_now(self.quota_gpus)
    }
}

impl From<TaskRecordRow> for TaskRecord {
    fn from(row: TaskRecordRow) -> Self {
        let id = row.id.to_string();
        let sweep = row.sweep;
        let seq = row.seq;
        let vc = VcId(row.vc);
        let quota_gpus = gpus_charged_to_owner(row.gpus.unsigned_abs(), row.preemptible);

        // Damaged bytes may still decode, so the spec must also have a name, and the status must match the row's id and
        // state.
        let spec = TaskSpec::decode(row.spec.as_slice()).ok().filter(|spec| spec.name.is_some());
        let status = row.status.decode().filter(|task| task.id == id && task.state() == row.state);
        let (status, spec) = match (status, spec) {
            (Some(status), Some(spec)) if status.state() != TaskState::Unspecified => {
                let mut task = Task { spec: Some(spec.into()), version: row.version, ..status };
                task.set_priority(task.priority);
                return Self { id: TaskId(row.id), task, seq, sweep, vc, quota_gpus, is_newly_damaged: false };
            }
            damaged => damaged,
        };

        let end_state = Some(row.state).filter(|state| state.has_ended());
        let task = Task {
            id,
            kind: row.kind.into(),
            name: spec.as_ref().map(|spec| spec.name().to_owned()).unwrap_or_default(),
            owner: row.owner,
            virtual_cluster: spec.as_ref().map(|spec| spec.virtual_cluster().to_owned()).unwrap_or_default(),
            state: end_state.unwrap_or(TaskState::Failed).into(),
            reason: Reason::Unreadable.into(),
            message: "The task's stored record is damaged. Delete the task, and submit it again if it did not finish."
                .into(),
            spec: spec.map(Box::new),
            create_time: status.and_then(|status| status.create_time),
            version: row.version,
            ..Task::default()
        };
        Self { id: TaskId(row.id), task, seq, sweep, vc, quota_gpus, is_newly_damaged: end_state.is_none() }
    }
}
