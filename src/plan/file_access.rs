//! A replica that has a task's folders and nothing else of it, to read them while the task does not run.

use std::sync::Arc;

use super::{AttemptPlan, plan_next_attempt};
use crate::{
    domain::{
        Result,
        base::id::{AttemptId, ServerId},
        spec::replicas::PlacementSpec,
        tenancy::directory::Directory,
    },
    proto::{Resources, Task, TaskKind, TaskSpec},
};

/// No real attempt has a number this high. So a visit is a stray as soon as nobody listens for it.
const FIRST_FILE_ACCESS_ATTEMPT: i32 = 1 << 30;

/// The server that a visit with this attempt's number is for. `None` if it is no visit.
pub fn file_access_server(attempt: AttemptId) -> Option<ServerId> {
    (attempt.number >= FIRST_FILE_ACCESS_ATTEMPT)
        .then(|| ServerId(((attempt.number - FIRST_FILE_ACCESS_ATTEMPT) >> 16) as u16))
}

/// `random` keeps a server's visits to one task apart.
pub fn plan_file_access(
    task: &Task,
    replica: &str,
    directory: &Arc<Directory>,
    server: ServerId,
    random: u16,
) -> Result<AttemptPlan> {
    let (spec, last) = (task.spec.clone().unwrap_or_default(), task.replica(replica)?);
    let PlacementSpec { node_selector, tolerations, .. } = spec.first_replica_placement();
    let log_folders = Vec::from_iter(
        task.log_folders.iter().filter(|folder| task.kind() == TaskKind::Job && !folder.node_path.is_empty()).cloned(),
    );
    let spec = TaskSpec {
        log_dir: spec.log_dir.filter(|_| !log_folders.is_empty()),
        name: spec.name,
        // Its line says that the folders are there. It ends by itself if no server is left to end it.
        command: ["sh", "-c", "echo; exec sleep 86400"].map(str::to_owned).into(),
        resources: Some(Resources { cpu: Some("1m".into()), memory: Some("128Mi".into()), ..Resources::default() }),
        grace_period: Some("1s".into()),
        node_selector,
        tolerations,
        mounts: spec.mounts,
        job_path: spec.job_path,
        work_path: spec.work_path,
        data_path: spec.data_path,
        ..TaskSpec::default()
    };
    let stand_in =
        Task { kind: TaskKind::Job.into(), spec: Some(spec), log_folders, attempts: Vec::new(), ..task.clone() };
    let mut plan = plan_next_attempt(&stand_in, directory, &Default::default())?;
    plan.attempt.number = FIRST_FILE_ACCESS_ATTEMPT + (i32::from(server.0) << 16) + i32::from(random);
    plan.node_steering.log_folder_node = last.map(|replica| replica.node.clone()).unwrap_or_default();
    plan.inputs.volumes.retain(|volume| !volume.location.is_bucket());
    for replica in &mut plan.replicas {
        replica.env.insert("YARD_ATTEMPT".into(), plan.attempt.number.to_string());
    }
    Ok(plan)
}
