//! Implements `yard update`, which changes the name, the labels or the limits of a submitted task.

use std::process::ExitCode;

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result, input::draft::MessageDraft, non_empty_field_mask, output::print::abbreviate_id,
    },
    proto::UpdateTaskRequest,
};

/// The arguments of `yard update`.
#[derive(clap::Args)]
pub struct UpdateArgs {
    /// The task's name, its id, or the id's first four or more characters
    id: String,
    /// Set name, labels.KEY, max_run_time, stall_timeout, max_retries or max_requeues, such as max_run_time=24h. Once
    /// the task has ended, only its name and labels can change
    #[arg(long, value_name = "KEY=VALUE", required_unless_present = "unset")]
    set: Vec<String>,
    /// Remove a label, such as labels.phase, or give a limit its default
    #[arg(long, value_name = "KEY")]
    unset: Vec<String>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl UpdateArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let task = client.get_task(&self.id).await?;
        let mut draft = MessageDraft::from_message(*task.spec.unwrap_or_default());
        for path in &self.unset {
            draft.unset_field(path)?;
        }
        draft.apply_assignments(&self.set)?;

        let fields = draft.changed_paths();
        let summary = format!("Updated {} of {}.", fields.join(", "), abbreviate_id(&task.id));
        let request = UpdateTaskRequest {
            id: task.id,
            spec: Some(draft.message.clone()),
            update_mask: non_empty_field_mask(fields)?,
        };
        let reply = draft.check_reply(client, "spec", client.tasks().update_task(request).await)?;
        self.global_flags.print_reply(&reply, |_| summary)
    }
}
