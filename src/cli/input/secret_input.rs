//! Reads a token, a passphrase or a secret's value from a prompt or from standard input.

use std::io::{self, IsTerminal, Read};

use crate::{
    cli::{CliError, Result},
    text_file,
};

/// The most bytes that are read from standard input, which is more than any token or secret has.
const MAX_INPUT_BYTES: u64 = 1 << 20;

/// Reads a secret from a prompt that does not echo. If standard input is not a terminal, the secret is all of standard
/// input, without its last line end.
pub fn read_secret_input(prompt: &str) -> Result<String> {
    let read = || {
        if io::stdin().is_terminal() {
            let terminal = console::Term::stderr();
            terminal.write_str(&format!("{prompt}: "))?;
            return terminal.read_secure_line();
        }
        let text = text_file::decode(io::stdin().take(MAX_INPUT_BYTES))?;
        let line = text.strip_suffix('\n').map_or(text.as_str(), |line| line.strip_suffix('\r').unwrap_or(line));
        Ok(line.to_owned())
    };
    read().map_err(|error: io::Error| CliError::Message(format!("cannot read standard input: {error}")))
}
