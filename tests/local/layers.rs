//! Checks the source's layering: a module imports only from the layers below its own, and each outside library is used
//! only where it belongs.

use regex_lite::Regex;

/// The top-level modules of `src`, from the lowest layer to the highest.
const LAYERS: &[&[&str]] = &[
    &["proto", "clock", "notify", "private_file", "text_file", "tls_provider"],
    &["domain", "metrics"],
    &["plan", "scheduler"],
    &["store", "launcher", "messaging"],
    &["auth"],
    &["control", "gateway"],
    &["api"],
    &["server", "cli"],
    &["main", "lib"],
];

/// Regular expressions, each with the only paths under `src` whose code may match it.
const RESTRICTED_PATTERNS: &[(&str, &[&str])] = &[
    (r"\b(sea_orm|sqlx)", &["store"]),
    (r"\b(kube|k8s_openapi)::", &["launcher/kubernetes"]),
    (r"\btonic", &["proto", "api", "server", "cli"]),
    (r"\.system\(\)", &["server", "control/tests"]),
    (r"\blettre::", &["messaging"]),
    (r"\b(russh|russh_sftp)::", &["gateway"]),
];

/// Matches async code, I/O, clocks and randomness, which `domain`, `plan` and `scheduler` may not use.
const IMPURE_PATTERN: &str = concat!(
    r"\basync\b|\btokio|::now\(|std::(fs|env|net|process|thread)|new_v4",
    r"|\bnotify::|\bMETRICS\b|(private|text)_file|getrandom",
);

fn layer_of(module: &str) -> usize {
    LAYERS.iter().position(|layer| layer.contains(&module)).unwrap_or_else(|| panic!("give `{module}` a layer"))
}

/// Returns the top-level modules that `code` names through `crate::`, including those in `crate::{a, b}`.
fn imports(code: &str) -> Vec<String> {
    let first_word =
        |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect::<String>();

    let mut modules = Vec::new();
    for path in code.split("crate::").skip(1) {
        modules.push(first_word(path));

        // If the path opens a group, each item at the group's top level starts with a module.
        let mut depth = 0;
        for (offset, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => modules.push(first_word(&path[offset + 1..])),
                _ => {}
            }
        }
    }

    modules.retain(|module| !module.is_empty());
    modules
}

/// Returns each import or piece of text in `code` that breaks a rule. `path` is the file's path under `src`.
fn violations(path: &str, code: &str) -> Vec<String> {
    let code: String =
        code.lines().filter(|line| !line.trim_start().starts_with("//")).flat_map(|line| [line, "\n"]).collect();
    let module = path.split(['/', '.']).next().unwrap();
    let first_match = |pattern: &str| Regex::new(pattern).unwrap().find(&code).map(|found| found.as_str().to_owned());
    let may_import = |imported: &str| {
        if imported == module {
            return true;
        }
        let is_below = layer_of(imported) < layer_of(module);
        let is_for_clients = ["domain", "proto", "private_file", "text_file"].contains(&imported);
        is_below && (module != "cli" || is_for_clients)
    };

    let mut found: Vec<_> = imports(&code).into_iter().filter(|imported| !may_import(imported)).collect();
    let forbidden =
        RESTRICTED_PATTERNS.iter().filter(|(_, places)| !places.iter().any(|place| path.starts_with(place)));
    found.extend(forbidden.filter_map(|(pattern, _)| first_match(pattern)));
    found.extend(first_match(IMPURE_PATTERN).filter(|_| ["domain", "plan", "scheduler"].contains(&module)));

    // An import with enough `super`s to leave the top-level module would get around the rule.
    let depth = path.matches('/').count() + usize::from(!path.ends_with("mod.rs"));
    found.extend(first_match(&format!("(?m)^use (super::){{{depth}}}")));
    found
}

#[test]
fn every_module_keeps_to_its_layer() {
    let paths = ignore::WalkBuilder::new("src").standard_filters(false).build().map(|entry| entry.unwrap().into_path());
    let files = Vec::from_iter(paths.filter(|path| !path.is_dir()));
    assert!(files.len() > LAYERS.len());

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
