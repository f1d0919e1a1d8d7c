//! Works out which replica has caused a stall, and what to record about it.
//!
//! When one rank of a distributed job hangs, the others soon wait for it in a collective operation, so all of them go
//! quiet at almost the same time. The evidence is therefore weighed in this order: a process that a signal has stopped,
//! a process that is stuck in the kernel, a step that is behind the steps of the replica's peers, and only then the
//! time at which each replica went quiet. A replica is named only if it is the only one with that evidence.

use std::{collections::BTreeMap, time::Duration};

use super::stall::{ReplicaActivity, STEPLESS_TIMEOUT_FACTOR, StallKind};
use crate::{
    domain::base::time::{self, format_duration},
    proto::Replica,
};

/// How many replicas' stacks are stored. A task's record must stay small, however many replicas the task has.
const MAX_REPLICAS_WITH_STACKS: usize = 4;
/// A replica counts as having gone quiet first only by at least this margin, since the clocks of nodes differ.
const MIN_QUIET_LEAD: Duration = Duration::from_secs(2);

/// What the inspection of a replica has printed: for each process a line `process ID, state LETTER, …`, and then any
/// stacks.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ProcessListing(pub String);

impl ProcessListing {
    fn has_process_in_state(&self, letter: char) -> bool {
        let mut processes = self.0.lines().filter(|line| line.starts_with("process "));
        processes.any(|line| line.split(", ").nth(1) == Some(&format!("state {letter}")))
    }
}

/// What is recorded about a stalled attempt.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct StallReport {
    /// The sentences that say how the job has stalled, and which replica is the likely cause.
    pub message: String,
    /// The name of the replica that is the likely cause, or empty if none stands out.
    pub suspect: String,
    /// Whether the evidence is strong enough to hold the stall against the node of `suspect`.
    pub blames_node: bool,
    /// The process listings to store, by the name of their replica.
    pub stacks: BTreeMap<String, String>,
}

/// One running replica, with all that is known about it.
pub struct InspectedReplica<'a> {
    pub replica: &'a Replica,
    pub activity: ReplicaActivity,
    pub processes: ProcessListing,
}

impl StallReport {
    pub fn new(kind: StallKind, timeout: Duration, replicas: &[InspectedReplica]) -> Self {
        let mut message = match kind {
            StallKind::NoActivity => {
                format!(
                    "The job has stalled: it wrote no output and reported no step for {}.",
                    format_duration(timeout)
                )
            }
            StallKind::NoNewStep => format!(
                "The job has stalled: it wrote output, but reported no new step for {}.",
                format_duration(timeout * STEPLESS_TIMEOUT_FACTOR)
            ),
        };

        let strong_evidence = (only_one(replicas, |one| one.processes.has_process_in_state('T')))
            .map(|one| (one, "has a process that a signal has stopped".to_owned()))
            .or_else(|| {
                let stuck = only_one(replicas, |one| one.processes.has_process_in_state('D'))?;
                Some((stuck, "has a process that is stuck in the kernel, as on a broken disk or device".into()))
            })
            .or_else(|| find_lowest_step(replicas));
        let blames_node = strong_evidence.is_some() || replicas.len() == 1;
        let evidence = strong_evidence.or_else(|| find_first_quiet(replicas));
        match &evidence {
            Some((InspectedReplica { replica, .. }, evidence)) => {
                message += &format!(" Replica {} on {} {evidence}.", replica.name, replica.node);
            }
            None if replicas.len() > 1 => message += " No replica stands out as the cause.",
            None => {}
        }

        let suspect = evidence.map(|(suspect, _)| suspect).or(only_one(replicas, |_| true));
        let mut stacks = BTreeMap::new();
        for inspected in suspect.into_iter().chain(replicas).filter(|one| !one.processes.0.is_empty()) {
            if stacks.len() < MAX_REPLICAS_WITH_STACKS {
                stacks.insert(inspected.replica.name.clone(), inspected.processes.0.clone());
            }
        }
        let suspect = suspect.map(|suspect| suspect.replica.name.clone()).unwrap_or_default();
        Self { message, suspect, blames_node, stacks }
    }
}

/// Returns the item that meets `condition`, unless none or several do.
fn only_one<T>(items: &[T], condition: impl Fn(&&T) -> bool) -> Option<&T> {
    let mut found = items.iter().filter(condition);
    found.next().filter(|_| found.next().is_none())
}

/// Finds the replica whose step is lower than that of every other replica that reports steps. Different roles count
/// their steps differently, so only one role is compared: the role in which the most replicas report steps.
fn find_lowest_step<'a>(replicas: &'a [InspectedReplica<'a>]) -> Option<(&'a InspectedReplica<'a>, String)> {
    let mut by_role = BTreeMap::<_, Vec<_>>::new();
    for inspected in replicas {
        by_role.entry(&inspected.replica.role).or_default().extend(inspected.activity.step.zip(Some(inspected)));
    }
    let mut steps = by_role.into_values().max_by_key(Vec::len)?;
    steps.sort_by_key(|(step, _)| *step);
    let [(lowest, slowest), (next, _), ..] = steps[..] else { return None };
    (lowest < next).then(|| (slowest, format!("stopped at step {lowest}, while its peers reached step {next}")))
}

/// Finds the replica that went quiet clearly before every other replica that has been active.
fn find_first_quiet<'a>(replicas: &'a [InspectedReplica<'a>]) -> Option<(&'a InspectedReplica<'a>, String)> {
    let with_time = |one: &'a InspectedReplica<'a>| Some((one.activity.output_time.max(one.activity.step_time)?, one));
    let mut times = Vec::from_iter(replicas.iter().filter_map(with_time));
    times.sort_by_key(|(time, _)| *time);
    let [(first_time, first), (next_time, _), ..] = times[..] else { return None };
    let lead = Duration::from_secs(time::duration_until(next_time, first_time).as_secs());
    (lead >= MIN_QUIET_LEAD).then(|| (first, format!("went quiet {} before any other replica", format_duration(lead))))
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    /// Builds the report for workers that each have a process's state, a last step and the second of their last output.
    fn report(workers: &[(char, Option<i64>, i64)]) -> StallReport {
        let replica =
            |index| Replica { name: format!("worker-{index}"), node: format!("node-{index}"), ..Default::default() };
        let replicas = Vec::from_iter((0..workers.len()).map(replica));
        let inspected = replicas.iter().zip(workers).map(|(replica, &(state, step, second))| InspectedReplica {
            replica,
            activity: ReplicaActivity { step, output_time: Timestamp::from_second(second).ok(), ..Default::default() },
            processes: ProcessListing(format!("process 7, state {state}, python")),
        });
        StallReport::new(StallKind::NoActivity, Duration::from_secs(60), &Vec::from_iter(inspected))
    }

    #[test]
    fn the_strongest_evidence_that_only_one_replica_has_names_the_suspect() {
        for (workers, suspect, blames_node, evidence) in [
            (&[('S', Some(1), 0), ('T', Some(2), 9)][..], "worker-1", true, "a signal has stopped"),
            (&[('D', Some(2), 9), ('R', Some(1), 0)], "worker-0", true, "stuck in the kernel"),
            (&[('D', Some(2), 0), ('D', Some(1), 9)], "worker-1", true, "stopped at step 1"),
            (&[('S', Some(2), 0), ('S', None, 9)], "worker-0", false, "went quiet 9s before"),
            (&[('S', Some(2), 0), ('S', Some(2), 1)], "", false, "No replica stands out"),
            (&[('S', None, 0)], "worker-0", true, "no step for 1m."),
        ] {
            let report = report(workers);
            assert_eq!((report.suspect.as_str(), report.blames_node), (suspect, blames_node), "{workers:?}");
            assert!(report.message.contains(evidence), "{}", report.message);
        }
    }

    #[test]
    fn the_stacks_of_a_large_job_are_few_and_include_the_suspects() {
        let mut workers = vec![('S', None, 0); 100];
        workers[77].0 = 'T';
        let stacks = report(&workers).stacks;
        assert_eq!(Vec::from_iter(stacks.keys()), ["worker-0", "worker-1", "worker-2", "worker-77"]);
    }
}
