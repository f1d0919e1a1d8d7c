//! A task's rows: inserting, updating and deleting them.

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ColumnTrait, Condition, EntityTrait, QueryFilter, QuerySelect, Set};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::record::{TaskRecord, encode_status};
use crate::{
    domain::{Error, Result, base::time, cluster::shape::TaskShape, spec::dependency},
    proto::TaskSpec,
    store::db::{
        bulk_insert::insert_rows,
        entities::{attempt, deleted_task, job_command, label, pending_dependency, task},
        pool::Transaction,
    },
};

/// The `create_nanos` column.
pub fn unix_nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// The `request_key` column. With the owner in a column of its own, a planner may look among all that are theirs.
/// An empty `request_id` is none.
pub fn request_key(owner: &str, request_id: &str) -> Option<Uuid> {
    // No user's name has a line feed.
    let hash = Sha256::new().chain_update(owner).chain_update("\n").chain_update(request_id).finalize();
    Uuid::from_slice(&hash[..16]).ok().filter(|_| !request_id.is_empty())
}

pub fn new_task_row(record: &mut TaskRecord, gpus: u64, now: Timestamp) -> task::Model {
    // Only Get calls show it, so it is kept out of the status, which every change writes again.
    let submitted_spec = record.task.submitted_spec.take().map(|spec| spec.encode_to_vec());
    let (status, task, none) = (encode_status(&mut record.task), &record.task, TaskSpec::default());
    let sent = task.spec.as_ref().unwrap_or(&none);
    let (spec, run_time) =
        (sent.encode_to_vec(), sent.max_run_time.as_deref().and_then(|it| time::parse_duration(it).ok()));
    task::Model {
        seq: record.seq,
        id: record.id.0,
        kind: task.kind,
        vc: record.vc.0,
        owner: task.owner.clone(),
        state: task.state,
        reason: task.reason,
        version: task.version,
        request_key: None,
        parent: task.parent_id.parse().ok(),
        create_nanos: unix_nanos(now),
        priority: task.priority,
        preemptible: sent.preemptible(),
        gpus: gpus as i64,
        end_time: None,
        log_end_time: None,
        max_run_time: run_time.map(|limit| limit.as_millis() as i64),
        shape: TaskShape::encode(task),
        sweep: record.sweep,
        max_parallel: sent.max_parallel,
        code: sent.code.clone(),
        charge: record.charged_gpus().map(|gpus| gpus as i64),
        retry_time: None,
        size: (status.len() + spec.len()) as i64,
        request_digest: Vec::new(),
        status,
        spec,
        submitted_spec,
    }
}

pub fn label_rows(record: &TaskRecord) -> impl Iterator<Item = label::Model> {
    record.task.spec.iter().flat_map(|spec| spec.labels.clone()).map(|(key, value)| label::Model {
        key,
        value,
        task_seq: record.seq,
        vc: record.vc.0,
        owner: record.task.owner.clone(),
    })
}

pub fn dependency_rows(record: &TaskRecord) -> impl Iterator<Item = pending_dependency::Model> {
    let after = record.task.spec.iter().flat_map(|spec| dependency::parse_stored_dependencies(&spec.after));
    after.map(|(awaited, it)| pending_dependency::Model {
        awaited: awaited.0,
        waiter: record.id.0,
        any_end: it.accepts_any_end,
        fate: None,
    })
}

/// Without `whole`, only the columns that say that it has ended.
pub async fn update_task_row(
    transaction: &Transaction,
    record: &mut TaskRecord,
    stored_version: i64,
    whole: bool,
) -> Result<()> {
    let charge = Set(record.charged_gpus().map(|gpus| gpus as i64));
    let task = &mut record.task;
    let mut row =
        task::ActiveModel { state: Set(task.state), version: Set(task.version), charge, ..Default::default() };
    if task.state().has_ended() {
        let end = Some(time::from_proto(task.end_time).unwrap_or_else(Timestamp::now).as_millisecond());
        (row.code, row.end_time, row.log_end_time) = (Set(None), Set(end), Set(end));
    }
    if whole {
        if task.is_awaiting_scheduler() {
            row.shape = Set(TaskShape::encode(task));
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

pub async fn save_attempt_outcome(transaction: &Transaction, attempt: attempt::ActiveModel) -> Result<()> {
    attempt::Entity::update_many()
        .filter(attempt::Column::TaskId.eq(*attempt.task_id.as_ref()))
        .filter(attempt::Column::Number.eq(*attempt.number.as_ref()))
        .set(attempt)
        .exec(transaction)
        .await?;
    Ok(())
}

/// Its events stay, so that no stream has a gap. Its children pass to its parent.
pub async fn delete_task_rows(transaction: &Transaction, id: Uuid, seq: i64) -> Result<()> {
    let parent = task::Entity::find_by_id(seq).select_only().column(task::Column::Parent).into_tuple();
    let heirs = task::ActiveModel { parent: Set(parent.one(transaction).await?.flatten()), ..Default::default() };
    task::Entity::update_many().set(heirs).filter(task::Column::Parent.eq(id)).exec(transaction).await?;
    task::Entity::delete_by_id(seq).exec(transaction).await?;
    job_command::Entity::delete_many().filter(job_command::Column::TaskId.eq(id)).exec(transaction).await?;
    label::Entity::delete_many().filter(label::Column::TaskSeq.eq(seq)).exec(transaction).await?;
    attempt::Entity::delete_many().filter(attempt::Column::TaskId.eq(id)).exec(transaction).await?;
    insert_rows(transaction, vec![deleted_task::Model { id }]).await
}
