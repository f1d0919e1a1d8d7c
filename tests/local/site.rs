//! Where the contract's tests run in this suite: SQLite and local processes.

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

pub struct Site {
    pub server: Server,
}

const DATABASE_FILES: [&str; 2] = ["yard.db", "yard.logs.db"];

impl Site {
    pub const DATABASE: &str = "sqlite";

    pub async fn new() -> Self {
        let server = Server::new(json!({}));
        fs::create_dir(server.data_dir()).unwrap();
        Self { server }
    }

    pub async fn started() -> (Self, Client) {
        Self::started_with(json!({})).await
    }

    pub async fn started_with(config: Value) -> (Self, Client) {
        let mut server = Server::new(config);
        let client = server.start().await;
        (Self { server }, client)
    }

    pub fn namespace(&self) -> &str {
        ""
    }

    pub fn database(&self) -> Database {
        Database::Sqlite(self.server.data_dir().join("yard.db"))
    }

    /// Copies the database as any tool might, so that nothing in the copy says that it is a backup.
    pub async fn export(&self, folder: &Path) {
        let file = folder.join(DATABASE_FILES[0]);
        self.database().back_up(&file).await.unwrap();
        let copy = sea_orm::Database::connect(format!("sqlite://{}", file.display())).await.unwrap();
        sea_orm::ConnectionTrait::execute_unprepared(&copy, "UPDATE installation SET is_backup = FALSE").await.unwrap();
        copy.close().await.unwrap();
    }

    pub async fn import(&self, folder: &Path) {
        DATABASE_FILES
            .iter()
            .for_each(|file| _ = fs::copy(folder.join(file), self.server.data_dir().join(file)).unwrap());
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

    pub async fn store(&self) -> Store {
        Store::open(&self.database(), RETRY_RULES).await.unwrap()
    }

    pub async fn connection(&self) -> DatabaseConnection {
        self.connection_to("yard.db").await
    }

    pub async fn connection_to(&self, file: &str) -> DatabaseConnection {
        let (mut options, file) = (ConnectOptions::new("sqlite:"), self.server.data_dir().join(file));
        options.map_sqlx_sqlite_opts(move |options| options.filename(&file));
        sea_orm::Database::connect(options).await.unwrap()
    }

    /// All that the database holds, as text where it is text.
    pub async fn dump(&self) -> String {
        let files = ["yard.db", "yard.db-wal", "yard.logs.db", "yard.logs.db-wal"];
        files
            .map(|name| String::from_utf8_lossy(&fs::read(self.server.data_dir().join(name)).unwrap()).into_owned())
            .concat()
    }

    pub async fn launcher(&self, store: &Store) -> Box<dyn Launcher> {
        Box::new(
            local::LocalLauncher::open(
                &local::LocalSettings::default(),
                &self.server.data_dir(),
                store.installation_id(),
                YARD_BINARY.into(),
            )
            .unwrap(),
        )
    }

    /// One entry for each replica that exists, which would differ if it were made again.
    pub async fn replicas(&self) -> Vec<String> {
        let born = |folder: std::path::PathBuf| {
            let written = fs::metadata(folder.join("definition.json")).map(|file| (file.mtime(), file.mtime_nsec()));
            format!("{} {:?}", folder.display(), written.ok())
        };
        self.server.replica_folders().into_iter().map(born).collect()
    }

    pub async fn open_gate(&self, task: &Task) {
        fs::write(self.server.data_dir().join("work").join(&task.id).join("gate"), "").unwrap();
    }

    /// A running job, and a port on its loopback that echoes. That is this machine's, so the test itself can serve it.
    pub async fn echoing_job(&self, client: &Client) -> (String, u16) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                tokio::spawn(async move {
                    let (mut from, mut to) = socket.split();
                    tokio::io::copy(&mut from, &mut to).await
                });
            }
        });
        (client.wait_for_state(&client.submit(script_spec("sleep 300")).await, TaskState::Running).await.id, port)
    }

    /// One that is ours while the test runs, and that nothing listens on.
    pub fn closed_port(&self) -> u16 {
        let socket = Box::leak(Box::new(tokio::net::TcpSocket::new_v4().unwrap()));
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        socket.local_addr().unwrap().port()
    }

    /// The process group of the one running replica.
    pub fn replica_process_group(&self) -> Pid {
        let status: Value =
            serde_json::from_slice(&fs::read(self.server.replica_folders()[0].join("status.json")).unwrap()).unwrap();
        Pid::from_raw(status["running"]["group"].as_i64().unwrap() as i32)
    }

    /// Kills the keeper, which leads the session of the task's processes.
    pub async fn destroy(&self, _task: &Task) {
        kill(getsid(Some(self.replica_process_group())).unwrap(), Signal::SIGKILL).unwrap();
    }
}
