//! One transaction's worth of writes: load the tasks concerned, change them in memory, save them with their events.
//! Users' limits are judged here, under the write lock, so that no burst of calls gets past them.

mod create;
mod load;
mod save;
mod sweep;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use prost::Message;
use sea_orm::Set;

use super::{
    Submission, SweepSubmission, Told, audit,
    entities::{self, attempt, event, installation, label, task, wait},
    family::Family,
    record::Record,
    spans,
    usage::Tally,
};
use crate::{
    domain::{
        Error, Result,
        access::{Command, NewPort, Order, Permit},
        audit::Deed,
        directory::Directory,
        id::{AttemptId, TaskId},
        lifecycle::{self, Approval, Change, RetryRules},
        vc::VcId,
    },
    proto::{Attempt, Event, Reason, Replica, Task, TaskState},
    scheduler::{Account, Eviction, Victim},
};

pub enum Write {
    Submit(Arc<Submission>),
    /// Gives no tasks back, and has a batch to itself.
    Sweep(Arc<SweepSubmission>),
    Tell(Told),
    /// Lets a job that waits for its sweep go on.
    TakeTurn(TaskId),
    /// All of them or none. Only one that nothing but a missing task can refuse may come with others.
    Orders(Vec<Permit<Order>>),
    /// As `Orders`, but gives back only the tasks that had not ended.
    Kill(Vec<Permit<Order>>),
    Change {
        id: TaskId,
        change: Change,
    },
    /// Gives no tasks back.
    Evict(Eviction),
    AddPort(Permit<NewPort>),
    /// Approves an unapproved task if that keeps its owner within their quota.
    Reconsider(TaskId),
    /// Deletes an ended task for its age.
    Expire(TaskId),
    Record {
        deed: Deed,
        refusal: Option<Error>,
    },
}

struct Entry {
    record: Record,
    /// That of its row, which for a new task is among those to insert.
    stored_version: i64,
    save: Save,
}

/// The events of a batch, numbered on from those before.
pub struct Journal {
    last: i64,
    events: Vec<event::Model>,
}

impl Journal {
    fn add(&mut self, Record { id, seq, vc, task, .. }: &Record, events: Vec<Event>) {
        for event in events {
            self.last += 1;
            let (kind, body, owner) = (event.r#type, event.encode_to_vec(), task.owner.clone());
            self.events.push(event::Model {
                seq: self.last,
                task_seq: *seq,
                task_id: id.0,
                vc: vc.0,
                owner,
                kind,
                body,
            });
        }
    }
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
    entries: HashMap<TaskId, Box<Entry>>,
    /// With the digest of what was sent.
    by_request: HashMap<uuid::Uuid, (TaskId, Vec<u8>)>,
    /// For the writes that need one.
    tallies: HashMap<Account, Tally>,
    /// Those that these writes name, by owner.
    uploads: HashSet<(String, String)>,
    /// Whether its sweep's request id has made one before.
    repeats_sweep: bool,
    sweep: Option<Arc<SweepSubmission>>,
    created: Vec<task::Model>,
    labels: Vec<label::Model>,
    waits: Vec<wait::Model>,
    /// What its new tasks wait for.
    awaited: HashSet<uuid::Uuid>,
    /// The tasks that have ended in this batch, and how.
    ended: HashMap<TaskId, TaskState>,
    settles_waits: bool,
    /// Below the tasks that are to be killed.
    family: Family,
    journal: Journal,
    records: Vec<entities::audit::Model>,
    admitted: Vec<attempt::Model>,
    released: Vec<attempt::ActiveModel>,
    /// Attempts that ran nothing, and that the next one has made redundant.
    superseded: Vec<AttemptId>,
    spans: Vec<entities::span::Model>,
}

impl Batch {
    /// Returns the tasks as the write leaves them. A refused write changes nothing, and the rest of the batch goes on.
    pub fn apply(&mut self, write: &Write) -> Result<Vec<Task>> {
        let task = match write {
            Write::Submit(submission) => self.submit(submission),
            Write::Sweep(sweep) => return self.submit_sweep(sweep).map(|()| Vec::new()),
            &Write::Tell(Told { waiter, awaited: other, fate }) => self
                .approval_of(waiter)
                .and_then(|approval| self.change(waiter, Change::Outlast { other, fate, approval })),
            Write::Orders(orders) => return self.obey_all(orders),
            Write::Kill(orders) => {
                let is_active = |id: &TaskId| self.entry(*id).is_ok_and(|it| !it.record.task.state().has_ended());
                let active = HashSet::<_>::from_iter(orders.iter().map(|order| order.subject().task).filter(is_active));
                self.obey_all(orders)?;
                return active.into_iter().map(|id| Ok(self.entry(id)?.record.task.clone())).collect();
            }
            Write::Change { id, change } if change.may_need_approval_again() => match self.approval_to_rejoin(*id)? {
                Approval::Given => self.change(*id, change.clone()),
                needed => self.change(*id, Change::FitsAgain(needed)),
            },
            Write::Change { id, change } => self.change(*id, change.clone()),
            Write::Evict(eviction) => return self.evict(eviction).map(|()| Vec::new()),
            Write::AddPort(permit) => {
                let NewPort(id, port) = permit.subject();
                let (task, vc) = (self.change(*id, Change::AddPort(port.clone()))?, self.entry(*id)?.record.vc);
                self.record(permit.deed(format!("task {id}")).with_detail(port), vc);
                Ok(task)
            }
            Write::Expire(id) => self.delete(*id, "the server, for its age"),
            Write::TakeTurn(id) => {
                self.approval_of(*id).and_then(|approval| self.change(*id, Change::TakeTurn(approval)))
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
        let entry = self.entries.get_mut(&id).filter(|entry| entry.save != Save::Delete);
        Ok(entry.ok_or_else(|| Error::no_task(id))?)
    }

    fn record(&mut self, deed: Deed, vc: VcId) {
        self.records.push(audit::row(&mut self.head, &deed.within(self.directory.vc_by_id(vc)), None, self.now));
    }

    fn approval(&self, account: &Account, gpus: u64) -> Approval {
        let charged = self.tallies.get(account).map_or(0, |tally| tally.charged_gpus);
        self.directory.vc_by_id(account.0).map_or(Approval::Given, |vc| vc.quota.approval(&account.1, charged, gpus))
    }

    fn approval_of(&mut self, id: TaskId) -> Result<Approval> {
        let record = &self.entry(id)?.record;
        let (account, gpus) = (record.account(), record.quota_gpus);
        Ok(self.approval(&account, gpus))
    }

    /// A task that could not start has counted towards no quota, so it needs approval again once it could.
    fn approval_to_rejoin(&mut self, id: TaskId) -> Result<Approval> {
        if self.entry(id)?.record.task.exceeds_capacity() { self.approval_of(id) } else { Ok(Approval::Given) }
    }

    /// Keeps a tally true when a task's `Record::charge` changes.
    fn count(&mut self, account: &Account, before: Option<u64>, after: Option<u64>) {
        if let Some(Tally { active_tasks, charged_gpus }) = self.tallies.get_mut(account) {
            *active_tasks = (*active_tasks + u64::from(after.is_some())).saturating_sub(before.is_some().into());
            *charged_gpus = (*charged_gpus + after.unwrap_or(0)).saturating_sub(before.unwrap_or(0));
        }
    }

    fn obey_all(&mut self, orders: &[Permit<Order>]) -> Result<Vec<Task>> {
        orders.iter().try_for_each(|order| self.entry(order.subject().task).map(drop))?;
        orders.iter().map(|order| self.obey(order)).collect()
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
            Command::Delete => self.delete(id, &by),
        }?;
        self.record(permit.deed(command.target(id)), account.0);
        Ok(task)
    }

    fn delete(&mut self, id: TaskId, by: &str) -> Result<Task> {
        let (now, entry) = (self.now, self.entry(id)?);
        let (event, task) = (lifecycle::delete(&entry.record.task, by, now)?, entry.record.task.clone());
        entry.save = Save::Delete;
        self.journal.add(&self.entries[&id].record, vec![event]);
        Ok(task)
    }

    fn evict(&mut self, Eviction { heir, assignment, victims }: &Eviction) -> Result<()> {
        if let needed @ Approval::Needed(_) = self.approval_to_rejoin(*heir)? {
            return self.change(*heir, Change::FitsAgain(needed)).map(drop);
        }
        if self
            .change(*heir, Change::MakeRoom { assignment: assignment.clone(), victims: victims.len() })?
            .assignment
            .is_some()
        {
            for Victim { task, attempt, cause } in victims {
                // One that is gone has made room too.
                let _ = self.change(*task, Change::Interrupt { attempt: *attempt, cause: cause.clone() });
            }
        }
        Ok(())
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
                attempt.replicas.iter_mut().for_each(|replica| replica.swap_details(&mut Replica::default()));
                attempt::Model { task_id: id.0, number: attempt.number, outcome: None, intent }
            });
        let (task, account, charge) = (task.clone(), entry.record.account(), entry.record.charge());
        // However often a ResourceQuota refuses a task, only its first and its latest such attempt are kept.
        let was_refused =
            |attempt: &&Attempt| attempt.reason() == Reason::NamespaceQuota && attempt.start_time.is_none();
        let redundant =
            before.attempts.last().filter(was_refused).filter(|attempt| attempt.number > 1 && intent.is_some());
        self.superseded.extend(redundant.map(|attempt| AttemptId { task: id, number: attempt.number }));
        self.admitted.extend(intent);
        if let Some(attempt) = task.attempts.last().filter(|_| before.state().is_live() && !task.state().is_live()) {
            self.spans.extend(spans::row(self.journal.last + 1, &task, account.0, task.is_preemptible(), now));
            let outcome = Set(Some(attempt.encode_to_vec()));
            self.released.push(attempt::ActiveModel {
                task_id: Set(id.0),
                number: Set(attempt.number),
                outcome,
                ..Default::default()
            });
        }
        self.ended.extend((task.state().has_ended() && !before.state().has_ended()).then_some((id, task.state())));
        self.count(&account, charged, charge);
        self.journal.add(&self.entries[&id].record, events);
        if let Some(own) = task.tensorboard_id.parse().ok().filter(|_| before.leads() && !task.leads()) {
            // It may have been deleted.
            let _ = self.change(own, Change::Follow(task.clone().into()));
        }
        Ok(task)
    }
}
