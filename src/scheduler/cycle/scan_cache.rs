//! The scan cache lets a scheduling cycle skip the queue of a virtual cluster (VC) in which nothing can start.
//!
//! A scan gives each of a VC's queued tasks its turn to start, in the order of `fair_share_order.rs`. With a thousand
//! VCs, most queues are as blocked as they were in the last cycle. So when a scan starts none of a VC's tasks, the
//! cache keeps the requests that had enough quota and lacked only room on the nodes. Later cycles scan that queue again
//! once the VC has changed, the result has expired, or the nodes have what one of those requests lacked. Each cycle
//! also drops the results of one VC, in rotation.

use std::{hash::BuildHasher, sync::Arc};

use foldhash::{HashSet, quality::FixedState};

use super::{Candidate, CapacityView, SchedulingCycle, candidate::VcTurnKey};
use crate::{
    domain::base::id::TaskId,
    scheduler::{
        Millis, SchedulingRequest,
        indexes::{GpuTypeIndex, VcIndex},
        placement::GpuTypeChoice,
        queue::QueueKey,
    },
};

/// With up to this many VCs nothing is cached, and every cycle scans every queue.
const MAX_VCS_WITHOUT_SCAN_CACHE: usize = 16;

/// A request that had enough quota, but did not fit the nodes of one GPU type.
pub struct BlockedRequest {
    /// A hash of the request's shape, run-time limit and GPU type, and of whether it may reserve or reclaim. Blocked
    /// requests with equal hashes share one check, even if they belong to different VCs.
    feasibility_hash: u64,
    gpu_type_index: Option<GpuTypeIndex>,
    request: Arc<SchedulingRequest>,
    queue_key: QueueKey,
    /// The request's place in the order between VCs. It is the largest turn key of the scan up to this request, because
    /// a scan reaches the request only after the VC's earlier turns.
    pub turn_key: VcTurnKey,
    /// Whether the request's reservation of nodes would be firm, which means that it holds back all later tasks. It is
    /// `None` if it would make no reservation.
    reservation_firmness: Option<bool>,
    /// Whether the request may preempt the tasks of VCs that are past their quotas, to get its own VC's quota back.
    may_reclaim: bool,
}

impl BlockedRequest {
    pub fn new(
        request: &Arc<SchedulingRequest>,
        queue_key: QueueKey,
        turn_key: VcTurnKey,
        gpu_type_index: Option<GpuTypeIndex>,
        reservation_firmness: Option<bool>,
        may_reclaim: bool,
    ) -> Self {
        let deciding_values =
            (request.shape.id, request.max_run_time, gpu_type_index, reservation_firmness, may_reclaim);
        Self {
            feasibility_hash: FixedState::default().hash_one(deciding_values),
            gpu_type_index,
            request: request.clone(),
            queue_key,
            turn_key,
            reservation_firmness,
            may_reclaim,
        }
    }
}

/// What a scan found in a queue where no task could start.
pub struct QueueScanResult {
    /// The requests that lacked only nodes, in the order of their turns.
    pub blocked_requests: Vec<BlockedRequest>,
    /// When the result expires: one of the VC's tasks is then old enough to be preempted, or to get a firm reservation.
    pub valid_until: Millis,
}

/// What a cycle's scan of one queue leaves in the cache.
pub struct ScanCacheUpdate {
    pub vc_index: VcIndex,
    /// Whether the scan was of the VC's preemptible tasks, and not of its tasks within quota.
    pub preemptible: bool,
    /// The result to keep, or `None` if the next cycle must scan the queue again.
    pub result: Option<QueueScanResult>,
}

/// The results of earlier cycles' scans.
#[derive(Default)]
pub struct QueueScanCache {
    /// For each VC index, the result for its tasks within quota and the result for its preemptible tasks.
    results_by_vc: Vec<[Option<QueueScanResult>; 2]>,
    /// The VC whose results `store_results` dropped last. The index advances by one with each call, and wraps around.
    last_invalidated_vc: VcIndex,
}

impl QueueScanCache {
    /// An empty cache. `vc_index_count` is the number of VCs plus one, for the index that stands for unknown VCs.
    pub fn new(vc_index_count: usize) -> Self {
        let size = if vc_index_count > MAX_VCS_WITHOUT_SCAN_CACHE + 1 { vc_index_count } else { 0 };
        Self { results_by_vc: std::iter::repeat_with(Default::default).take(size).collect(), last_invalidated_vc: 0 }
    }

    /// The cached result for a VC's preemptible tasks or for its tasks within quota, unless the result has expired.
    pub fn get(&self, vc_index: VcIndex, preemptible: bool, now: Millis) -> Option<&QueueScanResult> {
        self.results_by_vc.get(vc_index)?[usize::from(preemptible)].as_ref().filter(|result| now < result.valid_until)
    }

    pub fn invalidate_vc(&mut self, vc_index: VcIndex) {
        if let Some(results) = self.results_by_vc.get_mut(vc_index) {
            *results = [None, None];
        }
    }

    pub fn invalidate_all(&mut self) {
        *self = Self::new(self.results_by_vc.len());
    }

    /// Keeps the results of a cycle's scans. It also drops the results of one VC each time, because two things change
    /// without marking a VC as changed: the fair-share usage of its tasks' owners, and the other tasks on its nodes.
    pub fn store_results(&mut self, updates: Vec<ScanCacheUpdate>) {
        for ScanCacheUpdate { vc_index, preemptible, result } in updates {
            if let Some(results) = self.results_by_vc.get_mut(vc_index) {
                results[usize::from(preemptible)] = result;
            }
        }
        self.last_invalidated_vc = (self.last_invalidated_vc + 1) % self.results_by_vc.len().max(1);
        self.invalidate_vc(self.last_invalidated_vc);
    }
}

/// The feasibility hashes of the requests that this cycle has found to be still blocked. A request with one of these
/// hashes is not checked again in the same pass over the queues. Only a preemption could add to the available resources
/// meanwhile, and a later cycle sees what the preemption has freed.
pub type InfeasibleRequestHashes = HashSet<u64>;

impl SchedulingCycle<'_> {
    /// The turn key of the first request in a cached result that might now start, preempt or reserve nodes. The hashes
    /// of the requests before that one are added to `infeasible`.
    pub(super) fn first_feasible_turn(
        &self,
        cached: &QueueScanResult,
        vc_index: VcIndex,
        preemptible: bool,
        infeasible: &mut InfeasibleRequestHashes,
    ) -> Option<VcTurnKey> {
        for blocked in &cached.blocked_requests {
            if infeasible.contains(&blocked.feasibility_hash) {
                continue;
            }
            if self.could_unblock(blocked, vc_index, preemptible) {
                return Some(blocked.turn_key);
            }
            infeasible.insert(blocked.feasibility_hash);
        }
        None
    }

    /// Whether a blocked request might now start, preempt, or reserve nodes.
    fn could_unblock(&self, blocked: &BlockedRequest, vc_index: VcIndex, preemptible: bool) -> bool {
        let choice = GpuTypeChoice { gpu_type: "", type_index: blocked.gpu_type_index };
        let candidate = Candidate {
            task: TaskId::default(),
            request: &blocked.request,
            vc_index,
            queue_key: blocked.queue_key,
            submitted_at: 0,
            fair_share_usage: 0,
        };
        let fits = |view| {
            self.fits_without_backfill_limits(&candidate, choice, view)
                && self.find_gang_placement(&candidate, choice, view, self.blocking_reservations(&candidate)).is_some()
        };
        let could_start = fits(if preemptible { CapacityView::FreeNow } else { CapacityView::AfterPreemption });
        let could_reclaim = || {
            blocked.may_reclaim
                && !fits(CapacityView::FreeSoon)
                && fits(CapacityView::AfterReclaim)
                && !self.has_failed_to_reclaim(&candidate, choice)
        };
        let could_reserve = |is_firm| {
            self.may_add_reservation(preemptible, is_firm, blocked.gpu_type_index)
                && self.fits_without_backfill_limits(&candidate, choice, CapacityView::Unreserved)
        };
        could_start || could_reclaim() || blocked.reservation_firmness.is_some_and(could_reserve)
    }
}
