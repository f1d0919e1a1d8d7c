//! This loop runs the commands that users have added to running jobs, and stores their output and outcome.
//!
//! A command runs at most once. It is stored as running before it starts, and a new leader marks the commands that it
//! finds in that state as lost.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::{task::JoinSet, time::sleep};

use super::{Controller, RetryBackoff};
use crate::{
    clock,
    domain::{
        Error, Result,
        base::{id::TaskId, time},
    },
    launcher::{
        LaunchError, ReplicaHandle,
        session::{SessionOutput, SessionPrivilege, SessionTarget},
    },
    proto::{CommandState, JobCommand},
};

/// How much of the end of a command's output is kept.
const KEPT_OUTPUT_BYTES: usize = 64 << 10;
/// How often a running command's new output is stored.
const OUTPUT_FLUSH_INTERVAL: Duration = Duration::from_secs(1);

/// Starts each pending command. Runs until it is dropped.
pub async fn run(control: &Arc<Controller>) {
    let mut added_commands = control.store.subscribe_to_commands();
    let mut running = JoinSet::new();
    let mut retry = RetryBackoff::default();
    while let Err(error) = mark_running_commands_lost(control).await {
        sleep(retry.delay_after_failure("read the added commands", &error)).await;
    }

    loop {
        match control.store.commands_in_state(CommandState::Pending).await {
            Ok(pending) => {
                retry = RetryBackoff::default();
                if pending.is_empty() {
                    added_commands.notified().await;
                }
                for (job, command) in pending {
                    let command = JobCommand { state: CommandState::Running.into(), ..command };
                    // Only this loop marks commands as running. If the command is no longer pending, an earlier try of
                    // this very write has succeeded, so the command is started either way.
                    save_command_progress(control, job, CommandState::Pending, &command).await;
                    running.spawn(execute_and_record(control.clone(), job, command));
                }
            }
            Err(error) => sleep(retry.delay_after_failure("read the added commands", &error)).await,
        }
        while running.try_join_next().is_some() {}
    }
}

/// Marks as lost the commands that an earlier leader had started.
async fn mark_running_commands_lost(control: &Controller) -> Result<()> {
    mark_commands_lost(
        control,
        CommandState::Running,
        "The server stopped while the command ran. The command may still be running, and is not started again.",
    )
    .await
}

/// Marks every command in `state` as lost, with `why` as its message.
async fn mark_commands_lost(control: &Controller, state: CommandState, why: &str) -> Result<()> {
    while let commands @ [_, ..] = control.store.commands_in_state(state).await?.as_slice() {
        for (job, command) in commands.iter().cloned() {
            save_command_progress(control, job, state, &with_final_state(command, CommandState::Lost, why)).await;
        }
    }
    Ok(())
}

/// Marks every pending command as lost. After a restore, a command that is stored as pending may have run already.
pub async fn mark_pending_commands_lost(control: &Controller) -> Result<()> {
    mark_commands_lost(
        control,
        CommandState::Pending,
        "The database was restored. The command may have run, and is not started.",
    )
    .await
}

/// Returns `command` as having ended now in `state`, with `why` as its message.
fn with_final_state(command: JobCommand, state: CommandState, why: &str) -> JobCommand {
    JobCommand { state: state.into(), message: why.into(), end_time: Some(time::to_proto(clock::now())), ..command }
}

/// Stores `command` if its stored state is still `expected`. It retries until the store answers.
async fn save_command_progress(control: &Controller, job: TaskId, expected: CommandState, command: &JobCommand) {
    let mut retry = RetryBackoff::default();
    while let Err(error) = control.store.update_command_if_in_state(job, expected, command).await {
        sleep(retry.delay_after_failure("store a command's progress", &error)).await;
    }
}

/// Runs a command that is stored as running, and stores its final state.
async fn execute_and_record(control: Arc<Controller>, job: TaskId, mut command: JobCommand) {
    let (state, why) = execute_command(&control, job, &mut command).await;
    save_command_progress(&control, job, CommandState::Running, &with_final_state(command, state, &why)).await;
}

/// The job's replica with this name, if it belongs to `attempt` and is running.
async fn find_running_replica(control: &Controller, job: TaskId, attempt: i32, name: &str) -> Option<ReplicaHandle> {
    let mut retry = RetryBackoff::default();
    loop {
        match control.store.get_task(job).await {
            Ok(job) => {
                return ReplicaHandle::in_latest_attempt(&job, name)
                    .filter(|replica| replica.attempt.number == attempt && replica.is_running_in(&job));
            }
            Err(Error::NotFound(_)) => return None,
            Err(error) => sleep(retry.delay_after_failure("read a task", &error)).await,
        }
    }
}

/// Runs a command in its replica, and stores its output as it arrives. Returns the command's final state and, if the
/// command has no exit code, a message that says why.
async fn execute_command(control: &Controller, job: TaskId, command: &mut JobCommand) -> (CommandState, String) {
    let mut task_changes = control.store.subscribe_to_task_changes(Some(job));
    let attempt = command.attempt;
    let replica_name = command.replica.clone();
    let Some(replica) = find_running_replica(control, job, attempt, &replica_name).await else {
        return (CommandState::NotRun, "Its replica had stopped.".into());
    };

    let target = SessionTarget::Command { argv: command.command.clone(), terminal: None };
    let privilege = control
        .store
        .directory()
        .await
        .map_or(SessionPrivilege::User, |directory| SessionPrivilege::for_user(&directory, &command.user));
    let outputs = match control.launcher.open_session(&replica, target, privilege, stream::empty().boxed()).await {
        Ok(outputs) => outputs,
        Err(LaunchError::Transient(why)) => {
            return (CommandState::Lost, format!("The command may not have started: {why}."));
        }
        Err(refusal) => return (CommandState::NotRun, format!("The command was not started: {refusal}.")),
    };

    let replica_stopped = async {
        while find_running_replica(control, job, attempt, &replica_name).await.is_some() {
            task_changes.notified().await;
        }
        // The command's exit code may still be on its way.
        sleep(OUTPUT_FLUSH_INTERVAL).await;
    };
    let mut outputs = std::pin::pin!(outputs.take_until(replica_stopped));
    let mut flush = tokio::time::interval(OUTPUT_FLUSH_INTERVAL);
    let mut stored_size = 0;
    loop {
        let output = tokio::select! {
            output = outputs.next() => output,
            _ = flush.tick(), if stored_size < command.output_size => {
                save_command_progress(control, job, CommandState::Running, command).await;
                stored_size = command.output_size;
                flush.reset();
                continue;
            }
        };
        match output {
            Some(Ok(SessionOutput::Data(data) | SessionOutput::Stderr(data))) => {
                command.output_size += data.len() as i64;
                command.output.extend(data);
                command.output.drain(..command.output.len().saturating_sub(KEPT_OUTPUT_BYTES));
            }
            Some(Ok(SessionOutput::Exit(code))) => {
                command.exit_code = Some(code);
                return (CommandState::Exited, String::new());
            }
            Some(Err(error)) => return (CommandState::Lost, format!("Its outcome is unknown: {error}.")),
            Some(Ok(SessionOutput::PortEof)) | None => return (CommandState::Lost, "Its replica stopped.".into()),
        }
    }
}
