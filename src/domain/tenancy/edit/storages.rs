//! Creates, changes and deletes the storages of a virtual cluster: the named volumes and buckets that its tasks can
//! use.

use prost_types::FieldMask;

use super::{DirectoryEditor, check_etag, check_name_is_free};
use crate::{
    domain::{Result, base::overlay, tenancy::storage},
    proto::Storage,
};

impl DirectoryEditor<'_> {
    pub fn create_storage(&mut self, storage: Storage) -> Result<Storage> {
        self.caller.require_cluster_admin("add storages")?;
        let virtual_cluster = self.caller.resolve_vc(&storage.virtual_cluster)?.name().to_owned();

        let storage = storage::validate_storage(Storage { virtual_cluster, ..storage })
            .map_err(|error| error.under_field("storage"))?;
        let existing = self.directory.storages.get(&[&storage.virtual_cluster, &storage.name]);
        check_name_is_free(existing, "storage", &storage.name)?;
        self.put_storage(storage)
    }

    /// Changes a storage for an admin of its virtual cluster. Only a cluster admin may change what the storage gives
    /// access to.
    pub fn update_storage(&mut self, update: &Storage, mask: Option<FieldMask>) -> Result<Storage> {
        let vc = self.caller.require_vc_admin(&update.virtual_cluster, "change its storages")?;
        let stored = self.caller.find_storage(vc.name(), &update.name)?;
        // The stored type is cleared, because it follows from the URL, which the update may change.
        let storage = overlay::apply_update(&Storage { r#type: 0, ..stored.clone() }, update, mask)?;

        let changes_access = storage.url != stored.url
            || storage.credentials_secret != stored.credentials_secret
            || storage.holds_homes != stored.holds_homes;
        if changes_access {
            self.caller.require_cluster_admin("change a storage's URL or Secret, or whether it holds homes")?;
        }

        let storage = Storage { virtual_cluster: vc.name().to_owned(), ..storage };
        let storage = storage::validate_storage(storage).map_err(|error| error.under_field("storage"))?;
        let storage = self.put_storage(storage)?;
        check_etag(&update.etag, &stored.etag, &storage.etag, storage.describe())?;
        Ok(storage)
    }

    /// Stores `storage`. Fails if that would make some virtual cluster refuse every task.
    fn put_storage(&mut self, storage: Storage) -> Result<Storage> {
        let storage = self.edit.put(storage);
        self.check_edit_breaks_no_vc()?;
        Ok(storage)
    }

    pub fn delete_storage(&mut self, vc: &str, name: &str) -> Result<()> {
        let vc = self.caller.require_vc_admin(vc, "delete its storages")?;
        self.edit.remove([self.caller.find_storage(vc.name(), name)?]);
        self.check_edit_breaks_no_vc()
    }
}
