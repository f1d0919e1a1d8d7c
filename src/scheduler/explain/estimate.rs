//! When a task would start: it and those ahead of it are placed in order, while run-time limits free the room.

use std::{borrow::Cow, cmp::Reverse, collections::BinaryHeap};

use super::Explainer;
use crate::scheduler::{
    Ask, Millis,
    fleet::Berth,
    millis,
    room::Room,
    round::{Bid, Stage, View},
};

const MAX_AHEAD: usize = 200;
/// Ends after which the nodes are tried again.
const MAX_TRIES: usize = 2000;

/// What a task gives back when it ends.
struct Lease<'a> {
    berths: Cow<'a, [Berth]>,
    /// If it counts against the same quota.
    quota: Option<(&'a str, Room)>,
}

fn compete(one: &Ask, other: &Ask) -> bool {
    let (one, other) = (&one.demand, &other.demand);
    let may_share_type = one.gpu_type.is_empty() || other.gpu_type.is_empty() || one.gpu_type == other.gpu_type;
    (one.need.gpus > 0) == (other.need.gpus > 0) && may_share_type
}

impl<'a> Explainer<'_, 'a> {
    /// Those of its virtual cluster, after those of others that have a hold. `None` if they are too many.
    fn rivals(&self, bid: &Bid) -> Option<Vec<Bid<'a>>> {
        let round = self.0;
        let could_start = |ask| {
            round
                .choices(&Bid { ask, ..*bid })
                .into_iter()
                .any(|choice| round.has_room(&Bid { ask, ..*bid }, choice, View::Ever))
        };
        let lines = self.ahead(bid).map(|(line, slots)| (line, slots.peekable()));
        let lines = lines.filter_map(|(line, mut slots)| {
            (slots.peek().is_some() && compete(&line.ask, bid.ask) && could_start(&line.ask)).then_some((line, slots))
        });
        let all = lines.flat_map(|(line, slots)| slots.map(|slot| round.bid_in(line, slot)));
        let mut own = Vec::from_iter(all.filter(|other| self.seat_of(other).is_none()).take(MAX_AHEAD + 1));
        own.sort_by_key(Bid::order);
        let others = round.holds.iter().filter(|hold| hold.bid.team != bid.team && compete(hold.bid.ask, bid.ask));
        let first = others.filter(|hold| {
            bid.ask.demand.preemptible || (!hold.bid.ask.demand.preemptible && hold.bid.slot.place < bid.slot.place)
        });
        (own.len() <= MAX_AHEAD).then(|| first.map(|hold| hold.bid).chain(own).collect())
    }

    pub(super) fn estimate(&self, bid: &Bid, not_before: Millis) -> Option<Millis> {
        let (round, team, preemptible) = (self.0, &self.0.teams[bid.team], bid.ask.demand.preemptible);
        let is_peer = |other, is_preemptible| other == bid.team && is_preemptible == preemptible;
        let mut rooms = Vec::from_iter(round.sites.iter().map(|site| site.free - site.promised));
        let mut held = team.held[usize::from(preemptible)].copy();
        let (mut leases, mut ends) = (Vec::new(), BinaryHeap::new());
        for it in &round.tenants {
            let end = if it.stage == Stage::Coming { it.end } else { round.release(bid, it) };
            ends.extend(end.map(|end| Reverse((end, leases.len()))));
            let quota = is_peer(it.team, it.preemptible).then_some((it.gpu_type, it.need));
            leases.push(Lease { berths: it.berths[..].into(), quota });
        }

        let (mut now, mut tries) = (round.now, 0);
        for next in self.rivals(bid)?.iter().chain([bid]) {
            let (shape, counts) = (&next.ask.shape, is_peer(next.team, next.ask.demand.preemptible));
            now = if next.task == bid.task { now.max(not_before) } else { now };
            let spot = loop {
                while let Some(Reverse((_, lease))) = ends.peek().copied().filter(|Reverse((end, _))| *end <= now) {
                    ends.pop();
                    leases[lease].berths.iter().for_each(|(node, room)| rooms[*node] += *room);
                    leases[lease].quota.iter().for_each(|(gpu_type, room)| *held.of_type(gpu_type) -= *room);
                }
                let has_quota = |gpu_type| {
                    !counts
                        || (team.limit(next.ask, gpu_type) - held.against(team.key(preemptible, gpu_type)))
                            .covers(next.need())
                };
                let mut choices = round.choices(next).into_iter().filter(|choice| has_quota(choice.gpu_type));
                let found = choices.find_map(|choice| {
                    tries += 1;
                    round.fleet.fit(shape, choice, &round.fleet.all, |node| rooms[node]).ok()
                });
                match found {
                    Some(spot) => break spot,
                    None if tries > MAX_TRIES => return None,
                    None => now = ends.peek()?.0.0,
                }
            };
            let lease = Lease {
                berths: spot.berths(shape).into_vec().into(),
                quota: counts.then_some((spot.choice.gpu_type, next.need())),
            };
            lease.berths.iter().for_each(|(node, room)| rooms[*node] -= *room);
            lease.quota.iter().for_each(|(gpu_type, room)| *held.of_type(gpu_type) += *room);
            ends.extend(next.ask.run_time.map(|limit| Reverse((now + millis(limit), leases.len()))));
            leases.push(lease);
        }
        Some(now)
    }
}
