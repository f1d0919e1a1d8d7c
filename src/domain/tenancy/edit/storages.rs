//! Storages.

use prost_types::FieldMask;

use super::{DirectoryEditor, check_name_is_free};
use crate::{
    domain::{Result, base::overlay, tenancy::storage},
    proto::Storage,
};

impl DirectoryEditor<'_> {
    pub fn create_storage(&mut self, given: Storage) -> Result<Storage> {
        self.caller.require_cluster_admin("add storages")?;
        let virtual_cluster = self.caller.resolve_vc(&given.virtual_cluster)?.name().to_owned();
        let storage = storage::validate_storage(Storage { virtual_cluster, ..given })
            .map_err(|error| error.under_field("storage"))?;
        check_name_is_free(
            self.directory.storages.get(&[&storage.virtual_cluster, &storage.name]),
            "storage",
            &storage.name,
        )?;
        self.put_storage(storage)
    }

    pub fn update_storage(&mut self, given: &Storage, mask: Option<FieldMask>) -> Result<Storage> {
        let vc = self.caller.require_vc_admin(&given.virtual_cluster, "change its storages")?;
        let stored = self.caller.find_storage(vc.name(), &given.name)?;
        // The stored type only repeats the stored URL, which may change.
        let storage = overlay::apply_update(&Storage { r#type: 0, ..stored.clone() }, given, mask)?;
        if (&storage.url, &storage.credentials_secret, storage.holds_homes)
            != (&stored.url, &stored.credentials_secret, stored.holds_homes)
        {
            self.caller.require_cluster_admin("change a storage's URL or Secret, or whether it holds homes")?;
        }
        let storage = Storage { virtual_cluster: vc.name().to_owned(), ..storage };
        let storage = storage::validate_storage(storage).map_err(|error| error.under_field("storage"))?;
        self.put_storage(storage)
    }

    fn put_storage(&mut self, storage: Storage) -> Result<Storage> {
        let storage = self.edit.put(storage);
        self.check_edit_breaks_no_vc().map(|()| storage)
    }

    pub fn delete_storage(&mut self, vc: &str, name: &str) -> Result<()> {
        let vc = self.caller.require_vc_admin(vc, "delete its storages")?;
        self.edit.remove([self.caller.find_storage(vc.name(), name)?]);
        self.check_edit_breaks_no_vc()
    }
}
