//! Why a task waits, from what a round has left.

mod remedies;
mod shortage;
mod start_estimate;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use super::{
    SchedulingDecision, TaskLocation, WaitingTask,
    cycle::{AdmissionStage, AdmittedTask, Candidate, CandidateVerdict, Reservation, SchedulingCycle},
    millis_to_timestamp,
    queue::QueueKey,
    unschedulable::find_unschedulable_cause,
};
use crate::{
    domain::{
        base::{amount::format_count, id::TaskId, time},
        tenancy::access::TaskIdentity,
    },
    proto::{Blocker, Explanation, Shortage, Wait},
};

/// Answers hold up the round, so a list gets no more different ones.
const MAX_DISTINCT_BRIEF_ANSWERS: usize = 32;

#[derive(Debug, Clone)]
pub enum ExplainSubject {
    Existing(TaskId),
    /// As if it were submitted now.
    Proposed(WaitingTask),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ExplainDepth {
    /// Only the wait, the summary and the shortage, and only for the first few kinds of task.
    Brief,
    /// With the highest priority that the asker could give.
    Full(i32),
}

/// The explanation names no other task. Its caller adds those of `blockers` that its reader may see.
#[derive(Debug, Clone, Default)]
pub struct ExplainAnswer {
    pub explanation: Explanation,
    pub blockers: Vec<(TaskIdentity, Blocker)>,
}

pub struct ExplainQuery {
    pub subjects: Vec<ExplainSubject>,
    pub depth: ExplainDepth,
}

pub struct WaitExplainer<'r, 'a>(pub &'r SchedulingCycle<'a>);

#[derive(Default)]
struct WaitDiagnosis<'a> {
    wait: Wait,
    summary: String,
    shortage: Option<Shortage>,
    blocking_tasks: BTreeSet<usize>,
    blocking_reservations: Vec<Reservation<'a>>,
}

impl WaitDiagnosis<'_> {
    fn new(wait: Wait, summary: impl Into<String>) -> Self {
        Self { wait, summary: summary.into(), ..Self::default() }
    }
}

impl<'a> WaitExplainer<'_, 'a> {
    pub fn answer_query(&self, question: &ExplainQuery) -> Vec<Option<ExplainAnswer>> {
        let (subjects, depth) = (&question.subjects, question.depth);
        // Most tasks of a long list are alike. They differ only in their priority, and in the holds that bind them.
        let mut briefs = HashMap::new();
        let explain = |subject: &ExplainSubject| {
            let ExplainSubject::Existing(task) = subject else { return self.explain_subject(subject, depth) };
            match self.0.scheduler.queue.find_task(*task).map(|(line, slot)| self.0.candidate_in_class(line, slot)) {
                Some(bid) if depth == ExplainDepth::Brief && self.allocation_in_this_cycle(&bid).is_none() => {
                    let kept = self
                        .0
                        .gpu_choices(&bid)
                        .into_iter()
                        .map(|choice| self.0.blocking_quota_reservation(&bid, choice).is_some());
                    let key = (
                        bid.request.shape.id,
                        &bid.request.demand,
                        bid.queue_key.priority,
                        self.0.blocking_reservations(&bid),
                        Vec::from_iter(kept),
                    );
                    let has_time = briefs.len() < MAX_DISTINCT_BRIEF_ANSWERS;
                    briefs
                        .entry(key)
                        .or_insert_with(|| has_time.then(|| self.explain_subject(subject, depth)).flatten())
                        .clone()
                }
                _ => self.explain_subject(subject, depth),
            }
        };
        subjects.iter().map(explain).collect()
    }

    fn explain_subject(&self, subject: &ExplainSubject, depth: ExplainDepth) -> Option<ExplainAnswer> {
        let (round, scheduler) = (self.0, self.0.scheduler);
        let (bid, not_before) = match subject {
            ExplainSubject::Proposed(claim) => (round.candidate_for_task(TaskId::default(), claim), None),
            ExplainSubject::Existing(task) => match scheduler.task_locations.get(task) {
                Some(TaskLocation::LiveTasks(..)) => return None,
                Some(TaskLocation::Preemptors(place)) => {
                    (round.candidate_for_task(*task, &scheduler.preemptors[place].1), None)
                }
                Some(TaskLocation::BackingOff(time)) => {
                    (round.candidate_for_task(*task, &scheduler.backing_off[&(*time, *task)]), Some(*time))
                }
                None => {
                    scheduler.queue.find_task(*task).map(|(line, slot)| (round.candidate_in_class(line, slot), None))?
                }
            },
        };
        let seat = self.allocation_in_this_cycle(&bid);
        let finding = match (seat, not_before) {
            (Some(seat), _) => self.explain_allocated_task(seat),
            (None, Some(time)) => {
                let left = std::time::Duration::from_secs(time::duration_until(time, scheduler.now).as_secs() + 1);
                WaitDiagnosis::new(
                    Wait::Backoff,
                    format!("It backs off for {} before its next attempt.", time::format_duration(left)),
                )
            }
            (None, None) => self.diagnose_wait(&bid, matches!(subject, ExplainSubject::Proposed(_))),
        };
        let WaitDiagnosis { wait, summary, shortage, .. } = &finding;
        let mut explanation = Explanation {
            wait: (*wait).into(),
            summary: summary.clone(),
            shortage: shortage.clone(),
            ..Explanation::default()
        };
        let ExplainDepth::Full(top_priority) = depth else {
            return Some(ExplainAnswer { explanation, blockers: Vec::new() });
        };
        if bid.queue_key.has_reservation.0 && seat.is_none() {
            explanation.summary += " It has a reservation.";
        }
        let start = match wait {
            Wait::Nothing => Some(round.now),
            Wait::Change | Wait::StoppingTasks => None,
            _ => {
                (explanation.position, explanation.queue_length) = self.queue_position_and_length(&bid);
                self.estimate_start_time(&bid, not_before.map_or(round.now, |time| time.as_millisecond()))
            }
        };
        explanation.estimated_start_time = start.map(|start| time::to_proto(millis_to_timestamp(start)));
        if seat.is_none() && not_before.is_none() {
            explanation.remedies = self.suggest_remedies(&bid, &finding, top_priority);
        }
        Some(ExplainAnswer { explanation, blockers: self.describe_blockers(&finding) })
    }

    /// The room that this round has given or promised it. Those come last among its team's.
    fn allocation_in_this_cycle(&self, bid: &Candidate) -> Option<&AdmittedTask<'a>> {
        let tenants =
            self.0.vc_usage[bid.vc_index].admitted_tasks.iter().rev().map(|index| &self.0.admitted_tasks[*index]);
        tenants
            .take_while(|it| matches!(it.stage, AdmissionStage::JustAdmitted | AdmissionStage::AwaitingResources))
            .find(|it| it.task == bid.task)
    }

    fn explain_allocated_task(&self, seat: &AdmittedTask) -> WaitDiagnosis<'a> {
        if seat.stage == AdmissionStage::JustAdmitted {
            return WaitDiagnosis::new(Wait::Nothing, "It is starting.");
        }
        let mut holders = self.tasks_releasing_nodes(seat.allocations.iter().map(|(node, _)| *node));
        if holders.is_empty() {
            holders.extend(
                self.0.vc_usage[seat.vc_index]
                    .admitted_tasks
                    .iter()
                    .filter(|index| self.0.admitted_tasks[**index].is_releasing_resources()),
            );
        }
        let summary = format!("It starts once {} stopped; that room is kept for it.", tasks_have_phrase(holders.len()));
        WaitDiagnosis { blocking_tasks: holders, ..WaitDiagnosis::new(Wait::StoppingTasks, summary) }
    }

    fn tasks_releasing_nodes(&self, nodes: impl Iterator<Item = usize>) -> BTreeSet<usize> {
        let tenants = nodes.flat_map(|node| &self.0.node_usage[node].task_allocations).map(|(index, _)| *index);
        tenants.filter(|index| self.0.admitted_tasks[*index].is_releasing_resources()).collect()
    }

    fn diagnose_wait(&self, bid: &Candidate, is_proposed: bool) -> WaitDiagnosis<'a> {
        let scheduler = self.0.scheduler;
        if let Some(cause) = find_unschedulable_cause(&scheduler.node_index, &scheduler.vc_policies, bid.request) {
            return WaitDiagnosis::new(Wait::Change, cause.message);
        }
        let is_restored = || self.0.decisions.contains(&SchedulingDecision::ReturnToQueue(bid.task));
        match self.0.evaluate_candidate(bid) {
            CandidateVerdict::Wait => self.explain_shortage(bid),
            _ if !is_proposed && !is_restored() => {
                WaitDiagnosis::new(Wait::Turn, "There is room for it, but too many tasks ahead of it cannot start.")
            }
            CandidateVerdict::Start(_) => WaitDiagnosis::new(Wait::Nothing, "It would start now."),
            CandidateVerdict::AwaitRelease(spot) => {
                let holders = self.tasks_releasing_nodes(spot.nodes.into_iter());
                let summary = format!("It would start once {} stopped.", tasks_have_phrase(holders.len()));
                WaitDiagnosis { blocking_tasks: holders, ..WaitDiagnosis::new(Wait::StoppingTasks, summary) }
            }
            CandidateVerdict::Preempt(_, victims) => {
                let summary = format!(
                    "It would evict {}, and then start.",
                    format_count(victims.len() as u64, "preemptible task")
                );
                WaitDiagnosis {
                    blocking_tasks: victims.into_iter().collect(),
                    ..WaitDiagnosis::new(Wait::StoppingTasks, summary)
                }
            }
        }
    }

    /// The tasks that wait in its virtual cluster's lanes and go before it, line by line.
    fn queued_tasks_ahead<'s>(
        &'s self,
        bid: &'s Candidate,
    ) -> impl Iterator<Item = (&'a super::queue::EquivalenceClass, impl Iterator<Item = QueueKey> + use<'a>)> {
        let (round, queue) = (self.0, &self.0.scheduler.queue);
        let lanes = queue.subqueues.iter().filter(|(key, _)| key.vc == bid.request.demand.vc);
        lanes.flat_map(move |(key, owners)| {
            owners.iter().flat_map(move |(owner, heads)| {
                let (used, order, preemptible) =
                    (round.owner_fair_share_usage(bid.vc_index, owner), bid.fair_share_key(), key.preemptible);
                heads.values().map(move |line| {
                    let slots = queue.classes[*line].tasks.keys().copied();
                    (
                        &queue.classes[*line],
                        slots.take_while(move |slot| super::cycle::fair_share_key(preemptible, *slot, used) < order),
                    )
                })
            })
        })
    }

    fn queue_position_and_length(&self, bid: &Candidate) -> (i64, i64) {
        let (ahead, all) = self
            .queued_tasks_ahead(bid)
            .fold((0, 0), |(ahead, all), (line, slots)| (ahead + slots.count(), all + line.tasks.len()));
        // Those that start in this round are still in their lines.
        let team = self.0.vc_usage[bid.vc_index].admitted_tasks.iter().map(|index| &self.0.admitted_tasks[*index]);
        let started = team
            .filter(|it| it.stage == AdmissionStage::JustAdmitted)
            .filter_map(|it| self.0.scheduler.queue.find_task(it.task));
        let started = Vec::from_iter(
            started.map(|(line, slot)| self.0.candidate_in_class(line, slot).fair_share_key() < bid.fair_share_key()),
        );
        let is_counted = self.0.scheduler.queue.find_task(bid.task).is_some();
        let position = ahead + 1 - started.iter().filter(|is_ahead| **is_ahead).count();
        (position as i64, (all + usize::from(!is_counted) - started.len()) as i64)
    }

    fn describe_blockers(&self, finding: &WaitDiagnosis) -> Vec<(TaskIdentity, Blocker)> {
        let describe = |task: TaskId, ask: &super::SchedulingRequest, team: usize| {
            let blocker = Blocker {
                task_id: task.to_string(),
                owner: ask.owner.clone(),
                virtual_cluster: self.0.vc_usage[team].name().to_owned(),
                gpus: ask.demand.requested.gpus as i64,
                preemptible: ask.demand.is_preemptible,
                queued: true,
                ..Blocker::default()
            };
            (TaskIdentity { id: task, kind: ask.kind, owner: ask.owner.clone(), vc: ask.demand.vc }, blocker)
        };
        let mut holders = Vec::from_iter(finding.blocking_tasks.iter().map(|index| &self.0.admitted_tasks[*index]));
        holders.sort_by_key(|it| {
            (it.latest_end.is_none(), it.latest_end, Reverse(it.resources.gpus()), it.queue_key.submission_order)
        });
        let holder = |it: &AdmittedTask| {
            let ((head, blocker), stopping) =
                (describe(it.task, it.request, it.vc_index), it.stage == AdmissionStage::Stopping);
            let latest_end_time =
                it.latest_end.filter(|_| !stopping).map(|end| time::to_proto(millis_to_timestamp(end)));
            (
                head,
                Blocker { queued: it.stage == AdmissionStage::AwaitingResources, stopping, latest_end_time, ..blocker },
            )
        };
        let keepers = finding
            .blocking_reservations
            .iter()
            .map(|hold| describe(hold.candidate.task, hold.candidate.request, hold.candidate.vc_index));
        keepers.chain(holders.into_iter().map(holder)).collect()
    }
}

fn tasks_have_phrase(tasks: usize) -> String {
    format!("{} {}", format_count(tasks as u64, "task"), if tasks == 1 { "has" } else { "have" })
}
