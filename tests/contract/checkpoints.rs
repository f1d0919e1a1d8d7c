//! These tests check which checkpoint a later attempt resumes from.

use std::fs;

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_resumed_job_gets_the_newest_reported_checkpoint_that_still_exists_and_no_file_is_touched() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    let script = with_report_functions(
        r#"if [ $YARD_ATTEMPT = 2 ]; then echo "from $(cat "$YARD_LATEST_CHECKPOINT/weights")"; exit; fi
        cd "$YARD_CHECKPOINT_DIR"; [ -z "$YARD_LATEST_CHECKPOINT" ] || exit 9
        mkdir 'step 2' emptied; echo 1 >first.pt; echo 2 >'step 2/weights'; echo 4 >newest.pt; echo 5 >stray.pt
        report 1 '"checkpoint": "first.pt"'; report 2 "\"checkpoint\": \"$(pwd -P)/step 2\""
        report 3 '"checkpoint": "emptied"'; report 4 "\"checkpoint\": \"$YARD_CHECKPOINT_DIR/newest.pt\""
        sleep 300"#,
    );
    let id = client.submit(json!({"script": script, "jobPath": "run", "checkpointDir": "/job/saved"})).await;
    wait_until("the reports", async || {
        client.checkpoint_summary(&id).await == "newest.pt@4 emptied@3 step 2@2 first.pt@1"
    })
    .await;

    // The test deletes the newest reported checkpoint, and the second newest is an empty folder. So the job must resume
    // from step 2.
    client.pause(&id).await;
    client.wait_for_state(&id, TaskState::Paused).await;
    let checkpoint_folder = site.server.folder.path().join("homes/admin/run/saved");
    fs::remove_file(checkpoint_folder.join("newest.pt")).unwrap();
    client.resume(&id).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;

    assert_contains(client.log(&id).await, "from 2\n");
    assert_eq!(client.checkpoint_summary(&id).await, "step 2@2 first.pt@1 stray.pt?");
    assert_contains(client.warnings(&id).await.concat(), "/saved/newest.pt, has vanished. This attempt goes back to /");
    assert_eq!(fs::read_dir(checkpoint_folder).unwrap().count(), 4);
    // The server lists checkpoints through a short-lived replica of its own, called a file-access replica.
    wait_until("the file-access replica to be removed", async || site.replicas().await.is_empty()).await;
}

#[tokio::test]
async fn a_retry_resumes_from_the_checkpoint_that_tensorflows_state_file_names() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    let script = r#"[ $YARD_ATTEMPT = 1 ] || exec echo "${YARD_LATEST_CHECKPOINT#"$YARD_CHECKPOINT_DIR"}"
        cd "$YARD_CHECKPOINT_DIR"; touch ckpt-100.index ckpt-100.data-00000-of-00001 ckpt-200.data-00000-of-00001
        echo 'model_checkpoint_path: "ckpt-100"' >checkpoint; exit 1"#;
    let spec =
        json!({"script": script, "mounts": [{"storage": "sets"}], "checkpointDir": "/mnt/sets/{id}", "maxRetries": 1});
    let id = client.wait_for_state(&client.submit(spec).await, TaskState::Succeeded).await.id;

    assert_eq!(
        (&*client.log(&id).await, &*client.checkpoint_summary(&id).await),
        ("/ckpt-100\n", "ckpt-100@100 ckpt-200?")
    );
    assert!(site.server.folder.path().join("sets").join(id).join("checkpoint").exists());
}

#[tokio::test]
async fn a_job_whose_checkpoints_cannot_be_listed_fails_instead_of_starting_over() {
    let mut site = Site::new().await;
    site.server.config["tasks"]["max_faults"] = json!(0);
    let client = site.server.start().await;
    client.add_folder_storages(&site.server).await;

    // The first attempt replaces the checkpoint folder, or its parent, with a file.
    for folder in ["$YARD_CHECKPOINT_DIR", "${YARD_CHECKPOINT_DIR%/*}"] {
        let script = format!(r#"echo ran; rm -r "{folder}"; touch "{folder}"; exit 1"#);
        let id = client.submit(json!({"script": script, "checkpointDir": "/job/all/saved", "maxRetries": 1})).await;
        assert_eq!(
            (client.wait_for_state(&id, TaskState::Failed).await.reason(), &*client.log(&id).await),
            (Reason::CheckpointsUnreadable, "ran\n")
        );
        assert_contains(client.get(&id).await.message, "/all");
    }
}
