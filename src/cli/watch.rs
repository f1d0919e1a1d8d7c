//! `yard logs` and `yard events`.

use std::{pin::pin, process::ExitCode};

use futures::TryStreamExt;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use tokio::io::AsyncWriteExt;

use super::{
    Client, Common, Result,
    follow::{self, Contact},
    print::{self},
};
use crate::{
    domain::time,
    proto::{StreamLogsRequest, WatchEventsRequest},
};

#[derive(clap::Args)]
pub struct Logs {
    /// The task's id, or its first four or more characters
    id: String,
    /// Keep printing until the task ends
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines
    #[arg(long, value_name = "N")]
    tail: Option<u32>,
    /// Only what was written since then: a duration such as 10m, or a time such as 2030-01-31T12:00
    #[arg(long, value_name = "WHEN", value_parser = moment)]
    since: Option<Timestamp>,
    /// Only this replica, such as main-0
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    /// Only this attempt [default: all, in order]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    attempt: Option<i32>,
    #[command(flatten)]
    pub common: Common,
}

/// A time with no offset is in this machine's zone.
pub fn moment(text: &str) -> std::result::Result<Timestamp, String> {
    let local = || text.parse::<DateTime>()?.to_zoned(TimeZone::system()).map(|time| time.timestamp());
    text.parse::<Timestamp>().or_else(|_| local()).or_else(|_| Ok(Timestamp::now() - time::duration(text)?))
}

impl Logs {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let task = client.task(&self.id).await?;
        if self.follow {
            print::note_if_paused(&task);
        }
        let request = StreamLogsRequest {
            // In full, since a prefix may have become ambiguous by the time of a reconnect.
            task_id: task.id,
            follow: self.follow,
            tail: self.tail.map(i64::from),
            since: self.since.map(time::to_proto),
            replica: self.replica.clone().unwrap_or_default(),
            attempt: self.attempt.unwrap_or_default(),
            cursor: String::new(),
        };
        if self.common.is_json() {
            follow::logs(client, request).try_for_each(async |message| Ok(print::json_line(&message)?)).await?;
        } else {
            copy_log(client, request).await?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Writes the log's bytes to stdout, unchanged.
pub async fn copy_log(client: &Client, request: StreamLogsRequest) -> Result<()> {
    let (mut messages, mut stdout) = (pin!(follow::logs(client, request)), tokio::io::stdout());
    while let Some(message) = messages.try_next().await? {
        stdout.write_all(&message.data).await?;
        stdout.flush().await?;
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Events {
    /// A task's id, or its first four or more characters [default: all tasks]
    id: Option<String>,
    /// Keep printing; for one task, until it ends
    #[arg(short, long)]
    follow: bool,
    /// Leave out what has already happened
    #[arg(long, requires = "follow", conflicts_with = "cursor")]
    new: bool,
    /// Continue after the event that had this cursor in `-o json`
    #[arg(long)]
    cursor: Option<String>,
    #[command(flatten)]
    pub common: Common,
}

impl Events {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let (task_id, contact) = match &self.id {
            Some(id) => (client.task(id).await?.id, Contact::Made),
            None => (String::new(), Contact::NotYet),
        };
        let cursor = self.cursor.clone().unwrap_or_default();
        let request = WatchEventsRequest { task_id, cursor, skip_history: self.new, replay_only: !self.follow };
        let mut messages = pin!(follow::events(client, request, contact));
        while let Some(message) = messages.try_next().await? {
            match &message.event {
                Some(event) if !self.common.is_json() => print::line(print::event(event, "%F %T", false))?,
                _ => print::json_line(&message)?,
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
