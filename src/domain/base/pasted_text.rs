//! This module finds two faults of pasted YAML and JSON for which the parser has no clear error: an unusual space, such
//! as a no-break space from a web page, and a JavaScript comment.

use std::sync::LazyLock;

use regex_lite::Regex;

const JSON_COMMENT_MESSAGE: &str = "// and /* */ comments are not allowed; remove the comment, or start it with #";

/// A fault in pasted text, and the line that it is on, counting from 1.
pub struct PastedTextFault {
    pub line: u64,
    pub problem: String,
}

/// Returns the message for a character that looks like a space but is not an ASCII space. Returns `None` for any
/// other character.
fn describe_unusual_space(character: char) -> Option<String> {
    let name = if character == '\u{a0}' { "a no-break space" } else { "an unusual space" };
    let is_unusual = (character.is_whitespace() && !character.is_ascii()) || character == '\u{200b}';
    is_unusual.then(|| {
        format!("there is {name} (U+{:04X}), perhaps pasted from a web page; type a plain space", u32::from(character))
    })
}

/// Finds the first unusual space or JavaScript comment outside strings, if `text` is written as JSON.
///
/// This check runs before parsing, because a YAML parser might accept the fault as part of a value.
pub fn find_fault_in_json(text: &str) -> Option<PastedTextFault> {
    static JSON_START: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"^\s*(//|/\*|\{\s*("|//|/\*))"#).expect("it is valid"));
    // A token is a string, a YAML comment, the start of a JavaScript comment, or a character that is not ASCII.
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|'[^']*'|(?:^|\s)#.*|(?:^|[\s,\[\]{}])/[/*]|[^\x00-\x7f]"#).expect("it is valid")
    });
    if !JSON_START.is_match(text) {
        return None;
    }

    let describe_fault = |token: &str| {
        // Such a token is `//` or `/*`, after at most one delimiter. A short YAML comment, such as `#/`, is not one.
        let starts_javascript_comment = token.len() <= 3 && token.contains('/') && !token.contains('#');
        match token.chars().next()? {
            '"' | '\'' => None,
            _ if starts_javascript_comment => Some(JSON_COMMENT_MESSAGE.to_owned()),
            first => describe_unusual_space(first),
        }
    };
    text.lines().zip(1..).find_map(|(line_text, line)| {
        let problem = TOKEN.find_iter(line_text).find_map(|token| describe_fault(token.as_str()))?;
        Some(PastedTextFault { line, problem })
    })
}

/// Finds a `//` comment, or an unusual space after punctuation, on or next to the line at which parsing failed.
pub fn find_fault_near_line(text: &str, failed_line: u64) -> Option<PastedTextFault> {
    let mut nearby_lines = text.lines().zip(1..).filter(|(_, line)| failed_line.abs_diff(*line) <= 1);
    nearby_lines.find_map(|(line_text, line)| {
        let follows_punctuation = |offset: usize| line_text[..offset].ends_with([':', '-', ',', '[', ']', '{', '}']);
        let problem = if line_text.trim_start().starts_with("//") {
            "a comment starts with #, not with //".to_owned()
        } else {
            line_text.char_indices().find_map(|(offset, character)| {
                describe_unusual_space(character).filter(|_| follows_punctuation(offset))
            })?
        };
        Some(PastedTextFault { line, problem })
    })
}
