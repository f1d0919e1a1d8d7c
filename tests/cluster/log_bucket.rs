//! This test moves logs to a real S3 server, SeaweedFS, from SQLite and from PostgreSQL.

use std::process::Stdio;

use futures::TryStreamExt;
use marshalyard::proto::TaskState;
use object_store::{
    ObjectStore, ObjectStoreExt,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
};
use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::{
    site::{Site, required_env},
    support::*,
};

const BUCKET: &str = "yard";
const ACCESS_KEY: &str = "test";
const SECRET_KEY: &str = "open-sesame";
/// Prints 300,000 numbered lines, and so several chunks, in each of two attempts.
const SCRIPT: &str = "seq -f \"$YARD_ATTEMPT %g\" 300000; [ $YARD_ATTEMPT = 2 ]";

/// SeaweedFS on a loopback address of its own, with one bucket.
struct S3Server {
    endpoint: String,
    client: AmazonS3,
    _process: Child,
    _folder: tempfile::TempDir,
}

impl S3Server {
    async fn start() -> Self {
        let [a, b, ..] = uuid::Uuid::new_v4().into_bytes();
        let host = format!("127.{a}.{b}.3");
        let folder = tempfile::tempdir().unwrap();
        let credentials = json!([{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]);
        let identities = json!({"identities": [{"name": "yard", "credentials": credentials, "actions": ["Admin"]}]});
        std::fs::write(folder.path().join("s3.json"), identities.to_string()).unwrap();

        let mut command = Command::new(format!("{}/weed", required_env("YARD_TEST_APPS")));
        command.args(["server", "-dir=.", "-s3", "-s3.config=s3.json", "-ip", &host, "-ip.bind", &host]);
        command.args(["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=16"]);
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        command.current_dir(folder.path()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
        let process = command.spawn().expect("SeaweedFS is not installed; use tests/cluster/run");

        marshalyard::tls_provider::install_default();
        let endpoint = format!("http://{host}:8333");
        let builder = AmazonS3Builder::new().with_endpoint(&endpoint).with_allow_http(true).with_bucket_name(BUCKET);
        let client = builder.with_access_key_id(ACCESS_KEY).with_secret_access_key(SECRET_KEY).build().unwrap();
        // SeaweedFS creates a bucket when an admin first writes to it.
        wait_until("SeaweedFS to start", async || client.put(&"ready".into(), "x".into()).await.is_ok()).await;
        Self { endpoint, client, _process: process, _folder: folder }
    }

    /// Lists the objects that hold the task's log.
    async fn objects_of(&self, task: &str) -> Vec<Path> {
        let objects: Vec<_> = self.client.list(Some(&"team logs".into())).try_collect().await.unwrap();
        objects.into_iter().map(|object| object.location).filter(|path| path.as_ref().contains(task)).collect()
    }
}

/// Restarts the server, or starts it, with its bucket at `endpoint`.
async fn start_with_endpoint(server: &mut Server, endpoint: &str) -> Client {
    if !server.banner.is_empty() {
        server.crash().await;
    }
    let url = format!("s3://{BUCKET}/team logs/");
    server.config["log_bucket"] = json!({"url": url, "endpoint": endpoint, "interval": "100ms"});
    server.start().await
}

/// Reads a log in each way that the API has: whole, its end, one attempt, and by searching.
async fn read_in_every_way(client: &Client, id: &str) -> Vec<Value> {
    let mut replies = vec![client.call("SearchLog", json!({"taskId": id, "text": "123456"})).await];
    for mut request in [json!({}), json!({"tail": 100_000}), json!({"attempt": 1})] {
        request["taskId"] = json!(id);
        let stream = client.open_stream("StreamLogs", request).await.map(tonic::Response::new);
        replies.extend(collect_stream(stream).await.unwrap());
    }
    replies
}

async fn check_logs_in_bucket(server: &mut Server, s3: &S3Server) {
    server.env.extend([("AWS_ACCESS_KEY_ID", ACCESS_KEY.into()), ("AWS_SECRET_ACCESS_KEY", SECRET_KEY.into())]);
    let closed_endpoint = format!("http://{}", server.address_with_port(1));

    // While the bucket is down, logs stay in the database.
    let admin = start_with_endpoint(server, &closed_endpoint).await;
    let running = admin.submit(script_spec("echo running; sleep 300")).await;
    let deleted = admin.submit(script_spec("echo deleted")).await;
    let id = admin.submit(json!({"script": SCRIPT, "maxRetries": 1})).await;
    admin.wait_for_log_text(&running, "running").await;
    admin.wait_for_state(&deleted, TaskState::Succeeded).await;
    admin.wait_for_state(&id, TaskState::Succeeded).await;
    wait_until("a move to fail", async || server.log().contains("cannot move logs to the bucket")).await;
    let replies_from_database = read_in_every_way(&admin, &id).await;
    assert_eq!(admin.log(&id).await.lines().count(), 600_000);

    // Once the bucket is up, the log of each ended attempt becomes one object, and reads the same.
    start_with_endpoint(server, &s3.endpoint).await;
    let are_written = async || s3.objects_of(&id).await.len() == 2 && s3.objects_of(&deleted).await.len() == 1;
    wait_until("the logs to move", are_written).await;
    let admin = Client::new(&server.address, &server.token());
    // One pass follows another, so the moves above are committed once a later attempt's log is in the bucket.
    assert_eq!(s3.objects_of(&running).await, []);
    admin.kill(&running).await;
    wait_until("the killed job's log to move", async || s3.objects_of(&running).await.len() == 1).await;
    assert!(read_in_every_way(&admin, &id).await == replies_from_database);

    // The database no longer has the text, so a read fails while the bucket is down. A deletion waits for the bucket.
    let admin = start_with_endpoint(server, &closed_endpoint).await;
    let failed_read = server.run_yard(&["logs", &id]).await;
    assert_ne!(failed_read.exit_code, Some(0));
    assert_contains(failed_read.stderr, "in a bucket that the server cannot read now");
    assert_contains(server.run_yard(&["doctor"]).await.stdout, "The bucket for logs cannot be read");
    admin.call("DeleteTask", json!({"id": deleted})).await;
    let admin = start_with_endpoint(server, &s3.endpoint).await;
    wait_until("the deleted job's object to go", async || s3.objects_of(&deleted).await.is_empty()).await;

    assert_contains(server.run_yard(&["doctor"]).await.stdout, "The bucket for logs answers.");

    // If an object is removed from the bucket, the log shows a gap notice, and `--grep` warns of missing output.
    let search = ["logs", &id, "--grep", "no such text"];
    assert_eq!(server.run_yard(&search).await.stderr, "");
    s3.client.delete(&s3.objects_of(&id).await[0]).await.unwrap();
    assert_contains(admin.log(&id).await, "of output are missing from the bucket for logs");
    assert_contains(server.run_yard(&search).await.stderr, "Output is missing from this log");

    server.config["retention"] = json!({"logs": "1s"});
    let admin = start_with_endpoint(server, &s3.endpoint).await;
    wait_until("the expired log's objects to go", async || s3.objects_of(&id).await.is_empty()).await;
    assert_contains(admin.log(&id).await, "this output has expired");
}

#[tokio::test]
async fn the_logs_of_ended_attempts_move_to_a_bucket_and_nothing_is_lost_while_it_is_down() {
    let (s3, site) = tokio::join!(S3Server::start(), Site::new_without_pods());
    let mut on_sqlite = Server::new(json!({}));
    let mut on_postgres = Server::new(json!({"database_url": site.server.config["database_url"]}));
    tokio::join!(check_logs_in_bucket(&mut on_sqlite, &s3), check_logs_in_bucket(&mut on_postgres, &s3));
}
