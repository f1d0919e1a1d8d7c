//! Checks the invariants that the scheduler's decisions must keep in any history.
//!
//! The checks are a second, deliberately plain model of the rules. They recompute everything from the tasks' scheduling
//! states, and use none of the scheduler's indexes or caches. `simulation.rs` calls them for every decision.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use marshalyard::{
    domain::{
        base::amount::{ResourceAmount, ResourceDimension},
        cluster::{
            node::{ClusterCapacity, ClusterNode},
            shape::TaskShape,
        },
        tenancy::quota::counts_against,
    },
    proto::Assignment,
    scheduler::{
        LastDecision, LiveAttempt, Preemption, Scheduler, SchedulingDecision, SchedulingRequest, SchedulingState,
        WaitingTask,
    },
};

use super::DEVICE;
use crate::support::world::{SimulatedCluster, job_index, job_task_id, millis_since_start, timestamp_at};

/// Returns every live attempt with its job's number.
pub fn live_attempts(cluster: &SimulatedCluster) -> impl Iterator<Item = (usize, &LiveAttempt)> {
    cluster.jobs.iter().enumerate().filter_map(|(index, job)| match &job.scheduling_state {
        SchedulingState::Live(attempt) => Some((index, attempt)),
        _ => None,
    })
}

/// Returns the request and the assignment of every live attempt.
pub fn live_assignments(cluster: &SimulatedCluster) -> impl Iterator<Item = (&SchedulingRequest, &Assignment)> {
    live_attempts(cluster).map(|(_, attempt)| (&*attempt.request, &attempt.assignment))
}

/// Returns the request and the assignment of every preemptor that waits for its victims to stop.
fn preemptor_assignments(cluster: &SimulatedCluster) -> impl Iterator<Item = (&SchedulingRequest, &Assignment)> {
    cluster.jobs.iter().filter_map(|job| match &job.scheduling_state {
        SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::Preemptor(assignment), .. }) => {
            Some((&*job.request, &**assignment))
        }
        _ => None,
    })
}

/// Returns the resources that `tasks` and pods outside Marshalyard together use on each node.
pub fn load_by_node<'a>(
    cluster: &'a SimulatedCluster,
    tasks: impl Iterator<Item = (&'a SchedulingRequest, &'a Assignment)>,
) -> BTreeMap<&'a str, ResourceAmount> {
    let mut load =
        BTreeMap::from_iter(cluster.capacity.nodes().iter().map(|node| (&*node.name, node.used_by_other_pods)));
    for (request, assignment) in tasks {
        for group in &request.shape.groups {
            for rank in &group.ranks {
                load.entry(&assignment.nodes[*rank]).and_modify(|sum| *sum = sum.saturating_add(group.requested));
            }
        }
    }
    load
}

/// Returns whether a task fits on its assigned nodes and within its quota while `others` hold their resources.
fn fits(
    cluster: &SimulatedCluster,
    (request, assignment): (&SchedulingRequest, &Assignment),
    others: &[(&SchedulingRequest, &Assignment)],
) -> bool {
    let all_tasks = || others.iter().copied().chain([(request, assignment)]);
    // Overuse of a resource that the task does not need is no reason to refuse the task.
    let is_within = |needed: ResourceAmount, used: ResourceAmount, limit: ResourceAmount| {
        ResourceDimension::ALL
            .into_iter()
            .all(|dimension| needed.get(dimension) == 0 || used.get(dimension) <= limit.get(dimension))
    };

    let load = load_by_node(cluster, all_tasks());
    let fits_nodes = request.shape.groups.iter().all(|group| {
        let is_assigned = |node: &&ClusterNode| group.ranks.iter().any(|rank| assignment.nodes[*rank] == node.name);
        let mut nodes = cluster.capacity.nodes().iter().filter(is_assigned);
        nodes.all(|node| is_within(group.requested, load[&*node.name], node.allocatable))
    });

    let devices_on = |node: &ClusterNode, (request, assignment): (&SchedulingRequest, &Assignment)| -> u64 {
        let replicas = request.shape.groups.iter().flat_map(|group| group.ranks.iter().map(move |rank| (group, *rank)));
        replicas
            .filter(|(_, rank)| assignment.nodes[*rank] == node.name)
            .map(|(group, _)| group.extended.get(DEVICE))
            .sum()
    };
    let fits_devices = cluster.capacity.nodes().iter().all(|node| {
        devices_on(node, (request, assignment)) == 0
            || all_tasks().map(|task| devices_on(node, task)).sum::<u64>() <= node.extended_allocatable.get(DEVICE)
    });

    let quota = &cluster.vcs[&request.demand.vc.0].quota;
    let is_preemptible = request.demand.is_preemptible;
    let quota_key = quota.quota_key(is_preemptible, &assignment.gpu_type);
    let peers = all_tasks()
        .filter(|(other, _)| other.demand.vc == request.demand.vc && other.demand.is_preemptible == is_preemptible);
    let quota_use_of = |(peer, peer_assignment): (&SchedulingRequest, &Assignment)| ResourceAmount {
        gpus: if counts_against(quota_key, &peer_assignment.gpu_type) { peer.demand.requested.gpus } else { 0 },
        ..peer.demand.requested
    };
    let used_quota = peers.map(quota_use_of).fold(ResourceAmount::default(), ResourceAmount::saturating_add);

    fits_nodes
        && fits_devices
        && is_within(request.demand.requested, used_quota, quota.limit(is_preemptible, &assignment.gpu_type))
}

/// Checks that every replica has a node that it may run on, and that the node has the assigned GPU type if the replica
/// needs GPUs. A gang that requires a rack must be in one rack.
fn check_gang(cluster: &SimulatedCluster, shape: &TaskShape, assignment: &Assignment) {
    assert_eq!(assignment.nodes.len() as u64, shape.requested.replicas, "a gang is not whole");
    assert!(shape.gpu_type.is_empty() || shape.gpu_type == assignment.gpu_type);

    let racks = assignment.nodes.iter().map(|name| cluster.capacity.node(name).unwrap().labels.get("rack"));
    assert!(shape.topology.required.is_none() || BTreeSet::from_iter(racks).len() == 1, "a gang has left its rack");

    for group in &shape.groups {
        for rank in &group.ranks {
            let node = cluster.capacity.nodes().iter().find(|node| node.name == assignment.nodes[*rank]).unwrap();
            assert!(
                group.preference_score(node).is_ok()
                    && (group.requested.gpus == 0 || node.gpu_type.as_ref() == Some(&assignment.gpu_type))
            );
        }
    }
}

/// Checks that a preemption makes the preemptor fit, that each victim may be preempted, and that no victim could be
/// spared.
fn check_preemption(cluster: &SimulatedCluster, Preemption { preemptor, assignment, victims }: &Preemption) {
    let preemptor = &cluster.jobs[job_index(*preemptor)];
    let min_run_time = cluster.settings.min_run_time.as_millis() as i64;
    // An attempt that is stopping, or that reaches its time limit within `min_run_time`, frees its resources anyway.
    let is_leaving = |attempt: &LiveAttempt| {
        attempt.is_stopping
            || attempt.request.max_run_time.is_some_and(|limit| {
                millis_since_start(attempt.admitted_at) + limit.as_millis() as i64 <= cluster.now + min_run_time
            })
    };
    let is_any_leaving = live_attempts(cluster).any(|(_, attempt)| is_leaving(attempt));

    // Whether the preemptor fits once all victims but `spared` have gone.
    let fits_sparing = |spared: Option<usize>| {
        let stays = |job| spared == Some(job) || victims.iter().all(|victim| job_index(victim.task) != job);
        let staying = live_attempts(cluster)
            .filter(|(job, attempt)| stays(*job) && !is_leaving(attempt))
            .map(|(_, attempt)| (&*attempt.request, &attempt.assignment));
        let others = Vec::from_iter(staying.chain(preemptor_assignments(cluster)));
        fits(cluster, (&preemptor.request, assignment), &others)
    };
    assert!(fits_sparing(None), "the eviction is in vain");

    // The scheduling states do not show two kinds of promise: the resources promised to tasks that wait for others to
    // leave, and the free GPUs that a preemptible task must leave to a preemptible task of another virtual cluster.
    let demand = &preemptor.request.demand;
    let has_rival = cluster.jobs.iter().any(|job| {
        let is_queued = matches!(
            job.scheduling_state,
            SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::None | LastDecision::Reserved, .. })
        );
        is_queued && job.request.demand.is_preemptible && job.request.demand.vc != demand.vc
    });
    let may_have_hidden_promises = (demand.is_preemptible && has_rival) || is_any_leaving;

    for job in victims.iter().map(|victim| job_index(victim.task)) {
        let victim = &cluster.jobs[job];
        let victim_vc = victim.request.demand.vc;
        let SchedulingState::Live(attempt) = &victim.scheduling_state else { panic!("{job} does not run") };
        assert!(
            victim.request.demand.is_preemptible
                && !is_leaving(attempt)
                && millis_since_start(attempt.admitted_at) + min_run_time <= cluster.now
        );

        // A preemptible task preempts only a lower priority in its own virtual cluster, or a task of a virtual cluster
        // that is past its quota.
        if demand.is_preemptible && demand.vc == victim_vc {
            assert!(victim.priority < preemptor.priority);
        } else if demand.is_preemptible {
            let quota = &cluster.vcs[&demand.vc.0].quota;
            assert!(demand.requested.gpus <= quota.total_gpus(), "it reclaims what is not its own");

            let victim_quota = &cluster.vcs[&victim_vc.0].quota;
            let quota_key = victim_quota.quota_key(false, &attempt.assignment.gpu_type);
            let held_gpus: u64 = live_assignments(cluster)
                .chain(preemptor_assignments(cluster))
                .filter(|(request, held)| request.demand.vc == victim_vc && counts_against(quota_key, &held.gpu_type))
                .map(|(request, _)| request.demand.requested.gpus)
                .sum();
            let is_past_quota = held_gpus > victim_quota.gpus.get(quota_key).copied().unwrap_or(0);
            assert!(is_past_quota || is_any_leaving, "{job} is within its team's quota");
        }

        if !may_have_hidden_promises {
            assert!(!fits_sparing(Some(job)), "{job} could have been spared, of {victims:?}");
        }
    }
}

/// Checks one decision against the state of the cluster before the decision is applied.
pub fn check_decision(cluster: &SimulatedCluster, decision: &SchedulingDecision) {
    let job = &cluster.jobs[job_index(decision.task())];
    match decision {
        SchedulingDecision::Admit(_, assignment) => {
            check_gang(cluster, &job.request.shape, assignment);
            let others = Vec::from_iter(live_assignments(cluster));
            assert!(fits(cluster, (&job.request, assignment), &others), "{decision:?} overcommits a node or a quota");
            assert!(!cluster.vcs[&job.request.demand.vc.0].message().drained);
            if let SchedulingState::Waiting(WaitingTask { last_decision: LastDecision::Preemptor(promised), .. }) =
                &job.scheduling_state
            {
                assert_eq!(**promised, *assignment);
            }
        }
        SchedulingDecision::Preempt(preemption) => {
            check_gang(cluster, &job.request.shape, &preemption.assignment);
            check_preemption(cluster, preemption);
        }
        SchedulingDecision::SetAside(..) => {
            assert!(job.request.shape.groups.len() > 1 || !could_ever_start(cluster, &job.request), "{decision:?}")
        }
        SchedulingDecision::Reserve(_) | SchedulingDecision::ReturnToQueue(_) => {}
    }
}

/// Returns whether the task could start on an empty cluster, by trying every node for every replica.
pub fn could_ever_start(cluster: &SimulatedCluster, request: &SchedulingRequest) -> bool {
    /// Returns whether the replicas from `rank` on fit on `nodes`. It backtracks, and leaves `nodes` as they were.
    fn place(request: &SchedulingRequest, rank: usize, gpu_type: &str, nodes: &mut [ClusterNode]) -> bool {
        let Some(group) = request.shape.groups.iter().find(|group| group.ranks.contains(&rank)) else { return true };
        (0..nodes.len()).any(|index| {
            let node = &nodes[index];
            let allocatable_before = nodes[index].allocatable;
            let is_usable = group.preference_score(node).is_ok()
                && (!request.shape.is_bound_to_gpu_type(group)
                    || (gpu_type.is_empty() || node.gpu_type.as_deref() == Some(gpu_type)));
            let devices_before = node.extended_allocatable.clone();
            let left = allocatable_before.checked_sub(group.requested).filter(|_| is_usable);
            let Some((left, devices_left)) =
                left.zip(devices_before.get(DEVICE).checked_sub(group.extended.get(DEVICE)))
            else {
                return false;
            };

            nodes[index].allocatable = left;
            nodes[index].extended_allocatable = Arc::new([(DEVICE.to_owned(), devices_left)].into_iter().collect());
            let fits = place(request, rank + 1, gpu_type, nodes);
            nodes[index].extended_allocatable = devices_before;
            nodes[index].allocatable = allocatable_before;
            fits
        })
    }

    let vc = &cluster.vcs[&request.demand.vc.0];
    let demand = &request.demand;
    let may_use_gpu_type = |gpu_type: &&str| {
        let has_quota_for_type =
            !vc.quota.is_by_type() || demand.requested.gpus == 0 || vc.quota.gpus.contains_key(*gpu_type);
        let is_wanted = demand.gpu_type == *gpu_type || (demand.gpu_type.is_empty() && has_quota_for_type);
        is_wanted && demand.requested.first_lacking_resource(vc.quota.limit(demand.is_preemptible, gpu_type)).is_none()
    };
    let racks: &[_] = if request.shape.topology.required.is_some() { &[Some("1"), Some("2")] } else { &[None] };
    let fits_a_rack = |gpu_type| {
        racks.iter().any(|rack| {
            let mut nodes = cluster.capacity.nodes().to_vec();
            nodes.retain(|node| rack.is_none_or(|rack| node.labels["rack"] == rack));
            place(request, 0, gpu_type, &mut nodes)
        })
    };
    !vc.message().drained && ["a100", "t4"].into_iter().filter(may_use_gpu_type).any(fits_a_rack)
}

/// Returns a new scheduler, as after a restart. It learns the jobs' states in `order`, and nothing of earlier
/// decisions.
pub fn restarted_scheduler(cluster: &SimulatedCluster, order: &[usize]) -> Scheduler {
    let mut scheduler = Scheduler::new(cluster.settings.clone());
    scheduler.set_vc_policies(cluster.vcs.values());
    for job in order {
        scheduler.set_task_state(job_task_id(*job), cluster.jobs[*job].scheduling_state.clone());
    }
    for span in &cluster.usage_spans {
        scheduler.record_fair_share_usage(span);
    }
    scheduler
}

/// Runs cycles until the scheduler has rechecked its whole queue, and returns the decisions of one more cycle.
///
/// The earlier cycles' decisions are dropped, including the decisions that set tasks aside.
pub fn settled_decisions(scheduler: &mut Scheduler, capacity: &ClusterCapacity, now: i64) -> Vec<SchedulingDecision> {
    loop {
        let outcome = scheduler.run_cycle(capacity, timestamp_at(now));
        if outcome.next_cycle_at != Some(timestamp_at(now)) {
            return scheduler.run_cycle(capacity, timestamp_at(now)).decisions;
        }
    }
}
