//! Validates the settings of a virtual cluster, which is a team's share of the cluster, and checks a task against those
//! settings.

use std::time::Duration;

use prost::Message;

use super::{
    pod_policy::{PodPatch, check_pod_settings, check_registry, is_image_in_registry},
    quota::VcQuota,
    storage::StorageLocation,
};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id, path,
            path::strip_folder_prefix,
            quantity,
            quantity::{format_bytes, format_cores},
            time,
            time::format_duration,
        },
        spec,
        spec::{
            ParsedSpec, check_count, check_dns_label, check_dns_name,
            extended_resources::{EPHEMERAL_STORAGE, check_extended_resource_name},
            ports::check_service_type,
            replicas::ReplicaRequirements,
        },
    },
    proto::{Maximums, Resources, Task, TaskKind, TaskSpec, Toleration, User, VirtualCluster},
};

/// The virtual cluster that the server's first start creates.
pub const DEFAULT_VC: &str = "default";
/// The uid that a restricted pod runs as if its owner has no uid, or has uid 0. Most images that have a user of their
/// own give it this uid.
const RESTRICTED_UID: i64 = 1000;
const MAX_VC_BYTES: usize = 256 << 10;

/// A virtual cluster whose settings have been validated, with its quota and maximums parsed.
#[derive(Debug, Clone)]
pub struct Vc {
    message: VirtualCluster,
    pub quota: VcQuota,
    pub maximums: VcMaximums,
    pub gpu_idle_timeout: Option<Duration>,
    pub pod_patch: Option<PodPatch>,
}

/// A virtual cluster's `Maximums`, parsed: the limits on a single task, and on one user's number of tasks. `None` means
/// no limit.
#[derive(Debug, Clone)]
pub struct VcMaximums {
    cpu_millis: Option<u64>,
    pub memory_bytes: Option<u64>,
    gpus: Option<u64>,
    run_time: Option<Duration>,
    pub active_tasks_per_user: Option<u64>,
    pub idle_timeout: Option<Duration>,
}

impl Vc {
    pub fn parse(message: VirtualCluster) -> Result<Self> {
        check_dns_label(&message.name).at_field("name")?;
        require(message.encoded_len() <= MAX_VC_BYTES, || "the settings are larger than the limit of 256Ki".into())
            .at_field("name")?;
        if !message.namespace.is_empty() {
            check_dns_label(&message.namespace).at_field("namespace")?;
        }
        for (field, names) in
            [("allowed_secrets", &message.allowed_secrets), ("image_pull_secrets", &message.image_pull_secrets)]
        {
            names.iter().try_for_each(|name| check_dns_name(name)).at_field(field)?;
        }
        spec::check_tolerations("allowed_tolerations", &message.allowed_tolerations)?;
        for name in &message.allowed_extended_resources {
            check_extended_resource_name(name).at_field("allowed_extended_resources")?;
        }
        if !message.node_log_root.is_empty() {
            path::parse_absolute(&message.node_log_root).at_field("node_log_root")?;
            let is_restricted = message.pod.as_ref().is_some_and(|pod| pod.restricted);
            require(!is_restricted, || "cannot be combined with `pod.restricted`".into()).at_field("node_log_root")?;
        }
        for service_type in &message.allowed_service_types {
            check_service_type(service_type).at_field("allowed_service_types")?;
        }
        for registry in &message.allowed_registries {
            check_registry(registry).at_field("allowed_registries")?;
        }
        let pod_patch =
            message.pod.as_ref().map_or(Ok(None), check_pod_settings).map_err(|error| error.under_field("pod"))?;

        let quota =
            VcQuota::parse(&message.quota.clone().unwrap_or_default()).map_err(|error| error.under_field("quota"))?;
        let maximums = parse_maximums(&message.maximums.clone().unwrap_or_default())
            .map_err(|error| error.under_field("maximums"))?;
        let gpu_idle_timeout =
            message.gpu_idle_timeout.as_deref().map(time::parse_duration).transpose().at_field("gpu_idle_timeout")?;
        require(gpu_idle_timeout != Some(Duration::ZERO), || "must be more than 0; leave it out for no limit".into())
            .at_field("gpu_idle_timeout")?;
        Ok(Self { message, quota, maximums, gpu_idle_timeout, pod_patch })
    }

    /// The settings as they are stored.
    pub fn message(&self) -> &VirtualCluster {
        &self.message
    }

    pub fn id(&self) -> id::VcId {
        id::VcId(self.message.uid)
    }

    pub fn name(&self) -> &str {
        &self.message.name
    }

    /// Whether the virtual cluster's pods must pass Kubernetes' Pod Security level `restricted`. Such pods never run as
    /// root, and the only storages that they can mount are volume claims.
    pub fn is_restricted(&self) -> bool {
        self.message.pod.as_ref().is_some_and(|pod| pod.restricted)
    }

    /// Returns `user` with the uid that the user's pods run as in this virtual cluster. A restricted pod never runs as
    /// root.
    pub fn effective_pod_user(&self, user: &User) -> User {
        let must_replace_root = self.is_restricted() && user.uid.unwrap_or(0) == 0;
        User { uid: if must_replace_root { Some(RESTRICTED_UID) } else { user.uid }, ..user.clone() }
    }

    /// Checks that the virtual cluster's pods may use the storage at `location`.
    pub fn check_volume(&self, storage: &str, location: &StorageLocation) -> Result<()> {
        let is_allowed = !self.is_restricted()
            || matches!(location, StorageLocation::VolumeClaim(_) | StorageLocation::Bucket { .. });
        let kind = location.storage_type().as_str();
        let vc = self.name();
        let problem = || {
            format!("storage {storage} is of type {kind}, and the restricted pods of {vc} can mount only volume claims")
        };
        require(is_allowed, problem).map_err(Error::PermissionDenied)
    }

    /// Whether `location` in this virtual cluster and `other_location` in `other_vc` share files, as far as their URLs
    /// tell.
    pub(crate) fn locations_overlap(
        &self,
        location: &StorageLocation,
        other_vc: &Vc,
        other_location: &StorageLocation,
    ) -> bool {
        let are_nested = |a: &str, b: &str| strip_folder_prefix(a, b).or(strip_folder_prefix(b, a)).is_some();
        match (location, other_location) {
            (StorageLocation::VolumeClaim(a), StorageLocation::VolumeClaim(b)) => {
                // An empty namespace means the server's own, which could be any namespace.
                let namespaces = [self, other_vc].map(|vc| vc.message().namespace.as_str());
                a == b && (namespaces[0] == namespaces[1] || namespaces.contains(&""))
            }
            (
                StorageLocation::Nfs { server, path },
                StorageLocation::Nfs { server: other_server, path: other_path },
            ) => server == other_server && are_nested(path, other_path),
            (StorageLocation::HostPath(a), StorageLocation::HostPath(b)) => are_nested(a, b),
            _ => false,
        }
    }

    /// Whether `task`, which belongs to this virtual cluster, is given the storage `name` or a folder on it.
    pub fn task_uses_storage(&self, task: &Task, name: &str) -> bool {
        let spec = task.spec.clone().unwrap_or_default();
        let has_home = spec.job_path.is_some() || spec.work_path.is_some();
        (has_home && self.message.home_storage == name)
            || (spec.data_path.is_some() && self.message.data_storage == name)
            || spec.mounts.iter().any(|mount| mount.storage() == name)
            || task.log_folders.iter().any(|folder| folder.storage == name)
            || task.input_folders.iter().any(|folder| folder.storage == name)
    }

    /// The partial spec that every task of this kind is merged over.
    pub fn defaults(&self, kind: TaskKind) -> Option<&TaskSpec> {
        let defaults = self.message.defaults.as_ref()?;
        match kind {
            TaskKind::Job => defaults.job.as_ref(),
            TaskKind::Notebook => defaults.notebook.as_ref(),
            TaskKind::Shell => defaults.shell.as_ref(),
            TaskKind::Tensorboard => defaults.tensorboard.as_ref(),
            TaskKind::Unspecified => None,
        }
    }

    /// Checks a task's resources, summed over its replicas, and its run time against the virtual cluster's maximums.
    pub(crate) fn check_maximums(&self, spec: &ParsedSpec) -> Result<()> {
        let total = spec.requested();
        let maximums = &self.maximums;
        let mention_replicas = |problem| {
            if total.replicas > 1 { format!("{problem}, counting all {} replicas", total.replicas) } else { problem }
        };

        self.check_at_most(total.gpus, maximums.gpus, |gpus| gpus.to_string())
            .map_err(mention_replicas)
            .at_field("resources.gpus")?;
        self.check_at_most(total.cpu_millis, maximums.cpu_millis, format_cores)
            .map_err(mention_replicas)
            .at_field("resources.cpu")?;
        self.check_at_most(total.memory_bytes, maximums.memory_bytes, format_bytes)
            .map_err(mention_replicas)
            .at_field("resources.memory")?;
        self.check_at_most(spec.keep_on_failure(), maximums.idle_timeout, format_duration)
            .at_field("keep_on_failure")?;
        self.check_max_run_time(spec)
    }

    /// Checks the spec's `max_run_time` against the maximum.
    pub(crate) fn check_max_run_time(&self, spec: &ParsedSpec) -> Result<()> {
        self.check_at_most(spec.max_run_time().unwrap_or_default(), self.maximums.run_time, format_duration)
            .at_field("max_run_time")
    }

    /// Fails if `value` is above `maximum`. `format` writes both amounts for the message.
    fn check_at_most<T: Ord + Copy>(
        &self,
        value: T,
        maximum: Option<T>,
        format: fn(T) -> String,
    ) -> Result<(), String> {
        match maximum {
            Some(maximum) if value > maximum => {
                Err(format!("{} is more than the maximum of {} in {}", format(value), format(maximum), self.name()))
            }
            _ => Ok(()),
        }
    }

    /// The default CPU and memory for a kind of task. Each is set only if the quota limits that resource. A kind
    /// without a default of its own takes the default for jobs, because its tasks would otherwise ask for nothing and
    /// so escape the quota.
    fn quota_resource_defaults(&self, kind: TaskKind) -> Resources {
        let quota = self.message.quota.clone().unwrap_or_default();
        let defaults = || [kind, TaskKind::Job].into_iter().filter_map(|kind| self.defaults(kind)?.resources.as_ref());
        Resources {
            cpu: quota.cpu.and_then(|_| defaults().find_map(|default| default.cpu.clone())),
            memory: quota.memory.and_then(|_| defaults().find_map(|default| default.memory.clone())),
            ..Resources::default()
        }
    }

    /// Fills in the default CPU and memory where `spec` leaves them unset and the quota limits them.
    pub(crate) fn apply_quota_resource_defaults(&self, kind: TaskKind, spec: &mut TaskSpec) {
        let defaults = self.quota_resource_defaults(kind);
        if defaults != Resources::default() {
            let resources = spec.resources.get_or_insert_default();
            resources.cpu = resources.cpu.take().or(defaults.cpu);
            resources.memory = resources.memory.take().or(defaults.memory);
        }
    }

    /// Refuses a request for 0 CPU or memory if that resource has both a quota and a default. A quota counts only what
    /// tasks ask for. The default makes every task ask for some of the resource, and an explicit 0 would let a task
    /// escape the quota.
    pub(crate) fn check_quota_resources_nonzero(&self, kind: TaskKind, spec: &ParsedSpec) -> Result<()> {
        let defaults = self.quota_resource_defaults(kind);
        let check_nonzero = |default: &Option<String>, amount: u64| {
            let problem = || format!("must be more than 0, since {} has a quota for it", self.name());
            require(amount > 0 || default.is_none(), problem)
        };
        for (requirements, _) in spec.replicas().requirements_with_counts() {
            check_nonzero(&defaults.cpu, requirements.requested.cpu_millis).at_field("resources.cpu")?;
            check_nonzero(&defaults.memory, requirements.requested.memory_bytes).at_field("resources.memory")?;
        }
        Ok(())
    }

    /// Checks that a user may submit `added` more tasks. `active` is the number of the user's tasks that have not
    /// ended.
    pub fn check_active_tasks(&self, user: &str, active: u64, added: u64) -> Result<()> {
        let Some(maximum) = self.maximums.active_tasks_per_user.filter(|maximum| active + added > *maximum) else {
            return Ok(());
        };

        let added_note = match added {
            1 => String::new(),
            2 => ". This submission adds 2 more: a job with a log_dir counts twice".into(),
            _ => format!(". This submission adds {added} more"),
        };
        let (tasks, have) = if active == 1 { ("task", "has") } else { ("tasks", "have") };
        let usage = format!("{user} has {active} {tasks} in {} that {have} not ended", self.name());
        Err(Error::ResourceExhausted(format!("{usage}, and the maximum is {maximum}; wait, or kill one{added_note}")))
    }

    /// Checks that `image` comes from a registry that the virtual cluster allows.
    pub(crate) fn check_image_registry(&self, image: &str) -> Result<()> {
        let registries = &self.message.allowed_registries;
        let is_allowed = registries.is_empty() || registries.iter().any(|entry| is_image_in_registry(image, entry));
        let vc = self.name();
        let problem = || format!("image: {image} is not allowed in {vc}; use an image from {}", registries.join(", "));
        require(is_allowed, problem).map_err(Error::PermissionDenied)
    }

    /// Checks that a task may expose an endpoint through a Kubernetes Service of this type.
    pub fn check_exposure(&self, service_type: &str) -> Result<()> {
        let allowed = self.message.allowed_service_types.iter().any(|allowed| allowed == service_type);
        let vc = self.name();
        let problem = || format!("expose: {service_type} is not allowed in virtual cluster {vc}; ask a cluster admin");
        require(allowed, problem).map_err(Error::PermissionDenied)
    }

    /// Checks that the virtual cluster allows a replica's tolerations, its pod affinity and its extended resources. The
    /// tolerations in the virtual cluster's own defaults are always allowed.
    pub(crate) fn check_replica_requirements(&self, requirements: &ReplicaRequirements) -> Result<()> {
        let placement = &requirements.placement;
        let denied = |problem: String| {
            Error::PermissionDenied(format!("{problem} in virtual cluster {}; ask a cluster admin", self.name()))
        };

        let default_tolerations =
            TaskKind::ALL.into_iter().filter_map(|kind| self.defaults(kind)).flat_map(|spec| &spec.tolerations);
        let allowed: Vec<_> = self.message.allowed_tolerations.iter().chain(default_tolerations).collect();
        for requested in &placement.tolerations {
            if !allowed.iter().any(|allowed| toleration_covers(allowed, requested)) {
                let taint = if requested.key().is_empty() { "every taint" } else { requested.key() };
                return Err(denied(format!("tolerations: tolerating {taint} in this way is not allowed")));
            }
        }

        if placement.has_pod_affinity() && !self.message.allow_pod_affinity {
            return Err(denied("affinity: pod affinity is not allowed".into()));
        }
        for (name, _) in requirements.extended.iter().filter(|(name, _)| *name != EPHEMERAL_STORAGE) {
            if !self.message.allowed_extended_resources.iter().any(|allowed| allowed == name) {
                return Err(denied(format!("resources.extended: {name} is not allowed")));
            }
        }
        Ok(())
    }
}

/// Whether `allowed` tolerates every taint that `requested` does, for at least as long.
fn toleration_covers(allowed: &Toleration, requested: &Toleration) -> bool {
    let matches_any_value = |toleration: &Toleration| toleration.operator() == "Exists";
    let seconds = |toleration: &Toleration| toleration.toleration_seconds.unwrap_or(i64::MAX);
    ["", requested.key()].contains(&allowed.key())
        && ["", requested.effect()].contains(&allowed.effect())
        && (matches_any_value(allowed) || (!matches_any_value(requested) && allowed.value() == requested.value()))
        && seconds(requested) <= seconds(allowed)
}

fn parse_maximums(maximums: &Maximums) -> Result<VcMaximums> {
    let parse_count = |count: Option<i32>| count.map(|count| check_count(count, i32::MAX)).transpose();
    let parse_duration = |text: Option<&str>| text.map(time::parse_duration).transpose();
    let parsed = VcMaximums {
        cpu_millis: maximums.cpu.as_deref().map(quantity::parse_cpu_millis).transpose().at_field("cpu")?,
        memory_bytes: maximums.memory.as_deref().map(quantity::parse_bytes).transpose().at_field("memory")?,
        gpus: parse_count(maximums.gpus).at_field("gpus")?,
        run_time: parse_duration(maximums.run_time.as_deref()).at_field("run_time")?,
        active_tasks_per_user: parse_count(maximums.active_tasks_per_user).at_field("active_tasks_per_user")?,
        idle_timeout: parse_duration(maximums.idle_timeout.as_deref()).at_field("idle_timeout")?,
    };
    for (field, is_zero) in [
        ("memory", parsed.memory_bytes == Some(0)),
        ("run_time", parsed.run_time == Some(Duration::ZERO)),
        ("idle_timeout", parsed.idle_timeout == Some(Duration::ZERO)),
    ] {
        require(!is_zero, || "must be more than 0; leave it out for no limit".into()).at_field(field)?;
    }
    Ok(parsed)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::message_from_json;

    #[test]
    fn a_toleration_is_allowed_only_if_it_opens_no_further_node() {
        let spot = json!({"key": "spot", "value": "yes", "effect": "NoExecute", "tolerationSeconds": 60});
        let any_spot = json!({"key": "spot", "operator": "Exists"});
        let all = json!({"operator": "Exists"});
        let other = json!({"key": "spot2", "operator": "Exists"});
        let for_ever = json!({"key": "spot", "value": "yes", "effect": "NoExecute"});
        let any_effect = json!({"key": "spot", "value": "yes"});
        // Each toleration covers itself and the earlier tolerations in this list, and none of the later ones.
        let widening = [spot, for_ever, any_effect, any_spot.clone(), all].map(message_from_json::<Toleration>);
        for (row, allowed) in widening.iter().enumerate() {
            for (column, requested) in widening.iter().enumerate() {
                assert_eq!(toleration_covers(allowed, requested), column <= row, "{allowed:?} {requested:?}");
            }
        }
        assert!(!toleration_covers(&message_from_json(any_spot), &message_from_json(other)));
    }
}
