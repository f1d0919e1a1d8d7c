//! This module simulates a cluster around the real scheduler, in simulated time.
//!
//! The simulation does what the store and the launcher would: it carries out the scheduler's decisions, ends attempts
//! when their time is up, and tells the scheduler of each change. A test submits jobs, calls `run_until`, and then
//! reads when each job started and ended. A job is identified by its index in `SimulatedCluster::jobs`.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use marshalyard::{
    domain::{
        base::{
            amount::ResourceAmount,
            id::{TaskId, VcId},
            time,
        },
        cluster::{
            node::{ClusterCapacity, ClusterNode},
            shape::TaskShape,
            topology::{TopologyLevel, TopologyLevels},
        },
        tenancy::vc::Vc,
    },
    proto::{Attempt, Task, TaskKind, TaskSpec, VirtualCluster},
    scheduler::{
        GpuUsageSpan, LastDecision, LiveAttempt, QueueRank, Scheduler, SchedulerSettings, SchedulingDecision,
        SchedulingRequest, SchedulingState, WaitingTask,
    },
};

/// A duration in milliseconds, or a time in milliseconds since the simulation began.
pub type Millis = i64;

/// Converts a simulated time to a timestamp. `millis_since_start` is the inverse.
pub fn timestamp_at(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(1_800_000_000_000 + time).unwrap()
}

pub fn millis_since_start(time: Timestamp) -> Millis {
    time.as_millisecond() - timestamp_at(0).as_millisecond()
}

/// Returns the task id of the job at an index. `job_index` is the inverse.
pub fn job_task_id(job: usize) -> TaskId {
    TaskId(uuid::Uuid::from_u128(job as u128 + 1))
}

pub fn job_index(task: TaskId) -> usize {
    task.0.as_u128() as usize - 1
}

/// Returns a ready node with `gpus` GPUs, 64 CPUs and 512 GiB of memory.
pub fn gpu_node(name: impl ToString, gpu_type: &str, gpus: u64) -> ClusterNode {
    let allocatable = ResourceAmount { gpus, cpu_millis: 64_000, memory_bytes: 512 << 30, replicas: 110 };
    ClusterNode {
        name: name.to_string(),
        gpu_type: Some(gpu_type.into()),
        allocatable,
        is_ready: true,
        ..ClusterNode::default()
    }
}

/// Returns levels of the network, the widest first, each with a node label of its own name.
pub fn topology_levels(names: &[&str]) -> TopologyLevels {
    TopologyLevels(names.iter().map(|name| TopologyLevel { name: name.to_string(), label: name.to_string() }).collect())
}

/// Builds the scheduler's view of a task that has `spec`, in the virtual cluster whose uid is `vc`.
pub fn scheduling_request(vc: i64, owner: &str, kind: TaskKind, spec: TaskSpec) -> Arc<SchedulingRequest> {
    let preemptible = spec.preemptible();
    let max_run_time = spec.max_run_time.as_deref().map(|text| time::parse_duration(text).unwrap());
    let shape = Arc::new(TaskShape::from_task(&Task { spec: Some(spec.into()), ..Task::default() }));
    Arc::new(SchedulingRequest::new((VcId(vc), owner.to_owned()), kind, preemptible, shape, max_run_time))
}

/// A job's inputs, and what has happened to it so far.
pub struct SimulatedJob {
    pub request: Arc<SchedulingRequest>,
    pub priority: i32,
    pub submitted_at: Millis,
    /// How long the next attempt runs unless it is stopped.
    pub run_duration: Millis,
    /// How long an attempt takes to exit after it is told to stop.
    pub stop_duration: Millis,
    pub scheduling_state: SchedulingState,
    /// The number of attempts that have been admitted.
    pub attempts: i32,
    /// When the latest attempt started.
    pub started_at: Option<Millis>,
    /// When the job's last attempt ended, if the job did not go back to the queue.
    pub ended_at: Option<Millis>,
    /// The start and stop times of the attempts whose work was saved. The field is `None` for a job that saves no
    /// checkpoint when it is told to stop, so that each attempt starts from the beginning.
    pub checkpointed_intervals: Option<Vec<(Millis, Millis)>>,
    /// Whether the job goes back to the queue once its attempt has stopped.
    pub should_requeue: bool,
}

/// The real scheduler, with the nodes, virtual clusters, jobs and clock that it is run against.
pub struct SimulatedCluster {
    pub scheduler: Scheduler,
    pub settings: SchedulerSettings,
    pub now: Millis,
    pub capacity: ClusterCapacity,
    /// The virtual clusters, by uid.
    pub vcs: BTreeMap<i64, Vc>,
    pub jobs: Vec<SimulatedJob>,
    /// The GPU usage of every attempt that has ended.
    pub usage_spans: Vec<GpuUsageSpan>,
    /// The time, job and attempt number of each upcoming end, earliest first. An entry is stale if its attempt has
    /// already ended.
    attempt_ends: BinaryHeap<Reverse<(Millis, usize, i32)>>,
    /// When the scheduler has asked to run its next cycle.
    next_wake_up: Option<Millis>,
}

impl SimulatedCluster {
    pub fn new(settings: SchedulerSettings, nodes: impl IntoIterator<Item = ClusterNode>) -> Self {
        Self {
            scheduler: Scheduler::new(settings.clone()),
            settings,
            now: 0,
            capacity: ClusterCapacity::from_nodes(nodes),
            vcs: BTreeMap::new(),
            jobs: Vec::new(),
            usage_spans: Vec::new(),
            attempt_ends: BinaryHeap::new(),
            next_wake_up: None,
        }
    }

    /// Adds these virtual clusters, replacing any with the same uid.
    pub fn set_vcs(&mut self, vcs: impl IntoIterator<Item = VirtualCluster>) {
        self.vcs.extend(vcs.into_iter().map(|vc| (vc.uid, Vc::parse(vc).unwrap())));
        self.scheduler.set_vc_policies(self.vcs.values());
    }

    /// Records a job's new state, and tells the scheduler.
    pub fn set_scheduling_state(&mut self, job: usize, state: SchedulingState) {
        self.scheduler.set_task_state(job_task_id(job), state.clone());
        self.jobs[job].scheduling_state = state;
    }

    /// Puts a job in the queue at its current priority.
    pub fn enqueue(&mut self, job: usize, last_decision: LastDecision, not_before: Option<Timestamp>) {
        let SimulatedJob { request, priority, submitted_at, .. } = &self.jobs[job];
        let rank = QueueRank { priority: Reverse(*priority), submission_order: job as i64 };
        let waiting = WaitingTask {
            request: request.clone(),
            rank,
            submitted_at: timestamp_at(*submitted_at),
            not_before,
            last_decision,
        };
        self.set_scheduling_state(job, SchedulingState::Waiting(waiting));
    }

    /// Adds a job to the queue, and returns its index.
    pub fn submit(
        &mut self,
        request: Arc<SchedulingRequest>,
        priority: i32,
        run_duration: Millis,
        stop_duration: Millis,
    ) -> usize {
        self.jobs.push(SimulatedJob {
            request,
            priority,
            submitted_at: self.now,
            run_duration,
            stop_duration,
            scheduling_state: SchedulingState::Absent,
            attempts: 0,
            started_at: None,
            ended_at: None,
            checkpointed_intervals: None,
            should_requeue: false,
        });

        let job = self.jobs.len() - 1;
        self.enqueue(job, LastDecision::None, None);
        job
    }

    /// Tells a job's live attempt to stop. With `should_requeue`, the job goes back to the queue once the attempt has
    /// ended. A job that is still waiting is removed from the queue, unless `should_requeue` is set.
    pub fn stop(&mut self, job: usize, should_requeue: bool) {
        self.jobs[job].should_requeue = should_requeue;
        match self.jobs[job].scheduling_state.clone() {
            SchedulingState::Live(live) if !live.is_stopping => {
                let simulated = &mut self.jobs[job];
                let admitted_at = millis_since_start(live.admitted_at);
                if let Some(intervals) = &mut simulated.checkpointed_intervals {
                    intervals.push((admitted_at, self.now));
                    simulated.run_duration -= self.now - admitted_at;
                }
                self.attempt_ends.push(Reverse((self.now + simulated.stop_duration, job, live.attempt)));
                self.set_scheduling_state(job, SchedulingState::Live(LiveAttempt { is_stopping: true, ..live }));
            }
            SchedulingState::Waiting(_) if !should_requeue => self.set_scheduling_state(job, SchedulingState::Absent),
            _ => {}
        }
    }

    /// Ends a job's live attempt, if it has one, and records its GPU usage. The job is then requeued or finished.
    pub fn end_attempt(&mut self, job: usize) {
        let SchedulingState::Live(LiveAttempt { request, admitted_at, is_stopping, .. }) =
            &self.jobs[job].scheduling_state
        else {
            return;
        };

        let span = GpuUsageSpan {
            vc: request.demand.vc,
            owner: request.owner.clone(),
            gpus: request.demand.requested.gpus,
            start: *admitted_at,
            end: timestamp_at(self.now),
        };
        self.scheduler.record_fair_share_usage(&span);
        self.usage_spans.push(span);

        if *is_stopping && self.jobs[job].should_requeue {
            self.enqueue(job, LastDecision::None, None);
        } else {
            self.jobs[job].ended_at = Some(self.now);
            self.set_scheduling_state(job, SchedulingState::Absent);
        }
    }

    /// Ends a job's live attempt as a failure, and queues the job's retry for `backoff` later. With `keeps_nodes`, the
    /// job keeps its nodes meanwhile. The retry avoids `failed_node`, unless that is empty.
    pub fn fail_attempt(&mut self, job: usize, spec: TaskSpec, failed_node: &str, backoff: Millis, keeps_nodes: bool) {
        let SchedulingState::Live(live) = self.jobs[job].scheduling_state.clone() else { panic!("{job} does not run") };
        self.end_attempt(job);

        let avoided_node = live.request.shape.node_hints().unwrap().avoided_node.clone();
        let attempt = Attempt {
            failed_node: failed_node.into(),
            avoided_node,
            start_time: Some(Default::default()),
            ..Attempt::default()
        };
        let shape = TaskShape::from_task(&Task { spec: Some(spec.into()), attempts: vec![attempt], ..Task::default() });
        self.jobs[job].request = SchedulingRequest { shape: shape.into(), ..(*live.request).clone() }.into();
        self.jobs[job].ended_at = None;
        let decision = if keeps_nodes { LastDecision::KeepsNodes(live.assignment.into()) } else { LastDecision::None };
        self.enqueue(job, decision, Some(timestamp_at(self.now + backoff)));
    }

    /// Runs one scheduling cycle, and returns its decisions without carrying them out.
    pub fn decide(&mut self) -> Vec<SchedulingDecision> {
        let outcome = self.scheduler.run_cycle(&self.capacity, timestamp_at(self.now));
        self.next_wake_up = outcome.next_cycle_at.map(millis_since_start);
        outcome.decisions
    }

    /// Carries out one of the scheduler's decisions, as the store would.
    pub fn apply_decision(&mut self, decision: SchedulingDecision) {
        let job = job_index(decision.task());
        let SchedulingState::Waiting(waiting) = self.jobs[job].scheduling_state.clone() else {
            panic!("{decision:?} is for no waiting task")
        };

        let last_decision = match decision {
            SchedulingDecision::Admit(_, assignment) => {
                let simulated = &mut self.jobs[job];
                let now = timestamp_at(self.now);
                simulated.attempts += 1;
                simulated.started_at = Some(self.now);
                let max_run_time =
                    simulated.request.max_run_time.unwrap_or(Duration::from_secs(1 << 40)).as_millis() as Millis;
                let ends_at = self.now + simulated.run_duration.min(max_run_time);
                self.attempt_ends.push(Reverse((ends_at, job, simulated.attempts)));

                let live = LiveAttempt {
                    request: waiting.request,
                    rank: waiting.rank,
                    attempt: simulated.attempts,
                    assignment,
                    admitted_at: now,
                    started_at: Some(now),
                    is_stopping: false,
                    keeps_nodes: false,
                };
                return self.set_scheduling_state(job, SchedulingState::Live(live));
            }
            SchedulingDecision::Preempt(preemption) => {
                preemption.victims.iter().for_each(|victim| self.stop(job_index(victim.task), true));
                LastDecision::Preemptor(preemption.assignment.into())
            }
            SchedulingDecision::Reserve(_) => LastDecision::Reserved,
            SchedulingDecision::SetAside(_, cause) => LastDecision::SetAside(cause.reason),
            SchedulingDecision::ReturnToQueue(_) => LastDecision::None,
        };

        // As in the store, the scheduler is not told of a decision that changes nothing.
        if last_decision != waiting.last_decision {
            self.set_scheduling_state(job, SchedulingState::Waiting(WaitingTask { last_decision, ..waiting }));
        }
    }

    /// Runs scheduling cycles until one decides nothing. `check` sees each decision before it is carried out.
    pub fn decide_until_stable(&mut self, mut check: impl FnMut(&Self, &SchedulingDecision)) {
        for _ in 0..100_000 {
            let decisions = self.decide();
            if decisions.is_empty() && self.next_wake_up != Some(self.now) {
                return;
            }
            for decision in decisions {
                check(self, &decision);
                self.apply_decision(decision);
            }
        }
        panic!("the scheduler does not come to rest at {}", self.now);
    }

    /// Moves the clock to the next event, which is the end of an attempt or a wake-up of the scheduler, and ends the
    /// attempts that are due. Returns whether there was an event at or before `limit`. If there was none, the clock
    /// moves to `limit`, unless `limit` is `Millis::MAX`.
    pub fn advance_time(&mut self, limit: Millis) -> bool {
        while self.attempt_ends.peek().is_some_and(|&Reverse((_, job, attempt))| !self.is_live(job, attempt)) {
            self.attempt_ends.pop();
        }

        let next_end = self.attempt_ends.peek().map(|&Reverse((time, ..))| time);
        let next_event = next_end.into_iter().chain(self.next_wake_up).min().filter(|time| *time <= limit);
        match next_event {
            Some(time) => self.now = time,
            None if limit < Millis::MAX => self.now = limit,
            None => {}
        }

        while let Some(&Reverse((time, job, attempt))) = self.attempt_ends.peek()
            && time <= self.now
        {
            self.attempt_ends.pop();
            if self.is_live(job, attempt) {
                self.end_attempt(job);
            }
        }
        next_event.is_some()
    }

    /// Returns whether `attempt` is the number of the job's live attempt.
    fn is_live(&self, job: usize, attempt: i32) -> bool {
        matches!(&self.jobs[job].scheduling_state, SchedulingState::Live(live) if live.attempt == attempt)
    }

    /// Runs the simulation until the time `limit`, or with `Millis::MAX` until nothing more happens. `check` sees each
    /// decision before it is carried out.
    pub fn run_until(&mut self, limit: Millis, mut check: impl FnMut(&Self, &SchedulingDecision)) {
        self.decide_until_stable(&mut check);
        while self.advance_time(limit) {
            self.decide_until_stable(&mut check);
        }
    }
}
