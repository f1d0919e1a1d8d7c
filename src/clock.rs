//! Provides the clock that the control loops and the store read.
//!
//! This clock is the system's clock, except in a unit test that has called `pause`. In such a test, the clock follows
//! Tokio's paused time, which jumps to the next timer whenever nothing else is left to do. The test can then wait out a
//! deadline of 15 minutes in a few milliseconds.

use jiff::Timestamp;

#[cfg(test)]
pub use self::paused::{hold_still, is_paused, pause};

pub fn now() -> Timestamp {
    #[cfg(test)]
    if let Some(now) = paused::now() {
        return now;
    }
    Timestamp::now()
}

#[cfg(test)]
mod paused {
    use std::{cell::Cell, sync::mpsc};

    use jiff::Timestamp;
    use tokio::time::Instant;

    thread_local! {
        /// The moment at which this thread's test paused the clock, by the system's clock and by Tokio's.
        static PAUSED_AT: Cell<Option<(Timestamp, Instant)>> = const { Cell::new(None) };
    }

    /// Pauses the clock for the calling test, whose runtime must have only one thread. Later calls do nothing.
    pub fn pause() {
        if is_paused() {
            return;
        }
        tokio::time::pause();
        PAUSED_AT.set(Some((Timestamp::now(), Instant::now())));
    }

    pub fn is_paused() -> bool {
        PAUSED_AT.get().is_some()
    }

    /// Returns the time by the paused clock, or `None` if this thread's test has not paused the clock.
    pub fn now() -> Option<Timestamp> {
        PAUSED_AT.get().map(|(timestamp, instant)| timestamp + instant.elapsed())
    }

    /// Keeps a paused clock from jumping until the returned guard is dropped.
    ///
    /// SQLite runs each statement on a thread that Tokio does not know of, so a runtime that waits for a statement
    /// looks idle. Tokio does not advance its time while a blocking task runs, so the guard keeps a blocking task
    /// running.
    pub fn hold_still() -> Option<impl Send> {
        is_paused().then(|| {
            let (guard, guard_dropped) = mpsc::channel::<()>();
            tokio::task::spawn_blocking(move || guard_dropped.recv());
            guard
        })
    }
}
