//! From a plan to the processes that run it.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    confinement::{Confinement, installations},
    ports::free_ports,
    supplies::{Mapping, Place, Vault, find, locate, mappings},
};
use crate::{
    domain::{
        checkpoints, code::CODE_VARIABLE, id::TaskId, lifecycle::Cause, log_folders::LOG_VARIABLE,
        spec::replicas::Placement, supplies::WORK_VARIABLE,
    },
    launcher::{Definitions, Given},
    plan::{Peer, Plan, Program, TOKEN_VARIABLE},
    proto::TaskKind,
};

/// All that a task gets of the server's environment.
const INHERITED: [&str; 8] = ["PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ"];
const DEVICES: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Debug, Serialize, Deserialize)]
pub struct Definition {
    pub command: Vec<String>,
    /// The path and the contents of a script that `command` reads from a file.
    pub script_file: Option<(String, String)>,
    pub env: BTreeMap<String, String>,
    pub working_dir: String,
    /// The folder is the task's own, rather than one that the spec names.
    pub create_working_dir: bool,
    /// To make or to check before it starts.
    pub places: Vec<Place>,
    /// Where its uploaded code goes.
    pub code: Option<Place>,
    /// Symlinks to make in `RUNS`, from their names to their targets.
    pub links: Option<BTreeMap<String, String>>,
    pub is_notebook: bool,
    /// Variables, and the names of the owner's secrets that they get.
    pub secrets: BTreeMap<String, String>,
    pub owner: String,
    pub vault: Vault,
    pub gpus: usize,
    pub grace_millis: u64,
    /// The server's, which holds the replica's folder.
    pub data_dir: String,
    /// Absent in a definition that release 0.1.0 stored.
    pub confinement: Option<Confinement>,
}

impl Definition {
    pub fn devices(&self) -> Vec<String> {
        self.env.get(DEVICES).into_iter().flat_map(|devices| devices.split_terminator(',')).map(str::to_owned).collect()
    }

    /// What the replica's own program may reach, if that is confined.
    pub fn program_confinement(&self) -> Option<&Confinement> {
        self.confinement.as_ref().filter(|confinement| confinement.confines_program)
    }

    /// With the values of its secrets.
    pub fn environment(&self) -> Result<BTreeMap<String, String>, Cause> {
        let mut env = self.env.clone();
        env.extend(self.vault.read(&self.owner, &self.secrets)?);
        env.insert("PWD".into(), self.working_dir.clone());
        Ok(env)
    }

    /// Only in the replica's folder, not in what is stored.
    pub fn add(&mut self, given: &Given) {
        self.env.extend(self.is_notebook.then(|| (TOKEN_VARIABLE.into(), given.token.clone())));
        self.env.extend(given.env.clone());
    }

    pub fn set_devices(&mut self, devices: &[String]) {
        self.env.insert(DEVICES.into(), devices.join(","));
    }
}

/// Where a task works unless its spec names a folder.
pub fn own_folder(data_dir: &Path, task: TaskId) -> PathBuf {
    data_dir.join("work").join(task.to_string())
}

pub fn peers(plan: &Plan) -> Vec<Peer> {
    free_ports(plan)
        .take(plan.replicas.len())
        .map(|port| Peer { host: Ipv4Addr::LOCALHOST.to_string(), port })
        .collect()
}

/// What a replica of `plan` may reach. Each call names a new temporary folder.
fn confinement(plan: &Plan, own_folder: &Path, mappings: &[Mapping], private_paths: &[PathBuf]) -> Confinement {
    let places = |read_only| mappings.iter().filter(move |it| it.read_only == read_only).map(|it| it.place.clone());
    let search_paths = ["PATH", "LD_LIBRARY_PATH"].map(|name| std::env::var(name).unwrap_or_default()).join(":");
    Confinement {
        confines_program: plan.supplies.needs_confinement,
        own_folder: own_folder.to_owned(),
        temporary_folder: std::env::temp_dir().join(format!("yard-{}", uuid::Uuid::new_v4().simple())),
        writable: places(false).collect(),
        read_only: places(true).collect(),
        program_folders: installations(&search_paths).collect(),
        private_paths: private_paths.to_vec(),
        server_home: std::env::home_dir(),
    }
}

/// The variables that keep a confined program out of the folders that it cannot use.
fn confined_variables(confinement: &Confinement, mappings: &[Mapping]) -> Vec<(String, String)> {
    if !confinement.confines_program {
        return Vec::new();
    }
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let work_folder = mappings.iter().find(|mapping| mapping.variable == WORK_VARIABLE);
    let home = work_folder.map_or_else(|| text(&confinement.own_folder), |mapping| mapping.place.path.clone());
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

pub fn define(plan: &Plan, data_dir: &Path, vault: &Vault, private_paths: &[PathBuf]) -> Definitions {
    let own_folder = own_folder(data_dir, plan.attempt.task);
    let spec = plan.spec.message();
    let inherited = INHERITED.into_iter().filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?)));
    let mappings = mappings(&plan.supplies);
    let folders = mappings.iter().map(|mapping| (mapping.variable.to_owned(), mapping.place.path.clone()));
    let logs = plan.log_dir.as_ref().and_then(|folder| locate(&mappings, folder));
    let folders = folders.chain(logs.iter().map(|place| (LOG_VARIABLE.to_owned(), place.path.clone())));
    let is_board = plan.kind == TaskKind::Tensorboard;
    let links = plan.links.iter().filter_map(|link| Some((link.name.clone(), locate(&mappings, &link.target)?.path)));

    let port = plan.kind.service().map_or(0, |service| free_ports(plan).next().unwrap_or(service.usual_port));
    let place = |folder: &String| find(&mappings, &own_folder, spec, folder);
    let (start, code) = (spec.working_dir.as_ref().and_then(place), plan.supplies.code.as_ref().and_then(place));
    let saved = spec.checkpoint_folder().map(|folder| place(&folder).unwrap_or_else(|| Place::anywhere(&folder)));
    let research = [(CODE_VARIABLE, &code), (checkpoints::DIR_VARIABLE, &saved)];
    let research =
        research.into_iter().filter_map(|(variable, place)| Some((variable.to_owned(), place.as_ref()?.path.clone())));
    let named = start.as_ref().map(|place| &place.path).or(spec.working_dir.as_ref());
    let secrets = plan
        .supplies
        .secrets
        .iter()
        .filter_map(|(variable, source)| Some((variable.clone(), source.personal()?.to_owned())));
    let replicas = plan.replicas.iter().map(|replica| {
        let script_file = own_folder.join(format!(".yard-script-{}", replica.name())).to_string_lossy().into_owned();
        let confinement = confinement(plan, &own_folder, &mappings, private_paths);
        let definition = Definition {
            command: match &replica.program {
                Program::Command(command) => [command.clone(), plan.listening_flags(true, port)].concat(),
                Program::Wait => vec!["/bin/sleep".into(), i32::MAX.to_string()],
                Program::Script(script) => script.command(&script_file),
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
                .filter(|(name, _)| name != DEVICES)
                .collect(),
            working_dir: named.cloned().unwrap_or_else(|| own_folder.to_string_lossy().into_owned()),
            create_working_dir: spec.working_dir.is_none(),
            places: mappings
                .iter()
                .map(|mapping| mapping.place.clone())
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
            gpus: replica.seat.need.gpus as usize,
            grace_millis: plan.spec.grace_period().as_millis() as u64,
            data_dir: data_dir.to_string_lossy().into_owned(),
            confinement: Some(confinement),
        };
        serde_json::json!(definition).to_string()
    });

    let any = |is_set: fn(&Placement) -> bool| plan.spec.replicas().seats().any(|(seat, _)| is_set(&seat.placement));
    let is_confined = plan.supplies.needs_confinement;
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
            !is_board && !is_confined && plan.supplies.volumes.iter().any(|volume| volume.read_only),
        ),
        ("a bucket's Secret", plan.supplies.volumes.iter().any(|volume| !volume.secret.is_empty())),
        ("the owner's uid and gid", plan.owner.uid.or(plan.owner.gid).is_some()),
        ("env.CUDA_VISIBLE_DEVICES", spec.env.contains_key(DEVICES)),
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
    Definitions { namespace: String::new(), port, replicas: replicas.collect(), notes }
}
