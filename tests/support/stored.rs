//! Users and tasks that are put into a store past the API, as by a server that then died.

use marshalyard::{
    domain::{
        Result,
        access::{Caller, Permit, TaskHead},
        edit::{ADMIN, Editor},
        id::TaskId,
        submit::Proposal,
    },
    plan::{self, Plan},
    proto::{Task, TaskKind},
    store::{Store, Submission},
};
use serde_json::{Value, json};

use super::{message, spec};

pub async fn as_admin<T: Send + 'static>(
    store: &Store,
    rule: impl FnOnce(&mut Editor) -> Result<T> + Send + 'static,
) -> Result<T> {
    if store.directory().await?.revision() == 0 {
        store.system().edit(None, |edit| edit.enthrone(ADMIN, "0".repeat(64), "")).await?;
    }
    let admin = Caller::named(store.directory().await?, ADMIN)?;
    store.edit(&admin, admin.deed(String::new()), rule).await
}

/// One who is new becomes a user of `default`.
pub async fn user(store: &Store, name: &str) -> Caller {
    if store.directory().await.unwrap().user(name).is_none() {
        let ace = json!({"principal": {"user": name}, "scope": {"virtualCluster": "default"}, "level": "LEVEL_USER"});
        let user = message(json!({"name": name}));
        // A concurrent call may have made them.
        let _ = as_admin(store, |editor| editor.create_user(user)).await;
        as_admin(store, |editor| editor.set_ace(message(ace), None)).await.unwrap();
    }
    Caller::named(store.directory().await.unwrap(), name).unwrap()
}

pub async fn reader(store: &Store, id: TaskId) -> Permit<TaskId> {
    user(store, ADMIN)
        .await
        .may_read(&TaskHead { id, kind: TaskKind::Job, owner: String::new(), vc: Default::default() })
        .unwrap()
}

pub async fn submission(store: &Store, owner: &str, fields: Value, request_id: &str) -> Submission {
    let (sent, id) = (spec(fields), Some(TaskId(uuid::Uuid::new_v4())));
    let (named, images, now) = (&Default::default(), &Default::default(), jiff::Timestamp::now());
    let proposal = Proposal {
        id,
        kind: TaskKind::Job,
        sent: &sent,
        named,
        images,
        ssh_public_key: "",
        now,
        member: None,
        notices: &[],
    };
    Submission::new(user(store, owner).await.may_submit(&proposal).unwrap(), request_id, &sent)
}

pub async fn store_task(store: &Store, owner: &str, fields: Value) -> Task {
    store.submit(submission(store, owner, fields, "").await).await.unwrap()
}

pub async fn next_plan(store: &Store, task: &Task) -> Plan {
    plan::next_attempt(task, &store.directory().await.unwrap(), &Default::default()).unwrap()
}
