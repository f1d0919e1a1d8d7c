//! This module parses and formats the resources that are known only by their Kubernetes names: devices such as
//! `rdma/hca`, huge pages, and ephemeral storage. The code calls all of them extended resources.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::names::check_label_key;
use crate::{
    domain::{
        Result,
        base::{
            error::{AtField, require},
            quantity::{Quantity, format_bytes, parse_bytes},
        },
        excerpt, quoted,
    },
    proto::Resources,
};

/// Kubernetes' name for the node's disk space that a pod may fill.
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";
pub const HUGE_PAGES_PREFIX: &str = "hugepages-";
/// The most devices of one kind that a replica may ask for.
const MAX_DEVICES: u64 = 1_000_000;

/// The most extended resources that the server's GPU types may name together, including the GPU resources.
pub const MAX_NAMED_BY_GPU_TYPES: usize = 10;
/// The most extended resources that all virtual clusters may allow together.
pub const MAX_ALLOWED_BY_VCS: usize = 5;
/// The most extended resources that the scheduler has to count. The one more is ephemeral storage.
pub const MAX_COUNTED: usize = MAX_NAMED_BY_GPU_TYPES + MAX_ALLOWED_BY_VCS + 1;

/// An amount of each of some extended resources, in bytes or in devices. No amount is 0.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct ExtendedAmounts(BTreeMap<String, u64>);

impl TryFrom<BTreeMap<String, String>> for ExtendedAmounts {
    type Error = String;

    fn try_from(quantities: BTreeMap<String, String>) -> Result<Self, String> {
        let parse_entry = |(name, quantity): (String, String)| match parse_amount(&name, &quantity) {
            Ok(amount) => Ok((name, amount)),
            Err(problem) => Err(format!("{}: {problem}", excerpt(&name, 60))),
        };
        quantities.into_iter().map(parse_entry).collect()
    }
}

impl FromIterator<(String, u64)> for ExtendedAmounts {
    fn from_iter<I: IntoIterator<Item = (String, u64)>>(amounts: I) -> Self {
        Self(amounts.into_iter().filter(|(_, amount)| *amount > 0).collect())
    }
}

impl ExtendedAmounts {
    /// Parses the fields `extended` and `ephemeral_storage` of a replica's resources.
    pub fn from_resources(resources: &Resources) -> Result<Self> {
        let mut amounts = Vec::new();
        for (name, quantity) in &resources.extended {
            let amount = parse_amount(name, quantity).at_field(format_args!("extended.{}", excerpt(name, 60)))?;
            amounts.push((name.clone(), amount));
        }
        if let Some(size) = &resources.ephemeral_storage {
            amounts.push((EPHEMERAL_STORAGE.into(), parse_bytes(size).at_field("ephemeral_storage")?));
        }
        Ok(amounts.into_iter().collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    /// Raises the amount of one resource to `amount`, unless it is larger already.
    pub fn raise_to(&mut self, name: &str, amount: u64) {
        if amount > self.get(name) {
            self.0.insert(name.to_owned(), amount);
        }
    }

    /// Returns the larger amount of each resource.
    pub fn max(mut self, other: &Self) -> Self {
        other.iter().for_each(|(name, amount)| self.raise_to(name, amount));
        self
    }

    pub fn saturating_add(mut self, other: &Self) -> Self {
        other.iter().for_each(|(name, amount)| self.raise_to(name, self.get(name).saturating_add(amount)));
        self
    }
}

/// Whether a resource is measured in bytes. Any other resource is a count of devices.
pub fn is_measured_in_bytes(name: &str) -> bool {
    name == EPHEMERAL_STORAGE || name.starts_with(HUGE_PAGES_PREFIX)
}

/// Formats an amount of a resource without naming the resource, such as `2` or `4Gi`.
pub fn format_extended_amount(name: &str, amount: u64) -> String {
    if is_measured_in_bytes(name) && amount > 0 { format_bytes(amount) } else { amount.to_string() }
}

/// Returns the size of a page, if `name` is a valid name for huge pages.
fn huge_page_size(name: &str) -> Option<u64> {
    Quantity::parse(name.strip_prefix(HUGE_PAGES_PREFIX)?).map(Quantity::units).filter(|size| *size > 0)
}

/// Checks a name that `resources.extended` may have.
pub fn check_extended_resource_name(name: &str) -> Result<(), String> {
    require(name != EPHEMERAL_STORAGE, || "has a field of its own; write `resources.ephemeral_storage`".into())?;
    let is_device = name.contains('/') && !name.contains("kubernetes.io/");
    require(check_label_key(name).is_ok() && (is_device || huge_page_size(name).is_some()), || {
        format!("{} is not an extended resource; write it like rdma/hca or hugepages-2Mi", quoted(name))
    })
}

/// Checks a resource's name, and parses a quantity of that resource.
fn parse_amount(name: &str, quantity: &str) -> Result<u64, String> {
    check_extended_resource_name(name)?;
    let Some(page_size) = huge_page_size(name) else {
        let count = quantity.trim().parse().ok().filter(|count| *count <= MAX_DEVICES);
        return count.ok_or_else(|| format!("{} is not a whole number from 0 to {MAX_DEVICES}", quoted(quantity)));
    };
    let bytes = parse_bytes(quantity)?;
    require(bytes % page_size == 0, || {
        format!("{} is not a whole number of pages of {}", quoted(quantity), format_bytes(page_size))
    })?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_parsed_by_their_names_and_mistakes_are_explained() {
        for (name, quantity, expected) in [
            ("rdma/hca", "1", Ok(1)),
            ("vpc.amazonaws.com/efa", " 32", Ok(32)),
            ("hugepages-2Mi", "4Gi", Ok(4 << 30)),
            ("hugepages-2Mi", "3Mi", Err("is not a whole number of pages of 2Mi")),
            ("hugepages-2Mi", "4", Err("means bytes")),
            ("hugepages-large", "4Gi", Err("is not an extended resource")),
            ("rdma/hca", "0.5", Err("is not a whole number")),
            ("rdma/hca", "-1", Err("is not a whole number")),
            ("cpu", "1", Err("is not an extended resource")),
            ("kubernetes.io/thing", "1", Err("is not an extended resource")),
            ("ephemeral-storage", "1Gi", Err("write `resources.ephemeral_storage`")),
        ] {
            match (parse_amount(name, quantity), expected) {
                (Err(problem), Err(expected)) => assert!(problem.contains(expected), "{name}: {problem}"),
                (parsed, expected) => assert_eq!(parsed, expected.map_err(str::to_owned), "{name}: {quantity}"),
            }
        }
    }
}
