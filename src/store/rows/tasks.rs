//! Builds and updates the rows that belong to a task.

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QuerySelect, Set};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    task_record::TaskRecord,
    task_status::{ReplicaStorage, encode_status},
};
use crate::{
    clock,
    domain::{
        Result,
        base::time,
        cluster::shape::TaskShape,
        spec::{dependency, update::SpecUpdate},
    },
    proto::{Event, TaskSpec},
    store::db::{
        bulk_update::RowUpdate,
        entities::{event, label, pending_dependency, task},
        row_source::RowSource,
        writer_connection::WriterTransaction,
    },
};

/// Converts a time to the form of the `create_nanos` column, clamping it to the range of an `i64`.
pub fn unix_nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// Hashes an owner and their request id into the `request_key` column. An empty `request_id` has no key.
///
/// The owner is part of the hash so that a lookup needs no condition on the `owner` column. With such a condition, a
/// query planner might choose the index on the owner, and scan all of the owner's tasks.
pub fn request_key(owner: &str, request_id: &str) -> Option<Uuid> {
    // No user's name has a line feed, so the boundary between the two parts is unambiguous.
    let hash = Sha256::new().chain_update(owner).chain_update("\n").chain_update(request_id).finalize();
    Uuid::from_slice(&hash[..16]).ok().filter(|_| !request_id.is_empty())
}

/// Writes one of a job's parameters for the `parameters` column. No entry can be a part of another entry, because JSON
/// has no line feed of its own.
pub fn parameter_entry((name, value): (&String, &String)) -> String {
    ["\n", &serde_json::to_string(&[name, value]).unwrap_or_default(), "\n"].concat()
}

/// Returns the value of the `max_run_time` column.
fn max_run_millis(spec: &TaskSpec) -> Option<i64> {
    spec.max_run_time.as_deref().and_then(|text| time::parse_duration(text).ok()).map(|limit| limit.as_millis() as i64)
}

/// The columns of a new task's row that follow from its spec alone. A staged page stores them in this form, so the
/// field numbers are a part of the stored format.
#[derive(Clone, prost::Message)]
pub struct SpecColumns {
    #[prost(bytes = "vec", tag = "1")]
    pub spec: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub submitted_spec: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    pub shape: Vec<u8>,
    #[prost(uint64, tag = "4")]
    pub gpus: u64,
}

/// Builds the row of a new task, without a request key.
pub fn new_task_row(record: &TaskRecord, columns: SpecColumns, now: Timestamp) -> task::Model {
    let SpecColumns { spec, submitted_spec, shape, gpus } = columns;
    let task = &record.task;
    let status = encode_status(task, ReplicaStorage::InStatus);
    let empty_spec = TaskSpec::default();
    let task_spec = task.spec.as_deref().unwrap_or(&empty_spec);

    task::Model {
        seq: record.seq,
        id: record.id.0,
        kind: task.kind(),
        vc: record.vc.0,
        owner: task.owner.clone(),
        state: task.state(),
        reason: task.reason(),
        version: task.version,
        request_key: None,
        parent: task.parent_id.parse().ok(),
        create_nanos: unix_nanos(now),
        priority: task.priority,
        preemptible: task_spec.preemptible(),
        gpus: gpus as i64,
        end_time: None,
        log_end_time: None,
        max_run_time: max_run_millis(task_spec),
        shape,
        sweep: record.sweep,
        max_parallel: task_spec.max_parallel,
        code: task_spec.code.clone(),
        charged_gpus: record.charged_gpus().map(|gpus| gpus as i64),
        retry_time: None,
        size: (status.len() + spec.len()) as i64,
        request_digest: Vec::new(),
        status,
        spec,
        submitted_spec: Some(submitted_spec),
        name: task.name.clone(),
        parameters: task.parameters.iter().map(parameter_entry).collect(),
        start_time: None,
        run_time: None,
        running_since: None,
        continued_folder: None,
    }
}

/// Builds the row of one of a task's events. The task writer fills in the row's `seq`.
pub fn unnumbered_event_row(record: &TaskRecord, event: &Event) -> event::Model {
    event::Model {
        seq: 0,
        task_seq: record.seq,
        task_id: record.id.0,
        vc: record.vc.0,
        owner: record.task.owner.clone(),
        kind: event.r#type(),
        body: event.encode_to_vec(),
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

/// Builds one row for each job or sweep that the task waits for, as named in its spec's `after` list.
pub fn dependency_rows(record: &TaskRecord) -> impl Iterator<Item = pending_dependency::Model> {
    let after = record.task.spec.iter().flat_map(|spec| dependency::parse_stored_dependencies(&spec.after));
    after.map(|(awaited, dependency)| pending_dependency::Model {
        awaited: awaited.0,
        waiter: record.id.0,
        any_end: dependency.condition != dependency::Condition::Succeeded,
        outcome: None,
    })
}

/// What the update of a task's row writes.
pub enum RowUpdateExtent {
    /// The status, and the columns that repeat parts of it.
    Status(ReplicaStorage),
    /// Only the columns which say that the task has ended.
    StateOnly,
}

/// Builds the update of a changed task's row, which must still be at `stored_version`.
pub fn task_row_update(
    record: &TaskRecord,
    stored_version: i64,
    extent: RowUpdateExtent,
) -> RowUpdate<task::ActiveModel> {
    let charged_gpus = Set(record.charged_gpus().map(|gpus| gpus as i64));
    let task = &record.task;
    let mut row =
        task::ActiveModel { state: Set(task.state()), version: Set(task.version), charged_gpus, ..Default::default() };
    if task.state().has_ended() {
        let end = Some(time::from_proto(task.end_time).unwrap_or_else(clock::now).as_millisecond());
        row.code = Set(None);
        row.end_time = Set(end);
        row.log_end_time = Set(end);
    }
    if let RowUpdateExtent::Status(replica_storage) = extent {
        if task.is_awaiting_scheduler() {
            row.shape = Set(TaskShape::encode(task));
        }
        row.retry_time = Set(time::from_proto(task.retry_time).map(Timestamp::as_millisecond));
        row.reason = Set(task.reason());
        row.priority = Set(task.priority);
        let running_since = task.running_since();
        row.start_time = Set(time::from_proto(task.start_time).map(Timestamp::as_millisecond));
        row.run_time = Set(task.run_time(running_since.unwrap_or_default()).map(|time| time.as_millis() as i64));
        row.running_since = Set(running_since.map(Timestamp::as_millisecond));
        row.size = Set(task.encoded_len() as i64);
        row.status = Set(encode_status(task, replica_storage));
    }

    let expected = task::ActiveModel { seq: Set(record.seq), version: Set(stored_version), ..Default::default() };
    RowUpdate { expected, changes: row }
}

/// Writes the spec of a task that has had `updates`, and all that repeats parts of the spec. The submitted spec gets
/// the same updates, so that a rerun of the task has them too.
pub async fn update_spec_rows(
    transaction: &WriterTransaction<'_>,
    record: &TaskRecord,
    updates: &[SpecUpdate],
) -> Result<()> {
    let submitted_query = task::Entity::find_by_id(record.seq).select_only().column(task::Column::SubmittedSpec);
    let stored: Option<Vec<u8>> = transaction.values(submitted_query).await?.pop().flatten();
    let submitted_spec = stored
        .and_then(|bytes| TaskSpec::decode(bytes.as_slice()).ok())
        .map(|spec| updates.iter().try_fold(spec, |spec, update| update.applied_to(&spec)))
        .transpose()?;

    let spec = record.task.spec.clone().unwrap_or_default();
    let row = task::ActiveModel {
        name: Set(record.task.name.clone()),
        max_run_time: Set(max_run_millis(&spec)),
        spec: Set(spec.encode_to_vec()),
        submitted_spec: Set(submitted_spec.map(|spec| spec.encode_to_vec())),
        ..Default::default()
    };
    transaction.execute(task::Entity::update_many().set(row).filter(task::Column::Seq.eq(record.seq))).await?;
    transaction.execute(label::Entity::delete_many().filter(label::Column::TaskSeq.eq(record.seq))).await?;
    transaction.insert_rows(label_rows(record).collect()).await
}
