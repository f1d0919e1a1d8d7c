//! What exactly a task that cannot start is short of, and who has that.

use super::{WaitDiagnosis, WaitExplainer};
use crate::{
    domain::{
        base::amount::{ResourceDimension, format_count},
        tenancy::quota::{ANY_GPU_TYPE, counts_against, limit_name},
    },
    proto::{Shortage, Wait},
    scheduler::{
        cycle::{Candidate, CapacityView, Reservation},
        placement::{GpuTypeChoice, NodeShortfall},
    },
};

fn build_shortage(
    resource: ResourceDimension,
    gpu_type: &str,
    needed: u64,
    available: u64,
    on_one_node: bool,
) -> Option<Shortage> {
    let [needed, available] = [needed, available].map(|count| count.try_into().unwrap_or(i64::MAX));
    let gpu_type = if resource == ResourceDimension::Gpus { gpu_type.to_owned() } else { String::new() };
    Some(Shortage { resource: resource.to_proto().into(), gpu_type, needed, available, on_one_node })
}

impl<'a> WaitExplainer<'_, 'a> {
    /// Of the GPU type on which it comes furthest.
    pub(super) fn explain_shortage(&self, bid: &Candidate) -> WaitDiagnosis<'a> {
        let (round, team) = (self.0, &self.0.vc_usage[bid.vc_index]);
        let is_possible = |choice: &GpuTypeChoice| {
            team.quota_limit(bid.request, choice.gpu_type).covers(bid.resources())
                && round.node_index.fits_empty_cluster(&bid.request.shape, *choice)
        };
        let (within, beyond): (Vec<_>, Vec<_>) = round
            .gpu_choices(bid)
            .into_iter()
            .filter(is_possible)
            .partition(|choice| team.remaining_quota(bid.request, choice.gpu_type).covers(bid.resources()));
        if within.is_empty() {
            let roomiest =
                beyond.into_iter().max_by_key(|choice| team.remaining_quota(bid.request, choice.gpu_type).gpus());
            return roomiest
                .and_then(|choice| self.explain_quota_shortage(bid, choice))
                .unwrap_or_else(|| WaitDiagnosis::new(Wait::Turn, "It waits for its turn."));
        }
        let mut lacks = Vec::new();
        for choice in &within {
            match round
                .node_index
                .find_shortfall(&bid.request.shape, *choice, |node| round.node_usage[node].usable_now())
            {
                Some(lack) => lacks.push(lack),
                None => return self.explain_blocking_reservation(bid, *choice),
            }
        }
        lacks
            .into_iter()
            .max_by_key(NodeShortfall::closeness_to_fitting)
            .map(|lack| self.explain_node_shortage(bid, &lack))
            .unwrap_or_default()
    }

    fn explain_quota_shortage(&self, bid: &Candidate, choice: GpuTypeChoice) -> Option<WaitDiagnosis<'a>> {
        let (round, team, demand) = (self.0, &self.0.vc_usage[bid.vc_index], &bid.request.demand);
        let (limit, left) = (
            team.quota_limit(bid.request, choice.gpu_type).to_amount(),
            team.remaining_quota(bid.request, choice.gpu_type).to_amount(),
        );
        let (short, key) =
            (demand.requested.first_lacking_resource(left)?, team.quota_key(demand.is_preemptible, choice.gpu_type));
        let gpu_type = if key == ANY_GPU_TYPE || short != ResourceDimension::Gpus { "" } else { key };
        let holds_it = |index: &usize| {
            let it = &round.admitted_tasks[*index];
            it.preemptible == demand.is_preemptible
                && it.resources.to_amount().get(short) > 0
                && (short != ResourceDimension::Gpus || counts_against(key, it.gpu_type))
        };
        let summary = format!(
            "It needs {}{}, and the {} of {} has {} left of {}.",
            short.format_with_unit(demand.requested.get(short)),
            if gpu_type.is_empty() { String::new() } else { format!(" of type {gpu_type}") },
            limit_name(demand.is_preemptible),
            team.name(),
            short.format_number(left.get(short)),
            short.format_number(limit.get(short)),
        );
        Some(WaitDiagnosis {
            shortage: build_shortage(short, gpu_type, demand.requested.get(short), left.get(short), false),
            blocking_tasks: team.admitted_tasks.iter().copied().filter(holds_it).collect(),
            ..WaitDiagnosis::new(Wait::Quota, summary)
        })
    }

    /// For a task that has the quota and the room.
    fn explain_blocking_reservation(&self, bid: &Candidate, choice: GpuTypeChoice) -> WaitDiagnosis<'a> {
        let round = self.0;
        let (what, keepers): (_, Vec<Reservation>) = match round.blocking_quota_reservation(bid, choice) {
            Some(hold) => {
                (format!("What is left of the {}", limit_name(bid.request.demand.is_preemptible)), vec![*hold])
            }
            None => {
                let nodes = round
                    .find_gang_placement(bid, choice, CapacityView::FreeNow, 0)
                    .into_iter()
                    .flat_map(|spot| spot.allocations(&bid.request.shape));
                let short = nodes.flat_map(|(node, need)| {
                    round.node_usage[node].backfill_limits.iter().filter(move |(_, spare)| !spare.covers(need))
                });
                let holds = std::collections::BTreeSet::from_iter(short.map(|(hold, _)| *hold));
                (
                    "The free room".to_owned(),
                    holds
                        .into_iter()
                        .map(|hold| round.node_reservations[hold])
                        .filter(|hold| round.blocks_backfill(hold, bid))
                        .collect(),
                )
            }
        };
        let need = keepers.first().map(|hold| hold.candidate.request.demand.requested).unwrap_or_default();
        let most = ResourceDimension::ALL
            .into_iter()
            .find(|resource| need.get(*resource) > 0)
            .unwrap_or(ResourceDimension::Gpus);
        let summary =
            format!("{what} is held for a task ahead of it that needs {}.", most.format_with_unit(need.get(most)));
        WaitDiagnosis { blocking_reservations: keepers, ..WaitDiagnosis::new(Wait::Reservation, summary) }
    }

    fn explain_node_shortage(&self, bid: &Candidate, lack: &NodeShortfall) -> WaitDiagnosis<'a> {
        let round = self.0;
        // One type is worth naming only where the task, or its quota, tells types apart.
        let names_type = !bid.request.demand.gpu_type.is_empty() || round.gpu_choices(bid).len() > 1;
        let lack =
            &NodeShortfall { gpu_type: if names_type { lack.gpu_type.clone() } else { String::new() }, ..lack.clone() };
        let plain = lack.node_qualifier(ResourceDimension::Gpus);
        let (short, text, shortage) = match (
            lack.total_need.first_lacking_resource(lack.total_free),
            lack.need_per_replica.first_lacking_resource(lack.free_on_best_node),
        ) {
            (Some(short), _) => {
                let (need, have) = (lack.total_need.get(short), lack.total_free.get(short));
                let nodes = if round.node_index.is_single_pool() {
                    "all quotas together".into()
                } else {
                    format!("the nodes{plain}")
                };
                let text = format!(
                    "{} {}, and {nodes} have {} free",
                    lack.needs_phrase(true),
                    short.format_with_unit(need),
                    short.format_number(have)
                );
                (short, text, build_shortage(short, &lack.gpu_type, need, have, false))
            }
            (None, Some(short)) => {
                let (need, have, total) = (
                    lack.need_per_replica.get(short),
                    lack.free_on_best_node.get(short),
                    short.format_number(lack.total_free.get(short)),
                );
                let most =
                    format!("no node{} has more than {} free", lack.node_qualifier(short), short.format_number(have));
                let text = format!(
                    "{} {} on one node, and {most}, of {total} in all",
                    lack.needs_phrase(false),
                    short.format_with_unit(need)
                );
                (short, text, build_shortage(short, &lack.gpu_type, need, have, true))
            }
            (None, None) => {
                let text = format!(
                    "the nodes{plain} have room for {} of {}",
                    lack.fitting_replicas,
                    format_count(lack.total_need.replicas, "replica")
                );
                let short = ResourceDimension::ALL
                    .into_iter()
                    .find(|resource| lack.need_per_replica.get(*resource) > 0)
                    .unwrap_or(ResourceDimension::Gpus);
                (
                    short,
                    text,
                    build_shortage(
                        ResourceDimension::Replicas,
                        "",
                        lack.total_need.replicas,
                        lack.fitting_replicas,
                        false,
                    ),
                )
            }
        };
        let foreign = lack
            .large_enough_nodes
            .iter()
            .map(|node| round.node_index.nodes()[*node].used_by_other_pods.get(short))
            .fold(0, u64::saturating_add);
        let others = if foreign > 0 {
            let could_start = round
                .gpu_choices(bid)
                .into_iter()
                .any(|choice| round.fits_ignoring_reservations(bid, choice, CapacityView::AfterAllTasksEnd));
            format!(
                " Pods that are not Marshalyard's hold {}{}.",
                short.format_number(foreign),
                if could_start { "" } else { ", and it cannot start until some of them go" }
            )
        } else {
            String::new()
        };
        let tenants = lack.large_enough_nodes.iter().flat_map(|node| &round.node_usage[*node].task_allocations);
        let holders: std::collections::BTreeSet<_> =
            tenants.filter(|(_, room)| room.to_amount().get(short) > 0).map(|(index, _)| *index).collect();
        let is_young = |index: &&usize| {
            let it = &round.admitted_tasks[**index];
            it.evictable_at > round.now && round.release_time(bid, it) == Some(it.evictable_at)
        };
        let young = match holders.iter().filter(is_young).count() {
            0 => String::new(),
            count => {
                format!(" The minimum run time still protects {}.", format_count(count as u64, "preemptible task"))
            }
        };
        let summary =
            format!("{}{}{}.{others}{young}", text[..1].to_uppercase(), &text[1..], lack.excluded_nodes_clause());
        WaitDiagnosis { shortage, blocking_tasks: holders, ..WaitDiagnosis::new(Wait::Nodes, summary) }
    }
}
