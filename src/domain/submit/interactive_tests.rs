//! What submitting makes of notebooks, shells, TensorBoards and log folders.

use serde_json::{Value, json};

use super::{tests::submit_as, *};
use crate::domain::{
    fixtures::{DirectoryFixture, NOW, message_from_json},
    lifecycle,
    lifecycle::{RetryPolicy, TaskChange, initial_task},
    tenancy::edit::ADMIN_USER,
};

fn directory_with_storages() -> DirectoryFixture {
    let mut teams = DirectoryFixture::default();
    for (name, url) in [("homes", "/srv/homes"), ("sets", "pvc://sets"), ("runs", "nfs://files/runs")] {
        teams.add_storage("default", name, url);
    }
    for (name, url, secret) in [("a", "s3://a", "one"), ("deep", "s3://a/deep", "two"), ("g", "gs://g", "three")] {
        teams
            .edit(ADMIN_USER, |editor| {
                editor.create_storage(message_from_json(json!({"name": name, "url": url, "credentialsSecret": secret})))
            })
            .unwrap();
    }
    teams.update_vc(json!({"name": "default", "homeStorage": "homes"})).unwrap();
    ["ana", "bo"].into_iter().for_each(|user| teams.grant(user, "USER", "default"));
    teams
}

fn submit_job(teams: &DirectoryFixture, mut fields: Value) -> Result<NewTask> {
    fields["script"] = json!("true");
    submit_as(teams, "ana", TaskKind::Job, fields, &[])
}

/// One of ana's that has run.
fn started_job(teams: &DirectoryFixture, id: u128, fields: Value) -> ReferencedTask {
    let job = NewTask { id: TaskId(uuid::Uuid::from_u128(id << 96)), ..submit_job(teams, fields).unwrap() };
    let head = TaskIdentity { id: job.id, kind: job.kind, owner: "ana".into(), vc: job.demand.vc };
    ReferencedTask { identity: head, task: Task { start_time: Some(Default::default()), ..initial_task("ana", &job) } }
}

fn submit_tensorboard(
    teams: &DirectoryFixture,
    user: &str,
    sources: Value,
    known: &[ReferencedTask],
) -> Result<NewTask> {
    submit_as(teams, user, TaskKind::Tensorboard, json!({"tensorboard": {"sources": sources}}), known)
}

#[test]
fn a_log_dir_lies_on_the_mount_that_holds_it_most_closely_or_is_a_url_or_is_refused() {
    let mut teams = directory_with_storages();
    let mounts = json!([
        {"storage": "sets", "path": "/x"},
        {"storage": "runs", "path": "/x/in", "subPath": "team"},
        {"storage": "sets", "path": "/ro", "readOnly": true},
    ]);
    let folder = |teams: &DirectoryFixture, log_dir: &str| {
        let folder = submit_job(teams, json!({"logDir": log_dir, "mounts": mounts, "jobPath": "j"}))
            .map(|job| job.log_folders[0].clone());
        folder
            .map(|it| [it.storage, it.home, it.path, it.url, it.node_path].join("|"))
            .unwrap_or_else(|error| error.to_string())
    };
    for (log_dir, expected) in [
        ("/x/in/a//b/", "runs||team/a/b||"),
        ("/x/inner", "sets||inner||"),
        ("/x", "sets||||"),
        ("/job/logs", "homes|ana|j/logs||"),
        ("hdfs://name:8020/a//b", "|||hdfs://name:8020/a//b|"),
        ("/x2/logs", "Put it in one of /job, /work, /x, /x/in, or give a URL"),
        ("/ro/logs", "mounted read-only"),
        ("logs", "must start with /"),
        ("/x/../etc", "`..`"),
        ("s3://key:hunter2@a/b", "log_dir: has a password in it; credentials belong in a Secret"),
    ] {
        assert!(folder(&teams, log_dir).contains(expected), "{log_dir}: {}", folder(&teams, log_dir));
    }
    teams.update_vc(json!({"name": "default", "nodeLogRoot": "/var/logs/"})).unwrap();
    assert_eq!(folder(&teams, "/x2/logs"), format!("||||/var/logs/{}", TaskId::default()));
}

#[test]
fn a_jobs_own_tensorboard_has_its_image_and_its_log_folder_and_nothing_else() {
    let teams = directory_with_storages();
    let fields = json!({"name": "n".repeat(256), "image": "torch", "logDir": "/mnt/sets/logs", "env": {"A": "1"},
        "mounts": [{"storage": "sets"}, {"storage": "runs"}], "resources": {"gpus": 2}});
    let own = submit_job(&teams, fields).unwrap().tensorboard.unwrap();
    let (spec, volumes) = (own.spec.message(), &own.inputs.volumes);
    assert_eq!((spec.image(), spec.idle_timeout(), own.demand.requested.gpus, spec.env.len()), ("torch", "30m", 0, 0));
    assert!(spec.name().starts_with("tensorboard-nnn") && own.inputs.home.is_none());
    assert_eq!(
        Vec::from_iter(volumes.iter().map(|it| (&*it.storage, it.sub_path.as_str(), it.read_only))),
        [("sets", "logs", true)]
    );

    let image = |fields| submit_job(&teams, fields).unwrap().tensorboard.unwrap().spec.message().image().to_owned();
    assert_eq!(image(json!({"image": "torch", "logDir": "/job", "tensorboard": {"image": "given"}})), "given");
    assert_eq!(image(json!({"logDir": "/job"})), "board");
}

#[test]
fn a4_every_source_has_a_name_of_its_own() {
    let teams = directory_with_storages();
    let jobs = [1, 2].map(|id| started_job(&teams, id, json!({"name": "lr=0.1,bs:32", "logDir": "/job/logs"})));
    let mut sources = Vec::from_iter(jobs.iter().map(|job| json!({"job": job.task.id})));
    sources.extend([json!({"storage": "sets", "path": "a/logs"}), json!({"path": "/work/logs/"})]);
    sources.extend([json!({"storage": "runs", "name": ".."}), json!({"path": "s3://a/x", "name": "a,b:c"})]);
    let folders = submit_tensorboard(&teams, "ana", json!(sources), &jobs).unwrap().log_folders;
    assert_eq!(
        Vec::from_iter(folders.iter().map(|folder| &*folder.name)),
        ["lr=0.1,bs:32-00000001", "lr=0.1,bs:32-00000002", "logs", "logs-2", "logs-3", "a_b_c"]
    );
}

#[test]
fn a_tensorboard_shows_only_what_its_owner_could_read_now() {
    let mut teams = directory_with_storages();
    let theirs = [started_job(&teams, 1, json!({"image": "anas", "logDir": "/job/logs"}))];
    let sources = json!([{"job": theirs[0].task.id}]);
    assert_eq!(submit_tensorboard(&teams, "bo", sources.clone(), &theirs).unwrap_err().grpc_code_name(), "NOT_FOUND");
    assert_eq!(
        submit_tensorboard(&teams, "bo", json!([{"storage": "homes", "path": "ana"}]), &[])
            .unwrap_err()
            .grpc_code_name(),
        "PERMISSION_DENIED"
    );
    assert_eq!(submit_tensorboard(&teams, "ana", sources.clone(), &theirs).unwrap().spec.message().image(), "anas");

    teams.grant("bo", "COLLABORATOR", "default");
    let task = submit_tensorboard(&teams, "bo", sources, &theirs).unwrap();
    assert_eq!(task.spec.message().image(), "board");
    teams.grant("bo", "USER", "default");
    let again = TaskInputs::default().add_log_volumes(
        &teams.caller("bo"),
        teams.directory.vc("default").unwrap(),
        None,
        &task.log_folders,
    );
    assert_eq!(again.unwrap_err().grpc_code_name(), "NOT_FOUND");
}

#[test]
fn sources_that_need_different_credentials_for_one_kind_of_store_are_refused_by_name() {
    let (teams, path) = (directory_with_storages(), |url: &str| json!({"path": url}));
    let mixed = [path("s3://a/x"), json!({"storage": "a", "path": "deeper"}), path("gs://g/y"), path("s3://public/z")];
    let volumes = submit_tensorboard(&teams, "ana", json!(mixed), &[]).unwrap().inputs.volumes;
    assert_eq!(Vec::from_iter(volumes.iter().map(|volume| &*volume.credentials_secret)), ["one", "one", "three"]);
    let clash = submit_tensorboard(&teams, "ana", json!([path("s3://a/x"), path("s3://a/deep/y")]), &[])
        .unwrap_err()
        .to_string();
    assert!(clash.contains(r#""x" on storage a and "y" on storage deep need different credentials"#), "{clash}");

    let jobs = [(1, "k1"), (2, "k2")].map(|(id, key)| {
        started_job(
            &teams,
            id,
            json!({"name": key, "logDir": "s3://own/x", "env": {"AWS_ACCESS_KEY_ID": key, "LR": "1"}}),
        )
    });
    let of = |count| {
        submit_tensorboard(&teams, "ana", jobs[..count].iter().map(|job| json!({"job": job.task.id})).collect(), &jobs)
    };
    assert_eq!(json!(of(1).unwrap().spec.message().env), json!({"AWS_ACCESS_KEY_ID": "k1"}));
    let clash = of(2).unwrap_err().to_string();
    assert!(clash.contains("\"k1\"") && clash.contains("\"k2\"") && clash.contains("different credentials"), "{clash}");
}

#[test]
fn a_kind_refuses_fields_that_it_has_no_use_for_and_leaves_them_out_of_a_template() {
    let mut teams = directory_with_storages();
    let spec = json!({"command": ["train"], "logDir": "/job/l", "image": "i", "resources": {"gpus": 2, "cpu": "1"}});
    teams.edit("ana", |editor| editor.put_template(message_from_json(json!({"name": "t", "spec": spec})))).unwrap();
    let notebook = submit_as(&teams, "ana", TaskKind::Notebook, json!({"template": "t"}), &[]).unwrap();
    let spec = notebook.spec.message();
    assert_eq!(
        (spec.name(), spec.command.len(), spec.working_dir(), notebook.demand.requested.gpus),
        ("notebook", 0, "/work", 2)
    );
    let board =
        submit_as(&teams, "ana", TaskKind::Tensorboard, json!({"template": "t", "logDir": "/work"}), &[]).unwrap();
    assert_eq!((board.demand.requested.gpus, board.demand.requested.cpu_millis), (0, 1000));

    for (kind, fields, start) in [
        (TaskKind::Tensorboard, json!({"logDir": "/work", "resources": {"gpus": 1}}), "spec.resources.gpus"),
        (TaskKind::Tensorboard, json!({}), "spec.tensorboard.sources: there is nothing to show"),
        (TaskKind::Tensorboard, json!({"logDir": "/tmp/x"}), "spec.log_dir: \"/tmp/x\" is on no storage"),
        (TaskKind::Shell, json!({"script": "x"}), "spec.script"),
        (TaskKind::Job, json!({"script": "x", "idleTimeout": "1h"}), "spec.idle_timeout"),
        (TaskKind::Notebook, json!({"ports": [{"name": "jupyter", "port": 1}]}), "spec.ports[0].name"),
        (
            TaskKind::Shell,
            json!({"ports": [{"name": "a", "port": 1, "expose": "NodePort"}]}),
            "expose: NodePort is not",
        ),
    ] {
        let refusal = submit_as(&teams, "ana", kind, fields, &[]).unwrap_err().to_string();
        assert!(refusal.starts_with(start), "{refusal}");
    }
}

#[test]
fn idleness_has_the_virtual_clusters_maximum_even_if_files_would_be_lost() {
    let mut teams = directory_with_storages();
    let idle = |teams: &DirectoryFixture, kind, fields| {
        submit_as(teams, "ana", kind, fields, &[])
            .map(|task| (task.spec.idle_timeout().map(|time| time.as_secs()), task.notices.len()))
    };
    assert_eq!(idle(&teams, TaskKind::Shell, json!({})), Ok((None, 0)));
    teams.update_vc(json!({"name": "default", "maximums": {"idleTimeout": "10m"}})).unwrap();
    assert_eq!(idle(&teams, TaskKind::Notebook, json!({})), Ok((Some(600), 0)));
    assert_eq!(idle(&teams, TaskKind::Tensorboard, json!({"logDir": "/work"})), Ok((Some(600), 0)));
    assert_eq!(idle(&teams, TaskKind::Notebook, json!({"workingDir": "/tmp", "idleTimeout": "1m"})), Ok((Some(60), 1)));
    for asked in ["0", "11m"] {
        assert!(
            idle(&teams, TaskKind::Shell, json!({"idleTimeout": asked}))
                .unwrap_err()
                .to_string()
                .contains("at most 10m")
        );
    }
}

#[test]
fn no_kind_is_a_way_around_a_quota_of_cpu() {
    let mut teams = directory_with_storages();
    let defaults =
        json!({"job": {"resources": {"cpu": "4", "memory": "1Gi"}}, "notebook": {"resources": {"cpu": "2"}}});
    teams.update_vc(json!({"name": "default", "quota": {"cpu": "64"}, "defaults": defaults})).unwrap();
    let need = |kind, fields| {
        submit_as(&teams, "ana", kind, fields, &[])
            .map(|task| task.demand.requested)
            .map(|it| (it.cpu_millis, it.memory_bytes))
    };
    assert_eq!([TaskKind::Shell, TaskKind::Notebook].map(|kind| need(kind, json!({}))), [Ok((4000, 0)), Ok((2000, 0))]);
    assert!(need(TaskKind::Shell, json!({"resources": {"cpu": "0"}})).is_err());
}

#[test]
fn a_job_that_has_not_run_is_a_source_only_if_nothing_of_it_must_be_mounted() {
    let teams = directory_with_storages();
    for (log_dir, is_source) in [("/job/logs", true), ("gs://g", true), ("/mnt/sets/x", false)] {
        let mut job = started_job(&teams, 1, json!({"logDir": log_dir, "mounts": [{"storage": "sets"}]}));
        (job.task.start_time, job.task.state) = (None, crate::proto::TaskState::Queued.into());
        assert_eq!(
            submit_tensorboard(&teams, "ana", json!([{"job": job.task.id}]), &[job]).is_ok(),
            is_source,
            "{log_dir}"
        );
    }
}

#[test]
fn a_jobs_own_tensorboard_waits_for_it_and_follows_it_to_another_node() {
    let mut teams = directory_with_storages();
    teams.update_vc(json!({"name": "default", "nodeLogRoot": "/logs"})).unwrap();
    let new = submit_job(&teams, json!({"logDir": "/tb"})).unwrap();
    let (mut job, mut own) = (initial_task("ana", &new), initial_task("ana", new.tensorboard.as_ref().unwrap()));
    lifecycle::submit(&mut own, None, NOW);
    job.start_time = Some(Default::default());
    let rules =
        RetryPolicy { fault_reset_after: Default::default(), max_faults: 0, initial_backoff: Default::default() };
    let mut follow = |own: &mut Task, node: &str| {
        job.log_folders[0].node = node.into();
        lifecycle::apply(own, TaskChange::FollowJob(job.clone().into()), rules, NOW).unwrap();
        (LifecycleState::from_task(own), own.log_folders[0].node.clone())
    };
    assert_eq!(follow(&mut own, "a"), (LifecycleState::Queued, "a".into()));
    own.state = LifecycleState::Running.to_proto().into();
    assert_eq!(follow(&mut own, "a"), (LifecycleState::Running, "a".into()));
    assert_eq!(follow(&mut own, "b"), (LifecycleState::Stopping(NextState::Requeue), "b".into()));
}
