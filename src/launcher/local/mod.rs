//! Runs replicas as processes on the server's own machine.
//!
//! Each replica has a supervisor process, which outlives the server, and a folder through which the supervisor and the
//! server communicate. This file holds the launcher's state and the short implementations of its traits. `replicas`
//! starts, observes and removes supervisors, and `session` runs commands beside a replica's program.

mod confinement;
mod definition;
mod folders_and_secrets;
mod gpu_usage;
mod gpus;
mod inputs;
#[cfg_attr(not(target_os = "linux"), path = "no_landlock.rs")]
mod landlock;
mod missing_file;
mod observation;
mod ports;
mod replica_folder;
mod replicas;
mod session;
pub mod supervisor;

use std::{
    collections::{HashMap, HashSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use uuid::Uuid;

use self::{
    definition::ProcessDefinition, folders_and_secrets::PersonalSecretFiles, missing_file::none_if_not_found,
    replica_folder::ReplicaFolder,
};
use super::{
    CapacitySource, InstallationState, LaunchError, Launcher, LauncherNotifications, ReplicaDefiner,
    ReplicaDefinitions, ReplicaHandle, ReplicaLogs, ReplicaOutput, StorageAndSecrets,
};
use crate::{
    domain::{
        Error,
        base::{
            amount::ResourceAmount,
            high_water_mark::HighWaterMark,
            id::TaskId,
            path::{JOB_DIR, ResolvedTaskPath, WORK_DIR, strip_folder_prefix},
            yaml,
        },
        cluster::node::{ClusterCapacity, ClusterNode},
        spec::ParsedSpec,
        tenancy::{directory::Directory, task_inputs::TaskInputs},
    },
    notify::Notifier,
    plan::{AttemptPlan, PeerAddress},
    private_file,
    proto::{Check, MeasuredUsage, TaskSpec},
};

/// This launcher's name, as `--launcher` takes it.
pub const LAUNCHER_NAME: &str = "local";
/// The name of the only node, which is this machine.
const NODE_NAME: &str = "localhost";

/// Whether the program of the replica with this stored definition runs confined, that is, in a sandbox that limits the
/// paths that it may use.
pub fn is_confined(definition: &str) -> bool {
    super::parse_definition(definition)
        .is_ok_and(|definition: ProcessDefinition| definition.program_confinement().is_some())
}

/// The `local` section of the server's configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LocalSettings {
    /// How many of the machine's GPUs tasks may use.
    #[serde(deserialize_with = "yaml::count")]
    pub gpus: u16,
    /// How many replicas may run at once.
    #[serde(deserialize_with = "yaml::positive")]
    pub max_replicas: u64,
    /// The folder for the high-water mark, the file by which the server detects that its database was restored from a
    /// backup. A restore replaces the data folder, so this folder should be elsewhere.
    #[serde(skip)]
    pub state_dir: Option<PathBuf>,
    /// The paths that a confined task must not read, in addition to the data folder.
    #[serde(skip)]
    pub private_paths: Vec<PathBuf>,
}

impl Default for LocalSettings {
    fn default() -> Self {
        Self { gpus: 0, max_replicas: 256, state_dir: None, private_paths: Vec::new() }
    }
}

/// The launcher that runs each replica as a local process. Clones share their state.
#[derive(Clone)]
pub struct LocalLauncher(Arc<LocalLauncherState>);

/// The state that the clones of a `LocalLauncher` share.
struct LocalLauncherState {
    /// The server's own executable, which also serves as the supervisor.
    supervisor_program: PathBuf,
    data_dir: PathBuf,
    /// The folder that holds one folder for each replica. It is named after the installation, which is the id of the
    /// server's database.
    run_dir: PathBuf,
    secret_files: PersonalSecretFiles,
    /// The paths that a confined task must not read, including the data folder.
    private_paths: Vec<PathBuf>,
    /// Why this machine cannot confine a process, if it cannot.
    confinement_problem: Option<String>,
    high_water_mark_file: PathBuf,
    /// The GPUs to hand out, as CUDA names them.
    gpu_devices: Vec<String>,
    capacity: watch::Sender<Option<ClusterCapacity>>,
    /// The GPUs of each replica. They stay assigned until the replica's folder is removed.
    assigned_gpus: Mutex<HashMap<ReplicaHandle, Vec<String>>>,
    /// The replicas whose supervisor is alive.
    supervised_replicas: Mutex<HashSet<ReplicaHandle>>,
    notifications: LauncherNotifications,
    /// Wakes a replica's log stream when there may be more output, or when the supervisor is gone.
    output_notifier: Notifier<ReplicaHandle>,
    /// Ends the Tokio tasks that watch supervisors when the launcher is dropped.
    cancel_on_drop: DropGuard,
}

impl LocalLauncher {
    /// Creates the launcher, and adopts whatever replicas an earlier server of this installation left in `data_dir`.
    /// `supervisor_program` is the server's own executable.
    pub fn open(
        settings: &LocalSettings,
        data_dir: &Path,
        installation: Uuid,
        supervisor_program: PathBuf,
    ) -> io::Result<Self> {
        let gpus = u64::from(settings.gpus);
        let allocatable = ResourceAmount { gpus, replicas: settings.max_replicas, ..ResourceAmount::UNLIMITED };
        let machine = ClusterNode { name: NODE_NAME.into(), allocatable, is_ready: true, ..ClusterNode::default() };
        let state_dir = settings.state_dir.as_deref().filter(|folder| private_file::make_folder(folder).is_ok());

        let launcher = Self(Arc::new(LocalLauncherState {
            supervisor_program,
            private_paths: [settings.private_paths.clone(), vec![data_dir.to_owned()]].concat(),
            confinement_problem: landlock::Rules::new().err().map(|error| error.to_string()),
            high_water_mark_file: state_dir.unwrap_or(data_dir).join(format!("high-water-mark-{installation}")),
            data_dir: data_dir.to_owned(),
            run_dir: data_dir.join("run").join(installation.to_string()),
            secret_files: PersonalSecretFiles {
                folder: data_dir.join("secrets"),
                installation: installation.to_string(),
            },
            gpu_devices: gpus::usable_gpus(settings.gpus, std::env::var("CUDA_VISIBLE_DEVICES").ok())?,
            capacity: watch::Sender::new(Some(ClusterCapacity::from_nodes([machine]))),
            assigned_gpus: Mutex::default(),
            supervised_replicas: Mutex::default(),
            notifications: LauncherNotifications::default(),
            output_notifier: Notifier::default(),
            cancel_on_drop: CancellationToken::new().drop_guard(),
        }));

        std::fs::create_dir_all(&launcher.0.run_dir)?;
        for entry in std::fs::read_dir(&launcher.0.run_dir)? {
            let Some(replica) = ReplicaHandle::from_object_name("", &entry?.file_name().to_string_lossy()) else {
                continue;
            };
            let devices =
                launcher.replica_folder(&replica).read_definition().map(|definition| definition.gpu_devices());
            launcher.0.assigned_gpus.lock().insert(replica.clone(), devices.unwrap_or_default());
            launcher.watch_supervisor(&replica)?;
            launcher.0.notifications.notify_replica_changed(replica);
        }
        Ok(launcher)
    }

    fn replica_folder(&self, replica: &ReplicaHandle) -> ReplicaFolder {
        ReplicaFolder(self.0.run_dir.join(replica.object_name()))
    }

    fn is_supervisor_alive(&self, replica: &ReplicaHandle) -> bool {
        self.0.supervised_replicas.lock().contains(replica)
    }

    /// Runs `work`, which may block on the file system, on a thread that is meant for blocking.
    async fn run_blocking<T: Send + 'static>(
        &self,
        replica: &ReplicaHandle,
        work: impl FnOnce(&Self, &ReplicaHandle) -> io::Result<T> + Send + 'static,
    ) -> Result<T, LaunchError> {
        let launcher = self.clone();
        let replica = replica.clone();
        Ok(tokio::task::spawn_blocking(move || work(&launcher, &replica)).await.map_err(io::Error::from)??)
    }
}

impl Launcher for LocalLauncher {
    fn name(&self) -> &'static str {
        LAUNCHER_NAME
    }
}

#[async_trait]
impl CapacitySource for LocalLauncher {
    fn capacity(&self) -> watch::Receiver<Option<ClusterCapacity>> {
        self.0.capacity.subscribe()
    }

    async fn measure_usage(&self) -> HashMap<ReplicaHandle, MeasuredUsage> {
        let launcher = self.clone();
        tokio::task::spawn_blocking(move || launcher.measure_gpus()).await.unwrap_or_default()
    }
}

#[async_trait]
impl InstallationState for LocalLauncher {
    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError> {
        let json = none_if_not_found(tokio::fs::read(&self.0.high_water_mark_file).await)?;
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError> {
        let file = self.0.high_water_mark_file.clone();
        let save = move || private_file::replace(&file, serde_json::json!(mark).to_string());
        Ok(tokio::task::spawn_blocking(save).await.map_err(io::Error::from)??)
    }

    async fn run_diagnostic_checks(&self, directory: &Directory) -> Vec<Check> {
        folders_and_secrets::check_storages(directory)
    }
}

#[async_trait]
impl StorageAndSecrets for LocalLauncher {
    fn locate_path(&self, task: TaskId, spec: &TaskSpec, inputs: &TaskInputs, path: &str) -> Option<ResolvedTaskPath> {
        let mappings = folders_and_secrets::mount_mappings(inputs);
        let task_folder = folders_and_secrets::task_folder(&self.0.data_dir, task);
        // A spec that was written for pods must not create `/job` and `/work` at the root of this machine.
        let is_usable_on_host = |path: &String| {
            [JOB_DIR, WORK_DIR]
                .iter()
                .all(|folder| strip_folder_prefix(path, folder).is_none() || Path::new(folder).exists())
        };
        let task_path = match folders_and_secrets::locate_on_mounts_or_task_folder(&mappings, &task_folder, spec, path)
        {
            Some(folder) => folder.path,
            None => Some(spec.resolve_in_working_dir(path)).filter(is_usable_on_host)?,
        };

        // A program that asks for its working directory gets a path with no symlinks in it.
        let real_path =
            Path::new(&task_path).canonicalize().map_or(task_path.clone(), |real| real.to_string_lossy().into_owned());
        Some(ResolvedTaskPath { task_path, real_path })
    }

    async fn remove_task_data(&self, task: TaskId) -> Result<(), LaunchError> {
        let folder = folders_and_secrets::task_folder(&self.0.data_dir, task);
        Ok(tokio::task::spawn_blocking(move || remove_tree(&folder)).await.map_err(io::Error::from)??)
    }

    async fn set_personal_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError> {
        let secret_files = self.0.secret_files.clone();
        let user = user.to_owned();
        let name = name.to_owned();
        let value = value.map(str::to_owned);
        let save = move || secret_files.set_secret(&user, &name, value.as_deref());
        Ok(tokio::task::spawn_blocking(save).await.map_err(io::Error::from)??)
    }
}

impl ReplicaDefiner for LocalLauncher {
    fn check_task_inputs(&self, inputs: &TaskInputs) -> Result<(), String> {
        if inputs.needs_confinement
            && let Some(problem) = &self.0.confinement_problem
        {
            return Err(format!(
                "only cluster admins can run tasks on this machine, since it cannot confine other users' tasks: \
                 {problem}"
            ));
        }
        folders_and_secrets::check_inputs_supported(inputs)
    }

    fn check_spec(&self, spec: &ParsedSpec) -> Result<(), Error> {
        let requested = spec.requested();
        if spec.message().mpi.is_some() && requested.replicas > 1 && requested.gpus > 0 {
            let problem = "on one machine the first replica runs all MPI processes, and sees only its own GPUs; write \
                           `nodes: 1`, and give that replica all the GPUs";
            return Err(Error::invalid("mpi.nodes", problem));
        }
        if spec.message().ray.is_some() && requested.replicas > 1 {
            let problem = "several Ray nodes on one machine compete for the same sockets; write `workers: 0`, and give \
                           the head all the resources";
            return Err(Error::invalid("ray.workers", problem));
        }
        Ok(())
    }

    fn peer_addresses(&self, plan: &AttemptPlan) -> Vec<PeerAddress> {
        definition::claim_peer_addresses(plan)
    }

    fn define_replicas(&self, plan: &AttemptPlan) -> ReplicaDefinitions {
        let inputs_path_of = |replica: &ReplicaHandle| self.replica_folder(replica).inputs_path();
        definition::define_processes(
            plan,
            &self.0.data_dir,
            inputs_path_of,
            &self.0.secret_files,
            &self.0.private_paths,
        )
    }
}

#[async_trait]
impl ReplicaLogs for LocalLauncher {
    fn stream_output(&self, replica: &ReplicaHandle, position: &[u8]) -> BoxStream<'static, ReplicaOutput> {
        let launcher = self.clone();
        let handle = replica.clone();
        let is_supervisor_alive = move || launcher.is_supervisor_alive(&handle);
        let output_changed = self.0.output_notifier.subscribe(replica.clone());
        let folder = self.replica_folder(replica);
        Box::pin(supervisor::output::follow_output(folder, position.into(), output_changed, is_supervisor_alive))
    }

    async fn acknowledge_stored_output(&self, replica: &ReplicaHandle, position: &[u8]) {
        supervisor::output::remove_segments_before(&self.replica_folder(replica), position.into()).await;
    }
}

/// Asks every supervisor in `data_dir` to stop its program. Call it when no server will use that data folder again.
pub fn stop_all_replicas(data_dir: &Path) {
    let entries = |folder: PathBuf| std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    for folder in entries(data_dir.join("run")).flat_map(entries) {
        let _ = ReplicaFolder(folder).request_stop();
    }
}

impl From<io::Error> for LaunchError {
    fn from(error: io::Error) -> Self {
        Self::Transient(error.to_string())
    }
}

/// Removes `folder` and everything in it, including folders without write permission. A missing folder is no error.
fn remove_tree(folder: &Path) -> io::Result<()> {
    match none_if_not_found(std::fs::remove_dir_all(folder)) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            std::process::Command::new("chmod").args(["-R", "u+rwX"]).arg(folder).output()?;
            std::fs::remove_dir_all(folder)
        }
        outcome => outcome.map(drop),
    }
}
