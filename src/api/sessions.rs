//! Exec and Tunnel.

use std::sync::Arc;

use futures::{Stream, StreamExt, TryStreamExt, future::ready, stream};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{Request, Status, Streaming};

use super::{
    Api, split,
    streams::{Outgoing, Pulse, guarded},
};
use crate::{
    domain::{
        Error, Result,
        access::Caller,
        error::{AtField, require},
        excerpt,
        spec::check_line,
    },
    launcher::session::{Inflow, Outflow, Size, Target},
    proto::{ExecRequest, ExecResponse, TerminalSize, TunnelRequest, TunnelResponse},
};

/// Kubernetes takes a command in a URL.
const MAX_COMMAND_BYTES: usize = 32 << 10;

/// A request of either stream. Only the first says where it goes.
trait Opening: prost::Name + Default + Send + 'static {
    fn place(&self) -> (&str, &str);
    fn target(&self) -> Result<Target>;
    fn inflows(self) -> Vec<Inflow>;
}

fn size(&TerminalSize { columns, rows }: &TerminalSize) -> Size {
    let fit = |count: i32, usual| u16::try_from(count).ok().filter(|count| *count > 0).unwrap_or(usual);
    Size { columns: fit(columns, 80), rows: fit(rows, 24) }
}

fn data(data: Vec<u8>) -> Option<Inflow> {
    (!data.is_empty()).then(|| Inflow::Data(data.into()))
}

impl Opening for ExecRequest {
    fn place(&self) -> (&str, &str) {
        (&self.task_id, &self.replica)
    }

    fn target(&self) -> Result<Target> {
        let (argv, bytes) = (self.command.clone(), self.command.iter().map(|word| word.len() + 1).sum::<usize>());
        require(argv.first().is_some_and(|program| !program.is_empty()), || "names no program".into()).at("command")?;
        require(bytes <= MAX_COMMAND_BYTES, || "is longer than the limit of 32Ki; send it as input".into())
            .at("command")?;
        require(!argv.iter().any(|word| word.contains('\0')), || "has a NUL character".into()).at("command")?;
        Ok(Target::Command { argv, terminal: self.terminal.as_ref().map(size) })
    }

    fn inflows(self) -> Vec<Inflow> {
        self.terminal.as_ref().map(size).map(Inflow::Resize).into_iter().chain(data(self.stdin)).collect()
    }
}

impl Opening for TunnelRequest {
    fn place(&self) -> (&str, &str) {
        (&self.task_id, &self.replica)
    }

    fn target(&self) -> Result<Target> {
        let port = u16::try_from(self.port).ok().filter(|port| *port > 0);
        port.map(Target::Port).ok_or_else(|| Error::invalid("port", "must be from 1 to 65535"))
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
        None => ExecResponse::default(),
    })
    .await
}

pub async fn tunnel(
    api: &Arc<Api>,
    request: Request<Streaming<TunnelRequest>>,
) -> Result<Outgoing<TunnelResponse>, Status> {
    open(api, request, |outflow| match outflow {
        Some(Outflow::Data(data)) => TunnelResponse { data: data.into() },
        _ => TunnelResponse::default(),
    })
    .await
}

/// `message` gets `None` for the first message, and for heartbeats.
async fn open<R: Opening, T: Send + 'static>(
    api: &Arc<Api>,
    request: Request<Streaming<R>>,
    message: fn(Option<Outflow>) -> T,
) -> Result<Outgoing<T>, Status> {
    let (metadata, extensions, mut requests) = request.into_parts();
    let first = requests.message().await?.unwrap_or_default();
    let (caller, first) = split(Request::from_parts(metadata, extensions, first))?;
    let ((id, replica), target) = (first.place(), first.target());
    // Arguments may hold passwords.
    let what = match &target {
        Ok(Target::Command { argv, .. }) => format!(", to run {}", excerpt(&argv[0], 100)),
        Ok(Target::Port(port)) => format!(", port {port}"),
        Err(_) => String::new(),
    };
    let (task, deed) = api.aim(&caller, None, ("task_id", id), |id| format!("task {id}{what}")).await?;
    let entry = async {
        check_line(replica, 63).at("replica")?;
        let (permit, target) = (caller.may_enter(&task)?, target?);
        Ok((api.streams.slot(caller.user())?, api.gateway.door(permit, replica).await?, target))
    };
    let (slot, door, target) = api.audited(deed.clone(), entry.await).await?;
    api.store.record(deed, None).await?;

    // The input is guarded by itself, since a caller who does not read would never meet the guard of the output.
    // A refusal or a damaged message ends the session, not only its input.
    let (may_stay, broken) = (move |caller: &Caller| caller.may_enter(&task).map(drop), CancellationToken::new());
    let requests = stream::once(ready(Ok(first))).chain(requests).map_err(Error::internal);
    let (inflows, breaks) = (guarded(api.access.follow(&caller), may_stay.clone(), requests), broken.clone());
    let inflows = inflows.flat_map(move |request| match request {
        Ok(request) => stream::iter(request.inflows()).left_stream(),
        Err(_) => {
            breaks.cancel();
            stream::pending().right_stream()
        }
    });
    let mut lost = guarded(api.access.follow(&caller), may_stay.clone(), stream::pending::<Result<()>>()).boxed();
    let outflows =
        until_lost(api.gateway.open(door, target, inflows.boxed()).await?, async move { lost.next().await?.err() });
    let messages = with_heartbeats(outflows, Pulse::new(api.heartbeat), broken).map_ok(message);
    Ok(api.send(slot, &caller, may_stay, messages))
}

/// Drops `outflows`, and with that the session, when `lost` gives an error: also while the caller reads nothing.
fn until_lost(
    outflows: impl Stream<Item = Result<Outflow>> + Send + 'static,
    lost: impl Future<Output = Option<Error>> + Send + 'static,
) -> impl Stream<Item = Result<Outflow>> {
    let (send, received) = futures::channel::mpsc::channel(0);
    let session = AbortOnDropHandle::new(tokio::spawn(async move {
        tokio::select! { _ = outflows.map(Ok).forward(send) => None, error = lost => error }
    }));
    received.chain(
        stream::once(session)
            .filter_map(|ended| ready(ended.unwrap_or_else(|error| Some(Error::internal(error))).map(Err))),
    )
}

fn with_heartbeats(
    outflows: impl Stream<Item = Result<Outflow>> + Send + 'static,
    mut pulse: Pulse,
    broken: CancellationToken,
) -> impl Stream<Item = Result<Option<Outflow>>> {
    let mut outflows = outflows.boxed();
    async_stream::try_stream! {
        yield None;
        loop {
            let mut next = None;
            pulse.wait(async { next = Some(broken.run_until_cancelled(outflows.next()).await) }).await;
            match next {
                Some(Some(Some(outflow))) => {
                    yield Some(outflow?);
                    pulse.sent();
                }
                Some(Some(None)) => break,
                Some(None) => Err(Error::invalid("request", "a later message could not be read; is it within the size limit?"))?,
                None => yield None,
            }
        }
    }
}
