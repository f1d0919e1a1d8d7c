//! This module works out which replicas a spec has, what each replica needs, and where each may run. A replica is one
//! pod, or one local process, of a task. Its rank is its position among all the task's replicas, counting from 0.
//!
//! A spec does not list its replicas. Either a framework such as `tensorflow` implies the roles and their counts, or
//! `roles` gives a `count` for each role, or the task is the single replica `main-0`. Resources and placement can then
//! be set at three levels: the job, a role, and one index of a role. The most specific level wins. `resources` merges
//! field by field, and a node selector, an affinity or a list of tolerations is replaced whole.
//!
//! ```yaml
//! tensorflow: {workers: 2, ps: 1}
//! resources: {cpu: 1, gpus: 1}
//! roles:
//!   ps: {resources: {gpus: 0}}
//!   worker: {replicas: [{index: 1, resources: {cpu: 3}}]}
//! ```
//!
//! This spec has `chief-0`, `worker-0`, `worker-1` and `ps-0`, with the ranks 0 to 3. Each has one CPU and one GPU,
//! except that `worker-1` has three CPUs and `ps-0` has no GPU.
//!
//! [`ReplicaLayout`] holds the result by role and not by replica, so thousands of equal replicas take little memory.

use std::collections::BTreeMap;

use prost::Message;

pub use super::roles::{CHIEF_ROLE, EVALUATOR_ROLE, MAIN_ROLE, MAX_LISTED_PEERS, WORKER_ROLE, canonical_name};
use super::{
    extended_resources::ExtendedAmounts,
    parse_requested_resources, placement,
    roles::{check_custom_role_name, check_replica_count},
};
use crate::{
    domain::{
        Error, Result,
        base::{
            amount::ResourceAmount,
            error::{AtField, require},
        },
        excerpt, quoted,
    },
    proto::{Affinity, ReplicaSpec, Resources, RoleSpec, TaskSpec, Toleration},
};

const MAX_ROLES: usize = 32;
/// The limit on the spec's size times its number of replicas. Each replica's pod or process definition repeats
/// the spec.
const MAX_TOTAL_DEFINITION_BYTES: usize = 64 << 20;

/// The fields of a spec that decide where a replica may run: its resources and its rules for nodes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PlacementSpec {
    pub resources: Resources,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Option<Affinity>,
    pub tolerations: Vec<Toleration>,
}

/// Implements `From<&Message>` for each of the messages that have the fields of a [`PlacementSpec`].
macro_rules! impl_placement_spec_from {
    ($($message:ty),*) => {$(
        impl From<&$message> for PlacementSpec {
            fn from(message: &$message) -> Self {
                Self {
                    resources: message.resources.clone().unwrap_or_default(),
                    node_selector: message.node_selector.clone(),
                    affinity: message.affinity.clone(),
                    tolerations: message.tolerations.clone(),
                }
            }
        }
    )*};
}
impl_placement_spec_from!(TaskSpec, RoleSpec, ReplicaSpec);

impl PlacementSpec {
    /// Whether the placement depends on other pods, through pod affinity or anti-affinity.
    pub fn has_pod_affinity(&self) -> bool {
        self.affinity.iter().any(|rules| rules.pod_affinity.is_some() || rules.pod_anti_affinity.is_some())
    }

    /// Fills in from `base` whatever this placement leaves unset.
    fn with_defaults_from(self, base: &Self) -> Self {
        let own = self.resources;
        let inherited = base.resources.clone();
        Self {
            resources: Resources {
                cpu: own.cpu.or(inherited.cpu),
                cpu_limit: own.cpu_limit.or(inherited.cpu_limit),
                memory: own.memory.or(inherited.memory),
                gpus: own.gpus.or(inherited.gpus),
                gpu_type: own.gpu_type.or(inherited.gpu_type),
                extended: inherited.extended.into_iter().chain(own.extended).collect(),
                ephemeral_storage: own.ephemeral_storage.or(inherited.ephemeral_storage),
            },
            node_selector: if self.node_selector.is_empty() { base.node_selector.clone() } else { self.node_selector },
            affinity: self.affinity.or_else(|| base.affinity.clone()),
            tolerations: if self.tolerations.is_empty() { base.tolerations.clone() } else { self.tolerations },
        }
    }
}

/// A replica's checked placement, with its resources parsed into numbers.
#[derive(Debug, Clone, PartialEq)]
pub struct ReplicaRequirements {
    pub placement: PlacementSpec,
    pub requested: ResourceAmount,
    pub extended: ExtendedAmounts,
}

impl ReplicaRequirements {
    fn from_placement(placement: PlacementSpec) -> Result<Self> {
        placement::check_placement(&placement.node_selector, &placement.affinity, &placement.tolerations)?;
        let under_resources = |error: Error| error.under_field("resources");
        let requested = parse_requested_resources(&placement.resources).map_err(under_resources)?;
        let extended = ExtendedAmounts::from_resources(&placement.resources).map_err(under_resources)?;
        Ok(Self { placement, requested, extended })
    }
}

/// The replicas of one role.
#[derive(Debug, Clone, PartialEq)]
struct RoleLayout {
    name: String,
    count: i32,
    /// The requirements of each replica that has no entry in `overrides_by_index`.
    default_requirements: ReplicaRequirements,
    overrides_by_index: BTreeMap<i32, ReplicaRequirements>,
}

/// All replicas of a spec, grouped by role and in rank order. There is at least one replica.
#[derive(Debug, Clone, PartialEq)]
pub struct ReplicaLayout(Vec<RoleLayout>);

fn role_field_path(name: &str) -> String {
    format!("roles.{}", excerpt(name, 60))
}

impl TaskSpec {
    /// Renames the role `master` to `chief`, and refuses a spec that has both.
    pub(in crate::domain) fn rename_master_to_chief(&mut self) -> Result<()> {
        let replaced_chief = self.roles.remove("master").and_then(|role| self.roles.insert(CHIEF_ROLE.into(), role));
        require(replaced_chief.is_none(), || "is another name for `chief`; give only one of the two".into())
            .at_field("roles.master")
    }

    /// Returns each role that the spec can have with its number of replicas, in rank order. A count may be 0.
    fn role_counts(&self) -> Result<Vec<(&str, i32)>> {
        self.check_at_most_one_framework()?;
        let counted_roles = Vec::from_iter(self.roles.iter().filter(|(_, role)| role.count.is_some()));

        if let Some(framework) = self.frameworks().next() {
            if let Some((name, _)) = counted_roles.first() {
                return Err(Error::invalid(
                    role_field_path(name) + ".count",
                    format!("`{}` says which roles there are; set their counts under it", framework.field_name()),
                ));
            }
            return framework.role_counts(self);
        }
        if counted_roles.is_empty() {
            return Ok(vec![(MAIN_ROLE, 1)]);
        }

        let mut counts = Vec::new();
        for (name, role) in counted_roles {
            let field = role_field_path(name);
            check_custom_role_name(name).at_field(&field)?;
            counts.push((name.as_str(), check_replica_count(role.count, 0, &format!("{field}.count"))?));
        }
        // The chief comes first. The sort is stable, so the other roles stay in the order of their names.
        counts.sort_by_key(|(name, _)| *name != CHIEF_ROLE);
        Ok(counts)
    }

    /// Checks that this spec has every role that `sent` mentions. `sent` is the spec as the user sent it, and this spec
    /// is the result of merging `sent` with its template and defaults.
    ///
    /// A template may describe roles that a job does not have, but in the user's own spec such a role is a mistake.
    pub(in crate::domain) fn check_sent_roles_exist(&self, sent: &Self) -> Result<()> {
        let role_names = Vec::from_iter(self.role_counts()?.into_iter().map(|(name, _)| name));
        let hint = if self.framework_name().is_some() { "" } else { ". Give a `count`, or a framework" };
        sent.roles.keys().try_for_each(|name| {
            let problem = || format!("the job has no such role; it has {}{hint}", role_names.join(", "));
            require(role_names.contains(&canonical_name(name).as_str()), problem).at_field(role_field_path(name))
        })
    }

    /// Returns what all replicas request together, or zero if the spec is not valid.
    pub fn total_requested(&self) -> ResourceAmount {
        ReplicaLayout::from_spec(self).and_then(|replicas| replicas.total_requested()).unwrap_or_default()
    }

    /// Returns the placement of the first replica, or the job's own placement if the spec is not valid.
    pub fn first_replica_placement(&self) -> PlacementSpec {
        let Ok(layout) = ReplicaLayout::from_spec(self) else { return self.into() };
        let (_, _, requirements) = layout.first();
        requirements.placement.clone()
    }

    /// Returns the GPU type that the spec asks for. It is empty if any type will do, or if the spec is not valid.
    pub fn gpu_type(&self) -> String {
        ReplicaLayout::from_spec(self).map(|replicas| replicas.gpu_type().to_owned()).unwrap_or_default()
    }
}

impl RoleLayout {
    fn from_spec(name: &str, count: i32, spec: &RoleSpec, job_placement: &PlacementSpec) -> Result<Self> {
        let placement = PlacementSpec::from(spec).with_defaults_from(job_placement);
        let default_requirements = ReplicaRequirements::from_placement(placement)?;
        let mut role = Self { name: name.to_owned(), count, default_requirements, overrides_by_index: BTreeMap::new() };
        for (position, replica) in spec.replicas.iter().enumerate() {
            role.add_override(replica).map_err(|error| error.under_field(&format!("replicas[{position}]")))?;
        }
        Ok(role)
    }

    /// Records the requirements of one replica that differs from the rest of the role.
    fn add_override(&mut self, replica: &ReplicaSpec) -> Result<()> {
        let index = replica.index.ok_or_else(|| Error::invalid("index", "is missing"))?;
        require((0..self.count).contains(&index), || {
            format!("{index} is out of range; the job has {} of the role {}, counted from 0", self.count, self.name)
        })
        .at_field("index")?;

        let placement = PlacementSpec::from(replica).with_defaults_from(&self.default_requirements.placement);
        let earlier_override = self.overrides_by_index.insert(index, ReplicaRequirements::from_placement(placement)?);
        require(earlier_override.is_none(), || format!("{index} is given twice")).at_field("index")
    }
}

/// Checks the limits on a spec's number of roles, and on its `total` number of replicas.
fn check_layout_size(spec: &TaskSpec, total: usize) -> Result<()> {
    require(spec.roles.len() <= MAX_ROLES, || format!("there are more than the limit of {MAX_ROLES} roles"))
        .at_field("roles")?;

    let field = spec.framework_name().unwrap_or("roles");
    require(total > 0, || "every `count` is 0, so there is nothing to run".into()).at_field(field)?;
    for framework in spec.frameworks() {
        framework.check_total_replicas(total).at_field(field)?;
    }
    let too_large = || format!("{total} copies of this spec are more than the limit of 64Mi; put less in the spec");
    require(total.saturating_mul(spec.encoded_len()) <= MAX_TOTAL_DEFINITION_BYTES, too_large).at_field(field)
}

impl ReplicaLayout {
    /// Lays out the replicas of `spec`, and checks their counts, resources and placement.
    pub fn from_spec(spec: &TaskSpec) -> Result<Self> {
        let job_placement = ReplicaRequirements::from_placement(spec.into())?.placement;
        let role_counts = spec.role_counts()?;
        check_layout_size(spec, role_counts.iter().map(|(_, count)| *count as usize).sum())?;

        let empty_role_spec = RoleSpec::default();
        let mut roles = Vec::new();
        for (name, count) in role_counts {
            let role_spec = spec.roles.get(name).unwrap_or(&empty_role_spec);
            let role = RoleLayout::from_spec(name, count, role_spec, &job_placement);
            roles.push(role.map_err(|error| error.under_field(&role_field_path(name)))?);
        }
        roles.retain(|role| role.count > 0);

        let layout = Self(roles);
        layout.check_single_gpu_type()?;
        Ok(layout)
    }

    fn check_single_gpu_type(&self) -> Result<()> {
        let first_type = self.gpu_type();
        let Some(other_type) = self.requested_gpu_types().find(|gpu_type| *gpu_type != first_type) else {
            return Ok(());
        };
        let [first, other] = [first_type, other_type].map(|name| if name.is_empty() { "any" } else { name });
        Err(Error::invalid("roles", format!("all GPUs of a job must be of one type, not {first} and {other}")))
    }

    /// Yields the GPU types that the replicas with GPUs ask for. A type may be yielded more than once.
    fn requested_gpu_types(&self) -> impl Iterator<Item = &str> {
        self.requirements_with_counts()
            .filter(|(requirements, _)| requirements.requested.gpus > 0)
            .map(|(requirements, _)| requirements.placement.resources.gpu_type())
    }

    /// Yields the role, the index and the requirements of each replica, in rank order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i32, &ReplicaRequirements)> {
        self.0.iter().flat_map(|role| {
            (0..role.count).map(move |index| {
                (role.name.as_str(), index, role.overrides_by_index.get(&index).unwrap_or(&role.default_requirements))
            })
        })
    }

    /// Returns the role, the index and the requirements of the replica with rank 0.
    pub fn first(&self) -> (&str, i32, &ReplicaRequirements) {
        self.iter().next().expect("a spec has a replica")
    }

    /// Yields the name and the number of replicas of each role, in rank order.
    pub fn roles(&self) -> impl Iterator<Item = (&str, i32)> {
        self.0.iter().map(|role| (role.name.as_str(), role.count))
    }

    /// Yields each role's default requirements and each override, with the number of replicas that use them.
    /// Requirements that no replica uses are left out.
    pub fn requirements_with_counts(&self) -> impl Iterator<Item = (&ReplicaRequirements, u64)> {
        let counted = self.0.iter().flat_map(|role| {
            let default_count = role.count as u64 - role.overrides_by_index.len() as u64;
            let overrides = role.overrides_by_index.values().map(|requirements| (requirements, 1));
            [(&role.default_requirements, default_count)].into_iter().chain(overrides)
        });
        counted.filter(|(_, count)| *count > 0)
    }

    /// Returns the GPU type that the replicas with GPUs ask for, or the first replica's type if no replica has GPUs.
    /// The result is empty if any type will do.
    pub fn gpu_type(&self) -> &str {
        let (_, _, first_requirements) = self.first();
        self.requested_gpu_types().next().unwrap_or(first_requirements.placement.resources.gpu_type())
    }

    /// Returns what all replicas request together. Fails if the sum is too large to store.
    pub fn total_requested(&self) -> Result<ResourceAmount> {
        let total =
            self.requirements_with_counts().try_fold(ResourceAmount::default(), |sum, (requirements, count)| {
                sum.checked_add(requirements.requested.checked_mul(count)?)
            });
        let fits_in_database = |total: &ResourceAmount| total.cpu_millis.max(total.memory_bytes) <= i64::MAX as u64;
        total
            .filter(fits_in_database)
            .ok_or_else(|| Error::invalid("resources", "the replicas together need more than any cluster has"))
    }

    /// Checks that `name`, such as `worker-1`, names one of the replicas. The empty name means the first replica.
    pub fn check_replica_name(&self, name: &str) -> Result<(), String> {
        let canonical = canonical_name(name);
        let (wanted_role, index_text) = canonical.rsplit_once('-').unwrap_or_default();
        // An index has one spelling, so `worker-02` names no replica.
        let index = index_text.parse::<i32>().ok().filter(|index| index.to_string() == index_text);
        let exists = index
            .is_some_and(|index| self.roles().any(|(role, count)| role == wanted_role && (0..count).contains(&index)));
        if name.is_empty() || exists {
            return Ok(());
        }

        let ranges = Vec::from_iter(self.roles().map(|(role, count)| match count {
            1 => format!("{role}-0"),
            _ => format!("{role}-0 to {role}-{}", count - 1),
        }));
        Err(format!("there is no {}; the task has only {}", quoted(name), ranges.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::domain::{fixtures::message_from_json, spec::ParsedSpec};

    fn parse(fields: Value) -> Result<ParsedSpec> {
        ParsedSpec::parse_partial(message_from_json(fields))
    }

    #[test]
    fn each_field_comes_from_the_index_else_the_role_else_the_job() {
        let spec = parse(json!({
            "tensorflow": {"workers": 2, "ps": 1, "evaluator": true},
            "resources": {"cpu": "1", "gpus": 1}, "nodeSelector": {"job": "1"}, "tolerations": [{"key": "job"}],
            "roles": {
                "master": {"tolerations": [{"key": "chief"}]},
                "ps": {"resources": {"gpus": 0}},
                "worker": {"resources": {"gpus": 2}, "nodeSelector": {"role": "1"}, "replicas": [
                    {"index": 1, "resources": {"cpu": "3"}, "nodeSelector": {"index": "1"}},
                ]},
            },
        }))
        .unwrap();
        let describe = |(role, index, requirements): (&str, i32, &ReplicaRequirements)| {
            let ReplicaRequirements { placement, requested, .. } = requirements;
            let selector = Vec::from_iter(placement.node_selector.keys().cloned()).join("+");
            let toleration = placement.tolerations[0].key();
            format!("{role}-{index} {} {} {selector} {toleration}", requested.cpu_millis, requested.gpus)
        };
        let expected = [
            "chief-0 1000 1 job chief",
            "worker-0 1000 2 role job",
            "worker-1 3000 2 index job",
            "ps-0 1000 0 job job",
            "evaluator-0 1000 1 job job",
        ];
        assert_eq!(Vec::from_iter(spec.replicas().iter().map(describe)), expected);
        assert_eq!(spec.requested(), ResourceAmount { gpus: 6, cpu_millis: 7000, memory_bytes: 0, replicas: 5 });

        assert!(spec.message().roles.contains_key("chief") && !spec.message().roles.contains_key("master"));
    }

    #[test]
    fn what_cannot_be_laid_out_is_refused_at_its_field() {
        let overriding =
            |replicas: Value| json!({"pytorch": {"nodes": 2}, "roles": {"worker": {"replicas": replicas}}});
        let role_with_gpu = |gpu_type| json!({"count": 1, "resources": {"gpus": 1, "gpuType": gpu_type}});
        for (fields, expected) in [
            (overriding(json!([{"index": 2}])), "roles.worker.replicas[0].index: 2 is out of range"),
            (overriding(json!([{"index": -1}])), "roles.worker.replicas[0].index: -1 is out of range"),
            (overriding(json!([{}])), "roles.worker.replicas[0].index: is missing"),
            (overriding(json!([{"index": 1}, {"index": 1}])), "roles.worker.replicas[1].index: 1 is given twice"),
            (
                overriding(json!([{"index": 1, "resources": {"memory": "1GB"}}])),
                "roles.worker.replicas[0].resources.memory",
            ),
            (json!({"pytorch": {"nodes": 0}}), "pytorch.nodes: 0 is out of range"),
            (json!({"pytorch": {"nodes": 70_000}}), "pytorch.nodes: 70000 is more than the limit of 65536"),
            (json!({"pytorch": {}, "jax": {}}), "jax: give only one"),
            (
                json!({"jax": {}, "roles": {"worker": {"count": 2}}}),
                "roles.worker.count: `jax` says which roles there are",
            ),
            (json!({"tensorflow": {"workers": 512}}), "tensorflow: 513 replicas are more"),
            (json!({"roles": {"Head-1": {"count": 1}}}), "roles.Head-1: a role's name"),
            (json!({"roles": {"a": {"count": 0}}}), "roles: every `count` is 0"),
            (json!({"roles": {"chief": {}, "master": {}}}), "roles.master: is another name"),
            (
                json!({"roles": {"a": role_with_gpu("a100"), "b": role_with_gpu("h100")}}),
                "roles: all GPUs of a job must be of one type",
            ),
            (
                json!({"jax": {"processes": 2}, "ports": [{"name": "a", "port": 1, "replica": "worker-02"}]}),
                "ports[0].replica: there is no",
            ),
        ] {
            let refusal = parse(fields).unwrap_err().to_string();
            assert!(refusal.starts_with(expected), "{refusal}");
        }
    }
}
