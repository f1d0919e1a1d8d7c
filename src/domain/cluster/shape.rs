//! All that decides where a task's next attempt can go. It is stored beside the spec, so that the queue reads no specs.

use std::hash::{Hash, Hasher};

use prost::Message;
use sha2::{Digest, Sha256};

use super::node::{ClusterNode, MAX_PREFERENCE_WEIGHT, NodeRejection};
use crate::{
    domain::{
        base::amount::ResourceAmount,
        spec::replicas::{PlacementSpec, ReplicaLayout, ReplicaRequirements},
    },
    proto::{Attempt, Reason, Resources, Task, TaskKind, TaskSpec},
};

/// What a task's past says about its next nodes. An empty name is none.
#[derive(Clone, PartialEq, Message)]
pub struct NodeHints {
    /// The node that has its log folder.
    #[prost(string, tag = "1")]
    pub log_folder_node: String,
    /// A TensorBoard must go there; a job's first replica would only rather.
    #[prost(bool, tag = "2")]
    pub requires_log_folder_node: bool,
    /// The node that failed the attempt before.
    #[prost(string, tag = "3")]
    pub avoided_node: String,
}

impl NodeHints {
    /// Whether a replica that needs `need` may use nodes that are kept for GPU work. That is true of a replica with
    /// GPUs, and of one that is sent to a job's node to read that job's log folder.
    pub fn tolerates_gpu_taint(&self, need: ResourceAmount) -> bool {
        need.gpus > 0 || !self.log_folder_node.is_empty()
    }

    pub fn from_task(task: &Task) -> Self {
        // An attempt that never ran passes on the node that it was to avoid.
        let avoided = |last: &Attempt| match (&last.failed_node[..], last.start_time) {
            _ if last.reason() == Reason::Misplaced => last
                .replicas
                .iter()
                .find(|it| it.node.is_empty())
                .map(|it| it.assigned_node.clone())
                .unwrap_or_default(),
            ("", None) => last.avoided_node.clone(),
            (failed, _) => failed.to_owned(),
        };
        let avoid = task.attempts.last().map(avoided).unwrap_or_default();
        let node = task.log_folders.iter().map(|folder| &folder.node).find(|node| !node.is_empty());
        let must = node.is_some() && task.kind() != TaskKind::Job;
        Self {
            log_folder_node: node.filter(|node| must || **node != avoid).cloned().unwrap_or_default(),
            requires_log_folder_node: must,
            avoided_node: avoid,
        }
    }
}

#[derive(Message)]
struct StoredShape {
    /// Only what lays out its replicas.
    #[prost(message, required, tag = "1")]
    spec: TaskSpec,
    #[prost(message, required, tag = "2")]
    node_hints: NodeHints,
    #[prost(bool, tag = "3")]
    was_refused_by_namespace_quota: bool,
}

#[derive(Debug)]
pub struct TaskShape {
    /// Equal for equal shapes.
    pub id: u128,
    /// Of all its replicas.
    pub requested: ResourceAmount,
    /// Empty if any will do.
    pub gpu_type: String,
    pub groups: Vec<ReplicaGroup>,
    /// Not after its namespace's ResourceQuota has refused it: that is likely to do so again.
    pub may_preempt: bool,
}

/// Replicas that are alike.
#[derive(Debug, Clone)]
pub struct ReplicaGroup {
    /// Their positions in an attempt.
    pub ranks: Vec<usize>,
    /// Of each.
    pub requested: ResourceAmount,
    /// Equal for groups to which every node has the same `appeal`.
    pub placement_hash: u128,
    placement: PlacementSpec,
    node_hints: NodeHints,
}

fn hash_to_u128(bytes: &[u8]) -> u128 {
    Sha256::digest(bytes)[..16].iter().fold(0, |sum, byte| sum << 8 | u128::from(*byte))
}

impl TaskShape {
    pub fn encode(task: &Task) -> Vec<u8> {
        let layout = |spec: &TaskSpec| TaskSpec {
            resources: spec.resources.clone(),
            node_selector: spec.node_selector.clone(),
            affinity: spec.affinity.clone(),
            tolerations: spec.tolerations.clone(),
            roles: spec.roles.clone(),
            tensorflow: spec.tensorflow.clone(),
            pytorch: spec.pytorch,
            jax: spec.jax,
            ..TaskSpec::default()
        };
        let is_crowded_out = task.attempts.last().is_some_and(|last| last.reason() == Reason::NamespaceQuota);
        StoredShape {
            spec: task.spec.as_ref().map(layout).unwrap_or_default(),
            node_hints: NodeHints::from_task(task),
            was_refused_by_namespace_quota: is_crowded_out,
        }
        .encode_to_vec()
    }

    pub fn from_task(task: &Task) -> Self {
        Self::decode(&Self::encode(task))
    }

    /// A damaged one needs nothing. So its turn comes, and shows what is wrong with its task.
    pub fn decode(bytes: &[u8]) -> Self {
        let read = || {
            let StoredShape { spec, node_hints: steering, was_refused_by_namespace_quota: is_crowded_out } =
                StoredShape::decode(bytes).ok()?;
            let replicas = ReplicaLayout::from_spec(&spec).ok()?;
            let mut groups = Vec::<(&ReplicaRequirements, Vec<usize>)>::new();
            for (rank, (.., seat)) in replicas.iter().enumerate() {
                // Only the first follows its log folder.
                let own = usize::from(!steering.log_folder_node.is_empty());
                match groups.iter_mut().skip(own).rev().take(MAX_GROUPS_COMPARED).find(|(like, _)| *like == seat) {
                    Some((_, ranks)) => ranks.push(rank),
                    None => groups.push((seat, vec![rank])),
                }
            }
            let groups = groups.into_iter().map(|(seat, ranks)| ReplicaGroup::new(seat, ranks, &steering)).collect();
            Some((replicas.total_requested().ok()?, replicas.gpu_type().to_owned(), groups, !is_crowded_out))
        };
        let (need, gpu_type, groups, may_evict) = read().unwrap_or_default();
        Self { id: hash_to_u128(bytes), requested: need, gpu_type, groups, may_preempt: may_evict }
    }

    /// The same with another GPU type, and perhaps another number of GPUs for each replica.
    pub fn with_gpus(&self, gpus: Option<u64>, gpu_type: &str) -> Self {
        let resized =
            |need: ResourceAmount| ResourceAmount { gpus: gpus.map_or(need.gpus, |gpus| gpus * need.replicas), ..need };
        let groups = self
            .groups
            .iter()
            .map(|group| ReplicaGroup { requested: resized(group.requested), ..group.clone() })
            .collect();
        let id = hash_to_u128(format!("{} {gpus:?} {gpu_type}", self.id).as_bytes());
        Self { id, requested: resized(self.requested), gpu_type: gpu_type.to_owned(), groups, ..*self }
    }

    /// A parameter server need not be on a node with the job's GPUs.
    pub fn is_bound_to_gpu_type(&self, group: &ReplicaGroup) -> bool {
        group.requested.gpus > 0 || self.requested.gpus == 0
    }
}

/// Keeps a spec whose replicas all differ from costing their square.
const MAX_GROUPS_COMPARED: usize = 8;

impl PartialEq for TaskShape {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for TaskShape {}

impl Hash for TaskShape {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl ReplicaGroup {
    fn new(seat: &ReplicaRequirements, ranks: Vec<usize>, steering: &NodeHints) -> Self {
        let steering = if ranks[0] == 0 {
            steering.clone()
        } else {
            NodeHints { avoided_node: steering.avoided_node.clone(), ..NodeHints::default() }
        };
        let PlacementSpec { node_selector, affinity, tolerations, .. } = seat.placement.clone();
        // Whether it has GPUs decides whether it tolerates their taint.
        let resources = (seat.requested.gpus > 0).then(|| Resources { gpus: Some(1), ..Resources::default() });
        let rules = StoredShape {
            spec: TaskSpec { resources, node_selector, affinity, tolerations, ..TaskSpec::default() },
            node_hints: steering,
            was_refused_by_namespace_quota: false,
        };
        let taste = hash_to_u128(&rules.encode_to_vec());
        Self {
            ranks,
            requested: seat.requested,
            placement_hash: taste,
            placement: seat.placement.clone(),
            node_hints: rules.node_hints,
        }
    }

    /// Larger is better.
    pub fn preference_score(&self, node: &ClusterNode) -> Result<i32, NodeRejection> {
        let is = |name: &String| node.gpu_type.is_some() && *name == node.name;
        let appeal = node.preference_score(&self.placement, self.node_hints.tolerates_gpu_taint(self.requested))?;
        if self.node_hints.requires_log_folder_node && node.gpu_type.is_some() && !is(&self.node_hints.log_folder_node)
        {
            return Err(NodeRejection::NotSelected);
        }
        Ok(appeal
            + MAX_PREFERENCE_WEIGHT
                * (i32::from(is(&self.node_hints.log_folder_node)) - i32::from(is(&self.node_hints.avoided_node))))
    }
}
