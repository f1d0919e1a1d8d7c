//! Laying one message over another: a spec over its template, and an update over what is stored.
//! Both follow the descriptors, so a field that the API gains needs no code here.

use prost_reflect::{DynamicMessage, ReflectMessage, Value};
use prost_types::FieldMask;

use super::{error::AtField, yaml::unknown_key_message};
use crate::{
    domain::{Error, Result, quoted},
    proto::descriptor,
};

#[derive(Clone, Copy, PartialEq)]
enum MapMergeMode {
    Merge,
    Replace,
}

fn to_dynamic<M: prost::Name>(message: &M) -> Result<DynamicMessage> {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).map_err(Error::internal)?;
    Ok(dynamic)
}

/// What `top` sets replaces what `base` has, except that messages merge by field and maps by key.
pub fn merge<M: prost::Name + Default>(base: &M, top: &M) -> Result<M> {
    let mut merged = to_dynamic(base)?;
    merge_into(&mut merged, &to_dynamic(top)?, MapMergeMode::Merge);
    merged.transcode_to().map_err(Error::internal)
}

/// The fields of `message` that `other` lacks, or has with another value.
pub fn difference<M: prost::Name + Default>(message: &M, other: &M) -> Result<M> {
    let mut differing = to_dynamic(message)?;
    for (field, value) in to_dynamic(other)?.fields() {
        if *differing.get_field(&field) == *value {
            differing.clear_field(&field);
        }
    }
    differing.transcode_to().map_err(Error::internal)
}

fn merge_into(base: &mut DynamicMessage, top: &DynamicMessage, maps: MapMergeMode) {
    for (field, value) in top.fields() {
        match (base.get_field_mut(&field), value) {
            (Value::Message(base), Value::Message(top)) => merge_into(base, top, maps),
            (Value::Map(base), Value::Map(top)) if maps == MapMergeMode::Merge => base.extend(top.clone()),
            (base, top) => *base = top.clone(),
        }
    }
}

/// Takes the fields that `mask` names from `given`; with no mask, those that have a value.
pub fn apply_update<M: prost::Name + Default>(stored: &M, given: &M, mask: Option<FieldMask>) -> Result<M> {
    let (mut updated, given) = (to_dynamic(stored)?, to_dynamic(given)?);
    match mask.unwrap_or_default().paths.as_slice() {
        [] => merge_into(&mut updated, &given, MapMergeMode::Replace),
        [all] if all == "*" => updated = given,
        paths => paths.iter().try_for_each(|path| {
            copy_field_path(&mut updated, &given, path)
                .map_err(|problem| format!("{}: {problem}", quoted(path)))
                .at_field("update_mask")
        })?,
    }
    updated.transcode_to().map_err(Error::internal)
}

fn copy_field_path(to: &mut DynamicMessage, from: &DynamicMessage, path: &str) -> Result<(), String> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let fields: Vec<_> = to.descriptor().fields().collect();
    let unknown = || unknown_key_message(name, &fields.iter().map(|field| field.name()).collect::<Vec<_>>());
    let field = fields.iter().find(|field| field.name() == name).ok_or_else(unknown)?;
    match (rest, &*from.get_field(field)) {
        (None, value) if from.has_field(field) => to.set_field(field, value.clone()),
        (None, _) => to.clear_field(field),
        (Some(rest), Value::Message(from)) => {
            return to.get_field_mut(field).as_message_mut().map_or(Ok(()), |to| copy_field_path(to, from, rest));
        }
        (Some(_), _) => return Err(format!("`{name}` can only be set whole")),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{domain::fixtures::message_from_json, proto::VirtualCluster};

    #[test]
    fn an_update_changes_what_its_mask_names_and_nothing_else() {
        let stored = json!({"drained": true, "quota": {"gpus": {"a100": 8}, "cpu": "4"}});
        let given = json!({"namespace": "n", "quota": {"gpus": {"v100": 2}}});
        let updated = |paths: &[&str]| {
            let mask = FieldMask { paths: paths.iter().map(ToString::to_string).collect() };
            apply_update::<VirtualCluster>(
                &message_from_json(stored.clone()),
                &message_from_json(given.clone()),
                Some(mask),
            )
        };
        let both = json!({"gpus": {"v100": 2}, "cpu": "4"});
        let cases: [(&[&str], Value); 4] = [
            (&[], json!({"drained": true, "namespace": "n", "quota": both})),
            (&["*"], given.clone()),
            (&["quota.gpus", "drained"], json!({"quota": both})),
            (&["quota.cpu"], json!({"drained": true, "quota": {"gpus": {"a100": 8}}})),
        ];
        for (paths, expected) in cases {
            assert_eq!(updated(paths), Ok(message_from_json(expected)), "{paths:?}");
        }
        for (path, hint) in [("quota.gpu", "did you mean `gpus`"), ("quota.gpus.a100", "whole"), ("", "unknown key")] {
            assert!(updated(&[path]).unwrap_err().to_string().contains(hint), "{path}");
        }
    }
}
