//! Decides which files of a folder `--code` uploads.
//!
//! In a git repository, these are the files that git tracks or would offer to add, which only git itself can tell.
//! Elsewhere, they are all the files that no `.gitignore` names. In both cases `.yardignore` overrides the choice:
//! `*.bin` leaves out tracked files, and `!weights.pt` includes a file that git ignores.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use ignore::{DirEntry, Walk, WalkBuilder, gitignore::Gitignore};
use parking_lot::Mutex;

use crate::domain::artifacts::{
    code,
    code::{MAX_ARCHIVE_ENTRIES, UNPACKED_MARKER_FILE},
};

/// The advice that is added to an error about a folder's contents or size.
pub const YARDIGNORE_HINT: &str = "Name what to leave out in .yardignore";
const YARDIGNORE_FILE: &str = ".yardignore";

/// Lists the entries to upload from the canonical path `folder`, as relative paths in sorted order, with their sizes.
pub fn entries_to_upload(folder: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
    // Fail early if the folder cannot be read.
    fs::read_dir(folder)?;
    check_ignore_files(folder)?;

    let mut entries = BTreeMap::new();
    for entry in build_folder_walks(folder)?.into_iter().flat_map(|walk| walk.skip(1)) {
        let entry = entry.map_err(io::Error::other)?;
        let path = entry.path().strip_prefix(folder).map_err(io::Error::other)?;
        let metadata = entry.metadata().map_err(io::Error::other)?;
        if metadata.is_dir() {
            check_ignore_files(entry.path())?;
        } else if metadata.is_symlink() {
            code::check_symlink(path, &fs::read_link(entry.path())?)
                .map_err(|problem| io::Error::other(format!("{problem}. {YARDIGNORE_HINT}")))?;
        }
        if metadata.is_file() || metadata.is_dir() || metadata.is_symlink() {
            entries.insert(path.to_owned(), if metadata.is_file() { metadata.len() } else { 0 });
        }
        if entries.len() > MAX_ARCHIVE_ENTRIES {
            return Err(io::Error::other(format!(
                "the folder has more than the limit of {MAX_ARCHIVE_ENTRIES} files. {YARDIGNORE_HINT}"
            )));
        }
    }
    Ok(entries.into_iter().collect())
}

/// Fails if an ignore file in `folder` is not UTF-8 or has only carriage returns as line ends. The directory walk would
/// silently misread such a file, and files that it excludes would be uploaded.
fn check_ignore_files(folder: &Path) -> io::Result<()> {
    for file in [".gitignore", YARDIGNORE_FILE].map(|name| folder.join(name)) {
        let problem = match fs::read(&file).map(String::from_utf8) {
            Ok(Err(_)) => "is not UTF-8 text; save it as UTF-8",
            Ok(Ok(text)) if text.trim_end().contains('\r') && !text.contains('\n') => {
                "ends its lines with carriage returns alone; save it with line feeds"
            }
            _ => continue,
        };
        return Err(io::Error::other(format!("{} {problem}", file.display())));
    }
    Ok(())
}

/// Builds the directory walks that together find every entry to upload. In a git repository, one walk finds the paths
/// that `git ls-files` lists, and a second walk adds the uploads that git does not list.
fn build_folder_walks(folder: &Path) -> io::Result<Vec<Walk>> {
    let in_repository = folder.ancestors().any(is_repository_root);
    let new_builder = || {
        let mut walk = WalkBuilder::new(folder);
        walk.hidden(false).ignore(false).require_git(in_repository).parents(in_repository);
        walk.add_custom_ignore_filename(YARDIGNORE_FILE);
        walk
    };
    let is_content = |entry: &DirEntry| entry.file_name() != ".git" && entry.file_name() != UNPACKED_MARKER_FILE;
    if !in_repository {
        return Ok(vec![new_builder().filter_entry(is_content).build()]);
    }

    let mut listed = HashSet::new();
    collect_git_listed_paths(folder, &mut listed)?;
    let listed = Arc::new(listed);
    let unlisted_uploads = UnlistedUploadFilter {
        listed_by_git: listed.clone(),
        yardignore_by_folder: Mutex::default(),
        ignored_by_git: Mutex::default(),
    };

    let mut git_files_walk = new_builder();
    git_files_walk.git_ignore(false).git_global(false).git_exclude(false);
    git_files_walk.filter_entry(move |entry| is_content(entry) && listed.contains(entry.path()));
    let unlisted_files_walk =
        new_builder().filter_entry(move |entry| is_content(entry) && unlisted_uploads.should_visit(entry)).build();
    Ok(vec![git_files_walk.build(), unlisted_files_walk])
}

fn is_repository_root(folder: &Path) -> bool {
    folder.join(".git").exists()
}

pub(super) fn git_command_in(folder: &Path) -> Command {
    let mut git = Command::new("git");
    // A git hook sets these variables, which would make git use the hook's repository whichever folder it runs in.
    git.current_dir(folder).env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
    git
}

/// Returns whether one of git's ignore patterns matches `folder`, even if git tracks files in it.
pub(super) fn is_ignored_by_git(folder: &Path) -> bool {
    let checked = git_command_in(folder).args(["check-ignore", "--quiet", "--no-index", "--"]).arg(folder).output();
    checked.is_ok_and(|output| output.status.success())
}

/// Adds to `listed` the files in `folder` and its submodules that git tracks or would offer to add, and all the folders
/// above those files.
fn collect_git_listed_paths(folder: &Path, listed: &mut HashSet<PathBuf>) -> io::Result<()> {
    let mut git = git_command_in(folder);
    git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]);
    let git_error = |problem: &str| {
        io::Error::other(format!("the folder is in a git repository, and git cannot list its files: {problem}"))
    };
    let output = git.output().map_err(|error| git_error(&format!("{error}; install git")))?;
    if !output.status.success() {
        return Err(git_error(String::from_utf8_lossy(&output.stderr).trim()));
    }

    for name in output.stdout.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let path = folder.join(OsStr::from_bytes(name));
        if path != folder && !path.is_symlink() && is_repository_root(&path) {
            collect_git_listed_paths(&path, listed)?;
        }
        for ancestor in path.ancestors() {
            if !listed.insert(ancestor.to_owned()) {
                break;
            }
        }
    }
    Ok(())
}

/// A filter that finds the unlisted uploads, which are the entries that are uploaded although `git ls-files` does not
/// list them: empty folders, and the paths that a `!` line of a `.yardignore` names.
struct UnlistedUploadFilter {
    listed_by_git: Arc<HashSet<PathBuf>>,
    /// A cache of each folder's parsed `.yardignore`.
    yardignore_by_folder: Mutex<HashMap<PathBuf, Gitignore>>,
    /// A cache of the results of [`is_ignored_by_git`] for paths that git lists.
    ignored_by_git: Mutex<HashMap<PathBuf, bool>>,
}

impl UnlistedUploadFilter {
    /// Returns whether the entry is an unlisted upload, lies inside one, or is listed by git and so may contain one.
    fn should_visit(&self, entry: &DirEntry) -> bool {
        let is_empty_folder =
            || !entry.path_is_symlink() && fs::read_dir(entry.path()).is_ok_and(|mut inner| inner.next().is_none());
        let mut ancestors = entry.path().ancestors().take(entry.depth());
        self.listed_by_git.contains(entry.path())
            || ancestors.any(|path| self.is_reincluded_by_yardignore(path) && self.is_left_out_by_git(path))
            || is_empty_folder()
    }

    /// Returns whether git leaves `path` out, by not listing it or by ignoring it. Both checks are needed, because an
    /// ignored folder still counts as listed if it holds a tracked file, such as a `.gitkeep`.
    fn is_left_out_by_git(&self, path: &Path) -> bool {
        let mut ignored = self.ignored_by_git.lock();
        !self.listed_by_git.contains(path) || *ignored.entry(path.to_owned()).or_insert_with(|| is_ignored_by_git(path))
    }

    /// Returns whether a `!` line of a `.yardignore` in one of the folders above `path` matches `path`.
    fn is_reincluded_by_yardignore(&self, path: &Path) -> bool {
        let mut by_folder = self.yardignore_by_folder.lock();
        path.ancestors().skip(1).any(|folder| {
            let patterns =
                by_folder.entry(folder.to_owned()).or_insert_with(|| Gitignore::new(folder.join(YARDIGNORE_FILE)).0);
            patterns.matched(path, path.is_dir()).is_whitelist()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_files(folder: &Path, files: &[(&str, &str)]) {
        for (name, text) in files {
            fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
            fs::write(folder.join(name), text).unwrap();
        }
    }

    fn run_git(folder: &Path, arguments: &str) {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"]).args(arguments.split(' '));
        let output = git.current_dir(folder).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    fn uploaded_file_names(folder: &Path) -> String {
        let files = entries_to_upload(folder).unwrap().into_iter().filter(|(path, _)| folder.join(path).is_file());
        Vec::from_iter(files.map(|(path, _)| path.display().to_string())).join(" ")
    }

    #[test]
    fn a_repository_gives_what_git_tracks_or_would_add_before_yardignore_applies() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = &temporary.path().canonicalize().unwrap();
        let empty_files =
            [".env", "pkg/env/a.py", "pkg/env/junk", "new.py", "gone.py", "big.bin", "w.pt", "x.pt", "lib/l.py"];
        write_files(folder, &empty_files.map(|name| (name, "")));
        write_files(folder, &[(".gitignore", "env/\n*.pt\n"), ("lib/.gitignore", "*.o\n"), ("lib/l.o", "")]);
        for arguments in ["init -q", "add .", "commit -qm first"] {
            run_git(&folder.join("lib"), arguments);
        }
        run_git(folder, "init -q");
        run_git(folder, "add -f pkg/env/a.py gone.py big.bin lib");
        fs::remove_file(folder.join("gone.py")).unwrap();
        write_files(folder, &[(".git/private-ignore", ".env\n")]);
        run_git(folder, &format!("config core.excludesFile {}/.git/private-ignore", folder.display()));
        assert_eq!(uploaded_file_names(folder), ".gitignore big.bin lib/.gitignore lib/l.py new.py pkg/env/a.py");
        assert_eq!(uploaded_file_names(&folder.join("pkg")), "env/a.py");

        write_files(folder, &[(".yardignore", "*.bin\n!w.pt\n.*ignore\n")]);
        assert_eq!(uploaded_file_names(folder), "lib/l.py new.py pkg/env/a.py w.pt");

        write_files(folder, &[(".yardignore", "*.bin\n.*ignore\n!pkg/\n"), ("pkg/.env", "")]);
        assert_eq!(uploaded_file_names(folder), "lib/l.py new.py pkg/env/a.py");
        write_files(folder, &[(".yardignore", "*.bin\n.*ignore\n!env/\n")]);
        assert_eq!(uploaded_file_names(folder), "lib/l.py new.py pkg/env/a.py pkg/env/junk");
    }

    #[test]
    fn an_ignore_file_that_cannot_be_read_is_refused_by_name() {
        for name in [".yardignore", "sub/.gitignore"] {
            let folder = tempfile::tempdir().unwrap();
            fs::create_dir(folder.path().join("sub")).unwrap();
            fs::write(folder.path().join(name), b"\xff\xfek\0e\0y\0").unwrap();
            assert!(
                entries_to_upload(folder.path()).unwrap_err().to_string().contains(&format!("{name} is not UTF-8"))
            );
            fs::write(folder.path().join(name), "key\rdata\r").unwrap();
            assert!(
                entries_to_upload(folder.path()).unwrap_err().to_string().contains(&format!("{name} ends its lines"))
            );
        }
    }
}
