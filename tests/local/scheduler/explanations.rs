//! What a waiting task is told, and that it is true.

use marshalyard::{
    domain::base::time,
    proto::{Explanation, ResourceKind, Shortage, Wait},
    scheduler::{ExplainAnswer, ExplainDepth, ExplainQuery, ExplainSubject},
};

use super::*;
use crate::support::world::{job_task_id, millis_since_start, timestamp_at};

pub fn ask_about(
    world: &mut SimulatedCluster,
    subjects: &[ExplainSubject],
    depth: ExplainDepth,
) -> Vec<Option<ExplainAnswer>> {
    let question = ExplainQuery { subjects: subjects.to_vec(), depth };
    world.scheduler.run_cycle_and_explain(&world.capacity, timestamp_at(world.now), &[question]).1.remove(0)
}

impl Scene {
    /// With the jobs that it waits for.
    fn explain(&mut self, job: usize) -> (Explanation, Vec<usize>) {
        self.pass(0);
        let answer = ask_about(&mut self.0, &[ExplainSubject::Existing(job_task_id(job))], ExplainDepth::Full(200))
            .pop()
            .unwrap()
            .unwrap();
        (answer.explanation, answer.blockers.iter().map(|(head, _)| job_index(head.id)).collect())
    }
}

fn start(explanation: &Explanation) -> Option<Millis> {
    time::from_proto(explanation.estimated_start_time).map(millis_since_start)
}

#[test]
fn a_task_that_is_short_of_quota_is_told_the_numbers_the_holders_its_place_and_what_would_help() {
    let mut scene = Scene::new(&[8], &[json!({"gpus": {"a100": 4}})]);
    scene.start(1, 2, json!({"maxRunTime": "2h"}));
    scene.start(1, 1, json!({"maxRunTime": "1h"}));
    scene.submit_all(1, &[3, 4], json!({"maxRunTime": "30m"}));
    let (told, holders) = scene.explain(2);
    assert_eq!((told.wait(), told.position, told.queue_length, holders), (Wait::Quota, 1, 2, vec![1, 0]));
    assert_eq!(told.summary, "It needs 3 GPUs of type a100, and the quota of vc1 has 1 left of 4.");
    let shortage = Shortage {
        resource: ResourceKind::Gpus.into(),
        gpu_type: "a100".into(),
        needed: 3,
        available: 1,
        on_one_node: false,
    };
    assert_eq!(told.shortage, Some(shortage));
    assert_eq!(told.remedies, ["As preemptible it would start now.", "With 1 GPU it would start now."]);

    let later = scene.explain(3).0;
    assert_eq!((later.position, start(&told), start(&later)), (2, Some(2 * HOUR), Some(150 * MINUTE)));
    scene.pass(3 * HOUR);
    assert_eq!((scene.0.jobs[2].started_at, scene.0.jobs[3].started_at), (start(&told), start(&later)));
}

#[test]
fn a_task_that_is_short_of_nodes_is_told_what_exactly() {
    for (gpus, fields, summary) in [
        (
            4,
            plain(),
            "It needs 4 GPUs on one node, and no node has more than 3 free, of 5 in all. Pods that are not Marshalyard's hold 1.",
        ),
        (
            6,
            on("n0"),
            "It needs 6 GPUs, and the nodes have 3 free (left out: 1 node outside its selector or affinity).",
        ),
        (
            3,
            json!({"pytorch": {"nodes": 2}}),
            "Its replicas need 6 GPUs, and the nodes have 5 free. Pods that are not Marshalyard's hold 1.",
        ),
        (1, json!({"resources": {"cpu": "10"}}), "It needs 10 CPUs, and the nodes have 8 free."),
    ] {
        let mut scene = Scene::new(&[8, 8], &[json!({})]);
        scene.edit_node(1, |node| node.used_by_other_pods.gpus = 1);
        scene.submit_all(1, &[5, 5], json!({"resources": {"cpu": "60"}}));
        let job = scene.submit(1, gpus, fields);
        let (told, holders) = scene.explain(job);
        assert_eq!((told.wait(), &*told.summary, start(&told)), (Wait::Nodes, summary, None));
        assert!(holders.contains(&1));
    }
}

#[test]
fn q1_a_task_that_is_held_back_is_told_for_whom_and_how_it_could_pass() {
    let mut scene = Scene::new(&[8], &[json!({})]);
    scene.start(1, 4, json!({"maxRunTime": "1h"}));
    scene.submit(1, 8, json!({"maxRunTime": "1h"}));
    scene.pass(MINUTE);
    let job = scene.submit(1, 1, plain());
    let (told, keepers) = scene.explain(job);
    assert_eq!((told.wait(), keepers, start(&told)), (Wait::Reservation, vec![1], Some(2 * HOUR)));
    assert_eq!(told.summary, "The free room is held for a task ahead of it that needs 8 GPUs.");
    let remedies = ["As preemptible", "With a max_run_time of 58m or less", "With a priority above 100"];
    assert_eq!(told.remedies, remedies.map(|how| format!("{how} it would start now.")));
}

#[test]
fn a_task_for_which_others_stop_or_will_is_told_so() {
    let mut scene = Scene::on([gpu_node("n0", "a100", 8), gpu_node("n1", "t4", 8)], &[any(0), any(8)]);
    scene.start(1, 8, preemptible());
    let job = scene.submit(2, 8, json!({"resources": {"gpuType": "a100"}}));
    let told = scene.explain(job).0;
    assert!(told.summary.ends_with("The minimum run time still protects 1 preemptible task."), "{told:?}");
    assert_eq!((start(&told), told.remedies), (Some(10 * SECOND), vec!["With GPU type t4 it would start now.".into()]));
    scene.pass(10 * SECOND);
    let (told, stopping) = scene.explain(job);
    assert_eq!((told.wait(), stopping), (Wait::StoppingTasks, vec![0]));
}

#[test]
fn a_proposal_gets_the_answer_that_it_gets_once_it_is_submitted() {
    let mut scene = Scene::new(&[8], &[any(4)]);
    scene.submit_all(1, &[3, 3], json!({"maxRunTime": "1h"}));
    scene.pass(0);
    let job = scene.submit(1, 2, plain());
    let (SchedulingState::Waiting(claim), (submitted, _)) =
        (scene.0.jobs[job].scheduling_state.clone(), scene.explain(job))
    else {
        unreachable!()
    };
    scene.0.stop(job, false);
    assert_eq!(
        ask_about(&mut scene.0, &[ExplainSubject::Proposed(claim)], ExplainDepth::Full(200))
            .pop()
            .unwrap()
            .unwrap()
            .explanation,
        submitted
    );
}
