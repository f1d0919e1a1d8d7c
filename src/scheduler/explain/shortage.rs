//! What exactly a task that cannot start is short of, and who has that.

use super::{Explainer, Finding};
use crate::{
    domain::{
        amount::{Resource, counted},
        quota::{ANY_GPU, counts_against, limit_name},
    },
    proto::{Shortage, Wait},
    scheduler::{
        fleet::{Choice, Lack},
        round::{Bid, Hold, View},
    },
};

fn shortage(resource: Resource, gpu_type: &str, needed: u64, available: u64, on_one_node: bool) -> Option<Shortage> {
    let [needed, available] = [needed, available].map(|count| count.try_into().unwrap_or(i64::MAX));
    let gpu_type = if resource == Resource::Gpus { gpu_type.to_owned() } else { String::new() };
    Some(Shortage { resource: resource.kind().into(), gpu_type, needed, available, on_one_node })
}

impl<'a> Explainer<'_, 'a> {
    /// Of the GPU type on which it comes furthest.
    pub(super) fn shortage(&self, bid: &Bid) -> Finding<'a> {
        let (round, team) = (self.0, &self.0.teams[bid.team]);
        let is_possible = |choice: &Choice| {
            team.limit(bid.ask, choice.gpu_type).covers(bid.need()) && round.fleet.could_hold(&bid.ask.shape, *choice)
        };
        let (within, beyond): (Vec<_>, Vec<_>) = round
            .choices(bid)
            .into_iter()
            .filter(is_possible)
            .partition(|choice| team.left(bid.ask, choice.gpu_type).covers(bid.need()));
        if within.is_empty() {
            let roomiest = beyond.into_iter().max_by_key(|choice| team.left(bid.ask, choice.gpu_type).gpus());
            return roomiest
                .and_then(|choice| self.of_quota(bid, choice))
                .unwrap_or_else(|| Finding::of(Wait::Turn, "It waits for its turn."));
        }
        let mut lacks = Vec::new();
        for choice in &within {
            match round.fleet.lack(&bid.ask.shape, *choice, |node| round.sites[node].usable()) {
                Some(lack) => lacks.push(lack),
                None => return self.kept(bid, *choice),
            }
        }
        lacks.into_iter().max_by_key(Lack::closeness).map(|lack| self.of_nodes(bid, &lack)).unwrap_or_default()
    }

    fn of_quota(&self, bid: &Bid, choice: Choice) -> Option<Finding<'a>> {
        let (round, team, demand) = (self.0, &self.0.teams[bid.team], &bid.ask.demand);
        let (limit, left) =
            (team.limit(bid.ask, choice.gpu_type).amount(), team.left(bid.ask, choice.gpu_type).amount());
        let (short, key) = (demand.need.lacks(left)?, team.key(demand.preemptible, choice.gpu_type));
        let gpu_type = if key == ANY_GPU || short != Resource::Gpus { "" } else { key };
        let holds_it = |index: &usize| {
            let it = &round.tenants[*index];
            it.preemptible == demand.preemptible
                && it.need.amount().of(short) > 0
                && (short != Resource::Gpus || counts_against(key, it.gpu_type))
        };
        let summary = format!(
            "It needs {}{}, and the {} of {} has {} left of {}.",
            short.words(demand.need.of(short)),
            if gpu_type.is_empty() { String::new() } else { format!(" of type {gpu_type}") },
            limit_name(demand.preemptible),
            team.name(),
            short.number(left.of(short)),
            short.number(limit.of(short)),
        );
        Some(Finding {
            shortage: shortage(short, gpu_type, demand.need.of(short), left.of(short), false),
            holders: team.tenants.iter().copied().filter(holds_it).collect(),
            ..Finding::of(Wait::Quota, summary)
        })
    }

    /// For a task that has the quota and the room.
    fn kept(&self, bid: &Bid, choice: Choice) -> Finding<'a> {
        let round = self.0;
        let (what, keepers): (_, Vec<Hold>) = match round.keeper_of_quota(bid, choice) {
            Some(hold) => (format!("What is left of the {}", limit_name(bid.ask.demand.preemptible)), vec![*hold]),
            None => {
                let nodes =
                    round.find(bid, choice, View::Now, 0).into_iter().flat_map(|spot| spot.berths(&bid.ask.shape));
                let short = nodes.flat_map(|(node, need)| {
                    round.sites[node].holds.iter().filter(move |(_, spare)| !spare.covers(need))
                });
                let holds = std::collections::BTreeSet::from_iter(short.map(|(hold, _)| *hold));
                (
                    "The free room".to_owned(),
                    holds.into_iter().map(|hold| round.holds[hold]).filter(|hold| round.binds(hold, bid)).collect(),
                )
            }
        };
        let need = keepers.first().map(|hold| hold.bid.ask.demand.need).unwrap_or_default();
        let most = Resource::ALL.into_iter().find(|resource| need.of(*resource) > 0).unwrap_or(Resource::Gpus);
        let summary = format!("{what} is held for a task ahead of it that needs {}.", most.words(need.of(most)));
        Finding { keepers, ..Finding::of(Wait::Reservation, summary) }
    }

    fn of_nodes(&self, bid: &Bid, lack: &Lack) -> Finding<'a> {
        let round = self.0;
        // One type is worth naming only where the task, or its quota, tells types apart.
        let names_type = !bid.ask.demand.gpu_type.is_empty() || round.choices(bid).len() > 1;
        let lack = &Lack { gpu_type: if names_type { lack.gpu_type.clone() } else { String::new() }, ..lack.clone() };
        let plain = lack.which(Resource::Gpus);
        let (short, text, shortage) = match (lack.all.lacks(lack.total), lack.each.lacks(lack.best)) {
            (Some(short), _) => {
                let (need, have) = (lack.all.of(short), lack.total.of(short));
                let nodes =
                    if round.fleet.is_pool() { "all quotas together".into() } else { format!("the nodes{plain}") };
                let text =
                    format!("{} {}, and {nodes} have {} free", lack.who(true), short.words(need), short.number(have));
                (short, text, shortage(short, &lack.gpu_type, need, have, false))
            }
            (None, Some(short)) => {
                let (need, have, total) =
                    (lack.each.of(short), lack.best.of(short), short.number(lack.total.of(short)));
                let most = format!("no node{} has more than {} free", lack.which(short), short.number(have));
                let text =
                    format!("{} {} on one node, and {most}, of {total} in all", lack.who(false), short.words(need));
                (short, text, shortage(short, &lack.gpu_type, need, have, true))
            }
            (None, None) => {
                let text = format!(
                    "the nodes{plain} have room for {} of {}",
                    lack.fitting,
                    counted(lack.all.replicas, "replica")
                );
                let short =
                    Resource::ALL.into_iter().find(|resource| lack.each.of(*resource) > 0).unwrap_or(Resource::Gpus);
                (short, text, shortage(Resource::Replicas, "", lack.all.replicas, lack.fitting, false))
            }
        };
        let foreign =
            lack.nodes.iter().map(|node| round.fleet.nodes()[*node].taken.of(short)).fold(0, u64::saturating_add);
        let others = if foreign > 0 {
            let could_start = round.choices(bid).into_iter().any(|choice| round.has_room(bid, choice, View::Ever));
            format!(
                " Pods that are not Marshalyard's hold {}{}.",
                short.number(foreign),
                if could_start { "" } else { ", and it cannot start until some of them go" }
            )
        } else {
            String::new()
        };
        let tenants = lack.nodes.iter().flat_map(|node| &round.sites[*node].tenants);
        let holders: std::collections::BTreeSet<_> =
            tenants.filter(|(_, room)| room.amount().of(short) > 0).map(|(index, _)| *index).collect();
        let is_young = |index: &&usize| {
            let it = &round.tenants[**index];
            it.ripe > round.now && round.release(bid, it) == Some(it.ripe)
        };
        let young = match holders.iter().filter(is_young).count() {
            0 => String::new(),
            count => format!(" The minimum run time still protects {}.", counted(count as u64, "preemptible task")),
        };
        let summary = format!("{}{}{}.{others}{young}", text[..1].to_uppercase(), &text[1..], lack.refused());
        Finding { shortage, holders, ..Finding::of(Wait::Nodes, summary) }
    }
}
