//! Formats the parts of `yard get` that say how well a task is doing: how its time divides, when its replicas were last
//! active, what they use, and their stacks after a stall.

use jiff::Timestamp;

use crate::{
    cli::output::print::{display_or_blank, format_elapsed, format_table_without_empty_columns, sanitize_for_terminal},
    domain::base::time,
    proto::{Reason, Replica, ReplicaState, Task, TaskKind},
};

/// Returns the fields `Time` and `Goodput`. Goodput is the share of the time in which the task held its resources that
/// went into work that was kept.
pub fn time_fields(task: &Task, now: Timestamp) -> [(&'static str, String); 2] {
    let spent = task.time_spent_until(now).unwrap_or_default();
    let [waiting, starting, running, stopping, paused, lost] =
        [spent.waiting, spent.starting, spent.running, spent.stopping, spent.paused, spent.lost]
            .map(time::duration_from_proto);
    let kept = running.saturating_sub(lost);
    let parts = [
        (waiting, "waiting"),
        (starting, "starting"),
        (kept, "running"),
        (lost, "lost since a checkpoint"),
        (stopping, "stopping"),
        (paused, "paused"),
    ];
    let parts = parts.into_iter().filter(|(duration, _)| duration.as_secs() > 0);
    let parts = Vec::from_iter(parts.map(|(duration, name)| format!("{} {name}", format_elapsed(duration))));

    let held = starting + running + stopping;
    let has_goodput = task.kind() == TaskKind::Job && running.as_secs() > 0;
    let goodput = has_goodput.then(|| format!("{:.1}% of the time on its nodes", 100.0 * kept.div_duration_f64(held)));
    [("Time", parts.join(", ")), ("Goodput", goodput.unwrap_or_default())]
}

/// Formats a table of the running replicas' activity and usage, or returns `None` if nothing is known about either.
pub fn activity_table(task: &Task, now: Timestamp) -> Option<String> {
    let age =
        |time| time::from_proto(time).map(|time| format!("{} ago", format_elapsed(time::duration_until(now, time))));
    let row = |replica: &Replica| {
        let activity = [
            replica.name.clone(),
            age(replica.last_output_time).unwrap_or_default(),
            display_or_blank(replica.last_step),
            age(replica.last_step_time).unwrap_or_default(),
        ];
        [activity, replica.usage.unwrap_or_default().formatted_columns()].concat()
    };
    let running = task.attempts.last()?.replicas.iter().filter(|replica| replica.state() == ReplicaState::Running);
    let rows = Vec::from_iter(running.map(row));
    let header = ["REPLICA", "LAST OUTPUT", "STEP", "LAST STEP", "GPU UTIL", "GPU MEMORY", "CPU", "MEMORY"];
    let has_data = rows.iter().any(|row| row[1..].iter().any(|cell| !cell.is_empty()));
    has_data.then(|| format_table_without_empty_columns(&header, rows, 1))
}

/// Formats why the newest stalled attempt has stalled, with the stacks that were recorded then.
pub fn stall_record(task: &Task) -> Option<String> {
    let attempt = task.attempts.iter().rfind(|attempt| attempt.reason() == Reason::Stalled)?;
    let mut lines = vec![format!("Attempt {}: {}", attempt.number, attempt.message)];
    for replica in attempt.replicas.iter().filter(|replica| !replica.stacks.is_empty()) {
        lines.push(format!("The processes of {}:", replica.name));
        lines.extend(replica.stacks.lines().map(|line| format!("  {line}")));
    }
    Some(Vec::from_iter(lines.iter().map(|line| sanitize_for_terminal(line))).join("\n"))
}
