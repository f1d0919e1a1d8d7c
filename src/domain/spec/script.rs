//! This module decides how a spec's `script` is run: by `/bin/sh`, or by the interpreter that its `#!` line names. A
//! shell gets `-e`, so that it stops at the first command that fails.

use super::check_shell_variable_name;
use crate::{
    domain::{Error, Result, excerpt},
    proto::TaskSpec,
};

const DEFAULT_SHELL: &str = "/bin/sh";
/// The shells that take `-e` and `-c`.
const SHELLS: [&str; 6] = ["sh", "ash", "dash", "bash", "ksh", "zsh"];
/// The shells that may drop a variable whose name is not a valid shell identifier. The `sh` of Debian and Ubuntu does.
const SHELLS_THAT_DROP_VARIABLES: [&str; 3] = ["sh", "ash", "dash"];

/// The text of a script, and the interpreter that runs it.
#[derive(Debug, Clone, PartialEq)]
pub struct Script {
    text: String,
    /// The interpreter and its arguments. There is at least one word.
    interpreter: Vec<String>,
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Script {
    pub fn parse(text: &str) -> Self {
        let shebang = text.trim_start().lines().next().and_then(|line| line.strip_prefix("#!"));
        let mut interpreter = Vec::from_iter(shebang.unwrap_or_default().split_whitespace().map(str::to_owned));
        // `env -S` asks for the words to be split. They are split already, and not every `env` knows that flag.
        if matches!(&interpreter[..], [env, flag, ..] if file_name(env) == "env" && flag == "-S") {
            interpreter.remove(1);
        }
        if interpreter.is_empty() {
            interpreter.push(DEFAULT_SHELL.into());
        }
        Self { text: text.to_owned(), interpreter }
    }

    /// Returns the file name of the program that reads the script, skipping `env` with its flags and variables.
    fn interpreter_name(&self) -> &str {
        let is_program = |word: &&String| file_name(word) != "env" && !word.starts_with('-') && !word.contains('=');
        self.interpreter.iter().find(is_program).map_or("", |word| file_name(word))
    }

    /// Returns the text that the launcher must write to a file before the script can run. A shell needs no file,
    /// because it gets the script as an argument.
    pub fn file_contents(&self) -> Option<&str> {
        (!SHELLS.contains(&self.interpreter_name())).then_some(self.text())
    }

    /// Returns the script as it is written to a file.
    pub fn text(&self) -> &str {
        self.text.trim_start()
    }

    /// Returns the command that runs the script from a file whose path follows. No word of it has white space.
    pub fn command_before_file(&self) -> Vec<String> {
        let stops_at_failure = SHELLS.contains(&self.interpreter_name()).then(|| "-e".to_owned());
        self.interpreter.iter().cloned().chain(stops_at_failure).collect()
    }

    /// Returns the command that runs the script. `file` is where the launcher has written [`Self::file_contents`].
    pub fn command(&self, file: &str) -> Vec<String> {
        let arguments = match self.file_contents() {
            Some(_) => vec![file],
            None => vec!["-e", "-c", &self.text, self.interpreter_name()],
        };
        self.interpreter.iter().cloned().chain(arguments.into_iter().map(str::to_owned)).collect()
    }
}

/// Refuses a new spec if the shell that runs its script may drop a variable in the spec's `env`.
pub fn check_script_variables(spec: &TaskSpec) -> Result<()> {
    let Some(script) = spec.script.as_deref().map(Script::parse) else { return Ok(()) };
    if !SHELLS_THAT_DROP_VARIABLES.contains(&script.interpreter_name()) {
        return Ok(());
    }
    match spec.env.keys().find(|name| check_shell_variable_name(name).is_err()) {
        Some(name) => Err(Error::invalid(
            format!("env.{}", excerpt(name, 60)),
            "`sh` drops a variable whose name is not letters, digits and underscores, so the script would not get it. \
             Rename the variable, start the script with #!/bin/bash, or use `command`",
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_chooses_the_interpreter_and_a_shell_stops_at_a_failure() {
        let cases = [
            ("make", "/bin/sh -e -c TEXT sh"),
            ("#!\nmake", "/bin/sh -e -c TEXT sh"),
            ("make\n#!/bin/bash", "/bin/sh -e -c TEXT sh"),
            ("#!/bin/bash -x\r\nmake", "/bin/bash -x -e -c TEXT bash"),
            ("\n#! /usr/bin/env bash\nmake", "/usr/bin/env bash -e -c TEXT bash"),
            ("#!/usr/bin/env -S A=1 python3 -u\npass", "/usr/bin/env A=1 python3 -u FILE"),
        ];
        for (text, expected) in cases {
            assert_eq!(Script::parse(text).command("FILE").join(" "), expected.replace("TEXT", text));
        }
    }
}
