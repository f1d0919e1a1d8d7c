//! The approval tracker finds the unapproved tasks that have come to fit their owners' per-user GPU quotas.
//!
//! A task that would take its owner past a virtual cluster's `gpus_per_user` waits for approval. When the owner's other
//! tasks end, or the quota is raised, the task may fit, and then it is approved automatically.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use slab::Slab;

use super::QueueRank;
use crate::domain::{
    base::id::{TaskId, VcId},
    tenancy::directory::Directory,
};

/// One user in one virtual cluster.
pub type UserInVc = (VcId, String);

/// How a task counts against its owner's quota, in GPUs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum UserQuotaCharge {
    /// The task's GPUs count against the quota.
    Charged(u64),
    /// The task waits for approval, so its GPUs do not count yet.
    Unapproved(u64, QueueRank),
}

/// The charged GPUs and the unapproved tasks of one user in one virtual cluster.
#[derive(Default)]
struct UserQuotaAccount {
    user_in_vc: UserInVc,
    charged_gpus: u64,
    /// The unapproved tasks, grouped by GPU count first, so that a search can skip every task that is too large without
    /// reading it.
    unapproved_by_gpus: BTreeMap<u64, BTreeMap<QueueRank, TaskId>>,
}

/// Tracks each user's unapproved tasks, and the charged GPUs: those that count against the user's quota.
#[derive(Default)]
pub struct ApprovalTracker {
    /// For each task, the index of its owner's account in `accounts`, and its GPU count. Most queued tasks have an
    /// entry, so entries are kept small.
    charge_by_task: HashMap<TaskId, (u32, u32)>,
    unapproved_ranks: HashMap<TaskId, QueueRank>,
    accounts: Slab<UserQuotaAccount>,
    account_by_user: HashMap<UserInVc, usize>,
    /// The indexes of the accounts that have changed since the last `take_approvable_tasks`.
    changed_accounts: BTreeSet<usize>,
    /// The revision of the `Directory`, the snapshot of users and virtual clusters, when the quotas were last read.
    directory_revision: i64,
}

impl ApprovalTracker {
    /// Records how a task now counts against its owner's quota. `None` forgets the task.
    pub fn set_task_charge(&mut self, task: TaskId, charge: Option<(UserInVc, UserQuotaCharge)>) {
        if let Some((account_index, gpus)) = self.charge_by_task.remove(&task) {
            let account = &mut self.accounts[account_index as usize];
            let gpus = u64::from(gpus);
            match self.unapproved_ranks.remove(&task) {
                None => account.charged_gpus -= gpus,
                Some(rank) => drop(account.unapproved_by_gpus.entry(gpus).or_default().remove(&rank)),
            }
            self.changed_accounts.insert(account_index as usize);
        }

        let Some((user_in_vc, charge)) = charge else { return };
        let gpus = match charge {
            UserQuotaCharge::Charged(0) => return,
            UserQuotaCharge::Charged(gpus) | UserQuotaCharge::Unapproved(gpus, _) => gpus.min(u32::MAX.into()),
        };
        let open_account = |user_in_vc: &UserInVc| {
            self.accounts.insert(UserQuotaAccount { user_in_vc: user_in_vc.clone(), ..UserQuotaAccount::default() })
        };
        let account_index = *self.account_by_user.entry(user_in_vc).or_insert_with_key(open_account);
        self.charge_by_task.insert(task, (account_index as u32, gpus as u32));
        self.changed_accounts.insert(account_index);
        if let UserQuotaCharge::Unapproved(_, rank) = charge {
            self.unapproved_ranks.insert(task, rank);
            self.accounts[account_index].unapproved_by_gpus.entry(gpus).or_default().insert(rank, task);
        } else {
            self.accounts[account_index].charged_gpus += gpus;
        }
    }

    /// The unapproved tasks that now fit their owners' quotas, best rank first for each owner. A task that is too large
    /// does not hold up a smaller one, just as it would not hold up a newly submitted task.
    ///
    /// The result is only a proposal: the store checks each task again, against what was committed meanwhile.
    pub fn take_approvable_tasks(&mut self, directory: &Directory) -> Vec<TaskId> {
        if self.directory_revision != directory.revision() {
            self.directory_revision = directory.revision();
            self.changed_accounts.extend(self.account_by_user.values());
        }

        let mut approvable = Vec::new();
        for account_index in std::mem::take(&mut self.changed_accounts) {
            let account = &mut self.accounts[account_index];
            account.unapproved_by_gpus.retain(|_, tasks| !tasks.is_empty());
            let quota = directory.vc_by_id(account.user_in_vc.0).and_then(|vc| vc.quota.gpus_per_user);
            let mut gpus_left = quota.unwrap_or(u64::MAX).saturating_sub(account.charged_gpus);

            let small_enough = account.unapproved_by_gpus.range(..=gpus_left);
            let mut tasks_by_size: Vec<_> =
                small_enough.map(|(gpus, tasks)| (*gpus, tasks.iter().peekable())).collect();
            loop {
                let fitting = tasks_by_size.iter_mut().filter(|(gpus, _)| *gpus <= gpus_left);
                let first_of_each_size = fitting.filter_map(|(gpus, tasks)| Some((*tasks.peek()?.0, *gpus, tasks)));
                let Some((_, gpus, tasks)) = first_of_each_size.min_by_key(|(rank, ..)| *rank) else { break };
                approvable.extend(tasks.next().map(|(_, task)| *task));
                gpus_left -= gpus;
            }

            if account.charged_gpus == 0 && account.unapproved_by_gpus.is_empty() {
                self.account_by_user.remove(&self.accounts.remove(account_index).user_in_vc);
            }
        }
        approvable
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::DirectoryFixture;

    fn id(number: i64) -> TaskId {
        TaskId(uuid::Uuid::from_u128(number as u128))
    }

    #[test]
    fn the_best_ranked_unapproved_tasks_that_fit_become_approvable_as_quota_comes_free() {
        let mut fixture = DirectoryFixture::default();
        let mut approvals = ApprovalTracker::default();
        fixture.add_vc(json!({"name": "a", "quota": {"gpusPerUser": 4}}));
        let account = |user: &str| (VcId(2), user.to_owned());
        approvals.set_task_charge(id(0), Some((account("ana"), UserQuotaCharge::Charged(3))));
        approvals.set_task_charge(id(1), Some((account("ana"), UserQuotaCharge::Charged(1))));
        approvals.set_task_charge(id(2), Some((account("ben"), UserQuotaCharge::Charged(4))));
        for (submission_order, gpus, priority) in [(3, 8, 200), (4, 2, 100), (5, 2, 150), (6, 1, 100)] {
            let charge = UserQuotaCharge::Unapproved(gpus, QueueRank { priority: Reverse(priority), submission_order });
            approvals.set_task_charge(id(submission_order), Some((account("ana"), charge)));
        }
        assert_eq!(approvals.take_approvable_tasks(&fixture.directory), []);

        approvals.set_task_charge(id(0), None);
        assert_eq!(approvals.take_approvable_tasks(&fixture.directory), [id(5), id(6)]);

        fixture.update_vc(json!({"name": "a", "quota": {"gpusPerUser": 9}})).unwrap();
        assert_eq!(approvals.take_approvable_tasks(&fixture.directory), [id(3)]);
    }
}
