//! Choosing the victims for one task: enough that all of it fits, none that it could do without, and cheap ones.
//!
//! On one node the cheapest set is searched for. Across nodes, each replica in turn takes the node that is cheapest.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use super::{
    AdmittedTask, Candidate, SchedulingCycle, backfill::may_preempt_by_priority, preemption::LAST_RESORT_COST,
    victim_subsets, victim_subsets::VictimCandidate,
};
use crate::{
    domain::base::amount::ResourceAmount,
    scheduler::{
        placement::{GangPlacement, GpuTypeChoice},
        resources::Resources,
    },
};

pub struct PreemptionPlan<'b> {
    pub cost: u64,
    pub placement: GangPlacement<'b>,
    pub victims: Vec<usize>,
}

pub struct VictimSearch<'r, 'a, 'b> {
    pub cycle: &'r SchedulingCycle<'a>,
    pub preemptor: &'r Candidate<'b>,
    pub gpu_choice: GpuTypeChoice<'b>,
    pub blocking_reservations: u64,
    /// Holds that keep only free GPUs from it, and not what its victims have: those of other teams' borrowers.
    pub lenient_reservations: u64,
    /// Whether a preemptible task may also take what other virtual clusters hold past their quotas.
    pub may_reclaim: bool,
}

/// The victims so far.
#[derive(Default)]
struct VictimSet<'a> {
    victims: BTreeSet<usize>,
    /// By node.
    freed_by_node: BTreeMap<usize, Resources>,
    /// GPUs, by team and key of its quota.
    preempted_gpus_by_quota: BTreeMap<(usize, &'a str), i64>,
}

impl<'a, 'b> VictimSearch<'_, 'a, 'b> {
    pub fn is_eligible_victim(&self, tenant: &AdmittedTask) -> bool {
        self.cycle.is_preemptible_now(tenant)
            && (may_preempt_by_priority(self.preemptor, tenant.vc_index, tenant.queue_key.priority.0)
                || self.is_reclaimable_borrower(tenant))
    }

    fn is_reclaimable_borrower(&self, tenant: &AdmittedTask) -> bool {
        let is_of_another =
            self.may_reclaim && tenant.vc_index != self.preemptor.vc_index && tenant.resources.gpus() > 0;
        is_of_another && self.cycle.vc_usage[tenant.vc_index].borrowed_gpus(tenant.gpu_type, false) > 0
    }

    fn vc_and_quota_key(&self, tenant: &AdmittedTask<'a>) -> (usize, &'a str) {
        (tenant.vc_index, self.cycle.vc_usage[tenant.vc_index].quota_key(false, tenant.gpu_type))
    }

    /// What it costs on top of its own, beside the other victims. `None` if it may not be taken then.
    fn extra_victim_cost(&self, prey: &VictimCandidate, bag: &VictimSet, beside: &[VictimCandidate]) -> Option<u64> {
        let tenant = &self.cycle.admitted_tasks[prey.task_index];
        if tenant.vc_index == self.preemptor.vc_index || tenant.resources.gpus() == 0 {
            return Some(0);
        }
        let alike = beside
            .iter()
            .map(|prey| &self.cycle.admitted_tasks[prey.task_index])
            .filter(|it| self.vc_and_quota_key(it) == self.vc_and_quota_key(tenant));
        let taken = bag.preempted_gpus_by_quota.get(&self.vc_and_quota_key(tenant)).unwrap_or(&0)
            + alike.map(|it| it.resources.gpus()).sum::<i64>();
        match self.cycle.vc_usage[tenant.vc_index].borrowed_gpus(tenant.gpu_type, false) {
            borrowed if borrowed > taken => Some(0),
            _ if self.may_reclaim => None,
            borrowed => Some(if borrowed > 0 { LAST_RESORT_COST } else { 0 }),
        }
    }

    /// Puts it in, or takes it out if it is.
    fn toggle_victim(&self, bag: &mut VictimSet<'a>, index: usize) {
        let (tenant, is_in) =
            (&self.cycle.admitted_tasks[index], !bag.victims.remove(&index) && bag.victims.insert(index));
        for (node, room) in tenant.allocations.iter() {
            *bag.freed_by_node.entry(*node).or_default() += if is_in { *room } else { Resources::default() - *room };
        }
        *bag.preempted_gpus_by_quota.entry(self.vc_and_quota_key(tenant)).or_default() +=
            if is_in { tenant.resources.gpus() } else { -tenant.resources.gpus() };
    }

    fn free_after_preemption(&self, bag: &VictimSet, node: usize) -> Resources {
        self.cycle.node_usage[node]
            .free_soon()
            .with_gpus_at_most(self.cycle.node_backfill_limit(node, self.lenient_reservations).gpus().max(0))
            + bag.freed_by_node.get(&node).copied().unwrap_or_default()
    }

    fn usable_after_preemption(&self, bag: &VictimSet, node: usize) -> Resources {
        self.free_after_preemption(bag, node).min(self.cycle.node_backfill_limit(node, self.blocking_reservations))
    }

    /// With `shared`, a victim on several nodes costs each only its part.
    fn victim_candidates_on_node(
        &self,
        bag: &VictimSet,
        node: usize,
        shared: bool,
    ) -> impl Iterator<Item = VictimCandidate> {
        let tenants = self.cycle.node_usage[node].task_allocations.iter();
        tenants
            .filter(move |(index, _)| {
                self.is_eligible_victim(&self.cycle.admitted_tasks[*index]) && !bag.victims.contains(index)
            })
            .map(move |&(tenant, room)| {
                let it = &self.cycle.admitted_tasks[tenant];
                VictimCandidate {
                    cost: self.cycle.preemption_cost(self.preemptor, it).div_ceil(if shared {
                        it.allocations.len() as u64
                    } else {
                        1
                    }),
                    task_index: tenant,
                    resources: room,
                }
            })
    }

    /// No more than `cheapest` finds; `None` if that would find nothing.
    fn cost_lower_bound(&self, bag: &VictimSet, node: usize, need: Resources, shared: bool) -> Option<u64> {
        let (have, mut all, mut least) = (self.free_after_preemption(bag, node), Resources::default(), u64::MAX);
        let lacking = (need - have).gpus().max(0).unsigned_abs();
        for prey in self.victim_candidates_on_node(bag, node, shared) {
            all += prey.resources;
            least = least.min(prey.cost.checked_div(prey.resources.gpus().unsigned_abs()).unwrap_or(u64::MAX));
        }
        (have + all).covers(need).then_some(least.saturating_mul(lacking))
    }

    fn cheapest_victims_on_node(
        &self,
        bag: &VictimSet,
        node: usize,
        need: Resources,
        shared: bool,
    ) -> Option<(u64, Vec<VictimCandidate>)> {
        if !self.cycle.node_backfill_limit(node, self.blocking_reservations).covers(need) {
            return None;
        }
        self.cheapest_victims_among(
            bag,
            self.victim_candidates_on_node(bag, node, shared).collect(),
            self.free_after_preemption(bag, node),
            need,
        )
    }

    fn cheapest_victims_among(
        &self,
        bag: &VictimSet,
        mut prey: Vec<VictimCandidate>,
        have: Resources,
        need: Resources,
    ) -> Option<(u64, Vec<VictimCandidate>)> {
        prey.sort_by_key(|prey| {
            (prey.cost, Reverse(self.cycle.admitted_tasks[prey.task_index].queue_key.submission_order))
        });
        victim_subsets::cheapest_victim_subset(&prey, have, need, |prey, beside| {
            self.extra_victim_cost(prey, bag, beside)
        })
    }

    fn select_victims_for_gang(&self, with_gpus: &[usize], shared: bool) -> Option<PreemptionPlan<'b>> {
        let shape = &self.preemptor.request.shape;
        let (mut bag, mut spot, mut placed) = (
            VictimSet::default(),
            GangPlacement::unassigned(shape, self.gpu_choice),
            BTreeMap::<usize, Resources>::new(),
        );
        for (group, sites) in self.cycle.node_index.groups_in_placement_order(shape, self.gpu_choice) {
            // With one node there is none to choose, and many replicas share a search.
            let together = if self.cycle.node_usage.len() == 1 { group.ranks.len().min(64) } else { 1 };
            let mut each = Resources::from(group.requested);
            let need =
                |placed: &BTreeMap<_, Resources>, each, node| placed.get(&node).copied().unwrap_or_default() + each;
            let bounded = |&node: &usize| {
                let appeal = sites.score(node)?;
                Some(Reverse((
                    self.cost_lower_bound(&bag, node, need(&placed, each, node), shared)?,
                    Reverse(appeal),
                    node,
                )))
            };
            let nodes = if each.gpus() > 0 { with_gpus } else { &self.cycle.node_index.all_nodes };
            let mut nodes = BinaryHeap::from_iter(nodes.iter().filter_map(bounded));
            for ranks in group.ranks.chunks(together) {
                each = group.requested.checked_mul(ranks.len() as u64)?.into();
                let (node, victims) = loop {
                    let Reverse((bound, appeal, node)) = nodes.pop()?;
                    match self.cheapest_victims_on_node(&bag, node, need(&placed, each, node), shared) {
                        Some((cost, victims)) if cost <= bound => break (node, victims),
                        Some((cost, _)) => nodes.push(Reverse((cost, appeal, node))),
                        None => {}
                    }
                };
                victims.iter().for_each(|victim| self.toggle_victim(&mut bag, victim.task_index));
                let berths =
                    victims.iter().flat_map(|victim| self.cycle.admitted_tasks[victim.task_index].allocations.iter());
                let changed = BTreeSet::from_iter(berths.map(|(node, _)| *node).chain([node]));
                nodes.extend(
                    changed.into_iter().filter_map(|node| Some(Reverse((0, Reverse(sites.score(node)?), node)))),
                );
                *placed.entry(node).or_default() += each;
                ranks.iter().for_each(|rank| spot.nodes[*rank] = node);
            }
        }
        self.finalize_victims(bag, spot)
    }

    /// The GPUs by which its team would still exceed its cap, or its leeway.
    fn gpus_over_cap(&self, bag: &VictimSet) -> i64 {
        let own = bag
            .preempted_gpus_by_quota
            .iter()
            .filter(|((team, _), _)| *team == self.preemptor.vc_index)
            .map(|(_, gpus)| gpus)
            .sum::<i64>();
        let left = self.cycle.vc_usage[self.preemptor.vc_index]
            .remaining_quota_soon(self.preemptor.request, self.gpu_choice.gpu_type)
            .gpus();
        let left = left.min(self.cycle.max_growth_by_preemption(self.preemptor, self.gpu_choice));
        if self.preemptor.resources().gpus() == 0 {
            0
        } else {
            (self.preemptor.resources().gpus() - own).saturating_sub(left)
        }
    }

    /// Adds the victims that the cap needs, and then spares each that the task can do without, the dearest first.
    fn finalize_victims(&self, mut bag: VictimSet<'a>, mut spot: GangPlacement<'b>) -> Option<PreemptionPlan<'b>> {
        let (round, shape) = (self.cycle, &self.preemptor.request.shape);
        let dearness = |index: &usize| {
            (
                round.preemption_cost(self.preemptor, &round.admitted_tasks[*index]),
                Reverse(round.admitted_tasks[*index].queue_key.submission_order),
            )
        };
        if let excess @ 1.. = self.gpus_over_cap(&bag) {
            let own = round.vc_usage[self.preemptor.vc_index].admitted_tasks.iter().filter(|index| {
                self.is_eligible_victim(&round.admitted_tasks[**index]) && !bag.victims.contains(index)
            });
            let own = own
                .map(|index| VictimCandidate {
                    cost: dearness(index).0,
                    task_index: *index,
                    resources: round.admitted_tasks[*index].resources,
                })
                .collect();
            let need = ResourceAmount { gpus: excess.unsigned_abs(), ..ResourceAmount::default() };
            self.cheapest_victims_among(&bag, own, Resources::default(), need.into())?
                .1
                .iter()
                .for_each(|prey| self.toggle_victim(&mut bag, prey.task_index));
        }
        let nodes = Vec::from_iter(BTreeSet::from_iter(
            round.nodes_with_free_gpus.iter().chain(bag.freed_by_node.keys()).copied(),
        ));
        let (mut victims, mut berths) = (Vec::from_iter(bag.victims.iter().copied()), spot.allocations(shape));
        victims.sort_by_cached_key(|index| Reverse(dearness(index)));
        let spare_gpus =
            nodes.iter().map(|node| round.node_usage[*node].free_soon().gpus().clamp(0, 1 << 40)).sum::<i64>();
        for victim in victims {
            self.toggle_victim(&mut bag, victim);
            let is_too_little =
                spare_gpus + bag.preempted_gpus_by_quota.values().sum::<i64>() < self.preemptor.resources().gpus();
            if is_too_little || self.gpus_over_cap(&bag) > 0 {
                self.toggle_victim(&mut bag, victim);
            } else if !berths.iter().all(|(node, need)| self.usable_after_preemption(&bag, *node).covers(*need)) {
                match round
                    .node_index
                    .place_gang(shape, self.gpu_choice, &nodes, |node| self.usable_after_preemption(&bag, node))
                {
                    Ok(elsewhere) => (berths, spot) = (elsewhere.allocations(shape), elsewhere),
                    Err(_) => self.toggle_victim(&mut bag, victim),
                }
            }
        }
        let cost = bag.victims.iter().map(|index| dearness(index).0).fold(0, u64::saturating_add);
        (!bag.victims.is_empty()).then(|| PreemptionPlan {
            cost,
            placement: spot,
            victims: bag.victims.into_iter().collect(),
        })
    }

    /// `with_gpus` has at least the nodes where it could have a GPU.
    pub fn find_cheapest_plan(&self, with_gpus: &[usize]) -> Option<PreemptionPlan<'b>> {
        let ways: &[bool] = if self.preemptor.request.shape.requested.replicas > 1 { &[false, true] } else { &[false] };
        ways.iter().filter_map(|shared| self.select_victims_for_gang(with_gpus, *shared)).min_by_key(|plan| plan.cost)
    }

    /// For replicas so unlike that the cheapest node for one is the only one for another.
    pub fn plan_for_placement(&self, spot: GangPlacement<'b>) -> Option<PreemptionPlan<'b>> {
        let mut bag = VictimSet::default();
        for node in &spot.nodes {
            Vec::from_iter(self.victim_candidates_on_node(&bag, *node, false))
                .iter()
                .for_each(|prey| self.toggle_victim(&mut bag, prey.task_index));
        }
        self.finalize_victims(bag, spot)
    }
}
