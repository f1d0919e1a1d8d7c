//! Checks a submission against its owner's limits, and creates its tasks in the batch.
//!
//! A job may ask for a TensorBoard. That TensorBoard is a second task, which is created with the job and is called the
//! job's own TensorBoard.

use super::{BatchTask, SaveAction, WriteBatch};
use crate::{
    domain::{
        Error, Result,
        lifecycle::Approval,
        submit::{check_parent_not_killed, launch_checks::check_code_uploaded},
        tenancy::vc::Vc,
    },
    proto::Task,
    scheduler::UserInVc,
    store::{
        rows::new_task::NewTaskRows,
        writer::{
            prepared_task::{PreparedTask, SubmissionPrerequisites},
            submission::TaskSubmission,
        },
    },
};

impl WriteBatch {
    /// Adds a new task's rows to the batch, and counts the task towards its owner's limits. The task's row becomes the
    /// last of `new_task_rows`.
    pub(super) fn add_new_task_rows(&mut self, rows: NewTaskRows, account: &UserInVc) {
        self.update_user_quota_usage(account, None, rows.task.charged_gpus.map(i64::unsigned_abs));
        self.event_buffer.append_rows(rows.events);
        self.new_task_rows.push(rows.task);
        self.new_label_rows.extend(rows.labels);
        self.new_dependency_rows.extend(rows.dependencies);
    }

    /// Creates the submitted task and its own TensorBoard, if any. A repeated request returns the task that the first
    /// request created.
    pub(super) fn apply_submission(&mut self, submission: &TaskSubmission) -> Result<Task> {
        let permit = &submission.permit;
        let new_task = permit.subject();
        let account = &submission.prerequisites.account;

        let earlier = submission.request_key.and_then(|key| self.tasks_by_request_key.get(&key).cloned());
        if let Some((id, digest)) = earlier
            && let Ok(entry) = self.loaded_task(id)
        {
            // If the earlier task is in another virtual cluster, the caller may have lost the right to see that task,
            // so the request does not count as a repeat.
            let is_same_request = digest == submission.request_digest && entry.record.vc == new_task.demand.vc;
            return if is_same_request { Ok(entry.record.task.clone()) } else { Err(submission.request_id_conflict()) };
        }

        self.check_prerequisites(&submission.prerequisites)?;
        if let Some(continuation) = &new_task.continuation {
            if let Some(latest) =
                self.latest_continuations.get(&continuation.folder_key).and_then(|id| self.tasks.get(id))
            {
                continuation.check_follows(&latest.record.task)?;
            }
            self.latest_continuations.insert(continuation.folder_key, new_task.id);
        }

        let approval = self.approval_for_gpus(account, submission.task.quota_gpus());
        let task = self.create_task(&submission.task, account, Some(approval)).clone();
        if let Some(row) = self.new_task_rows.last_mut() {
            row.request_key = submission.request_key;
            row.request_digest.clone_from(&submission.request_digest);
            row.continued_folder = new_task.continuation.as_ref().map(|continuation| continuation.folder_key);
        }
        if let Some(tensorboard) = &submission.own_tensorboard {
            self.create_task(tensorboard, account, None);
        }
        self.record_audit_entry(permit.audit_entry(format!("task {}", new_task.id)), account.0);
        if let Some(key) = submission.request_key {
            self.tasks_by_request_key.insert(key, (new_task.id, submission.request_digest.clone()));
        }
        Ok(task)
    }

    /// Returns the virtual cluster of the new tasks. Fails if it has been deleted since the request was authorized.
    fn submission_vc(&self, prerequisites: &SubmissionPrerequisites) -> Result<&Vc> {
        self.directory.vc_by_id(prerequisites.account.0).ok_or_else(|| Error::vc_not_found(&prerequisites.vc_name))
    }

    /// Checks that new tasks may be created: their virtual cluster exists, their owner stays within the limit on active
    /// tasks, their parents have not been killed, what they wait for still exists, and their code has been uploaded.
    pub(super) fn check_prerequisites(&mut self, prerequisites: &SubmissionPrerequisites) -> Result<()> {
        let vc = self.submission_vc(prerequisites)?;
        let (_, owner) = &prerequisites.account;
        let active = self.user_quota_usage.get(&prerequisites.account).map_or(0, |usage| usage.active_tasks);
        vc.check_active_tasks(owner, active, prerequisites.task_count)?;

        for parent in &prerequisites.parents {
            check_parent_not_killed(&self.loaded_task(*parent)?.record.task)?;
        }

        if let Some(deleted) = prerequisites.awaited_ids.iter().find(|id| !self.existing_awaited_ids.contains(&id.0)) {
            return Err(Error::NotFound(format!(
                "there is no job or sweep {deleted} to wait for; it was just deleted"
            )));
        }

        let is_uploaded = |code: &str| self.existing_uploads.contains(&(owner.clone(), code.to_owned()));
        check_code_uploaded(owner, &prerequisites.code_ids, is_uploaded)
    }

    /// Adds a new task to the batch, where later writes of the batch can find it.
    fn create_task(&mut self, prepared: &PreparedTask, account: &UserInVc, approval: Option<Approval>) -> &Task {
        let (record, rows) = prepared.clone().into_rows(account.0, approval, self.event_buffer.last_seq + 1, self.now);
        self.add_new_task_rows(rows, account);
        if let Ok(parent) = record.task.parent_id.parse() {
            self.task_tree.add_child(parent, record.id);
        }
        let entry = BatchTask {
            stored_version: record.task.version,
            record,
            stored_replicas: Vec::new(),
            has_new_attempt: false,
            save_action: SaveAction::Nothing,
        };
        &self.tasks.entry(prepared.id).insert_entry(Box::new(entry)).into_mut().record.task
    }
}
