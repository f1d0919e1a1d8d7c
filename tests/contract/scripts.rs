//! How a spec's `script` is run.

use marshalyard::proto::TaskState;
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_script_stops_at_its_first_failure_and_its_first_line_chooses_the_interpreter() {
    let (_site, client) = Site::started().await;
    let failed = client.reaches(&client.submit(script("(exit 3)\necho reached")).await, TaskState::Failed).await;
    assert_eq!((failed.exit_code, client.log(&failed.id).await), (Some(3), String::new()));
    assert_eq!(client.output_of(script("set +e\nfalse\necho reached")).await, "reached\n");
    assert_eq!(client.output_of(script("#!/usr/bin/env -S awk -f\nBEGIN { print 6 * 7 }")).await, "42\n");
}

#[tokio::test]
async fn a_variable_that_a_script_would_lose_is_refused_and_a_command_gets_it() {
    let (_site, client) = Site::started().await;
    let env = json!({"my.key": "1", "my-key": "2"});
    assert_contains(client.refusal("SubmitJob", json!({"spec": {"script": "env", "env": env}})).await, "env.my-key");
    let seen = client.output_of(json!({"command": ["env"], "env": env})).await;
    assert!(seen.contains("my.key=1\n") && seen.contains("my-key=2\n"), "{seen}");
}
