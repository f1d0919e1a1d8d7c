//! Provides the installation that this suite's tests run against: a server on SQLite that runs local processes.
//!
//! The tests in `tests/contract` run in two suites. Each suite has its own `Site` with the same methods, which hide the
//! database and the launcher in use. The other `Site` is in `tests/cluster/site.rs`.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use marshalyard::{
    launcher::{Launcher, local},
    proto::{Task, TaskState},
    store::{Database, Store},
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, getsid},
};
use sea_orm::{ConnectOptions, DatabaseConnection};
use serde_json::{Value, json};

use crate::support::*;

/// One test's own installation: a server, with its database and its tasks in a temporary folder.
pub struct Site {
    pub server: Server,
}

/// The main database and the log database, in the server's data folder.
const DATABASE_FILES: [&str; 2] = ["yard.db", "yard.logs.db"];

impl Site {
    /// The kind of database, as the folders in `tests/fixtures` name it.
    pub const DATABASE: &str = "sqlite";

    /// Creates a site whose server has not been started.
    pub async fn new() -> Self {
        let server = Server::new(json!({}));
        fs::create_dir(server.data_dir()).unwrap();
        Self { server }
    }

    /// Starts a server with the default configuration, and returns the site with the cluster admin's client.
    pub async fn started() -> (Self, Client) {
        Self::started_with(json!({})).await
    }

    /// Does the same as `new`. In the cluster suite, this constructor is for tests that need no Kubernetes.
    pub async fn new_without_pods() -> Self {
        Self::new().await
    }

    /// Does the same as `started`. In the cluster suite, this constructor is for tests that need no Kubernetes.
    pub async fn started_without_pods() -> (Self, Client) {
        Self::started().await
    }

    /// Starts a server with `config`, and returns the site with the cluster admin's client.
    pub async fn started_with(config: Value) -> (Self, Client) {
        let mut server = Server::new(config);
        let client = server.start().await;
        (Self { server }, client)
    }

    /// Returns the Kubernetes namespace of the site's tasks, which is empty because local processes have none.
    pub fn namespace(&self) -> &str {
        ""
    }

    /// Counts the personal secrets whose values are stored.
    pub async fn secret_count(&self) -> usize {
        let entries = ignore::WalkBuilder::new(self.server.data_dir().join("secrets")).standard_filters(false).build();
        entries.filter(|entry| entry.as_ref().unwrap().path().is_file()).count()
    }

    pub fn database(&self) -> Database {
        Database::Sqlite(self.server.data_dir().join("yard.db"))
    }

    /// Copies the database into `folder` as an outside tool would, so that the copy is not marked as a backup.
    pub async fn export(&self, folder: &Path) {
        let file = folder.join(DATABASE_FILES[0]);
        self.database().back_up(&file).await.unwrap();

        let copy = sea_orm::Database::connect(format!("sqlite://{}", file.display())).await.unwrap();
        sea_orm::ConnectionTrait::execute_unprepared(&copy, "UPDATE installation SET is_backup = FALSE").await.unwrap();
        copy.close().await.unwrap();
    }

    /// Copies the database files in `folder` into the server's data folder.
    pub async fn import(&self, folder: &Path) {
        for file in DATABASE_FILES {
            fs::copy(folder.join(file), self.server.data_dir().join(file)).unwrap();
        }
    }

    /// Keeps a copy of the database for `restore`.
    pub async fn back_up(&self) {
        self.export(self.server.folder.path()).await;
    }

    /// Puts back what `back_up` has copied. The server must be stopped.
    pub async fn restore(&self) {
        for name in DATABASE_FILES.iter().flat_map(|file| [format!("{file}-wal"), format!("{file}-shm")]) {
            let _ = fs::remove_file(self.server.data_dir().join(name));
        }
        self.import(self.server.folder.path()).await;
    }

    /// Opens the site's database as a `Store` in the test's own process.
    pub async fn store(&self) -> Store {
        Store::open(&self.database(), RETRY_RULES).await.unwrap()
    }

    /// Connects to the main database, for raw SQL.
    pub async fn connection(&self) -> DatabaseConnection {
        self.connection_to("yard.db").await
    }

    /// Connects to the SQLite database `file` in the server's data folder.
    pub async fn connection_to(&self, file: &str) -> DatabaseConnection {
        let mut options = ConnectOptions::new("sqlite:");
        let file = self.server.data_dir().join(file);
        options.map_sqlx_sqlite_opts(move |options| options.filename(&file));
        sea_orm::Database::connect(options).await.unwrap()
    }

    /// Returns the bytes of all database files as lossy text, so that a test can search for what was stored.
    pub async fn dump(&self) -> String {
        let files = ["yard.db", "yard.db-wal", "yard.logs.db", "yard.logs.db-wal"];
        files
            .map(|name| String::from_utf8_lossy(&fs::read(self.server.data_dir().join(name)).unwrap()).into_owned())
            .concat()
    }

    /// Opens a launcher, the component that starts tasks' processes, in the test's own process. It uses the server's
    /// data folder.
    pub async fn launcher(&self, store: &Store) -> Box<dyn Launcher> {
        let settings = local::LocalSettings::default();
        let launcher =
            local::LocalLauncher::open(&settings, &self.server.data_dir(), store.installation_id(), YARD_BINARY.into());
        Box::new(launcher.unwrap())
    }

    /// Returns one string for each replica that exists. A replica that is created again gets a different string.
    pub async fn replicas(&self) -> Vec<String> {
        let identify = |folder: std::path::PathBuf| {
            let modified_at =
                fs::metadata(folder.join("definition.json")).map(|file| (file.mtime(), file.mtime_nsec()));
            format!("{} {:?}", folder.display(), modified_at.ok())
        };
        self.server.replica_folders().into_iter().map(identify).collect()
    }

    /// Lets a task whose script waits in `WAIT_FOR_GATE` continue.
    pub async fn open_gate(&self, task: &Task) {
        self.server.open_local_gate(&task.id);
    }

    /// Starts a job, and returns its id and a port on its loopback interface that echoes what it receives.
    ///
    /// A local job shares this machine's loopback interface, so the test process serves the port itself.
    pub async fn echoing_job(&self, client: &Client) -> (String, u16) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                tokio::spawn(async move {
                    let (mut reader, mut writer) = socket.split();
                    tokio::io::copy(&mut reader, &mut writer).await
                });
            }
        });

        let id = client.submit(script_spec("sleep 300")).await;
        (client.wait_for_state(&id, TaskState::Running).await.id, port)
    }

    /// Returns a port that nothing listens on. The port stays bound, so that no other test can take it.
    pub fn closed_port(&self) -> u16 {
        let socket = Box::leak(Box::new(tokio::net::TcpSocket::new_v4().unwrap()));
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        socket.local_addr().unwrap().port()
    }

    /// Returns the process group of the only running replica.
    pub fn replica_process_group(&self) -> Pid {
        let status_file = self.server.replica_folders()[0].join("status.json");
        let status: Value = serde_json::from_slice(&fs::read(status_file).unwrap()).unwrap();
        Pid::from_raw(status["running"]["group"].as_i64().unwrap() as i32)
    }

    /// Kills the supervisor of the only running replica, so that the server sees the replica as lost. The supervisor is
    /// the process that started the replica's program, and leads its session.
    pub async fn destroy(&self, _task: &Task) {
        kill(getsid(Some(self.replica_process_group())).unwrap(), Signal::SIGKILL).unwrap();
    }
}
