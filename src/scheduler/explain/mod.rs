//! The explainer says why a task waits, from the state that a scheduling cycle has left.
//!
//! The explainer runs the same checks as the cycle did, so an explanation agrees with the decisions. `shortage.rs` says
//! what the task lacks, `start_estimate.rs` says when the task would start, and `remedies.rs` says which changes would
//! start it sooner.

mod queue_order;
mod remedies;
mod shortage;
mod start_estimate;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use super::{
    SchedulingDecision, SchedulingRequest, TaskLocation, WaitingTask,
    cycle::{AdmissionStage, AdmittedTask, Candidate, CandidateVerdict, Reservation, SchedulingCycle, fair_share_key},
    indexes::{AdmittedTaskIndex, NodePosition, VcIndex},
    millis_to_timestamp,
    queue::{EquivalenceClass, QueueKey},
    unschedulable::find_unschedulable_cause,
};
use crate::{
    domain::{
        base::{
            amount::format_count,
            id::{TaskId, VcId},
            time,
        },
        tenancy::access::TaskIdentity,
    },
    proto::{Blocker, Explanation, Shortage, Wait},
};

/// How many different brief answers about queued tasks one query may get. There is a limit because the cycle's
/// decisions are not returned until all answers are worked out.
const MAX_DISTINCT_BRIEF_ANSWERS: usize = 32;

/// What to explain.
#[derive(Debug, Clone)]
pub enum ExplainSubject {
    Existing(TaskId),
    /// A task that does not exist yet. It is explained as if it were submitted now.
    Proposed(WaitingTask),
    /// The queue of a virtual cluster. The answer's blockers are the queue's first tasks, in order.
    Queue(VcId),
}

/// How much an explanation says.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ExplainDepth {
    /// Only the `wait`, `summary` and `shortage` of an `Explanation`. Queued tasks that are alike share an answer, and
    /// those past `MAX_DISTINCT_BRIEF_ANSWERS` get none.
    Brief,
    /// The whole explanation. The number is the highest priority that the caller may give the task. No remedy suggests
    /// a higher one.
    Full(i32),
}

/// Why one task waits.
#[derive(Debug, Clone, Default)]
pub struct ExplainAnswer {
    /// The explanation, which names no other task.
    pub explanation: Explanation,
    /// The tasks that are in the way. The API adds each of them to the explanation only if the caller may see that
    /// task.
    pub blockers: Vec<(TaskIdentity, Blocker)>,
}

/// A request to explain some tasks. The request gets one answer for each subject, in the same order.
pub struct ExplainQuery {
    pub subjects: Vec<ExplainSubject>,
    pub depth: ExplainDepth,
}

/// Answers queries from a scheduling cycle that has finished.
pub struct WaitExplainer<'r, 'a>(pub &'r SchedulingCycle<'a>);

/// What a task waits for, and what is in its way.
#[derive(Default)]
struct WaitDiagnosis<'a> {
    wait: Wait,
    summary: String,
    shortage: Option<Shortage>,
    /// The tasks that hold what the task needs, as indexes into the cycle's `admitted_tasks`.
    blocking_tasks: BTreeSet<AdmittedTaskIndex>,
    blocking_reservations: Vec<Reservation<'a>>,
}

impl WaitDiagnosis<'_> {
    fn new(wait: Wait, summary: impl Into<String>) -> Self {
        Self { wait, summary: summary.into(), ..Self::default() }
    }
}

impl<'a> WaitExplainer<'_, 'a> {
    /// Returns one entry for each subject of the query. The entry is `None` for a task that is not waiting in the
    /// scheduler, and for a brief answer past `MAX_DISTINCT_BRIEF_ANSWERS`.
    pub fn answer_query(&self, query: &ExplainQuery) -> Vec<Option<ExplainAnswer>> {
        let cycle = self.0;
        let depth = query.depth;
        // Most tasks of a long list are alike, so they share a brief answer. Tasks with the same demand differ only in
        // their priority, and in the reservations that hold them back.
        let mut brief_answers = HashMap::new();
        let explain = |subject: &ExplainSubject| {
            let ExplainSubject::Existing(task) = subject else { return self.explain_subject(subject, depth) };
            let queued =
                cycle.scheduler.queue.find_task(*task).map(|(class, key)| cycle.candidate_in_class(class, key));
            let may_share_answer = |candidate: &Candidate| {
                depth == ExplainDepth::Brief && self.allocation_in_this_cycle(candidate).is_none()
            };
            let Some(candidate) = queued.filter(may_share_answer) else { return self.explain_subject(subject, depth) };

            let is_quota_reserved_by_choice = cycle
                .gpu_choices(&candidate)
                .into_iter()
                .map(|choice| cycle.blocking_quota_reservation(&candidate, choice).is_some());
            let answer_key = (
                candidate.request.shape.id,
                &candidate.request.demand,
                candidate.queue_key.priority,
                cycle.blocking_reservations(&candidate),
                Vec::from_iter(is_quota_reserved_by_choice),
            );
            let is_within_limit = brief_answers.len() < MAX_DISTINCT_BRIEF_ANSWERS;
            let new_answer = || if is_within_limit { self.explain_subject(subject, depth) } else { None };
            brief_answers.entry(answer_key).or_insert_with(new_answer).clone()
        };
        query.subjects.iter().map(explain).collect()
    }

    /// Explains one task. Returns `None` if the task is live, or is unknown to the scheduler.
    fn explain_subject(&self, subject: &ExplainSubject, depth: ExplainDepth) -> Option<ExplainAnswer> {
        let cycle = self.0;
        let scheduler = cycle.scheduler;
        let (candidate, not_before) = match subject {
            ExplainSubject::Queue(vc) => return Some(self.describe_queue(*vc)),
            ExplainSubject::Proposed(waiting) => (cycle.candidate_for_task(TaskId::default(), waiting), None),
            ExplainSubject::Existing(task) => match scheduler.task_locations.get(task) {
                Some(TaskLocation::LiveTasks(..)) => return None,
                Some(TaskLocation::Preemptors(order)) => {
                    (cycle.candidate_for_task(*task, &scheduler.preemptors[order].1), None)
                }
                Some(TaskLocation::RestartingGangs(order)) => {
                    let (_, gang) = &scheduler.restarting_gangs[order];
                    (cycle.candidate_for_task(*task, gang), gang.not_before.filter(|time| *time > scheduler.now))
                }
                Some(TaskLocation::BackingOff(time)) => {
                    (cycle.candidate_for_task(*task, &scheduler.backing_off[&(*time, *task)]), Some(*time))
                }
                None => {
                    let (class, queue_key) = scheduler.queue.find_task(*task)?;
                    (cycle.candidate_in_class(class, queue_key), None)
                }
            },
        };

        let allocation = self.allocation_in_this_cycle(&candidate);
        let diagnosis = match (allocation, not_before) {
            (Some(allocation), None) => self.explain_allocated_task(allocation),
            (_, Some(time)) => {
                let delay = std::time::Duration::from_secs(time::duration_until(time, scheduler.now).as_secs() + 1);
                let delay = time::format_duration(delay);
                let nodes = if allocation.is_some() { ", and keeps its nodes meanwhile" } else { "" };
                let summary = format!("It backs off for {delay} before its next attempt{nodes}.");
                WaitDiagnosis::new(Wait::Backoff, summary)
            }
            (None, None) => self.diagnose_wait(&candidate, matches!(subject, ExplainSubject::Proposed(_))),
        };
        let mut explanation = Explanation {
            wait: diagnosis.wait.into(),
            summary: diagnosis.summary.clone(),
            shortage: diagnosis.shortage.clone(),
            ..Explanation::default()
        };
        let ExplainDepth::Full(max_priority) = depth else {
            return Some(ExplainAnswer { explanation, blockers: Vec::new() });
        };

        if candidate.queue_key.has_reservation.0 && allocation.is_none() {
            explanation.summary += " It has a reservation.";
        }
        let start = match diagnosis.wait {
            Wait::Nothing => Some(cycle.now),
            Wait::Change | Wait::StoppingTasks => None,
            Wait::Backoff if allocation.is_some() => not_before.map(|time| time.as_millisecond()),
            _ => {
                (explanation.position, explanation.queue_length) = self.queue_position_and_length(&candidate);
                self.estimate_start_time(&candidate, not_before.map_or(cycle.now, |time| time.as_millisecond()))
            }
        };
        explanation.estimated_start_time = start.map(|start| time::to_proto(millis_to_timestamp(start)));
        if allocation.is_none() && not_before.is_none() {
            explanation.remedies = self.suggest_remedies(&candidate, &diagnosis, max_priority);
        }
        Some(ExplainAnswer { explanation, blockers: self.describe_blockers(&diagnosis) })
    }

    /// The candidate as an admitted task, if this cycle has given or promised it resources.
    fn allocation_in_this_cycle(&self, candidate: &Candidate) -> Option<&AdmittedTask> {
        let new_tasks = self.0.vc_usage[candidate.vc_index].new_tasks.iter();
        new_tasks.map(|index| &self.0.admitted_tasks[*index]).find(|admitted| admitted.task == candidate.task)
    }

    /// Explains a task that this cycle has given or promised resources.
    fn explain_allocated_task(&self, task: &AdmittedTask) -> WaitDiagnosis<'a> {
        let cycle = self.0;
        if task.stage == AdmissionStage::JustAdmitted {
            return WaitDiagnosis::new(Wait::Nothing, "It is starting.");
        }
        let mut blocking_tasks = self.tasks_releasing_nodes(task.allocations.iter().map(|(node, _)| *node));
        // If no task on its nodes is stopping, the task waits for tasks on other nodes to release their part of the
        // virtual cluster's limit.
        if blocking_tasks.is_empty() {
            let tasks_of_vc = cycle.vc_usage[task.vc_index].task_indexes();
            blocking_tasks.extend(tasks_of_vc.filter(|index| cycle.admitted_tasks[*index].is_releasing_resources()));
        }
        let summary = format!(
            "It starts once {} stopped; the freed resources are kept for it.",
            tasks_have_phrase(blocking_tasks.len())
        );
        WaitDiagnosis { blocking_tasks, ..WaitDiagnosis::new(Wait::StoppingTasks, summary) }
    }

    /// The indexes of the tasks on `nodes` that are stopping or about to end.
    fn tasks_releasing_nodes(&self, nodes: impl Iterator<Item = NodePosition>) -> BTreeSet<AdmittedTaskIndex> {
        let tasks = nodes.flat_map(|node| self.0.allocations_on_node(node)).map(|(index, _)| index);
        tasks.filter(|index| self.0.admitted_tasks[*index].is_releasing_resources()).collect()
    }

    /// Explains a task that the cycle has left waiting, or a proposed task, by evaluating it against the cycle's
    /// result.
    fn diagnose_wait(&self, candidate: &Candidate, is_proposed: bool) -> WaitDiagnosis<'a> {
        let cycle = self.0;
        if let Some(cause) = find_unschedulable_cause(cycle.node_index, &cycle.scheduler.vc_policies, candidate.request)
        {
            return WaitDiagnosis::new(Wait::Change, cause.message);
        }
        let was_just_requeued = || cycle.decisions.contains(&SchedulingDecision::ReturnToQueue(candidate.task));
        match cycle.evaluate_candidate(candidate) {
            CandidateVerdict::Wait => self.explain_shortage(candidate),
            // The task was queued and could start, so the cycle must have given up on that part of the queue before
            // reaching the task.
            _ if !is_proposed && !was_just_requeued() => {
                WaitDiagnosis::new(Wait::Turn, "There is room for it, but too many tasks ahead of it cannot start.")
            }
            CandidateVerdict::Start(_) => WaitDiagnosis::new(Wait::Nothing, "It would start now."),
            CandidateVerdict::AwaitRelease(placement) => {
                let blocking_tasks = self.tasks_releasing_nodes(placement.nodes.into_iter());
                let summary = format!("It would start once {} stopped.", tasks_have_phrase(blocking_tasks.len()));
                WaitDiagnosis { blocking_tasks, ..WaitDiagnosis::new(Wait::StoppingTasks, summary) }
            }
            CandidateVerdict::Preempt(_, victims) => {
                let summary = format!(
                    "It would preempt {}, and then start.",
                    format_count(victims.len() as u64, "preemptible task")
                );
                WaitDiagnosis {
                    blocking_tasks: victims.into_iter().collect(),
                    ..WaitDiagnosis::new(Wait::StoppingTasks, summary)
                }
            }
        }
    }

    /// The queued tasks of the candidate's virtual cluster that go before the candidate. Each item is a class of tasks
    /// with equal requests, and the keys of the class's tasks that are ahead, which may be none.
    fn queued_tasks_ahead<'s>(
        &'s self,
        candidate: &'s Candidate,
    ) -> impl Iterator<Item = (&'a EquivalenceClass, impl Iterator<Item = QueueKey> + use<'a>)> {
        let cycle = self.0;
        let queue = &cycle.scheduler.queue;
        let subqueues = queue.subqueues.iter().filter(|(key, _)| key.vc == candidate.request.demand.vc);
        subqueues.flat_map(move |(subqueue_key, owners)| {
            owners.iter().flat_map(move |(owner, heads)| {
                let owner_usage = cycle.owner_fair_share_usage(candidate.vc_index, owner);
                let candidate_key = candidate.fair_share_key();
                let preemptible = subqueue_key.preemptible;
                let is_ahead = move |key: &QueueKey| fair_share_key(preemptible, *key, owner_usage) < candidate_key;
                heads.values().map(move |class_index| {
                    let class = &queue.classes[*class_index];
                    (class, class.tasks.keys().copied().take_while(is_ahead))
                })
            })
        })
    }

    /// The candidate's position in its virtual cluster's queue, counted from 1, and the length of that queue.
    fn queue_position_and_length(&self, candidate: &Candidate) -> (i64, i64) {
        let cycle = self.0;
        let queue = &cycle.scheduler.queue;
        let mut position = 1;
        let mut length = usize::from(queue.find_task(candidate.task).is_none());
        for (class, keys_ahead) in self.queued_tasks_ahead(candidate) {
            position += keys_ahead.count();
            length += class.tasks.len();
        }

        // The tasks that this cycle has admitted are still in the queue, but no longer count.
        let just_admitted =
            cycle.admitted_tasks_of(candidate.vc_index).filter(|task| task.stage == AdmissionStage::JustAdmitted);
        for (class, queue_key) in just_admitted.filter_map(|admitted| queue.find_task(admitted.task)) {
            if cycle.candidate_in_class(class, queue_key).fair_share_key() < candidate.fair_share_key() {
                position -= 1;
            }
            length -= 1;
        }
        (position as i64, length as i64)
    }

    /// Describes the tasks that are in the way: first the tasks with a reservation, and then the tasks that hold
    /// resources, earliest end first.
    fn describe_blockers(&self, diagnosis: &WaitDiagnosis) -> Vec<(TaskIdentity, Blocker)> {
        let cycle = self.0;
        let describe = |task: TaskId, request: &SchedulingRequest, vc_index: VcIndex| {
            let identity =
                TaskIdentity { id: task, kind: request.kind, owner: request.owner.clone(), vc: request.demand.vc };
            let blocker = Blocker {
                task_id: task.to_string(),
                owner: request.owner.clone(),
                virtual_cluster: cycle.vc_usage[vc_index].name().to_owned(),
                gpus: request.demand.requested.gpus as i64,
                preemptible: request.demand.is_preemptible,
                queued: true,
                ..Blocker::default()
            };
            (identity, blocker)
        };
        let describe_reservation = |Reservation { candidate, .. }: &Reservation| {
            describe(candidate.task, candidate.request, candidate.vc_index)
        };
        let describe_admitted = |admitted: &AdmittedTask| {
            let (identity, blocker) = describe(admitted.task, &admitted.request, admitted.vc_index);
            let queued = admitted.stage == AdmissionStage::AwaitingResources;
            let stopping = admitted.stage == AdmissionStage::Stopping;
            let latest_end_time =
                admitted.latest_end.filter(|_| !stopping).map(|end| time::to_proto(millis_to_timestamp(end)));
            (identity, Blocker { queued, stopping, latest_end_time, ..blocker })
        };

        let mut admitted = Vec::from_iter(diagnosis.blocking_tasks.iter().map(|index| &cycle.admitted_tasks[*index]));
        admitted.sort_by_key(|task| {
            (
                task.latest_end.is_none(),
                task.latest_end,
                Reverse(task.resources.gpus()),
                task.queue_key.submission_order,
            )
        });
        let with_reservation = diagnosis.blocking_reservations.iter().map(describe_reservation);
        with_reservation.chain(admitted.into_iter().map(describe_admitted)).collect()
    }
}

/// A count with its verb, such as "1 task has" or "2 tasks have".
fn tasks_have_phrase(tasks: usize) -> String {
    format!("{} {}", format_count(tasks as u64, "task"), if tasks == 1 { "has" } else { "have" })
}
