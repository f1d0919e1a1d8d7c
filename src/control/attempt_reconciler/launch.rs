//! This part of the attempt reconciler creates an attempt's replicas, and observes what becomes of them.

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

/// The smallest size of a batch of replicas that one pass launches, except for the last batch. Between batches, the
/// reconciler notices if the task was killed or a replica was refused.
const MIN_LAUNCH_BATCH_SIZE: usize = 64;
/// The most batches in which an attempt is launched. Each pass looks at every replica, so batches of a fixed size would
/// take quadratic time.
const MAX_LAUNCH_BATCHES: usize = 8;
/// How long to wait, after a replica has failed, for another replica's failure that may have caused the first. A
/// kubelet checks its containers once a second, and a program may exit more slowly than the peers that it has broken, so
/// the cause can be seen later than its effect. Stopping the other replicas at once would hide how they ended.
const ROOT_CAUSE_WAIT: Duration = Duration::from_secs(2);

/// Converts the outcome of `start_replica` into an observation of the replica.
fn observation_from_launch(outcome: &Result<(), LaunchError>) -> ReplicaObservation {
    match outcome {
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
    /// The tokens and variables that a replica gets at its start, and that its stored definition leaves out.
    fn start_parameters(&self, replica: &ReplicaHandle) -> StartParameters {
        let keys = self.control.store.keys();
        let log_id = ReplicaLogId { attempt: self.id, replica: replica.replica.clone() };
        let variables = [
            (report::REPORT_TOKEN_VARIABLE, keys.report_token(&log_id)),
            (report::REPORT_ADDRESS_VARIABLE, self.control.settings.report_address.clone().unwrap_or_default()),
            (LATEST_CHECKPOINT_VARIABLE, self.attempt().map_or("", |attempt| attempt.latest_checkpoint()).to_owned()),
        ];
        let framework_launch = self.task.spec.as_ref().and_then(|spec| spec.framework_launch());
        let peer_token = framework_launch.map(|launch| (launch.token_variable, keys.peer_token(self.id)));
        let variables = variables
            .into_iter()
            .chain(peer_token)
            .filter(|(_, value)| self.task.kind() == TaskKind::Job && !value.is_empty());
        StartParameters {
            notebook_token: keys.notebook_token(self.id),
            leadership_check: Some(self.control.clone()),
            env: variables.map(|(name, value)| (name.to_owned(), value)).collect(),
        }
    }

    /// Launches one batch of the replicas that are still pending. Returns whether more remain to be launched.
    pub(super) async fn launch_pending_replicas(&mut self) -> Result<bool, ControlLoopError> {
        let pending = self.replicas().filter(|(_, replica, _)| replica.state() == ReplicaState::Pending);
        let mut pending = Vec::from_iter(pending.map(|(position, ..)| position));
        if pending.is_empty()
            || self.task.state() != TaskState::Starting
            || checkpoint_resume::needs_checkpoint_lookup(&self.task)
        {
            self.admitted_attempt = None;
            return Ok(false);
        }
        let batch_size = self.handles.len().div_ceil(MAX_LAUNCH_BATCHES).max(MIN_LAUNCH_BATCH_SIZE);
        let later_batches = pending.split_off(pending.len().min(batch_size));

        // Before its first batch, an attempt with several replicas gets the peer service through which its replicas
        // find each other.
        let launcher = self.control.launcher.clone();
        let is_first_batch = self.admitted_attempt.is_none();
        let peer_service_outcome = if is_first_batch && self.handles.len() > 1 {
            launcher.create_peer_service(&self.handles[0]).await
        } else {
            Ok(())
        };
        if is_first_batch && peer_service_outcome.is_ok() {
            self.admitted_attempt =
                Some(Box::new(self.control.store.admitted_attempt(self.id).await?.unwrap_or_default()));
        }

        let outcomes = match &self.admitted_attempt {
            // The peer service could not be created. That is recorded as the outcome of the first pending replica.
            None => vec![peer_service_outcome],
            Some(admitted_attempt) => {
                let start = |position: usize| {
                    let launcher = &launcher;
                    let handle = &self.handles[position];
                    let definition = admitted_attempt.replicas.get(position).map_or("", |replica| &replica.definition);
                    let parameters = self.start_parameters(handle);
                    async move { launcher.start_replica(handle, definition, &parameters).await }
                };
                map_concurrently(pending.clone(), start).await
            }
        };
        let observations = pending.into_iter().zip(outcomes.iter().map(observation_from_launch)).collect();
        self.record_observations(observations).await?;

        let retryable_error =
            outcomes.into_iter().filter_map(Result::err).find(|error| !matches!(error, LaunchError::Permanent(_)));
        match retryable_error {
            Some(error) if self.task.state() == TaskState::Starting => Err(error.into()),
            _ => Ok(!later_batches.is_empty()),
        }
    }

    /// Asks the launcher about each replica that has not exited. A pending replica is included only while the attempt
    /// stops, because a call to create it may have taken effect although the call seemed to fail. Each observation
    /// comes with its replica's position in the attempt.
    async fn fetch_observations(
        &self,
        should_bypass_cache: bool,
    ) -> Result<Vec<(usize, ReplicaObservation)>, LaunchError> {
        let is_stopping = self.task.state() == TaskState::Stopping;
        let mut requests = Vec::new();
        for (position, replica, handle) in self.replicas() {
            let is_start_unconfirmed = replica.state() == ReplicaState::Pending;
            if replica.state() != ReplicaState::Exited && (is_stopping || !is_start_unconfirmed) {
                let options =
                    ObserveOptions { may_be_stopping: is_stopping, should_bypass_cache, is_start_unconfirmed };
                requests.push((position, handle.clone(), options));
            }
        }

        let launcher = &self.control.launcher;
        let lost_observation = || {
            ReplicaObservation::ended(Cause::new(Reason::ReplicaLost, "was lost: its pod or process no longer exists"))
        };
        let observe = |(position, handle, options)| async move {
            Ok((position, launcher.observe_replica(&handle, options).await?.unwrap_or_else(lost_observation)))
        };
        map_concurrently(requests, observe).await.into_iter().collect()
    }

    /// Stores the replicas' current states, and starts a log collector for each replica that has started.
    pub(super) async fn observe_replicas(&mut self, should_bypass_cache: bool) -> Result<(), ControlLoopError> {
        let mut observations = self.fetch_observations(should_bypass_cache).await?;
        // One replica's failure may be the effect of another replica's failure that has not been seen yet.
        let may_have_root_cause = self.task.state() != TaskState::Stopping
            && observations.iter().any(|(_, observation)| observation.has_failed())
            && observations.iter().any(|(_, observation)| observation.end_cause.is_none());
        if may_have_root_cause {
            sleep(ROOT_CAUSE_WAIT).await;
            observations = self.fetch_observations(should_bypass_cache).await?;
        }
        self.record_observations(observations).await?;

        let started = self.replicas().filter(|(_, replica, _)| replica.start_time.is_some());
        for handle in Vec::from_iter(started.map(|(.., handle)| handle.clone())) {
            self.log_collectors.ensure_started(&self.control, handle);
        }
        Ok(())
    }
}
