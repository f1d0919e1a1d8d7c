//! Implements `yard checkpoints`, which lists the checkpoints that a job has reported or that were found in its folder.

use std::process::ExitCode;

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result, all_pages,
        output::{
            print,
            print::{FULL_TIME_FORMAT, display_or_blank, format_local_time, format_table},
        },
    },
    proto::{Checkpoint, ListCheckpointsRequest},
};

/// The arguments of `yard checkpoints`.
#[derive(clap::Args)]
pub struct CheckpointsArgs {
    /// The job's name, its id, or the id's first four or more characters
    id: String,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl CheckpointsArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut jobs = client.jobs();
        let reply =
            all_pages!(client, jobs.list_checkpoints(ListCheckpointsRequest { id: self.id.clone() }), checkpoints);
        if reply.checkpoints.is_empty() && !self.global_flags.is_json() {
            print::stderr_line(
                "No checkpoint is reported. The job's checkpoint_dir is listed only before a retry or a resume.",
            );
        }

        let row = |checkpoint: &Checkpoint| {
            let status = if checkpoint.reported { "reported" } else { "unreported" };
            [
                display_or_blank(checkpoint.step),
                checkpoint.attempt.to_string(),
                status.into(),
                format_local_time(checkpoint.time, FULL_TIME_FORMAT),
                checkpoint.path.clone(),
            ]
        };
        self.global_flags.print_reply(&reply, |reply| {
            format_table(["STEP", "ATTEMPT", "STATUS", "TIME", "PATH"], reply.checkpoints.iter().map(row))
        })
    }
}
