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

use super::task_tree::TaskTree;
use crate::{
    domain::{
        Error, Result,
        base::id::{AttemptId, TaskId},
        lifecycle,
        lifecycle::{Approval, RetryPolicy, TaskChange},
        tenancy::{
            access::{AddPortAccess, Permit, TaskOperation, TaskOperationAccess},
            audit::AuditEntry,
            directory::Directory,
            vc::VcId,
        },
    },
    proto::{Attempt, Event, Reason, Replica, Task, TaskState},
    scheduler::{Preemption, PreemptionVictim, UserInVc},
    store::{
        ResolvedDependency, SweepSubmission, TaskSubmission,
        db::{
            entities,
            entities::{attempt, event, installation, label, pending_dependency, task},
        },
        tasks::record::TaskRecord,
        tenancy::{audit, gpu_usage, quota_usage::UserQuotaUsage},
    },
};

pub enum WriteOperation {
    Submit(Arc<TaskSubmission>),
    /// Gives no tasks back, and has a batch to itself.
    SubmitSweep(Arc<SweepSubmission>),
    ResolveDependency(ResolvedDependency),
    /// Lets a job that waits for its sweep go on.
    TakeSweepTurn(TaskId),
    /// All of them or none. Only one that nothing but a missing task can refuse may come with others.
    UserOperations(Vec<Permit<TaskOperationAccess>>),
    /// As `Orders`, but gives back only the tasks that had not ended.
    Kill(Vec<Permit<TaskOperationAccess>>),
    ApplyChange {
        id: TaskId,
        change: TaskChange,
    },
    /// Gives no tasks back.
    Preempt(Preemption),
    AddPort(Permit<AddPortAccess>),
    /// Approves an unapproved task if that keeps its owner within their quota.
    ApproveIfWithinQuota(TaskId),
    /// Deletes an ended task for its age.
    DeleteExpired(TaskId),
    RecordAudit {
        audit_entry: AuditEntry,
        refusal: Option<Error>,
    },
}

struct BatchTask {
    record: TaskRecord,
    /// That of its row, which for a new task is among those to insert.
    stored_version: i64,
    save_action: SaveAction,
}

/// The events of a batch, numbered on from those before.
pub struct EventBuffer {
    last_seq: i64,
    events: Vec<event::Model>,
}

impl EventBuffer {
    fn append_events(&mut self, TaskRecord { id, seq, vc, task, .. }: &TaskRecord, events: Vec<Event>) {
        for event in events {
            self.last_seq += 1;
            let (kind, body, owner) = (event.r#type, event.encode_to_vec(), task.owner.clone());
            self.events.push(event::Model {
                seq: self.last_seq,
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
enum SaveAction {
    Nothing,
    Status,
    /// A damaged row keeps its blobs, for whoever wants to rescue them.
    StateOnly,
    Delete,
}

pub struct WriteBatch {
    installation_row: installation::Model,
    directory: Arc<Directory>,
    retry_rules: RetryPolicy,
    now: Timestamp,
    tasks: HashMap<TaskId, Box<BatchTask>>,
    /// With the digest of what was sent.
    tasks_by_request_key: HashMap<uuid::Uuid, (TaskId, Vec<u8>)>,
    /// For the writes that need one.
    user_quota_usage: HashMap<UserInVc, UserQuotaUsage>,
    /// Those that these writes name, by owner.
    existing_uploads: HashSet<(String, String)>,
    /// Whether its sweep's request id has made one before.
    is_repeated_sweep: bool,
    new_sweep: Option<Arc<SweepSubmission>>,
    new_task_rows: Vec<task::Model>,
    new_label_rows: Vec<label::Model>,
    new_dependency_rows: Vec<pending_dependency::Model>,
    /// What its new tasks wait for.
    awaited_ids: HashSet<uuid::Uuid>,
    /// The tasks that have ended in this batch, and how.
    ended_tasks: HashMap<TaskId, TaskState>,
    has_resolved_dependencies: bool,
    /// Below the tasks that are to be killed.
    task_tree: TaskTree,
    event_buffer: EventBuffer,
    new_audit_rows: Vec<entities::audit_record::Model>,
    admitted_attempts: Vec<attempt::Model>,
    ended_attempts: Vec<attempt::ActiveModel>,
    /// Attempts that ran nothing, and that the next one has made redundant.
    superseded_attempts: Vec<AttemptId>,
    new_gpu_usage_rows: Vec<entities::gpu_usage_span::Model>,
}

impl WriteBatch {
    /// Returns the tasks as the write leaves them. A refused write changes nothing, and the rest of the batch goes on.
    pub fn apply(&mut self, write: &WriteOperation) -> Result<Vec<Task>> {
        let task = match write {
            WriteOperation::Submit(submission) => self.apply_submission(submission),
            WriteOperation::SubmitSweep(sweep) => return self.apply_sweep_submission(sweep).map(|()| Vec::new()),
            &WriteOperation::ResolveDependency(ResolvedDependency { waiter, awaited: other, outcome: fate }) => {
                self.approval_for_task(waiter).and_then(|approval| {
                    self.apply_change(
                        waiter,
                        TaskChange::ResolveDependency { dependency: other, outcome: fate, approval },
                    )
                })
            }
            WriteOperation::UserOperations(orders) => return self.apply_user_operations(orders),
            WriteOperation::Kill(orders) => {
                let is_active = |id: &TaskId| self.loaded_task(*id).is_ok_and(|it| !it.record.task.state().has_ended());
                let active = HashSet::<_>::from_iter(orders.iter().map(|order| order.subject().task).filter(is_active));
                self.apply_user_operations(orders)?;
                return active.into_iter().map(|id| Ok(self.loaded_task(id)?.record.task.clone())).collect();
            }
            WriteOperation::ApplyChange { id, change } if change.may_need_approval_again() => {
                match self.approval_to_rejoin_queue(*id)? {
                    Approval::Given => self.apply_change(*id, change.clone()),
                    needed => self.apply_change(*id, TaskChange::FitsCapacityAgain(needed)),
                }
            }
            WriteOperation::ApplyChange { id, change } => self.apply_change(*id, change.clone()),
            WriteOperation::Preempt(eviction) => return self.apply_preemption(eviction).map(|()| Vec::new()),
            WriteOperation::AddPort(permit) => {
                let AddPortAccess(id, port) = permit.subject();
                let (task, vc) =
                    (self.apply_change(*id, TaskChange::AddPort(port.clone()))?, self.loaded_task(*id)?.record.vc);
                self.record_audit_entry(permit.audit_entry(format!("task {id}")).with_detail(port), vc);
                Ok(task)
            }
            WriteOperation::DeleteExpired(id) => self.delete_task(*id, "the server, for its age"),
            WriteOperation::TakeSweepTurn(id) => self
                .approval_for_task(*id)
                .and_then(|approval| self.apply_change(*id, TaskChange::TakeSweepTurn(approval))),
            WriteOperation::ApproveIfWithinQuota(id) => {
                match (self.loaded_task(*id)?.record.task.state(), self.approval_for_task(*id)?) {
                    (TaskState::Unapproved, Approval::Given) => {
                        self.apply_change(*id, TaskChange::Approve { by: None })
                    }
                    _ => return Ok(Vec::new()),
                }
            }
            WriteOperation::RecordAudit { audit_entry: deed, refusal } => {
                self.new_audit_rows.push(audit::next_audit_row(
                    &mut self.installation_row,
                    deed,
                    refusal.as_ref(),
                    self.now,
                ));
                return Ok(Vec::new());
            }
        };
        Ok(vec![task?])
    }

    fn loaded_task(&mut self, id: TaskId) -> Result<&mut BatchTask> {
        let entry = self.tasks.get_mut(&id).filter(|entry| entry.save_action != SaveAction::Delete);
        Ok(entry.ok_or_else(|| Error::task_not_found(id))?)
    }

    fn record_audit_entry(&mut self, deed: AuditEntry, vc: VcId) {
        self.new_audit_rows.push(audit::next_audit_row(
            &mut self.installation_row,
            &deed.in_vc(self.directory.vc_by_id(vc)),
            None,
            self.now,
        ));
    }

    fn approval_for_gpus(&self, account: &UserInVc, gpus: u64) -> Approval {
        let charged = self.user_quota_usage.get(account).map_or(0, |tally| tally.charged_gpus);
        self.directory
            .vc_by_id(account.0)
            .map_or(Approval::Given, |vc| vc.quota.decide_approval(&account.1, charged, gpus))
    }

    fn approval_for_task(&mut self, id: TaskId) -> Result<Approval> {
        let record = &self.loaded_task(id)?.record;
        let (account, gpus) = (record.account(), record.quota_gpus);
        Ok(self.approval_for_gpus(&account, gpus))
    }

    /// A task that could not start has counted towards no quota, so it needs approval again once it could.
    fn approval_to_rejoin_queue(&mut self, id: TaskId) -> Result<Approval> {
        if self.loaded_task(id)?.record.task.exceeds_capacity() {
            self.approval_for_task(id)
        } else {
            Ok(Approval::Given)
        }
    }

    /// Keeps a tally true when a task's `Record::charge` changes.
    fn update_user_quota_usage(&mut self, account: &UserInVc, before: Option<u64>, after: Option<u64>) {
        if let Some(UserQuotaUsage { active_tasks, charged_gpus }) = self.user_quota_usage.get_mut(account) {
            *active_tasks = (*active_tasks + u64::from(after.is_some())).saturating_sub(before.is_some().into());
            *charged_gpus = (*charged_gpus + after.unwrap_or(0)).saturating_sub(before.unwrap_or(0));
        }
    }

    fn apply_user_operations(&mut self, orders: &[Permit<TaskOperationAccess>]) -> Result<Vec<Task>> {
        orders.iter().try_for_each(|order| self.loaded_task(order.subject().task).map(drop))?;
        orders.iter().map(|order| self.apply_user_operation(order)).collect()
    }

    fn apply_user_operation(&mut self, permit: &Permit<TaskOperationAccess>) -> Result<Task> {
        let (&TaskOperationAccess { task: id, operation: command }, by) = (permit.subject(), permit.user().to_owned());
        let account = self.loaded_task(id)?.record.account();
        let task = match command {
            TaskOperation::Approve => self.apply_change(id, TaskChange::Approve { by: Some(by) }),
            TaskOperation::Pause => self.apply_change(id, TaskChange::Pause { by }),
            TaskOperation::Resume => {
                self.approval_for_task(id).and_then(|approval| self.apply_change(id, TaskChange::Resume(approval)))
            }
            TaskOperation::Kill => {
                for descendant in self.task_tree.descendants(id) {
                    // One that is not loaded has ended.
                    let _ = self.apply_change(descendant, TaskChange::Kill { by: format!("{by}, with task {id}") });
                }
                self.apply_change(id, TaskChange::Kill { by })
            }
            TaskOperation::SetPriority(priority) => self.apply_change(id, TaskChange::SetPriority { priority, by }),
            TaskOperation::Delete => self.delete_task(id, &by),
        }?;
        self.record_audit_entry(permit.audit_entry(command.audit_target(id)), account.0);
        Ok(task)
    }

    fn delete_task(&mut self, id: TaskId, by: &str) -> Result<Task> {
        let (now, entry) = (self.now, self.loaded_task(id)?);
        let (event, task) = (lifecycle::delete(&entry.record.task, by, now)?, entry.record.task.clone());
        entry.save_action = SaveAction::Delete;
        self.event_buffer.append_events(&self.tasks[&id].record, vec![event]);
        Ok(task)
    }

    fn apply_preemption(&mut self, Preemption { preemptor: heir, assignment, victims }: &Preemption) -> Result<()> {
        if let needed @ Approval::Needed(_) = self.approval_to_rejoin_queue(*heir)? {
            return self.apply_change(*heir, TaskChange::FitsCapacityAgain(needed)).map(drop);
        }
        if self
            .apply_change(
                *heir,
                TaskChange::AwaitPreemption { assignment: assignment.clone(), victim_count: victims.len() },
            )?
            .assignment
            .is_some()
        {
            for PreemptionVictim { task, attempt, cause } in victims {
                // One that is gone has made room too.
                let _ = self.apply_change(*task, TaskChange::Interrupt { attempt: *attempt, cause: cause.clone() });
            }
        }
        Ok(())
    }

    fn apply_change(&mut self, id: TaskId, change: TaskChange) -> Result<Task> {
        let (rules, now, entry) = (self.retry_rules, self.now, self.loaded_task(id)?);
        let (before, charged) = (entry.record.task.clone(), entry.record.charged_gpus());
        let task = &mut entry.record.task;
        let events = lifecycle::apply(task, change, rules, now)?;
        if *task == before {
            return Ok(before);
        }
        task.version += 1;
        entry.save_action = SaveAction::Status;

        let intent =
            task.attempts.last_mut().filter(|attempt| attempt.number > before.attempt_number()).map(|attempt| {
                let intent = attempt.encode_to_vec();
                attempt.replicas.iter_mut().for_each(|replica| replica.swap_launch_details(&mut Replica::default()));
                attempt::Model { task_id: id.0, number: attempt.number, outcome: None, intent }
            });
        let (task, account, charge) = (task.clone(), entry.record.account(), entry.record.charged_gpus());
        // However often a ResourceQuota refuses a task, only its first and its latest such attempt are kept.
        let was_refused =
            |attempt: &&Attempt| attempt.reason() == Reason::NamespaceQuota && attempt.start_time.is_none();
        let redundant =
            before.attempts.last().filter(was_refused).filter(|attempt| attempt.number > 1 && intent.is_some());
        self.superseded_attempts.extend(redundant.map(|attempt| AttemptId { task: id, number: attempt.number }));
        self.admitted_attempts.extend(intent);
        if let Some(attempt) = task.attempts.last().filter(|_| before.state().is_live() && !task.state().is_live()) {
            self.new_gpu_usage_rows.extend(gpu_usage::gpu_usage_row(
                self.event_buffer.last_seq + 1,
                &task,
                account.0,
                task.is_preemptible(),
                now,
            ));
            let outcome = Set(Some(attempt.encode_to_vec()));
            self.ended_attempts.push(attempt::ActiveModel {
                task_id: Set(id.0),
                number: Set(attempt.number),
                outcome,
                ..Default::default()
            });
        }
        self.ended_tasks
            .extend((task.state().has_ended() && !before.state().has_ended()).then_some((id, task.state())));
        self.update_user_quota_usage(&account, charged, charge);
        self.event_buffer.append_events(&self.tasks[&id].record, events);
        if let Some(own) = task
            .tensorboard_id
            .parse()
            .ok()
            .filter(|_| before.may_affect_own_tensorboard() && !task.may_affect_own_tensorboard())
        {
            // It may have been deleted.
            let _ = self.apply_change(own, TaskChange::FollowJob(task.clone().into()));
        }
        Ok(task)
    }
}
