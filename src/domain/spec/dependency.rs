//! What a job waits for: the entries of `after`.

use std::fmt;

use crate::{
    domain::{
        Result,
        base::{
            error::{AtField, require},
            id::{IdPrefix, TaskId},
        },
        quoted,
    },
    proto::{Sweep, TaskState},
};

const MAX_DEPENDENCIES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dependency<'a> {
    /// Of a job or a sweep. In a stored spec it is whole.
    pub id: &'a str,
    pub accepts_any_end: bool,
}

impl<'a> Dependency<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let (id, end) = text.split_once(':').unwrap_or((text, "succeeded"));
        id.parse::<IdPrefix>()?;
        match end.trim() {
            "succeeded" => Ok(Self { id, accepts_any_end: false }),
            "ended" => Ok(Self { id, accepts_any_end: true }),
            other => Err(format!("{} is neither succeeded nor ended", quoted(other))),
        }
    }
}

impl fmt::Display for Dependency<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.id, if self.accepts_any_end { ":ended" } else { "" })
    }
}

pub fn check_dependencies(after: &[String]) -> Result<()> {
    require(after.len() <= MAX_DEPENDENCIES, || format!("there are more than the limit of {MAX_DEPENDENCIES}"))
        .at_field("after")?;
    after
        .iter()
        .enumerate()
        .try_for_each(|(index, text)| Dependency::parse(text).map(drop).at_field(format_args!("after[{index}]")))
}

/// The entries of a stored spec, each with its id.
pub fn parse_stored_dependencies(after: &[String]) -> impl Iterator<Item = (TaskId, Dependency<'_>)> {
    after.iter().filter_map(|text| Dependency::parse(text).ok()).filter_map(|it| Some((it.id.parse().ok()?, it)))
}

/// What has become of a job or a sweep that is waited for. These numbers are stored.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DependencyOutcome {
    Succeeded = 1,
    Failed = 2,
    Killed = 3,
    /// A sweep of which some job has not succeeded. It may still run.
    SweepJobFailed = 4,
    /// Between the check of the request and its commit.
    Deleted = 5,
}

impl DependencyOutcome {
    pub fn from_number(number: i32) -> Self {
        let known = [Self::Succeeded, Self::Failed, Self::Killed, Self::SweepJobFailed];
        known.into_iter().find(|fate| *fate as i32 == number).unwrap_or(Self::Deleted)
    }

    pub fn from_job_state(state: TaskState) -> Option<Self> {
        match state {
            TaskState::Succeeded => Some(Self::Succeeded),
            TaskState::Failed => Some(Self::Failed),
            TaskState::Killed => Some(Self::Killed),
            _ => None,
        }
    }

    /// One who needs its success learns of the first failure at once.
    pub fn from_sweep(sweep: &Sweep, any_end: bool) -> Option<Self> {
        match sweep.failed + sweep.killed {
            0 => sweep.has_ended().then_some(Self::Succeeded),
            _ => (sweep.has_ended() || !any_end).then_some(Self::SweepJobFailed),
        }
    }

    /// Why that is not the success that was waited for.
    pub fn failure_message(self, id: TaskId) -> Option<String> {
        match self {
            Self::Succeeded => None,
            Self::Failed => Some(format!("job {id} has failed")),
            Self::Killed => Some(format!("job {id} was killed")),
            Self::SweepJobFailed => Some(format!("a job of sweep {id} has failed or was killed")),
            Self::Deleted => Some(format!("{id} was deleted")),
        }
    }
}
