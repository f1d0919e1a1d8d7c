//! Runs the commands that were added to jobs, each at most once, and stores what becomes of them.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::{task::JoinSet, time::sleep};

use super::{Control, Retry};
use crate::{
    domain::{Error, Result, id::TaskId, time},
    launcher::{
        Handle, LaunchError,
        session::{Outflow, Privilege, Target},
    },
    proto::{CommandState, JobCommand},
};

const KEPT_OUTPUT_BYTES: usize = 64 << 10;
const FLUSH: Duration = Duration::from_secs(1);

pub async fn run(control: &Arc<Control>) {
    let (mut added, mut running, mut retry) = (control.store.listen_for_commands(), JoinSet::new(), Retry::default());
    while let Err(error) = give_up_earlier(control).await {
        sleep(retry.after("read the added commands", &error)).await;
    }
    loop {
        match control.store.commands_in(CommandState::Pending).await.inspect(|_| retry = Retry::default()) {
            Ok(pending) if pending.is_empty() => added.rung().await,
            Ok(pending) => {
                for (job, command) in pending {
                    let command = JobCommand { state: CommandState::Running.into(), ..command };
                    // Nobody else claims commands, so a claim that seems to fail has worked before.
                    store(control, job, CommandState::Pending, &command).await;
                    running.spawn(carry_out(control.clone(), job, command));
                }
            }
            Err(error) => sleep(retry.after("read the added commands", &error)).await,
        }
        while running.try_join_next().is_some() {}
    }
}

/// Those that a server before us had started.
async fn give_up_earlier(control: &Control) -> Result<()> {
    give_up(control, CommandState::Running, "The server stopped while it ran. It may run on, and is not started again.")
        .await
}

/// Marks every command in `state` as lost.
async fn give_up(control: &Control, state: CommandState, why: &str) -> Result<()> {
    while let commands @ [_, ..] = control.store.commands_in(state).await?.as_slice() {
        for (job, command) in commands.iter().cloned() {
            store(control, job, state, &ended(command, CommandState::Lost, why)).await;
        }
    }
    Ok(())
}

/// After a restore, a command that is stored as pending may have run.
pub async fn give_up_pending(control: &Control) -> Result<()> {
    give_up(control, CommandState::Pending, "The database was restored. It may have run, and is not started.").await
}

fn ended(command: JobCommand, state: CommandState, why: &str) -> JobCommand {
    JobCommand { state: state.into(), message: why.into(), end_time: Some(time::to_proto(Timestamp::now())), ..command }
}

async fn store(control: &Control, job: TaskId, was: CommandState, command: &JobCommand) {
    let mut retry = Retry::default();
    while let Err(error) = control.store.advance_command(job, was, command).await {
        sleep(retry.after("store a command's progress", &error)).await;
    }
}

async fn carry_out(control: Arc<Control>, job: TaskId, mut command: JobCommand) {
    let (state, why) = follow(&control, job, &mut command).await;
    store(&control, job, CommandState::Running, &ended(command, state, &why)).await;
}

/// Its replica, if that runs.
async fn replica_of(control: &Control, job: TaskId, attempt: i32, name: &str) -> Option<Handle> {
    let mut retry = Retry::default();
    loop {
        match control.store.task(job).await {
            Ok(job) => return Handle::of(&job, name).filter(|it| it.attempt.number == attempt && it.runs_in(&job)),
            Err(Error::NotFound(_)) => return None,
            Err(error) => sleep(retry.after("read a task", &error)).await,
        }
    }
}

/// Returns the command's last state, and why it has no exit code.
async fn follow(control: &Control, job: TaskId, command: &mut JobCommand) -> (CommandState, String) {
    let (mut changed, attempt, name) = (control.store.listen(Some(job)), command.attempt, command.replica.clone());
    let Some(replica) = replica_of(control, job, attempt, &name).await else {
        return (CommandState::NotRun, "Its replica had stopped.".into());
    };
    let target = Target::Command { argv: command.command.clone(), terminal: None };
    let privilege = control.store.directory().await.map_or(Privilege::User, |it| Privilege::of(&it, &command.user));
    let outflows = match control.launcher.open(&replica, target, privilege, stream::empty().boxed()).await {
        Ok(outflows) => outflows,
        Err(LaunchError::Transient(why)) => return (CommandState::Lost, format!("It may not have started: {why}.")),
        Err(refusal) => return (CommandState::NotRun, format!("It was not started: {refusal}.")),
    };
    let stopped = async {
        while replica_of(control, job, attempt, &name).await.is_some() {
            changed.rung().await;
        }
        // Its exit code may be on its way.
        sleep(FLUSH).await;
    };
    let (mut outflows, mut flush) = (std::pin::pin!(outflows.take_until(stopped)), tokio::time::interval(FLUSH));
    let mut stored_size = 0;
    loop {
        let outflow = tokio::select! {
            outflow = outflows.next() => outflow,
            _ = flush.tick(), if stored_size < command.output_size => {
                store(control, job, CommandState::Running, command).await;
                stored_size = command.output_size;
                flush.reset();
                continue;
            }
        };
        match outflow {
            Some(Ok(Outflow::Data(data) | Outflow::Stderr(data))) => {
                command.output_size += data.len() as i64;
                command.output.extend(data);
                command.output.drain(..command.output.len().saturating_sub(KEPT_OUTPUT_BYTES));
            }
            Some(Ok(Outflow::Exit(code))) => {
                command.exit_code = Some(code);
                return (CommandState::Exited, String::new());
            }
            Some(Err(error)) => return (CommandState::Lost, format!("Its outcome is unknown: {error}.")),
            Some(Ok(Outflow::Finished)) | None => return (CommandState::Lost, "Its replica stopped.".into()),
        }
    }
}
