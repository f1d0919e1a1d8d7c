//! This module sets up what the benchmark runs on: servers with one user, and temporary namespaces and databases.

use std::{path::PathBuf, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Pod, ServiceAccount};
use kube::{
    Api, Config, ResourceExt,
    api::{DeleteParams, Patch},
    config::Kubeconfig,
};
use marshalyard::proto::{GetSweepRequest, TaskState};
use sea_orm::ConnectionTrait;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Arguments, support::*, targets::TargetTable};

/// The size of this run, and the cluster and PostgreSQL server that the command line named.
pub struct Environment {
    /// The figures that have targets. They are printed once more after the last part.
    pub targets: TargetTable,
    is_full_size: bool,
    pub cluster: Option<Cluster>,
    pub database_url: Option<String>,
}

/// A Kubernetes cluster that the benchmark has to itself.
pub struct Cluster {
    pub client: kube::Client,
    pub kubeconfig: PathBuf,
    /// The image of every pod, which must have busybox's commands.
    pub image: String,
}

/// Builds a Kubernetes object from its JSON form.
pub fn object_from_json<T: DeserializeOwned>(fields: Value) -> T {
    serde_json::from_value(fields).unwrap()
}

fn unique_name() -> String {
    format!("yard-bench-{}", &uuid::Uuid::new_v4().to_string()[..8])
}

/// Returns the spec of a one-GPU job as a researcher would write it. The job runs until it is killed.
pub fn training_spec() -> Value {
    json!({
        "name": "resnet",
        "command": ["sleep", "86400"],
        "env": {"EPOCHS": "3", "DATA": "/data/imagenet"},
        "resources": {"gpus": 1},
    })
}

/// Polls `condition` until it is true. Unlike a test's `wait_until`, it keeps polling often, and allows half an hour.
pub async fn poll_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(1800), poll)
        .await
        .unwrap_or_else(|_| panic!("gave up waiting for {description}"));
}

/// Waits until all jobs of a sweep have ended, and checks that each has succeeded.
pub async fn wait_for_sweep_to_succeed(client: &Client, id: &str) {
    let has_succeeded = async || {
        let reply = client.jobs().get_sweep(GetSweepRequest { id: id.into() }).await;
        let sweep = reply.unwrap().into_inner().sweep.unwrap();
        assert_eq!(sweep.failed + sweep.killed, 0, "{sweep:?}");
        sweep.succeeded == sweep.count
    };
    poll_until("the sweep to succeed", has_succeeded).await;
}

/// Starts `server`, and returns it with a client for a new user who is not an admin.
pub async fn start_with_user(mut server: Server) -> (Server, Client) {
    let client = server.start().await.add_member("ana", "USER", "default").await;
    (server, client)
}

/// Starts a server whose only GPU is taken, so that every `training_spec` job waits in the scheduler's queue. Returns
/// the server, its user's client, and the id of the job that holds the GPU.
pub async fn start_with_busy_gpu(mut config: Value) -> (Server, Client, String) {
    config["local"]["gpus"] = json!(1);
    let (server, client) = start_with_user(Server::new(config)).await;
    let running_job = client.submit(training_spec()).await;
    client.wait_for_state(&running_job, TaskState::Running).await;
    (server, client, running_job)
}

impl Environment {
    pub async fn new(arguments: &Arguments) -> Self {
        // The system's temporary folder may be in memory, where a sync costs nothing.
        tempfile::env::override_temp_dir(env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();

        let mut cluster = None;
        if let Some(file) = &arguments.kubeconfig {
            let kubeconfig = file.canonicalize().unwrap();
            let config =
                Config::from_custom_kubeconfig(Kubeconfig::read_from(file).unwrap(), &Default::default()).await;
            let client = config.unwrap().try_into().unwrap();
            cluster = Some(Cluster { client, kubeconfig, image: arguments.image.clone() });
        }
        Self {
            is_full_size: arguments.bench,
            cluster,
            database_url: arguments.database_url.clone(),
            targets: TargetTable::default(),
        }
    }

    /// Returns `full` under `cargo bench`, and `tiny` under `cargo test`.
    pub fn full_or_tiny(&self, full: usize, tiny: usize) -> usize {
        if self.is_full_size { full } else { tiny }
    }

    /// Runs `work` with the URL of an empty database, and then drops the database. Returns `None` without PostgreSQL.
    pub async fn with_database<T>(&self, work: impl AsyncFnOnce(String) -> T) -> Option<T> {
        let admin_url = self.database_url.as_ref()?;
        let name = unique_name();
        let (address, options) = admin_url.split_once('?').unwrap_or((admin_url, ""));
        let postgres = sea_orm::Database::connect(admin_url).await.unwrap();
        postgres.execute_unprepared(&format!(r#"CREATE DATABASE "{name}""#)).await.unwrap();

        let outcome = work(format!("{}/{name}?{options}", address.rsplit_once('/').unwrap().0)).await;

        postgres.execute_unprepared(&format!(r#"DROP DATABASE "{name}" WITH (FORCE)"#)).await.unwrap();
        Some(outcome)
    }
}

impl Cluster {
    /// Runs `work` with the name of an empty namespace. Afterwards it deletes the namespace and waits until the
    /// namespace is gone, so that the deletion disturbs no later measurement.
    pub async fn with_namespace<T>(&self, work: impl AsyncFnOnce(&str) -> T) -> T {
        let name = unique_name();
        let namespaces = Api::<Namespace>::all(self.client.clone());
        namespaces.create(&Default::default(), &object_from_json(json!({"metadata": {"name": name}}))).await.unwrap();
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &name);
        wait_until("the namespace to take pods", async || accounts.get_opt("default").await.unwrap().is_some()).await;

        let outcome = work(&name).await;

        let pods = self.pods(&name);
        let remove_finalizers = Patch::Merge(json!({"metadata": {"finalizers": null}}));
        for pod in pods.list_metadata(&Default::default()).await.unwrap() {
            // The pod may have been deleted since it was listed.
            let _ = pods.patch(&pod.name_any(), &Default::default(), &remove_finalizers).await;
        }
        namespaces.delete(&name, &DeleteParams::default()).await.unwrap();
        let wait_until_gone = async {
            while namespaces.get_opt(&name).await.unwrap().is_some() {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(600), wait_until_gone).await.expect("the namespace stays");
        outcome
    }

    pub fn pods(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Starts a server on SQLite that runs its pods in `namespace`, and returns it with its user's client.
    pub async fn start_server(&self, namespace: &str) -> (Server, Client) {
        let kubernetes = json!({"namespace": namespace, "helper_image": self.image, "reach": "direct"});
        let mut server = Server::new(json!({"launcher": "kubernetes", "kubernetes": kubernetes}));
        // A test's server has a shorter `retry_backoff` than the default.
        server.config["tasks"] = json!({});
        server.env.push(("KUBECONFIG", self.kubeconfig.to_str().unwrap().into()));
        start_with_user(server).await
    }

    /// Returns the `spec` of a bare pod, which is created without Marshalyard. Like a job's pod, it takes one GPU and
    /// has shared memory.
    pub fn pod_spec(&self, command: &[&str]) -> Value {
        let resources = json!({"limits": {"nvidia.com/gpu": "1"}});
        let container = json!({
            "name": "main", "image": self.image, "command": command, "resources": resources,
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        });
        json!({
            "restartPolicy": "Never", "automountServiceAccountToken": false, "containers": [container],
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        })
    }
}
