//! This module plans a file-access replica, which mounts a task's folders so that they can be read while the task is
//! not running. The replica runs none of the task's own program.

use std::sync::Arc;

use super::{AttemptPlan, plan_attempt_with_access_of};
use crate::{
    domain::{
        Error, Result,
        base::id::{AttemptId, ServerId},
        spec::replicas::PlacementSpec,
        tenancy::{directory::Directory, task_inputs::require_owner_in_vc},
    },
    proto::{Resources, Task, TaskKind, TaskSpec},
};

/// The lowest attempt number of a file-access replica. The low 16 bits of such a number are random, and the next 14
/// bits are the id of the server that started the replica.
///
/// No real attempt has a number this high, so a file-access replica never belongs to a live attempt. The garbage
/// collector removes the replica once no server subscribes to its changes.
const FIRST_FILE_ACCESS_ATTEMPT: i32 = 1 << 30;

/// Returns the server that started the file-access replica with this attempt id, or `None` for a real attempt.
pub fn file_access_server(attempt: AttemptId) -> Option<ServerId> {
    if attempt.number < FIRST_FILE_ACCESS_ATTEMPT {
        return None;
    }
    Some(ServerId(((attempt.number - FIRST_FILE_ACCESS_ATTEMPT) >> 16) as u16))
}

/// Returns the user whose access to the virtual cluster lets `reader` mount the task's folders. That is the owner, or
/// `reader` once the owner has left. A task that the owner shared with an outsider is then closed to that outsider.
fn user_with_access<'a>(task: &'a Task, reader: &'a str, directory: &Directory) -> Result<&'a str> {
    let Task { id, owner, virtual_cluster: vc, .. } = task;
    let mut users = [owner.as_str(), reader].into_iter();
    users.find(|user| require_owner_in_vc(directory, vc, user).is_ok()).ok_or_else(|| {
        Error::PermissionDenied(format!(
            "{owner} can no longer use virtual cluster {vc}, so only its users may read the files of task {id}"
        ))
    })
}

/// Plans a file-access replica with which the user `reader` reads the files of `task`. The plan prefers the node on
/// which the task's replica named `replica` last ran.
///
/// `random` tells apart the file-access replicas that one server starts for one task.
pub fn plan_file_access(
    task: &Task,
    replica: &str,
    reader: &str,
    directory: &Arc<Directory>,
    server: ServerId,
    random: u16,
) -> Result<AttemptPlan> {
    let spec = task.spec.clone().unwrap_or_default();
    let last_replica = task.replica(replica)?;
    let PlacementSpec { node_selector, tolerations, .. } = spec.first_replica_placement();
    // Of the log folders, only those that a job has on a node's own disk are mounted.
    let log_folders = Vec::from_iter(
        task.log_folders.iter().filter(|folder| task.kind() == TaskKind::Job && !folder.node_path.is_empty()).cloned(),
    );

    let spec = TaskSpec {
        log_dir: spec.log_dir.filter(|_| !log_folders.is_empty()),
        name: spec.name,
        // The empty line of output signals that the folders are mounted. The sleep is finite, so that the replica ends
        // by itself if no server is left to stop it.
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
    let stand_in_job = Task {
        kind: TaskKind::Job.into(),
        spec: Some(spec.into()),
        log_folders,
        input_folders: Vec::new(),
        attempts: Vec::new(),
        ..task.clone()
    };

    let user = user_with_access(task, reader, directory)?;
    let mut plan = plan_attempt_with_access_of(user, &stand_in_job, directory, &Default::default())?;
    plan.attempt.number = FIRST_FILE_ACCESS_ATTEMPT + (i32::from(server.0) << 16) + i32::from(random);
    plan.node_hints.log_folder_node = last_replica.map(|replica| replica.node.clone()).unwrap_or_default();
    plan.inputs.volumes.retain(|volume| !volume.location.is_bucket());
    for replica in &mut plan.replicas {
        replica.env.insert("YARD_ATTEMPT".into(), plan.attempt.number.to_string());
    }
    Ok(plan)
}
