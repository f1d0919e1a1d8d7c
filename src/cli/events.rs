//! `yard events`.

use std::{pin::pin, process::ExitCode};

use futures::TryStreamExt;

use super::{
    Client, Common, Result,
    follow::{self, Contact},
    print, sweep,
};
use crate::proto::WatchEventsRequest;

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
            Some(id) => (sweep::or_hint(client, id, client.task(id).await).await?.id, Contact::Made),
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
