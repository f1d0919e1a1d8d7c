//! From a plan to the processes that run it.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    confinement::{Confinement, installation_folders},
    folders_and_secrets::{
        HostFolder, MountMapping, PersonalSecretFiles, locate_on_mounts, locate_on_mounts_or_task_folder,
        mount_mappings,
    },
    ports::claim_free_ports,
};
use crate::{
    domain::{
        artifacts::{checkpoints, code::CODE_DIR_VARIABLE, log_folders::LOG_DIR_VARIABLE},
        base::id::TaskId,
        lifecycle::Cause,
        spec::replicas::PlacementSpec,
        submit::task_inputs::WORK_DIR_VARIABLE,
    },
    launcher::{ReplicaDefinitions, StartParameters},
    plan::{AttemptPlan, JUPYTER_TOKEN_VARIABLE, PeerAddress, ReplicaProgram},
    proto::TaskKind,
};

/// All that a task gets of the server's environment.
const INHERITED_VARIABLES: [&str; 8] = ["PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ"];
const CUDA_DEVICES_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessDefinition {
    pub command: Vec<String>,
    /// The path and the contents of a script that `command` reads from a file.
    pub script_file: Option<(String, String)>,
    pub env: BTreeMap<String, String>,
    pub working_dir: String,
    /// The folder is the task's own, rather than one that the spec names.
    pub create_working_dir: bool,
    /// To make or to check before it starts.
    pub places: Vec<HostFolder>,
    /// Where its uploaded code goes.
    pub code: Option<HostFolder>,
    /// Symlinks to make in `RUNS`, from their names to their targets.
    pub links: Option<BTreeMap<String, String>>,
    pub is_notebook: bool,
    /// Variables, and the names of the owner's secrets that they get.
    pub secrets: BTreeMap<String, String>,
    pub owner: String,
    pub vault: PersonalSecretFiles,
    pub gpus: usize,
    pub grace_millis: u64,
    /// The server's, which holds the replica's folder.
    pub data_dir: String,
    /// Absent in a definition that release 0.1.0 stored.
    pub confinement: Option<Confinement>,
}

impl ProcessDefinition {
    pub fn gpu_devices(&self) -> Vec<String> {
        self.env
            .get(CUDA_DEVICES_VARIABLE)
            .into_iter()
            .flat_map(|devices| devices.split_terminator(','))
            .map(str::to_owned)
            .collect()
    }

    /// What the replica's own program may reach, if that is confined.
    pub fn program_confinement(&self) -> Option<&Confinement> {
        self.confinement.as_ref().filter(|confinement| confinement.confines_program)
    }

    /// With the values of its secrets.
    pub fn env_with_secrets(&self) -> Result<BTreeMap<String, String>, Cause> {
        let mut env = self.env.clone();
        env.extend(self.vault.read_secrets(&self.owner, &self.secrets)?);
        env.insert("PWD".into(), self.working_dir.clone());
        Ok(env)
    }

    /// Only in the replica's folder, not in what is stored.
    pub fn add_start_parameters(&mut self, given: &StartParameters) {
        self.env.extend(self.is_notebook.then(|| (JUPYTER_TOKEN_VARIABLE.into(), given.notebook_token.clone())));
        self.env.extend(given.env.clone());
    }

    pub fn set_gpu_devices(&mut self, devices: &[String]) {
        self.env.insert(CUDA_DEVICES_VARIABLE.into(), devices.join(","));
    }
}

/// Where a task works unless its spec names a folder.
pub fn task_folder(data_dir: &Path, task: TaskId) -> PathBuf {
    data_dir.join("work").join(task.to_string())
}

pub fn claim_peer_addresses(plan: &AttemptPlan) -> Vec<PeerAddress> {
    claim_free_ports(plan)
        .take(plan.replicas.len())
        .map(|port| PeerAddress { host: Ipv4Addr::LOCALHOST.to_string(), port })
        .collect()
}

/// What a replica of `plan` may reach. Each call names a new temporary folder.
fn build_confinement(
    plan: &AttemptPlan,
    own_folder: &Path,
    mappings: &[MountMapping],
    private_paths: &[PathBuf],
) -> Confinement {
    let places =
        |read_only| mappings.iter().filter(move |it| it.is_read_only == read_only).map(|it| it.host_folder.clone());
    let search_paths = ["PATH", "LD_LIBRARY_PATH"].map(|name| std::env::var(name).unwrap_or_default()).join(":");
    Confinement {
        confines_program: plan.inputs.needs_confinement,
        own_folder: own_folder.to_owned(),
        temporary_folder: std::env::temp_dir().join(format!("yard-{}", uuid::Uuid::new_v4().simple())),
        writable: places(false).collect(),
        read_only: places(true).collect(),
        program_folders: installation_folders(&search_paths).collect(),
        private_paths: private_paths.to_vec(),
        server_home: std::env::home_dir(),
    }
}

/// The variables that keep a confined program out of the folders that it cannot use.
fn confined_variables(confinement: &Confinement, mappings: &[MountMapping]) -> Vec<(String, String)> {
    if !confinement.confines_program {
        return Vec::new();
    }
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let work_folder = mappings.iter().find(|mapping| mapping.variable == WORK_DIR_VARIABLE);
    let home = work_folder.map_or_else(|| text(&confinement.own_folder), |mapping| mapping.host_folder.path.clone());
    let closed_home = confinement.server_home.as_ref().filter(|home| home.parent().is_some());
    let search_path = std::env::var("PATH").unwrap_or_default();
    let usable =
        search_path.split(':').filter(|folder| closed_home.is_none_or(|home| !Path::new(folder).starts_with(home)));
    vec![
        ("HOME".into(), home),
        ("TMPDIR".into(), text(&confinement.temporary_folder)),
        ("PATH".into(), Vec::from_iter(usable).join(":")),
    ]
}

pub fn define_processes(
    plan: &AttemptPlan,
    data_dir: &Path,
    vault: &PersonalSecretFiles,
    private_paths: &[PathBuf],
) -> ReplicaDefinitions {
    let own_folder = task_folder(data_dir, plan.attempt.task);
    let spec = plan.spec.message();
    let inherited =
        INHERITED_VARIABLES.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    let mappings = mount_mappings(&plan.inputs);
    let folders = mappings.iter().map(|mapping| (mapping.variable.to_owned(), mapping.host_folder.path.clone()));
    let logs = plan.log_dir.as_ref().and_then(|folder| locate_on_mounts(&mappings, folder));
    let folders = folders.chain(logs.iter().map(|place| (LOG_DIR_VARIABLE.to_owned(), place.path.clone())));
    let is_board = plan.kind == TaskKind::Tensorboard;
    let links = plan
        .tensorboard_links
        .iter()
        .filter_map(|link| Some((link.name.clone(), locate_on_mounts(&mappings, &link.target)?.path)));

    let port =
        plan.kind.http_program().map_or(0, |service| claim_free_ports(plan).next().unwrap_or(service.default_port));
    let place = |folder: &String| locate_on_mounts_or_task_folder(&mappings, &own_folder, spec, folder);
    let (start, code) = (spec.working_dir.as_ref().and_then(place), plan.inputs.code_folder.as_ref().and_then(place));
    let saved =
        spec.checkpoint_folder().map(|folder| place(&folder).unwrap_or_else(|| HostFolder::unrestricted(&folder)));
    let research = [(CODE_DIR_VARIABLE, &code), (checkpoints::CHECKPOINT_DIR_VARIABLE, &saved)];
    let research =
        research.into_iter().filter_map(|(variable, place)| Some((variable.to_owned(), place.as_ref()?.path.clone())));
    let named = start.as_ref().map(|place| &place.path).or(spec.working_dir.as_ref());
    let secrets = plan
        .inputs
        .secrets
        .iter()
        .filter_map(|(variable, source)| Some((variable.clone(), source.personal_name()?.to_owned())));
    let replicas = plan.replicas.iter().map(|replica| {
        let script_file = own_folder.join(format!(".yard-script-{}", replica.name())).to_string_lossy().into_owned();
        let confinement = build_confinement(plan, &own_folder, &mappings, private_paths);
        let definition = ProcessDefinition {
            command: match &replica.program {
                ReplicaProgram::Command(command) => [command.clone(), plan.listening_flags(true, port)].concat(),
                ReplicaProgram::SleepUntilStopped => vec!["/bin/sleep".into(), i32::MAX.to_string()],
                ReplicaProgram::Script(script) => script.command(&script_file),
            },
            script_file: replica
                .program
                .script_file_contents()
                .map(|contents| (script_file.clone(), contents.to_owned())),
            env: inherited
                .clone()
                .chain(confined_variables(&confinement, &mappings))
                .chain(replica.env.clone())
                .chain(folders.clone())
                .chain(research.clone())
                .filter(|(name, _)| name != CUDA_DEVICES_VARIABLE)
                .collect(),
            working_dir: named.cloned().unwrap_or_else(|| own_folder.to_string_lossy().into_owned()),
            create_working_dir: spec.working_dir.is_none(),
            places: mappings
                .iter()
                .map(|mapping| mapping.host_folder.clone())
                .chain(start.clone())
                .chain(logs.clone())
                .chain(saved.clone())
                .collect(),
            code: code.clone(),
            links: is_board.then(|| links.clone().collect()),
            is_notebook: plan.kind == TaskKind::Notebook,
            secrets: secrets.clone().collect(),
            owner: plan.owner.name.clone(),
            vault: vault.clone(),
            gpus: replica.requirements.requested.gpus as usize,
            grace_millis: plan.spec.grace_period().as_millis() as u64,
            data_dir: data_dir.to_string_lossy().into_owned(),
            confinement: Some(confinement),
        };
        serde_json::json!(definition).to_string()
    });

    let any = |is_set: fn(&PlacementSpec) -> bool| {
        plan.spec.replicas().requirements_with_counts().any(|(seat, _)| is_set(&seat.placement))
    };
    let is_confined = plan.inputs.needs_confinement;
    let ignorable = [
        ("image", spec.image.is_some()),
        ("resources.cpu", any(|it| it.resources.cpu.is_some())),
        ("resources.cpu_limit", any(|it| it.resources.cpu_limit.is_some())),
        ("resources.memory", any(|it| it.resources.memory.is_some())),
        ("resources.gpu_type", any(|it| it.resources.gpu_type.is_some())),
        ("node_selector", any(|it| !it.node_selector.is_empty())),
        ("affinity", any(|it| it.affinity.is_some())),
        ("tolerations", any(|it| !it.tolerations.is_empty())),
        (
            "that a storage is read-only",
            !is_board && !is_confined && plan.inputs.volumes.iter().any(|volume| volume.read_only),
        ),
        ("a bucket's Secret", plan.inputs.volumes.iter().any(|volume| !volume.credentials_secret.is_empty())),
        ("the owner's uid and gid", plan.owner.uid.or(plan.owner.gid).is_some()),
        ("env.CUDA_VISIBLE_DEVICES", spec.env.contains_key(CUDA_DEVICES_VARIABLE)),
    ];
    let ignored: Vec<_> = ignorable.into_iter().filter_map(|(field, given)| given.then_some(field)).collect();
    let note = format!("The local launcher runs a plain process, and ignores: {}.", ignored.join(", "));
    let mut notes = if ignored.is_empty() { Vec::new() } else { vec![note] };
    if !mappings.is_empty() && !is_board {
        let mut variables: Vec<_> = folders.clone().map(|(variable, _)| format!("${variable}")).collect();
        variables.dedup();
        notes.push(format!("The local launcher mounts nothing. The folders are at {}.", variables.join(", ")));
    }
    if let Some(folder) = spec.working_dir.as_ref().filter(|_| is_confined && start.is_none()) {
        notes.push(format!(
            "{folder} is on no storage. The task can use only its own folders, its mounts and the system's programs."
        ));
    }
    ReplicaDefinitions { namespace: String::new(), http_port: port, replicas: replicas.collect(), notes }
}
