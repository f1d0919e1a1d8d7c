//! Decides which entries of the event log are worth a notification, and writes the notifications.

use crate::{
    domain::{
        artifacts::report::REPORT_MARKER,
        base::{amount::format_count, time},
        excerpt,
        spec::notify_field::NotifiedEvent,
    },
    proto::{Event, EventType, NodeRestriction, Notification, Reason, Sweep, Task, TaskState},
};

const LOG_TAIL_LINES: usize = 15;
const MAX_LOG_LINE_CHARS: usize = 200;
const MAX_SUBJECT_NAME_CHARS: usize = 80;

impl NotifiedEvent {
    /// Returns what an entry of the event log means to a user, or `None` if nobody is told about such an entry.
    pub fn from_event(event: &Event) -> Option<Self> {
        Some(match (event.r#type(), event.state(), event.reason()) {
            (EventType::Warning, _, Reason::Stalled) => Self::Stalled,
            (EventType::Warning, _, Reason::Idle | Reason::GpusIdle) => Self::Idle,
            (EventType::Readiness, ..) if event.ready => Self::Started,
            (EventType::State, TaskState::Paused | TaskState::Killed, Reason::Idle | Reason::GpusIdle) => Self::Idle,
            (EventType::State, TaskState::Unapproved, _) => Self::AwaitingApproval,
            (EventType::State, TaskState::Queued, Reason::Preempted) => Self::Preempted,
            // These two reasons end a task unless they count as faults, and this task has been queued again.
            (EventType::State, TaskState::Queued, Reason::LauncherUnavailable | Reason::Unschedulable) => Self::Retried,
            (EventType::State, TaskState::Queued, reason) if reason.is_retryable_failure() => Self::Retried,
            (EventType::State, TaskState::Succeeded, _) => Self::Succeeded,
            (EventType::State, TaskState::Failed, _) => Self::Failed,
            (EventType::State, TaskState::Killed, _) => Self::Killed,
            _ => return None,
        })
    }

    /// Whether a notification of this event quotes the end of the log.
    pub fn has_log_tail(self) -> bool {
        matches!(self, Self::Stalled | Self::Retried | Self::Succeeded | Self::Failed)
    }

    /// The words that follow a task's or a node's name in a subject.
    fn subject_suffix(self) -> &'static str {
        match self {
            Self::AwaitingApproval => "awaits approval",
            Self::Started => "has started",
            Self::Stalled => "has stalled",
            Self::Retried => "has failed and will be retried",
            Self::Preempted => "was preempted",
            Self::Idle => "is idle",
            Self::Succeeded => "has succeeded",
            Self::Failed => "has failed",
            Self::Killed => "was killed",
            Self::NodeQuarantined => "is quarantined",
        }
    }
}

impl Sweep {
    /// The ways in which the sweep's jobs have ended, or `None` until all of them have.
    pub fn final_events(&self) -> Option<Vec<NotifiedEvent>> {
        let counts = [
            (NotifiedEvent::Succeeded, self.succeeded),
            (NotifiedEvent::Failed, self.failed),
            (NotifiedEvent::Killed, self.killed - self.stopped_early),
        ];
        let has_ended = self.succeeded + self.failed + self.killed >= self.count;
        has_ended.then(|| counts.into_iter().filter(|(_, count)| *count > 0).map(|(event, _)| event).collect())
    }
}

/// Returns the last lines of a log as plain text, without the job's reports. Of a line that a progress bar has
/// rewritten, only the last version is kept.
pub fn log_tail(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(output);
    let plain_line = |line: &str| {
        let last_version = console::strip_ansi_codes(line.trim_end().rsplit('\r').next().unwrap_or_default());
        excerpt(&last_version.replace(char::is_control, " "), MAX_LOG_LINE_CHARS)
    };
    let lines = text.trim_end().lines().filter(|line| !line.as_bytes().starts_with(REPORT_MARKER));
    let mut lines = Vec::from_iter(lines.rev().take(LOG_TAIL_LINES).map(plain_line));
    lines.reverse();
    lines.join("\n")
}

/// Names a task or a sweep for a subject, such as `train (1a2b3c4d)`.
fn name_with_id(name: &str, id: &str) -> String {
    format!("{} ({})", excerpt(name, MAX_SUBJECT_NAME_CHARS), id.get(..8).unwrap_or(id))
}

/// Writes notifications, with links to the dashboard at this URL if the server knows it.
pub struct NotificationWriter<'a> {
    pub dashboard_url: Option<&'a str>,
}

impl NotificationWriter<'_> {
    fn link(&self, path: &str) -> String {
        self.dashboard_url.map(|url| format!("{}/{path}", url.trim_end_matches('/'))).unwrap_or_default()
    }

    /// Writes the notification of `event`. `notified_event` is what `NotifiedEvent::from_event` returns for it.
    pub fn about_task(
        &self,
        task: &Task,
        event: &Event,
        notified_event: NotifiedEvent,
        log_tail: String,
    ) -> Notification {
        let kind = task.kind().as_str();
        let sweep_note =
            if task.sweep_id.is_empty() { "" } else { " Other jobs of its sweep do not repeat this message." };
        Notification {
            event: notified_event.as_str().into(),
            time: event.time,
            subject: format!(
                "{}'s {kind} {} {}",
                task.owner,
                name_with_id(&task.name, &task.id),
                notified_event.subject_suffix()
            ),
            message: format!("{}{sweep_note}", event.message),
            log_tail,
            url: self.link(&format!("tasks/{}", task.id)),
            task_id: task.id.clone(),
            sweep_id: task.sweep_id.clone(),
            owner: task.owner.clone(),
            virtual_cluster: task.virtual_cluster.clone(),
        }
    }

    /// Writes the summary of a sweep that has ended with `event`. `failed_job` is one of its failed jobs, if it has
    /// any, with the end of that job's log.
    pub fn about_sweep(&self, sweep: &Sweep, event: &Event, failed_job: Option<(Task, String)>) -> Notification {
        let counts = [
            (sweep.succeeded, "succeeded"),
            (sweep.failed, "failed"),
            (sweep.killed - sweep.stopped_early, "killed"),
            (sweep.stopped_early, "stopped early"),
        ];
        let counts = counts.into_iter().filter(|(count, _)| *count > 0).map(|(count, end)| format!("{count} {end}"));
        let counts = Vec::from_iter(counts).join(", ");
        let mut message = format!("Of {}: {counts}.", format_count(sweep.count.unsigned_abs().into(), "job"));
        if let Some((job, _)) = &failed_job {
            message += &format!(" One of the failed jobs is {}: {}", name_with_id(&job.name, &job.id), job.message);
        }
        Notification {
            event: "sweep_ended".into(),
            time: event.time,
            subject: format!("{}'s sweep {} has ended: {counts}", sweep.owner, name_with_id(&sweep.name, &sweep.id)),
            message,
            log_tail: failed_job.map(|(_, log_tail)| log_tail).unwrap_or_default(),
            url: self.link(&format!("sweeps/{}", sweep.id)),
            task_id: String::new(),
            sweep_id: sweep.id.clone(),
            owner: sweep.owner.clone(),
            virtual_cluster: sweep.virtual_cluster.clone(),
        }
    }

    pub fn about_quarantine(&self, restriction: &NodeRestriction) -> Notification {
        let NodeRestriction { node, reason, expire_time, .. } = restriction;
        let end = time::from_proto(*expire_time).unwrap_or_default().strftime("%F %R UTC");
        Notification {
            event: NotifiedEvent::NodeQuarantined.as_str().into(),
            time: restriction.create_time,
            subject: format!("Node {node} {}", NotifiedEvent::NodeQuarantined.subject_suffix()),
            message: format!("{reason} The node gets no new work until {end}, or until `yard node release {node}`."),
            url: self.link("cluster"),
            ..Notification::default()
        }
    }

    /// Writes the message that `yard notify test` sends for `user` at `time`.
    pub fn test_message(&self, user: &str, time: prost_types::Timestamp) -> Notification {
        Notification {
            event: "test".into(),
            time: Some(time),
            subject: "This channel works".into(),
            message: format!("{user} has sent this test message from Marshalyard."),
            url: self.link(""),
            ..Notification::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_tail_has_the_last_lines_without_terminal_codes() {
        assert_eq!(log_tail(b"\x1b[31mred\x1b[0m\r\n10%\r50%\r100%\r\n\xffend\0\n\n"), "red\n100%\n\u{fffd}end ");
        let tail =
            log_tail(String::from_iter((0..100).map(|number| format!("{number}{}\n", "x".repeat(999)))).as_bytes());
        assert!(tail.starts_with("85x") && tail.lines().count() == 15 && tail.len() < 3200, "{tail}");
    }

    #[test]
    fn a_sweep_has_ended_in_the_ways_of_its_jobs_and_stopping_early_is_no_kill() {
        let sweep = Sweep { count: 10, succeeded: 2, failed: 1, killed: 7, stopped_early: 7, ..Sweep::default() };
        assert_eq!(sweep.final_events(), Some(vec![NotifiedEvent::Succeeded, NotifiedEvent::Failed]));
        assert_eq!(Sweep { count: 11, ..sweep }.final_events(), None);
    }
}
