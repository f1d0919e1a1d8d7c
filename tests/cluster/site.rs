//! A `Site` is the environment of one test: a server with a Kubernetes namespace and a PostgreSQL database of its own.
//!
//! The tests in `tests/contract` are compiled into both the cluster suite and the local suite. Each suite has its own
//! `Site` type, and both types offer the methods that those tests use. The other `Site` is in `tests/local/site.rs`.

use std::{
    any::Any,
    cell::RefCell,
    fmt::Debug,
    rc::{Rc, Weak},
};

use k8s_openapi::api::{
    core::v1::{Namespace, Node, PersistentVolume, Pod, ResourceQuota, Secret, Service},
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Resource, ResourceExt,
    api::{AttachParams, DeleteParams, ListParams, Patch, PatchParams, PostParams},
    core::NamespaceResourceScope,
};
use marshalyard::{
    launcher::{
        Launcher, ReplicaHandle,
        kubernetes::{KubernetesLauncher, KubernetesSettings},
    },
    proto::Task,
    store::Store,
};
use sea_orm::{ConnectionTrait, DatabaseConnection};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::{proxy::Proxy, support::*};

/// A test holds this lock if it needs all of the cluster's GPUs, or if it would take GPUs away from such a test.
pub static ALL_GPUS_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Every site holds this lock for reading. A test that disturbs the whole cluster holds it for writing instead.
static CLUSTER_LOCK: tokio::sync::RwLock<()> = tokio::sync::RwLock::const_new(());

thread_local! {
    /// The guard of `CLUSTER_LOCK` that this thread's test already holds. A test's second site shares the guard,
    /// because otherwise it could queue behind a writer that is waiting for the test's first site.
    static HELD_CLUSTER_LOCK: RefCell<Option<Weak<dyn Any>>> = const { RefCell::new(None) };
}

/// Returns a guard that holds `CLUSTER_LOCK` for reading, or the guard that this thread's test holds already.
async fn shared_cluster_lock() -> Rc<dyn Any> {
    match HELD_CLUSTER_LOCK.with_borrow(|guard| guard.as_ref()?.upgrade()) {
        Some(guard) => guard,
        None => Rc::new(CLUSTER_LOCK.read().await),
    }
}

/// Reads an environment variable that the suite cannot run without.
pub fn required_env(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; use tests/cluster/run, or see docs/reference/testing.md"))
}

/// Returns the name of an image that has busybox's commands.
fn busybox_image() -> String {
    std::env::var("YARD_TEST_IMAGE").unwrap_or_else(|_| "test/busybox:1".into())
}

/// Returns the full name of an image that `test-cluster image NAME` builds, unless the environment overrides it.
pub fn named_image(name: &str) -> String {
    std::env::var(format!("YARD_TEST_{}_IMAGE", name.to_uppercase())).unwrap_or_else(|_| format!("test/{name}:1"))
}

/// Builds a command that runs on the node's network, where pod and Service addresses answer.
pub fn node_command(arguments: &[&str]) -> tokio::process::Command {
    test_cluster_command(&[&["exec"], arguments].concat())
}

/// Builds a call of the `test-cluster` script.
pub fn test_cluster_command(arguments: &[&str]) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/test-cluster"));
    command.args(arguments).kill_on_drop(true);
    command
}

async fn connect_to_cluster() -> kube::Client {
    required_env("KUBECONFIG");
    kube::Client::try_default().await.unwrap()
}

async fn connect_to_postgres() -> DatabaseConnection {
    sea_orm::Database::connect(required_env("YARD_TEST_DATABASE_URL")).await.unwrap()
}

pub fn object_from_json<T: DeserializeOwned>(fields: Value) -> T {
    serde_json::from_value(fields).unwrap()
}

/// Runs `kubectl`, which must succeed, and returns its output.
pub async fn kubectl(arguments: &[&str]) -> String {
    FinishedCommand::run(tokio::process::Command::new("kubectl").args(arguments)).await.expect_success()
}

/// Returns the spec of a job whose replicas record each of their starts in a file, and then run `script`.
/// `Site::recorded_starts` reads the file, so a test learns what really ran, whatever the server believes.
pub fn start_recording_spec(script: &str) -> Value {
    let note = "echo $YARD_ATTEMPT/${YARD_RANK:-0} >>/mnt/notes/$YARD_TASK_ID";
    json!({"script": format!("{note}; {script}"), "mounts": [{"storage": "notes", "readOnly": false}]})
}

/// Finds the container that runs the task's program in a pod's JSON.
pub fn main_container(pod: &Value) -> &Value {
    pod["spec"]["containers"].as_array().unwrap().iter().find(|container| container["name"] == "main").unwrap()
}

/// Returns the name of the first replica's pod in the task's latest attempt.
pub fn pod_name(task: &Task) -> String {
    ReplicaHandle::all_in_attempt(task_id_of(task), task.attempts.last().unwrap())[0].object_name()
}

/// A kind of Kubernetes object that lives in a namespace.
pub trait NamespacedObject:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize
{
}

impl<K> NamespacedObject for K where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()> + Clone + Debug + DeserializeOwned + Serialize
{
}

/// One test's server, namespace and database. Dropping the site removes them all.
pub struct Site {
    pub server: Server,
    pub cluster: kube::Client,
    /// The pods in the site's namespace.
    pub pods: Api<Pod>,
    /// The name of the namespace and of the database, and of the fake node and the volume if the test creates them.
    name: String,
    pub database_url: String,
    /// Whether the server runs tasks as pods. If not, it runs them as local processes, and the site has no namespace.
    uses_pods: bool,
    _cluster_lock: Rc<dyn Any>,
}

impl Site {
    /// The kind of database that this suite's sites use.
    pub const DATABASE: &str = "postgresql";

    /// Creates a site whose server has not started yet, so that the test can still change its configuration.
    pub async fn new() -> Self {
        Self::with_cluster_lock(shared_cluster_lock().await).await.switch_to_pods().await
    }

    /// Creates a site once no other test has one. No other test gets a site until this site is dropped.
    pub async fn new_exclusive() -> Self {
        Self::with_cluster_lock(Rc::new(CLUSTER_LOCK.write().await)).await.switch_to_pods().await
    }

    /// Creates a site whose server uses PostgreSQL, but runs tasks as local processes. It is for tests of the store,
    /// and of rules in which the launcher has no part.
    pub async fn new_without_pods() -> Self {
        Self::with_cluster_lock(shared_cluster_lock().await).await
    }

    /// Creates a site as `new_without_pods` does, and starts its server. The returned client is the admin's.
    pub async fn started_without_pods() -> (Self, Client) {
        let mut site = Self::new_without_pods().await;
        let client = site.server.start().await;
        (site, client)
    }

    /// Creates the site's database, and prepares a server that uses the local launcher.
    async fn with_cluster_lock(cluster_lock: Rc<dyn Any>) -> Self {
        HELD_CLUSTER_LOCK.set(Some(Rc::downgrade(&cluster_lock)));
        let name = format!("yard-test-{}", &uuid::Uuid::new_v4().to_string()[..8]);
        let cluster = connect_to_cluster().await;

        let base_url = required_env("YARD_TEST_DATABASE_URL");
        let (address, options) = base_url.split_once('?').unwrap_or((&base_url, ""));
        let database_url = format!("{}/{name}?{options}", address.rsplit_once('/').unwrap().0);
        connect_to_postgres().await.execute_unprepared(&format!(r#"CREATE DATABASE "{name}""#)).await.unwrap();

        let server = Server::new(json!({"database_url": database_url}));
        std::fs::create_dir(server.data_dir()).unwrap();

        Self {
            server,
            pods: Api::namespaced(cluster.clone(), &name),
            cluster,
            name,
            database_url,
            uses_pods: false,
            _cluster_lock: cluster_lock,
        }
    }

    /// Creates the site's namespace, and configures the server to run tasks there.
    async fn switch_to_pods(mut self) -> Self {
        let namespace = object_from_json(json!({"metadata": {"name": self.name}}));
        Api::<Namespace>::all(self.cluster.clone()).create(&PostParams::default(), &namespace).await.unwrap();

        self.uses_pods = true;
        self.server.config["launcher"] = json!("kubernetes");
        self.server.config["kubernetes"] = json!({
            "namespace": self.name,
            "helper_image": busybox_image(),
            "notebook_image": named_image("ml"),
            "tensorboard_image": named_image("ml"),
        });
        self
    }

    /// Creates a site and starts its server. The returned client is the admin's.
    pub async fn started() -> (Self, Client) {
        let mut site = Self::new().await;
        let client = site.server.start().await;
        (site, client)
    }

    /// Starts the server, and adds the storages `homes` and `sets` and the user `ana`, whose uid is 1000. Returns the
    /// site, the admin's client and ana's client.
    pub async fn start_with_user_ana(mut self) -> (Self, Client, Client) {
        let admin = self.server.start().await;
        admin.add_folder_storages(&self.server).await;
        let ana = admin.add_member("ana", "USER", "default").await;
        admin.call("UpdateUser", json!({"user": {"name": "ana", "uid": 1000}})).await;
        (self, admin, ana)
    }

    /// Starts rclone's S3 server with the bucket `runs`. The Secret `right` holds valid credentials for the server, and
    /// the Secret `wrong` holds invalid credentials.
    pub async fn add_s3(&self, client: &Client) {
        let serve = "mkdir -p /tmp/s3/runs; exec rclone serve s3 /tmp/s3 --addr :9000 --auth-key tester,right";
        let probe = json!({"tcpSocket": {"port": 9000}, "periodSeconds": 1});
        let container = json!({
            "name": "s3",
            "image": named_image("rclone"),
            "command": ["sh", "-c", serve],
            "readinessProbe": probe,
        });
        // A new namespace may refuse pods at first. Once a job has run there, it is sure to accept them.
        client.run_and_get_log(script_spec("true")).await;
        self.create::<Pod>(json!({"metadata": {"name": "s3"}, "spec": {"containers": [container]}})).await;
        let status = async || json!(self.pods.get("s3").await.unwrap().status);
        wait_until("the S3 server", async || status().await["containerStatuses"][0]["ready"] == true).await;

        let endpoint = format!("http://{}:9000", status().await["podIP"].as_str().unwrap());
        for key in ["right", "wrong"] {
            let keys =
                json!({"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": key});
            self.create::<Secret>(json!({"metadata": {"name": key}, "stringData": keys})).await;
        }
    }

    /// Makes the server, once started, reach the cluster through a proxy that can inject faults.
    pub async fn add_proxy(&mut self) -> Proxy {
        let proxy = Proxy::start(self.cluster.clone()).await;
        self.server.use_kubernetes_at(&proxy.url());
        proxy
    }

    /// Adds a node that has no kubelet, so that the test can report pod statuses itself. The node has the label and the
    /// taint `pretend`. Returns the spec of a job that fits only that node.
    pub async fn add_fake_node(&mut self) -> Value {
        // The node never becomes ready, so the server's scheduler would not count it.
        self.disable_node_fit();
        let node = json!({
            "metadata": {"name": self.name, "labels": {"pretend": self.name}},
            "spec": {"taints": [{"key": "pretend", "effect": "NoSchedule"}]},
            "status": {"capacity": {"pods": "20"}, "allocatable": {"pods": "20"}},
        });
        Api::<Node>::all(self.cluster.clone()).create(&PostParams::default(), &object_from_json(node)).await.unwrap();

        json!({"command": ["true"], "node_selector": {"pretend": self.name}, "tolerations": [{"operator": "Exists"}]})
    }

    /// Gives the namespace a ResourceQuota with these `hard` limits, and waits until Kubernetes enforces the quota.
    pub async fn add_resource_quota(&self, name: &str, hard: Value) {
        self.create::<ResourceQuota>(json!({"metadata": {"name": name}, "spec": {"hard": hard}})).await;
        let quotas = Api::<ResourceQuota>::namespaced(self.cluster.clone(), &self.name);
        let is_enforced = async || json!(quotas.get(name).await.unwrap().status)["used"].is_object();
        wait_until("the quota's status", is_enforced).await;
    }

    /// Enforces the Pod Security level `restricted` in the namespace, and waits until Kubernetes refuses other pods.
    pub async fn enforce_restricted_pod_security(&self) {
        kubectl(&["label", "namespace", &self.name, "pod-security.kubernetes.io/enforce=restricted"]).await;
        let container = json!({"name": "main", "image": "none"});
        let pod = object_from_json(json!({"metadata": {"name": "unrestricted"}, "spec": {"containers": [container]}}));
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let is_refused = async || {
            self.pods.create(&dry_run, &pod).await.is_err_and(|error| error.to_string().contains("PodSecurity"))
        };
        wait_until("Pod Security to refuse a pod", is_refused).await;
    }

    /// Sends heartbeats for a node that has no kubelet, until the returned handle is dropped. Kubernetes would
    /// otherwise mark the node as unreachable within a minute.
    pub fn send_heartbeats_for(&self, node: &str) -> AbortOnDropHandle<()> {
        let nodes = Api::<Node>::all(self.cluster.clone());
        let node = node.to_owned();
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                tokio::time::sleep(std::time::Duration::from_secs(10)).await;
                let condition = json!({"type": "Ready", "lastHeartbeatTime": jiff::Timestamp::now().to_string()});
                let heartbeat = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
                // The test may have deleted the node.
                let _ = nodes.patch_status(&node, &PatchParams::default(), &heartbeat).await;
            }
        }))
    }

    /// Makes the server admit tasks without checking that they fit a node.
    pub fn disable_node_fit(&mut self) {
        self.server.config["scheduler"]["node_fit"] = json!(false);
    }

    pub fn namespace(&self) -> &str {
        &self.name
    }

    /// Returns the name of a namespace that does not exist yet, and that is also removed when the site is dropped.
    pub fn second_namespace(&self) -> String {
        format!("{}-2", self.name)
    }

    /// Creates a Kubernetes object in the site's namespace.
    pub async fn create<K: NamespacedObject>(&self, fields: Value) -> K {
        Api::namespaced(self.cluster.clone(), &self.name)
            .create(&PostParams::default(), &object_from_json(fields))
            .await
            .unwrap()
    }

    /// Returns a launcher, the component that creates pods, for the site's namespace. Waits first until the namespace
    /// accepts pods.
    pub async fn launcher(&self, store: &Store) -> Box<dyn Launcher> {
        let settings = KubernetesSettings {
            namespace: Some(self.name.clone()),
            helper_image: busybox_image(),
            ..KubernetesSettings::default()
        };
        let accounts = Api::<k8s_openapi::api::core::v1::ServiceAccount>::namespaced(self.cluster.clone(), &self.name);
        wait_until("the namespace to take pods", async || accounts.get_opt("default").await.unwrap().is_some()).await;
        Box::new(KubernetesLauncher::connect(&settings, store.installation_id()).await.unwrap())
    }

    /// Lists the name and uid of each pod in the namespace, so a pod that was created again gives a different entry.
    pub async fn replicas(&self) -> Vec<String> {
        let pods = self.pods.list_metadata(&ListParams::default()).await.unwrap();
        pods.iter().map(|pod| format!("{} {:?}", pod.name_any(), pod.uid())).collect()
    }

    /// Lets the script of the task's first replica continue past `WAIT_FOR_GATE`.
    pub async fn open_gate(&self, task: &Task) {
        if !self.uses_pods {
            return self.server.open_local_gate(&task.id);
        }
        let exec = self.pods.exec(&pod_name(task), ["touch", "gate"], &AttachParams::default().container("main")).await;
        // The job may end, and take this command with it, before the command has reported its status.
        let _ = exec.unwrap().join().await;
    }

    /// Counts the Secrets in the server's namespace. It leaves out the Secret with the high-water mark, in which the
    /// server records how far its database has advanced.
    pub async fn secret_count(&self) -> usize {
        let secrets = Api::<Secret>::namespaced(self.cluster.clone(), self.namespace());
        let listed = secrets.list_metadata(&Default::default()).await.unwrap();
        listed.iter().filter(|secret| !secret.name_any().starts_with("yard-high-water-mark-")).count()
    }

    /// Waits until the pod's status says that the task's program has ended, or until the pod is gone.
    pub async fn wait_for_program_end(&self, task: &Task) {
        let has_ended = async || {
            let Some(pod) = self.pods.get_opt(&pod_name(task)).await.unwrap() else { return true };
            let statuses = pod.status.and_then(|status| status.container_statuses).unwrap_or_default();
            statuses.iter().any(|status| status.name == "main" && json!(status.state)["terminated"].is_object())
        };
        wait_until("the program to end", has_ended).await;
    }

    /// Starts a job that echoes whatever is sent to a port. Returns the job's id and the port.
    pub async fn echoing_job(&self, client: &Client) -> (String, u16) {
        let serve = "nc -ll -p 7007 -e cat & until netstat -ltn | grep -q 7007; do sleep 0.1; done; echo up; wait";
        let id = client.submit(script_spec(serve)).await;
        client.wait_for_log_text(&id, "up").await;
        (id, 7007)
    }

    /// Returns a port on which nothing listens in the pod of `echoing_job`.
    pub fn closed_port(&self) -> u16 {
        7008
    }

    /// Returns the names of the remaining Kubernetes objects that the server created for tasks, separated by spaces.
    pub async fn task_object_names(&self) -> String {
        let mut names = self.installation_object_names::<Pod>().await;
        names.extend(self.installation_object_names::<Service>().await);
        names.extend(self.installation_object_names::<Secret>().await);
        names.extend(self.installation_object_names::<NetworkPolicy>().await);
        names.retain(|name| !name.contains("yard-personal-") && !name.contains("yard-high-water-mark-"));
        names.join(" ")
    }

    /// Lists the objects of kind `K` that a server has created in the site's namespace, each as `kind/name`.
    async fn installation_object_names<K: NamespacedObject>(&self) -> Vec<String> {
        let created_by_a_server = ListParams::default().labels("marshalyard.io/installation");
        let api = Api::<K>::namespaced(self.cluster.clone(), &self.name);
        let objects = api.list_metadata(&created_by_a_server).await.unwrap();
        objects.iter().map(|object| format!("{}/{}", K::kind(&()).to_lowercase(), object.name_any())).collect()
    }

    /// Gives the virtual cluster `default` the storage `notes`, on which `start_recording_spec` jobs record their
    /// starts. The storage is the server's folder.
    pub async fn add_start_record_storage(&self, admin: &Client) {
        admin.add_storage("default", "notes", self.server.folder.path().to_str().unwrap()).await;
    }

    /// Returns each recorded start of the task's replicas as `ATTEMPT/RANK`, sorted.
    pub fn recorded_starts(&self, id: &str) -> Vec<String> {
        let notes = std::fs::read_to_string(self.server.folder.path().join(id)).unwrap_or_default();
        let mut starts = Vec::from_iter(notes.lines().map(str::to_owned));
        starts.sort();
        starts
    }

    /// Removes the pod of the task's first replica at once, despite its finalizer and grace period.
    pub async fn destroy(&self, task: &Task) {
        force_delete_pod(&self.pods, &pod_name(task)).await.unwrap();
    }
}

async fn force_delete_pod(pods: &Api<Pod>, name: &str) -> kube::Result<()> {
    pods.patch(name, &PatchParams::default(), &Patch::Merge(json!({"metadata": {"finalizers": null}}))).await?;
    pods.delete(name, &DeleteParams::default().grace_period(0)).await.map(drop)
}

/// Deletes the namespaces, the fake nodes and the volume that belong to the site `name`.
async fn delete_cluster_objects(name: &str) {
    let cluster = connect_to_cluster().await;
    let second_name = &format!("{name}-2");
    for namespace in [name, second_name] {
        let pods = Api::<Pod>::namespaced(cluster.clone(), namespace);
        for pod in pods.list_metadata(&ListParams::default()).await.unwrap() {
            let _ = force_delete_pod(&pods, &pod.name_any()).await;
        }
    }

    let delete_params = DeleteParams::default();
    for node in [name, second_name] {
        let _ = Api::<Node>::all(cluster.clone()).delete(node, &delete_params).await;
    }
    let _ = Api::<PersistentVolume>::all(cluster.clone()).delete(name, &delete_params).await;
    let _ = Api::<Namespace>::all(cluster.clone()).delete(second_name, &delete_params).await;
    Api::<Namespace>::all(cluster).delete(name, &delete_params).await.unwrap();
}

impl Drop for Site {
    fn drop(&mut self) {
        self.server.kill_without_waiting();

        let name = self.name.clone();
        let uses_pods = self.uses_pods;
        let clean_up = async move {
            if uses_pods {
                delete_cluster_objects(&name).await;
            }
            connect_to_postgres()
                .await
                .execute_unprepared(&format!(r#"DROP DATABASE "{name}" WITH (FORCE)"#))
                .await
                .unwrap();
        };

        // Blocking on a future inside the test's own runtime would panic, so another thread does the work.
        let cleaned = std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(clean_up)).join();
        assert!(cleaned.is_ok() || std::thread::panicking(), "cannot clean up {}", self.name);
    }
}
