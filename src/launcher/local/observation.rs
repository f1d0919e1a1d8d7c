//! What a replica's folder and keeper say of its state.

use std::io;

use super::{LocalLauncher, NODE_NAME, replica_folder::SupervisorStatus};
use crate::{
    domain::lifecycle::{Cause, ReplicaObservation},
    launcher::ReplicaHandle,
    proto::{Reason, ReplicaState},
};

impl LocalLauncher {
    pub(super) fn read_observation(&self, replica: &ReplicaHandle) -> io::Result<Option<ReplicaObservation>> {
        // A keeper writes its last status before it exits, so liveness is read first.
        let alive = self.is_supervisor_alive(replica);
        let status = self.replica_folder(replica).read_status()?;
        let end_time = if let Some(SupervisorStatus::Exited { end, .. }) = status {
            jiff::Timestamp::from_millisecond(end).ok()
        } else {
            None
        };
        let (start_time, exit_code, verdict) = match status {
            None if !alive => return Ok(None),
            None | Some(SupervisorStatus::Starting | SupervisorStatus::AwaitingCode) if alive => (None, None, None),
            Some(SupervisorStatus::Running { start, .. }) if alive => (Some(start), None, None),
            Some(SupervisorStatus::NotStarted { reason, why }) => {
                (None, None, Some(Cause::new(reason.try_into().unwrap_or_default(), why)))
            }
            Some(SupervisorStatus::Exited { start, code, stopped, .. }) => {
                let verdict =
                    if stopped { Cause::new(Reason::Stopped, "was stopped") } else { Cause::from_exit_code(code) };
                (Some(start), Some(code), Some(verdict))
            }
            orphaned => {
                let start =
                    if let Some(SupervisorStatus::Running { start, .. }) = orphaned { Some(start) } else { None };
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
        Ok(Some(ReplicaObservation {
            state,
            node: NODE_NAME.into(),
            start_time,
            end_time,
            last_output_time: exit_code.and_then(|_| self.replica_folder(replica).last_output_time()),
            exit_code,
            end_cause: verdict,
            ..ReplicaObservation::default()
        }))
    }
}
