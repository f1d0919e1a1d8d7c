//! The steps that every call which changes something shares. Each leaves one audit record: the store commits that of a
//! change with the change, and that of a refusal is written here before the caller is told.

use super::Api;
use crate::{
    auth::Candidates,
    domain::{
        Error, Result,
        access::{Caller, Command, Order, Permit, TaskHead},
        audit::Deed,
        edit::Editor,
        error::{AtField, require},
        quoted,
    },
    proto::{KillTasksRequest, Task, TaskKind, TaskPriority},
};

const MAX_ORDERS: usize = 1000;

impl Api {
    pub(super) async fn audited<T>(&self, deed: Deed, outcome: Result<T>) -> Result<T> {
        if let Some(refusal) = outcome.as_ref().err().filter(|error| error.is_refusal()) {
            self.store.record(deed, Some(refusal.clone())).await?;
        }
        outcome
    }

    pub(super) async fn edit<T: Send + 'static>(
        &self,
        caller: &Caller,
        deed: Deed,
        rule: impl FnOnce(&mut Editor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.audited(deed.clone(), self.store.edit(caller, deed, rule).await).await
    }

    /// The task that a change is for, and the deed in the log of its virtual cluster. `target` gets the task's id.
    pub(super) async fn aim(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        (field, id): (&str, &str),
        target: impl Fn(String) -> String,
    ) -> Result<(TaskHead, Deed)> {
        self.aim_among(caller, self.access.candidates(kind, field, id).await, id, target).await
    }

    pub(super) async fn aim_among(
        &self,
        caller: &Caller,
        candidates: Result<Candidates>,
        id: &str,
        target: impl Fn(String) -> String,
    ) -> Result<(TaskHead, Deed)> {
        let deed = match candidates.as_ref().ok().and_then(|candidates| candidates.meant(caller)) {
            Some(task) => caller.deed(target(task.id.to_string())).within(caller.directory().vc_by_id(task.vc)),
            None => caller.deed(target(quoted(id))),
        };
        let task = candidates.and_then(|candidates| candidates.pick(caller).cloned());
        Ok((self.audited(deed.clone(), task).await?, deed))
    }

    pub(super) async fn order(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        id: &str,
        command: Command,
    ) -> Result<Task> {
        let (task, deed) = self.aim(caller, kind, ("id", id), |id| command.target(id)).await?;
        let obeyed = async { self.store.obey(vec![caller.may_order(&task, command)?]).await };
        self.audited(deed, obeyed.await).await?.pop().map(Task::fitted_to_reply).ok_or_else(|| Error::no_task(id))
    }

    /// Returns how many had not ended.
    pub(super) async fn kill(
        &self,
        caller: &Caller,
        KillTasksRequest { ids, sweep_id, owner, virtual_cluster }: KillTasksRequest,
    ) -> Result<usize> {
        let all = caller.deed(format!("{} tasks", ids.len()));
        let given_count =
            [ids.is_empty(), sweep_id.is_empty(), owner.is_empty()].iter().filter(|is_empty| !**is_empty).count();
        let problem = || format!("give from 1 to {MAX_ORDERS}, or else a sweep_id or an owner");
        let checked = require(given_count == 1 && ids.len() <= MAX_ORDERS, problem).at("ids").and(
            require(virtual_cluster.is_empty() || !owner.is_empty(), || "needs an owner".into()).at("virtual_cluster"),
        );
        self.audited(all.clone(), checked).await?;
        if !owner.is_empty() {
            return self.kill_by_owner(caller, &owner, &virtual_cluster).await;
        } else if ids.is_empty() {
            return self.kill_sweep(caller, &sweep_id).await;
        }
        let orders = ids.into_iter().enumerate().map(|(index, id)| (format!("ids[{index}]"), id, Command::Kill));
        let orders = self.orders(caller, None, orders.collect()).await?;
        self.audited(all, self.store.kill(orders).await).await
    }

    /// All of them or none. Each has the field that names its task, and that text.
    async fn orders(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        wanted: Vec<(String, String, Command)>,
    ) -> Result<Vec<Permit<Order>>> {
        let mut orders = Vec::new();
        for (field, id, command) in wanted {
            let (task, deed) = self.aim(caller, kind, (&field, &id), |id| command.target(id)).await?;
            orders.push(self.audited(deed, caller.may_order(&task, command)).await?);
        }
        Ok(orders)
    }

    pub(super) async fn prioritize(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        wanted: Vec<TaskPriority>,
    ) -> Result<Vec<TaskPriority>> {
        let all = caller.deed(format!("{} tasks", wanted.len()));
        let few = require((1..=MAX_ORDERS).contains(&wanted.len()), || format!("give from 1 to {MAX_ORDERS}"));
        self.audited(all.clone(), few.at("priorities")).await?;
        let order = |(index, it): (_, TaskPriority)| {
            (format!("priorities[{index}].id"), it.id, Command::Prioritize(it.priority))
        };
        let orders = self.orders(caller, kind, wanted.into_iter().enumerate().map(order).collect()).await?;
        let tasks = self.audited(all, self.store.obey(orders).await).await?;
        Ok(tasks.into_iter().map(|task| TaskPriority { id: task.id, priority: task.priority }).collect())
    }
}
