//! These tests call the store, which is the layer over the database, without a server. They check how it keeps tasks
//! and events.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures::future::join_all;
use marshalyard::{
    auth::{AccessControl, IdentitySources},
    domain::{
        Error,
        base::time::from_proto,
        lifecycle::{Cause, TaskChange},
        tenancy::access::{TaskIdentity, TaskOperation},
    },
    proto::{Attempt, EventType, Reason, Replica, Task, TaskKind, TaskState},
    store::{EventScope, LeaderElection, Store, TaskListQuery},
};
use sea_orm::{
    ConnectionTrait,
    sea_query::{Expr, ExprTrait},
};
use serde_json::{Value, json};

use crate::{site::Site, support::*};

/// Overwrites one of a task's protobuf columns with bytes that cannot be decoded.
pub async fn corrupt_task_column(site: &Site, id: &str, column: &'static str) {
    let id: uuid::Uuid = id.parse().unwrap();
    let update = sea_orm::sea_query::Query::update()
        .table("tasks")
        .value(column, vec![0xffu8; 9])
        .and_where(Expr::col("id").eq(id))
        .take();
    assert_eq!(site.connection().await.execute(&update).await.unwrap().rows_affected(), 1);
}

fn kill_change() -> TaskChange {
    TaskChange::Kill { by: "admin".into() }
}

/// Returns every page of tasks that the user `caller` gets for `query`.
async fn list_all_pages(store: &Store, caller: &str, mut query: TaskListQuery) -> Vec<Vec<Task>> {
    let mut pages = Vec::new();
    loop {
        let page = store.list_tasks(&ensure_user(store, caller).await.authorize_search(), &query).await.unwrap();
        pages.push(page.tasks);
        query.before_seq = page.next_cursor;
        if page.next_cursor.is_none() {
            return pages;
        }
    }
}

fn query_with_page_size(max_rows: u64) -> TaskListQuery {
    TaskListQuery { max_rows, max_bytes: 2 << 20, ..TaskListQuery::default() }
}

#[tokio::test]
async fn what_was_acknowledged_is_there_after_reopening() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let task = store_task(&store, "ana'; --", json!({"name": "模型", "script": "x", "labels": {"a'b": "%"}})).await;

    let reopened = site.store().await;
    assert_eq!(reopened.installation_id(), store.installation_id());
    assert_eq!(reopened.system().get_task(task_id_of(&task)).await, Ok(task));
}

#[tokio::test]
async fn a_server_that_must_be_alone_keeps_others_out_until_it_leaves() {
    let site = Site::new_without_pods().await;
    let join = async |alone| LeaderElection::join(&site.database(), alone).await;
    let election = join(true).await.unwrap();

    for alone in [true, false] {
        assert_contains(join(alone).await.err().unwrap().to_string(), "another server is using");
    }

    drop(election);
    join(true).await.unwrap();
}

#[tokio::test]
async fn concurrent_writes_share_commits_and_a_refused_write_fails_no_other() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let labels: BTreeMap<_, _> = (0..64).map(|key| (key.to_string(), "v")).collect();
    let queued = task_id_of(&store_task(&store, "ana", script_spec("x")).await);
    let system = store.system();

    let submits = join_all((0..300).map(|_| store_task(&store, "ana", json!({"script": "x", "labels": labels}))));
    let (refused, tasks) = tokio::join!(system.apply_change(queued, TaskChange::Approve { by: None }), submits);
    assert!(matches!(refused, Err(Error::Refused { .. })));

    // All tasks of one commit have the same creation time.
    let commits: HashSet<_> = tasks.iter().map(|task| task.create_time).collect();
    assert!(commits.len() <= 30, "{} commits", commits.len());
    assert_eq!(list_all_pages(&store, "ana", query_with_page_size(1000)).await.concat().len(), 301);
}

#[tokio::test]
async fn a_reader_that_follows_two_writers_misses_no_event_and_sees_none_twice() {
    let site = Site::new_without_pods().await;
    let stores = [site.store().await, site.store().await];
    let write = async |store: &Store| {
        for _ in 0..25 {
            let task = store_task(store, "ana", script_spec("x")).await;
            store.system().apply_change(task_id_of(&task), kill_change()).await.unwrap();
        }
    };
    let read = async {
        let mut seen = Vec::new();
        let scope = EventScope::AllVisible(ensure_user(&stores[0], "admin").await.authorize_search());
        while seen.last() != Some(&200) {
            let events = stores[0].read_events(&scope, seen.last().copied().unwrap_or(0)).await.unwrap().events;
            seen.extend(events.into_iter().map(|(seq, _)| seq));
        }
        seen
    };

    let (_, seen) = tokio::join!(join_all(stores.iter().chain(&stores).map(write)), with_timeout("all events", read));
    assert_eq!(seen, (1..=200).collect::<Vec<_>>());
}

#[tokio::test]
async fn every_changed_task_is_visited_however_many_pages_the_changes_fill() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let mut cursor = 0;
    let mut visited = HashMap::new();
    let tasks = Vec::from_iter(
        join_all((0..2100).map(|_| store_task(&store, "ana", script_spec("x")))).await.iter().map(task_id_of),
    );

    let system = store.system();
    let killed = tasks[7];
    let deleted = tasks[1500];
    for id in [killed, deleted] {
        system.apply_change(id, kill_change()).await.unwrap();
    }
    let ana = ensure_user(&store, "ana").await;
    let identity = store.find_tasks_by_prefix(&deleted.to_string().parse().unwrap(), None).await.unwrap().remove(0);
    store
        .apply_user_operations(vec![ana.authorize_operation(&identity, TaskOperation::Delete).unwrap()])
        .await
        .unwrap();

    system
        .visit_changed_tasks(&mut cursor, |id, summary| _ = visited.insert(id, summary.map(|summary| summary.state)))
        .await
        .unwrap();
    let mut expected = HashMap::from_iter(tasks.iter().map(|id| (*id, Some(TaskState::Queued))));
    expected.extend([(killed, Some(TaskState::Killed)), (deleted, None)]);
    assert_eq!((Ok(cursor), &visited), (store.last_event_seq().await, &expected));
    system.visit_changed_tasks(&mut cursor, |id, _| panic!("{id} has not changed again")).await.unwrap();

    let found = system.task_ids_in_states(&[TaskState::Running, TaskState::Queued, TaskState::Killed]).await.unwrap();
    assert_eq!((found.len(), HashSet::<_>::from_iter(&found).len(), found.last()), (2099, 2099, Some(&killed)));
}

#[tokio::test]
async fn of_two_kills_at_once_only_one_counts_a_queued_task() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let task = store_task(&store, "ana", script_spec("x")).await;
    let ana = ensure_user(&store, "ana").await;
    let identity = store.find_tasks_by_prefix(&task.id.parse().unwrap(), None).await.unwrap().remove(0);

    let two_kills = || Vec::from([0, 1].map(|_| ana.authorize_operation(&identity, TaskOperation::Kill).unwrap()));
    assert_eq!(tokio::join!(store.kill_tasks(two_kills()), store.kill_tasks(two_kills())), (Ok(1), Ok(0)));
}

#[tokio::test]
async fn one_request_id_makes_one_task_per_user_and_refuses_another_spec() {
    let site = Site::new_without_pods().await;
    let stores = [site.store().await, site.store().await];
    let submit = async |store: &Store, owner, script| {
        store.submit_task(new_submission(store, owner, script_spec(script), "r1").await).await
    };

    let tasks = join_all(stores.iter().cycle().take(8).map(|store| submit(store, "ana", "x"))).await;
    let ids: HashSet<_> = tasks.iter().map(|task| &task.as_ref().unwrap().id).collect();
    assert_eq!((ids.len(), stores[0].last_event_seq().await), (1, Ok(1)));

    assert!(matches!(submit(&stores[1], "ana", "y").await, Err(Error::AlreadyExists(_))));
    assert!(!ids.contains(&submit(&stores[1], "ben", "x").await.unwrap().id));

    // The owner "an" and the request id "ar1" concatenate to the same text as "ana" and "r1". They must still count as
    // a different request.
    let run_together = stores[1].submit_task(new_submission(&stores[1], "an", script_spec("x"), "ar1").await).await;
    assert!(!ids.contains(&run_together.unwrap().id));
}

#[tokio::test]
async fn lists_and_events_page_and_filter_as_a_scan_would() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let grant = async |user: &str, level: &str, scope: Value, task: Option<TaskIdentity>| {
        let ace =
            message_from_json(json!({"principal": {"user": user}, "scope": scope, "level": format!("LEVEL_{level}")}));
        edit_as_admin(&store, move |editor| editor.set_ace(ace, task.as_ref())).await.unwrap();
    };
    edit_as_admin(&store, |editor| editor.create_vc(message_from_json(json!({"name": "other"})))).await.unwrap();
    for name in ["ana", "ben", "cy", "nobody"] {
        ensure_user(&store, name).await;
        grant(name, "USER", json!({"virtualCluster": "other"}), None).await;
    }

    // Store tasks with a mix of owners, virtual clusters, labels and states. `all_tasks` has the newest first.
    let mut all_tasks = Vec::new();
    let mut shared_with_ana = Vec::new();
    for index in 0..40 {
        let labels = json!({"two": (index % 2).to_string(), "three": (index % 3).to_string()});
        let vc = if index % 11 < 4 { "other" } else { "default" };
        let spec = json!({"script": "x", "labels": labels, "virtualCluster": vc});
        let task = store_task(&store, ["ben", "ana", "cy", "ana", "ana", "ben", "ana"][index % 7], spec).await;
        if index % 8 == 0 {
            let identity = store.find_tasks_by_prefix(&task.id.parse().unwrap(), None).await.unwrap().pop();
            grant("ana", "COLLABORATOR", json!({}), identity).await;
            shared_with_ana.push(task.id.clone());
        }
        let change = match index % 5 {
            0 | 2 => kill_change(),
            1 => TaskChange::Pause { by: "ana".into() },
            _ => TaskChange::SetWaitReason(None),
        };
        all_tasks.insert(0, store.system().apply_change(task_id_of(&task), change).await.unwrap());
    }

    // After these changes ana has no access to the virtual cluster `other`, ben sees all of its tasks, and cy is a user
    // of every virtual cluster.
    let anas_entry = message_from_json(json!({"principal": {"user": "ana"}, "scope": {"virtualCluster": "other"}}));
    edit_as_admin(&store, |editor| editor.delete_ace(anas_entry, None)).await.unwrap();
    grant("ben", "COLLABORATOR", json!({"virtualCluster": "other"}), None).await;
    grant("cy", "USER", json!({}), None).await;
    let can_see = |caller: &str, task: &Task| match caller {
        "admin" => true,
        "ana" => shared_with_ana.contains(&task.id) || (task.owner == "ana" && task.virtual_cluster == "default"),
        _ => task.owner == caller || (caller == "ben" && task.virtual_cluster == "other"),
    };

    let other_vc = store.directory().await.unwrap().vc("other").unwrap().id();
    let created_at = |task: &Task| from_proto(task.create_time);
    let labelled =
        |labels: &[(&str, &str)]| labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    let queries = [
        TaskListQuery { labels: labelled(&[("two", "1")]), ..query_with_page_size(4) },
        TaskListQuery { labels: labelled(&[("two", "0"), ("three", "0")]), ..query_with_page_size(4) },
        TaskListQuery { labels: labelled(&[("two", "%")]), ..query_with_page_size(4) },
        TaskListQuery {
            created_since: created_at(&all_tasks[30]),
            created_before: created_at(&all_tasks[5]),
            kind: Some(TaskKind::Job),
            ..query_with_page_size(4)
        },
        TaskListQuery { states: [TaskState::Queued].into(), ..query_with_page_size(4) },
        TaskListQuery {
            states: [TaskState::Killed, TaskState::Paused].into(),
            labels: labelled(&[("two", "0")]),
            ..query_with_page_size(4)
        },
        query_with_page_size(4),
    ];

    // Every query, by every caller, must return what filtering `all_tasks` returns.
    for caller in ["admin", "ana", "ben", "cy", "nobody"] {
        for (owner, vc) in
            [None, Some(caller), Some("ben")].into_iter().flat_map(|owner| [(owner, None), (owner, Some(other_vc))])
        {
            for query in
                queries.iter().map(|query| TaskListQuery { owner: owner.map(str::to_owned), vc, ..query.clone() })
            {
                let matches = |task: &&Task| {
                    can_see(caller, task)
                        && owner.is_none_or(|owner| task.owner == owner)
                        && (vc.is_none() || task.virtual_cluster == "other")
                        && (query.states.is_empty() || query.states.contains(&task.state()))
                        && (query.created_since.is_none()
                            || (query.created_since..query.created_before).contains(&created_at(task)))
                        && query.labels.iter().all(|(key, value)| task.spec.as_ref().unwrap().labels[key] == *value)
                };
                let expected: Vec<_> = all_tasks.iter().filter(matches).cloned().collect();
                let pages = list_all_pages(&store, caller, query.clone()).await;
                assert_eq!(pages.len(), expected.len().div_ceil(4).max(1));
                assert_eq!(pages.concat(), expected, "{caller} {query:?}");
            }
        }

        let events_of = async |caller| {
            let scope = EventScope::AllVisible(ensure_user(&store, caller).await.authorize_search());
            store.read_events(&scope, 0).await.unwrap().events
        };
        let mut expected = events_of("admin").await;
        expected.retain(|(_, event)| all_tasks.iter().any(|task| task.id == event.task_id && can_see(caller, task)));
        assert_eq!(events_of(caller).await, expected, "{caller}");
    }
}

#[tokio::test]
async fn tasks_that_the_caller_cannot_see_cause_no_extra_pages() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let labelled = json!({"script": "x", "labels": {"project": "secret"}});
    ensure_user(&store, "ana").await;
    join_all((0..2100).map(|_| store_task(&store, "ana", labelled.clone()))).await;

    let query = TaskListQuery { labels: [("project".into(), "secret".into())].into(), ..query_with_page_size(10) };
    assert_eq!(list_all_pages(&store, "ben", query).await, [[]]);
}

#[tokio::test]
async fn a_search_among_many_tasks_with_one_label_finds_its_matches_in_one_page() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let labelled_spec = |index| {
        let rare = if index % 2100 == 0 { "yes" } else { "no" };
        json!({"script": "x", "labels": {"common": "yes", "rare": rare}})
    };
    ensure_user(&store, "ana").await;
    join_all((0..=2100).map(|index| store_task(&store, "ana", labelled_spec(index)))).await;

    for states in [vec![], vec![TaskState::Queued, TaskState::Failed]] {
        let labels = ["common", "rare"].map(|key| (key.to_owned(), "yes".to_owned())).into();
        let pages = list_all_pages(
            &store,
            "ana",
            TaskListQuery { labels, states: states.into_iter().collect(), ..query_with_page_size(10) },
        )
        .await;
        assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [2]);
    }
}

#[tokio::test]
async fn a_page_of_large_tasks_is_cut_by_size_but_never_empty() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    for _ in 0..5 {
        store_task(&store, "ana", script_spec(&"#".repeat(100_000))).await;
    }

    for (max_bytes, lengths) in [(250_000, vec![2, 2, 1]), (1, vec![1; 5])] {
        let pages = list_all_pages(&store, "ana", TaskListQuery { max_bytes, ..query_with_page_size(100) }).await;
        assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), lengths);
    }
}

#[tokio::test]
async fn a_prefix_must_be_unique_only_among_what_the_caller_can_see() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    for (owner, id) in [("ana", 0xabcd_1000_u128 << 96), ("ben", 0xabcd_2000 << 96)] {
        let id = uuid::Uuid::from_u128(id);
        store_task(&store, owner, script_spec("x")).await;
        let rename = sea_orm::sea_query::Query::update()
            .table("tasks")
            .value("id", id)
            .and_where(Expr::col("owner").eq(owner))
            .take();
        site.connection().await.execute(&rename).await.unwrap();
    }

    let access =
        AccessControl::new(store.clone(), IdentitySources::new(Default::default()).await.unwrap(), &Default::default());
    let owner = async |caller, prefix: &str| {
        access.resolve_task(&ensure_user(&store, caller).await, None, "id", prefix).await.map(|task| task.owner)
    };

    assert_contains(owner("admin", "abcd").await.unwrap_err().to_string(), "several tasks start with abcd");
    assert_eq!(owner("admin", "ABCD2").await, Ok("ben".into()));
    assert_eq!(owner("ana", "abcd").await, Ok("ana".into()));
    assert_eq!(owner("ana", "abcd2").await, Err(Error::task_not_found("abcd2")));
}

#[tokio::test]
async fn every_attempt_keeps_its_outcome_and_definition_but_a_reply_holds_only_ten() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let id = task_id_of(&store_task(&store, "ana", script_spec("x")).await);
    for number in 1..=12 {
        let replicas = vec![Replica { definition: format!("pod {number}"), ..Replica::default() }];
        let admit =
            TaskChange::Admit { attempt: Attempt { number, replicas, ..Attempt::default() }.into(), warnings: vec![] };
        let preempt = TaskChange::Interrupt { attempt: number, cause: Cause::new(Reason::Preempted, "x") };
        let system = store.system();
        join_all(
            [admit, preempt, TaskChange::ReleaseAttempt { attempt: number, checkpoint_time: None }]
                .map(|change| system.apply_change(id, change)),
        )
        .await;
    }

    let permit = read_permit(&store, id).await;
    for (last_attempt, numbers) in [(None, 3..=12), (Some(2), 1..=2)] {
        let attempts = store.get_task_with_attempts(&permit, last_attempt).await.unwrap().attempts;
        let outcomes: Vec<_> =
            attempts.iter().map(|attempt| (attempt.reason(), attempt.replicas[0].definition.clone())).collect();
        assert_eq!(outcomes, numbers.map(|number| (Reason::Preempted, format!("pod {number}"))).collect::<Vec<_>>());
    }
    assert_eq!(store.get_task(&permit).await.unwrap().attempts[0].replicas[0].definition, "");
}

#[tokio::test]
async fn a_task_that_cannot_be_decoded_fails_alone_and_can_be_deleted() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let intact = store_task(&store, "ana", script_spec("x")).await;
    for column in ["spec", "status"] {
        let task = store_task(&store, "ana", script_spec("x")).await;
        corrupt_task_column(&site, &task.id, column).await;
        let listed = list_all_pages(&store, "ana", query_with_page_size(10)).await.concat();
        assert_eq!(
            (listed[0].state(), listed[0].reason(), &listed[1]),
            (TaskState::Failed, Reason::Unreadable, &intact)
        );

        let permit = read_permit(&store, task_id_of(&task)).await;
        let scope = store.task_event_scope(&permit).await.unwrap();
        let identity = store.find_tasks_by_prefix(&task.id.parse().unwrap(), None).await.unwrap().remove(0);
        let delete = ensure_user(&store, "ana").await.authorize_operation(&identity, TaskOperation::Delete).unwrap();
        store.apply_user_operations(vec![delete]).await.unwrap();
        assert_eq!(store.get_task(&permit).await, Err(Error::task_not_found(&task.id)));

        let events = store.read_events(&scope, 0).await.unwrap().events;
        let history: Vec<_> = events.iter().map(|(_, event)| (event.r#type(), event.state().as_str())).collect();
        assert_eq!(
            history,
            [(EventType::State, "QUEUED"), (EventType::State, "FAILED"), (EventType::Deleted, "FAILED")]
        );
    }
}
