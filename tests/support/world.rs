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
        amount::Amount,
        id::TaskId,
        node::{Capacity, Node},
        shape::Shape,
        time,
        vc::{Vc, VcId},
    },
    proto::{Task, TaskKind, TaskSpec, VirtualCluster},
    scheduler::{Ask, Claim, Decision, Mark, Rank, Scheduler, Settings, Span, Standing, Tenure},
};

/// Since the world began.
pub type Millis = i64;

pub fn at(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(1_800_000_000_000 + time).unwrap()
}

pub fn millis(time: Timestamp) -> Millis {
    time.as_millisecond() - at(0).as_millisecond()
}

pub fn id(job: usize) -> TaskId {
    TaskId(uuid::Uuid::from_u128(job as u128 + 1))
}

pub fn number(task: TaskId) -> usize {
    task.0.as_u128() as usize - 1
}

/// With 64 CPUs and 512 GiB.
pub fn node(name: impl ToString, gpu_type: &str, gpus: u64) -> Node {
    let offer = Amount { gpus, cpu_millis: 64_000, memory_bytes: 512 << 30, replicas: 110 };
    Node { name: name.to_string(), gpu_type: Some(gpu_type.into()), offer, ready: true, ..Node::default() }
}

pub fn ask(vc: i64, owner: &str, kind: TaskKind, spec: TaskSpec) -> Arc<Ask> {
    let (preemptible, run_time) =
        (spec.preemptible(), spec.max_run_time.as_deref().map(|text| time::duration(text).unwrap()));
    let shape = Arc::new(Shape::of(&Task { spec: Some(spec), ..Task::default() }));
    Arc::new(Ask::new((VcId(vc), owner.to_owned()), kind, preemptible, shape, run_time))
}

pub struct Job {
    pub ask: Arc<Ask>,
    pub priority: i32,
    pub submitted: Millis,
    /// How long each attempt runs if it is left to, and how long it takes to stop.
    pub length: Millis,
    pub grace: Millis,
    pub standing: Standing,
    pub attempts: i32,
    /// Of its latest attempt.
    pub started: Option<Millis>,
    pub ended: Option<Millis>,
    /// If it saves when it is told to stop: from when to when its earlier attempts worked.
    pub saved: Option<Vec<(Millis, Millis)>>,
    /// Whether it goes back to the queue once it has stopped.
    pub returns: bool,
}

pub struct World {
    pub scheduler: Scheduler,
    pub settings: Settings,
    pub now: Millis,
    pub capacity: Capacity,
    pub vcs: BTreeMap<i64, Vc>,
    pub jobs: Vec<Job>,
    pub spans: Vec<Span>,
    /// When an attempt of a job is gone.
    ends: BinaryHeap<Reverse<(Millis, usize, i32)>>,
    wake: Option<Millis>,
}

impl World {
    pub fn new(settings: Settings, nodes: impl IntoIterator<Item = Node>) -> Self {
        let (now, vcs, jobs, spans, ends, wake) = Default::default();
        let (scheduler, capacity) = (Scheduler::new(settings.clone()), Capacity::of(nodes));
        Self { scheduler, settings, now, capacity, vcs, jobs, spans, ends, wake }
    }

    pub fn set_vcs(&mut self, vcs: impl IntoIterator<Item = VirtualCluster>) {
        self.vcs.extend(vcs.into_iter().map(|vc| (vc.uid, Vc::parse(vc).unwrap())));
        self.scheduler.set_rules(self.vcs.values());
    }

    pub fn set(&mut self, job: usize, standing: Standing) {
        self.scheduler.set(id(job), standing.clone());
        self.jobs[job].standing = standing;
    }

    pub fn queue(&mut self, job: usize, mark: Mark, not_before: Option<Timestamp>) {
        let Job { ask, priority, submitted, .. } = &self.jobs[job];
        let rank = Rank { priority: Reverse(*priority), place: job as i64 };
        self.set(job, Standing::Waits(Claim { ask: ask.clone(), rank, submitted: at(*submitted), not_before, mark }));
    }

    pub fn submit(&mut self, ask: Arc<Ask>, priority: i32, length: Millis, grace: Millis) -> usize {
        let (submitted, standing) = (self.now, Standing::Absent);
        self.jobs.push(Job {
            ask,
            priority,
            submitted,
            length,
            grace,
            standing,
            attempts: 0,
            started: None,
            ended: None,
            saved: None,
            returns: false,
        });
        self.queue(self.jobs.len() - 1, Mark::None, None);
        self.jobs.len() - 1
    }

    /// With `returns`, it is queued again once it is gone.
    pub fn stop(&mut self, job: usize, returns: bool) {
        self.jobs[job].returns = returns;
        match self.jobs[job].standing.clone() {
            Standing::Holds(tenure) if !tenure.stopping => {
                let (it, start) = (&mut self.jobs[job], millis(tenure.admitted));
                if let Some(saved) = &mut it.saved {
                    saved.push((start, self.now));
                    it.length -= self.now - start;
                }
                self.ends.push(Reverse((self.now + it.grace, job, tenure.attempt)));
                self.set(job, Standing::Holds(Tenure { stopping: true, ..tenure }));
            }
            Standing::Waits(_) if !returns => self.set(job, Standing::Absent),
            _ => {}
        }
    }

    /// Its attempt is gone.
    pub fn release(&mut self, job: usize) {
        let Standing::Holds(Tenure { ask, admitted, stopping, .. }) = &self.jobs[job].standing else { return };
        let span = Span {
            vc: ask.demand.vc,
            owner: ask.owner.clone(),
            gpus: ask.demand.need.gpus,
            start: *admitted,
            end: at(self.now),
        };
        self.scheduler.charge(&span);
        self.spans.push(span);
        if *stopping && self.jobs[job].returns {
            self.queue(job, Mark::None, None);
        } else {
            self.jobs[job].ended = Some(self.now);
            self.set(job, Standing::Absent);
        }
    }

    pub fn decide(&mut self) -> Vec<Decision> {
        let outcome = self.scheduler.decide(&self.capacity, at(self.now));
        self.wake = outcome.wake.map(millis);
        outcome.decisions
    }

    pub fn carry_out(&mut self, decision: Decision) {
        let job = number(decision.task());
        let Standing::Waits(claim) = self.jobs[job].standing.clone() else {
            panic!("{decision:?} is for no waiting task")
        };
        let mark = match decision {
            Decision::Admit(_, assignment) => {
                let (it, now) = (&mut self.jobs[job], at(self.now));
                (it.attempts, it.started) = (it.attempts + 1, Some(self.now));
                let limit = it.ask.run_time.unwrap_or(Duration::from_secs(1 << 40)).as_millis() as Millis;
                self.ends.push(Reverse((self.now + it.length.min(limit), job, it.attempts)));
                let (Claim { ask, rank, .. }, attempt) = (claim, it.attempts);
                let tenure =
                    Tenure { ask, rank, attempt, assignment, admitted: now, started: Some(now), stopping: false };
                return self.set(job, Standing::Holds(tenure));
            }
            Decision::Evict(eviction) => {
                eviction.victims.iter().for_each(|victim| self.stop(number(victim.task), true));
                Mark::Heir(eviction.assignment.into())
            }
            Decision::Reserve(_) => Mark::Reserved,
            Decision::SetAside(_, cause) => Mark::Aside(cause.reason),
            Decision::Restore(_) => Mark::None,
        };
        // As in the store, what changes nothing makes no event.
        if mark != claim.mark {
            self.set(job, Standing::Waits(Claim { mark, ..claim }));
        }
    }

    /// Decides until there is nothing more to. `check` sees each decision before it is carried out.
    pub fn settle(&mut self, mut check: impl FnMut(&Self, &Decision)) {
        for _ in 0..100_000 {
            let decisions = self.decide();
            if decisions.is_empty() && self.wake != Some(self.now) {
                return;
            }
            for decision in decisions {
                check(self, &decision);
                self.carry_out(decision);
            }
        }
        panic!("the scheduler does not come to rest at {}", self.now);
    }

    /// Goes on to the next end or wake-up, but not past `limit`. Returns whether there was one.
    pub fn advance(&mut self, limit: Millis) -> bool {
        let is_stale = |jobs: &[Job], job: usize, attempt| !matches!(&jobs[job].standing, Standing::Holds(it) if it.attempt == attempt);
        while self.ends.peek().is_some_and(|Reverse((_, job, attempt))| is_stale(&self.jobs, *job, *attempt)) {
            self.ends.pop();
        }
        let next = self.ends.peek().map(|end| end.0.0).into_iter().chain(self.wake).min().filter(|next| *next <= limit);
        self.now = next.or((limit < Millis::MAX).then_some(limit)).unwrap_or(self.now);
        while let Some(&Reverse((_, job, attempt))) = self.ends.peek().filter(|end| end.0.0 <= self.now) {
            self.ends.pop();
            if !is_stale(&self.jobs, job, attempt) {
                self.release(job);
            }
        }
        next.is_some()
    }

    /// With `Millis::MAX`, until nothing more happens.
    pub fn run_until(&mut self, limit: Millis, mut check: impl FnMut(&Self, &Decision)) {
        self.settle(&mut check);
        while self.advance(limit) {
            self.settle(&mut check);
        }
    }
}
