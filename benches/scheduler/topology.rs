//! This module replays days of jobs on nodes in racks, to measure what keeping each gang in few racks costs.

use std::{collections::BTreeSet, sync::Arc};

use marshalyard::{
    domain::cluster::node::ClusterNode,
    proto::{Assignment, Topology},
    scheduler::SchedulerSettings,
};

use crate::{
    loads::{DAY_NODES, day_of_jobs, vcs},
    replay,
    world::{SimulatedCluster, gpu_node, topology_levels},
};

/// A rack holds the largest job of the day.
const NODES_PER_RACK: i64 = 8;
/// How many points of utilisation the default, which is to prefer few racks, may cost.
const MAX_UTILISATION_DROP: f64 = 2.0;

/// Returns a node whose name is its number. As in a cloud, neighbouring numbers are not in the same rack.
fn node_in_rack(number: i64) -> ClusterNode {
    let labels = Arc::new([("rack".to_owned(), rack_of(number).to_string())].into());
    ClusterNode { labels, ..gpu_node(number, "a100", 8) }
}

fn rack_of(node_number: i64) -> i64 {
    node_number * 37 % DAY_NODES / NODES_PER_RACK
}

pub fn run(is_full_size: bool) {
    let days = if is_full_size { 10 } else { 1 };
    for (title, vc_count, quota, preemptible_share) in
        [("one team, nothing preemptible", 1, None, 0.0), ("four teams, half preemptible", 4, Some(128), 0.5)]
    {
        println!("\nTopology, {title}, over {days} days:");
        let required = Topology { required: Some("rack".into()), preferred: None };
        let mut utilisations = Vec::new();
        for (mode, levels, topology) in
            [("ignored", &[][..], None), ("preferred", &["rack"], None), ("required", &["rack"], Some(required))]
        {
            let mut racks_per_gang = Vec::new();
            let mut count_racks = |assignment: &Assignment| {
                if assignment.nodes.len() > 1 {
                    let racks = assignment.nodes.iter().map(|name| rack_of(name.parse().unwrap()));
                    racks_per_gang.push(BTreeSet::from_iter(racks).len());
                }
            };

            let mut utilisation = 0.0;
            for seed in 1..=days {
                let settings = SchedulerSettings { topology: topology_levels(levels), ..SchedulerSettings::default() };
                let mut cluster = SimulatedCluster::new(settings, (0..DAY_NODES).map(node_in_rack));
                cluster.set_vcs(vcs(vc_count, quota));
                let arrivals = day_of_jobs(seed, is_full_size, vc_count, preemptible_share, topology.clone());
                let outcome = replay::run(cluster, &arrivals, true, &mut count_racks);
                utilisation += outcome.gpu_time(DAY_NODES * 8).busy_percent_while_waiting() / days as f64;
            }

            let gangs = racks_per_gang.len() as f64;
            println!(
                "  {mode:>9}: {:.2} racks for each gang, {:.0}% of gangs in one rack, {utilisation:.1}% of GPUs busy \
                 while work waits",
                racks_per_gang.iter().sum::<usize>() as f64 / gangs,
                100.0 * racks_per_gang.iter().filter(|racks| **racks == 1).count() as f64 / gangs,
            );
            utilisations.push(utilisation);
        }
        let drop = utilisations[0] - utilisations[1];
        assert!(!is_full_size || drop <= MAX_UTILISATION_DROP, "preferring few racks costs {drop:.1} points");
    }
}
