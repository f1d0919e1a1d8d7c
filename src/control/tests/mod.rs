//! These tests run the real control loops and the real store against the fake launcher, with a paused clock.
//!
//! Time jumps ahead whenever nothing is left to do, so the tests use the server's default settings, and may span weeks.

mod crashes;
mod deadlines;
mod failures;
mod simulated_server;
