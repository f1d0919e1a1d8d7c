//! The fake launcher runs no program. A test scripts what its nodes and replicas do, and `control::tests` runs the real
//! control loops against it with a paused clock. The benchmarks use it to simulate large clusters.
//!
//! This file has the methods that tests call. `launcher_traits.rs` has the methods that the server calls.

mod crash_countdown;
mod launcher_traits;
mod replica;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::watch;

pub use self::replica::{ReplicaScript, SAVE_TIME};
use self::{crash_countdown::CrashCountdown, replica::FakeReplica};
use super::{LaunchError, LauncherNotifications, ReplicaHandle};
use crate::{
    domain::{
        base::{
            amount::ResourceAmount,
            high_water_mark::HighWaterMark,
            id::{AttemptId, TaskId},
        },
        cluster::node::{ClusterCapacity, ClusterNode, Taint, UNREACHABLE_TAINT},
        lifecycle::Cause,
    },
    proto::Reason,
};

/// How many GPUs each fake node has.
pub const GPUS_PER_NODE: u64 = 8;

/// Chooses a replica's script. Its arguments are the number of the attempt and the replica's name.
type JobScript = Box<dyn Fn(i32, &str) -> ReplicaScript + Send>;

/// A launcher whose cluster exists only in memory, and outlasts any crash of the control loops.
pub struct FakeLauncher {
    cluster: Mutex<FakeCluster>,
    capacity: watch::Sender<Option<ClusterCapacity>>,
    notifications: Arc<LauncherNotifications>,
    pub crash_countdown: CrashCountdown,
}

/// Something that has happened to a replica.
#[derive(Debug, Clone)]
pub enum ReplicaEvent {
    Created { handle: ReplicaHandle, node: String },
    Removed(ReplicaHandle),
}

#[derive(Default)]
struct FakeCluster {
    scripts: HashMap<TaskId, JobScript>,
    /// The script of each new replica whose task is not in `scripts`.
    default_script: Option<ReplicaScript>,
    replicas: HashMap<ReplicaHandle, FakeReplica>,
    /// The attempts that have a peer service, which lets an attempt's replicas find each other by name.
    peer_services: HashSet<AttemptId>,
    /// Every creation and removal of a replica, in order.
    history: Vec<ReplicaEvent>,
    /// Whether each node is cut off from the rest of the cluster.
    cut_off_nodes: HashMap<String, watch::Sender<bool>>,
    is_api_down: bool,
    /// Whether the latest change that failed because the API was down has taken effect anyway.
    has_applied_failed_change: bool,
    /// If set, the error with which every creation of a replica and every dry run fails.
    create_error: Option<LaunchError>,
    high_water_mark: HighWaterMark,
}

impl FakeLauncher {
    /// Creates a cluster of ready nodes, which are named `node-1`, `node-2` and so on.
    pub fn with_nodes(count: usize) -> Self {
        let node = |number| ClusterNode {
            name: format!("node-{number}"),
            gpu_type: Some("a100".into()),
            allocatable: ResourceAmount { gpus: GPUS_PER_NODE, ..ResourceAmount::UNLIMITED },
            is_ready: true,
            ..ClusterNode::default()
        };
        Self {
            cluster: Mutex::default(),
            capacity: watch::Sender::new(Some(ClusterCapacity::from_nodes((1..=count).map(node)))),
            notifications: Arc::default(),
            crash_countdown: CrashCountdown::default(),
        }
    }

    /// Sets what the task's replicas do. `script` gets the number of the attempt and the replica's name.
    pub fn script_task(&self, task: TaskId, script: impl Fn(i32, &str) -> ReplicaScript + Send + 'static) {
        self.cluster.lock().scripts.insert(task, Box::new(script));
    }

    /// Sets the script for new replicas whose task has no script of its own.
    pub fn set_default_script(&self, script: ReplicaScript) {
        self.cluster.lock().default_script = Some(script);
    }

    /// Makes every creation of a replica and every dry run fail with `error`, or succeed again if `error` is `None`.
    pub fn fail_creates_with(&self, error: Option<LaunchError>) {
        self.cluster.lock().create_error = error;
    }

    /// Evicts the replicas on `node`. With `is_announced`, the eviction looks like a node drain. Otherwise it looks
    /// like an unexpected fault of the infrastructure.
    pub fn evict_replicas_on(&self, node: &str, is_announced: bool) {
        self.for_each_replica_on(node, |replica| {
            replica.recorder.update(|record| {
                record.observation.end_cause = Some(Cause::new(Reason::Evicted, "was evicted"));
                record.observation.is_announced_disruption = is_announced;
            });
            replica.sigterm.cancel();
        });
    }

    /// Ends the programs on `node`. The server learns nothing of this until `mark_unreachable` is called.
    pub fn cut_power(&self, node: &str) {
        self.for_each_replica_on(node, FakeReplica::cut_power);
    }

    /// Cuts `node` off from the rest of the cluster. Its programs run on, but no program starts or is seen to end
    /// until `reconnect` is called.
    pub fn cut_off(&self, node: &str) {
        self.cluster.lock().cut_off_nodes.entry(node.to_owned()).or_default().send_replace(true);
    }

    /// Marks `node` as not ready and taints it as unreachable, as Kubernetes does once a node has missed its
    /// heartbeats.
    pub fn mark_unreachable(&self, node: &str) {
        self.change_node(node, |node| {
            node.is_ready = false;
            node.taints.push(Taint { key: UNREACHABLE_TAINT.into(), value: String::new(), effect: "NoExecute".into() });
        });
    }

    /// Makes `node` ready again. The node reports the programs that a power cut has ended as lost.
    pub fn reconnect(&self, node: &str) {
        self.cluster.lock().cut_off_nodes.entry(node.to_owned()).or_default().send_replace(false);
        self.for_each_replica_on(node, FakeReplica::report_power_cut);
        self.change_node(node, |node| {
            node.is_ready = true;
            node.taints.clear();
        });
    }

    fn change_node(&self, name: &str, change: impl Fn(&mut ClusterNode)) {
        let mut nodes = self.capacity.borrow().as_ref().map(|capacity| capacity.nodes().to_vec()).unwrap_or_default();
        nodes.iter_mut().filter(|node| node.name == name).for_each(change);
        self.capacity.send_replace(Some(ClusterCapacity::from_nodes(nodes)));
    }

    /// Makes the calls that change or observe replicas fail, or succeed again.
    pub fn set_api_down(&self, is_down: bool) {
        self.cluster.lock().is_api_down = is_down;
    }

    /// Reports every replica to the garbage collector, as a real launcher does when a server starts.
    pub fn report_all_replicas(&self) {
        self.cluster.lock().replicas.keys().for_each(|handle| self.notifications.possible_orphans.add(handle.clone()));
    }

    pub fn history(&self) -> Vec<ReplicaEvent> {
        self.cluster.lock().history.clone()
    }

    /// Whether no replica and no peer service exists.
    pub fn is_empty(&self) -> bool {
        let cluster = self.cluster.lock();
        cluster.replicas.is_empty() && cluster.peer_services.is_empty()
    }

    /// Returns how often each of the task's replicas was created. The keys have the form `ATTEMPT/REPLICA`.
    pub fn creation_counts(&self, task: TaskId) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for event in &self.cluster.lock().history {
            if let ReplicaEvent::Created { handle, .. } = event
                && handle.attempt.task == task
            {
                *counts.entry(format!("{}/{}", handle.attempt.number, handle.replica)).or_default() += 1;
            }
        }
        counts
    }

    fn for_each_replica_on(&self, node: &str, action: impl Fn(&FakeReplica)) {
        self.cluster.lock().replicas.values().filter(|replica| replica.observation().node == node).for_each(action);
    }

    /// Applies `change` to the cluster. A planned crash may come just before or just after the change. While the API is
    /// down, every call fails, and every second change takes effect anyway, as after a timeout.
    async fn change_cluster<T>(&self, change: impl FnOnce(&mut FakeCluster) -> T) -> Result<T, LaunchError> {
        self.crash_countdown.count_step().await;
        let outcome = {
            let mut cluster = self.cluster.lock();
            match cluster.check_api_is_up() {
                Ok(()) => Ok(change(&mut cluster)),
                Err(error) => {
                    cluster.has_applied_failed_change ^= true;
                    if cluster.has_applied_failed_change {
                        change(&mut cluster);
                    }
                    Err(error)
                }
            }
        };
        self.crash_countdown.count_step().await;
        outcome
    }
}

impl FakeCluster {
    fn check_api_is_up(&self) -> Result<(), LaunchError> {
        if self.is_api_down { Err(LaunchError::Transient("the fake cluster's API is down".into())) } else { Ok(()) }
    }
}
