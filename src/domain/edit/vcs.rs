//! Virtual clusters.

use prost_types::FieldMask;

use super::{Editor, unless_taken};
use crate::{
    domain::{Error, Result, overlay, storage::Location, vc::Vc},
    proto::{Storage, TemplateScope, VirtualCluster},
};

impl Editor<'_> {
    pub fn create_vc(&mut self, vc: VirtualCluster) -> Result<VirtualCluster> {
        self.caller.be_cluster_admin("create virtual clusters")?;
        unless_taken(self.directory.vc(&vc.name), "virtual cluster", &vc.name)?;
        self.put_vc(VirtualCluster { uid: self.directory.revision() + 1, ..vc })
    }

    pub fn update_vc(&mut self, given: &VirtualCluster, mask: Option<FieldMask>) -> Result<VirtualCluster> {
        let stored = self.named_vc(&given.name, "change virtual clusters")?.message().clone();
        self.put_vc(VirtualCluster { uid: stored.uid, ..overlay::update(&stored, given, mask)? })
    }

    pub fn delete_vc(&mut self, name: &str) -> Result<()> {
        let vc = self.named_vc(name, "delete virtual clusters")?.clone();
        self.edit.retired = Some(vc.id());
        self.edit.remove([vc.message()]);
        self.edit.remove(self.directory.aces.under(&[name]));
        self.edit.remove(self.directory.storages.under(&[name]));
        self.edit.remove(self.directory.templates.under(&[TemplateScope::VirtualCluster.word(), name]));
        Ok(())
    }

    fn named_vc(&self, name: &str, to: &str) -> Result<&Vc> {
        self.caller.be_cluster_admin(to)?;
        self.directory.vc(name).ok_or_else(|| Error::missing("virtual cluster", name))
    }

    fn put_vc(&mut self, message: VirtualCluster) -> Result<VirtualCluster> {
        let checked = Vc::parse(message).and_then(|vc| {
            vc.check_defaults()?;
            self.check_folders(&vc, None)?;
            Ok(vc)
        });
        Ok(self.edit.put(checked.map_err(|error| error.within("virtual_cluster"))?.message().clone()))
    }

    /// Whether its home and data storages can serve as those, if `changed` replaces the storage of its name.
    pub(super) fn check_folders(&self, vc: &Vc, changed: Option<&Storage>) -> Result<()> {
        let find = |field: &str, name: &str| {
            let stored = || self.directory.storages.get(&[vc.name(), name]);
            let problem = match changed.filter(|storage| storage.name == name).or_else(stored) {
                _ if name.is_empty() => return Ok(None),
                None => format!("{}; add it first", Error::missing_in("storage", name, vc.name())),
                Some(storage) if field == "home_storage" && storage.read_only => format!("{name} is read-only"),
                Some(storage) => match Location::of(storage)? {
                    Location::Bucket { .. } => format!("{name} is a bucket, and only folders can be mounted"),
                    location => return Ok(Some(location)),
                },
            };
            Err(Error::invalid(field, problem))
        };
        let message = vc.message();
        let (home, data) = (find("home_storage", &message.home_storage)?, find("data_storage", &message.data_storage)?);
        let others = || self.directory.homes().filter(|(other, _)| other.id() != vc.id());
        // Teams may share one set of homes, but one set inside another would be somebody's folder.
        if let Some(home) = &home
            && let Some((other, _)) = others().find(|(other, homes)| homes != home && vc.overlap(home, other, homes))
        {
            let problem = format!("it lies inside or around the homes of virtual cluster {}", other.name());
            return Err(Error::invalid("home_storage", problem));
        }
        let mut homes = others().chain(home.map(|home| (vc, home)));
        if data.is_some_and(|data| homes.any(|(other, homes)| vc.overlap(&data, other, &homes))) {
            return Err(Error::invalid("data_storage", "it would lead into users' homes; give it a place of its own"));
        }
        Ok(())
    }
}
