//! Tracks a job whose failed replica is kept alive for inspection, as the spec's `keep_on_failure` asks.
//!
//! The replica does the waiting itself, so it ends on time even while no server runs. Its supervisor writes a notice to
//! the log, sleeps, and then exits with the program's code. The server learns of the failure from that notice. From
//! then on, a time limit or a preemption ends the job with the program's failure, and does not queue the job again.

use memchr::memmem;

use super::{Cause, LifecycleState, TaskTransition, join_sentences};
use crate::proto::{EventType, Reason, Task};

/// The start of the line by which a supervisor says that it keeps its replica. The exit code and `]` follow.
pub const KEPT_NOTICE_START: &str = "[yard: keep_on_failure keeps this replica alive after exit code ";
/// The length of the longest whole notice.
const MAX_NOTICE_BYTES: usize = KEPT_NOTICE_START.len() + "255]".len();

/// Finds the supervisor's notice in a replica's output, which arrives in chunks that may be cut anywhere.
#[derive(Default)]
pub struct KeptNoticeScanner {
    /// The end of the earlier chunks.
    carried: Vec<u8>,
}

impl KeptNoticeScanner {
    /// Takes the next chunk, and returns the exit code if a notice is complete.
    pub fn find_exit_code(&mut self, chunk: &[u8]) -> Option<i32> {
        let text = [&self.carried, chunk].concat();
        self.carried = text[text.len().saturating_sub(MAX_NOTICE_BYTES)..].to_vec();

        let after_start = &text[memmem::find(&text, KEPT_NOTICE_START.as_bytes())? + KEPT_NOTICE_START.len()..];
        let digits = &after_start[..after_start.iter().position(|byte| *byte == b']')?];
        std::str::from_utf8(digits).ok()?.parse::<u8>().ok().filter(|code| *code != 0).map(i32::from)
    }
}

impl Task {
    /// Returns the failure of the replica that the latest attempt keeps alive, and its exit code.
    pub(super) fn kept_failure(&self) -> Option<(Cause, i32)> {
        let attempt = self.attempts.last()?;
        let exit_code = attempt.kept_exit_code?;
        let cause = Cause::from_exit_code(exit_code);
        Some((Cause::new(cause.reason, format!("Replica {} {}", attempt.failed_replica, cause.message)), exit_code))
    }
}

impl TaskTransition<'_> {
    /// Records the first replica of the live attempt that is kept after its failure. Any program can print the notice,
    /// so the notice counts only for a job that has asked for `keep_on_failure`.
    pub(super) fn keep_failed_replica(&mut self, replica: String, exit_code: i32) {
        let has_asked = self.task.spec.as_ref().is_some_and(|spec| spec.keep_on_failure.is_some());
        let attempt = self.task.attempts.last_mut().filter(|attempt| has_asked && attempt.kept_exit_code.is_none());
        let Some(attempt) = attempt else { return };
        attempt.failed_replica = replica;
        attempt.kept_exit_code = Some(exit_code);
        self.announce_kept_replica();
    }

    /// Tells the owner of a RUNNING job how to reach the replica that is kept, if there is one.
    pub(super) fn announce_kept_replica(&mut self) {
        let is_running = LifecycleState::from_task(self.task) == LifecycleState::Running;
        let Some((failure, _)) = self.task.kept_failure().filter(|_| is_running) else { return };

        let time = self.task.spec.as_ref().map_or("", |spec| spec.keep_on_failure());
        let replica = self.task.attempts.last().map_or("", |attempt| &attempt.failed_replica);
        let id = self.task.id.get(..8).unwrap_or_default();
        let replica_flag =
            if self.task.latest_replicas().len() > 1 { format!(" --replica {replica}") } else { String::new() };
        let advice = format!("It stays alive for {time}. Look inside with `yard ssh {id}{replica_flag}`.");

        self.task.set_reason(Reason::KeptAfterFailure);
        self.task.message = join_sentences(&failure.message, &advice);
        self.emit_event(EventType::Warning, Reason::KeptAfterFailure, self.task.message.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_notice_is_found_wherever_the_output_is_cut() {
        let output = format!("{}\n{KEPT_NOTICE_START}137]\n", "x".repeat(200));
        for cut in 0..output.len() {
            let mut scanner = KeptNoticeScanner::default();
            let (first, second) = output.as_bytes().split_at(cut);
            assert_eq!(scanner.find_exit_code(first).or(scanner.find_exit_code(second)), Some(137));
        }
    }
}
