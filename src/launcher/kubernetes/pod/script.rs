//! Shortens a shell script before it goes into a pod, because every stored pod definition holds a copy.

/// Returns `script` without its comment lines, blank lines and indentation.
///
/// This function does not parse shell, so a script keeps its meaning only if it follows three rules:
///
/// - It has no here-document.
/// - A continued line ends with a space and a backslash, and a line of code follows it.
/// - A string that spans lines does not depend on indentation, on blank lines or on lines that start with `#`.
pub fn minify_script(script: &str) -> String {
    let lines = script.lines().map(str::trim).filter(|line| is_code(line));
    Vec::from_iter(lines).join("\n")
}

fn is_code(trimmed_line: &str) -> bool {
    !trimmed_line.is_empty() && !trimmed_line.starts_with('#')
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;

    /// This script's two multi-line strings are safe: an awk program, and a `find` pattern that has no indentation.
    const SCRIPT_WITH_MULTI_LINE_STRINGS: &str = "event_file_copier.sh";

    #[test]
    fn every_script_follows_the_rules_that_make_minifying_safe() {
        let launcher_folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/launcher/kubernetes");
        for folder in ["pod", "pod/entrypoint", "pod/spool_sidecar", "pod/startup_gates", "log_spool"] {
            let paths = fs::read_dir(launcher_folder.join(folder)).unwrap().map(|entry| entry.unwrap().path());
            for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "sh")) {
                assert_safe_to_minify(&path);
            }
        }
    }

    fn assert_safe_to_minify(path: &Path) {
        let script = fs::read_to_string(path).unwrap();
        let lines = Vec::from_iter(script.lines().map(str::trim));
        for (index, line) in lines.iter().enumerate().filter(|(_, line)| is_code(line)) {
            let place = format!("{}:{}", path.display(), index + 1);
            assert!(!line.contains("<<"), "{place} starts a here-document");
            if line.ends_with('\\') {
                assert!(line.ends_with(" \\") && is_code(lines[index + 1]), "{place} is continued unsafely");
            }
            let has_open_quote = ['\'', '"'].into_iter().any(|quote| line.matches(quote).count() % 2 == 1);
            assert!(!has_open_quote || path.ends_with(SCRIPT_WITH_MULTI_LINE_STRINGS), "{place} has an open quote");
        }
    }
}
