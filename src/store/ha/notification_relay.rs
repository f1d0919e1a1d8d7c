//! Carries change signals between the servers of one PostgreSQL database, by NOTIFY. A signal says only that something
//! may have changed, and wakes the subscribers that wait for such a change.
//!
//! NOTIFY can lose signals, for example while a connection is down. Whenever a signal may have been lost, every
//! subscriber on this server is woken to read the store again.

use std::{convert::Infallible, sync::Arc, time::Duration};

use sea_orm::{
    sqlx,
    sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use uuid::Uuid;

use super::leader_election::Membership;
use crate::store::{
    db::{planner_statistics, pool::DatabasePool},
    directory_cache::DirectoryCache,
    notifications::{StoreNotifications, change_signal::ChangeSignal},
};

const NOTIFY_CHANNEL: &str = "marshalyard";
/// Keeps a payload below PostgreSQL's limit of 8,000 bytes.
const SIGNALS_PER_NOTIFICATION: usize = 200;
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// How long a connection may be silent before it is tested, and how long it has to answer.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often all subscribers are woken even though no signal has arrived. This covers a server that joins, commits and
/// dies before it sends its signal, so quickly that no other server sees the list of servers change.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);

/// Sends this server's signals to the other servers, and delivers their signals to this server's subscribers.
pub struct NotificationRelay {
    pub notifications: Arc<StoreNotifications>,
    pub directory_cache: Arc<DirectoryCache>,
    pub readers: DatabasePool,
    pub connect_options: PgConnectOptions,
}

impl NotificationRelay {
    /// Runs the relay, and the other background work that only PostgreSQL needs. Never returns.
    pub async fn run(self, membership: watch::Receiver<Membership>) {
        let sender_id = Uuid::new_v4().simple().to_string();
        let listen = async {
            loop {
                let Err(error) = self.receive_signals(&sender_id).await;
                tracing::debug!(%error, "cannot receive notifications from the other servers");
                sleep(RETRY_DELAY).await;
            }
        };
        tokio::join!(
            listen,
            self.send_signals(&sender_id),
            self.refresh_directory_on_change(),
            self.recover_missed_signals(membership),
            planner_statistics::analyze_on_request(&self.notifications, &self.readers),
            self.notifications.activity_tracker.broadcast_open_uses()
        );
    }

    /// Sends the signals that this server queues in its outbox. A payload is `sender_id` followed by the encoded
    /// signals, with spaces between.
    async fn send_signals(&self, sender_id: &str) {
        let Some(outbox) = &self.notifications.outbox else { return };
        loop {
            for signals in Vec::from_iter(outbox.wait_and_take().await).chunks(SIGNALS_PER_NOTIFICATION) {
                let payload = signals.iter().fold(sender_id.to_owned(), |words, signal| words + " " + &signal.encode());
                let notify = sqlx::query("SELECT pg_notify($1, $2)").bind(NOTIFY_CHANNEL).bind(payload);
                let sent = timeout(
                    SILENCE_TIMEOUT,
                    notify.execute(self.readers.current().inner.get_postgres_connection_pool()),
                )
                .await;
                if !matches!(sent, Ok(Ok(_))) {
                    // `AnythingChanged` replaces all the signals that were not sent.
                    outbox.add(ChangeSignal::AnythingChanged);
                    sleep(RETRY_DELAY).await;
                    break;
                }
            }
        }
    }

    /// Listens for the other servers' signals and wakes this server's subscribers, until the connection fails.
    async fn receive_signals(
        &self,
        own_sender_id: &str,
    ) -> Result<Infallible, Box<dyn std::error::Error + Send + Sync>> {
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .acquire_timeout(RETRY_DELAY * 8)
            .connect_lazy_with(self.readers.redirect_to_primary(self.connect_options.clone()));
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.eager_reconnect(false);
        timeout(SILENCE_TIMEOUT, listener.listen(NOTIFY_CHANNEL)).await??;
        // Signals that were sent while nobody listened are lost.
        self.notifications.notify_locally(ChangeSignal::AnythingChanged);

        loop {
            let Ok(received) = timeout(SILENCE_TIMEOUT, listener.try_recv()).await else {
                timeout(SILENCE_TIMEOUT, sqlx::query("SELECT 1").execute(&mut listener)).await??;
                continue;
            };
            let received = received?.ok_or("the connection was lost")?;
            let mut words = received.payload().split(' ');
            if words.next() != Some(own_sender_id) {
                words.for_each(|word| self.notifications.notify_locally(ChangeSignal::decode(word)));
            }
        }
    }

    /// Refreshes the cached directory (users, tokens, virtual clusters and the like) whenever another server may have
    /// edited the directory. Never returns.
    async fn refresh_directory_on_change(&self) {
        let mut directory_changes = self.notifications.global_signals.subscribe(ChangeSignal::DirectoryChanged);
        loop {
            while self.directory_cache.refresh_if_older_than(&self.readers, Duration::ZERO).await.is_err() {
                sleep(RETRY_DELAY).await;
            }
            directory_changes.notified().await;
        }
    }

    /// Wakes all subscribers when a server joins or leaves, because a server that has left may have committed something
    /// without signalling it. Also wakes them, gradually, every `RESYNC_INTERVAL`.
    async fn recover_missed_signals(&self, mut membership: watch::Receiver<Membership>) {
        let on_membership_change = async {
            while membership.changed().await.is_ok() {
                self.notifications.notify_locally(ChangeSignal::AnythingChanged);
            }
        };
        let periodically = async {
            loop {
                sleep(RESYNC_INTERVAL).await;
                self.notifications.global_signals.notify_all();
                tokio::join!(
                    self.notifications.task_changes.notify_all_gradually(),
                    self.notifications.log_appends.notify_all_gradually()
                );
            }
        };
        tokio::join!(on_membership_change, periodically);
    }
}
