//! Tasks and events in the store.

use std::collections::{HashMap, HashSet};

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

/// Overwrites one of a task's blobs with bytes that are no message.
pub async fn damage(site: &Site, id: &str, column: &'static str) {
    let id: uuid::Uuid = id.parse().unwrap();
    let update = sea_orm::sea_query::Query::update()
        .table("tasks")
        .value(column, vec![0xffu8; 9])
        .and_where(Expr::col("id").eq(id))
        .take();
    assert_eq!(site.connection().await.execute(&update).await.unwrap().rows_affected(), 1);
}

fn kill() -> TaskChange {
    TaskChange::Kill { by: "admin".into() }
}

async fn list(store: &Store, caller: &str, query: TaskListQuery) -> Vec<Vec<Task>> {
    let (mut pages, mut query) = (Vec::new(), query);
    loop {
        let page = store.list_tasks(&ensure_user(store, caller).await.authorize_search(), &query).await.unwrap();
        pages.push(page.tasks);
        query.before_seq = page.next_cursor;
        if page.next_cursor.is_none() {
            return pages;
        }
    }
}

fn pages_of(max_rows: u64) -> TaskListQuery {
    TaskListQuery { max_rows, max_bytes: 2 << 20, ..TaskListQuery::default() }
}

#[tokio::test]
async fn what_was_acknowledged_is_there_after_reopening() {
    let site = Site::new().await;
    let store = site.store().await;
    let task = store_task(&store, "ana'; --", json!({"name": "模型", "script": "x", "labels": {"a'b": "%"}})).await;
    let reopened = site.store().await;
    assert_eq!(reopened.installation_id(), store.installation_id());
    assert_eq!(reopened.system().get_task(task_id_of(&task)).await, Ok(task));
}

#[tokio::test]
async fn a_server_that_must_be_alone_keeps_others_out_until_it_lets_go() {
    let site = Site::new().await;
    let take = async |alone| LeaderElection::join(&site.database(), alone).await;
    let seat = take(true).await.unwrap();
    for alone in [true, false] {
        assert_contains(take(alone).await.err().unwrap().to_string(), "another server is using");
    }
    drop(seat);
    take(true).await.unwrap();
}

#[tokio::test]
async fn concurrent_writes_share_commits_and_a_refusal_spoils_none() {
    let site = Site::new().await;
    let (store, labels) =
        (site.store().await, (0..64).map(|key| (key.to_string(), "v")).collect::<std::collections::BTreeMap<_, _>>());
    let (queued, system) = (task_id_of(&store_task(&store, "ana", script_spec("x")).await), store.system());
    let submits = join_all((0..300).map(|_| store_task(&store, "ana", json!({"script": "x", "labels": labels}))));
    let (refused, tasks) = tokio::join!(system.apply_change(queued, TaskChange::Approve { by: None }), submits);
    assert!(matches!(refused, Err(Error::Refused { .. })));
    // All that one commit holds has the same time.
    let commits: HashSet<_> = tasks.iter().map(|task| task.create_time).collect();
    assert!(commits.len() <= 30, "{} commits", commits.len());
    assert_eq!(list(&store, "ana", pages_of(1000)).await.concat().len(), 301);
}

#[tokio::test]
async fn a_reader_that_follows_two_writers_misses_no_event_and_sees_none_twice() {
    let site = Site::new().await;
    let stores = [site.store().await, site.store().await];
    let write = async |store: &Store| {
        for _ in 0..25 {
            let task = store_task(store, "ana", script_spec("x")).await;
            store.system().apply_change(task_id_of(&task), kill()).await.unwrap();
        }
    };
    let read = async {
        let (mut seen, all) =
            (Vec::new(), EventScope::AllVisible(ensure_user(&stores[0], "admin").await.authorize_search()));
        while seen.last() != Some(&200) {
            let events = stores[0].read_events(&all, seen.last().copied().unwrap_or(0)).await.unwrap().events;
            seen.extend(events.into_iter().map(|(seq, _)| seq));
        }
        seen
    };
    let (_, seen) = tokio::join!(join_all(stores.iter().chain(&stores).map(write)), with_timeout("all events", read));
    assert_eq!(seen, (1..=200).collect::<Vec<_>>());
}

#[tokio::test]
async fn the_scheduler_hears_of_every_task_however_many_pages_they_fill() {
    let site = Site::new().await;
    let (store, mut cursor, mut heard) = (site.store().await, 0, HashMap::new());
    let tasks = Vec::from_iter(
        join_all((0..2100).map(|_| store_task(&store, "ana", script_spec("x")))).await.iter().map(task_id_of),
    );
    let (system, (killed, deleted)) = (store.system(), (tasks[7], tasks[1500]));
    for id in [killed, deleted] {
        system.apply_change(id, kill()).await.unwrap();
    }
    let ana = ensure_user(&store, "ana").await;
    let head = store.find_tasks_by_prefix(&deleted.to_string().parse().unwrap(), None).await.unwrap().remove(0);
    store.apply_user_operations(vec![ana.authorize_operation(&head, TaskOperation::Delete).unwrap()]).await.unwrap();

    system.visit_changed_tasks(&mut cursor, |id, now| _ = heard.insert(id, now.map(|it| it.state))).await.unwrap();
    let mut expected = HashMap::from_iter(tasks.iter().map(|id| (*id, Some(TaskState::Queued))));
    expected.extend([(killed, Some(TaskState::Killed)), (deleted, None)]);
    assert_eq!((Ok(cursor), &heard), (store.last_event_seq().await, &expected));
    system.visit_changed_tasks(&mut cursor, |id, _| panic!("{id} has not changed again")).await.unwrap();

    let found = system.task_ids_in_states(&[TaskState::Running, TaskState::Queued, TaskState::Killed]).await.unwrap();
    assert_eq!((found.len(), HashSet::<_>::from_iter(&found).len(), found.last()), (2099, 2099, Some(&killed)));
}

#[tokio::test]
async fn of_two_kills_at_once_only_one_counts_a_queued_task() {
    let site = Site::new().await;
    let store = site.store().await;
    let (task, ana) = (store_task(&store, "ana", script_spec("x")).await, ensure_user(&store, "ana").await);
    let head = store.find_tasks_by_prefix(&task.id.parse().unwrap(), None).await.unwrap().remove(0);
    let twice = || Vec::from([0, 1].map(|_| ana.authorize_operation(&head, TaskOperation::Kill).unwrap()));
    assert_eq!(tokio::join!(store.kill_tasks(twice()), store.kill_tasks(twice())), (Ok(1), Ok(0)));
}

#[tokio::test]
async fn l6_one_request_id_makes_one_task_per_user_and_refuses_another_spec() {
    let site = Site::new().await;
    let stores = [site.store().await, site.store().await];
    let submit = async |store: &Store, owner, text| {
        store.submit_task(new_submission(store, owner, script_spec(text), "r1").await).await
    };
    let tasks = join_all(stores.iter().cycle().take(8).map(|store| submit(store, "ana", "x"))).await;
    let ids: HashSet<_> = tasks.iter().map(|task| &task.as_ref().unwrap().id).collect();
    assert_eq!((ids.len(), stores[0].last_event_seq().await), (1, Ok(1)));
    assert!(matches!(submit(&stores[1], "ana", "y").await, Err(Error::AlreadyExists(_))));
    assert!(!ids.contains(&submit(&stores[1], "ben", "x").await.unwrap().id));
    let run_together = stores[1].submit_task(new_submission(&stores[1], "an", script_spec("x"), "ar1").await).await;
    assert!(!ids.contains(&run_together.unwrap().id));
}

#[tokio::test]
async fn lists_and_events_page_and_filter_as_a_scan_would() {
    let site = Site::new().await;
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
    let (mut all, mut shared) = (Vec::new(), Vec::new());
    for n in 0..40 {
        let labels = json!({"two": (n % 2).to_string(), "three": (n % 3).to_string()});
        let fields =
            json!({"script": "x", "labels": labels, "virtualCluster": if n % 11 < 4 { "other" } else { "default" }});
        let task = store_task(&store, ["ben", "ana", "cy", "ana", "ana", "ben", "ana"][n % 7], fields).await;
        if n % 8 == 0 {
            grant(
                "ana",
                "COLLABORATOR",
                json!({}),
                store.find_tasks_by_prefix(&task.id.parse().unwrap(), None).await.unwrap().pop(),
            )
            .await;
            shared.push(task.id.clone());
        }
        let change = [
            kill(),
            TaskChange::Pause { by: "ana".into() },
            kill(),
            TaskChange::SetWaitReason(None),
            TaskChange::SetWaitReason(None),
        ][n % 5]
            .clone();
        all.insert(0, store.system().apply_change(task_id_of(&task), change).await.unwrap());
    }
    // So ana has left `other`, ben sees all of it, and cy is a user everywhere.
    let left = message_from_json(json!({"principal": {"user": "ana"}, "scope": {"virtualCluster": "other"}}));
    edit_as_admin(&store, |editor| editor.delete_ace(left, None)).await.unwrap();
    grant("ben", "COLLABORATOR", json!({"virtualCluster": "other"}), None).await;
    grant("cy", "USER", json!({}), None).await;
    let sees = |caller: &str, task: &Task| match caller {
        "admin" => true,
        "ana" => shared.contains(&task.id) || (task.owner == "ana" && task.virtual_cluster == "default"),
        _ => task.owner == caller || (caller == "ben" && task.virtual_cluster == "other"),
    };

    let (other, time) =
        (store.directory().await.unwrap().vc("other").unwrap().id(), |task: &Task| from_proto(task.create_time));
    let labelled =
        |labels: &[(&str, &str)]| labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
    let wide = [
        TaskListQuery { labels: labelled(&[("two", "1")]), ..pages_of(4) },
        TaskListQuery { labels: labelled(&[("two", "0"), ("three", "0")]), ..pages_of(4) },
        TaskListQuery { labels: labelled(&[("two", "%")]), ..pages_of(4) },
        TaskListQuery {
            created_since: time(&all[30]),
            created_before: time(&all[5]),
            kind: Some(TaskKind::Job),
            ..pages_of(4)
        },
        TaskListQuery { states: [TaskState::Queued].into(), ..pages_of(4) },
        TaskListQuery {
            states: [TaskState::Killed, TaskState::Paused].into(),
            labels: labelled(&[("two", "0")]),
            ..pages_of(4)
        },
        pages_of(4),
    ];
    for caller in ["admin", "ana", "ben", "cy", "nobody"] {
        for (owner, vc) in
            [None, Some(caller), Some("ben")].into_iter().flat_map(|owner| [(owner, None), (owner, Some(other))])
        {
            for query in wide.iter().map(|query| TaskListQuery { owner: owner.map(str::to_owned), vc, ..query.clone() })
            {
                let matches = |task: &&Task| {
                    sees(caller, task)
                        && owner.is_none_or(|owner| task.owner == owner)
                        && (vc.is_none() || task.virtual_cluster == "other")
                        && (query.states.is_empty() || query.states.contains(&task.state()))
                        && (query.created_since.is_none()
                            || (query.created_since..query.created_before).contains(&time(task)))
                        && query.labels.iter().all(|(key, value)| task.spec.as_ref().unwrap().labels[key] == *value)
                };
                let expected: Vec<_> = all.iter().filter(matches).cloned().collect();
                let pages = list(&store, caller, query.clone()).await;
                assert_eq!(pages.len(), expected.len().div_ceil(4).max(1));
                assert_eq!(pages.concat(), expected, "{caller} {query:?}");
            }
        }
        let events_of = async |caller| {
            store
                .read_events(&EventScope::AllVisible(ensure_user(&store, caller).await.authorize_search()), 0)
                .await
                .unwrap()
                .events
        };
        let mut expected = events_of("admin").await;
        expected.retain(|(_, event)| all.iter().any(|task| task.id == event.task_id && sees(caller, task)));
        assert_eq!(events_of(caller).await, expected, "{caller}");
    }
}

#[tokio::test]
async fn another_teams_tasks_end_no_page_short() {
    let site = Site::new().await;
    let (store, labelled) = (site.store().await, json!({"script": "x", "labels": {"project": "secret"}}));
    ensure_user(&store, "ana").await;
    join_all((0..2100).map(|_| store_task(&store, "ana", labelled.clone()))).await;
    let query = TaskListQuery { labels: [("project".into(), "secret".into())].into(), ..pages_of(10) };
    assert_eq!(list(&store, "ben", query).await, [[]]);
}

#[tokio::test]
async fn a_search_among_many_tasks_with_one_label_finds_its_matches_in_one_page() {
    let site = Site::new().await;
    let store = site.store().await;
    let labels =
        |n| json!({"script": "x", "labels": {"common": "yes", "rare": if n % 2100 == 0 { "yes" } else { "no" }}});
    ensure_user(&store, "ana").await;
    join_all((0..=2100).map(|n| store_task(&store, "ana", labels(n)))).await;
    for states in [vec![], vec![TaskState::Queued, TaskState::Failed]] {
        let labels = ["common", "rare"].map(|key| (key.to_owned(), "yes".to_owned())).into();
        let pages =
            list(&store, "ana", TaskListQuery { labels, states: states.into_iter().collect(), ..pages_of(10) }).await;
        assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), [2]);
    }
}

#[tokio::test]
async fn a_page_of_large_tasks_is_cut_by_size_but_never_empty() {
    let site = Site::new().await;
    let store = site.store().await;
    for _ in 0..5 {
        store_task(&store, "ana", script_spec(&"#".repeat(100_000))).await;
    }
    for (max_bytes, lengths) in [(250_000, vec![2, 2, 1]), (1, vec![1; 5])] {
        let pages = list(&store, "ana", TaskListQuery { max_bytes, ..pages_of(100) }).await;
        assert_eq!(pages.iter().map(Vec::len).collect::<Vec<_>>(), lengths);
    }
}

#[tokio::test]
async fn a_prefix_must_be_unique_only_among_what_the_caller_can_see() {
    let site = Site::new().await;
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
    let site = Site::new().await;
    let store = site.store().await;
    let id = task_id_of(&store_task(&store, "ana", script_spec("x")).await);
    for number in 1..=12 {
        let replicas = vec![Replica { definition: format!("pod {number}"), ..Replica::default() }];
        let admit =
            TaskChange::Admit { attempt: Attempt { number, replicas, ..Attempt::default() }.into(), warnings: vec![] };
        let preempt = TaskChange::Interrupt { attempt: number, cause: Cause::new(Reason::Preempted, "x") };
        let system = store.system();
        join_all(
            [admit, preempt, TaskChange::ReleaseAttempt { attempt: number }]
                .map(|change| system.apply_change(id, change)),
        )
        .await;
    }
    let permit = read_permit(&store, id).await;
    for (last, numbers) in [(None, 3..=12), (Some(2), 1..=2)] {
        let attempts = store.get_task_with_attempts(&permit, last).await.unwrap().attempts;
        let shown: Vec<_> =
            attempts.iter().map(|attempt| (attempt.reason(), attempt.replicas[0].definition.clone())).collect();
        assert_eq!(shown, numbers.map(|number| (Reason::Preempted, format!("pod {number}"))).collect::<Vec<_>>());
    }
    assert_eq!(store.get_task(&permit).await.unwrap().attempts[0].replicas[0].definition, "");
}

#[tokio::test]
async fn i5_a_task_that_cannot_be_decoded_fails_alone_and_can_be_deleted() {
    let site = Site::new().await;
    let store = site.store().await;
    let sound = store_task(&store, "ana", script_spec("x")).await;
    for column in ["spec", "status"] {
        let task = store_task(&store, "ana", script_spec("x")).await;
        damage(&site, &task.id, column).await;
        let listed = list(&store, "ana", pages_of(10)).await.concat();
        assert_eq!(
            (listed[0].state(), listed[0].reason(), &listed[1]),
            (TaskState::Failed, Reason::Unreadable, &sound)
        );

        let permit = read_permit(&store, task_id_of(&task)).await;
        let subject = store.task_event_scope(&permit).await.unwrap();
        let head = store.find_tasks_by_prefix(&task.id.parse().unwrap(), None).await.unwrap().remove(0);
        store
            .apply_user_operations(vec![
                ensure_user(&store, "ana").await.authorize_operation(&head, TaskOperation::Delete).unwrap(),
            ])
            .await
            .unwrap();
        assert_eq!(store.get_task(&permit).await, Err(Error::task_not_found(&task.id)));
        let events = store.read_events(&subject, 0).await.unwrap().events;
        let story: Vec<_> = events.iter().map(|(_, event)| (event.r#type(), event.state().as_str())).collect();
        assert_eq!(story, [(EventType::State, "QUEUED"), (EventType::State, "FAILED"), (EventType::Deleted, "FAILED")]);
    }
}
