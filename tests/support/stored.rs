//! This module writes users and tasks straight into a store, bypassing the API. The result is what a server leaves
//! behind if it dies just after a commit.

use marshalyard::{
    domain::{
        Result,
        base::id::TaskId,
        submit::ProposedTask,
        tenancy::{
            access::{Caller, Permit, TaskIdentity},
            edit::{ADMIN_USER, DirectoryEditor},
        },
    },
    plan,
    plan::AttemptPlan,
    proto::{Task, TaskKind},
    store::{Store, TaskSubmission},
};
use serde_json::{Value, json};

use super::{message_from_json, spec_from_json};

/// Applies `edit` as the built-in admin to the directory, which holds the users, access entries and virtual clusters.
/// In a new store, the admin is created first.
pub async fn edit_as_admin<T: Send + 'static>(
    store: &Store,
    edit: impl FnOnce(&mut DirectoryEditor) -> Result<T> + Send + 'static,
) -> Result<T> {
    if store.directory().await?.revision() == 0 {
        store.system().edit_directory(None, |editor| editor.bootstrap_admin(ADMIN_USER, "0".repeat(64), "")).await?;
    }

    let admin = Caller::from_user_name(store.directory().await?, ADMIN_USER)?;
    store.edit_directory(&admin, admin.audit_entry(String::new()), edit).await
}

/// Returns the user `name` as a caller. A missing user is created with access to the virtual cluster `default`.
pub async fn ensure_user(store: &Store, name: &str) -> Caller {
    if store.directory().await.unwrap().user(name).is_none() {
        let ace = json!({"principal": {"user": name}, "scope": {"virtualCluster": "default"}, "level": "LEVEL_USER"});
        let user = message_from_json(json!({"name": name}));
        // A concurrent call may have created the user already.
        let _ = edit_as_admin(store, |editor| editor.create_user(user)).await;
        edit_as_admin(store, |editor| editor.set_ace(message_from_json(ace), None)).await.unwrap();
    }
    Caller::from_user_name(store.directory().await.unwrap(), name).unwrap()
}

/// Returns the admin's permit to read the task `id`, which need not exist. A permit is the proof of access that the
/// store's methods require.
pub async fn read_permit(store: &Store, id: TaskId) -> Permit<TaskId> {
    let admin = ensure_user(store, ADMIN_USER).await;
    let task = TaskIdentity { id, kind: TaskKind::Job, owner: String::new(), vc: Default::default() };
    admin.authorize_read(&task).unwrap()
}

/// Builds an authorized submission of a job for `owner`, without storing it.
pub async fn new_submission(store: &Store, owner: &str, spec: Value, request_id: &str) -> TaskSubmission {
    let sent_spec = spec_from_json(spec);
    let proposal = ProposedTask {
        id: Some(TaskId(uuid::Uuid::new_v4())),
        kind: TaskKind::Job,
        sent_spec: &sent_spec,
        referenced_tasks: &Default::default(),
        images: &Default::default(),
        ssh_public_key: "",
        now: jiff::Timestamp::now(),
        sweep_member: None,
        rerun: None,
        notices: &[],
    };
    TaskSubmission::new(ensure_user(store, owner).await.authorize_submit(&proposal).unwrap(), request_id, &sent_spec)
}

/// Stores a new job of `owner`, whose spec is given as JSON.
pub async fn store_task(store: &Store, owner: &str, spec: Value) -> Task {
    store.submit_task(new_submission(store, owner, spec, "").await).await.unwrap()
}

/// Works out the replicas of the task's next attempt, without assigning them to nodes.
pub async fn plan_next_attempt(store: &Store, task: &Task) -> AttemptPlan {
    plan::plan_next_attempt(task, &store.directory().await.unwrap(), &Default::default()).unwrap()
}
