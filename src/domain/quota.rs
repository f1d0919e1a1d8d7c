//! What a virtual cluster's tasks may hold together, and what they hold.

use std::collections::BTreeMap;

use super::{
    Result,
    amount::{Amount, gpu_words},
    error::{AtField, require},
    excerpt,
    lifecycle::Approval,
    quantity, some_of,
    spec::{check_count, check_gpu_type},
    vc::VcId,
};
use crate::proto;

/// The key of a GPU quota that is not by type.
pub const ANY_GPU: &str = "any";

/// What a task asks of the cluster, or holds of it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Demand {
    pub vc: VcId,
    /// Of all its replicas.
    pub need: Amount,
    /// Empty if any will do.
    pub gpu_type: String,
    pub preemptible: bool,
}

/// The GPUs of a task that count towards its owner's quota.
pub fn charge(gpus: u64, preemptible: bool) -> u64 {
    if preemptible { 0 } else { gpus }
}

impl Demand {
    pub fn charge(&self) -> u64 {
        charge(self.need.gpus, self.preemptible)
    }
}

/// The GPUs of some demands, by type.
#[derive(Debug, Clone, Default)]
pub struct Held {
    pub gpus: BTreeMap<String, u64>,
}

impl Held {
    pub fn add(&mut self, demand: &Demand) {
        let gpus = self.gpus.entry(demand.gpu_type.clone()).or_default();
        *gpus = gpus.saturating_add(demand.need.gpus);
    }

    /// Against the quota with this key.
    pub fn against(&self, key: &str) -> u64 {
        self.gpus
            .iter()
            .filter(|(held, _)| counts_against(key, held))
            .fold(0, |sum, (_, gpus)| sum.saturating_add(*gpus))
    }
}

/// Whether GPUs of the type `held` count against the quota with this key. Those of no known type could be of any.
pub fn counts_against(key: &str, held: &str) -> bool {
    key == ANY_GPU || key == held || held.is_empty()
}

#[derive(Debug, Clone, PartialEq)]
pub struct Quota {
    /// By type, or under `ANY_GPU` alone. Empty for no limit.
    pub gpus: BTreeMap<String, u64>,
    /// These two follow from `gpus`, and every decision reads them.
    is_by_type: bool,
    promised: u64,
    /// CPU and memory.
    others: Amount,
    pub gpus_per_user: Option<u64>,
    preemptible_gpus: Option<u64>,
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
        let count = |count: Option<i32>| count.map(|count| check_count(count, i32::MAX)).transpose();
        let gpus_per_user = count(quota.gpus_per_user).at("gpus_per_user")?;
        let (is_by_type, promised) = (!gpus.is_empty() && !gpus.contains_key(ANY_GPU), gpus.values().sum());
        Ok(Self {
            gpus,
            is_by_type,
            promised,
            others,
            gpus_per_user,
            preemptible_gpus: count(quota.preemptible_gpus).at("preemptible_gpus")?,
        })
    }

    pub fn is_by_type(&self) -> bool {
        self.is_by_type
    }

    /// Whether it sets no limit on what the virtual cluster's tasks hold together.
    pub fn is_unlimited(&self) -> bool {
        self.gpus.is_empty() && self.others == Amount::UNLIMITED && self.preemptible_gpus.is_none()
    }

    /// All the GPUs that it promises, of any type.
    pub fn promised(&self) -> u64 {
        self.promised
    }

    /// Those that a task of this type could have.
    pub fn promised_of(&self, gpu_type: &str) -> u64 {
        if self.is_by_type { self.gpus.get(gpu_type).copied().unwrap_or(0) } else { self.promised }
    }

    /// The key that tasks of this type count against.
    pub fn key<'a>(&self, preemptible: bool, gpu_type: &'a str) -> &'a str {
        if self.is_by_type() && !preemptible { gpu_type } else { ANY_GPU }
    }

    /// What the preemptible tasks, or the others, may hold together, as a task of this type sees it.
    pub fn limit(&self, preemptible: bool, gpu_type: &str) -> Amount {
        if preemptible {
            return Amount { gpus: self.preemptible_gpus.unwrap_or(u64::MAX), ..Amount::UNLIMITED };
        }
        Amount { gpus: if self.gpus.is_empty() { u64::MAX } else { self.promised_of(gpu_type) }, ..self.others }
    }

    /// Why the task would not fit even if nothing else ran, with both numbers.
    pub fn excess(&self, demand: &Demand) -> Option<String> {
        let roomiest = self.gpus.iter().max_by_key(|(_, gpus)| **gpus).map_or("", |(key, _)| key);
        let gpu_type = if demand.gpu_type.is_empty() { roomiest } else { &demand.gpu_type };
        let limit = self.limit(demand.preemptible, gpu_type);
        let (need, have) = demand.need.shortfall(limit)?;
        let is_of_type = self.key(demand.preemptible, gpu_type) != ANY_GPU && demand.need.gpus > limit.gpus;
        let of_type = match (is_of_type, self.gpus.contains_key(gpu_type)) {
            (false, _) => String::new(),
            (true, true) => format!(" of type {gpu_type}"),
            (true, false) => format!(" of type {gpu_type} (its types: {})", some_of(self.gpus.keys())),
        };
        Some(format!(
            "it needs {need}, and its virtual cluster's {} is {have}{of_type}",
            limit_name(demand.preemptible)
        ))
    }

    /// For a task that is charged `asked` GPUs, when its owner's approved tasks have `charged`.
    pub fn approval(&self, owner: &str, charged: u64, asked: u64) -> Approval {
        let is_passed = |most: &u64| asked > 0 && charged.saturating_add(asked) > *most;
        let Some(most) = self.gpus_per_user.filter(is_passed) else { return Approval::Given };
        let until = if asked <= most { "until that drops, or " } else { "" };
        Approval::Needed(format!(
            "It needs {}; {owner} had {charged} queued or running, of a per-user quota of {most}. \
             It waits {until}for an admin's approval.",
            gpu_words(asked)
        ))
    }
}

pub fn limit_name(preemptible: bool) -> &'static str {
    if preemptible { "cap for preemptible tasks" } else { "quota" }
}
