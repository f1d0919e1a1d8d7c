//! Implements `yard audit`, which lists the audit log or streams it for export.

use std::{pin::pin, process::ExitCode};

use futures::TryStreamExt;

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result, all_pages,
        client::resumable_streams,
        output::{
            print,
            print::{FULL_TIME_FORMAT, format_local_time, format_table, sanitize_for_terminal},
        },
    },
    proto::{AuditRecord, ListAuditRecordsRequest, WatchAuditRecordsRequest},
};

/// The arguments of `yard audit`.
#[derive(clap::Args)]
pub struct AuditArgs {
    /// List only the records of this virtual cluster
    #[arg(long)]
    vc: Option<String>,
    /// List only the calls that this user made
    #[arg(long, conflicts_with = "stream")]
    user: Option<String>,
    /// The maximum number of records to list
    #[arg(short = 'n', long, value_name = "N", default_value = "100", conflicts_with = "stream")]
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    limit: i32,
    #[command(flatten)]
    stream: StreamFlags,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

/// The flags with which the records are printed one per line, oldest first.
#[derive(clap::Args)]
#[group(id = "stream")]
struct StreamFlags {
    /// Print every record, oldest first
    #[arg(long)]
    all: bool,
    /// Print every record, oldest first, and keep printing new ones
    #[arg(short, long)]
    follow: bool,
    /// Print the records after this cursor, oldest first. With --all or --follow, `-o json` prints each record's cursor
    #[arg(long)]
    cursor: Option<String>,
}

fn record_row(record: &AuditRecord) -> [String; 7] {
    let AuditRecord { time, user, on_behalf_of, address, action, target, virtual_cluster, outcome, message, .. } =
        record.clone();
    let user = if on_behalf_of.is_empty() { user } else { format!("{user} for {on_behalf_of}") };
    let outcome = if message.is_empty() { outcome } else { format!("{outcome}: {message}") };
    [format_local_time(time, FULL_TIME_FORMAT), user, action, virtual_cluster, target, outcome, address]
}

impl AuditArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let vc = self.vc.clone().unwrap_or_default();
        if self.stream.all || self.stream.follow || self.stream.cursor.is_some() {
            return self.print_stream(client, vc).await;
        }

        let user = self.user.clone().unwrap_or_default();
        let mut acl = client.acl();
        let reply = all_pages!(
            client,
            acl.list_audit_records(ListAuditRecordsRequest { virtual_cluster: vc, user: user }),
            records,
            self.limit
        );

        let header = ["TIME", "USER", "ACTION", "VC", "TARGET", "OUTCOME", "ADDRESS"];
        let exit_code =
            self.global_flags.print_reply(&reply, |reply| format_table(header, reply.records.iter().map(record_row)));
        if !reply.next_page_token.is_empty() && !self.global_flags.is_json() {
            print::stderr_line("There are more records; raise --limit, or filter by --vc or --user.");
        }
        exit_code
    }

    async fn print_stream(&self, client: &ApiClient, virtual_cluster: String) -> Result<ExitCode> {
        let cursor = self.stream.cursor.clone().unwrap_or_default();
        let request = WatchAuditRecordsRequest { virtual_cluster, cursor, replay_only: !self.stream.follow };
        let mut messages = pin!(resumable_streams::watch_audit_records(client, request));
        while let Some(message) = messages.try_next().await? {
            match &message.record {
                Some(record) if !self.global_flags.is_json() => {
                    print::stdout_line(sanitize_for_terminal(record_row(record).join("  ").trim_end()))?
                }
                _ => print::json_line(&message)?,
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
