//! Declares how a launcher defines replicas, and how it starts, observes, stops and removes them.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;

use super::{LaunchError, ReplicaHandle, session::SessionInputStream};
use crate::{
    domain::{
        Error, base::id::AttemptId, lifecycle::ReplicaObservation, spec::ParsedSpec, tenancy::task_inputs::TaskInputs,
    },
    notify::{Notifier, PendingSet},
    plan::{AttemptPlan, PeerAddress},
};

/// Works out what an attempt's replicas would be, and whether they could run. None of these methods creates a replica.
#[async_trait]
pub trait ReplicaDefiner: Send + Sync {
    /// Checks that this launcher can give a task the folders, storages and secrets in `inputs`. An error says why the
    /// launcher cannot.
    fn check_task_inputs(&self, _inputs: &TaskInputs) -> Result<(), String> {
        Ok(())
    }

    /// Checks a new task's spec against the launcher's settings.
    fn check_spec(&self, _spec: &ParsedSpec) -> Result<(), Error> {
        Ok(())
    }

    /// Returns the address at which each of the plan's replicas would listen for the others.
    fn peer_addresses(&self, plan: &AttemptPlan) -> Vec<PeerAddress>;

    /// Describes what `start_replica` would create for each of the plan's replicas.
    fn define_replicas(&self, plan: &AttemptPlan) -> ReplicaDefinitions;

    /// Asks the cluster whether it would admit the plan's replicas now.
    async fn dry_run(&self, _plan: &AttemptPlan) -> Result<(), LaunchError> {
        Ok(())
    }
}

/// Starts, observes, stops and removes replicas from their stored definitions.
#[async_trait]
pub trait ReplicaRunner: Send + Sync {
    /// Returns the channels through which the launcher announces that a replica may have changed.
    fn notifications(&self) -> &LauncherNotifications;

    /// Watches the virtual clusters' namespaces, where orphaned replicas may remain. `""` stands for the launcher's own
    /// namespace.
    fn watch_namespaces(&self, _namespaces: &[&str]) {}

    /// Lists the replicas that exist now, without using a cache. `namespaces` are as for `watch_namespaces`.
    async fn list_replicas(&self, namespaces: &[&str]) -> Result<HashSet<ReplicaHandle>, LaunchError>;

    /// Returns the command-line flag with which the server must be started to find a live replica that has this
    /// definition, or `None` if no flag is needed.
    fn flag_needed_to_adopt(&self, _definition: &str) -> Option<String> {
        None
    }

    /// Lets the replicas of an attempt find each other by name. Call it before starting any of them, with the handle
    /// of any one replica.
    async fn create_peer_service(&self, _replica: &ReplicaHandle) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Undoes `create_peer_service`. Does nothing if there is no such service.
    async fn delete_peer_service(&self, _replica: &ReplicaHandle) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Creates the replica, or takes over the existing replica if an earlier call has created it.
    async fn start_replica(
        &self,
        replica: &ReplicaHandle,
        definition: &str,
        parameters: &StartParameters,
    ) -> Result<(), LaunchError>;

    /// Returns what the replica needs from the server before its program can start. A notification follows whenever
    /// the answer changes.
    async fn awaited_delivery(&self, replica: &ReplicaHandle) -> Result<Option<AwaitedDelivery>, LaunchError>;

    /// Sends a replica what it waits for. The delivery takes effect only if `bytes` carries exactly `size` bytes.
    async fn deliver_to_replica(
        &self,
        replica: &ReplicaHandle,
        delivery: AwaitedDelivery,
        size: u64,
        bytes: SessionInputStream,
    ) -> Result<(), LaunchError>;

    /// Returns the replica's current state, or `None` only if the replica certainly does not exist.
    async fn observe_replica(
        &self,
        replica: &ReplicaHandle,
        options: ObserveOptions,
    ) -> Result<Option<ReplicaObservation>, LaunchError>;

    /// Sends SIGTERM now, and SIGKILL after the grace period. The outcome stays observable until `remove_replica`.
    async fn stop_replica(&self, replica: &ReplicaHandle) -> Result<(), LaunchError>;

    /// Removes the replica and everything that was created for it, and returns whether the removal is complete. If it
    /// is not complete, a notification will follow. With `force`, the launcher does not wait for the replica's node to
    /// confirm.
    async fn remove_replica(&self, replica: &ReplicaHandle, force: bool) -> Result<bool, LaunchError>;
}

/// What a launcher would create for one attempt.
pub struct ReplicaDefinitions {
    /// The Kubernetes namespace of the replicas. It is empty for the local launcher.
    pub namespace: String,
    /// The port on which the task serves HTTP, or 0 if its kind serves none.
    pub http_port: u16,
    /// The definition of each replica as JSON, in the order of the plan's replicas.
    pub replicas: Vec<String>,
    /// What the task's owner should know, such as parts of the spec that are ignored.
    pub notes: Vec<String>,
}

/// The values, such as tokens, that a replica is given at its start and that its stored definition leaves out.
#[derive(Clone, Default)]
pub struct StartParameters {
    /// The token that Jupyter demands. Only a notebook uses it.
    pub notebook_token: String,
    /// Variables to add to the program's environment.
    pub env: BTreeMap<String, String>,
    /// The check to make before the replica may run. It is `None` for a replica that any server may start.
    pub leadership_check: Option<Arc<dyn LeadershipCheck>>,
}

/// Confirms that this server is still the leader. A launcher that several servers share makes this check after it has
/// created a replica, and before it lets the replica run.
#[async_trait]
pub trait LeadershipCheck: Send + Sync {
    /// Fails if another server has become the leader, or if the answer is unknown.
    async fn confirm_still_leader(&self) -> Result<(), LaunchError>;
}

/// What a replica needs from the server before its program starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum AwaitedDelivery {
    /// The archive of the task's uploaded code.
    Code,
    /// An empty delivery which says that all replicas have addresses, so that it is time to look up their names.
    ResolvePeers,
    /// An empty delivery which ends the same wait as `ResolvePeers`, but lets the replica go on without the lookup.
    SkipPeerResolution,
}

/// What the caller of `observe_replica` knows about the replica, and how current the answer must be.
#[derive(Debug, Clone, Copy, Default)]
pub struct ObserveOptions {
    /// The replica may have been told to stop, possibly before the server restarted.
    pub may_be_stopping: bool,
    /// The answer must not come from a cache, because the caller may end the attempt on the strength of it.
    pub should_bypass_cache: bool,
    /// No call of `start_replica` for this replica is known to have succeeded.
    pub is_start_unconfirmed: bool,
}

/// The channels through which a launcher announces that a replica may have changed.
#[derive(Default)]
pub struct LauncherNotifications {
    /// Notifies an attempt's subscribers when any of its replicas may have changed.
    pub attempt_changes: Notifier<AttemptId>,
    /// Replicas that may belong to no starting, running or stopping attempt. The garbage collector checks each of them.
    pub possible_orphans: PendingSet<ReplicaHandle>,
}

impl LauncherNotifications {
    /// Notifies the subscribers of the replica's attempt. If the attempt has no subscribers, the replica is added to
    /// `possible_orphans`.
    pub fn notify_replica_changed(&self, replica: ReplicaHandle) {
        if !self.attempt_changes.notify(&replica.attempt) {
            self.possible_orphans.add(replica);
        }
    }
}
