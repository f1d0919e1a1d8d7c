//! This test fills the disk of a server that runs on SQLite. It is in this suite because mounting a small disk needs
//! root.

use std::{fs, path::PathBuf, process::Command};

use marshalyard::proto::TaskState;
use serde_json::json;

use crate::support::*;

/// A file system in memory, mounted for as long as this value lives.
struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(folder: PathBuf) -> Self {
        fs::create_dir(&folder).unwrap();
        let mounted = Command::new("mount").args(["-t", "tmpfs", "-o", "size=128m", "tmpfs"]).arg(&folder).status();
        assert!(mounted.unwrap().success());
        Self(folder)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        marshalyard::launcher::local::stop_all_replicas(&self.0);
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[tokio::test]
async fn on_a_full_disk_the_server_names_the_cause_restarts_and_lets_tasks_be_killed_and_deleted() {
    let mut server = Server::new(json!({}));
    let _disk = SmallDisk::mount(server.data_dir());
    let client = server.start().await;
    let with_large_log = client.submit(script_spec("head -c 30000000 /dev/urandom")).await;
    client.wait_for_state(&with_large_log, TaskState::Succeeded).await;

    // This job takes every byte that becomes free, for as long as it runs.
    let fill = "set +e; while :; do cat /dev/zero >>filler 2>/dev/null; echo full; sleep 0.01; done";
    let filler = client.submit(script_spec(fill)).await;
    wait_until("a full disk", async || nix::sys::statvfs::statvfs(&server.data_dir()).unwrap().blocks_available() == 0)
        .await;

    let refusal = client.call_expecting_error("SubmitJob", json!({"spec": script_spec("true")})).await;
    assert_contains(refusal, "ResourceExhausted: the database's disk is full");
    let doctor = server.run_yard(&["doctor"]).await;
    assert_eq!(doctor.exit_code, Some(1));
    assert_contains(doctor.stdout, "The disk is full");

    client.kill(&filler).await;
    client.wait_for_state(&filler, TaskState::Killed).await;
    server.crash().await;
    let client = server.start().await;

    let log_file_size = || fs::metadata(server.data_dir().join("yard.logs.db")).unwrap().len();
    server.run_yard(&["delete", &with_large_log]).await.expect_success();
    wait_until("the deleted log's space", async || log_file_size() < 4 << 20).await;
    server.run_yard(&["delete", &filler]).await.expect_success();
    wait_until("room for a job", async || client.try_submit(script_spec("true"), "").await.is_ok()).await;
    assert_eq!(client.run_and_get_log(script_spec("echo again")).await, "again\n");
    server.run_yard(&["doctor"]).await.expect_success();
}
