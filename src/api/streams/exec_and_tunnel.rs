//! Implements Exec and Tunnel, the two-way streams that connect a client to a replica of a running task. Exec runs a
//! command in the replica. Tunnel carries a connection to one of the replica's ports, or an SSH connection.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, channel::mpsc, future::ready, stream};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Status, Streaming};

use super::{HeartbeatTimer, ResponseStream};
use crate::{
    api::{Api, caller_and_message, output_account},
    domain::{
        Error, Result,
        base::{error::AtField, text::check_single_line},
        excerpt,
        spec::check_exec_command,
        tenancy::access::Caller,
    },
    launcher::session::{SessionInput, SessionOutput, SessionOutputStream, SessionTarget, TerminalDimensions},
    proto::{ExecRequest, ExecResponse, TerminalSize, TunnelRequest, TunnelResponse},
};

/// A message from the client of Exec or Tunnel. Only the first message names the session's destination.
trait SessionRequest: prost::Name + Default + Send + 'static {
    fn task_and_replica(&self) -> (&str, &str);
    /// Returns the command or port to connect to. `None` stands for an SSH connection, which this server's gateway
    /// serves itself.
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
        check_exec_command(&self.command).at_field("command")?;
        Ok(Some(SessionTarget::Command {
            argv: self.command.clone(),
            terminal: self.terminal.as_ref().map(to_terminal_size),
        }))
    }

    fn into_inputs(self) -> Vec<SessionInput> {
        let resize = self.terminal.as_ref().map(to_terminal_size).map(SessionInput::Resize);
        resize.into_iter().chain(data_input(self.stdin)).collect()
    }
}

impl SessionRequest for TunnelRequest {
    fn task_and_replica(&self) -> (&str, &str) {
        (&self.task_id, &self.replica)
    }

    fn target(&self) -> Result<Option<SessionTarget>> {
        match (self.ssh, u16::try_from(self.port)) {
            (true, Ok(0)) => Ok(None),
            (true, _) => Err(Error::invalid("port", "cannot be set together with `ssh`")),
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
    open_session(api, request, |output| match output {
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
    open_session(api, request, |output| match output {
        Some(SessionOutput::Data(data)) => TunnelResponse { data: data.into(), finished: false },
        other => TunnelResponse { data: Vec::new(), finished: other == Some(SessionOutput::PortEof) },
    })
    .await
}

/// Authorizes and opens the session that the client's first message names. `to_response` builds each reply message. Its
/// argument is `None` for the first reply, which says that the session is open, and for heartbeats.
async fn open_session<R: SessionRequest, T: prost::Message + 'static>(
    api: &Arc<Api>,
    request: Request<Streaming<R>>,
    to_response: fn(Option<SessionOutput>) -> T,
) -> Result<ResponseStream<T>, Status> {
    let output_account = output_account(&request)?;
    let (metadata, extensions, mut requests) = request.into_parts();
    let first = requests.message().await?.unwrap_or_default();
    let (caller, first) = caller_and_message(Request::from_parts(metadata, extensions, first))?;

    let (id, replica_name) = first.task_and_replica();
    let target = first.target();
    let audit_suffix = match &target {
        Ok(Some(SessionTarget::Command { argv, .. })) => command_audit_suffix(argv),
        Ok(Some(SessionTarget::Port(port))) => format!(", port {port}"),
        Ok(None) => ", by SSH".into(),
        Err(_) => String::new(),
    };
    let (task, audit_entry) = api
        .resolve_task_with_audit_entry(&caller, None, ("task_id", id), |id| format!("task {id}{audit_suffix}"))
        .await?;
    let authorize = async {
        check_single_line(replica_name, 63).at_field("replica")?;
        let permit = caller.authorize_exec(&task)?;
        let target = target?;
        let slot = api.access.user_limiter.acquire_stream_slot(caller.user())?;
        let replica = api.gateway.find_running_replica(permit, replica_name).await?;
        Ok((slot, replica, target))
    };
    let (slot, replica, target) = api.audit_if_refused(audit_entry.clone(), authorize.await).await?;
    api.store.record_audit_entry(audit_entry, None).await?;

    // Access is checked for each message. A refusal or an unreadable message ends the whole session, not only its
    // input.
    let check_access = move |caller: &Caller| caller.authorize_exec(&task).map(drop);
    let (input_error_sender, mut input_errors) = mpsc::unbounded();
    let unreadable = |_| Error::invalid("request", "a later message could not be read; is it within the size limit?");
    let requests = stream::once(ready(Ok(first))).chain(requests).map_err(unreadable);
    let requests = api.access.watch_caller(&caller).forward_while_authorized(check_access.clone(), requests);
    let inputs = requests.flat_map(move |request| match request {
        Ok(request) => stream::iter(request.into_inputs()).left_stream(),
        Err(error) => {
            let _ = input_error_sender.unbounded_send(error);
            // The input stays open, so that the replica does not mistake the error for a normal end of input.
            stream::pending().right_stream()
        }
    });

    let access_lost = api.access.watch_caller(&caller).wait_for_access_loss(check_access.clone());
    let replica_stopped = api.gateway.wait_for_session_end(&replica);
    let termination = async move {
        tokio::select! {
            error = access_lost => error,
            error = replica_stopped => error,
            Some(error) = input_errors.next() => error,
        }
    };

    let outputs = match target {
        Some(target) => api.gateway.open_session(&replica, target, inputs.boxed()).await?,
        None => api.gateway.serve_ssh(replica, caller.clone(), inputs.boxed()),
    };
    let outputs = forward_output_until(termination, outputs);
    let messages = with_heartbeats(outputs, HeartbeatTimer::new(api.heartbeat_interval)).map_ok(to_response);
    Ok(api.guarded_response_stream(slot, &caller, output_account, check_access, messages))
}

/// Describes a command for the audit log. Only the program is named, because the arguments may hold passwords.
pub fn command_audit_suffix(argv: &[String]) -> String {
    argv.first().map(|program| format!(", to run {}", excerpt(program, 100))).unwrap_or_default()
}

/// Forwards `outputs` until `termination` resolves, and then yields the error from `termination`. A separate Tokio task
/// owns `outputs` and drops it at that moment, so the session ends even while the client reads nothing.
fn forward_output_until(
    termination: impl Future<Output = Error> + Send + 'static,
    outputs: SessionOutputStream,
) -> impl Stream<Item = Result<SessionOutput>> {
    let (sender, receiver) = mpsc::channel(0);
    let session = AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::select! {
            _ = outputs.err_into().map(Ok).forward(sender) => None,
            error = termination => Some(error),
        }
    }));
    let final_error = stream::once(session).filter_map(|joined| {
        let error = joined.unwrap_or_else(|error| Some(Error::internal(error)));
        ready(error.map(Err))
    });
    receiver.chain(final_error)
}

/// Wraps each output in `Some`, and yields `None` at the start and whenever a heartbeat is due.
pub fn with_heartbeats(
    outputs: impl Stream<Item = Result<SessionOutput>> + Send + 'static,
    mut heartbeat_timer: HeartbeatTimer,
) -> impl Stream<Item = Result<Option<SessionOutput>>> {
    let mut outputs = outputs.boxed();
    async_stream::try_stream! {
        yield None;
        loop {
            let mut next = None;
            heartbeat_timer.wait_or_heartbeat(async { next = Some(outputs.next().await) }).await;
            match next {
                Some(Some(output)) => {
                    yield Some(output?);
                    heartbeat_timer.reset();
                }
                Some(None) => break,
                None => yield None,
            }
        }
    }
}
