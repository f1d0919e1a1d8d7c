//! Why a task waits: for ExplainTask, for `validate_only`, and in short for lists.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::timeout;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Permit},
        lifecycle::{self, Approval},
        quota::Demand,
        shape::Shape,
        submit::NewTask,
        time,
    },
    proto::{Explanation, Task, TaskState, Wait},
    scheduler::{Answer, Ask, Claim, Depth, Mark, Question, Rank, Subject},
};

const MAX_BLOCKERS: usize = 20;
/// How long a list waits for a scheduler that is busy.
const LIST_PATIENCE: Duration = Duration::from_secs(1);

fn plain(wait: Wait, summary: impl Into<String>) -> Explanation {
    Explanation { wait: wait.into(), summary: summary.into(), ..Explanation::default() }
}

/// As if it were submitted now.
fn proposal(caller: &Caller, task: &Task, demand: &Demand) -> Subject {
    let run_time = task.spec.as_ref().and_then(|spec| time::duration(spec.max_run_time.as_ref()?).ok());
    let ask =
        Ask::new((demand.vc, task.owner.clone()), task.kind(), demand.preemptible, Arc::new(Shape::of(task)), run_time);
    let ask = ask.preemptible_if_borrowing(&caller.directory().borrowing_vcs()).unwrap_or(ask);
    let rank = Rank { priority: Reverse(task.priority), place: i64::MAX };
    Subject::Proposed(Claim { ask: ask.into(), rank, submitted: Timestamp::now(), not_before: None, mark: Mark::None })
}

fn as_seen_by(caller: &Caller, Answer { mut explanation, blockers }: Answer) -> Explanation {
    for (head, blocker) in blockers {
        if explanation.blockers.len() < MAX_BLOCKERS && caller.may_read(&head).is_ok() {
            explanation.blockers.push(blocker);
        } else {
            explanation.other_blockers += 1;
            explanation.other_gpus += blocker.gpus;
        }
    }
    explanation
}

impl Api {
    /// `None` if the task is in no line.
    async fn ask(&self, caller: &Caller, task: &Task, subject: Subject) -> Option<Explanation> {
        let depth = Depth::Full(caller.level(&task.virtual_cluster).clamp_priority(i32::MAX));
        match self.oracle.ask(Question { subjects: vec![subject], depth }).await {
            Some(mut answers) => answers.pop()?.map(|answer| as_seen_by(caller, answer)),
            None => Some(plain(
                Wait::Change,
                "The server has not heard of the cluster's nodes yet. If that lasts, tell an admin.",
            )),
        }
    }

    async fn unapproved(&self, caller: &Caller, task: &Task, demand: Demand, why: String) -> Explanation {
        let borrowing = self.ask(caller, task, proposal(caller, task, &Demand { preemptible: true, ..demand })).await;
        let remedy = borrowing.and_then(|it| match it.wait() {
            Wait::Change => None,
            Wait::Nothing => Some("As preemptible it would need no approval, and would start now.".into()),
            _ => Some("As preemptible it would need no approval.".into()),
        });
        Explanation { remedies: Vec::from_iter(remedy), ..plain(Wait::OutsideQueue, why) }
    }

    pub(super) async fn explain(&self, caller: &Caller, id: &str) -> Result<Explanation> {
        let head = self.access.task(caller, None, "id", id).await?;
        let permit = caller.may_read(&head)?;
        let mut task = self.store.task(&permit).await?;
        if task.is_in_line() && !task.reason().waits_outside_scheduler() {
            match self.ask(caller, &task, Subject::Known(head.id)).await {
                Some(explanation) => return Ok(explanation),
                None => task = self.store.task(&permit).await?,
            }
        }
        Ok(match task.state() {
            TaskState::Unapproved => {
                let demand = Demand { vc: head.vc, ..Demand::default() };
                self.unapproved(caller, &task, demand, task.message.clone()).await
            }
            TaskState::Queued | TaskState::Paused => plain(Wait::OutsideQueue, task.message),
            TaskState::Running => plain(Wait::Nothing, "It is RUNNING."),
            state => plain(Wait::Nothing, format!("It is {}. {}", state.word(), task.message)),
        })
    }

    /// The task as it would be stored, but with no id and no state, and with what it would wait for.
    pub(super) async fn preview(&self, caller: &Caller, permit: &Permit<NewTask>) -> Result<Task> {
        let new = permit.subject();
        let task = Task { id: String::new(), tensorboard_id: String::new(), ..lifecycle::outline(caller.user(), new) };
        let vc = caller
            .directory()
            .vc_by_id(new.demand.vc)
            .ok_or_else(|| Error::missing("virtual cluster", &task.virtual_cluster))?;
        let directory = self.store.directory().await?;
        if let Some(cause) = self.control.admission_refusal(&lifecycle::outline(caller.user(), new), &directory).await {
            return Err(Error::Refused { reason: cause.reason, message: format!("its pod {}", cause.message) });
        }
        let charged = self.store.charged_gpus(permit, vc).await?;
        let explanation = match vc.quota.approval(caller.user(), charged, new.demand.charge()) {
            _ if !task.awaited.is_empty() => Some(plain(
                Wait::OutsideQueue,
                "It would first wait for what `after` names, and fail if a success that it needs does not come.",
            )),
            Approval::Needed(why) => Some(self.unapproved(caller, &task, new.demand.clone(), why).await),
            Approval::Given => self.ask(caller, &task, proposal(caller, &task, &new.demand)).await,
        };
        Ok(Task { explanation, ..task })
    }

    pub(super) async fn explain_briefly(&self, tasks: &mut [Task]) {
        let mut waiting = Vec::from_iter(tasks.iter_mut().filter(|task| task.is_in_line()));
        if waiting.is_empty() {
            return;
        }
        let subjects = waiting.iter().map(|task| Subject::Known(task.id.parse().unwrap_or_default())).collect();
        let answers =
            timeout(LIST_PATIENCE, self.oracle.ask(Question { subjects, depth: Depth::Brief })).await.ok().flatten();
        for (task, answer) in waiting.iter_mut().zip(answers.into_iter().flatten()) {
            task.explanation = answer.map(|answer| answer.explanation);
        }
    }
}
