//! These loops tell users about their tasks. `dispatch` turns the event log into stored deliveries, and `send` works
//! through those deliveries.
//!
//! A delivery is marked as done only after its receiver has accepted it. So a server that crashes in between sends the
//! same notification again, with the same id, by which the receiver can tell that it is a repeat.

mod dispatch;
mod send;

use std::sync::Arc;

use tokio::sync::Notify;

use super::Controller;

/// Runs both loops until the future is dropped.
pub async fn run(control: &Arc<Controller>) {
    let deliveries_queued = Notify::new();
    tokio::join!(dispatch::run(control, &deliveries_queued), send::run(control, &deliveries_queued));
}
