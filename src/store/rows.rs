//! A task's rows: inserting, updating and deleting them.

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    ActiveModelTrait, ColumnTrait, Condition, EntityTrait, InsertMany, IntoActiveModel, Iterable, PrimaryKeyToColumn,
    QueryFilter, QuerySelect, Set, sea_query::OnConflict,
};

use super::{
    entities::{attempt, command, deleted_task, label, task},
    pool::Transaction,
    record::{Record, encode_status},
};
use crate::domain::{Error, Result, shape::Shape, submit::NewTask, time};

/// Keeps a statement well below both databases' limits on parameters.
pub const ROWS_PER_INSERT: usize = 500;
/// The key under which the table of labels has the jobs of a sweep.
pub const SWEEP_LABEL: &str = "";

pub async fn insert<M, A>(transaction: &Transaction, rows: Vec<M>) -> Result<()>
where
    M: IntoActiveModel<A>,
    A: ActiveModelTrait + Send,
    <A::Entity as EntityTrait>::Model: IntoActiveModel<A>,
{
    insert_in_parts(transaction, rows, None).await
}

async fn insert_in_parts<M, A>(transaction: &Transaction, rows: Vec<M>, conflict: Option<OnConflict>) -> Result<()>
where
    M: IntoActiveModel<A>,
    A: ActiveModelTrait + Send,
    <A::Entity as EntityTrait>::Model: IntoActiveModel<A>,
{
    let mut rows = rows.into_iter().map(M::into_active_model).peekable();
    while rows.peek().is_some() {
        let some = <A::Entity as EntityTrait>::insert_many(Vec::from_iter(rows.by_ref().take(ROWS_PER_INSERT)));
        conflict.iter().cloned().fold(some, InsertMany::on_conflict).exec_without_returning(transaction).await?;
    }
    Ok(())
}

/// Inserts `rows`, each in place of any that has its key.
pub async fn replace<M, A>(transaction: &Transaction, rows: Vec<M>) -> Result<()>
where
    M: IntoActiveModel<A>,
    A: ActiveModelTrait + Send,
    <A::Entity as EntityTrait>::Model: IntoActiveModel<A>,
{
    let key = <A::Entity as EntityTrait>::PrimaryKey::iter().map(PrimaryKeyToColumn::into_column);
    let rest = <A::Entity as EntityTrait>::Column::iter()
        .filter(|column| <A::Entity as EntityTrait>::PrimaryKey::from_column(*column).is_none());
    insert_in_parts(transaction, rows, Some(OnConflict::columns(key).update_columns(rest).to_owned())).await
}

/// The `create_time` column.
pub fn nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// It has no request id yet.
pub fn new_task(record: &mut Record, new: &NewTask, now: Timestamp) -> task::Model {
    let (need, status, spec) = (new.demand.need, encode_status(&mut record.task), new.spec.message().encode_to_vec());
    let task = &record.task;
    task::Model {
        seq: record.seq,
        id: new.id.0,
        kind: task.kind,
        vc: record.vc.0,
        owner: task.owner.clone(),
        state: task.state,
        reason: task.reason,
        version: task.version,
        request_id: None,
        parent: new.parent.map(|parent| parent.0),
        create_time: nanos(now),
        priority: task.priority,
        preemptible: new.demand.preemptible,
        gpus: need.gpus as i64,
        end_time: None,
        log_time: None,
        run_time: new.spec.max_run_time().map(|limit| limit.as_millis() as i64),
        shape: Shape::encode(task),
        sweep: record.sweep,
        max_parallel: new.spec.message().max_parallel,
        code: new.spec.message().code.clone(),
        charge: record.charge().map(|gpus| gpus as i64),
        retry_time: None,
        size: (status.len() + spec.len()) as i64,
        request_digest: Vec::new(),
        status,
        spec,
    }
}

pub fn labels(record: &Record) -> impl Iterator<Item = label::Model> {
    let sweep = record.sweep.map(|sweep| (SWEEP_LABEL.to_owned(), sweep.to_string()));
    record.task.spec.iter().flat_map(|spec| spec.labels.clone()).chain(sweep).map(|(key, value)| label::Model {
        key,
        value,
        task_seq: record.seq,
        vc: record.vc.0,
        owner: record.task.owner.clone(),
    })
}

/// Without `whole`, only the columns that say that it has ended.
pub async fn update(transaction: &Transaction, record: &mut Record, stored_version: i64, whole: bool) -> Result<()> {
    let charge = Set(record.charge().map(|gpus| gpus as i64));
    let task = &mut record.task;
    let mut row =
        task::ActiveModel { state: Set(task.state), version: Set(task.version), charge, ..Default::default() };
    if task.state().has_ended() {
        let end = Some(time::from_proto(task.end_time).unwrap_or_else(Timestamp::now).as_millisecond());
        (row.code, row.end_time, row.log_time) = (Set(None), Set(end), Set(end));
    }
    if whole {
        if task.is_in_line() {
            row.shape = Set(Shape::encode(task));
        }
        row.retry_time = Set(time::from_proto(task.retry_time).map(Timestamp::as_millisecond));
        row.reason = Set(task.reason);
        row.priority = Set(task.priority);
        row.size = Set(task.encoded_len() as i64);
        row.status = Set(encode_status(task));
    }
    let guard = Condition::all().add(task::Column::Seq.eq(record.seq)).add(task::Column::Version.eq(stored_version));
    match task::Entity::update_many().set(row).filter(guard).exec(transaction).await?.rows_affected {
        1 => Ok(()),
        _ => Err(Error::internal(format!("task {} changed behind the writer's back", task.id))),
    }
}

pub async fn release(transaction: &Transaction, attempt: attempt::ActiveModel) -> Result<()> {
    attempt::Entity::update_many()
        .filter(attempt::Column::TaskId.eq(*attempt.task_id.as_ref()))
        .filter(attempt::Column::Number.eq(*attempt.number.as_ref()))
        .set(attempt)
        .exec(transaction)
        .await?;
    Ok(())
}

/// Its events stay, so that no stream has a gap. Its children pass to its parent.
pub async fn delete(transaction: &Transaction, id: uuid::Uuid, seq: i64) -> Result<()> {
    let parent = task::Entity::find_by_id(seq).select_only().column(task::Column::Parent).into_tuple();
    let heirs = task::ActiveModel { parent: Set(parent.one(transaction).await?.flatten()), ..Default::default() };
    task::Entity::update_many().set(heirs).filter(task::Column::Parent.eq(id)).exec(transaction).await?;
    task::Entity::delete_by_id(seq).exec(transaction).await?;
    command::Entity::delete_many().filter(command::Column::TaskId.eq(id)).exec(transaction).await?;
    label::Entity::delete_many().filter(label::Column::TaskSeq.eq(seq)).exec(transaction).await?;
    attempt::Entity::delete_many().filter(attempt::Column::TaskId.eq(id)).exec(transaction).await?;
    insert(transaction, vec![deleted_task::Model { id }]).await
}
