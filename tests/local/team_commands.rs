//! Tests the `yard` commands for logins, tokens, secrets, virtual clusters, storages and access, where they do more
//! than pass a request on. `contract::walkthrough` runs the other commands.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::{site::Site, support::*};

async fn run_with_stdin(mut command: tokio::process::Command, input: &str) -> FinishedCommand {
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    FinishedCommand::wait_for(child).await
}

/// Runs `yard` as the admin, with `line` split into arguments as a shell would split it.
async fn run(server: &Server, line: &str) -> FinishedCommand {
    server.run_yard(&Vec::from_iter(shlex::split(line).unwrap().iter().map(String::as_str))).await
}

/// Runs `yard` as `run` does, expects success, and parses the output as JSON.
async fn run_for_json(server: &Server, line: &str) -> Value {
    serde_json::from_str(&run(server, line).await.expect_success()).unwrap()
}

#[tokio::test]
async fn a_login_is_checked_and_saved_for_its_owner_alone_and_goes_to_no_other_server() {
    let (site, admin) = Site::started().await;
    let (other, _) = Site::started().await;
    let server = &site.server;
    let ana = admin.add_member("CORP/ana", "USER", "default").await;
    let login = || server.unconfigured_yard_command(&["login", &server.address]);
    let login_file = server.folder.path().join(".config/marshalyard/login.json");

    assert_contains(run_with_stdin(login(), "yard_wrong\n").await.expect_failure(), "does not know that token");
    assert!(!login_file.exists());

    assert_contains(run_with_stdin(login(), &format!("{}\r\n", ana.token())).await.expect_success(), "as CORP/ana");
    assert_eq!(fs::metadata(&login_file).unwrap().permissions().mode() & 0o777, 0o600);

    let output = FinishedCommand::run(&mut server.unconfigured_yard_command(&["whoami"])).await.expect_success();
    assert_contains(output, "user for user CORP/ana on virtual cluster default");

    // `run` sets YARD_TOKEN, which takes precedence over the saved login.
    assert_contains(run(server, "whoami").await.expect_success(), "User:      admin");

    let elsewhere =
        FinishedCommand::run(&mut server.unconfigured_yard_command(&["whoami", "--address", &other.server.address]))
            .await;
    assert_contains(elsewhere.expect_failure(), "send the header");

    fs::write(&login_file, "{").unwrap();
    let error = FinishedCommand::run(&mut server.unconfigured_yard_command(&["list"])).await.expect_failure();
    assert_contains(error, "`yard logout` removes this file");
    FinishedCommand::run(&mut server.unconfigured_yard_command(&["logout"])).await.expect_success();
    assert!(!login_file.exists());
}

#[tokio::test]
async fn a_leaked_token_is_revoked_by_its_own_text_and_a_shortened_one_says_so() {
    let (site, admin) = Site::started().await;
    let created = run(&site.server, "token create --lifetime 1h").await;
    assert_eq!(created.stderr, "");
    let token = created.expect_success().trim().to_owned();

    // A token cannot create a token that outlasts it.
    let mut create = site.server.yard_command(&["token", "create", "--lifetime", "2h"]);
    let derived = FinishedCommand::run(create.env("YARD_TOKEN", &token)).await;
    assert_contains(derived.stderr, "as does the token that made it");

    run(&site.server, &format!("token revoke {token}")).await.expect_success();
    assert_contains(admin.with_token(&token).call_expecting_error("WhoAmI", json!({})).await, "revoked");
}

#[tokio::test]
async fn a_secret_comes_from_standard_input_without_its_last_line_end() {
    let (site, admin) = Site::started().await;
    run_with_stdin(site.server.yard_command(&["secret", "set", "key"]), "two\nlines \r\n").await.expect_success();
    let log = admin.run_and_get_log(json!({"script": "echo \"[$K]\"", "secretEnv": {"K": "key"}})).await;
    assert_eq!(log, "[two\nlines ]\n");

    for line in ["secret set key hunter2", "secret set key=hunter2"] {
        let error = run(&site.server, line).await.expect_failure();
        assert!(error.contains("standard input") && !error.contains("hunter2"), "{error}");
    }

    assert_contains(run(&site.server, "secret list").await.expect_success(), "key");
    run(&site.server, "secret delete key").await.expect_success();
    assert_eq!(fs::read_dir(site.server.data_dir().join("secrets")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_virtual_clusters_flags_change_only_what_they_name_and_its_settings_make_a_file() {
    let (site, _) = Site::started().await;
    let server = &site.server;
    run(server, "vc create v --gpus a100=8,t4=2 --user-gpus 2 --cpu 64 --set pod.annotations.example.com/a=1")
        .await
        .expect_success();
    run(server, "vc update v --gpus 4 --unset quota.cpu --set pod.annotations.b=NO --set allowPodAffinity=yes --drain")
        .await
        .expect_success();
    let expected = json!({
        "name": "v", "uid": "2", "drained": true, "allowPodAffinity": true, "callerLevel": "LEVEL_ADMIN",
        "quota": {"gpus": {"any": 4}, "gpusPerUser": 2}, "pod": {"annotations": {"example.com/a": "1", "b": "NO"}},
    });
    let without_etag = |mut reply: serde_json::Value| {
        reply["virtualCluster"].as_object_mut().unwrap().remove("etag").unwrap();
        reply["virtualCluster"].take()
    };
    assert_eq!(without_etag(run_for_json(server, "vc get v -o json").await), expected);

    assert_contains(run(server, "vc create capped --preemptible-gpus 37").await.expect_success(), " 37");

    // The printed settings, applied as a file, undo a later change only if their etag is removed.
    let file = server.folder.path().join("v.yaml");
    let printed = run(server, "vc get v --settings").await.expect_success();
    fs::write(&file, &printed).unwrap();
    run(server, "vc update v --undrain --namespace n").await.expect_success();
    assert_contains(run(server, "vc update v -f v.yaml").await.expect_failure(), "has changed");
    fs::write(&file, printed.replace("etag:", "# etag:")).unwrap();
    assert_eq!(without_etag(run_for_json(server, "vc -o json update v -f v.yaml").await), expected);

    // A file replaces every setting except `drained`.
    fs::write(&file, "quota: {gpus: {any: 1}}\ncaller_level: LEVEL_USER\nuid: 99").unwrap();
    let replaced = run(server, "vc update v -f v.yaml").await;
    assert_eq!(
        replaced.stderr,
        "Cleared the settings that the file leaves out: allow_pod_affinity, pod, quota.gpus_per_user.\n"
    );
    assert_contains(replaced.expect_success(), "drained");

    fs::write(&file, "quota:\n  gpus: {a100: 8}\nmaximums:\n  run_time: 7\n").unwrap();
    for (line, words) in [
        ("vc update v -f v.yaml", "v.yaml:4: maximums.run_time: \"7\" has no unit"),
        ("vc update v", "nothing to change"),
        ("vc update v -f /dev/null", "the file sets nothing"),
        ("vc update v --unset quota.gpus.any", "write --gpus 0"),
        ("vc update v --gpus 1 --gpus 2", "given twice"),
        ("vc update v --gpus Any=1", "write `any`"),
        ("vc update v --set callerLevel=LEVEL_USER", "only the server sets this"),
        ("vc update v --set caller_level=x", "is not one of user, collaborator, admin"),
        ("vc update v --set drained=maybe", "neither true nor false"),
    ] {
        assert_contains(run(server, line).await.expect_failure(), words);
    }
}

#[tokio::test]
async fn the_documented_settings_and_mounts_are_accepted() {
    let (site, _) = Site::started().await;
    for page in ["virtual-clusters", "storage"] {
        let text = fs::read_to_string(format!("docs/admins/{page}.md")).unwrap();
        let example = text.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0;
        fs::write(site.server.folder.path().join(page), example).unwrap();
    }

    for line in [
        "vc create v -f virtual-clusters",
        "storage create images --vc v --url /a",
        "storage create scratch --vc v --url /b",
    ] {
        run(&site.server, line).await.expect_success();
    }

    let resolved = run(&site.server, "run storage --vc v --dry-run").await.expect_success();
    assert!(resolved.contains("path: /mnt/scratch") && resolved.contains("max_run_time: 24h"), "{resolved}");
}

#[tokio::test]
async fn a_dry_run_shows_the_template_the_defaults_and_the_mounts_merged() {
    let (site, _) = Site::started().await;
    let server = &site.server;
    let template = "command: [ls]\nenv: {A: 3.10}\nmounts: [{storage: sets, path: /in}]\n";
    fs::write(server.folder.path().join("t.yaml"), template).unwrap();
    for line in [
        "vc update default --set defaults.job.env.B=007",
        "storage create sets --url /srv/sets --read-only --metadata by=vision",
        "storage update sets --writable --mount-path /sets --unset metadata.by",
        "template put t t.yaml --cluster",
    ] {
        run(server, line).await.expect_success();
    }

    let dry_run = "run --template t --mount sets/a/b:/in:ro --mount sets --priority 5000 --dry-run -o json";
    let reply = run_for_json(server, dry_run).await;
    let spec = &reply["job"]["task"]["spec"];
    let mounts = json!([
        {"storage": "sets", "path": "/in", "subPath": "a/b", "readOnly": true},
        {"storage": "sets", "path": "/sets"},
    ]);
    assert_eq!(
        (&spec["env"], &spec["mounts"], &spec["priority"]),
        (&json!({"A": "3.10", "B": "007"}), &mounts, &json!(1000))
    );
    assert_eq!(run(server, "storage get sets").await.expect_success().lines().count(), 6);
    assert_contains(run(server, "template get t").await.expect_success(), "\"3.10\"");

    fs::write(server.folder.path().join("j.yaml"), "script: ls\nmounts:\n  - storage: stes\n").unwrap();
    let error = run(server, "run j.yaml").await.expect_failure();
    assert_contains(error, "j.yaml:3: mounts[0].storage: there is no storage \"stes\"");
}

#[tokio::test]
async fn an_empty_scope_is_not_the_cluster_and_a_check_exits_with_its_answer() {
    let (site, admin) = Site::started().await;
    admin.add_member("ana", "USER", "default").await;
    assert_eq!(run(&site.server, "acl grant admin --user ana --vc ''").await.exit_code, Some(2));

    for (line, code) in [
        ("acl check --user ana --vc default", 0),
        ("acl check admin --user ana --vc default", 1),
        ("acl check --user ana", 1),
    ] {
        assert_eq!(run(&site.server, line).await.exit_code, Some(code), "{line}");
    }

    let error = run(&site.server, "acl revoke admin --user ana --vc default").await.expect_failure();
    assert_contains(error, "has another level");
    let output = run(&site.server, "acl revoke --user ana --vc default").await.expect_success();
    assert_contains(output, "Revoked the level user for user ana");
}

#[tokio::test]
async fn a_list_is_whole_whatever_the_servers_page_size() {
    let (site, admin) = Site::started_with(json!({"limits": {"page_rows": 2}})).await;
    for name in ["a", "b", "c", "d"] {
        admin.add_user(name).await;
    }

    assert_eq!(run(&site.server, "user list").await.expect_success().lines().count(), 6);
    assert_eq!(run(&site.server, "audit -n 5").await.expect_success().lines().count(), 6);
}
