//! The work of users who have left: listing the jobs that still run, and killing all tasks of one owner.

use std::collections::BTreeSet;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Command, TaskHead},
        error::AtField,
        spec::check_line,
        supplies::standing,
    },
    proto::{Level, RunningJob, TaskKind, TaskState},
    store::{Query, Summary},
};

/// The most jobs that a reply lists, and the most tasks that one commit kills.
const MAX_TASKS: usize = 1000;

impl Api {
    /// The live jobs that `caller` may read, and whose owners lost their virtual cluster by the caller's change.
    pub(super) async fn running_jobs_of_removed_users(&self, caller: &Caller) -> Result<Vec<RunningJob>> {
        // The caller's directory is the one from before the change.
        let before = caller.directory();
        let after = self.store.directory().await?;
        let mut jobs = Vec::new();
        let collect = |task: &Summary| {
            let head =
                TaskHead { id: task.id, kind: task.ask.kind, owner: task.ask.owner.clone(), vc: task.ask.demand.vc };
            let Some(vc) = before.vc_by_id(head.vc).map(|vc| vc.name()) else { return };
            let has_left = standing(before, vc, &head.owner).is_ok() && standing(&after, vc, &head.owner).is_err();
            if has_left && head.kind == TaskKind::Job && jobs.len() < MAX_TASKS && caller.may_read(&head).is_ok() {
                jobs.push(RunningJob { id: head.id.to_string(), owner: head.owner, virtual_cluster: vc.to_owned() });
            }
        };
        self.control.store.visit(&[TaskState::Starting, TaskState::Running], collect).await?;
        Ok(jobs)
    }

    /// Kills the unfinished tasks of `owner` that the caller can see, and returns their number.
    /// An empty `vc` stands for every virtual cluster.
    pub(super) async fn kill_by_owner(&self, caller: &Caller, owner: &str, vc: &str) -> Result<usize> {
        let deed = caller.deed(format!("the tasks of {owner}"));
        let kill = async {
            check_line(owner, 256).at("owner")?;
            if caller.level("") == Level::Admin && caller.directory().user(owner).is_none() {
                return Err(Error::no_user(owner));
            }
            let tasks = self.unfinished_tasks_of(caller, owner, vc).await?;
            let orders = tasks.iter().map(|task| caller.may_order(task, Command::Kill)).collect::<Result<Vec<_>>>()?;
            let mut killed = 0;
            for orders in orders.chunks(MAX_TASKS) {
                killed += self.store.kill(orders.to_vec()).await?;
            }
            Ok(killed)
        };
        let killed = self.audited(deed.clone(), kill.await).await?;
        if killed == 0 {
            self.store.record(deed, None).await?;
        }
        Ok(killed)
    }

    /// Newest first, so that no queued task starts in the place of one that was killed.
    async fn unfinished_tasks_of(&self, caller: &Caller, owner: &str, vc: &str) -> Result<Vec<TaskHead>> {
        let waiting = [TaskState::Unapproved, TaskState::Queued, TaskState::Paused];
        let mut query = Query {
            owner: Some(owner.to_owned()),
            vc: (!vc.is_empty()).then(|| caller.vc(vc)).transpose()?.map(|vc| vc.id()),
            states: BTreeSet::from_iter(waiting.into_iter().chain(TaskState::LIVE)),
            max_rows: MAX_TASKS as u64,
            max_bytes: self.limits.page_bytes,
            ..Query::default()
        };
        let mut heads = Vec::new();
        loop {
            let page = self.store.list(&caller.may_search(), &query).await?;
            for task in page.tasks {
                // A virtual cluster cannot be deleted while it has unfinished tasks.
                let vc = caller.directory().vc(&task.virtual_cluster).map(|vc| vc.id()).unwrap_or_default();
                heads.push(TaskHead {
                    id: task.id.parse().map_err(Error::internal)?,
                    kind: task.kind(),
                    owner: task.owner,
                    vc,
                });
            }
            query.before = page.next;
            if page.next.is_none() {
                return Ok(heads);
            }
        }
    }
}
