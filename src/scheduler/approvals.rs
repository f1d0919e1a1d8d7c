//! Which unapproved tasks have come within their owners' quotas.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use slab::Slab;

use super::QueueRank;
use crate::domain::{
    base::id::TaskId,
    tenancy::{directory::Directory, vc::VcId},
};

/// One user in one virtual cluster.
pub type UserInVc = (VcId, String);

/// A task's part in its account, in GPUs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum UserQuotaCharge {
    Charged(u64),
    Unapproved(u64, QueueRank),
}

#[derive(Default)]
struct UserQuotaAccount {
    user_in_vc: UserInVc,
    charged_gpus: u64,
    /// By their GPUs first, so that a look skips all that are too large at once.
    unapproved_by_gpus: BTreeMap<u64, BTreeMap<QueueRank, TaskId>>,
}

#[derive(Default)]
pub struct ApprovalTracker {
    /// With its book and its GPUs. There is one for most queued tasks, so it is small.
    charge_by_task: HashMap<TaskId, (u32, u32)>,
    /// Of the unapproved ones.
    unapproved_ranks: HashMap<TaskId, QueueRank>,
    accounts: Slab<UserQuotaAccount>,
    account_by_user: HashMap<UserInVc, usize>,
    changed_accounts: BTreeSet<usize>,
    directory_revision: i64,
}

impl ApprovalTracker {
    pub fn set_task_charge(&mut self, task: TaskId, stake: Option<(UserInVc, UserQuotaCharge)>) {
        if let Some((index, gpus)) = self.charge_by_task.remove(&task) {
            let (book, gpus) = (&mut self.accounts[index as usize], u64::from(gpus));
            match self.unapproved_ranks.remove(&task) {
                None => book.charged_gpus -= gpus,
                Some(rank) => drop(book.unapproved_by_gpus.entry(gpus).or_default().remove(&rank)),
            }
            self.changed_accounts.insert(index as usize);
        }
        let Some((account, stake @ (UserQuotaCharge::Charged(gpus @ 1..) | UserQuotaCharge::Unapproved(gpus, _)))) =
            stake
        else {
            return;
        };
        let open = |account: &UserInVc| {
            self.accounts.insert(UserQuotaAccount { user_in_vc: account.clone(), ..UserQuotaAccount::default() })
        };
        let (index, small) = (*self.account_by_user.entry(account).or_insert_with_key(open), gpus.min(u32::MAX.into()));
        self.charge_by_task.insert(task, (index as u32, small as u32));
        self.changed_accounts.insert(index);
        if let UserQuotaCharge::Unapproved(_, rank) = stake {
            self.unapproved_ranks.insert(task, rank);
            self.accounts[index].unapproved_by_gpus.entry(small).or_default().insert(rank, task);
        } else {
            self.accounts[index].charged_gpus += small;
        }
    }

    /// Best rank first, and past those that are too large, as a new task would get past them.
    /// These are proposals: the store checks each against what was committed meanwhile.
    pub fn take_approvable_tasks(&mut self, directory: &Directory) -> Vec<TaskId> {
        if std::mem::replace(&mut self.directory_revision, directory.revision()) != directory.revision() {
            self.changed_accounts.extend(self.account_by_user.values());
        }
        let mut due = Vec::new();
        for index in std::mem::take(&mut self.changed_accounts) {
            let book = &mut self.accounts[index];
            book.unapproved_by_gpus.retain(|_, tasks| !tasks.is_empty());
            let most = directory.vc_by_id(book.user_in_vc.0).and_then(|vc| vc.quota.gpus_per_user).unwrap_or(u64::MAX);
            let mut room = most.saturating_sub(book.charged_gpus);
            let mut sizes: Vec<_> =
                book.unapproved_by_gpus.range(..=room).map(|(gpus, tasks)| (*gpus, tasks.iter().peekable())).collect();
            loop {
                let heads = sizes.iter_mut().filter(|(gpus, _)| *gpus <= room);
                let heads = heads.filter_map(|(gpus, tasks)| Some((*tasks.peek()?.0, *gpus, tasks)));
                let Some((_, gpus, tasks)) = heads.min_by_key(|(rank, ..)| *rank) else { break };
                due.extend(tasks.next().map(|(_, task)| *task));
                room -= gpus;
            }
            if book.charged_gpus == 0 && book.unapproved_by_gpus.is_empty() {
                self.account_by_user.remove(&self.accounts.remove(index).user_in_vc);
            }
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::DirectoryFixture;

    fn id(place: i64) -> TaskId {
        TaskId(uuid::Uuid::from_u128(place as u128))
    }

    #[test]
    fn as_use_drops_the_best_unapproved_tasks_that_fit_are_due() {
        let (mut teams, mut approvals) = (DirectoryFixture::default(), ApprovalTracker::default());
        teams.add_vc(json!({"name": "a", "quota": {"gpusPerUser": 4}}));
        let account = |user: &str| (VcId(2), user.to_owned());
        approvals.set_task_charge(id(0), Some((account("ana"), UserQuotaCharge::Charged(3))));
        approvals.set_task_charge(id(1), Some((account("ana"), UserQuotaCharge::Charged(1))));
        approvals.set_task_charge(id(2), Some((account("ben"), UserQuotaCharge::Charged(4))));
        for (place, gpus, priority) in [(3, 8, 200), (4, 2, 100), (5, 2, 150), (6, 1, 100)] {
            approvals.set_task_charge(
                id(place),
                Some((
                    account("ana"),
                    UserQuotaCharge::Unapproved(
                        gpus,
                        QueueRank { priority: Reverse(priority), submission_order: place },
                    ),
                )),
            );
        }
        assert_eq!(approvals.take_approvable_tasks(&teams.directory), []);
        approvals.set_task_charge(id(0), None);
        assert_eq!(approvals.take_approvable_tasks(&teams.directory), [id(5), id(6)]);
        teams.update_vc(json!({"name": "a", "quota": {"gpusPerUser": 9}})).unwrap();
        assert_eq!(approvals.take_approvable_tasks(&teams.directory), [id(3)]);
    }
}
