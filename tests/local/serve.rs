//! Tests `yard serve`: its configuration, its start and shutdown, and the services that need no token.

use std::{fs, os::unix::fs::PermissionsExt};

use marshalyard::proto::{TaskState, WatchEventsRequest};
use nix::sys::signal::Signal;
use prost::Message;
use serde_json::json;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::{site::Site, support::*};

#[tokio::test]
async fn the_printed_yard_line_works_and_the_token_is_only_in_its_file() {
    let (site, client) = Site::started().await;
    let server = &site.server;
    let token = site.server.token();
    client.run_and_get_log(json!({"name": "pasted", "script": "true"})).await;

    let output =
        FinishedCommand::run(tokio::process::Command::new("sh").args(["-c", &server.banner[1]])).await.expect_success();
    assert_contains(output, "pasted");

    let mode = |name| fs::metadata(server.data_dir().join(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode("admin.token"), mode("")), (0o600, 0o700));
    let stored = ["yard.db", "yard.db-wal"]
        .map(|name| String::from_utf8_lossy(&fs::read(server.data_dir().join(name)).unwrap()).into_owned());
    assert!(stored.concat().contains("pasted"));
    assert!(![server.banner.concat(), server.log(), stored.concat()].concat().contains(&token));
    assert_contains(server.log(), r#"user="admin""#);
}

#[tokio::test]
async fn health_needs_no_token() {
    let (_site, client) = Site::started().await;
    for service in ["", "marshalyard.v1.JobService", "marshalyard.v1.TaskService"] {
        let reply =
            HealthClient::new(client.channel.clone()).check(HealthCheckRequest { service: service.into() }).await;
        assert_eq!(reply.unwrap().into_inner().status(), ServingStatus::Serving);
    }
}

/// Asks the given version of the reflection service for the proto file that defines a symbol.
macro_rules! reflected_file {
    ($version:ident, $channel:expr, $symbol:expr) => {{
        use tonic_reflection::pb::$version::{
            server_reflection_client::ServerReflectionClient, server_reflection_request::MessageRequest,
            server_reflection_response::MessageResponse, *,
        };
        let message_request = Some(MessageRequest::FileContainingSymbol($symbol.into()));
        let requests = futures::stream::iter([ServerReflectionRequest { host: String::new(), message_request }]);
        let replies =
            collect_stream(ServerReflectionClient::new($channel).server_reflection_info(requests).await).await.unwrap();
        let Some(MessageResponse::FileDescriptorResponse(files)) = &replies[0].message_response else {
            panic!("{replies:?}")
        };
        prost_types::FileDescriptorProto::decode(files.file_descriptor_proto[0].as_slice()).unwrap()
    }};
}

#[tokio::test]
async fn both_versions_of_reflection_serve_the_manual_and_the_error_details() {
    let (_site, client) = Site::started().await;
    for symbol in ["marshalyard.v1.JobService", "google.rpc.BadRequest", "grpc.health.v1.Health"] {
        assert_eq!(
            reflected_file!(v1, client.channel.clone(), symbol),
            reflected_file!(v1alpha, client.channel.clone(), symbol)
        );
    }

    let comments =
        reflected_file!(v1, client.channel.clone(), "marshalyard.v1.JobService").source_code_info.unwrap().location;
    assert!(comments.iter().any(|location| location.leading_comments().contains("Queues a job")));
}

#[tokio::test]
async fn sigterm_ends_streams_with_unavailable_and_leaves_tasks_running() {
    let (mut site, client) = Site::started().await;
    let id = client.submit(script_spec(WAIT_FOR_GATE)).await;
    let task = client.wait_for_state(&id, TaskState::Running).await;
    let watch = client.tasks().watch_events(WatchEventsRequest::default()).await;

    let (exit, ended) = tokio::join!(site.server.stop(Signal::SIGTERM), collect_stream(watch));
    let status = ended.unwrap_err();
    assert_eq!((exit.code(), status.code()), (Some(0), Code::Unavailable));
    assert_contains(status.message(), "shutting down");

    let client = site.server.start().await;
    site.open_gate(&task).await;
    assert_eq!(client.wait_for_state(&id, TaskState::Succeeded).await.attempts.len(), 1);
}

#[tokio::test]
async fn a_second_server_on_the_same_file_is_refused() {
    let (site, client) = Site::started().await;
    let error = FinishedCommand::run(&mut site.server.serve_command("127.0.0.1:0")).await.expect_failure();
    assert_contains(error, "another server is using");
    assert_eq!(client.run_and_get_log(script_spec("echo still here")).await, "still here\n");
}

#[test]
fn the_local_launcher_listens_beyond_loopback_only_when_told() {
    use marshalyard::server::{LauncherKind, ServeFlags, ServerSettings};
    let address = |flags: ServeFlags| {
        ServerSettings::load(ServeFlags { listen: Some("0.0.0.0:1".into()), ..flags }, None).unwrap().listen_address()
    };

    assert_contains(address(ServeFlags::default()).unwrap_err().to_string(), "--allow-remote-without-isolation");
    assert!(address(ServeFlags { allow_remote_without_isolation: true, ..ServeFlags::default() }).is_ok());
    assert!(address(ServeFlags { launcher: Some(LauncherKind::Kubernetes), ..ServeFlags::default() }).is_ok());
}

#[tokio::test]
async fn an_empty_variable_leaves_the_files_database_in_force() {
    let server = Server::new(json!({"database_url": "mysql://host"}));
    let finished = FinishedCommand::run(server.serve_command("127.0.0.1:0").env("YARD_DATABASE_URL", "")).await;
    assert_contains(finished.expect_failure(), "database_url: write postgres://");
}

#[tokio::test]
async fn a_log_filter_that_would_silence_the_log_by_mistake_is_refused() {
    let server = Server::new(json!({}));
    for filter in ["verbose", "warn,marshalyard=loud", "marshalyard="] {
        let finished = FinishedCommand::run(server.serve_command("127.0.0.1:0").env("YARD_LOG", filter)).await;
        assert_contains(finished.expect_failure(), "names no level; write off, error, warn, info, debug or trace");
    }
}

#[tokio::test]
async fn a_bad_configuration_is_refused_with_its_line_and_key() {
    let server = Server::new(json!({}));
    for (text, expected) in [
        (
            "launcher: local\ntasks:\n  start_dedline: 5m",
            "c.yaml:3: tasks.start_dedline: unknown key; did you mean `start_deadline`?",
        ),
        ("\u{feff}tasks:\r\n  start_deadline: 300\r\n", "c.yaml:2: tasks.start_deadline: \"300\" has no unit"),
        ("local: {gpus: -1}", "c.yaml:1: local.gpus: \"-1\" is not a whole number"),
        ("limits: {spec_size: 1MB}", "c.yaml:1: limits.spec_size: \"1MB\" is not a quantity; write 1M or 1Mi"),
        ("kubernetes: {helper_image: Busy Box}", "kubernetes.helper_image: \"Busy Box\" is not an image name"),
        ("database_url: mysql://secret@host", "database_url: write postgres://"),
        ("database_url: postgres://a:secret@127.0.0.1:1/b", "database_url: cannot use PostgreSQL at 127.0.0.1:1"),
        ("database_url: sqlite://c.yaml", "file is not a database. If the file is damaged, restore a backup"),
        ("admin_token_file: none", "admin_token_file: there is no"),
        ("retention: {logs: 0}", "c.yaml:1: retention.logs: the duration must be more than 0"),
        ("limits: {replicas: 5000000000}", "is not a whole number from 1 to 4294967295"),
        ("limits: {page_rows: 10001}", "limits.page_rows: must be at most 10000"),
        ("limits: {call_burst: 5}", "limits.call_burst: needs limits.calls_per_second"),
        ("grpc: {web_origins: ['*']}", "grpc.web_origins[0]: \"*\" is not an origin"),
        ("gateway: {listen: '0.0.0.0:1'}", "gateway.listen: 0.0.0.0:1 is not a loopback address"),
        ("telemetry: {listen: 9090}", "telemetry.listen: \"9090\" is not an address"),
        ("telemetry: {log_format: xml}", "c.yaml:1: telemetry.log_format"),
        ("telemetry: {otlp_endpoint: 'collector:4317'}", "telemetry.otlp_endpoint: \"collector:4317\" is not a URL"),
        ("data_dir: “data”", "c.yaml:1: data_dir: “data” is in curly quotes"),
        ("admin_token_file: ‘token’", "admin_token_file: ‘token’ is in curly quotes"),
        ("tls: {cert_file: “a”, key_file: b}", "tls.cert_file: “a” is in curly quotes"),
        ("tls: {cert_file: a, key_file: b, client_ca_file: “c”}", "tls.client_ca_file: “c” is in curly quotes"),
        ("identity: {oidc: [{ca_file: “a”}]}", "identity.oidc[0].ca_file: “a” is in curly quotes"),
        ("allow_remote_without_isolation: yes\ntelemetry: {listen: no}", "telemetry.listen: \"no\" is not an address"),
        ("notifications: {email: {host: 'a.invalid:25', from: a@a.invalid}}", "email.host: must not have a port"),
        ("notifications: {email: {host: a.invalid}}", "notifications.email.from: is missing"),
        ("notifications: {email: {host: a.invalid, allowed_domains: ['@a.invalid']}}", "is not a domain"),
        ("kubernetes: {unhealthy_node_conditions: {A: 'True', B: maybe}}", "\"B\" must be true or false"),
        ("tls: {cert_file: c.yaml}", "tls: missing field `key_file`"),
        ("tls: {cert_file: none, key_file: none}", "tls.cert_file: none: No such file"),
        ("tls: {cert_file: c.yaml, key_file: c.yaml}", "tls.cert_file: the file holds no certificates"),
        (
            "identity: {oidc: [{name: a, issuer: 'http://a.invalid', audience: b}]}",
            "identity.oidc[0].issuer: \"http://a.invalid\" is not an https",
        ),
        ("identity: {oidc: [{name: 'a:b', issuer: 'https://a.invalid', audience: b}]}", "identity.oidc[0].name"),
        ("identity: {oidc: [{name: a, issuer: 'https://a.invalid'}]}", "identity.oidc[0].audience: give the client id"),
        ("identity: {mesh: {header: l5d-client-id, peers: []}}", "identity.mesh.peers: name the addresses"),
        (
            "tls: {cert_file: a, key_file: b}\nidentity: {mesh: {header: l5d-client-id, peers: [self]}}",
            "identity.mesh: a sidecar passes TLS",
        ),
        (
            "identity: {mesh: {header: l5d-client-id, peers: [pod]}}",
            "identity.mesh.peers[0]: \"pod\" is not an address",
        ),
    ] {
        fs::write(server.folder.path().join("c.yaml"), text).unwrap();
        let mut serve = server.unconfigured_yard_command(&["serve", "--config", "c.yaml", "--listen", "127.0.0.1:0"]);
        assert_contains(FinishedCommand::run(&mut serve).await.expect_failure(), expected);
    }
}

#[tokio::test]
async fn the_documented_configuration_is_accepted() {
    let example = doc_code_blocks("docs/reference/configuration.md", "yaml").remove(0);
    let mut server = Server::new(json!({}));
    fs::write(server.folder.path().join("c.yaml"), example).unwrap();

    let arguments = ["serve", "--config", "c.yaml", "--listen", "127.0.0.1:0", "--data-dir", "data"];
    server.start_with_command(server.unconfigured_yard_command(&arguments)).await;

    assert_eq!(server.run_yard(&["run", "--", "echo", "hi"]).await.expect_success(), "hi\n");
}

#[tokio::test]
async fn a_server_that_could_not_see_a_running_job_does_not_start() {
    let (mut site, client) = Site::started().await;
    client.wait_for_state(&client.submit(script_spec("sleep 300")).await, TaskState::Running).await;
    site.server.crash().await;

    let mut elsewhere = site.server.serve_command("127.0.0.1:0");
    elsewhere.args(["--data-dir", "other", "--database-url", "sqlite://data/yard.db"]);
    let error = FinishedCommand::run(&mut elsewhere).await.expect_failure();
    assert_contains(error, &format!("start with --data-dir {}", site.server.data_dir().display()));
}

#[tokio::test]
async fn a_second_server_in_one_data_folder_leaves_the_first_ones_address() {
    let (site, _) = Site::started().await;
    let mut second = Server::new(json!({}));

    let mut serve = site.server.serve_command("127.0.0.1:0");
    serve.args(["--database-url", "sqlite://second.db"]);
    second.start_with_command(serve).await;

    assert_eq!(fs::read_to_string(site.server.data_dir().join("address")).unwrap().trim(), site.server.address);
}

#[tokio::test]
async fn a_tilde_in_the_configuration_is_the_home_folder() {
    let mut server = Server::new(json!({}));
    server.config["data_dir"] = json!("~/data");
    assert_eq!(server.start().await.list().await, []);
}

#[tokio::test]
async fn files_that_the_configuration_names_are_beside_it_and_may_have_a_byte_order_mark() {
    let mut server = Server::new(json!({}));
    let etc = server.folder.path().join("etc");
    let token = "0123456789abcdef".repeat(2);
    fs::create_dir(&etc).unwrap();
    fs::write(etc.join("c.yaml"), "database_url: sqlite://own.db\nadmin_token_file: token").unwrap();
    fs::write(etc.join("token"), format!("\u{feff}{token}\r\n")).unwrap();
    server.set_token(&token);

    let arguments = ["serve", "--config", "etc/c.yaml", "--listen", "127.0.0.1:0", "--data-dir", "data"];
    let serve = server.unconfigured_yard_command(&arguments);
    server.start_with_command(serve).await;

    assert_contains(server.run_yard(&["whoami"]).await.expect_success(), "admin");
    assert!(etc.join("own.db").exists());
}

#[tokio::test]
async fn the_local_launcher_refuses_a_layout_that_its_framework_cannot_run_on_one_machine() {
    let (_site, admin) = Site::started_with(json!({"local": {"gpus": 2}})).await;
    for (framework, size, advice) in [("mpi", "nodes", "`nodes: 1`"), ("ray", "workers", "`workers: 0`")] {
        let spec = json!({"command": ["true"], "resources": {"gpus": 1}, framework: {size: 2}});
        assert_contains(admin.call_expecting_error("SubmitJob", json!({"spec": spec})).await, advice);
    }
}
