//! Finds which tasks with idle GPUs are in the way of a waiting task, so that no task is paused in vain.
//!
//! Quotas, node fit, topology and reservations all decide whether freed GPUs would help. So the scheduler does not
//! estimate the answer. It runs cycles as if the idle tasks had gone, and throws their decisions away.

use std::collections::HashSet;

use jiff::Timestamp;

use super::{LiveAttempt, Scheduler, SchedulingDecision, SchedulingState, TaskLocation};
use crate::domain::{base::id::TaskId, cluster::node::ClusterCapacity};

/// How many idle tasks one call tries to spare. Each try costs a cycle.
const MAX_TASKS_TRIED: usize = 256;

impl Scheduler {
    /// Returns those of `idle_tasks` whose resources let a waiting task with GPUs start. The task that has been idle
    /// longest must come first. The scheduler's tasks are the same after the call as before.
    pub fn idle_tasks_in_the_way(
        &mut self,
        idle_tasks: &[TaskId],
        capacity: &ClusterCapacity,
        now: Timestamp,
    ) -> Vec<TaskId> {
        // Stopping tasks are about to free their resources, and whoever can start on those needs no pause.
        let stopping = self.live_tasks.values().filter(|record| record.live_attempt.is_stopping);
        let stopping =
            Vec::from_iter(stopping.filter(|record| !record.live_attempt.keeps_nodes).map(|record| record.task));
        let mut removed = self.remove_live_tasks(&stopping);
        let starting_anyway = self.gpu_tasks_that_would_start(capacity, now);

        let mut idle = self.remove_live_tasks(&idle_tasks[..idle_tasks.len().min(MAX_TASKS_TRIED)]);
        let helped = &self.gpu_tasks_that_would_start(capacity, now) - &starting_anyway;

        // Each idle task comes back if the same waiting tasks can start without its resources.
        let mut in_the_way = Vec::new();
        while let Some((task, attempt)) = idle.pop() {
            self.set_task_state(task, SchedulingState::Live(attempt));
            if !helped.is_empty() && !helped.is_subset(&self.gpu_tasks_that_would_start(capacity, now)) {
                removed.extend(self.remove_live_tasks(&[task]));
                in_the_way.push(task);
            }
        }

        for (task, attempt) in removed {
            self.set_task_state(task, SchedulingState::Live(attempt));
        }
        // The discarded cycles may have used up checks for tasks to set aside.
        self.queue.request_full_recheck();
        in_the_way
    }

    /// Makes the live tasks among `tasks` absent, and returns them with their attempts.
    fn remove_live_tasks(&mut self, tasks: &[TaskId]) -> Vec<(TaskId, LiveAttempt)> {
        let mut removed = Vec::new();
        for &task in tasks {
            if let Some(&TaskLocation::LiveTasks(vc, order)) = self.task_locations.get(&task) {
                removed.push((task, self.live_tasks[&(vc, order)].live_attempt.clone()));
                self.set_task_state(task, SchedulingState::Absent);
            }
        }
        removed
    }

    /// The queued tasks with GPUs that a cycle would start now, with or without preempting others.
    fn gpu_tasks_that_would_start(&mut self, capacity: &ClusterCapacity, now: Timestamp) -> HashSet<TaskId> {
        let decisions = self.run_cycle(capacity, now).decisions;
        let starts = |decision: &&SchedulingDecision| {
            matches!(decision, SchedulingDecision::Admit(..) | SchedulingDecision::Preempt(_))
        };
        let has_gpus = |task: &TaskId| {
            self.queue.find_task(*task).is_some_and(|(class, _)| class.request.demand.requested.gpus > 0)
        };
        decisions.iter().filter(starts).map(SchedulingDecision::task).filter(has_gpus).collect()
    }
}
