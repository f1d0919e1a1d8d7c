//! This module is the baseline that the scheduler is compared with: strict first-come, first-served order. No job
//! overtakes another, there are no quotas, and each replica takes the fullest node that has room.

use std::{cmp::Reverse, collections::BinaryHeap};

use crate::replay::{Arrival, Replay, WorkInterval};

/// Replays `arrivals`, which are sorted by time, on `nodes` nodes of 8 GPUs.
pub fn run(nodes: usize, arrivals: &[Arrival]) -> Replay {
    let mut free_gpus = vec![8; nodes];
    // The end time, node and GPUs of each running replica, earliest end first.
    let mut replica_ends = BinaryHeap::<Reverse<(i64, usize, i64)>>::new();
    let mut now = 0;
    let mut intervals = Vec::new();

    for Arrival { time, request, run_duration, .. } in arrivals {
        let gpus = request.demand.requested.gpus as i64;
        let replicas = request.demand.requested.replicas as usize;
        let gpus_per_replica = gpus / replicas as i64;

        // Move the clock on until each replica can have a node of its own with enough free GPUs.
        now = now.max(*time);
        let mut fitting_nodes = loop {
            while let Some(&Reverse((end, node, gpus))) = replica_ends.peek()
                && end <= now
            {
                free_gpus[node] += gpus;
                replica_ends.pop();
            }
            let fitting_nodes = Vec::from_iter((0..nodes).filter(|node| free_gpus[*node] >= gpus_per_replica));
            if fitting_nodes.len() >= replicas {
                break fitting_nodes;
            }
            let Reverse((next_end, ..)) = replica_ends.peek().expect("a job fits no empty cluster");
            now = *next_end;
        };

        fitting_nodes.sort_by_key(|node| free_gpus[*node]);
        for node in fitting_nodes.into_iter().take(replicas) {
            free_gpus[node] -= gpus_per_replica;
            replica_ends.push(Reverse((now + run_duration, node, gpus_per_replica)));
        }
        intervals.push(WorkInterval {
            job: intervals.len(),
            gpus,
            queued_at: *time,
            start: now,
            end: now + run_duration,
        });
    }
    Replay { intervals, preemptions: 0, lost_gpu_millis: 0 }
}
