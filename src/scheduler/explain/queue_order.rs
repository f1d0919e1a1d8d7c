//! Lists the front of one virtual cluster's queue, in the order in which the scheduler considers the tasks.

use std::collections::{BTreeMap, HashSet};

use super::{ExplainAnswer, WaitExplainer};
use crate::{
    domain::{base::id::VcId, tenancy::access::TaskIdentity},
    proto::{Blocker, Explanation},
    scheduler::cycle::{AdmissionStage, Candidate},
};

/// How many tasks count as the front of a queue.
const FRONT_LENGTH: usize = 1000;

impl WaitExplainer<'_, '_> {
    /// Returns an answer whose blockers are the first tasks of the queue, and whose explanation has the queue's length.
    pub(super) fn describe_queue(&self, vc: VcId) -> ExplainAnswer {
        let cycle = self.0;
        let queue = &cycle.scheduler.queue;
        // The tasks that this cycle has admitted are still in the queue, but no longer count.
        let admitted = cycle.admitted_tasks_of(cycle.vc_index_of(vc));
        let just_admitted =
            admitted.filter(|task| task.stage == AdmissionStage::JustAdmitted && task.request.demand.vc == vc);
        let just_admitted = HashSet::<_>::from_iter(
            just_admitted.map(|task| task.task).filter(|task| queue.find_task(*task).is_some()),
        );

        let subqueues = queue.subqueues.iter().filter(|(key, _)| key.vc == vc);
        let class_indexes = subqueues.flat_map(|(_, owners)| owners.values()).flat_map(|heads| heads.values());
        let mut front = BTreeMap::new();
        let mut length = 0;
        for class in class_indexes.map(|index| &queue.classes[*index]) {
            length += class.tasks.len();
            let candidates = class.tasks.keys().map(|key| cycle.candidate_in_class(class, *key));
            for candidate in candidates.filter(|candidate| !just_admitted.contains(&candidate.task)) {
                let key = candidate.fair_share_key();
                front.insert(key, candidate);
                // A class is sorted, so once one of its tasks falls outside the front, its later tasks do too.
                if front.len() > FRONT_LENGTH && front.pop_last().is_some_and(|(last_key, _)| last_key == key) {
                    break;
                }
            }
        }

        let describe = |Candidate { task, request, .. }: Candidate| {
            let identity = TaskIdentity { id: task, kind: request.kind, owner: request.owner.clone(), vc };
            (identity, Blocker { task_id: task.to_string(), queued: true, ..Blocker::default() })
        };
        ExplainAnswer {
            explanation: Explanation { queue_length: (length - just_admitted.len()) as i64, ..Explanation::default() },
            blockers: front.into_values().map(describe).collect(),
        }
    }
}
