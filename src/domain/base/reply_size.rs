//! This module keeps a task small enough for a gRPC client, which by default refuses a message of more than 4 MiB.

use prost::Message;

use crate::proto::{Replica, Task};

/// The most bytes that one task takes in a reply.
const MAX_TASK_BYTES: usize = 3 << 20;

impl Task {
    /// Leaves out details until the task fits in a reply.
    ///
    /// Older attempts go first. Then the replicas lose their stacks, their launch details (such as the pod definition),
    /// their warnings and their messages, in that order, starting with the last replica. The task's events still have
    /// every warning and message.
    pub fn fitted_to_reply(mut self) -> Self {
        while self.attempts.len() > 1 && self.encoded_len() > MAX_TASK_BYTES {
            self.attempts.remove(0);
        }

        let mut excess_bytes = self.encoded_len().saturating_sub(MAX_TASK_BYTES);
        let trims: [fn(&mut Replica); 4] = [
            |replica| replica.stacks.clear(),
            |replica| replica.swap_launch_details(&mut Replica::default()),
            |replica| replica.warnings.clear(),
            |replica| replica.message.clear(),
        ];
        for trim in trims {
            for replica in self.attempts.iter_mut().flat_map(|attempt| attempt.replicas.iter_mut().rev()) {
                if excess_bytes == 0 {
                    break;
                }
                let size_before = replica.encoded_len();
                trim(replica);
                excess_bytes = excess_bytes.saturating_sub(size_before - replica.encoded_len());
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Attempt;

    #[test]
    fn a_task_of_4096_replicas_with_long_messages_fits_and_keeps_every_replica_and_the_first_messages() {
        let replica = Replica {
            node: "n".repeat(253),
            message: "m".repeat(1500),
            warnings: vec!["w".repeat(200); 16],
            definition: "d".repeat(256),
            ..Replica::default()
        };
        let attempt = Attempt { replicas: vec![replica.clone(); 4096], ..Attempt::default() };
        let task = Task { attempts: vec![attempt; 2], ..Task::default() }.fitted_to_reply();
        assert!(task.encoded_len() <= MAX_TASK_BYTES);
        assert_eq!(task.attempts[0].replicas.len(), 4096);
        assert_eq!(task.attempts[0].replicas[0].message, replica.message);
    }
}
