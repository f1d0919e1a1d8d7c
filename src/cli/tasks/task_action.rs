//! Defines what `pause`, `resume`, `approve` and `delete` share, whether they act on one task or on a sweep.

use crate::{
    cli::{
        ApiClient, Result,
        output::{print, print::abbreviate_id},
    },
    domain::lifecycle::{LifecycleState, NextState},
    proto::Task,
};

/// What a command does to each task that it names.
#[derive(Clone, Copy, PartialEq)]
pub enum TaskAction {
    Pause,
    Resume,
    Approve,
    Delete,
}

impl TaskAction {
    pub(super) fn past_participle(self) -> &'static str {
        match self {
            Self::Pause => "paused",
            Self::Resume => "resumed",
            Self::Approve => "approved",
            Self::Delete => "deleted",
        }
    }
}

fn is_pausing(task: &Task) -> bool {
    LifecycleState::from_task(task) == LifecycleState::Stopping(NextState::Pause)
}

/// If the task is still stopping for a pause, waits until it has stopped. Only then can the task be resumed.
pub async fn wait_until_paused(client: &ApiClient, task: &Task) -> Result<()> {
    if is_pausing(task) {
        print::stderr_line(format_args!("Waiting for {} to finish pausing.", abbreviate_id(&task.id)));
        client.poll_task_until(&task.id, |task| !is_pausing(task)).await?;
    }
    Ok(())
}
