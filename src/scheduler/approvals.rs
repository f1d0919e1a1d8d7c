//! Which unapproved tasks have come within their owners' quotas.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Rank;
use crate::domain::{directory::Directory, id::TaskId, vc::VcId};

/// One user in one virtual cluster.
pub type Account = (VcId, String);

/// A task's part in its account, in GPUs.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stake {
    Charged(u64),
    Unapproved(u64, Rank),
}

#[derive(Default)]
struct Book {
    charged: u64,
    /// By their GPUs first, so that a look skips all that are too large at once.
    unapproved: BTreeMap<u64, BTreeMap<Rank, TaskId>>,
}

#[derive(Default)]
pub struct Approvals {
    stakes: HashMap<TaskId, (Account, Stake)>,
    books: HashMap<Account, Book>,
    changed: HashSet<Account>,
    revision: i64,
}

impl Approvals {
    pub fn set(&mut self, task: TaskId, stake: Option<(Account, Stake)>) {
        if let Some((account, old)) = self.stakes.remove(&task) {
            let book = self.book(account);
            match old {
                Stake::Charged(gpus) => book.charged -= gpus,
                Stake::Unapproved(gpus, rank) => drop(book.unapproved.entry(gpus).or_default().remove(&rank)),
            }
        }
        if let Some((account, new)) = stake {
            self.stakes.insert(task, (account.clone(), new));
            let book = self.book(account);
            match new {
                Stake::Charged(gpus) => book.charged += gpus,
                Stake::Unapproved(gpus, rank) => drop(book.unapproved.entry(gpus).or_default().insert(rank, task)),
            }
        }
    }

    fn book(&mut self, account: Account) -> &mut Book {
        self.changed.insert(account.clone());
        self.books.entry(account).or_default()
    }

    /// Best rank first, and past those that are too large, as a new task would get past them.
    /// These are proposals: the store checks each against what was committed meanwhile.
    pub fn due(&mut self, directory: &Directory) -> Vec<TaskId> {
        if std::mem::replace(&mut self.revision, directory.revision()) != directory.revision() {
            self.changed.extend(self.books.keys().cloned());
        }
        let mut due = Vec::new();
        for account in self.changed.drain() {
            let Some(book) = self.books.get_mut(&account) else { continue };
            book.unapproved.retain(|_, tasks| !tasks.is_empty());
            let most = directory.vc_by_id(account.0).and_then(|vc| vc.quota.gpus_per_user).unwrap_or(u64::MAX);
            let mut room = most.saturating_sub(book.charged);
            let mut sizes: Vec<_> =
                book.unapproved.range(..=room).map(|(gpus, tasks)| (*gpus, tasks.iter().peekable())).collect();
            loop {
                let heads = sizes.iter_mut().filter(|(gpus, _)| *gpus <= room);
                let heads = heads.filter_map(|(gpus, tasks)| Some((*tasks.peek()?.0, *gpus, tasks)));
                let Some((_, gpus, tasks)) = heads.min_by_key(|(rank, ..)| *rank) else { break };
                due.extend(tasks.next().map(|(_, task)| *task));
                room -= gpus;
            }
            if book.charged == 0 && book.unapproved.is_empty() {
                self.books.remove(&account);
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
    use crate::domain::fixtures::Teams;

    fn id(place: i64) -> TaskId {
        TaskId(uuid::Uuid::from_u128(place as u128))
    }

    #[test]
    fn as_use_drops_the_best_unapproved_tasks_that_fit_are_due() {
        let (mut teams, mut approvals) = (Teams::default(), Approvals::default());
        teams.add_vc(json!({"name": "a", "quota": {"gpusPerUser": 4}}));
        let account = |user: &str| (VcId(2), user.to_owned());
        approvals.set(id(0), Some((account("ana"), Stake::Charged(3))));
        approvals.set(id(1), Some((account("ana"), Stake::Charged(1))));
        approvals.set(id(2), Some((account("ben"), Stake::Charged(4))));
        for (place, gpus, priority) in [(3, 8, 200), (4, 2, 100), (5, 2, 150), (6, 1, 100)] {
            approvals.set(
                id(place),
                Some((account("ana"), Stake::Unapproved(gpus, Rank { priority: Reverse(priority), place }))),
            );
        }
        assert_eq!(approvals.due(&teams.directory), []);
        approvals.set(id(0), None);
        assert_eq!(approvals.due(&teams.directory), [id(5), id(6)]);
        teams.update_vc(json!({"name": "a", "quota": {"gpusPerUser": 9}})).unwrap();
        assert_eq!(approvals.due(&teams.directory), [id(3)]);
    }
}
