//! Tests which tasks with idle GPUs the scheduler would pause for the tasks that wait.

use super::*;
use crate::support::world::{job_task_id, timestamp_at};

impl Scenario {
    /// Returns those of the `idle` jobs that are in a waiting job's way, and checks that asking changes no decision.
    fn jobs_to_pause(&mut self, idle: &[usize]) -> Vec<usize> {
        self.run_for(0);
        let SimulatedCluster { scheduler, capacity, now, .. } = &mut self.cluster;
        let idle = Vec::from_iter(idle.iter().copied().map(job_task_id));
        let in_the_way = scheduler.idle_tasks_blocking_queue(&idle, capacity, timestamp_at(*now));
        assert_eq!(self.run_for(0), NO_DECISIONS);
        Vec::from_iter(std::collections::BTreeSet::from_iter(in_the_way.into_iter().map(job_index)))
    }
}

#[test]
fn only_as_many_idle_jobs_are_paused_as_a_waiting_job_needs_and_the_longest_idle_first() {
    let mut scenario = Scenario::new(&[4], &[json!({})]);
    scenario.submit_all(1, &[1, 1, 1, 1], default_fields());
    assert_eq!(scenario.jobs_to_pause(&[2, 0, 1]), [0; 0]);

    scenario.submit(1, 2, default_fields());
    assert_eq!(scenario.jobs_to_pause(&[3]), [0; 0]);
    assert_eq!(scenario.jobs_to_pause(&[2, 0, 1]), [0, 2]);

    // The GPUs of jobs that are stopping already are as good as free.
    scenario.cluster.stop(2, false);
    assert_eq!(scenario.jobs_to_pause(&[0, 1]), [0]);
    scenario.cluster.stop(0, false);
    assert_eq!(scenario.jobs_to_pause(&[1]), [0; 0]);
}

#[test]
fn an_idle_job_stays_if_the_waiting_job_is_held_back_by_its_own_quota() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(4), gpu_quota(4)]);
    let other_teams_job = scenario.start(1, 4, default_fields());
    let own_teams_job = scenario.start(2, 4, default_fields());
    scenario.submit(2, 4, default_fields());
    assert_eq!(scenario.jobs_to_pause(&[other_teams_job]), [0; 0]);
    assert_eq!(scenario.jobs_to_pause(&[other_teams_job, own_teams_job]), [own_teams_job]);
}
