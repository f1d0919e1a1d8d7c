//! This module installs the Helm chart, with an image that holds the binary under test.

use std::{fs, path::PathBuf, process::Stdio};

use k8s_openapi::api::core::v1::PersistentVolume;
use serde_json::{Value, json};
use tokio::{net::TcpListener, process::Command, sync::OnceCell};

use crate::{
    site::{Site, kubectl, node_command, object_from_json, test_cluster_command},
    support::*,
};

pub const IMAGE: &str = "test/marshalyard:0.1.0";
/// A script that fills the current folder with the image's files: the binary `$0`, its libraries and a shell.
const MAKE_IMAGE: &str = r#"chmod 755 . && mkdir -p usr/bin bin && strip -o usr/bin/yard "$0"
    cp /bin/busybox bin && ln -s busybox bin/sh && ln -s busybox bin/cat
    ldd "$0" | grep -o '/[^ ]*' | xargs cp -L --parents -t ."#;

/// Builds the image and loads it into the test cluster, once for all tests.
async fn load_image() {
    static LOADED: OnceCell<()> = OnceCell::const_new();
    let load = async || {
        let root = tempfile::tempdir().unwrap();
        FinishedCommand::run(Command::new("sh").args(["-ec", MAKE_IMAGE, YARD_BINARY]).current_dir(&root))
            .await
            .expect_success();
        FinishedCommand::run(&mut test_cluster_command(&["load", IMAGE, root.path().to_str().unwrap()]))
            .await
            .expect_success();
    };
    LOADED.get_or_init(load).await;
}

/// Opens a local port that forwards to `target` on the node's network, and returns the port's address.
async fn forward_to_node(target: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let socket = std::os::fd::OwnedFd::from(socket.into_std().unwrap());
            let mut socat = node_command(&["socat", "-", &format!("TCP:{target},nodelay")]);
            let mut socat =
                socat.stdin(socket.try_clone().unwrap()).stdout(socket).stderr(Stdio::null()).spawn().unwrap();
            tokio::spawn(async move { socat.wait().await });
        }
    });
    address
}

/// Runs a Helm command on the chart with `values`, to which it adds the test's images and namespaces.
pub async fn helm(site: &Site, command: &[&str], mut values: Value) -> FinishedCommand {
    let file = site.server.folder.path().join("values.json");
    let mut images = site.server.config["kubernetes"].clone();
    images.as_object_mut().unwrap().remove("namespace");
    values["image"] = json!({"repository": "test/marshalyard"});
    values["config"]["kubernetes"] = images;
    values["tasks"]["namespace"] = json!(site.second_namespace());
    fs::write(&file, values.to_string()).unwrap();

    let mut helm = Command::new("helm");
    helm.args(command).args(["yard", "deploy/chart", "--namespace", site.namespace(), "--values"]).arg(file);
    FinishedCommand::run(&mut helm).await
}

/// Formats an object of the site's namespace with a Go template.
pub async fn read_object(site: &Site, object: &str, template: &str) -> String {
    kubectl(&["get", object, "--namespace", site.namespace(), "--template", template]).await
}

/// Installs or upgrades the release, and points the site's `yard` commands at it. Returns the admin's client, and a
/// local address that leads to the gateway, the server's HTTP proxy for notebooks and other endpoints.
pub async fn install(site: &mut Site, values: Value) -> (Client, String) {
    load_image().await;
    kubectl(&["label", "namespace", site.namespace(), "pod-security.kubernetes.io/enforce=restricted"]).await;
    helm(site, &["upgrade", "--install", "--wait"], values).await.expect_success();

    let service = read_object(site, "service/yard", "{{.spec.clusterIP}}").await;
    site.server.set_token(&read_object(site, "secret/yard-admin", "{{.data.token | base64decode}}").await);
    site.server.address = forward_to_node(format!("{service}:50051")).await;
    // Each client gets a new connection, because socat stalls on a connection that the Service refused at first.
    let new_client = || Client::new(&site.server.address, &site.server.token());
    wait_until("the Service", async || new_client().try_call("WhoAmI", json!({})).await.is_ok()).await;
    (new_client(), forward_to_node(format!("{service}:8080")).await)
}

/// Creates a PersistentVolume for the chart's SQLite claim, in a folder that belongs to `uid`. Returns the folder.
pub async fn add_sqlite_volume(site: &Site, uid: u32) -> PathBuf {
    let folder = site.server.folder.path().join("volume");
    fs::create_dir(&folder).unwrap();
    std::os::unix::fs::chown(&folder, Some(uid), None).unwrap();
    let claim = json!({"name": "yard", "namespace": site.namespace()});
    let volume = json!({
        "capacity": {"storage": "20Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": folder},
        "claimRef": claim,
    });
    let volume = object_from_json(json!({"metadata": {"name": site.namespace()}, "spec": volume}));
    kube::Api::<PersistentVolume>::all(site.cluster.clone()).create(&Default::default(), &volume).await.unwrap();
    folder
}
