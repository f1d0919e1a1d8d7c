//! These tests reach the real JupyterLab through the gateway.

use axum::body::Body;
use futures::{SinkExt, StreamExt};
use http::Method;
use marshalyard::proto::{Reason, TaskState};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpStream,
};
use tokio_tungstenite::WebSocketStream;

use crate::{
    site::{ALL_GPUS_LOCK, Site, node_command, pod_name, required_env},
    support::*,
};

/// A WebSocket connection to a Jupyter kernel.
struct Kernel(WebSocketStream<TcpStream>);

impl Kernel {
    /// Starts a kernel and returns its id.
    async fn start(lab: &HttpTestClient) -> String {
        lab.request(Method::POST, "/api/kernels", "{}").await.json()["id"].as_str().unwrap().into()
    }

    async fn connect(lab: &HttpTestClient, id: &str) -> Self {
        let same_origin = lab.with_header("origin", &lab.origin);
        Self(same_origin.open_websocket(&format!("/api/kernels/{id}/channels")).await.unwrap())
    }

    /// Runs `code` as a cell, and returns the first text that it prints.
    async fn run(&mut self, code: &str) -> String {
        let header = json!({
            "msg_id": uuid::Uuid::new_v4().to_string(),
            "msg_type": "execute_request",
            "session": "s",
            "version": "5.3",
        });
        let content = json!({"code": code, "silent": false});
        let request =
            json!({"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content});
        self.0.send(request.to_string().into()).await.unwrap();

        loop {
            let message = with_timeout("a cell's output", self.0.next()).await.unwrap().unwrap();
            let message: Value = serde_json::from_slice(&message.into_data()).unwrap_or_default();
            assert_ne!(message["msg_type"], "error", "{message}");
            let is_reply = message["parent_header"]["msg_id"] == header["msg_id"];
            if is_reply && let Some(text) = message["content"]["text"].as_str() {
                return text.trim().into();
            }
        }
    }
}

/// Runs a cell, crashes the server, and then runs another cell in the same kernel with the same cookie.
async fn assert_kernel_outlives_a_restart(server: &mut Server, lab: &HttpTestClient) {
    let id = Kernel::start(lab).await;
    assert_eq!(Kernel::connect(lab, &id).await.run("kept = 6 * 7; print('set')").await, "set");
    server.crash().await;
    server.start().await;
    assert_eq!(Kernel::connect(lab, &id).await.run("print(kept)").await, "42");
}

#[tokio::test]
async fn a_cell_runs_an_odd_name_is_saved_200_mb_are_uploaded_and_the_kernel_outlives_a_restart() {
    let _gpus = ALL_GPUS_LOCK.lock().await;
    let (mut site, _, ana) = Site::new().await.start_with_user_ana().await;
    let id = ana.launch("Notebook", json!({"resources": {"gpus": 1}})).await;
    let lab = ana.open_in_browser(&site.server, &id).await;
    let home = site.server.folder.path().join("homes/ana");

    let notebook =
        json!({"type": "notebook", "content": {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}});
    let saved = lab.request(Method::PUT, "/api/contents/a%20b%25.ipynb", notebook.to_string()).await.json();
    assert!(saved["name"] == "a b%.ipynb" && home.join("a b%.ipynb").exists(), "{saved}");

    let json_start = r#"{"type": "file", "format": "text", "content": ""#;
    let megabytes = std::iter::repeat_n("0123456789".repeat(100_000), 200);
    let upload = [json_start.to_owned()].into_iter().chain(megabytes).chain([r#""}"#.into()]).map(std::io::Result::Ok);
    let body = Body::from_stream(futures::stream::iter(upload));
    assert_eq!(lab.request(Method::PUT, "/api/contents/big", body).await.json()["size"], 200_000_000);
    assert!(std::fs::read(home.join("big")).unwrap().chunks(10).all(|digits| digits == b"0123456789"));

    assert_kernel_outlives_a_restart(&mut site.server, &lab).await;
}

#[tokio::test]
async fn a_notebook_refuses_direct_callers_and_its_token_is_neither_stored_nor_logged() {
    let (site, admin) = Site::started().await;
    let id = admin.launch("Notebook", json!({})).await;
    let task = admin.wait_for_task(&id, "ready", |task| task.ready).await;
    let address = site.pods.get(&pod_name(&task)).await.unwrap().status.unwrap().pod_ip.unwrap();

    // A caller that goes straight to the pod lacks Jupyter's token.
    let url = format!("http://{address}:8888/api/kernels");
    let mut direct = node_command(&["curl", "--noproxy", "*", "-so", "/dev/null", "-w", "%{http_code}", &url]);
    assert_eq!(FinishedCommand::run(&mut direct).await.expect_success(), "403");

    // `yard forward` prints a URL that holds the token.
    let mut forward = site.server.yard_command(&["forward", &id]).spawn().unwrap();
    let mut stderr_lines = BufReader::new(forward.stderr.take().unwrap()).lines();
    stderr_lines.next_line().await.unwrap();
    let url = with_timeout("a URL", stderr_lines.next_line()).await.unwrap().unwrap().replace("Open ", "");
    let mut curl = tokio::process::Command::new("curl");
    curl.args(["--noproxy", "*", "-s", &url.replace("/?", "/api/kernels?")]);
    assert_eq!(FinishedCommand::run(&mut curl).await.expect_success(), "[]");

    let stored_and_logged = [site.dump().await, admin.log(&id).await, site.server.log()].concat();
    assert!(!stored_and_logged.contains(url.split_once("token=").unwrap().1));

    site.server.run_yard(&["kill", &id]).await.expect_success();
    admin.wait_for_state(&id, TaskState::Killed).await;
    assert_eq!(site.secret_count().await, 0);
}

#[tokio::test]
async fn a_silent_cell_outlasts_the_idle_timeout_with_the_tab_closed_and_the_paused_notebook_keeps_its_files() {
    let (site, _, ana) = Site::new().await.start_with_user_ana().await;
    let id = ana.launch("Notebook", json!({"idleTimeout": "8s"})).await;
    let lab = ana.open_in_browser(&site.server, &id).await;

    let cell = "import time; print('begun', flush=True); time.sleep(20); open('result', 'w').write('done')";
    assert_eq!(Kernel::connect(&lab, &Kernel::start(&lab).await).await.run(cell).await, "begun");
    assert_eq!(ana.wait_for_state(&id, TaskState::Paused).await.reason(), Reason::Idle);
    assert_contains(ana.warnings(&id).await.concat(), "It will be paused");

    site.server.run_yard(&["resume", &id]).await.expect_success();
    ana.wait_for_ready_attempt(&id, 2).await;
    assert_eq!(&*lab.with_header("authorization", "token of-the-first-attempt").get("/files/result").await, "done");
}

#[tokio::test]
async fn an_image_that_lacks_the_program_says_so_and_a_uid_needs_no_home() {
    let (site, admin) = Site::started().await;
    let busybox = site.server.config["kubernetes"]["helper_image"].as_str().unwrap();

    let failed = site.server.run_yard(&["notebook", "start", "--image", busybox]).await.expect_failure();
    assert_contains(failed, &format!("its image {busybox} has no jupyter-lab"));
    let failed =
        site.server.run_yard(&["tensorboard", "start", "--image", busybox, "--path", "s3://a"]).await.expect_failure();
    assert_contains(failed, "has no tensorboard");

    admin.call("UpdateUser", json!({"user": {"name": "admin", "uid": 1000}})).await;
    let lab = admin.open_in_browser(&site.server, &admin.launch("Notebook", json!({})).await).await;
    let kernel_id = Kernel::start(&lab).await;
    assert_eq!(Kernel::connect(&lab, &kernel_id).await.run("open('x', 'w'); print('written')").await, "written");
}

#[tokio::test]
async fn the_local_launcher_runs_the_real_programs_too() {
    let mut server = Server::new(json!({}));
    server.env.push(("PATH", format!("{}:/usr/bin:/bin", required_env("YARD_TEST_APPS"))));
    let admin = server.start().await;
    admin.add_folder_storages(&server).await;
    let job =
        json!({"name": "a,b:c", "command": ["python", "-c", crate::tensorboards::WRITE_EVENTS], "logDir": "/job/logs"});
    let job = admin.try_submit(job, "").await.unwrap();

    let lab = admin.open_in_browser(&server, &admin.launch("Notebook", json!({})).await).await;
    assert_kernel_outlives_a_restart(&mut server, &lab).await;

    let tensorboard = admin.open_in_browser(&server, &job.tensorboard_id).await;
    wait_until("the run", async || tensorboard.get("/data/runs").await.json() == json!(["a,b:c"])).await;
}
