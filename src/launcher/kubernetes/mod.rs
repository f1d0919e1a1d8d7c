//! Runs replicas as plain Kubernetes pods. A finalizer keeps each pod, and so its outcome, until the outcome is stored.
//!
//! This file holds the launcher's state and the short implementations of its traits. `replicas` starts, observes and
//! removes pods, `logs` streams their output, and `session` runs commands in them and connects to their ports.

mod api;
mod diagnosis;
mod kubelet_log;
mod log_spool;
mod logs;
pub mod network;
mod observation;
mod pod;
mod replicas;
mod session;
mod settings;
mod token_review;
mod usage;
mod watch;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use kube::{Client, Config};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use self::{api::ClusterClient, log_spool::StoredSpoolPositions, watch::pod_cache::PodCache};
pub use self::{
    settings::{KubernetesSettings, PodConnectionMode},
    token_review::TokenReviewer,
};
use super::{
    CapacitySource, InstallationState, LaunchError, Launcher, LauncherNotifications, ReplicaDefiner,
    ReplicaDefinitions, ReplicaHandle, StorageAndSecrets,
};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::AtField,
            high_water_mark::HighWaterMark,
            id::TaskId,
            path::{ResolvedTaskPath, parse_absolute},
        },
        cluster::node::ClusterCapacity,
        spec::ParsedSpec,
        tenancy::{directory::Directory, task_inputs::TaskInputs},
    },
    plan::{AttemptPlan, PeerAddress},
    proto::{Check, MeasuredUsage, TaskSpec},
};

/// This launcher's name, as `--launcher` takes it.
pub const LAUNCHER_NAME: &str = "kubernetes";

/// How long the launcher's start waits for the list of nodes.
const FIRST_NODE_LIST_TIMEOUT: Duration = Duration::from_secs(3);

/// The background task of a watch, which ends when this handle is dropped.
type WatchTask = AbortOnDropHandle<()>;

/// The launcher that runs each replica as a pod.
pub struct KubernetesLauncher {
    cluster: ClusterClient,
    settings: KubernetesSettings,
    /// The server's own namespace. It holds the server's Secrets, and the pods of virtual clusters that name no
    /// namespace.
    namespace: String,
    notifications: Arc<LauncherNotifications>,
    capacity: tokio::sync::watch::Receiver<Option<ClusterCapacity>>,
    /// The pod cache of each watched namespace: the server's own, those of the virtual clusters, and any namespace in
    /// which an attempt was launched before a setting changed.
    pod_watches: Mutex<HashMap<String, (Arc<PodCache>, WatchTask)>>,
    /// How much the server has stored of each pod's log spool, which is the copy of the output that the pod's sidecar
    /// keeps.
    stored_positions: StoredSpoolPositions,
    /// The client that reads the DCGM exporters at their IP addresses.
    exporter_client: reqwest::Client,
    /// The watch that keeps `capacity` current. It is held only so that it ends with the launcher.
    _node_watch: WatchTask,
}

/// Builds a client from the kubeconfig, or from the service account of the server's pod.
async fn infer_client() -> Result<Client> {
    let unusable =
        |error: &dyn std::error::Error| Error::internal(format!("cannot use Kubernetes: {error}; set KUBECONFIG"));
    let mut config = Config::infer().await.map_err(|error| unusable(&error))?;
    // The control loop does the retrying, because it can notice between tries that a task was killed.
    config.default_retry = false;
    Client::try_from(config).map_err(|error| unusable(&error))
}

impl KubernetesLauncher {
    /// Connects to the cluster that the kubeconfig or the server's service account names. `installation` is the id of
    /// the server's database, with which the launcher labels its objects.
    pub async fn connect(settings: &KubernetesSettings, installation: Uuid) -> Result<Self> {
        Self::with_client(infer_client().await?, settings, installation).await
    }

    /// Checks the server's access to the cluster, and starts watching the nodes and the server's own namespace.
    pub async fn with_client(client: Client, settings: &KubernetesSettings, installation: Uuid) -> Result<Self> {
        let namespace = settings.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        let cluster = ClusterClient::new(client, installation, settings);
        let is_reachable = cluster.check_access(&namespace, settings).await?;

        let (mut capacity, node_watch) = watch::node_capacity::watch_capacity(&cluster, settings.clone());
        let node_watch = AbortOnDropHandle::new(tokio::spawn(node_watch));
        if is_reachable {
            // A server that answered calls before it knew the nodes would report a cluster without any.
            let _ = tokio::time::timeout(FIRST_NODE_LIST_TIMEOUT, capacity.wait_for(Option::is_some)).await;
        }
        let launcher = Self {
            cluster,
            settings: settings.clone(),
            namespace,
            notifications: Arc::default(),
            capacity,
            pod_watches: Mutex::default(),
            stored_positions: StoredSpoolPositions::default(),
            exporter_client: usage::exporter_client().map_err(Error::internal)?,
            _node_watch: node_watch,
        };
        // Asking for a namespace's cache starts its watch.
        launcher.pod_cache(&launcher.namespace);
        Ok(launcher)
    }

    /// Returns `namespace`, or the server's own namespace if `namespace` is empty.
    fn namespace_or_default<'a>(&'a self, namespace: &'a str) -> &'a str {
        if namespace.is_empty() { &self.namespace } else { namespace }
    }

    /// Returns `others` together with the server's own namespace.
    fn namespaces_with_own<'a>(&'a self, others: &[&'a str]) -> BTreeSet<&'a str> {
        others.iter().chain([&""]).map(|namespace| self.namespace_or_default(namespace)).collect()
    }

    /// Collects what building a pod of `plan` needs besides the plan itself.
    fn pod_context<'a>(&'a self, plan: &'a AttemptPlan) -> pod::PodContext<'a> {
        let namespace = self.namespace_or_default(&plan.vc.message().namespace);
        // A pinned attempt already has its nodes, so the nodes are not searched for it.
        let capacity = self.capacity().borrow().clone().filter(|_| !plan.is_pinned).unwrap_or_default();
        let unhealthy = capacity.nodes().iter().filter(|node| node.unhealthy_condition.is_some());
        let unhealthy_nodes = unhealthy.map(|node| node.name.clone()).collect();
        pod::PodContext {
            settings: &self.settings,
            namespace,
            installation: self.cluster.installation(),
            unhealthy_nodes,
        }
    }

    /// Returns the cache of the pods in `namespace`, and starts watching that namespace if it is not watched yet.
    fn pod_cache(&self, namespace: &str) -> Arc<PodCache> {
        let start_watch = || {
            let cache = Arc::new(PodCache::new(self.cluster.clone(), namespace, self.notifications.clone()));
            (cache.clone(), AbortOnDropHandle::new(tokio::spawn(cache.run_watches())))
        };
        let mut watches = self.pod_watches.lock();
        let (cache, _) = watches.entry(namespace.to_owned()).or_insert_with(start_watch);
        cache.clone()
    }
}

impl Launcher for KubernetesLauncher {
    fn name(&self) -> &'static str {
        LAUNCHER_NAME
    }
}

#[async_trait]
impl CapacitySource for KubernetesLauncher {
    fn capacity(&self) -> tokio::sync::watch::Receiver<Option<ClusterCapacity>> {
        self.capacity.clone()
    }

    async fn measure_usage(&self) -> HashMap<ReplicaHandle, MeasuredUsage> {
        self.measure_pods().await
    }
}

#[async_trait]
impl InstallationState for KubernetesLauncher {
    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError> {
        self.cluster.load_high_water_mark(&self.namespace).await
    }

    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError> {
        self.cluster.save_high_water_mark(&self.namespace, mark).await
    }

    async fn run_diagnostic_checks(&self, directory: &Directory) -> Vec<Check> {
        self.diagnose_cluster(directory).await
    }
}

#[async_trait]
impl StorageAndSecrets for KubernetesLauncher {
    fn locate_path(&self, _: TaskId, spec: &TaskSpec, inputs: &TaskInputs, path: &str) -> Option<ResolvedTaskPath> {
        let absolute_path = parse_absolute(&spec.resolve_in_working_dir(path)).ok();
        let task_path = absolute_path.filter(|path| inputs.locate_on_storage(path).is_some())?;
        let real_path = pod::entrypoint::resolve_job_folder_links(inputs, &task_path).unwrap_or(task_path.clone());
        Some(ResolvedTaskPath { real_path, task_path })
    }

    async fn set_personal_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError> {
        self.cluster.set_personal_secret(&self.namespace, user, name, value).await
    }
}

#[async_trait]
impl ReplicaDefiner for KubernetesLauncher {
    fn check_task_inputs(&self, inputs: &TaskInputs) -> Result<(), String> {
        match inputs.input_folders.iter().find(|input| input.volume.is_none()) {
            Some(input) => Err(format!(
                "job {} cannot be an input, because it has no job folder. Its virtual cluster needs a home storage",
                input.job
            )),
            None => Ok(()),
        }
    }

    fn check_spec(&self, spec: &ParsedSpec) -> Result<()> {
        for (requirements, _) in spec.replicas().requirements_with_counts() {
            for (name, _) in requirements.extended.iter() {
                self.settings.all_gpu_types().check_is_no_gpu_resource(name).at_field("resources.extended")?;
            }
        }
        let Some(topology) = &spec.message().topology else { return Ok(()) };
        self.settings.topology.check_request(topology).map_err(|error| error.under_field("topology"))
    }

    fn peer_addresses(&self, plan: &AttemptPlan) -> Vec<PeerAddress> {
        pod::peer_addresses::peer_addresses(plan)
    }

    fn define_replicas(&self, plan: &AttemptPlan) -> ReplicaDefinitions {
        let context = self.pod_context(plan);
        let replicas = (0..plan.replicas.len()).map(|rank| pod::define_pod(plan, rank, &context));
        ReplicaDefinitions {
            namespace: context.namespace.to_owned(),
            http_port: pod::http_port(plan),
            replicas: replicas.collect(),
            notes: Vec::new(),
        }
    }

    /// Asks the API whether it would admit the plan's pods and the headless Service through which they find each other.
    /// Only the first pod of each role is sent, and it stands for the role's other pods.
    async fn dry_run(&self, plan: &AttemptPlan) -> Result<(), LaunchError> {
        let context = self.pod_context(plan);
        let mut pods = Vec::new();
        let mut rank = 0;
        for (_, count) in plan.spec.replicas().roles() {
            pods.push((pod::build_patched_pod(plan, rank, &context)?, count as u64));
            rank += count as usize;
        }
        self.cluster.dry_run_pods(context.namespace, pods).await?;
        if plan.replicas.len() > 1 {
            let namespace = context.namespace.to_owned();
            let first = ReplicaHandle { attempt: plan.attempt, replica: plan.replicas[0].name(), namespace };
            self.cluster.dry_run_peer_service(&first).await?;
        }
        Ok(())
    }
}
