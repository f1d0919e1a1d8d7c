//! A module imports only from the floors below its own, and each outside library stays where it belongs.

use std::path::{Path, PathBuf};

use regex_lite::Regex;

const FLOORS: &[&[&str]] = &[
    &["proto", "notify", "private_file", "text_file"],
    &["domain", "metrics"],
    &["plan", "scheduler"],
    &["store", "launcher"],
    &["auth"],
    &["control", "gateway"],
    &["api"],
    &["server", "cli"],
    &["main", "lib"],
];

/// Words, and the only places where they may stand.
const CONFINED: &[(&str, &[&str])] = &[
    (r"\b(sea_orm|sqlx)", &["store"]),
    (r"\b(kube|k8s_openapi)::", &["launcher/kubernetes"]),
    (r"\btonic", &["proto", "api", "server", "cli"]),
    (r"\.system\(\)", &["server"]),
    (r"\b(russh|russh_sftp)::", &["gateway"]),
];

const IMPURE: &str = r"\basync\b|\btokio|::now\(|std::(fs|env|net|process|thread)|new_v4|\bnotify\b|\bMETRICS\b|(private|text)_file|getrandom";

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn floor(module: &str) -> usize {
    FLOORS.iter().position(|floor| floor.contains(&module)).unwrap_or_else(|| panic!("give `{module}` a floor"))
}

/// The top-level modules that `code` names through `crate::`, in groups too.
fn imports(code: &str) -> Vec<String> {
    let first_word =
        |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect::<String>();
    let mut modules = Vec::new();
    for path in code.split("crate::").skip(1) {
        modules.push(first_word(path));
        let mut depth = 0;
        for (at, mark) in path.char_indices() {
            depth += i32::from(mark == '{') - i32::from(mark == '}');
            match (depth, mark) {
                (0, _) => break,
                (1, '{' | ',') => modules.push(first_word(&path[at + 1..])),
                _ => {}
            }
        }
    }
    modules.retain(|module| !module.is_empty());
    modules
}

fn violations(path: &str, code: &str) -> Vec<String> {
    let code: String =
        code.lines().filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]).collect();
    let module = path.split(['/', '.']).next().unwrap();
    let has = |pattern: &str| Regex::new(pattern).unwrap().find(&code).map(|found| found.as_str().to_owned());
    let allowed = |used: &str| {
        used == module
            || (floor(used) < floor(module)
                && (module != "cli" || ["domain", "proto", "private_file", "text_file"].contains(&used)))
    };

    let mut found: Vec<_> = imports(&code).into_iter().filter(|used| !allowed(used)).collect();
    let confined = CONFINED.iter().filter(|(_, places)| !places.iter().any(|place| path.starts_with(place)));
    found.extend(confined.filter_map(|(pattern, _)| has(pattern)));
    found.extend(has(IMPURE).filter(|_| ["domain", "plan", "scheduler"].contains(&module)));
    // As many `super`s as it takes to leave the module would get around the rule.
    let depth = path.matches('/').count() + usize::from(!path.ends_with("mod.rs"));
    found.extend(has(&format!("(?m)^use (super::){{{depth}}}")));
    found
}

#[test]
fn every_module_keeps_to_its_floor() {
    let files = files(Path::new("src"));
    assert!(files.len() > FLOORS.len());
    for file in files {
        let path = file.strip_prefix("src").unwrap().to_str().unwrap();
        assert_eq!(violations(path, &std::fs::read_to_string(&file).unwrap()), [""; 0], "in {path}");
    }
}

#[test]
fn the_check_finds_each_kind_of_violation() {
    assert_eq!(violations("store/a.rs", "use crate::{domain::{a, api}, launcher::X,\n api};"), ["launcher", "api"]);
    assert_eq!(violations("cli/a.rs", "crate::store::open(); kube::Client"), ["store", "kube::"]);
    assert_eq!(violations("plan/mod.rs", "use super::api;\nTimestamp::now()"), ["::now(", "use super::"]);
}
