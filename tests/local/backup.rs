//! Tests backing up SQLite while the server runs, and restoring from the backup.

use std::{cell::RefCell, fs};

use marshalyard::proto::{Reason, TaskState};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_backup_of_a_busy_server_restores_all_that_was_acknowledged_before_it() {
    let (mut site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let code = tar_gz_archive(&[("note", b"packed\n")]);
    let job = json!({"script": "cat note", "code": ana.upload_code(&code).await.unwrap()});
    let done = ana.wait_for_state(&ana.submit(job.clone()).await, TaskState::Succeeded).await;
    // The virtual cluster is drained, so that the next jobs are still queued in the backup.
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;

    // Take the backup while jobs are being submitted continuously.
    let acknowledged = RefCell::new(vec![ana.submit(job.clone()).await]);
    let submit_forever = async {
        loop {
            let id = ana.submit(job.clone()).await;
            acknowledged.borrow_mut().push(id);
        }
    };
    let back_up = async || {
        let arguments = ["backup", "kept/it's 1", "--config", "config.json"];
        FinishedCommand::run(&mut site.server.unconfigured_yard_command(&arguments)).await
    };
    let back_up_under_load = async {
        wait_until("some load", async || acknowledged.borrow().len() >= 3).await;
        let ids_before_backup = acknowledged.borrow().clone();
        back_up().await.expect_success();
        ids_before_backup
    };
    let ids_before_backup = tokio::select! {
        ids = back_up_under_load => ids,
        () = submit_forever => unreachable!(),
    };
    assert_contains(back_up().await.expect_failure(), "is there already");
    let id_after_backup = ana.submit(job).await;

    // Restore the backup.
    site.server.stop(Signal::SIGTERM).await;
    fs::remove_dir_all(site.server.data_dir()).unwrap();
    fs::rename(site.server.folder.path().join("kept/it's 1"), site.server.data_dir()).unwrap();
    // Remove the high-water mark, the file in which the server records how far its database has advanced. A restore on
    // another machine would not have that file.
    fs::remove_dir_all(site.server.folder.path().join(".local/state")).unwrap();
    let ana = site.server.start().await.with_token(ana.token());
    site.server.run_yard(&["token", "confirm"]).await.expect_success();

    assert_eq!((ana.get(&done.id).await, ana.log(&done.id).await), (done, "packed\n".into()));
    ana.try_get(&id_after_backup).await.unwrap_err();
    assert_eq!(site.server.token(), admin.token());

    site.server.run_yard(&["vc", "update", "default", "--undrain"]).await.expect_success();
    for id in ids_before_backup {
        assert_eq!(ana.wait_for_state(&id, TaskState::Paused).await.reason(), Reason::Restored);
        ana.resume(&id).await;
        ana.wait_for_state(&id, TaskState::Succeeded).await;
        assert_eq!(ana.log(&id).await, "packed\n");
    }
}

#[tokio::test]
async fn a_job_that_runs_through_a_restore_runs_once() {
    let (mut site, admin) = Site::started().await;
    let folder = site.server.folder.path().to_owned();
    let data_dir = site.server.data_dir();
    let script = format!("cd {folder:?}; echo once >> runs; until [ -e go ]; do sleep 0.05; done");
    let id = admin.submit(script_spec(&script)).await;
    admin.wait_for_state(&id, TaskState::Running).await;
    let mut backup = site.server.unconfigured_yard_command(&["backup", "kept", "--config", "config.json"]);
    FinishedCommand::run(&mut backup).await.expect_success();

    // Restore the backup, and keep the folders of the job that is still running.
    site.server.stop(Signal::SIGTERM).await;
    fs::rename(&data_dir, folder.join("old")).unwrap();
    fs::rename(folder.join("kept"), &data_dir).unwrap();
    for moved in ["run", "work"] {
        fs::rename(folder.join("old").join(moved), data_dir.join(moved)).unwrap();
    }
    let admin = site.server.start().await;

    fs::write(folder.join("go"), "").unwrap();
    admin.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(fs::read_to_string(folder.join("runs")).unwrap(), "once\n");
}

#[tokio::test]
async fn a_backup_of_an_earlier_format_stays_in_that_format() {
    let site = Site::new().await;
    site.import(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/1/sqlite")).await;

    let data_dir = site.server.data_dir();
    site.server
        .unconfigured_yard_command(&["backup", "copy", "--data-dir", data_dir.to_str().unwrap()])
        .status()
        .await
        .unwrap();

    let copy = fs::read(site.server.folder.path().join("copy/yard.db")).unwrap();
    let mentions = |text: &str| copy.windows(text.len()).any(|window| window == text.as_bytes());
    // A database lists the migrations that it has had. The copy must have had only the first.
    assert!(mentions("tasks_0001") && !mentions("tasks_0002"));
}
