//! This test drives headless Chromium against the real JupyterLab and TensorBoard, and leaves screenshots in
//! `target/tmp`.

use std::{panic::AssertUnwindSafe, path::Path, process::Stdio};

use futures::{FutureExt, SinkExt, StreamExt};
use marshalyard::proto::TaskState;
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpStream,
    process::{Child, Command},
};
use tokio_tungstenite::WebSocketStream;

use crate::{site::Site, support::*, tensorboards::training_spec};

/// A Chromium process with a fresh profile, controlled over the DevTools protocol. Commands go to its newest tab.
struct Browser {
    socket: WebSocketStream<TcpStream>,
    /// The DevTools session of the newest tab, or null to address the browser itself.
    tab_session: Value,
    last_call_id: u64,
    _process: (Child, tempfile::TempDir),
}

impl Browser {
    async fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut chromium = Command::new("chromium");
        chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"]);
        // Chromium resolves only the test's own host names, so that it contacts nobody else.
        chromium.args([
            "--disable-background-networking",
            "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND",
        ]);
        chromium
            .args(["--window-size=1280,900", "--remote-debugging-port=0"])
            .arg(format!("--user-data-dir={}", profile.path().display()));
        let mut process =
            chromium.stderr(Stdio::piped()).stdout(Stdio::null()).kill_on_drop(true).spawn().expect("chromium");

        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let url = loop {
            let line = with_timeout("Chromium to start", lines.next_line()).await.unwrap().expect("Chromium exited");
            if let Some(url) = line.strip_prefix("DevTools listening on ") {
                break url.to_owned();
            }
        };
        // Keep reading stderr, so that Chromium never blocks on a full pipe.
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });

        let connection = TcpStream::connect(url.split('/').nth(2).unwrap()).await.unwrap();
        let (socket, _) = tokio_tungstenite::client_async(url, connection).await.unwrap();
        let mut browser = Self { socket, tab_session: Value::Null, last_call_id: 0, _process: (process, profile) };
        browser.new_tab().await;
        browser
    }

    async fn new_tab(&mut self) {
        self.tab_session = Value::Null;
        let target = self.call("Target.createTarget", json!({"url": "about:blank"})).await["targetId"].take();
        self.tab_session =
            self.call("Target.attachToTarget", json!({"targetId": target, "flatten": true})).await["sessionId"].take();
    }

    /// Calls a DevTools method and returns its result, skipping the events that arrive meanwhile.
    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_call_id += 1;
        let mut call = json!({"id": self.last_call_id, "method": method, "params": params});
        if !self.tab_session.is_null() {
            call["sessionId"] = self.tab_session.clone();
        }
        self.socket.send(call.to_string().into()).await.unwrap();

        loop {
            let message = with_timeout(method, self.socket.next()).await.unwrap().unwrap();
            let mut message: Value = serde_json::from_slice(&message.into_data()).unwrap();
            if message["id"] == self.last_call_id {
                return message["result"].take();
            }
        }
    }

    async fn visit(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url.trim()})).await;
    }

    async fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        self.call("Runtime.evaluate", params).await["result"]["value"].take()
    }

    /// Waits until the JavaScript expression is truthy. If the wait fails, saves a screenshot named `failure`.
    async fn wait_for_expression(&mut self, expression: &str) {
        let wait = wait_until(expression, async || self.evaluate(&format!("!!({expression})")).await == true);
        if let Err(failure) = AssertUnwindSafe(wait).catch_unwind().await {
            self.screenshot("failure").await;
            std::panic::resume_unwind(failure);
        }
    }

    async fn wait_for_text(&mut self, text: &str) {
        self.wait_for_expression(&format!("document.body.innerText.includes({})", json!(text))).await;
    }

    async fn click(&mut self, selector: &str) {
        let element = format!("document.querySelector({})", json!(selector));
        self.wait_for_expression(&format!("{element}.offsetWidth")).await;
        let bounds = self.evaluate(&format!("{element}.getBoundingClientRect().toJSON()")).await;
        let [x, y] = ["x", "y"].map(|axis| bounds[axis].as_f64().unwrap() + 8.0);
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event).await;
        }
    }

    /// Types `code` into the notebook cell that has the focus, and runs the cell.
    ///
    /// JupyterLab may ignore the keys while it reconnects to the server. So they are pressed until JupyterLab adds the
    /// next cell, which shows that it has taken the command.
    async fn run_cell(&mut self, code: &str) {
        let count_cells = "document.querySelectorAll('.jp-Notebook .jp-Cell').length";
        let cell_count = self.evaluate(count_cells).await;
        self.call("Input.insertText", json!({"text": code})).await;
        let press_until_taken = async || {
            let is_taken = self.evaluate(count_cells).await != cell_count;
            if !is_taken {
                self.press_shift_enter().await;
            }
            is_taken
        };
        wait_until("JupyterLab to run the cell", press_until_taken).await;
    }

    async fn press_shift_enter(&mut self) {
        for kind in ["rawKeyDown", "keyUp"] {
            let shift_enter =
                json!({"type": kind, "key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13, "modifiers": 8});
            self.call("Input.dispatchKeyEvent", shift_enter).await;
        }
    }

    /// Counts the pixels in a screenshot of TensorBoard's chart that have the first run's colour.
    async fn count_curve_pixels(&mut self) -> u64 {
        let screen = self.call("Page.captureScreenshot", json!({})).await["data"].take();
        let count = format!(
            "createImageBitmap(new Blob([Uint8Array.from(atob({screen}), c => c.charCodeAt(0))])).then(screen => {{
                const at = document.querySelector('scalar-card line-chart').getBoundingClientRect();
                const paper = new OffscreenCanvas(screen.width, screen.height).getContext('2d');
                paper.drawImage(screen, 0, 0);
                const dots = new Uint32Array(paper.getImageData(at.x, at.y, at.width * 0.8, at.height).data.buffer);
                return dots.filter(dot => dot == 0xff665042).length;
            }})"
        );
        self.evaluate(&count).await.as_u64().unwrap()
    }

    /// Saves a screenshot as `target/tmp/NAME.png`.
    async fn screenshot(&mut self, name: &str) {
        // The picture comes in base64. Proto JSON encodes bytes the same way, so a message with a `data` field serves
        // as the decoder.
        let picture = json!({"data": self.call("Page.captureScreenshot", json!({})).await["data"]});
        let descriptor = marshalyard::proto::descriptor::<marshalyard::proto::TunnelResponse>();
        let picture = DynamicMessage::deserialize(descriptor, picture).unwrap();
        let picture = picture.get_field_by_name("data").unwrap().as_bytes().unwrap().clone();
        std::fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.png")), picture).unwrap();
    }
}

#[tokio::test]
async fn a_link_lands_in_jupyterlab_and_tensorboard_and_neither_a_stranger_nor_a_sibling_page_gets_in() {
    let mut site = Site::new().await;
    site.server.address = "127.0.0.1:0".into();
    let (mut site, _, ana) = site.start_with_user_ana().await;
    let job = ana.try_submit(training_spec("resnet", "/job/logs", 0.1), "").await.unwrap();
    let mut start_notebook = site.server.yard_command(&["notebook", "start"]);
    start_notebook.env("YARD_TOKEN", ana.token()).env_remove("BROWSER");
    let link = FinishedCommand::run(&mut start_notebook).await.expect_success();
    let lab_origin = HttpTestClient::anonymous(&site.server, &link).origin;
    let mut browser = Browser::start().await;

    browser.visit(&link).await;
    browser.click(".jp-LauncherCard[data-category=Notebook]").await;
    browser.wait_for_text("| Idle").await;
    browser.click(".jp-Notebook .cm-content").await;
    browser.run_cell("import os; kept = 6 * 7; f'{kept} as uid {os.getuid()}'").await;
    browser.wait_for_text("42 as uid 1000").await;
    site.server.crash().await;
    site.server.start().await;
    browser.run_cell("f'still {kept} after a restart'").await;
    browser.wait_for_text("still 42 after a restart").await;
    browser.screenshot("jupyterlab").await;

    ana.wait_for_state(&job.id, TaskState::Succeeded).await;
    let tensorboard = ana.open_in_browser(&site.server, &job.tensorboard_id).await;
    wait_until("the loss", async || tensorboard.get("/data/plugin/scalars/tags").await.contains("loss")).await;
    browser.new_tab().await;
    browser.visit(&ana.create_open_link(&job.tensorboard_id, "").await).await;
    browser.wait_for_text("resnet").await;
    // The curve is drawn on a canvas. The table below the curve shows its last step.
    browser.wait_for_expression("document.querySelector('scalar-card line-chart').offsetWidth").await;
    browser
        .wait_for_expression("/resnet[^]*\\b49\\b/.test(document.querySelector('scalar-card-data-table').innerText)")
        .await;
    wait_until("the curve", async || browser.count_curve_pixels().await > 100).await;
    browser.screenshot("tensorboard").await;

    // TensorBoard's page is same-site with the notebook, and the browser holds the notebook's cookie. Even so, a script
    // on that page must not reach the notebook.
    let cross_origin_requests = format!(
        "fetch('{lab_origin}/api/contents', {{method: 'POST', mode: 'no-cors', credentials: 'include'}}).catch(() => {{}}).then(() =>
         new Promise(end => {{ const socket = new WebSocket('{}/api/events/subscribe');
             socket.onopen = () => end('open'); socket.onerror = () => end('refused'); }}))",
        lab_origin.replace("http", "ws")
    );
    browser.call("Page.setBypassCSP", json!({"enabled": true})).await;
    browser.visit(&format!("{}/data/runs", tensorboard.origin)).await;
    browser.wait_for_text("resnet").await;
    assert_eq!(browser.evaluate(&cross_origin_requests).await, "refused");
    assert!(!site.server.folder.path().join("homes/ana/untitled").exists());

    let mut stranger = Browser::start().await;
    for (url, text) in [(&link, "used already"), (&lab_origin, "needs a login"), (&tensorboard.origin, "needs a login")]
    {
        stranger.visit(url).await;
        stranger.wait_for_text(text).await;
    }
    stranger.screenshot("stranger").await;
}
