//! This module plans the simplest job that a virtual cluster could run. The plan is used to ask whether the virtual
//! cluster's namespace admits any pod at all.

use super::{AttemptPlan, ReplicaPlan, ReplicaProgram};
use crate::{
    domain::{
        Result,
        base::id::AttemptId,
        spec::ParsedSpec,
        tenancy::{directory::Directory, task_inputs::TaskInputs, vc::Vc},
    },
    proto::{TaskKind, TaskSpec, User},
};

/// Plans a job that has only the virtual cluster's default resources and home storage, and whose owner has no uid.
pub fn plan_sample_job(directory: &Directory, vc: &Vc) -> Result<AttemptPlan> {
    let owner = User { name: "sample".into(), home: "sample".into(), ..User::default() };
    let spec = ParsedSpec::parse(TaskSpec {
        command: vec!["true".into()],
        resources: vc.defaults(TaskKind::Job).and_then(|defaults| defaults.resources.clone()),
        work_path: (!vc.message().home_storage.is_empty()).then(String::new),
        ..TaskSpec::default()
    })?;

    let (role, index, requirements) = spec.replicas().first();
    let replica = ReplicaPlan {
        role: role.to_owned(),
        index,
        requirements: requirements.clone(),
        node: String::new(),
        program: ReplicaProgram::Command(spec.message().command.clone()),
        env: Default::default(),
    };
    Ok(AttemptPlan {
        attempt: AttemptId { task: Default::default(), number: 1 },
        kind: TaskKind::Job,
        inputs: TaskInputs::resolve(directory, vc, &owner, &spec)?,
        owner: vc.effective_pod_user(&owner),
        vc: vc.clone(),
        keep_on_failure: spec.keep_on_failure(),
        spec,
        gpu_type: String::new(),
        replicas: vec![replica],
        log_dir: None,
        tensorboard_links: Vec::new(),
        node_hints: Default::default(),
        domains: None,
        restricted_nodes: Vec::new(),
        is_pinned: false,
    })
}
