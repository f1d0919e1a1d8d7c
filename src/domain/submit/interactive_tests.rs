//! Tests the submission of notebooks, shells and TensorBoards, and where a job's log folder lies.

use serde_json::{Value, json};

use super::{initial_task, tests::submit_as, *};
use crate::{
    domain::{
        fixtures::{DirectoryFixture, NOW, message_from_json},
        lifecycle,
        lifecycle::{RetryPolicy, TaskChange},
        tenancy::edit::ADMIN_USER,
    },
    proto::TaskState,
};

fn directory_with_storages() -> DirectoryFixture {
    let mut fixture = DirectoryFixture::default();
    for (name, url) in [("homes", "/srv/homes"), ("sets", "pvc://sets"), ("runs", "nfs://files/runs")] {
        fixture.add_storage("default", name, url);
    }
    for (name, url, secret) in [("a", "s3://a", "one"), ("deep", "s3://a/deep", "two"), ("g", "gs://g", "three")] {
        fixture
            .edit(ADMIN_USER, |editor| {
                editor.create_storage(message_from_json(json!({"name": name, "url": url, "credentialsSecret": secret})))
            })
            .unwrap();
    }
    fixture.update_vc(json!({"name": "default", "homeStorage": "homes"})).unwrap();
    for user in ["ana", "bo"] {
        fixture.grant(user, "USER", "default");
    }
    fixture
}

fn submit_job(fixture: &DirectoryFixture, mut fields: Value) -> Result<NewTask> {
    fields["script"] = json!("true");
    submit_as(fixture, "ana", TaskKind::Job, fields, &[])
}

/// A job of ana's that has started.
fn started_job(fixture: &DirectoryFixture, id: u128, fields: Value) -> ReferencedTask {
    let job = NewTask { id: TaskId(uuid::Uuid::from_u128(id << 96)), ..submit_job(fixture, fields).unwrap() };
    let identity = TaskIdentity { id: job.id, kind: job.kind, owner: "ana".into(), vc: job.demand.vc };
    ReferencedTask::new(identity, Task { start_time: Some(Default::default()), ..initial_task("ana", &job) })
}

fn submit_tensorboard(
    fixture: &DirectoryFixture,
    user: &str,
    sources: Value,
    tasks: &[ReferencedTask],
) -> Result<NewTask> {
    submit_as(fixture, user, TaskKind::Tensorboard, json!({"tensorboard": {"sources": sources}}), tasks)
}

#[test]
fn a_log_dir_lies_on_the_mount_that_holds_it_most_closely_or_is_a_url_or_is_refused() {
    let mut fixture = directory_with_storages();
    let mounts = json!([
        {"storage": "sets", "path": "/x"},
        {"storage": "runs", "path": "/x/in", "subPath": "team"},
        {"storage": "sets", "path": "/ro", "readOnly": true},
    ]);
    let folder = |fixture: &DirectoryFixture, log_dir: &str| {
        let folder = submit_job(fixture, json!({"logDir": log_dir, "mounts": mounts, "jobPath": "j"}))
            .map(|job| job.log_folders[0].clone());
        folder
            .map(|folder| [folder.storage, folder.home, folder.path, folder.url, folder.node_path].join("|"))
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
        assert!(folder(&fixture, log_dir).contains(expected), "{log_dir}: {}", folder(&fixture, log_dir));
    }
    fixture.update_vc(json!({"name": "default", "nodeLogRoot": "/var/logs/"})).unwrap();
    assert_eq!(folder(&fixture, "/x2/logs"), format!("||||/var/logs/{}", TaskId::default()));
}

#[test]
fn a_jobs_own_tensorboard_has_its_image_and_its_log_folder_and_nothing_else() {
    let fixture = directory_with_storages();
    let fields = json!({"name": "n".repeat(256), "image": "torch", "logDir": "/mnt/sets/logs", "env": {"A": "1"},
        "mounts": [{"storage": "sets"}, {"storage": "runs"}], "resources": {"gpus": 2}});
    let tensorboard = submit_job(&fixture, fields).unwrap().tensorboard.unwrap();
    let spec = tensorboard.spec.message();
    let volumes = &tensorboard.inputs.volumes;
    assert_eq!(
        (spec.image(), spec.idle_timeout(), tensorboard.demand.requested.gpus, spec.env.len()),
        ("torch", "30m", 0, 0)
    );
    assert!(spec.name().starts_with("tensorboard-nnn") && tensorboard.inputs.home.is_none());
    assert_eq!(
        Vec::from_iter(volumes.iter().map(|volume| (&*volume.storage, volume.sub_path.as_str(), volume.read_only))),
        [("sets", "logs", true)]
    );

    let image = |fields| submit_job(&fixture, fields).unwrap().tensorboard.unwrap().spec.message().image().to_owned();
    assert_eq!(image(json!({"image": "torch", "logDir": "/job", "tensorboard": {"image": "given"}})), "given");
    assert_eq!(image(json!({"logDir": "/job"})), "board");
}

#[test]
fn every_source_has_a_name_of_its_own() {
    let fixture = directory_with_storages();
    let jobs = [1, 2].map(|id| started_job(&fixture, id, json!({"name": "lr=0.1,bs:32", "logDir": "/job/logs"})));
    let mut sources = Vec::from_iter(jobs.iter().map(|job| json!({"job": job.task.id})));
    sources.extend([json!({"storage": "sets", "path": "a/logs"}), json!({"path": "/work/logs/"})]);
    sources.extend([json!({"storage": "runs", "name": ".."}), json!({"path": "s3://a/x", "name": "a,b:c"})]);
    let folders = submit_tensorboard(&fixture, "ana", json!(sources), &jobs).unwrap().log_folders;
    assert_eq!(
        Vec::from_iter(folders.iter().map(|folder| &*folder.name)),
        ["lr=0.1,bs:32-00000001", "lr=0.1,bs:32-00000002", "logs", "logs-2", "logs-3", "a_b_c"]
    );
}

#[test]
fn a_tensorboard_shows_only_what_its_owner_could_read_now() {
    let mut fixture = directory_with_storages();
    let anas_jobs = [started_job(&fixture, 1, json!({"image": "anas", "logDir": "/job/logs"}))];
    let sources = json!([{"job": anas_jobs[0].task.id}]);
    assert_eq!(
        submit_tensorboard(&fixture, "bo", sources.clone(), &anas_jobs).unwrap_err().grpc_code_name(),
        "NOT_FOUND"
    );
    assert_eq!(
        submit_tensorboard(&fixture, "bo", json!([{"storage": "homes", "path": "ana"}]), &[])
            .unwrap_err()
            .grpc_code_name(),
        "PERMISSION_DENIED"
    );
    assert_eq!(
        submit_tensorboard(&fixture, "ana", sources.clone(), &anas_jobs).unwrap().spec.message().image(),
        "anas"
    );

    fixture.grant("bo", "COLLABORATOR", "default");
    let task = submit_tensorboard(&fixture, "bo", sources, &anas_jobs).unwrap();
    assert_eq!(task.spec.message().image(), "board");
    fixture.grant("bo", "USER", "default");
    let next_attempt = TaskInputs::default().add_log_volumes(
        &fixture.caller("bo"),
        fixture.directory.vc("default").unwrap(),
        None,
        &task.log_folders,
    );
    assert_eq!(next_attempt.unwrap_err().grpc_code_name(), "NOT_FOUND");
}

#[test]
fn sources_that_need_different_credentials_for_one_kind_of_store_are_refused_by_name() {
    let fixture = directory_with_storages();
    let path = |url: &str| json!({"path": url});
    let mixed = [path("s3://a/x"), json!({"storage": "a", "path": "deeper"}), path("gs://g/y"), path("s3://public/z")];
    let volumes = submit_tensorboard(&fixture, "ana", json!(mixed), &[]).unwrap().inputs.volumes;
    assert_eq!(Vec::from_iter(volumes.iter().map(|volume| &*volume.credentials_secret)), ["one", "one", "three"]);
    let refusal = submit_tensorboard(&fixture, "ana", json!([path("s3://a/x"), path("s3://a/deep/y")]), &[])
        .unwrap_err()
        .to_string();
    assert!(refusal.contains(r#""x" on storage a and "y" on storage deep need different credentials"#), "{refusal}");

    let jobs = [(1, "k1"), (2, "k2")].map(|(id, key)| {
        started_job(
            &fixture,
            id,
            json!({"name": key, "logDir": "s3://own/x", "env": {"AWS_ACCESS_KEY_ID": key, "LR": "1"}}),
        )
    });
    let submit_for_first_jobs = |count| {
        submit_tensorboard(
            &fixture,
            "ana",
            jobs[..count].iter().map(|job| json!({"job": job.task.id})).collect(),
            &jobs,
        )
    };
    assert_eq!(json!(submit_for_first_jobs(1).unwrap().spec.message().env), json!({"AWS_ACCESS_KEY_ID": "k1"}));
    let refusal = submit_for_first_jobs(2).unwrap_err().to_string();
    assert!(
        refusal.contains("\"k1\"") && refusal.contains("\"k2\"") && refusal.contains("different credentials"),
        "{refusal}"
    );
}

#[test]
fn a_kind_refuses_fields_that_it_has_no_use_for_and_leaves_them_out_of_a_template() {
    let mut fixture = directory_with_storages();
    let spec = json!({"command": ["train"], "logDir": "/job/l", "image": "i", "resources": {"gpus": 2, "cpu": "1"}});
    fixture.edit("ana", |editor| editor.put_template(message_from_json(json!({"name": "t", "spec": spec})))).unwrap();
    let notebook = submit_as(&fixture, "ana", TaskKind::Notebook, json!({"template": "t"}), &[]).unwrap();
    let spec = notebook.spec.message();
    assert_eq!(
        (spec.name(), spec.command.len(), spec.working_dir(), notebook.demand.requested.gpus),
        ("notebook", 0, "/work", 2)
    );
    let tensorboard =
        submit_as(&fixture, "ana", TaskKind::Tensorboard, json!({"template": "t", "logDir": "/work"}), &[]).unwrap();
    assert_eq!((tensorboard.demand.requested.gpus, tensorboard.demand.requested.cpu_millis), (0, 1000));

    for (kind, fields, expected_start) in [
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
        let refusal = submit_as(&fixture, "ana", kind, fields, &[]).unwrap_err().to_string();
        assert!(refusal.starts_with(expected_start), "{refusal}");
    }
}

#[test]
fn idleness_has_the_virtual_clusters_maximum_even_if_files_would_be_lost() {
    let mut fixture = directory_with_storages();
    let timeout_and_notice_count = |fixture: &DirectoryFixture, kind, fields| {
        submit_as(fixture, "ana", kind, fields, &[])
            .map(|task| (task.spec.idle_timeout().map(|time| time.as_secs()), task.notices.len()))
    };
    assert_eq!(timeout_and_notice_count(&fixture, TaskKind::Shell, json!({})), Ok((None, 0)));
    fixture.update_vc(json!({"name": "default", "maximums": {"idleTimeout": "10m"}})).unwrap();
    assert_eq!(timeout_and_notice_count(&fixture, TaskKind::Notebook, json!({})), Ok((Some(600), 0)));
    assert_eq!(
        timeout_and_notice_count(&fixture, TaskKind::Tensorboard, json!({"logDir": "/work"})),
        Ok((Some(600), 0))
    );
    assert_eq!(
        timeout_and_notice_count(&fixture, TaskKind::Notebook, json!({"workingDir": "/tmp", "idleTimeout": "1m"})),
        Ok((Some(60), 1))
    );
    for timeout in ["0", "11m"] {
        assert!(
            timeout_and_notice_count(&fixture, TaskKind::Shell, json!({"idleTimeout": timeout}))
                .unwrap_err()
                .to_string()
                .contains("at most 10m")
        );
    }
}

#[test]
fn no_kind_is_a_way_around_a_quota_of_cpu() {
    let mut fixture = directory_with_storages();
    let defaults =
        json!({"job": {"resources": {"cpu": "4", "memory": "1Gi"}}, "notebook": {"resources": {"cpu": "2"}}});
    fixture.update_vc(json!({"name": "default", "quota": {"cpu": "64"}, "defaults": defaults})).unwrap();
    let requested = |kind, fields| {
        submit_as(&fixture, "ana", kind, fields, &[])
            .map(|task| task.demand.requested)
            .map(|amount| (amount.cpu_millis, amount.memory_bytes))
    };
    assert_eq!(
        [TaskKind::Shell, TaskKind::Notebook].map(|kind| requested(kind, json!({}))),
        [Ok((4000, 0)), Ok((2000, 0))]
    );
    assert!(requested(TaskKind::Shell, json!({"resources": {"cpu": "0"}})).is_err());
}

#[test]
fn a_job_that_has_not_run_is_a_source_only_if_nothing_of_it_must_be_mounted() {
    let fixture = directory_with_storages();
    for (log_dir, is_source) in [("/job/logs", true), ("gs://g", true), ("/mnt/sets/x", false)] {
        let mut job = started_job(&fixture, 1, json!({"logDir": log_dir, "mounts": [{"storage": "sets"}]}));
        job.task.start_time = None;
        job.task.state = TaskState::Queued.into();
        assert_eq!(
            submit_tensorboard(&fixture, "ana", json!([{"job": job.task.id}]), &[job]).is_ok(),
            is_source,
            "{log_dir}"
        );
    }
}

#[test]
fn a_jobs_own_tensorboard_waits_for_it_and_follows_it_to_another_node() {
    let mut fixture = directory_with_storages();
    fixture.update_vc(json!({"name": "default", "nodeLogRoot": "/logs"})).unwrap();
    let new_job = submit_job(&fixture, json!({"logDir": "/tb"})).unwrap();
    let mut job = initial_task("ana", &new_job);
    let mut tensorboard = initial_task("ana", new_job.tensorboard.as_ref().unwrap());
    lifecycle::submit(&mut tensorboard, None, NOW);
    job.start_time = Some(Default::default());
    let policy = RetryPolicy {
        fault_reset_after: Default::default(),
        max_faults: 0,
        max_stalls: 0,
        initial_backoff: Default::default(),
    };
    let mut follow = |tensorboard: &mut Task, node: &str| {
        job.log_folders[0].node = node.into();
        lifecycle::apply(tensorboard, TaskChange::FollowJob(job.clone().into()), policy, NOW).unwrap();
        (LifecycleState::from_task(tensorboard), tensorboard.log_folders[0].node.clone())
    };
    assert_eq!(follow(&mut tensorboard, "a"), (LifecycleState::Queued, "a".into()));
    tensorboard.state = LifecycleState::Running.to_proto().into();
    assert_eq!(follow(&mut tensorboard, "a"), (LifecycleState::Running, "a".into()));
    assert_eq!(follow(&mut tensorboard, "b"), (LifecycleState::Stopping(NextState::Requeue), "b".into()));
}
