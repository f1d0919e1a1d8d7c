//! Implements `yard priority`, which sets the priority of tasks and of sweeps. A sweep is a set of jobs submitted
//! together.

use std::process::ExitCode;

use super::{manage::TaskIdsArgs, sweep, sweep::TaskOrSweep};
use crate::{
    cli::{ApiClient, CliError, Result, output::print::abbreviate_id},
    domain::base::amount::format_count,
    proto::*,
};

/// The arguments of `yard priority`.
#[derive(clap::Args)]
pub struct PriorityArgs {
    /// The new priority; a larger number starts sooner. The range is 100 to 200, or 1 to 1000 for an admin of the
    /// virtual cluster
    #[arg(allow_negative_numbers = true)]
    priority: i32,
    #[command(flatten)]
    pub ids: TaskIdsArgs,
}

impl PriorityArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut tasks = Vec::new();
        let mut sweeps = Vec::new();
        for id in &self.ids.ids {
            match sweep::find_task_or_sweep(client, id).await? {
                TaskOrSweep::Task(task) => tasks.push(*task),
                TaskOrSweep::Sweep(sweep) => sweeps.push(sweep),
            }
        }
        sweeps.retain(|sweep| !sweep.has_ended());
        if tasks.is_empty() && sweeps.is_empty() {
            return Err(CliError::Message("the sweep has ended, so its jobs keep their priorities".into()));
        }

        // The tasks go first, so that nothing has changed if the change is refused for one of them.
        if !tasks.is_empty() {
            let (reply, text) = self.set_task_priorities(client, &tasks).await?;
            if sweeps.is_empty() {
                return self.ids.global_flags.print_reply(&reply, |_| text);
            }
            self.ids.global_flags.print_reply_line(reply, |_| text)?;
        }
        for sweep in &sweeps {
            self.set_sweep_priority(client, sweep).await?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Explains why the server has set the priority `actual`, or returns nothing if the user asked for that priority.
    fn range_remark(&self, actual: i32) -> &'static str {
        match actual {
            _ if actual == self.priority => "",
            1 | 1000 => " (the range is 1 to 1000)",
            _ => " (the range is 100 to 200 unless you are an admin)",
        }
    }

    async fn set_sweep_priority(&self, client: &ApiClient, sweep: &Sweep) -> Result<()> {
        let request = SetSweepPriorityRequest { id: sweep.id.clone(), priority: self.priority };
        let reply = client.check_reply(client.jobs().set_sweep_priority(request).await)?;
        self.ids.global_flags.print_reply_line(reply, |SetSweepPriorityResponse { job_count, priority }| {
            let jobs = format_count(job_count as u64, "unfinished job");
            let remark = self.range_remark(priority);
            format!("Set priority {priority} on {jobs} of sweep {}{remark}.", abbreviate_id(&sweep.id))
        })
    }

    /// Sets the priorities of `tasks`. Returns the server's replies as one reply, and a line of text for each task.
    async fn set_task_priorities(
        &self,
        client: &ApiClient,
        tasks: &[Task],
    ) -> Result<(SetTaskPrioritiesResponse, String)> {
        let mut reply = SetTaskPrioritiesResponse::default();
        for tasks in tasks.chunks(sweep::MAX_IDS_PER_CALL) {
            let priorities = tasks.iter().map(|task| TaskPriority { id: task.id.clone(), priority: self.priority });
            let request = SetTaskPrioritiesRequest { priorities: priorities.collect() };
            reply.priorities.extend(client.check_reply(client.tasks().set_task_priorities(request).await)?.priorities);
        }

        let format_line = |(task, TaskPriority { id, priority }): (&Task, &TaskPriority)| {
            let remark = if task.state().has_ended() && *priority != self.priority {
                " (a task that has ended keeps its priority)"
            } else {
                self.range_remark(*priority)
            };
            format!("{} has priority {priority}{remark}", abbreviate_id(id))
        };
        let lines = Vec::from_iter(tasks.iter().zip(&reply.priorities).map(format_line));
        Ok((reply, lines.join("\n")))
    }
}
