//! This loop sends the stored deliveries.
//!
//! Each channel that has pending deliveries gets a worker of its own, which sends them in order. A receiver that is
//! slow or asks for a pause therefore holds up only its own channel.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    sync::Notify,
    task::{AbortHandle, JoinSet},
    time::{interval, sleep, timeout},
};

use crate::{
    clock,
    control::{Controller, RetryBackoff},
    domain::{
        Result,
        base::time,
        notification::delivery::{QueuedDelivery, SendError},
        tenancy::directory::Directory,
    },
};

/// How long a delivery that is over can still be listed.
const DELIVERY_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(3600);

/// Runs until it is dropped. `deliveries_queued` is notified whenever there are new deliveries.
pub async fn run(control: &Arc<Controller>, deliveries_queued: &Notify) {
    let mut workers = JoinSet::new();
    let mut workers_by_channel = HashMap::<String, AbortHandle>::new();
    let mut cleanup_timer = interval(CLEANUP_INTERVAL);
    let mut retry = RetryBackoff::default();
    loop {
        workers_by_channel.retain(|_, worker| !worker.is_finished());
        match control.store.channels_with_pending_deliveries().await {
            Ok(channel_keys) => {
                retry = RetryBackoff::default();
                for key in channel_keys {
                    let worker = run_worker(control.clone(), key.clone());
                    workers_by_channel.entry(key).or_insert_with(|| workers.spawn(worker));
                }
            }
            Err(error) => {
                sleep(retry.delay_after_failure("read the pending notifications", &error)).await;
                continue;
            }
        }

        tokio::select! {
            () = deliveries_queued.notified() => {}
            // A delivery may have been queued just as its channel's worker found none.
            Some(_) = workers.join_next() => {}
            _ = cleanup_timer.tick() => {
                if let Err(error) = control.store.remove_old_deliveries(clock::now() - DELIVERY_RETENTION).await {
                    tracing::warn!(%error, "cannot remove old notifications");
                }
            }
        }
    }
}

/// Sends a channel's deliveries until none is pending.
async fn run_worker(control: Arc<Controller>, channel_key: String) {
    let mut retry = RetryBackoff::default();
    while let Err(error) = send_pending_deliveries(&control, &channel_key).await {
        sleep(retry.delay_after_failure("send a notification", &error)).await;
    }
}

async fn send_pending_deliveries(control: &Controller, channel_key: &str) -> Result<()> {
    while let Some(mut delivery) = control.store.oldest_pending_delivery(channel_key).await? {
        wait_for_next_try(control, &delivery).await;
        control.store.confirm_term().await?;
        let outcome = try_to_send(control, &delivery).await?;
        if let Err(error) = &outcome {
            tracing::info!(id = %delivery.id, %error, "a notification was not delivered");
        }
        delivery.status.record_try(outcome, clock::now());

        // Starting again from the stored status would send the notification once more after each failure to store it.
        let mut retry = RetryBackoff::default();
        while let Err(error) = control.store.save_delivery_status(delivery.id, &delivery.status).await {
            sleep(retry.delay_after_failure("record a notification's delivery", &error)).await;
        }
    }
    Ok(())
}

/// Waits until the delivery's next try is due, or until its channel has been changed, as it is to correct its address.
async fn wait_for_next_try(control: &Controller, delivery: &QueuedDelivery) {
    let due_time = time::from_proto(delivery.status.next_try_time).unwrap_or_default();
    let mut directory_changes = control.store.watch_directory();
    let address_in = |directory: &Directory| {
        let channel = directory.channel_by_key(&delivery.channel_key)?;
        Some(directory.channel_secret(&channel).map_or(channel.address.clone(), |secret| secret.url.clone()))
    };
    let address = address_in(&directory_changes.borrow());
    let changed = directory_changes.wait_for(|directory| address.is_none() || address_in(directory) != address);
    let _ = timeout(time::duration_until(due_time, clock::now()), changed).await;
}

/// Makes one try, unless the channel is gone, or its user may no longer read what the notification is about.
async fn try_to_send(control: &Controller, delivery: &QueuedDelivery) -> Result<Result<(), SendError>> {
    let directory = control.store.directory().await?;
    let channel = directory.channel_by_key(&delivery.channel_key);
    Ok(match channel.filter(|channel| channel.owner_key(&directory) == delivery.owner_key) {
        None => Err(SendError::Permanent("the channel was deleted".into())),
        Some(channel) if !channel.may_be_told_about(&directory, delivery.related_task.as_ref()) => {
            Err(SendError::Permanent(format!("{} may no longer read what the message is about", channel.user)))
        }
        Some(channel) => control.sender.send(&directory, &channel, delivery.id, &delivery.notification).await,
    })
}
