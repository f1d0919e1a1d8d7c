//! Identifies a replica to a launcher, and derives the name of the replica's pod or folder.

use crate::{
    domain::base::id::{AttemptId, TaskId},
    proto::{Attempt, Replica, ReplicaState, Task},
};

/// Names one replica of one attempt.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ReplicaHandle {
    pub attempt: AttemptId,
    /// The replica's name within the attempt, such as `worker-0`.
    pub replica: String,
    /// The Kubernetes namespace of the replica's pod. It is empty for the local launcher.
    pub namespace: String,
}

impl ReplicaHandle {
    /// Returns a handle for each replica of `attempt`.
    pub fn all_in_attempt(task: TaskId, attempt: &Attempt) -> Vec<Self> {
        let attempt_id = AttemptId { task, number: attempt.number };
        let handle = |replica: &Replica| Self {
            attempt: attempt_id,
            replica: replica.name.clone(),
            namespace: attempt.namespace.clone(),
        };
        attempt.replicas.iter().map(handle).collect()
    }

    /// Returns the handle of the replica called `name` in the task's latest attempt. `""` means the first replica.
    pub fn in_latest_attempt(task: &Task, name: &str) -> Option<Self> {
        let attempt = task.attempts.last()?;
        let replica = task.replica(name).ok()??.name.clone();
        let attempt_id = AttemptId { task: task.id.parse().ok()?, number: attempt.number };
        Some(Self { attempt: attempt_id, replica, namespace: attempt.namespace.clone() })
    }

    /// Whether `task` records this replica as running in a live attempt.
    pub fn is_running_in(&self, task: &Task) -> bool {
        let replica = task.replica(&self.replica).ok().flatten();
        task.is_live_attempt(self.attempt.number)
            && replica.is_some_and(|replica| replica.state() == ReplicaState::Running)
    }

    /// The name of the replica's pod or folder. The only text in the name that a user chose is the replica's role, such
    /// as `worker`, which consists of plain letters.
    pub fn object_name(&self) -> String {
        format!("yard-{}-{}-{}", self.attempt.task.0.simple(), self.attempt.number, self.replica)
    }

    /// The inverse of `object_name`. Returns `None` for a name of any other form.
    pub fn from_object_name(namespace: &str, name: &str) -> Option<Self> {
        let mut parts = name.strip_prefix("yard-")?.splitn(3, '-');
        let attempt = AttemptId { task: parts.next()?.parse().ok()?, number: parts.next()?.parse().ok()? };
        Some(Self { attempt, replica: parts.next()?.to_owned(), namespace: namespace.to_owned() })
    }
}
