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
    scheduler::UserInVc,
    store::{
        db::{
            entities::{staged_page, task},
            padded_list::in_padded_list,
            row_source::RowSource,
            writer_connection::WriterTransaction,
        },
        directory_cache::DirectoryCache,
        rows::{
            code_uploads,
            dependencies::existing_tasks_and_sweeps,
            quota_usage::load_user_quota_usage,
            task_record::{TaskRecord, TaskRecordRow},
            task_status::ReplicaStorage,
        },
        writer::{prepared_task::SubmissionPrerequisites, task_tree::TaskTree},
    },
};

impl WriteBatch {
    /// Takes the store's write lock, and loads the tasks, uploads and quota usage that `writes` depend on.
    pub async fn load(
        transaction: &WriterTransaction<'_>,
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
            existing_awaited_ids: HashSet::new(),
            latest_continuations: HashMap::new(),
            spec_updates: HashMap::new(),
            is_repeated_sweep_write: false,
            sweep_write: None,
            new_task_rows: Vec::new(),
            new_label_rows: Vec::new(),
            new_dependency_rows: Vec::new(),
            ended_tasks: HashMap::new(),
            has_resolved_dependencies: false,
            task_tree: TaskTree::default(),
            killed_ids: Vec::new(),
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
        let mut submitters = HashSet::new();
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
                    batch.is_repeated_sweep_write = sweep.is_repeated_request(transaction).await?;
                }
                WriteOperation::CreateStagedJobs(page) => {
                    submitters.insert(&page.account);
                    let key = staged_page::Entity::find_by_id(page.first_seq).select_only();
                    let found = transaction.values::<i64>(key.column(staged_page::Column::FirstSeq)).await?;
                    batch.is_repeated_sweep_write = found.is_empty();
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
        let awaited_ids = submissions.iter().flat_map(|submission| &submission.awaited_ids).map(|id| id.0);
        let awaited_ids = Vec::from_iter(awaited_ids);
        batch.existing_awaited_ids = existing_tasks_and_sweeps(transaction, &awaited_ids).await?;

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

        submitters.extend(submissions.iter().map(|submission| &submission.account));
        batch.load_quota_usage(transaction, submitters, &ids_to_approve).await?;
        Ok(batch)
    }

    /// Finds the newest job that has continued the folder with this key, and returns the job's id.
    async fn load_latest_continuation(
        &mut self,
        transaction: &WriterTransaction<'_>,
        folder_key: Uuid,
    ) -> Result<Option<Uuid>> {
        use task::Column::{ContinuedFolder, Id, Seq};
        let continuations = task::Entity::find().select_only().column(Id).filter(ContinuedFolder.eq(folder_key));
        let latest = transaction.values(continuations.order_by_desc(Seq).limit(1)).await?.pop();
        self.latest_continuations.extend(latest.map(|id| (folder_key, TaskId(id))));
        Ok(latest)
    }

    /// Looks up each code upload that the new tasks name, and adds it to `existing_uploads` if it exists.
    async fn load_uploads(
        &mut self,
        transaction: &WriterTransaction<'_>,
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
        transaction: &WriterTransaction<'_>,
        submitters: HashSet<&UserInVc>,
        ids_to_approve: &[Uuid],
    ) -> Result<()> {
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
    async fn load_repeated_requests(
        &mut self,
        transaction: &WriterTransaction<'_>,
        request_keys: &[Uuid],
    ) -> Result<()> {
        use task::Column::{Id, RequestDigest, RequestKey};
        if !request_keys.is_empty() {
            let query = task::Entity::find().select_only().columns([RequestKey, Id, RequestDigest]);
            let query = query.filter(in_padded_list(RequestKey, request_keys));
            let rows = transaction.rows(query, |row| Ok((row.column()?, row.column()?, row.column()?))).await?;
            for (request_key, id, digest) in rows {
                self.tasks_by_request_key.insert(request_key, (TaskId(id), digest));
            }
        }
        Ok(())
    }

    async fn load_tasks(&mut self, transaction: &WriterTransaction<'_>, ids: &[Uuid]) -> Result<()> {
        for ids in ids.chunks(8192) {
            for row in TaskRecordRow::load(transaction, in_padded_list(task::Column::Id, ids)).await? {
                self.add_loaded_row(row);
            }
        }
        Ok(())
    }

    /// Adds a task to the batch unless it is there already. If the row is damaged, the batch marks the task as failed.
    fn add_loaded_row(&mut self, row: TaskRecordRow) {
        let id = TaskId(row.id);
        if self.tasks.contains_key(&id) {
            return;
        }
        let stored_version = row.version;
        let has_replica_rows = row.replica_storage() == ReplicaStorage::InRows;
        let record = TaskRecord::from(row);
        let attempt_in_rows = record.task.attempts.last().filter(|_| has_replica_rows);
        let mut entry = Box::new(BatchTask {
            stored_version,
            stored_replicas: attempt_in_rows.map(|attempt| attempt.replicas.clone()).unwrap_or_default(),
            has_new_attempt: false,
            record,
            save_action: SaveAction::Nothing,
        });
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
