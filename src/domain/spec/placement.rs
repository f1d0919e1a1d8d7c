//! This module checks a spec's node selector, affinity and tolerations by Kubernetes' rules.

use std::collections::BTreeMap;

use super::names::{check_label_key, check_label_value};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        excerpt, quoted,
    },
    proto::{Affinity, NodeAffinity, NodeSelectorTerm, PodAffinity, PodAffinityTerm, Requirement, Toleration},
};

const REQUIRED_TERMS_FIELD: &str = "required_during_scheduling_ignored_during_execution";
const PREFERRED_TERMS_FIELD: &str = "preferred_during_scheduling_ignored_during_execution";
const NODE_OPERATORS: &[&str] = &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"];
const POD_OPERATORS: &[&str] = &["In", "NotIn", "Exists", "DoesNotExist"];

pub fn check_placement(
    node_selector: &BTreeMap<String, String>,
    affinity: &Option<Affinity>,
    tolerations: &[Toleration],
) -> Result<()> {
    check_labels("node_selector", node_selector)?;
    check_tolerations("tolerations", tolerations)?;
    check_optional("affinity", affinity, |affinity| {
        check_optional("node_affinity", &affinity.node_affinity, check_node_affinity)?;
        check_optional("pod_affinity", &affinity.pod_affinity, check_pod_affinity)?;
        check_optional("pod_anti_affinity", &affinity.pod_anti_affinity, check_pod_affinity)
    })
}

pub fn check_tolerations(field: &str, tolerations: &[Toleration]) -> Result<()> {
    check_each(field, tolerations, check_toleration)
}

/// Checks each item of the list `field`, and puts the item's position in the path of an error.
fn check_each<T>(field: &str, items: &[T], check: impl Fn(&T) -> Result<()>) -> Result<()> {
    let check = |(index, item)| check(item).map_err(|error| error.under_field(&format!("{field}[{index}]")));
    items.iter().enumerate().try_for_each(check)
}

/// Checks the message in `field` if it is set, and puts `field` in the path of an error.
fn check_optional<T>(field: &str, item: &Option<T>, check: impl Fn(&T) -> Result<()>) -> Result<()> {
    item.as_ref().map_or(Ok(()), check).map_err(|error| error.under_field(field))
}

/// Checks the message in `field`, which must be set.
fn check_required<T>(field: &str, item: &Option<T>, check: impl Fn(&T) -> Result<()>) -> Result<()> {
    require(item.is_some(), || "is missing".into()).at_field(field)?;
    check_optional(field, item, check)
}

pub fn check_labels(field: &str, labels: &BTreeMap<String, String>) -> Result<()> {
    labels.iter().try_for_each(|(key, value)| {
        check_label_key(key)
            .and_then(|()| check_label_value(value))
            .at_field(format_args!("{field}.{}", excerpt(key, 60)))
    })
}

fn check_one_of(value: &str, allowed: &[&str]) -> Result<(), String> {
    require(allowed.contains(&value), || format!("{} is not one of {}", quoted(value), allowed.join(", ")))
}

fn check_weight(weight: i32) -> Result<()> {
    require((1..=100).contains(&weight), || "must be from 1 to 100".into()).at_field("weight")
}

fn check_toleration(toleration: &Toleration) -> Result<()> {
    let is_exists_operator = toleration.operator() == "Exists";
    if !toleration.operator().is_empty() {
        check_one_of(toleration.operator(), &["Equal", "Exists"]).at_field("operator")?;
    }
    if !toleration.effect().is_empty() {
        check_one_of(toleration.effect(), &["NoSchedule", "PreferNoSchedule", "NoExecute"]).at_field("effect")?;
    }

    match toleration.key() {
        "" => require(is_exists_operator, || "is missing; only the operator Exists needs no key".into()),
        key => check_label_key(key),
    }
    .at_field("key")?;
    require(!is_exists_operator || toleration.value().is_empty(), || "the operator Exists takes no value".into())
        .at_field("value")?;
    check_label_value(toleration.value()).at_field("value")?;

    let has_time_limit = toleration.toleration_seconds.is_some();
    require(!has_time_limit || toleration.effect() == "NoExecute", || "needs the effect NoExecute".into())
        .at_field("toleration_seconds")
}

fn check_node_affinity(affinity: &NodeAffinity) -> Result<()> {
    check_optional(REQUIRED_TERMS_FIELD, &affinity.required_during_scheduling_ignored_during_execution, |selector| {
        require(!selector.node_selector_terms.is_empty(), || "needs at least one term".into())
            .at_field("node_selector_terms")?;
        check_each("node_selector_terms", &selector.node_selector_terms, check_node_term)
    })?;
    check_each(PREFERRED_TERMS_FIELD, &affinity.preferred_during_scheduling_ignored_during_execution, |term| {
        check_weight(term.weight())?;
        check_required("preference", &term.preference, check_node_term)
    })
}

fn check_node_term(term: &NodeSelectorTerm) -> Result<()> {
    if term.match_expressions.is_empty() && term.match_fields.is_empty() {
        return Err(Error::invalid("match_expressions", "is missing, so the term matches no node"));
    }
    check_each("match_expressions", &term.match_expressions, |expression| {
        check_requirement(expression, NODE_OPERATORS)
    })?;
    check_each("match_fields", &term.match_fields, |field| {
        check_one_of(field.key(), &["metadata.name"]).at_field("key")?;
        check_one_of(field.operator(), &["In", "NotIn"]).at_field("operator")?;
        require(field.values.len() == 1, || "needs exactly one node's name".into()).at_field("values")
    })
}

fn check_pod_affinity(affinity: &PodAffinity) -> Result<()> {
    check_each(REQUIRED_TERMS_FIELD, &affinity.required_during_scheduling_ignored_during_execution, check_pod_term)?;
    check_each(PREFERRED_TERMS_FIELD, &affinity.preferred_during_scheduling_ignored_during_execution, |term| {
        check_weight(term.weight())?;
        check_required("pod_affinity_term", &term.pod_affinity_term, check_pod_term)
    })
}

fn check_pod_term(term: &PodAffinityTerm) -> Result<()> {
    check_label_key(term.topology_key()).at_field("topology_key")?;
    check_required("label_selector", &term.label_selector, |selector| {
        check_labels("match_labels", &selector.match_labels)?;
        check_each("match_expressions", &selector.match_expressions, |expression| {
            check_requirement(expression, POD_OPERATORS)
        })
    })
}

/// Checks one entry of `match_expressions`, which may use only the given `operators`.
fn check_requirement(requirement: &Requirement, operators: &[&str]) -> Result<()> {
    check_label_key(requirement.key()).at_field("key")?;
    let operator = requirement.operator();
    check_one_of(operator, operators).at_field("operator")?;

    let values = requirement.values.as_slice();
    let (has_right_values, expected) = match operator {
        "In" | "NotIn" => (!values.is_empty(), "at least one value"),
        "Gt" | "Lt" => (matches!(values, [value] if value.parse::<i64>().is_ok()), "one whole number"),
        _ => (values.is_empty(), "no values"),
    };
    require(has_right_values, || format!("the operator {operator} takes {expected}")).at_field("values")?;
    values.iter().try_for_each(|value| check_label_value(value)).at_field("values")
}
