//! What the tests of the pure modules are built from.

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

/// 2027-01-15.
pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub fn message_from_json<M: prost::Name + Default>(fields: Value) -> M {
    DynamicMessage::deserialize(descriptor::<M>(), fields).unwrap().transcode_to().unwrap()
}

pub fn gpus(gpus: u64) -> ResourceAmount {
    ResourceAmount { gpus, ..ResourceAmount::default() }
}

pub fn node(name: &str, gpu_type: &str, count: u64) -> ClusterNode {
    ClusterNode {
        name: name.into(),
        gpu_type: Some(gpu_type.into()),
        allocatable: gpus(count),
        is_ready: true,
        ..ClusterNode::default()
    }
}

/// A directory that starts as after a server's first start.
pub struct DirectoryFixture {
    pub directory: Arc<Directory>,
}

impl Default for DirectoryFixture {
    fn default() -> Self {
        let mut edit = DirectoryEdit::new(Arc::default(), NOW);
        edit.bootstrap_admin(ADMIN_USER, "0".repeat(64), "").unwrap();
        Self { directory: edit.finish().unwrap().1.into() }
    }
}

impl DirectoryFixture {
    pub fn caller(&self, user: &str) -> Caller {
        Caller::from_user_name(self.directory.clone(), user).unwrap()
    }

    pub fn edit<T>(&mut self, user: &str, rule: impl FnOnce(&mut DirectoryEditor) -> Result<T>) -> Result<T> {
        let mut edit = DirectoryEdit::new(self.directory.clone(), NOW);
        let outcome = DirectoryEditor::run(&self.caller(user), &mut edit, rule)?;
        self.directory = edit.finish()?.1.into();
        Ok(outcome)
    }

    pub fn add_vc(&mut self, vc: Value) {
        self.edit(ADMIN_USER, |editor| editor.create_vc(message_from_json(vc))).unwrap();
    }

    pub fn update_vc(&mut self, vc: Value) -> Result<()> {
        self.edit(ADMIN_USER, |editor| editor.update_vc(&message_from_json(vc), None)).map(drop)
    }

    pub fn add_storage(&mut self, vc: &str, name: &str, url: &str) {
        let storage = message_from_json(json!({"name": name, "virtualCluster": vc, "url": url}));
        self.edit(ADMIN_USER, |editor| editor.create_storage(storage)).unwrap();
    }

    /// Creates the user if need be. `level` is such as `USER`.
    pub fn grant(&mut self, user: &str, level: &str, vc: &str) {
        let _ = self.edit(ADMIN_USER, |editor| editor.create_user(message_from_json(json!({"name": user}))));
        let ace =
            json!({"principal": {"user": user}, "scope": {"virtualCluster": vc}, "level": format!("LEVEL_{level}")});
        self.edit(ADMIN_USER, |editor| editor.set_ace(message_from_json(ace), None)).unwrap();
    }
}
