//! This module lays one protobuf message over another: a spec over its template, or an update over the stored message.
//!
//! The module works through the messages' descriptors, so a field that is added to the API needs no code here.

use prost_reflect::{DynamicMessage, ReflectMessage, Value};
use prost_types::FieldMask;

use super::{error::AtField, yaml::unknown_key_message};
use crate::{
    domain::{Error, Result, quoted},
    proto::descriptor,
};

/// What happens to a map field that both messages set.
#[derive(Clone, Copy, PartialEq)]
enum MapMergeMode {
    /// The maps are merged key by key.
    Merge,
    /// The top message's map replaces the base message's map.
    Replace,
}

fn to_dynamic<M: prost::Name>(message: &M) -> Result<DynamicMessage> {
    let mut dynamic = DynamicMessage::new(descriptor::<M>());
    dynamic.transcode_from(message).map_err(Error::internal)?;
    Ok(dynamic)
}

/// Lays `top` over `base`. Each field that `top` sets replaces the field of `base`, except that nested messages merge
/// field by field and maps merge key by key.
pub fn merge<M: prost::Name + Default>(base: &M, top: &M) -> Result<M> {
    let mut merged = to_dynamic(base)?;
    merge_into(&mut merged, &to_dynamic(top)?, MapMergeMode::Merge);
    merged.transcode_to().map_err(Error::internal)
}

/// Returns the fields of `message` that are unset in `other`, or that have a different value in `other`.
pub fn difference<M: prost::Name + Default>(message: &M, other: &M) -> Result<M> {
    let mut differing = to_dynamic(message)?;
    for (field, value) in to_dynamic(other)?.fields() {
        if *differing.get_field(&field) == *value {
            differing.clear_field(&field);
        }
    }
    differing.transcode_to().map_err(Error::internal)
}

/// Returns the names of the top-level fields that are set in `message`.
pub fn set_field_names(message: &impl prost::Name) -> Result<Vec<String>> {
    Ok(to_dynamic(message)?.fields().map(|(field, _)| field.name().to_owned()).collect())
}

fn merge_into(base: &mut DynamicMessage, top: &DynamicMessage, map_mode: MapMergeMode) {
    for (field, value) in top.fields() {
        match (base.get_field_mut(&field), value) {
            (Value::Message(base), Value::Message(top)) => merge_into(base, top, map_mode),
            (Value::Map(base), Value::Map(top)) if map_mode == MapMergeMode::Merge => base.extend(top.clone()),
            (base, top) => *base = top.clone(),
        }
    }
}

/// Returns `stored` with the fields that `mask` names taken from `update`.
///
/// Without a mask, every field that is set in `update` is taken. The mask `*` takes all of `update`.
pub fn apply_update<M: prost::Name + Default>(stored: &M, update: &M, mask: Option<FieldMask>) -> Result<M> {
    let mut updated = to_dynamic(stored)?;
    let update = to_dynamic(update)?;
    match mask.unwrap_or_default().paths.as_slice() {
        [] => merge_into(&mut updated, &update, MapMergeMode::Replace),
        [only_path] if only_path == "*" => updated = update,
        paths => paths.iter().try_for_each(|path| {
            copy_field_path(&mut updated, &update, path)
                .map_err(|problem| format!("{}: {problem}", quoted(path)))
                .at_field("update_mask")
        })?,
    }
    updated.transcode_to().map_err(Error::internal)
}

/// Copies the field at a dotted `path`, such as `quota.cpu`. A field that is unset in `source` is cleared in `target`.
fn copy_field_path(target: &mut DynamicMessage, source: &DynamicMessage, path: &str) -> Result<(), String> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let fields: Vec<_> = target.descriptor().fields().collect();
    let unknown_field = || unknown_key_message(name, &fields.iter().map(|field| field.name()).collect::<Vec<_>>());
    let field = fields.iter().find(|field| field.name() == name).ok_or_else(unknown_field)?;

    match (rest, &*source.get_field(field)) {
        (None, value) if source.has_field(field) => target.set_field(field, value.clone()),
        (None, _) => target.clear_field(field),
        (Some(rest), Value::Message(source)) => {
            return target
                .get_field_mut(field)
                .as_message_mut()
                .map_or(Ok(()), |target| copy_field_path(target, source, rest));
        }
        (Some(_), _) => return Err(format!("`{name}` can only be set whole, not field by field")),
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
        let update = json!({"namespace": "n", "quota": {"gpus": {"v100": 2}}});
        let updated = |paths: &[&str]| {
            let mask = FieldMask { paths: paths.iter().map(ToString::to_string).collect() };
            apply_update::<VirtualCluster>(
                &message_from_json(stored.clone()),
                &message_from_json(update.clone()),
                Some(mask),
            )
        };
        let merged_quota = json!({"gpus": {"v100": 2}, "cpu": "4"});
        let cases: [(&[&str], Value); 4] = [
            (&[], json!({"drained": true, "namespace": "n", "quota": merged_quota})),
            (&["*"], update.clone()),
            (&["quota.gpus", "drained"], json!({"quota": merged_quota})),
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
