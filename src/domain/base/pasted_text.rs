//! Finds two faults of pasted YAML and JSON that a parser cannot name: an unusual space, and a comment in JSON.

use std::sync::LazyLock;

use regex_lite::Regex;

const JSON_COMMENT_MESSAGE: &str = "JSON has no comments; remove this one, or write # in place of //";

/// A fault, and the line that it is on.
pub struct PastedTextFault {
    pub line: u64,
    pub problem: String,
}

fn describe_unusual_space(character: char) -> Option<String> {
    let name = if character == '\u{a0}' { "a no-break space" } else { "an unusual space" };
    let is_unusual = (character.is_whitespace() && !character.is_ascii()) || character == '\u{200b}';
    is_unusual
        .then(|| format!("there is {name} (U+{:04X}), as from a web page; type a plain one", u32::from(character)))
}

/// The first such fault outside the strings of a text that is written as JSON. A YAML parser might take it for part of
/// a value.
pub fn find_fault_in_json(text: &str) -> Option<PastedTextFault> {
    static JSON_START: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"^\s*(//|/\*|\{\s*("|//|/\*))"#).expect("it is valid"));
    // A string, a YAML comment, the start of a JavaScript comment, or a character that is not ASCII.
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|'[^']*'|(?:^|\s)#.*|(?:^|[\s,\[\]{}])/[/*]|[^\x00-\x7f]"#).expect("it is valid")
    });
    if !JSON_START.is_match(text) {
        return None;
    }
    text.lines().zip(1..).find_map(|(line_text, line)| {
        let problem =
            TOKEN.find_iter(line_text).map(|token| token.as_str()).find_map(|token| match token.chars().next()? {
                '"' | '\'' => None,
                _ if token.len() <= 3 && token.contains('/') && !token.contains('#') => {
                    Some(JSON_COMMENT_MESSAGE.to_owned())
                }
                first => describe_unusual_space(first),
            })?;
        Some(PastedTextFault { line, problem })
    })
}

/// Such a fault on the line at which reading has failed, or next to it.
pub fn find_fault_near_line(text: &str, failed_line: u64) -> Option<PastedTextFault> {
    let mut nearby = text.lines().zip(1..).filter(|(_, line)| failed_line.abs_diff(*line) <= 1);
    nearby.find_map(|(line_text, line)| {
        let follows_punctuation = |at: usize| line_text[..at].ends_with([':', '-', ',', '[', ']', '{', '}']);
        let problem = if line_text.trim_start().starts_with("//") {
            "a comment starts with #, not with //".to_owned()
        } else {
            line_text
                .char_indices()
                .find_map(|(at, character)| describe_unusual_space(character).filter(|_| follows_punctuation(at)))?
        };
        Some(PastedTextFault { line, problem })
    })
}
