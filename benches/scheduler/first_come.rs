//! The baseline: nobody overtakes, there are no quotas, and each replica takes the fullest node that has room.

use std::{cmp::Reverse, collections::BinaryHeap};

use crate::replay::{Arrival, Replay, Run};

/// On nodes of 8 GPUs.
pub fn run(nodes: usize, arrivals: &[Arrival]) -> Replay {
    let (mut free, mut ends, mut now, mut runs) = (vec![8; nodes], BinaryHeap::new(), 0, Vec::new());
    for Arrival { time, ask, length, .. } in arrivals {
        let (gpus, replicas) = (ask.demand.requested.gpus as i64, ask.demand.requested.replicas as usize);
        let each = gpus / replicas as i64;
        now = now.max(*time);
        let mut roomy = loop {
            while let Some(&Reverse((_, node, gpus))) =
                ends.peek().filter(|end: &&Reverse<(i64, usize, i64)>| end.0.0 <= now)
            {
                free[node] += gpus;
                ends.pop();
            }
            let roomy = Vec::from_iter((0..nodes).filter(|node| free[*node] >= each));
            if roomy.len() >= replicas {
                break roomy;
            }
            now = ends.peek().expect("a job fits no empty cluster").0.0;
        };
        roomy.sort_by_key(|node| free[*node]);
        for node in roomy.into_iter().take(replicas) {
            free[node] -= each;
            ends.push(Reverse((now + length, node, each)));
        }
        runs.push(Run { job: runs.len(), gpus, submitted: *time, start: now, end: now + length });
    }
    Replay { runs, evictions: 0, lost: 0 }
}
