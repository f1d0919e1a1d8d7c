//! A job that waits for others.

use super::{Approval, End, State, Step};
use crate::{
    domain::{
        dependency::{self, Fate},
        id::TaskId,
    },
    proto::Reason,
};

impl Step<'_> {
    pub(super) fn await_others(&mut self) {
        let awaited = dependency::stored(&self.task.awaited).take(3);
        let mut what =
            Vec::from_iter(awaited.map(|(id, it)| format!("{id} to {}", if it.any_end { "end" } else { "succeed" })));
        what.extend(self.task.awaited.len().checked_sub(4).map(|more| format!("{} more", more + 1)));
        self.enter(State::Queued, Reason::AwaitingDependency, format!("Waiting for {}.", what.join(", and for ")));
    }

    pub(super) fn outlast(&mut self, other: TaskId, fate: Fate, approval: Approval) {
        let entry = dependency::stored(&self.task.awaited).find(|(id, _)| *id == other);
        let Some((_, entry)) = entry.filter(|_| !self.task.state().has_ended()) else { return };
        if let Some(why) = fate.shortcoming(other).filter(|_| !entry.any_end) {
            let message = format!("It did not run, since it waited for a success and {why}.");
            return self.enter(State::Ended(End::Failed), Reason::DependencyFailed, message);
        }
        let entry = entry.to_string();
        self.task.awaited.retain(|text| *text != entry);
        if self.task.reason() == Reason::AwaitingDependency {
            self.enqueue(approval);
        }
    }
}
