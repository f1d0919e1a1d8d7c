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
    let sweep = async || match client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        reply => client.reply(reply).map(|reply| reply.sweep),
    };
    match client.task(id).await {
        Err(failure) if failure.is_not_found() => sweep().await?.map(Named::Sweep).ok_or(failure),
        Ok(task) if task.id != id && sweep().await?.is_some() => {
            Err(Failure::Input(format!("a task and a sweep start with {id}; give more of the id")))
        }
        task => Ok(Named::Task(task?.into())),
    }
}

pub fn not_a_task(id: &str) -> Failure {
    Failure::Input(format!("{id} is a sweep; name its jobs, from `yard list --sweep {id}`"))
}

/// The `outcome` of a call about the task `id`. If there is no such task but such a sweep, its failure says that.
pub async fn or_hint<T>(client: &Client, id: &str, outcome: Result<T>) -> Result<T> {
    let is_sweep = async || client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await.is_ok();
    match outcome {
        Err(failure) if failure.is_not_found() && is_sweep().await => Err(not_a_task(id)),
        outcome => outcome,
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
                    if sweep.failed > 0 {
                        print::note(format_args!("To see why: yard list --sweep {} --state failed", short(id)));
                    }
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
