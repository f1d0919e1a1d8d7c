//! What must hold in any history. It is worked out here from the standings alone, in the plainest way.

use std::collections::BTreeMap;

use marshalyard::{
    domain::{amount::Amount, node::Node, quota::counts_against, shape::Shape},
    proto::Assignment,
    scheduler::{Ask, Claim, Decision, Eviction, Mark, Scheduler, Standing, Tenure},
};

use crate::support::world::{World, at, id, millis, number};

pub fn live(world: &World) -> impl Iterator<Item = (usize, &Tenure)> {
    world.jobs.iter().enumerate().filter_map(|(job, it)| match &it.standing {
        Standing::Holds(tenure) => Some((job, tenure)),
        _ => None,
    })
}

fn heirs(world: &World) -> impl Iterator<Item = (&Ask, &Assignment)> {
    world.jobs.iter().filter_map(|job| match &job.standing {
        Standing::Waits(Claim { mark: Mark::Heir(assignment), .. }) => Some((&*job.ask, &**assignment)),
        _ => None,
    })
}

/// By node, with other people's pods.
pub fn load<'a>(world: &'a World, tasks: impl Iterator<Item = (&'a Ask, &'a Assignment)>) -> BTreeMap<&'a str, Amount> {
    let mut load = BTreeMap::from_iter(world.capacity.nodes().iter().map(|node| (&*node.name, node.taken)));
    for (ask, assignment) in tasks {
        for (group, rank) in ask.shape.groups.iter().flat_map(|group| group.ranks.iter().map(move |rank| (group, rank)))
        {
            load.entry(&assignment.nodes[*rank]).and_modify(|sum| *sum = sum.saturating_add(group.need));
        }
    }
    load
}

/// Whether a task has its room and its quota beside `others`.
fn fits(world: &World, (ask, assignment): (&Ask, &Assignment), others: &[(&Ask, &Assignment)]) -> bool {
    let all = || others.iter().copied().chain([(ask, assignment)]);
    let (load, quota, preemptible) = (load(world, all()), &world.vcs[&ask.demand.vc.0].quota, ask.demand.preemptible);
    let key = quota.key(preemptible, &assignment.gpu_type);
    let peers = all().filter(|(other, _)| (other.demand.vc, other.demand.preemptible) == (ask.demand.vc, preemptible));
    let counted = |(other, it): (&Ask, &Assignment)| Amount {
        gpus: if counts_against(key, &it.gpu_type) { other.demand.need.gpus } else { 0 },
        ..other.demand.need
    };
    // A debt in something that it does not need is not its doing.
    let has = |need: Amount, sum: Amount, limit: Amount| {
        marshalyard::domain::amount::Resource::ALL
            .into_iter()
            .all(|part| need.of(part) == 0 || sum.of(part) <= limit.of(part))
    };
    let has_room = ask.shape.groups.iter().all(|group| {
        let nodes = world
            .capacity
            .nodes()
            .iter()
            .filter(|node| group.ranks.iter().any(|rank| assignment.nodes[*rank] == node.name));
        nodes.into_iter().all(|node| has(group.need, load[&*node.name], node.offer))
    });
    let held = peers.map(counted).fold(Amount::default(), Amount::saturating_add);
    has_room && has(ask.demand.need, held, quota.limit(preemptible, &assignment.gpu_type))
}

fn check_gang(world: &World, shape: &Shape, assignment: &Assignment) {
    assert_eq!(assignment.nodes.len() as u64, shape.need.replicas, "a gang is not whole");
    assert!(shape.gpu_type.is_empty() || shape.gpu_type == assignment.gpu_type);
    for group in &shape.groups {
        for rank in &group.ranks {
            let node = world.capacity.nodes().iter().find(|node| node.name == assignment.nodes[*rank]).unwrap();
            assert!(
                group.appeal(node).is_ok()
                    && (group.need.gpus == 0 || node.gpu_type.as_ref() == Some(&assignment.gpu_type))
            );
        }
    }
}

fn check_eviction(world: &World, Eviction { heir, assignment, victims }: &Eviction) {
    let (heir, min_run_time) = (&world.jobs[number(*heir)], world.settings.min_run_time.as_millis() as i64);
    let is_leaving = |it: &Tenure| {
        it.stopping
            || it
                .ask
                .run_time
                .is_some_and(|limit| millis(it.admitted) + limit.as_millis() as i64 <= world.now + min_run_time)
    };
    let fits_sparing = |spared: Option<usize>| {
        let stays = |job| spared == Some(job) || victims.iter().all(|victim| number(victim.task) != job);
        let staying =
            live(world).filter(|(job, it)| stays(*job) && !is_leaving(it)).map(|(_, it)| (&*it.ask, &it.assignment));
        fits(world, (&heir.ask, assignment), &Vec::from_iter(staying.chain(heirs(world))))
    };
    assert!(fits_sparing(None), "the eviction is in vain");
    for job in victims.iter().map(|victim| number(victim.task)) {
        let (victim, Standing::Holds(tenure)) = (&world.jobs[job], &world.jobs[job].standing) else {
            panic!("{job} does not run")
        };
        assert!(
            victim.ask.demand.preemptible && !is_leaving(tenure) && millis(tenure.admitted) + min_run_time <= world.now
        );
        if heir.ask.demand.preemptible && heir.ask.demand.vc == victim.ask.demand.vc {
            assert!(victim.priority < heir.priority);
        } else if heir.ask.demand.preemptible {
            let quota = &world.vcs[&heir.ask.demand.vc.0].quota;
            assert!(heir.ask.demand.need.gpus <= quota.promised(), "it reclaims what is not its own");
            let (lender, of_lender) = (
                &world.vcs[&victim.ask.demand.vc.0].quota,
                live(world).map(|(_, it)| (&*it.ask, &it.assignment)).chain(heirs(world)),
            );
            let key = lender.key(false, &tenure.assignment.gpu_type);
            let held = of_lender
                .filter(|(ask, it)| ask.demand.vc == victim.ask.demand.vc && counts_against(key, &it.gpu_type));
            let is_past_quota =
                held.map(|(ask, _)| ask.demand.need.gpus).sum::<u64>() > lender.gpus.get(key).copied().unwrap_or(0);
            assert!(is_past_quota || live(world).any(|(_, it)| is_leaving(it)), "{job} is within its team's quota");
        }
        // The room of those that wait for others to leave is promised without a trace in the standings.
        // Nor does it show which free GPUs a preemptible task must leave to another team's.
        let rivals = world.jobs.iter().filter(|it| it.ask.demand.preemptible && it.ask.demand.vc != heir.ask.demand.vc);
        let has_rival = rivals
            .into_iter()
            .any(|it| matches!(it.standing, Standing::Waits(Claim { mark: Mark::None | Mark::Reserved, .. })));
        let is_hidden = (heir.ask.demand.preemptible && has_rival) || live(world).any(|(_, it)| is_leaving(it));
        if !is_hidden {
            assert!(!fits_sparing(Some(job)), "{job} could have been spared, of {victims:?}");
        }
    }
}

pub fn check_decision(world: &World, decision: &Decision) {
    let job = &world.jobs[number(decision.task())];
    match decision {
        Decision::Admit(_, assignment) => {
            check_gang(world, &job.ask.shape, assignment);
            let others = Vec::from_iter(live(world).map(|(_, it)| (&*it.ask, &it.assignment)));
            assert!(fits(world, (&job.ask, assignment), &others), "{decision:?} overcommits a node or a quota");
            assert!(!world.vcs[&job.ask.demand.vc.0].message().drained);
            if let Standing::Waits(Claim { mark: Mark::Heir(kept), .. }) = &job.standing {
                assert_eq!(**kept, *assignment);
            }
        }
        Decision::Evict(eviction) => {
            check_gang(world, &job.ask.shape, &eviction.assignment);
            check_eviction(world, eviction);
        }
        Decision::SetAside(..) => {
            assert!(job.ask.shape.groups.len() > 1 || !could_ever_start(world, &job.ask), "{decision:?}")
        }
        Decision::Reserve(_) | Decision::Restore(_) => {}
    }
}

/// Tries every node for every replica, on an empty cluster.
pub fn could_ever_start(world: &World, ask: &Ask) -> bool {
    fn place(ask: &Ask, rank: usize, gpu_type: &str, nodes: &mut [Node]) -> bool {
        let Some(group) = ask.shape.groups.iter().find(|group| group.ranks.contains(&rank)) else { return true };
        (0..nodes.len()).any(|index| {
            let (node, before) = (&nodes[index], nodes[index].offer);
            let is_usable = group.appeal(node).is_ok() && (!ask.shape.is_typed(group) || node.is_of_type(gpu_type));
            let Some(left) = before.checked_sub(group.need).filter(|_| is_usable) else { return false };
            nodes[index].offer = left;
            let fits = place(ask, rank + 1, gpu_type, nodes);
            nodes[index].offer = before;
            fits
        })
    }
    let (vc, demand) = (&world.vcs[&ask.demand.vc.0], &ask.demand);
    let may_have = |gpu_type: &&str| {
        let is_wanted = demand.gpu_type == *gpu_type
            || (demand.gpu_type.is_empty()
                && (!vc.quota.is_by_type() || demand.need.gpus == 0 || vc.quota.gpus.contains_key(*gpu_type)));
        is_wanted && demand.need.lacks(vc.quota.limit(demand.preemptible, gpu_type)).is_none()
    };
    !vc.message().drained
        && ["a100", "t4"]
            .into_iter()
            .filter(may_have)
            .any(|gpu_type| place(ask, 0, gpu_type, &mut world.capacity.nodes().to_vec()))
}

/// A scheduler that is told the standings in this order, and nothing of how they came about.
pub fn restarted(world: &World, order: &[usize]) -> Scheduler {
    let mut scheduler = Scheduler::new(world.settings.clone());
    scheduler.set_rules(world.vcs.values());
    order.iter().for_each(|job| scheduler.set(id(*job), world.jobs[*job].standing.clone()));
    world.spans.iter().for_each(|span| scheduler.charge(span));
    scheduler
}

/// What it decides once it has looked at all its lines, but for telling tasks of their obstacles.
pub fn verdict(scheduler: &mut Scheduler, world: &marshalyard::domain::node::Capacity, now: i64) -> Vec<Decision> {
    loop {
        let outcome = scheduler.decide(world, at(now));
        if outcome.wake != Some(at(now)) {
            return scheduler.decide(world, at(now)).decisions;
        }
    }
}
