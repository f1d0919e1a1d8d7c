//! This module explains what a task that cannot start is short of, and which tasks hold what it needs. The answer is
//! the first of these causes that applies: too little quota, a reservation for another task, or too little room on the
//! nodes.

use std::collections::BTreeSet;

use super::{WaitDiagnosis, WaitExplainer};
use crate::{
    domain::{
        base::amount::{ANY_GPU_TYPE, ResourceAmount, ResourceDimension, format_count},
        tenancy::quota::{counts_against, limit_name},
    },
    proto::{ResourceKind, Shortage, Wait},
    scheduler::{
        cycle::{Candidate, CapacityView, Reservation},
        indexes::AdmittedTaskIndex,
        placement::{GpuTypeChoice, NodeShortfall, SpecialShortage},
        resources::Resources,
    },
};

/// The API's form of a shortage. It names `gpu_type` only if the lacking resource is GPUs.
fn build_shortage(
    resource: ResourceDimension,
    gpu_type: &str,
    needed: u64,
    available: u64,
    on_one_node: bool,
) -> Option<Shortage> {
    let [needed, available] = [needed, available].map(|count| count.try_into().unwrap_or(i64::MAX));
    let gpu_type = if resource == ResourceDimension::Gpus { gpu_type.to_owned() } else { String::new() };
    let resource = resource.to_proto().into();
    Some(Shortage { resource, gpu_type, needed, available, on_one_node, ..Shortage::default() })
}

/// The API's form of a shortage of an extended resource, or of room in one domain of the network.
fn build_special_shortage(special: &SpecialShortage) -> Option<Shortage> {
    Some(match special {
        SpecialShortage::Extended { name, needed, free } => Shortage {
            resource: ResourceKind::Extended.into(),
            extended_resource: name.clone(),
            ..build_shortage(ResourceDimension::Replicas, "", *needed, *free, true)?
        },
        SpecialShortage::Domain { level, replicas, fitting } => Shortage {
            topology_level: level.clone(),
            ..build_shortage(ResourceDimension::Replicas, "", *replicas, *fitting, false)?
        },
    })
}

/// The resource that a message names for `need`: the first in `ResourceDimension::ALL` whose amount is not 0.
fn main_resource(need: ResourceAmount) -> ResourceDimension {
    ResourceDimension::ALL.into_iter().find(|resource| need.get(*resource) > 0).unwrap_or(ResourceDimension::Gpus)
}

impl<'a> WaitExplainer<'_, 'a> {
    /// Explains what the candidate lacks, for the GPU type on which the candidate comes closest to starting.
    pub(super) fn explain_shortage(&self, candidate: &Candidate) -> WaitDiagnosis<'a> {
        let cycle = self.0;
        let request = candidate.request;
        let vc = &cycle.vc_usage[candidate.vc_index];
        let could_ever_fit = |choice: &GpuTypeChoice| {
            vc.quota_limit(request, choice.gpu_type).covers(candidate.resources())
                && cycle.node_index.fits_empty_cluster(&request.shape, *choice)
        };
        let (with_quota, without_quota): (Vec<_>, Vec<_>) = cycle
            .gpu_choices(candidate)
            .into_iter()
            .filter(could_ever_fit)
            .partition(|choice| vc.remaining_quota(request, choice.gpu_type).covers(candidate.resources()));
        if with_quota.is_empty() {
            return without_quota
                .into_iter()
                .max_by_key(|choice| vc.remaining_quota(request, choice.gpu_type).gpus())
                .and_then(|choice| self.explain_quota_shortage(candidate, choice))
                .unwrap_or_else(|| WaitDiagnosis::new(Wait::Turn, "It waits for its turn."));
        }

        let mut shortfalls = Vec::new();
        for choice in with_quota {
            match cycle.node_index.find_shortfall(&request.shape, choice, |node| cycle.node_usage[node].usable_now()) {
                Some(shortfall) => shortfalls.push(shortfall),
                None => return self.explain_blocking_reservation(candidate, choice),
            }
        }
        shortfalls
            .into_iter()
            .max_by_key(NodeShortfall::closeness_to_fitting)
            .map(|shortfall| self.explain_node_shortage(candidate, shortfall))
            .unwrap_or_default()
    }

    /// Explains what the candidate lacks of its virtual cluster's quota. Returns `None` if enough quota is left.
    fn explain_quota_shortage(&self, candidate: &Candidate, choice: GpuTypeChoice) -> Option<WaitDiagnosis<'a>> {
        let cycle = self.0;
        let vc = &cycle.vc_usage[candidate.vc_index];
        let demand = &candidate.request.demand;
        let limit = vc.quota_limit(candidate.request, choice.gpu_type).to_amount();
        let remaining = vc.remaining_quota(candidate.request, choice.gpu_type).to_amount();
        let lacking = demand.requested.first_lacking_resource(remaining)?;
        let quota_key = vc.quota_key(demand.is_preemptible, choice.gpu_type);
        let gpu_type = if quota_key == ANY_GPU_TYPE || lacking != ResourceDimension::Gpus { "" } else { quota_key };

        let holds_lacking_quota = |index: &AdmittedTaskIndex| {
            let task = &cycle.admitted_tasks[*index];
            task.preemptible == demand.is_preemptible
                && task.resources.to_amount().get(lacking) > 0
                && (lacking != ResourceDimension::Gpus || counts_against(quota_key, &task.gpu_type))
        };
        let summary = format!(
            "It needs {}{}, and the {} of {} has {} left of {}.",
            lacking.format_with_unit(demand.requested.get(lacking)),
            if gpu_type.is_empty() { String::new() } else { format!(" of type {gpu_type}") },
            limit_name(demand.is_preemptible),
            vc.name(),
            lacking.format_number(remaining.get(lacking)),
            lacking.format_number(limit.get(lacking)),
        );
        Some(WaitDiagnosis {
            shortage: build_shortage(lacking, gpu_type, demand.requested.get(lacking), remaining.get(lacking), false),
            blocking_tasks: vc.task_indexes().filter(holds_lacking_quota).collect(),
            ..WaitDiagnosis::new(Wait::Quota, summary)
        })
    }

    /// Explains a candidate that fits both its quota and the nodes, so that only a reservation can be holding it back.
    fn explain_blocking_reservation(&self, candidate: &Candidate, choice: GpuTypeChoice) -> WaitDiagnosis<'a> {
        let (what, blocking_reservations) = match self.0.blocking_quota_reservation(candidate, choice) {
            Some(reservation) => {
                let limit = limit_name(candidate.request.demand.is_preemptible);
                (format!("What is left of the {limit}"), vec![*reservation])
            }
            None => ("The free capacity".to_owned(), self.node_reservations_in_the_way(candidate, choice)),
        };
        let need =
            blocking_reservations.first().map(|first| first.candidate.request.demand.requested).unwrap_or_default();
        let resource = main_resource(need);
        let amount = resource.format_with_unit(need.get(resource));
        let summary = format!("{what} is held for a task ahead of it that needs {amount}.");
        WaitDiagnosis { blocking_reservations, ..WaitDiagnosis::new(Wait::Reservation, summary) }
    }

    /// The reservations that keep the candidate off the nodes that it would otherwise take.
    fn node_reservations_in_the_way(&self, candidate: &Candidate, choice: GpuTypeChoice) -> Vec<Reservation<'a>> {
        let cycle = self.0;
        let placement = cycle.find_gang_placement(candidate, choice, CapacityView::FreeNow, 0);
        let allocations =
            placement.iter().flat_map(|placement| cycle.node_index.allocations(&candidate.request.shape, placement));
        let exceeded_limits = allocations.flat_map(|(node, need)| {
            cycle.node_usage[node].backfill_limits().iter().filter(move |(_, limit)| !limit.covers(need))
        });
        BTreeSet::from_iter(exceeded_limits.map(|(index, _)| *index))
            .into_iter()
            .map(|index| cycle.node_reservations[index])
            .filter(|reservation| cycle.blocks_backfill(reservation, candidate))
            .collect()
    }

    /// Explains a candidate that has enough quota, but does not fit the nodes.
    fn explain_node_shortage(&self, candidate: &Candidate, mut shortfall: NodeShortfall) -> WaitDiagnosis<'a> {
        let cycle = self.0;
        // The GPU type is worth naming only if the task asks for one, or could run on more than one type.
        if candidate.request.demand.gpu_type.is_empty() && cycle.gpu_choices(candidate).len() <= 1 {
            shortfall.gpu_type.clear();
        }
        let (lacking, text, shortage) = self.describe_shortfall(&shortfall);

        let holds_what_is_lacking = |resources: Resources| match &shortfall.special {
            Some(SpecialShortage::Extended { name, .. }) => {
                cycle.node_index.counted_resources.amount_of(name, resources) > 0
            }
            _ => resources.to_amount().get(lacking) > 0,
        };
        let blocking_tasks: BTreeSet<_> = shortfall
            .large_enough_nodes
            .iter()
            .flat_map(|node| cycle.allocations_on_node(*node))
            .filter(|(_, resources)| holds_what_is_lacking(**resources))
            .map(|(index, _)| index)
            .collect();
        let other_pods = self.other_pods_sentence(candidate, &shortfall, lacking);
        let protected_tasks = self.protected_tasks_sentence(candidate, &blocking_tasks);
        let summary = format!(
            "{}{}{}.{other_pods}{protected_tasks}",
            text[..1].to_uppercase(),
            &text[1..],
            shortfall.excluded_nodes_clause()
        );
        WaitDiagnosis { shortage, blocking_tasks, ..WaitDiagnosis::new(Wait::Nodes, summary) }
    }

    /// The resource that the nodes lack, a clause that describes the shortage, and the shortage as numbers for the API.
    fn describe_shortfall(&self, shortfall: &NodeShortfall) -> (ResourceDimension, String, Option<Shortage>) {
        let of_type = shortfall.node_qualifier(ResourceDimension::Gpus);

        if let Some(special) = &shortfall.special {
            return (main_resource(shortfall.need_per_replica), special.describe(), build_special_shortage(special));
        }

        // All eligible nodes together have too little.
        if let Some(lacking) = shortfall.total_need.first_lacking_resource(shortfall.total_free) {
            let needed = shortfall.total_need.get(lacking);
            let free = shortfall.total_free.get(lacking);
            let nodes = if self.0.node_index.is_single_pool() {
                "all quotas together".into()
            } else {
                format!("the nodes{of_type}")
            };
            let text = format!(
                "{} {}, and {nodes} have {} free",
                shortfall.needs_phrase(true),
                lacking.format_with_unit(needed),
                lacking.format_number(free)
            );
            return (lacking, text, build_shortage(lacking, &shortfall.gpu_type, needed, free, false));
        }

        // The nodes together have enough, but no single node has enough for a replica.
        if let Some(lacking) = shortfall.need_per_replica.first_lacking_resource(shortfall.free_on_best_node) {
            let needed = shortfall.need_per_replica.get(lacking);
            let free = shortfall.free_on_best_node.get(lacking);
            let total = lacking.format_number(shortfall.total_free.get(lacking));
            let best_node = format!(
                "no node{} has more than {} free",
                shortfall.node_qualifier(lacking),
                lacking.format_number(free)
            );
            let text = format!(
                "{} {} on one node, and {best_node}, of {total} in all",
                shortfall.needs_phrase(false),
                lacking.format_with_unit(needed)
            );
            return (lacking, text, build_shortage(lacking, &shortfall.gpu_type, needed, free, true));
        }

        // Some replicas fit, but not all.
        let needed = shortfall.total_need.replicas;
        let fitting = shortfall.fitting_replicas;
        let text = format!("the nodes{of_type} have room for {fitting} of {}", format_count(needed, "replica"));
        let shortage = build_shortage(ResourceDimension::Replicas, "", needed, fitting, false);
        (main_resource(shortfall.need_per_replica), text, shortage)
    }

    /// A sentence that says how much of the lacking resource is held by pods outside Marshalyard. It is empty if those
    /// pods hold none.
    fn other_pods_sentence(
        &self,
        candidate: &Candidate,
        shortfall: &NodeShortfall,
        lacking: ResourceDimension,
    ) -> String {
        let cycle = self.0;
        let held = shortfall
            .large_enough_nodes
            .iter()
            .map(|node| cycle.node_index.nodes()[*node].used_by_other_pods.get(lacking))
            .fold(0, u64::saturating_add);
        if held == 0 || matches!(shortfall.special, Some(SpecialShortage::Extended { .. })) {
            return String::new();
        }
        let fits_beside_them = cycle
            .gpu_choices(candidate)
            .into_iter()
            .any(|choice| cycle.fits_without_backfill_limits(candidate, choice, CapacityView::AfterAllTasksEnd));
        format!(
            " Pods that are not Marshalyard's hold {}{}.",
            lacking.format_number(held),
            if fits_beside_them { "" } else { ", and it cannot start until some of those pods end" }
        )
    }

    /// A sentence that counts the blocking tasks which the candidate could preempt if they had had their
    /// `min_run_time`. It is empty if there are no such tasks.
    fn protected_tasks_sentence(&self, candidate: &Candidate, blocking_tasks: &BTreeSet<AdmittedTaskIndex>) -> String {
        let cycle = self.0;
        let protected = blocking_tasks.iter().map(|index| &cycle.admitted_tasks[*index]).filter(|task| {
            task.preemptible_at > cycle.now && cycle.release_time(candidate, task) == Some(task.preemptible_at)
        });
        match protected.count() {
            0 => String::new(),
            count => {
                format!(" The minimum run time still protects {}.", format_count(count as u64, "preemptible task"))
            }
        }
    }
}
