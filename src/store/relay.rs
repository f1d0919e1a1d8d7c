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

use super::{
    Roll,
    directory::Mirror,
    feed::{Feed, Signal},
    pool::Pool,
    statistics,
};

const CHANNEL: &str = "marshalyard";
/// A payload has fewer than 8,000 bytes.
const WORDS_PER_NOTIFICATION: usize = 200;
const RETRY: Duration = Duration::from_millis(250);
/// How long a connection may be silent before it is tested, and how long it has to answer.
const SILENCE: Duration = Duration::from_secs(5);
/// For a signal that its sender died with, if nobody saw that one come and go.
const LOOK_ANYWAY: Duration = Duration::from_secs(30);

pub struct Relay {
    pub feed: Arc<Feed>,
    pub mirror: Arc<Mirror>,
    pub readers: Pool,
    pub options: PgConnectOptions,
}

impl Relay {
    pub async fn run(self, roll: watch::Receiver<Roll>) {
        let sender = Uuid::new_v4().simple().to_string();
        let listen = async {
            loop {
                let Err(error) = self.listen(&sender).await;
                tracing::debug!(%error, "cannot listen to the other servers");
                sleep(RETRY).await;
            }
        };
        tokio::join!(
            listen,
            self.announce(&sender),
            self.follow_directory(),
            self.make_up(roll),
            statistics::keep_up(&self.feed, &self.readers),
            self.feed.presences.tell_of_stays()
        );
    }

    async fn announce(&self, sender: &str) {
        let Some(outbox) = &self.feed.outbox else { return };
        loop {
            for signals in Vec::from_iter(outbox.take().await).chunks(WORDS_PER_NOTIFICATION) {
                let payload = signals.iter().fold(sender.to_owned(), |words, signal| words + " " + &signal.word());
                let notify = sqlx::query("SELECT pg_notify($1, $2)").bind(CHANNEL).bind(payload);
                if !matches!(
                    timeout(SILENCE, notify.execute(self.readers.current().inner.get_postgres_connection_pool())).await,
                    Ok(Ok(_))
                ) {
                    outbox.add(Signal::Anything);
                    sleep(RETRY).await;
                    break;
                }
            }
        }
    }

    async fn listen(&self, own: &str) -> Result<Infallible, Box<dyn std::error::Error + Send + Sync>> {
        let pool =
            PgPoolOptions::new().max_connections(1).acquire_timeout(RETRY * 8).connect_lazy_with(self.options.clone());
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.eager_reconnect(false);
        timeout(SILENCE, listener.listen(CHANNEL)).await??;
        self.feed.ring(Signal::Anything);
        loop {
            let Ok(heard) = timeout(SILENCE, listener.try_recv()).await else {
                timeout(SILENCE, sqlx::query("SELECT 1").execute(&mut listener)).await??;
                continue;
            };
            let heard = heard?.ok_or("the connection was lost")?;
            let mut words = heard.payload().split(' ');
            if words.next() != Some(own) {
                words.for_each(|word| self.feed.ring(Signal::from_word(word)));
            }
        }
    }

    async fn follow_directory(&self) {
        let mut edited = self.feed.others.listen(Signal::Directory);
        loop {
            while self.mirror.look(&self.readers, Duration::ZERO).await.is_err() {
                sleep(RETRY).await;
            }
            edited.rung().await;
        }
    }

    /// A server that has gone may have committed something that it did not get to tell.
    async fn make_up(&self, mut roll: watch::Receiver<Roll>) {
        let at_once = async {
            while roll.changed().await.is_ok() {
                self.feed.ring(Signal::Anything);
            }
        };
        let anyway = async {
            loop {
                sleep(LOOK_ANYWAY).await;
                self.feed.others.ring_all();
                tokio::join!(self.feed.changes.ring_in_turn(), self.feed.logs.ring_in_turn());
            }
        };
        tokio::join!(at_once, anyway);
    }
}
