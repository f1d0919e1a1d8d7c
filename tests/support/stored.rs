//! Users and tasks that are put into a store past the API, as by a server that then died.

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

pub async fn edit_as_admin<T: Send + 'static>(
    store: &Store,
    rule: impl FnOnce(&mut DirectoryEditor) -> Result<T> + Send + 'static,
) -> Result<T> {
    if store.directory().await?.revision() == 0 {
        store.system().edit_directory(None, |edit| edit.bootstrap_admin(ADMIN_USER, "0".repeat(64), "")).await?;
    }
    let admin = Caller::from_user_name(store.directory().await?, ADMIN_USER)?;
    store.edit_directory(&admin, admin.audit_entry(String::new()), rule).await
}

/// One who is new becomes a user of `default`.
pub async fn ensure_user(store: &Store, name: &str) -> Caller {
    if store.directory().await.unwrap().user(name).is_none() {
        let ace = json!({"principal": {"user": name}, "scope": {"virtualCluster": "default"}, "level": "LEVEL_USER"});
        let user = message_from_json(json!({"name": name}));
        // A concurrent call may have made them.
        let _ = edit_as_admin(store, |editor| editor.create_user(user)).await;
        edit_as_admin(store, |editor| editor.set_ace(message_from_json(ace), None)).await.unwrap();
    }
    Caller::from_user_name(store.directory().await.unwrap(), name).unwrap()
}

pub async fn read_permit(store: &Store, id: TaskId) -> Permit<TaskId> {
    ensure_user(store, ADMIN_USER)
        .await
        .authorize_read(&TaskIdentity { id, kind: TaskKind::Job, owner: String::new(), vc: Default::default() })
        .unwrap()
}

pub async fn new_submission(store: &Store, owner: &str, fields: Value, request_id: &str) -> TaskSubmission {
    let (sent, id) = (spec_from_json(fields), Some(TaskId(uuid::Uuid::new_v4())));
    let (named, images, now) = (&Default::default(), &Default::default(), jiff::Timestamp::now());
    let proposal = ProposedTask {
        id,
        kind: TaskKind::Job,
        sent_spec: &sent,
        referenced_tasks: named,
        images,
        ssh_public_key: "",
        now,
        sweep_member: None,
        notices: &[],
    };
    TaskSubmission::new(ensure_user(store, owner).await.authorize_submit(&proposal).unwrap(), request_id, &sent)
}

pub async fn store_task(store: &Store, owner: &str, fields: Value) -> Task {
    store.submit_task(new_submission(store, owner, fields, "").await).await.unwrap()
}

pub async fn plan_next_attempt(store: &Store, task: &Task) -> AttemptPlan {
    plan::plan_next_attempt(task, &store.directory().await.unwrap(), &Default::default()).unwrap()
}
