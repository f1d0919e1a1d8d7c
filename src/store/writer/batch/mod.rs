//! A batch applies one transaction's worth of writes to tasks in memory.
//!
//! `load.rs` first reads every task and count that the writes need. This file then runs the writes one after another,
//! with no I/O, and collects the rows and events that they produce. `save.rs` writes those rows and events. Each write
//! sees what the earlier writes of the batch did.
//!
//! The rules are in `domain`. The batch calls them to check each user's limits while it holds the store's write lock,
//! so that a burst of calls cannot exceed a limit. For example, a user who may have 10 active tasks, and has 9, submits
//! two more at once. The first submission raises the batch's count to 10, so the second is refused. Had each call
//! checked the limit by itself, both would have seen 9.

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

use self::sweep::SweepWrite;
use super::{
    submission::{SweepSubmission, TaskSubmission},
    sweep_pages::DecodedStagedPage,
    task_tree::TaskTree,
};
use crate::{
    domain::{
        Error, Result,
        base::id::{AttemptId, TaskId, VcId},
        lifecycle,
        lifecycle::{Approval, RetryPolicy, TaskChange},
        spec::{ports::PortChange, update::SpecUpdate},
        tenancy::{
            access::{Permit, PortChangeAccess, TaskOperation, TaskOperationAccess, UpdateAccess},
            audit::AuditEntry,
            directory::Directory,
        },
    },
    proto::{Attempt, Event, Replica, Task, TaskState},
    scheduler::{Preemption, PreemptionVictim, UserInVc},
    store::{
        db::{
            bulk_update::RowUpdate,
            entities,
            entities::{attempt, event, installation, label, pending_dependency, task},
        },
        rows::{
            audit, dependencies::ResolvedDependency, gpu_usage, quota_usage::UserQuotaUsage, task_record::TaskRecord,
            tasks::unnumbered_event_row,
        },
    },
};

/// A change that the writer can commit.
pub enum WriteOperation {
    Submit(Arc<TaskSubmission>),
    /// Stores a sweep, which is a set of jobs submitted together. This write has a batch to itself, and returns no
    /// tasks.
    SubmitSweep(Arc<SweepSubmission>),
    /// Creates one page of a large sweep's jobs. This write has a batch to itself, and returns no tasks.
    CreateStagedJobs(Arc<DecodedStagedPage>),
    /// Tells a waiting job how one of its dependencies ended.
    ResolveDependency(ResolvedDependency),
    /// Releases a job that was waiting for its turn under its sweep's `max_parallel`.
    TakeSweepTurn(TaskId),
    /// Applies all of the operations or none. The batch checks first that every task exists, but undoes nothing if an
    /// operation is refused later. So a write may have several operations only if a missing task is the only possible
    /// reason to refuse them.
    UserOperations(Vec<Permit<TaskOperationAccess>>),
    /// Works as `UserOperations` does, but returns only the tasks that had not ended before.
    Kill(Vec<Permit<TaskOperationAccess>>),
    /// Applies each operation whose task still exists and is in a state that allows the operation. Returns those tasks.
    UserOperationsWherePossible(Vec<Permit<TaskOperationAccess>>),
    /// Runs one change through the task's state machine.
    ApplyChange {
        id: TaskId,
        change: TaskChange,
    },
    /// Stops the victims and keeps their resources for the preemptor. It returns no tasks.
    Preempt(Preemption),
    ChangePort(Permit<PortChangeAccess>),
    UpdateSpec(Box<Permit<UpdateAccess>>),
    /// Approves an unapproved task if the task fits within its owner's quota.
    ApproveIfWithinQuota(TaskId),
    /// Deletes an ended task that has passed the retention period.
    DeleteExpired(TaskId),
    /// Adds an audit record, and changes no task.
    RecordAudit {
        audit_entry: AuditEntry,
        refusal: Option<Error>,
    },
}

/// A task that the batch has loaded or created.
struct BatchTask {
    record: TaskRecord,
    /// The version in the task's row, which must be unchanged when the row is updated. For a new task, it is the
    /// version of the row in `new_task_rows`.
    stored_version: i64,
    /// The replicas that the task's replica rows hold. The list is empty if the task has no such rows.
    stored_replicas: Vec<Replica>,
    /// Whether the batch has admitted an attempt of the task.
    has_new_attempt: bool,
    save_action: SaveAction,
}

/// The new events of a batch, whose numbers continue from the last committed event.
pub struct EventBuffer {
    /// The number of the newest event, counting those in this buffer.
    last_seq: i64,
    events: Vec<event::Model>,
}

impl EventBuffer {
    /// Numbers `events`, and adds them to the buffer as events of the record's task.
    fn append_events(&mut self, record: &TaskRecord, events: Vec<Event>) {
        self.append_rows(events.iter().map(|event| unnumbered_event_row(record, event)));
    }

    /// Numbers the rows of some events, and adds them to the buffer.
    fn append_rows(&mut self, rows: impl IntoIterator<Item = event::Model>) {
        for row in rows {
            self.last_seq += 1;
            self.events.push(event::Model { seq: self.last_seq, ..row });
        }
    }
}

/// What `save` must do to a task's row.
#[derive(PartialEq)]
enum SaveAction {
    Nothing,
    /// Writes the status, and the columns that repeat parts of it.
    Status,
    /// Writes only that the task has ended. A damaged row keeps its `status` and `spec` bytes, so that someone can try
    /// to recover them.
    StateOnly,
    Delete,
}

/// What one transaction has loaded, and the changes that it has yet to save.
pub struct WriteBatch {
    /// The `installation` row as it was when the write lock was taken, except that `last_record` counts the new audit
    /// records too.
    installation_row: installation::Model,
    directory: Arc<Directory>,
    retry_policy: RetryPolicy,
    now: Timestamp,
    tasks: HashMap<TaskId, Box<BatchTask>>,
    /// The task that each request key (a hash of a user and a request id) has created, with the digest of the spec that
    /// was sent.
    tasks_by_request_key: HashMap<uuid::Uuid, (TaskId, Vec<u8>)>,
    /// The usage of each user whose limits these writes must check. It is kept current as the writes are applied.
    user_quota_usage: HashMap<UserInVc, UserQuotaUsage>,
    /// The owner and code id of each upload that these writes name and that exists.
    existing_uploads: HashSet<(String, String)>,
    /// The jobs and sweeps that new tasks wait for, and that existed when the batch began.
    existing_awaited_ids: HashSet<uuid::Uuid>,
    /// For each folder that a new job asks to continue, the newest job that has continued it, by the folder's key.
    latest_continuations: HashMap<uuid::Uuid, TaskId>,
    /// The updates that have changed each task's spec, in their order.
    spec_updates: HashMap<TaskId, Vec<SpecUpdate>>,
    /// Whether this batch's write for a sweep has been committed before: the sweep's request id has created a sweep, or
    /// the staged page no longer exists.
    is_repeated_sweep_write: bool,
    sweep_write: Option<SweepWrite>,
    new_task_rows: Vec<task::Model>,
    new_label_rows: Vec<label::Model>,
    new_dependency_rows: Vec<pending_dependency::Model>,
    /// The tasks that have ended in this batch, with their final states.
    ended_tasks: HashMap<TaskId, TaskState>,
    /// Whether `save` recorded an outcome that some job waits for.
    has_resolved_dependencies: bool,
    /// The descendants of the tasks that are to be killed.
    task_tree: TaskTree,
    /// The tasks that a user's kill has reached, including those that had ended already.
    killed_ids: Vec<TaskId>,
    event_buffer: EventBuffer,
    new_audit_rows: Vec<entities::audit_record::Model>,
    admitted_attempts: Vec<attempt::Model>,
    ended_attempts: Vec<RowUpdate<attempt::ActiveModel>>,
    /// Attempts that ran nothing and that a later attempt has made redundant. The rows of these attempts are deleted.
    superseded_attempts: Vec<AttemptId>,
    new_usage_rows: Vec<entities::usage_span::Model>,
}

impl WriteBatch {
    /// Applies one write in memory, and returns the tasks as the write leaves them. A refused write changes nothing,
    /// and the rest of the batch goes on.
    pub fn apply(&mut self, write: &WriteOperation) -> Result<Vec<Task>> {
        let task = match write {
            WriteOperation::Submit(submission) => self.apply_submission(submission),
            WriteOperation::SubmitSweep(sweep) => return self.apply_sweep_submission(sweep).map(|()| Vec::new()),
            WriteOperation::CreateStagedJobs(page) => {
                self.apply_staged_page(page);
                return Ok(Vec::new());
            }
            &WriteOperation::ResolveDependency(ResolvedDependency { waiter, awaited, outcome }) => {
                let approval = self.approval_for_task(waiter)?;
                self.apply_change(waiter, TaskChange::ResolveDependency { dependency: awaited, outcome, approval })
            }
            WriteOperation::UserOperations(permits) => return self.apply_user_operations(permits),
            WriteOperation::Kill(permits) => return self.apply_kills(permits),
            WriteOperation::UserOperationsWherePossible(permits) => {
                return Ok(permits.iter().filter_map(|permit| self.apply_user_operation_if_possible(permit)).collect());
            }
            WriteOperation::ApplyChange { id, change } => {
                let replacement = self.change_to_await_approval(*id, change)?;
                self.apply_change(*id, replacement.unwrap_or_else(|| change.clone()))
            }
            WriteOperation::Preempt(preemption) => return self.apply_preemption(preemption).map(|()| Vec::new()),
            WriteOperation::ChangePort(permit) => {
                let PortChangeAccess(id, change) = permit.subject();
                let task = self.apply_change(*id, TaskChange::ChangePort(change.clone()))?;
                let audit_entry = match change {
                    PortChange::Add(port) => permit.audit_entry(format!("task {id}")).with_detail(port),
                    PortChange::Remove { name } => permit.audit_entry(format!("task {id}, endpoint {name}")),
                };
                let vc = self.loaded_task(*id)?.record.vc;
                self.record_audit_entry(audit_entry, vc);
                Ok(task)
            }
            WriteOperation::UpdateSpec(permit) => self.apply_spec_update(permit),
            WriteOperation::DeleteExpired(id) => self.delete_task(*id, "the server, after the retention period"),
            WriteOperation::TakeSweepTurn(id) => {
                let approval = self.approval_for_task(*id)?;
                self.apply_change(*id, TaskChange::TakeSweepTurn(approval))
            }
            WriteOperation::ApproveIfWithinQuota(id) => {
                let approval = self.approval_for_task(*id)?;
                match self.loaded_task(*id)?.record.task.automatic_approval(&approval) {
                    Some(change) => self.apply_change(*id, change),
                    None => return Ok(Vec::new()),
                }
            }
            WriteOperation::RecordAudit { audit_entry, refusal } => {
                let row = audit::next_audit_row(&mut self.installation_row, audit_entry, refusal.as_ref(), self.now);
                self.new_audit_rows.push(row);
                return Ok(Vec::new());
            }
        };
        Ok(vec![task?])
    }

    /// Returns the ids of the tasks that the applied writes have killed, with all their descendants, and of the tasks
    /// that they have deleted, with their sweeps. Staged jobs that refer to any of these ids must be created before
    /// this batch commits.
    pub fn killed_and_deleted_ids(&self) -> HashSet<uuid::Uuid> {
        let deleted_ids = self.deleted_tasks().flat_map(|record| [Some(record.id.0), record.sweep]).flatten();
        deleted_ids.chain(self.killed_ids.iter().map(|id| id.0)).collect()
    }

    /// Returns the tasks that the applied writes have deleted.
    fn deleted_tasks(&self) -> impl Iterator<Item = &TaskRecord> {
        self.tasks.values().filter(|entry| entry.save_action == SaveAction::Delete).map(|entry| &entry.record)
    }

    /// Returns a task of the batch. Fails if the task was not loaded, or if an earlier write has deleted it.
    fn loaded_task(&mut self, id: TaskId) -> Result<&mut BatchTask> {
        let entry = self.tasks.get_mut(&id).filter(|entry| entry.save_action != SaveAction::Delete);
        Ok(entry.ok_or_else(|| Error::task_not_found(id))?)
    }

    fn record_audit_entry(&mut self, audit_entry: AuditEntry, vc: VcId) {
        let audit_entry = audit_entry.in_vc(self.directory.vc_by_id(vc));
        self.new_audit_rows.push(audit::next_audit_row(&mut self.installation_row, &audit_entry, None, self.now));
    }

    /// Decides whether a user needs approval for `gpus` on top of the GPUs that already count towards the user's quota.
    fn approval_for_gpus(&self, account: &UserInVc, gpus: u64) -> Approval {
        let charged = self.user_quota_usage.get(account).map_or(0, |usage| usage.charged_gpus);
        let (vc_id, owner) = account;
        self.directory.vc_by_id(*vc_id).map_or(Approval::Given, |vc| vc.quota.decide_approval(owner, charged, gpus))
    }

    /// Decides whether the task needs approval, given the GPUs that already count towards its owner's quota.
    fn approval_for_task(&mut self, id: TaskId) -> Result<Approval> {
        let record = &self.loaded_task(id)?.record;
        let account = record.account();
        let gpus = record.quota_gpus;
        Ok(self.approval_for_gpus(&account, gpus))
    }

    /// Returns a change that makes the task wait for approval, if `change` would let the task bypass its owner's quota.
    /// The caller then applies the returned change in place of `change`.
    fn change_to_await_approval(&mut self, id: TaskId, change: &TaskChange) -> Result<Option<TaskChange>> {
        self.loaded_task(id)?;
        let record = &self.tasks[&id].record;
        let decide_approval = || self.approval_for_gpus(&record.account(), record.quota_gpus);
        Ok(record.task.change_to_await_approval(change, decide_approval))
    }

    /// Keeps a user's usage current when a task's `TaskRecord::charged_gpus` goes from `before` to `after`. `None`
    /// means that the task does not exist yet or has ended.
    fn update_user_quota_usage(&mut self, account: &UserInVc, before: Option<u64>, after: Option<u64>) {
        if let Some(UserQuotaUsage { active_tasks, charged_gpus }) = self.user_quota_usage.get_mut(account) {
            *active_tasks = (*active_tasks + u64::from(after.is_some())).saturating_sub(before.is_some().into());
            *charged_gpus = (*charged_gpus + after.unwrap_or(0)).saturating_sub(before.unwrap_or(0));
        }
    }

    /// Kills the tasks of `permits`, and returns the tasks that had not ended before.
    fn apply_kills(&mut self, permits: &[Permit<TaskOperationAccess>]) -> Result<Vec<Task>> {
        let is_active = |id: &TaskId| self.loaded_task(*id).is_ok_and(|entry| !entry.record.task.state().has_ended());
        let active_ids: HashSet<_> = permits.iter().map(|permit| permit.subject().task).filter(is_active).collect();
        self.apply_user_operations(permits)?;
        active_ids.into_iter().map(|id| Ok(self.loaded_task(id)?.record.task.clone())).collect()
    }

    fn apply_user_operations(&mut self, permits: &[Permit<TaskOperationAccess>]) -> Result<Vec<Task>> {
        // A missing task must refuse the write before any other task has changed.
        for permit in permits {
            self.loaded_task(permit.subject().task)?;
        }
        permits.iter().map(|permit| self.apply_user_operation(permit)).collect()
    }

    /// Applies a user's operation, unless its task is missing or is in a state that does not allow the operation.
    /// Those are the only reasons for which `apply_user_operation` fails.
    fn apply_user_operation_if_possible(&mut self, permit: &Permit<TaskOperationAccess>) -> Option<Task> {
        let &TaskOperationAccess { task: id, operation } = permit.subject();
        let state = self.loaded_task(id).ok()?.record.task.state();
        if operation.may_apply_in_state(state) { self.apply_user_operation(permit).ok() } else { None }
    }

    /// Applies one user's operation to its task, and adds the audit record. A kill also kills the task's descendants.
    fn apply_user_operation(&mut self, permit: &Permit<TaskOperationAccess>) -> Result<Task> {
        let &TaskOperationAccess { task: id, operation } = permit.subject();
        let by = permit.user();
        let vc = self.loaded_task(id)?.record.vc;

        if matches!(operation, TaskOperation::Kill) {
            self.killed_ids.push(id);
            for descendant in self.task_tree.descendants(id) {
                self.killed_ids.push(descendant);
                // A descendant that was not loaded has ended already.
                let _ = self.apply_change(descendant, TaskChange::Kill { by: format!("{by}, with task {id}") });
            }
        }
        let task = match operation.to_change(by, self.approval_for_task(id)?) {
            Some(change) => self.apply_change(id, change)?,
            None => self.delete_task(id, by)?,
        };
        self.record_audit_entry(permit.audit_entry(operation.audit_target(id)), vc);
        Ok(task)
    }

    /// Applies a user's update to a task's spec, and adds the audit record.
    fn apply_spec_update(&mut self, permit: &Permit<UpdateAccess>) -> Result<Task> {
        let UpdateAccess(id, update) = permit.subject();
        let record = &self.loaded_task(*id)?.record;
        let vc = record.vc;
        let version_before = record.task.version;

        let change = TaskChange::UpdateSpec { update: update.clone().into(), by: permit.user().to_owned() };
        let task = self.apply_change(*id, change)?;
        if task.version != version_before {
            self.spec_updates.entry(*id).or_default().push(update.clone());
        }
        self.record_audit_entry(permit.audit_entry(format!("task {id}, {}", update.describe())), vc);
        Ok(task)
    }

    /// Marks a task for deletion, and adds the event which says that `by` deleted it.
    fn delete_task(&mut self, id: TaskId, by: &str) -> Result<Task> {
        let now = self.now;
        let entry = self.loaded_task(id)?;
        let event = lifecycle::delete(&entry.record.task, by, now)?;
        let task = entry.record.task.clone();
        entry.save_action = SaveAction::Delete;
        self.event_buffer.append_events(&self.tasks[&id].record, vec![event]);
        Ok(task)
    }

    /// Assigns nodes to the preemptor and interrupts its victims. The victims are left alone if the preemptor needs
    /// approval first, or no longer waits.
    fn apply_preemption(&mut self, Preemption { preemptor, assignment, victims }: &Preemption) -> Result<()> {
        let change = TaskChange::AwaitPreemption { assignment: assignment.clone(), victim_count: victims.len() };
        if let Some(replacement) = self.change_to_await_approval(*preemptor, &change)? {
            return self.apply_change(*preemptor, replacement).map(drop);
        }

        let is_still_waiting = self.apply_change(*preemptor, change)?.assignment.is_some();
        if is_still_waiting {
            for PreemptionVictim { task, attempt, cause } in victims {
                // A victim that no longer exists has freed its resources too.
                let _ = self.apply_change(*task, TaskChange::Interrupt { attempt: *attempt, cause: cause.clone() });
            }
        }
        Ok(())
    }

    /// Runs `change` through the task's state machine, and collects all that follows from it: events, attempt rows, GPU
    /// usage, the owner's quota usage, and any change to the TensorBoard task that was created with the job.
    fn apply_change(&mut self, id: TaskId, change: TaskChange) -> Result<Task> {
        let retry_policy = self.retry_policy;
        let now = self.now;
        let entry = self.loaded_task(id)?;
        let before = entry.record.task.clone();
        let charged_before = entry.record.charged_gpus();

        let task = &mut entry.record.task;
        let events = lifecycle::apply(task, change, retry_policy, now)?;
        if *task == before {
            return Ok(before);
        }
        task.version += 1;
        entry.save_action = SaveAction::Status;

        // A new attempt's launch details (its replicas' definitions and placement rules) go into the `intent` column of
        // the attempt's row, and not into the status that every change rewrites.
        let new_attempt = task.attempts.last_mut().filter(|attempt| attempt.number > before.attempt_number());
        let admitted_row = new_attempt.map(|attempt| {
            let intent = attempt.encode_to_vec();
            attempt.replicas.iter_mut().for_each(|replica| replica.swap_launch_details(&mut Replica::default()));
            attempt::Model { task_id: id.0, number: attempt.number, outcome: None, intent }
        });
        let task = task.clone();
        entry.has_new_attempt |= admitted_row.is_some();
        let vc = entry.record.vc;
        let account = entry.record.account();
        let charged_after = entry.record.charged_gpus();

        if let Some(row) = admitted_row {
            self.record_admitted_attempt(row, before.attempts.last());
        }
        if before.state().is_live() && !task.state().is_live() {
            self.record_ended_attempt(id, &task, vc);
        }
        if task.state().has_ended() && !before.state().has_ended() {
            self.ended_tasks.insert(id, task.state());
        }
        self.update_user_quota_usage(&account, charged_before, charged_after);
        self.event_buffer.append_events(&self.tasks[&id].record, events);

        if let Some((tensorboard_id, change)) = task.change_for_own_tensorboard(&before) {
            // The TensorBoard may have been deleted.
            let _ = self.apply_change(tensorboard_id, change);
        }
        Ok(task)
    }

    /// Adds the row of a new attempt, and marks the `previous` attempt for deletion if the new attempt makes it
    /// redundant.
    fn record_admitted_attempt(&mut self, row: attempt::Model, previous: Option<&Attempt>) {
        if let Some(previous) = previous.filter(|previous| previous.is_superseded_by_next_attempt()) {
            self.superseded_attempts.push(AttemptId { task: TaskId(row.task_id), number: previous.number });
        }
        self.admitted_attempts.push(row);
    }

    /// Records the outcome and the GPU time of the task's latest attempt. Call this method before the change's events
    /// are appended, because the GPU usage row takes the number of the first of those events as its key.
    fn record_ended_attempt(&mut self, id: TaskId, task: &Task, vc: VcId) {
        let Some(attempt) = task.attempts.last() else { return };
        let seq = self.event_buffer.last_seq + 1;
        self.new_usage_rows.extend(gpu_usage::usage_row(seq, task, vc, task.is_preemptible(), self.now));
        self.ended_attempts.push(RowUpdate {
            expected: attempt::ActiveModel { task_id: Set(id.0), number: Set(attempt.number), ..Default::default() },
            changes: attempt::ActiveModel { outcome: Set(Some(attempt.encode_to_vec())), ..Default::default() },
        });
    }
}
