//! Uploaded code. Its row is among the tasks, so that submitting and expiring exclude each other; its bytes are among
//! the logs.

use std::time::Duration;

use bytes::Bytes;
use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, IntoActiveModel, QueryFilter, QueryOrder, QuerySelect, Set,
    sea_query::{Expr, Func},
};
use uuid::Uuid;

use super::{
    Store, System,
    entities::{
        code_chunk, task,
        upload::{self, Column},
    },
    insert::insert,
};
use crate::domain::{
    Error, Result,
    access::{Permit, Upload},
    quantity::format_bytes,
};

/// An archive on its way to a replica.
pub struct Code {
    pub size: u64,
    pub chunks: BoxStream<'static, Result<Bytes>>,
}

/// Writing the chunks of an upload is given up for lost after this long.
const WRITING: Duration = Duration::from_secs(3600);

pub(super) async fn find(connection: &impl ConnectionTrait, owner: &str, code: &str) -> Result<Option<upload::Model>> {
    let whole = upload::Entity::find().filter(Column::Whole.eq(true));
    Ok(whole
        .filter(Column::Owner.eq(owner))
        .filter(Column::Code.eq(code))
        .order_by_asc(Column::Id)
        .one(connection)
        .await?)
}

async fn mark(connection: &impl ConnectionTrait, id: Uuid, whole: bool, use_time: i64) -> Result<()> {
    let row = upload::ActiveModel { whole: Set(whole), use_time: Set(use_time), ..Default::default() };
    Ok(upload::Entity::update_many().set(row).filter(Column::Id.eq(id)).exec(connection).await.map(drop)?)
}

fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

impl Store {
    /// The size of the caller's upload with that id, which then does not expire for a while.
    pub async fn renew_code(&self, permit: &Permit<Upload>, code: &str) -> Result<Option<u64>> {
        let transaction = self.0.writer.connection().begin().await?;
        self.0.mirror.lock(&transaction).await?;
        let Some(upload) = find(&transaction, permit.user(), code).await? else { return Ok(None) };
        mark(&transaction, upload.id, true, now()).await?;
        transaction.commit().await?;
        Ok(Some(upload.size.unsigned_abs()))
    }

    /// `chunks` have `size` bytes, and have been checked. The caller's uploads may come to `most`.
    pub async fn add_code(
        &self,
        permit: &Permit<Upload>,
        code: &str,
        size: u64,
        most: u64,
        chunks: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        self.check_disk_room()?;
        let (id, owner, writer) = (Uuid::new_v4(), permit.user().to_owned(), self.0.writer.connection());
        let transaction = writer.begin().await?;
        self.0.mirror.lock(&transaction).await?;
        let sum = Func::cast_as(Func::sum(Expr::col(Column::Size)), "bigint");
        let used =
            upload::Entity::find().select_only().expr(sum).filter(Column::Owner.eq(&owner)).into_tuple::<Option<i64>>();
        let used = used.one(&transaction).await?.flatten().unwrap_or(0).unsigned_abs();
        if used + size > most {
            return Err(Error::Exhausted(format!(
                "your uploads have {used} bytes, and {size} more would pass the limit of {}; unused ones expire",
                format_bytes(most)
            )));
        }
        let use_time = now() + WRITING.as_millis() as i64;
        insert(
            &transaction,
            vec![upload::Model { id, owner, code: code.to_owned(), size: size as i64, whole: false, use_time }],
        )
        .await?;
        transaction.commit().await?;

        let write = |(number, chunk): (usize, Result<Bytes>)| async move {
            self.check_disk_room()?;
            let row = code_chunk::Model { upload: id, number: number as i32, body: chunk?.into() }.into_active_model();
            Ok::<_, Error>(
                code_chunk::Entity::insert(row).exec_without_returning(self.0.logs.writer()).await.map(drop)?,
            )
        };
        let written = chunks.enumerate().map(Ok).try_for_each(write).await;
        mark(writer, id, written.is_ok(), if written.is_ok() { now() } else { 0 }).await.and(written)
    }
}

impl System {
    pub async fn code(&self, owner: &str, code: &str) -> Result<Option<Code>> {
        let Some(upload) = find(&self.0.0.readers, owner, code).await? else { return Ok(None) };
        let (store, id) = (self.0.clone(), upload.id);
        let chunks = stream::try_unfold(0, move |number| {
            let store = store.clone();
            async move {
                let row = code_chunk::Entity::find_by_id((id, number)).one(store.0.logs.readers()).await?;
                Ok(row.map(|row| (row.body.into(), number + 1)))
            }
        });
        Ok(Some(Code { size: upload.size.unsigned_abs(), chunks: chunks.boxed() }))
    }

    /// Removes the uploads that no task uses, and that nobody has asked for within `expiry`.
    pub async fn expire_code(&self, expiry: Duration) -> Result<()> {
        let (writer, oldest) = (self.0.0.writer.connection(), now() - expiry.as_millis() as i64);
        let due = || upload::Entity::find().filter(Column::UseTime.lt(oldest));
        while due().one(&self.0.0.readers).await?.is_some() {
            let transaction = self.begin_on_tasks().await?;
            let Some(upload) = due().one(&transaction).await? else { break };
            let users = task::Entity::find()
                .select_only()
                .column(task::Column::Seq)
                .filter(task::Column::Code.eq(&upload.code));
            let user =
                users.filter(task::Column::Owner.eq(&upload.owner)).into_tuple::<i64>().one(&transaction).await?;
            let is_used = upload.whole && user.is_some();
            mark(&transaction, upload.id, is_used, if is_used { now() } else { 0 }).await?;
            transaction.commit().await?;
            if !is_used {
                code_chunk::Entity::delete_many()
                    .filter(code_chunk::Column::Upload.eq(upload.id))
                    .exec(self.0.0.logs.writer())
                    .await?;
                upload::Entity::delete_by_id(upload.id).exec(writer).await?;
                self.0.0.logs.return_free_pages().await?;
            }
        }
        Ok(())
    }
}
