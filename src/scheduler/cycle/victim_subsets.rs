//! The cheapest set of tasks that frees enough of one place, by branch and bound.

use crate::scheduler::resources::Resources;

/// Sets that are tried after the first. All of eight tasks make 256.
const MAX_SUBSETS_TRIED: usize = 1024;

#[derive(Clone, Copy)]
pub struct VictimCandidate {
    pub cost: u64,
    pub task_index: usize,
    /// What it has of that place.
    pub resources: Resources,
}

/// `prey` is by cost. `surcharge` says what one costs more beside others, or with `None` that it cannot be had then.
pub fn cheapest_victim_subset(
    prey: &[VictimCandidate],
    have: Resources,
    need: Resources,
    surcharge: impl Fn(&VictimCandidate, &[VictimCandidate]) -> Option<u64>,
) -> Option<(u64, Vec<VictimCandidate>)> {
    /// The next to try at one depth, with what there is so far and what it and those after it could add.
    #[derive(Clone, Copy)]
    struct SubsetSearchFrame {
        next_victim: usize,
        available: Resources,
        untried_resources: Resources,
        cost: u64,
    }
    let mut steps = vec![SubsetSearchFrame {
        next_victim: 0,
        available: have,
        untried_resources: prey.iter().map(|it| it.resources).sum(),
        cost: 0,
    }];
    let (mut chosen, mut best, mut tries) =
        (Vec::new(), None::<(u64, Vec<VictimCandidate>)>, MAX_SUBSETS_TRIED + prey.len());
    while let Some(step) = steps.last_mut() {
        let (SubsetSearchFrame { next_victim: next, available: have, untried_resources: rest, cost }, least) =
            (*step, best.as_ref().map_or(u64::MAX, |(least, _)| *least));
        let is_enough = have.covers(need);
        if is_enough && cost < least {
            best = Some((cost, chosen.clone()));
        }
        let could_help = |it: &&VictimCandidate| {
            !is_enough && tries > 0 && (have + rest).covers(need) && cost.saturating_add(it.cost) < least
        };
        let Some(it) = prey.get(next).filter(could_help) else {
            steps.pop();
            chosen.pop();
            continue;
        };
        (step.next_victim, step.untried_resources) = (next + 1, rest - it.resources);
        tries -= 1;
        if let Some(more) = have.is_shortfall_reduced_by(it.resources, need).then(|| surcharge(it, &chosen)).flatten() {
            let deeper = SubsetSearchFrame {
                available: have + it.resources,
                cost: cost.saturating_add(it.cost + more),
                ..*step
            };
            steps.push(deeper);
            chosen.push(*it);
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
            let mut room = |most| {
                Resources::from(ResourceAmount {
                    gpus: rng.u64(..most),
                    cpu_millis: rng.u64(..most),
                    ..ResourceAmount::default()
                })
            };
            let (have, need, rooms) = (room(2), room(12), [(); 8].map(|()| room(4)));
            let mut prey = Vec::from_iter(rooms.into_iter().map(|room| VictimCandidate {
                cost: rng.u64(1..50),
                task_index: 0,
                resources: room,
            }));
            prey.sort_by_key(|it| it.cost);
            let cost_of = |set: u16| {
                let members = || prey.iter().enumerate().filter(|(index, _)| set >> index & 1 == 1).map(|(_, it)| it);
                (have + members().map(|it| it.resources).sum()).covers(need).then(|| members().map(|it| it.cost).sum())
            };
            assert_eq!(
                cheapest_victim_subset(&prey, have, need, |_, _| Some(0)).map(|(cost, _)| cost),
                (0..256).filter_map(cost_of).min()
            );
        }
    }
}
