//! This loop follows the event log and the quarantines, and queues a delivery for each channel that wants to be told.
//!
//! Each notification has a deduplication key, and a channel gets at most one delivery for each key. Most keys name a
//! single event. All the jobs of a sweep share one key for each kind of event, and one for their ends, which is why a
//! sweep of a thousand jobs sends a single summary.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::{sync::Notify, time::sleep};
use uuid::Uuid;

use crate::{
    clock,
    control::{Controller, RetryBackoff},
    domain::{
        Error, Result,
        base::{
            id::{AttemptId, TaskId},
            time,
        },
        notification::{content, delivery::QueuedDelivery},
        spec::notify_field::NotifiedEvent,
        tenancy::{access::TaskIdentity, directory::Directory},
    },
    proto::{Channel, Notification, Task, TaskKind},
    store::{LoggedEvent, NotificationCursor},
};

/// The least time between two reads of the event log, so that a burst of events costs few reads.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(250);
/// The stored cursor may be this many events behind while no delivery results, which saves most writes.
const MAX_CURSOR_LAG: i64 = 10_000;

/// Runs until it is dropped, and notifies `deliveries_queued` whenever it has queued some.
pub async fn run(control: &Controller, deliveries_queued: &Notify) {
    let mut retry = RetryBackoff::default();
    while let Err(error) = follow_event_log(control, deliveries_queued, &mut retry).await {
        sleep(retry.delay_after_failure("queue notifications", &error)).await;
    }
}

/// Follows the log from the stored cursor. Returns only after an error.
async fn follow_event_log(control: &Controller, deliveries_queued: &Notify, retry: &mut RetryBackoff) -> Result<()> {
    let mut task_changes = control.store.subscribe_to_task_changes(None);
    let mut directory_changes = control.store.watch_directory();
    let mut cursor = control.store.notification_cursor().await?;
    let mut stored_event = cursor.event;
    let mut stored_directory = directory_changes.borrow().clone();
    loop {
        let last_event = control.store.last_event_seq().await?;
        let directory = directory_changes.borrow_and_update().clone();
        let mut batch = DeliveryBatch { control, directory, deliveries: Vec::new(), known_ids: HashSet::new() };
        batch.add_quarantines(&mut cursor).await?;
        if cursor.event < last_event && batch.directory.has_any_channel() {
            let (events, end) = control.store.read_notifiable_events(cursor.event, last_event).await?;
            for event in events {
                match batch.add_event(event).await {
                    // The task has been deleted since the event.
                    Ok(()) | Err(Error::NotFound(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            cursor.event = end;
        } else {
            cursor.event = last_event;
        }

        // A restart reads the events after the stored cursor again, and must not judge them by later channels or
        // rights.
        let max_lag = if Arc::ptr_eq(&batch.directory, &stored_directory) { MAX_CURSOR_LAG } else { 0 };
        stored_directory = batch.directory;
        if !batch.deliveries.is_empty() || cursor.event - stored_event > max_lag {
            control.store.queue_deliveries(batch.deliveries, cursor).await?;
            stored_event = cursor.event;
            deliveries_queued.notify_one();
        }
        *retry = RetryBackoff::default();
        if cursor.event >= last_event {
            tokio::select! {
                () = task_changes.notified() => {}
                Ok(()) = directory_changes.changed() => {}
            }
            sleep(MIN_READ_INTERVAL).await;
        }
    }
}

/// The deliveries that one commit will queue.
struct DeliveryBatch<'a> {
    control: &'a Controller,
    directory: Arc<Directory>,
    deliveries: Vec<QueuedDelivery>,
    /// The ids of the deliveries that are known to be stored, or are in this batch.
    known_ids: HashSet<Uuid>,
}

impl DeliveryBatch<'_> {
    /// Queues the notification that `write` produces for those of `channels` that may be told about `related_task`, and
    /// that have no delivery for `dedup_key` yet. `write` does not run if there is no such channel.
    async fn add(
        &mut self,
        dedup_key: &str,
        channels: Vec<Channel>,
        related_task: Option<TaskIdentity>,
        write: impl Future<Output = Result<Notification>>,
    ) -> Result<()> {
        let mut recipients = Vec::new();
        for channel in channels {
            let id = QueuedDelivery::id_for(dedup_key, &channel);
            if channel.may_be_told_about(&self.directory, related_task.as_ref())
                && self.known_ids.insert(id)
                && !self.control.store.has_delivery(id).await?
            {
                recipients.push(channel);
            }
        }
        if recipients.is_empty() {
            return Ok(());
        }

        let notification = write.await?;
        let queue = |channel| {
            QueuedDelivery::new(
                dedup_key,
                channel,
                &self.directory,
                related_task.clone(),
                notification.clone(),
                clock::now(),
            )
        };
        self.deliveries.extend(recipients.iter().map(queue));
        Ok(())
    }

    /// Adds the deliveries for the quarantines that began after `cursor`, and moves `cursor` past them.
    async fn add_quarantines(&mut self, cursor: &mut NotificationCursor) -> Result<()> {
        let directory = self.directory.clone();
        let writer = self.control.sender.writer();
        let told_until = cursor.quarantine_time;
        for restriction in directory.node_restrictions().filter(|restriction| restriction.quarantined) {
            let Some(start) = time::from_proto(restriction.create_time).filter(|start| *start > told_until) else {
                continue;
            };
            cursor.quarantine_time = cursor.quarantine_time.max(start);
            let dedup_key = format!("quarantine of {} at {start}", restriction.node);
            let channels = directory.channels_for_quarantine().cloned().collect();
            self.add(&dedup_key, channels, None, async { Ok(writer.about_quarantine(restriction)) }).await?;
        }
        Ok(())
    }

    async fn add_event(&mut self, LoggedEvent { seq, task: identity, event }: LoggedEvent) -> Result<()> {
        let notified_event = NotifiedEvent::from_event(&event).filter(|_| self.directory.has_channels_for(&identity));
        let Some(notified_event) = notified_event else { return Ok(()) };
        let control = self.control;
        let task = control.store.get_task(identity.id).await?;
        // A job's own TensorBoard starts and ends with the job, and is no news by itself.
        if task.kind() == TaskKind::Tensorboard && !task.parent_id.is_empty() {
            return Ok(());
        }
        let directory = self.directory.clone();
        let channels_for = |events: &[NotifiedEvent]| {
            let request = task.spec.as_ref().and_then(|spec| spec.notify.as_ref());
            let mut channels = directory.channels_for(&identity, request, events);
            channels.retain(|channel| channel.existed_at(&event));
            channels
        };

        let sweep_id = task.sweep_id.parse::<TaskId>().ok();
        if let Some(sweep_id) = sweep_id.filter(|_| event.state().has_ended()) {
            let Some(sweep) = control.store.find_sweep(sweep_id).await? else { return Ok(()) };
            let channels = channels_for(&sweep.final_events().unwrap_or_default());
            let write = async {
                Ok(control.sender.writer().about_sweep(&sweep, &event, failed_job_with_log(control, sweep_id).await?))
            };
            let related_task = TaskIdentity { id: sweep_id, ..identity.clone() };
            return self.add(&format!("end of sweep {sweep_id}"), channels, Some(related_task), write).await;
        }

        let dedup_key = match sweep_id {
            Some(sweep_id) => format!("{} in sweep {sweep_id}", notified_event.as_str()),
            None if notified_event == NotifiedEvent::Started => {
                format!("start of attempt {} of {}", event.attempt, task.id)
            }
            None => format!("event {seq} of {}", task.id),
        };
        let write = async {
            let attempt = AttemptId { task: identity.id, number: event.attempt };
            let tail =
                if notified_event.has_log_tail() { log_tail(control, &task, attempt).await? } else { String::new() };
            Ok(control.sender.writer().about_task(&task, &event, notified_event, tail))
        };
        self.add(&dedup_key, channels_for(&[notified_event]), Some(identity.clone()), write).await
    }
}

/// Returns the end of an attempt's log. If one replica is known to have failed first, only its lines are returned,
/// unless it has written none.
async fn log_tail(control: &Controller, task: &Task, id: AttemptId) -> Result<String> {
    let failed_replica = control.store.failed_replica(task, id).await?;
    // A bucket that is down must not hold up this notification and all later ones.
    let last_output = async |replica| match control.store.last_output(id, replica).await {
        Err(Error::BucketUnavailable(_)) => Ok(Vec::new()),
        outcome => outcome,
    };
    let mut output = last_output(failed_replica.as_deref()).await?;
    if output.is_empty() && failed_replica.is_some() {
        output = last_output(None).await?;
    }
    Ok(content::log_tail(&output))
}

/// Returns one of a sweep's failed jobs, with the end of that job's log.
async fn failed_job_with_log(control: &Controller, sweep: TaskId) -> Result<Option<(Task, String)>> {
    let Some(id) = control.store.first_failed_job(sweep).await? else { return Ok(None) };
    let job = control.store.get_task(id).await?;
    let tail = log_tail(control, &job, AttemptId { task: id, number: job.attempt_number() }).await?;
    Ok(Some((job, tail)))
}
