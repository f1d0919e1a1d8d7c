//! This module builds the checks that `yard doctor` shows, and runs the checks that concern GPUs.

use std::collections::{BTreeMap, BTreeSet};

use super::node::ClusterCapacity;
use crate::{
    domain::{
        base::amount::{ANY_GPU_TYPE, format_gpus},
        summarize_names,
        tenancy::directory::Directory,
    },
    proto::{Check, Verdict},
};

impl Check {
    /// Returns a check that found nothing wrong in `area`.
    pub fn fine(area: &str, message: impl Into<String>) -> Self {
        Self { area: area.into(), verdict: Verdict::Fine.into(), message: message.into(), fix: String::new() }
    }

    /// Returns a check with a warning, and advice on how to `fix` its cause.
    pub fn warning(area: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning.into(), fix: fix.into(), ..Self::fine(area, message) }
    }

    /// Returns the `problems` that were found with storages, or a single passing check if there are no problems.
    pub fn storage_checks_or_fine(directory: &Directory, problems: Vec<Self>) -> Vec<Self> {
        let message = match directory.all_storages().count() {
            0 => "There are no storages.".into(),
            count => format!(
                "No storage is known to be missing ({count} in all). `yard storage probe` tests a storage from a task."
            ),
        };
        if problems.is_empty() { vec![Self::fine("storages", message)] } else { problems }
    }

    /// Returns a check with a fault, and advice on how to `fix` it.
    pub fn fault(area: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Fault.into(), ..Self::warning(area, message, fix) }
    }
}

/// Checks that there are GPUs, that their nodes are schedulable, and that the quotas promise no more GPUs than exist.
///
/// `has_fixed_size` is false for a cluster that autoscales, where missing GPUs may still appear.
pub fn diagnose_gpus(directory: &Directory, capacity: Option<&ClusterCapacity>, has_fixed_size: bool) -> Vec<Check> {
    let Some(nodes) = capacity.map(ClusterCapacity::nodes) else {
        return vec![Check::fault(
            "GPUs",
            "The server has no information about the nodes.",
            "Fix the launcher's problems first.",
        )];
    };

    let (schedulable, unschedulable): (Vec<_>, Vec<_>) =
        nodes.iter().filter(|node| node.allocatable.gpus > 0).partition(|node| node.is_schedulable());
    let schedulable_gpus =
        |gpu_type: &str| -> u64 { schedulable.iter().map(|node| node.gpus_for_quota_key(gpu_type)).sum() };

    let mut checks = vec![match schedulable_gpus(ANY_GPU_TYPE) {
        0 if has_fixed_size => Check::warning(
            "GPUs",
            "No schedulable node has a GPU.",
            "On Kubernetes, install the device plugin and check kubernetes.gpu_resource; otherwise give --local-gpus.",
        ),
        total => {
            Check::fine("GPUs", format!("Schedulable GPUs: {total}. Nodes with these GPUs: {}.", schedulable.len()))
        }
    }];
    if !unschedulable.is_empty() {
        let message = format!(
            "These nodes have GPUs, but are not schedulable: {}.",
            summarize_names(unschedulable.iter().map(|node| &node.name))
        );
        checks.push(Check::warning("GPUs", message, "`yard node list` says why. Repair, uncordon or release them."));
    }

    // A quota for one type also counts towards the total of all types.
    let mut promised_gpus = BTreeMap::<_, u64>::new();
    let gpu_quotas = directory.all_vcs().flat_map(|vc| vc.message().quota.iter().flat_map(|quota| &quota.gpus));
    for (quota_key, gpus) in gpu_quotas {
        for gpu_type in BTreeSet::from([quota_key.as_str(), ANY_GPU_TYPE]) {
            *promised_gpus.entry(gpu_type).or_default() += u64::from(gpus.unsigned_abs());
        }
    }
    for (gpu_type, gpus) in
        promised_gpus.into_iter().filter(|(gpu_type, gpus)| has_fixed_size && *gpus > schedulable_gpus(gpu_type))
    {
        let message = format!(
            "The quotas promise {} of type {gpu_type}, and the nodes have {}.",
            format_gpus(gpus),
            schedulable_gpus(gpu_type)
        );
        let fix = "Lower quotas with `yard vc update`, or compare the type with those in `yard top nodes`.";
        checks.push(Check::warning("GPUs", message, fix));
    }
    checks
}
