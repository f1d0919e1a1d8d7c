//! Whose turn it is: between virtual clusters, and within one.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    ops::Bound::{Excluded, Unbounded},
};

use super::{
    AdmissionStage, CandidateVerdict, SchedulingCycle,
    scan_cache::{BlockedRequest, InfeasibleRequestHashes, QueueScanResult},
};
use crate::{
    domain::base::id::TaskId,
    scheduler::{
        Millis, SchedulingDecision, SchedulingRequest, WaitingTask, duration_to_millis,
        queue::{ClassHeads, EquivalenceClass, QueueKey, SubqueueKey},
        resources::Resources,
    },
};

/// About so many lines that cannot start are looked at in a round, shared among the lanes.
const MAX_BLOCKED_CLASSES_PER_CYCLE: usize = 2048;
const BLOCKED_CLASSES_PER_SUBQUEUE_RANGE: (usize, usize) = (3, 256);

/// A waiting task.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub task: TaskId,
    pub request: &'a SchedulingRequest,
    pub vc_index: usize,
    pub queue_key: QueueKey,
    pub submitted_at: Millis,
    /// Its owner's recent use.
    pub fair_share_usage: u64,
}

/// Of a virtual cluster's next task: whether it has no reservation, and its place.
pub type VcTurnKey = (bool, i64);

/// Within a virtual cluster, smaller goes first.
pub type FairShareKey = (bool, Reverse<i32>, Reverse<bool>, u64, i64);

pub fn fair_share_key(preemptible: bool, slot: QueueKey, used: u64) -> FairShareKey {
    (preemptible, slot.priority, slot.has_reservation, used, slot.submission_order)
}

impl Candidate<'_> {
    pub fn fair_share_key(&self) -> FairShareKey {
        fair_share_key(self.request.demand.is_preemptible, self.queue_key, self.fair_share_usage)
    }

    pub fn resources(&self) -> Resources {
        self.request.demand.requested.into()
    }
}

#[derive(Default)]
struct SubqueueProgress {
    blocked_classes: usize,
    has_firm_reservation: bool,
    has_reserved_nodes: bool,
}

/// A task whose turn comes when those before it have had theirs.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ScanEntry {
    fair_share_key: FairShareKey,
    queue_key: QueueKey,
    class_index: usize,
    /// Among the front's.
    owner_index: usize,
    /// If so, its owner's next line follows it.
    is_class_head: bool,
}

/// The lanes of one virtual cluster, as far as they have been read.
struct VcQueueScan<'a> {
    subqueues: Vec<SubqueueProgress>,
    /// Each with its lane.
    heads_by_owner: Vec<(usize, &'a ClassHeads)>,
    pending_entries: BinaryHeap<Reverse<ScanEntry>>,
    /// `None` once anything has come of it.
    cacheable_result: Option<QueueScanResult>,
    /// Of those that have had theirs.
    latest_turn: VcTurnKey,
}

impl VcQueueScan<'_> {
    /// It counts as reserved while any that is still to come is, or a task that waits for other GPUs would cost that
    /// one its turn. Among borrowers only the share counts.
    fn next_turn_key(&self) -> Option<VcTurnKey> {
        let (preemptible, .., place) = self.pending_entries.peek()?.0.fair_share_key;
        Some((!preemptible && !self.pending_entries.iter().any(|next| next.0.queue_key.has_reservation.0), place))
    }
}

impl<'a> SchedulingCycle<'a> {
    pub fn owner_fair_share_usage(&self, team: usize, owner: &str) -> u64 {
        let team = &self.vc_usage[team];
        let uses = team.live_usage_by_owner.get_or_init(|| {
            let mut uses = BTreeMap::new();
            for it in team.admitted_tasks.iter().map(|index| &self.admitted_tasks[*index]) {
                *uses.entry(&*it.request.owner).or_default() += self
                    .scheduler
                    .fair_share_usage
                    .live_attempt_usage(it.request.demand.requested.gpus, self.now - it.admitted_at);
            }
            uses
        });
        (self.scheduler.fair_share_usage.ended_attempts_usage(team.vc, owner, self.now)
            + uses.get(owner).unwrap_or(&0.0)) as u64
    }

    pub fn candidate_for_task<'c>(&self, task: TaskId, claim: &'c WaitingTask) -> Candidate<'c> {
        let (team, submitted) = (self.vc_index_of(claim.request.demand.vc), claim.submitted_at.as_millisecond());
        Candidate {
            task,
            request: &claim.request,
            vc_index: team,
            queue_key: QueueKey::for_task(claim),
            submitted_at: submitted,
            fair_share_usage: self.owner_fair_share_usage(team, &claim.request.owner),
        }
    }

    pub fn candidate_in_class(&self, line: &'a EquivalenceClass, slot: QueueKey) -> Candidate<'a> {
        let ((task, submitted), team) = (line.tasks[&slot], self.vc_index_of(line.request.demand.vc));
        Candidate {
            task,
            request: &line.request,
            vc_index: team,
            queue_key: slot,
            submitted_at: submitted,
            fair_share_usage: self.owner_fair_share_usage(team, &line.request.owner),
        }
    }

    /// When it has waited long enough for others to be held back.
    fn firm_reservation_time(&self, bid: &Candidate) -> Millis {
        if bid.queue_key.has_reservation.0 {
            self.now
        } else {
            bid.submitted_at + duration_to_millis(self.scheduler.settings.reserve_after)
        }
    }

    fn start_queue_scan(&self, team: usize, preemptible: bool) -> VcQueueScan<'a> {
        let mut front = VcQueueScan {
            subqueues: Vec::new(),
            heads_by_owner: Vec::new(),
            pending_entries: BinaryHeap::new(),
            cacheable_result: None,
            latest_turn: VcTurnKey::default(),
        };
        let (vc, is_open) = (self.vc_usage[team].vc, self.vc_usage[team].active_quota().is_some());
        let lanes = self.scheduler.queue.subqueues.range(SubqueueKey { vc, preemptible, gpu_type: None }..);
        for (_, owners) in lanes.take_while(|(key, _)| is_open && (key.vc, key.preemptible) == (vc, preemptible)) {
            for (owner, heads) in owners {
                let (used, owner) = (self.owner_fair_share_usage(team, owner), front.heads_by_owner.len());
                let next = |(&slot, &line)| {
                    Reverse(ScanEntry {
                        fair_share_key: fair_share_key(preemptible, slot, used),
                        queue_key: slot,
                        class_index: line,
                        owner_index: owner,
                        is_class_head: true,
                    })
                };
                front.pending_entries.extend(heads.first_key_value().map(next));
                front.heads_by_owner.push((front.subqueues.len(), heads));
            }
            front.subqueues.push(SubqueueProgress::default());
        }
        let own = self.vc_usage[team].admitted_tasks.iter().map(|index| &self.admitted_tasks[*index]);
        let ripening = own.filter(|it| it.preemptible && it.evictable_at > self.now).map(|it| it.evictable_at);
        front.cacheable_result =
            Some(QueueScanResult { blocked_requests: Vec::new(), valid_until: ripening.min().unwrap_or(Millis::MAX) });
        front
    }

    /// Between virtual clusters, smaller goes first. No priority is part of it.
    fn vc_fair_share_precedence(
        &self,
        team: usize,
        turn: VcTurnKey,
        preemptible: bool,
    ) -> Reverse<(impl Ord + use<>, VcTurnKey, usize)> {
        let it = &self.vc_usage[team];
        let share = if preemptible { it.fair_share_ratio() } else { (turn.0.into(), (!it.has_gpu_quota()).into()) };
        Reverse((share, turn, team))
    }

    /// Serves the preemptible tasks, or the others.
    pub(super) fn schedule_queues(&mut self, preemptible: bool) {
        let looks = (MAX_BLOCKED_CLASSES_PER_CYCLE / self.scheduler.queue.subqueues.len().max(1))
            .clamp(BLOCKED_CLASSES_PER_SUBQUEUE_RANGE.0, BLOCKED_CLASSES_PER_SUBQUEUE_RANGE.1);
        let (scheduler, now) = (self.scheduler, self.now);
        let (mut fronts, mut turns, mut hopeless) =
            (BTreeMap::new(), BinaryHeap::new(), InfeasibleRequestHashes::default());
        for team in 0..self.vc_usage.len() {
            let turn = match scheduler.scan_cache.get(team, preemptible, now) {
                Some(look) => {
                    self.next_reservation_at = self.next_reservation_at.min(look.valid_until);
                    look.blocked_requests.first().map(|want| want.turn_key)
                }
                None => fronts.entry(team).or_insert(self.start_queue_scan(team, preemptible)).next_turn_key(),
            };
            turns.extend(turn.map(|turn| self.vc_fair_share_precedence(team, turn, preemptible)));
        }
        while let Some(Reverse((_, turn, team))) = turns.pop() {
            let kept = scheduler.scan_cache.get(team, preemptible, now).filter(|_| !fronts.contains_key(&team));
            let next = match kept.map(|look| self.first_feasible_turn(look, team, preemptible, &mut hopeless)) {
                Some(later) if later.is_none_or(|later| later > turn) => later,
                _ => {
                    let front = fronts.entry(team).or_insert_with(|| self.start_queue_scan(team, preemptible));
                    self.schedule_next_candidate(front, looks);
                    front.next_turn_key()
                }
            };
            turns.extend(next.map(|turn| self.vc_fair_share_precedence(team, turn, preemptible)));
        }
        self.scan_results.extend(fronts.into_iter().map(|(team, front)| (team, preemptible, front.cacheable_result)));
    }

    fn schedule_next_candidate(&mut self, front: &mut VcQueueScan<'a>, looks: usize) {
        front.latest_turn = front.latest_turn.max(front.next_turn_key().unwrap_or_default());
        let Some(Reverse(next)) = front.pending_entries.pop() else { return };
        let ((lane, heads), line) =
            (front.heads_by_owner[next.owner_index], &self.scheduler.queue.classes[next.class_index]);
        let bid = self.candidate_in_class(line, next.queue_key);
        // Its owner has been given GPUs since it was read.
        if bid.fair_share_key() != next.fair_share_key {
            return front.pending_entries.push(Reverse(ScanEntry { fair_share_key: bid.fair_share_key(), ..next }));
        }
        let (after, owner) = ((Excluded(next.queue_key), Unbounded), next.owner_index);
        let follower = |slot, line, is_head| {
            Reverse(ScanEntry {
                fair_share_key: Candidate { queue_key: slot, ..bid }.fair_share_key(),
                queue_key: slot,
                class_index: line,
                owner_index: owner,
                is_class_head: is_head,
            })
        };
        if self.try_to_start(&bid) {
            front.cacheable_result = None;
            front
                .pending_entries
                .extend(line.tasks.range(after).next().map(|(slot, _)| follower(*slot, next.class_index, false)));
        } else {
            self.handle_blocked_candidate(
                &bid,
                line,
                front.latest_turn,
                &mut front.subqueues[lane],
                &mut front.cacheable_result,
            );
        }
        if front.subqueues[lane].blocked_classes >= looks {
            front.pending_entries.retain(|next| front.heads_by_owner[next.0.owner_index].0 != lane);
        } else if next.is_class_head {
            front.pending_entries.extend(heads.range(after).next().map(|(slot, line)| follower(*slot, *line, true)));
        }
    }

    /// Returns whether it has its room, now or soon.
    fn try_to_start(&mut self, bid: &Candidate<'a>) -> bool {
        match self.evaluate_candidate(bid) {
            CandidateVerdict::Start(spot) => {
                self.allocate_to_candidate(bid, &spot, AdmissionStage::JustAdmitted);
                self.decisions
                    .push(SchedulingDecision::Admit(bid.task, self.node_index.placement_to_assignment(&spot)));
            }
            CandidateVerdict::AwaitRelease(spot) => {
                self.allocate_to_candidate(bid, &spot, AdmissionStage::AwaitingResources)
            }
            CandidateVerdict::Preempt(spot, victims) => self.preempt_victims(bid, &spot, &victims),
            CandidateVerdict::Wait => return false,
        }
        true
    }

    fn handle_blocked_candidate(
        &mut self,
        bid: &Candidate<'a>,
        line: &EquivalenceClass,
        turn: VcTurnKey,
        lane: &mut SubqueueProgress,
        look: &mut Option<QueueScanResult>,
    ) {
        let (due_time, is_head, preemptible) =
            (self.firm_reservation_time(bid), lane.blocked_classes == 0, bid.request.demand.is_preemptible);
        let is_due = due_time <= self.now;
        let is_firm = is_due && !lane.has_firm_reservation;
        // A quota is kept from borrowers from the first moment.
        let reserves = (is_firm || !(preemptible || lane.has_reserved_nodes)).then_some(is_firm);
        self.next_reservation_at = if is_due || lane.has_firm_reservation {
            self.next_reservation_at
        } else {
            self.next_reservation_at.min(due_time)
        };
        if let Some(QueueScanResult { blocked_requests: wants, valid_until: until, .. }) = look {
            *until = if is_due || lane.has_firm_reservation { *until } else { due_time.min(*until) };
            for choice in self.gpu_choices(bid).into_iter().filter(|choice| self.is_allowed_by_quota(bid, *choice)) {
                wants.push(BlockedRequest::new(
                    &line.request,
                    bid.queue_key,
                    turn,
                    choice.type_index,
                    reserves,
                    preemptible && self.may_reclaim(bid, choice),
                ));
            }
        }
        let holds = self.node_reservations.len();
        if let Some(keeps_gpus_idle) = reserves.and_then(|is_firm| self.reserve_quota_and_nodes(bid, is_firm)) {
            (lane.has_firm_reservation, lane.has_reserved_nodes) =
                (lane.has_firm_reservation || is_firm, lane.has_reserved_nodes || self.node_reservations.len() > holds);
            if is_head && keeps_gpus_idle && !bid.queue_key.has_reservation.0 {
                self.decisions.push(SchedulingDecision::Reserve(bid.task));
                *look = None;
            }
        }
        lane.blocked_classes += 1;
    }
}
