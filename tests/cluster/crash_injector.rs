//! A `CrashInjector` kills a server just before, or just after, a chosen write that the server makes through a proxy.
//!
//! The proxies in front of PostgreSQL and Kubernetes call `on_write` for each write that they see. For example, after
//! `arm(2, CrashTiming::After, pid)` two writes pass normally. The third write takes effect too, but the server is
//! killed before it gets the reply.

use std::sync::Mutex;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::sync::watch;

/// Whether the server is killed before or after the chosen write takes effect.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CrashTiming {
    Before,
    After,
}

/// The state that a test shares with a proxy in order to crash the server at a chosen write.
#[derive(Default)]
pub struct CrashInjector {
    /// The pending crash: how many writes may pass before it, its timing, and the server's process id.
    planned_crash: Mutex<Option<(usize, CrashTiming, Pid)>>,
    /// Whether the server has been killed since the last call of `arm`.
    killed: watch::Sender<bool>,
    /// Sending on this channel makes the database proxy's open connections fall silent for good.
    pub silence: watch::Sender<()>,
}

/// What a proxy must do with a write.
pub enum WriteAction {
    Forward,
    /// The server has been killed, and the write must not be forwarded.
    Discard,
    /// The proxy forwards the write, and calls `kill_server` instead of delivering the reply.
    ForwardThenKill(Pid),
}

impl CrashInjector {
    /// Plans a crash at the write that follows the next `writes_to_pass` writes.
    pub fn arm(&self, writes_to_pass: usize, timing: CrashTiming, server: Pid) {
        self.killed.send_replace(false);
        *self.planned_crash.lock().unwrap() = Some((writes_to_pass, timing, server));
    }

    /// Cancels the planned crash. Returns whether the crash was still pending.
    pub fn disarm(&self) -> bool {
        self.planned_crash.lock().unwrap().take().is_some()
    }

    /// Counts a write and decides what happens to it. If the crash is due before this write, kills the server.
    pub fn on_write(&self) -> WriteAction {
        let mut planned_crash = self.planned_crash.lock().unwrap();
        match planned_crash.take() {
            Some((0, CrashTiming::After, server)) => return WriteAction::ForwardThenKill(server),
            Some((0, CrashTiming::Before, server)) => {
                self.kill_server(server);
                return WriteAction::Discard;
            }
            other => {
                *planned_crash = other.map(|(writes_to_pass, timing, server)| (writes_to_pass - 1, timing, server))
            }
        }
        WriteAction::Forward
    }

    /// Kills the server with SIGKILL, and wakes the callers of `wait_for_kill`.
    pub fn kill_server(&self, server: Pid) {
        kill(server, Signal::SIGKILL).unwrap();
        self.killed.send_replace(true);
    }

    pub async fn wait_for_kill(&self) {
        self.killed.subscribe().wait_for(|killed| *killed).await.unwrap();
    }
}
