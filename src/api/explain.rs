//! Explains why a task waits. ExplainTask and a submission with `validate_only` get a full explanation, and the tasks
//! in a list get a brief explanation each.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::timeout;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        base::time,
        cluster::shape::TaskShape,
        lifecycle::Approval,
        submit::{NewTask, initial_task},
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

/// The maximum number of blockers that an explanation names. A blocker is another task that is in the way.
const MAX_BLOCKERS: usize = 20;
/// How long a call that lists tasks waits for a busy scheduler before it replies without explanations.
const LIST_EXPLANATION_TIMEOUT: Duration = Duration::from_secs(1);

fn summary_only_explanation(wait: Wait, summary: impl Into<String>) -> Explanation {
    Explanation { wait: wait.into(), summary: summary.into(), ..Explanation::default() }
}

/// Describes a task to the scheduler as if the task were submitted now.
fn proposed_task_subject(caller: &Caller, task: &Task, demand: &TaskDemand) -> ExplainSubject {
    let run_time = task.spec.as_ref().and_then(|spec| time::parse_duration(spec.max_run_time.as_ref()?).ok());
    let request = SchedulingRequest::new(
        (demand.vc, task.owner.clone()),
        task.kind(),
        demand.is_preemptible,
        Arc::new(TaskShape::from_task(task)),
        run_time,
    );
    let request = request.preemptible_if_borrowing(&caller.directory().borrowing_vcs()).unwrap_or(request);
    let rank = QueueRank { priority: Reverse(task.priority), submission_order: i64::MAX };
    ExplainSubject::Proposed(WaitingTask {
        request: request.into(),
        rank,
        submitted_at: Timestamp::now(),
        not_before: None,
        last_decision: LastDecision::None,
    })
}

/// Returns the answer's explanation with the blockers that the caller may see, up to `MAX_BLOCKERS`. The other blockers
/// are only counted.
fn with_visible_blockers(caller: &Caller, ExplainAnswer { mut explanation, blockers }: ExplainAnswer) -> Explanation {
    for (identity, blocker) in blockers {
        if explanation.blockers.len() < MAX_BLOCKERS && caller.authorize_read(&identity).is_ok() {
            explanation.blockers.push(blocker);
        } else {
            explanation.other_blockers += 1;
            explanation.other_gpus += blocker.gpus;
        }
    }
    explanation
}

impl Api {
    /// Asks the scheduler for a full explanation. Returns `None` if the task is not in the scheduler's queue.
    async fn ask_scheduler_to_explain(
        &self,
        caller: &Caller,
        task: &Task,
        subject: ExplainSubject,
    ) -> Option<Explanation> {
        // The number is the highest priority that the caller may set, so that no remedy suggests a higher priority.
        let depth = ExplainDepth::Full(caller.level_on(&task.virtual_cluster).clamp_priority(i32::MAX));
        match self.explainer.explain(ExplainQuery { subjects: vec![subject], depth }).await {
            Some(mut answers) => answers.pop()?.map(|answer| with_visible_blockers(caller, answer)),
            None => Some(summary_only_explanation(
                Wait::Change,
                "The server has not received the list of the cluster's nodes yet. If this continues, tell an admin.",
            )),
        }
    }

    /// Explains a task that waits for approval because of its owner's GPU quota. The explanation suggests making the
    /// task preemptible, if the task could then run.
    async fn explain_unapproved_task(
        &self,
        caller: &Caller,
        task: &Task,
        demand: TaskDemand,
        approval_reason: String,
    ) -> Explanation {
        let subject = proposed_task_subject(caller, task, &TaskDemand { is_preemptible: true, ..demand });
        let as_preemptible = self.ask_scheduler_to_explain(caller, task, subject).await;
        let remedy = as_preemptible.and_then(|explanation| match explanation.wait() {
            Wait::Change => None,
            Wait::Nothing => Some("As a preemptible task it would need no approval, and would start now.".into()),
            _ => Some("As a preemptible task it would need no approval.".into()),
        });
        Explanation {
            remedies: Vec::from_iter(remedy),
            ..summary_only_explanation(Wait::OutsideQueue, approval_reason)
        }
    }

    /// Explains a task that has not started, if a dry run shows that the cluster would refuse its pods however long the
    /// task waited.
    async fn explain_admission_refusal(&self, task: &Task) -> Result<Option<Explanation>> {
        let is_first_start = task.state() == TaskState::Starting && task.attempts.len() == 1;
        if !is_first_start && !matches!(task.state(), TaskState::Queued | TaskState::Unapproved) {
            return Ok(None);
        }
        let refusal = self.control.admission_refusal(task, &self.store.directory().await?).await;
        Ok(refusal.map(|cause| summary_only_explanation(Wait::Change, format!("Its pod {}.", cause.message))))
    }

    /// Implements ExplainTask. The scheduler explains a task in its queue, and any other task is explained from its
    /// stored state.
    pub(super) async fn explain_task(&self, caller: &Caller, id: &str) -> Result<Explanation> {
        let identity = self.access.resolve_task(caller, None, "id", id).await?;
        let permit = caller.authorize_read(&identity)?;
        let mut task = self.store.get_task(&permit).await?;

        if let Some(explanation) = self.explain_admission_refusal(&task).await? {
            return Ok(explanation);
        }
        if task.is_awaiting_scheduler() && !task.reason().waits_outside_scheduler() {
            match self.ask_scheduler_to_explain(caller, &task, ExplainSubject::Existing(identity.id)).await {
                Some(explanation) => return Ok(explanation),
                // The task has left the queue since it was read.
                None => task = self.store.get_task(&permit).await?,
            }
        }

        Ok(match task.state() {
            TaskState::Unapproved => {
                let demand = TaskDemand { vc: identity.vc, ..TaskDemand::default() };
                self.explain_unapproved_task(caller, &task, demand, task.message.clone()).await
            }
            TaskState::Queued | TaskState::Paused => summary_only_explanation(Wait::OutsideQueue, task.message),
            TaskState::Running => {
                let health = self.store.get_task_with_replica_health(&permit).await?.describe_health(Timestamp::now());
                summary_only_explanation(Wait::Nothing, [vec!["It is RUNNING.".to_owned()], health].concat().join(" "))
            }
            state => summary_only_explanation(Wait::Nothing, format!("It is {}. {}", state.as_str(), task.message)),
        })
    }

    /// Answers a submission with `validate_only`. Returns the task as it would be stored, but without an id or a state,
    /// and with an explanation of what the task would wait for. Fails if the cluster would never admit the task's pods.
    pub(super) async fn preview_task(&self, caller: &Caller, permit: &Permit<NewTask>) -> Result<Task> {
        let new_task = permit.subject();
        let task = Task {
            id: String::new(),
            tensorboard_id: String::new(),
            submitted_spec: Some(new_task.submitted_spec.clone().into()),
            ..initial_task(caller.user(), new_task)
        };
        let vc = caller
            .directory()
            .vc_by_id(new_task.demand.vc)
            .ok_or_else(|| Error::vc_not_found(&task.virtual_cluster))?;

        let directory = self.store.directory().await?;
        if let Some(cause) = self.control.admission_refusal(&initial_task(caller.user(), new_task), &directory).await {
            return Err(Error::Refused { reason: cause.reason, message: format!("its pod {}", cause.message) });
        }

        // These are the GPUs that already count towards the caller's own quota in the virtual cluster.
        let charged = self.store.charged_gpus(permit, vc).await?;
        let explanation = match vc.quota.decide_approval(caller.user(), charged, new_task.demand.charged_gpus()) {
            _ if !task.awaited.is_empty() => Some(summary_only_explanation(
                Wait::OutsideQueue,
                "It would first wait for what `after` names, and fail if a dependency that must succeed does not.",
            )),
            Approval::Needed(approval_reason) => {
                Some(self.explain_unapproved_task(caller, &task, new_task.demand.clone(), approval_reason).await)
            }
            Approval::Given => {
                self.ask_scheduler_to_explain(caller, &task, proposed_task_subject(caller, &task, &new_task.demand))
                    .await
            }
        };
        Ok(Task { explanation: explanation.map(Box::new), ..task })
    }

    /// Adds a short explanation to each task that waits for the scheduler, if the scheduler answers in time.
    pub(super) async fn add_brief_explanations(&self, tasks: &mut [Task]) {
        let mut waiting = Vec::from_iter(tasks.iter_mut().filter(|task| task.is_awaiting_scheduler()));
        if waiting.is_empty() {
            return;
        }
        let subjects =
            waiting.iter().map(|task| ExplainSubject::Existing(task.id.parse().unwrap_or_default())).collect();
        let query = ExplainQuery { subjects, depth: ExplainDepth::Brief };
        let answers = timeout(LIST_EXPLANATION_TIMEOUT, self.explainer.explain(query)).await.ok().flatten();
        for (task, answer) in waiting.iter_mut().zip(answers.into_iter().flatten()) {
            task.explanation = answer.map(|answer| answer.explanation.into());
        }
    }
}
