//! Carries signals between the servers of one PostgreSQL, by NOTIFY. Whenever one may have been missed, everybody here
//! is woken to look for themselves.

use std::{convert::Infallible, sync::Arc, time::Duration};

use sea_orm::sqlx::{
    self,
    postgres::{PgConnectOptions, PgListener, PgPoolOptions},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use uuid::Uuid;

use crate::store::{
    Membership,
    db::{planner_statistics, pool::DatabasePool},
    notifications::{ChangeSignal, StoreNotifications},
    tenancy::directory::DirectoryCache,
};

const NOTIFY_CHANNEL: &str = "marshalyard";
/// A payload has fewer than 8,000 bytes.
const SIGNALS_PER_NOTIFICATION: usize = 200;
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// How long a connection may be silent before it is tested, and how long it has to answer.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// For a signal that its sender died with, if nobody saw that one come and go.
const RESYNC_INTERVAL: Duration = Duration::from_secs(30);

pub struct NotificationRelay {
    pub notifications: Arc<StoreNotifications>,
    pub directory_cache: Arc<DirectoryCache>,
    pub readers: DatabasePool,
    pub connect_options: PgConnectOptions,
}

impl NotificationRelay {
    pub async fn run(self, roll: watch::Receiver<Membership>) {
        let sender = Uuid::new_v4().simple().to_string();
        let listen = async {
            loop {
                let Err(error) = self.receive_signals(&sender).await;
                tracing::debug!(%error, "cannot listen to the other servers");
                sleep(RETRY_DELAY).await;
            }
        };
        tokio::join!(
            listen,
            self.send_signals(&sender),
            self.refresh_directory_on_change(),
            self.recover_missed_signals(roll),
            planner_statistics::analyze_on_request(&self.notifications, &self.readers),
            self.notifications.activity_tracker.broadcast_open_uses()
        );
    }

    async fn send_signals(&self, sender: &str) {
        let Some(outbox) = &self.notifications.outbox else { return };
        loop {
            for signals in Vec::from_iter(outbox.wait_and_take().await).chunks(SIGNALS_PER_NOTIFICATION) {
                let payload = signals.iter().fold(sender.to_owned(), |words, signal| words + " " + &signal.encode());
                let notify = sqlx::query("SELECT pg_notify($1, $2)").bind(NOTIFY_CHANNEL).bind(payload);
                if !matches!(
                    timeout(
                        SILENCE_TIMEOUT,
                        notify.execute(self.readers.current().inner.get_postgres_connection_pool())
                    )
                    .await,
                    Ok(Ok(_))
                ) {
                    outbox.add(ChangeSignal::AnythingChanged);
                    sleep(RETRY_DELAY).await;
                    break;
                }
            }
        }
    }

    async fn receive_signals(&self, own: &str) -> Result<Infallible, Box<dyn std::error::Error + Send + Sync>> {
        let pool = PgPoolOptions::new()
            .max_connections(1)
            .acquire_timeout(RETRY_DELAY * 8)
            .connect_lazy_with(self.connect_options.clone());
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.eager_reconnect(false);
        timeout(SILENCE_TIMEOUT, listener.listen(NOTIFY_CHANNEL)).await??;
        self.notifications.notify_locally(ChangeSignal::AnythingChanged);
        loop {
            let Ok(heard) = timeout(SILENCE_TIMEOUT, listener.try_recv()).await else {
                timeout(SILENCE_TIMEOUT, sqlx::query("SELECT 1").execute(&mut listener)).await??;
                continue;
            };
            let heard = heard?.ok_or("the connection was lost")?;
            let mut words = heard.payload().split(' ');
            if words.next() != Some(own) {
                words.for_each(|word| self.notifications.notify_locally(ChangeSignal::decode(word)));
            }
        }
    }

    async fn refresh_directory_on_change(&self) {
        let mut edited = self.notifications.global_signals.subscribe(ChangeSignal::DirectoryChanged);
        loop {
            while self.directory_cache.refresh_if_older_than(&self.readers, Duration::ZERO).await.is_err() {
                sleep(RETRY_DELAY).await;
            }
            edited.notified().await;
        }
    }

    /// A server that has gone may have committed something that it did not get to tell.
    async fn recover_missed_signals(&self, mut roll: watch::Receiver<Membership>) {
        let at_once = async {
            while roll.changed().await.is_ok() {
                self.notifications.notify_locally(ChangeSignal::AnythingChanged);
            }
        };
        let anyway = async {
            loop {
                sleep(RESYNC_INTERVAL).await;
                self.notifications.global_signals.notify_all();
                tokio::join!(
                    self.notifications.task_changes.notify_all_gradually(),
                    self.notifications.log_appends.notify_all_gradually()
                );
            }
        };
        tokio::join!(at_once, anyway);
    }
}
