//! What a replica's folder and keeper say of its state.

use std::io;

use super::{Local, NODE, folder::Status};
use crate::{
    domain::lifecycle::{Cause, Sighting},
    launcher::Handle,
    proto::{Reason, ReplicaState},
};

impl Local {
    pub(super) fn sight(&self, replica: &Handle) -> io::Result<Option<Sighting>> {
        // A keeper writes its last status before it exits, so liveness is read first.
        let alive = self.is_alive(replica);
        let status = self.folder(replica).status()?;
        let end_time = if let Some(Status::Exited { end, .. }) = status {
            jiff::Timestamp::from_millisecond(end).ok()
        } else {
            None
        };
        let (start_time, exit_code, verdict) = match status {
            None if !alive => return Ok(None),
            None | Some(Status::Starting | Status::AwaitingCode) if alive => (None, None, None),
            Some(Status::Running { start, .. }) if alive => (Some(start), None, None),
            Some(Status::NotStarted { reason, why }) => {
                (None, None, Some(Cause::new(reason.try_into().unwrap_or_default(), why)))
            }
            Some(Status::Exited { start, code, stopped, .. }) => {
                let verdict = if stopped { Cause::new(Reason::Stopped, "was stopped") } else { Cause::of_exit(code) };
                (Some(start), Some(code), Some(verdict))
            }
            orphaned => {
                let start = if let Some(Status::Running { start, .. }) = orphaned { Some(start) } else { None };
                let why = "was lost: the machine restarted, or the process that kept it was killed";
                (start, None, Some(Cause::new(Reason::ReplicaLost, why)))
            }
        };
        let state = match (&verdict, start_time) {
            (Some(_), _) => ReplicaState::Exited,
            (None, Some(_)) => ReplicaState::Running,
            (None, None) => ReplicaState::Placed,
        };
        let start_time = start_time.and_then(|time| jiff::Timestamp::from_millisecond(time).ok());
        Ok(Some(Sighting {
            state,
            node: NODE.into(),
            start_time,
            end_time,
            last_output: exit_code.and_then(|_| self.folder(replica).last_output()),
            exit_code,
            verdict,
            ..Sighting::default()
        }))
    }
}
