//! Finds which tasks with idle GPUs are in the way of a waiting task, so that no task is paused in vain.
//!
//! Quotas, node fit, topology and reservations all decide whether freed GPUs would help. So the scheduler does not
//! estimate the answer. It runs cycles as if the idle tasks had gone, and throws their decisions away.

use std::collections::HashSet;

use jiff::Timestamp;

use super::{LiveAttempt, Scheduler, SchedulingDecision, SchedulingState, TaskLocation};
use crate::domain::{base::id::TaskId, cluster::node::ClusterCapacity};

impl Scheduler {
    /// Returns those of `idle_tasks` whose resources let a waiting task with GPUs start. The task that has been idle
    /// longest must come first. The scheduler's tasks are the same after the call as before.
    pub fn idle_tasks_blocking_queue(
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

        let mut groups = vec![self.remove_live_tasks(idle_tasks)];
        let helped = &self.gpu_tasks_that_would_start(capacity, now) - &starting_anyway;

        // A group of idle tasks is spared if the same waiting tasks can start without the group's resources. Otherwise
        // it is halved. Each try costs a cycle, and halving keeps the tries few when most idle tasks block nobody.
        let mut blocking = Vec::new();
        while let Some(group) = groups.pop() {
            let tasks = Vec::from_iter(group.iter().map(|(task, _)| *task));
            for (task, attempt) in group {
                self.set_task_state(task, SchedulingState::Live(attempt));
            }
            if helped.is_empty() || helped.is_subset(&self.gpu_tasks_that_would_start(capacity, now)) {
                continue;
            }

            let mut group = self.remove_live_tasks(&tasks);
            if group.len() > 1 {
                let later_half = group.split_off(group.len() / 2);
                groups.extend([group, later_half]);
            } else {
                blocking.extend(tasks);
                removed.extend(group);
            }
        }

        for (task, attempt) in removed {
            self.set_task_state(task, SchedulingState::Live(attempt));
        }
        // The trial cycles may have consumed the queue's pending rechecks, so the next real cycle must check every
        // task.
        self.queue.request_full_recheck();
        blocking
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
