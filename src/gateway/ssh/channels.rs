//! Turns an SSH channel into a command or a port connection in the replica.

use std::{sync::Arc, time::Duration};

use futures::{SinkExt, StreamExt, channel::mpsc};
use russh::{
    Channel, ChannelMsg, ChannelOpenFailure, ChannelReadHalf, ChannelWriteHalf,
    server::{ChannelOpenHandle, Msg},
};

use super::{
    file_shell::{FILE_OPERATIONS_SCRIPT, RemoteFileShell},
    sftp,
};
use crate::{
    domain::{
        Error, Result,
        base::{error::AtField, path::BUSYBOX_PATH},
        spec::{check_exec_command, check_shell_variable_name},
    },
    gateway::{AuthorizedReplica, Gateway},
    launcher::session::{
        SessionInput, SessionInputStream, SessionOutput, SessionOutputStream, SessionTarget, TerminalDimensions,
        input_pipe, output_reader,
    },
};

pub const SFTP_SUBSYSTEM: &str = "sftp";
const STDERR_DATA_TYPE: u32 = 1;
/// The exit code that `ssh` itself uses when it fails.
const SSH_FAILURE_EXIT_CODE: i32 = 255;
const MAX_ENV_VARIABLES: usize = 64;
/// How long the replica has to receive the remaining input after the client closes a channel.
const INPUT_DRAIN_PERIOD: Duration = Duration::from_secs(1);

/// The script that starts the user's shell. Its arguments are the terminal's rows and columns, `NAME=value` variables,
/// `--`, and the shell's own arguments.
///
/// The script sets the terminal's size because Kubernetes does so only after the command has started. The shell is not
/// started as a login shell, because a login profile would replace the image's PATH.
const SHELL_SCRIPT: &str = include_str!("start_shell.sh");

/// The script that connects its standard input and output to a TCP port. Its arguments are the path of busybox, a host
/// and a port. It also works if the replica has no busybox.
const TCP_CONNECT_SCRIPT: &str = include_str!("tcp_connect.sh");

/// The script that serves the original `scp` protocol, even if the image has no `scp`. Its arguments are the path of
/// busybox and the client's command line.
const SCP_SCRIPT: &str = include_str!("scp.sh");

/// Serves the channels of one SSH connection.
#[derive(Clone)]
pub struct SshChannelServer {
    pub gateway: Arc<Gateway>,
    pub replica: AuthorizedReplica,
}

fn terminal_size(columns: u32, rows: u32) -> TerminalDimensions {
    TerminalDimensions::new_or_default(columns.into(), rows.into())
}

impl SshChannelServer {
    /// Runs `script` with `/bin/sh` in the replica.
    async fn run_script(
        &self,
        script: &str,
        arguments: &[String],
        terminal: Option<TerminalDimensions>,
        inputs: SessionInputStream,
    ) -> Result<SessionOutputStream> {
        let argv = [&["/bin/sh", "-c", script, "sh"].map(str::to_owned), arguments].concat();
        check_exec_command(&argv).at_field("command")?;
        self.gateway.open_session(&self.replica, SessionTarget::Command { argv, terminal }, inputs).await
    }

    /// Serves a session channel. It collects the terminal and the variables until the client asks for a shell, a
    /// command or SFTP, and then relays that program.
    pub async fn serve_session(self, channel: Channel<Msg>) {
        let (mut from_client, to_client) = channel.split();
        let (input_sender, inputs) = mpsc::channel(0);

        let mut arguments = Vec::new();
        let mut terminal = None;
        let command = loop {
            match from_client.wait().await {
                Some(ChannelMsg::RequestPty { term, col_width, row_height, .. }) => {
                    terminal = Some(terminal_size(col_width, row_height));
                    if !term.is_empty() && arguments.len() < MAX_ENV_VARIABLES {
                        arguments.push(format!("TERM={term}"));
                    }
                }
                Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => {
                    terminal = terminal.map(|_| terminal_size(col_width, row_height));
                }
                Some(ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. }) => {
                    if check_shell_variable_name(&name).is_ok() && arguments.len() < MAX_ENV_VARIABLES {
                        arguments.push(format!("{name}={value}"));
                    }
                }
                Some(ChannelMsg::RequestShell { .. }) => break None,
                Some(ChannelMsg::Exec { command, .. }) => break Some(command),
                Some(ChannelMsg::RequestSubsystem { name, .. }) if name == SFTP_SUBSYSTEM => {
                    let started = self.start_sftp(inputs.boxed()).await;
                    return relay_channel(from_client, input_sender, &to_client, started, true).await;
                }
                Some(ChannelMsg::Close) | None => return,
                Some(_) => {}
            }
        };
        arguments.push("--".into());

        let started = async {
            let command = command
                .map(String::from_utf8)
                .transpose()
                .map_err(|_| "is not UTF-8".to_owned())
                .at_field("command")?;
            if let Some(line) = command.clone().filter(|line| line.starts_with("scp ")) {
                return self.run_script(SCP_SCRIPT, &[BUSYBOX_PATH.into(), line], terminal, inputs.boxed()).await;
            }
            if let Some(command) = command {
                arguments.extend(["-c".into(), command]);
            }
            let size = terminal.map_or([0; 2], |size| [size.rows, size.columns]).map(|count| count.to_string());
            self.run_script(SHELL_SCRIPT, &[&size, &arguments[..]].concat(), terminal, inputs.boxed()).await
        };
        relay_channel(from_client, input_sender, &to_client, started.await, true).await;
    }

    /// Starts the script that operates on the replica's files, and serves the SFTP `requests` with it.
    async fn start_sftp(&self, requests: SessionInputStream) -> Result<SessionOutputStream> {
        let (script_stdin, inputs) = input_pipe();
        let delimiter = crate::auth::new_secret()?;
        let outputs =
            self.run_script(FILE_OPERATIONS_SCRIPT, &[delimiter.clone(), BUSYBOX_PATH.into()], None, inputs).await?;
        let file_shell = RemoteFileShell::new(script_stdin, Box::new(output_reader(outputs)), delimiter);
        Ok(sftp::serve_sftp(file_shell, requests).await)
    }

    /// Serves a forwarded port. A host other than localhost is reached from inside the replica, as the task itself
    /// would reach it.
    pub async fn serve_port_forward(self, channel: Channel<Msg>, reply: ChannelOpenHandle, host: String, port: u32) {
        let (from_client, to_client) = channel.split();
        let (input_sender, inputs) = mpsc::channel(0);

        let is_localhost = ["localhost", "127.0.0.1", "::1", "0.0.0.0"].contains(&host.to_lowercase().as_str());
        let opened = match u16::try_from(port) {
            Ok(port @ 1..) if is_localhost => {
                self.gateway.open_session(&self.replica, SessionTarget::Port(port), inputs.boxed()).await
            }
            Ok(1..) if !host.starts_with('-') => {
                let arguments = [BUSYBOX_PATH.into(), host, port.to_string()];
                self.run_script(TCP_CONNECT_SCRIPT, &arguments, None, inputs.boxed()).await
            }
            _ => Err(Error::invalid("host", "is not an address")),
        };
        if opened.is_err() {
            return reply.reject(ChannelOpenFailure::ConnectFailed).await;
        }
        reply.accept().await;
        relay_channel(from_client, input_sender, &to_client, opened, false).await;
    }
}

/// Relays between a channel and the replica until either side ends. `opened` is the replica's output, or the reason why
/// the command or port could not be opened. Only a session channel (`is_session`) has an exit code and a standard
/// error.
async fn relay_channel(
    from_client: ChannelReadHalf,
    input_sender: mpsc::Sender<SessionInput>,
    to_client: &ChannelWriteHalf<Msg>,
    opened: Result<SessionOutputStream>,
    is_session: bool,
) {
    let relay_output = async {
        let outcome = async { relay_replica_output(opened?, to_client, is_session).await }.await;
        if is_session {
            if let Err(error) = &outcome {
                let message = format!("yard: {}\r\n", error.client_message());
                let _ = to_client.extended_data_bytes(STDERR_DATA_TYPE, message).await;
            }
            let _ = to_client.exit_status(outcome.unwrap_or(SSH_FAILURE_EXIT_CODE).unsigned_abs()).await;
        }
        let _ = to_client.eof().await;
        let _ = to_client.close().await;
    };
    let relay_input = async {
        relay_client_input(from_client, input_sender).await;
        tokio::time::sleep(INPUT_DRAIN_PERIOD).await;
    };
    tokio::select! { () = relay_output => {}, () = relay_input => {} }
}

/// Passes the client's input to the replica until the client closes the channel.
async fn relay_client_input(mut from_client: ChannelReadHalf, mut input_sender: mpsc::Sender<SessionInput>) {
    loop {
        let input = match from_client.wait().await {
            Some(ChannelMsg::Data { data }) => SessionInput::Data(data),
            Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => {
                SessionInput::Resize(terminal_size(col_width, row_height))
            }
            Some(ChannelMsg::Eof) => {
                input_sender.disconnect();
                continue;
            }
            Some(ChannelMsg::Close) | None => return,
            Some(_) => continue,
        };
        // Input that the replica no longer reads is dropped, so that the client is not blocked, and can still receive
        // the exit code.
        let _ = input_sender.send(input).await;
    }
}

/// Passes the replica's output to the client, and returns the exit code.
async fn relay_replica_output(
    mut outputs: SessionOutputStream,
    to_client: &ChannelWriteHalf<Msg>,
    is_session: bool,
) -> Result<i32> {
    while let Some(output) = outputs.next().await {
        let sent = match output? {
            SessionOutput::Data(data) => to_client.data_bytes(data).await,
            SessionOutput::Stderr(data) if is_session => to_client.extended_data_bytes(STDERR_DATA_TYPE, data).await,
            SessionOutput::Stderr(_) => Ok(()),
            SessionOutput::PortEof => to_client.eof().await,
            SessionOutput::Exit(code) => return Ok(code),
        };
        sent.map_err(|_| Error::refused("the channel is closed"))?;
    }
    Ok(0)
}
