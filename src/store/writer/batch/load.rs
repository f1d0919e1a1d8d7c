//! Reads everything that a batch's writes will need, so that they can then be applied with no I/O.

use std::collections::{HashMap, HashSet};

use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect};
use uuid::Uuid;

use super::{BatchTask, EventBuffer, SaveAction, WriteBatch, WriteOperation};
use crate::{
    clock,
    domain::{
        Result,
        base::id::TaskId,
        lifecycle,
        lifecycle::RetryPolicy,
        tenancy::access::{Permit, PortChangeAccess, TaskOperation, TaskOperationAccess, UpdateAccess},
    },
    store::{
        db::{entities::task, padded_list::in_padded_list, pool::Transaction},
        directory_cache::DirectoryCache,
        rows::{code_uploads, quota_usage::load_user_quota_usage, task_record::TaskRecordRow},
        writer::{prepared_task::SubmissionPrerequisites, task_tree::TaskTree},
    },
};

impl WriteBatch {
    /// Takes the store's write lock, and loads the tasks, uploads and quota usage that `writes` depend on.
    pub async fn load(
        transaction: &Transaction,
        directory_cache: &DirectoryCache,
        retry_policy: RetryPolicy,
        writes: &[WriteOperation],
    ) -> Result<Self> {
        let (installation_row, directory) = directory_cache.take_write_lock(transaction).await?;
        let mut batch = Self {
            event_buffer: EventBuffer { last_seq: installation_row.last_event, events: Vec::new() },
            installation_row,
            directory,
            retry_policy,
            now: clock::now(),
            tasks: HashMap::new(),
            tasks_by_request_key: HashMap::new(),
            user_quota_usage: HashMap::new(),
            existing_uploads: HashSet::new(),
            latest_continuations: HashMap::new(),
            spec_updates: HashMap::new(),
            is_repeated_sweep: false,
            new_sweep: None,
            new_task_rows: Vec::new(),
            new_label_rows: Vec::new(),
            new_dependency_rows: Vec::new(),
            awaited_ids: HashSet::new(),
            ended_tasks: HashMap::new(),
            has_resolved_dependencies: false,
            task_tree: TaskTree::default(),
            new_audit_rows: Vec::new(),
            admitted_attempts: Vec::new(),
            ended_attempts: Vec::new(),
            superseded_attempts: Vec::new(),
            new_usage_rows: Vec::new(),
        };

        let mut task_ids = Vec::new();
        let mut request_keys = Vec::new();
        let mut ids_to_approve = Vec::new();
        let mut ids_to_kill = Vec::new();
        let mut submissions = Vec::new();
        for write in writes {
            match write {
                WriteOperation::Submit(submission) => {
                    request_keys.extend(submission.request_key);
                    submissions.push(&submission.prerequisites);
                    if let Some(continuation) = &submission.permit.subject().continuation {
                        task_ids.extend(batch.load_latest_continuation(transaction, continuation.folder_key).await?);
                    }
                }
                WriteOperation::SubmitSweep(sweep) => {
                    submissions.push(&sweep.prerequisites);
                    batch.is_repeated_sweep = sweep.is_repeated_request(transaction).await?;
                }
                WriteOperation::ResolveDependency(resolved) => ids_to_approve.push(resolved.waiter.0),
                WriteOperation::UserOperations(permits)
                | WriteOperation::Kill(permits)
                | WriteOperation::UserOperationsWherePossible(permits) => {
                    for TaskOperationAccess { task, operation } in permits.iter().map(Permit::subject) {
                        if *operation == TaskOperation::Resume {
                            ids_to_approve.push(task.0);
                        } else {
                            task_ids.push(task.0);
                        }
                        if *operation == TaskOperation::Kill {
                            ids_to_kill.push(task.0);
                        }
                    }
                }
                WriteOperation::ApplyChange { id, .. } | WriteOperation::DeleteExpired(id) => task_ids.push(id.0),
                WriteOperation::Preempt(preemption) => {
                    task_ids.extend(preemption.victims.iter().map(|victim| victim.task.0));
                    task_ids.push(preemption.preemptor.0);
                }
                WriteOperation::ChangePort(permit) => {
                    let PortChangeAccess(id, _) = permit.subject();
                    task_ids.push(id.0);
                }
                WriteOperation::UpdateSpec(permit) => {
                    let UpdateAccess(id, _) = permit.subject();
                    task_ids.push(id.0);
                }
                WriteOperation::ApproveIfWithinQuota(id) | WriteOperation::TakeSweepTurn(id) => {
                    ids_to_approve.push(id.0)
                }
                WriteOperation::RecordAudit { .. } => {}
            }
        }
        task_ids.extend(&ids_to_approve);
        let parents: HashSet<_> = submissions.iter().flat_map(|submission| &submission.parents).collect();
        task_ids.extend(parents.into_iter().map(|parent| parent.0));

        batch.load_uploads(transaction, &submissions).await?;

        let (task_tree, active_descendants) = TaskTree::load_descendants(transaction, &ids_to_kill).await?;
        batch.task_tree = task_tree;
        task_ids.extend(active_descendants);

        batch.load_repeated_requests(transaction, &request_keys).await?;
        task_ids.extend(batch.tasks_by_request_key.values().map(|(id, _)| id.0));

        batch.load_tasks(transaction, &task_ids).await?;

        // A change to a job may also change the TensorBoard task that was created with the job.
        let jobs =
            batch.tasks.values().map(|entry| &entry.record.task).filter(|task| task.may_affect_own_tensorboard());
        let tensorboard_ids: Vec<_> = jobs.filter_map(|job| job.tensorboard_id.parse().ok()).collect();
        batch.load_tasks(transaction, &tensorboard_ids).await?;

        batch.load_quota_usage(transaction, &submissions, &ids_to_approve).await?;
        Ok(batch)
    }

    /// Finds the newest job that has continued the folder with this key, and returns the job's id.
    async fn load_latest_continuation(&mut self, transaction: &Transaction, folder_key: Uuid) -> Result<Option<Uuid>> {
        use task::Column::{ContinuedFolder, Id, Seq};
        let continuations = task::Entity::find().select_only().column(Id).filter(ContinuedFolder.eq(folder_key));
        let latest = continuations.order_by_desc(Seq).into_tuple().one(transaction).await?;
        self.latest_continuations.extend(latest.map(|id| (folder_key, TaskId(id))));
        Ok(latest)
    }

    /// Looks up each code upload that the new tasks name, and adds it to `existing_uploads` if it exists.
    async fn load_uploads(
        &mut self,
        transaction: &Transaction,
        submissions: &[&SubmissionPrerequisites],
    ) -> Result<()> {
        let mut uploads = HashSet::new();
        for SubmissionPrerequisites { account: (_, owner), code_ids, .. } in submissions {
            uploads.extend(code_ids.iter().map(|code_id| (owner.clone(), code_id.clone())));
        }
        for (owner, code_id) in uploads {
            if code_uploads::find_complete_upload(transaction, &owner, &code_id).await?.is_some() {
                self.existing_uploads.insert((owner, code_id));
            }
        }
        Ok(())
    }

    /// Loads the usage of every user whose limits the batch may have to check. The tasks must be loaded first.
    async fn load_quota_usage(
        &mut self,
        transaction: &Transaction,
        submissions: &[&SubmissionPrerequisites],
        ids_to_approve: &[Uuid],
    ) -> Result<()> {
        let submitters: HashSet<_> = submissions.iter().map(|submission| &submission.account).collect();
        let mut accounts: Vec<_> = submitters.into_iter().cloned().collect();
        accounts.extend(ids_to_approve.iter().filter_map(|id| Some(self.tasks.get(&TaskId(*id))?.record.account())));
        // A queued task that is too large for the cluster counts towards no quota. A write in this batch may make it
        // count again, and its owner's quota must then be checked.
        let uncounted = self.tasks.values().filter(|entry| entry.record.task.exceeds_capacity());
        accounts.extend(uncounted.map(|entry| entry.record.account()));

        for account in accounts {
            let (vc_id, owner) = &account;
            if let Some(vc) = self.directory.vc_by_id(*vc_id)
                && !self.user_quota_usage.contains_key(&account)
            {
                let usage = load_user_quota_usage(transaction, vc, owner).await?;
                self.user_quota_usage.insert(account, usage);
            }
        }
        Ok(())
    }

    /// Finds the tasks that earlier requests with the same keys have created. A request key is a hash of a user and a
    /// request id.
    async fn load_repeated_requests(&mut self, transaction: &Transaction, request_keys: &[Uuid]) -> Result<()> {
        use task::Column::{Id, RequestDigest, RequestKey};
        if !request_keys.is_empty() {
            let query = task::Entity::find().select_only().columns([RequestKey, Id, RequestDigest]);
            let rows = query.filter(in_padded_list(RequestKey, request_keys)).into_tuple().all(transaction).await?;
            for (request_key, id, digest) in rows {
                self.tasks_by_request_key.insert(request_key, (TaskId(id), digest));
            }
        }
        Ok(())
    }

    async fn load_tasks(&mut self, transaction: &Transaction, ids: &[Uuid]) -> Result<()> {
        for ids in ids.chunks(8192) {
            let query = task::Entity::find().filter(in_padded_list(task::Column::Id, ids));
            query.into_partial_model().all(transaction).await?.into_iter().for_each(|row| self.add_loaded_row(row));
        }
        Ok(())
    }

    /// Adds a task to the batch unless it is there already. If the row is damaged, the batch marks the task as failed.
    fn add_loaded_row(&mut self, row: TaskRecordRow) {
        let id = TaskId(row.id);
        if self.tasks.contains_key(&id) {
            return;
        }
        let mut entry =
            Box::new(BatchTask { stored_version: row.version, record: row.into(), save_action: SaveAction::Nothing });
        if entry.record.is_newly_damaged {
            tracing::error!(task = %id, "the stored task is damaged, so it is marked as failed");
            entry.save_action = SaveAction::StateOnly;
            entry.record.task.version += 1;
            self.ended_tasks.insert(id, entry.record.task.state());
            self.event_buffer.append_events(&entry.record, vec![lifecycle::state_event(&entry.record.task, self.now)]);
        }
        self.tasks.insert(id, entry);
    }
}
