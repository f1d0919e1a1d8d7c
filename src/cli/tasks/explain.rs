//! `yard explain`.

use std::{process::ExitCode, time::Duration};

use jiff::Timestamp;

use super::sweep;
use crate::{
    cli::{
        ApiClient, GlobalFlags, Result,
        output::{
            print,
            print::{FULL_TIME_FORMAT, abbreviate_id, format_local_time, format_table},
        },
    },
    domain::base::{
        amount::{format_count, format_gpus},
        time,
    },
    proto::{Blocker, ExplainTaskRequest, Explanation, Wait},
};

#[derive(clap::Args)]
pub struct ExplainArgs {
    /// The task's id, or its first four or more characters
    id: String,
    #[command(flatten)]
    pub common: GlobalFlags,
}

impl ExplainArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let reply = client.check_reply(client.tasks().explain_task(ExplainTaskRequest { id: self.id.clone() }).await);
        let reply = sweep::with_sweep_hint(client, &self.id, reply).await?;
        self.common.print_reply(&reply, |reply| reply.explanation.as_ref().map(format_explanation).unwrap_or_default())
    }
}

pub fn format_explanation(it: &Explanation) -> String {
    let position = (it.position > 0).then(|| format!("{} of {} in its virtual cluster", it.position, it.queue_length));
    let waits_for_room =
        matches!(it.wait(), Wait::Quota | Wait::Nodes | Wait::Reservation | Wait::Turn | Wait::Backoff);
    let start = match time::from_proto(it.estimated_start_time)
        .map(|start| time::duration_until(start, Timestamp::now()).as_secs())
    {
        Some(seconds @ 1..) => {
            let left =
                time::format_duration(Duration::from_secs(if seconds > 600 { seconds / 60 * 60 } else { seconds }));
            format!(
                "in about {left}, at {}, going by run-time limits",
                format_local_time(it.estimated_start_time, FULL_TIME_FORMAT)
            )
        }
        None if waits_for_room => "unknown; it may depend on tasks that have no max_run_time".into(),
        _ => String::new(),
    };
    let remedies = it.remedies.iter().map(|remedy| ("Hint", remedy.clone()));
    let fields = print::format_fields(
        [("Position", position.unwrap_or_default()), ("Start", start)].into_iter().chain(remedies),
    );
    let header = ["WAITS FOR", "OWNER", "VC", "GPUS", "PREEMPTIBLE", "UNTIL"];
    let blockers = (!it.blockers.is_empty()).then(|| format_table(header, it.blockers.iter().map(blocker_row)));
    let others = (it.other_blockers > 0).then(|| {
        let (tasks, gpus) = (it.other_blockers.unsigned_abs(), format_gpus(it.other_gpus.unsigned_abs()));
        match it.blockers.len() {
            0 => format!("It waits for {} with {gpus} that you may not see.", format_count(tasks, "task")),
            _ => format!(
                "And for {} with {gpus}, which you may not see or which are past the first 20.",
                format_count(tasks, "more task")
            ),
        }
    });
    let holders = Vec::from_iter(blockers.into_iter().chain(others)).join("\n");
    Vec::from_iter(
        [print::sanitize_for_terminal(&it.summary), fields, holders].into_iter().filter(|part| !part.is_empty()),
    )
    .join("\n\n")
}

fn blocker_row(it: &Blocker) -> [String; 6] {
    let until = match it {
        Blocker { queued: true, .. } => "queued".into(),
        Blocker { stopping: true, .. } => "stopping".into(),
        Blocker { latest_end_time: None, .. } => "no limit".into(),
        _ => format_local_time(it.latest_end_time, FULL_TIME_FORMAT),
    };
    let preemptible = if it.preemptible { "yes" } else { "no" };
    [
        abbreviate_id(&it.task_id).into(),
        it.owner.clone(),
        it.virtual_cluster.clone(),
        it.gpus.to_string(),
        preemptible.into(),
        until,
    ]
}
