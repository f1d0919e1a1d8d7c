//! One transaction's worth of writes: load the tasks concerned, change them in memory, save them with their events.

use std::{collections::HashMap, mem::take, sync::Arc};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    ActiveModelTrait, ColumnTrait, Condition, DatabaseTransaction, EntityTrait, IntoActiveModel, QueryFilter,
    QuerySelect, Set,
};

use super::{
    Submission,
    entities::{attempt, deleted_task, event, installation, label, task},
    record::{Record, encode_status},
};
use crate::{
    domain::{
        Error, Result,
        id::TaskId,
        lifecycle::{self, Change, RetryRules},
        quoted, time,
    },
    proto::{Event, Task},
};

/// Keeps a statement well below both databases' limits on parameters.
const ROWS_PER_INSERT: usize = 500;

pub enum Write {
    Submit { id: TaskId, owner: String, submission: Arc<Submission> },
    Change { id: TaskId, change: Change },
    Delete { id: TaskId, by: String },
}

struct Entry {
    record: Record,
    request_digest: Vec<u8>,
    /// The version in the database, or for a new task the row to insert.
    origin: Origin,
    save: Save,
}

enum Origin {
    Stored(i64),
    New(Box<task::Model>),
}

#[derive(PartialEq)]
enum Save {
    Nothing,
    Status,
    /// A damaged row keeps its blobs, for whoever wants to rescue them.
    StateOnly,
    Delete,
}

#[derive(Default)]
pub struct Batch {
    last_event: i64,
    entries: HashMap<TaskId, Entry>,
    by_request: HashMap<(String, String), TaskId>,
    events: Vec<event::Model>,
    admitted: Vec<attempt::Model>,
    released: Vec<attempt::ActiveModel>,
}

impl Batch {
    pub async fn load(transaction: &DatabaseTransaction, writes: &[Write]) -> Result<Self> {
        let last_event = installation::Entity::find().lock_exclusive().require_one(transaction).await?.last_event;
        let mut batch = Self { last_event, ..Self::default() };

        let (mut ids, mut requests) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for write in writes {
            match write {
                Write::Change { id, .. } | Write::Delete { id, .. } => ids.push(id.0),
                Write::Submit { owner, submission, .. } => {
                    submission.request_id.iter().for_each(|id| requests.entry(owner).or_default().push(id));
                }
            }
        }
        let by_id = (!ids.is_empty()).then(|| Condition::all().add(task::Column::Id.is_in(ids)));
        let by_request = requests.into_iter().map(|(owner, ids)| {
            Condition::all().add(task::Column::Owner.eq(owner)).add(task::Column::RequestId.is_in(ids))
        });
        for condition in by_id.into_iter().chain(by_request).collect::<Vec<_>>() {
            for row in task::Entity::find().filter(condition).all(transaction).await? {
                batch.adopt(row);
            }
        }
        Ok(batch)
    }

    fn adopt(&mut self, mut row: task::Model) {
        let id = TaskId(row.id);
        if self.entries.contains_key(&id) {
            return;
        }
        self.by_request.extend(row.request_id.take().map(|request| ((row.owner.clone(), request), id)));
        let (request_digest, origin) = (take(&mut row.request_digest), Origin::Stored(row.version));
        let mut entry = Entry { record: row.into(), request_digest, origin, save: Save::Nothing };
        if entry.record.newly_damaged {
            tracing::error!(task = %id, "the stored task is damaged, so it has failed");
            entry.save = Save::StateOnly;
            entry.record.task.version += 1;
            self.log(id, &entry.record.task.owner, vec![lifecycle::state_event(&entry.record.task, Timestamp::now())]);
        }
        self.entries.insert(id, entry);
    }

    /// A refused write changes nothing, and the rest of the batch goes on.
    pub fn apply(&mut self, write: &Write, rules: RetryRules, now: Timestamp) -> Result<Task> {
        match write {
            Write::Submit { id, owner, submission } => self.submit(*id, owner, submission, now),
            Write::Change { id, change } => self.change(*id, change.clone(), rules, now),
            Write::Delete { id, by } => {
                let entry = self.entry(*id)?;
                let event = lifecycle::delete(&entry.record.task, by, now)?;
                entry.save = Save::Delete;
                let task = entry.record.task.clone();
                self.log(*id, &task.owner, vec![event]);
                Ok(task)
            }
        }
    }

    fn entry(&mut self, id: TaskId) -> Result<&mut Entry> {
        self.entries.get_mut(&id).filter(|entry| entry.save != Save::Delete).ok_or_else(|| Error::no_task(id))
    }

    fn log(&mut self, id: TaskId, owner: &str, events: Vec<Event>) {
        for event in events {
            self.last_event += 1;
            let (kind, body) = (event.r#type, event.encode_to_vec());
            self.events.push(event::Model { seq: self.last_event, task_id: id.0, owner: owner.to_owned(), kind, body });
        }
    }

    fn submit(&mut self, id: TaskId, owner: &str, submission: &Submission, now: Timestamp) -> Result<Task> {
        if let Some(request) = &submission.request_id {
            let key = (owner.to_owned(), request.clone());
            match self.by_request.get(&key).copied().and_then(|earlier| self.entry(earlier).ok()) {
                Some(entry) if entry.request_digest == submission.digest => return Ok(entry.record.task.clone()),
                Some(entry) => {
                    let (request, task) = (quoted(request), &entry.record.task.id);
                    let problem = format!("request_id {request} made task {task} from another spec; use a new one");
                    return Err(Error::AlreadyExists(problem));
                }
                None => drop(self.by_request.insert(key, id)),
            }
        }
        let (mut task, events) = lifecycle::submit(id, submission.kind, owner, &submission.spec, true, now);
        task.version = 1;
        let seq = self.last_event + 1;
        self.log(id, owner, events);

        let (need, status, spec) =
            (submission.spec.need(), encode_status(&mut task), submission.spec.message().encode_to_vec());
        let row = task::Model {
            seq,
            id: id.0,
            kind: task.kind,
            owner: owner.to_owned(),
            state: task.state,
            reason: task.reason,
            version: task.version,
            request_id: submission.request_id.clone(),
            gpus: need.gpus as i64,
            cpu_millis: need.cpu_millis as i64,
            memory_bytes: need.memory_bytes as i64,
            replicas: need.replicas as i64,
            retry_time: None,
            size: (status.len() + spec.len()) as i64,
            request_digest: submission.digest.clone(),
            status,
            spec,
        };
        let record = Record { task: task.clone(), seq, newly_damaged: false };
        let origin = Origin::New(Box::new(row));
        self.entries
            .insert(id, Entry { record, request_digest: submission.digest.clone(), origin, save: Save::Nothing });
        Ok(task)
    }

    fn change(&mut self, id: TaskId, change: Change, rules: RetryRules, now: Timestamp) -> Result<Task> {
        let entry = self.entry(id)?;
        let before = entry.record.task.clone();
        let task = &mut entry.record.task;
        let events = lifecycle::apply(task, change, rules, now)?;
        if *task == before {
            return Ok(before);
        }
        task.version += 1;
        entry.save = Save::Status;

        let intent =
            task.attempts.last_mut().filter(|attempt| attempt.number > before.attempt_number()).map(|attempt| {
                let intent = attempt.encode_to_vec();
                attempt.replicas.iter_mut().for_each(|replica| replica.definition.clear());
                attempt::Model { task_id: id.0, number: attempt.number, outcome: None, intent }
            });
        let task = task.clone();
        self.admitted.extend(intent);
        if let Some(attempt) = task.attempts.last().filter(|_| before.state().is_live() && !task.state().is_live()) {
            let outcome = Set(Some(attempt.encode_to_vec()));
            self.released.push(attempt::ActiveModel {
                task_id: Set(id.0),
                number: Set(attempt.number),
                outcome,
                ..Default::default()
            });
        }
        self.log(id, &task.owner, events);
        Ok(task)
    }

    pub async fn save(&mut self, transaction: &DatabaseTransaction) -> Result<()> {
        insert(transaction, take(&mut self.admitted)).await?;
        for attempt in take(&mut self.released) {
            attempt::Entity::update_many()
                .filter(attempt::Column::TaskId.eq(*attempt.task_id.as_ref()))
                .filter(attempt::Column::Number.eq(*attempt.number.as_ref()))
                .set(attempt)
                .exec(transaction)
                .await?;
        }
        // Deletions go first, since a new task may take over a deleted one's request id.
        let (mut tasks, mut labels) = (Vec::new(), Vec::new());
        for (id, entry) in &mut self.entries {
            match &entry.origin {
                Origin::Stored(_) if entry.save == Save::Nothing => {}
                Origin::Stored(_) if entry.save == Save::Delete => delete(transaction, *id, entry.record.seq).await?,
                &Origin::Stored(version) => update(transaction, entry, version).await?,
                Origin::New(row) => {
                    let pairs = entry.record.task.spec.iter().flat_map(|spec| spec.labels.clone());
                    labels.extend(pairs.map(|(key, value)| label::Model { key, value, task_seq: row.seq }));
                    tasks.push((**row).clone());
                }
            }
        }
        insert(transaction, tasks).await?;
        insert(transaction, labels).await?;
        if !self.events.is_empty() {
            insert(transaction, take(&mut self.events)).await?;
            let head = installation::ActiveModel { last_event: Set(self.last_event), ..Default::default() };
            installation::Entity::update_many().set(head).exec(transaction).await?;
        }
        Ok(())
    }

    pub fn deletes(&self) -> bool {
        self.entries.values().any(|entry| entry.save == Save::Delete)
    }

    pub fn changed(&self) -> impl Iterator<Item = TaskId> {
        let changed = |entry: &Entry| entry.save != Save::Nothing || matches!(entry.origin, Origin::New(_));
        self.entries.iter().filter(move |(_, entry)| changed(entry)).map(|(id, _)| *id)
    }
}

async fn insert<M, A>(transaction: &DatabaseTransaction, rows: Vec<M>) -> Result<()>
where
    M: IntoActiveModel<A>,
    A: ActiveModelTrait + Send,
    <A::Entity as EntityTrait>::Model: IntoActiveModel<A>,
{
    let mut rows: Vec<A> = rows.into_iter().map(M::into_active_model).collect();
    while !rows.is_empty() {
        let some = rows.drain(..rows.len().min(ROWS_PER_INSERT)).collect::<Vec<_>>();
        <A::Entity as EntityTrait>::insert_many(some).exec_without_returning(transaction).await?;
    }
    Ok(())
}

async fn update(transaction: &DatabaseTransaction, entry: &mut Entry, stored_version: i64) -> Result<()> {
    let task = &mut entry.record.task;
    let mut row = task::ActiveModel { state: Set(task.state), version: Set(task.version), ..Default::default() };
    if entry.save == Save::Status {
        row.retry_time = Set(time::from_proto(task.retry_time).map(Timestamp::as_millisecond));
        row.reason = Set(task.reason);
        row.size = Set(task.encoded_len() as i64);
        row.status = Set(encode_status(task));
    }
    let guard =
        Condition::all().add(task::Column::Seq.eq(entry.record.seq)).add(task::Column::Version.eq(stored_version));
    match task::Entity::update_many().set(row).filter(guard).exec(transaction).await?.rows_affected {
        1 => Ok(()),
        _ => Err(Error::internal(format!("task {} changed behind the writer's back", task.id))),
    }
}

/// Its events stay, so that no stream has a gap.
async fn delete(transaction: &DatabaseTransaction, id: TaskId, seq: i64) -> Result<()> {
    task::Entity::delete_by_id(seq).exec(transaction).await?;
    label::Entity::delete_many().filter(label::Column::TaskSeq.eq(seq)).exec(transaction).await?;
    attempt::Entity::delete_many().filter(attempt::Column::TaskId.eq(id.0)).exec(transaction).await?;
    insert(transaction, vec![deleted_task::Model { id: id.0 }]).await
}
