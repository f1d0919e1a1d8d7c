//! Checks a spec's node selector, affinity and tolerations by Kubernetes' rules.

use std::collections::BTreeMap;

use super::{
    names::{check_label_key, check_label_value},
    replicas::Placement,
};
use crate::{
    domain::{
        Error, Result,
        error::{AtField, require},
        excerpt, quoted,
    },
    proto::{NodeAffinity, NodeSelectorTerm, PodAffinity, PodAffinityTerm, Requirement, Toleration},
};

const REQUIRED: &str = "required_during_scheduling_ignored_during_execution";
const PREFERRED: &str = "preferred_during_scheduling_ignored_during_execution";
const NODE_OPERATORS: &[&str] = &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"];
const POD_OPERATORS: &[&str] = &["In", "NotIn", "Exists", "DoesNotExist"];

pub fn check(spec: &Placement) -> Result<()> {
    labels("node_selector", &spec.node_selector)?;
    check_tolerations("tolerations", &spec.tolerations)?;
    optional("affinity", &spec.affinity, |affinity| {
        optional("node_affinity", &affinity.node_affinity, node_affinity)?;
        optional("pod_affinity", &affinity.pod_affinity, pod_affinity)?;
        optional("pod_anti_affinity", &affinity.pod_anti_affinity, pod_affinity)
    })
}

pub fn check_tolerations(field: &str, tolerations: &[Toleration]) -> Result<()> {
    each(field, tolerations, toleration)
}

fn each<T>(field: &str, items: &[T], check: impl Fn(&T) -> Result<()>) -> Result<()> {
    let check = |(index, item)| check(item).map_err(|error| error.within(&format!("{field}[{index}]")));
    items.iter().enumerate().try_for_each(check)
}

fn optional<T>(field: &str, item: &Option<T>, check: impl Fn(&T) -> Result<()>) -> Result<()> {
    item.as_ref().map_or(Ok(()), check).map_err(|error| error.within(field))
}

fn required<T>(field: &str, item: &Option<T>, check: impl Fn(&T) -> Result<()>) -> Result<()> {
    require(item.is_some(), || "is missing".into()).at(field)?;
    optional(field, item, check)
}

fn labels(field: &str, labels: &BTreeMap<String, String>) -> Result<()> {
    labels.iter().try_for_each(|(key, value)| {
        check_label_key(key).and_then(|()| check_label_value(value)).at(format_args!("{field}.{}", excerpt(key, 60)))
    })
}

fn one_of(value: &str, allowed: &[&str]) -> Result<(), String> {
    require(allowed.contains(&value), || format!("{} is not one of {}", quoted(value), allowed.join(", ")))
}

fn weight(weight: i32) -> Result<()> {
    require((1..=100).contains(&weight), || "must be from 1 to 100".into()).at("weight")
}

fn toleration(toleration: &Toleration) -> Result<()> {
    let exists = toleration.operator() == "Exists";
    if !toleration.operator().is_empty() {
        one_of(toleration.operator(), &["Equal", "Exists"]).at("operator")?;
    }
    if !toleration.effect().is_empty() {
        one_of(toleration.effect(), &["NoSchedule", "PreferNoSchedule", "NoExecute"]).at("effect")?;
    }
    match toleration.key() {
        "" => require(exists, || "is missing; only the operator Exists goes without".into()),
        key => check_label_key(key),
    }
    .at("key")?;
    require(!exists || toleration.value().is_empty(), || "the operator Exists takes none".into()).at("value")?;
    check_label_value(toleration.value()).at("value")?;
    let timed = toleration.toleration_seconds.is_some();
    require(!timed || toleration.effect() == "NoExecute", || "needs the effect NoExecute".into())
        .at("toleration_seconds")
}

fn node_affinity(affinity: &NodeAffinity) -> Result<()> {
    optional(REQUIRED, &affinity.required_during_scheduling_ignored_during_execution, |selector| {
        require(!selector.node_selector_terms.is_empty(), || "needs at least one".into()).at("node_selector_terms")?;
        each("node_selector_terms", &selector.node_selector_terms, node_term)
    })?;
    each(PREFERRED, &affinity.preferred_during_scheduling_ignored_during_execution, |term| {
        weight(term.weight())?;
        required("preference", &term.preference, node_term)
    })
}

fn node_term(term: &NodeSelectorTerm) -> Result<()> {
    if term.match_expressions.is_empty() && term.match_fields.is_empty() {
        return Err(Error::invalid("match_expressions", "is missing, so the term matches no node"));
    }
    each("match_expressions", &term.match_expressions, |expression| requirement(expression, NODE_OPERATORS))?;
    each("match_fields", &term.match_fields, |field| {
        one_of(field.key(), &["metadata.name"]).at("key")?;
        one_of(field.operator(), &["In", "NotIn"]).at("operator")?;
        require(field.values.len() == 1, || "needs exactly one node's name".into()).at("values")
    })
}

fn pod_affinity(affinity: &PodAffinity) -> Result<()> {
    each(REQUIRED, &affinity.required_during_scheduling_ignored_during_execution, pod_term)?;
    each(PREFERRED, &affinity.preferred_during_scheduling_ignored_during_execution, |term| {
        weight(term.weight())?;
        required("pod_affinity_term", &term.pod_affinity_term, pod_term)
    })
}

fn pod_term(term: &PodAffinityTerm) -> Result<()> {
    check_label_key(term.topology_key()).at("topology_key")?;
    required("label_selector", &term.label_selector, |selector| {
        labels("match_labels", &selector.match_labels)?;
        each("match_expressions", &selector.match_expressions, |expression| requirement(expression, POD_OPERATORS))
    })
}

fn requirement(requirement: &Requirement, operators: &[&str]) -> Result<()> {
    check_label_key(requirement.key()).at("key")?;
    let operator = requirement.operator();
    one_of(operator, operators).at("operator")?;
    let values = requirement.values.as_slice();
    let (fits, wanted) = match operator {
        "In" | "NotIn" => (!values.is_empty(), "at least one value"),
        "Gt" | "Lt" => (matches!(values, [value] if value.parse::<i64>().is_ok()), "one whole number"),
        _ => (values.is_empty(), "no values"),
    };
    require(fits, || format!("the operator {operator} takes {wanted}")).at("values")?;
    values.iter().try_for_each(|value| check_label_value(value)).at("values")
}
