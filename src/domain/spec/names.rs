//! This module checks names against the grammars that Kubernetes and container runtimes enforce, so that a bad name is
//! refused before anything is stored.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::domain::{base::error::require, quoted};

/// Compiles a regex that must match the whole text.
fn anchored_regex(pattern: &str) -> Regex {
    Regex::new(&format!("^(?:{pattern})$")).expect("the pattern is valid")
}

const DNS_LABEL_PATTERN: &str = "[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?";
const LABEL_NAME_PATTERN: &str = "[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?";

/// Checks a container image's name, in the form `[REGISTRY/]NAME[:TAG][@DIGEST]`.
pub fn check_image(image: &str) -> Result<(), String> {
    static IMAGE: LazyLock<Regex> = LazyLock::new(|| {
        let word = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?";
        let registry = format!(r"(?:{word}(?:\.{word})+|\[[0-9A-Fa-f:]+\])(?::[0-9]+)?|{word}:[0-9]+");
        let part = "[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*";
        let digest = "sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}";
        anchored_regex(&format!(r"(?:(?:{registry})/)?{part}(?:/{part})*(?::\w[\w.-]{{0,127}})?(?:@(?:{digest}))?"))
    });
    require(image.len() <= 512 && IMAGE.is_match(image), || {
        format!("{} is not an image name; write [REGISTRY/]NAME[:TAG], with NAME in lower case", quoted(image))
    })
}

pub fn check_dns_label(name: &str) -> Result<(), String> {
    static NAME: LazyLock<Regex> = LazyLock::new(|| anchored_regex(DNS_LABEL_PATTERN));
    require(name.len() <= 63 && NAME.is_match(name), || {
        format!("{} must be up to 63 lower-case letters, digits and dashes", quoted(name))
    })
}

/// Checks a DNS name with dots, such as the name of a Secret, a volume claim or a host.
pub fn check_dns_name(name: &str) -> Result<(), String> {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| anchored_regex(r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?(?:\.[a-z0-9](?:[a-z0-9-]*[a-z0-9])?)*"));
    require(name.len() <= 253 && NAME.is_match(name), || {
        format!("{} must be up to 253 lower-case letters, digits, dashes and dots", quoted(name))
    })
}

/// Checks the name of a template, of a personal secret, or of a key in a Secret.
pub fn check_simple_name(name: &str) -> Result<(), String> {
    let has_valid_characters = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    require(has_valid_characters && (1..=128).contains(&name.len()) && name != "." && !name.starts_with(".."), || {
        format!("{} must be up to 128 letters, digits, `-`, `_` and `.`", quoted(name))
    })
}

pub fn check_label_key(key: &str) -> Result<(), String> {
    static KEY: LazyLock<Regex> = LazyLock::new(|| {
        anchored_regex(&format!(r"(?:{DNS_LABEL_PATTERN}(?:\.{DNS_LABEL_PATTERN})*/)?{LABEL_NAME_PATTERN}"))
    });
    require(key.len() <= 253 + 64 && KEY.is_match(key), || {
        format!("{} is not a Kubernetes label key; write it like `pool` or `example.com/pool`", quoted(key))
    })
}

/// Checks the key of an annotation that an admin puts on pods.
pub fn check_annotation_key(key: &str) -> Result<(), String> {
    require(!key.starts_with("marshalyard.io/"), || "has a prefix that is Marshalyard's own".into())?;
    check_label_key(key)
}

pub fn check_label_value(value: &str) -> Result<(), String> {
    static VALUE: LazyLock<Regex> = LazyLock::new(|| anchored_regex(&format!("(?:{LABEL_NAME_PATTERN})?")));
    require(value.len() <= 63 && VALUE.is_match(value), || {
        format!("{} is not a Kubernetes label value; use up to 63 letters, digits, `-`, `_` and `.`", quoted(value))
    })
}

/// Checks an environment variable's name, which may have dots and dashes.
pub fn check_env_name(name: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    require(name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_') && name.chars().all(is_allowed), || {
        format!("{} is not a variable's name; use letters, digits and `_`, and no digit first", quoted(name))
    })
}

/// Checks that every shell would pass a variable with this name on to programs, which rules out dots and dashes.
pub fn check_shell_variable_name(name: &str) -> Result<(), String> {
    check_env_name(name)?;
    require(!name.contains(['.', '-']), || format!("{} has `.` or `-`; use letters, digits and `_`", quoted(name)))
}
