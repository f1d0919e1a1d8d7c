//! A job's list of checkpoints, and how it is reconciled with what its folder holds.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use jiff::Timestamp;

use super::log_folders::{check_log_dir, is_url};
use crate::{
    domain::{
        base::{
            error::require,
            path::{RelativePath, ResolvedTaskPath, parse_absolute, strip_folder_prefix},
            time,
        },
        spec::check_single_line,
    },
    proto::{Checkpoint, TaskSpec},
};

pub const CHECKPOINT_DIR_VARIABLE: &str = "YARD_CHECKPOINT_DIR";
pub const LATEST_CHECKPOINT_VARIABLE: &str = "YARD_LATEST_CHECKPOINT";
/// Past it, the list forgets the oldest.
pub const MAX_CHECKPOINTS: usize = 10_000;
/// TensorFlow's own list.
pub const TENSORFLOW_STATE_FILE: &str = "checkpoint";
/// Of the folders that are listed, so that they fit one command.
const MAX_LISTED_FOLDER_BYTES: usize = 8 << 10;

pub(crate) fn check_checkpoint_dir(text: &str) -> Result<(), String> {
    require(!text.starts_with(['$', '~']), || "no shell reads it; write a path such as /job/checkpoints".into())?;
    if text.starts_with('/') || is_url(text) { check_log_dir(text) } else { RelativePath::parse(text).map(drop) }
}

impl TaskSpec {
    /// `path` as the task sees it. It stays relative if the spec names no folder to start in.
    pub fn resolve_in_working_dir(&self, path: &str) -> String {
        match &self.working_dir {
            Some(folder) if !path.starts_with('/') => format!("{}/{path}", folder.trim_end_matches('/')),
            _ => path.to_owned(),
        }
    }

    /// Its `checkpoint_dir`, unless that is a URL.
    pub fn checkpoint_folder(&self) -> Option<String> {
        self.checkpoint_dir.as_deref().filter(|text| !is_url(text)).map(|text| self.resolve_in_working_dir(text))
    }
}

/// Reported ones first, and of those the newest: a later attempt's, then the higher step.
pub fn sort_newest_first(checkpoints: &mut [Checkpoint]) {
    checkpoints.sort_by_cached_key(|it| {
        (Reverse((it.reported, it.attempt, it.step, time::from_proto(it.time))), it.path.clone())
    });
}

/// A job's `checkpoint_dir`.
pub struct CheckpointFolder<'a> {
    pub spec: &'a TaskSpec,
    pub location: &'a ResolvedTaskPath,
}

/// What is in some folders of it.
#[derive(Default)]
pub struct CheckpointListing {
    /// From the top, which is `""`.
    pub listed_folders: BTreeSet<String>,
    /// From the top too. An empty folder is not among them.
    pub entries: BTreeSet<String>,
    pub state_file_text: String,
}

pub struct ReconciledCheckpoints {
    pub checkpoints: Vec<Checkpoint>,
    /// Empty if there is none.
    pub latest_path: String,
    pub warning: Option<String>,
}

fn parent_folder(name: &str) -> &str {
    name.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// The prefix of a file that is one of TensorFlow's shards.
fn tensorflow_shard_prefix(name: &str) -> Option<&str> {
    name.strip_suffix(".index").or_else(|| Some(name.rsplit_once(".data-")?.0))
}

impl CheckpointListing {
    fn entries_with_prefix<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        let from = self.entries.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        from.map(String::as_str).take_while(move |name| name.starts_with(start))
    }

    /// The file or folder of that name, or else the shards that it is the prefix of.
    fn checkpoint_files(&self, name: &str) -> Vec<String> {
        if self.entries.contains(name) {
            return vec![name.to_owned()];
        }
        let shards = |mark| Vec::from_iter(self.entries_with_prefix(&format!("{name}{mark}")).map(str::to_owned));
        ['.', '-', '_']
            .into_iter()
            .flat_map(shards)
            .filter(|shard| parent_folder(shard) == parent_folder(name))
            .collect()
    }

    /// TensorFlow's names say how many shards there must be. A file that is still being written is none.
    fn has_complete_checkpoint(&self, name: &str) -> bool {
        let (files, data) = (self.checkpoint_files(name), format!("{name}.data-"));
        if self.entries.contains(name) || !files.iter().any(|file| tensorflow_shard_prefix(file) == Some(name)) {
            return files
                .iter()
                .any(|file| ![".tmp", ".part", ".partial"].iter().any(|end| file.ends_with(end)) || file == name);
        }
        let totals = Vec::from_iter(
            self.entries_with_prefix(&data).filter_map(|file| file.rsplit_once("-of-")?.1.parse::<usize>().ok()),
        );
        self.entries.contains(&format!("{name}.index")) && totals.first().is_some_and(|total| totals.len() >= *total)
    }

    /// The paths in the state file.
    fn state_file_paths(&self) -> impl Iterator<Item = &str> {
        let entries = self.state_file_text.lines().filter_map(|line| line.split_once(':'));
        let paths =
            entries.filter(|(key, _)| ["model_checkpoint_path", "all_model_checkpoint_paths"].contains(&key.trim()));
        paths.filter_map(|(_, path)| path.trim().strip_prefix('"')?.strip_suffix('"'))
    }
}

impl CheckpointFolder<'_> {
    /// From the top, if `path` lies in the folder. A relative one starts where the job does, or else in the folder.
    fn relative_name(&self, path: &str) -> Option<String> {
        let below = |path: &str| {
            let (path, stated) = (parse_absolute(path).ok()?, self.spec.checkpoint_folder()?);
            let rest = [&self.location.task_path, &self.location.real_path, &stated]
                .into_iter()
                .find_map(|top| strip_folder_prefix(&path, &parse_absolute(top).ok()?));
            rest.map(str::to_owned)
        };
        if path.starts_with('/') || is_url(path) {
            return below(path);
        }
        let (path, top) =
            (RelativePath::parse(path).ok()?, RelativePath::parse(self.spec.checkpoint_dir()).unwrap_or_default());
        below(&self.spec.resolve_in_working_dir(path.as_str()))
            .or_else(|| Some(path.relative_to(top.as_str()).as_str().to_owned()))
    }

    fn full_path(&self, name: &str) -> String {
        if name.is_empty() { self.location.task_path.clone() } else { format!("{}/{name}", self.location.task_path) }
    }

    /// The top, and the folders of the newest of the sorted `checkpoints`.
    pub fn folders_to_list(&self, checkpoints: &[Checkpoint]) -> BTreeSet<String> {
        let (mut folders, mut bytes) = (BTreeSet::from([String::new()]), 0);
        for name in checkpoints.iter().filter_map(|it| self.relative_name(&it.path)) {
            if bytes < MAX_LISTED_FOLDER_BYTES && folders.insert(parent_folder(&name).to_owned()) {
                bytes += name.len() + 1;
            }
        }
        folders
    }

    /// `known` is sorted, and `attempt` is the last one that ran. What lies outside the listed folders stays in the
    /// list, and is not chosen.
    pub fn reconcile(
        &self,
        known: &[Checkpoint],
        listing: &CheckpointListing,
        attempt: i32,
        now: Timestamp,
    ) -> ReconciledCheckpoints {
        let found = Checkpoint { attempt, time: Some(time::to_proto(now)), ..Checkpoint::default() };
        let stated = listing.state_file_paths().map(|path| {
            let step = path.rsplit_once('-').and_then(|(_, step)| step.parse().ok());
            Checkpoint { path: path.to_owned(), step, reported: true, from_state_file: true, ..found.clone() }
        });
        let mut by_path = BTreeMap::new();
        for checkpoint in known.iter().filter(|it| it.reported).cloned().chain(stated) {
            let path =
                self.relative_name(&checkpoint.path).map_or(checkpoint.path.clone(), |name| self.full_path(&name));
            by_path.entry(path.clone()).or_insert(Checkpoint { path, ..checkpoint });
        }
        let mut checkpoints =
            Vec::from_iter(by_path.into_values().filter(|it| check_single_line(&it.path, 2048).is_ok()));
        sort_newest_first(&mut checkpoints);

        let exists = |it: &Checkpoint| {
            let name =
                self.relative_name(&it.path).filter(|name| listing.listed_folders.contains(parent_folder(name)))?;
            Some(if name.is_empty() { !listing.entries.is_empty() } else { listing.has_complete_checkpoint(&name) })
        };
        let latest =
            checkpoints.iter().find(|it| exists(it) == Some(true)).map(|it| it.path.clone()).unwrap_or_default();
        let warning = checkpoints.first().filter(|newest| newest.path != latest).map(|newest| {
            let fate = if exists(newest).is_some() { "has vanished" } else { "is not in checkpoint_dir" };
            let instead =
                if latest.is_empty() { "has none to go on from".into() } else { format!("goes back to {latest}") };
            format!("The latest checkpoint, {}, {fate}. This attempt {instead}.", newest.path)
        });
        checkpoints.retain(|it| exists(it) != Some(false));

        let names = Vec::from_iter(checkpoints.iter().filter_map(|it| self.relative_name(&it.path)));
        let files = names.iter().flat_map(|name| listing.checkpoint_files(name));
        let covered = BTreeSet::from_iter(files.map(|file| file.split('/').next().unwrap_or_default().to_owned()));
        let is_one = names.contains(&String::new());
        let others = listing.entries.iter().filter(|name| {
            !name.contains('/')
                && !name.starts_with('.')
                && *name != TENSORFLOW_STATE_FILE
                && !covered.contains(*name)
                && !is_one
        });
        let earlier = BTreeMap::from_iter(known.iter().filter(|it| !it.reported).map(|it| (&it.path, it)));
        for name in BTreeSet::from_iter(others.map(|name| tensorflow_shard_prefix(name).unwrap_or(name))) {
            let path = self.full_path(name);
            let unreported = earlier.get(&path).copied().cloned().unwrap_or(Checkpoint { path, ..found.clone() });
            checkpoints.extend(check_single_line(name, 1024).is_ok().then_some(unreported));
        }
        sort_newest_first(&mut checkpoints);
        let mut paths = BTreeSet::new();
        checkpoints.retain(|it| paths.len() < MAX_CHECKPOINTS && paths.insert(it.path.clone()));
        ReconciledCheckpoints { checkpoints, latest_path: latest, warning }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::{NOW, message_from_json};

    /// Each known one is an attempt, a step and a path. Gives the list, the latest, and the warning.
    fn reconcile(known: &[(i32, i64, &str)], names: &[&str], state_file: &str) -> (String, String, String) {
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
        let mut known = Vec::from_iter(known.iter().map(reported));
        sort_newest_first(&mut known);
        let names = names.iter().map(|name| (*name).to_owned()).collect();
        let listing = CheckpointListing {
            listed_folders: folder.folders_to_list(&known),
            entries: names,
            state_file_text: state_file.into(),
        };
        let ReconciledCheckpoints { checkpoints, latest_path: latest, warning } =
            folder.reconcile(&known, &listing, 2, NOW);
        assert_eq!(
            folder.reconcile(&checkpoints, &listing, 3, NOW).checkpoints,
            checkpoints,
            "a second look changes nothing"
        );
        let line = |it: &Checkpoint| {
            format!(
                "{}{}",
                it.path.replace("/real/", ""),
                if it.reported { format!("@{}", it.step()) } else { "?".into() }
            )
        };
        (Vec::from_iter(checkpoints.iter().map(line)).join(" "), latest, warning.unwrap_or_default())
    }

    #[test]
    fn files_folders_and_prefixes_are_found_however_they_were_spelt() {
        let known = [
            (1, 1, "/work/real/a.pt"),
            (1, 2, "/job/code/saved/b/"),
            (1, 3, "saved/c"),
            (1, 4, "./saved/run/d.pt"),
            (1, 5, "e.pt"),
        ];
        let names = ["a.pt", "b", "c.rank0", "c.rank1", "run", "run/d.pt", "e.pt", "stray.pt", ".hidden"];
        let expected = ("e.pt@5 run/d.pt@4 c@3 b@2 a.pt@1 stray.pt?".into(), "/real/e.pt".into(), String::new());
        assert_eq!(reconcile(&known, &names, ""), expected);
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
    fn a_later_attempts_is_newer_whatever_its_step_and_one_outside_is_kept_but_not_chosen() {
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
