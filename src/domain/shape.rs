//! All that decides where a task's next attempt can go. It is stored beside the spec, so that the queue reads no specs.

use std::hash::{Hash, Hasher};

use prost::Message;
use sha2::{Digest, Sha256};

use super::{
    amount::Amount,
    node::{Node, Refusal, STRONG_WISH},
    spec::replicas::{Placement, Replicas, Seat},
};
use crate::proto::{Attempt, Reason, Resources, Task, TaskKind, TaskSpec};

/// What a task's past says about its next nodes. An empty name is none.
#[derive(Clone, PartialEq, Message)]
pub struct Steering {
    /// The node that has its log folder.
    #[prost(string, tag = "1")]
    pub node: String,
    /// A TensorBoard must go there; a job's first replica would only rather.
    #[prost(bool, tag = "2")]
    pub must: bool,
    /// The node that failed the attempt before.
    #[prost(string, tag = "3")]
    pub avoid: String,
}

impl Steering {
    /// Whether a replica that needs `need` may use nodes that are kept for GPU work. That is true of a replica with
    /// GPUs, and of one that is sent to a job's node to read that job's log folder.
    pub fn tolerates_gpu_taint(&self, need: Amount) -> bool {
        need.gpus > 0 || !self.node.is_empty()
    }

    pub fn of(task: &Task) -> Self {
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
        Self { node: node.filter(|node| must || **node != avoid).cloned().unwrap_or_default(), must, avoid }
    }
}

#[derive(Message)]
struct Stored {
    /// Only what lays out its replicas.
    #[prost(message, required, tag = "1")]
    spec: TaskSpec,
    #[prost(message, required, tag = "2")]
    steering: Steering,
    #[prost(bool, tag = "3")]
    is_crowded_out: bool,
}

#[derive(Debug)]
pub struct Shape {
    /// Equal for equal shapes.
    pub id: u128,
    /// Of all its replicas.
    pub need: Amount,
    /// Empty if any will do.
    pub gpu_type: String,
    pub groups: Vec<Group>,
    /// Not after its namespace's ResourceQuota has refused it: that is likely to do so again.
    pub may_evict: bool,
}

/// Replicas that are alike.
#[derive(Debug, Clone)]
pub struct Group {
    /// Their positions in an attempt.
    pub ranks: Vec<usize>,
    /// Of each.
    pub need: Amount,
    /// Equal for groups to which every node has the same `appeal`.
    pub taste: u128,
    placement: Placement,
    steering: Steering,
}

fn digest(bytes: &[u8]) -> u128 {
    Sha256::digest(bytes)[..16].iter().fold(0, |sum, byte| sum << 8 | u128::from(*byte))
}

impl Shape {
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
        Stored {
            spec: task.spec.as_ref().map(layout).unwrap_or_default(),
            steering: Steering::of(task),
            is_crowded_out,
        }
        .encode_to_vec()
    }

    pub fn of(task: &Task) -> Self {
        Self::decode(&Self::encode(task))
    }

    /// A damaged one needs nothing. So its turn comes, and shows what is wrong with its task.
    pub fn decode(bytes: &[u8]) -> Self {
        let read = || {
            let Stored { spec, steering, is_crowded_out } = Stored::decode(bytes).ok()?;
            let replicas = Replicas::of(&spec).ok()?;
            let mut groups = Vec::<(&Seat, Vec<usize>)>::new();
            for (rank, (.., seat)) in replicas.iter().enumerate() {
                // Only the first follows its log folder.
                let own = usize::from(!steering.node.is_empty());
                match groups.iter_mut().skip(own).rev().take(MAX_LOOK_BACK).find(|(like, _)| *like == seat) {
                    Some((_, ranks)) => ranks.push(rank),
                    None => groups.push((seat, vec![rank])),
                }
            }
            let groups = groups.into_iter().map(|(seat, ranks)| Group::of(seat, ranks, &steering)).collect();
            Some((replicas.need().ok()?, replicas.gpu_type().to_owned(), groups, !is_crowded_out))
        };
        let (need, gpu_type, groups, may_evict) = read().unwrap_or_default();
        Self { id: digest(bytes), need, gpu_type, groups, may_evict }
    }

    /// The same with another GPU type, and perhaps another number of GPUs for each replica.
    pub fn with(&self, gpus: Option<u64>, gpu_type: &str) -> Self {
        let resized = |need: Amount| Amount { gpus: gpus.map_or(need.gpus, |gpus| gpus * need.replicas), ..need };
        let groups = self.groups.iter().map(|group| Group { need: resized(group.need), ..group.clone() }).collect();
        let id = digest(format!("{} {gpus:?} {gpu_type}", self.id).as_bytes());
        Self { id, need: resized(self.need), gpu_type: gpu_type.to_owned(), groups, ..*self }
    }

    /// A parameter server need not be on a node with the job's GPUs.
    pub fn is_typed(&self, group: &Group) -> bool {
        group.need.gpus > 0 || self.need.gpus == 0
    }
}

/// Keeps a spec whose replicas all differ from costing their square.
const MAX_LOOK_BACK: usize = 8;

impl PartialEq for Shape {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Shape {}

impl Hash for Shape {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Group {
    fn of(seat: &Seat, ranks: Vec<usize>, steering: &Steering) -> Self {
        let steering = if ranks[0] == 0 {
            steering.clone()
        } else {
            Steering { avoid: steering.avoid.clone(), ..Steering::default() }
        };
        let Placement { node_selector, affinity, tolerations, .. } = seat.placement.clone();
        // Whether it has GPUs decides whether it tolerates their taint.
        let resources = (seat.need.gpus > 0).then(|| Resources { gpus: Some(1), ..Resources::default() });
        let rules = Stored {
            spec: TaskSpec { resources, node_selector, affinity, tolerations, ..TaskSpec::default() },
            steering,
            is_crowded_out: false,
        };
        let taste = digest(&rules.encode_to_vec());
        Self { ranks, need: seat.need, taste, placement: seat.placement.clone(), steering: rules.steering }
    }

    /// Larger is better.
    pub fn appeal(&self, node: &Node) -> Result<i32, Refusal> {
        let is = |name: &String| node.gpu_type.is_some() && *name == node.name;
        let appeal = node.appeal(&self.placement, self.steering.tolerates_gpu_taint(self.need))?;
        if self.steering.must && node.gpu_type.is_some() && !is(&self.steering.node) {
            return Err(Refusal::NotSelected);
        }
        Ok(appeal + STRONG_WISH * (i32::from(is(&self.steering.node)) - i32::from(is(&self.steering.avoid))))
    }
}
