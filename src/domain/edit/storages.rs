//! Storages.

use prost_types::FieldMask;

use super::{Editor, unless_taken};
use crate::{
    domain::{Error, Result, overlay, storage},
    proto::Storage,
};

impl Editor<'_> {
    pub fn create_storage(&mut self, given: Storage) -> Result<Storage> {
        self.caller.be_cluster_admin("add storages")?;
        let virtual_cluster = self.caller.vc(&given.virtual_cluster)?.name().to_owned();
        let storage =
            storage::checked(Storage { virtual_cluster, ..given }).map_err(|error| error.within("storage"))?;
        unless_taken(
            self.directory.storages.get(&[&storage.virtual_cluster, &storage.name]),
            "storage",
            &storage.name,
        )?;
        Ok(self.edit.put(storage))
    }

    pub fn update_storage(&mut self, given: &Storage, mask: Option<FieldMask>) -> Result<Storage> {
        let vc = self.caller.administered_vc(&given.virtual_cluster, "change its storages")?;
        let stored = self.caller.storage(vc.name(), &given.name)?;
        // The stored type only repeats the stored URL, which may change.
        let storage = overlay::update(&Storage { r#type: 0, ..stored.clone() }, given, mask)?;
        if (&storage.url, &storage.secret) != (&stored.url, &stored.secret) {
            self.caller.be_cluster_admin("change a storage's URL or Secret")?;
        }
        let storage = Storage { virtual_cluster: vc.name().to_owned(), ..storage };
        let storage = storage::checked(storage).map_err(|error| error.within("storage"))?;
        self.check_folders(vc, Some(&storage))
            .map_err(|error| Error::refused(format!("virtual cluster {} could not use it so: {error}", vc.name())))?;
        Ok(self.edit.put(storage))
    }

    pub fn delete_storage(&mut self, vc: &str, name: &str) -> Result<()> {
        let vc = self.caller.administered_vc(vc, "delete its storages")?;
        let stored = self.caller.storage(vc.name(), name)?;
        if [&vc.message().home_storage, &vc.message().data_storage].contains(&&stored.name) {
            let vc = vc.name();
            return Err(Error::refused(format!("{name} is the home or data storage of {vc}; change that first")));
        }
        self.edit.remove([stored]);
        Ok(())
    }
}
