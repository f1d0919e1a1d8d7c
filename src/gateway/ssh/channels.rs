//! From an SSH channel to a command or a port in the replica.

use std::{sync::Arc, time::Duration};

use futures::{SinkExt, StreamExt, channel::mpsc};
use russh::{
    Channel, ChannelMsg, ChannelOpenFailure, ChannelReadHalf, ChannelWriteHalf,
    server::{ChannelOpenHandle, Msg},
};

use super::{files::Files, sftp};
use crate::{
    domain::{
        Error, Result,
        error::AtField,
        path::BUSYBOX,
        spec::{check_command, check_shell_name},
    },
    gateway::{Door, Gateway},
    launcher::session::{Inflow, Inflows, Outflow, Outflows, Size, Target, input, reader},
};

pub const SFTP: &str = "sftp";
const STDERR: u32 = 1;
/// What `ssh` itself exits with when it fails.
const FAILED: i32 = 255;
const MAX_VARIABLES: usize = 64;
/// How long what a client sent before it closed a channel may take to arrive.
const DELIVERY: Duration = Duration::from_secs(1);

/// Takes the rows and columns of its terminal, which Kubernetes sets only after the start; then variables, `--`,
/// and the shell's arguments. It is no login shell, whose profile would replace the image's PATH.
const SHELL: &str = r#"[ "$1" = 0 ] || stty rows "$1" cols "$2" 2>/dev/null
shift 2
while [ "$1" != -- ]; do export "$1"; shift; done
shift
SHELL=$(command -v "${SHELL:-bash}" || command -v sh || echo /bin/sh)
export SHELL
exec "$SHELL" "$@""#;

/// Takes our busybox, if the replica has it, a host and a port.
const CONNECT: &str = r#"[ -x "$1" ] && exec "$1" nc "$2" "$3"
command -v nc >/dev/null && exec nc "$2" "$3"
exec bash -c 'exec 3<>"/dev/tcp/$0/$1" && { cat <&0 >&3 & exec cat <&3; }' "$2" "$3""#;

const SCP: &str = include_str!("scp.sh");

#[derive(Clone)]
pub struct Entry {
    pub gateway: Arc<Gateway>,
    pub door: Door,
}

fn size(columns: u32, rows: u32) -> Size {
    Size::of(columns.into(), rows.into())
}

impl Entry {
    async fn run(
        &self,
        script: &str,
        arguments: &[String],
        terminal: Option<Size>,
        inflows: Inflows,
    ) -> Result<Outflows> {
        let argv = [&["/bin/sh", "-c", script, "sh"].map(str::to_owned), arguments].concat();
        check_command(&argv).at("command")?;
        self.gateway.open(&self.door, Target::Command { argv, terminal }, inflows).await
    }

    pub async fn session(self, channel: Channel<Msg>) {
        let ((mut from, to), (send, inflows)) = (channel.split(), mpsc::channel(0));
        let (mut arguments, mut terminal) = (Vec::new(), None);
        let command = loop {
            match from.wait().await {
                Some(ChannelMsg::RequestPty { term, col_width, row_height, .. }) => {
                    terminal = Some(size(col_width, row_height));
                    arguments
                        .extend((!term.is_empty() && arguments.len() < MAX_VARIABLES).then(|| format!("TERM={term}")));
                }
                Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => {
                    terminal = terminal.map(|_| size(col_width, row_height));
                }
                Some(ChannelMsg::SetEnv { variable_name: name, variable_value: value, .. }) => {
                    let is_taken = check_shell_name(&name).is_ok() && arguments.len() < MAX_VARIABLES;
                    arguments.extend(is_taken.then(|| format!("{name}={value}")));
                }
                Some(ChannelMsg::RequestShell { .. }) => break None,
                Some(ChannelMsg::Exec { command, .. }) => break Some(command),
                Some(ChannelMsg::RequestSubsystem { name, .. }) if name == SFTP => {
                    return carry(from, send, &to, self.sftp(inflows.boxed()).await, true).await;
                }
                Some(ChannelMsg::Close) | None => return,
                Some(_) => {}
            }
        };
        arguments.push("--".into());
        let started = async {
            let command =
                command.map(String::from_utf8).transpose().map_err(|_| "is not UTF-8".to_owned()).at("command")?;
            if let Some(line) = command.clone().filter(|line| line.starts_with("scp ")) {
                return self.run(SCP, &[BUSYBOX.into(), line], terminal, inflows.boxed()).await;
            }
            arguments.extend(command.into_iter().flat_map(|command| ["-c".into(), command]));
            let size = terminal.map_or([0; 2], |size| [size.rows, size.columns]).map(|count| count.to_string());
            self.run(SHELL, &[&size, &arguments[..]].concat(), terminal, inflows.boxed()).await
        };
        carry(from, send, &to, started.await, true).await;
    }

    async fn sftp(&self, requests: Inflows) -> Result<Outflows> {
        let ((to, inflows), mark) = (input(), crate::auth::new_secret()?);
        let outflows = self.run(super::files::SCRIPT, &[mark.clone(), BUSYBOX.into()], None, inflows).await?;
        Ok(sftp::serve(Files::new(to, Box::new(reader(outflows)), mark), requests).await)
    }

    /// A host other than the replica's own is reached from there, as the task would reach it.
    pub async fn forward(self, channel: Channel<Msg>, reply: ChannelOpenHandle, host: String, port: u32) {
        let ((from, to), (send, inflows)) = (channel.split(), mpsc::channel(0));
        let is_own = ["localhost", "127.0.0.1", "::1", "0.0.0.0"].contains(&host.to_lowercase().as_str());
        let opened = match u16::try_from(port) {
            Ok(port @ 1..) if is_own => self.gateway.open(&self.door, Target::Port(port), inflows.boxed()).await,
            Ok(1..) if !host.starts_with('-') => {
                self.run(CONNECT, &[BUSYBOX.into(), host, port.to_string()], None, inflows.boxed()).await
            }
            _ => Err(Error::invalid("host", "is no address")),
        };
        if opened.is_err() {
            return reply.reject(ChannelOpenFailure::ConnectFailed).await;
        }
        reply.accept().await;
        carry(from, send, &to, opened, false).await;
    }
}

/// Only a session has an exit code and a standard error.
async fn carry(
    from: ChannelReadHalf,
    send: mpsc::Sender<Inflow>,
    to: &ChannelWriteHalf<Msg>,
    opened: Result<Outflows>,
    is_session: bool,
) {
    let write = async {
        let outcome = async { pass_on(opened?, to, is_session).await }.await;
        if let Some(error) = outcome.as_ref().err().filter(|_| is_session) {
            let _ = to.extended_data_bytes(STDERR, format!("yard: {}\r\n", error.for_clients())).await;
        }
        if is_session {
            let _ = to.exit_status(outcome.unwrap_or(FAILED).unsigned_abs()).await;
        }
        let _ = (to.eof().await, to.close().await);
    };
    let read = async {
        listen(from, send).await;
        tokio::time::sleep(DELIVERY).await;
    };
    tokio::select! { () = write => {}, () = read => {} }
}

/// Until the client closes the channel.
async fn listen(mut from: ChannelReadHalf, mut send: mpsc::Sender<Inflow>) {
    loop {
        let inflow = match from.wait().await {
            Some(ChannelMsg::Data { data }) => Inflow::Data(data),
            Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => Inflow::Resize(size(col_width, row_height)),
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
async fn pass_on(mut outflows: Outflows, to: &ChannelWriteHalf<Msg>, is_session: bool) -> Result<i32> {
    while let Some(outflow) = outflows.next().await {
        let sent = match outflow? {
            Outflow::Data(data) => to.data_bytes(data).await,
            Outflow::Stderr(data) if is_session => to.extended_data_bytes(STDERR, data).await,
            Outflow::Stderr(_) => Ok(()),
            Outflow::Finished => to.eof().await,
            Outflow::Exit(code) => return Ok(code),
        };
        sent.map_err(|_| Error::refused("the channel is closed"))?;
    }
    Ok(0)
}
