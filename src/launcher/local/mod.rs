//! Runs replicas as processes of this machine. Each has a keeper process that outlives the server, and a folder
//! through which the two talk.

mod confinement;
mod definition;
mod folders_and_secrets;
mod gpus;
#[cfg_attr(not(target_os = "linux"), path = "no_landlock.rs")]
mod landlock;
mod observation;
mod ports;
mod replica_folder;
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
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::{io::AsyncReadExt, sync::watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use uuid::Uuid;

use self::{
    definition::ProcessDefinition,
    folders_and_secrets::PersonalSecretFiles,
    replica_folder::{ReplicaFolder, STATUS_CHANGED, SupervisorStatus},
};
use super::{
    AwaitedDelivery, LaunchError, Launcher, LauncherNotifications, ObserveOptions, ReplicaDefinitions, ReplicaHandle,
    ReplicaOutput, StartParameters,
    session::{PortConnection, SessionInputStream, SessionOutputStream, SessionPrivilege, SessionTarget},
};
use crate::{
    domain::{
        base::{
            amount::ResourceAmount,
            high_water_mark::HighWaterMark,
            id::TaskId,
            path::{JOB_DIR, ResolvedTaskPath, WORK_DIR, strip_folder_prefix},
            yaml,
        },
        cluster::node::{ClusterCapacity, ClusterNode},
        lifecycle::ReplicaObservation,
        submit::task_inputs::TaskInputs,
        tenancy::directory::Directory,
    },
    notify::Notifier,
    plan::{AttemptPlan, PeerAddress},
    private_file,
    proto::{Check, TaskSpec},
};

pub const LAUNCHER_NAME: &str = "local";
const NODE_NAME: &str = "localhost";

/// Whether the program of the replica with this stored definition runs confined.
pub fn is_confined(definition: &str) -> bool {
    super::parse_definition(definition)
        .is_ok_and(|definition: ProcessDefinition| definition.program_confinement().is_some())
}

/// The `local` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LocalSettings {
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

impl Default for LocalSettings {
    fn default() -> Self {
        Self { gpus: 0, max_replicas: 256, state_dir: None, private_paths: Vec::new() }
    }
}

#[derive(Clone)]
pub struct LocalLauncher(Arc<LocalLauncherState>);

struct LocalLauncherState {
    /// Our own program, which is also the keeper.
    supervisor_program: PathBuf,
    data_dir: PathBuf,
    run_dir: PathBuf,
    secret_files: PersonalSecretFiles,
    private_paths: Vec<PathBuf>,
    /// Why this machine cannot confine a process, if it cannot.
    confinement_problem: Option<String>,
    high_water_mark_file: PathBuf,
    /// The GPUs to hand out, as CUDA names them.
    gpu_devices: Vec<String>,
    capacity: watch::Sender<Option<ClusterCapacity>>,
    /// The devices of every replica that has a folder.
    assigned_gpus: Mutex<HashMap<ReplicaHandle, Vec<String>>>,
    /// The replicas whose keeper lives.
    supervised_replicas: Mutex<HashSet<ReplicaHandle>>,
    notifications: LauncherNotifications,
    output_notifier: Notifier<ReplicaHandle>,
    cancel_on_drop: DropGuard,
}

impl LocalLauncher {
    /// Adopts whatever an earlier server of this installation left in `data_dir`.
    pub fn open(settings: &LocalSettings, data_dir: &Path, installation: Uuid, program: PathBuf) -> io::Result<Self> {
        let gpus = u64::from(settings.gpus);
        let offer = ResourceAmount { gpus, replicas: settings.max_replicas, ..ResourceAmount::UNLIMITED };
        let machine =
            ClusterNode { name: NODE_NAME.into(), allocatable: offer, is_ready: true, ..ClusterNode::default() };
        let state_dir = settings.state_dir.as_deref().filter(|folder| private_file::make_folder(folder).is_ok());
        let launcher = Self(Arc::new(LocalLauncherState {
            supervisor_program: program,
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

    /// Passes a living keeper's rings on, until it is gone.
    fn watch_supervisor(&self, replica: &ReplicaHandle) -> io::Result<()> {
        let Some(mut bell) = self.replica_folder(replica).open_notification_pipe()? else { return Ok(()) };
        self.0.supervised_replicas.lock().insert(replica.clone());
        // Weakly held: a launcher that was dropped must not take rings from its successor.
        let (launcher, replica, closed) =
            (Arc::downgrade(&self.0), replica.clone(), self.0.cancel_on_drop.token().clone());
        tokio::spawn(closed.run_until_cancelled_owned(async move {
            let mut rings = [0; 4096];
            loop {
                let count = bell.read(&mut rings).await.unwrap_or(0);
                let Some(launcher) = launcher.upgrade() else { return };
                if count == 0 {
                    launcher.supervised_replicas.lock().remove(&replica);
                }
                launcher.output_notifier.notify(&replica);
                if count == 0 || rings[..count].contains(&STATUS_CHANGED) {
                    launcher.notifications.notify_replica_changed(replica.clone());
                }
                if count == 0 {
                    return;
                }
            }
        }));
        Ok(())
    }

    fn start_or_adopt_supervisor(&self, replica: &ReplicaHandle, mut definition: ProcessDefinition) -> io::Result<()> {
        let folder = self.replica_folder(replica);
        if self.is_supervisor_alive(replica) || folder.read_status()?.is_some() {
            return Ok(());
        }
        definition.set_gpu_devices(&self.assign_gpus(replica, definition.gpus)?);
        let mut keeper = supervisor::spawn_supervisor(&self.0.supervisor_program, &folder, &definition)?;
        tokio::spawn(async move { keeper.wait().await });
        self.watch_supervisor(replica)?;
        self.0.notifications.notify_replica_changed(replica.clone());
        Ok(())
    }

    fn clean_up_replica(&self, replica: &ReplicaHandle, force: bool) -> io::Result<bool> {
        let folder = self.replica_folder(replica);
        let alive = self.is_supervisor_alive(replica);
        if alive && !force {
            return folder.request_stop().map(|()| false);
        }
        match folder.read_status()? {
            Some(SupervisorStatus::Running { group, .. }) => {
                supervisor::processes::kill_orphaned_processes(Some(Pid::from_raw(group)), replica.attempt)
            }
            Some(SupervisorStatus::Starting) => supervisor::processes::kill_orphaned_processes(None, replica.attempt),
            // The keeper knows nothing of commands that the server ran beside the program.
            _ if folder.has_had_session() => supervisor::processes::kill_orphaned_processes(None, replica.attempt),
            _ => {}
        }
        if let Some(confinement) = folder.read_definition().ok().and_then(|definition| definition.confinement) {
            // What a task has made impossible to remove must not keep it from ending.
            let _ = remove_tree(&confinement.temporary_folder);
        }
        remove_tree(&folder.0)?;
        self.0.assigned_gpus.lock().remove(replica);
        // A keeper that is stuck would otherwise be waited for.
        self.0.supervised_replicas.lock().remove(replica);
        self.0.output_notifier.notify(replica);
        Ok(true)
    }

    async fn run_blocking<T: Send + 'static>(
        &self,
        replica: &ReplicaHandle,
        work: impl FnOnce(&Self, &ReplicaHandle) -> io::Result<T> + Send + 'static,
    ) -> Result<T, LaunchError> {
        let (launcher, replica) = (self.clone(), replica.clone());
        Ok(tokio::task::spawn_blocking(move || work(&launcher, &replica)).await.map_err(io::Error::from)??)
    }
}

#[async_trait]
impl Launcher for LocalLauncher {
    fn name(&self) -> &'static str {
        LAUNCHER_NAME
    }

    fn capacity(&self) -> watch::Receiver<Option<ClusterCapacity>> {
        self.0.capacity.subscribe()
    }

    fn notifications(&self) -> &LauncherNotifications {
        &self.0.notifications
    }

    fn check_task_inputs(&self, supplies: &TaskInputs) -> Result<(), String> {
        if let Some(problem) = self.0.confinement_problem.as_ref().filter(|_| supplies.needs_confinement) {
            return Err(format!(
                "only cluster admins can run tasks on this machine, since it cannot confine other users' tasks: {problem}"
            ));
        }
        folders_and_secrets::check_inputs_supported(supplies)
    }

    async fn load_high_water_mark(&self) -> Result<HighWaterMark, LaunchError> {
        let json = replica_folder::none_if_not_found(tokio::fs::read(&self.0.high_water_mark_file).await)?;
        Ok(json.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    async fn save_high_water_mark(&self, mark: HighWaterMark) -> Result<(), LaunchError> {
        let file = self.0.high_water_mark_file.clone();
        let save = move || private_file::replace(&file, serde_json::json!(mark).to_string());
        Ok(tokio::task::spawn_blocking(save).await.map_err(io::Error::from)??)
    }

    async fn set_personal_secret(&self, user: &str, name: &str, value: Option<&str>) -> Result<(), LaunchError> {
        let (vault, user, name, value) =
            (self.0.secret_files.clone(), user.to_owned(), name.to_owned(), value.map(str::to_owned));
        let keep = move || vault.set_secret(&user, &name, value.as_deref());
        Ok(tokio::task::spawn_blocking(keep).await.map_err(io::Error::from)??)
    }

    fn locate_path(
        &self,
        task: TaskId,
        spec: &TaskSpec,
        supplies: &TaskInputs,
        path: &str,
    ) -> Option<ResolvedTaskPath> {
        let place = folders_and_secrets::locate_on_mounts_or_task_folder(
            &folders_and_secrets::mount_mappings(supplies),
            &definition::task_folder(&self.0.data_dir, task),
            spec,
            path,
        );
        // A spec that was written for pods must not make these at this machine's root.
        let is_this_machines = |path: &String| {
            [JOB_DIR, WORK_DIR]
                .iter()
                .all(|folder| strip_folder_prefix(path, folder).is_none() || Path::new(folder).exists())
        };
        let told = place
            .map(|place| place.path)
            .or_else(|| Some(spec.resolve_in_working_dir(path)).filter(is_this_machines))?;
        // A program that asks where it is gets no symlinks.
        let real = Path::new(&told).canonicalize().map_or(told.clone(), |real| real.to_string_lossy().into_owned());
        Some(ResolvedTaskPath { task_path: told, real_path: real })
    }

    fn peer_addresses(&self, plan: &AttemptPlan) -> Vec<PeerAddress> {
        definition::claim_peer_addresses(plan)
    }

    async fn awaited_delivery(&self, replica: &ReplicaHandle) -> Result<Option<AwaitedDelivery>, LaunchError> {
        let status =
            self.run_blocking(replica, |launcher, replica| launcher.replica_folder(replica).read_status()).await?;
        Ok(matches!(status, Some(SupervisorStatus::AwaitingCode)).then_some(AwaitedDelivery::Code))
    }

    async fn deliver_to_replica(
        &self,
        replica: &ReplicaHandle,
        _: AwaitedDelivery,
        size: u64,
        bytes: SessionInputStream,
    ) -> Result<(), LaunchError> {
        Ok(supervisor::code_archive::receive_archive(&self.replica_folder(replica), size, bytes).await?)
    }

    fn define_replicas(&self, plan: &AttemptPlan) -> ReplicaDefinitions {
        definition::define_processes(plan, &self.0.data_dir, &self.0.secret_files, &self.0.private_paths)
    }

    /// A folder that is gone was moved here, or took its replicas with it.
    fn flag_needed_to_adopt(&self, definition: &str) -> Option<String> {
        let ProcessDefinition { data_dir, .. } = super::parse_definition(definition).ok()?;
        let theirs = Path::new(&data_dir).join("run").join(self.0.run_dir.file_name()?).canonicalize().ok()?;
        (theirs != self.0.run_dir.canonicalize().ok()?).then(|| format!("--data-dir {data_dir}"))
    }

    async fn start_replica(
        &self,
        replica: &ReplicaHandle,
        definition: &str,
        given: &StartParameters,
    ) -> Result<(), LaunchError> {
        let mut definition: ProcessDefinition = super::parse_definition(definition)?;
        definition.add_start_parameters(given);
        self.run_blocking(replica, move |launcher, replica| launcher.start_or_adopt_supervisor(replica, definition))
            .await
    }

    async fn observe_replica(
        &self,
        replica: &ReplicaHandle,
        _: ObserveOptions,
    ) -> Result<Option<ReplicaObservation>, LaunchError> {
        self.run_blocking(replica, Self::read_observation).await
    }

    async fn stop_replica(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        Ok(self.replica_folder(replica).request_stop()?)
    }

    async fn remove_replica(&self, replica: &ReplicaHandle, force: bool) -> Result<bool, LaunchError> {
        self.run_blocking(replica, move |launcher, replica| launcher.clean_up_replica(replica, force)).await
    }

    fn stream_output(&self, replica: &ReplicaHandle, position: &[u8]) -> BoxStream<'static, ReplicaOutput> {
        let (launcher, handle) = (self.clone(), replica.clone());
        let bell = self.0.output_notifier.subscribe(replica.clone());
        Box::pin(supervisor::output::follow_output(self.replica_folder(replica), position.into(), bell, move || {
            launcher.is_supervisor_alive(&handle)
        }))
    }

    async fn open_session(
        &self,
        replica: &ReplicaHandle,
        target: SessionTarget,
        privilege: SessionPrivilege,
        inflows: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        match target {
            SessionTarget::Port(port) => Ok(session::relay_socket(session::connect_to_localhost(port).await?, inflows)),
            SessionTarget::Command { argv, terminal } => {
                let definition = self
                    .run_blocking(replica, |launcher, replica| {
                        launcher.replica_folder(replica).mark_session_and_read_definition()
                    })
                    .await?;
                session::run_command(&definition, privilege, &argv, terminal, inflows)
            }
        }
    }

    async fn connect_to_port(
        &self,
        _replica: &ReplicaHandle,
        port: u16,
    ) -> Result<Box<dyn PortConnection>, LaunchError> {
        Ok(Box::new(session::connect_to_localhost(port).await?))
    }

    async fn acknowledge_stored_output(&self, replica: &ReplicaHandle, position: &[u8]) {
        supervisor::output::remove_segments_before(&self.replica_folder(replica), position.into()).await;
    }

    async fn run_diagnostic_checks(&self, directory: &Directory) -> Vec<Check> {
        folders_and_secrets::check_storages(directory)
    }

    async fn list_replicas(&self, _: &[&str]) -> Result<HashSet<ReplicaHandle>, LaunchError> {
        let names = std::fs::read_dir(&self.0.run_dir)?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| ReplicaHandle::from_object_name("", name.to_str()?)).collect())
    }

    async fn remove_task_data(&self, task: TaskId) -> Result<(), LaunchError> {
        let folder = definition::task_folder(&self.0.data_dir, task);
        Ok(tokio::task::spawn_blocking(move || remove_tree(&folder)).await.map_err(io::Error::from)??)
    }
}

/// Asks every keeper in `data_dir` to stop its job, for when no server will come back to that folder.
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

fn remove_tree(folder: &Path) -> io::Result<()> {
    replica_folder::none_if_not_found(std::fs::remove_dir_all(folder)).map(drop)
}
