//! Finds the nodes on which jobs keep failing although the same programs succeed elsewhere.
//!
//! Counting failures by node is not enough: a broken sweep of a thousand jobs fails on every node, and most often on
//! the emptiest. So a failure counts against its node only once the same program has done well on other nodes, and it
//! counts for less the more nodes that program has failed on. A node is sick when such failures come from several jobs
//! of at least two users, and are together too unlikely to be chance. A success on the node clears its record.
//!
//! For example, two jobs of ana and one of ben fail on `node-3`, and their retries succeed on other nodes. None of the
//! three programs has failed anywhere else, so each failure had a chance of about 1% of being the program's own fault.
//! The chance for all three is one in a million, and `node-3` is quarantined.
//!
//! The records are kept in the leader's memory only. A new leader starts with none, which can only delay a quarantine.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet, VecDeque},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use jiff::Timestamp;
use serde::Deserialize;

use crate::{
    domain::{
        Result,
        base::{
            error::{AtField, require},
            id::{AttemptId, TaskId},
            time, yaml,
        },
        summarize_names,
    },
    proto::{Attempt, Reason, Task, TaskKind},
};

const MAX_REMEMBERED_FAILURES: usize = 4096;
const FAILURE_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// How many good runs of a program are counted for one failure. More would say little about the program.
const MAX_GOOD_RUNS: usize = 10;
/// A pseudo-count that is added to a program's failing nodes, so that the chance of its own fault is never 0.
const FAILING_NODES_PSEUDO_COUNT: f64 = 0.01;
/// A node is sick if its failures are at most this likely to be the programs' own.
const MAX_CHANCE_OF_PROGRAM_FAULT: f64 = 2e-6;
/// A running attempt counts as a good run once it has run this long, and twice as long as the attempt that failed.
const MIN_GOOD_RUN_TIME: Duration = Duration::from_secs(10 * 60);

/// The `scheduler.quarantine` section of the configuration.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QuarantineSettings {
    /// How many different jobs must fail on a node.
    #[serde(deserialize_with = "yaml::count")]
    pub min_failures: u16,
    /// How long a node stays quarantined.
    #[serde(deserialize_with = "yaml::duration")]
    pub duration: Duration,
    /// The largest share of the nodes that may be quarantined at once. With 0, no node is ever quarantined.
    #[serde(deserialize_with = "yaml::count")]
    pub max_percent: u16,
}

impl Default for QuarantineSettings {
    fn default() -> Self {
        Self { min_failures: 3, duration: Duration::from_secs(4 * 3600), max_percent: 10 }
    }
}

impl QuarantineSettings {
    pub fn validate(&self) -> Result<()> {
        require(self.min_failures >= 2, || "must be at least 2".into()).at_field("min_failures")?;
        require(self.max_percent <= 50, || "must be from 0 to 50".into()).at_field("max_percent")
    }

    /// How many of `node_count` nodes may be quarantined at once. A small cluster may lose one node, but not its last.
    pub fn max_quarantined(&self, node_count: usize) -> usize {
        let may_quarantine = self.max_percent > 0 && node_count >= 2;
        if may_quarantine { (node_count * usize::from(self.max_percent) / 100).max(1) } else { 0 }
    }
}

/// How an attempt of a job has gone so far.
#[derive(Debug, Clone, PartialEq)]
pub enum RunOutcome {
    Running,
    Succeeded,
    FailedOn(String),
}

/// One attempt of a job, as evidence about its nodes.
#[derive(Debug, Clone)]
pub struct JobRun {
    pub attempt: AttemptId,
    pub owner: String,
    /// A number that is the same for jobs which run the same program, such as the jobs of a sweep.
    pub program: u64,
    /// The attempt's nodes, each with the number of GPUs that the attempt had there.
    pub gpus_by_node: BTreeMap<String, u64>,
    pub admitted_at: Timestamp,
    pub outcome: RunOutcome,
}

impl JobRun {
    /// Describes a job's latest attempt. Returns `None` if the attempt says nothing about the health of its nodes.
    pub fn from_task(task: &Task) -> Option<Self> {
        let attempt = task.attempts.last().filter(|_| task.kind() == TaskKind::Job)?;
        let outcome = match attempt.reason() {
            Reason::Unspecified if attempt.start_time.is_some() && attempt.kept_exit_code.is_none() => {
                RunOutcome::Running
            }
            Reason::Completed => RunOutcome::Succeeded,
            _ => RunOutcome::FailedOn(node_that_may_have_failed(attempt)?.to_owned()),
        };

        let mut gpus_by_node = BTreeMap::new();
        for replica in &attempt.replicas {
            let gpus = replica.resources.as_ref().map_or(0, |resources| resources.gpus().unsigned_abs());
            *gpus_by_node.entry(replica.node.clone()).or_default() += u64::from(gpus);
        }
        // The variables are left out, because the jobs of a sweep differ in them.
        let spec = task.spec.as_ref()?;
        let gpus: u64 = gpus_by_node.values().sum();
        let mut hasher = DefaultHasher::new();
        (&task.owner, &spec.image, spec.command_or_args(), &spec.script, &spec.code, &spec.setup, gpus)
            .hash(&mut hasher);
        Some(Self {
            attempt: AttemptId { task: task.id.parse().ok()?, number: attempt.number },
            owner: task.owner.clone(),
            program: hasher.finish(),
            gpus_by_node,
            admitted_at: time::from_proto(attempt.create_time)?,
            outcome,
        })
    }
}

/// Returns the node on which an attempt has failed, if a broken node can cause such a failure and still look healthy to
/// Kubernetes.
fn node_that_may_have_failed(attempt: &Attempt) -> Option<&str> {
    use Reason::*;
    let node = match attempt.reason() {
        NonzeroExit | SetupFailed | Sigkill | Stalled | CommandNotStarted | RejectedByNode => &attempt.failed_node,
        ImageUnavailable | VolumeProblem | StartDeadline => {
            let late_replicas = attempt.replicas.iter().filter(|replica| replica.start_time.is_none());
            let mut nodes = BTreeSet::from_iter(late_replicas.map(|replica| &replica.node));
            nodes.pop_first().filter(|_| nodes.is_empty())?
        }
        _ => return None,
    };
    Some(node.as_str()).filter(|node| !node.is_empty())
}

/// A failure of one attempt on one node.
struct NodeFailure {
    node: String,
    job: TaskId,
    owner: String,
    program: u64,
    gpus: u64,
    time: Timestamp,
    run_time: Duration,
    /// The attempts of the same program that have done well since, without the node.
    good_runs: HashSet<AttemptId>,
    /// Whether a job has done well on the node since. The failure then counts only against the program.
    is_node_cleared: bool,
}

/// A node that should be quarantined.
#[derive(Debug, Clone, PartialEq)]
pub struct SickNode {
    pub name: String,
    /// The evidence, as a sentence for admins.
    pub reason: String,
}

/// Remembers the recent failures of jobs, and finds the nodes that are to blame for them.
#[derive(Default)]
pub struct SickNodeDetector {
    /// The failures, oldest first.
    failures: VecDeque<NodeFailure>,
}

impl SickNodeDetector {
    /// Takes in one attempt, and returns the nodes that it shows to be sick. Recording a good run again does nothing.
    pub fn record(&mut self, run: &JobRun, settings: &QuarantineSettings, now: Timestamp) -> Vec<SickNode> {
        self.failures.retain(|failure| time::duration_until(now, failure.time) < FAILURE_RETENTION);
        let run_time = time::duration_until(now, run.admitted_at);
        if let RunOutcome::FailedOn(node) = &run.outcome {
            if self.failures.len() == MAX_REMEMBERED_FAILURES {
                self.failures.pop_front();
            }
            self.failures.push_back(NodeFailure {
                node: node.clone(),
                job: run.attempt.task,
                owner: run.owner.clone(),
                program: run.program,
                gpus: run.gpus_by_node.get(node).copied().unwrap_or(0),
                time: now,
                run_time,
                good_runs: HashSet::new(),
                is_node_cleared: false,
            });
            return Vec::new();
        }

        let is_good_run_for = |failure: &NodeFailure| {
            run.outcome == RunOutcome::Succeeded || run_time >= MIN_GOOD_RUN_TIME.max(2 * failure.run_time)
        };
        // A run with fewer GPUs than the failed attempt may have missed the broken GPU.
        for failure in &mut self.failures {
            let has_used_as_much = run.gpus_by_node.get(&failure.node).is_some_and(|gpus| *gpus >= failure.gpus);
            failure.is_node_cleared |= has_used_as_much && run.admitted_at >= failure.time && is_good_run_for(failure);
        }

        let mut suspected_nodes = BTreeSet::new();
        let is_uncleared_failure_of_program =
            |failure: &&mut NodeFailure| failure.program == run.program && !failure.is_node_cleared;
        for failure in self.failures.iter_mut().filter(is_uncleared_failure_of_program) {
            let is_good_run_elsewhere = !run.gpus_by_node.contains_key(&failure.node) && is_good_run_for(failure);
            if is_good_run_elsewhere && failure.good_runs.len() < MAX_GOOD_RUNS && failure.good_runs.insert(run.attempt)
            {
                suspected_nodes.insert(failure.node.clone());
            }
        }
        suspected_nodes.into_iter().filter_map(|node| self.judge_node(node, settings)).collect()
    }

    /// Returns the node as a `SickNode` if the failures on it are enough for a quarantine.
    fn judge_node(&self, node: String, settings: &QuarantineSettings) -> Option<SickNode> {
        let on_node = self.failures.iter().filter(|failure| failure.node == node && !failure.is_node_cleared);
        let evidence = on_node.filter(|failure| !failure.good_runs.is_empty());
        let by_job = BTreeMap::from_iter(evidence.map(|failure| (failure.job, failure)));
        let owners = BTreeSet::from_iter(by_job.values().map(|failure| &failure.owner));
        if by_job.len() < settings.min_failures.into() || owners.len() < 2 {
            return None;
        }

        let chance_of_own_fault = |failure: &&NodeFailure| {
            let elsewhere = self.failures.iter().filter(|other| other.program == failure.program && other.node != node);
            let failing_nodes = HashSet::<_>::from_iter(elsewhere.map(|other| &other.node)).len() as f64;
            (failing_nodes + FAILING_NODES_PSEUDO_COUNT) / (failing_nodes + failure.good_runs.len() as f64)
        };
        // The limit is relaxed for a small `min_failures`, so that this many failures, each with one good run
        // elsewhere, are always enough.
        let max_chance =
            MAX_CHANCE_OF_PROGRAM_FAULT.max(2.0 * FAILING_NODES_PSEUDO_COUNT.powi(settings.min_failures.into()));
        if by_job.values().map(chance_of_own_fault).product::<f64>() > max_chance {
            return None;
        }

        let jobs = Vec::from_iter(by_job.keys().map(|job| job.to_string()[..8].to_owned()));
        let reason = format!(
            "{} jobs of {} users failed on it, and their programs then ran well on other nodes. The jobs are {}.",
            jobs.len(),
            owners.len(),
            summarize_names(&jobs)
        );
        Some(SickNode { name: node, reason })
    }

    pub fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Drops the failures on a node, so that the node starts with a clean record when it returns.
    pub fn forget_node(&mut self, node: &str) {
        self.failures.retain(|failure| failure.node != node);
    }

    /// The nodes with a failure that no good run has cleared yet. The caller should record the running attempts on
    /// these nodes from time to time.
    pub fn suspected_nodes(&self) -> BTreeSet<String> {
        self.failures.iter().filter(|failure| !failure.is_node_cleared).map(|failure| failure.node.clone()).collect()
    }

    /// The jobs with a failure whose program has had no good run yet. A long job may not end for weeks, so the caller
    /// should record the running attempts of these jobs from time to time.
    pub fn jobs_awaiting_good_run(&self) -> BTreeSet<TaskId> {
        let is_awaiting = |failure: &&NodeFailure| !failure.is_node_cleared && failure.good_runs.is_empty();
        self.failures.iter().filter(is_awaiting).map(|failure| failure.job).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::base::id::derive_uuid;

    /// Records runs, each written `OWNER JOB PROGRAM NODE GPUS OUTCOME`, and returns the nodes that were found sick.
    fn sick_nodes<S: AsRef<str>>(runs: impl IntoIterator<Item = S>) -> Vec<String> {
        let mut detector = SickNodeDetector::default();
        let mut sick = Vec::new();
        for (number, run) in (1..).zip(runs) {
            let [owner, job, program, node, gpus, outcome] = Vec::from_iter(run.as_ref().split(' '))[..] else {
                panic!()
            };
            let admitted_at = Timestamp::from_second(i64::from(number) * 3600).unwrap();
            let (outcome, minutes) = match outcome {
                "fails" => (RunOutcome::FailedOn(node.into()), 1),
                "succeeds" => (RunOutcome::Succeeded, 1),
                minutes => (RunOutcome::Running, minutes.parse().unwrap()),
            };
            let run = JobRun {
                attempt: AttemptId { task: TaskId(derive_uuid(job)), number },
                owner: owner.into(),
                program: program.parse().unwrap(),
                gpus_by_node: [(node.to_owned(), gpus.parse().unwrap())].into(),
                admitted_at,
                outcome,
            };
            let now = admitted_at + Duration::from_secs(60 * minutes);
            sick.extend(detector.record(&run, &QuarantineSettings::default(), now).into_iter().map(|node| node.name));
        }
        sick
    }

    const TWO_FAILURES: [&str; 4] =
        ["ana a 1 bad 8 fails", "ana a 1 good 8 succeeds", "ana b 2 bad 8 fails", "ana b 2 good 8 succeeds"];

    #[test]
    fn a_node_is_sick_once_three_jobs_of_two_users_have_failed_on_it_and_done_well_elsewhere() {
        for (later_runs, is_sick) in [
            (&["ben c 3 bad 8 fails", "ben c 3 good 8 succeeds"][..], true),
            (&["ben c 3 bad 8 fails", "ben c 3 good 8 10"], true),
            (&["ben c 3 bad 8 fails", "ben c 3 good 8 9"], false),
            (&["ben c 3 bad 8 fails"], false),
            (&["ben c 3 bad 8 fails", "ben d 4 good 8 succeeds"], false),
            (&["ana c 3 bad 8 fails", "ana c 3 good 8 succeeds"], false),
            (&["ben c 3 bad 8 fails", "ben c 3 other 8 fails", "ben c 3 good 8 succeeds"], false),
            (&["cy d 4 bad 8 succeeds", "ben c 3 bad 8 fails", "ben c 3 good 8 succeeds"], false),
            (&["cy d 4 bad 1 succeeds", "ben c 3 bad 8 fails", "ben c 3 good 8 succeeds"], true),
        ] {
            let expected = if is_sick { vec!["bad"] } else { vec![] };
            assert_eq!(sick_nodes(TWO_FAILURES.iter().chain(later_runs)), expected, "{later_runs:?}");
        }
    }

    #[test]
    fn one_users_program_quarantines_no_node_however_it_fails() {
        let runs =
            (0..100).flat_map(|job| [format!("ana {job} 1 bad 8 fails"), format!("ana {job} 1 good 8 succeeds")]);
        assert_eq!(sick_nodes(runs), [""; 0]);
    }

    #[test]
    fn programs_that_fail_at_random_quarantine_no_node() {
        let mut random = fastrand::Rng::with_seed(1);
        let runs = (0..3000).map(|job| {
            let user = job % 5;
            let outcome = if random.f64() < 0.3 { "fails" } else { "succeeds" };
            format!("user{user} {job} {user} node{} 8 {outcome}", random.u8(..20))
        });
        assert_eq!(sick_nodes(runs), [""; 0]);
    }

    #[test]
    fn the_share_of_quarantined_nodes_is_bounded() {
        let max = |max_percent, nodes| QuarantineSettings { max_percent, ..Default::default() }.max_quarantined(nodes);
        assert_eq!([max(10, 1), max(10, 2), max(10, 19), max(10, 2000), max(0, 2000)], [0, 1, 1, 200, 0]);
    }
}
