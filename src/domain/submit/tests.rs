//! Tests how a submitted job is merged with its template and defaults, and what its owner may ask for.

use serde_json::{Value, json};

use super::*;
use crate::domain::fixtures::{DirectoryFixture, NOW, message_from_json};

/// A directory whose virtual cluster `vision` has these settings. `ana` and `al` are its users, and `lead` is its
/// admin.
fn directory_with_vision_vc(settings: Value) -> DirectoryFixture {
    let mut fixture = DirectoryFixture::default();
    fixture.add_vc(json!({"name": "vision"}));
    for (name, url) in [("homes", "/srv/homes"), ("sets", "/srv/sets"), ("scratch", "pvc://scratch")] {
        fixture.add_storage("vision", name, url);
    }
    for (user, level) in [("ana", "USER"), ("al", "USER"), ("lead", "ADMIN")] {
        fixture.grant(user, level, "vision");
    }
    let mut vc = settings;
    vc["name"] = json!("vision");
    fixture.update_vc(vc).unwrap();
    fixture
}

fn submit_job(fixture: &DirectoryFixture, user: &str, mut fields: Value) -> Result<NewTask> {
    if fields.get("template").is_none() {
        fields["script"] = json!("true");
    }
    submit_as(fixture, user, TaskKind::Job, fields, &[])
}

/// Submits `fields` as a dry run by `user`. `tasks` are the tasks that the spec may name.
pub(super) fn submit_as(
    fixture: &DirectoryFixture,
    user: &str,
    kind: TaskKind,
    fields: Value,
    tasks: &[ReferencedTask],
) -> Result<NewTask> {
    let images =
        &DefaultImages { helper: Some("helper".into()), tensorboard: Some("board".into()), ..DefaultImages::default() };
    let referenced_tasks = &tasks.iter().map(|referenced| (referenced.task.id.clone(), referenced.clone())).collect();
    let proposal = ProposedTask {
        id: None,
        kind,
        sent_spec: &message_from_json(fields),
        referenced_tasks,
        images,
        ssh_public_key: "",
        now: NOW,
        sweep_member: None,
        rerun: None,
        notices: &[],
    };
    fixture.caller(user).authorize_submit(&proposal).map(|permit| permit.subject().clone())
}

fn stored_spec(fixture: &DirectoryFixture, user: &str, fields: Value) -> TaskSpec {
    submit_job(fixture, user, fields).unwrap().spec.message().clone()
}

/// Asserts that `outcome` is an error with this gRPC code, and that its message contains `expected_text`.
#[track_caller]
fn assert_refused(outcome: Result<impl std::fmt::Debug>, code: &str, expected_text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.grpc_code_name() == code && error.to_string().contains(expected_text), "{error:?}");
}

fn put_template(fixture: &mut DirectoryFixture, user: &str, scope: &str, spec: Value) {
    let template = message_from_json(json!({"name": "t", "scope": format!("TEMPLATE_SCOPE_{scope}"), "spec": spec}));
    fixture.edit(user, |editor| editor.put_template(template)).unwrap();
}

#[test]
fn the_request_overrides_the_template_which_overrides_the_defaults() {
    let defaults = json!({
        "image": "base", "env": {"A": "vc", "B": "vc", "C": "vc"}, "resources": {"cpu": "1", "memory": "1Gi"},
        "maxRunTime": "1h", "mounts": [{"storage": "scratch"}, {"storage": "sets", "path": "/in"}],
    });
    let mut fixture = directory_with_vision_vc(json!({"defaults": {"job": defaults}, "allowedSecrets": ["wandb"]}));
    let template = json!({
        "command": ["python", "train.py"], "env": {"B": "template", "C": "template"}, "secretEnv": {"D": "wandb/key"},
        "resources": {"cpu": "2", "gpus": 4}, "preemptible": true,
        "mounts": [{"storage": "sets", "path": "/mnt/scratch/"}],
    });
    put_template(&mut fixture, "lead", "VIRTUAL_CLUSTER", template);
    let request = json!({
        "template": "t", "script": "ls", "env": {"C": "request", "D": "plain"}, "resources": {"gpus": 0},
        "preemptible": false, "mounts": [{"storage": "scratch", "path": "//in", "readOnly": true}],
    });
    let expected = json!({
        "name": "script", "template": "t", "virtualCluster": "vision", "script": "ls", "image": "base",
        "env": {"A": "vc", "B": "template", "C": "request", "D": "plain"},
        "resources": {"cpu": "2", "memory": "1Gi", "gpus": 0}, "preemptible": false, "priority": 100,
        "mounts": [
            {"storage": "scratch", "path": "/in", "readOnly": true},
            {"storage": "sets", "path": "/mnt/scratch"},
        ],
        "maxRunTime": "1h", "gracePeriod": "30s", "maxRetries": 0,
    });
    assert_eq!(stored_spec(&fixture, "ana", request), message_from_json(expected));
    assert_eq!(stored_spec(&fixture, "ana", json!({"template": "t", "command": ["ls"]})).command, ["ls"]);
}

#[test]
fn a_templates_name_resolves_user_first_then_virtual_cluster_then_cluster() {
    let mut fixture = directory_with_vision_vc(json!({}));
    assert_refused(
        submit_job(&fixture, "ana", json!({"template": "t"})),
        "INVALID_ARGUMENT",
        "spec.template: there is no template",
    );
    for (user, scope) in [("admin", "CLUSTER"), ("lead", "VIRTUAL_CLUSTER"), ("ana", "USER")] {
        put_template(&mut fixture, user, scope, json!({"script": scope}));
        assert_eq!(stored_spec(&fixture, "ana", json!({"template": "t"})).script(), scope);
    }
    assert_eq!(stored_spec(&fixture, "al", json!({"template": "t"})).script(), "VIRTUAL_CLUSTER");
}

#[test]
fn a_template_grants_nothing_that_its_user_could_not_ask_for() {
    let mut fixture =
        directory_with_vision_vc(json!({"homeStorage": "homes", "maximums": {"gpus": 2}, "allowedSecrets": ["wandb"]}));
    let term = json!({"topologyKey": "zone", "labelSelector": {}});
    let anti_affinity = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    for (mut fields, code, expected_text) in [
        (json!({"resources": {"gpus": 3}}), "INVALID_ARGUMENT", "3 is more than the maximum of 2 in vision"),
        (json!({"tolerations": [{"operator": "Exists"}]}), "PERMISSION_DENIED", "tolerating every taint"),
        (json!({"affinity": anti_affinity}), "PERMISSION_DENIED", "pod affinity is not allowed"),
        (
            json!({"secretEnv": {"K": "database/password"}}),
            "PERMISSION_DENIED",
            "secret_env.K: that Secret is not allowed",
        ),
        (json!({"secretEnv": {"K": "hf"}}), "INVALID_ARGUMENT", "ana has no personal secret"),
        (json!({"mounts": [{"storage": "homes"}]}), "PERMISSION_DENIED", "holds users' homes"),
        (json!({"mounts": [{"storage": "set"}]}), "INVALID_ARGUMENT", "it has homes, scratch, sets"),
    ] {
        assert_refused(submit_job(&fixture, "ana", fields.clone()), code, expected_text);
        fields["script"] = json!("true");
        put_template(&mut fixture, "admin", "CLUSTER", fields);
        assert_refused(submit_job(&fixture, "ana", json!({"template": "t"})), code, expected_text);
    }
    put_template(&mut fixture, "admin", "CLUSTER", json!({"script": "true", "priority": 900, "workPath": "al/x"}));
    let spec = stored_spec(&fixture, "ana", json!({"template": "t"}));
    assert_eq!((spec.priority(), spec.work_path()), (200, "ana/al/x"));
    put_template(&mut fixture, "ana", "USER", json!({"script": "true", "virtualCluster": "default"}));
    assert_refused(submit_job(&fixture, "ana", json!({"template": "t"})), "PERMISSION_DENIED", "not a user of");
}

#[test]
fn a_user_with_one_virtual_cluster_need_not_name_it() {
    let mut fixture = directory_with_vision_vc(json!({}));
    let vc_of = |fixture: &DirectoryFixture, user| {
        submit_job(fixture, user, json!({})).map(|task| task.spec.message().virtual_cluster.clone())
    };
    assert_eq!(
        (vc_of(&fixture, "ana"), vc_of(&fixture, "admin")),
        (Ok(Some("vision".into())), Ok(Some("default".into())))
    );
    fixture.add_vc(json!({"name": "speech"}));
    fixture.grant("ana", "USER", "speech");
    assert_refused(
        vc_of(&fixture, "ana"),
        "INVALID_ARGUMENT",
        "spec.virtual_cluster: name a virtual cluster (--vc); yours include speech, vision",
    );
    fixture.edit("admin", |editor| editor.create_user(message_from_json(json!({"name": "new"})))).unwrap();
    assert_refused(vc_of(&fixture, "new"), "PERMISSION_DENIED", "a user of no virtual cluster");
}

#[test]
fn priorities_are_brought_into_the_callers_range() {
    let fixture = directory_with_vision_vc(json!({}));
    let priorities_in_effect = |user| {
        [i32::MIN, 1, 150, 201, i32::MAX]
            .map(|priority| stored_spec(&fixture, user, json!({"priority": priority})).priority())
    };
    assert_eq!(
        (priorities_in_effect("ana"), priorities_in_effect("lead")),
        ([100, 100, 150, 200, 200], [1, 1, 150, 201, 1000])
    );
}

#[test]
fn maximums_and_quotas_refuse_with_both_numbers() {
    let maximums = json!({"cpu": "8", "memory": "32Gi", "runTime": "2d"});
    let fixture = directory_with_vision_vc(
        json!({"maximums": maximums, "quota": {"gpus": {"a100": 4, "t4": 2}, "memory": "16Gi"}}),
    );
    assert_eq!(stored_spec(&fixture, "ana", json!({})).max_run_time(), "2d");
    for (fields, code, expected_text) in [
        (json!({"resources": {"cpu": "8.5"}}), "INVALID_ARGUMENT", "resources.cpu: 8.5 is more than the maximum of 8"),
        (json!({"resources": {"memory": "1Ti"}}), "INVALID_ARGUMENT", "1Ti is more than the maximum of 32Gi"),
        (json!({"maxRunTime": "49h"}), "INVALID_ARGUMENT", "49h is more than the maximum of 48h"),
        (
            json!({"resources": {"gpus": 5}}),
            "FAILED_PRECONDITION",
            "needs 5 GPUs, and its virtual cluster's quota is 4 GPUs of type a100",
        ),
        (json!({"resources": {"gpus": 3, "gpuType": "t4"}}), "FAILED_PRECONDITION", "quota is 2 GPUs of type t4"),
        (json!({"resources": {"gpus": 1, "gpuType": "A100"}}), "FAILED_PRECONDITION", "A100 (its types: a100, t4)"),
        (json!({"resources": {"memory": "20Gi"}}), "FAILED_PRECONDITION", "quota is 16Gi of memory"),
    ] {
        assert_refused(submit_job(&fixture, "ana", fields), code, expected_text);
    }
    submit_job(&fixture, "ana", json!({"resources": {"gpus": 5}, "preemptible": true})).unwrap();
}

#[test]
fn the_default_virtual_cluster_restricts_nothing() {
    let affinity = json!({"podAffinity": {}});
    let fields = json!({"resources": {"gpus": 4096}, "tolerations": [{"operator": "Exists"}], "affinity": affinity});
    assert_eq!(submit_job(&DirectoryFixture::default(), "admin", fields).unwrap().demand.requested.gpus, 4096);
}

#[test]
fn job_and_work_folders_always_lie_in_the_owners_home() {
    let fixture = directory_with_vision_vc(json!({"homeStorage": "homes", "dataStorage": "sets"}));
    let paths = |fields| {
        let spec = stored_spec(&fixture, "al", fields);
        [spec.job_path, spec.work_path, spec.data_path].map(Option::unwrap)
    };
    assert_eq!(paths(json!({})), ["al/jobs/270115/{id}", "al", "."]);
    assert_eq!(
        paths(json!({"jobPath": "alice/x", "workPath": r"al\a..b", "dataPath": r"a\b/"})),
        ["al/alice/x", "al/a..b", "a/b"]
    );
    for field in ["job_path", "work_path", "data_path"] {
        for (path, expected_text) in
            [("/al", "is absolute"), (r"\al", "is absolute"), ("al/../alice", "`..`"), (r"..\alice", "`..`")]
        {
            assert_refused(submit_job(&fixture, "al", json!({field: path})), "INVALID_ARGUMENT", expected_text);
        }
        assert_refused(
            submit_job(&directory_with_vision_vc(json!({})), "al", json!({field: "x"})),
            "INVALID_ARGUMENT",
            "vision has no",
        );
    }
    let mounted_at = |path| submit_job(&fixture, "al", json!({"mounts": [{"storage": "scratch", "path": path}]}));
    mounted_at("/data2/logs").unwrap();
    assert_refused(mounted_at("/data/logs"), "INVALID_ARGUMENT", "/data is one of the job folders");
}

#[test]
fn no_storage_of_any_team_leads_into_the_homes() {
    let mut fixture = directory_with_vision_vc(json!({"homeStorage": "homes"}));
    fixture.add_vc(json!({"name": "speech"}));
    fixture.grant("ben", "USER", "speech");
    for (name, url, overlaps_homes) in [
        ("same", "file:///srv//homes/", true),
        ("around", "/srv", true),
        ("inside", "/srv/homes/ana", true),
        ("beside", "/srv/homes2", false),
    ] {
        fixture.add_storage("speech", name, url);
        assert_eq!(
            submit_job(&fixture, "ben", json!({"mounts": [{"storage": name}]})).is_err(),
            overlaps_homes,
            "{name}"
        );
        assert_eq!(
            fixture.update_vc(json!({"name": "speech", "dataStorage": name})).is_err(),
            overlaps_homes,
            "{name}"
        );
    }
    assert_refused(
        fixture.update_vc(json!({"name": "speech", "homeStorage": "inside"})),
        "INVALID_ARGUMENT",
        "inside or around",
    );
    fixture.update_vc(json!({"name": "speech", "homeStorage": "same"})).unwrap();
}

#[test]
fn a_former_home_storage_cannot_be_mounted_until_a_cluster_admin_unmarks_it() {
    let mut fixture = directory_with_vision_vc(json!({"homeStorage": "homes"}));
    let unmark_homes = |fixture: &mut DirectoryFixture, user| {
        let mask = prost_types::FieldMask { paths: vec!["holds_homes".into()] };
        fixture.edit(user, |editor| {
            editor.update_storage(&message_from_json(json!({"name": "homes", "virtualCluster": "vision"})), Some(mask))
        })
    };
    assert_refused(unmark_homes(&mut fixture, "admin"), "FAILED_PRECONDITION", "must be marked");
    fixture.update_vc(json!({"name": "vision", "homeStorage": "scratch"})).unwrap();
    assert_refused(
        submit_job(&fixture, "ana", json!({"mounts": [{"storage": "homes"}]})),
        "PERMISSION_DENIED",
        "holds users' homes",
    );
    assert_refused(unmark_homes(&mut fixture, "lead"), "PERMISSION_DENIED", "only a cluster admin");
    unmark_homes(&mut fixture, "admin").unwrap();
    submit_job(&fixture, "ana", json!({"mounts": [{"storage": "homes"}]})).unwrap();
}

#[test]
fn a_callers_level_is_never_stored() {
    let fixture = directory_with_vision_vc(json!({"callerLevel": "LEVEL_ADMIN"}));
    assert_eq!(fixture.directory.vc("vision").unwrap().message().caller_level, 0);
}

#[test]
fn no_edit_leaves_a_virtual_cluster_that_refuses_every_task() {
    let defaults = json!({"mounts": [{"storage": "scratch"}], "secretEnv": {"HF": "hf"}});
    let mut fixture = directory_with_vision_vc(json!({"dataStorage": "sets", "defaults": {"job": defaults}}));
    for name in ["sets", "scratch"] {
        assert_refused(
            fixture.edit("lead", |editor| editor.delete_storage("", name)),
            "FAILED_PRECONDITION",
            "would break virtual cluster vision",
        );
    }
    for (defaults, expected_text) in [
        (json!({"mounts": [{"storage": "typo"}]}), "defaults.job.mounts[0].storage"),
        (json!({"secretEnv": {"K": "wandb/key"}}), "not allowed"),
        (json!({"jobPath": "x"}), "has no home storage"),
        (json!({"command": ["ls"]}), "cannot have a default"),
    ] {
        assert_refused(
            fixture.update_vc(json!({"name": "vision", "defaults": {"job": defaults}})),
            "INVALID_ARGUMENT",
            expected_text,
        );
    }
    fixture.add_storage("default", "theirs", "/srv/sets/people");
    assert_refused(
        fixture.update_vc(json!({"name": "default", "homeStorage": "theirs"})),
        "FAILED_PRECONDITION",
        "would break virtual cluster vision",
    );
}

#[test]
fn a_zero_does_not_get_a_task_past_a_quota_that_has_a_default() {
    let fixture = directory_with_vision_vc(
        json!({"quota": {"memory": "16Gi"}, "defaults": {"job": {"resources": {"cpu": "1", "memory": "1Gi"}}}}),
    );
    assert_refused(
        submit_job(&fixture, "ana", json!({"resources": {"memory": "0"}})),
        "INVALID_ARGUMENT",
        "resources.memory: must be more",
    );
    submit_job(&fixture, "ana", json!({"resources": {"cpu": "0"}})).unwrap();
}

#[test]
fn buckets_of_one_kind_must_share_their_credentials() {
    let mut fixture = directory_with_vision_vc(json!({}));
    for (name, url, secret) in
        [("a", "s3://a", "one"), ("b", "s3://b", "one"), ("c", "s3://c", "two"), ("g", "gs://g", "two")]
    {
        let storage = message_from_json(
            json!({"name": name, "virtualCluster": "vision", "url": url, "credentialsSecret": secret}),
        );
        fixture.edit("admin", |editor| editor.create_storage(storage)).unwrap();
    }
    let submit_with_mounts =
        |names: [&str; 3]| submit_job(&fixture, "ana", json!({"mounts": names.map(|name| json!({"storage": name}))}));
    submit_with_mounts(["a", "b", "g"]).unwrap();
    assert_refused(
        submit_with_mounts(["a", "g", "c"]),
        "INVALID_ARGUMENT",
        "mounts[2].storage: a and c need different credentials",
    );
}
