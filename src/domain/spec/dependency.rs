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

/// How a job or a sweep must end for a dependency on it to be met.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Condition {
    Succeeded,
    Failed,
    /// Any way of ending meets the dependency.
    Ended,
}

impl Condition {
    /// Returns the condition that holds when both conditions do, or `None` if they exclude each other.
    pub fn and(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Ended, stricter) | (stricter, Self::Ended) => Some(stricter),
            _ => (self == other).then_some(self),
        }
    }

    /// The verb that completes "the job has to".
    pub fn verb(self) -> &'static str {
        match self {
            Self::Succeeded => "succeed",
            Self::Failed => "fail",
            Self::Ended => "end",
        }
    }

    pub fn is_met_by(self, outcome: DependencyOutcome) -> bool {
        match self {
            Self::Succeeded => outcome == DependencyOutcome::Succeeded,
            Self::Failed => matches!(outcome, DependencyOutcome::Failed | DependencyOutcome::SweepJobFailed),
            Self::Ended => true,
        }
    }
}

/// One entry of `after`: `ID`, `ID:succeeded`, `ID:failed` or `ID:ended`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dependency<'a> {
    /// The id of a job or a sweep. A user may give a prefix or a name, and a stored spec has the whole id.
    pub id: &'a str,
    pub condition: Condition,
}

impl<'a> Dependency<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let (id, condition) = text.rsplit_once(':').unwrap_or((text, "succeeded"));
        check_id_or_name(id)?;
        let condition = match condition.trim() {
            "succeeded" => Condition::Succeeded,
            "failed" => Condition::Failed,
            "ended" => Condition::Ended,
            other => return Err(format!("{} is not one of succeeded, failed and ended", quoted(other))),
        };
        Ok(Self { id, condition })
    }
}

impl fmt::Display for Dependency<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.condition {
            Condition::Succeeded => "",
            Condition::Failed => ":failed",
            Condition::Ended => ":ended",
        };
        write!(f, "{}{suffix}", self.id)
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

    /// Returns the outcome of a sweep, or `None` while the dependent job must still wait. Unless the dependent job
    /// `waits_for_end`, the outcome is known as soon as one of the sweep's jobs has failed or was killed.
    pub fn from_sweep(sweep: &Sweep, waits_for_end: bool) -> Option<Self> {
        match sweep.unsuccessful_count() {
            0 => sweep.has_ended().then_some(Self::Succeeded),
            _ => (sweep.has_ended() || !waits_for_end).then_some(Self::SweepJobFailed),
        }
    }

    /// Says what has become of the job or sweep `id`.
    pub fn describe(self, id: TaskId) -> String {
        match self {
            Self::Succeeded => format!("{id} has succeeded"),
            Self::Failed => format!("job {id} has failed"),
            Self::Killed => format!("job {id} was killed"),
            Self::SweepJobFailed => format!("a job of sweep {id} has failed or was killed"),
            Self::Deleted => format!("{id} was deleted"),
        }
    }
}
