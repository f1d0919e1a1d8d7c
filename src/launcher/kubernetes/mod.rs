//! Runs replicas as plain pods. A finalizer keeps each pod's outcome until it has been stored.

mod api;
mod diagnosis;
mod kubelet_log;
mod log_spool;
pub mod network;
mod observation;
mod pod;
mod session;
mod settings;
mod token_review;
mod watch;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::api::core::v1::{EnvVar, Pod};
use kube::{Client, Config, ResourceExt};
use parking_lot::Mutex;
pub use settings::{KubernetesSettings, PodConnectionMode};
pub use token_review::TokenReviewer;
use tokio::{net::TcpStream, time::timeout};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use self::{
    api::ClusterClient,
    log_spool::{SpoolReader, StoredSpoolPositions},
    watch::pod_cache::{CachedPod, PodCache},
};
use super::{
    AwaitedDelivery, ExposedAddress, ExposedPort, LaunchError, Launcher, LauncherNotifications, ObserveOptions,
    ReplicaDefinitions, ReplicaHandle, ReplicaOutput, StartParameters,
    session::{
        PortConnection, SessionInputStream, SessionOutputStream, SessionPrivilege, SessionTarget, input_pipe,
        output_reader,
    },
};
use crate::{
    domain::{
        Error, Result,
        base::{
            high_water_mark::HighWaterMark,
            id::TaskId,
            path::{ResolvedTaskPath, parse_absolute},
        },
        cluster::node::ClusterCapacity,
        lifecycle::ReplicaObservation,
        submit::task_inputs::TaskInputs,
        tenancy::directory::Directory,
    },
    plan::{AttemptPlan, PeerAddress},
    proto::{Check, TaskSpec},
};

pub const LAUNCHER_NAME: &str = "kubernetes";
const DIRECT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The grace period with which the server deletes a running pod that has a spool. The supervisor enforces the task's own.
/// The sidecar then stays until its spool has been read, even if the server is down for a while.
const SPOOL_GRACE_SECONDS: u32 = 24 * 3600;

type WatchTask = AbortOnDropHandle<()>;

pub struct KubernetesLauncher {
    cluster: ClusterClient,
    settings: KubernetesSettings,
    namespace: String,
    notifications: Arc<LauncherNotifications>,
    capacity: tokio::sync::watch::Receiver<Option<ClusterCapacity>>,
    /// By namespace: ours, the virtual clusters', and any that an attempt was launched in before a setting changed.
    pod_watches: Mutex<HashMap<String, (Arc<PodCache>, WatchTask)>>,
    stored_positions: StoredSpoolPositions,
    _node_watch: WatchTask,
}

/// Uses the kubeconfig, or the pod's service account.
async fn infer_client() -> Result<Client> {
    let unusable =
        |error: &dyn std::error::Error| Error::internal(format!("cannot use Kubernetes: {error}; set KUBECONFIG"));
    let mut config = Config::infer().await.map_err(|error| unusable(&error))?;
    // The control loop retries, and can notice a kill between tries.
    config.default_retry = false;
    Client::try_from(config).map_err(|error| unusable(&error))
}

impl KubernetesLauncher {
    pub async fn connect(settings: &KubernetesSettings, installation: Uuid) -> Result<Self> {
        Self::with_client(infer_client().await?, settings, installation).await
    }

    pub async fn with_client(client: Client, settings: &KubernetesSettings, installation: Uuid) -> Result<Self> {
        let namespace = settings.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        let cluster = ClusterClient::new(client, installation, settings);
        cluster.check_access(&namespace, settings.counts_other_pods).await?;
        let (capacity, nodes) = watch::node_capacity::watch_capacity(&cluster, settings.clone());
        let launcher = Self {
            cluster,
            settings: settings.clone(),
            namespace,
            notifications: Arc::default(),
            capacity,
            pod_watches: Mutex::default(),
            stored_positions: StoredSpoolPositions::default(),
            _node_watch: AbortOnDropHandle::new(tokio::spawn(nodes)),
        };
        launcher.pod_cache(&launcher.namespace);
        Ok(launcher)
    }

    fn namespace_or_own<'a>(&'a self, namespace: &'a str) -> &'a str {
        if namespace.is_empty() { &self.namespace } else { namespace }
    }

    /// With ours.
    fn namespaces_with_own<'a>(&'a self, others: &[&'a str]) -> BTreeSet<&'a str> {
        others.iter().chain([&""]).map(|namespace| self.namespace_or_own(namespace)).collect()
    }

    /// This also shows that it is ours.
    async fn require_pod(&self, replica: &ReplicaHandle) -> Result<Arc<Pod>, LaunchError> {
        let known = self.pod_cache(&replica.namespace).get(replica, false).await?;
        Ok(known.ok_or_else(|| LaunchError::permanent("its pod is gone"))?.pod)
    }

    fn pod_context<'a>(&'a self, plan: &'a AttemptPlan) -> pod::PodContext<'a> {
        let namespace = self.namespace_or_own(&plan.vc.message().namespace);
        pod::PodContext { settings: &self.settings, namespace, installation: self.cluster.installation() }
    }

    fn should_connect_directly(&self) -> bool {
        let in_cluster = || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        self.settings.reach == PodConnectionMode::Direct
            || (self.settings.reach == PodConnectionMode::Auto && in_cluster())
    }

    fn pod_cache(&self, namespace: &str) -> Arc<PodCache> {
        let start = || {
            let pods = Arc::new(PodCache::new(self.cluster.clone(), namespace, self.notifications.clone()));
            (pods.clone(), AbortOnDropHandle::new(tokio::spawn(pods.run_watches())))
        };
        self.pod_watches.lock().entry(namespace.to_owned()).or_insert_with(start).0.clone()
    }
}

/// A namespace where we may not even read a pod is one where we could not make it, or where the watch will find it
/// once we may again. Waiting there would hold the task's quota for ever.
fn none_if_forbidden(known: Result<Option<CachedPod>, LaunchError>) -> Result<Option<CachedPod>, LaunchError> {
    if let Err(LaunchError::Forbidden(_)) = known { Ok(None) } else { known }
}

#[async_trait]
impl Launcher for KubernetesLauncher {
    fn name(&self) -> &'static str {
        LAUNCHER_NAME
    }

    fn capacity(&self) -> tokio::sync::watch::Receiver<Option<ClusterCapacity>> {
        self.capacity.clone()
    }

    fn notifications(&self) -> &LauncherNotifications {
        &self.notifications
    }

    fn watch_namespaces(&self, namespaces: &[&str]) {
        let wanted = self.namespaces_with_own(namespaces);
        for namespace in wanted.iter().filter(|namespace| !self.pod_watches.lock().contains_key(**namespace)) {
            self.pod_cache(namespace);
            // So that it is there for an admin's claims and Secrets. If this fails, the first pod tries again and tells
            // why.
            let (cluster, namespace) = (self.cluster.clone(), (*namespace).to_owned());
            tokio::spawn(async move { cluster.call_with_timeout(cluster.ensure_namespace(&namespace)).await });
        }
        let mut watched = self.pod_watches.lock();
        if watched.extract_if(|namespace, (pods, _)| !wanted.contains(namespace.as_str()) && pods.is_empty()).count()
            > 0
        {
            // An attempt whose pod the watch had not yet shown looks again, which starts another.
            self.notifications.attempt_changes.notify_all();
        }
    }

    async fn set_personal_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError> {
        self.cluster.set_personal_secret(&self.namespace, user, name, value).await
    }

    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError> {
        self.cluster.load_high_water_mark(&self.namespace).await
    }

    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError> {
        self.cluster.save_high_water_mark(&self.namespace, mark).await
    }

    fn locate_path(&self, _: TaskId, spec: &TaskSpec, supplies: &TaskInputs, path: &str) -> Option<ResolvedTaskPath> {
        let told = parse_absolute(&spec.resolve_in_working_dir(path))
            .ok()
            .filter(|path| supplies.locate_on_storage(path).is_some())?;
        Some(ResolvedTaskPath {
            real_path: pod::entrypoint::resolve_job_folder_links(supplies, &told).unwrap_or(told.clone()),
            task_path: told,
        })
    }

    fn peer_addresses(&self, plan: &AttemptPlan) -> Vec<PeerAddress> {
        network::peer_service::peer_addresses(plan)
    }

    async fn create_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        self.cluster.create_peer_service(replica).await
    }

    async fn delete_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        self.cluster.delete_service(replica, &network::peer_service::peer_service_name(replica.attempt)).await
    }

    async fn awaited_delivery(&self, replica: &ReplicaHandle) -> Result<Option<AwaitedDelivery>, LaunchError> {
        Ok(self
            .pod_cache(&replica.namespace)
            .get(replica, false)
            .await?
            .and_then(|known| pod::startup_gates::awaited_delivery(&known.pod)))
    }

    async fn deliver_to_replica(
        &self,
        replica: &ReplicaHandle,
        want: AwaitedDelivery,
        size: u64,
        bytes: SessionInputStream,
    ) -> Result<(), LaunchError> {
        self.cluster.deliver_to_gate(replica, want, size, bytes).await
    }

    fn define_replicas(&self, plan: &AttemptPlan) -> ReplicaDefinitions {
        let site = self.pod_context(plan);
        let replicas = (0..plan.replicas.len()).map(|rank| pod::define_pod(plan, rank, &site));
        ReplicaDefinitions {
            namespace: site.namespace.to_owned(),
            http_port: pod::http_port(plan),
            replicas: replicas.collect(),
            notes: Vec::new(),
        }
    }

    /// The first replica of each role stands for the others.
    async fn dry_run(&self, plan: &AttemptPlan) -> Result<(), LaunchError> {
        let site = self.pod_context(plan);
        let mut pods = Vec::new();
        let mut rank = 0;
        for (_, count) in plan.spec.replicas().roles() {
            pods.push((pod::build_pod(plan, rank, &site), count as u64));
            rank += count as usize;
        }
        self.cluster.dry_run_pods(site.namespace, pods).await?;
        if plan.replicas.len() > 1 {
            let namespace = site.namespace.to_owned();
            let first = ReplicaHandle { attempt: plan.attempt, replica: plan.replicas[0].name(), namespace };
            self.cluster.dry_run_peer_service(&first).await?;
        }
        Ok(())
    }

    async fn start_replica(
        &self,
        replica: &ReplicaHandle,
        definition: &str,
        given: &StartParameters,
    ) -> Result<(), LaunchError> {
        let mut pod: Pod = super::parse_definition(definition)?;
        let variable = |(name, value): (&String, &String)| EnvVar {
            name: name.clone(),
            value: Some(pod::escape_variable_expansion(value)),
            value_from: None,
        };
        let mut containers = pod.spec.iter_mut().flat_map(|spec| &mut spec.containers);
        if let Some(main) = containers.find(|container| container.name == pod::MAIN_CONTAINER) {
            main.env.get_or_insert_default().extend(given.env.iter().map(variable));
        }
        let values = self.cluster.read_pod_secret_data(&self.namespace, &pod, &given.notebook_token).await?;
        given.leadership_check.iter().for_each(|_| api::scheduling_gate::add_leader_gate(&mut pod));
        let created = self.cluster.create_or_adopt_pod(replica, pod).await?;
        self.cluster.create_pod_secret(replica, &created, values).await?;
        if let Some(clearance) =
            given.leadership_check.as_ref().filter(|_| api::scheduling_gate::has_leader_gate(&created))
        {
            clearance.confirm_still_leader().await?;
            self.cluster.remove_leader_gate(replica, &created).await?;
        }
        Ok(())
    }

    async fn observe_replica(
        &self,
        replica: &ReplicaHandle,
        look: ObserveOptions,
    ) -> Result<Option<ReplicaObservation>, LaunchError> {
        let pods = self.pod_cache(&replica.namespace);
        let mut known = pods.get(replica, look.should_bypass_cache).await;
        let is_held =
            |known: &CachedPod| !look.is_start_unconfirmed && api::scheduling_gate::has_leader_gate(&known.pod);
        if known.as_ref().is_ok_and(|known| known.as_ref().is_some_and(is_held)) {
            // The replica's own was released. Unless the watch is behind, this one is a late namesake.
            known = pods.get(replica, true).await.map(|known| known.filter(|known| !is_held(known)));
        }
        let Some(known) = if look.is_start_unconfirmed { none_if_forbidden(known) } else { known }? else {
            return Ok(None);
        };
        // Without evidence that the program finished by itself, its exit is no success.
        let interrupted = known.was_interrupted.or_else(|| observation::was_interrupted(&known.pod)).unwrap_or(true);
        let mut seen = observation::observe_pod(&known.pod, &known.event_summary, interrupted);
        // It costs a call, and only tells which of several failures came first.
        let has_peers = known.pod.spec.as_ref().is_some_and(|spec| spec.subdomain.is_some());
        if has_peers && !look.may_be_stopping && seen.exit_code.is_some_and(|code| code != 0) {
            seen.last_output_time = kubelet_log::first_line_timestamp(&self.cluster, replica, Some(1)).await;
        }
        Ok(Some(seen))
    }

    async fn stop_replica(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        match self.pod_cache(&replica.namespace).get(replica, true).await? {
            // Deleting a pod that has ended would cost its log, and make its exit look like our doing.
            Some(CachedPod { pod, .. }) if !observation::has_ended(&pod) => {
                let is_supervised = log_spool::pod_has_spool(&pod) && observation::is_running(&pod);
                self.cluster.delete_pod(replica, &pod, is_supervised.then_some(SPOOL_GRACE_SECONDS)).await
            }
            _ => Ok(()),
        }
    }

    async fn remove_replica(&self, replica: &ReplicaHandle, force: bool) -> Result<bool, LaunchError> {
        self.stored_positions.remove(replica);
        let Some(known) = none_if_forbidden(self.pod_cache(&replica.namespace).get(replica, true).await)? else {
            return Ok(true);
        };
        self.cluster.delete_pod_secret(replica, &known.pod).await?;
        self.cluster.remove_finalizer(replica, &known.pod).await?;
        // Once the program has ended, its GPUs are free, and the pod's helper containers need not be waited for.
        let grace_seconds = (force || observation::has_ended(&known.pod)).then_some(0);
        self.cluster.delete_pod(replica, &known.pod, grace_seconds).await?;
        Ok(self.cluster.get_pod(replica).await?.is_none())
    }

    async fn open_session(
        &self,
        replica: &ReplicaHandle,
        mut target: SessionTarget,
        _: SessionPrivilege,
        inflows: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        let pod = self.require_pod(replica).await?;
        if let (SessionTarget::Command { argv, .. }, Some(folder)) =
            (&mut target, pod.annotations().get(pod::WORKING_DIR_ANNOTATION))
        {
            *argv = pod::entrypoint::command_in_folder(folder, argv);
        }
        self.cluster.open_session(replica, pod::MAIN_CONTAINER, target, inflows).await
    }

    async fn connect_to_port(
        &self,
        replica: &ReplicaHandle,
        port: u16,
    ) -> Result<Box<dyn PortConnection>, LaunchError> {
        let pod = self.require_pod(replica).await?;
        // The address of a pod that has ended may be another's by now.
        let address = pod.status.as_ref().and_then(|status| status.pod_ip.as_deref());
        if let Some(address) = address.filter(|_| self.should_connect_directly() && !observation::has_ended(&pod)) {
            match timeout(DIRECT_CONNECT_TIMEOUT, TcpStream::connect((address, port))).await {
                Ok(Ok(socket)) => return Ok(socket.set_nodelay(true).map(|()| Box::new(socket))?),
                // It may listen only on its loopback.
                Ok(Err(error)) if error.kind() == std::io::ErrorKind::ConnectionRefused => {}
                _ => {
                    let hint = "an admin should check the network's policies, or set kubernetes.reach to forward";
                    return Err(LaunchError::permanent(format!("the server cannot reach its pod; {hint}")));
                }
            }
        }
        let (to, inflows) = input_pipe();
        Ok(Box::new(tokio::io::join(
            output_reader(
                self.cluster.open_session(replica, pod::MAIN_CONTAINER, SessionTarget::Port(port), inflows).await?,
            ),
            to,
        )))
    }

    async fn expose(&self, replica: &ReplicaHandle, exposure: &ExposedPort) -> Result<(), LaunchError> {
        self.cluster.expose(replica, &*self.require_pod(replica).await?, exposure).await
    }

    async fn unexpose(&self, replica: &ReplicaHandle, exposure: &ExposedPort) -> Result<(), LaunchError> {
        self.cluster.delete_service(replica, &network::exposed_services::exposed_service_name(replica, exposure)).await
    }

    async fn exposed_address(
        &self,
        replica: &ReplicaHandle,
        exposure: &ExposedPort,
    ) -> Result<ExposedAddress, LaunchError> {
        let nodes = self.capacity.borrow().clone().unwrap_or_else(|| ClusterCapacity::from_nodes([]));
        self.cluster.exposed_address(replica, &*self.require_pod(replica).await?, exposure, &nodes).await
    }

    async fn run_diagnostic_checks(&self, directory: &Directory) -> Vec<Check> {
        self.diagnose_cluster(directory).await
    }

    async fn list_replicas(&self, namespaces: &[&str]) -> Result<HashSet<ReplicaHandle>, LaunchError> {
        let mut replicas = HashSet::new();
        for namespace in self.namespaces_with_own(namespaces) {
            replicas.extend(self.cluster.list_replicas(namespace).await?);
        }
        Ok(replicas)
    }

    fn stream_output(&self, replica: &ReplicaHandle, position: &[u8]) -> BoxStream<'static, ReplicaOutput> {
        let pod_changed = self.notifications.attempt_changes.subscribe(replica.attempt);
        let stored = self.stored_positions.subscribe(replica, position);
        let (cluster, pods) = (self.cluster.clone(), self.pod_cache(&replica.namespace));
        let (replica, position) = (replica.clone(), position.to_vec());
        let choose_source = async move {
            let known = loop {
                match pods.get(&replica, false).await {
                    Ok(known) => break known,
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                }
            };
            match known.map(|known| log_spool::pod_has_spool(&known.pod)) {
                Some(true) => {
                    SpoolReader { cluster, pods, replica, pod_changed, stored_position: stored }.stream_output().boxed()
                }
                Some(false) => {
                    kubelet_log::stream_log(cluster, pods, replica, position[..].into(), pod_changed).boxed()
                }
                None => stream::iter(SpoolReader::gap_for_removed_pod(&position)).boxed(),
            }
        };
        stream::once(choose_source).flatten().boxed()
    }

    async fn acknowledge_stored_output(&self, replica: &ReplicaHandle, position: &[u8]) {
        self.stored_positions.advance(replica, position);
    }
}
