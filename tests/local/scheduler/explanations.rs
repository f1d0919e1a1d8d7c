//! Tests the scheduler's explanations of why a task waits, and that the estimated start times come true.
//!
//! `Scenario::new` takes the GPUs of each node and the quota of each virtual cluster. `submit` and `start` take a
//! virtual cluster's number, the GPUs of each replica, and spec fields. Jobs are numbered from 0, in the order of
//! submission.

use marshalyard::{
    domain::base::time,
    proto::{Explanation, ResourceKind, Shortage, Wait},
    scheduler::{ExplainAnswer, ExplainDepth, ExplainQuery, ExplainSubject},
};

use super::*;
use crate::support::world::{job_task_id, millis_since_start, timestamp_at};

/// Runs a scheduling cycle without applying its decisions, and returns an answer for each subject.
pub fn explain_subjects(
    cluster: &mut SimulatedCluster,
    subjects: &[ExplainSubject],
    depth: ExplainDepth,
) -> Vec<Option<ExplainAnswer>> {
    let query = ExplainQuery { subjects: subjects.to_vec(), depth };
    cluster.scheduler.run_cycle_and_explain(&cluster.capacity, timestamp_at(cluster.now), &[query]).1.remove(0)
}

impl Scenario {
    /// Returns the explanation of the job's wait, and the numbers of the jobs that are in its way.
    pub fn explain(&mut self, job: usize) -> (Explanation, Vec<usize>) {
        self.run_for(0);
        let subjects = [ExplainSubject::Existing(job_task_id(job))];
        let answer = explain_subjects(&mut self.cluster, &subjects, ExplainDepth::Full(200)).pop().unwrap().unwrap();
        (answer.explanation, answer.blockers.iter().map(|(blocker, _)| job_index(blocker.id)).collect())
    }
}

fn estimated_start(explanation: &Explanation) -> Option<Millis> {
    time::from_proto(explanation.estimated_start_time).map(millis_since_start)
}

#[test]
fn a_task_that_is_short_of_quota_is_told_the_numbers_the_holders_its_place_and_what_would_help() {
    let mut scenario = Scenario::new(&[8], &[json!({"gpus": {"a100": 4}})]);
    scenario.start(1, 2, json!({"maxRunTime": "2h"}));
    scenario.start(1, 1, json!({"maxRunTime": "1h"}));
    scenario.submit_all(1, &[3, 4], json!({"maxRunTime": "30m"}));

    let (explanation, blockers) = scenario.explain(2);
    assert_eq!(
        (explanation.wait(), explanation.position, explanation.queue_length, blockers),
        (Wait::Quota, 1, 2, vec![1, 0])
    );
    assert_eq!(explanation.summary, "It needs 3 GPUs of type a100, and the quota of vc1 has 1 left of 4.");
    let shortage = Shortage {
        resource: ResourceKind::Gpus.into(),
        gpu_type: "a100".into(),
        needed: 3,
        available: 1,
        ..Shortage::default()
    };
    assert_eq!(explanation.shortage, Some(shortage));
    assert_eq!(explanation.remedies, ["As a preemptible task it would start now.", "With 1 GPU it would start now."]);

    let later = scenario.explain(3).0;
    assert_eq!(
        (later.position, estimated_start(&explanation), estimated_start(&later)),
        (2, Some(2 * HOUR), Some(150 * MINUTE))
    );
    scenario.run_for(3 * HOUR);
    assert_eq!(
        (scenario.cluster.jobs[2].started_at, scenario.cluster.jobs[3].started_at),
        (estimated_start(&explanation), estimated_start(&later))
    );
}

#[test]
fn a_task_that_is_short_of_nodes_is_told_what_exactly() {
    for (gpus, fields, summary) in [
        (
            4,
            default_fields(),
            "It needs 4 GPUs on one node, and no node has more than 3 free, of 5 in all. \
             Pods that are not Marshalyard's hold 1.",
        ),
        (
            6,
            pinned_to("n0"),
            "It needs 6 GPUs, and the nodes have 3 free (left out: 1 node outside its selector or affinity).",
        ),
        (
            3,
            json!({"pytorch": {"nodes": 2}}),
            "Its replicas need 6 GPUs, and the nodes have 5 free. Pods that are not Marshalyard's hold 1.",
        ),
        (1, json!({"resources": {"cpu": "10"}}), "It needs 10 CPUs, and the nodes have 8 free."),
    ] {
        let mut scenario = Scenario::new(&[8, 8], &[json!({})]);
        scenario.edit_node(1, |node| node.used_by_other_pods.gpus = 1);
        scenario.submit_all(1, &[5, 5], json!({"resources": {"cpu": "60"}}));
        let job = scenario.submit(1, gpus, fields);

        let (explanation, blockers) = scenario.explain(job);
        assert_eq!(
            (explanation.wait(), &*explanation.summary, estimated_start(&explanation)),
            (Wait::Nodes, summary, None)
        );
        assert!(blockers.contains(&1));
    }
}

#[test]
fn a_task_that_is_held_back_is_told_for_whom_and_how_it_could_pass() {
    let mut scenario = Scenario::new(&[8], &[json!({})]);
    scenario.start(1, 4, json!({"maxRunTime": "1h"}));
    scenario.submit(1, 8, json!({"maxRunTime": "1h"}));
    scenario.run_for(MINUTE);
    let job = scenario.submit(1, 1, default_fields());

    let (explanation, blockers) = scenario.explain(job);
    assert_eq!(
        (explanation.wait(), blockers, estimated_start(&explanation)),
        (Wait::Reservation, vec![1], Some(2 * HOUR))
    );
    assert_eq!(explanation.summary, "The free capacity is held for a task ahead of it that needs 8 GPUs.");
    let remedies = ["As a preemptible task", "With a max_run_time of 58m or less", "With a priority above 100"];
    assert_eq!(explanation.remedies, remedies.map(|how| format!("{how} it would start now.")));
}

#[test]
fn a_preemptor_is_told_that_its_victims_are_still_protected_and_then_that_they_are_stopping() {
    let mut scenario =
        Scenario::with_nodes([gpu_node("n0", "a100", 8), gpu_node("n1", "t4", 8)], &[gpu_quota(0), gpu_quota(8)]);
    scenario.start(1, 8, preemptible());
    let job = scenario.submit(2, 8, json!({"resources": {"gpuType": "a100"}}));

    let explanation = scenario.explain(job).0;
    assert!(
        explanation.summary.ends_with("The minimum run time still protects 1 preemptible task."),
        "{explanation:?}"
    );
    assert_eq!(
        (estimated_start(&explanation), explanation.remedies),
        (Some(10 * SECOND), vec!["With GPU type t4 it would start now.".into()])
    );

    scenario.run_for(10 * SECOND);
    let (explanation, stopping) = scenario.explain(job);
    assert_eq!((explanation.wait(), stopping), (Wait::StoppingTasks, vec![0]));
}

#[test]
fn a_proposal_gets_the_answer_that_it_gets_once_it_is_submitted() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(4)]);
    scenario.submit_all(1, &[3, 3], json!({"maxRunTime": "1h"}));
    scenario.run_for(0);
    let job = scenario.submit(1, 2, default_fields());
    let SchedulingState::Waiting(waiting_task) = scenario.cluster.jobs[job].scheduling_state.clone() else {
        unreachable!()
    };
    let (when_submitted, _) = scenario.explain(job);

    // Withdraw the job, and ask about the same job as a proposal, which is a task that has not been submitted.
    scenario.cluster.stop(job, false);
    let subjects = [ExplainSubject::Proposed(waiting_task)];
    let answer = explain_subjects(&mut scenario.cluster, &subjects, ExplainDepth::Full(200)).pop().unwrap().unwrap();

    assert_eq!(answer.explanation, when_submitted);
}
