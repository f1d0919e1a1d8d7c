//! A task's row to and from its message. A damaged row reads as a failed task, never as an error.

use prost::Message;
use sea_orm::DerivePartialModel;
use uuid::Uuid;

use crate::{
    domain::{
        base::id::TaskId,
        tenancy::{quota::gpus_charged_to_owner, vc::VcId},
    },
    proto::{Reason, Task, TaskSpec, TaskState},
    store::db::entities::task,
};

/// The columns that a `Record` is made of.
#[derive(DerivePartialModel)]
#[sea_orm(entity = "task::Entity")]
pub struct TaskRecordRow {
    seq: i64,
    pub id: Uuid,
    kind: i32,
    vc: i64,
    owner: String,
    state: i32,
    pub version: i64,
    preemptible: bool,
    gpus: i64,
    sweep: Option<Uuid>,
    status: Vec<u8>,
    spec: Vec<u8>,
}

pub struct TaskRecord {
    pub id: TaskId,
    pub task: Task,
    pub seq: i64,
    pub sweep: Option<Uuid>,
    pub vc: VcId,
    /// The GPUs that count towards its owner's quota while it is queued or live.
    pub quota_gpus: u64,
    /// The row is damaged, and its `state` column does not yet say that the task has ended.
    pub is_newly_damaged: bool,
}

impl TaskRecord {
    pub fn account(&self) -> (VcId, String) {
        (self.vc, self.task.owner.clone())
    }

    /// The `charge` column.
    pub fn charged_gpus(&self) -> Option<u64> {
        let state = self.task.state();
        (!state.has_ended()).then_some(if state.counts_towards_user_quota(self.task.reason()) {
            self.quota_gpus
        } else {
            0
        })
    }
}

impl From<TaskRecordRow> for TaskRecord {
    fn from(row: TaskRecordRow) -> Self {
        let (id, sweep) = (row.id.to_string(), row.sweep);
        let (seq, vc, quota_gpus) =
            (row.seq, VcId(row.vc), gpus_charged_to_owner(row.gpus.unsigned_abs(), row.preemptible));
        let spec = TaskSpec::decode(row.spec.as_slice()).ok().filter(|spec| spec.name.is_some());
        let status = Task::decode(row.status.as_slice()).ok().filter(|task| task.id == id && task.state == row.state);
        let (status, spec) = match (status, spec) {
            (Some(status), Some(spec)) if status.state() != TaskState::Unspecified => {
                let mut task = Task { spec: Some(spec), version: row.version, ..status };
                task.set_priority(task.priority);
                return Self { id: TaskId(row.id), task, seq, sweep, vc, quota_gpus, is_newly_damaged: false };
            }
            damaged => damaged,
        };
        let ended = TaskState::try_from(row.state).ok().filter(|state| state.has_ended());
        let task = Task {
            id,
            kind: row.kind,
            name: spec.as_ref().map(|spec| spec.name().to_owned()).unwrap_or_default(),
            owner: row.owner,
            virtual_cluster: spec.as_ref().map(|spec| spec.virtual_cluster().to_owned()).unwrap_or_default(),
            state: ended.unwrap_or(TaskState::Failed).into(),
            reason: Reason::Unreadable.into(),
            message: "Its stored record is damaged. Delete it, and submit it again if it did not finish.".into(),
            spec,
            create_time: status.and_then(|status| status.create_time),
            version: row.version,
            ..Task::default()
        };
        Self { id: TaskId(row.id), task, seq, sweep, vc, quota_gpus, is_newly_damaged: ended.is_none() }
    }
}

/// The `status` column.
pub fn encode_status(task: &mut Task) -> Vec<u8> {
    let spec = task.spec.take();
    let status = task.encode_to_vec();
    task.spec = spec;
    status
}
