//! Where tests run in this suite: a namespace and a PostgreSQL database of their own.

use std::{
    any::Any,
    cell::RefCell,
    path::Path,
    rc::{Rc, Weak},
};

use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, Pod, Secret};
use kube::{
    Api, ResourceExt,
    api::{AttachParams, DeleteParams, ListParams, Patch, PatchParams, PostParams},
};
use marshalyard::{
    launcher::{
        Launcher, ReplicaHandle,
        kubernetes::{KubernetesLauncher, KubernetesSettings},
    },
    proto::Task,
    store::{Database, Store},
};
use sea_orm::{ConnectionTrait, DatabaseConnection, DbBackend, Statement};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{proxy::Proxy, support::*};

/// Held by a test that needs all of the cluster's GPUs, or that runs near one that does.
pub static ALL_GPUS_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Every site reads it, but for that of a test which disturbs the whole cluster.
static CLUSTER_LOCK: tokio::sync::RwLock<()> = tokio::sync::RwLock::const_new(());

thread_local! {
    /// A test's second site must not queue behind one who waits for its first.
    static HELD_CLUSTER_LOCK: RefCell<Option<Weak<dyn Any>>> = const { RefCell::new(None) };
}

pub fn required_env(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; use tests/cluster/run, or see docs/reference/testing.md"))
}

/// Any image with busybox's commands.
fn busybox_image() -> String {
    std::env::var("YARD_TEST_IMAGE").unwrap_or_else(|_| "test/busybox:1".into())
}

/// One of those that `test-cluster image` builds.
pub fn named_image(name: &str) -> String {
    std::env::var(format!("YARD_TEST_{}_IMAGE", name.to_uppercase())).unwrap_or_else(|_| format!("test/{name}:1"))
}

/// Runs a program on the node's network.
pub fn node_command(arguments: &[&str]) -> tokio::process::Command {
    test_cluster_command(&[&["exec"], arguments].concat())
}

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

pub async fn kubectl(arguments: &[&str]) -> String {
    FinishedCommand::run(tokio::process::Command::new("kubectl").args(arguments)).await.expect_success()
}

/// A job whose starts `Site::starts` tells of, whatever the server believes.
pub fn start_recording_spec(script: &str) -> Value {
    let note = "echo $YARD_ATTEMPT/${YARD_RANK:-0} >>/mnt/notes/$YARD_TASK_ID";
    json!({"script": format!("{note}; {script}"), "mounts": [{"storage": "notes", "readOnly": false}]})
}

/// The container of a pod, in JSON, that runs the task's program.
pub fn main_container(pod: &Value) -> &Value {
    pod["spec"]["containers"].as_array().unwrap().iter().find(|container| container["name"] == "main").unwrap()
}

pub fn pod_name(task: &Task) -> String {
    ReplicaHandle::all_in_attempt(task_id_of(task), task.attempts.last().unwrap())[0].object_name()
}

pub struct Site {
    pub server: Server,
    pub cluster: kube::Client,
    pub pods: Api<Pod>,
    /// Of the namespace, the database, the pretend node and the volume.
    name: String,
    pub database_url: String,
    _cluster_lock: Rc<dyn Any>,
}

impl Site {
    pub const DATABASE: &str = "postgresql";

    pub async fn new() -> Self {
        let held = HELD_CLUSTER_LOCK.with_borrow(|turn| turn.as_ref()?.upgrade());
        Self::with_cluster_lock(match held {
            Some(turn) => turn,
            None => Rc::new(CLUSTER_LOCK.read().await),
        })
        .await
    }

    /// Waits until no other test has a site, and keeps it so.
    pub async fn new_exclusive() -> Self {
        Self::with_cluster_lock(Rc::new(CLUSTER_LOCK.write().await)).await
    }

    async fn with_cluster_lock(turn: Rc<dyn Any>) -> Self {
        HELD_CLUSTER_LOCK.set(Some(Rc::downgrade(&turn)));
        let name = format!("yard-test-{}", &uuid::Uuid::new_v4().to_string()[..8]);
        let (cluster, given) = (connect_to_cluster().await, required_env("YARD_TEST_DATABASE_URL"));
        let (address, options) = given.split_once('?').unwrap_or((&given, ""));
        let database_url = format!("{}/{name}?{options}", address.rsplit_once('/').unwrap().0);
        connect_to_postgres().await.execute_unprepared(&format!(r#"CREATE DATABASE "{name}""#)).await.unwrap();
        Api::<Namespace>::all(cluster.clone())
            .create(&PostParams::default(), &object_from_json(json!({"metadata": {"name": name}})))
            .await
            .unwrap();

        let kubernetes = json!({"namespace": name, "helper_image": busybox_image(), "notebook_image": named_image("ml"), "tensorboard_image": named_image("ml")});
        let server =
            Server::new(json!({"launcher": "kubernetes", "database_url": database_url, "kubernetes": kubernetes}));
        std::fs::create_dir(server.data_dir()).unwrap();
        Self { server, pods: Api::namespaced(cluster.clone(), &name), cluster, name, database_url, _cluster_lock: turn }
    }

    pub async fn started() -> (Self, Client) {
        let mut site = Self::new().await;
        let client = site.server.start().await;
        (site, client)
    }

    /// With the storages `homes` and `sets`, and a user whose uid is 1000.
    pub async fn start_with_user_ana(mut self) -> (Self, Client, Client) {
        let admin = self.server.start().await;
        admin.add_folder_storages(&self.server).await;
        let ana = admin.add_member("ana", "USER", "default").await;
        admin.call("UpdateUser", json!({"user": {"name": "ana", "uid": 1000}})).await;
        (self, admin, ana)
    }

    /// Starts rclone's S3 server with the bucket `runs`, and the Secrets `right` and `wrong` for it.
    pub async fn add_s3(&self, client: &Client) {
        let serve = "mkdir -p /tmp/s3/runs; exec rclone serve s3 /tmp/s3 --addr :9000 --auth-key tester,right";
        let ready = json!({"tcpSocket": {"port": 9000}, "periodSeconds": 1});
        let server = json!({"name": "s3", "image": named_image("rclone"), "command": ["sh", "-c", serve], "readinessProbe": ready});
        // Only a namespace that has run a pod surely takes one.
        client.run_and_get_log(script_spec("true")).await;
        self.create::<Pod>(json!({"metadata": {"name": "s3"}, "spec": {"containers": [server]}})).await;
        let status = async || json!(self.pods.get("s3").await.unwrap().status);
        wait_until("the S3 server", async || status().await["containerStatuses"][0]["ready"] == true).await;
        let endpoint = format!("http://{}:9000", status().await["podIP"].as_str().unwrap());
        for key in ["right", "wrong"] {
            let keys =
                json!({"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": key});
            self.create::<Secret>(json!({"metadata": {"name": key}, "stringData": keys})).await;
        }
    }

    /// Makes the server, once started, reach the cluster through a proxy that can misbehave.
    pub async fn add_proxy(&mut self) -> Proxy {
        let proxy = Proxy::start(self.cluster.clone()).await;
        self.server.use_kubernetes_at(&proxy.url());
        proxy
    }

    /// Adds a node that has no kubelet, so that a test can play one. Returns a spec that only fits there.
    pub async fn add_fake_node(&mut self) -> Value {
        // It is never ready.
        self.disable_node_fit();
        let node = json!({
            "metadata": {"name": self.name, "labels": {"pretend": self.name}},
            "spec": {"taints": [{"key": "pretend", "effect": "NoSchedule"}]},
            "status": {"capacity": {"pods": "20"}, "allocatable": {"pods": "20"}},
        });
        Api::<Node>::all(self.cluster.clone()).create(&PostParams::default(), &object_from_json(node)).await.unwrap();
        json!({"command": ["true"], "node_selector": {"pretend": self.name}, "tolerations": [{"operator": "Exists"}]})
    }

    pub fn disable_node_fit(&mut self) {
        self.server.config["scheduler"]["node_fit"] = json!(false);
    }

    pub fn namespace(&self) -> &str {
        &self.name
    }

    /// One that does not exist yet, and that is cleaned up too.
    pub fn second_namespace(&self) -> String {
        format!("{}-2", self.name)
    }

    pub async fn create<K>(&self, fields: Value) -> K
    where
        K: kube::Resource<Scope = kube::core::NamespaceResourceScope, DynamicType = ()>
            + Clone
            + DeserializeOwned
            + serde::Serialize
            + std::fmt::Debug,
    {
        Api::namespaced(self.cluster.clone(), &self.name)
            .create(&PostParams::default(), &object_from_json(fields))
            .await
            .unwrap()
    }

    pub fn database(&self) -> Database {
        Database::Postgres(self.database_url.clone())
    }

    pub async fn store(&self) -> Store {
        Store::open(&self.database(), RETRY_RULES).await.unwrap()
    }

    pub async fn connection(&self) -> DatabaseConnection {
        sea_orm::Database::connect(&self.database_url).await.unwrap()
    }

    /// As plain statements, which need no psql.
    pub async fn export(&self, folder: &Path) {
        let mut dump = tokio::process::Command::new(required_env("YARD_TEST_POSTGRES_BIN") + "/pg_dump");
        let dump =
            FinishedCommand::run(dump.args(["--no-owner", "--inserts", &self.database_url])).await.expect_success();
        let is_sql = |line: &&str| !line.starts_with("--") && !line.starts_with('\\');
        std::fs::write(folder.join("dump.sql"), Vec::from_iter(dump.lines().filter(is_sql)).join("\n") + "\n").unwrap();
    }

    pub async fn import(&self, folder: &Path) {
        let dump = std::fs::read_to_string(folder.join("dump.sql")).unwrap();
        self.connection().await.execute_unprepared(&dump).await.unwrap();
    }

    async fn run_postgres_program(&self, name: &str, arguments: &[&str]) {
        let mut program = tokio::process::Command::new(format!("{}/{name}", required_env("YARD_TEST_POSTGRES_BIN")));
        FinishedCommand::run(
            program.args(["--dbname", &self.database_url]).args(arguments).current_dir(&self.server.folder),
        )
        .await
        .expect_success();
    }

    pub async fn back_up(&self) {
        self.run_postgres_program("pg_dump", &["--format=custom", "--file=backup"]).await;
    }

    /// Puts back what `back_up` has dumped.
    pub async fn restore(&self) {
        self.run_postgres_program("pg_restore", &["--clean", "--single-transaction", "backup"]).await;
    }

    /// All that the database holds, as text where it is text.
    pub async fn dump(&self) -> String {
        let sql = "SELECT string_agg(query_to_xml(format('TABLE %I', tablename), true, false, '')::text, '') \
                   FROM pg_tables, set_config('xmlbinary', 'hex', true) WHERE schemaname = 'public'";
        let row =
            self.connection().await.query_one_raw(Statement::from_string(DbBackend::Postgres, sql)).await.unwrap();
        let xml: String = row.unwrap().try_get_by_index(0).unwrap();
        let blobs: Vec<_> = xml.split(['<', '>']).filter_map(|text| hex::decode(text).ok()).flatten().collect();
        xml + &String::from_utf8_lossy(&blobs)
    }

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

    /// One entry for each pod, which would differ if it were made again.
    pub async fn replicas(&self) -> Vec<String> {
        let pods = self.pods.list_metadata(&ListParams::default()).await.unwrap();
        pods.iter().map(|pod| format!("{} {:?}", pod.name_any(), pod.uid())).collect()
    }

    pub async fn open_gate(&self, task: &Task) {
        let exec = self.pods.exec(&pod_name(task), ["touch", "gate"], &AttachParams::default().container("main")).await;
        // The job may end, and take this command with it, before it has reported.
        let _ = exec.unwrap().join().await;
    }

    /// How many Secrets the server's namespace has, apart from the high-water mark.
    pub async fn secret_count(&self) -> usize {
        let secrets = Api::<Secret>::namespaced(self.cluster.clone(), self.namespace());
        let listed = secrets.list_metadata(&Default::default()).await.unwrap();
        listed.iter().filter(|secret| !secret.name_any().starts_with("yard-high-water-mark-")).count()
    }

    /// Waits until the pod's status says that the task's program has ended.
    pub async fn wait_for_program_end(&self, task: &Task) {
        let has_ended = async || {
            let Some(pod) = self.pods.get_opt(&pod_name(task)).await.unwrap() else { return true };
            let statuses = pod.status.and_then(|status| status.container_statuses).unwrap_or_default();
            statuses.iter().any(|status| status.name == "main" && json!(status.state)["terminated"].is_object())
        };
        wait_until("the program to end", has_ended).await;
    }

    /// A running job, and a port on its loopback that echoes.
    pub async fn echoing_job(&self, client: &Client) -> (String, u16) {
        let serve = "nc -ll -p 7007 -e cat & until netstat -ltn | grep -q 7007; do sleep 0.1; done; echo up; wait";
        let id = client.submit(script_spec(serve)).await;
        client.wait_for_log_text(&id, "up").await;
        (id, 7007)
    }

    pub fn closed_port(&self) -> u16 {
        7008
    }

    /// The names of all that the server has made for tasks, and that is still there.
    pub async fn task_object_names(&self) -> String {
        let ours = ["--selector", "marshalyard.io/installation", "--namespace", &self.name, "--output", "name"];
        let names = kubectl(&[&["get", "pods,services,secrets,networkpolicies"], &ours[..]].concat()).await;
        Vec::from_iter(
            names.lines().filter(|name| !name.contains("yard-personal-") && !name.contains("yard-high-water-mark-")),
        )
        .join(" ")
    }

    /// Gives the virtual cluster `default` a storage on which `noting` jobs leave a line whenever they start.
    pub async fn add_start_record_storage(&self, admin: &Client) {
        admin.add_storage("default", "notes", self.server.folder.path().to_str().unwrap()).await;
    }

    /// Each start of the task's replicas as `ATTEMPT/REPLICA`, in order.
    pub fn recorded_starts(&self, id: &str) -> Vec<String> {
        let notes = std::fs::read_to_string(self.server.folder.path().join(id)).unwrap_or_default();
        let mut starts = Vec::from_iter(notes.lines().map(str::to_owned));
        starts.sort();
        starts
    }

    /// Makes the task's pod vanish in one step, finalizer or not.
    pub async fn destroy(&self, task: &Task) {
        force_delete_pod(&self.pods, &pod_name(task)).await.unwrap();
    }
}

async fn force_delete_pod(pods: &Api<Pod>, name: &str) -> kube::Result<()> {
    pods.patch(name, &PatchParams::default(), &Patch::Merge(json!({"metadata": {"finalizers": null}}))).await?;
    pods.delete(name, &DeleteParams::default().grace_period(0)).await.map(drop)
}

impl Drop for Site {
    fn drop(&mut self) {
        self.server.kill_without_waiting();
        let name = self.name.clone();
        let clean_up = async move {
            let cluster = connect_to_cluster().await;
            let second = format!("{name}-2");
            for namespace in [&name, &second] {
                let pods = Api::<Pod>::namespaced(cluster.clone(), namespace);
                for pod in pods.list_metadata(&ListParams::default()).await.unwrap() {
                    let _ = force_delete_pod(&pods, &pod.name_any()).await;
                }
            }
            let now = DeleteParams::default();
            for node in [&name, &second] {
                let _ = Api::<Node>::all(cluster.clone()).delete(node, &now).await;
            }
            let _ = Api::<PersistentVolume>::all(cluster.clone()).delete(&name, &now).await;
            let _ = Api::<Namespace>::all(cluster.clone()).delete(&second, &now).await;
            Api::<Namespace>::all(cluster).delete(&name, &now).await.unwrap();
            connect_to_postgres()
                .await
                .execute_unprepared(&format!(r#"DROP DATABASE "{name}" WITH (FORCE)"#))
                .await
                .unwrap();
        };
        // The test's own runtime cannot be blocked on.
        let cleaned = std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(clean_up)).join();
        assert!(cleaned.is_ok() || std::thread::panicking(), "cannot clean up {}", self.name);
    }
}
