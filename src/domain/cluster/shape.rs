//! A task's shape is everything that decides where its next attempt can run: its replicas' resources and placement
//! rules, and the nodes that it should prefer or avoid.
//!
//! The shape is stored beside the spec, so that the scheduler's queue never has to read a spec. Equal shapes have equal
//! ids, and the jobs of a sweep usually share one shape.
//!
//! Within a shape, equal replicas form a group. For example, a TensorFlow job has a chief and seven workers with one
//! GPU each, and a parameter server with no GPU. Its shape has a group of eight replicas and a group of one replica.

use std::hash::{Hash, Hasher};

use prost::Message;
use sha2::{Digest, Sha256};

use super::node::{ClusterNode, MAX_PREFERENCE_WEIGHT, NodeRejection};
use crate::{
    domain::{
        base::amount::ResourceAmount,
        spec::{
            extended_resources::ExtendedAmounts,
            replicas::{PlacementSpec, ReplicaLayout, ReplicaRequirements},
        },
    },
    proto::{Attempt, Reason, Resources, Task, TaskKind, TaskSpec, Topology},
};

/// How many of the newest groups a replica is compared with. The bound keeps grouping from taking quadratic time when
/// all replicas differ.
const MAX_GROUPS_COMPARED: usize = 8;

/// The nodes that a task's next attempt should prefer or avoid. An empty name means no node.
#[derive(Clone, PartialEq, Message)]
pub struct NodeHints {
    /// The node that has the task's log folder, which holds TensorBoard's event files, on its own disk.
    #[prost(string, tag = "1")]
    pub log_folder_node: String,
    /// Whether the task must run on `log_folder_node`. A TensorBoard must, and a job's first replica only prefers to.
    #[prost(bool, tag = "2")]
    pub requires_log_folder_node: bool,
    /// The node on which the previous attempt failed.
    #[prost(string, tag = "3")]
    pub avoided_node: String,
    /// Whether the attempt before the previous one failed on `avoided_node` too.
    #[prost(bool, tag = "4")]
    pub has_failed_twice_on_node: bool,
}

impl NodeHints {
    /// Whether a replica with the `requested` resources may use nodes that a taint reserves for GPU work. It may if it
    /// has GPUs, or if it is sent to the node of a log folder.
    pub fn tolerates_gpu_taint(&self, requested: ResourceAmount) -> bool {
        requested.gpus > 0 || !self.log_folder_node.is_empty()
    }

    pub fn from_task(task: &Task) -> Self {
        let avoided_node = task.attempts.last().map(node_to_avoid_after).unwrap_or_default();
        let log_folder_node = task.log_folders.iter().map(|folder| &folder.node).find(|node| !node.is_empty());
        let requires_log_folder_node = log_folder_node.is_some() && task.kind() != TaskKind::Job;
        // A job gives up its preference for the log folder's node if that is also the node to avoid.
        let log_folder_node = log_folder_node.filter(|node| requires_log_folder_node || **node != avoided_node);
        let has_failed_twice = |last: &Attempt| !last.failed_node.is_empty() && last.failed_node == last.avoided_node;
        Self {
            log_folder_node: log_folder_node.cloned().unwrap_or_default(),
            requires_log_folder_node,
            avoided_node,
            has_failed_twice_on_node: task.attempts.last().is_some_and(has_failed_twice),
        }
    }
}

/// Returns the node that the attempt after `last` should avoid, or an empty name.
fn node_to_avoid_after(last: &Attempt) -> String {
    if last.reason() == Reason::Misplaced {
        // Kubernetes would not put a pod on the node that the scheduler chose, so that node is avoided.
        let unplaced = last.replicas.iter().find(|replica| replica.node.is_empty());
        unplaced.map(|replica| replica.assigned_node.clone()).unwrap_or_default()
    } else if last.failed_node.is_empty() && last.start_time.is_none() {
        // The last attempt never ran, so the next attempt avoids the same node as the last attempt did.
        last.avoided_node.clone()
    } else {
        last.failed_node.clone()
    }
}

/// The form in which a shape is stored, so its fields must keep their tags.
#[derive(Message)]
struct StoredShape {
    /// The task's spec, with only the fields that lay out its replicas.
    #[prost(message, required, tag = "1")]
    spec: TaskSpec,
    #[prost(message, required, tag = "2")]
    node_hints: NodeHints,
    #[prost(bool, tag = "3")]
    was_refused_by_namespace_quota: bool,
}

/// What the scheduler needs to know to place a task's next attempt.
#[derive(Debug)]
pub struct TaskShape {
    /// A hash that is equal for equal shapes.
    pub id: u128,
    /// What all replicas request together.
    pub requested: ResourceAmount,
    /// The GPU type that the task asks for, or empty if any type will do.
    pub gpu_type: String,
    pub groups: Vec<ReplicaGroup>,
    pub topology: Topology,
    /// Whether the task may preempt other tasks. It may not after its namespace's ResourceQuota refused the last
    /// attempt, because the next attempt is likely to be refused too.
    pub may_preempt: bool,
}

/// Replicas of one task that have the same requirements.
#[derive(Debug, Clone)]
pub struct ReplicaGroup {
    /// The replicas' positions among all the replicas of an attempt, counting from 0.
    pub ranks: Vec<usize>,
    /// What each replica of the group requests.
    pub requested: ResourceAmount,
    /// The extended resources that each replica of the group asks for itself.
    pub extended: ExtendedAmounts,
    /// A hash of the placement rules. Groups with equal hashes give every node the same [`Self::preference_score`].
    pub placement_hash: u128,
    placement: PlacementSpec,
    node_hints: NodeHints,
}

fn hash_to_u128(bytes: &[u8]) -> u128 {
    Sha256::digest(bytes)[..16].iter().fold(0, |sum, byte| sum << 8 | u128::from(*byte))
}

/// Returns a spec with only those fields of `spec` that lay out its replicas.
fn layout_fields(spec: &TaskSpec) -> TaskSpec {
    let mut layout = TaskSpec {
        resources: spec.resources.clone(),
        node_selector: spec.node_selector.clone(),
        affinity: spec.affinity.clone(),
        tolerations: spec.tolerations.clone(),
        roles: spec.roles.clone(),
        topology: spec.topology.clone(),
        ..TaskSpec::default()
    };
    layout.copy_frameworks_from(spec);
    layout
}

/// Sorts the replicas into groups of equal requirements.
fn group_replicas(layout: &ReplicaLayout, node_hints: &NodeHints) -> Vec<ReplicaGroup> {
    // Only the first replica follows the log folder to its node, so no other replica may then join its group.
    let skipped_group_count = usize::from(!node_hints.log_folder_node.is_empty());
    let mut groups = Vec::<(&ReplicaRequirements, Vec<usize>)>::new();
    for (rank, (_, _, requirements)) in layout.iter().enumerate() {
        let mut recent_groups = groups.iter_mut().skip(skipped_group_count).rev().take(MAX_GROUPS_COMPARED);
        match recent_groups.find(|(group_requirements, _)| *group_requirements == requirements) {
            Some((_, ranks)) => ranks.push(rank),
            None => groups.push((requirements, vec![rank])),
        }
    }
    groups.into_iter().map(|(requirements, ranks)| ReplicaGroup::new(requirements, ranks, node_hints)).collect()
}

impl TaskShape {
    /// Encodes the shape of the task's next attempt for storage.
    pub fn encode(task: &Task) -> Vec<u8> {
        let last_attempt = task.attempts.last();
        StoredShape {
            spec: task.spec.as_deref().map(layout_fields).unwrap_or_default(),
            node_hints: NodeHints::from_task(task),
            was_refused_by_namespace_quota: last_attempt.is_some_and(|last| last.reason() == Reason::NamespaceQuota),
        }
        .encode_to_vec()
    }

    pub fn from_task(task: &Task) -> Self {
        Self::decode(&Self::encode(task))
    }

    /// Decodes a stored shape.
    ///
    /// Damaged bytes decode as a shape that requests nothing. The task then still gets its turn in the queue, and the
    /// fault is reported when the scheduler tries to admit the task.
    pub fn decode(bytes: &[u8]) -> Self {
        let id = hash_to_u128(bytes);
        Self::try_decode(id, bytes).unwrap_or_else(|| Self {
            id,
            requested: ResourceAmount::default(),
            gpu_type: String::new(),
            groups: Vec::new(),
            topology: Topology::default(),
            may_preempt: false,
        })
    }

    fn try_decode(id: u128, bytes: &[u8]) -> Option<Self> {
        let stored = StoredShape::decode(bytes).ok()?;
        let layout = ReplicaLayout::from_spec(&stored.spec).ok()?;
        Some(Self {
            id,
            requested: layout.total_requested().ok()?,
            gpu_type: layout.gpu_type().to_owned(),
            groups: group_replicas(&layout, &stored.node_hints),
            topology: stored.spec.topology.unwrap_or_default(),
            may_preempt: !stored.was_refused_by_namespace_quota,
        })
    }

    /// Returns this shape with another GPU type and, if `gpus` is given, with that many GPUs for each replica.
    pub fn with_gpus(&self, gpus: Option<u64>, gpu_type: &str) -> Self {
        let resized = |requested: ResourceAmount| ResourceAmount {
            gpus: gpus.map_or(requested.gpus, |gpus| gpus * requested.replicas),
            ..requested
        };
        let groups = self
            .groups
            .iter()
            .map(|group| ReplicaGroup { requested: resized(group.requested), ..group.clone() })
            .collect();
        let id = hash_to_u128(format!("{} {gpus:?} {gpu_type}", self.id).as_bytes());
        let topology = self.topology.clone();
        Self { id, requested: resized(self.requested), gpu_type: gpu_type.to_owned(), groups, topology, ..*self }
    }

    /// The nodes that the task's first replica should prefer or avoid.
    pub fn node_hints(&self) -> Option<&NodeHints> {
        self.groups.first().map(|group| &group.node_hints)
    }

    /// Returns this shape for a task that may spread over the whole network.
    pub fn without_required_level(&self) -> Self {
        Self {
            id: hash_to_u128(format!("{} spread", self.id).as_bytes()),
            gpu_type: self.gpu_type.clone(),
            groups: self.groups.clone(),
            topology: Topology { required: None, ..self.topology.clone() },
            ..*self
        }
    }

    /// Whether `group` must run on nodes of the task's GPU type. Every group must, except a group without GPUs (such as
    /// the parameter servers) in a task that has GPUs.
    pub fn is_bound_to_gpu_type(&self, group: &ReplicaGroup) -> bool {
        group.requested.gpus > 0 || self.requested.gpus == 0
    }
}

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
    fn new(requirements: &ReplicaRequirements, ranks: Vec<usize>, task_hints: &NodeHints) -> Self {
        // Only the first replica's group follows the log folder to its node.
        let node_hints = if ranks[0] == 0 {
            task_hints.clone()
        } else {
            NodeHints { avoided_node: task_hints.avoided_node.clone(), ..NodeHints::default() }
        };

        let PlacementSpec { node_selector, affinity, tolerations, .. } = requirements.placement.clone();
        // The hash covers whether the group has GPUs, because that decides whether it tolerates the GPU taint.
        let resources = (requirements.requested.gpus > 0).then(|| Resources { gpus: Some(1), ..Resources::default() });
        let hashed_fields = StoredShape {
            spec: TaskSpec { resources, node_selector, affinity, tolerations, ..TaskSpec::default() },
            node_hints,
            was_refused_by_namespace_quota: false,
        };
        let placement_hash = hash_to_u128(&hashed_fields.encode_to_vec());

        Self {
            ranks,
            requested: requirements.requested,
            extended: requirements.extended.clone(),
            placement_hash,
            placement: requirements.placement.clone(),
            node_hints: hashed_fields.node_hints,
        }
    }

    /// Returns how strongly the group prefers `node`, or why it may not use the node. A higher score is better.
    ///
    /// This is [`ClusterNode::preference_score`] with the task's node hints applied.
    pub fn preference_score(&self, node: &ClusterNode) -> Result<i32, NodeRejection> {
        let hints = &self.node_hints;
        let mut score = node.preference_score(&self.placement, hints.tolerates_gpu_taint(self.requested))?;
        // Like the placement rules, the hints do not apply when the launcher knows neither GPU types nor node labels.
        if node.gpu_type.is_none() {
            return Ok(score);
        }

        if node.name == hints.log_folder_node {
            score += MAX_PREFERENCE_WEIGHT;
        } else if hints.requires_log_folder_node {
            return Err(NodeRejection::NotSelected);
        }
        if node.name == hints.avoided_node {
            score -= MAX_PREFERENCE_WEIGHT;
        }
        Ok(score)
    }
}
