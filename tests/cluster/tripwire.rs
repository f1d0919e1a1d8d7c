//! Kills a server just before, or just after, one of the writes that a proxy sees it make.

use std::sync::Mutex;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::sync::watch;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Side {
    Before,
    After,
}

#[derive(Default)]
pub struct Tripwire {
    /// How many writes it lets pass first.
    armed: Mutex<Option<(usize, Side, Pid)>>,
    tripped: watch::Sender<bool>,
    /// With each change, the connections that are open fall silent for good.
    pub silence: watch::Sender<()>,
}

/// What a proxy does with a write.
pub enum Verdict {
    Pass,
    Drop,
    /// It passes, and once it is answered the proxy calls `trip`.
    Last(Pid),
}

impl Tripwire {
    pub fn arm(&self, passing: usize, side: Side, server: Pid) {
        self.tripped.send_replace(false);
        *self.armed.lock().unwrap() = Some((passing, side, server));
    }

    /// Returns whether it was still armed.
    pub fn disarm(&self) -> bool {
        self.armed.lock().unwrap().take().is_some()
    }

    pub fn judge(&self) -> Verdict {
        let mut armed = self.armed.lock().unwrap();
        match armed.take() {
            Some((0, Side::After, server)) => return Verdict::Last(server),
            Some((0, Side::Before, server)) => {
                self.trip(server);
                return Verdict::Drop;
            }
            other => *armed = other.map(|(passing, side, server)| (passing - 1, side, server)),
        }
        Verdict::Pass
    }

    pub fn trip(&self, server: Pid) {
        kill(server, Signal::SIGKILL).unwrap();
        self.tripped.send_replace(true);
    }

    pub async fn tripped(&self) {
        self.tripped.subscribe().wait_for(|tripped| *tripped).await.unwrap();
    }
}
