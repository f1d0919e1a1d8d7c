//! Stores uploaded code. An upload's row is in the task database, so that the store's write lock stops the upload from
//! expiring while a task that uses the upload is being submitted. The upload's bytes are in the log database.

use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, IntoActiveModel, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Set,
    sea_query::{Expr, Func},
};
use uuid::Uuid;

use crate::{
    clock,
    domain::{
        Error, Result,
        base::quantity::format_bytes,
        tenancy::access::{CodeUploadAccess, Permit},
    },
    store::{
        Store, SystemStore,
        db::{
            bulk_insert::insert_rows,
            entities::{code_chunk, code_upload, code_upload::Column, task},
        },
        rows::code_uploads::find_complete_upload,
    },
};

/// An uploaded archive, read chunk by chunk for delivery to a replica.
pub struct CodeArchiveStream {
    pub size: u64,
    pub chunks: BoxStream<'static, Result<Bytes>>,
}

/// How long an upload may take to write its chunks before it counts as abandoned.
const UPLOAD_WRITE_TIMEOUT: Duration = Duration::from_secs(3600);

/// How long after its last use an upload is safe from making room for others, so that its tasks can still be submitted.
const MIN_UNUSED_TIME: Duration = Duration::from_secs(3600);

/// Finds the owner's least recently used upload that no unfinished task uses, and that was not used just now.
async fn find_oldest_unused_upload(
    connection: &impl ConnectionTrait,
    owner: &str,
) -> Result<Option<code_upload::Model>> {
    let tasks_with_code = task::Entity::find()
        .select_only()
        .column(task::Column::Seq)
        .filter(sea_orm::ExprTrait::equals(
            Expr::col((task::Entity, task::Column::Code)),
            (code_upload::Entity, Column::Code),
        ))
        .filter(task::Column::Owner.eq(owner));
    let unused = code_upload::Entity::find()
        .filter(Column::Owner.eq(owner))
        .filter(Column::IsComplete.eq(true))
        .filter(Column::UseTime.lt(now_millis() - MIN_UNUSED_TIME.as_millis() as i64))
        .filter(Expr::not_exists(tasks_with_code.into_query()));
    Ok(unused.order_by_asc(Column::UseTime).one(connection).await?)
}

/// Sets whether all of an upload's chunks are stored, and the time (Unix milliseconds) from which its expiry counts.
async fn set_upload_state(connection: &impl ConnectionTrait, id: Uuid, is_complete: bool, use_time: i64) -> Result<()> {
    let row = code_upload::ActiveModel { is_complete: Set(is_complete), use_time: Set(use_time), ..Default::default() };
    Ok(code_upload::Entity::update_many().set(row).filter(Column::Id.eq(id)).exec(connection).await.map(drop)?)
}

fn now_millis() -> i64 {
    clock::now().as_millisecond()
}

impl Store {
    /// Marks the caller's upload with the id `code` as just used, which postpones its expiry. Returns the upload's
    /// size, or `None` if there is no such upload.
    pub async fn renew_code_upload(&self, permit: &Permit<CodeUploadAccess>, code: &str) -> Result<Option<u64>> {
        let transaction = self.inner.writer.pool().begin_write().await?;
        self.inner.directory_cache.take_write_lock(&transaction).await?;
        let Some(upload) = find_complete_upload(&transaction, permit.user(), code).await? else { return Ok(None) };
        set_upload_state(&transaction, upload.id, true, now_millis()).await?;
        transaction.commit().await?;
        Ok(Some(upload.size.unsigned_abs()))
    }

    /// Stores an upload whose `chunks` have been checked and have `size` bytes. If the caller's uploads would then
    /// have more than `max_total_bytes`, their oldest unused uploads expire early. Fails if that does not make room.
    pub async fn add_code_upload(
        &self,
        permit: &Permit<CodeUploadAccess>,
        code: &str,
        size: u64,
        max_total_bytes: u64,
        chunks: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        self.check_disk_space()?;
        let id = Uuid::new_v4();
        let owner = permit.user().to_owned();
        let writer = self.inner.writer.pool();

        let transaction = writer.begin_write().await?;
        self.inner.directory_cache.take_write_lock(&transaction).await?;
        let sum = Func::cast_as(Func::sum(Expr::col(Column::Size)), "bigint");
        let used = code_upload::Entity::find()
            .select_only()
            .expr(sum)
            .filter(Column::Owner.eq(&owner))
            .filter(Column::UseTime.gt(0))
            .into_tuple::<Option<i64>>();
        let mut used = used.one(&transaction).await?.flatten().unwrap_or(0).unsigned_abs();
        while used + size > max_total_bytes
            && let Some(unused) = find_oldest_unused_upload(&transaction, &owner).await?
        {
            set_upload_state(&transaction, unused.id, false, 0).await?;
            used -= unused.size.unsigned_abs();
        }
        if used + size > max_total_bytes {
            return Err(Error::ResourceExhausted(format!(
                "your uploads have {used} bytes, and {size} more would pass the limit of {}; unused uploads expire",
                format_bytes(max_total_bytes)
            )));
        }
        let use_time = now_millis() + UPLOAD_WRITE_TIMEOUT.as_millis() as i64;
        let row =
            code_upload::Model { id, owner, code: code.to_owned(), size: size as i64, is_complete: false, use_time };
        insert_rows(&transaction, vec![row]).await?;
        transaction.commit().await?;

        let write_chunk = |(number, chunk): (usize, Result<Bytes>)| async move {
            self.check_disk_space()?;
            let row = code_chunk::Model { upload: id, number: number as i32, body: chunk?.into() }.into_active_model();
            code_chunk::Entity::insert(row).exec_without_returning(self.inner.logs.writer()).await?;
            Ok::<_, Error>(())
        };
        let written = chunks.enumerate().map(Ok).try_for_each(write_chunk).await;

        // A failed upload gets a `use_time` of 0, so that the next `expire_code_uploads` removes it.
        let use_time = if written.is_ok() { now_millis() } else { 0 };
        set_upload_state(writer, id, written.is_ok(), use_time).await?;
        written
    }
}

impl SystemStore {
    /// Opens the upload that belongs to `owner` and has the id `code`. Returns `None` if there is no such complete
    /// upload.
    pub async fn open_code_archive(&self, owner: &str, code: &str) -> Result<Option<CodeArchiveStream>> {
        let Some(upload) = find_complete_upload(&self.store.inner.readers, owner, code).await? else { return Ok(None) };
        let store = self.store.clone();
        let id = upload.id;
        let chunks = stream::try_unfold(0, move |number| {
            let store = store.clone();
            async move {
                let row = code_chunk::Entity::find_by_id((id, number)).one(store.inner.logs.readers()).await?;
                Ok(row.map(|row| (row.body.into(), number + 1)))
            }
        });
        Ok(Some(CodeArchiveStream { size: upload.size.unsigned_abs(), chunks: chunks.boxed() }))
    }

    /// Removes the uploads that no task uses, and that nobody has asked for within `expiry`.
    pub async fn expire_code_uploads(&self, expiry: Duration) -> Result<()> {
        let writer = self.store.inner.writer.pool();
        let horizon = now_millis() - expiry.as_millis() as i64;
        let due = || code_upload::Entity::find().filter(Column::UseTime.lt(horizon));
        while due().one(&self.store.inner.readers).await?.is_some() {
            let transaction = self.begin_task_transaction().await?;
            let Some(upload) = due().one(&transaction).await? else { break };
            let tasks_with_code = task::Entity::find()
                .select_only()
                .column(task::Column::Seq)
                .filter(task::Column::Code.eq(&upload.code));
            let using_task = tasks_with_code
                .filter(task::Column::Owner.eq(&upload.owner))
                .into_tuple::<i64>()
                .one(&transaction)
                .await?;
            let is_used = upload.is_complete && using_task.is_some();
            set_upload_state(&transaction, upload.id, is_used, if is_used { now_millis() } else { 0 }).await?;
            transaction.commit().await?;

            if !is_used {
                code_chunk::Entity::delete_many()
                    .filter(code_chunk::Column::Upload.eq(upload.id))
                    .exec(self.store.inner.logs.writer())
                    .await?;
                code_upload::Entity::delete_by_id(upload.id).exec(writer).await?;
                self.store.inner.logs.return_free_pages().await?;
            }
        }
        Ok(())
    }
}
