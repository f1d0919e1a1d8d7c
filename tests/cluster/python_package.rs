//! These tests run the Python package from its wheel, which `clients/python/prepare` has built and installed.

use std::process::Stdio;

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::timeout,
};

use crate::{
    site::{Site, named_image},
    support::*,
};

const PACKAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/clients/python");

/// Runs `program` as a user of a server with pods, and requires its success. The server is killed and started again
/// whenever the program prints the line `crash the server`.
async fn run_as_researcher(program: &mut Command) {
    let (mut site, _, ana) = Site::new().await.start_with_user_ana().await;
    let home = site.server.folder.path().join("workstation");
    std::fs::create_dir(&home).unwrap();
    program.current_dir(&home).env("HOME", &home).env("IMAGE", named_image("ml")).env("PYTHONUNBUFFERED", "1");
    program.env("YARD_ADDRESS", &site.server.address).env("YARD_TOKEN", ana.token());
    let mut program = program.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();

    let mut output = BufReader::new(program.stdout.take().unwrap()).lines();
    let mut crash_count = 0;
    // One step may run a whole search.
    while let Some(line) = timeout(3 * WAIT_TIMEOUT, output.next_line()).await.unwrap().unwrap() {
        println!("{line}");
        if line == "crash the server" {
            site.server.crash().await;
            site.server.start().await;
            crash_count += 1;
        }
    }
    assert!(program.wait().await.unwrap().success());
    assert_eq!(crash_count, 1);
}

#[tokio::test]
async fn the_packages_own_tests_pass() {
    let mut pytest = Command::new(format!("{PACKAGE}/.venv/bin/pytest"));
    pytest.args(["--quiet", "-p", "no:cacheprovider", PACKAGE]).stdout(Stdio::piped()).stderr(Stdio::piped());
    FinishedCommand::wait_for(pytest.kill_on_drop(true).spawn().unwrap()).await.expect_success();
}

#[tokio::test]
async fn functions_and_the_lightning_example_run_in_pods_whose_image_lacks_the_package() {
    run_as_researcher(Command::new(format!("{PACKAGE}/.venv/bin/python")).arg(format!("{PACKAGE}/tests/on_pods.py")))
        .await;
}

#[tokio::test]
#[ignore = "runs 32 PyTorch trials, which takes several minutes"]
async fn a_researchers_week_needs_only_the_wheel() {
    let python = format!("{}/python", std::env::var("YARD_TEST_APPS").unwrap());
    run_as_researcher(Command::new(format!("{PACKAGE}/tests/week/week.sh")).arg(python)).await;
}
