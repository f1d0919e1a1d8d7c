//! These tests cover jobs that continue an ended job from its folder and its newest checkpoint.

use std::fs;

use futures::future::join_all;
use marshalyard::proto::TaskState;
use serde_json::json;

use crate::{site::Site, support::*};

/// A program that goes on from its checkpoint for three steps, but saves only the second of them. It reports the loss
/// that the file `loss` in its code holds.
const TRAIN: &str = r#"step=0; [ -z "$YARD_LATEST_CHECKPOINT" ] || step=$(cat "$YARD_LATEST_CHECKPOINT")
echo "from $step"; echo $step >>starts
for _ in 1 2 3; do step=$((step + 1)); loss $step "$(cat loss)"; done
step=$((step - 1)); echo $step >"$YARD_CHECKPOINT_DIR/at-$step"; report $step "\"checkpoint\": \"saved/at-$step\"""#;

#[tokio::test]
async fn a_continuation_resumes_from_the_newest_checkpoint_with_one_curve_even_with_new_code() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    let old_code = client.upload_code(&tar_gz_archive(&[("loss", b"9")])).await.unwrap();
    let new_code = client.upload_code(&tar_gz_archive(&[("loss", b"5")])).await.unwrap();
    let spec = json!({"script": with_report_functions(TRAIN), "code": old_code, "checkpointDir": "saved"});
    let first = client.wait_for_state(&client.submit(spec).await, TaskState::Succeeded).await;
    let job_folder = site.server.folder.path().join("homes").join(first.spec.as_ref().unwrap().job_path());

    let second = client.rerun(json!({"id": first.id, "continues": true})).await.unwrap();
    // The earlier job's record is not needed once the continuation is stored.
    client.call("DeleteTask", json!({"id": first.id})).await;
    let second = client.wait_for_state(&second.id, TaskState::Succeeded).await;
    assert_eq!((second.rerun_of.as_str(), second.continues), (first.id.as_str(), true));
    assert_eq!(fs::read_to_string(job_folder.join("code/starts")).unwrap(), "0\n2\n");
    assert_eq!(second.submitted_spec.unwrap().job_path, None, "the submitted spec must stay safe to submit again");

    let third = client.rerun(json!({"id": second.id, "continues": true, "spec": {"code": new_code}})).await.unwrap();
    client.wait_for_state(&third.id, TaskState::Succeeded).await;
    assert!(client.log(&third.id).await.starts_with("from 4\n"));
    assert_eq!(format_points(&client.metric_series(&third.id, "loss").await), "1=9 2=9 3=9 4=9 5=5 6=5 7=5");
    assert_eq!(client.checkpoint_summary(&third.id).await, "at-6@6 at-4@4 at-2@2");
    assert_eq!(format_points(&client.metric_series(&second.id, "loss").await), "1=9 2=9 3=9 4=9 5=9");
}

#[tokio::test]
async fn a_continuation_with_new_code_finds_a_relative_checkpoint_although_the_job_has_no_checkpoint_dir() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    let old_code = client.upload_code(&tar_gz_archive(&[("version", b"1")])).await.unwrap();
    let new_code = client.upload_code(&tar_gz_archive(&[("version", b"2")])).await.unwrap();
    let script = with_report_functions(r#"echo weights >saved; report 1 '"checkpoint": "saved"'"#);
    let first = client.submit(json!({"script": script, "code": old_code})).await;
    client.wait_for_state(&first, TaskState::Succeeded).await;

    let changes = json!({"code": new_code, "script": r#"cat "$YARD_LATEST_CHECKPOINT""#});
    let second = client.rerun(json!({"id": first, "continues": true, "spec": changes})).await.unwrap();
    client.wait_for_state(&second.id, TaskState::Succeeded).await;
    assert_eq!(client.log(&second.id).await, "weights\n");
}

#[tokio::test]
async fn of_several_continuations_at_once_only_one_is_stored_and_only_the_newest_job_can_be_continued() {
    let (site, client) = Site::started_without_pods().await;
    client.add_folder_storages(&site.server).await;
    let first = client.submit(script_spec("true")).await;
    client.wait_for_state(&first, TaskState::Succeeded).await;
    client.update_vc(json!({"name": "default", "drained": true}), "").await;
    let continue_job = async |id: &str| client.rerun(json!({"id": id, "continues": true})).await;

    let outcomes = join_all([(); 4].map(|()| continue_job(&first))).await;
    let [second] = Vec::from_iter(outcomes.iter().flatten())[..] else { panic!("{outcomes:?}") };
    for refusal in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
        assert_contains(refusal.message(), &format!("job {} has already continued the folder", second.id));
    }
    assert_contains(continue_job(&second.id).await.unwrap_err().message(), "only a job that has ended");

    client.kill(&second.id).await;
    assert_contains(continue_job(&first).await.unwrap_err().message(), "continue that newer job");
    let request = json!({"id": second.id, "continues": true, "requestId": "once"});
    let third = client.rerun(request.clone()).await.unwrap();
    assert_eq!(client.rerun(request).await.unwrap().id, third.id);

    // Deleting a job in the middle of the chain does not free the folder.
    client.call("DeleteTask", json!({"id": second.id})).await;
    assert_contains(continue_job(&first).await.unwrap_err().message(), &third.id);
}
