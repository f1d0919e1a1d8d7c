//! This module parses the entries of a spec's `after`, which name the jobs and sweeps that a job waits for. A sweep
//! is a set of jobs that were submitted together.

use std::fmt;

use crate::{
    domain::{
        Result,
        base::{
            error::{AtField, require},
            id::{TaskId, check_id_or_name},
        },
        quoted,
    },
    proto::{Sweep, TaskState},
};

const MAX_DEPENDENCIES: usize = 64;

/// One entry of `after`: `ID`, `ID:succeeded` or `ID:ended`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dependency<'a> {
    /// The id of a job or a sweep. A user may give a prefix or a name, and a stored spec has the whole id.
    pub id: &'a str,
    /// Whether the dependency is met however the job or sweep ends. Otherwise only success meets it.
    pub accepts_any_end: bool,
}

impl<'a> Dependency<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let (id, condition) = text.rsplit_once(':').unwrap_or((text, "succeeded"));
        check_id_or_name(id)?;
        match condition.trim() {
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
    require(after.len() <= MAX_DEPENDENCIES, || {
        format!("there are more than the limit of {MAX_DEPENDENCIES} dependencies")
    })
    .at_field("after")?;
    after
        .iter()
        .enumerate()
        .try_for_each(|(index, text)| Dependency::parse(text).map(drop).at_field(format_args!("after[{index}]")))
}

/// Yields each entry of a stored spec's `after` with its parsed id. Entries that do not parse are skipped.
pub fn parse_stored_dependencies(after: &[String]) -> impl Iterator<Item = (TaskId, Dependency<'_>)> {
    after.iter().filter_map(|text| {
        let dependency = Dependency::parse(text).ok()?;
        Some((dependency.id.parse().ok()?, dependency))
    })
}

/// What has become of a job or a sweep that another job waits for. The numbers are stored, so they must not change.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DependencyOutcome {
    Succeeded = 1,
    Failed = 2,
    Killed = 3,
    /// A job of the sweep has failed or was killed. The sweep's other jobs may still be running.
    SweepJobFailed = 4,
    /// The job or sweep was deleted between the check of the request and its commit.
    Deleted = 5,
}

impl DependencyOutcome {
    /// Converts a stored number. An unknown number counts as `Deleted`.
    pub fn from_number(number: i32) -> Self {
        let outcomes = [Self::Succeeded, Self::Failed, Self::Killed, Self::SweepJobFailed];
        outcomes.into_iter().find(|outcome| *outcome as i32 == number).unwrap_or(Self::Deleted)
    }

    /// Returns the outcome of a job in `state`, or `None` if the job has not ended.
    pub fn from_job_state(state: TaskState) -> Option<Self> {
        match state {
            TaskState::Succeeded => Some(Self::Succeeded),
            TaskState::Failed => Some(Self::Failed),
            TaskState::Killed => Some(Self::Killed),
            _ => None,
        }
    }

    /// Returns the outcome of a sweep, or `None` while the dependent job must still wait. If the dependent job needs
    /// the sweep to succeed, the outcome is known as soon as one of the sweep's jobs has failed or was killed.
    pub fn from_sweep(sweep: &Sweep, accepts_any_end: bool) -> Option<Self> {
        match sweep.unsuccessful_count() {
            0 => sweep.has_ended().then_some(Self::Succeeded),
            _ => (sweep.has_ended() || !accepts_any_end).then_some(Self::SweepJobFailed),
        }
    }

    /// Explains why the job or sweep `id` did not succeed. Returns `None` if it did succeed.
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
