//! Headless Chromium at the real JupyterLab and TensorBoard. It leaves its screenshots in `target/tmp`.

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

use crate::{site::Site, support::*, tensorboards::training};

/// The newest tab of a browser that has a profile of its own.
struct Browser {
    socket: WebSocketStream<TcpStream>,
    tab: Value,
    calls: u64,
    _process: (Child, tempfile::TempDir),
}

impl Browser {
    async fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        let mut chromium = Command::new("chromium");
        chromium.args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--no-proxy-server"]);
        // It resolves nothing but our own hosts, so that it calls nobody else.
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
        tokio::spawn(async move { while let Ok(Some(_)) = lines.next_line().await {} });
        let connection = TcpStream::connect(url.split('/').nth(2).unwrap()).await.unwrap();
        let (socket, _) = tokio_tungstenite::client_async(url, connection).await.unwrap();
        let mut browser = Self { socket, tab: Value::Null, calls: 0, _process: (process, profile) };
        browser.new_tab().await;
        browser
    }

    async fn new_tab(&mut self) {
        self.tab = Value::Null;
        let target = self.call("Target.createTarget", json!({"url": "about:blank"})).await["targetId"].take();
        self.tab =
            self.call("Target.attachToTarget", json!({"targetId": target, "flatten": true})).await["sessionId"].take();
    }

    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": params});
        if !self.tab.is_null() {
            call["sessionId"] = self.tab.clone();
        }
        self.socket.send(call.to_string().into()).await.unwrap();
        loop {
            let message = with_timeout(method, self.socket.next()).await.unwrap().unwrap();
            let mut message: Value = serde_json::from_slice(&message.into_data()).unwrap();
            if message["id"] == self.calls {
                return message["result"].take();
            }
        }
    }

    async fn visit(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url.trim()})).await;
    }

    async fn evaluate(&mut self, expression: &str) -> Value {
        let how = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        self.call("Runtime.evaluate", how).await["result"]["value"].take()
    }

    async fn until(&mut self, expression: &str) {
        let shown = wait_until(expression, async || self.evaluate(&format!("!!({expression})")).await == true);
        if let Err(failure) = AssertUnwindSafe(shown).catch_unwind().await {
            self.screenshot("failure").await;
            std::panic::resume_unwind(failure);
        }
    }

    async fn shows(&mut self, text: &str) {
        self.until(&format!("document.body.innerText.includes({})", json!(text))).await;
    }

    async fn click(&mut self, selector: &str) {
        let element = format!("document.querySelector({})", json!(selector));
        self.until(&format!("{element}.offsetWidth")).await;
        let place = self.evaluate(&format!("{element}.getBoundingClientRect().toJSON()")).await;
        let [x, y] = ["x", "y"].map(|axis| place[axis].as_f64().unwrap() + 8.0);
        for kind in ["mousePressed", "mouseReleased"] {
            self.call(
                "Input.dispatchMouseEvent",
                json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1}),
            )
            .await;
        }
    }

    /// Types into the cell that has the focus.
    async fn run_cell(&mut self, code: &str) {
        self.call("Input.insertText", json!({"text": code})).await;
        for kind in ["rawKeyDown", "keyUp"] {
            let shift_enter =
                json!({"type": kind, "key": "Enter", "code": "Enter", "windowsVirtualKeyCode": 13, "modifiers": 8});
            self.call("Input.dispatchKeyEvent", shift_enter).await;
        }
    }

    /// Pixels of the first run's colour in the chart, as the screen has them.
    async fn dots_of_the_curve(&mut self) -> u64 {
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

    async fn screenshot(&mut self, name: &str) {
        // Proto JSON has bytes in base64 too.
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
    let job = ana.try_submit(training("resnet", "/job/logs", 0.1), "").await.unwrap();
    let link = FinishedCommand::run(
        site.server.yard_command(&["notebook", "start"]).env("YARD_TOKEN", ana.token()).env_remove("BROWSER"),
    )
    .await
    .expect_success();
    let (lab, mut browser) = (HttpTestClient::anonymous(&site.server, &link).origin, Browser::start().await);

    browser.visit(&link).await;
    browser.click(".jp-LauncherCard[data-category=Notebook]").await;
    browser.shows("| Idle").await;
    browser.click(".jp-Notebook .cm-content").await;
    browser.run_cell("import os; kept = 6 * 7; f'{kept} as uid {os.getuid()}'").await;
    browser.shows("42 as uid 1000").await;
    site.server.crash().await;
    site.server.start().await;
    browser.run_cell("f'still {kept} after a restart'").await;
    browser.shows("still 42 after a restart").await;
    browser.screenshot("jupyterlab").await;

    ana.wait_for_state(&job.id, TaskState::Succeeded).await;
    let board = ana.open_in_browser(&site.server, &job.tensorboard_id).await;
    wait_until("the loss", async || board.get("/data/plugin/scalars/tags").await.contains("loss")).await;
    browser.new_tab().await;
    browser.visit(&ana.create_open_link(&job.tensorboard_id, "").await).await;
    browser.shows("resnet").await;
    // The curve is on a canvas. Below it stands its last step.
    browser.until("document.querySelector('scalar-card line-chart').offsetWidth").await;
    browser.until("/resnet[^]*\\b49\\b/.test(document.querySelector('scalar-card-data-table').innerText)").await;
    wait_until("the curve", async || browser.dots_of_the_curve().await > 100).await;
    browser.screenshot("tensorboard").await;

    // This page is of the same site as the notebook, whose cookie the browser has.
    let tries = format!(
        "fetch('{lab}/api/contents', {{method: 'POST', mode: 'no-cors', credentials: 'include'}}).catch(() => {{}}).then(() =>
         new Promise(end => {{ const socket = new WebSocket('{}/api/events/subscribe');
             socket.onopen = () => end('open'); socket.onerror = () => end('refused'); }}))",
        lab.replace("http", "ws")
    );
    browser.call("Page.setBypassCSP", json!({"enabled": true})).await;
    browser.visit(&format!("{}/data/runs", board.origin)).await;
    browser.shows("resnet").await;
    assert_eq!(browser.evaluate(&tries).await, "refused");
    assert!(!site.server.folder.path().join("homes/ana/untitled").exists());

    let mut stranger = Browser::start().await;
    for (url, text) in [(&link, "used already"), (&lab, "needs a login"), (&board.origin, "needs a login")] {
        stranger.visit(url).await;
        stranger.shows(text).await;
    }
    stranger.screenshot("stranger").await;
}
