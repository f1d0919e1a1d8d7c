//! From a task to what each of its replicas runs, in terms that any launcher understands. Pure.

mod file_access;
pub mod frameworks;
pub mod kinds;
mod peers;
mod sample_job;

use std::{collections::BTreeMap, sync::Arc};

pub use file_access::{file_access_server, plan_file_access};
pub use kinds::interactive::{JUPYTER_TOKEN_VARIABLE, TENSORBOARD_RUNS_DIR};
pub use peers::PeerAddress;
pub use sample_job::plan_sample_job;

use crate::{
    domain::{
        Error, Result,
        artifacts::{
            checkpoints, code,
            code::CODE_DIR_VARIABLE,
            log_folders::{LOG_DIR_VARIABLE, is_url},
            report,
        },
        base::{
            id::AttemptId,
            path::{JOB_DIR, WORK_DIR},
        },
        cluster::shape::NodeHints,
        spec::{ParsedSpec, replicas::ReplicaRequirements, script::Script},
        submit::task_inputs::{JOB_DIR_VARIABLE, TaskInputs, WORK_DIR_VARIABLE, require_owner_in_vc},
        tenancy::{access::Caller, directory::Directory, storage::StorageLocation, vc::Vc},
    },
    proto::{Assignment, Attempt, Reason, Task, TaskKind, User},
};

/// Launchers set these from the GPUs that a task was given; a spec cannot reach other GPUs through them.
const VISIBLE_GPUS_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";

#[derive(Debug, Clone)]
pub struct AttemptPlan {
    pub attempt: AttemptId,
    pub kind: TaskKind,
    pub owner: User,
    pub vc: Vc,
    pub spec: ParsedSpec,
    /// Empty if any will do.
    pub gpu_type: String,
    pub inputs: TaskInputs,
    pub replicas: Vec<ReplicaPlan>,
    /// A folder to make, as the task sees it.
    pub log_dir: Option<String>,
    /// A TensorBoard's, to make in `RUNS`.
    pub tensorboard_links: Vec<TensorboardLink>,
    pub node_steering: NodeHints,
    /// Whether each replica must go to its `node`.
    pub is_pinned: bool,
}

#[derive(Debug, Clone)]
pub struct TensorboardLink {
    pub name: String,
    /// The path of one of the volumes.
    pub target: String,
}

#[derive(Debug, Clone)]
pub struct ReplicaPlan {
    pub role: String,
    pub index: i32,
    pub requirements: ReplicaRequirements,
    /// Empty if the scheduler has chosen none.
    pub node: String,
    pub program: ReplicaProgram,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum ReplicaProgram {
    Command(Vec<String>),
    Script(Script),
    /// Does nothing until it is stopped.
    SleepUntilStopped,
}

impl ReplicaProgram {
    /// The text that the launcher must write to a file before it starts the program, if there is any.
    pub fn script_file_contents(&self) -> Option<&str> {
        if let Self::Script(script) = self { script.file_contents() } else { None }
    }
}

impl ReplicaPlan {
    pub fn name(&self) -> String {
        format!("{}-{}", self.role, self.index)
    }
}

/// The plan of the task's next attempt. `Error::Internal` if it can never run, and another if it may not as things
/// stand.
pub fn plan_next_attempt(task: &Task, directory: &Arc<Directory>, assignment: &Assignment) -> Result<AttemptPlan> {
    let attempt = AttemptId { task: task.id.parse().map_err(Error::internal)?, number: task.attempt_number() + 1 };
    let spec = ParsedSpec::parse_partial(task.spec.clone().unwrap_or_default()).map_err(Error::internal)?;
    let (vc, owner) = require_owner_in_vc(directory, &task.virtual_cluster, &task.owner)?;
    let (kind, folders, log_dir) = (task.kind(), &task.log_folders, spec.message().log_dir.clone());
    let mut supplies = TaskInputs::resolve(directory, vc, owner, &spec)?;
    supplies.add_log_volumes(
        &Caller::from_user_name(directory.clone(), &task.owner)?,
        vc,
        log_dir.as_deref(),
        folders,
    )?;
    supplies.secrets.retain(|name, _| kind != TaskKind::Notebook || name != JUPYTER_TOKEN_VARIABLE);
    supplies.code_folder = code::code_folder(spec.message(), &task.id);
    let program = match kind {
        TaskKind::Job => kinds::job::job_program(spec.message()),
        TaskKind::Notebook | TaskKind::Shell | TaskKind::Tensorboard => {
            kinds::interactive::interactive_program(kind, spec.message(), folders)
        }
        TaskKind::Unspecified => return Err(Error::internal(format!("no plan for task kind {}", task.kind))),
    };
    let plan = |(rank, (role, index, seat)): (usize, (&str, _, &ReplicaRequirements))| ReplicaPlan {
        node: assignment.nodes.get(rank).cloned().unwrap_or_default(),
        role: role.to_owned(),
        index,
        requirements: seat.clone(),
        program: program.clone(),
        env: spec.message().env.clone(),
    };
    let mut replicas = Vec::from_iter(spec.replicas().iter().enumerate().map(plan));
    for replica in &mut replicas {
        // Without it Python keeps its output back, and the log is neither live nor whole.
        replica.env.entry("PYTHONUNBUFFERED".into()).or_insert_with(|| "1".into());
        replica.env.remove(VISIBLE_GPUS_VARIABLE);
        // CUDA images ask for all of a node's GPUs unless told otherwise.
        replica
            .env
            .extend((replica.requirements.requested.gpus == 0).then(|| (VISIBLE_GPUS_VARIABLE.into(), "void".into())));
        let identity = [
            ("YARD_TASK_ID", task.id.clone()),
            ("YARD_ATTEMPT", attempt.number.to_string()),
            ("YARD_OWNER", task.owner.clone()),
            ("YARD_VIRTUAL_CLUSTER", task.virtual_cluster.clone()),
            ("YARD_ROLE", replica.role.clone()),
            ("YARD_INDEX", replica.index.to_string()),
        ];
        replica.env.extend(identity.map(|(name, value)| (name.to_owned(), value)));
        replica.env.extend(storage_variables(&supplies));
        replica.env.extend(log_dir.clone().map(|folder| (LOG_DIR_VARIABLE.into(), folder)));
        replica.env.extend(
            spec.message().checkpoint_dir.clone().map(|folder| (checkpoints::CHECKPOINT_DIR_VARIABLE.into(), folder)),
        );
        replica.env.extend(supplies.code_folder.clone().map(|folder| (CODE_DIR_VARIABLE.into(), folder)));
        // The launcher sets these when it starts the replica.
        replica.env.retain(|name, _| {
            ![report::REPORT_TOKEN_VARIABLE, checkpoints::LATEST_CHECKPOINT_VARIABLE].contains(&name.as_str())
        });
        replica.env.retain(|name, _| kind != TaskKind::Notebook || name != JUPYTER_TOKEN_VARIABLE);
        replica.env.retain(|name, _| !supplies.secrets.contains_key(name));
    }

    let pinned = replicas.iter().all(can_pin_to_node) && !task.attempts.last().is_some_and(was_misplaced);
    // Where Kubernetes chooses the node of a lone replica, it chooses the type too, unless spec or quota has a say.
    let is_free = !pinned && replicas.len() == 1 && spec.replicas().gpu_type().is_empty() && !vc.quota.is_by_type();
    Ok(AttemptPlan {
        attempt,
        kind,
        log_dir: log_dir.filter(|text| !is_url(text)),
        tensorboard_links: if kind == TaskKind::Tensorboard {
            kinds::interactive::tensorboard_links(folders)
        } else {
            Vec::new()
        },
        node_steering: NodeHints::from_task(task),
        is_pinned: pinned,
        owner: vc.effective_pod_user(owner),
        vc: vc.clone(),
        gpu_type: if is_free { String::new() } else { assignment.gpu_type.clone() },
        spec,
        inputs: supplies,
        replicas,
    })
}

/// The scheduler knows nothing of where other pods' labels are.
fn can_pin_to_node(replica: &ReplicaPlan) -> bool {
    !replica.node.is_empty() && !replica.requirements.placement.has_pod_affinity()
}

/// One that followed it and never ran either passes that on.
fn was_misplaced(last: &Attempt) -> bool {
    last.reason() == Reason::Misplaced || (!last.pinned && last.start_time.is_none())
}

/// The variables that name the task's folders and buckets, as a container has them. Of two with one name, the last
/// counts.
fn storage_variables(supplies: &TaskInputs) -> impl Iterator<Item = (String, String)> {
    let folders = supplies.home.iter().flat_map(|_| [(JOB_DIR_VARIABLE, JOB_DIR), (WORK_DIR_VARIABLE, WORK_DIR)]);
    let volumes = supplies.volumes.iter().rev().map(|volume| match &volume.location {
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
            let (owner, virtual_cluster) = ("admin".into(), "default".into());
            let task =
                Task { id, kind: TaskKind::Job.into(), owner, virtual_cluster, spec: Some(spec), ..Task::default() };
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
