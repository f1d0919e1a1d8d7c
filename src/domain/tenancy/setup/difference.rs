//! Compares two set-ups, object by object and field by field.

use std::collections::{BTreeMap, BTreeSet};

use prost_reflect::SerializeOptions;
use serde_json::{Value, json};

use crate::{
    domain::{Error, Result, tenancy::directory::Directory},
    proto::{Ace, FieldChange, Setup, SetupAction, SetupChange, Storage, Template, to_json},
};

/// The fields that the description of an object shows already.
const IDENTIFYING_FIELDS: [&str; 4] = ["name", "virtual_cluster", "principal", "scope"];

const MAX_AUDIT_DETAIL_BYTES: usize = 256 << 10;

/// An object's values as JSON, by the path of each field.
type FieldValues = BTreeMap<String, String>;

impl Storage {
    pub fn describe(&self) -> String {
        format!("storage {} of virtual cluster {}", self.name, self.virtual_cluster)
    }
}

impl Template {
    /// Names a template of the cluster or of a virtual cluster.
    pub fn describe(&self) -> String {
        match self.virtual_cluster.as_str() {
            "" => format!("template {} of the cluster", self.name),
            vc => format!("template {} of virtual cluster {vc}", self.name),
        }
    }
}

/// Says which settings of `directory` stay when `setup` is applied, although `setup` lacks them.
pub fn describe_kept_settings(directory: &Directory, setup: &Setup) -> Vec<String> {
    let mut sentences = Vec::new();

    let mut users_meant_to_be_enabled = BTreeSet::from_iter(setup.users.iter().map(|user| user.name.as_str()));
    users_meant_to_be_enabled.extend(setup.groups.iter().flat_map(|group| &group.members).map(String::as_str));
    users_meant_to_be_enabled.extend(setup.access.iter().map(|ace| ace.user_and_group()[0]));
    for user in setup.users.iter().filter(|user| user.disabled) {
        users_meant_to_be_enabled.remove(user.name.as_str());
    }
    for name in users_meant_to_be_enabled {
        if directory.user(name).is_some_and(|user| user.disabled) {
            sentences.push(format!(
                "The user {name} stays disabled. If the user has left, take the name out of the files. Otherwise run \
                 `yard user enable`."
            ));
        }
    }

    for vc in setup.virtual_clusters.iter().filter(|vc| !vc.drained) {
        if directory.vc(&vc.name).is_some_and(|stored| stored.message().drained) {
            sentences.push(format!("The virtual cluster {} stays drained until `yard vc update --undrain`.", vc.name));
        }
    }

    let home_storages = BTreeSet::from_iter(setup.virtual_clusters.iter().map(|vc| [&vc.name, &vc.home_storage]));
    for storage in setup.storages.iter().filter(|storage| !storage.holds_homes) {
        let Storage { virtual_cluster, name, .. } = storage;
        let stored = directory.storages.get(&[virtual_cluster, name]);
        if stored.is_some_and(|stored| stored.holds_homes) && !home_storages.contains(&[virtual_cluster, name]) {
            sentences
                .push(format!("The {} keeps `holds_homes` until `yard storage update` clears it.", storage.describe()));
        }
    }
    sentences
}

/// Lists what differs between `before` and `after`, in the order of the set-up's lists.
pub fn describe_setup_changes(before: &Setup, after: &Setup) -> Result<Vec<SetupChange>> {
    let describe_grant = |ace: &Ace| format!("access of {} to {}", ace.describe_principal(), ace.describe_scope());
    let changes = [
        compare_lists(&before.users, &after.users, |user| format!("user {}", user.name))?,
        compare_lists(&before.groups, &after.groups, |group| format!("group {}", group.name))?,
        compare_lists(&before.virtual_clusters, &after.virtual_clusters, |vc| format!("virtual cluster {}", vc.name))?,
        compare_lists(&before.storages, &after.storages, Storage::describe)?,
        compare_lists(&before.access, &after.access, describe_grant)?,
        compare_lists(&before.templates, &after.templates, Template::describe)?,
    ];
    Ok(changes.concat())
}

/// Writes `changes` as JSON. A template's fields are left out, because the audit log never holds a spec, and so are the
/// changes that do not fit in `MAX_AUDIT_DETAIL_BYTES`.
pub fn format_for_audit_log(changes: &[SetupChange]) -> String {
    let mut size = 0;
    let to_entry = |SetupChange { object, fields, .. }: &SetupChange, action: SetupAction| {
        let fields = fields.iter().filter(|field| field.path.split('.').next() != Some("spec"));
        let values =
            BTreeMap::from_iter(fields.map(|field| (&field.path, serde_json::from_str::<Value>(&field.after).ok())));
        json!({"action": action.as_str_name(), "object": object, "fields": values})
    };
    let entries = changes.iter().map(|change| to_entry(change, change.action())).take_while(|entry| {
        size += entry.to_string().len();
        size <= MAX_AUDIT_DETAIL_BYTES
    });
    json!({"change_count": changes.len(), "changes": Vec::from_iter(entries)}).to_string()
}

/// Compares two lists of one kind of object. `describe` must give each object of a list a different text.
fn compare_lists<M: prost::Name + PartialEq>(
    before: &[M],
    after: &[M],
    describe: impl Fn(&M) -> String,
) -> Result<Vec<SetupChange>> {
    let [before, after] =
        [before, after].map(|list| BTreeMap::from_iter(list.iter().map(|object| (describe(object), object))));

    let mut changes = Vec::new();
    for object in BTreeSet::from_iter(before.keys().chain(after.keys())) {
        let (action, fields) = match (before.get(object), after.get(object)) {
            (_, None) => (SetupAction::Delete, Vec::new()),
            (None, Some(new)) => (SetupAction::Create, compare_fields(FieldValues::new(), field_values(*new)?)),
            (Some(old), Some(new)) if old == new => continue,
            (Some(old), Some(new)) => (SetupAction::Update, compare_fields(field_values(*old)?, field_values(*new)?)),
        };
        changes.push(SetupChange { action: action.into(), object: object.clone(), fields });
    }
    Ok(changes)
}

fn compare_fields(before: FieldValues, after: FieldValues) -> Vec<FieldChange> {
    let paths = BTreeSet::from_iter(before.keys().chain(after.keys()));
    let to_change = |path: &String| FieldChange {
        path: path.clone(),
        before: before.get(path).cloned().unwrap_or_default(),
        after: after.get(path).cloned().unwrap_or_default(),
    };
    paths.into_iter().map(to_change).filter(|change| change.before != change.after).collect()
}

fn field_values(object: &impl prost::Name) -> Result<FieldValues> {
    let options = SerializeOptions::new().use_proto_field_name(true).stringify_64_bit_integers(false);
    let json = to_json(object, &options).map_err(Error::internal)?;
    let mut values = FieldValues::new();
    for (name, value) in json.as_object().into_iter().flatten() {
        if !IDENTIFYING_FIELDS.contains(&name.as_str()) {
            add_field_values(name.clone(), value, &mut values);
        }
    }
    Ok(values)
}

/// Adds `value` under `path`. The fields of a message and the entries of a map are added one by one.
fn add_field_values(path: String, value: &Value, values: &mut FieldValues) {
    match value.as_object().filter(|fields| !fields.is_empty()) {
        Some(fields) => {
            fields.iter().for_each(|(name, inner)| add_field_values(format!("{path}.{name}"), inner, values))
        }
        None => drop(values.insert(path, value.to_string())),
    }
}
