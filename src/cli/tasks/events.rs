//! Implements `yard events`, which prints or follows the events of one task or of all tasks.

use std::{pin::pin, process::ExitCode};

use futures::TryStreamExt;

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result,
        client::{resumable_streams, resumable_streams::ServerContact},
        output::print,
    },
    proto::WatchEventsRequest,
};

/// The arguments of `yard events`.
#[derive(clap::Args)]
pub struct EventsArgs {
    /// A task's name, its id, or the id's first four or more characters [default: all tasks]
    id: Option<String>,
    /// Keep printing new events. For one task, stop when the task ends
    #[arg(short, long)]
    follow: bool,
    /// With --follow, skip past events and print only new ones
    #[arg(long, requires = "follow", conflicts_with = "cursor")]
    new: bool,
    /// Continue after the event with this cursor. `-o json` prints each event's cursor
    #[arg(long)]
    cursor: Option<String>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl EventsArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let (task_id, contact) = match &self.id {
            Some(id) => {
                let task = client.get_task(id).await?;
                (task.id, ServerContact::Established)
            }
            None => (String::new(), ServerContact::NotEstablished),
        };
        let cursor = self.cursor.clone().unwrap_or_default();
        let request = WatchEventsRequest { task_id, cursor, skip_history: self.new, replay_only: !self.follow };

        let mut messages = pin!(resumable_streams::watch_events(client, request, contact));
        while let Some(message) = messages.try_next().await? {
            match &message.event {
                Some(event) if !self.global_flags.is_json() => {
                    print::stdout_line(print::format_event(event, "%F %T", false))?
                }
                _ => print::json_line(&message)?,
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
