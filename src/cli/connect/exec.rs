//! Implements `yard exec`, which runs a command in a running task and relays its input and output.

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
};

use futures::{StreamExt, future::ready, stream};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use tokio::{
    io::AsyncWriteExt,
    signal::unix::{SignalKind, signal},
};
use tonic::Streaming;

use super::detached_commands;
use crate::{
    cli::{ApiClient, CliError, Result, client::relay::read_chunks, input::replica_args::ReplicaArgs},
    proto::{ExecRequest, ExecResponse, TerminalSize},
};

/// The arguments of `yard exec`.
#[derive(clap::Args)]
pub struct ExecArgs {
    #[command(flatten)]
    pub target: ReplicaArgs,
    /// Give the command a terminal [default: only if standard input and standard output are both terminals]
    #[arg(short, long, conflicts_with = "no_tty")]
    tty: bool,
    /// Do not give the command a terminal
    #[arg(short = 'T', long)]
    no_tty: bool,
    /// For a job, run the command in the background and print its number. `yard commands` shows the result
    #[arg(short, long, conflicts_with = "tty")]
    detach: bool,
    /// With --detach, make this safe to repeat: a second run with the same ID adds no second command
    #[arg(long, value_name = "ID", requires = "detach")]
    request_id: Option<String>,
    /// The program to run and its arguments
    #[arg(trailing_var_arg = true, value_name = "ARGV", default_value = "sh", required_if_eq("detach", "true"))]
    argv: Vec<String>,
}

/// A guard that keeps the terminal in raw mode, so that every key, even Ctrl-C, goes to the remote command. Dropping
/// the guard restores the terminal's original settings.
struct RawTerminalGuard(Termios);

impl RawTerminalGuard {
    /// Puts the terminal into raw mode. Returns `None` if that fails, as it does when standard input is not a terminal.
    fn enter() -> Option<Self> {
        let original = tcgetattr(io::stdin()).ok()?;
        let mut raw = original.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).ok().map(|()| Self(original))
    }
}

impl Drop for RawTerminalGuard {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}

fn terminal_size() -> Option<TerminalSize> {
    let (rows, columns) = console::Term::stdout().size();
    Some(TerminalSize { columns: columns.into(), rows: rows.into() })
}

impl ExecArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        if self.detach {
            return detached_commands::add_detached_command(
                client,
                &self.target,
                self.argv.clone(),
                self.request_id.clone(),
            )
            .await;
        }

        let has_terminal = self.tty || (!self.no_tty && io::stdin().is_terminal() && io::stdout().is_terminal());
        let ReplicaArgs { id, replica, .. } = &self.target;
        let terminal = terminal_size().filter(|_| has_terminal);
        let first_request = ExecRequest {
            task_id: id.clone(),
            replica: replica.clone(),
            command: self.argv.clone(),
            terminal,
            stdin: Vec::new(),
        };

        let mut resizes = signal(SignalKind::window_change())?;
        let resizes = stream::poll_fn(move |context| resizes.poll_recv(context));
        let resizes = resizes.map(|()| ExecRequest { terminal: terminal_size(), ..ExecRequest::default() });
        let (input, input_error) = read_chunks(tokio::io::stdin());
        let input = input.map(|stdin| ExecRequest { stdin, ..ExecRequest::default() });
        let later_requests = if has_terminal { stream::select(input, resizes).boxed() } else { input.boxed() };

        let replies =
            client.check_reply(client.tasks().exec(stream::once(ready(first_request)).chain(later_requests)).await)?;
        let _raw_terminal = has_terminal.then(RawTerminalGuard::enter);
        tokio::select! {
            code = Self::print_output_until_exit(client, replies) => code,
            error = input_error => Err(CliError::Message(format!("cannot read standard input: {error}"))),
        }
    }

    async fn print_output_until_exit(client: &ApiClient, mut replies: Streaming<ExecResponse>) -> Result<ExitCode> {
        let mut stdout = tokio::io::stdout();
        let mut stderr = tokio::io::stderr();
        while let Some(reply) = replies.message().await.map_err(|status| client.rpc_error(status))? {
            stdout.write_all(&reply.stdout).await?;
            stderr.write_all(&reply.stderr).await?;
            tokio::try_join!(stdout.flush(), stderr.flush())?;
            if let Some(code) = reply.exit_code {
                return Ok(u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from));
            }
        }
        Err(CliError::Message("the command's stream ended without an exit code".into()))
    }
}
