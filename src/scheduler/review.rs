//! Setting aside the tasks that could not start even if nothing else ran.

use super::{Ask, Decision, Rules, Scheduler, fleet::Fleet, team_of};
use crate::{
    domain::{lifecycle::Cause, some_of},
    proto::Reason,
};

/// These two bound what a change of the nodes adds to one round. The next rounds do the rest.
const LINES_PER_ROUND: usize = 256;
const NOTICES_PER_ROUND: usize = 256;

impl Scheduler {
    pub(super) fn review(&mut self) -> Vec<Decision> {
        let obstacle = |ask: &Ask| obstacle(&self.fleet, &self.rules, ask);
        self.queue.review(LINES_PER_ROUND, obstacle);
        self.queue.notices(NOTICES_PER_ROUND, obstacle)
    }
}

pub(super) fn obstacle(fleet: &Fleet, rules: &[Rules], ask: &Ask) -> Option<Cause> {
    let Rules { quota, drained, .. } = &rules[team_of(rules, ask.demand.vc).checked_sub(1)?];
    if *drained {
        return Some(Cause::new(Reason::Drained, "Its virtual cluster is drained. It starts when an admin ends that."));
    }
    let excess = quota.excess(&ask.demand).or_else(|| {
        let mut choices = fleet.choices(ask, quota);
        choices.retain(|choice| ask.demand.need.lacks(quota.limit(ask.demand.preemptible, choice.gpu_type)).is_none());
        if choices.iter().any(|choice| fleet.could_hold(&ask.shape, *choice)) {
            return None;
        }
        let lacks = choices.into_iter().map(|choice| fleet.lack(&ask.shape, choice, |node| fleet.offers[node]));
        let closest = lacks.collect::<Option<Vec<_>>>()?.into_iter().max_by_key(|lack| lack.closeness())?;
        Some(if fleet.is_pool() {
            format!("it needs {} GPUs, and all quotas together have {}", ask.demand.need.gpus, fleet.offers[0].gpus())
        } else {
            closest.excess() + &instead_of(&closest.gpu_type, fleet)
        })
    })?;
    let message = format!("It cannot start: {excess}. It waits until that changes; or kill it and change its spec.");
    Some(Cause::new(Reason::ExceedsCapacity, message))
}

/// A GPU type that no node has is most likely mistyped.
fn instead_of(gpu_type: &str, fleet: &Fleet) -> String {
    let named = fleet.types().into_iter().filter(|(name, has_gpus)| *has_gpus && !name.is_empty());
    let named = Vec::from_iter(named.map(|(name, _)| name));
    if gpu_type.is_empty() || named.is_empty() || named.iter().any(|name| name == gpu_type) {
        return String::new();
    }
    format!("; the nodes' types are {}", some_of(&named))
}
