//! Tests the limits on callers who ask for more than their share, or for more than the server has.

use futures::{StreamExt, stream::FuturesUnordered};
use serde_json::json;
use tokio::{io::AsyncReadExt, net::TcpStream};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_types::StatusExt;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_user_past_the_rate_is_told_when_to_call_again_and_others_are_not_held_up() {
    let (site, admin) = Site::started_with(json!({"limits": {"calls_per_second": 1, "call_burst": 5}})).await;
    let ana = admin.add_member("ana", "USER", "default").await;

    let calls = futures::future::join_all([(); 100].map(|()| ana.try_call("WhoAmI", json!({})))).await;
    assert!(calls.iter().filter(|call| call.is_ok()).count() >= 5);
    let refusal = calls.into_iter().filter_map(Result::err).next_back().unwrap();
    let delay = refusal.get_details_retry_info().unwrap().retry_delay.unwrap();
    assert!(refusal.code() == Code::ResourceExhausted && (1..=1001).contains(&delay.as_millis()), "{refusal:?}");
    admin.call("WhoAmI", json!({})).await;

    tokio::time::sleep(delay).await;
    ana.call("WhoAmI", json!({})).await;

    // `yard` waits and tries again when it is past the rate.
    let mut run = site.server.yard_command(&["run", "--", "sh", "-c", "echo patient; exit 3"]);
    let finished = FinishedCommand::run(run.env("YARD_TOKEN", ana.token())).await;
    assert_eq!((finished.exit_code, &*finished.stdout), (Some(3), "patient\n"), "{finished:?}");

    std::fs::create_dir(site.server.folder.path().join("code")).unwrap();
    let mut dry_run = site.server.yard_command(&["run", "--dry-run", "--code", "code", "--", "true"]);
    // Use up ana's burst first.
    while ana.try_call("WhoAmI", json!({})).await.is_ok() {}
    FinishedCommand::run(dry_run.env("YARD_TOKEN", ana.token())).await.expect_success();
}

#[tokio::test]
async fn calls_past_the_limit_are_shed_and_one_user_cannot_fill_the_server() {
    let (_site, admin) = Site::started_with(json!({"limits": {"calls_in_flight": 4}})).await;
    let ana = admin.add_user("ana").await;
    let ben = admin.add_user("ben").await;

    // Makes three calls whose bodies never arrive. The server keeps two of them and sheds the third.
    let stall = async |client: &Client| {
        let call = |client: Client| async move {
            client.open_stream_with_requests("WhoAmI", futures::stream::pending()).await
        };
        let mut calls = FuturesUnordered::from_iter([(); 3].map(|()| Box::pin(call(client.clone()))));
        let shed = with_timeout("a refusal", calls.next()).await.unwrap().unwrap_err();
        assert!(shed.code() == Code::Unavailable && shed.get_details_retry_info().is_some(), "{shed:?}");
        calls
    };

    let anas_calls = stall(&ana).await;
    admin.call("WhoAmI", json!({})).await;

    let bens_calls = stall(&ben).await;
    let refusal = admin.call_expecting_error("WhoAmI", json!({})).await;
    assert_contains(refusal, "Unavailable: the server has too many calls");
    HealthClient::new(admin.channel.clone()).check(HealthCheckRequest::default()).await.unwrap();

    drop((anas_calls, bens_calls));
    wait_until("a free slot", async || ana.try_call("WhoAmI", json!({})).await.is_ok()).await;
}

#[tokio::test]
async fn a_connection_past_the_limit_is_told_so_and_a_silent_one_does_not_keep_its_place() {
    let (site, admin) = Site::started_with(json!({"limits": {"connections": 1}, "grpc": {"call_timeout": "5s"}})).await;
    let mut silent = TcpStream::connect(&site.server.address).await.unwrap();
    let refusal = admin.call_expecting_error("WhoAmI", json!({})).await;
    assert_contains(refusal, "Unavailable: the server has as many connections as");

    assert_eq!(with_timeout("the silent connection to close", silent.read(&mut [0])).await.unwrap(), 0);
    wait_until("a free slot", async || admin.try_call("WhoAmI", json!({})).await.is_ok()).await;
}

#[tokio::test]
async fn streams_that_need_no_token_are_limited_and_probes_are_not() {
    let (_site, admin) = Site::started_with(json!({"limits": {"connections": 2}})).await;
    let mut health = HealthClient::new(admin.channel.clone());
    let request = HealthCheckRequest::default;

    let streams = [health.watch(request()).await.unwrap(), health.watch(request()).await.unwrap()];
    assert_eq!(health.watch(request()).await.unwrap_err().code(), Code::Unavailable);
    health.check(request()).await.unwrap();

    drop(streams);
    wait_until("a free slot", async || health.watch(request()).await.is_ok()).await;
}

#[tokio::test]
async fn connections_cannot_use_up_the_open_files_that_jobs_need() {
    let mut server = Server::new(json!({}));
    let serve = server.serve_command(&server.address);
    let mut limited = tokio::process::Command::new("sh");
    limited.args(["-c", r#"ulimit -n 256 && exec "$@""#, "sh", YARD_BINARY]).args(serve.as_std().get_args());
    limited.current_dir(server.folder.path()).stdout(std::process::Stdio::piped()).kill_on_drop(true);
    server.start_with_command(limited).await;
    let admin = Client::new(&server.address, &server.token());
    admin.call("WhoAmI", json!({})).await;

    let mut silent = Vec::new();
    for _ in 0..300 {
        silent.push(TcpStream::connect(&server.address).await.unwrap());
    }
    // The server must close the last connection. If it had run out of file descriptors, it would leave that connection
    // waiting instead.
    let closed = with_timeout("a refusal", silent.last_mut().unwrap().read(&mut [0])).await;
    assert_eq!(closed.unwrap(), 0);
    assert_eq!(admin.run_and_get_log(script_spec("echo started")).await, "started\n");
    assert!(!server.log().contains("Too many open files"), "{}", server.log());
}
