//! A fake replica follows a script that a test has written. Its durations are measured on the test's paused clock.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    clock,
    domain::lifecycle::{Cause, ReplicaObservation},
    launcher::{LauncherNotifications, ReplicaHandle},
    proto::{Reason, ReplicaState},
};

/// How long a fake program takes to save its work and exit after SIGTERM.
pub const SAVE_TIME: Duration = Duration::from_secs(3);

/// What one replica does once it has been created.
///
/// A program that starts prints `started N`, where N is its attempt's number. If it ends by itself, it prints
/// `finished`. If it gets SIGTERM, it prints `saved` after `SAVE_TIME`, and exits with 0.
#[derive(Debug, Clone)]
pub enum ReplicaScript {
    /// The program runs for this long, and exits with this code.
    Exit { after: Duration, code: i32 },
    /// The program runs until it is told to stop.
    RunUntilStopped,
    /// The program runs until it is told to stop, and then exits at once, with no output.
    ExitAtOnceWhenStopped,
    /// The program never starts, and the cluster gives this cause.
    NeverStart(Cause),
    /// The program runs, and its node never confirms that it has stopped.
    NeverStop,
}

/// All that the server can learn about a fake replica.
#[derive(Debug, Clone, Default)]
pub struct ReplicaRecord {
    pub observation: ReplicaObservation,
    pub output: String,
}

/// A replica in the fake cluster. Dropping the replica ends its program.
pub struct FakeReplica {
    pub recorder: ReplicaRecorder,
    /// Cancelling this token sends the program SIGTERM.
    pub sigterm: CancellationToken,
    program: AbortOnDropHandle<()>,
}

/// Changes a replica's record, and notifies the server of each change.
#[derive(Clone)]
pub struct ReplicaRecorder {
    handle: ReplicaHandle,
    pub record: watch::Sender<ReplicaRecord>,
    /// Whether the replica's node is cut off from the rest of the cluster.
    is_cut_off: watch::Receiver<bool>,
    notifications: Arc<LauncherNotifications>,
}

impl ReplicaRecorder {
    pub fn update(&self, change: impl FnOnce(&mut ReplicaRecord)) {
        self.record.send_modify(change);
        self.notifications.notify_replica_changed(self.handle.clone());
    }

    /// Waits until the replica's node is not cut off.
    async fn wait_for_connection(&mut self) {
        // The sender is dropped only with the whole cluster.
        let _ = self.is_cut_off.wait_for(|is_cut_off| !is_cut_off).await;
    }

    /// Records the replica's exit. A cause that was recorded earlier, such as an eviction, takes precedence.
    fn record_exit(&self, last_output: &str, exit_code: Option<i32>, cause: Cause) {
        self.update(|ReplicaRecord { observation, output }| {
            output.push_str(last_output);
            observation.state = ReplicaState::Exited;
            observation.end_time = Some(clock::now());
            observation.exit_code = exit_code;
            observation.end_cause.get_or_insert(cause);
        });
    }
}

impl FakeReplica {
    /// Creates a replica that is already placed on `node`, and starts to run its script.
    pub fn create(
        handle: ReplicaHandle,
        node: String,
        script: ReplicaScript,
        is_cut_off: watch::Receiver<bool>,
        notifications: Arc<LauncherNotifications>,
    ) -> Self {
        let observation = ReplicaObservation { state: ReplicaState::Placed, node, ..ReplicaObservation::default() };
        let record = watch::Sender::new(ReplicaRecord { observation, output: String::new() });
        let recorder = ReplicaRecorder { handle, record, is_cut_off, notifications };
        let sigterm = CancellationToken::new();
        let program = AbortOnDropHandle::new(tokio::spawn(run_script(script, recorder.clone(), sigterm.clone())));
        Self { recorder, sigterm, program }
    }

    pub fn observation(&self) -> ReplicaObservation {
        self.recorder.record.borrow().observation.clone()
    }

    /// Ends the program without a trace, as a power cut does. The replica's record stays as it is.
    pub fn cut_power(&self) {
        self.program.abort();
    }

    /// Records the replica as lost if a power cut has ended its program, as a node does once it has booted again.
    pub fn report_power_cut(&self) {
        if self.program.is_finished() && self.observation().state != ReplicaState::Exited {
            self.recorder.record_exit("", None, Cause::new(Reason::ReplicaLost, "was lost when its node restarted"));
        }
    }
}

async fn run_script(script: ReplicaScript, mut recorder: ReplicaRecorder, sigterm: CancellationToken) {
    recorder.wait_for_connection().await;
    let stopped = Cause::new(Reason::Stopped, "was stopped");
    if let ReplicaScript::NeverStart(obstacle) = script {
        recorder.update(|record| record.observation.start_obstacle = Some(obstacle));
        sigterm.cancelled().await;
        return recorder.record_exit("", None, stopped);
    }

    recorder.update(|ReplicaRecord { observation, output }| {
        observation.state = ReplicaState::Running;
        observation.start_time = Some(clock::now());
        *output = format!("started {}\n", recorder.handle.attempt.number);
    });

    match script {
        ReplicaScript::NeverStop => return,
        ReplicaScript::ExitAtOnceWhenStopped => {
            sigterm.cancelled().await;
            return recorder.record_exit("", Some(0), stopped);
        }
        ReplicaScript::Exit { after, code } if sigterm.run_until_cancelled(sleep(after)).await.is_some() => {
            let reason = if code == 0 { Reason::Completed } else { Reason::NonzeroExit };
            let cause = Cause::new(reason, format!("exited with code {code}"));
            recorder.wait_for_connection().await;
            return recorder.record_exit("finished\n", Some(code), cause);
        }
        _ => sigterm.cancelled().await,
    }
    sleep(SAVE_TIME).await;
    recorder.wait_for_connection().await;
    recorder.record_exit("saved\n", Some(0), stopped);
}
