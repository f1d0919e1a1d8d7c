//! This module finds the cheapest set of preemption victims that frees enough of one node, or of one quota.
//!
//! Taking the cheapest victims first is not enough. Suppose that 4 GPUs are needed, and three tasks hold 1, 2 and 4
//! GPUs at costs of 10, 20 and 25. The two cheap tasks together free too little, and the third task alone is the best
//! set. So the search is a branch and bound: it tries sets depth first, and abandons a branch that cannot free enough
//! or beat the best set.

use crate::scheduler::{indexes::AdmittedTaskIndex, resources::Resources};

/// The limit on the search's steps. The search also gets one step for each victim, so that it has enough steps to reach
/// a first set. Up to eight victims have at most 256 sets, so for them the result is exact.
const MAX_SUBSETS_TRIED: usize = 1024;

/// A task that could be preempted.
#[derive(Clone, Copy)]
pub struct VictimCandidate {
    pub cost: u64,
    /// The task's index in the cycle's `admitted_tasks`.
    pub task_index: AdmittedTaskIndex,
    /// What the task holds of the node or quota in question.
    pub resources: Resources,
}

/// One level of the depth-first search. Each level below the first has chosen one more victim.
#[derive(Clone, Copy)]
struct SubsetSearchFrame {
    /// The position of the next victim to try at this level.
    next_victim: usize,
    /// What is free with the victims that have been chosen.
    available: Resources,
    /// What `next_victim` and all victims after it hold together.
    untried_resources: Resources,
    /// The cost of the victims that have been chosen.
    cost: u64,
}

/// The cheapest subset of `victims` that brings `free` up to `need`, with its cost. `victims` must be sorted by cost.
///
/// `extra_cost` takes a victim and the victims that are already chosen. It returns what that victim costs on top of its
/// own `cost`, or `None` if the victim may not be added.
pub fn cheapest_victim_subset(
    victims: &[VictimCandidate],
    free: Resources,
    need: Resources,
    extra_cost: impl Fn(&VictimCandidate, &[VictimCandidate]) -> Option<u64>,
) -> Option<(u64, Vec<VictimCandidate>)> {
    let mut stack = vec![SubsetSearchFrame {
        next_victim: 0,
        available: free,
        untried_resources: victims.iter().map(|victim| victim.resources).sum(),
        cost: 0,
    }];
    let mut chosen = Vec::new();
    let mut best: Option<(u64, Vec<VictimCandidate>)> = None;
    let mut tries_left = MAX_SUBSETS_TRIED + victims.len();

    while let Some(frame) = stack.last_mut() {
        let SubsetSearchFrame { next_victim, available, untried_resources, cost } = *frame;
        let best_cost = best.as_ref().map_or(u64::MAX, |(best_cost, _)| *best_cost);
        let is_enough = available.covers(need);
        if is_enough && cost < best_cost {
            best = Some((cost, chosen.clone()));
        }

        // The victims are sorted by cost, so if the next victim cannot lead to a better set, no later victim can.
        let could_improve = |victim: &&VictimCandidate| {
            !is_enough
                && tries_left > 0
                && (available + untried_resources).covers(need)
                && cost.saturating_add(victim.cost) < best_cost
        };
        let Some(victim) = victims.get(next_victim).filter(could_improve) else {
            stack.pop();
            chosen.pop();
            continue;
        };

        frame.next_victim += 1;
        frame.untried_resources -= victim.resources;
        tries_left -= 1;
        if available.is_shortfall_reduced_by(victim.resources, need)
            && let Some(extra) = extra_cost(victim, &chosen)
        {
            let with_victim = SubsetSearchFrame {
                available: available + victim.resources,
                cost: cost.saturating_add(victim.cost + extra),
                ..*frame
            };
            stack.push(with_victim);
            chosen.push(*victim);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::base::amount::ResourceAmount;

    #[test]
    fn among_up_to_eight_tasks_no_set_is_cheaper_than_the_one_that_is_found() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut random_resources = |limit| {
                Resources::from(ResourceAmount {
                    gpus: rng.u64(..limit),
                    cpu_millis: rng.u64(..limit),
                    ..ResourceAmount::default()
                })
            };
            let free = random_resources(2);
            let need = random_resources(12);
            let holdings = [(); 8].map(|()| random_resources(4));
            let mut victims =
                holdings.map(|resources| VictimCandidate { cost: rng.u64(1..50), task_index: 0, resources });
            victims.sort_by_key(|victim| victim.cost);

            // Each bit of `subset` stands for one victim.
            let cost_if_enough = |subset: u16| {
                let members = || (0..8).filter(|index| (subset >> index) & 1 == 1).map(|index: usize| victims[index]);
                let freed = members().map(|victim| victim.resources).sum();
                (free + freed).covers(need).then(|| members().map(|victim| victim.cost).sum())
            };
            assert_eq!(
                cheapest_victim_subset(&victims, free, need, |_, _| Some(0)).map(|(cost, _)| cost),
                (0..256).filter_map(cost_if_enough).min()
            );
        }
    }
}
