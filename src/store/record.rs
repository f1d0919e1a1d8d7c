//! A task's row to and from its message. A damaged row reads as a failed task, never as an error.

use prost::Message;

use super::entities::task;
use crate::proto::{Reason, Task, TaskSpec, TaskState};

pub struct Record {
    pub task: Task,
    pub seq: i64,
    /// The row is damaged, and its `state` column does not yet say that the task has ended.
    pub newly_damaged: bool,
}

impl From<task::Model> for Record {
    fn from(row: task::Model) -> Self {
        let id = row.id.to_string();
        let spec = TaskSpec::decode(row.spec.as_slice()).ok().filter(|spec| spec.name.is_some());
        let status = Task::decode(row.status.as_slice()).ok().filter(|task| task.id == id && task.state == row.state);
        let (status, spec) = match (status, spec) {
            (Some(status), Some(spec)) if status.state() != TaskState::Unspecified => {
                let task = Task { spec: Some(spec), version: row.version, ..status };
                return Self { task, seq: row.seq, newly_damaged: false };
            }
            damaged => damaged,
        };
        let ended = TaskState::try_from(row.state).ok().filter(|state| state.has_ended());
        let task = Task {
            id,
            kind: row.kind,
            name: spec.as_ref().map(|spec| spec.name().to_owned()).unwrap_or_default(),
            owner: row.owner,
            state: ended.unwrap_or(TaskState::Failed).into(),
            reason: Reason::Unreadable.into(),
            message: "Its stored record is damaged. Delete it, and submit it again if it did not finish.".into(),
            spec,
            create_time: status.and_then(|status| status.create_time),
            version: row.version,
            ..Task::default()
        };
        Self { task, seq: row.seq, newly_damaged: ended.is_none() }
    }
}

/// The `status` column.
pub fn encode_status(task: &mut Task) -> Vec<u8> {
    let spec = task.spec.take();
    let status = task.encode_to_vec();
    task.spec = spec;
    status
}
