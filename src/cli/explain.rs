//! `yard explain`.

use std::{process::ExitCode, time::Duration};

use jiff::Timestamp;

use super::{
    Client, Common, Result,
    print::{self, FULL_TIME, clock, short, table},
    sweep,
};
use crate::{
    domain::{
        amount::{counted, gpu_words},
        time,
    },
    proto::{Blocker, ExplainTaskRequest, Explanation, Wait},
};

#[derive(clap::Args)]
pub struct Explain {
    /// The task's id, or its first four or more characters
    id: String,
    #[command(flatten)]
    pub common: Common,
}

impl Explain {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let reply = client.reply(client.tasks().explain_task(ExplainTaskRequest { id: self.id.clone() }).await);
        let reply = sweep::or_hint(client, &self.id, reply).await?;
        self.common.show(&reply, |reply| reply.explanation.as_ref().map(describe).unwrap_or_default())
    }
}

pub fn describe(it: &Explanation) -> String {
    let position = (it.position > 0).then(|| format!("{} of {} in its virtual cluster", it.position, it.queue_length));
    let waits_for_room =
        matches!(it.wait(), Wait::Quota | Wait::Nodes | Wait::Reservation | Wait::Turn | Wait::Backoff);
    let start =
        match time::from_proto(it.estimated_start_time).map(|start| time::until(start, Timestamp::now()).as_secs()) {
            Some(seconds @ 1..) => {
                let left =
                    time::format_duration(Duration::from_secs(if seconds > 600 { seconds / 60 * 60 } else { seconds }));
                format!("in about {left}, at {}, going by run-time limits", clock(it.estimated_start_time, FULL_TIME))
            }
            None if waits_for_room => "unknown; it may depend on tasks that have no max_run_time".into(),
            _ => String::new(),
        };
    let remedies = it.remedies.iter().map(|remedy| ("Hint", remedy.clone()));
    let fields =
        print::fields([("Position", position.unwrap_or_default()), ("Start", start)].into_iter().chain(remedies));
    let header = ["WAITS FOR", "OWNER", "VC", "GPUS", "PREEMPTIBLE", "UNTIL"];
    let blockers = (!it.blockers.is_empty()).then(|| table(header, it.blockers.iter().map(row)));
    let others = (it.other_blockers > 0).then(|| {
        let (tasks, gpus) = (it.other_blockers.unsigned_abs(), gpu_words(it.other_gpus.unsigned_abs()));
        match it.blockers.len() {
            0 => format!("It waits for {} with {gpus} that you may not see.", counted(tasks, "task")),
            _ => format!(
                "And for {} with {gpus}, which you may not see or which are past the first 20.",
                counted(tasks, "more task")
            ),
        }
    });
    let holders = Vec::from_iter(blockers.into_iter().chain(others)).join("\n");
    Vec::from_iter([print::plain(&it.summary), fields, holders].into_iter().filter(|part| !part.is_empty()))
        .join("\n\n")
}

fn row(it: &Blocker) -> [String; 6] {
    let until = match it {
        Blocker { queued: true, .. } => "queued".into(),
        Blocker { stopping: true, .. } => "stopping".into(),
        Blocker { latest_end_time: None, .. } => "no limit".into(),
        _ => clock(it.latest_end_time, FULL_TIME),
    };
    let preemptible = if it.preemptible { "yes" } else { "no" };
    [
        short(&it.task_id).into(),
        it.owner.clone(),
        it.virtual_cluster.clone(),
        it.gpus.to_string(),
        preemptible.into(),
        until,
    ]
}
