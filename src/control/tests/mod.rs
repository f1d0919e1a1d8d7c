//! These tests run the real control loops and the real store against the fake launcher, with a paused clock.
//!
//! The clock jumps ahead whenever nothing is left to do. So the tests can use the server's default timeouts, and can
//! span weeks of simulated time.

mod chaos;
mod child_tasks;
mod crashes;
mod deadlines;
mod failures;
mod notifications;
mod simulated_server;
mod staged_sweeps;
mod stalls;
