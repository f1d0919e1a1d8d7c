//! What the tests of the pure modules are built from.

use std::sync::Arc;

use jiff::Timestamp;
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};

use super::{
    Result,
    access::Caller,
    amount::Amount,
    directory::Directory,
    edit::{ADMIN, Edit, Editor},
    node::Node,
};
use crate::proto::descriptor;

/// 2027-01-15.
pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub fn message<M: prost::Name + Default>(fields: Value) -> M {
    DynamicMessage::deserialize(descriptor::<M>(), fields).unwrap().transcode_to().unwrap()
}

pub fn gpus(gpus: u64) -> Amount {
    Amount { gpus, ..Amount::default() }
}

pub fn node(name: &str, gpu_type: &str, count: u64) -> Node {
    Node { name: name.into(), gpu_type: Some(gpu_type.into()), offer: gpus(count), ready: true, ..Node::default() }
}

/// A directory that starts as after a server's first start.
pub struct Teams {
    pub directory: Arc<Directory>,
}

impl Default for Teams {
    fn default() -> Self {
        let mut edit = Edit::new(Arc::default(), NOW);
        edit.enthrone(ADMIN, "0".repeat(64), "").unwrap();
        Self { directory: edit.finish().unwrap().1.into() }
    }
}

impl Teams {
    pub fn caller(&self, user: &str) -> Caller {
        Caller::named(self.directory.clone(), user).unwrap()
    }

    pub fn edit<T>(&mut self, user: &str, rule: impl FnOnce(&mut Editor) -> Result<T>) -> Result<T> {
        let mut edit = Edit::new(self.directory.clone(), NOW);
        let outcome = Editor::run(&self.caller(user), &mut edit, rule)?;
        self.directory = edit.finish()?.1.into();
        Ok(outcome)
    }

    pub fn add_vc(&mut self, vc: Value) {
        self.edit(ADMIN, |editor| editor.create_vc(message(vc))).unwrap();
    }

    pub fn update_vc(&mut self, vc: Value) -> Result<()> {
        self.edit(ADMIN, |editor| editor.update_vc(&message(vc), None)).map(drop)
    }

    pub fn add_storage(&mut self, vc: &str, name: &str, url: &str) {
        let storage = message(json!({"name": name, "virtualCluster": vc, "url": url}));
        self.edit(ADMIN, |editor| editor.create_storage(storage)).unwrap();
    }

    /// Creates the user if need be. `level` is such as `USER`.
    pub fn grant(&mut self, user: &str, level: &str, vc: &str) {
        let _ = self.edit(ADMIN, |editor| editor.create_user(message(json!({"name": user}))));
        let ace =
            json!({"principal": {"user": user}, "scope": {"virtualCluster": vc}, "level": format!("LEVEL_{level}")});
        self.edit(ADMIN, |editor| editor.set_ace(message(ace), None)).unwrap();
    }
}
