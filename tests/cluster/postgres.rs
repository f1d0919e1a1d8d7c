//! This module provides a private PostgreSQL server that a test may crash. It also provides a proxy that can sit
//! between a Marshalyard server and any PostgreSQL.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    process::Stdio,
    sync::{Arc, Mutex},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
};

use crate::{
    crash_injector::{CrashInjector, WriteAction},
    site::{node_command, required_env},
    support::*,
};

/// The address at which pods reach the test cluster's node.
const NODE_ADDRESS: &str = "10.240.0.1";

const CLIENT_RULES: &str = "host all all samenet trust\nhost replication all samenet trust\n";

/// A PostgreSQL server that belongs to one test, and stops when this value is dropped.
pub struct Postgres {
    folder: tempfile::TempDir,
    host: String,
    port: u16,
    process: Option<Child>,
}

impl Postgres {
    /// Starts a PostgreSQL on a random loopback address.
    pub async fn start_on_loopback() -> Self {
        Self::create(format!("127.{}.{}.3", fastrand::u8(..), fastrand::u8(..))).await
    }

    /// Starts a PostgreSQL on the node's network, where pods can reach it.
    pub async fn start_for_pods() -> Self {
        Self::create(NODE_ADDRESS.into()).await
    }

    /// Prepares a PostgreSQL that has no data yet.
    fn new(host: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        Self { folder, host, port: fastrand::u16(10_000..16_000), process: None }
    }

    async fn create(host: String) -> Self {
        let mut postgres = Self::new(host);
        let initdb = ["--pgdata=data", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"];
        FinishedCommand::run(postgres.program("initdb").args(initdb)).await.expect_success();
        fs::write(postgres.folder.path().join("data/pg_hba.conf"), CLIENT_RULES).unwrap();

        postgres.start().await;
        postgres
    }

    /// Builds a command that runs one of PostgreSQL's programs as the user `postgres`, on the database's network.
    fn program(&self, name: &str) -> Command {
        let mut command = if self.host == NODE_ADDRESS { node_command(&["setpriv"]) } else { Command::new("setpriv") };
        command.args(["--reuid=postgres", "--regid=postgres", "--clear-groups"]);
        command
            .arg(format!("{}/{name}", required_env("YARD_TEST_POSTGRES_BIN")))
            .current_dir(&self.folder)
            .kill_on_drop(false);
        command
    }

    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@{}/postgres", self.address())
    }

    /// Starts a standby of this PostgreSQL, which from then on confirms every commit.
    pub async fn start_synchronous_standby(&self) -> Self {
        let mut standby = Self::new(self.host.clone());
        let options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname"];
        FinishedCommand::run(standby.program("pg_basebackup").args(options).arg(self.url())).await.expect_success();
        standby.start().await;
        self.run_sql("ALTER SYSTEM SET synchronous_standby_names = '*'").await;
        self.run_sql("SELECT pg_reload_conf()").await;
        standby
    }

    pub async fn run_sql(&self, statement: &str) {
        FinishedCommand::run(self.program("psql").args(["-d", &self.url(), "-c", statement])).await.expect_success();
    }

    /// Restarts PostgreSQL so that it accepts only TLS. `certificate_and_key` is PEM.
    pub async fn require_tls(&mut self, certificate_and_key: &str) {
        self.crash().await;
        let data = self.folder.path().join("data");
        let owner = fs::metadata(&data).unwrap().uid();
        for name in ["server.crt", "server.key"] {
            marshalyard::private_file::write(&data.join(name), certificate_and_key).unwrap();
            std::os::unix::fs::chown(data.join(name), Some(owner), None).unwrap();
        }
        fs::write(data.join("postgresql.auto.conf"), "ssl = on\n").unwrap();
        fs::write(data.join("pg_hba.conf"), CLIENT_RULES.replace("host", "hostssl")).unwrap();
        self.start().await;
    }

    /// Starts PostgreSQL, and waits until it accepts connections.
    pub async fn start(&mut self) {
        let mut postgres = self.program("postgres");
        let port = self.port.to_string();
        postgres.args(["-D", "data", "-k", "", "-h", &self.host, "-p", &port]).stderr(Stdio::null());
        self.process = Some(postgres.spawn().unwrap());

        wait_until("PostgreSQL", async || {
            FinishedCommand::run(self.program("pg_isready").args(["-d", &self.url()])).await.exit_code == Some(0)
        })
        .await;
    }

    /// Tells PostgreSQL to exit at once, without a checkpoint or an orderly end of its sessions. Returns its process.
    fn quit(&mut self) -> Option<Child> {
        let process = self.process.take()?;
        kill(Pid::from_raw(process.id().unwrap() as i32), Signal::SIGQUIT).unwrap();
        Some(process)
    }

    /// Stops PostgreSQL as `quit` does, and waits until it has exited.
    pub async fn crash(&mut self) {
        self.quit().unwrap().wait().await.unwrap();
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.quit();
    }
}

/// Starts a proxy in front of the database at `url`, and returns the URL that leads through the proxy. The proxy
/// reports each commit to `crash_injector`, and discards every `NOTIFY` message.
pub async fn start_database_proxy(url: &str, crash_injector: Arc<CrashInjector>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut url = url.parse::<reqwest::Url>().unwrap();
    let database_address = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap_or(5432));
    url.set_host(Some("127.0.0.1")).unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    url.query_pairs_mut().append_pair("sslmode", "disable");

    tokio::spawn(async move {
        while let Ok((server, _)) = listener.accept().await {
            tokio::spawn(relay_connection(
                server,
                TcpStream::connect(&database_address).await.unwrap(),
                crash_injector.clone(),
            ));
        }
    });
    url.into()
}

/// Relays one connection between the Marshalyard server and the database.
async fn relay_connection(
    mut server: TcpStream,
    mut database: TcpStream,
    crash_injector: Arc<CrashInjector>,
) -> Option<()> {
    server.set_nodelay(true).and(database.set_nodelay(true)).ok()?;
    let (mut from_server, mut to_server) = server.split();
    let (from_database, mut to_database) = database.split();
    // This is set to the Marshalyard server's pid when the chosen commit is forwarded. The database's next message is
    // then not delivered, and the server is killed instead.
    let kill_on_reply = Mutex::new(None);
    let mut from_database = BufReader::new(from_database);

    let relay_requests = async {
        let mut bytes = vec![0; 1 << 16];
        loop {
            let size = from_server.read(&mut bytes).await.ok().filter(|size| *size > 0)?;
            let is_commit = bytes[..size].ends_with(b"COMMIT\0");
            let action = if is_commit { crash_injector.on_write() } else { WriteAction::Forward };
            match action {
                WriteAction::Forward => {}
                WriteAction::Discard => return None,
                WriteAction::ForwardThenKill(server) => *kill_on_reply.lock().unwrap() = Some(server),
            }
            to_database.write_all(&bytes[..size]).await.ok()?;
        }
    };

    let relay_replies = async {
        loop {
            // A message is a type byte, a length that counts its own four bytes, and a body.
            let kind = from_database.read_u8().await.ok()?;
            let size = from_database.read_u32().await.ok()?;
            let mut body = vec![0; size as usize - 4];
            from_database.read_exact(&mut body).await.ok()?;

            if let Some(server) = *kill_on_reply.lock().unwrap() {
                crash_injector.kill_server(server);
                return None;
            }
            // The type `A` is a notification.
            if kind != b'A' {
                to_server.write_all(&[&[kind], &size.to_be_bytes()[..], &body].concat()).await.ok()?;
            }
        }
    };

    let mut silence = crash_injector.silence.subscribe();
    tokio::select! {
        end = relay_requests => return end,
        end = relay_replies => return end,
        _ = silence.changed() => {}
    }
    // A silenced connection stays open, but carries nothing more.
    std::future::pending().await
}
