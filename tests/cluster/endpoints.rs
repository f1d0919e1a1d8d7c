//! These tests cover the three ways in which a pod's port is reached: by port-forward, directly, and through a Service.

use std::process::Stdio;

use k8s_openapi::api::core::v1::Service;
use kube::api::{Api, ListParams, Patch, PatchParams};
use marshalyard::proto::TaskState;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    site::{Site, named_image, node_command},
    support::*,
};

/// Returns the spec of a job that listens on `address`, and serves a page that shows the caller's IP address.
fn caller_echo_job(address: &str, ports: Value) -> Value {
    let page = r#"printf '#!/bin/sh\necho; echo from $REMOTE_ADDR\n' >cgi-bin/index.cgi; chmod +x cgi-bin/index.cgi"#;
    let script = format!("mkdir -p /tmp/w/cgi-bin; cd /tmp/w; {page}; httpd -p {address}; echo up; sleep 300");
    json!({"script": script, "ports": ports})
}

/// Runs curl on the node's network, and returns its output. The output is empty if no answer comes in three seconds.
async fn curl_on_node(arguments: &[&str]) -> String {
    FinishedCommand::run(node_command(&["curl", "--noproxy", "*", "-sm", "3"]).args(arguments)).await.stdout
}

/// Waits until the URL of the task's endpoint at `index` satisfies `is_expected`, and returns the URL.
async fn wait_for_endpoint_url(client: &Client, id: &str, index: usize, is_expected: impl Fn(&str) -> bool) -> String {
    let mut url = String::new();
    let check = async || {
        let reply = client.call("ListEndpoints", json!({"id": id})).await;
        url = reply["endpoints"][index]["url"].as_str().unwrap_or("").into();
        is_expected(&url)
    };
    wait_until("an endpoint's URL", check).await;
    url
}

#[tokio::test]
async fn from_outside_the_cluster_a_pod_is_reached_by_port_forward() {
    let (site, admin) = Site::started().await;
    let ports = json!([{"name": "web", "port": 8000}, {"name": "shut", "port": 9}]);
    let id = admin.submit(caller_echo_job("127.0.0.1:8000", ports)).await;
    admin.wait_for_log_text(&id, "up").await;

    let web = HttpTestClient::from_link(&site.server, &admin.create_open_link(&id, "web").await).await;
    assert_contains(&*web.get("/").await, "from 127.0.0.1");

    let shut = HttpTestClient::from_link(&site.server, &admin.create_open_link(&id, "shut").await).await.get("/").await;
    assert!(shut.status == 502 && shut.text.contains("nothing listens on its port 9"), "{shut:?}");
}

#[tokio::test]
async fn from_inside_the_cluster_a_pod_is_reached_directly_or_on_its_loopback_and_a_tensorboard_only_there() {
    let mut site = Site::new().await;
    site.server.config.as_object_mut().unwrap().remove("database_url");
    let folder = site.server.folder.path().to_str().unwrap();
    let address = site.server.address.replace(":0", ":50051");
    // Building the command writes `config.json`. The command itself is not run.
    drop(site.server.serve_command(&address));

    // A process that `test-cluster exec` starts is not this test's child, so the test cannot kill it. Instead, the
    // shell stops the server when its stdin closes.
    let serve = r#""$0" serve --config "$1/config.json" --listen "$2" 2>"$1/server.log" & read -r _; kill $!"#;
    let mut server =
        node_command(&["env", "KUBERNETES_SERVICE_HOST=10.96.0.1", "sh", "-c", serve, YARD_BINARY, folder, &address]);
    let mut server = server.kill_on_drop(false).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    with_timeout("the server", BufReader::new(server.stdout.take().unwrap()).lines().next_line())
        .await
        .unwrap()
        .unwrap();

    let token = site.server.token();
    let spec_file = format!("{folder}/job.json");
    let yard = async |arguments: &[&str]| {
        let mut command = node_command(&[YARD_BINARY]);
        command.args(arguments).env("YARD_ADDRESS", &address).env("YARD_TOKEN", &token);
        FinishedCommand::run(&mut command).await.expect_success()
    };
    let get = async |host: String, path: &str| {
        let headers = [format!("host: {host}.localhost"), format!("authorization: Bearer {token}")];
        curl_on_node(&["-H", &headers[0], "-H", &headers[1], &format!("http://{address}{path}")]).await
    };

    for (listen_address, is_direct) in [("8000", true), ("127.0.0.1:8000", false)] {
        std::fs::write(&spec_file, caller_echo_job(listen_address, json!([{"name": "web", "port": 8000}])).to_string())
            .unwrap();
        let host = format!("web-{}", yard(&["run", "--detach", &spec_file]).await.trim());
        let mut page = String::new();
        let answers = async || {
            page = get(host.clone(), "/").await;
            page.starts_with("from")
        };
        wait_until("the page", answers).await;
        assert_eq!(!page.contains("127.0.0.1"), is_direct, "{page}");
    }

    let link = yard(&["notebook", "start", "--print"]).await;
    let notebook = link.split(['/', '.']).nth(2).unwrap();
    wait_until("an empty list of kernels", async || get(notebook.into(), "/api/kernels").await == "[]").await;

    // A TensorBoard has no login of its own, so it must answer the gateway and no other caller.
    yard(&["storage", "create", "runs", "--url", folder]).await;
    let link = yard(&["tensorboard", "start", "--print", "--mount", "runs", "--log-dir", "/mnt/runs"]).await;
    assert_contains(get(link.split(['/', '.']).nth(2).unwrap().into(), "/data/environment").await, "data_location");
    let pods = site.pods.list(&ListParams::default().labels("marshalyard.io/kind=tensorboard")).await.unwrap();
    let url = format!("http://{}:6006/", pods.items[0].status.as_ref().unwrap().pod_ip.as_ref().unwrap());
    let direct = FinishedCommand::run(&mut node_command(&["curl", "--noproxy", "*", "-s", &url])).await;
    assert_eq!(direct.exit_code, Some(7), "curl must fail to connect");
}

#[tokio::test]
async fn a_service_needs_the_admins_permission_has_no_login_and_is_deleted_with_that_permission_or_its_task() {
    let (site, admin) = Site::started().await;
    let services = Api::<Service>::namespaced(site.cluster.clone(), site.namespace());
    let list_services = async || services.list(&Default::default()).await.unwrap().items;
    let job = caller_echo_job("8000", json!([{"name": "web", "port": 8000, "expose": "NodePort"}]));
    assert_contains(admin.call_expecting_error("SubmitJob", json!({"spec": job})).await, "NodePort is not allowed");

    admin.update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort", "LoadBalancer"]}), "").await;
    let id = admin.submit(job).await;
    let url = wait_for_endpoint_url(&admin, &id, 0, |url| !url.is_empty()).await;
    wait_until("the node port", async || curl_on_node(&[&url]).await.starts_with("from")).await;

    site.server.run_yard(&["endpoint", "add", &id, "wide", "8000", "--expose", "LoadBalancer"]).await.expect_success();
    assert_ne!(wait_for_endpoint_url(&admin, &id, 1, |url| !url.is_empty()).await, url);
    let balancer = list_services().await.pop().unwrap().metadata.name.unwrap();
    // The test cluster has no load balancer controller, so the test assigns the address.
    let assigned = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": [{"hostname": "lb.example"}]}}}));
    services.patch_status(&balancer, &PatchParams::default(), &assigned).await.unwrap();
    wait_for_endpoint_url(&admin, &id, 1, |url| url == "http://lb.example:8000/").await;

    admin.update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort"]}), "").await;
    wait_until("the balancer to go", async || list_services().await.len() == 1).await;
    admin.kill(&id).await;
    admin.wait_for_state(&id, TaskState::Killed).await;
    assert_eq!(list_services().await, []);
}

#[tokio::test]
async fn removing_an_endpoint_deletes_only_its_service_and_frees_its_name() {
    let (site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort"]}), "").await;
    let ports = ["first", "second"].map(|name| json!({"name": name, "port": 8000, "expose": "NodePort"}));
    let id = admin.submit(caller_echo_job("8000", json!(ports))).await;
    let second_url = wait_for_endpoint_url(&admin, &id, 1, |url| !url.is_empty()).await;
    let browser = HttpTestClient::from_link(&site.server, &admin.create_open_link(&id, "first").await).await;

    site.server.run_yard(&["endpoint", "remove", &id, "first"]).await.expect_success();
    wait_until("one Service to go", async || site.task_object_names().await.matches("service/").count() == 1).await;
    assert_eq!(browser.get("/").await.status, 404);
    assert_eq!(wait_for_endpoint_url(&admin, &id, 0, |url| !url.is_empty()).await, second_url);
    wait_until("the other node port", async || curl_on_node(&[&second_url]).await.starts_with("from")).await;

    assert_contains(site.server.run_yard(&["endpoint", "remove", &id, "first"]).await.expect_failure(), "first");
    site.server.run_yard(&["endpoint", "add", &id, "first", "8000"]).await.expect_success();
    assert_contains(&*browser.get("/").await, "from");
    assert_eq!(site.task_object_names().await.matches("service/").count(), 1);
}

#[tokio::test]
async fn on_the_host_network_an_exposed_tensorboard_has_its_pods_own_port() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    admin
        .update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort"], "pod": {"hostNetwork": true}}), "")
        .await;
    let tensorboard_spec = json!({
        "image": named_image("extras"),
        "tensorboard": {"sources": [{"storage": "sets"}], "expose": "NodePort"},
    });

    for id in [
        admin.launch("Tensorboard", tensorboard_spec.clone()).await,
        admin.launch("Tensorboard", tensorboard_spec).await,
    ] {
        let port = admin.wait_for_task(&id, "ready", |task| task.ready).await.attempts[0].port;
        let url = admin.call("GetTensorboard", json!({"id": id})).await["tensorboard"]["endpoint"]["url"].take();
        assert!(url.as_str().unwrap().ends_with(&format!(":{port}/")), "{url}");
        let runs_url = format!("{}data/runs", url.as_str().unwrap());
        wait_until("an empty list of runs", async || curl_on_node(&[&runs_url]).await == "[]").await;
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
    let url = wait_for_endpoint_url(&ana, &id, 0, |url| !url.is_empty()).await;
    wait_until("the node port", async || curl_on_node(&[&url]).await == "mine\n").await;
}
