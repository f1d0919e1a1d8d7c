//! New tasks.

use jiff::Timestamp;

use super::{BatchTask, EventBuffer, SaveAction, WriteBatch};
use crate::{
    domain::{
        Error, Result, lifecycle,
        lifecycle::Approval,
        submit::{NewTask, check_parent_not_killed},
        tenancy::vc::Vc,
    },
    proto::Task,
    scheduler::UserInVc,
    store::{
        TaskSubmission,
        db::entities::task,
        tasks::{record::TaskRecord, rows},
        writer::prepared_task::{PreparedTask, SubmissionPrerequisites},
    },
};

/// Gives a task its first state and events. Its row has no request id yet.
pub fn initialize_task(
    outline: PreparedTask,
    account: &UserInVc,
    approval: Option<Approval>,
    journal: &mut EventBuffer,
    now: Timestamp,
) -> (TaskRecord, task::Model) {
    let (quota_gpus, PreparedTask { id, task, gpus }) = (outline.quota_gpus(), outline);
    let (seq, sweep, task) = (journal.last_seq + 1, task.sweep_id.parse().ok(), Task { version: 1, ..task });
    let mut record = TaskRecord { id, task, seq, sweep, vc: account.0, quota_gpus, is_newly_damaged: false };
    let events = lifecycle::submit(&mut record.task, approval, now);
    journal.append_events(&record, events);
    let row = rows::new_task_row(&mut record, gpus, now);
    (record, row)
}

impl WriteBatch {
    pub(super) fn apply_submission(&mut self, submission: &TaskSubmission) -> Result<Task> {
        let (permit, new, account) =
            (&submission.permit, submission.permit.subject(), &submission.prerequisites.account);
        let earlier = submission.request_key.and_then(|request| self.tasks_by_request_key.get(&request).cloned());
        if let Some((entry, digest)) = earlier.and_then(|(id, digest)| Some((self.loaded_task(id).ok()?, digest))) {
            // In another virtual cluster, its owner may have lost the right to see it.
            let same = digest == submission.request_digest && entry.record.vc == new.demand.vc;
            return if same { Ok(entry.record.task.clone()) } else { Err(submission.request_id_conflict()) };
        }

        self.check_prerequisites(&submission.prerequisites)?;
        self.awaited_ids.extend(&submission.prerequisites.awaited_ids);
        let task = self.create_task(new, account, Some(submission)).clone();
        if let Some(own) = &new.tensorboard {
            self.create_task(own, account, None);
        }
        self.record_audit_entry(permit.audit_entry(format!("task {}", new.id)), account.0);
        self.tasks_by_request_key
            .extend(submission.request_key.map(|request| (request, (new.id, submission.request_digest.clone()))));
        Ok(task)
    }

    pub(super) fn submission_vc(&self, needs: &SubmissionPrerequisites) -> Result<&Vc> {
        self.directory.vc_by_id(needs.account.0).ok_or_else(|| Error::not_found("virtual cluster", &needs.vc_name))
    }

    /// All that could refuse new tasks.
    pub(super) fn check_prerequisites(&mut self, needs: &SubmissionPrerequisites) -> Result<()> {
        let (vc, owner) = (self.submission_vc(needs)?, &needs.account.1);
        let active = self.user_quota_usage.get(&needs.account).map_or(0, |tally| tally.active_tasks);
        vc.check_active_tasks(owner, active, needs.task_count)?;
        needs.parents.iter().try_for_each(|parent| check_parent_not_killed(&self.loaded_task(*parent)?.record.task))?;
        match needs.code_ids.iter().find(|code| !self.existing_uploads.contains(&(owner.clone(), (*code).clone()))) {
            Some(code) => {
                Err(Error::refused(format!("{owner} has uploaded no code {code}, or it has expired; upload it again")))
            }
            None => Ok(()),
        }
    }

    /// A job's own TensorBoard has no `submission`.
    fn create_task(&mut self, new: &NewTask, account: &UserInVc, submission: Option<&TaskSubmission>) -> &Task {
        let outline = PreparedTask::from_new_task(&account.1, new);
        let approval = submission.map(|_| self.approval_for_gpus(account, outline.quota_gpus()));
        let (record, row) = initialize_task(outline, account, approval, &mut self.event_buffer, self.now);
        self.update_user_quota_usage(account, None, record.charged_gpus());
        new.parent.into_iter().for_each(|parent| self.task_tree.add_child(parent, new.id));
        let (request_key, request_digest) = submission
            .map(|submission| (submission.request_key, submission.request_digest.clone()))
            .unwrap_or_default();
        self.new_task_rows.push(task::Model { request_key, request_digest, ..row });
        self.new_label_rows.extend(rows::label_rows(&record));
        self.new_dependency_rows.extend(rows::dependency_rows(&record));
        let entry = BatchTask { stored_version: record.task.version, record, save_action: SaveAction::Nothing };
        &self.tasks.entry(new.id).insert_entry(Box::new(entry)).into_mut().record.task
    }
}
