//! Implements the launcher traits for `FakeLauncher`, which supports no sessions, storages or secrets.

use std::collections::HashSet;

use async_trait::async_trait;
use futures::{StreamExt, stream::BoxStream};
use tokio::sync::watch;

use super::{FakeLauncher, ReplicaEvent, replica::FakeReplica};
use crate::{
    clock,
    domain::{
        base::{high_water_mark::HighWaterMark, id::TaskId, path::ResolvedTaskPath},
        cluster::node::ClusterCapacity,
        lifecycle::ReplicaObservation,
        tenancy::{directory::Directory, task_inputs::TaskInputs},
    },
    launcher::{
        AwaitedDelivery, CapacitySource, InstallationState, LaunchError, Launcher, LauncherNotifications,
        ObserveOptions, ProbedActivity, ReplicaDefiner, ReplicaDefinitions, ReplicaHandle, ReplicaLogs, ReplicaOutput,
        ReplicaRunner, ReplicaSessions, StartParameters, StorageAndSecrets, TaskProber,
        session::{PortConnection, SessionInputStream, SessionOutputStream, SessionPrivilege, SessionTarget},
    },
    plan::{AttemptPlan, PeerAddress},
    proto::{Check, ReplicaState, Task, TaskSpec},
};

fn unsupported<T>(feature: &str) -> Result<T, LaunchError> {
    Err(LaunchError::permanent(format!("the fake launcher has no {feature}")))
}

impl Launcher for FakeLauncher {
    fn name(&self) -> &'static str {
        "fake"
    }
}

#[async_trait]
impl ReplicaDefiner for FakeLauncher {
    fn peer_addresses(&self, plan: &AttemptPlan) -> Vec<PeerAddress> {
        plan.replicas.iter().map(|replica| PeerAddress { host: replica.name(), port: 2222 }).collect()
    }

    /// A fake replica's definition is only the name of its node.
    fn define_replicas(&self, plan: &AttemptPlan) -> ReplicaDefinitions {
        let replicas = plan.replicas.iter().map(|replica| replica.node.clone()).collect();
        ReplicaDefinitions { namespace: String::new(), http_port: 0, replicas, notes: Vec::new() }
    }

    async fn dry_run(&self, _plan: &AttemptPlan) -> Result<(), LaunchError> {
        self.cluster.lock().create_error.clone().map_or(Ok(()), Err)
    }
}

#[async_trait]
impl ReplicaRunner for FakeLauncher {
    fn notifications(&self) -> &LauncherNotifications {
        &self.notifications
    }

    async fn list_replicas(&self, _namespaces: &[&str]) -> Result<HashSet<ReplicaHandle>, LaunchError> {
        Ok(self.cluster.lock().replicas.keys().cloned().collect())
    }

    async fn create_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        self.change_cluster(|cluster| cluster.peer_services.insert(replica.attempt)).await.map(drop)
    }

    async fn delete_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        self.change_cluster(|cluster| cluster.peer_services.remove(&replica.attempt)).await.map(drop)
    }

    async fn start_replica(
        &self,
        handle: &ReplicaHandle,
        node: &str,
        parameters: &StartParameters,
    ) -> Result<(), LaunchError> {
        if let Some(leadership_check) = &parameters.leadership_check {
            leadership_check.confirm_still_leader().await?;
        }
        self.change_cluster(|cluster| {
            if cluster.replicas.contains_key(handle) {
                return Ok(());
            }
            if let Some(error) = &cluster.create_error {
                return Err(error.clone());
            }
            let own_script = cluster.scripts.get(&handle.attempt.task);
            let own_script = own_script.map(|script| script(handle.attempt.number, &handle.replica));
            let Some(script) = own_script.or_else(|| cluster.default_script.clone()) else {
                return unsupported("script for this task");
            };
            let is_cut_off = cluster.cut_off_nodes.entry(node.to_owned()).or_default().subscribe();
            let notifications = self.notifications.clone();
            let replica = FakeReplica::create(handle.clone(), node.to_owned(), script, is_cut_off, notifications);
            cluster.replicas.insert(handle.clone(), replica);
            cluster.history.push(ReplicaEvent::Created { handle: handle.clone(), node: node.to_owned() });
            Ok(())
        })
        .await?
    }

    async fn awaited_delivery(&self, _replica: &ReplicaHandle) -> Result<Option<AwaitedDelivery>, LaunchError> {
        Ok(None)
    }

    async fn deliver_to_replica(
        &self,
        _replica: &ReplicaHandle,
        _delivery: AwaitedDelivery,
        _size: u64,
        _bytes: SessionInputStream,
    ) -> Result<(), LaunchError> {
        unsupported("deliveries")
    }

    async fn observe_replica(
        &self,
        replica: &ReplicaHandle,
        _options: ObserveOptions,
    ) -> Result<Option<ReplicaObservation>, LaunchError> {
        let cluster = self.cluster.lock();
        cluster.check_api_is_up()?;
        Ok(cluster.replicas.get(replica).map(FakeReplica::observation))
    }

    async fn stop_replica(&self, handle: &ReplicaHandle) -> Result<(), LaunchError> {
        self.change_cluster(|cluster| cluster.replicas.get(handle).map(|replica| replica.sigterm.cancel())).await?;
        Ok(())
    }

    async fn remove_replica(&self, handle: &ReplicaHandle, force: bool) -> Result<bool, LaunchError> {
        self.change_cluster(|cluster| {
            let Some(replica) = cluster.replicas.get(handle) else { return true };
            if !force && replica.observation().state != ReplicaState::Exited {
                replica.sigterm.cancel();
                return false;
            }
            cluster.replicas.remove(handle);
            cluster.history.push(ReplicaEvent::Removed(handle.clone()));
            self.notifications.attempt_changes.notify(&handle.attempt);
            true
        })
        .await
    }
}

#[async_trait]
impl ReplicaLogs for FakeLauncher {
    /// The fake launcher's `position` is the number of bytes that have been read, as a little-endian `usize`.
    fn stream_output(&self, replica: &ReplicaHandle, position: &[u8]) -> BoxStream<'static, ReplicaOutput> {
        let mut offset = position.try_into().map_or(0, usize::from_le_bytes);
        let changes = self.cluster.lock().replicas.get(replica).map(|replica| replica.recorder.record.subscribe());
        let outputs = async_stream::stream! {
            let Some(mut changes) = changes else { return };
            loop {
                let record = changes.borrow_and_update().clone();
                if offset < record.output.len() {
                    let mut output = ReplicaOutput::default();
                    output.text.push(clock::now().as_millisecond(), &record.output.as_bytes()[offset..]);
                    offset = record.output.len();
                    output.position = offset.to_le_bytes().into();
                    yield output;
                }
                if record.observation.state == ReplicaState::Exited || changes.changed().await.is_err() {
                    return;
                }
            }
        };
        outputs.boxed()
    }

    /// Changes nothing. The call follows each commit of a replica's output, so it counts as a step at which a test may
    /// crash the control loops.
    async fn acknowledge_stored_output(&self, _replica: &ReplicaHandle, _position: &[u8]) {
        self.crash_countdown.count_step().await;
    }
}

#[async_trait]
impl ReplicaSessions for FakeLauncher {
    async fn open_session(
        &self,
        _replica: &ReplicaHandle,
        _target: SessionTarget,
        _privilege: SessionPrivilege,
        _input: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        unsupported("sessions")
    }

    async fn connect_to_port(&self, _: &ReplicaHandle, _port: u16) -> Result<Box<dyn PortConnection>, LaunchError> {
        unsupported("ports")
    }
}

#[async_trait]
impl StorageAndSecrets for FakeLauncher {
    fn locate_path(&self, _: TaskId, _: &TaskSpec, _: &TaskInputs, _path: &str) -> Option<ResolvedTaskPath> {
        None
    }

    async fn set_personal_secret(&self, _user: &str, _name: &str, _value: Option<&str>) -> Result<(), LaunchError> {
        unsupported("secrets")
    }
}

impl CapacitySource for FakeLauncher {
    fn capacity(&self) -> watch::Receiver<Option<ClusterCapacity>> {
        self.capacity.subscribe()
    }
}

#[async_trait]
impl InstallationState for FakeLauncher {
    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError> {
        Ok(self.cluster.lock().high_water_mark)
    }

    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError> {
        self.cluster.lock().high_water_mark = mark;
        Ok(())
    }

    async fn run_diagnostic_checks(&self, _directory: &Directory) -> Vec<Check> {
        Vec::new()
    }
}

#[async_trait]
impl TaskProber for FakeLauncher {
    async fn probe(&self, _task: &Task, _replica: &ReplicaHandle) -> Result<ProbedActivity, String> {
        Ok(ProbedActivity::default())
    }
}
