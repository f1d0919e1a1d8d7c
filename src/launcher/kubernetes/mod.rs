//! Runs replicas as plain pods. A finalizer keeps each pod's outcome until it has been stored.

mod api;
mod copier;
mod create;
mod entrance;
mod errors;
mod examine;
mod gates;
mod high_water_mark;
mod hold;
mod kubelet_log;
mod log_spool;
mod nodes;
mod peers;
mod pod;
mod pods;
mod policies;
mod resource_policy;
mod restricted;
mod review;
mod secrets;
mod services;
mod session;
mod settings;
mod sighting;
mod trailer;
mod volumes;
mod watch;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::api::core::v1::{EnvVar, Pod};
use kube::{Client, Config, ResourceExt};
pub use review::Reviewer;
pub use settings::{Reach, Settings};
use tokio::{net::TcpStream, time::timeout};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use self::{
    api::Cluster,
    log_spool::{SpoolReader, StoredPositions},
    pods::{Known, Pods},
};
use super::{
    Address, Definitions, Exposure, Given, Handle, LaunchError, Launcher, Look, News, Output, Want,
    session::{Inflows, Outflows, Privilege, Socket, Target, input, reader},
};
use crate::{
    bell::lock,
    domain::{
        Error, Result,
        directory::Directory,
        high_water_mark::HighWaterMark,
        id::TaskId,
        lifecycle::Sighting,
        node::Capacity,
        path::{Located, absolute},
        supplies::Supplies,
    },
    plan::{Peer, Plan},
    proto::{Check, TaskSpec},
};

pub const NAME: &str = "kubernetes";
const DIRECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The grace period with which the server deletes a running pod that has a spool. The supervisor enforces the task's own.
/// The sidecar then stays until its spool has been read, even if the server is down for a while.
const SPOOL_GRACE_SECONDS: u32 = 24 * 3600;

type Watch = AbortOnDropHandle<()>;

pub struct Kubernetes {
    cluster: Cluster,
    settings: Settings,
    namespace: String,
    news: Arc<News>,
    capacity: tokio::sync::watch::Receiver<Option<Capacity>>,
    /// By namespace: ours, the virtual clusters', and any that an attempt was launched in before a setting changed.
    watched: Mutex<HashMap<String, (Arc<Pods>, Watch)>>,
    stored_positions: StoredPositions,
    _nodes: Watch,
}

/// Uses the kubeconfig, or the pod's service account.
async fn client() -> Result<Client> {
    let unusable =
        |error: &dyn std::error::Error| Error::internal(format!("cannot use Kubernetes: {error}; set KUBECONFIG"));
    let mut config = Config::infer().await.map_err(|error| unusable(&error))?;
    // The control loop retries, and can notice a kill between tries.
    config.default_retry = false;
    Client::try_from(config).map_err(|error| unusable(&error))
}

impl Kubernetes {
    pub async fn connect(settings: &Settings, installation: Uuid) -> Result<Self> {
        Self::with_client(client().await?, settings, installation).await
    }

    pub async fn with_client(client: Client, settings: &Settings, installation: Uuid) -> Result<Self> {
        let namespace = settings.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        let cluster = Cluster::new(client, installation, settings);
        cluster.check_access(&namespace, settings.counts_other_pods).await?;
        let (capacity, nodes) = nodes::watch(&cluster, settings.clone());
        let launcher = Self {
            cluster,
            settings: settings.clone(),
            namespace,
            news: Arc::default(),
            capacity,
            watched: Mutex::default(),
            stored_positions: StoredPositions::default(),
            _nodes: AbortOnDropHandle::new(tokio::spawn(nodes)),
        };
        launcher.pods(&launcher.namespace);
        Ok(launcher)
    }

    fn namespace_or_ours<'a>(&'a self, namespace: &'a str) -> &'a str {
        if namespace.is_empty() { &self.namespace } else { namespace }
    }

    /// With ours.
    fn namespaces<'a>(&'a self, others: &[&'a str]) -> BTreeSet<&'a str> {
        others.iter().chain([&""]).map(|namespace| self.namespace_or_ours(namespace)).collect()
    }

    /// This also shows that it is ours.
    async fn pod(&self, replica: &Handle) -> Result<Arc<Pod>, LaunchError> {
        let known = self.pods(&replica.namespace).get(replica, false).await?;
        Ok(known.ok_or_else(|| LaunchError::refused("its pod is gone"))?.pod)
    }

    fn site<'a>(&'a self, plan: &'a Plan) -> pod::Site<'a> {
        let namespace = self.namespace_or_ours(&plan.vc.message().namespace);
        pod::Site { settings: &self.settings, namespace, installation: self.cluster.installation() }
    }

    fn reaches_pods(&self) -> bool {
        let in_cluster = || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        self.settings.reach == Reach::Direct || (self.settings.reach == Reach::Auto && in_cluster())
    }

    fn pods(&self, namespace: &str) -> Arc<Pods> {
        let start = || {
            let pods = Arc::new(Pods::new(self.cluster.clone(), namespace, self.news.clone()));
            (pods.clone(), AbortOnDropHandle::new(tokio::spawn(pods.watch())))
        };
        lock(&self.watched).entry(namespace.to_owned()).or_insert_with(start).0.clone()
    }
}

/// A namespace where we may not even read a pod is one where we could not make it, or where the watch will find it
/// once we may again. Waiting there would hold the task's quota for ever.
fn unless_forbidden(known: Result<Option<Known>, LaunchError>) -> Result<Option<Known>, LaunchError> {
    if let Err(LaunchError::Forbidden(_)) = known { Ok(None) } else { known }
}

#[async_trait]
impl Launcher for Kubernetes {
    fn name(&self) -> &'static str {
        NAME
    }

    fn capacity(&self) -> tokio::sync::watch::Receiver<Option<Capacity>> {
        self.capacity.clone()
    }

    fn news(&self) -> &News {
        &self.news
    }

    fn attend(&self, namespaces: &[&str]) {
        let wanted = self.namespaces(namespaces);
        for namespace in wanted.iter().filter(|namespace| !lock(&self.watched).contains_key(**namespace)) {
            self.pods(namespace);
            // So that it is there for an admin's claims and Secrets. If this fails, the first pod tries again and tells
            // why.
            let (cluster, namespace) = (self.cluster.clone(), (*namespace).to_owned());
            tokio::spawn(async move { cluster.call(cluster.ensure_namespace(&namespace)).await });
        }
        let mut watched = lock(&self.watched);
        if watched.extract_if(|namespace, (pods, _)| !wanted.contains(namespace.as_str()) && pods.is_empty()).count()
            > 0
        {
            // An attempt whose pod the watch had not yet shown looks again, which starts another.
            self.news.attempts.ring_all();
        }
    }

    async fn keep_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError> {
        self.cluster.keep_secret(&self.namespace, user, name, value).await
    }

    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError> {
        self.cluster.load_high_water_mark(&self.namespace).await
    }

    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError> {
        self.cluster.save_high_water_mark(&self.namespace, mark).await
    }

    fn locate(&self, _: TaskId, spec: &TaskSpec, supplies: &Supplies, path: &str) -> Option<Located> {
        let told = absolute(&spec.resolve(path)).ok().filter(|path| supplies.holding(path).is_some())?;
        Some(Located { real: entrance::rebased(supplies, &told).unwrap_or(told.clone()), told })
    }

    fn peers(&self, plan: &Plan) -> Vec<Peer> {
        peers::all(plan)
    }

    async fn gather(&self, replica: &Handle) -> Result<(), LaunchError> {
        self.cluster.gather(replica).await
    }

    async fn disperse(&self, replica: &Handle) -> Result<(), LaunchError> {
        self.cluster.delete_service(replica, &peers::service_name(replica.attempt)).await
    }

    async fn want(&self, replica: &Handle) -> Result<Option<Want>, LaunchError> {
        Ok(self.pods(&replica.namespace).get(replica, false).await?.and_then(|known| gates::want(&known.pod)))
    }

    async fn deliver(&self, replica: &Handle, want: Want, size: u64, bytes: Inflows) -> Result<(), LaunchError> {
        self.cluster.deliver(replica, want, size, bytes).await
    }

    fn define(&self, plan: &Plan) -> Definitions {
        let site = self.site(plan);
        let replicas = (0..plan.replicas.len()).map(|rank| pod::define(plan, rank, &site).to_string());
        Definitions {
            namespace: site.namespace.to_owned(),
            port: pod::port(plan),
            replicas: replicas.collect(),
            notes: Vec::new(),
        }
    }

    /// The first replica of each role stands for the others.
    async fn dry_run(&self, plan: &Plan) -> Result<(), LaunchError> {
        let site = self.site(plan);
        let mut pods = Vec::new();
        let mut rank = 0;
        for (_, count) in plan.spec.replicas().roles() {
            pods.push((super::read_definition(&pod::define(plan, rank, &site).to_string())?, count as u64));
            rank += count as usize;
        }
        self.cluster.dry_run(site.namespace, pods).await?;
        if plan.replicas.len() > 1 {
            let namespace = site.namespace.to_owned();
            let first = Handle { attempt: plan.attempt, replica: plan.replicas[0].name(), namespace };
            self.cluster.dry_run_peer_service(&first).await?;
        }
        Ok(())
    }

    async fn start(&self, replica: &Handle, definition: &str, given: &Given) -> Result<(), LaunchError> {
        let mut pod: Pod = super::read_definition(definition)?;
        let variable = |(name, value): (&String, &String)| EnvVar {
            name: name.clone(),
            value: Some(pod::literal(value)),
            value_from: None,
        };
        let mut containers = pod.spec.iter_mut().flat_map(|spec| &mut spec.containers);
        if let Some(main) = containers.find(|container| container.name == pod::CONTAINER) {
            main.env.get_or_insert_default().extend(given.env.iter().map(variable));
        }
        let values = self.cluster.values(&self.namespace, &pod, &given.token).await?;
        given.clearance.iter().for_each(|_| hold::put_on(&mut pod));
        let created = self.cluster.create(replica, pod).await?;
        self.cluster.give_values(replica, &created, values).await?;
        if let Some(clearance) = given.clearance.as_ref().filter(|_| hold::is_on(&created)) {
            clearance.check().await?;
            self.cluster.release(replica, &created).await?;
        }
        Ok(())
    }

    async fn observe(&self, replica: &Handle, look: Look) -> Result<Option<Sighting>, LaunchError> {
        let pods = self.pods(&replica.namespace);
        let mut known = pods.get(replica, look.fresh).await;
        let is_held = |known: &Known| !look.unconfirmed && hold::is_on(&known.pod);
        if known.as_ref().is_ok_and(|known| known.as_ref().is_some_and(is_held)) {
            // The replica's own was released. Unless the watch is behind, this one is a late namesake.
            known = pods.get(replica, true).await.map(|known| known.filter(|known| !is_held(known)));
        }
        let Some(known) = if look.unconfirmed { unless_forbidden(known) } else { known }? else { return Ok(None) };
        // Without evidence that the program finished by itself, its exit is no success.
        let interrupted = known.interrupted.or_else(|| sighting::was_interrupted(&known.pod)).unwrap_or(true);
        let mut seen = sighting::of(&known.pod, &known.notices, interrupted);
        // It costs a call, and only tells which of several failures came first.
        let has_peers = known.pod.spec.as_ref().is_some_and(|spec| spec.subdomain.is_some());
        if has_peers && !look.stopping && seen.exit_code.is_some_and(|code| code != 0) {
            seen.last_output = kubelet_log::first_stamp(&self.cluster, replica, Some(1)).await;
        }
        Ok(Some(seen))
    }

    async fn stop(&self, replica: &Handle) -> Result<(), LaunchError> {
        match self.pods(&replica.namespace).get(replica, true).await? {
            // Deleting a pod that has ended would cost its log, and make its exit look like our doing.
            Some(Known { pod, .. }) if !sighting::has_ended(&pod) => {
                let is_supervised = log_spool::pod_has_spool(&pod) && sighting::is_running(&pod);
                self.cluster.delete(replica, &pod, is_supervised.then_some(SPOOL_GRACE_SECONDS)).await
            }
            _ => Ok(()),
        }
    }

    async fn remove(&self, replica: &Handle, force: bool) -> Result<bool, LaunchError> {
        self.stored_positions.forget(replica);
        let Some(known) = unless_forbidden(self.pods(&replica.namespace).get(replica, true).await)? else {
            return Ok(true);
        };
        self.cluster.take_values(replica, &known.pod).await?;
        self.cluster.drop_finalizer(replica, &known.pod).await?;
        // Once the program has ended, its GPUs are free, and the pod's helper containers need not be waited for.
        let grace_seconds = (force || sighting::has_ended(&known.pod)).then_some(0);
        self.cluster.delete(replica, &known.pod, grace_seconds).await?;
        Ok(self.cluster.get(replica).await?.is_none())
    }

    async fn open(
        &self,
        replica: &Handle,
        mut target: Target,
        _: Privilege,
        inflows: Inflows,
    ) -> Result<Outflows, LaunchError> {
        let pod = self.pod(replica).await?;
        if let (Target::Command { argv, .. }, Some(folder)) =
            (&mut target, pod.annotations().get(pod::START_ANNOTATION))
        {
            *argv = entrance::in_folder(folder, argv);
        }
        self.cluster.open(replica, pod::CONTAINER, target, inflows).await
    }

    async fn connect(&self, replica: &Handle, port: u16) -> Result<Box<dyn Socket>, LaunchError> {
        let pod = self.pod(replica).await?;
        // The address of a pod that has ended may be another's by now.
        let address = pod.status.as_ref().and_then(|status| status.pod_ip.as_deref());
        if let Some(address) = address.filter(|_| self.reaches_pods() && !sighting::has_ended(&pod)) {
            match timeout(DIRECT_TIMEOUT, TcpStream::connect((address, port))).await {
                Ok(Ok(socket)) => return Ok(socket.set_nodelay(true).map(|()| Box::new(socket))?),
                // It may listen only on its loopback.
                Ok(Err(error)) if error.kind() == std::io::ErrorKind::ConnectionRefused => {}
                _ => {
                    let hint = "an admin should check the network's policies, or set kubernetes.reach to forward";
                    return Err(LaunchError::refused(format!("the server cannot reach its pod; {hint}")));
                }
            }
        }
        let (to, inflows) = input();
        Ok(Box::new(tokio::io::join(
            reader(self.cluster.open(replica, pod::CONTAINER, Target::Port(port), inflows).await?),
            to,
        )))
    }

    async fn expose(&self, replica: &Handle, exposure: &Exposure) -> Result<(), LaunchError> {
        self.cluster.expose(replica, &*self.pod(replica).await?, exposure).await
    }

    async fn conceal(&self, replica: &Handle, exposure: &Exposure) -> Result<(), LaunchError> {
        self.cluster.delete_service(replica, &services::name(replica, exposure)).await
    }

    async fn address(&self, replica: &Handle, exposure: &Exposure) -> Result<Address, LaunchError> {
        let nodes = self.capacity.borrow().clone().unwrap_or_else(|| Capacity::of([]));
        self.cluster.address(replica, &*self.pod(replica).await?, exposure, &nodes).await
    }

    async fn examine(&self, directory: &Directory) -> Vec<Check> {
        self.examine_cluster(directory).await
    }

    async fn inventory(&self, namespaces: &[&str]) -> Result<HashSet<Handle>, LaunchError> {
        let mut replicas = HashSet::new();
        for namespace in self.namespaces(namespaces) {
            replicas.extend(self.cluster.inventory(namespace).await?);
        }
        Ok(replicas)
    }

    fn output(&self, replica: &Handle, position: &[u8]) -> BoxStream<'static, Output> {
        let pod_changed = self.news.attempts.listen(replica.attempt);
        let stored = self.stored_positions.follow(replica, position);
        let (cluster, pods) = (self.cluster.clone(), self.pods(&replica.namespace));
        let (replica, position) = (replica.clone(), position.to_vec());
        let choose_source = async move {
            let known = loop {
                match pods.get(&replica, false).await {
                    Ok(known) => break known,
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                }
            };
            match known.map(|known| log_spool::pod_has_spool(&known.pod)) {
                Some(true) => SpoolReader { cluster, pods, replica, pod_changed, stored }.read().boxed(),
                Some(false) => kubelet_log::collect(cluster, pods, replica, position[..].into(), pod_changed).boxed(),
                None => stream::iter(SpoolReader::of_removed_pod(&position)).boxed(),
            }
        };
        stream::once(choose_source).flatten().boxed()
    }

    async fn output_stored(&self, replica: &Handle, position: &[u8]) {
        self.stored_positions.advance(replica, position);
    }
}
