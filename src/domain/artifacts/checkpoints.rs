//! This module reconciles a job's list of checkpoints with what its `checkpoint_dir` really holds, and chooses the
//! checkpoint from which the next attempt resumes.
//!
//! A job reports each checkpoint that it saves, but the files may since have been deleted or never have been finished,
//! and the folder may hold files that were never reported. So the server lists the folder and compares.
//!
//! For example, a job reported `ckpt-1` and `ckpt-10`, and the folder holds `ckpt-1` and `ckpt-100`. The job resumes
//! from `ckpt-1`, with a warning that `ckpt-10` has vanished. `ckpt-100` is listed as unreported, and is never chosen.
//!
//! In this file, a checkpoint's "name" is its path relative to `checkpoint_dir`. The folder itself has the empty name.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use jiff::Timestamp;

use crate::{
    domain::base::{
        path::{RelativePath, ResolvedTaskPath, is_url, parse_absolute, strip_folder_prefix},
        text::check_single_line,
        time,
    },
    proto::{Checkpoint, TaskSpec},
};

pub const CHECKPOINT_DIR_VARIABLE: &str = "YARD_CHECKPOINT_DIR";
pub const LATEST_CHECKPOINT_VARIABLE: &str = "YARD_LATEST_CHECKPOINT";
/// The most checkpoints in a job's list. Beyond this number, the oldest checkpoints are dropped from the list.
pub const MAX_CHECKPOINTS: usize = 10_000;
/// The file in which TensorFlow keeps its own list of checkpoints.
pub const TENSORFLOW_STATE_FILE: &str = "checkpoint";
/// The limit on the total length of the names of the folders to list, so that the names fit in the one command that
/// lists the folders.
const MAX_LISTED_FOLDER_BYTES: usize = 8 << 10;

impl TaskSpec {
    /// Resolves a relative `path` against the spec's `working_dir`. The path stays relative if the spec has none.
    pub fn resolve_in_working_dir(&self, path: &str) -> String {
        match &self.working_dir {
            Some(folder) if !path.starts_with('/') => format!("{}/{path}", folder.trim_end_matches('/')),
            _ => path.to_owned(),
        }
    }

    /// Returns `checkpoint_dir` resolved against `working_dir`, or `None` if it is unset or a URL.
    pub fn checkpoint_folder(&self) -> Option<String> {
        self.checkpoint_dir.as_deref().filter(|text| !is_url(text)).map(|text| self.resolve_in_working_dir(text))
    }
}

/// Sorts reported checkpoints before unreported ones. Within each group, the latest attempt comes first, then the
/// highest step, then the latest time.
pub fn sort_newest_first(checkpoints: &mut [Checkpoint]) {
    checkpoints.sort_by_cached_key(|checkpoint| {
        let recency = (checkpoint.reported, checkpoint.attempt, checkpoint.step, time::from_proto(checkpoint.time));
        (Reverse(recency), checkpoint.path.clone())
    });
}

/// A job's `checkpoint_dir`, as the spec states it and as the launcher has resolved it.
pub struct CheckpointFolder<'a> {
    pub spec: &'a TaskSpec,
    pub location: &'a ResolvedTaskPath,
}

/// The result of listing a `checkpoint_dir` and some of its subfolders.
#[derive(Default)]
pub struct CheckpointListing {
    /// The folders that were listed, relative to `checkpoint_dir`, which is itself `""`.
    pub listed_folders: BTreeSet<String>,
    /// The files and folders that were found, relative to `checkpoint_dir`. Empty folders are left out.
    pub entries: BTreeSet<String>,
    /// The contents of TensorFlow's state file, or empty if there is none.
    pub state_file_text: String,
}

/// The result of [`CheckpointFolder::reconcile`].
pub struct ReconciledCheckpoints {
    /// The job's new list, sorted by [`sort_newest_first`].
    pub checkpoints: Vec<Checkpoint>,
    /// The checkpoint to resume from, or empty if there is none.
    pub latest_path: String,
    /// A message for the owner if the newest reported checkpoint cannot be used.
    pub warning: Option<String>,
}

fn parent_folder(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// Returns the checkpoint that a TensorFlow file belongs to: `ckpt-9` for `ckpt-9.index` or
/// `ckpt-9.data-00000-of-00001`.
fn tensorflow_shard_prefix(name: &str) -> Option<&str> {
    name.strip_suffix(".index").or_else(|| Some(name.rsplit_once(".data-")?.0))
}

impl CheckpointListing {
    fn entries_with_prefix<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let from_prefix_on = self.entries.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from_prefix_on.map(String::as_str).take_while(move |name| name.starts_with(prefix))
    }

    /// Returns the entries that make up a checkpoint: the file or folder called `name`, or else the shards whose names
    /// start with `name`.
    fn checkpoint_files(&self, name: &str) -> Vec<String> {
        if self.entries.contains(name) {
            return vec![name.to_owned()];
        }
        let shards_after =
            |separator| Vec::from_iter(self.entries_with_prefix(&format!("{name}{separator}")).map(str::to_owned));
        ['.', '-', '_']
            .into_iter()
            .flat_map(shards_after)
            .filter(|shard| parent_folder(shard) == parent_folder(name))
            .collect()
    }

    /// Whether the checkpoint `name` is there and complete.
    ///
    /// A temporary file that is still being written does not count. A TensorFlow checkpoint needs its index, and as
    /// many shards as their names announce.
    fn has_complete_checkpoint(&self, name: &str) -> bool {
        if self.entries.contains(name) {
            return true;
        }

        let files = self.checkpoint_files(name);
        let is_tensorflow = files.iter().any(|file| tensorflow_shard_prefix(file) == Some(name));
        if !is_tensorflow {
            let is_temporary = |file: &str| [".tmp", ".part", ".partial"].iter().any(|suffix| file.ends_with(suffix));
            return files.iter().any(|file| !is_temporary(file));
        }

        // Each shard's name ends with the total number of shards, as in `.data-00000-of-00002`.
        let data_prefix = format!("{name}.data-");
        let announced_totals = Vec::from_iter(
            self.entries_with_prefix(&data_prefix).filter_map(|file| file.rsplit_once("-of-")?.1.parse::<usize>().ok()),
        );
        let has_all_shards = announced_totals.first().is_some_and(|total| announced_totals.len() >= *total);
        has_all_shards && self.entries.contains(&format!("{name}.index"))
    }

    /// Yields the checkpoint paths that TensorFlow's state file names.
    fn state_file_paths(&self) -> impl Iterator<Item = &str> {
        let entries = self.state_file_text.lines().filter_map(|line| line.split_once(':'));
        let paths =
            entries.filter(|(key, _)| ["model_checkpoint_path", "all_model_checkpoint_paths"].contains(&key.trim()));
        paths.filter_map(|(_, path)| path.trim().strip_prefix('"')?.strip_suffix('"'))
    }
}

impl CheckpointFolder<'_> {
    /// Returns `path` relative to `checkpoint_dir`, or `None` if the path lies outside that folder.
    ///
    /// A relative path is first taken to start in the job's working directory, and otherwise in `checkpoint_dir`.
    fn relative_name(&self, path: &str) -> Option<String> {
        if path.starts_with('/') || is_url(path) {
            return self.strip_checkpoint_dir(path);
        }
        let path = RelativePath::parse(path).ok()?;
        if let Some(name) = self.strip_checkpoint_dir(&self.spec.resolve_in_working_dir(path.as_str())) {
            return Some(name);
        }
        let checkpoint_dir = RelativePath::parse(self.spec.checkpoint_dir()).unwrap_or_default();
        Some(path.relative_to(checkpoint_dir.as_str()).as_str().to_owned())
    }

    /// Returns an absolute `path` relative to `checkpoint_dir`, or `None` if the path lies outside that folder. The
    /// folder has three spellings: the path that the task is given, the path without symlinks, and the spec's path.
    fn strip_checkpoint_dir(&self, path: &str) -> Option<String> {
        let path = parse_absolute(path).ok()?;
        let folder_in_spec = self.spec.checkpoint_folder()?;
        [&self.location.task_path, &self.location.real_path, &folder_in_spec]
            .into_iter()
            .find_map(|folder| strip_folder_prefix(&path, &parse_absolute(folder).ok()?))
            .map(str::to_owned)
    }

    /// Returns the path at which the task sees the checkpoint `name`.
    fn full_path(&self, name: &str) -> String {
        if name.is_empty() { self.location.task_path.clone() } else { format!("{}/{name}", self.location.task_path) }
    }

    /// Returns the folders that must be listed: `checkpoint_dir` itself, and the folders of as many of the newest
    /// `checkpoints` as fit in a command. `checkpoints` must be sorted newest first.
    pub fn folders_to_list(&self, checkpoints: &[Checkpoint]) -> BTreeSet<String> {
        let mut folders = BTreeSet::from([String::new()]);
        let mut bytes = 0;
        for name in checkpoints.iter().filter_map(|checkpoint| self.relative_name(&checkpoint.path)) {
            if bytes < MAX_LISTED_FOLDER_BYTES && folders.insert(parent_folder(&name).to_owned()) {
                bytes += name.len() + 1;
            }
        }
        folders
    }

    /// Brings a job's `stored` checkpoints in line with `listing`, and chooses the checkpoint to resume from.
    ///
    /// `stored` is sorted newest first, and `attempt` is the last attempt that ran. A reported checkpoint outside the
    /// listed folders stays in the list, but is not chosen.
    pub fn reconcile(
        &self,
        stored: &[Checkpoint],
        listing: &CheckpointListing,
        attempt: i32,
        now: Timestamp,
    ) -> ReconciledCheckpoints {
        let found_now = Checkpoint { attempt, time: Some(time::to_proto(now)), ..Checkpoint::default() };
        let mut checkpoints = self.reported_checkpoints(stored, listing, &found_now);

        let latest = checkpoints.iter().find(|checkpoint| self.is_present(checkpoint, listing) == Some(true));
        let latest_path = latest.map(|checkpoint| checkpoint.path.clone()).unwrap_or_default();
        let warning = checkpoints.first().filter(|newest| newest.path != latest_path).map(|newest| {
            let was_listed = self.is_present(newest, listing).is_some();
            let problem = if was_listed { "has vanished" } else { "is not in checkpoint_dir" };
            let fallback = if latest_path.is_empty() {
                "has no checkpoint to resume from".into()
            } else {
                format!("goes back to {latest_path}")
            };
            format!("The latest checkpoint, {}, {problem}. This attempt {fallback}.", newest.path)
        });
        checkpoints.retain(|checkpoint| self.is_present(checkpoint, listing) != Some(false));

        // An unreported checkpoint that was found before keeps the attempt and the time of its first discovery.
        let stored_unreported = stored.iter().filter(|checkpoint| !checkpoint.reported);
        let found_before = BTreeMap::from_iter(stored_unreported.map(|checkpoint| (&checkpoint.path, checkpoint)));
        for name in self.unreported_names(&checkpoints, listing) {
            let path = self.full_path(name);
            checkpoints.push(match found_before.get(&path) {
                Some(&checkpoint) => checkpoint.clone(),
                None => Checkpoint { path, ..found_now.clone() },
            });
        }

        sort_newest_first(&mut checkpoints);
        let mut kept_paths = BTreeSet::new();
        checkpoints
            .retain(|checkpoint| kept_paths.len() < MAX_CHECKPOINTS && kept_paths.insert(checkpoint.path.clone()));
        ReconciledCheckpoints { checkpoints, latest_path, warning }
    }

    /// Returns the checkpoints that the job reported or that TensorFlow's state file names, newest first and each path
    /// once. If both name a path, the report is used. A checkpoint from the state file takes its attempt and time from
    /// `found_now`.
    fn reported_checkpoints(
        &self,
        stored: &[Checkpoint],
        listing: &CheckpointListing,
        found_now: &Checkpoint,
    ) -> Vec<Checkpoint> {
        let from_state_file = listing.state_file_paths().map(|path| {
            let step = path.rsplit_once('-').and_then(|(_, step)| step.parse().ok());
            Checkpoint { path: path.to_owned(), step, reported: true, from_state_file: true, ..found_now.clone() }
        });
        let mut by_path = BTreeMap::new();
        for checkpoint in stored.iter().filter(|checkpoint| checkpoint.reported).cloned().chain(from_state_file) {
            let path =
                self.relative_name(&checkpoint.path).map_or(checkpoint.path.clone(), |name| self.full_path(&name));
            by_path.entry(path.clone()).or_insert(Checkpoint { path, ..checkpoint });
        }

        let mut checkpoints = Vec::from_iter(by_path.into_values());
        checkpoints.retain(|checkpoint| check_single_line(&checkpoint.path, 2048).is_ok());
        sort_newest_first(&mut checkpoints);
        checkpoints
    }

    /// Whether `listing` has the complete checkpoint. Returns `None` if the checkpoint's folder was not listed.
    fn is_present(&self, checkpoint: &Checkpoint, listing: &CheckpointListing) -> Option<bool> {
        let name = self.relative_name(&checkpoint.path)?;
        if !listing.listed_folders.contains(parent_folder(&name)) {
            return None;
        }
        Some(if name.is_empty() { !listing.entries.is_empty() } else { listing.has_complete_checkpoint(&name) })
    }

    /// Returns the entries directly in `checkpoint_dir` that belong to none of the `reported` checkpoints. TensorFlow's
    /// shards count once, under their common prefix.
    fn unreported_names<'a>(&self, reported: &[Checkpoint], listing: &'a CheckpointListing) -> BTreeSet<&'a str> {
        let reported_names =
            Vec::from_iter(reported.iter().filter_map(|checkpoint| self.relative_name(&checkpoint.path)));
        let is_whole_folder_reported = reported_names.iter().any(String::is_empty);
        if is_whole_folder_reported {
            return BTreeSet::new();
        }

        let reported_files = reported_names.iter().flat_map(|name| listing.checkpoint_files(name));
        let reported_entries =
            BTreeSet::from_iter(reported_files.map(|file| file.split('/').next().unwrap_or_default().to_owned()));
        listing
            .entries
            .iter()
            .filter(|name| !name.contains('/') && !name.starts_with('.') && *name != TENSORFLOW_STATE_FILE)
            .filter(|name| !reported_entries.contains(*name))
            .map(|name| tensorflow_shard_prefix(name).unwrap_or(name))
            .filter(|name| check_single_line(name, 1024).is_ok())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::{NOW, message_from_json};

    /// Reconciles `reports`, each an attempt, a step and a path, with a folder that has the given `entries`. Returns
    /// the new list as text, the latest path and the warning. In the list, `@` precedes a step and `?` marks an
    /// unreported checkpoint.
    fn reconcile(reports: &[(i32, i64, &str)], entries: &[&str], state_file: &str) -> (String, String, String) {
        let spec = message_from_json(json!({"workingDir": "/job/code", "checkpointDir": "saved"}));
        let folder = CheckpointFolder {
            spec: &spec,
            location: &ResolvedTaskPath { task_path: "/real".into(), real_path: "/work/real".into() },
        };
        let reported = |&(attempt, step, path): &(_, _, &str)| Checkpoint {
            path: path.into(),
            step: Some(step),
            reported: true,
            attempt,
            ..Checkpoint::default()
        };
        let mut stored = Vec::from_iter(reports.iter().map(reported));
        sort_newest_first(&mut stored);
        let entries = entries.iter().map(|name| (*name).to_owned()).collect();
        let listing = CheckpointListing {
            listed_folders: folder.folders_to_list(&stored),
            entries,
            state_file_text: state_file.into(),
        };
        let ReconciledCheckpoints { checkpoints, latest_path, warning } = folder.reconcile(&stored, &listing, 2, NOW);
        assert_eq!(
            folder.reconcile(&checkpoints, &listing, 3, NOW).checkpoints,
            checkpoints,
            "a second look changes nothing"
        );

        let describe = |checkpoint: &Checkpoint| {
            let suffix = if checkpoint.reported { format!("@{}", checkpoint.step()) } else { "?".into() };
            format!("{}{suffix}", checkpoint.path.replace("/real/", ""))
        };
        (Vec::from_iter(checkpoints.iter().map(describe)).join(" "), latest_path, warning.unwrap_or_default())
    }

    #[test]
    fn files_folders_and_prefixes_are_found_however_they_were_spelt() {
        let reports = [
            (1, 1, "/work/real/a.pt"),
            (1, 2, "/job/code/saved/b/"),
            (1, 3, "saved/c"),
            (1, 4, "./saved/run/d.pt"),
            (1, 5, "e.pt"),
        ];
        let names = ["a.pt", "b", "c.rank0", "c.rank1", "run", "run/d.pt", "e.pt", "stray.pt", ".hidden"];
        let expected = ("e.pt@5 run/d.pt@4 c@3 b@2 a.pt@1 stray.pt?".into(), "/real/e.pt".into(), String::new());
        assert_eq!(reconcile(&reports, &names, ""), expected);
    }

    #[test]
    fn a_vanished_latest_is_dropped_with_a_warning_and_an_unreported_file_is_never_chosen() {
        let (list, latest, warning) =
            reconcile(&[(1, 10, "ckpt-10"), (1, 1, "ckpt-1")], &["ckpt-1", "ckpt-10.tmp", "ckpt-100"], "");
        assert_eq!((&*list, &*latest), ("ckpt-1@1 ckpt-10.tmp? ckpt-100?", "/real/ckpt-1"));
        assert_eq!(
            warning,
            "The latest checkpoint, /real/ckpt-10, has vanished. This attempt goes back to /real/ckpt-1."
        );
    }

    #[test]
    fn a_later_attempt_wins_over_a_higher_step_and_a_checkpoint_outside_the_folder_is_kept_but_not_chosen() {
        let (list, latest, warning) = reconcile(&[(1, 200, "a"), (2, 150, "b"), (2, 160, "/real2/c")], &["a", "b"], "");
        assert_eq!((&*list, &*latest), ("/real2/c@160 b@150 a@200", "/real/b"));
        assert!(warning.contains("is not in checkpoint_dir"));
    }

    #[test]
    fn tensorflows_state_file_counts_as_a_report_but_a_report_wins_and_every_shard_must_be_there() {
        let state = "model_checkpoint_path: \"ckpt-100\"\nall_model_checkpoint_paths: \"/real/ckpt-9\"\n\
            all_model_checkpoint_paths: \"ckpt-100\"\nall_model_checkpoint_timestamps: 1.5\n";
        let names = [
            "checkpoint",
            "ckpt-9.index",
            "ckpt-9.data-00000-of-00001",
            "ckpt-100.index",
            "ckpt-100.data-00000-of-00002",
            "ckpt-100.data-00001-of-00002",
            "ckpt-200.index",
            "ckpt-200.data-00000-of-00001",
        ];
        let (list, latest, _) = reconcile(&[(2, 50, "ckpt-9")], &names, state);
        assert_eq!((&*list, &*latest), ("ckpt-100@100 ckpt-9@50 ckpt-200?", "/real/ckpt-100"));
        let (list, latest, warning) = reconcile(&[], &names[..5], state);
        assert_eq!((&*list, &*latest), ("ckpt-9@9 ckpt-100?", "/real/ckpt-9"));
        assert!(warning.contains("ckpt-100, has vanished"));
    }
}
