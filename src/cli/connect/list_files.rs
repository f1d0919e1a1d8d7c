//! Implements `yard ls`, which lists a folder of a task.

use std::process::ExitCode;

use futures::TryStreamExt;

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result,
        output::print::{format_local_time, format_table},
    },
    proto::{FileEntry, ListFilesRequest, ListFilesResponse},
};

/// The arguments of `yard ls`.
#[derive(clap::Args)]
pub struct ListFilesArgs {
    /// The task's name or id, and a path that is absolute, or relative to the folder that the task starts in
    #[arg(value_name = "ID[:PATH]")]
    source: String,
    /// The replica (one pod or process of the task) to look in, such as worker-1 [default: the first]
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl ListFilesArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let (id, path) = self.source.split_once(':').unwrap_or((&self.source, ""));
        let request = ListFilesRequest {
            task_id: id.into(),
            path: path.into(),
            replica: self.replica.clone().unwrap_or_default(),
        };
        let messages = client.check_reply(client.tasks().list_files(request).await)?;
        let entries = messages.map_ok(|message| message.entries).try_concat().await;
        let mut entries = entries.map_err(|status| client.rpc_error(status))?;
        entries.sort_by(|first, second| first.name.cmp(&second.name));

        self.global_flags.print_reply(&ListFilesResponse { entries }, |reply| {
            format_table(["SIZE", "CHANGED", "NAME"], reply.entries.iter().map(entry_row))
        })
    }
}

/// Formats an entry. As with `ls -F`, a folder's name ends with `/` and a symbolic link's name with `@`.
fn entry_row(entry: &FileEntry) -> [String; 3] {
    let (size, suffix) = match (entry.folder, entry.link) {
        (true, _) => ("-".into(), "/"),
        (_, true) => ("-".into(), "@"),
        _ => (indicatif::HumanBytes(entry.size.unsigned_abs()).to_string(), ""),
    };
    [size, format_local_time(entry.change_time, "%F %R"), format!("{}{suffix}", entry.name)]
}
