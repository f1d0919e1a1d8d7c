//! What a virtual cluster's tasks may hold together, and what they hold.

use std::collections::BTreeMap;

use super::{
    Result,
    amount::{Amount, gpu_words},
    error::{AtField, require},
    excerpt, quantity,
    spec::{check_count, check_gpu_type},
    vc::VcId,
};
use crate::proto;

/// The key of a GPU quota that is not by type.
pub const ANY_GPU: &str = "any";

/// What a task asks of the cluster, or holds of it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Demand {
    pub vc: VcId,
    /// Of all its replicas.
    pub need: Amount,
    /// If it has several: what the one with most GPUs needs.
    pub largest: Option<Amount>,
    /// Empty if any will do.
    pub gpu_type: String,
    pub preemptible: bool,
}

impl Demand {
    /// The GPUs that count towards its owner's quota.
    pub fn charge(&self) -> u64 {
        if self.preemptible { 0 } else { self.need.gpus }
    }
}

/// A sum of demands.
#[derive(Debug, Clone, Default)]
pub struct Held {
    pub total: Amount,
    pub gpus: BTreeMap<String, u64>,
}

impl Held {
    pub fn add(&mut self, demand: &Demand) {
        self.total = self.total.checked_add(demand.need).unwrap_or(Amount::UNLIMITED);
        let gpus = self.gpus.entry(demand.gpu_type.clone()).or_default();
        *gpus = gpus.saturating_add(demand.need.gpus);
    }

    pub fn of_type(&self, gpu_type: &str) -> u64 {
        self.gpus.get(gpu_type).copied().unwrap_or(0)
    }

    /// Against the quota with this key. GPUs that were taken before the quota was by type could be of any.
    pub fn against(&self, key: &str) -> u64 {
        if key == ANY_GPU { self.total.gpus } else { self.of_type(key).saturating_add(self.of_type("")) }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Quota {
    /// By type, or under `ANY_GPU` alone. Empty for no limit.
    pub gpus: BTreeMap<String, u64>,
    /// CPU and memory.
    others: Amount,
    pub gpus_per_user: Option<u64>,
}

impl Quota {
    pub fn parse(quota: &proto::Quota) -> Result<Self> {
        let entry = |(key, count): (&String, &i32)| {
            let count = check_gpu_type(key).and_then(|()| check_count(*count, i32::MAX));
            Ok((key.clone(), count.at(format_args!("gpus.{}", excerpt(key, 60)))?))
        };
        let gpus: BTreeMap<_, _> = quota.gpus.iter().map(entry).collect::<Result<_>>()?;
        require(gpus.len() < 2 || !gpus.contains_key(ANY_GPU), || {
            "give one count for any type, or one for each".into()
        })
        .at("gpus")?;
        let others = Amount {
            cpu_millis: quota.cpu.as_deref().map_or(Ok(u64::MAX), quantity::cpu_millis).at("cpu")?,
            memory_bytes: quota.memory.as_deref().map_or(Ok(u64::MAX), quantity::bytes).at("memory")?,
            ..Amount::UNLIMITED
        };
        let per_user = quota.gpus_per_user.map(|count| check_count(count, i32::MAX));
        Ok(Self { gpus, others, gpus_per_user: per_user.transpose().at("gpus_per_user")? })
    }

    fn is_by_type(&self) -> bool {
        !self.gpus.is_empty() && !self.gpus.contains_key(ANY_GPU)
    }

    /// The GPU types that the task may be started on; `""` leaves the choice to Kubernetes.
    pub fn choices<'a>(&'a self, demand: &'a Demand) -> Vec<&'a str> {
        if self.is_by_type() && demand.need.gpus > 0 && demand.gpu_type.is_empty() {
            self.gpus.keys().map(String::as_str).collect()
        } else {
            vec![&demand.gpu_type]
        }
    }

    /// What is left for a task that starts on `gpu_type`.
    fn left(&self, held: &Held, gpu_type: &str) -> Amount {
        let key = if self.is_by_type() { gpu_type } else { ANY_GPU };
        let most = self.gpus.get(key).copied().unwrap_or(if self.gpus.is_empty() { u64::MAX } else { 0 });
        Amount { gpus: most.saturating_sub(held.against(key)), ..self.others.left_after(held.total) }
    }

    pub fn has_room(&self, held: &Held, demand: &Demand, gpu_type: &str) -> bool {
        demand.preemptible || self.left(held, gpu_type).checked_sub(demand.need).is_some()
    }

    /// Why the task would not fit even if nothing else ran, with both numbers.
    pub fn excess(&self, demand: &Demand) -> Option<String> {
        let room = |gpu_type: &&str| self.left(&Held::default(), gpu_type).gpus;
        let roomiest = self.choices(demand).into_iter().max_by_key(room).filter(|_| !demand.preemptible)?;
        let (need, have) = demand.need.shortfall(self.left(&Held::default(), roomiest))?;
        let of_type = self.is_by_type() && demand.need.gpus > room(&roomiest);
        let have = if of_type { format!("{} of type {roomiest}", gpu_words(room(&roomiest))) } else { have };
        Some(format!("it needs {need}, and its virtual cluster's quota is {have}"))
    }

    /// Why a task that is charged `asked` GPUs needs approval, when its owner's approved tasks have `charged`.
    pub fn needs_approval(&self, owner: &str, charged: u64, asked: u64) -> Option<String> {
        let most = self.gpus_per_user.filter(|most| asked > 0 && charged.saturating_add(asked) > *most)?;
        let until = if asked <= most { "until that drops, or " } else { "" };
        Some(format!(
            "It needs {}; {owner} had {charged} queued or running, of a per-user quota of {most}. \
             It waits {until}for an admin's approval.",
            gpu_words(asked)
        ))
    }
}
