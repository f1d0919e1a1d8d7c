//! What a look at a virtual cluster's queue found, if none of its tasks could start. With many virtual clusters, later
//! rounds look again only once it has changed, or once the nodes have what one of those tasks lacked.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Bid, Round, View};
use crate::{
    domain::id::TaskId,
    scheduler::{Ask, Millis, fleet::Choice, queue::Slot},
};

/// Up to so many virtual clusters, every round looks at all.
const FEW: usize = 16;

/// A task that had its quota, and lacked nodes of one type.
pub struct Want {
    pub shape: u128,
    pub kind: Option<usize>,
    pub ask: Arc<Ask>,
    pub slot: Slot,
    /// If it would take a hold on nodes: whether a firm one.
    pub reserves: Option<bool>,
    /// Whether it could take back its quota from borrowers.
    pub reclaims: bool,
}

pub struct Look {
    /// The first task. `None` if none waits.
    pub head: Option<Slot>,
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

/// By shape, type and view: false if no node had room for it. Room only shrinks in a round.
pub type Chances = HashMap<(u128, Option<usize>, View), bool>;

impl Round<'_> {
    pub(super) fn is_worth_another(&self, look: &Look, team: usize, preemptible: bool, chances: &mut Chances) -> bool {
        look.wants.iter().any(|want| {
            let choice = Choice { gpu_type: "", kind: want.kind };
            let bid = Bid { task: TaskId::default(), ask: &want.ask, team, slot: want.slot, submitted: 0, used: 0 };
            let mut may_have = |view| {
                let key = (want.shape, want.kind, view);
                chances
                    .get(&key)
                    .copied()
                    .unwrap_or_else(|| *chances.entry(key).or_insert(self.has_room(&bid, choice, view)))
            };
            let mut has = |view| may_have(view) && self.find(&bid, choice, view, self.binding(&bid)).is_some();
            has(if preemptible { View::Now } else { View::Evicted })
                || (want.reclaims && has(View::Reclaimed) && !self.has_failed_to_reclaim(&bid, choice))
                || want
                    .reserves
                    .is_some_and(|is_firm| self.has_slot(preemptible, is_firm, want.kind) && may_have(View::Unreserved))
        })
    }
}
