//! A cluster in simulated time around the real scheduler. It does what the store and the launchers would.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use marshalyard::{
    domain::{
        base::{amount::ResourceAmount, id::TaskId, time},
        cluster::{
            node::{ClusterCapacity, ClusterNode},
            shape::TaskShape,
        },
        tenancy::vc::{Vc, VcId},
    },
    proto::{Task, TaskKind, TaskSpec, VirtualCluster},
    scheduler::{
        GpuUsageSpan, LastDecision, LiveAttempt, QueueRank, Scheduler, SchedulerSettings, SchedulingDecision,
        SchedulingRequest, SchedulingState, WaitingTask,
    },
};

/// Since the world began.
pub type Millis = i64;

pub fn timestamp_at(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(1_800_000_000_000 + time).unwrap()
}

pub fn millis_since_start(time: Timestamp) -> Millis {
    time.as_millisecond() - timestamp_at(0).as_millisecond()
}

pub fn job_task_id(job: usize) -> TaskId {
    TaskId(uuid::Uuid::from_u128(job as u128 + 1))
}

pub fn job_index(task: TaskId) -> usize {
    task.0.as_u128() as usize - 1
}

/// With 64 CPUs and 512 GiB.
pub fn gpu_node(name: impl ToString, gpu_type: &str, gpus: u64) -> ClusterNode {
    let offer = ResourceAmount { gpus, cpu_millis: 64_000, memory_bytes: 512 << 30, replicas: 110 };
    ClusterNode {
        name: name.to_string(),
        gpu_type: Some(gpu_type.into()),
        allocatable: offer,
        is_ready: true,
        ..ClusterNode::default()
    }
}

pub fn scheduling_request(vc: i64, owner: &str, kind: TaskKind, spec: TaskSpec) -> Arc<SchedulingRequest> {
    let (preemptible, run_time) =
        (spec.preemptible(), spec.max_run_time.as_deref().map(|text| time::parse_duration(text).unwrap()));
    let shape = Arc::new(TaskShape::from_task(&Task { spec: Some(spec), ..Task::default() }));
    Arc::new(SchedulingRequest::new((VcId(vc), owner.to_owned()), kind, preemptible, shape, run_time))
}

pub struct SimulatedJob {
    pub request: Arc<SchedulingRequest>,
    pub priority: i32,
    pub submitted_at: Millis,
    /// How long each attempt runs if it is left to, and how long it takes to stop.
    pub run_duration: Millis,
    pub stop_duration: Millis,
    pub scheduling_state: SchedulingState,
    pub attempts: i32,
    /// Of its latest attempt.
    pub started_at: Option<Millis>,
    pub ended_at: Option<Millis>,
    /// If it saves when it is told to stop: from when to when its earlier attempts worked.
    pub checkpointed_intervals: Option<Vec<(Millis, Millis)>>,
    /// Whether it goes back to the queue once it has stopped.
    pub should_requeue: bool,
}

pub struct SimulatedCluster {
    pub scheduler: Scheduler,
    pub settings: SchedulerSettings,
    pub now: Millis,
    pub capacity: ClusterCapacity,
    pub vcs: BTreeMap<i64, Vc>,
    pub jobs: Vec<SimulatedJob>,
    pub usage_spans: Vec<GpuUsageSpan>,
    /// When an attempt of a job is gone.
    attempt_ends: BinaryHeap<Reverse<(Millis, usize, i32)>>,
    next_wake_up: Option<Millis>,
}

impl SimulatedCluster {
    pub fn new(settings: SchedulerSettings, nodes: impl IntoIterator<Item = ClusterNode>) -> Self {
        let (now, vcs, jobs, spans, ends, wake) = Default::default();
        let (scheduler, capacity) = (Scheduler::new(settings.clone()), ClusterCapacity::from_nodes(nodes));
        Self {
            scheduler,
            settings,
            now,
            capacity,
            vcs,
            jobs,
            usage_spans: spans,
            attempt_ends: ends,
            next_wake_up: wake,
        }
    }

    pub fn set_vcs(&mut self, vcs: impl IntoIterator<Item = VirtualCluster>) {
        self.vcs.extend(vcs.into_iter().map(|vc| (vc.uid, Vc::parse(vc).unwrap())));
        self.scheduler.set_vc_policies(self.vcs.values());
    }

    pub fn set_scheduling_state(&mut self, job: usize, standing: SchedulingState) {
        self.scheduler.set_task_state(job_task_id(job), standing.clone());
        self.jobs[job].scheduling_state = standing;
    }

    pub fn enqueue(&mut self, job: usize, mark: LastDecision, not_before: Option<Timestamp>) {
        let SimulatedJob { request: ask, priority, submitted_at: submitted, .. } = &self.jobs[job];
        let rank = QueueRank { priority: Reverse(*priority), submission_order: job as i64 };
        self.set_scheduling_state(
            job,
            SchedulingState::Waiting(WaitingTask {
                request: ask.clone(),
                rank,
                submitted_at: timestamp_at(*submitted),
                not_before,
                last_decision: mark,
            }),
        );
    }

    pub fn submit(&mut self, ask: Arc<SchedulingRequest>, priority: i32, length: Millis, grace: Millis) -> usize {
        let (submitted, standing) = (self.now, SchedulingState::Absent);
        self.jobs.push(SimulatedJob {
            request: ask,
            priority,
            submitted_at: submitted,
            run_duration: length,
            stop_duration: grace,
            scheduling_state: standing,
            attempts: 0,
            started_at: None,
            ended_at: None,
            checkpointed_intervals: None,
            should_requeue: false,
        });
        self.enqueue(self.jobs.len() - 1, LastDecision::None, None);
        self.jobs.len() - 1
    }

    /// With `returns`, it is queued again once it is gone.
    pub fn stop(&mut self, job: usize, returns: bool) {
        self.jobs[job].should_requeue = returns;
        match self.jobs[job].scheduling_state.clone() {
            SchedulingState::Live(tenure) if !tenure.is_stopping => {
                let (it, start) = (&mut self.jobs[job], millis_since_start(tenure.admitted_at));
                if let Some(saved) = &mut it.checkpointed_intervals {
                    saved.push((start, self.now));
                    it.run_duration -= self.now - start;
                }
                self.attempt_ends.push(Reverse((self.now + it.stop_duration, job, tenure.attempt)));
                self.set_scheduling_state(job, SchedulingState::Live(LiveAttempt { is_stopping: true, ..tenure }));
            }
            SchedulingState::Waiting(_) if !returns => self.set_scheduling_state(job, SchedulingState::Absent),
            _ => {}
        }
    }

    /// Its attempt is gone.
    pub fn end_attempt(&mut self, job: usize) {
        let SchedulingState::Live(LiveAttempt { request: ask, admitted_at: admitted, is_stopping: stopping, .. }) =
            &self.jobs[job].scheduling_state
        else {
            return;
        };
        let span = GpuUsageSpan {
            vc: ask.demand.vc,
            owner: ask.owner.clone(),
            gpus: ask.demand.requested.gpus,
            start: *admitted,
            end: timestamp_at(self.now),
        };
        self.scheduler.record_fair_share_usage(&span);
        self.usage_spans.push(span);
        if *stopping && self.jobs[job].should_requeue {
            self.enqueue(job, LastDecision::None, None);
        } else {
            self.jobs[job].ended_at = Some(self.now);
            self.set_scheduling_state(job, SchedulingState::Absent);
        }
    }

    pub fn decide(&mut self) -> Vec<SchedulingDecision> {
        let outcome = self.scheduler.run_cycle(&self.capacity, timestamp_at(self.now));
        self.next_wake_up = outcome.next_cycle_at.map(millis_since_start);
        outcome.decisions
    }

    pub fn apply_decision(&mut self, decision: SchedulingDecision) {
        let job = job_index(decision.task());
        let SchedulingState::Waiting(claim) = self.jobs[job].scheduling_state.clone() else {
            panic!("{decision:?} is for no waiting task")
        };
        let mark = match decision {
            SchedulingDecision::Admit(_, assignment) => {
                let (it, now) = (&mut self.jobs[job], timestamp_at(self.now));
                (it.attempts, it.started_at) = (it.attempts + 1, Some(self.now));
                let limit = it.request.max_run_time.unwrap_or(Duration::from_secs(1 << 40)).as_millis() as Millis;
                self.attempt_ends.push(Reverse((self.now + it.run_duration.min(limit), job, it.attempts)));
                let (WaitingTask { request: ask, rank, .. }, attempt) = (claim, it.attempts);
                let tenure = LiveAttempt {
                    request: ask,
                    rank,
                    attempt,
                    assignment,
                    admitted_at: now,
                    started_at: Some(now),
                    is_stopping: false,
                };
                return self.set_scheduling_state(job, SchedulingState::Live(tenure));
            }
            SchedulingDecision::Preempt(eviction) => {
                eviction.victims.iter().for_each(|victim| self.stop(job_index(victim.task), true));
                LastDecision::Preemptor(eviction.assignment.into())
            }
            SchedulingDecision::Reserve(_) => LastDecision::Reserved,
            SchedulingDecision::SetAside(_, cause) => LastDecision::SetAside(cause.reason),
            SchedulingDecision::ReturnToQueue(_) => LastDecision::None,
        };
        // As in the store, what changes nothing makes no event.
        if mark != claim.last_decision {
            self.set_scheduling_state(job, SchedulingState::Waiting(WaitingTask { last_decision: mark, ..claim }));
        }
    }

    /// Decides until there is nothing more to. `check` sees each decision before it is carried out.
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

    /// Goes on to the next end or wake-up, but not past `limit`. Returns whether there was one.
    pub fn advance_time(&mut self, limit: Millis) -> bool {
        let is_stale = |jobs: &[SimulatedJob], job: usize, attempt| !matches!(&jobs[job].scheduling_state, SchedulingState::Live(it) if it.attempt == attempt);
        while self.attempt_ends.peek().is_some_and(|Reverse((_, job, attempt))| is_stale(&self.jobs, *job, *attempt)) {
            self.attempt_ends.pop();
        }
        let next = self
            .attempt_ends
            .peek()
            .map(|end| end.0.0)
            .into_iter()
            .chain(self.next_wake_up)
            .min()
            .filter(|next| *next <= limit);
        self.now = next.or((limit < Millis::MAX).then_some(limit)).unwrap_or(self.now);
        while let Some(&Reverse((_, job, attempt))) = self.attempt_ends.peek().filter(|end| end.0.0 <= self.now) {
            self.attempt_ends.pop();
            if !is_stale(&self.jobs, job, attempt) {
                self.end_attempt(job);
            }
        }
        next.is_some()
    }

    /// With `Millis::MAX`, until nothing more happens.
    pub fn run_until(&mut self, limit: Millis, mut check: impl FnMut(&Self, &SchedulingDecision)) {
        self.decide_until_stable(&mut check);
        while self.advance_time(limit) {
            self.decide_until_stable(&mut check);
        }
    }
}
