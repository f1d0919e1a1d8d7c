//! A sweep's `max_parallel`. The scheduler is shown only as many of a sweep's waiting jobs as may start, so the others
//! hold up nobody.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Claim, Rank, Standing};
use crate::domain::id::TaskId;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cap {
    pub sweep: TaskId,
    pub most: usize,
}

/// Every one of `shown` ranks before every one of `held`.
#[derive(Default)]
struct Sweep {
    live: HashSet<TaskId>,
    shown: BTreeMap<Rank, (TaskId, Claim)>,
    held: BTreeMap<Rank, (TaskId, Claim)>,
}

#[derive(Default)]
pub struct Sweeps {
    sweeps: HashMap<TaskId, Sweep>,
    /// With the rank of one that waits.
    members: HashMap<TaskId, (Cap, Option<Rank>)>,
}

impl Sweeps {
    /// Returns what to tell the scheduler, in order. A task that is gone needs no `cap`.
    pub fn set(&mut self, task: TaskId, cap: Option<Cap>, standing: Standing) -> Vec<(TaskId, Standing)> {
        let earlier = self.members.remove(&task);
        let Some(cap) = cap.or(earlier.map(|(cap, _)| cap)) else { return vec![(task, standing)] };
        let (sweep, mut news) = (self.sweeps.entry(cap.sweep).or_default(), Vec::new());
        sweep.live.remove(&task);
        if let Some((_, Some(rank))) = earlier {
            sweep.shown.remove(&rank).or_else(|| sweep.held.remove(&rank));
        }
        match standing {
            Standing::Waits(claim) => {
                self.members.insert(task, (cap, Some(claim.rank)));
                if sweep.held.first_key_value().is_some_and(|(first, _)| *first < claim.rank) {
                    news.push((task, Standing::Absent));
                    sweep.held.insert(claim.rank, (task, claim));
                } else {
                    news.push((task, Standing::Waits(claim.clone())));
                    sweep.shown.insert(claim.rank, (task, claim));
                }
            }
            Standing::Holds(_) => {
                self.members.insert(task, (cap, None));
                sweep.live.insert(task);
                news.push((task, standing));
            }
            Standing::Absent => news.push((task, standing)),
        }
        let room = cap.most.saturating_sub(sweep.live.len());
        while sweep.shown.len() > room
            && let Some((rank, waiting)) = sweep.shown.pop_last()
        {
            news.push((waiting.0, Standing::Absent));
            sweep.held.insert(rank, waiting);
        }
        while sweep.shown.len() < room
            && let Some((rank, waiting)) = sweep.held.pop_first()
        {
            news.push((waiting.0, Standing::Waits(waiting.1.clone())));
            sweep.shown.insert(rank, waiting);
        }
        if sweep.live.is_empty() && sweep.shown.is_empty() {
            self.sweeps.remove(&cap.sweep);
        }
        news
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_scheduler_sees_every_live_job_and_just_the_best_that_may_join_them(
            most in 1..4usize,
            changes in prop::collection::vec((0..8i64, 0..4u8, 0..3i32), 1..60),
        ) {
            let (mut sweeps, mut truth, mut seen) = (Sweeps::default(), HashMap::new(), HashMap::new());
            for (place, state, priority) in changes {
                let (task, rank) = (TaskId(uuid::Uuid::from_u128(place as u128)), Rank { priority: Reverse(priority), place });
                let standing = match state {
                    0 => Standing::Absent,
                    1 => Standing::Holds(Default::default()),
                    _ => Standing::Waits(Claim { rank, demand: Default::default(), not_before: None, set_aside: false }),
                };
                truth.insert(task, standing.clone());
                seen.extend(sweeps.set(task, (state > 0).then_some(Cap { sweep: TaskId::default(), most }), standing));

                let split = |all: &HashMap<TaskId, Standing>| {
                    let mut ranks = Vec::from_iter(all.values().filter_map(|it| if let Standing::Waits(claim) = it { Some(claim.rank) } else { None }));
                    ranks.sort();
                    (all.values().filter(|it| matches!(it, Standing::Holds(_))).count(), ranks)
                };
                let (live, mut best) = split(&truth);
                best.truncate(most.saturating_sub(live));
                prop_assert_eq!(split(&seen), (live, best));
            }
        }
    }
}
