//! One transaction's worth of writes: load the tasks concerned, change them in memory, save them with their events.
//! Users' limits are judged here, under the write lock, so that no burst of calls gets past them.

use std::{collections::HashMap, mem::take, sync::Arc};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ColumnTrait, Condition, DatabaseTransaction, EntityTrait, QueryFilter, Set};

use super::{
    Submission, audit,
    directory::Mirror,
    entities::{self, attempt, event, installation, task},
    family::Family,
    record::Record,
    rows::{self, insert},
    usage::{Tally, tally},
};
use crate::{
    domain::{
        Error, Result,
        access::{Command, NewPort, Order, Permit},
        audit::Deed,
        directory::Directory,
        id::TaskId,
        lifecycle::{self, Approval, Change, RetryRules},
        submit::{NewTask, check_parent},
        vc::VcId,
    },
    proto::{Event, Task, TaskState},
};

pub enum Write {
    Submit(Arc<Submission>),
    /// All of them or none. Only one that nothing but a missing task can refuse may come with others.
    Orders(Vec<Permit<Order>>),
    Change {
        id: TaskId,
        change: Change,
    },
    AddPort(Permit<NewPort>),
    /// Approves an unapproved task if that keeps its owner within their quota.
    Reconsider(TaskId),
    Record {
        deed: Deed,
        refusal: Option<Error>,
    },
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

pub struct Batch {
    head: installation::Model,
    directory: Arc<Directory>,
    rules: RetryRules,
    now: Timestamp,
    entries: HashMap<TaskId, Entry>,
    by_request: HashMap<(String, String), TaskId>,
    /// By virtual cluster and owner, for the writes that need one.
    tallies: HashMap<(VcId, String), Tally>,
    /// Below the tasks that are to be killed.
    family: Family,
    events: Vec<event::Model>,
    records: Vec<entities::audit::Model>,
    admitted: Vec<attempt::Model>,
    released: Vec<attempt::ActiveModel>,
}

fn by_id(ids: &[uuid::Uuid]) -> Vec<Condition> {
    ids.chunks(10_000).map(|ids| Condition::all().add(task::Column::Id.is_in(ids.iter().copied()))).collect()
}

impl Batch {
    pub async fn load(
        transaction: &DatabaseTransaction,
        mirror: &Mirror,
        rules: RetryRules,
        writes: &[Write],
    ) -> Result<Self> {
        let (head, directory) = mirror.lock(transaction).await?;
        let (entries, by_request, tallies, family) = Default::default();
        let (events, records, admitted, released) = Default::default();
        let now = Timestamp::now();
        let mut batch = Self {
            head,
            directory,
            rules,
            now,
            entries,
            by_request,
            tallies,
            family,
            events,
            records,
            admitted,
            released,
        };

        let (mut ids, mut requests) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        let (mut accounts, mut to_approve, mut to_kill) = (Vec::new(), Vec::new(), Vec::new());
        for write in writes {
            match write {
                Write::Submit(submission) => {
                    let owner = submission.permit.user();
                    submission.request_id.iter().for_each(|id| requests.entry(owner).or_default().push(id));
                    accounts.push((submission.permit.subject().demand.vc, owner.to_owned()));
                    ids.extend(submission.permit.subject().parent.map(|parent| parent.0));
                }
                Write::Orders(orders) => {
                    for Order { task, command } in orders.iter().map(Permit::subject) {
                        if *command == Command::Resume { &mut to_approve } else { &mut ids }.push(task.0);
                        to_kill.extend((*command == Command::Kill).then_some(task.0));
                    }
                }
                Write::Change { id, .. } => ids.push(id.0),
                Write::AddPort(permit) => ids.push(permit.subject().0.0),
                Write::Reconsider(id) => to_approve.push(id.0),
                Write::Record { .. } => {}
            }
        }
        ids.extend(&to_approve);
        let (family, descendants) = Family::load(transaction, &to_kill).await?;
        batch.family = family;
        ids.extend(descendants);
        let by_request = requests.into_iter().map(|(owner, ids)| {
            Condition::all().add(task::Column::Owner.eq(owner)).add(task::Column::RequestId.is_in(ids))
        });
        batch.fetch(transaction, by_id(&ids).into_iter().chain(by_request).collect()).await?;
        let leading = batch.entries.values().map(|entry| &entry.record.task).filter(|task| task.leads());
        let following: Vec<_> = leading.filter_map(|job| job.tensorboard_id.parse().ok()).collect();
        batch.fetch(transaction, by_id(&following)).await?;
        accounts.extend(to_approve.iter().filter_map(|id| Some(batch.entries.get(&TaskId(*id))?.record.account())));
        for account in accounts {
            if let Some(vc) = batch.directory.vc_by_id(account.0).filter(|_| !batch.tallies.contains_key(&account)) {
                let counted = tally(transaction, vc, &account.1).await?;
                batch.tallies.insert(account, counted);
            }
        }
        Ok(batch)
    }

    async fn fetch(&mut self, transaction: &DatabaseTransaction, conditions: Vec<Condition>) -> Result<()> {
        for condition in conditions {
            for row in task::Entity::find().filter(condition).all(transaction).await? {
                self.adopt(row);
            }
        }
        Ok(())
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
            self.log(id, &entry.record.account(), vec![lifecycle::state_event(&entry.record.task, self.now)]);
        }
        self.entries.insert(id, entry);
    }

    /// Returns the tasks as the write leaves them. A refused write changes nothing, and the rest of the batch goes on.
    pub fn apply(&mut self, write: &Write) -> Result<Vec<Task>> {
        let task = match write {
            Write::Submit(submission) => self.submit(submission),
            Write::Orders(orders) => {
                orders.iter().try_for_each(|order| self.entry(order.subject().task).map(drop))?;
                return orders.iter().map(|order| self.obey(order)).collect();
            }
            Write::Change { id, change } => self.change(*id, change.clone()),
            Write::AddPort(permit) => {
                let NewPort(id, port) = permit.subject();
                let (task, vc) = (self.change(*id, Change::AddPort(port.clone()))?, self.entry(*id)?.record.vc);
                self.record(permit.deed(format!("task {id}")).with_detail(port), vc);
                Ok(task)
            }
            Write::Reconsider(id) => match (self.entry(*id)?.record.task.state(), self.approval_of(*id)?) {
                (TaskState::Unapproved, Approval::Given) => self.change(*id, Change::Approve { by: None }),
                _ => return Ok(Vec::new()),
            },
            Write::Record { deed, refusal } => {
                self.records.push(audit::row(&mut self.head, deed, refusal.as_ref(), self.now));
                return Ok(Vec::new());
            }
        };
        Ok(vec![task?])
    }

    fn entry(&mut self, id: TaskId) -> Result<&mut Entry> {
        self.entries.get_mut(&id).filter(|entry| entry.save != Save::Delete).ok_or_else(|| Error::no_task(id))
    }

    fn log(&mut self, id: TaskId, (vc, owner): &(VcId, String), events: Vec<Event>) {
        for event in events {
            self.head.last_event += 1;
            let (seq, kind, body) = (self.head.last_event, event.r#type, event.encode_to_vec());
            self.events.push(event::Model { seq, task_id: id.0, vc: vc.0, owner: owner.clone(), kind, body });
        }
    }

    fn record(&mut self, deed: Deed, vc: VcId) {
        self.records.push(audit::row(&mut self.head, &deed.within(self.directory.vc_by_id(vc)), None, self.now));
    }

    fn approval(&self, account: &(VcId, String), gpus: u64) -> Approval {
        let charged = self.tallies.get(account).map_or(0, |tally| tally.charged_gpus);
        let quota = self.directory.vc_by_id(account.0).map(|vc| &vc.quota);
        quota
            .and_then(|quota| quota.needs_approval(&account.1, charged, gpus))
            .map_or(Approval::Given, Approval::Needed)
    }

    fn approval_of(&mut self, id: TaskId) -> Result<Approval> {
        let record = &self.entry(id)?.record;
        let (account, gpus) = (record.account(), record.quota_gpus);
        Ok(self.approval(&account, gpus))
    }

    /// Keeps a tally true when a task's `Record::charge` changes.
    fn count(&mut self, account: &(VcId, String), before: Option<u64>, after: Option<u64>) {
        if let Some(Tally { active_tasks, charged_gpus }) = self.tallies.get_mut(account) {
            *active_tasks = (*active_tasks + u64::from(after.is_some())).saturating_sub(before.is_some().into());
            *charged_gpus = (*charged_gpus + after.unwrap_or(0)).saturating_sub(before.unwrap_or(0));
        }
    }

    fn submit(&mut self, submission: &Submission) -> Result<Task> {
        let (permit, new) = (&submission.permit, submission.permit.subject());
        let request = submission.request_id.clone().map(|request| (permit.user().to_owned(), request));
        let earlier = request.as_ref().and_then(|request| self.by_request.get(request).copied());
        if let Some(entry) = earlier.and_then(|earlier| self.entry(earlier).ok()) {
            // In another virtual cluster, its owner may have lost the right to see it.
            let same = entry.request_digest == submission.digest && entry.record.vc == new.demand.vc;
            return if same { Ok(entry.record.task.clone()) } else { Err(submission.conflict()) };
        }

        let account = (new.demand.vc, permit.user().to_owned());
        let gone = || Error::missing("virtual cluster", new.spec.message().virtual_cluster());
        let vc = self.directory.vc_by_id(account.0).ok_or_else(gone)?;
        let active = self.tallies.get(&account).map_or(0, |tally| tally.active_tasks);
        vc.check_active_tasks(permit.user(), active, new.all().count() as u64)?;
        if let Some(parent) = new.parent {
            check_parent(&self.entry(parent)?.record.task)?;
        }
        let task = self.create(new, &account, Some(submission));
        if let Some(own) = &new.tensorboard {
            self.create(own, &account, None);
        }
        self.record(permit.deed(format!("task {}", new.id)), account.0);
        self.by_request.extend(request.map(|request| (request, new.id)));
        Ok(task)
    }

    /// A job's own TensorBoard has no `submission` of its own.
    fn create(&mut self, new: &NewTask, account: &(VcId, String), submission: Option<&Submission>) -> Task {
        let (seq, quota_gpus) = (self.head.last_event + 1, new.demand.charge());
        let mut task = Task { version: 1, ..lifecycle::outline(&account.1, new) };
        let events = lifecycle::submit(&mut task, submission.map(|_| self.approval(account, quota_gpus)), self.now);
        let mut record = Record { task: task.clone(), seq, vc: account.0, quota_gpus, newly_damaged: false };
        self.log(new.id, account, events);
        self.count(account, None, record.charge());
        new.parent.into_iter().for_each(|parent| self.family.add(parent, new.id));
        let (request_id, request_digest) =
            submission.map(|submission| (submission.request_id.clone(), submission.digest.clone())).unwrap_or_default();
        let row = rows::new_task(&mut record, new, self.now);
        let origin = Origin::New(Box::new(task::Model { request_id, request_digest: request_digest.clone(), ..row }));
        self.entries.insert(new.id, Entry { record, request_digest, origin, save: Save::Nothing });
        task
    }

    fn obey(&mut self, permit: &Permit<Order>) -> Result<Task> {
        let (&Order { task: id, command }, by) = (permit.subject(), permit.user().to_owned());
        let account = self.entry(id)?.record.account();
        let task = match command {
            Command::Approve => self.change(id, Change::Approve { by: Some(by) }),
            Command::Pause => self.change(id, Change::Pause { by }),
            Command::Resume => self.approval_of(id).and_then(|approval| self.change(id, Change::Resume(approval))),
            Command::Kill => {
                for descendant in self.family.descendants(id) {
                    // One that is not loaded has ended.
                    let _ = self.change(descendant, Change::Kill { by: format!("{by}, with task {id}") });
                }
                self.change(id, Change::Kill { by })
            }
            Command::Prioritize(priority) => self.change(id, Change::Prioritize { priority, by }),
            Command::Delete => {
                let (now, entry) = (self.now, self.entry(id)?);
                let (event, task) = (lifecycle::delete(&entry.record.task, &by, now)?, entry.record.task.clone());
                entry.save = Save::Delete;
                self.log(id, &account, vec![event]);
                Ok(task)
            }
        }?;
        self.record(permit.deed(command.target(id)), account.0);
        Ok(task)
    }

    fn change(&mut self, id: TaskId, change: Change) -> Result<Task> {
        let (rules, now, entry) = (self.rules, self.now, self.entry(id)?);
        let (before, charged) = (entry.record.task.clone(), entry.record.charge());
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
        let (task, account, charge) = (task.clone(), entry.record.account(), entry.record.charge());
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
        self.count(&account, charged, charge);
        self.log(id, &account, events);
        if let Some(own) = task.tensorboard_id.parse().ok().filter(|_| before.leads() && !task.leads()) {
            // It may have been deleted.
            let _ = self.change(own, Change::Follow(task.clone().into()));
        }
        Ok(task)
    }

    pub async fn save(&mut self, transaction: &DatabaseTransaction) -> Result<()> {
        insert(transaction, take(&mut self.admitted)).await?;
        for attempt in take(&mut self.released) {
            rows::release(transaction, attempt).await?;
        }
        // Deletions go first, since a new task may take over a deleted one's request id.
        let (mut tasks, mut labels) = (Vec::new(), Vec::new());
        for (id, Entry { record, origin, save, .. }) in &mut self.entries {
            match (&*origin, &*save) {
                (Origin::Stored(_), Save::Nothing) => {}
                (Origin::Stored(_), Save::Delete) => rows::delete(transaction, id.0, record.seq).await?,
                (&Origin::Stored(version), save) => {
                    rows::update(transaction, record, version, *save == Save::Status).await?
                }
                (Origin::New(row), Save::Nothing) => {
                    labels.extend(rows::labels(record));
                    tasks.push((**row).clone());
                }
                // Its parent was killed in this batch.
                (Origin::New(row), _) => {
                    labels.extend(rows::labels(record));
                    insert(transaction, vec![(**row).clone()]).await?;
                    rows::update(transaction, record, row.version, true).await?;
                }
            }
        }
        insert(transaction, tasks).await?;
        insert(transaction, labels).await?;
        if !self.events.is_empty() || !self.records.is_empty() {
            insert(transaction, take(&mut self.events)).await?;
            insert(transaction, take(&mut self.records)).await?;
            let (last_event, last_record) = (Set(self.head.last_event), Set(self.head.last_record));
            let head = installation::ActiveModel { last_event, last_record, ..Default::default() };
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
