//! Which unapproved tasks have come within their owners' quotas.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use slab::Slab;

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
    account: Account,
    charged: u64,
    /// By their GPUs first, so that a look skips all that are too large at once.
    unapproved: BTreeMap<u64, BTreeMap<Rank, TaskId>>,
}

#[derive(Default)]
pub struct Approvals {
    /// With its book and its GPUs. There is one for most queued tasks, so it is small.
    stakes: HashMap<TaskId, (u32, u32)>,
    /// Of the unapproved ones.
    ranks: HashMap<TaskId, Rank>,
    books: Slab<Book>,
    by_account: HashMap<Account, usize>,
    changed: BTreeSet<usize>,
    revision: i64,
}

impl Approvals {
    pub fn set(&mut self, task: TaskId, stake: Option<(Account, Stake)>) {
        if let Some((index, gpus)) = self.stakes.remove(&task) {
            let (book, gpus) = (&mut self.books[index as usize], u64::from(gpus));
            match self.ranks.remove(&task) {
                None => book.charged -= gpus,
                Some(rank) => drop(book.unapproved.entry(gpus).or_default().remove(&rank)),
            }
            self.changed.insert(index as usize);
        }
        let Some((account, stake @ (Stake::Charged(gpus @ 1..) | Stake::Unapproved(gpus, _)))) = stake else { return };
        let open = |account: &Account| self.books.insert(Book { account: account.clone(), ..Book::default() });
        let (index, small) = (*self.by_account.entry(account).or_insert_with_key(open), gpus.min(u32::MAX.into()));
        self.stakes.insert(task, (index as u32, small as u32));
        self.changed.insert(index);
        if let Stake::Unapproved(_, rank) = stake {
            self.ranks.insert(task, rank);
            self.books[index].unapproved.entry(small).or_default().insert(rank, task);
        } else {
            self.books[index].charged += small;
        }
    }

    /// Best rank first, and past those that are too large, as a new task would get past them.
    /// These are proposals: the store checks each against what was committed meanwhile.
    pub fn due(&mut self, directory: &Directory) -> Vec<TaskId> {
        if std::mem::replace(&mut self.revision, directory.revision()) != directory.revision() {
            self.changed.extend(self.by_account.values());
        }
        let mut due = Vec::new();
        for index in std::mem::take(&mut self.changed) {
            let book = &mut self.books[index];
            book.unapproved.retain(|_, tasks| !tasks.is_empty());
            let most = directory.vc_by_id(book.account.0).and_then(|vc| vc.quota.gpus_per_user).unwrap_or(u64::MAX);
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
                self.by_account.remove(&self.books.remove(index).account);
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
