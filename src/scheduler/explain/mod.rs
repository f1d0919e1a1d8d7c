//! Why a task waits, from what a round has left.

mod estimate;
mod remedies;
mod shortage;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use super::{
    Claim, Decision, Shelf,
    queue::Slot,
    review::obstacle,
    round::{Bid, Hold, Round, Stage, Tenant, Verdict},
    timestamp,
};
use crate::{
    domain::{access::TaskHead, amount::counted, id::TaskId, time},
    proto::{Blocker, Explanation, Shortage, Wait},
};

/// Answers hold up the round, so a list gets no more different ones.
const MAX_BRIEFS: usize = 32;

#[derive(Debug, Clone)]
pub enum Subject {
    Known(TaskId),
    /// As if it were submitted now.
    Proposed(Claim),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Depth {
    /// Only the wait, the summary and the shortage, and only for the first few kinds of task.
    Brief,
    /// With the highest priority that the asker could give.
    Full(i32),
}

/// The explanation names no other task. Its caller adds those of `blockers` that its reader may see.
#[derive(Debug, Clone, Default)]
pub struct Answer {
    pub explanation: Explanation,
    pub blockers: Vec<(TaskHead, Blocker)>,
}

pub struct Question {
    pub subjects: Vec<Subject>,
    pub depth: Depth,
}

pub struct Explainer<'r, 'a>(pub &'r Round<'a>);

#[derive(Default)]
struct Finding<'a> {
    wait: Wait,
    summary: String,
    shortage: Option<Shortage>,
    holders: BTreeSet<usize>,
    keepers: Vec<Hold<'a>>,
}

impl Finding<'_> {
    fn of(wait: Wait, summary: impl Into<String>) -> Self {
        Self { wait, summary: summary.into(), ..Self::default() }
    }
}

impl<'a> Explainer<'_, 'a> {
    pub fn answer(&self, question: &Question) -> Vec<Option<Answer>> {
        let (subjects, depth) = (&question.subjects, question.depth);
        // Most tasks of a long list are alike. They differ only in their priority, and in the holds that bind them.
        let mut briefs = HashMap::new();
        let explain = |subject: &Subject| {
            let Subject::Known(task) = subject else { return self.explain(subject, depth) };
            match self.0.scheduler.queue.find(*task).map(|(line, slot)| self.0.bid_in(line, slot)) {
                Some(bid) if depth == Depth::Brief && self.seat_of(&bid).is_none() => {
                    let kept =
                        self.0.choices(&bid).into_iter().map(|choice| self.0.keeper_of_quota(&bid, choice).is_some());
                    let key = (
                        bid.ask.shape.id,
                        &bid.ask.demand,
                        bid.slot.priority,
                        self.0.binding(&bid),
                        Vec::from_iter(kept),
                    );
                    let has_time = briefs.len() < MAX_BRIEFS;
                    briefs
                        .entry(key)
                        .or_insert_with(|| has_time.then(|| self.explain(subject, depth)).flatten())
                        .clone()
                }
                _ => self.explain(subject, depth),
            }
        };
        subjects.iter().map(explain).collect()
    }

    fn explain(&self, subject: &Subject, depth: Depth) -> Option<Answer> {
        let (round, scheduler) = (self.0, self.0.scheduler);
        let (bid, not_before) = match subject {
            Subject::Proposed(claim) => (round.bid_of(TaskId::default(), claim), None),
            Subject::Known(task) => match scheduler.shelves.get(task) {
                Some(Shelf::Holders(..)) => return None,
                Some(Shelf::Heirs(place)) => (round.bid_of(*task, &scheduler.heirs[place].1), None),
                Some(Shelf::Delayed(time)) => (round.bid_of(*task, &scheduler.delayed[&(*time, *task)]), Some(*time)),
                None => scheduler.queue.find(*task).map(|(line, slot)| (round.bid_in(line, slot), None))?,
            },
        };
        let seat = self.seat_of(&bid);
        let finding = match (seat, not_before) {
            (Some(seat), _) => self.seated(seat),
            (None, Some(time)) => {
                let left = std::time::Duration::from_secs(time::until(time, scheduler.now).as_secs() + 1);
                Finding::of(
                    Wait::Backoff,
                    format!("It backs off for {} before its next attempt.", time::format_duration(left)),
                )
            }
            (None, None) => self.find(&bid, matches!(subject, Subject::Proposed(_))),
        };
        let Finding { wait, summary, shortage, .. } = &finding;
        let mut explanation = Explanation {
            wait: (*wait).into(),
            summary: summary.clone(),
            shortage: shortage.clone(),
            ..Explanation::default()
        };
        let Depth::Full(top_priority) = depth else { return Some(Answer { explanation, blockers: Vec::new() }) };
        if bid.slot.reserved.0 && seat.is_none() {
            explanation.summary += " It has a reservation.";
        }
        let start = match wait {
            Wait::Nothing => Some(round.now),
            Wait::Change | Wait::StoppingTasks => None,
            _ => {
                (explanation.position, explanation.queue_length) = self.position(&bid);
                self.estimate(&bid, not_before.map_or(round.now, |time| time.as_millisecond()))
            }
        };
        explanation.estimated_start_time = start.map(|start| time::to_proto(timestamp(start)));
        if seat.is_none() && not_before.is_none() {
            explanation.remedies = self.remedies(&bid, &finding, top_priority);
        }
        Some(Answer { explanation, blockers: self.blockers(&finding) })
    }

    /// The room that this round has given or promised it. Those come last among its team's.
    fn seat_of(&self, bid: &Bid) -> Option<&Tenant<'a>> {
        let tenants = self.0.teams[bid.team].tenants.iter().rev().map(|index| &self.0.tenants[*index]);
        tenants.take_while(|it| matches!(it.stage, Stage::Fresh | Stage::Coming)).find(|it| it.task == bid.task)
    }

    fn seated(&self, seat: &Tenant) -> Finding<'a> {
        if seat.stage == Stage::Fresh {
            return Finding::of(Wait::Nothing, "It is starting.");
        }
        let mut holders = self.leaving(seat.berths.iter().map(|(node, _)| *node));
        if holders.is_empty() {
            holders.extend(self.0.teams[seat.team].tenants.iter().filter(|index| self.0.tenants[**index].is_leaving()));
        }
        let summary = format!("It starts once {} stopped; that room is kept for it.", have(holders.len()));
        Finding { holders, ..Finding::of(Wait::StoppingTasks, summary) }
    }

    fn leaving(&self, nodes: impl Iterator<Item = usize>) -> BTreeSet<usize> {
        let tenants = nodes.flat_map(|node| &self.0.sites[node].tenants).map(|(index, _)| *index);
        tenants.filter(|index| self.0.tenants[*index].is_leaving()).collect()
    }

    fn find(&self, bid: &Bid, is_proposed: bool) -> Finding<'a> {
        let scheduler = self.0.scheduler;
        if let Some(cause) = obstacle(&scheduler.fleet, &scheduler.rules, bid.ask) {
            return Finding::of(Wait::Change, cause.message);
        }
        let is_restored = || self.0.decisions.contains(&Decision::Restore(bid.task));
        match self.0.judge(bid) {
            Verdict::Wait => self.shortage(bid),
            _ if !is_proposed && !is_restored() => {
                Finding::of(Wait::Turn, "There is room for it, but too many tasks ahead of it cannot start.")
            }
            Verdict::Start(_) => Finding::of(Wait::Nothing, "It would start now."),
            Verdict::Await(spot) => {
                let holders = self.leaving(spot.nodes.into_iter());
                let summary = format!("It would start once {} stopped.", have(holders.len()));
                Finding { holders, ..Finding::of(Wait::StoppingTasks, summary) }
            }
            Verdict::Evict(_, victims) => {
                let summary =
                    format!("It would evict {}, and then start.", counted(victims.len() as u64, "preemptible task"));
                Finding { holders: victims.into_iter().collect(), ..Finding::of(Wait::StoppingTasks, summary) }
            }
        }
    }

    /// The tasks that wait in its virtual cluster's lanes and go before it, line by line.
    fn ahead<'s>(
        &'s self,
        bid: &'s Bid,
    ) -> impl Iterator<Item = (&'a super::queue::Line, impl Iterator<Item = Slot> + use<'a>)> {
        let (round, queue) = (self.0, &self.0.scheduler.queue);
        let lanes = queue.lanes.iter().filter(|(key, _)| key.vc == bid.ask.demand.vc);
        lanes.flat_map(move |(key, owners)| {
            owners.iter().flat_map(move |(owner, heads)| {
                let (used, order, preemptible) = (round.used(bid.team, owner), bid.order(), key.preemptible);
                heads.values().map(move |line| {
                    let slots = queue.lines[*line].tasks.keys().copied();
                    (
                        &queue.lines[*line],
                        slots.take_while(move |slot| super::round::order(preemptible, *slot, used) < order),
                    )
                })
            })
        })
    }

    fn position(&self, bid: &Bid) -> (i64, i64) {
        let (ahead, all) =
            self.ahead(bid).fold((0, 0), |(ahead, all), (line, slots)| (ahead + slots.count(), all + line.tasks.len()));
        // Those that start in this round are still in their lines.
        let team = self.0.teams[bid.team].tenants.iter().map(|index| &self.0.tenants[*index]);
        let started = team.filter(|it| it.stage == Stage::Fresh).filter_map(|it| self.0.scheduler.queue.find(it.task));
        let started = Vec::from_iter(started.map(|(line, slot)| self.0.bid_in(line, slot).order() < bid.order()));
        let is_counted = self.0.scheduler.queue.find(bid.task).is_some();
        let position = ahead + 1 - started.iter().filter(|is_ahead| **is_ahead).count();
        (position as i64, (all + usize::from(!is_counted) - started.len()) as i64)
    }

    fn blockers(&self, finding: &Finding) -> Vec<(TaskHead, Blocker)> {
        let describe = |task: TaskId, ask: &super::Ask, team: usize| {
            let blocker = Blocker {
                task_id: task.to_string(),
                owner: ask.owner.clone(),
                virtual_cluster: self.0.teams[team].name().to_owned(),
                gpus: ask.demand.need.gpus as i64,
                preemptible: ask.demand.preemptible,
                queued: true,
                ..Blocker::default()
            };
            (TaskHead { id: task, kind: ask.kind, owner: ask.owner.clone(), vc: ask.demand.vc }, blocker)
        };
        let mut holders = Vec::from_iter(finding.holders.iter().map(|index| &self.0.tenants[*index]));
        holders.sort_by_key(|it| (it.end.is_none(), it.end, Reverse(it.need.gpus()), it.slot.place));
        let holder = |it: &Tenant| {
            let ((head, blocker), stopping) = (describe(it.task, it.ask, it.team), it.stage == Stage::Stopping);
            let latest_end_time = it.end.filter(|_| !stopping).map(|end| time::to_proto(timestamp(end)));
            (head, Blocker { queued: it.stage == Stage::Coming, stopping, latest_end_time, ..blocker })
        };
        let keepers = finding.keepers.iter().map(|hold| describe(hold.bid.task, hold.bid.ask, hold.bid.team));
        keepers.chain(holders.into_iter().map(holder)).collect()
    }
}

fn have(tasks: usize) -> String {
    format!("{} {}", counted(tasks as u64, "task"), if tasks == 1 { "has" } else { "have" })
}
