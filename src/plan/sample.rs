//! The plainest job that a virtual cluster could run, for asking its namespace whether it admits any pod.

use super::{Plan, Program, ReplicaPlan};
use crate::{
    domain::{Result, directory::Directory, id::AttemptId, spec::Spec, supplies::Supplies, vc::Vc},
    proto::{TaskKind, TaskSpec, User},
};

/// A job that has only the virtual cluster's default resources and home storage, and whose owner has no uid.
pub fn sample(directory: &Directory, vc: &Vc) -> Result<Plan> {
    let owner = User { name: "sample".into(), home: "sample".into(), ..User::default() };
    let spec = Spec::parse(TaskSpec {
        command: vec!["true".into()],
        resources: vc.defaults(TaskKind::Job).and_then(|defaults| defaults.resources.clone()),
        work_path: Some(String::new()).filter(|_| !vc.message().home_storage.is_empty()),
        ..TaskSpec::default()
    })?;
    let (role, index, seat) = spec.replicas().first();
    let replica = ReplicaPlan {
        role: role.to_owned(),
        index,
        seat: seat.clone(),
        node: String::new(),
        program: Program::Command(spec.message().command.clone()),
        env: Default::default(),
    };
    Ok(Plan {
        attempt: AttemptId { task: Default::default(), number: 1 },
        kind: TaskKind::Job,
        supplies: Supplies::of(directory, vc, &owner, &spec)?,
        owner: vc.running(&owner),
        vc: vc.clone(),
        spec,
        gpu_type: String::new(),
        replicas: vec![replica],
        log_dir: None,
        links: Vec::new(),
        steering: Default::default(),
        pinned: false,
    })
}
