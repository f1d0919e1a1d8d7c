//! A sweep as the commands meet it: telling its id from a task's, showing it, and waiting for it.

use std::{process::ExitCode, time::Duration};

use tonic::Code;

use super::{
    Client, Common, Failure, Result,
    client::may_pass,
    print::{self, FULL_TIME, clock, short},
};
use crate::{
    domain::time::backoff,
    proto::{GetSweepRequest, GetSweepResponse, Sweep, Task},
};

/// What an id stands for.
pub enum Named {
    Task(Box<Task>),
    Sweep(Sweep),
}

pub async fn find(client: &Client, id: &str) -> Result<Named> {
    match client.task(id).await {
        Err(Failure::Call(no_task, _)) if no_task.code() == Code::NotFound => {
            let sweep = client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await;
            let sweep = client
                .reply(sweep.map_err(|status| if status.code() == Code::NotFound { *no_task } else { status }))?;
            Ok(Named::Sweep(sweep.sweep.unwrap_or_default()))
        }
        task => Ok(Named::Task(task?.into())),
    }
}

fn tally(sweep: &Sweep) -> String {
    let counts = [
        (sweep.succeeded, "succeeded"),
        (sweep.failed, "failed"),
        (sweep.killed, "killed"),
        (sweep.count - sweep.ended(), "to go"),
    ];
    Vec::from_iter(counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")))
        .join(", ")
}

pub fn show(common: &Common, sweep: Sweep) -> Result<ExitCode> {
    let fields = print::fields([
        ("Sweep", sweep.id.clone()),
        ("Owner", sweep.owner.clone()),
        ("VC", sweep.virtual_cluster.clone()),
        ("Submitted", clock(sweep.create_time, FULL_TIME)),
        ("At once", print::or_blank(Some(sweep.max_parallel).filter(|most| *most > 0))),
        ("Jobs", format!("{}: {}", sweep.count, tally(&sweep))),
    ]);
    common.show(&GetSweepResponse { sweep: Some(sweep) }, |_| fields)
}

/// It succeeds if all its jobs have.
pub async fn wait(client: &Client, common: &Common, id: &str) -> Result<ExitCode> {
    let (mut told, mut quiet) = (String::new(), 0);
    loop {
        match client
            .jobs()
            .get_sweep(GetSweepRequest { id: id.to_owned() })
            .await
            .map(|reply| reply.into_inner().sweep.unwrap_or_default())
        {
            Err(status) if may_pass(&status) => print::connection(false),
            Err(status) => return Err(client.failure(status)),
            Ok(sweep) => {
                print::connection(true);
                if told != tally(&sweep) {
                    (told, quiet) = (tally(&sweep), 0);
                    print::note(format_args!(
                        "{} {} sweep     {told}.",
                        clock(Some(std::time::SystemTime::now().into()), "%H:%M:%S"),
                        short(id)
                    ));
                }
                if sweep.has_ended() {
                    let code = if sweep.succeeded == sweep.count { ExitCode::SUCCESS } else { ExitCode::FAILURE };
                    common.is_json().then(|| print::json_line(&GetSweepResponse { sweep: Some(sweep) })).transpose()?;
                    return Ok(code);
                }
            }
        }
        quiet += 1;
        tokio::time::sleep(backoff(Duration::from_millis(200), Duration::from_secs(2), quiet / 4)).await;
    }
}
