//! Entries, groups and tokens: what they give, and how soon it ends when they do.

use std::time::Instant;

use futures::future::join_all;
use marshalyard::proto::TaskState;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::{Code, Streaming};

use crate::{site::Site, support::*};

/// The three streams of a task that runs on.
async fn streams(client: &Client, id: &str) -> Vec<Streaming<Value>> {
    let (task, logs) = (json!({"taskId": id}), json!({"taskId": id, "follow": true}));
    let opened = [("WatchEvents", task.clone()), ("WatchReadiness", task), ("StreamLogs", logs)];
    join_all(opened.map(async |(rpc, request)| client.open_stream(rpc, request).await.unwrap())).await
}

async fn end_of(mut stream: Streaming<Value>) -> Code {
    loop {
        match next_message(&mut stream).await {
            Ok(Some(_)) => {}
            Ok(None) => return Code::Ok,
            Err(status) => return status.code(),
        }
    }
}

/// A server whose tasks wait for ever, and whose streams have no heartbeat to wake them.
async fn still() -> (Site, Client, String) {
    let (site, admin) = Site::started_with(json!({"grpc": {"heartbeat": "1h"}})).await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let id = admin.submit(script_spec("true")).await;
    (site, admin, id)
}

#[tokio::test]
async fn whatever_takes_access_away_ends_open_streams_and_refuses_the_next_call() {
    let (_site, admin, id) = still().await;
    let (hidden, refused) = (Code::NotFound, Code::Unauthenticated);
    for (user, code) in [
        ("revoked", hidden),
        ("lowered", hidden),
        ("unshared", hidden),
        ("left", hidden),
        ("no group", hidden),
        ("no token", refused),
        ("disabled", refused),
    ] {
        let client = admin.add_user(user).await;
        let to_group = json!({"principal": {"group": user}, "scope": ace_scope(""), "level": "LEVEL_COLLABORATOR"});
        admin.call("CreateGroup", json!({"group": {"name": user, "members": [user]}})).await;
        match user {
            "left" | "no group" => drop(admin.call("SetAce", json!({"ace": to_group})).await),
            _ => admin.grant(user, "COLLABORATOR", if user == "unshared" { &id } else { "default" }).await,
        }
        let open = streams(&client, &id).await;
        match user {
            "revoked" => admin.revoke(user, "default").await,
            "lowered" => admin.grant(user, "USER", "default").await,
            "unshared" => admin.revoke(user, &id).await,
            "left" => drop(admin.call("ChangeGroupMembers", json!({"name": user, "remove": [user]})).await),
            "no group" => drop(admin.call("DeleteGroup", json!({"name": user})).await),
            "no token" => {
                drop(admin.call("RevokeToken", json!({"id": marshalyard::auth::token_id(client.token())})).await)
            }
            _ => drop(admin.call("UpdateUser", json!({"user": {"name": user, "disabled": true}})).await),
        }
        assert_eq!(client.try_get(&id).await.unwrap_err().code(), code, "{user}");
        assert_eq!(join_all(open.into_iter().map(end_of)).await, [code; 3], "{user}");
    }
}

#[tokio::test]
async fn a_stream_of_all_events_follows_what_its_caller_can_see() {
    let (_site, admin, _) = still().await;
    let ana = admin.add_member("ana", "COLLABORATOR", "default").await;
    let mut stream = ana.open_stream("WatchEvents", json!({"skipHistory": true})).await.unwrap();
    let mut reaches = async |wanted: &str, unwanted: &str| loop {
        let task = next_message(&mut stream).await.unwrap().unwrap()["event"]["taskId"].clone();
        assert_ne!(task, unwanted);
        if task == wanted {
            break;
        }
    };
    reaches(&admin.submit(script_spec("true")).await, "").await;
    admin.grant("ana", "USER", "default").await;
    let (unseen, own) = (admin.submit(script_spec("true")).await, ana.submit(script_spec("true")).await);
    reaches(&own, &unseen).await;
    admin.grant("ana", "COLLABORATOR", "default").await;
    reaches(&admin.submit(script_spec("true")).await, "").await;
}

#[tokio::test]
async fn a_call_is_judged_when_its_body_has_come_and_not_when_its_headers_did() {
    let (_site, admin, id) = still().await;
    let (ana, (send, body)) = (admin.add_member("ana", "ADMIN", "default").await, tokio::sync::oneshot::channel());
    let request = futures::stream::once(async { body.await.unwrap() });
    let late = async {
        // Calls on one connection arrive in order, so the other's headers have been read by now.
        admin.call("WhoAmI", json!({})).await;
        admin.revoke("ana", "default").await;
        send.send(json!({"id": id})).unwrap();
    };
    let (killed, ()) = tokio::join!(ana.open_stream_with_requests("KillJob", request), late);
    assert_eq!((killed.unwrap_err().code(), admin.get(&id).await.state()), (Code::NotFound, TaskState::Queued));
}

#[tokio::test]
async fn an_edit_by_another_process_ends_a_stream_though_nobody_calls() {
    let (site, admin, id) = still().await;
    let open = streams(&admin.add_member("ana", "COLLABORATOR", "default").await, &id).await;
    let ace = message_from_json(json!({"principal": {"user": "ana"}, "scope": {"virtualCluster": "default"}}));
    edit_as_admin(&site.store().await, |editor| editor.delete_ace(ace, None)).await.unwrap();
    assert_eq!(join_all(open.into_iter().map(end_of)).await, [Code::NotFound; 3]);
}

#[tokio::test]
async fn a_token_ends_at_its_expiry_with_its_streams_and_cannot_make_one_that_outlasts_it() {
    let (_site, admin, id) = still().await;
    let hour = admin.call("CreateToken", json!({"lifetime": "1h", "note": "ci"})).await;
    let secret = hour["secret"].as_str().unwrap();
    let heir = admin.with_token(secret).call("CreateToken", json!({})).await;
    assert_eq!(heir["token"]["expireTime"].as_str().unwrap(), hour["token"]["expireTime"]);
    let shown = [admin.call("ListTokens", json!({})).await, admin.call("ListAuditRecords", json!({})).await];
    assert!(shown.iter().all(|shown| shown.to_string().contains("ci") && !shown.to_string().contains(secret)));

    let brief =
        admin.with_token(admin.call("CreateToken", json!({"lifetime": "3s"})).await["secret"].as_str().unwrap());
    let end = match brief.open_stream("WatchEvents", json!({"taskId": id})).await {
        Ok(stream) => end_of(stream).await,
        Err(status) => status.code(),
    };
    assert_eq!(end, Code::Unauthenticated);
    assert_contains(brief.call_expecting_error("WhoAmI", json!({})).await, "that token has expired");
}

#[tokio::test]
async fn checks_do_not_go_to_the_database() {
    let mut site = Site::new().await;
    site.server.env.push(("YARD_LOG", "marshalyard::store=debug".into()));
    let began = Instant::now();
    let admin = site.server.start().await;
    for _ in 0..300 {
        admin.call("CheckAccess", json!({"scope": {"virtualCluster": "default"}})).await;
    }
    let (looks, most) =
        (site.server.log().matches("looking for changes").count(), began.elapsed().as_millis() / 750 + 1);
    assert!((1..=most as usize).contains(&looks), "{looks} looks, where {most} are enough");
}

#[tokio::test]
async fn the_last_cluster_admin_cannot_be_removed_by_any_route() {
    let (_site, admin) = Site::started().await;
    let refused = async |client: &Client, rpc, request| {
        assert_eq!(
            client.call_expecting_error(rpc, request).await,
            "FailedPrecondition: that would leave no cluster admin; make another first"
        );
    };
    refused(&admin, "DeleteAce", json!({"principal": {"user": "admin"}, "scope": ace_scope("")})).await;
    let demoted = json!({"principal": {"user": "admin"}, "scope": ace_scope(""), "level": "LEVEL_USER"});
    refused(&admin, "SetAce", json!({"ace": demoted})).await;
    admin.call("CreateGroup", json!({"group": {"name": "ops"}})).await;
    let to_ops = json!({"principal": {"group": "ops"}, "scope": ace_scope(""), "level": "LEVEL_ADMIN"});
    admin.call("SetAce", json!({"ace": to_ops})).await;
    refused(&admin, "UpdateUser", json!({"user": {"name": "admin", "disabled": true}})).await;

    let ana = admin.add_user("ana").await;
    admin.call("ChangeGroupMembers", json!({"name": "ops", "add": ["ana"]})).await;
    admin.revoke("admin", "").await;
    refused(&ana, "ChangeGroupMembers", json!({"name": "ops", "remove": ["ana"]})).await;
    refused(&ana, "DeleteGroup", json!({"name": "ops"})).await;

    ana.grant("admin", "ADMIN", "").await;
    let leave = async |client: &Client, user| {
        client.try_call("UpdateUser", json!({"user": {"name": user, "disabled": true}})).await
    };
    let (first, second) = tokio::join!(leave(&admin, "admin"), leave(&ana, "ana"));
    assert!(first.is_ok() != second.is_ok(), "{first:?} {second:?}");
}

#[tokio::test]
async fn a_restart_brings_back_no_revoked_token_and_the_operator_can_mint_another() {
    let (mut site, admin) = Site::started().await;
    let id = admin.call("WhoAmI", json!({})).await["token"]["id"].clone();
    admin.call("RevokeToken", json!({"id": id})).await;
    site.server.stop(Signal::SIGTERM).await;
    let admin = site.server.start().await;
    assert_contains(admin.call_expecting_error("WhoAmI", json!({})).await, "Unauthenticated");

    let mint = async |flags: &[&str]| {
        FinishedCommand::run(site.server.unconfigured_yard_command(&["mint-admin-token"]).args(flags)).await
    };
    assert_contains(mint(&[]).await.expect_failure(), "give the server's --data-dir");
    let rescuer =
        admin.with_token(mint(&["--config", "config.json", "--user", "rescuer"]).await.expect_success().trim());
    assert_eq!(
        rescuer.audit_lines(json!({})).await,
        ["(operator) Start OK", "admin RevokeToken OK", "(operator) MintAdminToken OK"]
    );
}

#[tokio::test]
async fn a_check_names_the_entry_that_decided() {
    let (_site, admin, _) = still().await;
    let (ana, _) = (admin.add_member("ana", "USER", "default").await, admin.add_user("ben").await);
    let id = ana.submit(script_spec("true")).await;
    let check = async |user: &str, on: &str, level: &str| {
        let reply = admin
            .call("CheckAccess", json!({"user": user, "scope": ace_scope(on), "level": format!("LEVEL_{level}")}))
            .await;
        (
            reply["allowed"] == true,
            reply["message"].as_str().unwrap().replace(&id, "ID"),
            reply["decidedBy"]["updatedBy"].clone(),
        )
    };
    let owns = "ana owns the task, which counts while this entry lasts: user for user ana on virtual cluster default.";
    assert_eq!(check("ana", &id, "ADMIN").await, (true, owns.into(), json!("admin")));
    assert_eq!(
        check("ben", &id, "UNSPECIFIED").await,
        (false, "No entry gives ben any level there.".into(), Value::Null)
    );
    ana.grant("ben", "COLLABORATOR", &id).await;
    let shared = "ben has the level collaborator by this entry: collaborator for user ben on task ID.";
    assert_eq!(check("ben", &id, "ADMIN").await, (false, shared.into(), json!("ana")));
    admin.call("CreateGroup", json!({"group": {"name": "ops", "members": ["ben"]}})).await;
    let to_ops = json!({"principal": {"group": "ops"}, "scope": ace_scope(""), "level": "LEVEL_ADMIN"});
    admin.call("SetAce", json!({"ace": to_ops})).await;
    assert_contains(check("ben", &id, "ADMIN").await.1, "admin for group ops on the cluster");
    let listed = admin.call("ListAces", json!({"scope": ace_scope("")})).await;
    let scopes = Vec::from_iter(listed["aces"].as_array().unwrap().iter().map(|ace| ace["scope"].clone()));
    assert_eq!(scopes, [ace_scope(""), ace_scope("")]);
    let told = ana.call("CheckAccess", json!({"user": "ben", "scope": ace_scope(&id)})).await;
    assert_eq!(
        told,
        json!({"allowed": true, "level": "LEVEL_ADMIN", "message": "ben has the level admin by an entry above the task."})
    );
}

#[tokio::test]
async fn an_owner_cannot_keep_a_task_by_sharing_it_and_its_entries_go_with_it() {
    let (site, admin, _) = still().await;
    let (ana, ben) = (admin.add_member("ana", "USER", "default").await, admin.add_user("ben").await);
    admin.call("CreateGroup", json!({"group": {"name": "friends", "members": ["ana", "ben"]}})).await;
    let id = ana.submit(script_spec("true")).await;
    let share =
        |principal| json!({"ace": {"principal": principal, "scope": {"taskId": &id[..6]}, "level": "LEVEL_ADMIN"}});
    assert_contains(ana.call_expecting_error("SetAce", share(json!({"user": "ana"}))).await, "with oneself");
    ana.call("SetAce", share(json!({"group": "friends"}))).await;
    admin.revoke("ana", "default").await;
    ben.call("SetAce", share(json!({"group": "friends"}))).await;
    assert_eq!(ana.try_get(&id).await.unwrap_err().code(), Code::NotFound);

    assert_eq!(ben.kill(&id).await.state(), TaskState::Killed);
    ben.call("DeleteTask", json!({"id": id})).await;
    let store = site.store().await;
    wait_until("its entries to go", async || !store.directory().await.unwrap().is_task_shared(&id)).await;
}

#[tokio::test]
async fn a_record_says_who_what_when_and_the_outcome_and_pages_lose_none() {
    let (_site, admin, _) = still().await;
    let lead = admin.add_member("lead", "ADMIN", "default").await;
    lead.call_expecting_error(
        "UpdateVirtualCluster",
        json!({"virtualCluster": {"name": "default", "quota": {"gpusPerUser": 9}}}),
    )
    .await;
    let mut record = lead.call("ListAuditRecords", json!({"pageSize": 1})).await["records"][0].take();
    assert!(record["time"].take().as_str().unwrap().parse::<jiff::Timestamp>().unwrap() <= jiff::Timestamp::now());
    let expected = json!({
        "time": null, "user": "lead", "action": "UpdateVirtualCluster", "target": "virtual cluster default",
        "virtualCluster": "default", "outcome": "PERMISSION_DENIED",
        "message": "only a cluster admin may change virtual clusters",
        "detail": r#"{"virtual_cluster":{"name":"default","quota":{"gpus_per_user":9}}}"#,
    });
    assert_eq!(record, expected);

    for (rpc, items) in [("ListAuditRecords", "records"), ("ListAces", "aces"), ("ListUsers", "users")] {
        let (mut paged, mut token) = (Vec::new(), json!(""));
        while !token.is_null() {
            let mut page = admin.call(rpc, json!({"pageSize": 1, "pageToken": token})).await;
            paged.push(page[items][0].take());
            token = page["nextPageToken"].take();
        }
        assert!(paged.len() > 1 && json!(paged) == admin.call(rpc, json!({})).await[items], "{rpc}");
    }
}

#[tokio::test]
async fn bad_settings_are_refused_with_their_field_and_change_nothing() {
    let (site, admin) = Site::started().await;
    admin.add_storage("default", "bucket", "s3://b").await;
    let (store, vc) = (site.store().await, |field: &str, value| json!({"virtualCluster": {"name": "v", field: value}}));
    let storage = |url, field: &str, value| json!({"storage": {"name": "s", "url": url, field: value}});
    let to_group = |on: Value| json!({"ace": {"principal": {"group": "g"}, "scope": on, "level": "LEVEL_USER"}});
    let revision = store.directory().await.unwrap().revision();
    for (rpc, request, words) in [
        ("CreateUser", json!({"user": {"name": "a\nb"}}), "user.name: \"a\\nb\" has a line break"),
        ("CreateUser", json!({"user": {"name": "ana "}}), "ends with a space"),
        ("CreateUser", json!({"user": {"name": "ana", "uid": -1}}), "user.uid: must be from 0"),
        ("CreateUser", json!({"user": {"name": "admin"}}), "AlreadyExists"),
        ("UpdateUser", json!({"user": {"name": "admin"}, "updateMask": "uuid"}), "did you mean `uid`"),
        ("CreateGroup", json!({"group": {"name": "g", "members": ["a\0"]}}), "there is no user"),
        ("CreateToken", json!({"lifetime": "30"}), "lifetime: \"30\" has no unit"),
        ("SetAce", json!({"ace": {"principal": {"user": "admin"}, "scope": ace_scope("")}}), "ace.level: give USER"),
        ("SetAce", json!({"ace": {"scope": ace_scope(""), "level": "LEVEL_USER"}}), "ace.principal: name either"),
        ("SetAce", to_group(ace_scope("")), "there is no group \"g\""),
        ("SetAce", to_group(json!({})), "InvalidArgument: ace.scope: set exactly one of `cluster`"),
        ("SetAce", to_group(json!({"cluster": true, "taskId": "abcd"})), "ace.scope: set exactly one"),
        ("DeleteAce", json!({"principal": {"user": "admin"}}), "InvalidArgument: scope: set exactly one"),
        ("CheckAccess", json!({"level": 9}), "level: 9 is not a level; give USER"),
        ("SetSecret", json!({"name": "../x", "value": "v"}), "name: \"../x\" must be"),
        ("SetSecret", json!({"name": "x", "value": "v".repeat(70_000)}), "limit of 64Ki"),
        ("CreateVirtualCluster", vc("name", json!("Vision")), "virtual_cluster.name: \"Vision\" must be"),
        ("CreateVirtualCluster", vc("quota", json!({"gpus": {"a100": -1}})), "quota.gpus.a100: -1 is out of range"),
        ("CreateVirtualCluster", vc("quota", json!({"gpus": {"a100": 1, "any": 2}})), "or one for each"),
        ("CreateVirtualCluster", vc("quota", json!({"memory": "1TB"})), "quota.memory: \"1TB\" is not a quantity"),
        ("CreateVirtualCluster", vc("defaults", json!({"job": {"image": "A B"}})), "defaults.job.image"),
        ("CreateVirtualCluster", vc("homeStorage", json!("homes")), "home_storage: there is no storage"),
        ("CreateVirtualCluster", vc("pod", json!({"annotations": {"marshalyard.io/owner": "x"}})), "Marshalyard's own"),
        (
            "UpdateVirtualCluster",
            json!({"virtualCluster": {"name": "default", "dataStorage": "bucket"}}),
            "is a bucket",
        ),
        (
            "CreateStorage",
            storage("/a", "type", json!("STORAGE_TYPE_NFS")),
            "storage.type: the URL is of type HOST_PATH",
        ),
        ("CreateStorage", storage("/a", "credentialsSecret", json!("keys")), "only S3 and GCS"),
        ("CreateStorage", storage("/a", "mountPath", json!("/proc/x")), "nothing can be mounted at"),
        ("CreateStorage", storage("s3://key:hunter2@b", "readOnly", json!(true)), "credentials belong in a Secret"),
        ("PutTemplate", json!({"template": {"name": "t", "spec": {"maxRunTime": "1"}}}), "template.spec.max_run_time"),
        ("PutTemplate", json!({"template": {"name": "t", "spec": {"template": "u"}}}), "cannot name another"),
        (
            "CreateStorage",
            storage("nfs://me:hunter2@host/a", "readOnly", json!(true)),
            "credentials belong in a Secret",
        ),
        ("RevokeToken", json!({"id": "yard_hunter2"}), "is not a token's id"),
    ] {
        assert_contains(admin.call_expecting_error(rpc, request).await, words);
    }
    assert_eq!(site.store().await.directory().await.unwrap().revision(), revision);
    assert!(!admin.call("ListAuditRecords", json!({})).await.to_string().contains("hunter2"));
}
