//! Tests `yard notify`: which channels can be made, that their URLs stay secret, and what Slack is sent.

use std::{fs, process::Stdio};

use serde_json::json;

use crate::{site::Site, support::*};

/// Runs `yard notify add` with `url` as its standard input.
async fn add_channel(site: &Site, arguments: &[&str], url: &str) -> FinishedCommand {
    let file = site.server.folder.path().join("url");
    fs::write(&file, format!("{url}\r\n")).unwrap();
    let mut command = site.server.yard_command(&[&["notify", "add"], arguments].concat());
    FinishedCommand::run(command.stdin(Stdio::from(fs::File::open(file).unwrap()))).await
}

#[tokio::test]
async fn a_users_text_stays_text_in_slack_and_the_url_shows_nowhere() {
    let (site, admin) = Site::started_with(json!({"notifications": {"allowed_hosts": ["127.0.0.0/8"]}})).await;
    let receiver = WebhookReceiver::start().await;
    let added = add_channel(&site, &["chat", "--slack"], &receiver.url("chat")).await.expect_success();
    assert_contains(&added, "127.0.0.1  failed,stalled,idle,node_quarantined");

    let spec = "name: <!channel> & *more*\nscript: echo '```<https://example.com|click>'; false\n\
                notify:\n  on: [failed, stalled]\n  to: [chat]\n";
    fs::write(site.server.folder.path().join("job.yaml"), spec).unwrap();
    let id = site.server.run_yard(&["run", "job.yaml", "--detach"]).await.expect_success().trim().to_owned();
    let message = receiver.wait_for_posts("chat", 1).await[0].json();
    assert_contains(message["text"].as_str().unwrap(), "job &lt;!channel&gt; &amp; *more* (");
    let [summary, log] = &message["blocks"][0]["elements"].as_array().unwrap()[..] else { panic!("{message}") };
    assert_contains(summary["elements"][0]["text"].as_str().unwrap(), "job <!channel> & *more* (");
    assert_eq!(summary["elements"][2]["url"], format!("http://{}/tasks/{id}", site.server.address));
    assert_eq!(log["elements"], json!([{"type": "text", "text": "```<https://example.com|click>"}]));

    receiver.plan_answers("chat", [PlannedAnswer::Status(404)]);
    let refusal = site.server.run_yard(&["notify", "test", "chat"]).await.expect_failure();
    assert_contains(&refusal, "127.0.0.1 answered 404 Not Found");
    site.server.run_yard(&["notify", "on", "chat", "succeeded,killed"]).await.expect_success();
    site.server.run_yard(&["notify", "test", "chat"]).await.expect_success();
    let misplaced = site.server.run_yard(&["notify", "add", "chat", "--slack", &receiver.url("chat")]).await;

    let mut shown = vec![added, refusal, misplaced.expect_failure(), site.server.log()];
    for rpc in ["ListChannels", "ListDeliveries", "ListAuditRecords"] {
        shown.push(admin.call(rpc, json!({})).await.to_string());
    }
    let shown = shown.concat();
    assert!(!shown.contains(WebhookReceiver::URL_SECRET) && !shown.contains("a private page"), "{shown}");
}

#[tokio::test]
async fn a_url_is_called_only_if_its_host_and_the_addresses_of_that_host_are_allowed() {
    let (mut site, _) = Site::started_with(json!({"notifications": {"allowed_hosts": ["localhost"]}})).await;
    let receiver = WebhookReceiver::start().await;
    let by_name = receiver.url("hook").replace("127.0.0.1", "localhost");
    for (url, problem) in [
        (receiver.url("hook"), "the host 127.0.0.1 is not in notifications.allowed_hosts"),
        (receiver.url("hook").replace("127.0.0.1", "localhost@2130706433"), "the host 127.0.0.1 is not in"),
        (by_name.replace("http", "ftp"), "is not a URL that starts with"),
    ] {
        assert_contains(add_channel(&site, &["hook", "--webhook"], &url).await.expect_failure(), problem);
    }

    assert_contains(add_channel(&site, &["hook", "--webhook"], &by_name).await.expect_success(), "\nwhsec_");
    assert_contains(site.server.run_yard(&["notify", "test", "hook"]).await.expect_failure(), "has a private address");
    assert!(receiver.posts("hook").is_empty());

    site.server.crash().await;
    site.server.config["notifications"]["allowed_hosts"] = json!(["localhost", "127.0.0.0/8", "::1"]);
    site.server.start().await;
    site.server.run_yard(&["notify", "test", "hook"]).await.expect_success();
    assert_eq!(receiver.posts("hook")[0].json()["type"], "test");
}

#[tokio::test]
async fn a_request_that_could_reach_nobody_is_refused() {
    let (site, admin) = Site::started().await;
    for (notify, problem) in [
        (json!({"to": ["email"]}), "notify.to: you have no channel \"email\""),
        (json!({"on": ["failed"]}), "notify.to: you have no channel;"),
        (json!({"on": ["fail"]}), "notify.on: \"fail\" is not an event"),
        (json!({"to": ["ana@example.com"]}), "Name a channel"),
    ] {
        assert_contains(
            admin.call_expecting_error("SubmitJob", json!({"spec": {"script": "true", "notify": notify}})).await,
            problem,
        );
    }
    let refusal =
        site.server.run_yard(&["notify", "add", "email", "--email", "ana@example.com"]).await.expect_failure();
    assert_contains(refusal, "this server sends no email");
}
