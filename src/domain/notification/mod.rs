//! This module decides who is told about what, and in which words. `control::notifications` applies it to the event
//! log, and `messaging` sends the results.
//!
//! A channel is a place to which notifications go: an email address, a Slack webhook or a signed webhook. It belongs to
//! a user or to a virtual cluster. A delivery is the sending of one notification through one channel.

pub mod allowed_hosts;
pub mod content;
pub mod delivery;
pub mod recipients;
