//! Why a task waits: for ExplainTask, for `validate_only`, and in short for lists.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::timeout;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        base::time,
        cluster::shape::TaskShape,
        lifecycle,
        lifecycle::Approval,
        submit::NewTask,
        tenancy::{
            access::{Caller, Permit},
            quota::TaskDemand,
        },
    },
    proto::{Explanation, Task, TaskState, Wait},
    scheduler::{
        ExplainAnswer, ExplainDepth, ExplainQuery, ExplainSubject, LastDecision, QueueRank, SchedulingRequest,
        WaitingTask,
    },
};

const MAX_BLOCKERS: usize = 20;
/// How long a list waits for a scheduler that is busy.
const LIST_EXPLANATION_TIMEOUT: Duration = Duration::from_secs(1);

fn summary_only_explanation(wait: Wait, summary: impl Into<String>) -> Explanation {
    Explanation { wait: wait.into(), summary: summary.into(), ..Explanation::default() }
}

/// As if it were submitted now.
fn proposed_task_subject(caller: &Caller, task: &Task, demand: &TaskDemand) -> ExplainSubject {
    let run_time = task.spec.as_ref().and_then(|spec| time::parse_duration(spec.max_run_time.as_ref()?).ok());
    let ask = SchedulingRequest::new(
        (demand.vc, task.owner.clone()),
        task.kind(),
        demand.is_preemptible,
        Arc::new(TaskShape::from_task(task)),
        run_time,
    );
    let ask = ask.preemptible_if_borrowing(&caller.directory().borrowing_vcs()).unwrap_or(ask);
    let rank = QueueRank { priority: Reverse(task.priority), submission_order: i64::MAX };
    ExplainSubject::Proposed(WaitingTask {
        request: ask.into(),
        rank,
        submitted_at: Timestamp::now(),
        not_before: None,
        last_decision: LastDecision::None,
    })
}

fn with_visible_blockers(caller: &Caller, ExplainAnswer { mut explanation, blockers }: ExplainAnswer) -> Explanation {
    for (head, blocker) in blockers {
        if explanation.blockers.len() < MAX_BLOCKERS && caller.authorize_read(&head).is_ok() {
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
    async fn ask_scheduler_to_explain(
        &self,
        caller: &Caller,
        task: &Task,
        subject: ExplainSubject,
    ) -> Option<Explanation> {
        let depth = ExplainDepth::Full(caller.level_on(&task.virtual_cluster).clamp_priority(i32::MAX));
        match self.explainer.explain(ExplainQuery { subjects: vec![subject], depth }).await {
            Some(mut answers) => answers.pop()?.map(|answer| with_visible_blockers(caller, answer)),
            None => Some(summary_only_explanation(
                Wait::Change,
                "The server has not heard of the cluster's nodes yet. If that lasts, tell an admin.",
            )),
        }
    }

    async fn explain_unapproved_task(
        &self,
        caller: &Caller,
        task: &Task,
        demand: TaskDemand,
        why: String,
    ) -> Explanation {
        let borrowing = self
            .ask_scheduler_to_explain(
                caller,
                task,
                proposed_task_subject(caller, task, &TaskDemand { is_preemptible: true, ..demand }),
            )
            .await;
        let remedy = borrowing.and_then(|it| match it.wait() {
            Wait::Change => None,
            Wait::Nothing => Some("As preemptible it would need no approval, and would start now.".into()),
            _ => Some("As preemptible it would need no approval.".into()),
        });
        Explanation { remedies: Vec::from_iter(remedy), ..summary_only_explanation(Wait::OutsideQueue, why) }
    }

    pub(super) async fn explain_task(&self, caller: &Caller, id: &str) -> Result<Explanation> {
        let head = self.access.resolve_task(caller, None, "id", id).await?;
        let permit = caller.authorize_read(&head)?;
        let mut task = self.store.get_task(&permit).await?;
        if task.is_awaiting_scheduler() && !task.reason().waits_outside_scheduler() {
            match self.ask_scheduler_to_explain(caller, &task, ExplainSubject::Existing(head.id)).await {
                Some(explanation) => return Ok(explanation),
                None => task = self.store.get_task(&permit).await?,
            }
        }
        Ok(match task.state() {
            TaskState::Unapproved => {
                let demand = TaskDemand { vc: head.vc, ..TaskDemand::default() };
                self.explain_unapproved_task(caller, &task, demand, task.message.clone()).await
            }
            TaskState::Queued | TaskState::Paused => summary_only_explanation(Wait::OutsideQueue, task.message),
            TaskState::Running => summary_only_explanation(Wait::Nothing, "It is RUNNING."),
            state => summary_only_explanation(Wait::Nothing, format!("It is {}. {}", state.as_str(), task.message)),
        })
    }

    /// The task as it would be stored, but with no id and no state, and with what it would wait for.
    pub(super) async fn preview_task(&self, caller: &Caller, permit: &Permit<NewTask>) -> Result<Task> {
        let new = permit.subject();
        let task =
            Task { id: String::new(), tensorboard_id: String::new(), ..lifecycle::initial_task(caller.user(), new) };
        let vc = caller
            .directory()
            .vc_by_id(new.demand.vc)
            .ok_or_else(|| Error::not_found("virtual cluster", &task.virtual_cluster))?;
        let directory = self.store.directory().await?;
        if let Some(cause) =
            self.control.admission_refusal(&lifecycle::initial_task(caller.user(), new), &directory).await
        {
            return Err(Error::Refused { reason: cause.reason, message: format!("its pod {}", cause.message) });
        }
        let charged = self.store.charged_gpus(permit, vc).await?;
        let explanation = match vc.quota.decide_approval(caller.user(), charged, new.demand.charged_gpus()) {
            _ if !task.awaited.is_empty() => Some(summary_only_explanation(
                Wait::OutsideQueue,
                "It would first wait for what `after` names, and fail if a success that it needs does not come.",
            )),
            Approval::Needed(why) => Some(self.explain_unapproved_task(caller, &task, new.demand.clone(), why).await),
            Approval::Given => {
                self.ask_scheduler_to_explain(caller, &task, proposed_task_subject(caller, &task, &new.demand)).await
            }
        };
        Ok(Task { explanation, ..task })
    }

    pub(super) async fn add_brief_explanations(&self, tasks: &mut [Task]) {
        let mut waiting = Vec::from_iter(tasks.iter_mut().filter(|task| task.is_awaiting_scheduler()));
        if waiting.is_empty() {
            return;
        }
        let subjects =
            waiting.iter().map(|task| ExplainSubject::Existing(task.id.parse().unwrap_or_default())).collect();
        let answers = timeout(
            LIST_EXPLANATION_TIMEOUT,
            self.explainer.explain(ExplainQuery { subjects, depth: ExplainDepth::Brief }),
        )
        .await
        .ok()
        .flatten();
        for (task, answer) in waiting.iter_mut().zip(answers.into_iter().flatten()) {
            task.explanation = answer.map(|answer| answer.explanation);
        }
    }
}
