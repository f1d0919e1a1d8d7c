//! These tests cover commands that are added to a running job.

use marshalyard::proto::{CommandState, JobCommand, ListCommandsRequest, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

/// Waits until the job's command `number`, counted from 1, meets `condition`, and returns the command.
async fn wait_for_command(
    client: &Client,
    id: &str,
    number: usize,
    condition: impl Fn(&JobCommand) -> bool,
) -> JobCommand {
    let request = ListCommandsRequest { id: id.into(), ..Default::default() };
    let mut command = JobCommand::default();
    let check = async || {
        command = client.jobs().list_commands(request.clone()).await.unwrap().into_inner().commands.remove(number - 1);
        condition(&command)
    };
    wait_until("a command", check).await;
    command
}

fn has_ended(command: &JobCommand) -> bool {
    command.end_time.is_some()
}

#[tokio::test]
async fn a_command_runs_once_and_shows_who_ran_it_its_exit_code_and_the_end_of_its_output() {
    let (site, admin) = Site::started().await;
    let bo = admin.add_member("bo", "COLLABORATOR", "default").await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let id = ana.wait_for_state(&ana.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;

    // Four concurrent calls with the same request id add one command.
    let script = r#"echo "$1" >>runs; seq 100000; cat runs; exit 4"#;
    let request = json!({"id": id, "command": ["sh", "-c", script, "sh", "$(a) b"], "requestId": "r"});
    for reply in futures::future::join_all((0..4).map(|_| bo.call("AddCommand", request.clone()))).await {
        assert_eq!(reply["command"]["number"], 1);
    }

    let finished = wait_for_command(&admin, &id, 1, has_ended).await;
    assert_eq!((&*finished.user, finished.state(), finished.exit_code), ("bo", CommandState::Exited, Some(4)));
    assert_eq!((finished.output.len(), finished.output_size), (64 << 10, 588_895 + 7));
    assert!(finished.output.ends_with(b"\n100000\n$(a) b\n"));

    // The same request id with another command is refused.
    assert_contains(
        bo.call_expecting_error("AddCommand", json!({"id": id, "command": ["ls"], "requestId": "r"})).await,
        "AlreadyExists",
    );

    assert_eq!(site.server.run_yard(&["exec", "--detach", &id, "cat", "runs"]).await.expect_success(), "2\n");
    wait_for_command(&admin, &id, 2, has_ended).await;
    assert_eq!(site.server.run_yard(&["commands", &id, "2"]).await.expect_success(), "$(a) b\n");
    assert_contains(site.server.run_yard(&["commands", &id]).await.expect_success(), "cat runs");

    let page = admin.call("ListCommands", json!({"id": id, "pageSize": 1})).await;
    let next_page =
        admin.call("ListCommands", json!({"id": id, "pageSize": 1, "pageToken": page["nextPageToken"]})).await;
    assert_eq!((&next_page["commands"][0]["number"], next_page.get("nextPageToken")), (&json!(2), None));
}

#[tokio::test]
async fn a_command_is_not_run_again_after_a_crash_and_ends_with_its_job() {
    let (mut site, client) = Site::started().await;
    let id = client.wait_for_state(&client.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;
    let request = json!({"id": id, "command": ["sh", "-c", "echo once >>runs; cat runs; sleep 300"]});
    client.call("AddCommand", request.clone()).await;
    wait_for_command(&client, &id, 1, |command| command.output == b"once\n").await;

    site.server.crash().await;
    let client = site.server.start().await;
    let lost = wait_for_command(&client, &id, 1, has_ended).await;
    assert_eq!((lost.state(), lost.exit_code, &*lost.output), (CommandState::Lost, None, &b"once\n"[..]));

    client.call("AddCommand", request.clone()).await;
    let second = wait_for_command(&client, &id, 2, |command| !command.output.is_empty()).await;
    assert_eq!(second.output, b"once\nonce\n");

    client.kill(&id).await;
    wait_for_command(&client, &id, 2, has_ended).await;
    assert_contains(client.call_expecting_error("AddCommand", request).await, "only a RUNNING job");
}
