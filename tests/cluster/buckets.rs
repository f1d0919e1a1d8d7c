//! These tests cover storages that are buckets. The S3 server is rclone's, running in a pod.

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::{
    site::{Site, named_image},
    support::*,
};

#[tokio::test]
async fn a_probe_of_an_s3_bucket_passes_only_with_the_right_credentials() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["rclone_image"] = json!(named_image("rclone"));
    let admin = site.server.start().await;
    site.add_s3(&admin).await;
    for key in ["right", "wrong"] {
        site.server
            .run_yard(&["storage", "create", key, "--url", "s3://runs/a team", "--secret", key])
            .await
            .expect_success();
    }

    let report = site.server.run_yard(&["storage", "probe", "right"]).await.expect_success();
    assert_contains(report, "to s3://runs/a team, read it back and deleted it");

    let refused = site.server.run_yard(&["storage", "probe", "wrong"]).await;
    assert!(refused.exit_code != Some(0) && refused.stdout.contains("SignatureDoesNotMatch"), "{refused:?}");
}

#[tokio::test]
async fn a_job_gets_a_buckets_url_and_its_credentials() {
    let (site, admin) = Site::started().await;
    for (name, url, keys) in
        [("s3", "s3://a/b", json!({"AWS_ACCESS_KEY_ID": "id"})), ("my-gcs", "gs://c", json!({"key.json": "{}"}))]
    {
        site.create::<Secret>(json!({"metadata": {"name": name}, "stringData": keys})).await;
        admin.call("CreateStorage", json!({"storage": {"name": name, "url": url, "credentialsSecret": name}})).await;
    }

    let script = "echo $YARD_STORAGE_S3 $AWS_ACCESS_KEY_ID $YARD_STORAGE_MY_GCS $(cat $GOOGLE_APPLICATION_CREDENTIALS)";
    let job = json!({"script": script, "mounts": [{"storage": "s3", "subPath": "x"}, {"storage": "my-gcs"}]});
    assert_eq!(admin.run_and_get_log(job).await, "s3://a/b/x id gs://c {}\n");
}
