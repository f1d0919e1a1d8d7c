//! A layer between the server's real kube client and the real API, for faults that a cluster will not produce on
//! demand.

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
    support::wait_until,
    tripwire::{Tripwire, Verdict},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Call {
    CreatePod,
    ListPods,
    WatchPods,
    /// The kubelet's log.
    Log,
    /// A command in the sidecar that keeps a pod's output.
    Spool,
    Other,
}

pub const CALLS: [Call; 6] = [Call::CreatePod, Call::ListPods, Call::WatchPods, Call::Log, Call::Spool, Call::Other];

#[derive(Clone)]
pub enum Fault {
    /// Answers with this status, and passes nothing on.
    Refuse(u16, Value),
    /// Answers OK with this and then stays silent, and passes nothing on.
    Stall(String),
    /// Passes the call on, and never answers.
    LoseReply,
    /// Passes the call on only once the token is cancelled, even if its caller has given up.
    Delay(CancellationToken),
    Rewrite(fn(&mut Value)),
    /// Lets a WebSocket open, and then passes nothing on.
    FallSilent,
    /// Breaks the response after so many bytes.
    Cut(usize),
}

pub fn status(code: u16, message: &str) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": message})
}

impl Fault {
    pub fn refuse(code: u16, message: &str) -> Self {
        Self::Refuse(code, status(code, message))
    }
}

#[derive(Default)]
struct State {
    /// Each with the number of calls that it has left to hit.
    faults: Vec<(Call, Fault, usize)>,
    /// Every call so far, whether a fault hit it, and the token that breaks its response.
    calls: Vec<(Call, bool, CancellationToken)>,
    created: usize,
    tripwire: Arc<Tripwire>,
}

pub struct Proxy {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    _accepting: AbortOnDropHandle<()>,
}

pub const ALWAYS: usize = usize::MAX;

type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, BoxError>>>;

impl Proxy {
    pub async fn start(cluster: kube::Client) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, state) = (listener.local_addr().unwrap(), Arc::<Mutex<State>>::default());
        let shared = state.clone();
        let service = hyper::service::service_fn(move |request| {
            let answer = tokio::spawn(answer(cluster.clone(), shared.clone(), request));
            async { Ok::<_, Infallible>(answer.await.unwrap()) }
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

    /// Hits the next `times` such calls that no earlier fault hits.
    pub fn inject(&self, call: Call, times: usize, fault: Fault) {
        self.state.lock().unwrap().faults.push((call, fault, times));
    }

    /// It sees every call that is no read.
    pub fn tripwire(&self) -> Arc<Tripwire> {
        self.state.lock().unwrap().tripwire.clone()
    }

    pub fn heal(&self) {
        self.state.lock().unwrap().faults.clear();
    }

    /// Breaks the responses that are under way.
    pub fn break_open(&self, call: Call) {
        self.state
            .lock()
            .unwrap()
            .calls
            .iter()
            .filter(|(kind, ..)| *kind == call)
            .for_each(|(.., broken)| broken.cancel());
    }

    pub fn count(&self, call: Call) -> usize {
        self.state.lock().unwrap().calls.iter().filter(|(kind, ..)| *kind == call).count()
    }

    /// How many pods the cluster has really created.
    pub fn created(&self) -> usize {
        self.state.lock().unwrap().created
    }

    pub fn hits(&self) -> usize {
        self.state.lock().unwrap().calls.iter().filter(|(_, hit, _)| *hit).count()
    }

    pub async fn has_hit(&self, total: usize) {
        wait_until("a call to meet its fault", async || self.hits() >= total).await;
    }
}

fn classify<B>(request: &Request<B>) -> Call {
    let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
    match (request.method(), path.rsplit('/').next()) {
        // Other people's pods.
        _ if path == "/api/v1/pods" => Call::Other,
        (&Method::POST, Some("pods")) => Call::CreatePod,
        (&Method::GET, Some("pods")) if query.contains("watch=true") => Call::WatchPods,
        (&Method::GET, Some("pods")) => Call::ListPods,
        (_, Some("log")) => Call::Log,
        (_, Some("exec")) if query.contains("container=log-spool") => Call::Spool,
        _ => Call::Other,
    }
}

async fn answer(cluster: kube::Client, state: Arc<Mutex<State>>, mut request: Request<Incoming>) -> Response<Body> {
    let (call, broken) = (classify(&request), CancellationToken::new());
    let fault = {
        let mut state = state.lock().unwrap();
        let fault =
            state.faults.iter_mut().find(|(kind, _, left)| *kind == call && *left > 0).map(|(_, fault, left)| {
                *left -= 1;
                fault.clone()
            });
        state.calls.push((call, fault.is_some(), broken.clone()));
        fault
    };
    let response_broken = broken.clone();
    let respond = |code: u16, mut data: BoxStream<'static, Result<Bytes, BoxError>>| {
        let body = async_stream::try_stream! {
            while let Some(bytes) = response_broken.run_until_cancelled(data.try_next()).await.ok_or("broken on purpose")?? {
                yield Frame::data(bytes);
            }
        };
        Response::builder().status(code).body(StreamBody::new(body.boxed())).unwrap()
    };
    let text = |text: String| stream::iter([Ok(Bytes::from(text))]);

    let near = upgrade::on(&mut request);
    let (mut head, body) = request.into_parts();
    let mut body = body.collect().await.map(|body| body.to_bytes().to_vec()).unwrap_or_default();
    head.headers.remove(http::header::HOST);
    head.headers.remove(http::header::CONTENT_LENGTH);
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
    let tripwire = state.lock().unwrap().tripwire.clone();
    let verdict = if head.method == Method::GET { Verdict::Pass } else { tripwire.judge() };
    if let Verdict::Drop = verdict {
        return respond(502, stream::empty().boxed());
    }
    let response = cluster.send(Request::from_parts(head, body.into())).await;
    if let Verdict::Last(server) = verdict {
        tripwire.trip(server);
    }
    let mut response = match response {
        Ok(response) => response,
        Err(error) => return respond(502, text(error.to_string()).boxed()),
    };
    let code = response.status().as_u16();
    if code == 101 {
        let far = upgrade::on(&mut response);
        tokio::spawn(async move {
            let (near, far) = tokio::try_join!(near, far).ok()?;
            let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(near));
            let (from_cluster, mut to_cluster) = tokio::io::split(TokioIo::new(far));
            let mut from_cluster =
                from_cluster.take(if let Some(Fault::Cut(bytes)) = fault { bytes as u64 } else { u64::MAX });
            tokio::select! {
                _ = tokio::io::copy(&mut from_server, &mut to_cluster) => {}
                _ = tokio::io::copy(&mut from_cluster, &mut to_server), if !matches!(fault, Some(Fault::FallSilent)) => {}
                () = broken.cancelled() => {}
            }
            Some(())
        });
        return response.map(|_| StreamBody::new(stream::empty().boxed()));
    }
    state.lock().unwrap().created += usize::from(call == Call::CreatePod && code == 201);
    let mut data = response.into_body().into_data_stream().map_err(BoxError::from).boxed();
    match fault {
        Some(Fault::LoseReply) => std::future::pending().await,
        Some(Fault::Cut(mut left)) => {
            let cut = async_stream::try_stream! {
                while let Some(mut bytes) = data.try_next().await? {
                    bytes.truncate(left);
                    left -= bytes.len();
                    yield bytes;
                    if left == 0 {
                        // Lets what was sent be flushed.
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
