//! Every role calls every RPC on a real server. `matrix.txt` holds what they are answered.
//! After a change that is meant, write it anew with `UPDATE_GOLDEN=1 cargo test every_role`, and read the difference.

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
    mock::{Mock, stand_in},
    site::Site,
    support::*,
};

const GOLDEN: &str = "tests/local/matrix.txt";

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

/// Each with the level that it has, and where. `task` stands for every task.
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

/// What the calls are about. A call that changes one of them is the last to use it.
struct World {
    unapproved: [String; 4],
    paused: [String; 2],
    ended: [String; 2],
    running: String,
    sweep: String,
    /// A notebook and a TensorBoard that are ready, a shell, and a paused notebook.
    services: [String; 4],
    /// One that listens.
    port: u16,
    /// The ids of a token of the caller's and of another user's.
    tokens: [String; 2],
}

/// The RPC and what sets this call apart; the request; and for a list, text that shows the thing in question.
fn calls(world: &World) -> Vec<(&'static str, Value, &str)> {
    let World {
        unapproved: [task, first, second, third],
        paused: [paused, second_paused],
        ended: [ended, to_delete],
        running,
        sweep,
        services,
        port,
        tokens,
    } = world;
    let [notebook, board, shell, paused_notebook] = services;
    let (in_team_only, key) =
        (json!({"spec": {"virtualCluster": "team"}}), ssh::key_from_seed(&[1; 32]).public_key().clone());
    let board_of = |source| json!({"spec": {"virtualCluster": "team", "tensorboard": {"sources": [source]}}});
    let job = json!({"script": "true", "virtualCluster": "team"});
    let ace = |on: &str| json!({"ace": {"principal": {"user": "guest"}, "scope": ace_scope(on), "level": "LEVEL_COLLABORATOR"}});
    let entry = |on: &str| json!({"principal": {"user": "guest"}, "scope": ace_scope(on)});
    let in_team = |name: &str| json!({"name": name, "virtualCluster": "team"});
    let template =
        |scope: &str, vc: &str| json!({"name": "t", "scope": format!("TEMPLATE_SCOPE_{scope}"), "virtualCluster": vc});
    let [own, teams, clusters] = [template("USER", ""), template("VIRTUAL_CLUSTER", "team"), template("CLUSTER", "")];
    let (everyones, priority) =
        (json!({"filter": {"allOwners": true}}), |to| json!({"priorities": [{"id": task, "priority": to}]}));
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
        ("ListJobs: of a sweep", json!({"filter": {"sweepId": sweep}}), sweep),
        ("KillTasks: a sweep", json!({"sweepId": sweep}), ""),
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
        ("GetJob", json!({"id": task}), ""),
        ("ListJobs", json!({}), task),
        ("ListJobs: all owners", everyones.clone(), task),
        ("ApproveJob", json!({"id": first}), ""),
        ("SetJobPriorities", priority(150), ""),
        ("SetJobPriorities: of 900", priority(900), ":900"),
        ("PauseJob", json!({"id": third}), ""),
        ("ResumeJob", json!({"id": paused}), ""),
        ("KillJob", json!({"id": third}), ""),
        ("GetTask", json!({"id": task}), ""),
        ("ExplainTask", json!({"id": task}), ""),
        ("ListTasks", json!({}), task),
        ("ListTasks: all owners", everyones.clone(), task),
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
        ("CreateOpenLink: an endpoint", json!({"taskId": running, "endpoint": "web"}), ""),
        ("CreateOpenLink: a notebook", json!({"taskId": notebook}), ""),
        ("CreateOpenLink: a TensorBoard", json!({"taskId": board}), ""),
        ("LaunchNotebook", in_team_only.clone(), ""),
        ("GetNotebook", json!({"id": notebook}), ""),
        ("ListNotebooks: all owners", everyones.clone(), notebook),
        ("PauseNotebook", json!({"id": notebook}), ""),
        ("ResumeNotebook", json!({"id": paused_notebook}), ""),
        ("KillNotebook", json!({"id": notebook}), ""),
        ("LaunchShell", in_team_only, ""),
        ("LaunchShell: as the task's child", json!({"spec": {"virtualCluster": "team", "parent": task}}), ""),
        ("GetShell", json!({"id": shell}), ""),
        ("ListShells: all owners", everyones.clone(), shell),
        ("KillShell", json!({"id": shell}), ""),
        ("LaunchTensorboard: of a storage", board_of(json!({"storage": "sets"})), ""),
        ("LaunchTensorboard: of the task", board_of(json!({"job": running})), ""),
        ("GetTensorboard", json!({"id": board}), ""),
        ("ListTensorboards: all owners", everyones, board),
        ("KillTensorboard", json!({"id": board}), ""),
        ("AddSshKey", json!({"publicKey": ssh::format_public_key(&key)}), ""),
        ("ListSshKeys", json!({}), ""),
        ("DeleteSshKey", json!({"fingerprint": ssh::fingerprint(&key)}), ""),
        ("ListAces", json!({}), "\"team\""),
        ("SetAce: on the task", ace(task), ""),
        ("SetAce: on team", ace("team"), ""),
        ("SetAce: on the cluster", ace(""), ""),
        ("DeleteAce: on the task", entry(task), ""),
        ("DeleteAce: on team", entry("team"), ""),
        ("DeleteAce: on the cluster", entry(""), ""),
        ("ListAces: on the task", json!({"scope": ace_scope(task)}), ""),
        ("ListAces: on team", json!({"scope": ace_scope("team")}), ""),
        ("CheckAccess: own, to the task", json!({"scope": ace_scope(task)}), "allowed"),
        ("CheckAccess: own, to team", json!({"scope": ace_scope("team")}), "allowed"),
        ("CheckAccess: another's, to the task", json!({"user": "guest", "scope": ace_scope(task)}), ""),
        ("CheckAccess: another's, to team", json!({"user": "guest", "scope": ace_scope("team")}), ""),
        ("CheckAccess: another's, to the cluster", json!({"user": "guest"}), ""),
        ("ListAuditRecords", json!({}), task),
        ("ListAuditRecords: of team", json!({"virtualCluster": "team"}), task),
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
        ("Diagnose", json!({}), ""),
        ("ListUsage", json!({}), ""),
        ("ListUsage: of team", json!({"virtualCluster": "team"}), ""),
        ("GetTemplate: another user's", own.clone(), ""),
        ("GetTemplate: of team", teams.clone(), ""),
        ("GetTemplate: of the cluster", clusters.clone(), ""),
        ("ListTemplates", json!({}), "\"team\""),
        ("PutTemplate: own", json!({"template": own}), ""),
        ("PutTemplate: of team", json!({"template": teams}), ""),
        ("PutTemplate: of the cluster", json!({"template": clusters}), ""),
        ("DeleteTemplate: own", own, ""),
        ("DeleteTemplate: of team", teams, ""),
        ("DeleteTemplate: of the cluster", clusters, ""),
    ]
}

fn rpc_of(call: &str) -> &str {
    call.split(':').next().unwrap()
}

/// The virtual cluster is drained once three tasks run, so no task's state changes by itself.
async fn build(admin: &Client, port: u16, (role, level, on): (&str, &str, &str)) -> (World, Client) {
    admin.add_vc(json!({"name": "team", "quota": {"gpusPerUser": 0}})).await;
    for name in ["other", "idle"] {
        admin.add_vc(json!({"name": name})).await;
    }
    for name in ["sets", "idle"] {
        admin.add_storage("team", name, &format!("/srv/{name}")).await;
    }
    let (caller, guest) = (admin.add_user("caller").await, admin.add_member("guest", "USER", "team").await);
    admin.call("CreateGroup", json!({"group": {"name": "guests"}})).await;
    guest.call("SetSecret", json!({"name": "guests-secret", "value": "x"})).await;
    guest.call("PutTemplate", json!({"template": {"name": "t"}})).await;
    admin.call("PutTemplate", json!({"template": {"name": "t", "virtualCluster": "team"}})).await;
    admin.call("PutTemplate", json!({"template": {"name": "t", "scope": "TEMPLATE_SCOPE_CLUSTER"}})).await;

    admin.grant("caller", "USER", "team").await;
    let (owner, mut tasks) = (if role.ends_with("owner") { &caller } else { &guest }, Vec::new());
    admin.update_vc(json!({"name": "team", "defaults": {"tensorboard": {"command": stand_in()}}}), "").await;
    let job = json!({"script": "sleep 300", "logDir": "s3://logs", "ports": [{"name": "web", "port": port}]});
    let job = owner.wait_for_state(&owner.submit(job).await, TaskState::Running).await;
    let (running, board, notebook) =
        (job.id, job.tensorboard_id, owner.launch("Notebook", json!({"command": stand_in()})).await);
    for id in [&board, &notebook] {
        Mock::behind(owner, id).await;
        owner.wait_for_task(id, "ready", |task| task.ready).await;
    }
    admin.update_vc(json!({"name": "team", "drained": true}), "").await;
    let services = [notebook, board, owner.launch("Shell", json!({})).await, owner.launch("Notebook", json!({})).await];
    owner.call("PauseNotebook", json!({"id": services[3]})).await;
    for _ in 0..8 {
        tasks.push(owner.submit(json!({"script": "true", "resources": {"gpus": 1}})).await);
    }
    let sweep = owner.submit_sweep(json!([{"script": "true", "virtualCluster": "team"}])).await;
    join_all(tasks[4..6].iter().map(|task| owner.pause(task))).await;
    join_all(tasks[6..].iter().map(|task| owner.kill(task))).await;
    // Losing the virtual cluster even for a moment would stop the owner's notebooks and shells.
    if role != "owner" {
        admin.revoke("caller", "team").await;
    }
    for on in if on == "task" {
        [&tasks[..], &services, std::slice::from_ref(&running)].concat()
    } else {
        vec![on.to_owned()]
    }
    .iter()
    .filter(|_| !level.is_empty())
    {
        if role == "collab" {
            admin.call("CreateGroup", json!({"group": {"name": "leads", "members": ["caller"]}})).await;
            admin.call("SetAce", json!({"ace": {"principal": {"group": "leads"}, "scope": ace_scope(on), "level": "LEVEL_COLLABORATOR"}})).await;
        } else {
            admin.grant("caller", level, on).await;
        }
    }

    let token =
        async |user| admin.call("CreateToken", json!({"user": user})).await["token"]["id"].as_str().unwrap().to_owned();
    let [task, first, second, third, paused, second_paused, ended, to_delete] = tasks.try_into().unwrap();
    let tokens = [token("caller").await, token("guest").await];
    if role == "disabled" {
        admin.call("UpdateUser", json!({"user": {"name": "caller", "disabled": true}})).await;
    }
    let world = World {
        unapproved: [task, first, second, third],
        paused: [paused, second_paused],
        ended: [ended, to_delete],
        running,
        sweep,
        services,
        port,
        tokens,
    };
    (world, if role == "unknown" { admin.with_token("yard_wrong") } else { caller })
}

/// Also checks that each call that would change something leaves one audit record, and that no other leaves any.
async fn column(role: (&str, &str, &str)) -> Vec<(&'static str, &'static str)> {
    let (_site, admin) = Site::started_with(json!({"local": {"gpus": 1}})).await;
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (world, caller) = build(&admin, listener.local_addr().unwrap().port(), role).await;
    let log = async || admin.audit_lines(json!({"user": "caller", "pageSize": 1000})).await;
    let (mut cells, mut expected) = (Vec::new(), log().await);
    for (call, request, thing) in calls(&world) {
        let rpc = all_rpcs().into_iter().find(|rpc| rpc.name() == rpc_of(call)).unwrap();
        let level = rpc.method_descriptor_proto().options.as_ref().map(|options| options.idempotency_level());
        let only_reads = (rpc.is_server_streaming() && !rpc.is_client_streaming() && rpc.name() != "DownloadFiles")
            || level == Some(IdempotencyLevel::NoSideEffects)
            || request["validateOnly"] == true;
        let (cell, outcome) = match caller.try_call(rpc.name(), request).await {
            Ok(reply) => (if reply.to_string().contains(thing) { "ok" } else { "empty" }, "OK"),
            Err(status) => match status.code() {
                Code::PermissionDenied => ("denied", "PERMISSION_DENIED"),
                Code::NotFound => ("no", "NOT_FOUND"),
                Code::Unauthenticated => ("-", ""),
                _ => panic!("{call} as {}: {status}", role.0),
            },
        };
        expected.extend((!only_reads && cell != "-").then(|| format!("caller {} {outcome}", rpc.name())));
        cells.push((call, cell));
    }
    assert_eq!(log().await, expected, "as {}", role.0);
    cells
}

#[tokio::test]
async fn every_role_is_answered_as_the_golden_file_says_and_every_change_is_audited() {
    let columns = join_all(ROLES.map(|role| Box::pin(column(role)))).await;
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
        std::fs::write(GOLDEN, &matrix).unwrap();
    }
    let golden = std::fs::read_to_string(GOLDEN).unwrap();
    let news: Vec<_> = matrix.lines().filter(|line| !golden.lines().any(|known| known == *line)).collect();
    assert!(matrix == golden, "the server now answers:\n{}", news.join("\n"));
}

#[test]
fn the_golden_file_has_a_row_for_every_rpc_in_the_protos() {
    let golden = std::fs::read_to_string(GOLDEN).unwrap();
    let rows: BTreeSet<_> = golden.lines().filter_map(|line| line.split([' ', ':']).next()).collect();
    let missing: Vec<_> =
        all_rpcs().iter().map(|rpc| rpc.name().to_owned()).filter(|rpc| !rows.contains(rpc.as_str())).collect();
    assert!(missing.is_empty() && all_rpcs().len() > 40, "add these to `calls`: {missing:?}");
}
