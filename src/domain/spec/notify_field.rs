//! This module checks a spec's `notify`, and names the events that a user can be told about.

use super::names::check_simple_name;
use crate::{
    domain::{
        Result,
        base::error::{AtField, require},
        quoted,
    },
    proto::Notify,
};

/// The word that stands alone in an `on` list to select no event.
const NO_EVENTS: &str = "none";
const MAX_LISTED_CHANNELS: usize = 20;

/// Something that a user can be told about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NotifiedEvent {
    AwaitingApproval,
    Started,
    Stalled,
    /// An attempt has failed, and the task will run again.
    Retried,
    Preempted,
    /// The task will be, or has been, paused or killed because it or its GPUs are unused.
    Idle,
    Succeeded,
    Failed,
    Killed,
    NodeQuarantined,
}

impl NotifiedEvent {
    /// The events that happen to a task.
    pub const OF_TASKS: [Self; 9] = [
        Self::AwaitingApproval,
        Self::Started,
        Self::Stalled,
        Self::Retried,
        Self::Preempted,
        Self::Idle,
        Self::Succeeded,
        Self::Failed,
        Self::Killed,
    ];

    /// The event's name in an `on` list.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::AwaitingApproval => "awaiting_approval",
            Self::Started => "started",
            Self::Stalled => "stalled",
            Self::Retried => "retried",
            Self::Preempted => "preempted",
            Self::Idle => "idle",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Killed => "killed",
            Self::NodeQuarantined => "node_quarantined",
        }
    }

    pub fn is_listed_in(self, on: &[String]) -> bool {
        on.iter().any(|name| name == self.as_str())
    }
}

/// Checks that an `on` list names only `allowed` events, each once, or else is the word `none` alone.
pub fn check_event_names(on: &[String], allowed: &[NotifiedEvent]) -> Result<(), String> {
    if on == [NO_EVENTS] {
        return Ok(());
    }
    let names = Vec::from_iter(allowed.iter().map(|event| event.as_str()));
    for (index, name) in on.iter().enumerate() {
        require(name != NO_EVENTS, || format!("{NO_EVENTS} cannot be combined with events"))?;
        require(name != NotifiedEvent::NodeQuarantined.as_str() || names.contains(&name.as_str()), || {
            format!("only a cluster admin's own channels can be told about {name}")
        })?;
        require(names.contains(&name.as_str()), || {
            format!("{} is not an event; write any of {}, or only {NO_EVENTS}", quoted(name), names.join(", "))
        })?;
        require(!on[..index].contains(name), || format!("{name} is listed twice"))?;
    }
    Ok(())
}

pub fn check_notify(Notify { on, to }: &Notify) -> Result<()> {
    check_event_names(on, &NotifiedEvent::OF_TASKS).at_field("on")?;
    require(to.len() <= MAX_LISTED_CHANNELS, || format!("has more than the limit of {MAX_LISTED_CHANNELS} channels"))
        .at_field("to")?;
    let check_name = |name: &String| {
        check_simple_name(name).map_err(|problem| format!("{problem}. Name a channel that `yard notify add` has made"))
    };
    to.iter().try_for_each(check_name).at_field("to")
}

impl Notify {
    /// Whether the task's owner has asked to be told about `event`.
    pub fn includes(&self, event: NotifiedEvent) -> bool {
        if self.on.is_empty() {
            matches!(event, NotifiedEvent::Failed | NotifiedEvent::Stalled | NotifiedEvent::Idle)
        } else {
            event.is_listed_in(&self.on)
        }
    }
}
