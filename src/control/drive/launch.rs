//! Creating an attempt's replicas, and looking at them.

use std::time::Duration;

use tokio::time::sleep;

use super::{Driver, each};
use crate::{
    control::{Control, Setback, checkpoint_resume},
    domain::{
        checkpoints::LATEST_VARIABLE,
        lifecycle::{Cause, Sighting},
        report,
    },
    launcher::{Clearance, Given, Handle, LaunchError, Look},
    proto::{Reason, ReplicaState, TaskKind, TaskState},
    store::Source,
};

/// Between so many, a kill or a refusal is noticed.
const PER_ROUND: usize = 64;
/// How much later than a failure its cause may be seen. A kubelet looks at its containers once a second.
const LAG: Duration = Duration::from_secs(2);

fn sighting_of(started: &Result<(), LaunchError>) -> Sighting {
    match started {
        Ok(()) => Sighting { state: ReplicaState::Created, ..Sighting::default() },
        Err(LaunchError::Permanent(cause)) => Sighting::ended(cause.clone()),
        Err(LaunchError::Transient(why) | LaunchError::Forbidden(why)) => {
            let obstacle = Cause::new(Reason::LauncherUnavailable, format!("is not created yet, since {why}"));
            Sighting { obstacle: Some(obstacle), ..Sighting::default() }
        }
    }
}

#[async_trait::async_trait]
impl Clearance for Control {
    async fn check(&self) -> Result<(), LaunchError> {
        self.store.confirm_term().await.map_err(|error| LaunchError::Transient(error.for_clients()))
    }
}

impl Driver {
    fn given(&self, replica: &Handle) -> Given {
        let keys = self.control.store.keys();
        let variables = [
            (report::TOKEN_VARIABLE, keys.report_token(&Source { attempt: self.id, replica: replica.replica.clone() })),
            (report::ADDRESS_VARIABLE, self.control.settings.report_address.clone().unwrap_or_default()),
            (LATEST_VARIABLE, self.attempt().map_or("", |attempt| attempt.latest_checkpoint()).to_owned()),
        ];
        let variables =
            variables.into_iter().filter(|(_, value)| self.task.kind() == TaskKind::Job && !value.is_empty());
        Given {
            token: keys.notebook_token(self.id),
            clearance: Some(self.control.clone()),
            env: variables.map(|(name, value)| (name.to_owned(), value)).collect(),
        }
    }

    /// Returns whether there is more to launch.
    pub(super) async fn launch(&mut self) -> Result<bool, Setback> {
        let pending = self.replicas().filter(|(_, replica, _)| replica.state() == ReplicaState::Pending);
        let mut pending = Vec::from_iter(pending.map(|(position, ..)| position));
        if pending.is_empty() || self.task.state() != TaskState::Starting || checkpoint_resume::is_due(&self.task) {
            self.intent = None;
            return Ok(false);
        }
        let later = pending.split_off(pending.len().min(PER_ROUND));
        let (launcher, is_first_round) = (self.control.launcher.clone(), self.intent.is_none());
        let gathered =
            if is_first_round && self.handles.len() > 1 { launcher.gather(&self.handles[0]).await } else { Ok(()) };
        if is_first_round && gathered.is_ok() {
            self.intent = Some(self.control.store.intent(self.id).await?.unwrap_or_default());
        }
        let outcomes = match &self.intent {
            None => vec![gathered],
            Some(intent) => {
                let start = |position: usize| {
                    let (launcher, handle) = (&launcher, &self.handles[position]);
                    let (definition, given) =
                        (intent.replicas.get(position).map_or("", |replica| &replica.definition), self.given(handle));
                    async move { launcher.start(handle, definition, &given).await }
                };
                each(pending.clone(), start).await
            }
        };
        self.record(pending.into_iter().zip(outcomes.iter().map(sighting_of)).collect()).await?;
        let passing =
            outcomes.into_iter().filter_map(Result::err).find(|error| !matches!(error, LaunchError::Permanent(_)));
        match passing {
            Some(error) if self.task.state() == TaskState::Starting => Err(error.into()),
            _ => Ok(!later.is_empty()),
        }
    }

    async fn look(&self, fresh: bool) -> Result<Vec<(usize, Sighting)>, LaunchError> {
        let (stopping, launcher) = (self.task.state() == TaskState::Stopping, &self.control.launcher);
        let gone = || Sighting::ended(Cause::new(Reason::ReplicaLost, "was lost: its pod or process no longer exists"));
        let mut looks = Vec::new();
        for (position, replica, handle) in self.replicas() {
            let unconfirmed = replica.state() == ReplicaState::Pending;
            if replica.state() != ReplicaState::Exited && (stopping || !unconfirmed) {
                looks.push((position, handle.clone(), Look { stopping, fresh, unconfirmed }));
            }
        }
        let look = |(position, handle, look)| async move {
            Ok((position, launcher.observe(&handle, look).await?.unwrap_or_else(gone)))
        };
        each(looks, look).await.into_iter().collect()
    }

    pub(super) async fn observe(&mut self, fresh: bool) -> Result<(), Setback> {
        let mut sightings = self.look(fresh).await?;
        // The failure that caused this one may not have been seen yet.
        let may_have_cause = self.handles.len() > 1 && self.task.state() != TaskState::Stopping;
        if may_have_cause && sightings.iter().any(|(_, sighting)| sighting.has_failed()) {
            sleep(LAG).await;
            sightings = self.look(fresh).await?;
        }
        self.record(sightings).await?;
        let started = self.replicas().filter(|(_, replica, _)| replica.start_time.is_some());
        for handle in Vec::from_iter(started.map(|(.., handle)| handle.clone())) {
            self.collectors.ensure(&self.control, handle);
        }
        Ok(())
    }
}
