//! Observes a local replica, from the status in its folder and from whether its supervisor, the process that runs the
//! program, is alive.

use std::io;

use super::{LocalLauncher, NODE_NAME, replica_folder::SupervisorStatus};
use crate::{
    domain::lifecycle::{Cause, ReplicaObservation},
    launcher::ReplicaHandle,
    proto::{Reason, ReplicaState},
};

impl LocalLauncher {
    /// Returns the replica's state, or `None` if the replica has neither a status nor a supervisor.
    pub(super) fn read_observation(&self, replica: &ReplicaHandle) -> io::Result<Option<ReplicaObservation>> {
        // A supervisor writes its last status before it exits, so liveness must be read before the status.
        let is_alive = self.is_supervisor_alive(replica);
        let status = self.replica_folder(replica).read_status()?;

        let to_timestamp = |millis| jiff::Timestamp::from_millisecond(millis).ok();
        let lost =
            || Cause::new(Reason::ReplicaLost, "was lost: the machine restarted, or its supervisor process was killed");
        let mut observation =
            ReplicaObservation { state: ReplicaState::Exited, node: NODE_NAME.into(), ..ReplicaObservation::default() };
        match status {
            None if !is_alive => return Ok(None),
            None | Some(SupervisorStatus::Starting | SupervisorStatus::AwaitingCode) => {
                if is_alive {
                    observation.state = ReplicaState::Placed;
                } else {
                    observation.end_cause = Some(lost());
                }
            }
            Some(SupervisorStatus::Running { start, .. }) => {
                observation.start_time = to_timestamp(start);
                if is_alive {
                    observation.state = ReplicaState::Running;
                } else {
                    observation.end_cause = Some(lost());
                }
            }
            Some(SupervisorStatus::NotStarted { reason, why }) => {
                observation.end_cause = Some(Cause::new(reason.try_into().unwrap_or_default(), why));
            }
            Some(SupervisorStatus::Exited { start, end, code, stopped, in_setup }) => {
                let cause = match (stopped, in_setup) {
                    (true, _) => Cause::new(Reason::Stopped, "was stopped"),
                    (false, true) => Cause::from_setup_exit_code(code),
                    (false, false) => Cause::from_exit_code(code),
                };
                observation.start_time = to_timestamp(start);
                observation.end_time = to_timestamp(end);
                observation.last_output_time = self.replica_folder(replica).last_output_time();
                observation.exit_code = Some(code);
                observation.end_cause = Some(cause);
            }
        }
        Ok(Some(observation))
    }
}
