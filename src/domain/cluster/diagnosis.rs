//! The lines of a diagnosis, and those about GPUs.

use std::collections::{BTreeMap, BTreeSet};

use super::node::ClusterCapacity;
use crate::{
    domain::{
        summarize_names,
        tenancy::{directory::Directory, quota::ANY_GPU_TYPE},
    },
    proto::{Check, Verdict},
};

impl Check {
    pub fn fine(area: &str, message: impl Into<String>) -> Self {
        Self { area: area.into(), verdict: Verdict::Fine.into(), message: message.into(), fix: String::new() }
    }

    pub fn warning(area: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Warning.into(), fix: fix.into(), ..Self::fine(area, message) }
    }

    /// `found`, or the line that says that nothing was.
    pub fn storage_checks_or_fine(directory: &Directory, found: Vec<Self>) -> Vec<Self> {
        let fine = match directory.all_storages().count() {
            0 => "There are none.".into(),
            count => format!("None of {count} is known to be missing. `yard storage probe` tries one from a task."),
        };
        if found.is_empty() { vec![Self::fine("storages", fine)] } else { found }
    }

    pub fn fault(area: &str, message: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { verdict: Verdict::Fault.into(), ..Self::warning(area, message, fix) }
    }
}

/// `is_fixed` is false for a cluster that autoscales.
pub fn diagnose_gpus(directory: &Directory, capacity: Option<&ClusterCapacity>, is_fixed: bool) -> Vec<Check> {
    let Some(nodes) = capacity.map(ClusterCapacity::nodes) else {
        return vec![Check::fault(
            "GPUs",
            "The server has not heard of the nodes.",
            "Mend the launcher's faults first.",
        )];
    };
    let (working, idle): (Vec<_>, Vec<_>) =
        nodes.iter().filter(|node| node.allocatable.gpus > 0).partition(|node| node.is_schedulable());
    let offered = |key: &str| -> u64 {
        working
            .iter()
            .filter(|node| key == ANY_GPU_TYPE || node.has_gpu_type(key))
            .map(|node| node.allocatable.gpus)
            .sum()
    };
    let mut checks = vec![match offered(ANY_GPU_TYPE) {
        0 if is_fixed => Check::warning(
            "GPUs",
            "No node that takes work has a GPU.",
            "On Kubernetes, install the device plugin and check kubernetes.gpu_resource; else give --local-gpus.",
        ),
        all => Check::fine("GPUs", format!("GPUs that take work: {all}. Nodes with them: {}.", working.len())),
    }];
    if !idle.is_empty() {
        let message = format!(
            "These nodes have GPUs, but take no work: {}.",
            summarize_names(idle.iter().map(|node| &node.name))
        );
        checks.push(Check::warning("GPUs", message, "Uncordon them, or find out why they are not ready."));
    }
    let mut promised = BTreeMap::<_, u64>::new();
    for (key, gpus) in directory.all_vcs().flat_map(|vc| vc.message().quota.iter().flat_map(|quota| &quota.gpus)) {
        for key in BTreeSet::from([key.as_str(), ANY_GPU_TYPE]) {
            *promised.entry(key).or_default() += u64::from(gpus.unsigned_abs());
        }
    }
    for (key, gpus) in promised.into_iter().filter(|(key, gpus)| is_fixed && *gpus > offered(key)) {
        let message = format!("The quotas promise {gpus} GPUs of type {key}, and the nodes have {}.", offered(key));
        let fix = "Lower quotas with `yard vc update`, or compare the type with those in `yard top nodes`.";
        checks.push(Check::warning("GPUs", message, fix));
    }
    checks
}
