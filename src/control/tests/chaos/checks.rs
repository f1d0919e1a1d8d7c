//! Checks the history of one round of the chaos test.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::{
    clients::{GPUS_PER_REPLICA, SubmittedJob},
    faults::NodeOutage,
};
use crate::{
    control::tests::simulated_server::SimulatedServer,
    domain::base::time,
    launcher::fake::{GPUS_PER_NODE, ReplicaEvent},
    proto::{Attempt, Event, EventType, Reason, Task, TaskState},
    store::{EventScope, LogFilter},
};

/// What the clients saw in one round, and what was done to the nodes.
pub struct RoundHistory {
    pub jobs: Vec<SubmittedJob>,
    pub watched_events: Vec<(i64, Event)>,
    pub node_outages: Vec<NodeOutage>,
}

/// Returns the tasks that are waiting or live.
pub async fn unfinished_tasks(server: &SimulatedServer) -> Vec<Task> {
    let states = [&TaskState::LIVE[..], &[TaskState::Queued, TaskState::Unapproved, TaskState::Paused]].concat();
    let mut tasks = Vec::new();
    for id in server.store.system().task_ids_in_states(&states).await.unwrap() {
        tasks.push(server.get(id).await);
    }
    tasks
}

impl RoundHistory {
    /// Makes all checks, and returns how many attempts the jobs had.
    pub async fn check(&self, server: &SimulatedServer) -> usize {
        assert_eq!(unfinished_tasks(server).await, []);
        assert!(server.launcher.is_empty(), "a replica or a peer service was left behind");
        check_replica_history(&server.launcher.history());
        self.check_events(server).await;

        let mut attempt_count = 0;
        for job in &self.jobs {
            let task = server.get(job.id).await;
            self.check_outcome(job, &task);
            self.check_log(server, job, &task).await;
            attempt_count += task.attempt_number() as usize;
        }
        attempt_count
    }

    /// Checks that the watcher got exactly the stored events, and that they name each acknowledged job and no other.
    async fn check_events(&self, server: &SimulatedServer) {
        let scope = EventScope::AllVisible(server.admin().await.authorize_search());
        let mut stored = Vec::<(i64, Event)>::new();
        loop {
            let page = server.store.read_events(&scope, stored.last().map_or(0, |(seq, _)| *seq)).await.unwrap();
            stored.extend(page.events);
            if !page.has_more {
                break;
            }
        }
        assert!(self.watched_events == stored, "the watcher's events differ from the stored events");

        let ends = stored.iter().filter(|(_, event)| event.r#type() == EventType::State && event.state().has_ended());
        let mut ended_ids = Vec::from_iter(ends.map(|(_, event)| event.task_id.clone()));
        ended_ids.sort();
        let acknowledged_ids = BTreeSet::from_iter(self.jobs.iter().map(|job| job.id.to_string()));
        assert_eq!(ended_ids, Vec::from_iter(acknowledged_ids), "each acknowledged job must end once");
    }

    /// Whether one of the attempt's nodes was lost or cut off during the attempt.
    fn had_node_outage(&self, attempt: &Attempt) -> bool {
        let [start, end] = [attempt.create_time, attempt.end_time].map(|time| time::from_proto(time).unwrap());
        self.node_outages.iter().any(|NodeOutage { node, period }| {
            period.start <= end
                && start <= period.end
                && attempt.replicas.iter().any(|replica| replica.assigned_node == *node)
        })
    }

    /// Checks that the job has ended as its client expects, and that there was a cause for each of its attempts.
    fn check_outcome(&self, job: &SubmittedJob, task: &Task) {
        let is_killed = job.was_kill_requested && task.state() == TaskState::Killed;
        assert!(is_killed || task.state() == TaskState::Succeeded, "{task:#?}");

        let Some((last, earlier)) = task.attempts.split_last() else { return };
        assert!(is_killed || last.reason() == Reason::Completed, "{task:#?}");
        for attempt in earlier {
            let has_cause = match attempt.reason() {
                Reason::NonzeroExit => job.fails_once && attempt.number == 1,
                Reason::Preempted => task.is_preemptible(),
                Reason::NodeLost | Reason::ReplicaLost => self.had_node_outage(attempt),
                _ => false,
            };
            assert!(has_cause, "attempt {} was repeated without a cause: {task:#?}", attempt.number);
        }
    }

    /// Checks that the followed log is the stored log, and that it has each line that a replica printed exactly once.
    async fn check_log(&self, server: &SimulatedServer, job: &SubmittedJob, task: &Task) {
        let stored = server.store.read_log(&server.read_permit(job.id).await, &LogFilter::default(), 0).await.unwrap();
        assert_eq!(job.followed_log, stored);

        let mut outputs = BTreeMap::<_, String>::new();
        let mut logs_with_gaps = HashSet::new();
        for chunk in stored {
            if chunk.is_gap {
                // Only the output of a killed job may be dropped while the disk is full, and the log then says so.
                assert!(job.was_kill_requested, "{chunk:?}");
                logs_with_gaps.insert((chunk.attempt, chunk.replica));
            } else {
                *outputs.entry((chunk.attempt, chunk.replica)).or_default() += str::from_utf8(&chunk.data).unwrap();
            }
        }
        for attempt in &task.attempts {
            for replica in &attempt.replicas {
                let key = (attempt.number, replica.name.clone());
                let output = outputs.get(&key).map_or("", String::as_str);
                let whole_outputs = ["finished", "saved"].map(|end| format!("started {}\n{end}\n", attempt.number));
                // Output that is still on a node when the node stops answering cannot be collected.
                let must_be_whole =
                    replica.exit_code.is_some() && !logs_with_gaps.contains(&key) && !self.had_node_outage(attempt);
                let is_right = |whole: &String| if must_be_whole { whole == output } else { whole.starts_with(output) };
                assert!(whole_outputs.iter().any(is_right), "{key:?} has the output {output:?}: {task:#?}");
            }
        }
    }
}

/// Checks that no replica was created twice, that no two attempts of a task existed at once, and that no node ever had
/// more replicas than it has GPUs for.
fn check_replica_history(history: &[ReplicaEvent]) {
    let mut ever_created = HashSet::new();
    let mut existing = HashMap::new();
    for event in history {
        match event {
            ReplicaEvent::Created { handle, node } => {
                assert!(ever_created.insert(handle), "{handle:?} was created twice");
                existing.insert(handle, node);
                let of_task = existing.keys().filter(|other| other.attempt.task == handle.attempt.task);
                let attempts = BTreeSet::from_iter(of_task.map(|other| other.attempt.number));
                assert_eq!(attempts.len(), 1, "{handle:?} was created beside another attempt");
                let used_gpus = existing.values().filter(|other| **other == node).count() * GPUS_PER_REPLICA;
                assert!(used_gpus <= GPUS_PER_NODE as usize, "{handle:?} was created on the full node {node}");
            }
            ReplicaEvent::Removed(handle) => drop(existing.remove(handle)),
        }
    }
}
