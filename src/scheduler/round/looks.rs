//! What a look at a virtual cluster's queue found, if none of its tasks could start. With many virtual clusters, later
//! rounds look again only once it has changed, or once the nodes have what one of those tasks lacked.

use std::{hash::BuildHasher, sync::Arc};

use foldhash::{HashSet, quality::FixedState};

use super::{Bid, Round, View, order::Turn};
use crate::{
    domain::id::TaskId,
    scheduler::{Ask, Millis, fleet::Choice, queue::Slot},
};

/// Up to so many virtual clusters, every round looks at all.
const FEW: usize = 16;

/// A task that had its quota, and lacked nodes of one type.
pub struct Want {
    /// A hash of all that decides it, in a team that has no hold.
    key: u64,
    kind: Option<usize>,
    ask: Arc<Ask>,
    slot: Slot,
    /// The latest of those up to it: it is reached only after them.
    pub turn: Turn,
    /// If it would take a hold on nodes: whether a firm one.
    reserves: Option<bool>,
    /// Whether it could take back its quota from borrowers.
    reclaims: bool,
}

impl Want {
    pub fn new(
        ask: &Arc<Ask>,
        slot: Slot,
        turn: Turn,
        kind: Option<usize>,
        reserves: Option<bool>,
        reclaims: bool,
    ) -> Self {
        let key = FixedState::default().hash_one((ask.shape.id, ask.run_time, kind, reserves, reclaims));
        Self { key, kind, ask: ask.clone(), slot, turn, reserves, reclaims }
    }
}

pub struct Look {
    /// In the order of their turns.
    pub wants: Vec<Want>,
    /// When time alone changes what it may do.
    pub until: Millis,
}

/// By team, for its other tasks and for its preemptible ones.
#[derive(Default)]
pub struct Looks {
    kept: Vec<[Option<Look>; 2]>,
    next_to_renew: usize,
}

impl Looks {
    pub fn new(teams: usize) -> Self {
        let kept = std::iter::repeat_with(Default::default).take(if teams > FEW + 1 { teams } else { 0 });
        Self { kept: kept.collect(), next_to_renew: 0 }
    }

    pub fn get(&self, team: usize, preemptible: bool, now: Millis) -> Option<&Look> {
        self.kept.get(team)?[usize::from(preemptible)].as_ref().filter(|look| now < look.until)
    }

    pub fn forget(&mut self, team: usize) {
        self.kept.get_mut(team).into_iter().for_each(|looks| *looks = Default::default());
    }

    pub fn forget_all(&mut self) {
        *self = Self::new(self.kept.len());
    }

    /// One team is forgotten each time, since its owners' recent use and its neighbours on the nodes drift.
    pub fn keep(&mut self, found: Vec<(usize, bool, Option<Look>)>) {
        for (team, preemptible, look) in found {
            if let Some(looks) = self.kept.get_mut(team) {
                looks[usize::from(preemptible)] = look;
            }
        }
        self.next_to_renew = (self.next_to_renew + 1) % self.kept.len().max(1);
        self.forget(self.next_to_renew);
    }
}

/// The keys of wants that cannot be met. Room only shrinks in a round.
pub type Hopeless = HashSet<u64>;

impl Round<'_> {
    /// That of the first want that could be met as things stand.
    pub(super) fn next_turn(
        &self,
        look: &Look,
        team: usize,
        preemptible: bool,
        hopeless: &mut Hopeless,
    ) -> Option<Turn> {
        let mut is_hopeful = |want: &Want| {
            !hopeless.contains(&want.key) && (self.could_meet(want, team, preemptible) || !hopeless.insert(want.key))
        };
        look.wants.iter().find(|want| is_hopeful(want)).map(|want| want.turn)
    }

    fn could_meet(&self, want: &Want, team: usize, preemptible: bool) -> bool {
        let choice = Choice { gpu_type: "", kind: want.kind };
        let bid = Bid { task: TaskId::default(), ask: &want.ask, team, slot: want.slot, submitted: 0, used: 0 };
        let has =
            |view| self.has_room(&bid, choice, view) && self.find(&bid, choice, view, self.binding(&bid)).is_some();
        has(if preemptible { View::Now } else { View::Evicted })
            || (want.reclaims && !has(View::Soon) && has(View::Reclaimed) && !self.has_failed_to_reclaim(&bid, choice))
            || want.reserves.is_some_and(|is_firm| {
                self.has_slot(preemptible, is_firm, want.kind) && self.has_room(&bid, choice, View::Unreserved)
            })
    }
}
