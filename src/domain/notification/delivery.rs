//! Describes a notification that waits to be sent through one channel, and decides what follows a try.

use std::time::Duration;

use jiff::Timestamp;
use uuid::Uuid;

use crate::{
    domain::{
        base::{id::derive_uuid, time},
        excerpt,
        tenancy::{
            access::TaskIdentity,
            directory::{Directory, KeyedMessage},
        },
    },
    proto::{Channel, Delivery, DeliveryState, Notification},
};

/// How long a delivery is tried before it fails.
const DELIVERY_DEADLINE: Duration = Duration::from_secs(24 * 3600);
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30 * 60);

/// Why one try to send a notification has failed. The message is shown to the channel's owner, and has no secret.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum SendError {
    /// The receiver may accept the notification later. It may have said how much later.
    #[error("{message}")]
    Transient { message: String, retry_after: Option<Duration> },
    #[error("{0}")]
    Permanent(String),
}

impl SendError {
    pub fn transient(message: String) -> Self {
        Self::Transient { message, retry_after: None }
    }
}

/// A delivery with all that is needed to send it.
#[derive(Debug, Clone)]
pub struct QueuedDelivery {
    pub id: Uuid,
    /// The channel's key in the directory.
    pub channel_key: String,
    /// The channel's `Channel::owner_key`.
    pub owner_key: String,
    /// The task or the sweep that the notification is about. A notification about a node has none.
    pub related_task: Option<TaskIdentity>,
    pub notification: Notification,
    pub status: Delivery,
}

impl QueuedDelivery {
    /// Derives a delivery's id, so that a channel gets at most one delivery for each `dedup_key`.
    pub fn id_for(dedup_key: &str, channel: &Channel) -> Uuid {
        derive_uuid(format!("{dedup_key}\n{}", channel.key()))
    }

    pub fn new(
        dedup_key: &str,
        channel: &Channel,
        directory: &Directory,
        related_task: Option<TaskIdentity>,
        notification: Notification,
        now: Timestamp,
    ) -> Self {
        let id = Self::id_for(dedup_key, channel);
        let status = Delivery {
            id: id.to_string(),
            channel: channel.name.clone(),
            subject: notification.subject.clone(),
            state: DeliveryState::Pending.into(),
            create_time: Some(time::to_proto(now)),
            next_try_time: Some(time::to_proto(now)),
            ..Delivery::default()
        };
        Self {
            id,
            channel_key: channel.key(),
            owner_key: channel.owner_key(directory),
            related_task,
            notification,
            status,
        }
    }
}

impl Delivery {
    /// Records the outcome of a try, and decides whether and when the next try follows.
    pub fn record_try(&mut self, outcome: Result<(), SendError>, now: Timestamp) {
        self.tries += 1;
        self.error = outcome.as_ref().err().map(|error| excerpt(&error.to_string(), 500)).unwrap_or_default();
        let next_try = match outcome {
            Err(SendError::Transient { retry_after, .. }) => {
                let backoff = time::backoff(FIRST_RETRY_DELAY, MAX_RETRY_DELAY, self.tries.unsigned_abs());
                let deadline =
                    time::saturating_add(time::from_proto(self.create_time).unwrap_or(now), DELIVERY_DEADLINE);
                Some(time::saturating_add(now, backoff.max(retry_after.unwrap_or_default())))
                    .filter(|at| *at <= deadline)
            }
            _ => None,
        };
        self.next_try_time = next_try.map(time::to_proto);
        self.set_state(match next_try {
            Some(_) => DeliveryState::Pending,
            None if self.error.is_empty() => DeliveryState::Delivered,
            None => DeliveryState::Failed,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delivery_backs_off_honours_the_receivers_delay_and_gives_up_after_a_day() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let busy = |seconds: Option<u64>| {
            Err(SendError::Transient { message: "busy".into(), retry_after: seconds.map(Duration::from_secs) })
        };
        for (tries, second, outcome, state, next_try) in [
            (0, 0, Ok(()), DeliveryState::Delivered, None),
            (0, 0, busy(None), DeliveryState::Pending, Some(2)),
            (3, 100, busy(Some(1)), DeliveryState::Pending, Some(116)),
            (0, 0, busy(Some(7200)), DeliveryState::Pending, Some(7200)),
            (40, 50_000, busy(None), DeliveryState::Pending, Some(51_800)),
            (50, 86_000, busy(None), DeliveryState::Failed, None),
            (0, 0, busy(Some(u64::MAX)), DeliveryState::Failed, None),
            (0, 0, Err(SendError::Permanent("gone".into())), DeliveryState::Failed, None),
        ] {
            let mut delivery = Delivery { tries, create_time: Some(time::to_proto(at(0))), ..Delivery::default() };
            delivery.record_try(outcome, at(second));
            assert_eq!((delivery.state(), time::from_proto(delivery.next_try_time)), (state, next_try.map(at)));
        }
    }
}
