//! This proxy sits between the server's real kube client and the real Kubernetes API, and injects faults that a cluster
//! will not produce on demand.
//!
//! For example, `proxy.inject(ApiCall::CreatePod, 1, Fault::LoseReply)` lets the next pod be created, but the server
//! never hears the answer. Calls that no fault applies to are forwarded unchanged.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    upgrade,
};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tower::BoxError;

use crate::{
    crash_injector::{CrashInjector, WriteAction},
    support::wait_until,
};

/// The kinds of Kubernetes API call that a fault can be aimed at.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ApiCall {
    CreatePod,
    ListPods,
    WatchPods,
    /// A read of a container's log from the kubelet.
    Log,
    /// An `exec` in the sidecar that keeps the pod's log spool, which is the copy of the output that the server reads.
    Spool,
    Other,
}

pub const ALL_API_CALLS: [ApiCall; 6] =
    [ApiCall::CreatePod, ApiCall::ListPods, ApiCall::WatchPods, ApiCall::Log, ApiCall::Spool, ApiCall::Other];

/// What the proxy does to a call instead of simply forwarding it.
#[derive(Clone)]
pub enum Fault {
    /// Answers with this HTTP code and body, and does not forward the call.
    Refuse(u16, Value),
    /// Answers OK with this text and then stays silent, and does not forward the call.
    Stall(String),
    /// Forwards the call, and never answers.
    LoseReply,
    /// Forwards the call only once the token is cancelled, even if the caller has given up by then.
    Delay(CancellationToken),
    /// Changes the request's JSON body before forwarding it, as a mutating webhook would.
    Rewrite(fn(&mut Value)),
    /// Lets a WebSocket open, and then delivers nothing from the cluster.
    FallSilent,
    /// Breaks the response after this many bytes.
    Cut(usize),
}

/// Builds the `Status` object with which Kubernetes reports a failure.
pub fn failure_status(code: u16, message: &str) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": message})
}

impl Fault {
    /// Returns a `Refuse` fault whose body is a Kubernetes `Status` with this code and message.
    pub fn refuse(code: u16, message: &str) -> Self {
        Self::Refuse(code, failure_status(code, message))
    }
}

/// A fault that applies to the next `remaining` calls of one kind.
struct InjectedFault {
    call: ApiCall,
    fault: Fault,
    remaining: usize,
}

/// A call that the proxy has received.
struct RecordedCall {
    call: ApiCall,
    /// Whether a fault was applied to the call.
    met_fault: bool,
    /// Cancelling this token breaks the call's response.
    broken: CancellationToken,
}

/// What the test and the proxy's request handlers share.
#[derive(Default)]
struct State {
    faults: Vec<InjectedFault>,
    calls: Vec<RecordedCall>,
    pods_created: usize,
    crash_injector: Arc<CrashInjector>,
    high_water_mark_crash_injector: Arc<CrashInjector>,
}

impl State {
    /// Uses up one hit of the earliest injected fault that still applies to this kind of call.
    fn take_fault(&mut self, call: ApiCall) -> Option<Fault> {
        let injected = self.faults.iter_mut().find(|injected| injected.call == call && injected.remaining > 0)?;
        injected.remaining -= 1;
        Some(injected.fault.clone())
    }
}

/// A running proxy, which stops accepting connections when it is dropped.
pub struct Proxy {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    _accepting: AbortOnDropHandle<()>,
}

/// The count to give `Proxy::inject` for a fault that never runs out.
pub const ALWAYS: usize = usize::MAX;

type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, BoxError>>>;

impl Proxy {
    /// Starts a proxy on a free loopback port, which forwards calls through `cluster`.
    pub async fn start(cluster: kube::Client) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let state = Arc::<Mutex<State>>::default();

        let shared_state = state.clone();
        let service = hyper::service::service_fn(move |request| {
            // The request gets its own task, so that it continues even if the caller disconnects.
            let handler = tokio::spawn(handle_request(cluster.clone(), shared_state.clone(), request));
            async { Ok::<_, Infallible>(handler.await.unwrap()) }
        });
        let accepting = tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                connection.set_nodelay(true).unwrap();
                let serving = http1::Builder::new().serve_connection(TokioIo::new(connection), service.clone());
                tokio::spawn(serving.with_upgrades());
            }
        });
        Self { address, state, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Applies `fault` to the next `times` calls of this kind that no earlier fault applies to.
    pub fn inject(&self, call: ApiCall, times: usize, fault: Fault) {
        self.state.lock().unwrap().faults.push(InjectedFault { call, fault, remaining: times });
    }

    /// Returns the crash injector that is told of every call that is not a GET, except for writes of the high-water
    /// mark.
    pub fn crash_injector(&self) -> Arc<CrashInjector> {
        self.state.lock().unwrap().crash_injector.clone()
    }

    /// Returns the crash injector that is told of the writes of the high-water mark. These writes follow a timer, so
    /// they have no fixed place among a job's other writes.
    pub fn high_water_mark_crash_injector(&self) -> Arc<CrashInjector> {
        self.state.lock().unwrap().high_water_mark_crash_injector.clone()
    }

    pub fn clear_faults(&self) {
        self.state.lock().unwrap().faults.clear();
    }

    /// Breaks the responses to calls of this kind that are still being streamed.
    pub fn break_responses(&self, call: ApiCall) {
        let state = self.state.lock().unwrap();
        for recorded in state.calls.iter().filter(|recorded| recorded.call == call) {
            recorded.broken.cancel();
        }
    }

    /// Counts the calls of this kind that the proxy has received.
    pub fn call_count(&self, call: ApiCall) -> usize {
        self.state.lock().unwrap().calls.iter().filter(|recorded| recorded.call == call).count()
    }

    /// Counts the pods that the cluster has really created, whatever the server was told.
    pub fn pods_created(&self) -> usize {
        self.state.lock().unwrap().pods_created
    }

    /// Counts the calls to which a fault has been applied.
    pub fn fault_hits(&self) -> usize {
        self.state.lock().unwrap().calls.iter().filter(|recorded| recorded.met_fault).count()
    }

    /// Waits until faults have been applied to at least `total` calls since the proxy started.
    pub async fn wait_for_fault_hits(&self, total: usize) {
        wait_until("a call to meet its fault", async || self.fault_hits() >= total).await;
    }
}

fn classify<B>(request: &Request<B>) -> ApiCall {
    let path = request.uri().path();
    let query = request.uri().query().unwrap_or_default();
    match (request.method(), path.rsplit('/').next()) {
        // The server also reads pods across all namespaces, to see what other workloads use. Those calls count as
        // `Other`, so that faults for its own pods do not apply to them.
        _ if path == "/api/v1/pods" => ApiCall::Other,
        (&Method::POST, Some("pods")) => ApiCall::CreatePod,
        (&Method::GET, Some("pods")) if query.contains("watch=true") => ApiCall::WatchPods,
        (&Method::GET, Some("pods")) => ApiCall::ListPods,
        (_, Some("log")) => ApiCall::Log,
        (_, Some("exec")) if query.contains("container=log-spool") => ApiCall::Spool,
        _ => ApiCall::Other,
    }
}

/// Answers one request from the server, applying the fault that is due, if any.
async fn handle_request(
    cluster: kube::Client,
    state: Arc<Mutex<State>>,
    mut request: Request<Incoming>,
) -> Response<Body> {
    let call = classify(&request);
    let broken = CancellationToken::new();
    let fault = {
        let mut state = state.lock().unwrap();
        let fault = state.take_fault(call);
        state.calls.push(RecordedCall { call, met_fault: fault.is_some(), broken: broken.clone() });
        fault
    };

    let response_broken = broken.clone();
    let respond = |code: u16, mut data: BoxStream<'static, Result<Bytes, BoxError>>| {
        let body = async_stream::try_stream! {
            while let Some(bytes) =
                response_broken.run_until_cancelled(data.try_next()).await.ok_or("broken on purpose")??
            {
                yield Frame::data(bytes);
            }
        };
        Response::builder().status(code).body(StreamBody::new(body.boxed())).unwrap()
    };
    let text = |text: String| stream::iter([Ok(Bytes::from(text))]);

    let server_side = upgrade::on(&mut request);
    let (mut head, body) = request.into_parts();
    let mut body = body.collect().await.map(|body| body.to_bytes().to_vec()).unwrap_or_default();
    head.headers.remove(http::header::HOST);
    head.headers.remove(http::header::CONTENT_LENGTH);

    // These faults act before the cluster sees the request.
    match &fault {
        Some(Fault::Refuse(code, status)) => return respond(*code, text(status.to_string()).boxed()),
        Some(Fault::Stall(first)) => return respond(200, text(first.clone()).chain(stream::pending()).boxed()),
        Some(Fault::Delay(released)) => released.cancelled().await,
        Some(Fault::Rewrite(rewrite)) => {
            let mut object = serde_json::from_slice(&body).unwrap();
            rewrite(&mut object);
            body = object.to_string().into();
        }
        _ => {}
    }

    let crash_injector = if head.uri.path().contains("yard-high-water-mark-") {
        state.lock().unwrap().high_water_mark_crash_injector.clone()
    } else {
        state.lock().unwrap().crash_injector.clone()
    };
    let action = if head.method == Method::GET { WriteAction::Forward } else { crash_injector.on_write() };
    if let WriteAction::Discard = action {
        return respond(502, stream::empty().boxed());
    }
    let response = cluster.send(Request::from_parts(head, body.into())).await;
    if let WriteAction::ForwardThenKill(server) = action {
        crash_injector.kill_server(server);
    }
    let mut response = match response {
        Ok(response) => response,
        Err(error) => return respond(502, text(error.to_string()).boxed()),
    };
    let code = response.status().as_u16();

    // The connection becomes a WebSocket, whose bytes are relayed in both directions.
    if code == 101 {
        let cluster_side = upgrade::on(&mut response);
        tokio::spawn(async move {
            let (server_side, cluster_side) = tokio::try_join!(server_side, cluster_side).ok()?;
            let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server_side));
            let (from_cluster, mut to_cluster) = tokio::io::split(TokioIo::new(cluster_side));
            let byte_limit = if let Some(Fault::Cut(bytes)) = fault { bytes as u64 } else { u64::MAX };
            let mut from_cluster = from_cluster.take(byte_limit);
            let is_silent = matches!(fault, Some(Fault::FallSilent));
            tokio::select! {
                _ = tokio::io::copy(&mut from_server, &mut to_cluster) => {}
                _ = tokio::io::copy(&mut from_cluster, &mut to_server), if !is_silent => {}
                () = broken.cancelled() => {}
            }
            Some(())
        });
        return response.map(|_| StreamBody::new(stream::empty().boxed()));
    }

    state.lock().unwrap().pods_created += usize::from(call == ApiCall::CreatePod && code == 201);
    let mut data = response.into_body().into_data_stream().map_err(BoxError::from).boxed();
    // These faults act on the cluster's response.
    match fault {
        Some(Fault::LoseReply) => std::future::pending().await,
        Some(Fault::Cut(mut bytes_left)) => {
            let cut = async_stream::try_stream! {
                while let Some(mut bytes) = data.try_next().await? {
                    bytes.truncate(bytes_left);
                    bytes_left -= bytes.len();
                    yield bytes;
                    if bytes_left == 0 {
                        // Yielding lets the bytes so far be flushed before the connection breaks.
                        tokio::task::yield_now().await;
                        Err("cut on purpose")?;
                    }
                }
            };
            respond(code, cut.boxed())
        }
        _ => respond(code, data),
    }
}
