//! From an SSH channel to a command or a port in the replica.

use std::{sync::Arc, time::Duration};

use futures::{SinkExt, StreamExt, channel::mpsc};
use russh::{
    Channel, ChannelMsg, ChannelOpenFailure, ChannelReadHalf, ChannelWriteHalf,
    server::{ChannelOpenHandle, Msg},
};

use super::{file_shell::RemoteFileShell, sftp};
use crate::{
    domain::{
        Error, Result,
        base::{error::AtField, path::BUSYBOX_PATH},
        spec::{check_command, check_shell_variable_name},
    },
    gateway::{AuthorizedReplica, Gateway},
    launcher::session::{
        SessionInput, SessionInputStream, SessionOutput, SessionOutputStream, SessionTarget, TerminalDimensions,
        input_pipe, output_reader,
    },
};

pub const SFTP_SUBSYSTEM: &str = "sftp";
const STDERR_DATA_TYPE: u32 = 1;
/// What `ssh` itself exits with when it fails.
const SSH_FAILURE_EXIT_CODE: i32 = 255;
const MAX_ENV_VARIABLES: usize = 64;
/// How long what a client sent before it closed a channel may take to arrive.
const INPUT_DRAIN_PERIOD: Duration = Duration::from_secs(1);

/// Takes the rows and columns of its terminal, which Kubernetes sets only after the start; then variables, `--`,
/// and the shell's arguments. It is no login shell, whose profile would replace the image's PATH.
const SHELL_SCRIPT: &str = r#"[ "$1" = 0 ] || stty rows "$1" cols "$2" 2>/dev/null
shift 2
while [ "$1" != -- ]; do export "$1"; shift; done
shift
SHELL=$(command -v "${SHELL:-bash}" || command -v sh || echo /bin/sh)
export SHELL
exec "$SHELL" "$@""#;

/// Takes our busybox, if the replica has it, a host and a port.
const TCP_CONNECT_SCRIPT: &str = r#"[ -x "$1" ] && exec "$1" nc "$2" "$3"
command -v nc >/dev/null && exec nc "$2" "$3"
exec bash -c 'exec 3<>"/dev/tcp/$0/$1" && { cat <&0 >&3 & exec cat <&3; }' "$2" "$3""#;

const SCP_SCRIPT: &str = include_str!("scp.sh");

#[derive(Clone)]
pub struct SshChannelServer {
    pub gateway: Arc<Gateway>,
    pub replica: AuthorizedReplica,
}

fn terminal_size(columns: u32, rows: u32) -> TerminalDimensions {
    TerminalDimensions::new_or_default(columns.into(), rows.into())
}

impl SshChannelServer {
    async fn run_script(
        &self,
        script: &str,
        arguments: &[String],
        terminal: Option<TerminalDimensions>,
        inflows: SessionInputStream,
    ) -> Result<SessionOutputStream> {
        let argv = [&["/bin/sh", "-c", script, "sh"].map(str::to_owned), arguments].concat();
        check_command(&argv).at_field("command")?;
        self.gateway.open_session(&self.replica, SessionTarget::Command { argv, terminal }, inflows).await
    }

    pub async fn serve_session(self, channel: Channel<Msg>) {
        let ((mut from, to), (send, inflows)) = (channel.split(), mpsc::channel(0));
        let (mut arguments, mut terminal) = (Vec::new(), None);
        let command = loop {
            match from.wait().await {
                Some(ChannelMsg::RequestPty { term, col_width, row_height, .. }) => {
                    terminal = Some(terminal_size(col_width, row_height));
                    arguments.extend(
                        (!term.is_empty() && arguments.len() < MAX_ENV_VARIABLES).then(|| format!("TERM={term}")),
                    );
                }
                Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => {
                    terminal = terminal.map(|_| terminal_size(col_width, row_height));
                }
                Some(ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. }) => {
                    let is_taken = check_shell_variable_name(&name).is_ok() && arguments.len() < MAX_ENV_VARIABLES;
                    arguments.extend(is_taken.then(|| format!("{name}={value}")));
                }
                Some(ChannelMsg::RequestShell { .. }) => break None,
                Some(ChannelMsg::Exec { command, .. }) => break Some(command),
                Some(ChannelMsg::RequestSubsystem { name, .. }) if name == SFTP_SUBSYSTEM => {
                    return relay_channel(from, send, &to, self.start_sftp(inflows.boxed()).await, true).await;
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
                return self.run_script(SCP_SCRIPT, &[BUSYBOX_PATH.into(), line], terminal, inflows.boxed()).await;
            }
            arguments.extend(command.into_iter().flat_map(|command| ["-c".into(), command]));
            let size = terminal.map_or([0; 2], |size| [size.rows, size.columns]).map(|count| count.to_string());
            self.run_script(SHELL_SCRIPT, &[&size, &arguments[..]].concat(), terminal, inflows.boxed()).await
        };
        relay_channel(from, send, &to, started.await, true).await;
    }

    async fn start_sftp(&self, requests: SessionInputStream) -> Result<SessionOutputStream> {
        let ((to, inflows), mark) = (input_pipe(), crate::auth::new_secret()?);
        let outflows = self
            .run_script(super::file_shell::FILE_OPERATIONS_SCRIPT, &[mark.clone(), BUSYBOX_PATH.into()], None, inflows)
            .await?;
        Ok(sftp::serve_sftp(RemoteFileShell::new(to, Box::new(output_reader(outflows)), mark), requests).await)
    }

    /// A host other than the replica's own is reached from there, as the task would reach it.
    pub async fn serve_port_forward(self, channel: Channel<Msg>, reply: ChannelOpenHandle, host: String, port: u32) {
        let ((from, to), (send, inflows)) = (channel.split(), mpsc::channel(0));
        let is_own = ["localhost", "127.0.0.1", "::1", "0.0.0.0"].contains(&host.to_lowercase().as_str());
        let opened = match u16::try_from(port) {
            Ok(port @ 1..) if is_own => {
                self.gateway.open_session(&self.replica, SessionTarget::Port(port), inflows.boxed()).await
            }
            Ok(1..) if !host.starts_with('-') => {
                self.run_script(
                    TCP_CONNECT_SCRIPT,
                    &[BUSYBOX_PATH.into(), host, port.to_string()],
                    None,
                    inflows.boxed(),
                )
                .await
            }
            _ => Err(Error::invalid("host", "is no address")),
        };
        if opened.is_err() {
            return reply.reject(ChannelOpenFailure::ConnectFailed).await;
        }
        reply.accept().await;
        relay_channel(from, send, &to, opened, false).await;
    }
}

/// Only a session has an exit code and a standard error.
async fn relay_channel(
    from: ChannelReadHalf,
    send: mpsc::Sender<SessionInput>,
    to: &ChannelWriteHalf<Msg>,
    opened: Result<SessionOutputStream>,
    is_session: bool,
) {
    let write = async {
        let outcome = async { relay_replica_output(opened?, to, is_session).await }.await;
        if let Some(error) = outcome.as_ref().err().filter(|_| is_session) {
            let _ = to.extended_data_bytes(STDERR_DATA_TYPE, format!("yard: {}\r\n", error.client_message())).await;
        }
        if is_session {
            let _ = to.exit_status(outcome.unwrap_or(SSH_FAILURE_EXIT_CODE).unsigned_abs()).await;
        }
        let _ = (to.eof().await, to.close().await);
    };
    let read = async {
        relay_client_input(from, send).await;
        tokio::time::sleep(INPUT_DRAIN_PERIOD).await;
    };
    tokio::select! { () = write => {}, () = read => {} }
}

/// Until the client closes the channel.
async fn relay_client_input(mut from: ChannelReadHalf, mut send: mpsc::Sender<SessionInput>) {
    loop {
        let inflow = match from.wait().await {
            Some(ChannelMsg::Data { data }) => SessionInput::Data(data),
            Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => {
                SessionInput::Resize(terminal_size(col_width, row_height))
            }
            Some(ChannelMsg::Eof) => {
                send.disconnect();
                continue;
            }
            Some(ChannelMsg::Close) | None => return,
            Some(_) => continue,
        };
        // Input that nothing takes any more is dropped, so that the client gets to the exit code.
        let _ = send.send(inflow).await;
    }
}

/// Returns the exit code.
async fn relay_replica_output(
    mut outflows: SessionOutputStream,
    to: &ChannelWriteHalf<Msg>,
    is_session: bool,
) -> Result<i32> {
    while let Some(outflow) = outflows.next().await {
        let sent = match outflow? {
            SessionOutput::Data(data) => to.data_bytes(data).await,
            SessionOutput::Stderr(data) if is_session => to.extended_data_bytes(STDERR_DATA_TYPE, data).await,
            SessionOutput::Stderr(_) => Ok(()),
            SessionOutput::PortEof => to.eof().await,
            SessionOutput::Exit(code) => return Ok(code),
        };
        sent.map_err(|_| Error::refused("the channel is closed"))?;
    }
    Ok(0)
}
