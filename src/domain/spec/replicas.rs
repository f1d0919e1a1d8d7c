//! Which replicas a spec has, and what each of them needs and where it may go.

use std::collections::BTreeMap;

use prost::Message;

use super::{parse_requested_resources, placement};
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

/// The one role of a task that is not distributed.
pub const MAIN_ROLE: &str = "main";
pub const CHIEF_ROLE: &str = "chief";
pub const WORKER_ROLE: &str = "worker";
pub const EVALUATOR_ROLE: &str = "evaluator";
/// Every replica is told of every other only up to so many, since that grows with their square.
pub const MAX_LISTED_PEERS: usize = 512;
/// Whatever an admin sets. It keeps a pod's name within 63 characters, as does `MAX_ROLE_BYTES`.
const MAX_REPLICA_COUNT: i32 = 65_536;
const MAX_ROLE_NAME_BYTES: usize = 12;
const MAX_ROLES: usize = 32;
/// Each replica's definition repeats the spec.
const MAX_TOTAL_DEFINITION_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct PlacementSpec {
    pub resources: Resources,
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Option<Affinity>,
    pub tolerations: Vec<Toleration>,
}

/// Each of the three messages that place replicas has these fields.
macro_rules! placement_of {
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
placement_of!(TaskSpec, RoleSpec, ReplicaSpec);

impl PlacementSpec {
    pub fn has_pod_affinity(&self) -> bool {
        self.affinity.iter().any(|rules| rules.pod_affinity.is_some() || rules.pod_anti_affinity.is_some())
    }

    fn with_defaults_from(self, base: &Self) -> Self {
        let (own, under) = (self.resources, base.resources.clone());
        Self {
            resources: Resources {
                cpu: own.cpu.or(under.cpu),
                cpu_limit: own.cpu_limit.or(under.cpu_limit),
                memory: own.memory.or(under.memory),
                gpus: own.gpus.or(under.gpus),
                gpu_type: own.gpu_type.or(under.gpu_type),
            },
            node_selector: if self.node_selector.is_empty() { base.node_selector.clone() } else { self.node_selector },
            affinity: self.affinity.or_else(|| base.affinity.clone()),
            tolerations: if self.tolerations.is_empty() { base.tolerations.clone() } else { self.tolerations },
        }
    }
}

/// A placement that has been checked.
#[derive(Debug, Clone, PartialEq)]
pub struct ReplicaRequirements {
    pub placement: PlacementSpec,
    pub requested: ResourceAmount,
}

impl ReplicaRequirements {
    fn from_placement(placement: PlacementSpec) -> Result<Self> {
        placement::check_placement(&placement)?;
        Ok(Self {
            requested: parse_requested_resources(&placement.resources)
                .map_err(|error| error.under_field("resources"))?,
            placement,
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
struct RoleLayout {
    name: String,
    count: i32,
    default_requirements: ReplicaRequirements,
    overrides_by_index: BTreeMap<i32, ReplicaRequirements>,
}

/// In the order of their ranks. There is at least one.
#[derive(Debug, Clone, PartialEq)]
pub struct ReplicaLayout(Vec<RoleLayout>);

/// A role's or a replica's name as it is written: TensorFlow used to call its chief `master`.
pub fn canonical_name(name: &str) -> String {
    match name.strip_prefix("master") {
        Some(rest) if rest.is_empty() || rest.starts_with('-') => format!("{CHIEF_ROLE}{rest}"),
        _ => name.to_owned(),
    }
}

fn check_replica_count(count: Option<i32>, least: i32, field: &str) -> Result<i32> {
    let count = count.unwrap_or(least);
    require(count >= least, || format!("{count} is out of range; write at least {least}")).at_field(field)?;
    require(count <= MAX_REPLICA_COUNT, || {
        format!("{count} is more than the limit of {MAX_REPLICA_COUNT} replicas in a job")
    })
    .at_field(field)
    .map(|()| count)
}

fn role_field_path(name: &str) -> String {
    format!("roles.{}", excerpt(name, 60))
}

impl TaskSpec {
    /// The field that makes it distributed, if any does.
    pub fn framework(&self) -> Option<&'static str> {
        self.frameworks().next()
    }

    fn frameworks(&self) -> impl Iterator<Item = &'static str> {
        [("tensorflow", self.tensorflow.is_some()), ("pytorch", self.pytorch.is_some()), ("jax", self.jax.is_some())]
            .into_iter()
            .filter_map(|(name, is_set)| is_set.then_some(name))
    }

    /// Whether the job has done its work when its first replica has, whatever the others still do.
    pub fn ends_with_its_chief(&self) -> bool {
        self.tensorflow.is_some()
    }

    pub(in crate::domain) fn rename_master_to_chief(&mut self) -> Result<()> {
        let earlier = self.roles.remove("master").and_then(|role| self.roles.insert(CHIEF_ROLE.into(), role));
        require(earlier.is_none(), || "is another name for `chief`; give one of them".into()).at_field("roles.master")
    }

    /// Each role that it could have, and how many it has of that.
    fn role_counts(&self) -> Result<Vec<(&str, i32)>> {
        if let Some(second) = self.frameworks().nth(1) {
            return Err(Error::invalid(second, "give only one of `tensorflow`, `pytorch` and `jax`"));
        }
        let mut counted = self.roles.iter().filter(|(_, role)| role.count.is_some()).peekable();
        if let Some(((name, _), framework)) = counted.peek().zip(self.framework()) {
            return Err(Error::invalid(
                role_field_path(name) + ".count",
                format!("`{framework}` says which roles there are; set their counts under it"),
            ));
        }
        Ok(match (&self.tensorflow, &self.pytorch, &self.jax) {
            (Some(cluster), ..) => vec![
                (CHIEF_ROLE, 1),
                (WORKER_ROLE, check_replica_count(cluster.workers, 0, "tensorflow.workers")?),
                ("ps", check_replica_count(cluster.ps, 0, "tensorflow.ps")?),
                (EVALUATOR_ROLE, cluster.evaluator().into()),
            ],
            (_, Some(group), _) => {
                check_replica_count(group.processes_per_node, 1, "pytorch.processes_per_node")?;
                vec![(WORKER_ROLE, check_replica_count(group.nodes, 1, "pytorch.nodes")?)]
            }
            (.., Some(group)) => vec![(WORKER_ROLE, check_replica_count(group.processes, 1, "jax.processes")?)],
            _ if counted.peek().is_none() => vec![(MAIN_ROLE, 1)],
            _ => {
                let mut counts = Vec::new();
                for (name, role) in counted {
                    let is_word =
                        (1..=MAX_ROLE_NAME_BYTES).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_lowercase());
                    let form = || {
                        format!(
                            "a role's name is up to {MAX_ROLE_NAME_BYTES} lower-case letters, and not `{MAIN_ROLE}`"
                        )
                    };
                    require(is_word && name != MAIN_ROLE, form).at_field(role_field_path(name))?;
                    counts.push((
                        name.as_str(),
                        check_replica_count(role.count, 0, &(role_field_path(name) + ".count"))?,
                    ));
                }
                counts.sort_by_key(|(name, _)| *name != CHIEF_ROLE);
                counts
            }
        })
    }

    /// A template may say how roles differ that a job does not have. In the spec that was `sent`, that is a mistake.
    pub(in crate::domain) fn check_sent_roles_exist(&self, sent: &Self) -> Result<()> {
        let known = Vec::from_iter(self.role_counts()?.into_iter().map(|(name, _)| name));
        let hint = if self.framework().is_some() { "" } else { ". Give a `count`, or a framework" };
        sent.roles.keys().try_for_each(|name| {
            let problem = || format!("the job has no such role; it has {}{hint}", known.join(", "));
            require(known.contains(&&*canonical_name(name)), problem).at_field(role_field_path(name))
        })
    }

    /// What all its replicas need; nothing if it is not valid.
    pub fn total_requested(&self) -> ResourceAmount {
        ReplicaLayout::from_spec(self).and_then(|replicas| replicas.total_requested()).unwrap_or_default()
    }

    /// That of its first replica.
    pub fn first_replica_placement(&self) -> PlacementSpec {
        ReplicaLayout::from_spec(self).map_or_else(|_| self.into(), |replicas| replicas.first().2.placement.clone())
    }

    /// Empty if any will do.
    pub fn gpu_type(&self) -> String {
        ReplicaLayout::from_spec(self).map(|replicas| replicas.gpu_type().to_owned()).unwrap_or_default()
    }
}

impl RoleLayout {
    fn from_spec(name: &str, count: i32, spec: &RoleSpec, job: &PlacementSpec) -> Result<Self> {
        let (usual, mut special) =
            (ReplicaRequirements::from_placement(PlacementSpec::from(spec).with_defaults_from(job))?, BTreeMap::new());
        for (place, replica) in spec.replicas.iter().enumerate() {
            let mut add = || {
                let index = replica.index.ok_or_else(|| Error::invalid("index", "is missing"))?;
                let problem =
                    || format!("{index} is out of range; the job has {count} of the role {name}, counted from 0");
                require((0..count).contains(&index), problem).at_field("index")?;
                let earlier = special.insert(
                    index,
                    ReplicaRequirements::from_placement(
                        PlacementSpec::from(replica).with_defaults_from(&usual.placement),
                    )?,
                );
                require(earlier.is_none(), || format!("{index} is given twice")).at_field("index")
            };
            add().map_err(|error| error.under_field(&format!("replicas[{place}]")))?;
        }
        Ok(Self { name: name.to_owned(), count, default_requirements: usual, overrides_by_index: special })
    }
}

impl ReplicaLayout {
    pub fn from_spec(spec: &TaskSpec) -> Result<Self> {
        let (job, counts) = (ReplicaRequirements::from_placement(spec.into())?.placement, spec.role_counts()?);
        let (field, total) =
            (spec.framework().unwrap_or("roles"), counts.iter().map(|(_, count)| *count as usize).sum::<usize>());
        require(spec.roles.len() <= MAX_ROLES, || format!("there are more than the limit of {MAX_ROLES}"))
            .at_field("roles")?;
        require(total > 0, || "every `count` is 0, so there is nothing to run".into()).at_field(field)?;
        let too_many =
            || format!("{total} replicas are more than the limit of {MAX_LISTED_PEERS} that TF_CONFIG lists");
        require(spec.tensorflow.is_none() || total <= MAX_LISTED_PEERS, too_many).at_field(field)?;
        let too_large = || format!("{total} copies of this spec are more than the limit of 64Mi; put less in the spec");
        require(total.saturating_mul(spec.encoded_len()) <= MAX_TOTAL_DEFINITION_BYTES, too_large).at_field(field)?;

        let mut roles = Vec::new();
        for (name, count) in counts {
            let role = RoleLayout::from_spec(name, count, spec.roles.get(name).unwrap_or(&RoleSpec::default()), &job);
            roles.push(role.map_err(|error| error.under_field(&role_field_path(name)))?);
        }
        roles.retain(|role| role.count > 0);
        let replicas = Self(roles);
        let differs = |seat: &&ReplicaRequirements| {
            seat.requested.gpus > 0 && seat.placement.resources.gpu_type() != replicas.gpu_type()
        };
        if let Some(other) = replicas
            .requirements_with_counts()
            .map(|(seat, _)| seat)
            .find(differs)
            .map(|seat| seat.placement.resources.gpu_type())
        {
            let [one, other] = [replicas.gpu_type(), other].map(|text| if text.is_empty() { "any" } else { text });
            return Err(Error::invalid("roles", format!("all GPUs of a job are of one type, not {one} and {other}")));
        }
        Ok(replicas)
    }

    /// The role, the index and the seat of each.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i32, &ReplicaRequirements)> {
        self.0.iter().flat_map(|role| {
            (0..role.count).map(move |index| {
                (role.name.as_str(), index, role.overrides_by_index.get(&index).unwrap_or(&role.default_requirements))
            })
        })
    }

    pub fn first(&self) -> (&str, i32, &ReplicaRequirements) {
        self.iter().next().expect("a spec has a replica")
    }

    pub fn roles(&self) -> impl Iterator<Item = (&str, i32)> {
        self.0.iter().map(|role| (role.name.as_str(), role.count))
    }

    /// Each seat that is taken, and by how many.
    pub fn requirements_with_counts(&self) -> impl Iterator<Item = (&ReplicaRequirements, u64)> {
        let all = self.0.iter().flat_map(|role| {
            let usual = (&role.default_requirements, role.count as u64 - role.overrides_by_index.len() as u64);
            [usual].into_iter().chain(role.overrides_by_index.values().map(|seat| (seat, 1)))
        });
        all.filter(|(_, count)| *count > 0)
    }

    /// Empty if any will do.
    pub fn gpu_type(&self) -> &str {
        let with_gpus = self.requirements_with_counts().map(|(seat, _)| seat).find(|seat| seat.requested.gpus > 0);
        with_gpus.unwrap_or(self.first().2).placement.resources.gpu_type()
    }

    pub fn total_requested(&self) -> Result<ResourceAmount> {
        let total = self.requirements_with_counts().try_fold(ResourceAmount::default(), |sum, (seat, count)| {
            sum.checked_add(seat.requested.checked_mul(count)?)
        });
        let stored = |total: &ResourceAmount| total.cpu_millis.max(total.memory_bytes) <= i64::MAX as u64;
        total
            .filter(stored)
            .ok_or_else(|| Error::invalid("resources", "the replicas together need more than any cluster has"))
    }

    /// `""` is the first.
    pub fn check_replica_name(&self, name: &str) -> Result<(), String> {
        let canonical = canonical_name(name);
        let (role, index) = canonical.rsplit_once('-').unwrap_or_default();
        let is_index = |count| {
            index.parse::<i32>().is_ok_and(|number| (0..count).contains(&number) && number.to_string() == index)
        };
        require(name.is_empty() || self.roles().any(|(known, count)| known == role && is_index(count)), || {
            let range = |(role, count): (&str, i32)| {
                if count == 1 { format!("{role}-0") } else { format!("{role}-0 to {role}-{}", count - 1) }
            };
            format!(
                "there is no {}; the task has only {}",
                quoted(name),
                Vec::from_iter(self.roles().map(range)).join(", ")
            )
        })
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
        let line =
            |(role, index, ReplicaRequirements { placement, requested: need }): (&str, i32, &ReplicaRequirements)| {
                let (selector, toleration) =
                    (Vec::from_iter(placement.node_selector.keys().cloned()).join("+"), placement.tolerations[0].key());
                format!("{role}-{index} {} {} {selector} {toleration}", need.cpu_millis, need.gpus)
            };
        let expected = [
            "chief-0 1000 1 job chief",
            "worker-0 1000 2 role job",
            "worker-1 3000 2 index job",
            "ps-0 1000 0 job job",
            "evaluator-0 1000 1 job job",
        ];
        assert_eq!(Vec::from_iter(spec.replicas().iter().map(line)), expected);
        assert_eq!(spec.requested(), ResourceAmount { gpus: 6, cpu_millis: 7000, memory_bytes: 0, replicas: 5 });

        assert!(spec.message().roles.contains_key("chief") && !spec.message().roles.contains_key("master"));
    }

    #[test]
    fn what_cannot_be_laid_out_is_refused_at_its_field() {
        let at = |index: Value| json!({"pytorch": {"nodes": 2}, "roles": {"worker": {"replicas": index}}});
        let typed = |gpu_type| json!({"count": 1, "resources": {"gpus": 1, "gpuType": gpu_type}});
        for (fields, expected) in [
            (at(json!([{"index": 2}])), "roles.worker.replicas[0].index: 2 is out of range"),
            (at(json!([{"index": -1}])), "roles.worker.replicas[0].index: -1 is out of range"),
            (at(json!([{}])), "roles.worker.replicas[0].index: is missing"),
            (at(json!([{"index": 1}, {"index": 1}])), "roles.worker.replicas[1].index: 1 is given twice"),
            (at(json!([{"index": 1, "resources": {"memory": "1GB"}}])), "roles.worker.replicas[0].resources.memory"),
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
            (json!({"roles": {"a": typed("a100"), "b": typed("h100")}}), "roles: all GPUs of a job are of one type"),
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
