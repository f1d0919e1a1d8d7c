//! Creating an attempt's replicas, and looking at them.

use std::time::Duration;

use tokio::time::sleep;

use super::{AttemptReconciler, checkpoint_resume, map_concurrently};
use crate::{
    control::{ControlLoopError, Controller},
    domain::{
        artifacts::{checkpoints::LATEST_CHECKPOINT_VARIABLE, report},
        lifecycle::{Cause, ReplicaObservation},
    },
    launcher::{LaunchError, LeadershipCheck, ObserveOptions, ReplicaHandle, StartParameters},
    proto::{Reason, ReplicaState, TaskKind, TaskState},
    store::ReplicaLogId,
};

/// Between so many, a kill or a refusal is noticed.
const LAUNCH_BATCH_SIZE: usize = 64;
/// How much later than a failure its cause may be seen. A kubelet looks at its containers once a second.
const ROOT_CAUSE_WAIT: Duration = Duration::from_secs(2);

fn observation_from_launch(started: &Result<(), LaunchError>) -> ReplicaObservation {
    match started {
        Ok(()) => ReplicaObservation { state: ReplicaState::Created, ..ReplicaObservation::default() },
        Err(LaunchError::Permanent(cause)) => ReplicaObservation::ended(cause.clone()),
        Err(LaunchError::Transient(why) | LaunchError::Forbidden(why)) => {
            let obstacle = Cause::new(Reason::LauncherUnavailable, format!("is not created yet, since {why}"));
            ReplicaObservation { start_obstacle: Some(obstacle), ..ReplicaObservation::default() }
        }
    }
}

#[async_trait::async_trait]
impl LeadershipCheck for Controller {
    async fn confirm_still_leader(&self) -> Result<(), LaunchError> {
        self.store.confirm_term().await.map_err(|error| LaunchError::Transient(error.client_message()))
    }
}

impl AttemptReconciler {
    fn launch_inputs(&self, replica: &ReplicaHandle) -> StartParameters {
        let keys = self.control.store.keys();
        let variables = [
            (
                report::REPORT_TOKEN_VARIABLE,
                keys.report_token(&ReplicaLogId { attempt: self.id, replica: replica.replica.clone() }),
            ),
            (report::REPORT_ADDRESS_VARIABLE, self.control.settings.report_address.clone().unwrap_or_default()),
            (LATEST_CHECKPOINT_VARIABLE, self.attempt().map_or("", |attempt| attempt.latest_checkpoint()).to_owned()),
        ];
        let variables =
            variables.into_iter().filter(|(_, value)| self.task.kind() == TaskKind::Job && !value.is_empty());
        StartParameters {
            notebook_token: keys.notebook_token(self.id),
            leadership_check: Some(self.control.clone()),
            env: variables.map(|(name, value)| (name.to_owned(), value)).collect(),
        }
    }

    /// Returns whether there is more to launch.
    pub(super) async fn launch_pending_replicas(&mut self) -> Result<bool, ControlLoopError> {
        let pending = self.replicas().filter(|(_, replica, _)| replica.state() == ReplicaState::Pending);
        let mut pending = Vec::from_iter(pending.map(|(position, ..)| position));
        if pending.is_empty()
            || self.task.state() != TaskState::Starting
            || checkpoint_resume::needs_checkpoint_lookup(&self.task)
        {
            self.intent = None;
            return Ok(false);
        }
        let later = pending.split_off(pending.len().min(LAUNCH_BATCH_SIZE));
        let (launcher, is_first_round) = (self.control.launcher.clone(), self.intent.is_none());
        let gathered = if is_first_round && self.handles.len() > 1 {
            launcher.create_peer_service(&self.handles[0]).await
        } else {
            Ok(())
        };
        if is_first_round && gathered.is_ok() {
            self.intent = Some(self.control.store.admitted_attempt(self.id).await?.unwrap_or_default());
        }
        let outcomes = match &self.intent {
            None => vec![gathered],
            Some(intent) => {
                let start = |position: usize| {
                    let (launcher, handle) = (&launcher, &self.handles[position]);
                    let (definition, given) = (
                        intent.replicas.get(position).map_or("", |replica| &replica.definition),
                        self.launch_inputs(handle),
                    );
                    async move { launcher.start_replica(handle, definition, &given).await }
                };
                map_concurrently(pending.clone(), start).await
            }
        };
        self.record_observations(pending.into_iter().zip(outcomes.iter().map(observation_from_launch)).collect())
            .await?;
        let passing =
            outcomes.into_iter().filter_map(Result::err).find(|error| !matches!(error, LaunchError::Permanent(_)));
        match passing {
            Some(error) if self.task.state() == TaskState::Starting => Err(error.into()),
            _ => Ok(!later.is_empty()),
        }
    }

    async fn fetch_observations(&self, fresh: bool) -> Result<Vec<(usize, ReplicaObservation)>, LaunchError> {
        let (stopping, launcher) = (self.task.state() == TaskState::Stopping, &self.control.launcher);
        let gone = || {
            ReplicaObservation::ended(Cause::new(Reason::ReplicaLost, "was lost: its pod or process no longer exists"))
        };
        let mut looks = Vec::new();
        for (position, replica, handle) in self.replicas() {
            let unconfirmed = replica.state() == ReplicaState::Pending;
            if replica.state() != ReplicaState::Exited && (stopping || !unconfirmed) {
                looks.push((
                    position,
                    handle.clone(),
                    ObserveOptions {
                        may_be_stopping: stopping,
                        should_bypass_cache: fresh,
                        is_start_unconfirmed: unconfirmed,
                    },
                ));
            }
        }
        let look = |(position, handle, look)| async move {
            Ok((position, launcher.observe_replica(&handle, look).await?.unwrap_or_else(gone)))
        };
        map_concurrently(looks, look).await.into_iter().collect()
    }

    pub(super) async fn observe_replicas(&mut self, fresh: bool) -> Result<(), ControlLoopError> {
        let mut sightings = self.fetch_observations(fresh).await?;
        // The failure that caused this one may not have been seen yet.
        let may_have_cause = self.handles.len() > 1 && self.task.state() != TaskState::Stopping;
        if may_have_cause && sightings.iter().any(|(_, sighting)| sighting.has_failed()) {
            sleep(ROOT_CAUSE_WAIT).await;
            sightings = self.fetch_observations(fresh).await?;
        }
        self.record_observations(sightings).await?;
        let started = self.replicas().filter(|(_, replica, _)| replica.start_time.is_some());
        for handle in Vec::from_iter(started.map(|(.., handle)| handle.clone())) {
            self.log_collectors.ensure_started(&self.control, handle);
        }
        Ok(())
    }
}
