//! Causes the faults of the chaos test, and ends each of them after a while.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use fastrand::Rng;
use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, sleep_until};

use super::NODES;
use crate::{
    clock,
    control::tests::simulated_server::{SECOND, SimulatedServer},
    store::simulated_faults::{DatabaseState, set_database_state, set_disk_full},
};

/// How long Kubernetes takes to notice that a node does not answer.
const NODE_MONITOR_GRACE_PERIOD: Duration = Duration::from_secs(40);

/// The kinds of fault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The control loops crash just after a commit, or just before or after a change to the cluster.
    Crash,
    /// A new leader is elected, while the old leader runs on for a while as if it still led.
    Failover,
    /// A node loses its power, and its programs with it.
    LostNode,
    /// A node cannot be reached, while its programs run on.
    CutOffNode,
    /// The database goes down during a commit, which takes effect although its reply is lost.
    DatabaseOutage,
    /// Every call to the cluster fails, and half of the failed changes take effect anyway.
    ApiOutage,
    FullDisk,
}

impl Fault {
    pub const ALL: [Self; 7] = [
        Self::Crash,
        Self::Failover,
        Self::LostNode,
        Self::CutOffNode,
        Self::DatabaseOutage,
        Self::ApiOutage,
        Self::FullDisk,
    ];
}

/// A period in which a node was lost or cut off.
pub struct NodeOutage {
    pub node: String,
    pub period: Range<Timestamp>,
}

/// Causes faults on one server and its cluster.
pub struct FaultInjector<'a> {
    server: &'a SimulatedServer,
    rng: Rng,
    /// The faults that have begun. Each future ends its fault.
    recoveries: FuturesUnordered<LocalBoxFuture<'a, ()>>,
    /// When the latest fault of each part will be over. A part is a node, the database, the API or the disk.
    recovery_times: BTreeMap<String, Instant>,
    pub node_outages: Vec<NodeOutage>,
}

impl<'a> FaultInjector<'a> {
    pub fn new(server: &'a SimulatedServer, rng: Rng) -> Self {
        Self { server, rng, recoveries: Default::default(), recovery_times: BTreeMap::new(), node_outages: Vec::new() }
    }

    /// Causes `count` faults, counts each in `counts`, and returns once all are over.
    pub async fn inject(&mut self, count: usize, counts: &mut BTreeMap<Fault, usize>) {
        let mut order = Vec::from_iter(Fault::ALL.into_iter().cycle().take(count));
        self.rng.shuffle(&mut order);
        for fault in order {
            loop {
                let pause = self.random_duration(10);
                self.recover_during(sleep(pause)).await;
                if self.try_to_cause(fault).await {
                    break;
                }
            }
            *counts.entry(fault).or_default() += 1;
        }
        while self.recoveries.next().await.is_some() {}
    }

    fn random_duration(&mut self, max_seconds: u64) -> Duration {
        Duration::from_millis(self.rng.u64(1..max_seconds * 1000))
    }

    /// Runs `work`, while the earlier faults go on and end.
    async fn recover_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let recover = async {
            while self.recoveries.next().await.is_some() {}
            std::future::pending().await
        };
        tokio::select! {
            outcome = work => outcome,
            never = recover => never,
        }
    }

    /// Returns when a new fault of `part` will end, or `None` if the part's last fault is not over.
    fn plan_recovery(&mut self, part: &str, max_seconds: u64) -> Option<Instant> {
        if self.recovery_times.get(part).is_some_and(|time| Instant::now() <= *time + SECOND) {
            return None;
        }
        let time = Instant::now() + self.random_duration(max_seconds);
        self.recovery_times.insert(part.to_owned(), time);
        Some(time)
    }

    /// Calls `begin` now and `end` some time later, unless the last fault of `part` is not over.
    fn cause_outage(&mut self, part: &str, begin: impl FnOnce(), end: impl FnOnce() + 'a) -> bool {
        let Some(end_time) = self.plan_recovery(part, 30) else { return false };
        begin();
        self.recoveries.push(sleep_until(end_time).map(|()| end()).boxed_local());
        true
    }

    /// Causes a fault, and returns whether it has happened. Only the faults of the server are over by then.
    async fn try_to_cause(&mut self, fault: Fault) -> bool {
        let server = self.server;
        let launcher = &server.launcher;
        match fault {
            Fault::Crash => {
                launcher.crash_countdown.arm(self.rng.usize(..8));
                self.recover_during(sleep(10 * SECOND)).await;
                !launcher.crash_countdown.disarm()
            }
            Fault::Failover => {
                // No election can take place while the database is down.
                let Ok(_old_leader) = server.elect_new_leader().await else { return false };
                let overlap = self.random_duration(15);
                self.recover_during(sleep(overlap)).await;
                true
            }
            Fault::LostNode | Fault::CutOffNode => self.cause_node_outage(fault == Fault::LostNode),
            Fault::DatabaseOutage => self.cause_outage(
                "database",
                || set_database_state(DatabaseState::DownAfterCommits(0)),
                || set_database_state(DatabaseState::Up),
            ),
            Fault::ApiOutage => {
                self.cause_outage("API", || launcher.set_api_down(true), || launcher.set_api_down(false))
            }
            Fault::FullDisk => self.cause_outage("disk", || set_disk_full(true), || set_disk_full(false)),
        }
    }

    fn cause_node_outage(&mut self, loses_power: bool) -> bool {
        let node = format!("node-{}", self.rng.usize(1..=NODES));
        let Some(end_time) = self.plan_recovery(&node, 120) else { return false };
        let launcher = &self.server.launcher;
        launcher.cut_off(&node);
        if loses_power {
            launcher.cut_power(&node);
        }
        let now = clock::now();
        self.node_outages.push(NodeOutage { node: node.clone(), period: now..now + (end_time - Instant::now()) });

        let noticed_at = Instant::now() + NODE_MONITOR_GRACE_PERIOD;
        let recover = async move {
            if noticed_at < end_time {
                sleep_until(noticed_at).await;
                launcher.mark_unreachable(&node);
            }
            sleep_until(end_time).await;
            launcher.reconnect(&node);
        };
        self.recoveries.push(recover.boxed_local());
        true
    }
}
