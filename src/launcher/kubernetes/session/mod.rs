//! A command in a pod, or a connection to one of its ports, through the API server.
//!
//! Both are a WebSocket whose messages start with the number of a channel. kube's own readers of that serve both
//! directions from one loop, where a write that waits stops the reading too.

pub(crate) mod trailer;

use std::time::Duration;

use bytes::Bytes;
use futures::{SinkExt, Stream, StreamExt, stream};
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{Resource, api::AttachParams, core::Request};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::tungstenite::Message;
use tokio_util::sync::CancellationToken;

use super::api::{ClusterClient, errors::describe_kube_error};
use crate::launcher::{
    LaunchError, ReplicaHandle,
    session::{
        HALF_CLOSE_TIMEOUT, SessionInput, SessionInputStream, SessionOutput, SessionOutputStream, SessionTarget,
        TerminalDimensions, with_input_task,
    },
};
use trailer::TrailerScanner;

const STDIN_CHANNEL: u8 = 0;
const STDOUT_CHANNEL: u8 = 1;
const STDERR_CHANNEL: u8 = 2;
const STATUS_CHANNEL: u8 = 3;
const RESIZE_CHANNEL: u8 = 4;
const CLOSE_CHANNEL: u8 = 255;
const PORT_DATA_CHANNEL: u8 = 0;

/// Keeps proxies on the way from dropping an idle session.
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// How long what may be the beginning of a trailer waits for the rest.
const PARTIAL_TRAILER_TIMEOUT: Duration = Duration::from_millis(200);

const EXEC_WRAPPER_SCRIPT: &str = include_str!("exec_wrapper.sh");

fn encode_frame(inflow: SessionInput) -> Vec<u8> {
    match inflow {
        SessionInput::Data(data) => [&[STDIN_CHANNEL], &data[..]].concat(),
        SessionInput::Resize(TerminalDimensions { columns, rows }) => {
            [&[RESIZE_CHANNEL], json!({"Width": columns, "Height": rows}).to_string().as_bytes()].concat()
        }
    }
}

impl ClusterClient {
    /// A session that passes on all of a command's output, even if the command exits at once.
    pub async fn open_session(
        &self,
        replica: &ReplicaHandle,
        container: &str,
        target: SessionTarget,
        inflows: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        let SessionTarget::Command { argv, terminal: None } = target else {
            return self.open_websocket_session(replica, container, target, inflows).await;
        };
        let word = uuid::Uuid::new_v4().simple().to_string();
        let argv = Vec::from_iter(
            ["/bin/sh", "-c", EXEC_WRAPPER_SCRIPT, "sh", &word].into_iter().chain(argv.iter().map(String::as_str)),
        );
        Ok(read_until_trailers(self.exec_directly(replica, container, &argv, inflows).await?, &word))
    }

    /// Runs a command with nothing around it. Kubernetes may drop what that prints just before it exits.
    pub async fn exec_directly(
        &self,
        replica: &ReplicaHandle,
        container: &str,
        argv: &[&str],
        inflows: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        let argv = argv.iter().map(|word| (*word).to_owned()).collect();
        self.open_websocket_session(replica, container, SessionTarget::Command { argv, terminal: None }, inflows).await
    }

    async fn open_websocket_session(
        &self,
        replica: &ReplicaHandle,
        container: &str,
        target: SessionTarget,
        inflows: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        let (pods, name) = (Request::new(Pod::url_path(&(), Some(&replica.namespace))), replica.object_name());
        let (request, terminal) = match &target {
            SessionTarget::Command { argv, terminal } => {
                let how = AttachParams::default().container(container).stdin(true);
                (pods.exec(&name, argv, &how.tty(terminal.is_some()).stderr(terminal.is_none())), *terminal)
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
        // A terminal has no end of input.
        let can_close = connection.supports_stream_close() && terminal.is_none() && !is_port;
        let (mut to, mut from) = connection.into_stream().split();

        let fed = CancellationToken::new();
        let feeding = fed.clone().drop_guard();
        let first = stream::iter(terminal.map(SessionInput::Resize)).chain(inflows).map(encode_frame);
        let last = stream::once(async move {
            drop(feeding);
            can_close.then(|| vec![CLOSE_CHANNEL, STDIN_CHANNEL])
        });
        let mut frames = first.chain(last.filter_map(std::future::ready)).chain(stream::pending()).boxed();
        let feed = async move {
            loop {
                let frame = timeout(PING_INTERVAL, frames.next()).await.ok().flatten();
                if to.send(frame.map_or(Message::Ping(Bytes::new()), Message::binary)).await.is_err() {
                    return;
                }
            }
        };
        let outflows = async_stream::try_stream! {
            // Each of a port's two channels first repeats the port's number.
            let mut greetings = if is_port { 2 } else { 0 };
            loop {
                let message = tokio::select! {
                    message = from.next() => message,
                    // A forwarded port cannot be told that its input has ended.
                    () = async { fed.cancelled().await; sleep(HALF_CLOSE_TIMEOUT).await }, if is_port => None,
                };
                let message = message.transpose().map_err(|error| broken_connection_error(is_port, &error))?;
                let Some(message) = message.filter(|message| !message.is_close()) else { break };
                if !message.is_binary() || message.len() < 2 {
                    continue;
                } else if greetings > 0 {
                    greetings -= 1;
                    continue;
                }
                let outflow = decode_frame(message.into_data(), is_port)?;
                let is_last = matches!(outflow, SessionOutput::Exit(_));
                yield outflow;
                if is_last {
                    return;
                }
            }
            if !is_port {
                Err(broken_connection_error(is_port, &"it was closed"))?;
            }
        };
        Ok(with_input_task(feed, outflows))
    }
}

/// Ends when both outputs have, without waiting for the shell that stays.
fn read_until_trailers(
    outflows: impl Stream<Item = Result<SessionOutput, LaunchError>> + Send + 'static,
    word: &str,
) -> SessionOutputStream {
    let (mut outflows, mut stdout, mut stderr) =
        (outflows.boxed(), TrailerScanner::new(word), TrailerScanner::new(word));
    let outflows = async_stream::try_stream! {
        let code = loop {
            let patience = if stdout.has_partial_marker() || stderr.has_partial_marker() { PARTIAL_TRAILER_TIMEOUT } else { Duration::MAX };
            match timeout(patience, outflows.next()).await.map(Option::transpose) {
                Err(_) => {
                    yield SessionOutput::Data(stdout.flush_partial_marker());
                    yield SessionOutput::Stderr(stderr.flush_partial_marker());
                }
                Ok(outflow) => match outflow? {
                    Some(SessionOutput::Data(data)) => yield SessionOutput::Data(stdout.strip_trailer(&data)),
                    Some(SessionOutput::Stderr(data)) => yield SessionOutput::Stderr(stderr.strip_trailer(&data)),
                    // The shell was killed, or never ran.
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
        |outflow: &_| matches!(outflow, Ok(SessionOutput::Data(data) | SessionOutput::Stderr(data)) if data.is_empty());
    outflows.filter(move |outflow| std::future::ready(!is_empty(outflow))).boxed()
}

/// Not worth a retry: the command may have done its work.
fn broken_connection_error(is_port: bool, cause: &dyn std::fmt::Display) -> LaunchError {
    tracing::debug!(%cause, "a session's connection broke");
    LaunchError::permanent(if is_port {
        "the connection to its port broke"
    } else {
        "the connection to the command broke before its exit code came, as it can if much of its input is left unread"
    })
}

fn decode_frame(mut message: Bytes, is_port: bool) -> Result<SessionOutput, LaunchError> {
    match (message.split_to(1)[0], is_port) {
        (PORT_DATA_CHANNEL, true) | (STDOUT_CHANNEL, false) => Ok(SessionOutput::Data(message)),
        (_, true) => Err(LaunchError::permanent(format!("its port failed: {}", String::from_utf8_lossy(&message)))),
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
