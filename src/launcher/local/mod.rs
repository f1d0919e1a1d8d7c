//! Runs replicas as processes of this machine. Each has a keeper process that outlives the server, and a folder
//! through which the two talk.

mod code;
mod confinement;
mod definition;
mod devices;
mod folder;
pub mod keeper;
#[cfg_attr(not(target_os = "linux"), path = "no_landlock.rs")]
mod landlock;
mod output;
mod ports;
mod processes;
mod session;
mod sighting;
mod supplies;

use std::{
    collections::{HashMap, HashSet},
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use futures::stream::BoxStream;
use nix::unistd::Pid;
use serde::Deserialize;
use tokio::{io::AsyncReadExt, sync::watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use uuid::Uuid;

use self::{
    definition::Definition,
    folder::{Folder, STATUS_CHANGED, Status},
    supplies::Vault,
};
use super::{
    Definitions, Given, Handle, LaunchError, Launcher, Look, News, Output, Want,
    session::{Inflows, Outflows, Privilege, Socket, Target},
};
use crate::{
    bell::{Bells, lock},
    domain::{
        amount::Amount,
        directory::Directory,
        high_water_mark::HighWaterMark,
        id::TaskId,
        lifecycle::Sighting,
        node::{Capacity, Node},
        path::{JOB_DIR, Located, WORK_DIR, within},
        supplies::Supplies,
        yaml,
    },
    plan::{Peer, Plan},
    private_file,
    proto::{Check, TaskSpec},
};

pub const NAME: &str = "local";
const NODE: &str = "localhost";

/// Whether the program of the replica with this stored definition runs confined.
pub fn is_confined(definition: &str) -> bool {
    super::read_definition(definition).is_ok_and(|definition: Definition| definition.program_confinement().is_some())
}

/// The `local` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "yaml::count")]
    pub gpus: u16,
    #[serde(deserialize_with = "yaml::positive")]
    pub max_replicas: u64,
    /// Where the high-water mark is kept. Restoring a backup replaces the data folder, so this should be another.
    #[serde(skip)]
    pub state_dir: Option<PathBuf>,
    /// What a confined task must not read, beside the data folder.
    #[serde(skip)]
    pub private_paths: Vec<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { gpus: 0, max_replicas: 256, state_dir: None, private_paths: Vec::new() }
    }
}

#[derive(Clone)]
pub struct Local(Arc<Inner>);

struct Inner {
    /// Our own program, which is also the keeper.
    program: PathBuf,
    data_dir: PathBuf,
    run: PathBuf,
    vault: Vault,
    private_paths: Vec<PathBuf>,
    /// Why this machine cannot confine a process, if it cannot.
    confinement_problem: Option<String>,
    mark_file: PathBuf,
    /// The GPUs to hand out, as CUDA names them.
    devices: Vec<String>,
    capacity: watch::Sender<Option<Capacity>>,
    /// The devices of every replica that has a folder.
    assigned: Mutex<HashMap<Handle, Vec<String>>>,
    /// The replicas whose keeper lives.
    alive: Mutex<HashSet<Handle>>,
    news: News,
    output: Bells<Handle>,
    closed: DropGuard,
}

impl Local {
    /// Adopts whatever an earlier server of this installation left in `data_dir`.
    pub fn open(settings: &Settings, data_dir: &Path, installation: Uuid, program: PathBuf) -> io::Result<Self> {
        let gpus = u64::from(settings.gpus);
        let offer = Amount { gpus, replicas: settings.max_replicas, ..Amount::UNLIMITED };
        let machine = Node { name: NODE.into(), offer, ready: true, ..Node::default() };
        let state_dir = settings.state_dir.as_deref().filter(|folder| private_file::make_folder(folder).is_ok());
        let launcher = Self(Arc::new(Inner {
            program,
            private_paths: [settings.private_paths.clone(), vec![data_dir.to_owned()]].concat(),
            confinement_problem: landlock::Rules::new().err().map(|error| error.to_string()),
            mark_file: state_dir.unwrap_or(data_dir).join(format!("high-water-mark-{installation}")),
            data_dir: data_dir.to_owned(),
            run: data_dir.join("run").join(installation.to_string()),
            vault: Vault { folder: data_dir.join("secrets"), installation: installation.to_string() },
            devices: devices::usable(settings.gpus, std::env::var("CUDA_VISIBLE_DEVICES").ok())?,
            capacity: watch::Sender::new(Some(Capacity::of([machine]))),
            assigned: Mutex::default(),
            alive: Mutex::default(),
            news: News::default(),
            output: Bells::default(),
            closed: CancellationToken::new().drop_guard(),
        }));
        std::fs::create_dir_all(&launcher.0.run)?;
        for entry in std::fs::read_dir(&launcher.0.run)? {
            let Some(replica) = Handle::from_object_name("", &entry?.file_name().to_string_lossy()) else { continue };
            let devices = launcher.folder(&replica).definition().map(|definition| definition.devices());
            lock(&launcher.0.assigned).insert(replica.clone(), devices.unwrap_or_default());
            launcher.attach(&replica)?;
            launcher.0.news.tell(replica);
        }
        Ok(launcher)
    }

    fn folder(&self, replica: &Handle) -> Folder {
        Folder(self.0.run.join(replica.object_name()))
    }

    fn is_alive(&self, replica: &Handle) -> bool {
        lock(&self.0.alive).contains(replica)
    }

    /// Passes a living keeper's rings on, until it is gone.
    fn attach(&self, replica: &Handle) -> io::Result<()> {
        let Some(mut bell) = self.folder(replica).listen()? else { return Ok(()) };
        lock(&self.0.alive).insert(replica.clone());
        // Weakly held: a launcher that was dropped must not take rings from its successor.
        let (launcher, replica, closed) = (Arc::downgrade(&self.0), replica.clone(), self.0.closed.token().clone());
        tokio::spawn(closed.run_until_cancelled_owned(async move {
            let mut rings = [0; 4096];
            loop {
                let count = bell.read(&mut rings).await.unwrap_or(0);
                let Some(launcher) = launcher.upgrade() else { return };
                if count == 0 {
                    lock(&launcher.alive).remove(&replica);
                }
                launcher.output.ring(&replica);
                if count == 0 || rings[..count].contains(&STATUS_CHANGED) {
                    launcher.news.tell(replica.clone());
                }
                if count == 0 {
                    return;
                }
            }
        }));
        Ok(())
    }

    fn launch(&self, replica: &Handle, mut definition: Definition) -> io::Result<()> {
        let folder = self.folder(replica);
        if self.is_alive(replica) || folder.status()?.is_some() {
            return Ok(());
        }
        definition.set_devices(&self.assign(replica, definition.gpus)?);
        let mut keeper = keeper::spawn(&self.0.program, &folder, &definition)?;
        tokio::spawn(async move { keeper.wait().await });
        self.attach(replica)?;
        self.0.news.tell(replica.clone());
        Ok(())
    }

    fn clear(&self, replica: &Handle, force: bool) -> io::Result<bool> {
        let folder = self.folder(replica);
        let alive = self.is_alive(replica);
        if alive && !force {
            return folder.ask_to_stop().map(|()| false);
        }
        match folder.status()? {
            Some(Status::Running { group, .. }) => processes::kill_orphans(Some(Pid::from_raw(group)), replica.attempt),
            Some(Status::Starting) => processes::kill_orphans(None, replica.attempt),
            // The keeper knows nothing of commands that the server ran beside the program.
            _ if folder.was_entered() => processes::kill_orphans(None, replica.attempt),
            _ => {}
        }
        if let Some(confinement) = folder.definition().ok().and_then(|definition| definition.confinement) {
            // What a task has made impossible to remove must not keep it from ending.
            let _ = remove_tree(&confinement.temporary_folder);
        }
        remove_tree(&folder.0)?;
        lock(&self.0.assigned).remove(replica);
        // A keeper that is stuck would otherwise be waited for.
        lock(&self.0.alive).remove(replica);
        self.0.output.ring(replica);
        Ok(true)
    }

    async fn blocking<T: Send + 'static>(
        &self,
        replica: &Handle,
        work: impl FnOnce(&Self, &Handle) -> io::Result<T> + Send + 'static,
    ) -> Result<T, LaunchError> {
        let (launcher, replica) = (self.clone(), replica.clone());
        Ok(tokio::task::spawn_blocking(move || work(&launcher, &replica)).await.map_err(io::Error::from)??)
    }
}

#[async_trait]
impl Launcher for Local {
    fn name(&self) -> &'static str {
        NAME
    }

    fn capacity(&self) -> watch::Receiver<Option<Capacity>> {
        self.0.capacity.subscribe()
    }

    fn news(&self) -> &News {
        &self.0.news
    }

    fn check(&self, supplies: &Supplies) -> Result<(), String> {
        if let Some(problem) = self.0.confinement_problem.as_ref().filter(|_| supplies.needs_confinement) {
            return Err(format!(
                "only cluster admins can run tasks on this machine, since it cannot confine other users' tasks: {problem}"
            ));
        }
        supplies::check(supplies)
    }

    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError> {
        let json = folder::unless_missing(tokio::fs::read(&self.0.mark_file).await)?;
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError> {
        let file = self.0.mark_file.clone();
        let save = move || private_file::replace(&file, serde_json::json!(mark).to_string());
        Ok(tokio::task::spawn_blocking(save).await.map_err(io::Error::from)??)
    }

    async fn keep_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError> {
        let (vault, user, name, value) =
            (self.0.vault.clone(), user.to_owned(), name.to_owned(), value.map(str::to_owned));
        let keep = move || vault.keep(&user, &name, value.as_deref());
        Ok(tokio::task::spawn_blocking(keep).await.map_err(io::Error::from)??)
    }

    fn locate(&self, task: TaskId, spec: &TaskSpec, supplies: &Supplies, path: &str) -> Option<Located> {
        let place =
            supplies::find(&supplies::mappings(supplies), &definition::own_folder(&self.0.data_dir, task), spec, path);
        // A spec that was written for pods must not make these at this machine's root.
        let is_this_machines = |path: &String| {
            [JOB_DIR, WORK_DIR].iter().all(|folder| within(path, folder).is_none() || Path::new(folder).exists())
        };
        let told = place.map(|place| place.path).or_else(|| Some(spec.resolve(path)).filter(is_this_machines))?;
        // A program that asks where it is gets no symlinks.
        let real = Path::new(&told).canonicalize().map_or(told.clone(), |real| real.to_string_lossy().into_owned());
        Some(Located { told, real })
    }

    fn peers(&self, plan: &Plan) -> Vec<Peer> {
        definition::peers(plan)
    }

    async fn want(&self, replica: &Handle) -> Result<Option<Want>, LaunchError> {
        let status = self.blocking(replica, |launcher, replica| launcher.folder(replica).status()).await?;
        Ok(matches!(status, Some(Status::AwaitingCode)).then_some(Want::Code))
    }

    async fn deliver(&self, replica: &Handle, _: Want, size: u64, bytes: Inflows) -> Result<(), LaunchError> {
        Ok(code::receive(&self.folder(replica), size, bytes).await?)
    }

    fn define(&self, plan: &Plan) -> Definitions {
        definition::define(plan, &self.0.data_dir, &self.0.vault, &self.0.private_paths)
    }

    /// A folder that is gone was moved here, or took its replicas with it.
    fn cannot_adopt(&self, definition: &str) -> Option<String> {
        let Definition { data_dir, .. } = super::read_definition(definition).ok()?;
        let theirs = Path::new(&data_dir).join("run").join(self.0.run.file_name()?).canonicalize().ok()?;
        (theirs != self.0.run.canonicalize().ok()?).then(|| format!("--data-dir {data_dir}"))
    }

    async fn start(&self, replica: &Handle, definition: &str, given: &Given) -> Result<(), LaunchError> {
        let mut definition: Definition = super::read_definition(definition)?;
        definition.add(given);
        self.blocking(replica, move |launcher, replica| launcher.launch(replica, definition)).await
    }

    async fn observe(&self, replica: &Handle, _: Look) -> Result<Option<Sighting>, LaunchError> {
        self.blocking(replica, Self::sight).await
    }

    async fn stop(&self, replica: &Handle) -> Result<(), LaunchError> {
        Ok(self.folder(replica).ask_to_stop()?)
    }

    async fn remove(&self, replica: &Handle, force: bool) -> Result<bool, LaunchError> {
        self.blocking(replica, move |launcher, replica| launcher.clear(replica, force)).await
    }

    fn output(&self, replica: &Handle, position: &[u8]) -> BoxStream<'static, Output> {
        let (launcher, handle) = (self.clone(), replica.clone());
        let bell = self.0.output.listen(replica.clone());
        Box::pin(output::follow(self.folder(replica), position.into(), bell, move || launcher.is_alive(&handle)))
    }

    async fn open(
        &self,
        replica: &Handle,
        target: Target,
        privilege: Privilege,
        inflows: Inflows,
    ) -> Result<Outflows, LaunchError> {
        match target {
            Target::Port(port) => Ok(session::carry(session::connect(port).await?, inflows)),
            Target::Command { argv, terminal } => {
                let definition = self.blocking(replica, |launcher, replica| launcher.folder(replica).enter()).await?;
                session::run(&definition, privilege, &argv, terminal, inflows)
            }
        }
    }

    async fn connect(&self, _replica: &Handle, port: u16) -> Result<Box<dyn Socket>, LaunchError> {
        Ok(Box::new(session::connect(port).await?))
    }

    async fn output_stored(&self, replica: &Handle, position: &[u8]) {
        output::discard_before(&self.folder(replica), position.into()).await;
    }

    async fn examine(&self, directory: &Directory) -> Vec<Check> {
        supplies::examine(directory)
    }

    async fn inventory(&self, _: &[&str]) -> Result<HashSet<Handle>, LaunchError> {
        let names = std::fs::read_dir(&self.0.run)?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| Handle::from_object_name("", name.to_str()?)).collect())
    }

    async fn forget(&self, task: TaskId) -> Result<(), LaunchError> {
        let folder = definition::own_folder(&self.0.data_dir, task);
        Ok(tokio::task::spawn_blocking(move || remove_tree(&folder)).await.map_err(io::Error::from)??)
    }
}

/// Asks every keeper in `data_dir` to stop its job, for when no server will come back to that folder.
pub fn stop_all(data_dir: &Path) {
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    for folder in entries(data_dir.join("run")).flat_map(entries) {
        let _ = Folder(folder).ask_to_stop();
    }
}

impl From<io::Error> for LaunchError {
    fn from(error: io::Error) -> Self {
        Self::Transient(error.to_string())
    }
}

fn remove_tree(folder: &Path) -> io::Result<()> {
    folder::unless_missing(std::fs::remove_dir_all(folder)).map(drop)
}
