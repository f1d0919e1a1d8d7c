//! Checks the access matrix: every role calls every RPC on a real server, and the answers must match `matrix.txt`.
//!
//! Each role is one column of the matrix, and gets a server of its own with the same tasks, users and settings. Each
//! call is one row. After an intended change, rewrite the file with `UPDATE_GOLDEN=1 cargo test every_role`, and read
//! the diff.

use std::{collections::BTreeSet, fmt::Write};

use futures::future::join_all;
use marshalyard::{
    domain::tenancy::ssh,
    proto::{TaskState, UploadCodeRequest, to_json},
};
use prost_types::method_options::IdempotencyLevel;
use serde_json::{Value, json};
use tonic::Code;

use crate::{
    mock_endpoint::{MockEndpoint, stand_in_command},
    site::Site,
    support::*,
};

const GOLDEN_FILE: &str = "tests/local/matrix.txt";

/// The text at the top of the golden file.
const LEGEND: &str = "\
What each role is answered. The tasks are another user's in the virtual cluster `team`, except for the two owners.

  unknown   has no valid token             t-collab  collaborator on the task    c-user    user on the cluster
  disabled  a disabled cluster admin       t-admin   admin on the task           c-collab  collaborator on the cluster
  nobody    has no entry                   user      user of `team`              c-admin   admin on the cluster
  outsider  admin of another team          collab    collaborator of `team`, by a group
  ex-owner  owner, and no longer a user    admin     admin of `team`
  owner     owner, and a user of `team`

  ok  OK      empty  OK, without the thing in question      denied  PERMISSION_DENIED
  no  NOT_FOUND      -  UNAUTHENTICATED

";

/// Each role's name, its level, and the scope of that level. The scope `task` stands for every task, and an empty scope
/// for the cluster. A role with an empty level has no ACL entry.
const ROLES: [(&str, &str, &str); 14] = [
    ("unknown", "", ""),
    ("disabled", "ADMIN", ""),
    ("nobody", "", ""),
    ("outsider", "ADMIN", "other"),
    ("ex-owner", "", ""),
    ("owner", "USER", "team"),
    ("t-collab", "COLLABORATOR", "task"),
    ("t-admin", "ADMIN", "task"),
    ("user", "USER", "team"),
    ("collab", "COLLABORATOR", "team"),
    ("admin", "ADMIN", "team"),
    ("c-user", "USER", ""),
    ("c-collab", "COLLABORATOR", ""),
    ("c-admin", "ADMIN", ""),
];

/// The ids of the objects that the calls name. A call that changes an object is the last call to use it.
struct Fixture {
    unapproved: [String; 4],
    paused: [String; 2],
    ended: [String; 2],
    running: String,
    sweep: String,
    /// A notebook and a TensorBoard that are ready, a shell, and a paused notebook.
    services: [String; 4],
    /// A port that the test listens on, which is also the running job's endpoint `web`.
    port: u16,
    /// The ids of one of the caller's tokens and of another user's token.
    tokens: [String; 2],
    webhook_url: String,
}

/// Returns the rows of the matrix in the order in which they are called.
///
/// A row has a label, a request and a marker. The label is the RPC's name, which may be followed by a colon and by what
/// sets this call apart. The marker is a text to look for: a successful reply that lacks it is shown as `empty`.
fn calls(fixture: &Fixture) -> Vec<(&'static str, Value, &str)> {
    let Fixture {
        unapproved: [task, first, second, third],
        paused: [paused, second_paused],
        ended: [ended, to_delete],
        running,
        sweep,
        services,
        port,
        tokens,
        webhook_url,
    } = fixture;
    let channel = |vc: &str| {
        let channel_type = "CHANNEL_TYPE_WEBHOOK";
        json!({"channel": {"name": "hook", "virtualCluster": vc, "type": channel_type, "address": webhook_url}})
    };
    let [notebook, tensorboard, shell, paused_notebook] = services;
    let in_team_only = json!({"spec": {"virtualCluster": "team"}});
    let key = ssh::key_from_seed(&[1; 32]).public_key().clone();
    let tensorboard_of = |source| json!({"spec": {"virtualCluster": "team", "tensorboard": {"sources": [source]}}});
    let job = json!({"script": "true", "virtualCluster": "team"});
    let ace = |scope: &str| {
        let ace = json!({"principal": {"user": "guest"}, "scope": ace_scope(scope), "level": "LEVEL_COLLABORATOR"});
        json!({"ace": ace})
    };
    let ace_key = |scope: &str| json!({"principal": {"user": "guest"}, "scope": ace_scope(scope)});
    let in_team = |name: &str| json!({"name": name, "virtualCluster": "team"});
    let template =
        |scope: &str, vc: &str| json!({"name": "t", "scope": format!("TEMPLATE_SCOPE_{scope}"), "virtualCluster": vc});
    let own_template = template("USER", "");
    let team_template = template("VIRTUAL_CLUSTER", "team");
    let cluster_template = template("CLUSTER", "");
    let all_owners = json!({"filter": {"allOwners": true}});
    let priority = |value| json!({"priorities": [{"id": task, "priority": value}]});
    let storage =
        |field: &str, value: Value| json!({"storage": {"name": "sets", "virtualCluster": "team", field: value}});

    vec![
        ("SubmitJob", json!({"spec": job}), ""),
        ("SubmitJob: validate only", json!({"spec": job, "validateOnly": true}), ""),
        (
            "SubmitJob: after the task",
            json!({"spec": {"script": "true", "virtualCluster": "team", "after": [paused]}}),
            "",
        ),
        (
            "SubmitJob: after a sweep",
            json!({"spec": {"script": "true", "virtualCluster": "team", "after": [sweep]}}),
            "",
        ),
        ("SubmitJobs", json!({"specs": [job]}), ""),
        ("GetSweep", json!({"id": sweep}), ""),
        ("ListSweeps: all owners", all_owners.clone(), sweep),
        ("ListTrials", json!({"sweepId": sweep}), ""),
        ("RerunSweep", json!({"id": sweep}), ""),
        ("RerunJob", json!({"id": ended}), ""),
        ("UpdateTask", json!({"id": task, "spec": {"name": "renamed"}}), ""),
        ("ListJobs: of a sweep", json!({"filter": {"sweepId": sweep}}), sweep),
        ("ApproveSweep", json!({"id": sweep}), ""),
        ("SetSweepPriority", json!({"id": sweep, "priority": 150}), ""),
        ("SetSweepPriority: of 900", json!({"id": sweep, "priority": 900}), ":900"),
        ("PauseSweep", json!({"id": sweep}), ""),
        ("ResumeSweep", json!({"id": sweep}), ""),
        ("KillTasks: a sweep", json!({"sweepId": sweep}), ""),
        ("DeleteSweep", json!({"id": sweep}), ""),
        ("KillTasks", json!({"ids": [ended]}), ""),
        ("ReportProgress", json!({"report": {"step": 1, "checkpoint": "a"}}), ""),
        ("ListMetrics", json!({"id": task}), ""),
        ("ListCheckpoints", json!({"id": task}), ""),
        (
            "UploadCode",
            json!(
                to_json(&UploadCodeRequest { data: tar_gz_archive(&[]), ..Default::default() }, &Default::default())
                    .unwrap()
            ),
            "",
        ),
        ("DownloadFiles", json!({"taskId": running, "path": "."}), ""),
        ("ListFiles", json!({"taskId": running}), ""),
        ("GetJob", json!({"id": task}), ""),
        ("ListJobs", json!({}), task),
        ("ListJobs: all owners", all_owners.clone(), task),
        ("ApproveJob", json!({"id": first}), ""),
        ("SetJobPriorities", priority(150), ""),
        ("SetJobPriorities: of 900", priority(900), ":900"),
        ("PauseJob", json!({"id": third}), ""),
        ("ResumeJob", json!({"id": paused}), ""),
        ("KillJob", json!({"id": third}), ""),
        ("GetTask", json!({"id": task}), ""),
        ("ExplainTask", json!({"id": task}), ""),
        ("ListTasks", json!({}), task),
        ("ListTasks: all owners", all_owners.clone(), task),
        ("CountTasks: all owners", all_owners.clone(), "\"count\":"),
        ("ListQueue", json!({"virtualCluster": "team"}), ""),
        ("SearchLog", json!({"taskId": ended, "text": "a"}), ""),
        ("ApproveTask", json!({"id": second}), ""),
        ("ResumeTask", json!({"id": second_paused}), ""),
        ("SetTaskPriorities", priority(160), ""),
        ("DeleteTask", json!({"id": to_delete}), ""),
        ("WatchEvents", json!({"taskId": task}), ""),
        ("WatchEvents: of all tasks", json!({"replayOnly": true}), running),
        ("WatchReadiness", json!({"taskId": task}), ""),
        ("StreamLogs", json!({"taskId": ended}), ""),
        ("Exec", json!({"taskId": running, "command": ["true"]}), ""),
        ("Tunnel", json!({"taskId": running, "port": port}), ""),
        ("Tunnel: SSH", json!({"taskId": running, "ssh": true}), ""),
        ("AddCommand", json!({"id": running, "command": ["true"]}), ""),
        ("ListCommands", json!({"id": running}), ""),
        ("AddEndpoint", json!({"id": running, "port": {"name": "new", "port": 1}}), ""),
        ("ListEndpoints", json!({"id": running}), ""),
        ("RemoveEndpoint", json!({"id": running, "name": "new"}), ""),
        ("CreateOpenLink: an endpoint", json!({"taskId": running, "endpoint": "web"}), ""),
        ("CreateOpenLink: a notebook", json!({"taskId": notebook}), ""),
        ("CreateOpenLink: a TensorBoard", json!({"taskId": tensorboard}), ""),
        ("LaunchNotebook", in_team_only.clone(), ""),
        ("GetNotebook", json!({"id": notebook}), ""),
        ("ListNotebooks: all owners", all_owners.clone(), notebook),
        ("PauseNotebook", json!({"id": notebook}), ""),
        ("ResumeNotebook", json!({"id": paused_notebook}), ""),
        ("KillNotebook", json!({"id": notebook}), ""),
        ("LaunchShell", in_team_only, ""),
        ("LaunchShell: as the task's child", json!({"spec": {"virtualCluster": "team", "parent": task}}), ""),
        ("GetShell", json!({"id": shell}), ""),
        ("ListShells: all owners", all_owners.clone(), shell),
        ("KillShell", json!({"id": shell}), ""),
        ("LaunchTensorboard: of a storage", tensorboard_of(json!({"storage": "sets"})), ""),
        ("LaunchTensorboard: of the task", tensorboard_of(json!({"job": running})), ""),
        ("GetTensorboard", json!({"id": tensorboard}), ""),
        ("ListTensorboards: all owners", all_owners, tensorboard),
        ("KillTensorboard", json!({"id": tensorboard}), ""),
        ("AddSshKey", json!({"publicKey": ssh::format_public_key(&key)}), ""),
        ("ListSshKeys", json!({}), ""),
        ("DeleteSshKey", json!({"fingerprint": ssh::fingerprint(&key)}), ""),
        ("ListAces", json!({}), "\"team\""),
        ("SetAce: on the task", ace(task), ""),
        ("SetAce: on team", ace("team"), ""),
        ("SetAce: on the cluster", ace(""), ""),
        ("DeleteAce: on the task", ace_key(task), ""),
        ("DeleteAce: on team", ace_key("team"), ""),
        ("DeleteAce: on the cluster", ace_key(""), ""),
        ("ListAces: on the task", json!({"scope": ace_scope(task)}), ""),
        ("ListAces: on team", json!({"scope": ace_scope("team")}), ""),
        ("CheckAccess: own, to the task", json!({"scope": ace_scope(task)}), "allowed"),
        ("CheckAccess: own, to team", json!({"scope": ace_scope("team")}), "allowed"),
        ("CheckAccess: another's, to the task", json!({"user": "guest", "scope": ace_scope(task)}), ""),
        ("CheckAccess: another's, to team", json!({"user": "guest", "scope": ace_scope("team")}), ""),
        ("CheckAccess: another's, to the cluster", json!({"user": "guest"}), ""),
        ("ListAuditRecords", json!({}), task),
        ("ListAuditRecords: of team", json!({"virtualCluster": "team"}), task),
        ("WatchAuditRecords", json!({"replayOnly": true}), ""),
        ("WatchAuditRecords: of team", json!({"virtualCluster": "team", "replayOnly": true}), ""),
        ("ExportSetup", json!({}), ""),
        ("ApplySetup", json!({"setup": {"groups": [{"name": "applied"}]}}), ""),
        ("ApplySetup: validate only", json!({"setup": {}, "validateOnly": true}), ""),
        ("WhoAmI", json!({}), ""),
        ("CreateUser", json!({"user": {"name": "new"}}), ""),
        ("GetUser: oneself", json!({"name": "caller"}), ""),
        ("GetUser: another", json!({"name": "guest"}), ""),
        ("ListUsers", json!({}), ""),
        ("UpdateUser: oneself", json!({"user": {"name": "caller", "uid": 1}}), ""),
        ("CreateGroup", json!({"group": {"name": "new"}}), ""),
        ("GetGroup", json!({"name": "guests"}), ""),
        ("ListGroups", json!({}), ""),
        ("ChangeGroupMembers", json!({"name": "guests", "add": ["caller"]}), ""),
        ("DeleteGroup", json!({"name": "guests"}), ""),
        ("CreateToken: own", json!({}), ""),
        ("CreateToken: another's", json!({"user": "guest"}), ""),
        ("CreateSignInLink", json!({}), ""),
        ("ListSignInProviders", json!({}), ""),
        ("StartSignIn", json!({}), ""),
        ("FinishSignIn: an unknown link", json!({"linkSecret": "x", "pageKey": "0".repeat(64)}), ""),
        ("ListTokens: own", json!({}), ""),
        ("ListTokens: another's", json!({"user": "guest"}), ""),
        ("RevokeToken: own", json!({"id": tokens[0]}), ""),
        ("RevokeToken: another's", json!({"id": tokens[1]}), ""),
        ("ConfirmTokens", json!({}), ""),
        ("ConfirmTokens: validate only", json!({"validateOnly": true}), ""),
        ("SetSecret", json!({"name": "own", "value": "x"}), ""),
        ("ListSecrets: another's", json!({}), "guests-secret"),
        ("DeleteSecret: own", json!({"name": "own"}), ""),
        ("DeleteSecret: another's", json!({"name": "guests-secret"}), ""),
        ("CreateVirtualCluster", json!({"virtualCluster": {"name": "new"}}), ""),
        ("GetVirtualCluster", json!({"name": "team"}), ""),
        ("ListVirtualClusters", json!({}), "\"team\""),
        ("UpdateVirtualCluster", json!({"virtualCluster": {"name": "team", "allowedSecrets": ["s"]}}), ""),
        ("DeleteVirtualCluster", json!({"name": "idle"}), ""),
        ("CreateStorage", json!({"storage": {"name": "new", "virtualCluster": "team", "url": "/srv/new"}}), ""),
        ("GetStorage", in_team("sets"), ""),
        ("ListStorages", json!({}), "sets"),
        ("ProbeStorage", in_team("sets"), ""),
        ("UpdateStorage", storage("readOnly", json!(true)), ""),
        ("UpdateStorage: its URL", storage("url", json!("s3://sets")), ""),
        ("UpdateStorage: its Secret", storage("credentialsSecret", json!("keys")), ""),
        (
            "UpdateStorage: whether it holds homes",
            json!({"storage": {"name": "idle", "virtualCluster": "team", "holdsHomes": true}}),
            "",
        ),
        ("DeleteStorage", in_team("sets"), ""),
        ("ListNodes", json!({}), ""),
        ("CordonNode", json!({"name": "localhost"}), ""),
        ("ListNodes: why a node is closed", json!({}), "restriction"),
        ("ReleaseNode", json!({"name": "localhost"}), ""),
        ("PutChannel: own", channel(""), ""),
        ("PutChannel: of team", channel("team"), ""),
        ("ListChannels: another's", json!({}), "guests-channel"),
        ("ListChannels: of team", json!({"virtualCluster": "team"}), "hook"),
        ("TestChannel: own", json!({"name": "hook"}), ""),
        ("TestChannel: another's", json!({"name": "guests-channel"}), ""),
        ("TestChannel: of team", in_team("hook"), ""),
        ("ListDeliveries: own", json!({}), ""),
        ("ListDeliveries: of team", json!({"virtualCluster": "team"}), ""),
        ("DeleteChannel: own", json!({"name": "hook"}), ""),
        ("DeleteChannel: of team", in_team("hook"), ""),
        ("Diagnose", json!({}), ""),
        ("ListUsage", json!({}), ""),
        ("ListUsage: of team", json!({"virtualCluster": "team"}), ""),
        ("GetTemplate: another user's", own_template.clone(), ""),
        ("GetTemplate: of team", team_template.clone(), ""),
        ("GetTemplate: of the cluster", cluster_template.clone(), ""),
        ("ListTemplates", json!({}), "\"team\""),
        ("PutTemplate: own", json!({"template": own_template}), ""),
        ("PutTemplate: of team", json!({"template": team_template}), ""),
        ("PutTemplate: of the cluster", json!({"template": cluster_template}), ""),
        ("DeleteTemplate: own", own_template, ""),
        ("DeleteTemplate: of team", team_template, ""),
        ("DeleteTemplate: of the cluster", cluster_template, ""),
        ("OffboardUser: validate only", json!({"name": "guest", "validateOnly": true}), ""),
        ("OffboardUser", json!({"name": "guest"}), ""),
    ]
}

/// Returns the RPC's name in a row's label.
fn rpc_name_of(label: &str) -> &str {
    label.split(':').next().unwrap()
}

/// Creates the objects that the calls name, and the user `caller` with the given role. Returns the caller's client.
///
/// Once three tasks run, the virtual cluster is drained, which means that it starts no more tasks. So no task's state
/// changes by itself.
async fn create_fixture(admin: &Client, port: u16, (role, level, scope): (&str, &str, &str)) -> (Fixture, Client) {
    admin.add_vc(json!({"name": "team", "quota": {"gpusPerUser": 0}})).await;
    for name in ["other", "idle"] {
        admin.add_vc(json!({"name": name})).await;
    }
    for name in ["sets", "idle"] {
        admin.add_storage("team", name, &format!("/srv/{name}")).await;
    }

    let caller = admin.add_user("caller").await;
    let guest = admin.add_member("guest", "USER", "team").await;
    admin.call("CreateGroup", json!({"group": {"name": "guests"}})).await;
    guest.call("SetSecret", json!({"name": "guests-secret", "value": "x"})).await;
    let receiver = WebhookReceiver::start().await;
    receiver.add_channel(&guest, "guests-channel", json!({})).await;
    guest.call("PutTemplate", json!({"template": {"name": "t"}})).await;
    admin.call("PutTemplate", json!({"template": {"name": "t", "virtualCluster": "team"}})).await;
    admin.call("PutTemplate", json!({"template": {"name": "t", "scope": "TEMPLATE_SCOPE_CLUSTER"}})).await;

    admin.grant("caller", "USER", "team").await;
    let owner = if role.ends_with("owner") { &caller } else { &guest };
    admin.update_vc(json!({"name": "team", "defaults": {"tensorboard": {"command": stand_in_command()}}}), "").await;
    let job = json!({"script": "sleep 300", "logDir": "s3://logs", "ports": [{"name": "web", "port": port}]});
    let job = owner.wait_for_state(&owner.submit(job).await, TaskState::Running).await;
    let running = job.id;
    let tensorboard = job.tensorboard_id;
    let notebook = owner.launch("Notebook", json!({"command": stand_in_command()})).await;
    for id in [&tensorboard, &notebook] {
        MockEndpoint::for_task(owner, id).await;
        owner.wait_for_task(id, "ready", |task| task.ready).await;
    }

    admin.update_vc(json!({"name": "team", "drained": true}), "").await;
    let services =
        [notebook, tensorboard, owner.launch("Shell", json!({})).await, owner.launch("Notebook", json!({})).await];
    owner.call("PauseNotebook", json!({"id": services[3]})).await;

    // These jobs exceed the per-user quota. Four stay unapproved, two are paused and two are killed.
    let mut tasks = Vec::new();
    for _ in 0..8 {
        tasks.push(owner.submit(json!({"script": "true", "resources": {"gpus": 1}})).await);
    }
    let sweep = owner.submit_sweep(json!([{"script": "true", "virtualCluster": "team"}])).await;
    join_all(tasks[4..6].iter().map(|task| owner.pause(task))).await;
    join_all(tasks[6..].iter().map(|task| owner.kill(task))).await;

    // In the role `owner`, the caller keeps the ACL entry on `team`. Losing it even for a moment would stop the
    // caller's notebooks and shells.
    if role != "owner" {
        admin.revoke("caller", "team").await;
    }
    let scopes = if level.is_empty() {
        Vec::new()
    } else if scope == "task" {
        [&tasks[..], &services, std::slice::from_ref(&running)].concat()
    } else {
        vec![scope.to_owned()]
    };
    for scope in &scopes {
        if role == "collab" {
            admin.call("CreateGroup", json!({"group": {"name": "leads", "members": ["caller"]}})).await;
            let ace =
                json!({"principal": {"group": "leads"}, "scope": ace_scope(scope), "level": "LEVEL_COLLABORATOR"});
            admin.call("SetAce", json!({"ace": ace})).await;
        } else {
            admin.grant("caller", level, scope).await;
        }
    }

    let token =
        async |user| admin.call("CreateToken", json!({"user": user})).await["token"]["id"].as_str().unwrap().to_owned();
    let [task, first, second, third, paused, second_paused, ended, to_delete] = tasks.try_into().unwrap();
    let tokens = [token("caller").await, token("guest").await];
    if role == "disabled" {
        admin.call("UpdateUser", json!({"user": {"name": "caller", "disabled": true}})).await;
    }

    let fixture = Fixture {
        unapproved: [task, first, second, third],
        paused: [paused, second_paused],
        ended: [ended, to_delete],
        running,
        sweep,
        services,
        port,
        tokens,
        webhook_url: receiver.url("hook"),
    };
    (fixture, if role == "unknown" { admin.with_token("yard_wrong") } else { caller })
}

/// Makes every call as `role` on a new server, and returns each row's label with its cell.
///
/// Also checks that each authenticated call that would change something leaves one audit record, and that no other call
/// leaves any.
async fn column_for_role(role: (&str, &str, &str)) -> Vec<(&'static str, &'static str)> {
    let (_site, admin) =
        Site::started_with(json!({"local": {"gpus": 1}, "notifications": {"allowed_hosts": ["127.0.0.1"]}})).await;
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (fixture, caller) = create_fixture(&admin, listener.local_addr().unwrap().port(), role).await;
    let audit_lines = async || admin.audit_lines(json!({"user": "caller", "pageSize": 1000})).await;
    let mut cells = Vec::new();
    let mut expected_audit = audit_lines().await;

    for (label, request, marker) in calls(&fixture) {
        let rpc = all_rpcs().into_iter().find(|rpc| rpc.name() == rpc_name_of(label)).unwrap();
        let level = rpc.method_descriptor_proto().options.as_ref().map(|options| options.idempotency_level());
        let only_reads = (rpc.is_server_streaming() && !rpc.is_client_streaming() && !rpc.name().ends_with("Files"))
            || level == Some(IdempotencyLevel::NoSideEffects)
            || request["validateOnly"] == true;

        let (cell, outcome) = match caller.try_call(rpc.name(), request).await {
            Ok(reply) => (if reply.to_string().contains(marker) { "ok" } else { "empty" }, "OK"),
            Err(status) => match status.code() {
                Code::PermissionDenied => ("denied", "PERMISSION_DENIED"),
                Code::NotFound => ("no", "NOT_FOUND"),
                Code::Unauthenticated => ("-", ""),
                _ => panic!("{label} as {}: {status}", role.0),
            },
        };

        // A call to sign in has no caller to record.
        if !only_reads && cell != "-" && rpc.parent_service().name() != "SignInService" {
            expected_audit.push(format!("caller {} {outcome}", rpc.name()));
        }
        cells.push((label, cell));
    }

    // An off-boarding also leaves records of its later steps, such as the killing of the user's tasks.
    let mut audit = audit_lines().await;
    audit.dedup_by(|line, previous| line == previous && line == "caller OffboardUser OK");
    assert_eq!(audit, expected_audit, "as {}", role.0);
    cells
}

#[tokio::test]
async fn every_role_is_answered_as_the_golden_file_says_and_every_change_is_audited() {
    let columns = join_all(ROLES.map(|role| Box::pin(column_for_role(role)))).await;

    let mut matrix = LEGEND.to_owned();
    let mut line = |label: &str, cells: Vec<&str>| {
        let cells: String = cells.iter().map(|cell| format!("{cell:<9}")).collect();
        writeln!(matrix, "{label:<40}{}", cells.trim_end()).unwrap();
    };
    line("", ROLES.map(|(role, ..)| role).into());
    for (row, (call, _)) in columns[0].iter().enumerate() {
        line(call, columns.iter().map(|column| column[row].1).collect());
    }

    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        std::fs::write(GOLDEN_FILE, &matrix).unwrap();
    }
    let golden = std::fs::read_to_string(GOLDEN_FILE).unwrap();
    let changed_lines: Vec<_> =
        matrix.lines().filter(|line| !golden.lines().any(|golden_line| golden_line == *line)).collect();
    assert!(matrix == golden, "the server now answers:\n{}", changed_lines.join("\n"));
}

#[test]
fn the_golden_file_has_a_row_for_every_rpc_in_the_protos() {
    let golden = std::fs::read_to_string(GOLDEN_FILE).unwrap();
    let rows: BTreeSet<_> = golden.lines().filter_map(|line| line.split([' ', ':']).next()).collect();
    let missing: Vec<_> =
        all_rpcs().iter().map(|rpc| rpc.name().to_owned()).filter(|rpc| !rows.contains(rpc.as_str())).collect();
    assert!(missing.is_empty() && all_rpcs().len() > 40, "add these to `calls`: {missing:?}");
}
