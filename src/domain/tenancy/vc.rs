//! A virtual cluster that has been checked, and the rules that it sets for one task.

use std::time::Duration;

use prost::Message;

use super::{quota::VcQuota, storage::StorageLocation};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            path, quantity,
            quantity::{format_bytes, format_cores},
            time,
            time::format_duration,
        },
        excerpt, spec,
        spec::{
            ParsedSpec, check_count, check_dns_label, check_dns_name, check_label_key, ports::check_service_type,
            replicas::PlacementSpec,
        },
    },
    proto::{Maximums, PodSettings, Resources, TaskKind, TaskSpec, Toleration, User, VirtualCluster},
};

/// The virtual cluster that the first start creates.
pub const DEFAULT_VC: &str = "default";
/// In a restricted virtual cluster, of users who have none. Most images that have a user of their own give it this.
const RESTRICTED_UID: i64 = 1000;
const MAX_VC_BYTES: usize = 256 << 10;

/// Unlike its name, never used again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VcId(pub i64);

impl VcId {
    /// In a set of virtual clusters, stands for all that ever were.
    pub const ANY: Self = Self(0);
}

#[derive(Debug, Clone)]
pub struct Vc {
    message: VirtualCluster,
    pub quota: VcQuota,
    pub maximums: VcMaximums,
}

/// Its `Maximums`, parsed.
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
        if !message.node_log_root.is_empty() {
            path::parse_absolute(&message.node_log_root).at_field("node_log_root")?;
            let is_restricted = message.pod.as_ref().is_some_and(|pod| pod.restricted);
            require(!is_restricted, || "cannot go with `pod.restricted`".into()).at_field("node_log_root")?;
        }
        message
            .allowed_service_types
            .iter()
            .try_for_each(|text| check_service_type(text))
            .at_field("allowed_service_types")?;
        message.pod.iter().try_for_each(check_pod_settings).map_err(|error| error.under_field("pod"))?;
        let quota =
            VcQuota::parse(&message.quota.clone().unwrap_or_default()).map_err(|error| error.under_field("quota"))?;
        let most = parse_maximums(&message.maximums.clone().unwrap_or_default())
            .map_err(|error| error.under_field("maximums"))?;
        Ok(Self { message, quota, maximums: most })
    }

    pub fn message(&self) -> &VirtualCluster {
        &self.message
    }

    pub fn id(&self) -> VcId {
        VcId(self.message.uid)
    }

    pub fn name(&self) -> &str {
        &self.message.name
    }

    pub fn is_restricted(&self) -> bool {
        self.message.pod.as_ref().is_some_and(|pod| pod.restricted)
    }

    /// The user as their pods here have them.
    pub fn effective_pod_user(&self, user: &User) -> User {
        let is_root = self.is_restricted() && user.uid.unwrap_or(0) == 0;
        User { uid: if is_root { Some(RESTRICTED_UID) } else { user.uid }, ..user.clone() }
    }

    /// Whether its pods may mount that place.
    pub fn check_volume(&self, storage: &str, location: &StorageLocation) -> Result<()> {
        let is_allowed = !self.is_restricted()
            || matches!(location, StorageLocation::VolumeClaim(_) | StorageLocation::Bucket { .. });
        let (kind, vc) = (location.storage_type().as_str(), self.name());
        let problem =
            || format!("storage {storage} is of type {kind}, and the restricted pods of {vc} can mount only claims");
        require(is_allowed, problem).map_err(Error::PermissionDenied)
    }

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

    pub(crate) fn check_maximums(&self, spec: &ParsedSpec) -> Result<()> {
        fn check_at_most<T: Ord + Copy>(
            vc: &Vc,
            asked: T,
            most: Option<T>,
            words: fn(T) -> String,
        ) -> Result<(), String> {
            most.filter(|most| asked > *most).map_or(Ok(()), |most| {
                Err(format!("{} is more than the maximum of {} in {}", words(asked), words(most), vc.name()))
            })
        }
        let (need, most) = (spec.requested(), &self.maximums);
        let of_all = |problem| {
            if need.replicas > 1 { format!("{problem}, counting all {} replicas", need.replicas) } else { problem }
        };
        check_at_most(self, need.gpus, most.gpus, |gpus| gpus.to_string())
            .map_err(of_all)
            .at_field("resources.gpus")?;
        check_at_most(self, need.cpu_millis, most.cpu_millis, format_cores)
            .map_err(of_all)
            .at_field("resources.cpu")?;
        check_at_most(self, need.memory_bytes, most.memory_bytes, format_bytes)
            .map_err(of_all)
            .at_field("resources.memory")?;
        check_at_most(self, spec.max_run_time().unwrap_or_default(), most.run_time, format_duration)
            .at_field("max_run_time")
    }

    /// The defaults for what the quota counts. A kind that has none takes a job's, or it would be a way around the
    /// quota.
    fn quota_resource_defaults(&self, kind: TaskKind) -> Resources {
        let quota = self.message.quota.clone().unwrap_or_default();
        let defaults = || [kind, TaskKind::Job].into_iter().filter_map(|kind| self.defaults(kind)?.resources.as_ref());
        Resources {
            cpu: quota.cpu.and_then(|_| defaults().find_map(|default| default.cpu.clone())),
            memory: quota.memory.and_then(|_| defaults().find_map(|default| default.memory.clone())),
            ..Resources::default()
        }
    }

    /// Gives `spec` those, where it asks for nothing.
    pub(crate) fn apply_quota_resource_defaults(&self, kind: TaskKind, spec: &mut TaskSpec) {
        let (default, asked) = (self.quota_resource_defaults(kind), spec.resources.clone().unwrap_or_default());
        if default != Resources::default() {
            spec.resources =
                Some(Resources { cpu: asked.cpu.or(default.cpu), memory: asked.memory.or(default.memory), ..asked });
        }
    }

    /// A quota counts what tasks ask for. A default makes every task ask, so none may undo that with a 0.
    pub(crate) fn check_quota_resources_nonzero(&self, kind: TaskKind, spec: &ParsedSpec) -> Result<()> {
        let default = self.quota_resource_defaults(kind);
        let counted = |default: &Option<String>, need: u64| {
            let problem = || format!("must be more than 0, since {} has a quota for it", self.name());
            require(need > 0 || default.is_none(), problem)
        };
        spec.replicas().requirements_with_counts().try_for_each(|(seat, _)| {
            counted(&default.cpu, seat.requested.cpu_millis).at_field("resources.cpu")?;
            counted(&default.memory, seat.requested.memory_bytes).at_field("resources.memory")
        })
    }

    /// Whether a user who has `active` tasks may have `more`.
    pub fn check_active_tasks(&self, user: &str, active: u64, more: u64) -> Result<()> {
        let Some(most) = self.maximums.active_tasks_per_user.filter(|most| active + more > *most) else {
            return Ok(());
        };
        let many = match more {
            1 => String::new(),
            2 => ". These are 2 more: a job with a log_dir counts twice".into(),
            _ => format!(". These are {more} more"),
        };
        let has = format!("{user} has {active} tasks in {} that have not ended", self.name());
        Err(Error::ResourceExhausted(format!("{has}, and the maximum is {most}; wait, or kill one{many}")))
    }

    pub fn check_exposure(&self, service_type: &str) -> Result<()> {
        let allowed = self.message.allowed_service_types.iter().any(|allowed| allowed == service_type);
        let vc = self.name();
        let problem = || format!("expose: {service_type} is not allowed in virtual cluster {vc}; ask a cluster admin");
        require(allowed, problem).map_err(Error::PermissionDenied)
    }

    pub(crate) fn check_placement(&self, spec: &PlacementSpec) -> Result<()> {
        let denied = |what: String| {
            Error::PermissionDenied(format!("{what} in virtual cluster {}; ask a cluster admin", self.name()))
        };
        let by_default =
            TaskKind::ALL.into_iter().filter_map(|kind| self.defaults(kind)).flat_map(|spec| &spec.tolerations);
        let allowed: Vec<_> = self.message.allowed_tolerations.iter().chain(by_default).collect();
        if let Some(asked) =
            spec.tolerations.iter().find(|asked| !allowed.iter().any(|allowed| toleration_covers(allowed, asked)))
        {
            let taint = if asked.key().is_empty() { "every taint" } else { asked.key() };
            return Err(denied(format!("tolerations: tolerating {taint} in this way is not allowed")));
        }
        if self.message.allow_pod_affinity || !spec.has_pod_affinity() {
            Ok(())
        } else {
            Err(denied("affinity: pod affinity is not allowed".into()))
        }
    }
}

/// Whether `allowed` tolerates every taint that `asked` does, for at least as long.
fn toleration_covers(allowed: &Toleration, asked: &Toleration) -> bool {
    let any_value = |toleration: &Toleration| toleration.operator() == "Exists";
    let seconds = |toleration: &Toleration| toleration.toleration_seconds.unwrap_or(i64::MAX);
    ["", asked.key()].contains(&allowed.key())
        && ["", asked.effect()].contains(&allowed.effect())
        && (any_value(allowed) || (!any_value(asked) && allowed.value() == asked.value()))
        && seconds(asked) <= seconds(allowed)
}

fn parse_maximums(maximums: &Maximums) -> Result<VcMaximums> {
    let count = |count: Option<i32>| count.map(|count| check_count(count, i32::MAX)).transpose();
    let most = VcMaximums {
        cpu_millis: maximums.cpu.as_deref().map(quantity::parse_cpu_millis).transpose().at_field("cpu")?,
        memory_bytes: maximums.memory.as_deref().map(quantity::parse_bytes).transpose().at_field("memory")?,
        gpus: count(maximums.gpus).at_field("gpus")?,
        run_time: maximums.run_time.as_deref().map(time::parse_duration).transpose().at_field("run_time")?,
        active_tasks_per_user: count(maximums.active_tasks_per_user).at_field("active_tasks_per_user")?,
        idle_timeout: maximums
            .idle_timeout
            .as_deref()
            .map(time::parse_duration)
            .transpose()
            .at_field("idle_timeout")?,
    };
    for (field, zero) in [
        ("memory", most.memory_bytes == Some(0)),
        ("run_time", most.run_time == Some(Duration::ZERO)),
        ("idle_timeout", most.idle_timeout == Some(Duration::ZERO)),
    ] {
        require(!zero, || "must be more than 0; leave it out for no limit".into()).at_field(field)?;
    }
    Ok(most)
}

fn check_pod_settings(pod: &PodSettings) -> Result<()> {
    require(!(pod.restricted && pod.host_network), || "cannot go with `restricted`".into()).at_field("host_network")?;
    for (field, name) in [("service_account", &pod.service_account), ("runtime_class", &pod.runtime_class)] {
        if !name.is_empty() {
            check_dns_name(name).at_field(field)?;
        }
    }
    pod.annotations.keys().try_for_each(|key| {
        let ours = require(!key.starts_with("marshalyard.io/"), || "is Marshalyard's own".into());
        ours.and(check_label_key(key)).at_field(format_args!("annotations.{}", excerpt(key, 60)))
    })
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
        let (all, other) = (json!({"operator": "Exists"}), json!({"key": "spot2", "operator": "Exists"}));
        let for_ever = json!({"key": "spot", "value": "yes", "effect": "NoExecute"});
        let any_effect = json!({"key": "spot", "value": "yes"});
        // Each covers those before it, and none after it.
        let widening = [spot, for_ever, any_effect, any_spot.clone(), all].map(message_from_json::<Toleration>);
        for (row, allowed) in widening.iter().enumerate() {
            for (column, asked) in widening.iter().enumerate() {
                assert_eq!(toleration_covers(allowed, asked), column <= row, "{allowed:?} {asked:?}");
            }
        }
        assert!(!toleration_covers(&message_from_json(any_spot), &message_from_json(other)));
    }
}
