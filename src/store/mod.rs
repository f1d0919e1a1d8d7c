//! Everything durable. Calls made for a user take a `Permit`; the control loops go through `System`.

mod audit;
mod batch;
mod code;
mod commands;
mod connect;
mod directory;
mod entities;
mod events;
mod family;
mod keys;
mod list;
mod logs;
#[path = "../../migrations/mod.rs"]
mod migrations;
mod passes;
mod presence;
mod record;
mod rows;
mod sight;
mod spans;
mod summary;
mod sweeps;
mod system;
mod tasks;
mod usage;
mod waits;
mod writer;

use std::sync::Arc;

pub use code::Code;
pub use connect::{Claim, Database};
pub use directory::TRUST;
pub use events::{Events, Subject};
pub use keys::Keys;
pub use list::{Page, Query};
pub use logs::{Chunk, LogFilter, LogPlace, MetricPlace, Source, SourceState};
pub use passes::{Holder, Pass};
pub use presence::{Presence, Stay};
use sea_orm::{DatabaseConnection, DbErr, EntityTrait, RuntimeErr, Set, sea_query::OnConflict, sqlx};
pub use summary::Summary;
pub use sweeps::SweepSubmission;
pub use system::System;
pub use tasks::Submission;
use uuid::Uuid;
pub use waits::Told;

use self::{directory::Mirror, entities::installation, events::Feed, logs::Logs, writer::Writer};
use crate::domain::{Error, Result, id::TaskId, lifecycle::RetryRules};

#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    installation: Uuid,
    keys: Keys,
    presences: presence::Presences,
    readers: DatabaseConnection,
    writer: Writer,
    feed: Feed,
    mirror: Arc<Mirror>,
    logs: Logs,
}

impl Store {
    /// Connects, and brings the schema up to date.
    pub async fn open(database: &Database, rules: RetryRules) -> Result<Self> {
        let tasks = database.tasks().await?;
        let mut secret_key = vec![0; 32];
        getrandom::fill(&mut secret_key).map_err(Error::internal)?;
        let fresh = installation::ActiveModel {
            row: Set(1),
            id: Set(Uuid::new_v4()),
            last_event: Set(0),
            last_record: Set(0),
            revision: Set(0),
            secret_key: Set(secret_key),
        };
        let keep = OnConflict::column(installation::Column::Row).do_nothing().to_owned();
        installation::Entity::insert(fresh).on_conflict(keep).exec_without_returning(&tasks.writer).await?;
        let (feed, mirror) = (Feed::default(), Arc::<Mirror>::default());
        let stored = installation::Entity::find().require_one(&tasks.readers).await?;
        Ok(Self(Arc::new(Inner {
            installation: stored.id,
            keys: Keys(stored.secret_key),
            presences: Default::default(),
            readers: tasks.readers,
            writer: Writer::start(tasks.writer, feed.clone(), mirror.clone(), rules),
            feed,
            mirror,
            logs: Logs::new(database.logs().await?),
        })))
    }

    pub fn installation(&self) -> Uuid {
        self.0.installation
    }

    pub fn keys(&self) -> &Keys {
        &self.0.keys
    }

    pub fn presence(&self, task: TaskId) -> Arc<Presence> {
        self.0.presences.of(task)
    }

    /// Access without permits. It is for the control loops, never for a caller's request.
    pub fn system(&self) -> System {
        System(self.clone())
    }
}

impl From<DbErr> for Error {
    fn from(error: DbErr) -> Self {
        let passing = match &error {
            DbErr::ConnectionAcquire(_) | DbErr::Conn(_) => true,
            DbErr::Exec(RuntimeErr::SqlxError(cause)) | DbErr::Query(RuntimeErr::SqlxError(cause)) => match &**cause {
                sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed => true,
                // PostgreSQL's classes for a broken connection and for a server that shuts down.
                sqlx::Error::Database(cause) => {
                    cause.code().is_some_and(|code| code.starts_with("08") || code.starts_with("57P"))
                }
                _ => false,
            },
            _ => false,
        };
        if passing { Self::Unavailable(error.to_string()) } else { Self::internal(error) }
    }
}
