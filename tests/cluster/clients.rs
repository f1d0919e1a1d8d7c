//! These tests run the example clients in other languages, whose stubs `examples/clients/*/prepare` has generated.

use std::process::Stdio;

use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::{site::Site, support::*};

/// Runs an example client, crashes the server while the client follows its job, and checks what the client prints.
async fn assert_example_survives_a_restart(language: &str, argv: [&str; 2]) {
    let (mut site, admin) = Site::started().await;
    let folder = format!("{}/examples/clients/{language}", env!("CARGO_MANIFEST_DIR"));
    let mut example = Command::new("env");
    example.args(argv).current_dir(folder).env("YARD_ADDRESS", &site.server.address).env("YARD_TOKEN", admin.token());
    // The client must not reach the server's loopback address through a proxy.
    example.env("no_grpc_proxy", site.server.address.split(':').next().unwrap());
    let mut example = example.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();

    let mut output = BufReader::new(example.stdout.take().unwrap()).lines();
    let mut lines = Vec::new();
    while let Some(line) = with_timeout("a line", output.next_line()).await.unwrap() {
        if line.starts_with("event STARTING") && !lines.iter().any(|line: &String| line.starts_with("event STARTING")) {
            site.server.crash().await;
            site.server.start().await;
        }
        lines.push(line);
    }
    assert!(example.wait().await.unwrap().success(), "{lines:?}");

    let lines_tagged =
        |tag: &str| Vec::from_iter(lines.iter().filter_map(|line| line.strip_prefix(tag)?.strip_prefix(' ')));
    assert_contains(lines_tagged("refused")[0], "spec.resources.memory: \"16GB\" is not a quantity");
    let events = admin.events(lines_tagged("job")[0]).await;
    let expected_events = events.iter().map(|event| format!("{}: {}", event.state().as_str(), event.message));
    assert_eq!(lines_tagged("event"), Vec::from_iter(expected_events));
    assert!(
        !lines_tagged("reconnecting").is_empty() && lines_tagged("event").pop().unwrap().starts_with("SUCCEEDED"),
        "{lines:?}"
    );

    let notebook = HttpTestClient::from_link(&site.server, lines_tagged("notebook")[0]).await;
    assert_eq!(notebook.get("/api/kernels").await.json(), json!([]));
}

#[tokio::test]
async fn the_python_example_works() {
    assert_example_survives_a_restart("python", [".venv/bin/python", "main.py"]).await;
}

#[tokio::test]
async fn the_node_example_works() {
    assert_example_survives_a_restart("node", ["node", "built/main.js"]).await;
}
