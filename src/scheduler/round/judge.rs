//! Whether one waiting task can start, as things stand in a round.

use super::{Bid, Round};
use crate::scheduler::{
    fleet::{Choice, Spot},
    room::Room,
};

pub enum Verdict<'a> {
    Start(Spot<'a>),
    /// There, once tasks that leave anyway have gone.
    Await(Spot<'a>),
    /// There, once these tenants have gone.
    Evict(Spot<'a>, Vec<usize>),
    Wait,
}

/// Which room on a node counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum View {
    Now,
    Soon,
    /// If all were evicted that could be.
    Evicted,
    /// If those were that other virtual clusters run past their quotas.
    Reclaimed,
    /// If all of our tasks had ended. Other people's pods may stay for ever.
    Ever,
    /// And if those with a hold had then started.
    Unreserved,
}

/// A shape, a GPU type, a view or else the hunt for borrowers, and the holds that bind.
pub type Search = (u128, Option<usize>, Option<View>, u64);

impl<'a> Round<'a> {
    pub fn choices<'b>(&self, bid: &Bid<'b>) -> Vec<Choice<'b>>
    where
        'a: 'b,
    {
        self.teams[bid.team].quota().map(|quota| self.fleet.choices(bid.ask, quota)).unwrap_or_default()
    }

    /// By the quota or the cap, and by the holds on it.
    pub fn is_allowed(&self, bid: &Bid, choice: Choice) -> bool {
        self.teams[bid.team].left(bid.ask, choice.gpu_type).covers(bid.need())
            && self.keeper_of_quota(bid, choice).is_none()
    }

    /// Remembers a failure for the round, in which room only shrinks until something is evicted.
    pub(super) fn remembering<T>(&self, search: Search, find: impl FnOnce() -> Option<T>) -> Option<T> {
        if self.failures.borrow().contains(&search) {
            return None;
        }
        let found = find();
        self.failures.borrow_mut().extend(found.is_none().then_some(search));
        found
    }

    fn room(&self, node: usize, view: View) -> Room {
        let site = &self.sites[node];
        match view {
            View::Now => site.usable(),
            View::Soon => site.soon(),
            View::Evicted => site.soon() + site.evictable,
            View::Reclaimed => site.soon() + self.borrowed()[node],
            View::Ever => site.ours,
            View::Unreserved => site.ours - site.reserved,
        }
    }

    /// Whatever the holds are.
    pub fn has_room(&self, bid: &Bid, choice: Choice, view: View) -> bool {
        let has_room = || {
            self.fleet
                .has_room(&bid.ask.shape, choice, self.nodes_with_gpus(view), |node| self.room(node, view))
                .then_some(())
        };
        self.remembering((bid.ask.shape.id, choice.kind, Some(view), 0), has_room).is_some()
    }

    fn nodes_with_gpus(&self, view: View) -> &[usize] {
        if matches!(view, View::Now | View::Soon) { &self.open } else { &self.fleet.all }
    }

    /// `binding` is from `binding`.
    pub fn find<'b>(&self, bid: &Bid, choice: Choice<'b>, view: View, binding: u64) -> Option<Spot<'b>> {
        let (shape, room) = (&bid.ask.shape, |node| self.room(node, view).min(self.spare(node, binding)));
        self.remembering((shape.id, choice.kind, Some(view), binding), || {
            self.fleet.fit(shape, choice, self.nodes_with_gpus(view), room).ok()
        })
    }

    pub fn judge<'b>(&self, bid: &Bid<'b>) -> Verdict<'b>
    where
        'a: 'b,
    {
        let (team, need) = (&self.teams[bid.team], bid.need());
        let mut choices = self.choices(bid);
        // Under its cap, a preemptible task may make room by evicting others.
        let could_have = |gpu_type| {
            if bid.ask.demand.preemptible { team.limit(bid.ask, gpu_type) } else { team.left(bid.ask, gpu_type) }
        };
        choices
            .retain(|choice| could_have(choice.gpu_type).covers(need) && self.keeper_of_quota(bid, *choice).is_none());
        if choices.is_empty() {
            return Verdict::Wait;
        }
        let (binding, shape) = (self.binding(bid), &bid.ask.shape);
        let find_within = |view, left: &dyn Fn(&str) -> Room| {
            let allowed = choices.iter().filter(|choice| left(choice.gpu_type).covers(need));
            let spots = Vec::from_iter(allowed.filter_map(|choice| self.find(bid, *choice, view, binding)));
            let is_whole = |(node, _): &&(usize, Room)| self.fleet.is_whole(*node, self.sites[*node].usable());
            spots.into_iter().min_by_key(|spot| spot.berths(shape).iter().filter(is_whole).count())
        };
        if let Some(spot) = find_within(View::Now, &|gpu_type| team.left(bid.ask, gpu_type)) {
            return Verdict::Start(spot);
        }
        if let Some(spot) = find_within(View::Soon, &|gpu_type| team.left_soon(bid.ask, gpu_type)) {
            // A borrower is promised nothing.
            return if bid.ask.demand.preemptible { Verdict::Wait } else { Verdict::Await(spot) };
        }
        let plans = choices.iter().filter_map(|choice| self.plan_eviction(bid, *choice, binding));
        plans.min_by_key(|plan| plan.cost).map_or(Verdict::Wait, |plan| Verdict::Evict(plan.spot, plan.victims))
    }
}
