//! How a pod's port is reached: by port-forward, directly, and through a Service.

use std::process::Stdio;

use k8s_openapi::api::core::v1::Service;
use kube::api::{Api, Patch, PatchParams};
use marshalyard::proto::TaskState;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    site::{Site, named_image, node_command},
    support::*,
};

/// A job whose page on `address` says who asked for it.
fn telling(address: &str, ports: Value) -> Value {
    let page = r#"printf '#!/bin/sh\necho; echo from $REMOTE_ADDR\n' >cgi-bin/index.cgi; chmod +x cgi-bin/index.cgi"#;
    json!({"script": format!("mkdir -p /tmp/w/cgi-bin; cd /tmp/w; {page}; httpd -p {address}; echo up; sleep 300"), "ports": ports})
}

async fn curl_on_node(arguments: &[&str]) -> String {
    FinishedCommand::run(node_command(&["curl", "--noproxy", "*", "-sm", "3"]).args(arguments)).await.stdout
}

async fn endpoint(client: &Client, id: &str, place: usize, holds: impl Fn(&str) -> bool) -> String {
    let mut url = String::new();
    let check = async || {
        url = client.call("ListEndpoints", json!({"id": id})).await["endpoints"][place]["url"]
            .as_str()
            .unwrap_or("")
            .into();
        holds(&url)
    };
    wait_until("an endpoint's URL", check).await;
    url
}

#[tokio::test]
async fn from_outside_the_cluster_a_pod_is_reached_by_port_forward() {
    let (site, admin) = Site::started().await;
    let id = admin
        .submit(telling("127.0.0.1:8000", json!([{"name": "web", "port": 8000}, {"name": "shut", "port": 9}])))
        .await;
    admin.wait_for_log_text(&id, "up").await;
    assert_contains(
        &*HttpTestClient::from_link(&site.server, &admin.create_open_link(&id, "web").await).await.get("/").await,
        "from 127.0.0.1",
    );
    let shut = HttpTestClient::from_link(&site.server, &admin.create_open_link(&id, "shut").await).await.get("/").await;
    assert!(shut.status == 502 && shut.text.contains("nothing listens on its port 9"), "{shut:?}");
}

#[tokio::test]
async fn from_inside_the_cluster_a_pod_is_reached_directly_and_its_loopback_still_is() {
    let mut site = Site::new().await;
    site.server.config.as_object_mut().unwrap().remove("database_url");
    let (folder, address) = (site.server.folder.path().to_str().unwrap(), site.server.address.replace(":0", ":50051"));
    drop(site.server.serve_command(&address));
    // The server ends with its input, since what `test-cluster exec` starts is not our child.
    let serve = r#""$0" serve --config "$1/config.json" --listen "$2" 2>"$1/server.log" & read -r _; kill $!"#;
    let mut server =
        node_command(&["env", "KUBERNETES_SERVICE_HOST=10.96.0.1", "sh", "-c", serve, YARD_BINARY, folder, &address]);
    let mut server = server.kill_on_drop(false).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    with_timeout("the server", BufReader::new(server.stdout.take().unwrap()).lines().next_line())
        .await
        .unwrap()
        .unwrap();
    let (token, spec) = (site.server.token(), format!("{folder}/job.json"));
    let yard = async |arguments: &[&str]| {
        FinishedCommand::run(
            node_command(&[YARD_BINARY]).args(arguments).env("YARD_ADDRESS", &address).env("YARD_TOKEN", &token),
        )
        .await
        .expect_success()
    };
    let get = async |host: String, path: &str| {
        let headers = [format!("host: {host}.localhost"), format!("authorization: Bearer {token}")];
        curl_on_node(&["-H", &headers[0], "-H", &headers[1], &format!("http://{address}{path}")]).await
    };
    for (listening, is_direct) in [("8000", true), ("127.0.0.1:8000", false)] {
        std::fs::write(&spec, telling(listening, json!([{"name": "web", "port": 8000}])).to_string()).unwrap();
        let (host, mut page) = (format!("web-{}", yard(&["run", "--detach", &spec]).await.trim()), String::new());
        let answers = async || {
            page = get(host.clone(), "/").await;
            page.starts_with("from")
        };
        wait_until("the page", answers).await;
        assert_eq!(!page.contains("127.0.0.1"), is_direct, "{page}");
    }
    let link = yard(&["notebook", "start", "--print"]).await;
    assert_eq!(get(link.split(['/', '.']).nth(2).unwrap().into(), "/api/kernels").await, "[]");
}

#[tokio::test]
async fn a_service_needs_the_admins_leave_has_no_login_and_goes_with_that_leave_or_its_task() {
    let (site, admin) = Site::started().await;
    let services = Api::<Service>::namespaced(site.cluster.clone(), site.namespace());
    let all = async || services.list(&Default::default()).await.unwrap().items;
    let job = telling("8000", json!([{"name": "web", "port": 8000, "expose": "NodePort"}]));
    assert_contains(admin.call_expecting_error("SubmitJob", json!({"spec": job})).await, "NodePort is not allowed");
    admin.update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort", "LoadBalancer"]}), "").await;
    let id = admin.submit(job).await;
    let url = endpoint(&admin, &id, 0, |url| !url.is_empty()).await;
    wait_until("the node port", async || curl_on_node(&[&url]).await.starts_with("from")).await;

    site.server.run_yard(&["endpoint", "add", &id, "wide", "8000", "--expose", "LoadBalancer"]).await.expect_success();
    assert_ne!(endpoint(&admin, &id, 1, |url| !url.is_empty()).await, url);
    let balancer = all().await.pop().unwrap().metadata.name.unwrap();
    let assigned = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": [{"hostname": "lb.example"}]}}}));
    services.patch_status(&balancer, &PatchParams::default(), &assigned).await.unwrap();
    endpoint(&admin, &id, 1, |url| url == "http://lb.example:8000/").await;

    admin.update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort"]}), "").await;
    wait_until("the balancer to go", async || all().await.len() == 1).await;
    admin.kill(&id).await;
    admin.wait_for_state(&id, TaskState::Killed).await;
    assert_eq!(all().await, []);
}

#[tokio::test]
async fn on_the_host_network_an_exposed_tensorboard_has_its_pods_own_port() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    admin
        .update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort"], "pod": {"hostNetwork": true}}), "")
        .await;
    let board = json!({"image": named_image("extras"), "tensorboard": {"sources": [{"storage": "sets"}], "expose": "NodePort"}});
    for id in [admin.launch("Tensorboard", board.clone()).await, admin.launch("Tensorboard", board).await] {
        let port = admin.wait_for_task(&id, "ready", |task| task.ready).await.attempts[0].port;
        let url = admin.call("GetTensorboard", json!({"id": id})).await["tensorboard"]["endpoint"]["url"].take();
        assert!(url.as_str().unwrap().ends_with(&format!(":{port}/")), "{url}");
        assert_eq!(curl_on_node(&[&format!("{}data/runs", url.as_str().unwrap())]).await, "[]");
    }
    let services = Api::<Service>::namespaced(site.cluster.clone(), site.namespace());
    assert_eq!(services.list(&Default::default()).await.unwrap().items, []);
}

#[tokio::test]
async fn an_exposed_port_answers_when_its_owner_has_a_uid_and_a_home() {
    let (_site, admin, ana) = Site::new().await.start_with_user_ana().await;
    admin.update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort"]}), "").await;
    let ports = json!([{"name": "web", "port": 8000, "expose": "NodePort"}]);
    let id = ana.submit(json!({"script": "cd /work; echo mine >index.html; httpd -f -p 8000", "ports": ports})).await;
    let url = endpoint(&ana, &id, 0, |url| !url.is_empty()).await;
    wait_until("the node port", async || curl_on_node(&[&url]).await == "mine\n").await;
}
