//! This module decides which waiting task goes first, and gives each task its turn in the scheduling cycle.
//!
//! Inside one virtual cluster (VC), the order is: higher priority, then a task with a reservation, then the owner with
//! less recent GPU usage (fair share), then the older task. Between VCs, priority does not count. Among tasks within
//! quota, the VCs that have a reservation go first, then the VCs that have a GPU quota, and the older task breaks a
//! tie. Among preemptible tasks, the VC that holds the smallest fraction of its quota goes first.
//!
//! The order changes during a cycle, because each admission adds to the usage of its owner and its VC. For example, Ana
//! and then Ben each queue three equal jobs, and neither has used a GPU before. Ana's first job starts because it is
//! the oldest. That raises her usage, so Ben's first job is next, and they go on taking turns.
//!
//! The queue is therefore never sorted. One heap picks the next VC, and a heap for each VC picks that VC's next task.
//! Going through one VC's tasks in this way is called a scan. Tasks with equal requests form an equivalence class. If
//! the first task of a class cannot start, the rest of the class is skipped.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    ops::Bound::{Excluded, Unbounded},
};

use super::{
    AdmissionStage, CandidateVerdict, SchedulingCycle,
    candidate::{Candidate, FairShareKey, VcTurnKey, fair_share_key},
    scan_cache::{BlockedRequest, InfeasibleRequestHashes, QueueScanResult, ScanCacheUpdate},
};
use crate::{
    domain::base::id::TaskId,
    scheduler::{
        Millis, SchedulingDecision, WaitingTask, duration_to_millis,
        indexes::{ClassIndex, VcIndex},
        queue::{ClassHeads, EquivalenceClass, QueueKey, SubqueueKey},
    },
};

/// About how many classes that cannot start are tried in one cycle. The subqueues (see `SubqueueProgress`) share this
/// budget.
const MAX_BLOCKED_CLASSES_PER_CYCLE: usize = 2048;
/// The smallest and the largest share of `MAX_BLOCKED_CLASSES_PER_CYCLE` that one subqueue gets.
const BLOCKED_CLASSES_PER_SUBQUEUE_RANGE: (usize, usize) = (3, 256);

/// How many classes of one subqueue could not start in this cycle, and which reservations they have made. A subqueue
/// has one VC's preemptible tasks, or its tasks within quota, that ask for the same GPU type.
#[derive(Default)]
struct SubqueueProgress {
    blocked_classes: usize,
    has_firm_reservation: bool,
    has_reserved_nodes: bool,
}

/// A task that is next in line for its owner or its class. Entries sort by `fair_share_key`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ScanEntry {
    fair_share_key: FairShareKey,
    queue_key: QueueKey,
    class_index: ClassIndex,
    /// An index into `VcQueueScan::heads_by_owner`.
    owner_index: usize,
    /// Whether the task is the first of its class. If so, its owner's next class enters the scan after its turn.
    is_class_head: bool,
}

/// The progress of a cycle through one VC's tasks within quota, or through its preemptible tasks.
struct VcQueueScan<'a> {
    subqueues: Vec<SubqueueProgress>,
    /// For each owner in each subqueue, the subqueue's index in `subqueues` and the owner's classes there.
    heads_by_owner: Vec<(usize, &'a ClassHeads)>,
    pending_entries: BinaryHeap<Reverse<ScanEntry>>,
    /// What the scan cache may keep of this scan. It becomes `None` once the scan gives a task resources, or stores a
    /// reservation with a task.
    cacheable_result: Option<QueueScanResult>,
    /// The largest turn key that the scan has had so far.
    largest_turn_key: VcTurnKey,
}

impl VcQueueScan<'_> {
    /// The key of the VC's next turn, or `None` if the scan is finished.
    ///
    /// The VC counts as having a reservation while any pending entry has one. Otherwise the task with the reservation
    /// would lose its early turn whenever another task of the VC is ahead of it, even one that waits for another GPU
    /// type. Reservations do not count among preemptible tasks, where the fair-share ratio decides.
    fn next_turn_key(&self) -> Option<VcTurnKey> {
        let Reverse(next) = self.pending_entries.peek()?;
        let (preemptible, .., submission_order) = next.fair_share_key;
        let has_reservation = || self.pending_entries.iter().any(|Reverse(entry)| entry.queue_key.has_reservation.0);
        Some((!preemptible && !has_reservation(), submission_order))
    }
}

impl<'a> SchedulingCycle<'a> {
    /// Gives the queued tasks of all VCs their turns, in order. It takes only the preemptible tasks if `preemptible` is
    /// true, and otherwise only the tasks within quota.
    pub(super) fn schedule_queues(&mut self, preemptible: bool) {
        let scheduler = self.scheduler;
        let (min_share, max_share) = BLOCKED_CLASSES_PER_SUBQUEUE_RANGE;
        let max_blocked_classes =
            (MAX_BLOCKED_CLASSES_PER_CYCLE / scheduler.queue.subqueues.len().max(1)).clamp(min_share, max_share);

        let mut scans = BTreeMap::new();
        let mut vc_turns = BinaryHeap::new();
        for vc_index in 0..self.vc_usage.len() {
            let first_turn = match scheduler.scan_cache.get(vc_index, preemptible, self.now) {
                Some(cached) => {
                    self.next_rescan_at = self.next_rescan_at.min(cached.valid_until);
                    cached.blocked_requests.first().map(|blocked| blocked.turn_key)
                }
                None => scans.entry(vc_index).or_insert(self.start_queue_scan(vc_index, preemptible)).next_turn_key(),
            };
            vc_turns.extend(first_turn.map(|turn| self.vc_fair_share_precedence(vc_index, turn, preemptible)));
        }

        let mut infeasible = InfeasibleRequestHashes::default();
        while let Some(Reverse((_, turn, vc_index))) = vc_turns.pop() {
            // A VC with a cached result is scanned only if one of its blocked requests might now succeed, and only when
            // that request's turn comes.
            let cached =
                scheduler.scan_cache.get(vc_index, preemptible, self.now).filter(|_| !scans.contains_key(&vc_index));
            let cached_feasible_turn =
                cached.map(|cached| self.first_feasible_turn(cached, vc_index, preemptible, &mut infeasible));
            let next_turn = match cached_feasible_turn {
                // Every cached request is still blocked, so the VC gets no more turns.
                Some(None) => None,
                // A cached request might succeed, but its turn comes later.
                Some(Some(feasible_turn)) if feasible_turn > turn => Some(feasible_turn),
                _ => {
                    let scan = scans.entry(vc_index).or_insert_with(|| self.start_queue_scan(vc_index, preemptible));
                    self.schedule_next_candidate(scan, max_blocked_classes);
                    scan.next_turn_key()
                }
            };
            vc_turns.extend(next_turn.map(|turn| self.vc_fair_share_precedence(vc_index, turn, preemptible)));
        }

        for (vc_index, scan) in scans {
            self.scan_cache_updates.push(ScanCacheUpdate { vc_index, preemptible, result: scan.cacheable_result });
        }
    }

    /// A VC's entry in the heap that picks the next VC. No task's priority is part of it.
    fn vc_fair_share_precedence(
        &self,
        vc_index: VcIndex,
        turn: VcTurnKey,
        preemptible: bool,
    ) -> Reverse<(impl Ord + use<>, VcTurnKey, VcIndex)> {
        let vc = &self.vc_usage[vc_index];
        let (lacks_reservation, _) = turn;
        let precedence = if preemptible {
            vc.fair_share_ratio()
        } else {
            (i64::from(lacks_reservation), i64::from(!vc.has_gpu_quota()))
        };
        Reverse((precedence, turn, vc_index))
    }

    /// Begins a scan with the first task of each owner in each subqueue. The scan of a drained VC is empty.
    fn start_queue_scan(&self, vc_index: VcIndex, preemptible: bool) -> VcQueueScan<'a> {
        let mut scan = VcQueueScan {
            subqueues: Vec::new(),
            heads_by_owner: Vec::new(),
            pending_entries: BinaryHeap::new(),
            cacheable_result: None,
            largest_turn_key: VcTurnKey::default(),
        };
        let vc = self.vc_usage[vc_index].vc;
        let is_active = self.vc_usage[vc_index].active_quota().is_some();
        let subqueues = self.scheduler.queue.subqueues.range(SubqueueKey { vc, preemptible, gpu_type: None }..);
        for (_, owners) in subqueues.take_while(|(key, _)| is_active && key.vc == vc && key.preemptible == preemptible)
        {
            for (owner, heads) in owners {
                let owner_usage = self.owner_fair_share_usage(vc_index, owner);
                if let Some((&queue_key, &class_index)) = heads.first_key_value() {
                    scan.pending_entries.push(Reverse(ScanEntry {
                        fair_share_key: fair_share_key(preemptible, queue_key, owner_usage),
                        queue_key,
                        class_index,
                        owner_index: scan.heads_by_owner.len(),
                        is_class_head: true,
                    }));
                }
                scan.heads_by_owner.push((scan.subqueues.len(), heads));
            }
            scan.subqueues.push(SubqueueProgress::default());
        }

        // The result expires when one of the VC's tasks becomes old enough to be preempted.
        let usage = &self.vc_usage[vc_index];
        let new_tasks = usage.new_tasks.iter().map(|index| &self.admitted_tasks[*index]);
        let new_times = new_tasks.filter(|task| task.preemptible).map(|task| task.preemptible_at);
        let first_live_time = usage.live.young_tasks.first().map(|(preemptible_at, _)| *preemptible_at);
        let valid_until = new_times.chain(first_live_time).filter(|time| *time > self.now).min().unwrap_or(Millis::MAX);
        scan.cacheable_result = Some(QueueScanResult { blocked_requests: Vec::new(), valid_until });
        scan
    }

    /// Gives the scan's next task its turn, and then adds to the scan the tasks that are next in line after that task.
    /// A subqueue leaves the scan once `max_blocked_classes` of its classes could not start.
    fn schedule_next_candidate(&mut self, scan: &mut VcQueueScan<'a>, max_blocked_classes: usize) {
        scan.largest_turn_key = scan.largest_turn_key.max(scan.next_turn_key().unwrap_or_default());
        let Some(Reverse(entry)) = scan.pending_entries.pop() else { return };
        let (subqueue_index, heads) = scan.heads_by_owner[entry.owner_index];
        let class = &self.scheduler.queue.classes[entry.class_index];
        let candidate = self.candidate_in_class(class, entry.queue_key);
        // If the owner has been given GPUs since the entry was made, another owner's task may now go first.
        if candidate.fair_share_key() != entry.fair_share_key {
            scan.pending_entries.push(Reverse(ScanEntry { fair_share_key: candidate.fair_share_key(), ..entry }));
            return;
        }

        let later_keys = (Excluded(entry.queue_key), Unbounded);
        let entry_of_same_owner = |queue_key, class_index, is_class_head| {
            Reverse(ScanEntry {
                fair_share_key: Candidate { queue_key, ..candidate }.fair_share_key(),
                queue_key,
                class_index,
                owner_index: entry.owner_index,
                is_class_head,
            })
        };
        if self.try_to_start(&candidate) {
            scan.cacheable_result = None;
            if let Some((next_key, _)) = class.tasks.range(later_keys).next() {
                scan.pending_entries.push(entry_of_same_owner(*next_key, entry.class_index, false));
            }
        } else {
            self.handle_blocked_candidate(
                &candidate,
                class,
                scan.largest_turn_key,
                &mut scan.subqueues[subqueue_index],
                &mut scan.cacheable_result,
            );
        }

        if scan.subqueues[subqueue_index].blocked_classes >= max_blocked_classes {
            scan.pending_entries.retain(|Reverse(other)| scan.heads_by_owner[other.owner_index].0 != subqueue_index);
        } else if entry.is_class_head
            && let Some((next_key, next_class)) = heads.range(later_keys).next()
        {
            scan.pending_entries.push(entry_of_same_owner(*next_key, *next_class, true));
        }
    }

    /// Admits the candidate, or promises it the resources of tasks that are stopping or that it preempts. Returns false
    /// if neither is possible.
    fn try_to_start(&mut self, candidate: &Candidate<'a>) -> bool {
        match self.evaluate_candidate(candidate) {
            CandidateVerdict::Start(placement) => self.admit(candidate, &placement),
            CandidateVerdict::AwaitRelease(placement) => {
                self.allocate_to_candidate(candidate, &placement, AdmissionStage::AwaitingResources)
            }
            CandidateVerdict::Preempt(placement, victims) => self.preempt_victims(candidate, &placement, &victims),
            CandidateVerdict::Wait => return false,
        }
        true
    }

    /// Handles a candidate that cannot start: makes a reservation if the candidate is entitled to one, and notes for
    /// the scan cache what the candidate lacked. Each subqueue gets at most one firm reservation, which holds back all
    /// later tasks.
    fn handle_blocked_candidate(
        &mut self,
        candidate: &Candidate<'a>,
        class: &EquivalenceClass,
        turn: VcTurnKey,
        subqueue: &mut SubqueueProgress,
        cacheable_result: &mut Option<QueueScanResult>,
    ) {
        let preemptible = candidate.request.demand.is_preemptible;
        let firm_at = self.firm_reservation_time(candidate);
        let is_firm = firm_at <= self.now && !subqueue.has_firm_reservation;
        // A task within quota reserves nodes against preemptible tasks at once, without waiting for `reserve_after`.
        let should_reserve = is_firm || (!preemptible && !subqueue.has_reserved_nodes);

        let becomes_firm_later = firm_at > self.now && !subqueue.has_firm_reservation;
        if becomes_firm_later {
            self.next_rescan_at = self.next_rescan_at.min(firm_at);
        }
        if let Some(result) = cacheable_result {
            if becomes_firm_later {
                result.valid_until = result.valid_until.min(firm_at);
            }
            let choices = self.gpu_choices(candidate).into_iter();
            for choice in choices.filter(|choice| self.is_allowed_by_quota(candidate, *choice)) {
                result.blocked_requests.push(BlockedRequest::new(
                    &class.request,
                    candidate.queue_key,
                    turn,
                    choice.type_index,
                    should_reserve.then_some(is_firm),
                    preemptible && self.may_reclaim(candidate, choice),
                ));
            }
        }

        let earlier_node_reservations = self.node_reservations.len();
        if should_reserve && let Some(leaves_gpus_idle) = self.reserve_quota_and_nodes(candidate, is_firm) {
            subqueue.has_firm_reservation |= is_firm;
            subqueue.has_reserved_nodes |= self.node_reservations.len() > earlier_node_reservations;
            // The reservation is stored with the task only if the task is first in line, and GPUs stand idle for it.
            let is_first_blocked = subqueue.blocked_classes == 0;
            if is_first_blocked && leaves_gpus_idle && !candidate.queue_key.has_reservation.0 {
                self.decisions.push(SchedulingDecision::Reserve(candidate.task));
                *cacheable_result = None;
            }
        }
        subqueue.blocked_classes += 1;
    }

    /// When the candidate has waited long enough for a firm reservation, which holds back all tasks behind it.
    fn firm_reservation_time(&self, candidate: &Candidate) -> Millis {
        if candidate.queue_key.has_reservation.0 {
            self.now
        } else {
            candidate.submitted_at + duration_to_millis(self.scheduler.settings.reserve_after)
        }
    }

    /// An owner's recent GPU usage in one VC, from ended attempts and from admitted tasks.
    pub fn owner_fair_share_usage(&self, vc_index: VcIndex, owner: &str) -> u64 {
        let vc = &self.vc_usage[vc_index];
        let fair_share = &self.scheduler.fair_share_usage;
        let mut live_attempts = vc.live.usage_by_owner.get(owner).copied().unwrap_or_default();
        live_attempts += vc.new_usage_by_owner.get(owner).copied().unwrap_or_default();
        let live_usage = fair_share.usage_from_sums(live_attempts, self.now);
        (fair_share.ended_attempts_usage(vc.vc, owner, self.now) + live_usage).round() as u64
    }

    /// The candidate for a waiting task that is not in the queue.
    pub fn candidate_for_task<'c>(&self, task: TaskId, waiting: &'c WaitingTask) -> Candidate<'c> {
        let vc_index = self.vc_index_of(waiting.request.demand.vc);
        Candidate {
            task,
            request: &waiting.request,
            vc_index,
            queue_key: QueueKey::for_task(waiting),
            submitted_at: waiting.submitted_at.as_millisecond(),
            fair_share_usage: self.owner_fair_share_usage(vc_index, &waiting.request.owner),
        }
    }

    /// The candidate for the queued task that has `queue_key` in `class`.
    pub fn candidate_in_class(&self, class: &'a EquivalenceClass, queue_key: QueueKey) -> Candidate<'a> {
        let (task, submitted_at) = class.tasks[&queue_key];
        let vc_index = self.vc_index_of(class.request.demand.vc);
        Candidate {
            task,
            request: &class.request,
            vc_index,
            queue_key,
            submitted_at,
            fair_share_usage: self.owner_fair_share_usage(vc_index, &class.request.owner),
        }
    }
}
