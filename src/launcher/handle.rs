//! How a replica is named, to a launcher and in what that makes.

use crate::{
    domain::base::id::{AttemptId, TaskId},
    proto::{Attempt, Replica, ReplicaState, Task},
};

/// Names one replica of one attempt.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ReplicaHandle {
    pub attempt: AttemptId,
    pub replica: String,
    pub namespace: String,
}

impl ReplicaHandle {
    pub fn all_in_attempt(task: TaskId, attempt: &Attempt) -> Vec<Self> {
        let id = AttemptId { task, number: attempt.number };
        let handle = |replica: &Replica| Self {
            attempt: id,
            replica: replica.name.clone(),
            namespace: attempt.namespace.clone(),
        };
        attempt.replicas.iter().map(handle).collect()
    }

    /// The replica of that name in the task's latest attempt; for `""`, the first.
    pub fn in_latest_attempt(task: &Task, replica: &str) -> Option<Self> {
        let (attempt, replica) = (task.attempts.last()?, task.replica(replica).ok()??.name.clone());
        let id = AttemptId { task: task.id.parse().ok()?, number: attempt.number };
        Some(Self { attempt: id, replica, namespace: attempt.namespace.clone() })
    }

    /// Whether its program runs, as far as `task` knows.
    pub fn is_running_in(&self, task: &Task) -> bool {
        let replica = task.replica(&self.replica).ok().flatten();
        task.is_live_attempt(self.attempt.number)
            && replica.is_some_and(|replica| replica.state() == ReplicaState::Running)
    }

    /// The name of its pod or folder. Of a user's text it has only a role, which is plain letters.
    pub fn object_name(&self) -> String {
        format!("yard-{}-{}-{}", self.attempt.task.0.simple(), self.attempt.number, self.replica)
    }

    pub fn from_object_name(namespace: &str, name: &str) -> Option<Self> {
        let mut parts = name.strip_prefix("yard-")?.splitn(3, '-');
        let attempt = AttemptId { task: parts.next()?.parse().ok()?, number: parts.next()?.parse().ok()? };
        Some(Self { attempt, replica: parts.next()?.to_owned(), namespace: namespace.to_owned() })
    }
}
