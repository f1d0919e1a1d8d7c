//! Tests ACL entries, groups and tokens: what access they give, and that the access ends as soon as they are removed or
//! expire.

use std::time::Instant;

use futures::future::join_all;
use marshalyard::proto::TaskState;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::{Code, Streaming};

use crate::{site::Site, support::*};

/// Opens the event, readiness and log streams of a task that has not ended.
async fn open_task_streams(client: &Client, id: &str) -> Vec<Streaming<Value>> {
    let task = json!({"taskId": id});
    let logs = json!({"taskId": id, "follow": true});
    let requests = [("WatchEvents", task.clone()), ("WatchReadiness", task), ("StreamLogs", logs)];
    join_all(requests.map(async |(rpc, request)| client.open_stream(rpc, request).await.unwrap())).await
}

/// Reads a stream to its end, and returns the status code that it ended with.
async fn final_code(mut stream: Streaming<Value>) -> Code {
    loop {
        match next_message(&mut stream).await {
            Ok(Some(_)) => {}
            Ok(None) => return Code::Ok,
            Err(status) => return status.code(),
        }
    }
}

/// Starts a server whose tasks stay queued, and whose streams have no heartbeat to wake them.
///
/// Returns the admin's client and the id of one queued job.
async fn start_with_queued_job() -> (Site, Client, String) {
    let (site, admin) = Site::started_with(json!({"grpc": {"heartbeat": "1h"}})).await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let id = admin.submit(script_spec("true")).await;
    (site, admin, id)
}

#[tokio::test]
async fn whatever_takes_access_away_ends_open_streams_and_refuses_the_next_call() {
    let (_site, admin, id) = start_with_queued_job().await;
    let hidden = Code::NotFound;
    let refused = Code::Unauthenticated;

    // Each user is named after the way in which they lose access.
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
        let group_ace = json!({"principal": {"group": user}, "scope": ace_scope(""), "level": "LEVEL_COLLABORATOR"});
        admin.call("CreateGroup", json!({"group": {"name": user, "members": [user]}})).await;
        match user {
            "left" | "no group" => drop(admin.call("SetAce", json!({"ace": group_ace})).await),
            _ => admin.grant(user, "COLLABORATOR", if user == "unshared" { &id } else { "default" }).await,
        }
        let streams = open_task_streams(&client, &id).await;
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
        assert_eq!(join_all(streams.into_iter().map(final_code)).await, [code; 3], "{user}");
    }
}

#[tokio::test]
async fn a_stream_of_all_events_follows_what_its_caller_can_see() {
    let (_site, admin, _) = start_with_queued_job().await;
    let ana = admin.add_member("ana", "COLLABORATOR", "default").await;
    let mut stream = ana.open_stream("WatchEvents", json!({"skipHistory": true})).await.unwrap();

    // Reads up to an event of the task `wanted`, and fails on an event of the task `unwanted`.
    let mut read_until = async |wanted: &str, unwanted: &str| loop {
        let task = next_message(&mut stream).await.unwrap().unwrap()["event"]["taskId"].clone();
        assert_ne!(task, unwanted);
        if task == wanted {
            break;
        }
    };
    read_until(&admin.submit(script_spec("true")).await, "").await;

    admin.grant("ana", "USER", "default").await;
    let unseen = admin.submit(script_spec("true")).await;
    let own = ana.submit(script_spec("true")).await;
    read_until(&own, &unseen).await;

    admin.grant("ana", "COLLABORATOR", "default").await;
    read_until(&admin.submit(script_spec("true")).await, "").await;
}

#[tokio::test]
async fn a_call_is_authorized_when_its_body_arrives_and_not_when_its_headers_do() {
    let (_site, admin, id) = start_with_queued_job().await;
    let ana = admin.add_member("ana", "ADMIN", "default").await;
    let (body_sender, body) = tokio::sync::oneshot::channel();
    let request = futures::stream::once(async { body.await.unwrap() });

    let revoke_then_send_body = async {
        // Calls on one connection arrive in order, so the server has read the headers of KillJob after this call.
        admin.call("WhoAmI", json!({})).await;
        admin.revoke("ana", "default").await;
        body_sender.send(json!({"id": id})).unwrap();
    };
    let (killed, ()) = tokio::join!(ana.open_stream_with_requests("KillJob", request), revoke_then_send_body);

    assert_eq!((killed.unwrap_err().code(), admin.get(&id).await.state()), (Code::NotFound, TaskState::Queued));
}

#[tokio::test]
async fn an_edit_by_another_process_ends_a_stream_though_nobody_calls() {
    let (site, admin, id) = start_with_queued_job().await;
    let streams = open_task_streams(&admin.add_member("ana", "COLLABORATOR", "default").await, &id).await;

    let ace = message_from_json(json!({"principal": {"user": "ana"}, "scope": {"virtualCluster": "default"}}));
    edit_as_admin(&site.store().await, |editor| editor.delete_ace(ace, None)).await.unwrap();

    assert_eq!(join_all(streams.into_iter().map(final_code)).await, [Code::NotFound; 3]);
}

#[tokio::test]
async fn a_token_ends_at_its_expiry_with_its_streams_and_cannot_make_one_that_outlasts_it() {
    let (_site, admin, id) = start_with_queued_job().await;
    let one_hour = admin.call("CreateToken", json!({"lifetime": "1h", "note": "ci"})).await;
    let secret = one_hour["secret"].as_str().unwrap();
    let derived = admin.with_token(secret).call("CreateToken", json!({})).await;
    assert_eq!(derived["token"]["expireTime"].as_str().unwrap(), one_hour["token"]["expireTime"]);

    let listings = [admin.call("ListTokens", json!({})).await, admin.call("ListAuditRecords", json!({})).await];
    assert!(listings.iter().all(|listing| listing.to_string().contains("ci") && !listing.to_string().contains(secret)));

    let short_lived =
        admin.with_token(admin.call("CreateToken", json!({"lifetime": "3s"})).await["secret"].as_str().unwrap());
    let end = match short_lived.open_stream("WatchEvents", json!({"taskId": id})).await {
        Ok(stream) => final_code(stream).await,
        Err(status) => status.code(),
    };
    assert_eq!(end, Code::Unauthenticated);
    assert_contains(short_lived.call_expecting_error("WhoAmI", json!({})).await, "that token has expired");
}

#[tokio::test]
async fn access_checks_do_not_query_the_database() {
    let mut site = Site::new().await;
    site.server.env.push(("YARD_LOG", "marshalyard::store=debug".into()));
    let began = Instant::now();
    let admin = site.server.start().await;

    for _ in 0..300 {
        admin.call("CheckAccess", json!({"scope": {"virtualCluster": "default"}})).await;
    }

    let polls = site.server.log().matches("looking for changes").count();
    let max_polls = began.elapsed().as_millis() / 750 + 1;
    assert!((1..=max_polls as usize).contains(&polls), "{polls} polls, where {max_polls} are enough");
}

#[tokio::test]
async fn the_last_cluster_admin_cannot_be_removed_by_any_route() {
    let (_site, admin) = Site::started().await;
    let expect_refusal = async |client: &Client, rpc, request| {
        assert_eq!(
            client.call_expecting_error(rpc, request).await,
            "FailedPrecondition: that would leave no cluster admin; make another user a cluster admin first"
        );
    };

    expect_refusal(&admin, "DeleteAce", json!({"principal": {"user": "admin"}, "scope": ace_scope("")})).await;
    let demoted = json!({"principal": {"user": "admin"}, "scope": ace_scope(""), "level": "LEVEL_USER"});
    expect_refusal(&admin, "SetAce", json!({"ace": demoted})).await;

    // A group without members does not count as an admin.
    admin.call("CreateGroup", json!({"group": {"name": "ops"}})).await;
    let ops_ace = json!({"principal": {"group": "ops"}, "scope": ace_scope(""), "level": "LEVEL_ADMIN"});
    admin.call("SetAce", json!({"ace": ops_ace})).await;
    expect_refusal(&admin, "UpdateUser", json!({"user": {"name": "admin", "disabled": true}})).await;

    // Now the only admin is ana, through the group.
    let ana = admin.add_user("ana").await;
    admin.call("ChangeGroupMembers", json!({"name": "ops", "add": ["ana"]})).await;
    admin.revoke("admin", "").await;
    expect_refusal(&ana, "ChangeGroupMembers", json!({"name": "ops", "remove": ["ana"]})).await;
    expect_refusal(&ana, "DeleteGroup", json!({"name": "ops"})).await;

    // Of two admins who disable themselves at the same time, only one succeeds.
    ana.grant("admin", "ADMIN", "").await;
    let disable = async |client: &Client, user| {
        client.try_call("UpdateUser", json!({"user": {"name": user, "disabled": true}})).await
    };
    let (first, second) = tokio::join!(disable(&admin, "admin"), disable(&ana, "ana"));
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
    let (_site, admin, _) = start_with_queued_job().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.add_user("ben").await;
    let id = ana.submit(script_spec("true")).await;
    let check = async |user: &str, scope: &str, level: &str| {
        let request = json!({"user": user, "scope": ace_scope(scope), "level": format!("LEVEL_{level}")});
        let reply = admin.call("CheckAccess", request).await;
        (
            reply["allowed"] == true,
            reply["message"].as_str().unwrap().replace(&id, "ID"),
            reply["decidedBy"]["updatedBy"].clone(),
        )
    };

    let owner_message = "ana owns the task, which counts while this entry lasts: the level user for user ana on \
                         virtual cluster default.";
    assert_eq!(check("ana", &id, "ADMIN").await, (true, owner_message.into(), json!("admin")));
    assert_eq!(
        check("ben", &id, "UNSPECIFIED").await,
        (false, "No entry gives ben any level there.".into(), Value::Null)
    );

    ana.grant("ben", "COLLABORATOR", &id).await;
    let shared_message = "ben has access through this entry: the level collaborator for user ben on task ID.";
    assert_eq!(check("ben", &id, "ADMIN").await, (false, shared_message.into(), json!("ana")));

    admin.call("CreateGroup", json!({"group": {"name": "ops", "members": ["ben"]}})).await;
    let ops_ace = json!({"principal": {"group": "ops"}, "scope": ace_scope(""), "level": "LEVEL_ADMIN"});
    admin.call("SetAce", json!({"ace": ops_ace})).await;
    assert_contains(check("ben", &id, "ADMIN").await.1, "admin for group ops on the cluster");
    let listed = admin.call("ListAces", json!({"scope": ace_scope("")})).await;
    let scopes = Vec::from_iter(listed["aces"].as_array().unwrap().iter().map(|ace| ace["scope"].clone()));
    assert_eq!(scopes, [ace_scope(""), ace_scope("")]);

    // Ana may not see the cluster-wide entries, so the answer that she gets does not name the entry.
    let reply = ana.call("CheckAccess", json!({"user": "ben", "scope": ace_scope(&id)})).await;
    let message = "ben has the level admin by an entry on the task's virtual cluster or on the cluster.";
    assert_eq!(reply, json!({"allowed": true, "level": "LEVEL_ADMIN", "message": message}));
}

#[tokio::test]
async fn an_owner_cannot_keep_a_task_by_sharing_it_and_its_entries_go_with_it() {
    let (site, admin, _) = start_with_queued_job().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let ben = admin.add_user("ben").await;
    admin.call("CreateGroup", json!({"group": {"name": "friends", "members": ["ana", "ben"]}})).await;
    let id = ana.submit(script_spec("true")).await;

    let share =
        |principal| json!({"ace": {"principal": principal, "scope": {"taskId": &id[..6]}, "level": "LEVEL_ADMIN"}});
    assert_contains(ana.call_expecting_error("SetAce", share(json!({"user": "ana"}))).await, "with yourself");
    ana.call("SetAce", share(json!({"group": "friends"}))).await;

    admin.revoke("ana", "default").await;
    ben.call("SetAce", share(json!({"group": "friends"}))).await;
    assert_eq!(ana.try_get(&id).await.unwrap_err().code(), Code::NotFound);

    assert_eq!(ben.kill(&id).await.state(), TaskState::Killed);
    ben.call("DeleteTask", json!({"id": id})).await;
    let store = site.store().await;
    wait_until("the task's entries to be deleted", async || !store.directory().await.unwrap().is_task_shared(&id))
        .await;
}

#[tokio::test]
async fn an_audit_record_says_who_what_when_and_the_outcome_and_paging_loses_nothing() {
    let (_site, admin, _) = start_with_queued_job().await;
    let lead = admin.add_member("lead", "ADMIN", "default").await;
    let request = json!({"virtualCluster": {"name": "default", "quota": {"gpusPerUser": 9}}});
    lead.call_expecting_error("UpdateVirtualCluster", request).await;

    let mut record = lead.call("ListAuditRecords", json!({"pageSize": 1})).await["records"][0].take();
    assert!(record["time"].take().as_str().unwrap().parse::<jiff::Timestamp>().unwrap() <= jiff::Timestamp::now());
    let expected = json!({
        "time": null, "user": "lead", "action": "UpdateVirtualCluster", "target": "virtual cluster default",
        "address": "127.0.0.1",
        "virtualCluster": "default", "outcome": "PERMISSION_DENIED",
        "message": "only a cluster admin may change virtual clusters",
        "detail": r#"{"virtual_cluster":{"name":"default","quota":{"gpus_per_user":9}}}"#,
    });
    assert_eq!(record, expected);

    for (rpc, items) in [("ListAuditRecords", "records"), ("ListAces", "aces"), ("ListUsers", "users")] {
        let mut paged = Vec::new();
        let mut page_token = json!("");
        while !page_token.is_null() {
            let request = json!({"pageSize": 1, "pageToken": page_token});
            let mut page = without_last_seen_times(admin.call(rpc, request).await);
            paged.push(page[items][0].take());
            page_token = page["nextPageToken"].take();
        }
        let whole_list = without_last_seen_times(admin.call(rpc, json!({})).await);
        assert!(paged.len() > 1 && paged == *whole_list[items].as_array().unwrap(), "{rpc}");
    }
}

#[tokio::test]
async fn bad_settings_are_refused_with_their_field_and_change_nothing() {
    let (site, admin) = Site::started().await;
    admin.add_storage("default", "bucket", "s3://b").await;
    let store = site.store().await;
    let vc = |field: &str, value| json!({"virtualCluster": {"name": "v", field: value}});
    let storage = |url, field: &str, value| json!({"storage": {"name": "s", "url": url, field: value}});
    let group_ace = |scope: Value| json!({"ace": {"principal": {"group": "g"}, "scope": scope, "level": "LEVEL_USER"}});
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
        ("SetAce", group_ace(ace_scope("")), "there is no group \"g\""),
        ("SetAce", group_ace(json!({})), "InvalidArgument: ace.scope: set exactly one of `cluster`"),
        ("SetAce", group_ace(json!({"cluster": true, "taskId": "abcd"})), "ace.scope: set exactly one"),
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
