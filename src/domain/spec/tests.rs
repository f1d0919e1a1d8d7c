//! These tests check which specs are accepted, and which field a refusal names.

use prost_reflect::DynamicMessage;
use serde_json::{Value, json};

use super::*;
use crate::proto::descriptor;

/// Parses a spec from its JSON form, after adding a `command` if the spec has none.
fn parse(mut fields: Value) -> Result<ParsedSpec> {
    fields.as_object_mut().unwrap().entry("command").or_insert(json!(["/usr/bin/python", "train.py"]));
    ParsedSpec::parse(DynamicMessage::deserialize(descriptor::<TaskSpec>(), fields).unwrap().transcode_to().unwrap())
}

#[test]
fn defaults_are_filled_in_once() {
    let spec = parse(json!({})).unwrap();
    let message = spec.message();
    assert_eq!((message.name(), message.grace_period(), message.max_retries), ("python", "30s", Some(0)));
    assert_eq!(ParsedSpec::parse(message.clone()), Ok(spec));
}

#[test]
fn real_image_names_pass_and_malformed_ones_do_not() {
    let digest = format!("ubuntu:24.04@sha256:{}", "ab".repeat(32));
    for image in ["busybox", "pytorch/pytorch:2.10.0", "localhost:5000/a/b__c:V1", "Reg.example.com/x-y", &digest] {
        assert_eq!(check_image(image), Ok(()), "{image}");
    }
    for image in ["", "Ubuntu", "a b", "a:", "a::1", "https://example.com/a", "a@sha256:12", "a\n", "-a", "a//b"] {
        assert!(check_image(image).is_err(), "{image}");
    }
}

#[test]
fn a_bad_value_is_refused_with_the_path_of_its_field() {
    let node_term =
        |term| json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}});
    let preferred = "affinity.node_affinity.preferred_during_scheduling_ignored_during_execution[0]";
    let term_without_values =
        json!({"weight": 1, "preference": {"matchExpressions": [{"key": "a", "operator": "In"}]}});
    for (fields, path, hint) in [
        (json!({"command": []}), "command", "`command` or `script`"),
        (json!({"script": "true"}), "script", "not both"),
        (json!({"command": ["echo", "a\0"]}), "command[1]", "NUL"),
        (json!({"command": [], "script": "#".repeat(128 << 10)}), "script", "128Ki"),
        (json!({"name": "a\nb"}), "name", "line break"),
        (json!({"name": "模".repeat(257)}), "name", "256 characters"),
        (json!({"labels": {"a": "\0"}}), "labels.a", "control"),
        (json!({"env": {"A=B": ""}}), "env.A=B", "not a variable's name"),
        (json!({"working_dir": "src"}), "working_dir", "must start with /"),
        (json!({"resources": {"gpus": -1}}), "resources.gpus", "whole number from 0"),
        (json!({"resources": {"memory": "16GB"}}), "resources.memory", "write 16G or 16Gi"),
        (json!({"max_retries": -1}), "max_retries", "from 0"),
        (json!({"max_run_time": "0"}), "max_run_time", "more than 0"),
        (json!({"grace_period": "30"}), "grace_period", "no unit"),
        (json!({"node_selector": {"pool": "a,b"}}), "node_selector.pool", "label value"),
        (json!({"tolerations": [{"key": "a", "effect": "noschedule"}]}), "tolerations[0].effect", "NoSchedule"),
        (json!({"tolerations": [{"value": "a"}]}), "tolerations[0].key", "missing"),
        (node_term(json!({"weight": 0})), &format!("{preferred}.weight"), "1 to 100"),
        (
            node_term(term_without_values),
            &format!("{preferred}.preference.match_expressions[0].values"),
            "at least one",
        ),
    ] {
        let Err(Error::Invalid { field, problem }) = parse(fields) else { panic!("{path} was accepted") };
        assert_eq!(field, path);
        assert!(problem.contains(hint), "{path}: {problem}");
    }
}
