//! These tests cover `yard export`, `yard apply` and etags.

use std::fs;

use marshalyard::proto::TaskState;
use serde_json::json;

use crate::{site::Site, support::*};

/// A set-up in which objects name each other in a circle: the virtual cluster's homes are on its own storage.
const VISION_SETUP: &str = "\
users:
  - {name: ana, uid: 1000}
  - {name: portal, acts_for_groups: [lab]}
groups:
  - {name: lab, members: [ana]}
virtual_clusters:
  - name: vision
    quota: {gpus: {any: 4}}
    home_storage: homes
  - name: speech
storages:
  - {name: homes, virtual_cluster: vision, url: /srv/homes}
  - {name: sets, virtual_cluster: vision, url: /srv/sets}
access:
  - {principal: {group: lab}, scope: {virtual_cluster: vision}, level: user}
templates:
  - {name: long, virtual_cluster: vision, spec: {max_run_time: 12h}}
  - {name: everywhere, spec: {script: \"echo one\\necho two\"}}
";

/// Saves `text` as the file `setup.yaml`, and applies that file.
async fn apply(server: &Server, text: &str, flags: &[&str]) -> FinishedCommand {
    fs::write(server.folder.path().join("setup.yaml"), text).unwrap();
    server.run_yard(&[&["apply", "-f", "setup.yaml"], flags].concat()).await
}

async fn export(server: &Server) -> String {
    server.run_yard(&["export"]).await.expect_success()
}

#[tokio::test]
async fn an_export_applied_to_an_empty_server_gives_the_same_export() {
    let (site, admin) = Site::started_without_pods().await;
    apply(&site.server, VISION_SETUP, &[]).await.expect_success();
    admin.call("SetSecret", json!({"name": "word", "value": "unsaid"})).await;
    let exported = export(&site.server).await;
    assert_contains(&exported, "- name: vision\n");
    assert!(exported.contains("home_storage: homes") && !exported.contains("unsaid"), "{exported}");

    let (empty_site, empty_admin) = Site::started_without_pods().await;
    apply(&empty_site.server, &exported, &["--prune"]).await.expect_success();
    assert_eq!(export(&empty_site.server).await, exported);
    let again = apply(&empty_site.server, &exported, &["--prune"]).await.expect_success();
    assert_eq!(again, "The server matches the files already.\n");

    // Virtual clusters that are created together must not share the id that their tasks are stored under.
    let job = empty_admin.submit(json!({"script": "true", "virtualCluster": "speech"})).await;
    assert_eq!(empty_admin.list_task_ids(json!({"virtualCluster": "speech"})).await, [job]);
    assert_eq!(empty_admin.list_task_ids(json!({"virtualCluster": "vision"})).await, [""; 0]);
}

#[tokio::test]
async fn a_dry_run_shows_the_difference_and_a_folder_is_applied_as_one_file() {
    let (site, _admin) = Site::started_without_pods().await;
    apply(&site.server, VISION_SETUP, &[]).await.expect_success();
    let before = export(&site.server).await;

    let folder = site.server.folder.path().join("setup");
    fs::create_dir_all(folder.join("teams")).unwrap();
    fs::write(folder.join("README.md"), "This file is no part of the set-up.").unwrap();
    fs::write(folder.join("access.json"), json!({"groups": [{"name": "new"}]}).to_string()).unwrap();
    fs::write(folder.join("teams/vision.yaml"), VISION_SETUP.replace("any: 4", "any: 8")).unwrap();

    let difference = site.server.run_yard(&["apply", "-f", "setup", "--dry-run"]).await.expect_success();
    let changes = "+ group new\n~ virtual cluster vision\n    quota.gpus.any: 4 -> 8\n";
    assert_eq!(difference, format!("{changes}Applying the files would make 2 changes. Nothing was changed.\n"));
    assert_eq!(export(&site.server).await, before);
    let applied = site.server.run_yard(&["apply", "-f", "setup"]).await.expect_success();
    assert_eq!(applied, format!("{changes}Made 2 changes.\n"));
}

#[tokio::test]
async fn one_bad_object_is_named_by_its_line_and_nothing_is_changed() {
    let (site, _admin) = Site::started_without_pods().await;
    let before = export(&site.server).await;
    for (right, wrong, line, problem) in [
        ("members: [ana]", "members: [anna]", 5, "there is no user anna"),
        ("home_storage: homes", "home_storage: home", 9, "home"),
        ("name: speech", "name: vision", 10, "is given twice"),
        ("url: /srv/sets", "url: sets", 13, "url"),
        ("level: user", "level: owner", 15, "owner"),
        ("{virtual_cluster: vision}", "{virtual_cluster: sight}", 15, "no virtual cluster sight"),
        ("{group: lab}", "{user: anna}", 15, "list the user in `users`"),
        ("home_storage: homes", "pod: {patch: {spec: {}}}", 9, "below `patch: |`"),
        ("12h", "long", 17, "max_run_time"),
    ] {
        let refusal = apply(&site.server, &VISION_SETUP.replace(right, wrong), &[]).await.expect_failure();
        assert!(refusal.contains(&format!("setup.yaml:{line}")) && refusal.contains(problem), "{refusal}");
    }
    assert_contains(apply(&site.server, "", &["--prune"]).await.expect_failure(), "the file sets nothing");
    assert_contains(
        apply(&site.server, VISION_SETUP, &["--prune"]).await.expect_failure(),
        "would lock you (admin) out",
    );
    assert_eq!(export(&site.server).await, before);
}

#[tokio::test]
async fn pruning_deletes_nothing_that_is_in_use() {
    let (site, admin) = Site::started_without_pods().await;
    let without_team = export(&site.server).await;
    admin.add_vc(json!({"name": "team", "drained": true})).await;
    let without_storage = export(&site.server).await;
    admin.add_storage("team", "sets", "/srv/sets").await;
    let without_group = export(&site.server).await;
    admin.call("CreateGroup", json!({"group": {"name": "lab"}})).await;

    let job = admin.submit(json!({"script": "true", "virtualCluster": "team", "mounts": [{"storage": "sets"}]})).await;
    let share = json!({"principal": {"group": "lab"}, "scope": ace_scope(&job)});
    let ace = json!({"principal": share["principal"], "scope": share["scope"], "level": "LEVEL_COLLABORATOR"});
    admin.call("SetAce", json!({"ace": ace})).await;
    assert_contains(apply(&site.server, &without_group, &["--prune"]).await.expect_failure(), "group lab is in use");
    admin.call("DeleteAce", share).await;

    let before = export(&site.server).await;
    for flags in [&["--prune", "--dry-run"][..], &["--prune"]] {
        assert_contains(apply(&site.server, &without_storage, flags).await.expect_failure(), "storage sets");
        assert_contains(apply(&site.server, &without_team, flags).await.expect_failure(), "team");
    }
    apply(&site.server, &without_team, &[]).await.expect_success();
    assert_eq!(export(&site.server).await, before);

    admin.kill(&job).await;
    admin.wait_for_state(&job, TaskState::Killed).await;
    apply(&site.server, &without_team, &["--prune"]).await.expect_success();
    assert_eq!(export(&site.server).await, without_team);
}

#[tokio::test]
async fn an_old_file_neither_ends_a_drain_nor_enables_a_user() {
    let (site, admin) = Site::started_without_pods().await;
    apply(&site.server, VISION_SETUP, &[]).await.expect_success();
    admin.update_vc(json!({"name": "vision", "drained": true}), "").await;
    admin.call("UpdateUser", json!({"user": {"name": "ana", "disabled": true}})).await;

    admin
        .call("UpdateStorage", json!({"storage": {"name": "sets", "virtualCluster": "vision", "holdsHomes": true}}))
        .await;

    let applied = apply(&site.server, VISION_SETUP, &[]).await;
    let kept = ["user ana stays disabled", "vision stays drained", "storage sets of virtual cluster vision keeps"];
    assert_eq!(applied.stderr.lines().count(), kept.len(), "{applied:?}");
    kept.iter().for_each(|words| assert_contains(&applied.stderr, words));
    assert_eq!(applied.expect_success(), "Nothing was changed.\n");
    assert_eq!(admin.call("GetVirtualCluster", json!({"name": "vision"})).await["virtualCluster"]["drained"], true);
}

#[tokio::test]
async fn a_teams_admin_reads_in_the_audit_log_what_was_applied_to_that_team_alone() {
    let (site, admin) = Site::started_without_pods().await;
    apply(&site.server, VISION_SETUP, &[]).await.expect_success();
    let ben = admin.add_member("ben", "ADMIN", "vision").await;
    let changed = VISION_SETUP.replace("any: 4", "any: 8").replace("name: speech", "name: text");
    apply(&site.server, &changed, &[]).await.expect_success();

    let record = ben.call("ListAuditRecords", json!({})).await["records"][0].take();
    assert_eq!([&record["action"], &record["target"]], ["ApplySetup", "virtual cluster vision"]);
    let detail: serde_json::Value = record["detail"].as_str().unwrap().parse().unwrap();
    assert_eq!([&detail["change_count"], &detail["changes"][0]["fields"]["quota.gpus.any"]], [1, 8]);
}

#[tokio::test]
async fn an_update_with_a_stale_etag_is_aborted() {
    let (site, admin) = Site::started_without_pods().await;
    apply(&site.server, VISION_SETUP, &[]).await.expect_success();
    let in_vision = |name: &str| json!({"name": name, "virtualCluster": "vision"});

    for (kind, update_rpc, key, field, values) in [
        ("VirtualCluster", "UpdateVirtualCluster", json!({"name": "vision"}), "allowedSecrets", json!([["a"], ["b"]])),
        ("Storage", "UpdateStorage", in_vision("sets"), "url", json!(["/srv/a", "/srv/b"])),
        ("User", "UpdateUser", json!({"name": "ana"}), "gid", json!([1, 2])),
        ("Template", "PutTemplate", in_vision("long"), "spec", json!([{"name": "a"}, {"name": "b"}])),
    ] {
        let message_field = kind[..1].to_lowercase() + &kind[1..];
        let read_etag = async || admin.call(&format!("Get{kind}"), key.clone()).await[&message_field]["etag"].take();
        let update = |value_index: usize, etag: &serde_json::Value| {
            let mut object = key.clone();
            object[field] = values[value_index].clone();
            object["etag"] = etag.clone();
            json!({&message_field: object})
        };

        let first_etag = read_etag().await;
        let reply = admin.call(update_rpc, update(0, &first_etag)).await;
        assert_eq!(reply[&message_field]["etag"], read_etag().await, "{kind}");
        // A client that has lost the reply repeats its call.
        admin.call(update_rpc, update(0, &first_etag)).await;
        assert_contains(admin.call_expecting_error(update_rpc, update(1, &first_etag)).await, "Aborted");
        admin.call(update_rpc, update(1, &read_etag().await)).await;
    }
}

#[tokio::test]
async fn a_settings_file_from_before_a_drain_does_not_end_the_drain() {
    let (site, admin) = Site::started_without_pods().await;
    let settings = site.server.run_yard(&["vc", "get", "default", "--settings"]).await.expect_success();
    fs::write(site.server.folder.path().join("vc.yaml"), settings + "allowed_secrets: [a]\n").unwrap();
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;

    let refusal = site.server.run_yard(&["vc", "update", "default", "--file", "vc.yaml"]).await.expect_failure();
    assert_contains(refusal, "has changed since you read it");
}
