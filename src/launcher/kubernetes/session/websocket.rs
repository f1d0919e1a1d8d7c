//! Speaks the API server's WebSocket protocols for running a command in a pod and for forwarding a pod's port.
//!
//! In both protocols, each message starts with the number of a channel. kube has its own clients for these protocols,
//! but each client serves both directions from one loop, so that a blocked write stops the reading too.

use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, stream};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{Resource, api::AttachParams, core::Request};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::Message;
use tokio_util::sync::CancellationToken;

use super::trailer::TrailerScanner;
use crate::launcher::{
    LaunchError, ReplicaHandle,
    kubernetes::api::{ClusterClient, errors::describe_kube_error},
    session::{
        HALF_CLOSE_TIMEOUT, SessionInput, SessionInputStream, SessionOutput, SessionOutputStream, SessionTarget,
        TerminalDimensions, with_input_task,
    },
};

const STDIN_CHANNEL: u8 = 0;
const STDOUT_CHANNEL: u8 = 1;
const STDERR_CHANNEL: u8 = 2;
const STATUS_CHANNEL: u8 = 3;
const RESIZE_CHANNEL: u8 = 4;
const CLOSE_CHANNEL: u8 = 255;
const PORT_DATA_CHANNEL: u8 = 0;

/// How often an idle session sends a ping, so that a proxy on the way does not drop the connection.
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// How long output that may be the beginning of a trailer is withheld, waiting for the rest. A trailer is the marker
/// with which `exec_wrapper.sh` ends a command's output.
const PARTIAL_TRAILER_TIMEOUT: Duration = Duration::from_millis(200);

const EXEC_WRAPPER_SCRIPT: &str = include_str!("exec_wrapper.sh");

/// Encodes one item of input as a message. A forwarded port's data channel has the same number as stdin.
fn encode_frame(item: SessionInput) -> Vec<u8> {
    match item {
        SessionInput::Data(data) => [&[STDIN_CHANNEL], &data[..]].concat(),
        SessionInput::Resize(TerminalDimensions { columns, rows }) => {
            [&[RESIZE_CHANNEL], json!({"Width": columns, "Height": rows}).to_string().as_bytes()].concat()
        }
    }
}

impl ClusterClient {
    /// Opens a session in `container`. A command that has no terminal is run in a wrapper, so that all of its output
    /// arrives even if the command exits at once.
    pub async fn open_session(
        &self,
        replica: &ReplicaHandle,
        container: &str,
        target: SessionTarget,
        input: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        let SessionTarget::Command { argv, terminal: None } = target else {
            return self.open_websocket_session(replica, container, target, input).await;
        };

        let trailer_word = uuid::Uuid::new_v4().simple().to_string();
        let mut wrapped_argv = vec!["/bin/sh", "-c", EXEC_WRAPPER_SCRIPT, "sh", &trailer_word];
        wrapped_argv.extend(argv.iter().map(String::as_str));
        let output = self.exec_directly(replica, container, &wrapped_argv, input).await?;
        Ok(read_until_trailers(output, &trailer_word))
    }

    /// Runs a command with no wrapper. Kubernetes may drop what the command prints just before it exits.
    pub async fn exec_directly(
        &self,
        replica: &ReplicaHandle,
        container: &str,
        argv: &[&str],
        input: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        let argv = argv.iter().map(|argument| (*argument).to_owned()).collect();
        self.open_websocket_session(replica, container, SessionTarget::Command { argv, terminal: None }, input).await
    }

    /// Opens the WebSocket for `target`, and relays `input` and the output through it.
    async fn open_websocket_session(
        &self,
        replica: &ReplicaHandle,
        container: &str,
        target: SessionTarget,
        input: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        let pods = Request::new(Pod::url_path(&(), Some(&replica.namespace)));
        let name = replica.object_name();
        let (request, terminal) = match &target {
            SessionTarget::Command { argv, terminal } => {
                let options = AttachParams::default().container(container).stdin(true);
                (pods.exec(&name, argv, &options.tty(terminal.is_some()).stderr(terminal.is_none())), *terminal)
            }
            SessionTarget::Port(port) => (pods.portforward(&name, &[*port]), None),
        };
        let connection = self
            .call_with_timeout(async { self.client.connect(request.map_err(kube::Error::BuildRequest)?).await })
            .await;
        let connection = connection.map_err(|error| match &error {
            kube::Error::Api(status) if status.code < 500 => {
                LaunchError::permanent(format!("Kubernetes refused: {}", describe_kube_error(&error)))
            }
            _ => error.into(),
        })?;

        let is_port = matches!(target, SessionTarget::Port(_));
        // Neither a terminal nor a forwarded port has an end of input.
        let can_close_input = connection.supports_stream_close() && terminal.is_none() && !is_port;
        let (mut sender, mut receiver) = connection.into_stream().split();

        let input_ended = CancellationToken::new();
        let input_guard = input_ended.clone().drop_guard();
        let input_frames = stream::iter(terminal.map(SessionInput::Resize)).chain(input).map(encode_frame);
        let close_frame = stream::once(async move {
            drop(input_guard);
            can_close_input.then(|| vec![CLOSE_CHANNEL, STDIN_CHANNEL])
        });
        // The stream of frames never ends, so that pings go on after the input has ended.
        let mut frames =
            input_frames.chain(close_frame.filter_map(std::future::ready)).chain(stream::pending()).boxed();
        let send_input = async move {
            loop {
                let frame = timeout(PING_INTERVAL, frames.next()).await.ok().flatten();
                let message = frame.map_or(Message::Ping(Bytes::new()), Message::binary);
                if sender.send(message).await.is_err() {
                    return;
                }
            }
        };

        let output = async_stream::try_stream! {
            // Each of a port's two channels begins with a message that only repeats the port's number.
            let mut messages_to_skip = if is_port { 2 } else { 0 };
            loop {
                // A forwarded port cannot be told that its input has ended, so after the end of the input, a period of
                // silence ends the session.
                let silence_after_input = async {
                    input_ended.cancelled().await;
                    sleep(HALF_CLOSE_TIMEOUT).await;
                };
                let message = tokio::select! {
                    message = receiver.next() => message,
                    () = silence_after_input, if is_port => None,
                };
                let message = message.transpose().map_err(|error| broken_connection_error(is_port, &error))?;
                let Some(message) = message.filter(|message| !message.is_close()) else { break };
                if !message.is_binary() || message.len() < 2 {
                    continue;
                }
                if messages_to_skip > 0 {
                    messages_to_skip -= 1;
                    continue;
                }

                let item = decode_frame(message.into_data(), is_port)?;
                let is_last = matches!(item, SessionOutput::Exit(_));
                yield item;
                if is_last {
                    return;
                }
            }
            if !is_port {
                Err(broken_connection_error(is_port, &"the connection was closed"))?;
            }
        };
        Ok(with_input_task(send_input, output))
    }
}

/// Strips the trailers from a wrapped command's output. The stream ends once stdout and stderr have both shown their
/// trailer, without waiting for the wrapper to exit.
fn read_until_trailers(
    output: impl Stream<Item = Result<SessionOutput, LaunchError>> + Send + 'static,
    trailer_word: &str,
) -> SessionOutputStream {
    let mut output = output.boxed();
    let mut stdout = TrailerScanner::new(trailer_word);
    let mut stderr = TrailerScanner::new(trailer_word);

    let stripped = async_stream::try_stream! {
        let code = loop {
            let is_withholding = stdout.has_partial_marker() || stderr.has_partial_marker();
            let time_limit = if is_withholding { PARTIAL_TRAILER_TIMEOUT } else { Duration::MAX };
            match timeout(time_limit, output.next()).await.map(Option::transpose) {
                Err(_) => {
                    yield SessionOutput::Data(stdout.flush_partial_marker());
                    yield SessionOutput::Stderr(stderr.flush_partial_marker());
                }
                Ok(item) => match item? {
                    Some(SessionOutput::Data(data)) => yield SessionOutput::Data(stdout.strip_trailer(&data)),
                    Some(SessionOutput::Stderr(data)) => yield SessionOutput::Stderr(stderr.strip_trailer(&data)),
                    // The wrapper was killed, or never ran.
                    Some(SessionOutput::Exit(code @ 1..)) => break stdout.exit_code.unwrap_or(code),
                    _ => Err(LaunchError::permanent("Kubernetes dropped the end of the command's output"))?,
                },
            }
            if let (Some(code), Some(_)) = (stdout.exit_code, stderr.exit_code) {
                break code;
            }
        };
        yield SessionOutput::Exit(code);
    };

    let is_empty =
        |item: &_| matches!(item, Ok(SessionOutput::Data(data) | SessionOutput::Stderr(data)) if data.is_empty());
    stripped.filter(move |item| std::future::ready(!is_empty(item))).boxed()
}

/// The error for a session whose connection broke. It is permanent, so that nothing retries a command that may already
/// have done its work.
fn broken_connection_error(is_port: bool, cause: &dyn std::fmt::Display) -> LaunchError {
    tracing::debug!(%cause, "a session's connection broke");
    LaunchError::permanent(if is_port {
        "the connection to the task's port broke"
    } else {
        "the connection to the command broke before its exit code came; this can happen if much input is left unread"
    })
}

/// Decodes one message from the API server. `message` must not be empty.
fn decode_frame(mut message: Bytes, is_port: bool) -> Result<SessionOutput, LaunchError> {
    match (message.split_to(1)[0], is_port) {
        (PORT_DATA_CHANNEL, true) | (STDOUT_CHANNEL, false) => Ok(SessionOutput::Data(message)),
        (_, true) => Err(LaunchError::permanent(format!(
            "forwarding to the task's port failed: {}",
            String::from_utf8_lossy(&message)
        ))),
        (STDERR_CHANNEL, false) => Ok(SessionOutput::Stderr(message)),
        (STATUS_CHANNEL, false) => {
            let status: Status = serde_json::from_slice(&message).unwrap_or_default();
            let mut causes = status.details.iter().flat_map(|details| details.causes.iter().flatten());
            let code = causes
                .find(|cause| cause.reason.as_deref() == Some("ExitCode"))
                .and_then(|cause| cause.message.as_ref()?.parse().ok());
            let code = code.or((status.status.as_deref() == Some("Success")).then_some(0));
            let failed =
                || LaunchError::permanent(format!("could not run the command: {}", status.message.unwrap_or_default()));
            code.map(SessionOutput::Exit).ok_or_else(failed)
        }
        (channel, false) => {
            Err(LaunchError::Transient(format!("Kubernetes sent a message on the unknown channel {channel}")))
        }
    }
}
