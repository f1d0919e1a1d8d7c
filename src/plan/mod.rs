//! This module turns a task into a plan of what each of its replicas runs, in terms that any launcher understands. A
//! launcher runs each replica as a Kubernetes pod or as a local process. This module is pure: it does no I/O and reads
//! no clock.
//!
//! Planning has two steps. [`plan_next_attempt`] works out the programs, volumes and variables. Once the launcher has
//! chosen the replicas' addresses, [`AttemptPlan::add_peer_variables`] tells the replicas about each other. The
//! variables of each training framework are defined in `domain::spec::frameworks`.

mod file_access;
pub mod kinds;
mod peers;
mod sample_job;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use file_access::{file_access_server, plan_file_access};
pub use kinds::interactive::{JUPYTER_TOKEN_VARIABLE, TENSORBOARD_RUNS_DIR};
pub use sample_job::plan_sample_job;

pub use crate::domain::spec::frameworks::PeerAddress;
use crate::{
    domain::{
        Error, Result,
        artifacts::{checkpoints, code::CODE_DIR_VARIABLE, log_folders::LOG_DIR_VARIABLE, report},
        base::{
            id::AttemptId,
            path::{JOB_DIR, WORK_DIR, is_url},
        },
        cluster::shape::NodeHints,
        spec::{ParsedSpec, frameworks::LaunchScript, replicas::ReplicaRequirements, script::Script},
        tenancy::{
            access::Caller,
            directory::Directory,
            storage::StorageLocation,
            task_inputs::{JOB_DIR_VARIABLE, TaskInputs, WORK_DIR_VARIABLE, require_owner_in_vc},
            vc::Vc,
        },
    },
    proto::{Assignment, Attempt, Reason, Task, TaskKind, TopologyDomains, User},
};

/// The variable that decides which GPUs a container sees. Its value must follow from the GPUs that a replica was given.
/// A value in the spec is dropped, so that a task cannot use the variable to reach other GPUs.
const VISIBLE_GPUS_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";

/// Everything that a launcher needs to start one attempt of a task.
#[derive(Debug, Clone)]
pub struct AttemptPlan {
    pub attempt: AttemptId,
    pub kind: TaskKind,
    /// The task's owner, with the user and group ids that the replicas run as.
    pub owner: User,
    /// The virtual cluster that the task belongs to.
    pub vc: Vc,
    pub spec: ParsedSpec,
    /// The GPU type that the replicas must get, or empty if any type will do.
    pub gpu_type: String,
    /// The folders, storages and secrets that the replicas are given.
    pub inputs: TaskInputs,
    /// The replicas, in rank order.
    pub replicas: Vec<ReplicaPlan>,
    /// The log folder that the launcher must create, as the task sees it.
    pub log_dir: Option<String>,
    /// For a TensorBoard, the symlinks that the launcher must create in [`TENSORBOARD_RUNS_DIR`].
    pub tensorboard_links: Vec<TensorboardLink>,
    /// The nodes that the attempt should prefer or avoid.
    pub node_hints: NodeHints,
    /// The nodes that are cordoned or quarantined in Marshalyard, of which Kubernetes knows nothing.
    pub restricted_nodes: Vec<String>,
    /// Whether each replica must run on its [`ReplicaPlan::node`].
    pub is_pinned: bool,
    /// The domains of the network that the replicas are pinned to.
    pub domains: Option<TopologyDomains>,
    /// How long a replica stays alive after its program has failed. It is zero while the task has a retry left.
    pub keep_on_failure: Duration,
}

impl AttemptPlan {
    /// Returns the script with which the replica at `rank` starts the daemons of the job's framework, if it has any.
    pub fn launch_script(&self, rank: usize) -> Option<LaunchScript> {
        let launch = self.spec.message().framework_launch()?;
        Some(if rank == 0 { launch.first_replica } else { launch.other_replicas })
    }

    /// Returns the script that runs before the program, if the spec has one.
    pub fn setup_script(&self) -> Option<Script> {
        Some(self.spec.message().setup()).filter(|text| !text.trim().is_empty()).map(Script::parse)
    }
}

/// A symlink that makes TensorBoard show a log folder under `name`.
#[derive(Debug, Clone)]
pub struct TensorboardLink {
    pub name: String,
    /// The mount path of one of the attempt's volumes.
    pub target: String,
}

/// What one replica runs, and where.
#[derive(Debug, Clone)]
pub struct ReplicaPlan {
    pub role: String,
    /// The replica's index within its role.
    pub index: i32,
    pub requirements: ReplicaRequirements,
    /// The node that the scheduler has chosen, or empty if it has chosen none.
    pub node: String,
    pub program: ReplicaProgram,
    pub env: BTreeMap<String, String>,
}

/// The program that a replica runs.
#[derive(Debug, Clone, PartialEq)]
pub enum ReplicaProgram {
    Command(Vec<String>),
    Script(Script),
    /// The replica does nothing until it is stopped. A task of the kind `shell` has this program.
    SleepUntilStopped,
}

impl ReplicaProgram {
    /// Returns the text that the launcher must write to a file before it starts the program, if there is any.
    pub fn script_file_contents(&self) -> Option<&str> {
        if let Self::Script(script) = self { script.file_contents() } else { None }
    }
}

impl ReplicaPlan {
    /// Returns the replica's name, such as `worker-0`.
    pub fn name(&self) -> String {
        format!("{}-{}", self.role, self.index)
    }
}

/// Plans the task's next attempt on the nodes of `assignment`.
///
/// `Error::Internal` means that the task can never run. Any other error means that the task may not run with the
/// users, access rights, virtual clusters and storages that `directory` has now.
pub fn plan_next_attempt(task: &Task, directory: &Arc<Directory>, assignment: &Assignment) -> Result<AttemptPlan> {
    plan_attempt_with_access_of(&task.owner, task, directory, assignment)
}

/// Plans the task's next attempt, provided that `user` may use its virtual cluster and its folders. The attempt has the
/// uid and the home folder of the task's owner.
fn plan_attempt_with_access_of(
    user: &str,
    task: &Task,
    directory: &Arc<Directory>,
    assignment: &Assignment,
) -> Result<AttemptPlan> {
    let attempt = AttemptId { task: task.id.parse().map_err(Error::internal)?, number: task.attempt_number() + 1 };
    let spec = ParsedSpec::parse_partial(*task.spec.clone().unwrap_or_default()).map_err(Error::internal)?;
    let (vc, _) = require_owner_in_vc(directory, &task.virtual_cluster, user)?;
    let owner = directory.user(&task.owner).ok_or_else(|| Error::user_not_found(&task.owner))?;
    let kind = task.kind();
    let log_dir = spec.message().log_dir.clone();

    let mut inputs = TaskInputs::resolve(directory, vc, owner, &spec)?;
    let user_as_caller = Caller::from_user_name(directory.clone(), user)?;
    inputs.add_log_volumes(&user_as_caller, vc, log_dir.as_deref(), &task.log_folders)?;
    inputs.add_input_folders(&user_as_caller, vc, &task.input_folders)?;
    if kind == TaskKind::Notebook {
        inputs.secrets.remove(JUPYTER_TOKEN_VARIABLE);
    }
    if let Some(launch) = spec.message().framework_launch() {
        inputs.secrets.remove(launch.token_variable);
    }
    inputs.code_folder = task.code_folder();

    let program = match kind {
        TaskKind::Job => kinds::job::job_program(spec.message()),
        TaskKind::Notebook | TaskKind::Shell | TaskKind::Tensorboard => {
            kinds::interactive::interactive_program(kind, spec.message(), &task.log_folders)
        }
        TaskKind::Unspecified => return Err(Error::internal(format!("no plan for task kind {}", task.kind))),
    };
    let mut replicas = Vec::new();
    for (rank, (role, index, requirements)) in spec.replicas().iter().enumerate() {
        let mut replica = ReplicaPlan {
            node: assignment.nodes.get(rank).cloned().unwrap_or_default(),
            role: role.to_owned(),
            index,
            requirements: requirements.clone(),
            program: program.clone(),
            env: spec.message().env.clone(),
        };
        apply_standard_variables(&mut replica, task, attempt, &spec, &inputs);
        replicas.push(replica);
    }

    let is_pinned = replicas.iter().all(can_pin_to_node) && !task.attempts.last().is_some_and(was_misplaced);
    // When Kubernetes chooses the node of a single replica, it also chooses the GPU type, unless the spec names a type
    // or the quota is divided by type.
    let accepts_any_gpu_type =
        !is_pinned && replicas.len() == 1 && spec.replicas().gpu_type().is_empty() && !vc.quota.is_by_type();
    let tensorboard_links = match kind {
        TaskKind::Tensorboard => kinds::interactive::tensorboard_links(&task.log_folders),
        _ => Vec::new(),
    };
    Ok(AttemptPlan {
        attempt,
        kind,
        log_dir: log_dir.filter(|text| !is_url(text)),
        tensorboard_links,
        node_hints: NodeHints::from_task(task),
        restricted_nodes: directory.node_restrictions().map(|restriction| restriction.node.clone()).collect(),
        is_pinned,
        domains: assignment.domains.clone().filter(|_| is_pinned),
        keep_on_failure: if task.retries < spec.message().max_retries() {
            Duration::ZERO
        } else {
            spec.keep_on_failure()
        },
        owner: vc.effective_pod_user(owner),
        vc: vc.clone(),
        gpu_type: if accepts_any_gpu_type { String::new() } else { assignment.gpu_type.clone() },
        spec,
        inputs,
        replicas,
    })
}

/// Adds the variables that every replica gets to the variables from the spec, and removes the variables that the
/// launcher sets.
fn apply_standard_variables(
    replica: &mut ReplicaPlan,
    task: &Task,
    attempt: AttemptId,
    spec: &ParsedSpec,
    inputs: &TaskInputs,
) {
    let env = &mut replica.env;
    // Without this variable Python buffers its output, and the log is neither live nor complete.
    env.entry("PYTHONUNBUFFERED".into()).or_insert_with(|| "1".into());
    env.remove(VISIBLE_GPUS_VARIABLE);
    // CUDA images ask for all of a node's GPUs by default. The value `void` gives the container no GPU.
    if replica.requirements.requested.gpus == 0 {
        env.insert(VISIBLE_GPUS_VARIABLE.into(), "void".into());
    }

    let identity = [
        ("YARD_TASK_ID", task.id.clone()),
        ("YARD_ATTEMPT", attempt.number.to_string()),
        ("YARD_OWNER", task.owner.clone()),
        ("YARD_VIRTUAL_CLUSTER", task.virtual_cluster.clone()),
        ("YARD_ROLE", replica.role.clone()),
        ("YARD_INDEX", replica.index.to_string()),
    ];
    env.extend(identity.map(|(name, value)| (name.to_owned(), value)));
    env.extend(storage_variables(inputs));
    let optional_folders = [
        (LOG_DIR_VARIABLE, &spec.message().log_dir),
        (checkpoints::CHECKPOINT_DIR_VARIABLE, &spec.message().checkpoint_dir),
        (CODE_DIR_VARIABLE, &inputs.code_folder),
    ];
    for (name, folder) in optional_folders {
        if let Some(folder) = folder {
            env.insert(name.into(), folder.clone());
        }
    }

    // The launcher knows where the inputs are.
    for input in &inputs.input_folders {
        env.remove(&input.variable);
    }
    // The launcher sets these variables when it starts the replica.
    env.remove(report::REPORT_TOKEN_VARIABLE);
    env.remove(checkpoints::LATEST_CHECKPOINT_VARIABLE);
    if let Some(launch) = spec.message().framework_launch() {
        env.remove(launch.token_variable);
    }
    if task.kind() == TaskKind::Notebook {
        env.remove(JUPYTER_TOKEN_VARIABLE);
    }
    env.retain(|name, _| !inputs.secrets.contains_key(name));
}

/// Whether the replica can be tied to the node that the scheduler chose. A replica with pod affinity cannot, because
/// the scheduler does not know the labels of other pods.
fn can_pin_to_node(replica: &ReplicaPlan) -> bool {
    !replica.node.is_empty() && !replica.requirements.placement.has_pod_affinity()
}

/// Whether the `last` attempt was misplaced: it could not run on the nodes that the scheduler chose.
///
/// An attempt that was not pinned to nodes and never started counts too. After a misplaced attempt, the next attempts
/// therefore stay unpinned until one of them runs.
fn was_misplaced(last: &Attempt) -> bool {
    last.reason() == Reason::Misplaced || (!last.pinned && last.start_time.is_none())
}

/// Yields the variables that name the task's folders and buckets, with the paths that a container sees. If two
/// variables have the same name, the later one wins.
fn storage_variables(inputs: &TaskInputs) -> impl Iterator<Item = (String, String)> {
    let folders = inputs.home.iter().flat_map(|_| [(JOB_DIR_VARIABLE, JOB_DIR), (WORK_DIR_VARIABLE, WORK_DIR)]);
    let volumes = inputs.volumes.iter().rev().map(|volume| match &volume.location {
        StorageLocation::Bucket { url, .. } => (volume.path_variable.clone(), volume.sub_path.joined_to(url)),
        _ => (volume.path_variable.clone(), volume.mount_path.clone()),
    });
    folders.map(|(name, path)| (name.to_owned(), path.to_owned())).chain(volumes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        domain::fixtures::DirectoryFixture,
        proto::{Resources, TaskSpec},
    };

    #[test]
    fn a_spec_cannot_choose_its_visible_gpus() {
        for (gpus, visible) in [(0, Some("void")), (1, None)] {
            let spec = TaskSpec {
                script: Some("true".into()),
                env: [(VISIBLE_GPUS_VARIABLE.into(), "all".into())].into(),
                resources: Some(Resources { gpus: Some(gpus), ..Resources::default() }),
                ..TaskSpec::default()
            };
            let id = uuid::Uuid::nil().to_string();
            let owner = "admin".into();
            let virtual_cluster = "default".into();
            let task = Task {
                id,
                kind: TaskKind::Job.into(),
                owner,
                virtual_cluster,
                spec: Some(spec.into()),
                ..Task::default()
            };
            let mut plan =
                plan_next_attempt(&task, &DirectoryFixture::default().directory, &Assignment::default()).unwrap();
            assert_eq!(plan.replicas[0].env.get(VISIBLE_GPUS_VARIABLE).map(String::as_str), visible);
            assert_eq!(
                plan.add_peer_variables(&[]),
                ["env.NVIDIA_VISIBLE_DEVICES is ignored: Marshalyard sets that variable."]
            );
        }
    }
}
