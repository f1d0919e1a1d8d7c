//! A PostgreSQL that one test may stop, and a tap on the line to one.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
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
    site::{node_command, required_env},
    support::*,
    tripwire::{Tripwire, Verdict},
};

/// Where pods reach the test cluster's node.
const NODE: &str = "10.240.0.1";

pub struct Postgres {
    folder: tempfile::TempDir,
    host: String,
    port: u16,
    process: Option<Child>,
}

impl Postgres {
    /// On a loopback address of its own.
    pub async fn here() -> Self {
        Self::create(format!("127.{}.{}.3", fastrand::u8(..), fastrand::u8(..))).await
    }

    pub async fn for_pods() -> Self {
        Self::create(NODE.into()).await
    }

    async fn create(host: String) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        let mut postgres = Self { folder, host, port: fastrand::u16(10_000..16_000), process: None };
        let initdb = ["--pgdata=data", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"];
        FinishedCommand::run(postgres.program("initdb").args(initdb)).await.expect_success();
        fs::write(postgres.folder.path().join("data/pg_hba.conf"), "host all all samenet trust\n").unwrap();
        postgres.start().await;
        postgres
    }

    fn program(&self, name: &str) -> Command {
        let mut command = if self.host == NODE { node_command(&["setpriv"]) } else { Command::new("setpriv") };
        command.args(["--reuid=postgres", "--regid=postgres", "--clear-groups"]);
        command
            .arg(format!("{}/{name}", required_env("YARD_TEST_POSTGRES_BIN")))
            .current_dir(&self.folder)
            .kill_on_drop(false);
        command
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@{}:{}/postgres", self.host, self.port)
    }

    pub async fn start(&mut self) {
        let (mut postgres, port) = (self.program("postgres"), self.port.to_string());
        postgres.args(["-D", "data", "-k", "", "-h", &self.host, "-p", &port]).stderr(Stdio::null());
        self.process = Some(postgres.spawn().unwrap());
        wait_until("PostgreSQL", async || {
            FinishedCommand::run(self.program("pg_isready").args(["-d", &self.url()])).await.exit_code == Some(0)
        })
        .await;
    }

    /// Without a checkpoint or a word to its clients.
    fn quit(&mut self) -> Option<Child> {
        self.process
            .take()
            .inspect(|process| kill(Pid::from_raw(process.id().unwrap() as i32), Signal::SIGQUIT).unwrap())
    }

    pub async fn crash(&mut self) {
        self.quit().unwrap().wait().await.unwrap();
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.quit();
    }
}

/// Returns the URL of the same database by a line that shows `tripwire` each commit, and passes no notification on.
pub async fn tap(url: &str, tripwire: Arc<Tripwire>) -> String {
    let (listener, mut url) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), url.parse::<reqwest::Url>().unwrap());
    let real = format!("{}:{}", url.host_str().unwrap(), url.port().unwrap_or(5432));
    url.set_host(Some("127.0.0.1")).unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    url.query_pairs_mut().append_pair("sslmode", "disable");
    tokio::spawn(async move {
        while let Ok((server, _)) = listener.accept().await {
            tokio::spawn(carry(server, TcpStream::connect(&real).await.unwrap(), tripwire.clone()));
        }
    });
    url.into()
}

async fn carry(mut server: TcpStream, mut database: TcpStream, tripwire: Arc<Tripwire>) -> Option<()> {
    server.set_nodelay(true).and(database.set_nodelay(true)).ok()?;
    let ((mut from_server, mut to_server), (from_database, mut to_database)) = (server.split(), database.split());
    let (doomed, mut from_database) = (Mutex::new(None), BufReader::new(from_database));
    let ask = async {
        let mut bytes = vec![0; 1 << 16];
        loop {
            let size = from_server.read(&mut bytes).await.ok().filter(|size| *size > 0)?;
            match if bytes[..size].ends_with(b"COMMIT\0") { tripwire.judge() } else { Verdict::Pass } {
                Verdict::Pass => {}
                Verdict::Drop => return None,
                Verdict::Last(server) => *doomed.lock().unwrap() = Some(server),
            }
            to_database.write_all(&bytes[..size]).await.ok()?;
        }
    };
    let answer = async {
        loop {
            let (kind, size) = (from_database.read_u8().await.ok()?, from_database.read_u32().await.ok()?);
            let mut body = vec![0; size as usize - 4];
            from_database.read_exact(&mut body).await.ok()?;
            if let Some(server) = *doomed.lock().unwrap() {
                tripwire.trip(server);
                return None;
            }
            if kind != b'A' {
                to_server.write_all(&[&[kind], &size.to_be_bytes()[..], &body].concat()).await.ok()?;
            }
        }
    };
    let mut silence = tripwire.silence.subscribe();
    tokio::select! { end = ask => return end, end = answer => return end, _ = silence.changed() => {} }
    std::future::pending().await
}
