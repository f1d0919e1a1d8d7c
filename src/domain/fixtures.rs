//! These fixtures build the messages, nodes and directories that the unit tests of the pure modules use. A directory
//! is the in-memory set of users, access rights, virtual clusters, storages and templates.

use std::sync::Arc;

use jiff::Timestamp;
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};

use super::{
    Result,
    base::amount::ResourceAmount,
    cluster::node::ClusterNode,
    tenancy::{
        access::Caller,
        directory::Directory,
        edit::{ADMIN_USER, DirectoryEdit, DirectoryEditor},
    },
};
use crate::proto::descriptor;

/// The fixed current time of the tests, on 2027-01-15.
pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

/// Builds a protobuf message from its JSON form.
pub fn message_from_json<M: prost::Name + Default>(fields: Value) -> M {
    DynamicMessage::deserialize(descriptor::<M>(), fields).unwrap().transcode_to().unwrap()
}

/// Returns an amount that has GPUs and no other resource.
pub fn gpus(gpus: u64) -> ResourceAmount {
    ResourceAmount { gpus, ..ResourceAmount::default() }
}

/// Returns a ready node that has GPUs and no other resource.
pub fn node(name: &str, gpu_type: &str, gpu_count: u64) -> ClusterNode {
    ClusterNode {
        name: name.into(),
        gpu_type: Some(gpu_type.into()),
        allocatable: gpus(gpu_count),
        is_ready: true,
        ..ClusterNode::default()
    }
}

/// A directory for a test to edit. As after a server's first start, it begins with the admin user and the virtual
/// cluster `default`.
pub struct DirectoryFixture {
    pub directory: Arc<Directory>,
}

impl Default for DirectoryFixture {
    fn default() -> Self {
        let mut edit = DirectoryEdit::new(Arc::default(), NOW);
        edit.bootstrap_admin(ADMIN_USER, "0".repeat(64), "").unwrap();
        let (_, directory) = edit.finish().unwrap();
        Self { directory: directory.into() }
    }
}

impl DirectoryFixture {
    pub fn caller(&self, user: &str) -> Caller {
        Caller::from_user_name(self.directory.clone(), user).unwrap()
    }

    /// Makes a change to the directory as `user`, and keeps the result if the change succeeds.
    pub fn edit<T>(&mut self, user: &str, change: impl FnOnce(&mut DirectoryEditor) -> Result<T>) -> Result<T> {
        let mut edit = DirectoryEdit::new(self.directory.clone(), NOW);
        let outcome = DirectoryEditor::run(&self.caller(user), &mut edit, change)?;
        let (_, directory) = edit.finish()?;
        self.directory = directory.into();
        Ok(outcome)
    }

    /// Creates a virtual cluster from its JSON form, as the admin.
    pub fn add_vc(&mut self, vc: Value) {
        self.edit(ADMIN_USER, |editor| editor.create_vc(message_from_json(vc))).unwrap();
    }

    /// Updates a virtual cluster with the fields in the JSON object `vc`, as the admin.
    pub fn update_vc(&mut self, vc: Value) -> Result<()> {
        self.edit(ADMIN_USER, |editor| editor.update_vc(&message_from_json(vc), None)).map(drop)
    }

    pub fn add_storage(&mut self, vc: &str, name: &str, url: &str) {
        let storage = message_from_json(json!({"name": name, "virtualCluster": vc, "url": url}));
        self.edit(ADMIN_USER, |editor| editor.create_storage(storage)).unwrap();
    }

    /// Gives `user` an access level, such as `USER`, on a virtual cluster. Creates the user if necessary.
    pub fn grant(&mut self, user: &str, level: &str, vc: &str) {
        let _ = self.edit(ADMIN_USER, |editor| editor.create_user(message_from_json(json!({"name": user}))));
        let ace =
            json!({"principal": {"user": user}, "scope": {"virtualCluster": vc}, "level": format!("LEVEL_{level}")});
        self.edit(ADMIN_USER, |editor| editor.set_ace(message_from_json(ace), None)).unwrap();
    }
}
