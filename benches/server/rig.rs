//! What is measured on: servers with a user, and namespaces and databases that go when their part is over.

use std::{path::PathBuf, time::Duration};

use k8s_openapi::api::core::v1::{Namespace, Pod, ServiceAccount};
use kube::{
    Api, Config, ResourceExt,
    api::{DeleteParams, Patch},
    config::Kubeconfig,
};
use marshalyard::proto::TaskState;
use sea_orm::ConnectionTrait;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Arguments, support::*};

pub struct Rig {
    is_full: bool,
    pub cluster: Option<Cluster>,
    pub database_url: Option<String>,
}

pub struct Cluster {
    pub client: kube::Client,
    pub kubeconfig: PathBuf,
    pub image: String,
}

pub fn object<T: DeserializeOwned>(fields: Value) -> T {
    serde_json::from_value(fields).unwrap()
}

fn new_name() -> String {
    format!("yard-bench-{}", &uuid::Uuid::new_v4().to_string()[..8])
}

/// As a researcher would write it. It runs until it is killed.
pub fn training() -> Value {
    json!({
        "name": "resnet",
        "command": ["sleep", "86400"],
        "env": {"EPOCHS": "3", "DATA": "/data/imagenet"},
        "resources": {"gpus": 1},
    })
}

/// A server, and its user, who is no admin.
pub async fn serve(mut server: Server) -> (Server, Client) {
    let ana = server.start().await.add_member("ana", "USER", "default").await;
    (server, ana)
}

/// A server whose one GPU is taken, so that every `training` job waits in the scheduler's queue. With the job that has
/// it.
pub async fn serve_full(mut config: Value) -> (Server, Client, String) {
    config["local"]["gpus"] = json!(1);
    let (server, ana) = serve(Server::new(config)).await;
    let holder = ana.submit(training()).await;
    ana.wait_for_state(&holder, TaskState::Running).await;
    (server, ana, holder)
}

impl Rig {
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
        Self { is_full: arguments.bench, cluster, database_url: arguments.database_url.clone() }
    }

    pub fn size(&self, full: usize, tiny: usize) -> usize {
        if self.is_full { full } else { tiny }
    }

    /// Gives `work` the URL of an empty database. `None` without PostgreSQL.
    pub async fn with_database<T>(&self, work: impl AsyncFnOnce(String) -> T) -> Option<T> {
        let (given, name) = (self.database_url.as_ref()?, new_name());
        let (address, options) = given.split_once('?').unwrap_or((given, ""));
        let postgres = sea_orm::Database::connect(given).await.unwrap();
        postgres.execute_unprepared(&format!(r#"CREATE DATABASE "{name}""#)).await.unwrap();
        let outcome = work(format!("{}/{name}?{options}", address.rsplit_once('/').unwrap().0)).await;
        postgres.execute_unprepared(&format!(r#"DROP DATABASE "{name}" WITH (FORCE)"#)).await.unwrap();
        Some(outcome)
    }
}

impl Cluster {
    /// Gives `work` an empty namespace, and waits until that is gone, so that its removal disturbs no later part.
    pub async fn with_namespace<T>(&self, work: impl AsyncFnOnce(&str) -> T) -> T {
        let (name, namespaces) = (new_name(), Api::<Namespace>::all(self.client.clone()));
        namespaces.create(&Default::default(), &object(json!({"metadata": {"name": name}}))).await.unwrap();
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &name);
        wait_until("the namespace to take pods", async || accounts.get_opt("default").await.unwrap().is_some()).await;
        let outcome = work(&name).await;
        let (pods, free) = (self.pods(&name), Patch::Merge(json!({"metadata": {"finalizers": null}})));
        for pod in pods.list_metadata(&Default::default()).await.unwrap() {
            // It may have gone meanwhile.
            let _ = pods.patch(&pod.name_any(), &Default::default(), &free).await;
        }
        namespaces.delete(&name, &DeleteParams::default()).await.unwrap();
        let gone = async {
            while namespaces.get_opt(&name).await.unwrap().is_some() {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(600), gone).await.expect("the namespace stays");
        outcome
    }

    pub fn pods(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// On SQLite.
    pub async fn serve(&self, namespace: &str) -> (Server, Client) {
        let kubernetes = json!({"namespace": namespace, "helper_image": self.image, "reach": "direct"});
        let mut server = Server::new(json!({"launcher": "kubernetes", "kubernetes": kubernetes}));
        server.env.push(("KUBECONFIG", self.kubeconfig.to_str().unwrap().into()));
        serve(server).await
    }

    /// The `spec` of a bare pod that takes one GPU, and has shared memory as a job's does.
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
