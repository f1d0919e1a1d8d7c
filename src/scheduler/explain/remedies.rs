//! What would help a waiting task. Each is tried against the round, as a task that differs in one thing.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use super::{Explainer, Finding};
use crate::{
    domain::{
        amount::gpu_words,
        quota::{Demand, Quota},
        time::format_duration,
    },
    proto::{ResourceKind, Wait},
    scheduler::{
        Ask,
        queue::Slot,
        review::obstacle,
        round::{Bid, Verdict},
    },
};

/// Smaller counts that are tried.
const MAX_SIZES: usize = 16;

impl<'a> Explainer<'_, 'a> {
    /// When such a task would start, if soon.
    fn outlook(&self, bid: &Bid) -> Option<&'static str> {
        let when = match self.0.judge(bid) {
            Verdict::Start(_) => "now",
            Verdict::Await(_) | Verdict::Evict(..) => "once other tasks have stopped",
            Verdict::Wait => return None,
        };
        obstacle(self.0.fleet, &self.0.scheduler.rules, bid.ask).is_none().then_some(when)
    }

    pub(super) fn remedies(&self, bid: &Bid, finding: &Finding, top_priority: i32) -> Vec<String> {
        if matches!(finding.wait, Wait::Nothing | Wait::StoppingTasks) {
            return Vec::new();
        }
        let (round, ask, demand) = (self.0, bid.ask, &bid.ask.demand);
        let say = |how: String, other: &Bid| self.outlook(other).map(|when| format!("{how} it would start {when}."));
        // A changed spec is a new task.
        let slot = Slot { reserved: Reverse(false), place: i64::MAX, ..bid.slot };
        let with = |how: String, ask: Ask| say(how, &Bid { ask: &ask, slot, ..*bid });
        let reshaped = |how: String, gpus, gpu_type: &str| {
            let shape = Arc::new(ask.shape.with(gpus, gpu_type));
            with(how, Ask::new((demand.vc, ask.owner.clone()), ask.kind, demand.preemptible, shape, ask.run_time))
        };

        let class = match round.teams[bid.team].quota().and_then(|quota| quota.gpus_per_user) {
            _ if !demand.preemptible => "As preemptible",
            None => "Within the quota, not as preemptible,",
            Some(_) => "Within the quota, not as preemptible, and if it then needs no approval,",
        };
        let flipped = Ask { demand: Demand { preemptible: !demand.preemptible, ..demand.clone() }, ..ask.clone() };
        // Where others are promised GPUs, a virtual cluster without a quota has only preemptible GPU tasks.
        let only_borrows = round.teams[bid.team].quota().is_some_and(Quota::is_unlimited)
            && round.scheduler.rules.iter().any(|rules| rules.quota.promised() > 0);
        let mut remedies = vec![with(class.into(), flipped).filter(|_| !only_borrows)];
        let gap = finding.keepers.iter().map(|hold| (hold.due.time - round.now) / 1000).min();
        // Rounded down, so that it still holds when the task is sent again.
        let limit = gap
            .map(|seconds| if seconds >= 180 { seconds / 60 * 60 - 60 } else { seconds * 2 / 3 })
            .filter(|seconds| *seconds > 0);
        remedies.extend(limit.map(|seconds| Duration::from_secs(seconds.unsigned_abs())).map(|limit| {
            with(
                format!("With a max_run_time of {} or less", format_duration(limit)),
                Ask { run_time: Some(limit), ..ask.clone() },
            )
        }));
        let own = finding.keepers.iter().map(|hold| (hold.bid.team, hold.bid.slot));
        let evictable = finding.holders.iter().map(|index| &round.tenants[*index]).filter(|it| it.preemptible);
        let rivals = own.chain(evictable.map(|it| (it.team, it.slot))).filter(|(team, _)| *team == bid.team);
        remedies.extend(
            rivals
                .map(|(_, slot)| slot.priority.0)
                .max()
                .filter(|top| (bid.slot.priority.0..top_priority).contains(top))
                .map(|top| {
                    let slot = Slot { priority: Reverse(top.saturating_add(1)), ..bid.slot };
                    say(format!("With a priority above {top}"), &Bid { slot, ..*bid })
                }),
        );
        if !demand.gpu_type.is_empty() && demand.need.gpus > 0 {
            let other = |(gpu_type, _): (String, _)| reshaped(format!("With GPU type {gpu_type}"), None, &gpu_type);
            remedies.push(
                round
                    .fleet
                    .types()
                    .into_iter()
                    .filter(|(other, _)| !["", &demand.gpu_type].contains(&other.as_str()))
                    .find_map(other),
            );
        }
        if demand.need.replicas == 1 {
            let most = finding
                .shortage
                .as_ref()
                .filter(|short| short.resource() == ResourceKind::Gpus)
                .map(|short| short.available.unsigned_abs());
            let fewer = |gpus| reshaped(format!("With {}", gpu_words(gpus)), Some(gpus), &demand.gpu_type);
            remedies.push(
                (1..demand.need.gpus.min(most.map_or(u64::MAX, |most| most + 1))).rev().take(MAX_SIZES).find_map(fewer),
            );
        }
        remedies.into_iter().flatten().collect()
    }
}
