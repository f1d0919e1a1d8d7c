//! The signals that wake subscribers, and the form in which they travel between servers.

use std::sync::Arc;

use crate::{domain::base::id::TaskId, notify::PendingSet};

/// A kind of change in the store, for which subscribers are woken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ChangeSignal {
    TaskChanged(TaskId),
    LogAppended(TaskId),
    /// Someone is using the task, so it is not idle.
    TaskUsed(TaskId),
    TaskDeleted,
    /// A user has added a command to a running job.
    CommandAdded,
    /// The outcome of a job or sweep that another job waits for has been recorded.
    DependencyResolved,
    /// A large sweep has been stored, and its jobs have yet to be created.
    SweepStaged,
    /// The directory (users, tokens, virtual clusters and the like) has been edited.
    DirectoryChanged,
    /// Wakes every subscriber. It stands in for signals that were lost or were too many to send.
    AnythingChanged,
}

/// The signals that wait to be sent to the other servers. `None` on SQLite, which has only one server.
pub type SignalOutbox = Option<Arc<PendingSet<ChangeSignal>>>;

/// The letter that stands for a kind of signal, and the function that builds such a signal.
type SignalEncoding = (char, fn(TaskId) -> ChangeSignal);

impl ChangeSignal {
    const ENCODINGS: [SignalEncoding; 9] = [
        ('t', Self::TaskChanged),
        ('l', Self::LogAppended),
        ('u', Self::TaskUsed),
        ('x', |_| Self::TaskDeleted),
        ('c', |_| Self::CommandAdded),
        ('f', |_| Self::DependencyResolved),
        ('s', |_| Self::SweepStaged),
        ('d', |_| Self::DirectoryChanged),
        ('*', |_| Self::AnythingChanged),
    ];

    /// Encodes the signal as one word: a letter and a task's id, which is nil if the signal names no task.
    pub fn encode(self) -> String {
        let task = match self {
            Self::TaskChanged(task) | Self::LogAppended(task) | Self::TaskUsed(task) => task,
            _ => TaskId::default(),
        };
        let letter = Self::ENCODINGS
            .iter()
            .find(|(_, build_signal)| build_signal(task) == self)
            .map_or('*', |(letter, _)| *letter);
        format!("{letter}{}", task.0.simple())
    }

    /// Decodes a word from `encode`. An unknown word may come from a server of a later version, so it reads as
    /// `AnythingChanged`.
    pub fn decode(word: &str) -> Self {
        let try_decode =
            |(letter, build_signal): &SignalEncoding| word.strip_prefix(*letter)?.parse().ok().map(build_signal);
        Self::ENCODINGS.iter().find_map(try_decode).unwrap_or(Self::AnythingChanged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_signal_survives_encoding_and_an_unknown_word_wakes_everyone() {
        for (_, build_signal) in ChangeSignal::ENCODINGS {
            let signal = build_signal(TaskId(uuid::Uuid::from_u128(7)));
            assert_eq!(ChangeSignal::decode(&signal.encode()), signal);
        }
        assert_eq!(["", "t", "?00", "é"].map(ChangeSignal::decode), [ChangeSignal::AnythingChanged; 4]);
    }
}
