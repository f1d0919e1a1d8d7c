//! These tests check how a spec's `script` is run.

use marshalyard::proto::TaskState;
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_script_stops_at_its_first_failure_and_its_first_line_chooses_the_interpreter() {
    let (_site, client) = Site::started().await;
    let failed =
        client.wait_for_state(&client.submit(script_spec("(exit 3)\necho reached")).await, TaskState::Failed).await;
    assert_eq!((failed.exit_code, client.log(&failed.id).await), (Some(3), String::new()));

    assert_eq!(client.run_and_get_log(script_spec("set +e\nfalse\necho reached")).await, "reached\n");
    assert_eq!(client.run_and_get_log(script_spec("#!/usr/bin/env -S awk -f\nBEGIN { print 6 * 7 }")).await, "42\n");
}

#[tokio::test]
async fn a_variable_that_a_script_would_lose_is_refused_and_a_command_gets_it() {
    let (_site, client) = Site::started().await;
    let env = json!({"my.key": "1", "my-key": "2"});
    assert_contains(
        client.call_expecting_error("SubmitJob", json!({"spec": {"script": "env", "env": env}})).await,
        "env.my-key",
    );

    let printed = client.run_and_get_log(json!({"command": ["env"], "env": env})).await;
    assert!(printed.contains("my.key=1\n") && printed.contains("my-key=2\n"), "{printed}");
}
