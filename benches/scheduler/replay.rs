//! Replaying a load, and what came of it.

use std::{collections::BTreeMap, sync::Arc};

use marshalyard::scheduler::SchedulingRequest;

use crate::world::{Millis, SimulatedCluster, millis_since_start};

pub struct Arrival {
    pub time: Millis,
    pub ask: Arc<SchedulingRequest>,
    pub priority: i32,
    pub length: Millis,
    pub grace: Millis,
}

/// An attempt whose work was not lost, and since when its job had waited for it.
pub struct Run {
    pub job: usize,
    pub gpus: i64,
    pub submitted: Millis,
    pub start: Millis,
    pub end: Millis,
}

pub struct Replay {
    pub runs: Vec<Run>,
    pub evictions: i32,
    /// In GPU-milliseconds.
    pub lost: i64,
}

/// `arrivals` are in order. Without `saves`, an evicted job starts from nothing.
pub fn run(mut world: SimulatedCluster, arrivals: &[Arrival], saves: bool) -> Replay {
    for together in arrivals.chunk_by(|one, other| one.time == other.time) {
        world.decide_until_stable(|_, _| {});
        while world.advance_time(together[0].time) && world.now < together[0].time {
            world.decide_until_stable(|_, _| {});
        }
        for Arrival { ask, priority, length, grace, .. } in together {
            let job = world.submit(ask.clone(), *priority, *length, *grace);
            world.jobs[job].checkpointed_intervals = saves.then(Vec::new);
        }
    }
    world.run_until(Millis::MAX, |_, _| {});
    let mut runs = Vec::new();
    for (job, it) in world.jobs.iter().enumerate() {
        let (last, mut submitted) =
            (it.started_at.zip(it.ended_at).expect("a job never ran to its end"), it.submitted_at);
        for (start, end) in it.checkpointed_intervals.iter().flatten().copied().chain([last]) {
            runs.push(Run { job, gpus: it.request.demand.requested.gpus as i64, submitted, start, end });
            submitted = end;
        }
    }
    let held: i64 = world
        .usage_spans
        .iter()
        .map(|span| span.gpus as i64 * (millis_since_start(span.end) - millis_since_start(span.start)))
        .sum();
    let lost = held - runs.iter().map(|run| run.gpus * (run.end - run.start)).sum::<i64>();
    Replay { runs, evictions: world.jobs.iter().map(|job| job.attempts - 1).sum(), lost }
}

/// Returns when all was done, and the utilisation while work waited. Work that was lost counts as idle GPUs, and as
/// waiting.
pub fn report(
    title: &str,
    Replay { runs, evictions, lost }: &Replay,
    gpus: i64,
    (unit, name): (Millis, &str),
) -> (Millis, f64) {
    let (mut steps, mut waits) = (BTreeMap::<Millis, (i64, i64)>::new(), BTreeMap::<_, BTreeMap<_, i64>>::new());
    for run in runs {
        for (time, waiting, busy) in [(run.submitted, 1, 0), (run.start, -1, run.gpus), (run.end, 0, -run.gpus)] {
            let step = steps.entry(time).or_default();
            *step = (step.0 + waiting, step.1 + busy);
        }
        *waits.entry(run.gpus).or_default().entry(run.job).or_default() += run.start - run.submitted;
    }
    let (mut end, mut waiting, mut busy, mut work, mut while_waiting) = (0, 0, 0, 0, (0, 0));
    for (time, step) in steps {
        work += busy * (time - end);
        if waiting > 0 {
            while_waiting = (while_waiting.0 + busy * (time - end), while_waiting.1 + gpus * (time - end));
        }
        (end, waiting, busy) = (time, waiting + step.0, busy + step.1);
    }
    let (shown, percent) =
        (|time: i64| time as f64 / unit as f64, |part: i64, all: i64| 100.0 * part as f64 / all.max(1) as f64);
    println!(
        "\n{title}: {} jobs, all done after {:.1} {name} (at best {:.1})",
        waits.values().map(BTreeMap::len).sum::<usize>(),
        shown(end),
        shown(work / gpus)
    );
    println!(
        "  utilisation {:.1}%, and {:.1}% while work waits; {evictions} evictions lost {:.1}% of the work",
        percent(work, gpus * end),
        percent(while_waiting.0, while_waiting.1),
        percent(*lost, work)
    );
    for (gpus, waits) in waits {
        let (mean, longest) =
            (waits.values().sum::<i64>() / waits.len() as i64, waits.values().copied().max().unwrap_or(0));
        println!(
            "  {gpus:>2} GPUs: {:>5} jobs wait {:>6.1} {name} on average, at most {:>6.1}",
            waits.len(),
            shown(mean),
            shown(longest)
        );
    }
    (end, percent(while_waiting.0, while_waiting.1))
}
