//! New tasks.

use jiff::Timestamp;

use super::{Batch, Entry, Journal, Save};
use crate::{
    domain::{
        Error, Result,
        lifecycle::{self, Approval},
        submit::{NewTask, check_parent},
        vc::Vc,
    },
    proto::Task,
    scheduler::Account,
    store::{
        Submission,
        draft::{Needs, Outline},
        entities::task,
        record::Record,
        rows,
    },
};

/// Gives a task its first state and events. Its row has no request id yet.
pub fn begin(
    outline: Outline,
    account: &Account,
    approval: Option<Approval>,
    journal: &mut Journal,
    now: Timestamp,
) -> (Record, task::Model) {
    let (quota_gpus, Outline { id, task, gpus }) = (outline.charge(), outline);
    let (seq, sweep, task) = (journal.last + 1, task.sweep_id.parse().ok(), Task { version: 1, ..task });
    let mut record = Record { id, task, seq, sweep, vc: account.0, quota_gpus, newly_damaged: false };
    let events = lifecycle::submit(&mut record.task, approval, now);
    journal.add(&record, events);
    let row = rows::new_task(&mut record, gpus, now);
    (record, row)
}

impl Batch {
    pub(super) fn submit(&mut self, submission: &Submission) -> Result<Task> {
        let (permit, new, account) = (&submission.permit, submission.permit.subject(), &submission.needs.account);
        let earlier = submission.request.and_then(|request| self.by_request.get(&request).cloned());
        if let Some((entry, digest)) = earlier.and_then(|(id, digest)| Some((self.entry(id).ok()?, digest))) {
            // In another virtual cluster, its owner may have lost the right to see it.
            let same = digest == submission.digest && entry.record.vc == new.demand.vc;
            return if same { Ok(entry.record.task.clone()) } else { Err(submission.conflict()) };
        }

        self.check_new(&submission.needs)?;
        self.awaited.extend(&submission.needs.awaited);
        let task = self.create(new, account, Some(submission)).clone();
        if let Some(own) = &new.tensorboard {
            self.create(own, account, None);
        }
        self.record(permit.deed(format!("task {}", new.id)), account.0);
        self.by_request.extend(submission.request.map(|request| (request, (new.id, submission.digest.clone()))));
        Ok(task)
    }

    pub(super) fn vc_of(&self, needs: &Needs) -> Result<&Vc> {
        self.directory.vc_by_id(needs.account.0).ok_or_else(|| Error::missing("virtual cluster", &needs.vc_name))
    }

    /// All that could refuse new tasks.
    pub(super) fn check_new(&mut self, needs: &Needs) -> Result<()> {
        let (vc, owner) = (self.vc_of(needs)?, &needs.account.1);
        let active = self.tallies.get(&needs.account).map_or(0, |tally| tally.active_tasks);
        vc.check_active_tasks(owner, active, needs.tasks)?;
        needs.parents.iter().try_for_each(|parent| check_parent(&self.entry(*parent)?.record.task))?;
        match needs.codes.iter().find(|code| !self.uploads.contains(&(owner.clone(), (*code).clone()))) {
            Some(code) => {
                Err(Error::refused(format!("{owner} has uploaded no code {code}, or it has expired; upload it again")))
            }
            None => Ok(()),
        }
    }

    /// A job's own TensorBoard has no `submission`.
    fn create(&mut self, new: &NewTask, account: &Account, submission: Option<&Submission>) -> &Task {
        let outline = Outline::of(&account.1, new);
        let approval = submission.map(|_| self.approval(account, outline.charge()));
        let (record, row) = begin(outline, account, approval, &mut self.journal, self.now);
        self.count(account, None, record.charge());
        new.parent.into_iter().for_each(|parent| self.family.add(parent, new.id));
        let (request_key, request_digest) =
            submission.map(|submission| (submission.request, submission.digest.clone())).unwrap_or_default();
        self.created.push(task::Model { request_key, request_digest, ..row });
        self.labels.extend(rows::labels(&record));
        self.waits.extend(rows::waits(&record));
        let entry = Entry { stored_version: record.task.version, record, save: Save::Nothing };
        &self.entries.entry(new.id).insert_entry(Box::new(entry)).into_mut().record.task
    }
}
