//! Asks the user to confirm a change that cannot be undone.

use std::io::{self, IsTerminal};

use crate::cli::output::print;

/// Whether the user is at a terminal, where a question can be seen and answered.
pub fn can_ask() -> bool {
    io::stdin().is_terminal() && io::stderr().is_terminal()
}

/// Prints `question`, and returns whether the user has answered yes.
pub fn ask(question: &str) -> io::Result<bool> {
    print::stderr_line(print::sanitize_for_terminal(&format!("{question} [y/N]")));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
