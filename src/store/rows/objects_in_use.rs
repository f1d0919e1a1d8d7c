//! Keeps an edit of the directory from deleting a virtual cluster or a storage that an unfinished task uses.

use prost::Message;
use sea_orm::{ColumnTrait, ConnectionTrait, QueryFilter, QueryOrder, QuerySelect};

use super::{
    quota_usage::{active_tasks_query, count_active_tasks},
    staged_jobs::count_staged_jobs,
    stored_task::StoredTask,
};
use crate::{
    domain::{
        Error, Result,
        tenancy::{edit::DirectoryEdit, vc::Vc},
    },
    proto::{Storage, Task, TaskSpec},
    store::db::entities::task,
};

const TASKS_PER_PAGE: u64 = 500;

/// Fails if `edit` deletes something that is in use. Under the store's write lock, no task can be added meanwhile.
pub async fn check_deletions(connection: &impl ConnectionTrait, edit: &DirectoryEdit) -> Result<()> {
    let directory = edit.directory();
    for vc in edit.deleted_vcs().iter().filter_map(|id| directory.vc_by_id(*id)) {
        if let active @ 1.. = count_active_tasks(connection, vc.id(), None).await? {
            return Err(Error::refused(format!(
                "virtual cluster {} cannot be deleted, because it still has tasks that have not ended ({active})",
                vc.name()
            )));
        }
    }
    for vc in directory.all_vcs() {
        let storages =
            Vec::from_iter(edit.pruned_storages().iter().filter(|storage| storage.virtual_cluster == vc.name()));
        if !storages.is_empty() {
            check_storages_are_unused(connection, vc, &storages).await?;
        }
    }
    Ok(())
}

/// Reads every unfinished task of `vc`, and fails at the first that uses one of `storages`.
async fn check_storages_are_unused(connection: &impl ConnectionTrait, vc: &Vc, storages: &[&Storage]) -> Result<()> {
    if count_staged_jobs(connection, vc.id(), None).await? > 0 {
        let vc = vc.name();
        return Err(Error::refused(format!("a sweep is being submitted to {vc}, and may use a storage; try again")));
    }

    let mut after_seq = 0;
    loop {
        let page = active_tasks_query(vc.id())
            .columns([task::Column::Seq, task::Column::Status, task::Column::Spec])
            .filter(task::Column::Seq.gt(after_seq))
            .order_by_asc(task::Column::Seq)
            .limit(TASKS_PER_PAGE);
        let rows: Vec<(i64, Vec<u8>, Vec<u8>)> = page.into_tuple().all(connection).await?;
        let Some((last_seq, ..)) = rows.last() else { return Ok(()) };
        after_seq = *last_seq;

        for (_, status, spec) in rows {
            let status = StoredTask::decode(&status[..]).unwrap_or_default();
            let task = Task { spec: TaskSpec::decode(&spec[..]).ok().map(Box::new), ..status.into() };
            if let Some(storage) = storages.iter().find(|storage| vc.task_uses_storage(&task, &storage.name)) {
                return Err(Error::refused(format!("{} is in use by task {}", storage.describe(), task.id)));
            }
        }
    }
}
