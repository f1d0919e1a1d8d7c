//! These tests check that killing a task kills its descendants, also when writes share one commit.

use serde_json::json;

use super::simulated_server::{MINUTE, SimulatedServer};
use crate::{domain::tenancy::access::TaskOperation, launcher::fake::ReplicaScript, proto::TaskState};

#[tokio::test]
async fn a_job_whose_parent_is_deleted_in_the_commit_that_creates_it_is_killed_with_its_grandparent() {
    let server = SimulatedServer::start(1).await;
    let grandparent = server.submit(json!({}), |_, _| ReplicaScript::RunUntilStopped).await;
    let succeed = |_, _: &str| ReplicaScript::Exit { after: MINUTE, code: 0 };
    let parent = server.submit(json!({"parent": grandparent.to_string()}), succeed).await;
    server.wait_for_state(parent, TaskState::Succeeded).await;

    // The writer runs on this test's thread, so it finds both writes in its queue and commits them together.
    let child_spec = json!({"parent": parent.to_string()});
    let submission = server.prepare_submission(child_spec, |_, _| ReplicaScript::RunUntilStopped).await;
    let deletion = server.authorize(parent, TaskOperation::Delete).await;
    let (child, _) = tokio::try_join!(
        biased;
        server.store.submit_task(submission),
        server.store.apply_user_operations(vec![deletion])
    )
    .unwrap();

    server.apply(grandparent, TaskOperation::Kill).await;
    server.wait_for_state(child.id.parse().unwrap(), TaskState::Killed).await;
}

#[tokio::test]
async fn a_job_whose_nearest_ancestors_are_deleted_in_one_commit_is_killed_with_the_ancestor_above_them() {
    let server = SimulatedServer::start(1).await;
    let root = server.submit(json!({}), |_, _| ReplicaScript::RunUntilStopped).await;
    let mut parent = root;
    let mut deletions = Vec::new();
    for _ in 0..3 {
        let succeed = |_, _: &str| ReplicaScript::Exit { after: MINUTE, code: 0 };
        parent = server.submit(json!({"parent": parent.to_string()}), succeed).await;
        server.wait_for_state(parent, TaskState::Succeeded).await;
        deletions.push(server.authorize(parent, TaskOperation::Delete).await);
    }
    let child = server.submit(json!({"parent": parent.to_string()}), |_, _| ReplicaScript::RunUntilStopped).await;

    assert_eq!(server.store.apply_user_operations_where_possible(deletions).await.unwrap(), 3);
    server.apply(root, TaskOperation::Kill).await;
    server.wait_for_state(child, TaskState::Killed).await;
}
