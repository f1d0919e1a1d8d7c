//! What must hold in any history. It is worked out here from the standings alone, in the plainest way.

use std::collections::BTreeMap;

use marshalyard::{
    domain::{
        base::amount::ResourceAmount,
        cluster::{node::ClusterNode, shape::TaskShape},
        tenancy::quota::counts_against,
    },
    proto::Assignment,
    scheduler::{
        LastDecision, LiveAttempt, Preemption, Scheduler, SchedulingDecision, SchedulingRequest, SchedulingState,
        WaitingTask,
    },
};

use crate::support::world::{SimulatedCluster, job_index, job_task_id, millis_since_start, timestamp_at};

pub fn live(world: &SimulatedCluster) -> impl Iterator<Item = (usize, &LiveAttempt)> {
    world.jobs.iter().enumerate().filter_map(|(job, it)| match &it.scheduling_state {
        SchedulingState::Live(tenure) => Some((job, tenure)),
        _ => None,
    })
}

fn heirs(world: &SimulatedCluster) -> impl Iterator<Item = (&SchedulingRequest, &Assignment)> {
    world.jobs.iter().filter_map(|job| match &job.scheduling_state {
        SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::Preemptor(assignment), .. }) => {
            Some((&*job.request, &**assignment))
        }
        _ => None,
    })
}

/// By node, with other people's pods.
pub fn load<'a>(
    world: &'a SimulatedCluster,
    tasks: impl Iterator<Item = (&'a SchedulingRequest, &'a Assignment)>,
) -> BTreeMap<&'a str, ResourceAmount> {
    let mut load =
        BTreeMap::from_iter(world.capacity.nodes().iter().map(|node| (&*node.name, node.used_by_other_pods)));
    for (ask, assignment) in tasks {
        for (group, rank) in ask.shape.groups.iter().flat_map(|group| group.ranks.iter().map(move |rank| (group, rank)))
        {
            load.entry(&assignment.nodes[*rank]).and_modify(|sum| *sum = sum.saturating_add(group.requested));
        }
    }
    load
}

/// Whether a task has its room and its quota beside `others`.
fn fits(
    world: &SimulatedCluster,
    (ask, assignment): (&SchedulingRequest, &Assignment),
    others: &[(&SchedulingRequest, &Assignment)],
) -> bool {
    let all = || others.iter().copied().chain([(ask, assignment)]);
    let (load, quota, preemptible) =
        (load(world, all()), &world.vcs[&ask.demand.vc.0].quota, ask.demand.is_preemptible);
    let key = quota.quota_key(preemptible, &assignment.gpu_type);
    let peers =
        all().filter(|(other, _)| (other.demand.vc, other.demand.is_preemptible) == (ask.demand.vc, preemptible));
    let counted = |(other, it): (&SchedulingRequest, &Assignment)| ResourceAmount {
        gpus: if counts_against(key, &it.gpu_type) { other.demand.requested.gpus } else { 0 },
        ..other.demand.requested
    };
    // A debt in something that it does not need is not its doing.
    let has = |need: ResourceAmount, sum: ResourceAmount, limit: ResourceAmount| {
        marshalyard::domain::base::amount::ResourceDimension::ALL
            .into_iter()
            .all(|part| need.get(part) == 0 || sum.get(part) <= limit.get(part))
    };
    let has_room = ask.shape.groups.iter().all(|group| {
        let nodes = world
            .capacity
            .nodes()
            .iter()
            .filter(|node| group.ranks.iter().any(|rank| assignment.nodes[*rank] == node.name));
        nodes.into_iter().all(|node| has(group.requested, load[&*node.name], node.allocatable))
    });
    let held = peers.map(counted).fold(ResourceAmount::default(), ResourceAmount::saturating_add);
    has_room && has(ask.demand.requested, held, quota.limit(preemptible, &assignment.gpu_type))
}

fn check_gang(world: &SimulatedCluster, shape: &TaskShape, assignment: &Assignment) {
    assert_eq!(assignment.nodes.len() as u64, shape.requested.replicas, "a gang is not whole");
    assert!(shape.gpu_type.is_empty() || shape.gpu_type == assignment.gpu_type);
    for group in &shape.groups {
        for rank in &group.ranks {
            let node = world.capacity.nodes().iter().find(|node| node.name == assignment.nodes[*rank]).unwrap();
            assert!(
                group.preference_score(node).is_ok()
                    && (group.requested.gpus == 0 || node.gpu_type.as_ref() == Some(&assignment.gpu_type))
            );
        }
    }
}

fn check_eviction(world: &SimulatedCluster, Preemption { preemptor: heir, assignment, victims }: &Preemption) {
    let (heir, min_run_time) = (&world.jobs[job_index(*heir)], world.settings.min_run_time.as_millis() as i64);
    let is_leaving = |it: &LiveAttempt| {
        it.is_stopping
            || it.request.max_run_time.is_some_and(|limit| {
                millis_since_start(it.admitted_at) + limit.as_millis() as i64 <= world.now + min_run_time
            })
    };
    let fits_sparing = |spared: Option<usize>| {
        let stays = |job| spared == Some(job) || victims.iter().all(|victim| job_index(victim.task) != job);
        let staying = live(world)
            .filter(|(job, it)| stays(*job) && !is_leaving(it))
            .map(|(_, it)| (&*it.request, &it.assignment));
        fits(world, (&heir.request, assignment), &Vec::from_iter(staying.chain(heirs(world))))
    };
    assert!(fits_sparing(None), "the eviction is in vain");
    for job in victims.iter().map(|victim| job_index(victim.task)) {
        let (victim, SchedulingState::Live(tenure)) = (&world.jobs[job], &world.jobs[job].scheduling_state) else {
            panic!("{job} does not run")
        };
        assert!(
            victim.request.demand.is_preemptible
                && !is_leaving(tenure)
                && millis_since_start(tenure.admitted_at) + min_run_time <= world.now
        );
        if heir.request.demand.is_preemptible && heir.request.demand.vc == victim.request.demand.vc {
            assert!(victim.priority < heir.priority);
        } else if heir.request.demand.is_preemptible {
            let quota = &world.vcs[&heir.request.demand.vc.0].quota;
            assert!(heir.request.demand.requested.gpus <= quota.total_gpus(), "it reclaims what is not its own");
            let (lender, of_lender) = (
                &world.vcs[&victim.request.demand.vc.0].quota,
                live(world).map(|(_, it)| (&*it.request, &it.assignment)).chain(heirs(world)),
            );
            let key = lender.quota_key(false, &tenure.assignment.gpu_type);
            let held = of_lender
                .filter(|(ask, it)| ask.demand.vc == victim.request.demand.vc && counts_against(key, &it.gpu_type));
            let is_past_quota = held.map(|(ask, _)| ask.demand.requested.gpus).sum::<u64>()
                > lender.gpus.get(key).copied().unwrap_or(0);
            assert!(is_past_quota || live(world).any(|(_, it)| is_leaving(it)), "{job} is within its team's quota");
        }
        // The room of those that wait for others to leave is promised without a trace in the standings.
        // Nor does it show which free GPUs a preemptible task must leave to another team's.
        let rivals = world
            .jobs
            .iter()
            .filter(|it| it.request.demand.is_preemptible && it.request.demand.vc != heir.request.demand.vc);
        let has_rival = rivals.into_iter().any(|it| {
            matches!(
                it.scheduling_state,
                SchedulingState::Waiting(WaitingTask {
                    last_decision: LastDecision::None | LastDecision::Reserved,
                    ..
                })
            )
        });
        let is_hidden = (heir.request.demand.is_preemptible && has_rival) || live(world).any(|(_, it)| is_leaving(it));
        if !is_hidden {
            assert!(!fits_sparing(Some(job)), "{job} could have been spared, of {victims:?}");
        }
    }
}

pub fn check_decision(world: &SimulatedCluster, decision: &SchedulingDecision) {
    let job = &world.jobs[job_index(decision.task())];
    match decision {
        SchedulingDecision::Admit(_, assignment) => {
            check_gang(world, &job.request.shape, assignment);
            let others = Vec::from_iter(live(world).map(|(_, it)| (&*it.request, &it.assignment)));
            assert!(fits(world, (&job.request, assignment), &others), "{decision:?} overcommits a node or a quota");
            assert!(!world.vcs[&job.request.demand.vc.0].message().drained);
            if let SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::Preemptor(kept), .. }) =
                &job.scheduling_state
            {
                assert_eq!(**kept, *assignment);
            }
        }
        SchedulingDecision::Preempt(eviction) => {
            check_gang(world, &job.request.shape, &eviction.assignment);
            check_eviction(world, eviction);
        }
        SchedulingDecision::SetAside(..) => {
            assert!(job.request.shape.groups.len() > 1 || !could_ever_start(world, &job.request), "{decision:?}")
        }
        SchedulingDecision::Reserve(_) | SchedulingDecision::ReturnToQueue(_) => {}
    }
}

/// Tries every node for every replica, on an empty cluster.
pub fn could_ever_start(world: &SimulatedCluster, ask: &SchedulingRequest) -> bool {
    fn place(ask: &SchedulingRequest, rank: usize, gpu_type: &str, nodes: &mut [ClusterNode]) -> bool {
        let Some(group) = ask.shape.groups.iter().find(|group| group.ranks.contains(&rank)) else { return true };
        (0..nodes.len()).any(|index| {
            let (node, before) = (&nodes[index], nodes[index].allocatable);
            let is_usable = group.preference_score(node).is_ok()
                && (!ask.shape.is_bound_to_gpu_type(group) || node.has_gpu_type(gpu_type));
            let Some(left) = before.checked_sub(group.requested).filter(|_| is_usable) else { return false };
            nodes[index].allocatable = left;
            let fits = place(ask, rank + 1, gpu_type, nodes);
            nodes[index].allocatable = before;
            fits
        })
    }
    let (vc, demand) = (&world.vcs[&ask.demand.vc.0], &ask.demand);
    let may_have = |gpu_type: &&str| {
        let is_wanted = demand.gpu_type == *gpu_type
            || (demand.gpu_type.is_empty()
                && (!vc.quota.is_by_type() || demand.requested.gpus == 0 || vc.quota.gpus.contains_key(*gpu_type)));
        is_wanted && demand.requested.first_lacking_resource(vc.quota.limit(demand.is_preemptible, gpu_type)).is_none()
    };
    !vc.message().drained
        && ["a100", "t4"]
            .into_iter()
            .filter(may_have)
            .any(|gpu_type| place(ask, 0, gpu_type, &mut world.capacity.nodes().to_vec()))
}

/// A scheduler that is told the standings in this order, and nothing of how they came about.
pub fn restarted(world: &SimulatedCluster, order: &[usize]) -> Scheduler {
    let mut scheduler = Scheduler::new(world.settings.clone());
    scheduler.set_vc_policies(world.vcs.values());
    order.iter().for_each(|job| scheduler.set_task_state(job_task_id(*job), world.jobs[*job].scheduling_state.clone()));
    world.usage_spans.iter().for_each(|span| scheduler.record_fair_share_usage(span));
    scheduler
}

/// What it decides once it has looked at all its lines, but for telling tasks of their obstacles.
pub fn verdict(
    scheduler: &mut Scheduler,
    world: &marshalyard::domain::cluster::node::ClusterCapacity,
    now: i64,
) -> Vec<SchedulingDecision> {
    loop {
        let outcome = scheduler.run_cycle(world, timestamp_at(now));
        if outcome.next_cycle_at != Some(timestamp_at(now)) {
            return scheduler.run_cycle(world, timestamp_at(now)).decisions;
        }
    }
}
