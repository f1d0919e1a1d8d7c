//! Whose turn it is: between virtual clusters, and within one.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    ops::Bound::{Excluded, Unbounded},
};

use super::{
    Round, Stage, Verdict,
    looks::{Hopeless, Look, Want},
};
use crate::{
    domain::id::TaskId,
    scheduler::{
        Ask, Claim, Decision, Millis, millis,
        queue::{Heads, LaneKey, Line, Slot},
        room::Room,
    },
};

/// About so many lines that cannot start are looked at in a round, shared among the lanes.
const LOOKS: usize = 2048;
const LOOKS_PER_LANE: (usize, usize) = (3, 256);

/// A waiting task.
#[derive(Clone, Copy)]
pub struct Bid<'a> {
    pub task: TaskId,
    pub ask: &'a Ask,
    pub team: usize,
    pub slot: Slot,
    pub submitted: Millis,
    /// Its owner's recent use.
    pub used: u64,
}

/// Of a virtual cluster's next task: whether it has no reservation, and its place.
pub type Turn = (bool, i64);

/// Within a virtual cluster, smaller goes first.
pub type Order = (bool, Reverse<i32>, Reverse<bool>, u64, i64);

pub fn order(preemptible: bool, slot: Slot, used: u64) -> Order {
    (preemptible, slot.priority, slot.reserved, used, slot.place)
}

impl Bid<'_> {
    pub fn order(&self) -> Order {
        order(self.ask.demand.preemptible, self.slot, self.used)
    }

    pub fn need(&self) -> Room {
        self.ask.demand.need.into()
    }
}

#[derive(Default)]
struct Lane {
    misses: usize,
    has_firm_hold: bool,
    has_nodes: bool,
}

/// A task whose turn comes when those before it have had theirs.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Next {
    order: Order,
    slot: Slot,
    line: usize,
    /// Among the front's.
    owner: usize,
    /// If so, its owner's next line follows it.
    is_head: bool,
}

/// The lanes of one virtual cluster, as far as they have been read.
struct Front<'a> {
    lanes: Vec<Lane>,
    /// Each with its lane.
    owners: Vec<(usize, &'a Heads)>,
    next: BinaryHeap<Reverse<Next>>,
    /// `None` once anything has come of it.
    look: Option<Look>,
    /// Of those that have had theirs.
    latest: Turn,
}

impl Front<'_> {
    /// It counts as reserved while any that is still to come is, or a task that waits for other GPUs would cost that
    /// one its turn. Among borrowers only the share counts.
    fn turn(&self) -> Option<Turn> {
        let (preemptible, .., place) = self.next.peek()?.0.order;
        Some((!preemptible && !self.next.iter().any(|next| next.0.slot.reserved.0), place))
    }
}

impl<'a> Round<'a> {
    pub fn used(&self, team: usize, owner: &str) -> u64 {
        let team = &self.teams[team];
        let uses = team.uses.get_or_init(|| {
            let mut uses = BTreeMap::new();
            for it in team.tenants.iter().map(|index| &self.tenants[*index]) {
                *uses.entry(&*it.ask.owner).or_default() +=
                    self.scheduler.recent.of_live(it.ask.demand.need.gpus, self.now - it.admitted);
            }
            uses
        });
        (self.scheduler.recent.of_past(team.vc, owner, self.now) + uses.get(owner).unwrap_or(&0.0)) as u64
    }

    pub fn bid_of<'c>(&self, task: TaskId, claim: &'c Claim) -> Bid<'c> {
        let (team, submitted) = (self.team_of(claim.ask.demand.vc), claim.submitted.as_millisecond());
        Bid { task, ask: &claim.ask, team, slot: Slot::of(claim), submitted, used: self.used(team, &claim.ask.owner) }
    }

    pub fn bid_in(&self, line: &'a Line, slot: Slot) -> Bid<'a> {
        let ((task, submitted), team) = (line.tasks[&slot], self.team_of(line.ask.demand.vc));
        Bid { task, ask: &line.ask, team, slot, submitted, used: self.used(team, &line.ask.owner) }
    }

    /// When it has waited long enough for others to be held back.
    fn due_time(&self, bid: &Bid) -> Millis {
        if bid.slot.reserved.0 { self.now } else { bid.submitted + millis(self.scheduler.settings.reserve_after) }
    }

    fn front(&self, team: usize, preemptible: bool) -> Front<'a> {
        let mut front = Front {
            lanes: Vec::new(),
            owners: Vec::new(),
            next: BinaryHeap::new(),
            look: None,
            latest: Turn::default(),
        };
        let (vc, is_open) = (self.teams[team].vc, self.teams[team].quota().is_some());
        let lanes = self.scheduler.queue.lanes.range(LaneKey { vc, preemptible, gpu_type: None }..);
        for (_, owners) in lanes.take_while(|(key, _)| is_open && (key.vc, key.preemptible) == (vc, preemptible)) {
            for (owner, heads) in owners {
                let (used, owner) = (self.used(team, owner), front.owners.len());
                let next = |(&slot, &line)| {
                    Reverse(Next { order: order(preemptible, slot, used), slot, line, owner, is_head: true })
                };
                front.next.extend(heads.first_key_value().map(next));
                front.owners.push((front.lanes.len(), heads));
            }
            front.lanes.push(Lane::default());
        }
        let own = self.teams[team].tenants.iter().map(|index| &self.tenants[*index]);
        let ripening = own.filter(|it| it.preemptible && it.ripe > self.now).map(|it| it.ripe);
        front.look = Some(Look { wants: Vec::new(), until: ripening.min().unwrap_or(Millis::MAX) });
        front
    }

    /// Between virtual clusters, smaller goes first. No priority is part of it.
    fn precedence(&self, team: usize, turn: Turn, preemptible: bool) -> Reverse<(impl Ord + use<>, Turn, usize)> {
        let it = &self.teams[team];
        let share = if preemptible { it.share() } else { (turn.0.into(), (!it.is_promised_gpus()).into()) };
        Reverse((share, turn, team))
    }

    /// Serves the preemptible tasks, or the others.
    pub(super) fn serve(&mut self, preemptible: bool) {
        let looks = (LOOKS / self.scheduler.queue.lanes.len().max(1)).clamp(LOOKS_PER_LANE.0, LOOKS_PER_LANE.1);
        let (scheduler, now) = (self.scheduler, self.now);
        let (mut fronts, mut turns, mut hopeless) = (BTreeMap::new(), BinaryHeap::new(), Hopeless::default());
        for team in 0..self.teams.len() {
            let turn = match scheduler.looks.get(team, preemptible, now) {
                Some(look) => {
                    self.next_due = self.next_due.min(look.until);
                    look.wants.first().map(|want| want.turn)
                }
                None => fronts.entry(team).or_insert(self.front(team, preemptible)).turn(),
            };
            turns.extend(turn.map(|turn| self.precedence(team, turn, preemptible)));
        }
        while let Some(Reverse((_, turn, team))) = turns.pop() {
            let kept = scheduler.looks.get(team, preemptible, now).filter(|_| !fronts.contains_key(&team));
            let next = match kept.map(|look| self.next_turn(look, team, preemptible, &mut hopeless)) {
                Some(later) if later.is_none_or(|later| later > turn) => later,
                _ => {
                    let front = fronts.entry(team).or_insert_with(|| self.front(team, preemptible));
                    self.serve_next(front, looks);
                    front.turn()
                }
            };
            turns.extend(next.map(|turn| self.precedence(team, turn, preemptible)));
        }
        self.looks.extend(fronts.into_iter().map(|(team, front)| (team, preemptible, front.look)));
    }

    fn serve_next(&mut self, front: &mut Front<'a>, looks: usize) {
        front.latest = front.latest.max(front.turn().unwrap_or_default());
        let Some(Reverse(next)) = front.next.pop() else { return };
        let ((lane, heads), line) = (front.owners[next.owner], &self.scheduler.queue.lines[next.line]);
        let bid = self.bid_in(line, next.slot);
        // Its owner has been given GPUs since it was read.
        if bid.order() != next.order {
            return front.next.push(Reverse(Next { order: bid.order(), ..next }));
        }
        let (after, owner) = ((Excluded(next.slot), Unbounded), next.owner);
        let follower =
            |slot, line, is_head| Reverse(Next { order: Bid { slot, ..bid }.order(), slot, line, owner, is_head });
        if self.try_to_start(&bid) {
            front.look = None;
            front.next.extend(line.tasks.range(after).next().map(|(slot, _)| follower(*slot, next.line, false)));
        } else {
            self.leave_waiting(&bid, line, front.latest, &mut front.lanes[lane], &mut front.look);
        }
        if front.lanes[lane].misses >= looks {
            front.next.retain(|next| front.owners[next.0.owner].0 != lane);
        } else if next.is_head {
            front.next.extend(heads.range(after).next().map(|(slot, line)| follower(*slot, *line, true)));
        }
    }

    /// Returns whether it has its room, now or soon.
    fn try_to_start(&mut self, bid: &Bid<'a>) -> bool {
        match self.judge(bid) {
            Verdict::Start(spot) => {
                self.seat(bid, &spot, Stage::Fresh);
                self.decisions.push(Decision::Admit(bid.task, self.fleet.assignment(&spot)));
            }
            Verdict::Await(spot) => self.seat(bid, &spot, Stage::Coming),
            Verdict::Evict(spot, victims) => self.evict(bid, &spot, &victims),
            Verdict::Wait => return false,
        }
        true
    }

    fn leave_waiting(&mut self, bid: &Bid<'a>, line: &Line, turn: Turn, lane: &mut Lane, look: &mut Option<Look>) {
        let (due_time, is_head, preemptible) = (self.due_time(bid), lane.misses == 0, bid.ask.demand.preemptible);
        let is_due = due_time <= self.now;
        let is_firm = is_due && !lane.has_firm_hold;
        // A quota is kept from borrowers from the first moment.
        let reserves = (is_firm || !(preemptible || lane.has_nodes)).then_some(is_firm);
        self.next_due = if is_due || lane.has_firm_hold { self.next_due } else { self.next_due.min(due_time) };
        if let Some(Look { wants, until, .. }) = look {
            *until = if is_due || lane.has_firm_hold { *until } else { due_time.min(*until) };
            for choice in self.choices(bid).into_iter().filter(|choice| self.is_allowed(bid, *choice)) {
                wants.push(Want::new(
                    &line.ask,
                    bid.slot,
                    turn,
                    choice.kind,
                    reserves,
                    preemptible && self.may_reclaim(bid, choice),
                ));
            }
        }
        let holds = self.holds.len();
        if let Some(keeps_gpus_idle) = reserves.and_then(|is_firm| self.reserve(bid, is_firm)) {
            (lane.has_firm_hold, lane.has_nodes) =
                (lane.has_firm_hold || is_firm, lane.has_nodes || self.holds.len() > holds);
            if is_head && keeps_gpus_idle && !bid.slot.reserved.0 {
                self.decisions.push(Decision::Reserve(bid.task));
                *look = None;
            }
        }
        lane.misses += 1;
    }
}
