//! The examples in other languages, whose stubs `examples/clients/*/prepare` has generated.

use std::process::Stdio;

use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::{site::Site, support::*};

/// Kills the server while the example follows its job.
async fn runs_across_a_restart(language: &str, argv: [&str; 2]) {
    let (mut site, admin) = Site::started().await;
    let folder = format!("{}/examples/clients/{language}", env!("CARGO_MANIFEST_DIR"));
    let mut example = Command::new("env");
    example.args(argv).current_dir(folder).env("YARD_ADDRESS", &site.server.address).env("YARD_TOKEN", admin.token());
    // Loopback is reached through no proxy.
    example.env("no_grpc_proxy", site.server.address.split(':').next().unwrap());
    let mut example = example.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let (mut output, mut lines) = (BufReader::new(example.stdout.take().unwrap()).lines(), Vec::new());
    while let Some(line) = with_timeout("a line", output.next_line()).await.unwrap() {
        if line.starts_with("event STARTING") && !lines.iter().any(|line: &String| line.starts_with("event STARTING")) {
            site.server.crash().await;
            site.server.start().await;
        }
        lines.push(line);
    }
    assert!(example.wait().await.unwrap().success(), "{lines:?}");

    let of = |word: &str| Vec::from_iter(lines.iter().filter_map(|line| line.strip_prefix(word)?.strip_prefix(' ')));
    assert_contains(of("refused")[0], "spec.resources.memory: \"16GB\" is not a quantity");
    let events = admin.events(of("job")[0]).await;
    assert_eq!(
        of("event"),
        Vec::from_iter(events.iter().map(|event| format!("{}: {}", event.state().as_str(), event.message)))
    );
    assert!(!of("reconnecting").is_empty() && of("event").pop().unwrap().starts_with("SUCCEEDED"), "{lines:?}");
    assert_eq!(
        HttpTestClient::from_link(&site.server, of("notebook")[0]).await.get("/api/kernels").await.json(),
        json!([])
    );
}

#[tokio::test]
async fn the_python_example_works() {
    runs_across_a_restart("python", [".venv/bin/python", "main.py"]).await;
}

#[tokio::test]
async fn the_node_example_works() {
    runs_across_a_restart("node", ["node", "built/main.js"]).await;
}
