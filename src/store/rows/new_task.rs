//! Holds all the rows that the creation of one task inserts.

use jiff::Timestamp;

use super::{
    task_record::TaskRecord,
    tasks::{self, SpecColumns},
};
use crate::{
    proto::Event,
    store::db::entities::{event, label, pending_dependency, task},
};

/// The rows of one new task.
pub struct NewTaskRows {
    pub task: task::Model,
    pub labels: Vec<label::Model>,
    pub dependencies: Vec<pending_dependency::Model>,
    /// The task's first events, which the task writer has yet to number.
    pub events: Vec<event::Model>,
}

impl NewTaskRows {
    /// Builds the rows of a task that has been given its first state, and of the `events` that this has caused.
    pub fn new(record: &TaskRecord, columns: SpecColumns, events: &[Event], create_time: Timestamp) -> Self {
        Self {
            task: tasks::new_task_row(record, columns, create_time),
            labels: tasks::label_rows(record).collect(),
            dependencies: tasks::dependency_rows(record).collect(),
            events: events.iter().map(|event| tasks::unnumbered_event_row(record, event)).collect(),
        }
    }
}
