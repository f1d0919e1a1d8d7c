//! Exec and Tunnel.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, channel::mpsc, future::ready, stream};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Status, Streaming};

use super::{
    Api, output_account, split,
    streams::{Outgoing, Pulse},
};
use crate::{
    domain::{
        Error, Result,
        access::Caller,
        error::AtField,
        excerpt,
        spec::{check_command, check_line},
    },
    launcher::session::{Inflow, Outflow, Outflows, Size, Target},
    proto::{ExecRequest, ExecResponse, TerminalSize, TunnelRequest, TunnelResponse},
};

/// A request of either stream. Only the first says where it goes.
trait Opening: prost::Name + Default + Send + 'static {
    fn place(&self) -> (&str, &str);
    /// `None` is the server's own SSH.
    fn target(&self) -> Result<Option<Target>>;
    fn inflows(self) -> Vec<Inflow>;
}

fn size(&TerminalSize { columns, rows }: &TerminalSize) -> Size {
    Size::of(columns.into(), rows.into())
}

fn data(data: Vec<u8>) -> Option<Inflow> {
    (!data.is_empty()).then(|| Inflow::Data(data.into()))
}

impl Opening for ExecRequest {
    fn place(&self) -> (&str, &str) {
        (&self.task_id, &self.replica)
    }

    fn target(&self) -> Result<Option<Target>> {
        check_command(&self.command).at("command")?;
        Ok(Some(Target::Command { argv: self.command.clone(), terminal: self.terminal.as_ref().map(size) }))
    }

    fn inflows(self) -> Vec<Inflow> {
        self.terminal.as_ref().map(size).map(Inflow::Resize).into_iter().chain(data(self.stdin)).collect()
    }
}

impl Opening for TunnelRequest {
    fn place(&self) -> (&str, &str) {
        (&self.task_id, &self.replica)
    }

    fn target(&self) -> Result<Option<Target>> {
        match (self.ssh, u16::try_from(self.port)) {
            (true, Ok(0)) => Ok(None),
            (true, _) => Err(Error::invalid("port", "goes without `ssh`")),
            (false, Ok(port @ 1..)) => Ok(Some(Target::Port(port))),
            (false, _) => Err(Error::invalid("port", "must be from 1 to 65535")),
        }
    }

    fn inflows(self) -> Vec<Inflow> {
        data(self.data).into_iter().collect()
    }
}

pub async fn exec(api: &Arc<Api>, request: Request<Streaming<ExecRequest>>) -> Result<Outgoing<ExecResponse>, Status> {
    open(api, request, |outflow| match outflow {
        Some(Outflow::Data(data)) => ExecResponse { stdout: data.into(), ..ExecResponse::default() },
        Some(Outflow::Stderr(data)) => ExecResponse { stderr: data.into(), ..ExecResponse::default() },
        Some(Outflow::Exit(code)) => ExecResponse { exit_code: Some(code), ..ExecResponse::default() },
        Some(Outflow::Finished) | None => ExecResponse::default(),
    })
    .await
}

pub async fn tunnel(
    api: &Arc<Api>,
    request: Request<Streaming<TunnelRequest>>,
) -> Result<Outgoing<TunnelResponse>, Status> {
    open(api, request, |outflow| match outflow {
        Some(Outflow::Data(data)) => TunnelResponse { data: data.into(), finished: false },
        other => TunnelResponse { data: Vec::new(), finished: other == Some(Outflow::Finished) },
    })
    .await
}

/// `message` gets `None` for the first message, and for heartbeats.
async fn open<R: Opening, T: prost::Message + 'static>(
    api: &Arc<Api>,
    request: Request<Streaming<R>>,
    message: fn(Option<Outflow>) -> T,
) -> Result<Outgoing<T>, Status> {
    let output = output_account(&request)?;
    let (metadata, extensions, mut requests) = request.into_parts();
    let first = requests.message().await?.unwrap_or_default();
    let (caller, first) = split(Request::from_parts(metadata, extensions, first))?;
    let ((id, replica), target) = (first.place(), first.target());
    let what = match &target {
        Ok(Some(Target::Command { argv, .. })) => to_run(argv),
        Ok(Some(Target::Port(port))) => format!(", port {port}"),
        Ok(None) => ", by SSH".into(),
        Err(_) => String::new(),
    };
    let (task, deed) = api.aim(&caller, None, ("task_id", id), |id| format!("task {id}{what}")).await?;
    let entry = async {
        check_line(replica, 63).at("replica")?;
        let (permit, target) = (caller.may_enter(&task)?, target?);
        Ok((api.access.shares.slot(caller.user())?, api.gateway.door(permit, replica).await?, target))
    };
    let (slot, door, target) = api.audited(deed.clone(), entry.await).await?;
    api.store.record(deed, None).await?;

    // Each message is checked as it passes. A refusal or a damaged message ends the session, not only its input.
    let (may_stay, (report, mut broken)) =
        (move |caller: &Caller| caller.may_enter(&task).map(drop), mpsc::unbounded());
    let unreadable = |_| Error::invalid("request", "a later message could not be read; is it within the size limit?");
    let requests = stream::once(ready(Ok(first))).chain(requests).map_err(unreadable);
    let inflows = api.access.follow(&caller).guard(may_stay.clone(), requests).flat_map(move |request| match request {
        Ok(request) => stream::iter(request.inflows()).left_stream(),
        Err(error) => {
            let _ = report.unbounded_send(error);
            stream::pending().right_stream()
        }
    });
    let (lost, closed) = (api.access.follow(&caller).lost(may_stay.clone()), api.gateway.closed(&door));
    let end = async move {
        tokio::select! { end = lost => end, end = closed => end, Some(end) = broken.next() => end }
    };
    let outflows = match target {
        Some(target) => api.gateway.open(&door, target, inflows.boxed()).await?,
        None => api.gateway.ssh(door, caller.clone(), inflows.boxed()),
    };
    let messages = with_heartbeats(until(end, outflows), Pulse::new(api.heartbeat)).map_ok(message);
    Ok(api.send(slot, &caller, output, may_stay, messages))
}

/// What the audit log says of a command. Its arguments may hold passwords.
pub fn to_run(argv: &[String]) -> String {
    argv.first().map(|program| format!(", to run {}", excerpt(program, 100))).unwrap_or_default()
}

/// Drops `outflows`, and with that the session, at its `end`: also while the caller reads nothing.
fn until(end: impl Future<Output = Error> + Send + 'static, outflows: Outflows) -> impl Stream<Item = Result<Outflow>> {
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
    outflows: impl Stream<Item = Result<Outflow>> + Send + 'static,
    mut pulse: Pulse,
) -> impl Stream<Item = Result<Option<Outflow>>> {
    let mut outflows = outflows.boxed();
    async_stream::try_stream! {
        yield None;
        loop {
            let mut next = None;
            pulse.wait(async { next = Some(outflows.next().await) }).await;
            match next {
                Some(Some(outflow)) => {
                    yield Some(outflow?);
                    pulse.sent();
                }
                Some(None) => break,
                None => yield None,
            }
        }
    }
}
