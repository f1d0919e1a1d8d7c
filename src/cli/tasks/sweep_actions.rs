//! Pauses, resumes, approves or deletes all jobs of a sweep, with one call to the server.

use super::task_action::{TaskAction, wait_until_paused};
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        output::{print, print::abbreviate_id},
    },
    domain::base::amount::format_count,
    proto::*,
};

/// Applies `action` to each of the sweep's jobs whose state allows it, and prints the number of those jobs.
pub async fn apply_to_sweep(client: &ApiClient, flags: &GlobalFlags, action: TaskAction, sweep: &Sweep) -> Result<()> {
    let short_id = abbreviate_id(&sweep.id);
    let done = action.past_participle();
    macro_rules! call_and_print {
        ($call:ident($request:ident)) => {{
            let reply = client.check_reply(client.jobs().$call($request { id: sweep.id.clone() }).await)?;
            if reply.job_count == 0 {
                return Err(CliError::Message(format!("sweep {short_id} has no job that can be {done}")));
            }
            let jobs = format_count(reply.job_count as u64, "job");
            flags.print_reply_line(reply, |_| format!("{jobs} of sweep {short_id} {done}."))
        }};
    }

    match action {
        TaskAction::Pause => call_and_print!(pause_sweep(PauseSweepRequest)),
        TaskAction::Approve => call_and_print!(approve_sweep(ApproveSweepRequest)),
        TaskAction::Resume => {
            let states = vec![TaskState::Stopping.into()];
            let stopping = TaskFilter { sweep_id: sweep.id.clone(), states, ..TaskFilter::default() };
            for job in client.list_all_tasks(stopping).await? {
                wait_until_paused(client, &job).await?;
            }
            call_and_print!(resume_sweep(ResumeSweepRequest))
        }
        TaskAction::Delete => {
            let newest_job = client.newest_job_of_sweep(&sweep.id).await?;
            call_and_print!(delete_sweep(DeleteSweepRequest))?;
            if newest_job.and_then(|job| job.spec?.job_path).is_some() {
                let notice = format!("The jobs' folders stay on the home storage of {}.", sweep.virtual_cluster);
                print::stderr_line(print::sanitize_for_terminal(&notice));
            }
            Ok(())
        }
    }
}
