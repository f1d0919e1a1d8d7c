//! Implements `yard export` and `yard apply`, which keep the installation's set-up in files.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use tonic::Status;
use tonic_types::StatusExt;

use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        access::users_and_groups::warn_about_running_jobs,
        client::is_retryable,
        input::draft::MessageDraft,
        output::{print, print::sanitize_for_terminal},
    },
    domain::base::{amount::format_count, time},
    proto::*,
};

/// The extensions of the files that are read from a folder.
const FILE_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub async fn export_setup(client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
    let setup = client.check_reply(client.setup().export_setup(ExportSetupRequest {}).await)?.setup.unwrap_or_default();
    let yaml = print::format_yaml(&setup)?;
    global_flags.print_reply(&setup, |_| yaml)
}

/// The arguments of `yard apply`.
#[derive(clap::Args)]
pub struct ApplyArgs {
    /// A YAML or JSON file in the form that `yard export` prints, or a folder of such files; - reads standard input.
    /// Repeat the flag for several
    #[arg(short, long = "file", value_name = "FILE|DIR", required = true)]
    files: Vec<PathBuf>,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also delete the groups, virtual clusters, storages, access entries and templates that the files lack
    #[arg(long)]
    prune: bool,
    /// Keep trying for this long while the server is unavailable
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = time::parse_duration)]
    wait: Duration,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

/// Returns `path` if it is not a folder, and otherwise the set-up files in it and in its subfolders, sorted. Hidden
/// files and folders are left out.
fn find_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }

    let mut files = Vec::new();
    let mut walk = ignore::WalkBuilder::new(path);
    for entry in walk.standard_filters(false).hidden(true).follow_links(true).sort_by_file_path(Ord::cmp).build() {
        let file = entry.map_err(|error| CliError::Message(error.to_string()))?.into_path();
        let extension = file.extension().unwrap_or_default();
        if file.is_file() && FILE_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
            files.push(file);
        }
    }
    if files.is_empty() {
        return Err(CliError::Message(format!("{}: the folder has no .yaml, .yml or .json file", path.display())));
    }
    Ok(files)
}

/// Joins the lists of all files, in the order of the files.
fn merge_files(files: &[MessageDraft<Setup>]) -> Setup {
    let mut merged = Setup::default();
    for file in files {
        let Setup { users, groups, virtual_clusters, storages, access, templates } = file.message.clone();
        merged.users.extend(users);
        merged.groups.extend(groups);
        merged.virtual_clusters.extend(virtual_clusters);
        merged.storages.extend(storages);
        merged.access.extend(access);
        merged.templates.extend(templates);
    }
    merged
}

/// If the server has refused a field, such as `setup.storages[7].url`, returns an error with the field's file and line.
fn locate_refused_field(files: &[MessageDraft<Setup>], status: &Status) -> Option<CliError> {
    let violation = status.get_details_bad_request()?.field_violations.into_iter().next()?;
    let (list, rest) = violation.field.strip_prefix("setup.")?.split_once('[')?;
    let (index, path_in_object) = rest.split_once(']')?;
    let mut index: usize = index.parse().ok()?;

    for file in files {
        let setup = &file.message;
        let count = match list {
            "users" => setup.users.len(),
            "groups" => setup.groups.len(),
            "virtual_clusters" => setup.virtual_clusters.len(),
            "storages" => setup.storages.len(),
            "access" => setup.access.len(),
            _ => setup.templates.len(),
        };
        if index < count {
            return Some(file.field_error(&format!("{list}[{index}]{path_in_object}"), &violation.description));
        }
        index -= count;
    }
    None
}

fn format_change(change: &SetupChange) -> String {
    let heading = match change.action() {
        SetupAction::Create => console::style(format!("+ {}", sanitize_for_terminal(&change.object))).green(),
        SetupAction::Delete => console::style(format!("- {}", sanitize_for_terminal(&change.object))).red(),
        _ => console::style(format!("~ {}", sanitize_for_terminal(&change.object))).yellow(),
    };
    let format_field = |FieldChange { path, before, after }: &FieldChange| {
        let [old, new] = [before, after].map(|value| if value.is_empty() { "(not set)" } else { value });
        let values = if change.action() == SetupAction::Create { new.to_owned() } else { format!("{old} -> {new}") };
        format!("    {}\n", sanitize_for_terminal(&format!("{path}: {values}")))
    };
    format!("{heading}\n{}", String::from_iter(change.fields.iter().map(format_field)))
}

impl ApplyArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut files = Vec::new();
        for path in &self.files {
            for file in find_files(path)? {
                // An empty file may be a failed export, with which `--prune` would delete everything.
                files.push(MessageDraft::<Setup>::from_non_empty_file(&file)?);
            }
        }

        let request =
            ApplySetupRequest { setup: Some(merge_files(&files)), prune: self.prune, validate_only: self.dry_run };
        let started_at = Instant::now();
        let reply = loop {
            match client.setup().apply_setup(request.clone()).await {
                Ok(reply) => break reply.into_inner(),
                Err(status) if is_retryable(&status) && started_at.elapsed() < self.wait => {
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
                Err(status) => {
                    return Err(locate_refused_field(&files, &status).unwrap_or_else(|| client.rpc_error(status)));
                }
            }
        };

        warn_about_running_jobs(&reply.running_jobs);
        for sentence in &reply.kept_settings {
            print::stderr_line(sanitize_for_terminal(sentence));
        }
        let count = format_count(reply.changes.len() as u64, "change");
        let summary = match (reply.changes.is_empty(), self.dry_run) {
            (true, _) if reply.kept_settings.is_empty() => "The server matches the files already.".to_owned(),
            (true, _) => "Nothing was changed.".to_owned(),
            (false, true) => format!("Applying the files would make {count}. Nothing was changed."),
            (false, false) => format!("Made {count}."),
        };
        self.global_flags
            .print_reply(&reply, |reply| String::from_iter(reply.changes.iter().map(format_change)) + &summary)
    }
}
