//! Turns an attempt's plan into the definitions of the local processes that run it.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    confinement::{Confinement, installation_folders},
    folders_and_secrets::{
        HostFolder, MountMapping, PersonalSecretFiles, locate_on_mounts, locate_on_mounts_or_task_folder,
        mount_mappings, task_folder,
    },
    inputs::{InputEntry, LocalInputs},
    ports::claim_free_ports,
};
use crate::{
    domain::{
        artifacts::{
            checkpoints::{CHECKPOINT_DIR_VARIABLE, LATEST_CHECKPOINT_VARIABLE},
            code::CODE_DIR_VARIABLE,
            log_folders::LOG_DIR_VARIABLE,
        },
        base::path::{JOB_DIR, WORK_DIR, strip_folder_prefix},
        lifecycle::Cause,
        spec::{replicas::PlacementSpec, script::Script},
        tenancy::task_inputs::{JOB_DIR_VARIABLE, WORK_DIR_VARIABLE},
    },
    launcher::{ReplicaDefinitions, ReplicaHandle, StartParameters},
    plan::{AttemptPlan, JUPYTER_TOKEN_VARIABLE, PeerAddress, ReplicaProgram},
    proto::TaskKind,
};

/// The only variables that a task inherits from the server's environment.
const INHERITED_VARIABLES: [&str; 8] = ["PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ"];
const CUDA_DEVICES_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

/// Everything that a supervisor process needs to run one replica. It is stored as JSON, with the attempt and in the
/// replica's folder.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProcessDefinition {
    pub command: Vec<String>,
    /// The path and the contents of a script that `command` reads from a file.
    pub script_file: Option<(String, String)>,
    pub env: BTreeMap<String, String>,
    pub working_dir: String,
    /// Whether to create `working_dir`. It is created only if it is the task's own folder, which is the default when
    /// the spec names no folder.
    pub create_working_dir: bool,
    /// The folders that the supervisor creates or checks before the program starts.
    pub places: Vec<HostFolder>,
    /// The folder into which the task's uploaded code is unpacked.
    pub code: Option<HostFolder>,
    /// For a TensorBoard, the symlinks to create in `TENSORBOARD_RUNS_DIR`, as a map from name to target.
    pub links: Option<BTreeMap<String, String>>,
    /// The copies and symlinks through which the replica reads its inputs.
    #[serde(default)]
    pub inputs: Vec<InputEntry>,
    pub setup: Option<SetupScript>,
    /// How long the replica stays alive after its program has failed.
    #[serde(default)]
    pub keep_on_failure: Duration,
    pub is_notebook: bool,
    /// A map from each variable to the name of the owner's personal secret that gives its value.
    pub secrets: BTreeMap<String, String>,
    /// The name of the task's owner.
    pub owner: String,
    /// The files from which the supervisor reads the values of personal secrets.
    pub vault: PersonalSecretFiles,
    /// How many GPUs the replica needs.
    pub gpus: usize,
    /// How long the program has between SIGTERM and SIGKILL.
    pub grace_millis: u64,
    /// The server's data folder, which holds the replica's folder.
    pub data_dir: String,
    /// The paths that this replica's processes may use if they are confined, that is, sandboxed with Landlock. It is
    /// absent in a definition that release 0.1.0 stored.
    pub confinement: Option<Confinement>,
}

/// The script that runs before a replica's program.
#[derive(Debug, Serialize, Deserialize)]
pub struct SetupScript {
    /// The command that runs the script from the file `path`.
    pub command: Vec<String>,
    pub path: PathBuf,
    pub text: String,
}

impl SetupScript {
    fn new(script: &Script, path: PathBuf) -> Self {
        let mut command = script.command_before_file();
        command.push(path.to_string_lossy().into_owned());
        Self { command, path, text: script.text().to_owned() }
    }
}

impl ProcessDefinition {
    /// The GPUs that `set_gpu_devices` has recorded.
    pub fn gpu_devices(&self) -> Vec<String> {
        self.env
            .get(CUDA_DEVICES_VARIABLE)
            .into_iter()
            .flat_map(|devices| devices.split_terminator(','))
            .map(str::to_owned)
            .collect()
    }

    /// What the replica's own program may reach, or `None` if the program is not confined.
    pub fn program_confinement(&self) -> Option<&Confinement> {
        self.confinement.as_ref().filter(|confinement| confinement.confines_program)
    }

    /// Returns the program's whole environment, including the values of its personal secrets.
    pub fn env_with_secrets(&self) -> Result<BTreeMap<String, String>, Cause> {
        let mut env = self.env.clone();
        env.extend(self.vault.read_secrets(&self.owner, &self.secrets)?);
        env.insert("PWD".into(), self.working_dir.clone());
        Ok(env)
    }

    /// Adds the start parameters to the environment. The parameters include tokens, so they go only into the copy of
    /// the definition in the replica's folder, and never into the database.
    pub fn add_start_parameters(&mut self, parameters: &StartParameters) {
        if self.is_notebook {
            self.env.insert(JUPYTER_TOKEN_VARIABLE.into(), parameters.notebook_token.clone());
        }
        self.env.extend(parameters.env.clone());

        // A checkpoint that a job has inherited may be named by the path that it would have in a pod.
        for (folder, variable) in [(JOB_DIR, JOB_DIR_VARIABLE), (WORK_DIR, WORK_DIR_VARIABLE)] {
            if let Some(real_folder) = self.env.get(variable).cloned()
                && let Some(checkpoint) = self.env.get_mut(LATEST_CHECKPOINT_VARIABLE)
                && let Some(below_folder) = strip_folder_prefix(checkpoint, folder)
                && !Path::new(checkpoint.as_str()).exists()
            {
                *checkpoint = format!("{real_folder}/{below_folder}");
            }
        }
    }

    /// Makes `devices` the only GPUs that the program sees.
    pub fn set_gpu_devices(&mut self, devices: &[String]) {
        self.env.insert(CUDA_DEVICES_VARIABLE.into(), devices.join(","));
    }
}

/// Reserves a port on localhost for each of the plan's replicas, at which the other replicas will reach it.
pub fn claim_peer_addresses(plan: &AttemptPlan) -> Vec<PeerAddress> {
    claim_free_ports(plan)
        .take(plan.replicas.len())
        .map(|port| PeerAddress { host: Ipv4Addr::LOCALHOST.to_string(), port })
        .collect()
}

/// Describes what a replica of `plan` may reach. Each call chooses a new name for the temporary folder.
fn build_confinement(
    plan: &AttemptPlan,
    own_folder: &Path,
    mappings: &[MountMapping],
    inputs: &LocalInputs,
    private_paths: &[PathBuf],
) -> Confinement {
    let mounted_folders = |is_read_only| {
        mappings
            .iter()
            .filter(move |mapping| mapping.is_read_only == is_read_only)
            .map(|mapping| mapping.host_folder.clone())
    };
    let search_paths = ["PATH", "LD_LIBRARY_PATH"].map(|name| std::env::var(name).unwrap_or_default()).join(":");
    Confinement {
        confines_program: plan.inputs.needs_confinement,
        own_folder: own_folder.to_owned(),
        temporary_folder: std::env::temp_dir().join(format!("yard-{}", uuid::Uuid::new_v4().simple())),
        writable: mounted_folders(false).collect(),
        read_only: mounted_folders(true).collect(),
        input_folders: inputs.readable_folders.clone(),
        program_folders: installation_folders(&search_paths).collect(),
        private_paths: private_paths.to_vec(),
        server_home: std::env::home_dir(),
    }
}

/// The values of `HOME`, `TMPDIR` and `PATH` for a confined program, which leave out the folders that it cannot use.
fn confined_variables(confinement: &Confinement, mappings: &[MountMapping]) -> Vec<(String, String)> {
    if !confinement.confines_program {
        return Vec::new();
    }

    let to_string = |path: &Path| path.to_string_lossy().into_owned();
    let work_folder = mappings.iter().find(|mapping| mapping.variable == WORK_DIR_VARIABLE);
    let home =
        work_folder.map_or_else(|| to_string(&confinement.own_folder), |mapping| mapping.host_folder.path.clone());

    let forbidden_home = confinement.server_home.as_ref().filter(|home| home.parent().is_some());
    let search_path = std::env::var("PATH").unwrap_or_default();
    let usable_folders =
        search_path.split(':').filter(|folder| forbidden_home.is_none_or(|home| !Path::new(folder).starts_with(home)));
    vec![
        ("HOME".into(), home),
        ("TMPDIR".into(), to_string(&confinement.temporary_folder)),
        ("PATH".into(), Vec::from_iter(usable_folders).join(":")),
    ]
}

/// The folders on this machine that all replicas of an attempt use.
struct AttemptFolders<'a> {
    /// The task's own folder, from `task_folder`.
    own: PathBuf,
    mappings: Vec<MountMapping<'a>>,
    /// The spec's working directory, if it lies on a mount or in the task's own folder.
    working_dir: Option<HostFolder>,
    logs: Option<HostFolder>,
    code: Option<HostFolder>,
    checkpoints: Option<HostFolder>,
}

impl<'a> AttemptFolders<'a> {
    fn for_plan(plan: &'a AttemptPlan, data_dir: &Path) -> Self {
        let spec = plan.spec.message();
        let own = task_folder(data_dir, plan.attempt.task);
        let mappings = mount_mappings(&plan.inputs);

        let locate = |folder: &String| locate_on_mounts_or_task_folder(&mappings, &own, spec, folder);
        let working_dir = spec.working_dir.as_ref().and_then(locate);
        let logs = plan.log_dir.as_ref().and_then(|folder| locate_on_mounts(&mappings, folder));
        let code = plan.inputs.code_folder.as_ref().and_then(locate);
        let checkpoints =
            spec.checkpoint_folder().map(|folder| locate(&folder).unwrap_or_else(|| HostFolder::unrestricted(&folder)));
        Self { own, mappings, working_dir, logs, code, checkpoints }
    }

    /// The variables that name the folders which a pod would have mounted, and the log folder.
    fn mount_variables(&self) -> impl Iterator<Item = (&str, &HostFolder)> {
        let mounts = self.mappings.iter().map(|mapping| (mapping.variable, &mapping.host_folder));
        mounts.chain(self.logs.iter().map(|folder| (LOG_DIR_VARIABLE, folder)))
    }

    /// All variables that name folders, with their values.
    fn variables(&self) -> impl Iterator<Item = (String, String)> {
        self.mount_variables()
            .chain(self.code.iter().map(|folder| (CODE_DIR_VARIABLE, folder)))
            .chain(self.checkpoints.iter().map(|folder| (CHECKPOINT_DIR_VARIABLE, folder)))
            .map(|(variable, folder)| (variable.to_owned(), folder.path.clone()))
    }

    /// The folders that the supervisor creates or checks before the program starts.
    fn to_prepare(&self) -> Vec<HostFolder> {
        let mounts = self.mappings.iter().map(|mapping| &mapping.host_folder);
        mounts.chain(&self.working_dir).chain(&self.logs).chain(&self.checkpoints).cloned().collect()
    }
}

/// Defines one process for each of the plan's replicas. For a task that serves HTTP, this also reserves a port.
pub fn define_processes(
    plan: &AttemptPlan,
    data_dir: &Path,
    inputs_path_of: impl Fn(&ReplicaHandle) -> PathBuf,
    secret_files: &PersonalSecretFiles,
    private_paths: &[PathBuf],
) -> ReplicaDefinitions {
    let spec = plan.spec.message();
    let folders = AttemptFolders::for_plan(plan, data_dir);
    let working_dir = match (&folders.working_dir, &spec.working_dir) {
        (Some(folder), _) => folder.path.clone(),
        (None, Some(path)) => path.clone(),
        (None, None) => folders.own.to_string_lossy().into_owned(),
    };
    let http_port =
        plan.kind.http_program().map_or(0, |program| claim_free_ports(plan).next().unwrap_or(program.default_port));

    let inherited_variables =
        INHERITED_VARIABLES.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    let tensorboard_links = plan
        .tensorboard_links
        .iter()
        .filter_map(|link| Some((link.name.clone(), locate_on_mounts(&folders.mappings, &link.target)?.path)));
    let personal_secrets = plan
        .inputs
        .secrets
        .iter()
        .filter_map(|(variable, source)| Some((variable.clone(), source.personal_name()?.to_owned())));

    let replicas = plan.replicas.iter().enumerate().map(|(rank, replica)| {
        let script_path = folders.own.join(format!(".yard-script-{}", replica.name())).to_string_lossy().into_owned();
        let mut command = match &replica.program {
            ReplicaProgram::Command(command) => [command.clone(), plan.listening_flags(true, http_port)].concat(),
            ReplicaProgram::SleepUntilStopped => vec!["/bin/sleep".into(), i32::MAX.to_string()],
            ReplicaProgram::Script(script) => script.command(&script_path),
        };
        if let Some(script) = plan.launch_script(rank) {
            command = script.wrap_command("/usr/bin/env", &folders.own.to_string_lossy(), str::to_owned, command);
        }
        let handle = ReplicaHandle { attempt: plan.attempt, replica: replica.name(), namespace: String::new() };
        let inputs = LocalInputs::locate(plan, data_dir, &folders.mappings, &inputs_path_of(&handle));
        let confinement = build_confinement(plan, &folders.own, &folders.mappings, &inputs, private_paths);
        let setup_path = folders.own.join(format!(".yard-setup-{}", replica.name()));
        // A later value of a variable replaces an earlier one. GPUs are assigned only when the replica starts.
        let env = inherited_variables
            .clone()
            .chain(confined_variables(&confinement, &folders.mappings))
            .chain(replica.env.clone())
            .chain(folders.variables())
            .chain(inputs.variables)
            .filter(|(name, _)| name != CUDA_DEVICES_VARIABLE)
            .collect();

        let definition = ProcessDefinition {
            command,
            script_file: replica.program.script_file_contents().map(|contents| (script_path, contents.to_owned())),
            env,
            working_dir: working_dir.clone(),
            create_working_dir: spec.working_dir.is_none(),
            places: folders.to_prepare(),
            code: folders.code.clone(),
            links: (plan.kind == TaskKind::Tensorboard).then(|| tensorboard_links.clone().collect()),
            inputs: inputs.entries,
            setup: plan.setup_script().map(|script| SetupScript::new(&script, setup_path)),
            keep_on_failure: plan.keep_on_failure,
            is_notebook: plan.kind == TaskKind::Notebook,
            secrets: personal_secrets.clone().collect(),
            owner: plan.owner.name.clone(),
            vault: secret_files.clone(),
            gpus: replica.requirements.requested.gpus as usize,
            grace_millis: plan.spec.grace_period().as_millis() as u64,
            data_dir: data_dir.to_string_lossy().into_owned(),
            confinement: Some(confinement),
        };
        serde_json::json!(definition).to_string()
    });

    let notes = notes_for_owner(plan, &folders);
    ReplicaDefinitions { namespace: String::new(), http_port, replicas: replicas.collect(), notes }
}

/// Returns notes for the task's owner that say where a local process differs from the pod that the spec describes.
fn notes_for_owner(plan: &AttemptPlan, folders: &AttemptFolders) -> Vec<String> {
    let mut notes = Vec::new();
    let ignored = ignored_settings(plan);
    if !ignored.is_empty() {
        notes.push(format!("The local launcher runs a plain process, and ignores: {}.", ignored.join(", ")));
    }

    if !folders.mappings.is_empty() && plan.kind != TaskKind::Tensorboard {
        let mut variables: Vec<_> = folders.mount_variables().map(|(variable, _)| format!("${variable}")).collect();
        variables.dedup();
        notes.push(format!("The local launcher mounts nothing. The folders are at {}.", variables.join(", ")));
    }

    if let Some(folder) = &plan.spec.message().working_dir
        && plan.inputs.needs_confinement
        && folders.working_dir.is_none()
    {
        notes.push(format!(
            "{folder} is on no storage. The task can use only its own folders, its mounts and the system's programs."
        ));
    }
    notes
}

/// Names the settings of this task that have no effect on a local process.
fn ignored_settings(plan: &AttemptPlan) -> Vec<&'static str> {
    let spec = plan.spec.message();
    let any_role = |is_set: fn(&PlacementSpec) -> bool| {
        plan.spec.replicas().requirements_with_counts().any(|(requirements, _)| is_set(&requirements.placement))
    };
    let is_read_only_ignored = plan.kind != TaskKind::Tensorboard
        && !plan.inputs.needs_confinement
        && plan.inputs.volumes.iter().any(|volume| volume.read_only);

    let settings = [
        ("image", spec.image.is_some()),
        ("resources.cpu", any_role(|role| role.resources.cpu.is_some())),
        ("resources.cpu_limit", any_role(|role| role.resources.cpu_limit.is_some())),
        ("resources.memory", any_role(|role| role.resources.memory.is_some())),
        ("resources.gpu_type", any_role(|role| role.resources.gpu_type.is_some())),
        ("resources.extended", any_role(|role| !role.resources.extended.is_empty())),
        ("resources.ephemeral_storage", any_role(|role| role.resources.ephemeral_storage.is_some())),
        ("topology", spec.topology.is_some()),
        ("node_selector", any_role(|role| !role.node_selector.is_empty())),
        ("affinity", any_role(|role| role.affinity.is_some())),
        ("tolerations", any_role(|role| !role.tolerations.is_empty())),
        ("a storage's read-only setting", is_read_only_ignored),
        ("a bucket's Secret", plan.inputs.volumes.iter().any(|volume| !volume.credentials_secret.is_empty())),
        ("the owner's uid and gid", plan.owner.uid.or(plan.owner.gid).is_some()),
        ("env.CUDA_VISIBLE_DEVICES", spec.env.contains_key(CUDA_DEVICES_VARIABLE)),
    ];
    settings.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
}
