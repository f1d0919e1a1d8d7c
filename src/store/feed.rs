//! Wake-ups after commits: for this server's listeners at once, and through an outbox for the other servers'.

use std::sync::Arc;

use tokio::sync::Notify;

use super::presence::Presences;
use crate::{
    bell::{Bells, Inbox},
    domain::id::TaskId,
};

/// Of a commit that changes more tasks, the other servers hear only that anything may have changed.
const MAX_NAMED: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Signal {
    Task(TaskId),
    Log(TaskId),
    Used(TaskId),
    Deletion,
    Command,
    Fate,
    Directory,
    Anything,
}

/// `None` on SQLite, which has only one server.
pub type Outbox = Option<Arc<Inbox<Signal>>>;

pub struct Feed {
    /// Rings for a task when it changes, and for `None` when any does.
    pub changes: Bells<Option<TaskId>>,
    pub logs: Bells<TaskId>,
    /// For the signals that name no task.
    pub others: Bells<Signal>,
    /// For `statistics`.
    pub growth: Notify,
    pub presences: Presences,
    pub outbox: Outbox,
}

impl Feed {
    pub fn new(outbox: Outbox) -> Self {
        let (changes, logs, others, growth) = Default::default();
        Self { changes, logs, others, growth, presences: Presences::new(outbox.clone()), outbox }
    }

    pub fn tell(&self, signal: Signal) {
        self.ring(signal);
        self.pass_on(signal);
    }

    pub fn tell_of(&self, tasks: &[TaskId]) {
        tasks.iter().for_each(|task| self.ring(Signal::Task(*task)));
        if tasks.len() > MAX_NAMED {
            self.pass_on(Signal::Anything);
        } else {
            tasks.iter().for_each(|task| self.pass_on(Signal::Task(*task)));
        }
    }

    /// Only to the other servers.
    pub fn pass_on(&self, signal: Signal) {
        self.outbox.iter().for_each(|outbox| outbox.add(signal));
    }

    /// Only here.
    pub fn ring(&self, signal: Signal) {
        match signal {
            Signal::Task(task) => [Some(task), None].iter().for_each(|key| _ = self.changes.ring(key)),
            Signal::Log(task) => _ = self.logs.ring(&task),
            Signal::Used(task) => self.presences.used_elsewhere(task),
            Signal::Anything => {
                self.changes.ring_all();
                self.logs.ring_all();
                self.others.ring_all();
            }
            other => _ = self.others.ring(&other),
        }
    }
}

type Kind = (char, fn(TaskId) -> Signal);

impl Signal {
    const KINDS: [Kind; 8] = [
        ('t', Self::Task),
        ('l', Self::Log),
        ('u', Self::Used),
        ('x', |_| Self::Deletion),
        ('c', |_| Self::Command),
        ('f', |_| Self::Fate),
        ('d', |_| Self::Directory),
        ('*', |_| Self::Anything),
    ];

    /// A letter and a task's id.
    pub fn word(self) -> String {
        let task =
            if let Self::Task(task) | Self::Log(task) | Self::Used(task) = self { task } else { TaskId::default() };
        let letter = Self::KINDS.iter().find(|(_, make)| make(task) == self).map_or('*', |(letter, _)| *letter);
        format!("{letter}{}", task.0.simple())
    }

    /// A word of a later version may mean anything.
    pub fn from_word(word: &str) -> Self {
        let read = |(letter, make): &Kind| word.strip_prefix(*letter)?.parse().ok().map(make);
        Self::KINDS.iter().find_map(read).unwrap_or(Self::Anything)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signal_survives_its_word() {
        for (_, make) in Signal::KINDS {
            let signal = make(TaskId(uuid::Uuid::from_u128(7)));
            assert_eq!(Signal::from_word(&signal.word()), signal);
        }
        assert_eq!(["", "t", "?00", "é"].map(Signal::from_word), [Signal::Anything; 4]);
    }
}
