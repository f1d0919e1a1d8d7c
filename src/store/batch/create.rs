//! New tasks, alone or as a sweep.

use super::{Batch, Entry, Origin, Save};
use crate::{
    domain::{
        Error, Result,
        access::Permit,
        dependency::{self, Dependency},
        id::TaskId,
        lifecycle,
        submit::{NewTask, check_parent},
        vc::VcId,
    },
    proto::Task,
    store::{
        Submission, SweepSubmission,
        entities::{task, wait},
        record::Record,
        rows,
    },
};

impl Batch {
    pub(super) fn submit(&mut self, submission: &Submission) -> Result<Task> {
        let (permit, new) = (&submission.permit, submission.permit.subject());
        let request = submission.request_id.clone().map(|request| (permit.user().to_owned(), request));
        let earlier = request.as_ref().and_then(|request| self.by_request.get(request).copied());
        if let Some(entry) = earlier.and_then(|earlier| self.entry(earlier).ok()) {
            // In another virtual cluster, its owner may have lost the right to see it.
            let same = entry.request_digest == submission.digest && entry.record.vc == new.demand.vc;
            return if same { Ok(entry.record.task.clone()) } else { Err(submission.conflict()) };
        }

        let account = self.check_new(std::slice::from_ref(permit))?;
        let task = self.create(new, &account, Some(submission));
        if let Some(own) = &new.tensorboard {
            self.create(own, &account, None);
        }
        self.record(permit.deed(format!("task {}", new.id)), account.0);
        self.by_request.extend(request.map(|request| (request, new.id)));
        Ok(task)
    }

    pub(super) fn submit_sweep(&mut self, sweep: &SweepSubmission) -> Result<()> {
        // The caller finds an earlier one by its request id, and compares.
        if sweep.request().is_some_and(|request| self.sweep_requests.contains(&request)) {
            return Ok(());
        }
        let account = self.check_new(&sweep.jobs)?;
        sweep.jobs.iter().for_each(|job| drop(self.create(job.subject(), &account, None)));
        self.record(sweep.jobs[0].deed(format!("sweep {}, of {} jobs", sweep.id, sweep.jobs.len())), account.0);
        self.sweep_requests.extend(sweep.request());
        self.sweeps.push(sweep.row(self.now));
        Ok(())
    }

    /// All that could refuse tasks of one account, which is returned. There is at least one.
    fn check_new(&mut self, permits: &[Permit<NewTask>]) -> Result<(VcId, String)> {
        let (first, owner) = (permits[0].subject(), permits[0].user());
        let account = (first.demand.vc, owner.to_owned());
        let gone = || Error::missing("virtual cluster", first.spec.message().virtual_cluster());
        let vc = self.directory.vc_by_id(account.0).ok_or_else(gone)?;
        let active = self.tallies.get(&account).map_or(0, |tally| tally.active_tasks);
        vc.check_active_tasks(owner, active, permits.iter().flat_map(|permit| permit.subject().all()).count() as u64)?;
        for new in permits.iter().map(Permit::subject) {
            if let Some(parent) = new.parent {
                check_parent(&self.entry(parent)?.record.task)?;
            }
            if let Some(code) = new
                .spec
                .message()
                .code
                .as_ref()
                .filter(|code| !self.uploads.contains(&(owner.to_owned(), (*code).clone())))
            {
                return Err(Error::refused(format!(
                    "{owner} has uploaded no code {code}, or it has expired; upload it again"
                )));
            }
        }
        Ok(account)
    }

    /// A job's own TensorBoard, and a job of a sweep, have no `submission` of their own.
    fn create(&mut self, new: &NewTask, account: &(VcId, String), submission: Option<&Submission>) -> Task {
        let wait = |(awaited, it): (TaskId, Dependency)| wait::Model {
            awaited: awaited.0,
            waiter: new.id.0,
            any_end: it.any_end,
            fate: None,
        };
        self.waits.extend(dependency::stored(&new.spec.message().after).map(wait));
        let (seq, quota_gpus) = (self.head.last_event + 1, new.demand.charge());
        let mut task = Task { version: 1, ..lifecycle::outline(&account.1, new) };
        let approval = (submission.is_some() || new.sweep.is_some()).then(|| self.approval(account, quota_gpus));
        let events = lifecycle::submit(&mut task, approval, self.now);
        let mut record = Record {
            task: task.clone(),
            seq,
            sweep: new.sweep.map(|sweep| sweep.0),
            vc: account.0,
            quota_gpus,
            newly_damaged: false,
        };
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
}
