//! The cheapest set of tasks that frees enough of one place, by branch and bound.

use crate::scheduler::room::Room;

/// Sets that are tried after the first. All of eight tasks make 256.
const MAX_TRIES: usize = 1024;

#[derive(Clone, Copy)]
pub struct Prey {
    pub cost: u64,
    pub tenant: usize,
    /// What it has of that place.
    pub room: Room,
}

/// `prey` is by cost. `surcharge` says what one costs more beside others, or with `None` that it cannot be had then.
pub fn cheapest(
    prey: &[Prey],
    have: Room,
    need: Room,
    surcharge: impl Fn(&Prey, &[Prey]) -> Option<u64>,
) -> Option<(u64, Vec<Prey>)> {
    /// The next to try at one depth, with what there is so far and what it and those after it could add.
    #[derive(Clone, Copy)]
    struct Step {
        next: usize,
        have: Room,
        rest: Room,
        cost: u64,
    }
    let mut steps = vec![Step { next: 0, have, rest: prey.iter().map(|it| it.room).sum(), cost: 0 }];
    let (mut chosen, mut best, mut tries) = (Vec::new(), None::<(u64, Vec<Prey>)>, MAX_TRIES + prey.len());
    while let Some(step) = steps.last_mut() {
        let (Step { next, have, rest, cost }, least) = (*step, best.as_ref().map_or(u64::MAX, |(least, _)| *least));
        let is_enough = have.covers(need);
        if is_enough && cost < least {
            best = Some((cost, chosen.clone()));
        }
        let could_help =
            |it: &&Prey| !is_enough && tries > 0 && (have + rest).covers(need) && cost.saturating_add(it.cost) < least;
        let Some(it) = prey.get(next).filter(could_help) else {
            steps.pop();
            chosen.pop();
            continue;
        };
        (step.next, step.rest) = (next + 1, rest - it.room);
        tries -= 1;
        if let Some(more) = have.gains_by(it.room, need).then(|| surcharge(it, &chosen)).flatten() {
            let deeper = Step { have: have + it.room, cost: cost.saturating_add(it.cost + more), ..*step };
            steps.push(deeper);
            chosen.push(*it);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::amount::Amount;

    #[test]
    fn among_up_to_eight_tasks_no_set_is_cheaper_than_the_one_that_is_found() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut room =
                |most| Room::from(Amount { gpus: rng.u64(..most), cpu_millis: rng.u64(..most), ..Amount::default() });
            let (have, need, rooms) = (room(2), room(12), [(); 8].map(|()| room(4)));
            let mut prey = Vec::from_iter(rooms.into_iter().map(|room| Prey { cost: rng.u64(1..50), tenant: 0, room }));
            prey.sort_by_key(|it| it.cost);
            let cost_of = |set: u16| {
                let members = || prey.iter().enumerate().filter(|(index, _)| set >> index & 1 == 1).map(|(_, it)| it);
                (have + members().map(|it| it.room).sum()).covers(need).then(|| members().map(|it| it.cost).sum())
            };
            assert_eq!(
                cheapest(&prey, have, need, |_, _| Some(0)).map(|(cost, _)| cost),
                (0..256).filter_map(cost_of).min()
            );
        }
    }
}
