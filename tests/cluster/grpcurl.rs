//! A caller who has nothing but grpcurl and reflection.

use serde_json::Value;
use tokio::process::Command;

use crate::{site::Site, support::*};

#[tokio::test]
async fn grpcurl_submits_a_job_and_watches_it_to_the_end() {
    let (site, _) = Site::started().await;
    let (address, header) = (&site.server.address, format!("authorization: Bearer {}", site.server.token()));
    let call = async |method: &str, request: &str| {
        let method = format!("marshalyard.v1.{method}");
        Ran::of(Command::new("grpcurl").args(["-plaintext", "-H", &header, "-d", request, address, &method])).await
    };
    let reply = call("JobService/SubmitJob", r#"{"spec":{"command":["echo","hi"]}}"#).await.ok();
    let id = &serde_json::from_str::<Value>(&reply).unwrap()["job"]["task"]["id"];
    let events = call("TaskService/WatchEvents", &format!(r#"{{"task_id":{id}}}"#)).await.ok();
    let last = serde_json::Deserializer::from_str(&events).into_iter::<Value>().last().unwrap().unwrap();
    assert_eq!(last["event"]["state"], "TASK_STATE_SUCCEEDED");

    assert_contains(Ran::of(Command::new("sh").args(["-c", &site.server.banner[2]])).await.ok(), id.as_str().unwrap());
    let refusal = call("JobService/SubmitJob", r#"{"spec":{"script":"x","resources":{"memory":"1GB"}}}"#).await.stderr;
    assert_contains(refusal, r#""field": "spec.resources.memory""#);
    let manual =
        Ran::of(Command::new("grpcurl").args(["-plaintext", address, "describe", "marshalyard.v1.JobService"])).await;
    assert_contains(manual.ok(), "Queues a job");
}
