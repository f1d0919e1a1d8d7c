//! This module runs `yard serve` as a child process, and runs `yard` commands against that server.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{ExitStatus, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use super::{Client, HttpTestClient, with_timeout};

/// The path of the `yard` binary under test, which is both the server and the client.
pub const YARD_BINARY: &str = env!("CARGO_BIN_EXE_yard");

/// A server process with a temporary folder of its own. Dropping it kills the server, and any task that the server has
/// started as a local process.
pub struct Server {
    /// The working directory of every command. It is also their `HOME`, so the real home is never read or written.
    pub folder: tempfile::TempDir,
    /// The configuration, which is written to a file at each start.
    pub config: Value,
    /// Additional environment variables for the server process.
    pub env: Vec<(&'static str, String)>,
    /// The address that the server listens on. Its port is 0 until the first start.
    pub address: String,
    /// The first three lines that the server printed when it last started.
    pub banner: Vec<String>,
    process: Option<Child>,
}

impl Server {
    /// Prepares a server, without starting it.
    pub fn new(mut config: Value) -> Self {
        let folder = tempfile::Builder::new().prefix("yard test's ").tempdir().unwrap();
        config["data_dir"] = json!("data");
        config["tasks"]["retry_backoff"] = json!("10ms");

        // Each server has its own loopback address, so that no other test takes its port while it restarts.
        let [a, b, ..] = uuid::Uuid::new_v4().into_bytes();
        Self { folder, config, env: Vec::new(), address: format!("127.{a}.{b}.2:0"), banner: Vec::new(), process: None }
    }

    /// Prepares another server with the same configuration and admin token, without starting it. The token file of
    /// `self` must exist already, from `start` or `set_token`.
    pub fn new_peer_server(&self) -> Self {
        let mut peer = Self::new(self.config.clone());
        peer.env.clone_from(&self.env);
        peer.set_token(&self.token());
        peer
    }

    /// Points the server at the Kubernetes API server at `url`, with no credentials.
    pub fn use_kubernetes_at(&mut self, url: &str) {
        let file = self.folder.path().join("kubeconfig");
        let kubeconfig = json!({
            "clusters": [{"name": "it", "cluster": {"server": url}}],
            "contexts": [{"name": "it", "context": {"cluster": "it"}}],
            "current-context": "it",
        });
        fs::write(&file, kubeconfig.to_string()).unwrap();
        self.env.push(("KUBECONFIG", file.to_str().unwrap().into()));
    }

    /// Writes the admin's token file.
    pub fn set_token(&self, token: &str) {
        marshalyard::private_file::write(&self.data_dir().join("admin.token"), token).unwrap();
    }

    /// Returns `port` on this server's own loopback address, where no other test listens.
    pub fn address_with_port(&self, port: u16) -> String {
        format!("{}:{port}", self.address.split(':').next().unwrap())
    }

    /// Configures the server to serve its Prometheus metrics, which `metric` reads.
    pub fn with_metrics_port(mut self) -> Self {
        self.config["telemetry"]["listen"] = json!(self.address_with_port(9090));
        self
    }

    /// Scrapes the server's metrics.
    pub async fn metrics_page(&self) -> String {
        let prometheus = HttpTestClient::anonymous(self, "http://metrics").via_address(&self.address_with_port(9090));
        prometheus.get("/metrics").await.to_string()
    }

    /// Scrapes the server's metrics, and returns the value of `series`, which is a name with its labels in alphabetical
    /// order.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let page = self.metrics_page().await;
        page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Returns the admin's token.
    pub fn token(&self) -> String {
        fs::read_to_string(self.data_dir().join("admin.token")).unwrap().trim().to_owned()
    }

    /// Returns what the server has written to stderr, over all of its starts.
    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("server.log")).unwrap_or_default()
    }

    /// Builds a `yard` command that inherits no settings from the test's environment.
    pub fn unconfigured_yard_command(&self, arguments: &[&str]) -> Command {
        let mut yard = Command::new(YARD_BINARY);
        for name in [
            "YARD_ADDRESS",
            "YARD_TOKEN",
            "YARD_DATABASE_URL",
            "YARD_CA_FILE",
            "YARD_CERT_FILE",
            "YARD_KEY_FILE",
            "XDG_DATA_HOME",
            "XDG_CONFIG_HOME",
            "XDG_STATE_HOME",
            "CUDA_VISIBLE_DEVICES",
        ] {
            yard.env_remove(name);
        }
        yard.args(arguments).env("HOME", self.folder.path()).current_dir(self.folder.path()).kill_on_drop(true);
        yard.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        yard
    }

    /// Builds a `yard` command that calls this server as the admin.
    pub fn yard_command(&self, arguments: &[&str]) -> Command {
        let mut yard = self.unconfigured_yard_command(arguments);
        yard.env("YARD_ADDRESS", &self.address).env("YARD_TOKEN", self.token());
        yard
    }

    /// Runs `yard` against this server as the admin, and waits for it to exit.
    pub async fn run_yard(&self, arguments: &[&str]) -> FinishedCommand {
        FinishedCommand::run(&mut self.yard_command(arguments)).await
    }

    /// Writes the configuration file, and builds the `yard serve` command that uses it.
    pub fn serve_command(&self, listen: &str) -> Command {
        fs::write(self.folder.path().join("config.json"), self.config.to_string()).unwrap();
        let mut serve = self.unconfigured_yard_command(&["serve", "--config", "config.json", "--listen", listen]);
        serve.envs(self.env.iter().cloned());
        serve
    }

    /// Starts the server, and returns the admin's client. A restart listens on the same address as the first start.
    pub async fn start(&mut self) -> Client {
        self.start_with_command(self.serve_command(&self.address)).await;
        Client::new(&self.address, &self.token())
    }

    /// Spawns `serve`, and waits for the banner that says where the server listens.
    pub async fn start_with_command(&mut self, mut serve: Command) {
        let log = File::options().append(true).create(true).open(self.folder.path().join("server.log")).unwrap();
        let mut process = serve.stderr(log).spawn().unwrap();

        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        self.banner.clear();
        while self.banner.len() < 3 {
            let line = with_timeout("the server to start", lines.next_line()).await;
            self.banner.push(line.unwrap().expect("the server exited"));
        }

        self.address = self.banner[0].split_once("listening on ").unwrap().1.trim_end_matches(". Try:").to_owned();
        self.process = Some(process);
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.as_ref().unwrap().id().unwrap() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Sends `signal` to the server, and waits for it to exit.
    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        let mut process = self.process.take().unwrap();
        with_timeout("the server to exit", process.wait()).await.unwrap()
    }

    /// Kills the server with SIGKILL, and waits for it to exit.
    pub async fn crash(&mut self) {
        self.stop(Signal::SIGKILL).await;
    }

    /// Kills the server by dropping its process handle, and does not wait for it to exit.
    pub fn kill_without_waiting(&mut self) {
        self.process = None;
    }

    /// Lets a task of the local launcher continue past `WAIT_FOR_GATE`.
    pub fn open_local_gate(&self, task_id: &str) {
        fs::write(self.data_dir().join("work").join(task_id).join("gate"), "").unwrap();
    }

    /// Returns the folder of each replica that exists under the local launcher. A replica is one process of a task.
    pub fn replica_folders(&self) -> Vec<PathBuf> {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        entries(self.data_dir().join("run")).flat_map(entries).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill_without_waiting();
        // Local jobs are designed to outlive the server, so they would outlive the test too unless they were stopped
        // here.
        marshalyard::launcher::local::stop_all_replicas(&self.data_dir());

        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains("answered")).collect();
            eprintln!("The server's log:\n{}", lines.join("\n"));
        }
    }
}

/// The exit code and output of a command that has ended.
#[derive(Debug)]
pub struct FinishedCommand {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl FinishedCommand {
    /// Runs `command` to its end, and captures its output.
    pub async fn run(command: &mut Command) -> Self {
        Self::wait_for(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()).await
    }

    /// Waits for a command that is already running, and captures its remaining output.
    pub async fn wait_for(child: Child) -> Self {
        let output = with_timeout("a command to end", child.wait_with_output()).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { exit_code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Asserts that the command exited with code 0, and returns its stdout.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.exit_code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts that the command exited with code 1 and printed nothing on stdout, and returns its stderr.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        assert_eq!((self.exit_code, self.stdout.as_str()), (Some(1), ""), "{self:?}");
        self.stderr
    }
}
