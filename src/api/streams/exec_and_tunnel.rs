//! Exec and Tunnel.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, channel::mpsc, future::ready, stream};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Status, Streaming};

use super::{HeartbeatTimer, ResponseStream};
use crate::{
    api::{Api, caller_and_message, output_account},
    domain::{
        Error, Result,
        base::error::AtField,
        excerpt,
        spec::{check_command, check_single_line},
        tenancy::access::Caller,
    },
    launcher::session::{SessionInput, SessionOutput, SessionOutputStream, SessionTarget, TerminalDimensions},
    proto::{ExecRequest, ExecResponse, TerminalSize, TunnelRequest, TunnelResponse},
};

/// A request of either stream. Only the first says where it goes.
trait SessionRequest: prost::Name + Default + Send + 'static {
    fn task_and_replica(&self) -> (&str, &str);
    /// `None` is the server's own SSH.
    fn target(&self) -> Result<Option<SessionTarget>>;
    fn into_inputs(self) -> Vec<SessionInput>;
}

fn to_terminal_size(&TerminalSize { columns, rows }: &TerminalSize) -> TerminalDimensions {
    TerminalDimensions::new_or_default(columns.into(), rows.into())
}

fn data_input(data: Vec<u8>) -> Option<SessionInput> {
    (!data.is_empty()).then(|| SessionInput::Data(data.into()))
}

impl SessionRequest for ExecRequest {
    fn task_and_replica(&self) -> (&str, &str) {
        (&self.task_id, &self.replica)
    }

    fn target(&self) -> Result<Option<SessionTarget>> {
        check_command(&self.command).at_field("command")?;
        Ok(Some(SessionTarget::Command {
            argv: self.command.clone(),
            terminal: self.terminal.as_ref().map(to_terminal_size),
        }))
    }

    fn into_inputs(self) -> Vec<SessionInput> {
        self.terminal
            .as_ref()
            .map(to_terminal_size)
            .map(SessionInput::Resize)
            .into_iter()
            .chain(data_input(self.stdin))
            .collect()
    }
}

impl SessionRequest for TunnelRequest {
    fn task_and_replica(&self) -> (&str, &str) {
        (&self.task_id, &self.replica)
    }

    fn target(&self) -> Result<Option<SessionTarget>> {
        match (self.ssh, u16::try_from(self.port)) {
            (true, Ok(0)) => Ok(None),
            (true, _) => Err(Error::invalid("port", "goes without `ssh`")),
            (false, Ok(port @ 1..)) => Ok(Some(SessionTarget::Port(port))),
            (false, _) => Err(Error::invalid("port", "must be from 1 to 65535")),
        }
    }

    fn into_inputs(self) -> Vec<SessionInput> {
        data_input(self.data).into_iter().collect()
    }
}

pub async fn open_exec_session(
    api: &Arc<Api>,
    request: Request<Streaming<ExecRequest>>,
) -> Result<ResponseStream<ExecResponse>, Status> {
    open_session(api, request, |outflow| match outflow {
        Some(SessionOutput::Data(data)) => ExecResponse { stdout: data.into(), ..ExecResponse::default() },
        Some(SessionOutput::Stderr(data)) => ExecResponse { stderr: data.into(), ..ExecResponse::default() },
        Some(SessionOutput::Exit(code)) => ExecResponse { exit_code: Some(code), ..ExecResponse::default() },
        Some(SessionOutput::PortEof) | None => ExecResponse::default(),
    })
    .await
}

pub async fn open_tunnel_session(
    api: &Arc<Api>,
    request: Request<Streaming<TunnelRequest>>,
) -> Result<ResponseStream<TunnelResponse>, Status> {
    open_session(api, request, |outflow| match outflow {
        Some(SessionOutput::Data(data)) => TunnelResponse { data: data.into(), finished: false },
        other => TunnelResponse { data: Vec::new(), finished: other == Some(SessionOutput::PortEof) },
    })
    .await
}

/// `message` gets `None` for the first message, and for heartbeats.
async fn open_session<R: SessionRequest, T: prost::Message + 'static>(
    api: &Arc<Api>,
    request: Request<Streaming<R>>,
    message: fn(Option<SessionOutput>) -> T,
) -> Result<ResponseStream<T>, Status> {
    let output = output_account(&request)?;
    let (metadata, extensions, mut requests) = request.into_parts();
    let first = requests.message().await?.unwrap_or_default();
    let (caller, first) = caller_and_message(Request::from_parts(metadata, extensions, first))?;
    let ((id, replica), target) = (first.task_and_replica(), first.target());
    let what = match &target {
        Ok(Some(SessionTarget::Command { argv, .. })) => command_audit_suffix(argv),
        Ok(Some(SessionTarget::Port(port))) => format!(", port {port}"),
        Ok(None) => ", by SSH".into(),
        Err(_) => String::new(),
    };
    let (task, deed) =
        api.resolve_task_for_change(&caller, None, ("task_id", id), |id| format!("task {id}{what}")).await?;
    let entry = async {
        check_single_line(replica, 63).at_field("replica")?;
        let (permit, target) = (caller.authorize_exec(&task)?, target?);
        Ok((
            api.access.user_limiter.acquire_stream_slot(caller.user())?,
            api.gateway.authorize_replica(permit, replica).await?,
            target,
        ))
    };
    let (slot, door, target) = api.audit_if_refused(deed.clone(), entry.await).await?;
    api.store.record_audit_entry(deed, None).await?;

    // Each message is checked as it passes. A refusal or a damaged message ends the session, not only its input.
    let (may_stay, (report, mut broken)) =
        (move |caller: &Caller| caller.authorize_exec(&task).map(drop), mpsc::unbounded());
    let unreadable = |_| Error::invalid("request", "a later message could not be read; is it within the size limit?");
    let requests = stream::once(ready(Ok(first))).chain(requests).map_err(unreadable);
    let inflows = api.access.watch_caller(&caller).forward_while_authorized(may_stay.clone(), requests).flat_map(
        move |request| match request {
            Ok(request) => stream::iter(request.into_inputs()).left_stream(),
            Err(error) => {
                let _ = report.unbounded_send(error);
                stream::pending().right_stream()
            }
        },
    );
    let (lost, closed) = (
        api.access.watch_caller(&caller).wait_for_access_loss(may_stay.clone()),
        api.gateway.wait_for_session_end(&door),
    );
    let end = async move {
        tokio::select! { end = lost => end, end = closed => end, Some(end) = broken.next() => end }
    };
    let outflows = match target {
        Some(target) => api.gateway.open_session(&door, target, inflows.boxed()).await?,
        None => api.gateway.serve_ssh(door, caller.clone(), inflows.boxed()),
    };
    let messages = with_heartbeats(forward_output_until(end, outflows), HeartbeatTimer::new(api.heartbeat_interval))
        .map_ok(message);
    Ok(api.guarded_response_stream(slot, &caller, output, may_stay, messages))
}

/// What the audit log says of a command. Its arguments may hold passwords.
pub fn command_audit_suffix(argv: &[String]) -> String {
    argv.first().map(|program| format!(", to run {}", excerpt(program, 100))).unwrap_or_default()
}

/// Drops `outflows`, and with that the session, at its `end`: also while the caller reads nothing.
fn forward_output_until(
    end: impl Future<Output = Error> + Send + 'static,
    outflows: SessionOutputStream,
) -> impl Stream<Item = Result<SessionOutput>> {
    let (send, received) = mpsc::channel(0);
    let session = AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::select! { _ = outflows.err_into().map(Ok).forward(send) => None, error = end => Some(error) }
    }));
    received.chain(
        stream::once(session)
            .filter_map(|ended| ready(ended.unwrap_or_else(|error| Some(Error::internal(error))).map(Err))),
    )
}

pub fn with_heartbeats(
    outflows: impl Stream<Item = Result<SessionOutput>> + Send + 'static,
    mut pulse: HeartbeatTimer,
) -> impl Stream<Item = Result<Option<SessionOutput>>> {
    let mut outflows = outflows.boxed();
    async_stream::try_stream! {
        yield None;
        loop {
            let mut next = None;
            pulse.wait_or_heartbeat(async { next = Some(outflows.next().await) }).await;
            match next {
                Some(Some(outflow)) => {
                    yield Some(outflow?);
                    pulse.reset();
                }
                Some(None) => break,
                None => yield None,
            }
        }
    }
}
