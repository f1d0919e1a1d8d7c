//! From a task to what each of its replicas runs, in terms that any launcher understands. Pure.

mod job;

use std::collections::BTreeMap;

use crate::{
    domain::{Error, Result, id::AttemptId, spec::Spec},
    proto::{Task, TaskKind},
};

/// Launchers set these from the GPUs that a task was given; a spec cannot reach other GPUs through them.
const GPU_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";

#[derive(Debug, Clone)]
pub struct Plan {
    pub attempt: AttemptId,
    pub owner: String,
    pub spec: Spec,
    pub replicas: Vec<ReplicaPlan>,
    /// What the owner should be told about the difference between the spec and the plan.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct ReplicaPlan {
    pub role: &'static str,
    pub index: i32,
    pub program: Program,
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Program {
    Command(Vec<String>),
    Script(String),
}

impl ReplicaPlan {
    pub fn name(&self) -> String {
        format!("{}-{}", self.role, self.index)
    }
}

/// The plan of the task's next attempt.
pub fn next_attempt(task: &Task) -> Result<Plan> {
    let attempt = AttemptId { task: task.id.parse().map_err(Error::internal)?, number: task.attempt_number() + 1 };
    let spec = Spec::parse(task.spec.clone().unwrap_or_default())?;
    let mut replicas = match task.kind() {
        TaskKind::Job => job::replicas(&spec),
        TaskKind::Unspecified => return Err(Error::internal(format!("no plan for task kind {}", task.kind))),
    };
    for replica in &mut replicas {
        // Without it Python keeps its output back, and the log is neither live nor whole.
        replica.env.entry("PYTHONUNBUFFERED".into()).or_insert_with(|| "1".into());
        replica.env.remove(GPU_VARIABLE);
        // CUDA images ask for all of a node's GPUs unless told otherwise.
        replica.env.extend((spec.need().gpus == 0).then(|| (GPU_VARIABLE.into(), "void".into())));
        let identity = [
            ("YARD_TASK_ID", task.id.clone()),
            ("YARD_ATTEMPT", attempt.number.to_string()),
            ("YARD_OWNER", task.owner.clone()),
            ("YARD_ROLE", replica.role.to_owned()),
            ("YARD_INDEX", replica.index.to_string()),
        ];
        replica.env.extend(identity.map(|(name, value)| (name.to_owned(), value)));
    }

    let overridden =
        |(name, value): &(&String, &String)| replicas.iter().any(|replica| replica.env.get(*name) != Some(value));
    let notes = (spec.message().env.iter().filter(overridden))
        .map(|(name, _)| format!("env.{name} is ignored: Marshalyard sets that variable."))
        .collect();
    Ok(Plan { attempt, owner: task.owner.clone(), spec, replicas, notes })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{Resources, TaskSpec};

    #[test]
    fn a_spec_cannot_choose_its_visible_gpus() {
        for (gpus, visible) in [(0, Some("void")), (1, None)] {
            let spec = TaskSpec {
                script: Some("true".into()),
                env: [(GPU_VARIABLE.into(), "all".into())].into(),
                resources: Some(Resources { gpus: Some(gpus), ..Resources::default() }),
                ..TaskSpec::default()
            };
            let id = uuid::Uuid::nil().to_string();
            let plan =
                next_attempt(&Task { id, kind: TaskKind::Job.into(), spec: Some(spec), ..Task::default() }).unwrap();
            assert_eq!(plan.replicas[0].env.get(GPU_VARIABLE).map(String::as_str), visible);
            assert_eq!(plan.notes, ["env.NVIDIA_VISIBLE_DEVICES is ignored: Marshalyard sets that variable."]);
        }
    }
}
