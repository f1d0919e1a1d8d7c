//! `yard serve` as a child process, and `yard` as its client.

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

pub const YARD_BINARY: &str = env!("CARGO_BIN_EXE_yard");

pub struct Server {
    /// Stands in for the home folder too, so that nothing of the real one is read or written.
    pub folder: tempfile::TempDir,
    pub config: Value,
    pub env: Vec<(&'static str, String)>,
    pub address: String,
    pub banner: Vec<String>,
    process: Option<Child>,
}

impl Server {
    /// Not yet started.
    pub fn new(mut config: Value) -> Self {
        let folder = tempfile::Builder::new().prefix("yard test's ").tempdir().unwrap();
        config["data_dir"] = json!("data");
        config["tasks"]["retry_backoff"] = json!("10ms");
        // A loopback address of its own, so that nobody takes its port while it restarts.
        let [a, b, ..] = uuid::Uuid::new_v4().into_bytes();
        Self { folder, config, env: Vec::new(), address: format!("127.{a}.{b}.2:0"), banner: Vec::new(), process: None }
    }

    /// Another server of the same database, not yet started. This one must have a token by now.
    pub fn new_peer_server(&self) -> Self {
        let mut replica = Self::new(self.config.clone());
        replica.env.clone_from(&self.env);
        replica.set_token(&self.token());
        replica
    }

    /// With no credentials.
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

    pub fn set_token(&self, token: &str) {
        marshalyard::private_file::write(&self.data_dir().join("admin.token"), token).unwrap();
    }

    /// On its own loopback address, where no other test has a port.
    pub fn address_with_port(&self, port: u16) -> String {
        format!("{}:{port}", self.address.split(':').next().unwrap())
    }

    /// Gives it a port for metrics.
    pub fn with_metrics_port(mut self) -> Self {
        self.config["telemetry"]["listen"] = json!(self.address_with_port(9090));
        self
    }

    /// The value of the line that starts with `series`.
    pub async fn metric(&self, series: &str) -> Option<f64> {
        let page = HttpTestClient::anonymous(self, "http://metrics")
            .via_address(&self.address_with_port(9090))
            .get("/metrics")
            .await;
        page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn token(&self) -> String {
        fs::read_to_string(self.data_dir().join("admin.token")).unwrap().trim().to_owned()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("server.log")).unwrap_or_default()
    }

    /// `yard` with no settings from our own environment.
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

    pub fn yard_command(&self, arguments: &[&str]) -> Command {
        let mut yard = self.unconfigured_yard_command(arguments);
        yard.env("YARD_ADDRESS", &self.address).env("YARD_TOKEN", self.token());
        yard
    }

    pub async fn run_yard(&self, arguments: &[&str]) -> FinishedCommand {
        FinishedCommand::run(&mut self.yard_command(arguments)).await
    }

    pub fn serve_command(&self, listen: &str) -> Command {
        fs::write(self.folder.path().join("config.json"), self.config.to_string()).unwrap();
        let mut serve = self.unconfigured_yard_command(&["serve", "--config", "config.json", "--listen", listen]);
        serve.envs(self.env.iter().cloned());
        serve
    }

    /// A restart listens where the first start did.
    pub async fn start(&mut self) -> Client {
        self.start_with_command(self.serve_command(&self.address)).await;
        Client::new(&self.address, &self.token())
    }

    pub async fn start_with_command(&mut self, mut serve: Command) {
        let log = File::options().append(true).create(true).open(self.folder.path().join("server.log")).unwrap();
        let mut process = serve.stderr(log).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        self.banner.clear();
        while self.banner.len() < 3 {
            self.banner.push(
                with_timeout("the server to start", lines.next_line()).await.unwrap().expect("the server exited"),
            );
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

    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        let mut process = self.process.take().unwrap();
        with_timeout("the server to exit", process.wait()).await.unwrap()
    }

    /// `kill -9`.
    pub async fn crash(&mut self) {
        self.stop(Signal::SIGKILL).await;
    }

    /// Kills it without waiting.
    pub fn kill_without_waiting(&mut self) {
        self.process = None;
    }

    /// The folders of local replicas.
    pub fn replica_folders(&self) -> Vec<PathBuf> {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        entries(self.data_dir().join("run")).flat_map(entries).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill_without_waiting();
        // Local jobs would outlive the test, as they are meant to outlive the server.
        marshalyard::launcher::local::stop_all_replicas(&self.data_dir());
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "The server's log:\n{}",
                log.lines().filter(|line| !line.contains("answered")).collect::<Vec<_>>().join("\n")
            );
        }
    }
}

/// A command that has ended.
#[derive(Debug)]
pub struct FinishedCommand {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl FinishedCommand {
    pub async fn run(command: &mut Command) -> Self {
        Self::wait_for(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()).await
    }

    pub async fn wait_for(child: Child) -> Self {
        let output = with_timeout("a command to end", child.wait_with_output()).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { exit_code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Its output, if it succeeded.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.exit_code, Some(0), "{self:?}");
        self.stdout
    }

    /// Its error, if it failed with nothing on stdout.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        assert_eq!((self.exit_code, self.stdout.as_str()), (Some(1), ""), "{self:?}");
        self.stderr
    }
}
