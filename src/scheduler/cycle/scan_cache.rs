//! What a look at a virtual cluster's queue found, if none of its tasks could start. With many virtual clusters, later
//! rounds look again only once it has changed, or once the nodes have what one of those tasks lacked.

use std::{hash::BuildHasher, sync::Arc};

use foldhash::{HashSet, quality::FixedState};

use super::{Candidate, CapacityView, SchedulingCycle, fair_share_order::VcTurnKey};
use crate::{
    domain::base::id::TaskId,
    scheduler::{Millis, SchedulingRequest, placement::GpuTypeChoice, queue::QueueKey},
};

/// Up to so many virtual clusters, every round looks at all.
const MAX_VCS_WITHOUT_SCAN_CACHE: usize = 16;

/// A task that had its quota, and lacked nodes of one type.
pub struct BlockedRequest {
    /// A hash of all that decides it, in a team that has no hold.
    feasibility_hash: u64,
    gpu_type_index: Option<usize>,
    request: Arc<SchedulingRequest>,
    queue_key: QueueKey,
    /// The latest of those up to it: it is reached only after them.
    pub turn_key: VcTurnKey,
    /// If it would take a hold on nodes: whether a firm one.
    reservation_firmness: Option<bool>,
    /// Whether it could take back its quota from borrowers.
    may_reclaim: bool,
}

impl BlockedRequest {
    pub fn new(
        ask: &Arc<SchedulingRequest>,
        slot: QueueKey,
        turn: VcTurnKey,
        kind: Option<usize>,
        reserves: Option<bool>,
        reclaims: bool,
    ) -> Self {
        let key = FixedState::default().hash_one((ask.shape.id, ask.max_run_time, kind, reserves, reclaims));
        Self {
            feasibility_hash: key,
            gpu_type_index: kind,
            request: ask.clone(),
            queue_key: slot,
            turn_key: turn,
            reservation_firmness: reserves,
            may_reclaim: reclaims,
        }
    }
}

pub struct QueueScanResult {
    /// In the order of their turns.
    pub blocked_requests: Vec<BlockedRequest>,
    /// When time alone changes what it may do.
    pub valid_until: Millis,
}

/// By team, for its other tasks and for its preemptible ones.
#[derive(Default)]
pub struct QueueScanCache {
    results_by_vc: Vec<[Option<QueueScanResult>; 2]>,
    next_vc_to_rescan: usize,
}

impl QueueScanCache {
    pub fn new(teams: usize) -> Self {
        let kept = std::iter::repeat_with(Default::default).take(if teams > MAX_VCS_WITHOUT_SCAN_CACHE + 1 {
            teams
        } else {
            0
        });
        Self { results_by_vc: kept.collect(), next_vc_to_rescan: 0 }
    }

    pub fn get(&self, team: usize, preemptible: bool, now: Millis) -> Option<&QueueScanResult> {
        self.results_by_vc.get(team)?[usize::from(preemptible)].as_ref().filter(|look| now < look.valid_until)
    }

    pub fn invalidate_vc(&mut self, team: usize) {
        self.results_by_vc.get_mut(team).into_iter().for_each(|looks| *looks = Default::default());
    }

    pub fn invalidate_all(&mut self) {
        *self = Self::new(self.results_by_vc.len());
    }

    /// One team is forgotten each time, since its owners' recent use and its neighbours on the nodes drift.
    pub fn store_results(&mut self, found: Vec<(usize, bool, Option<QueueScanResult>)>) {
        for (team, preemptible, look) in found {
            if let Some(looks) = self.results_by_vc.get_mut(team) {
                looks[usize::from(preemptible)] = look;
            }
        }
        self.next_vc_to_rescan = (self.next_vc_to_rescan + 1) % self.results_by_vc.len().max(1);
        self.invalidate_vc(self.next_vc_to_rescan);
    }
}

/// The keys of wants that cannot be met. Room only shrinks in a round.
pub type InfeasibleRequestHashes = HashSet<u64>;

impl SchedulingCycle<'_> {
    /// That of the first want that could be met as things stand.
    pub(super) fn first_feasible_turn(
        &self,
        look: &QueueScanResult,
        team: usize,
        preemptible: bool,
        hopeless: &mut InfeasibleRequestHashes,
    ) -> Option<VcTurnKey> {
        let mut is_hopeful = |want: &BlockedRequest| {
            !hopeless.contains(&want.feasibility_hash)
                && (self.could_unblock(want, team, preemptible) || !hopeless.insert(want.feasibility_hash))
        };
        look.blocked_requests.iter().find(|want| is_hopeful(want)).map(|want| want.turn_key)
    }

    fn could_unblock(&self, want: &BlockedRequest, team: usize, preemptible: bool) -> bool {
        let choice = GpuTypeChoice { gpu_type: "", type_index: want.gpu_type_index };
        let bid = Candidate {
            task: TaskId::default(),
            request: &want.request,
            vc_index: team,
            queue_key: want.queue_key,
            submitted_at: 0,
            fair_share_usage: 0,
        };
        let has = |view| {
            self.fits_ignoring_reservations(&bid, choice, view)
                && self.find_gang_placement(&bid, choice, view, self.blocking_reservations(&bid)).is_some()
        };
        has(if preemptible { CapacityView::FreeNow } else { CapacityView::AfterPreemption })
            || (want.may_reclaim
                && !has(CapacityView::FreeSoon)
                && has(CapacityView::AfterReclaim)
                && !self.has_failed_to_reclaim(&bid, choice))
            || want.reservation_firmness.is_some_and(|is_firm| {
                self.may_add_reservation(preemptible, is_firm, want.gpu_type_index)
                    && self.fits_ignoring_reservations(&bid, choice, CapacityView::Unreserved)
            })
    }
}
