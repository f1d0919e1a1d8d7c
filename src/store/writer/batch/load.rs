//! Reading all that a batch's writes will need.

use std::collections::HashSet;

use jiff::Timestamp;
use sea_orm::{EntityTrait, QueryFilter, QuerySelect};
use uuid::Uuid;

use super::{BatchTask, EventBuffer, SaveAction, WriteBatch, WriteOperation};
use crate::{
    domain::{
        Result,
        base::id::TaskId,
        lifecycle,
        lifecycle::RetryPolicy,
        tenancy::access::{Permit, TaskOperation, TaskOperationAccess},
    },
    store::{
        artifacts::code,
        db::{entities::task, padded_list::in_padded_list, pool::Transaction},
        tasks::record::TaskRecordRow,
        tenancy::{directory::DirectoryCache, quota_usage::load_user_quota_usage},
        writer::task_tree::TaskTree,
    },
};

impl WriteBatch {
    pub async fn load(
        transaction: &Transaction,
        mirror: &DirectoryCache,
        rules: RetryPolicy,
        writes: &[WriteOperation],
    ) -> Result<Self> {
        let (head, directory) = mirror.take_write_lock(transaction).await?;
        let (entries, by_request, tallies, family) = Default::default();
        let (created, labels, awaited, records, admitted, released, spans) = Default::default();
        let (uploads, repeats_sweep, sweep, waits, ended, settles_waits) = Default::default();
        let now = Timestamp::now();
        let mut batch = Self {
            event_buffer: EventBuffer { last_seq: head.last_event, events: Vec::new() },
            installation_row: head,
            directory,
            retry_rules: rules,
            now,
            tasks: entries,
            tasks_by_request_key: by_request,
            user_quota_usage: tallies,
            existing_uploads: uploads,
            is_repeated_sweep: repeats_sweep,
            new_sweep: sweep,
            new_task_rows: created,
            new_label_rows: labels,
            new_dependency_rows: waits,
            awaited_ids: awaited,
            ended_tasks: ended,
            has_resolved_dependencies: settles_waits,
            task_tree: family,
            new_audit_rows: records,
            admitted_attempts: admitted,
            ended_attempts: released,
            superseded_attempts: Vec::new(),
            new_gpu_usage_rows: spans,
        };

        let (mut ids, mut requests) = (Vec::new(), Vec::new());
        let (mut accounts, mut to_approve, mut to_kill) = (Vec::new(), Vec::new(), Vec::new());
        let mut new = Vec::new();
        for write in writes {
            match write {
                WriteOperation::Submit(submission) => {
                    requests.extend(submission.request_key);
                    new.push(&submission.prerequisites);
                }
                WriteOperation::SubmitSweep(sweep) => {
                    new.push(&sweep.prerequisites);
                    batch.is_repeated_sweep = sweep.is_repeated_request(transaction).await?;
                }
                WriteOperation::ResolveDependency(told) => to_approve.push(told.waiter.0),
                WriteOperation::UserOperations(orders) | WriteOperation::Kill(orders) => {
                    for TaskOperationAccess { task, operation: command } in orders.iter().map(Permit::subject) {
                        if *command == TaskOperation::Resume { &mut to_approve } else { &mut ids }.push(task.0);
                        to_kill.extend((*command == TaskOperation::Kill).then_some(task.0));
                    }
                }
                WriteOperation::ApplyChange { id, .. } | WriteOperation::DeleteExpired(id) => ids.push(id.0),
                WriteOperation::Preempt(it) => {
                    ids.extend(it.victims.iter().map(|victim| victim.task.0).chain([it.preemptor.0]))
                }
                WriteOperation::AddPort(permit) => ids.push(permit.subject().0.0),
                WriteOperation::ApproveIfWithinQuota(id) | WriteOperation::TakeSweepTurn(id) => to_approve.push(id.0),
                WriteOperation::RecordAudit { .. } => {}
            }
        }
        ids.extend(&to_approve);
        ids.extend(HashSet::<_>::from_iter(new.iter().flat_map(|new| &new.parents).map(|parent| parent.0)));
        accounts.extend(HashSet::<_>::from_iter(new.iter().map(|new| &new.account)).into_iter().cloned());
        let codes = new.iter().flat_map(|new| new.code_ids.iter().map(|code| (new.account.1.clone(), code.clone())));
        for (owner, code) in HashSet::<_>::from_iter(codes) {
            batch
                .existing_uploads
                .extend(code::find_complete_upload(transaction, &owner, &code).await?.map(|_| (owner, code)));
        }
        let (family, descendants) = TaskTree::load_descendants(transaction, &to_kill).await?;
        batch.task_tree = family;
        ids.extend(descendants);
        batch.load_repeated_requests(transaction, &requests).await?;
        ids.extend(batch.tasks_by_request_key.values().map(|(id, _)| id.0));
        batch.load_tasks(transaction, &ids).await?;
        let leading =
            batch.tasks.values().map(|entry| &entry.record.task).filter(|task| task.may_affect_own_tensorboard());
        let following: Vec<_> = leading.filter_map(|job| job.tensorboard_id.parse().ok()).collect();
        batch.load_tasks(transaction, &following).await?;
        accounts.extend(to_approve.iter().filter_map(|id| Some(batch.tasks.get(&TaskId(*id))?.record.account())));
        // Such a task may be about to count towards its owner's quota again.
        let uncounted = batch.tasks.values().filter(|entry| entry.record.task.exceeds_capacity());
        accounts.extend(uncounted.map(|entry| entry.record.account()));
        for account in accounts {
            if let Some(vc) =
                batch.directory.vc_by_id(account.0).filter(|_| !batch.user_quota_usage.contains_key(&account))
            {
                let counted = load_user_quota_usage(transaction, vc, &account.1).await?;
                batch.user_quota_usage.insert(account, counted);
            }
        }
        Ok(batch)
    }

    async fn load_repeated_requests(&mut self, transaction: &Transaction, requests: &[Uuid]) -> Result<()> {
        use task::Column::{Id, RequestDigest, RequestKey};
        if !requests.is_empty() {
            let query = task::Entity::find().select_only().columns([RequestKey, Id, RequestDigest]);
            for (request, id, digest) in
                query.filter(in_padded_list(RequestKey, requests)).into_tuple().all(transaction).await?
            {
                self.tasks_by_request_key.insert(request, (TaskId(id), digest));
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

    fn add_loaded_row(&mut self, row: TaskRecordRow) {
        let id = TaskId(row.id);
        if self.tasks.contains_key(&id) {
            return;
        }
        let mut entry =
            Box::new(BatchTask { stored_version: row.version, record: row.into(), save_action: SaveAction::Nothing });
        if entry.record.is_newly_damaged {
            tracing::error!(task = %id, "the stored task is damaged, so it has failed");
            entry.save_action = SaveAction::StateOnly;
            entry.record.task.version += 1;
            self.ended_tasks.insert(id, entry.record.task.state());
            self.event_buffer.append_events(&entry.record, vec![lifecycle::state_event(&entry.record.task, self.now)]);
        }
        self.tasks.insert(id, entry);
    }
}
