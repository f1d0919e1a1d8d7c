//! Implements `yard explain`, which says why a task is waiting.

use std::{process::ExitCode, time::Duration};

use jiff::Timestamp;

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

/// The arguments of `yard explain`.
#[derive(clap::Args)]
pub struct ExplainArgs {
    /// The task's name, its id, or the id's first four or more characters
    id: String,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl ExplainArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let reply =
            client.check_reply(client.tasks().explain_task(ExplainTaskRequest { id: self.id.clone() }).await)?;
        self.global_flags
            .print_reply(&reply, |reply| reply.explanation.as_ref().map(format_explanation).unwrap_or_default())
    }
}

/// Formats why a task waits: a summary, the task's place in the queue, its estimated start, hints, and the tasks that
/// block it.
pub fn format_explanation(explanation: &Explanation) -> String {
    let position = (explanation.position > 0)
        .then(|| format!("{} of {} in its virtual cluster", explanation.position, explanation.queue_length));
    let fields = [("Position", position.unwrap_or_default()), ("Start", format_estimated_start(explanation))];
    let hints = explanation.remedies.iter().map(|remedy| ("Hint", remedy.clone()));

    let sections = [
        print::sanitize_for_terminal(&explanation.summary),
        print::format_fields(fields.into_iter().chain(hints)),
        format_blockers(explanation),
    ];
    Vec::from_iter(sections.into_iter().filter(|section| !section.is_empty())).join("\n\n")
}

/// Formats when the task may start. The result is empty if there is nothing to say.
fn format_estimated_start(explanation: &Explanation) -> String {
    let waits_for_resources =
        matches!(explanation.wait(), Wait::Quota | Wait::Nodes | Wait::Reservation | Wait::Turn | Wait::Backoff);
    let start = time::from_proto(explanation.estimated_start_time);
    match start.map(|start| time::duration_until(start, Timestamp::now()).as_secs()) {
        Some(seconds @ 1..) => {
            let rounded_seconds = if seconds > 600 { seconds / 60 * 60 } else { seconds };
            let time_left = time::format_duration(Duration::from_secs(rounded_seconds));
            let start_time = format_local_time(explanation.estimated_start_time, FULL_TIME_FORMAT);
            format!("in about {time_left}, at {start_time}, going by run-time limits")
        }
        None if waits_for_resources => "unknown; it may depend on tasks that have no max_run_time".into(),
        _ => String::new(),
    }
}

/// Formats a table of the blockers, which are the tasks that the explained task waits for, and a count of the blockers
/// that the server did not list.
fn format_blockers(explanation: &Explanation) -> String {
    let mut parts = Vec::new();
    if !explanation.blockers.is_empty() {
        let header = ["WAITS FOR", "OWNER", "VC", "GPUS", "PREEMPTIBLE", "UNTIL"];
        parts.push(format_table(header, explanation.blockers.iter().map(blocker_row)));
    }
    if explanation.other_blockers > 0 {
        let tasks = explanation.other_blockers.unsigned_abs();
        let gpus = format_gpus(explanation.other_gpus.unsigned_abs());
        parts.push(if explanation.blockers.is_empty() {
            format!("It waits for {} with {gpus} that you may not see.", format_count(tasks, "task"))
        } else {
            format!(
                "It also waits for {} with {gpus}, hidden from you or past the first 20.",
                format_count(tasks, "more task")
            )
        });
    }
    parts.join("\n")
}

fn blocker_row(blocker: &Blocker) -> [String; 6] {
    let until = match blocker {
        Blocker { queued: true, .. } => "queued".into(),
        Blocker { stopping: true, .. } => "stopping".into(),
        Blocker { latest_end_time: None, .. } => "no limit".into(),
        _ => format_local_time(blocker.latest_end_time, FULL_TIME_FORMAT),
    };
    let preemptible = if blocker.preemptible { "yes" } else { "no" };
    [
        abbreviate_id(&blocker.task_id).into(),
        blocker.owner.clone(),
        blocker.virtual_cluster.clone(),
        blocker.gpus.to_string(),
        preemptible.into(),
        until,
    ]
}
