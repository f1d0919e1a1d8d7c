//! A port and its connections. On the main port, a request for an endpoint's host goes to the gateway, and any other
//! to gRPC.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use http::{Method, Request, StatusCode, header::CONTENT_TYPE};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{net::TcpStream, sync::Semaphore, task::JoinSet, time::timeout};
use tokio_util::{either::Either, sync::CancellationToken};
use tonic::{Status, transport::server::TcpIncoming};
use tower::ServiceExt;

use super::{
    ServerSettings,
    tls::{self, ReloadingTlsAcceptor},
};
use crate::{
    auth::{ConnectionPeer, MAX_FRAME_BYTES, ReplyReset},
    domain::{Error, Result},
    gateway::Gateway,
};

const NO_PAGE_MESSAGE: &str = "Marshalyard: this host has no pages. `yard open ID` leads to a task's.\n";

const TOO_MANY_CONNECTIONS_MESSAGE: &str =
    "the server has as many connections as limits.connections and its limit on open files allow; call again";
/// How many connections past the limit are told so at once, and for how long each is kept. Further ones are closed.
const MAX_REFUSED_CONNECTIONS: usize = 16;
const REFUSED_CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);

tokio::task_local! {
    /// What ends the task that serves the current request: an HTTP/2 stream's, or an HTTP/1 connection's.
    static REPLY_RESET: ReplyReset;
}

/// Runs `work` until it ends, or until one of the replies that it sends is reset.
async fn run_until_reply_reset(work: impl Future) {
    let reset = ReplyReset::default();
    REPLY_RESET.scope(reset.clone(), reset.0.run_until_cancelled(work)).await;
}

/// Runs each HTTP/2 stream in a task that can be reset. hyper offers no other way to end a reply that is not being read.
#[derive(Clone)]
struct ResettableExecutor;

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for ResettableExecutor {
    fn execute(&self, stream: F) {
        tokio::spawn(run_until_reply_reset(stream));
    }
}

/// What a port serves.
#[derive(Clone)]
pub enum ListenerService {
    GatewayAndGrpc(Arc<Gateway>, Router),
    GatewayOnly(Arc<Gateway>),
    Telemetry(Router),
    /// For a connection past the limit: every request is told why it is refused.
    TooManyConnections,
}

impl ListenerService {
    async fn handle_request(self, mut request: Request<Body>) -> Result<Response, Infallible> {
        request.extensions_mut().insert(REPLY_RESET.get());
        if let Self::GatewayAndGrpc(gateway, _) | Self::GatewayOnly(gateway) = &self
            && let Some(origin) = gateway.endpoint_origin(&request)
        {
            return Ok(gateway.handle_http_request(origin, request).await);
        }
        let is_grpc =
            request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        match self {
            // A browser asks before it calls.
            Self::GatewayAndGrpc(_, routes) if is_grpc || request.method() == Method::OPTIONS => {
                routes.oneshot(request).await
            }
            Self::Telemetry(routes) => routes.oneshot(request).await,
            Self::TooManyConnections if is_grpc => Ok(Status::unavailable(TOO_MANY_CONNECTIONS_MESSAGE).into_http()),
            Self::TooManyConnections => {
                Ok((StatusCode::SERVICE_UNAVAILABLE, format!("Marshalyard: {TOO_MANY_CONNECTIONS_MESSAGE}\n"))
                    .into_response())
            }
            _ => Ok((StatusCode::NOT_FOUND, NO_PAGE_MESSAGE).into_response()),
        }
    }
}

pub struct PortListener {
    pub address: SocketAddr,
    incoming: TcpIncoming,
    transport: Arc<ConnectionTransport>,
}

/// How its connections are spoken.
struct ConnectionTransport {
    tls: Option<ReloadingTlsAcceptor>,
    http: Builder<ResettableExecutor>,
    /// For a client's first word.
    handshake_timeout: Duration,
}

impl PortListener {
    /// `key` is where the configuration has `address`.
    pub fn bind(
        key: &str,
        address: SocketAddr,
        tls: Option<tls::ServerTlsSettings>,
        config: &ServerSettings,
    ) -> Result<Self> {
        let failed =
            |error| Error::invalid(key, format!("cannot listen on {address}: {error}; choose another address"));
        let (tls, grpc) = (tls.map(ReloadingTlsAcceptor::load).transpose()?, &config.grpc);
        let incoming = TcpIncoming::bind(address).map_err(failed)?;
        let incoming =
            incoming.with_nodelay(Some(true)).with_keepalive(Some(grpc.keepalive.max(Duration::from_secs(1))));
        let mut http = Builder::new(ResettableExecutor);
        http.http1().timer(TokioTimer::new()).header_read_timeout(grpc.call_timeout);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(grpc.keepalive)
            // What the transport holds of a stalled reply is outside `limits.buffered_output`.
            .max_send_buf_size(2 * MAX_FRAME_BYTES)
            // By default one stream that is not read could take its connection's whole window.
            .initial_stream_window_size(1 << 20)
            .initial_connection_window_size(32 << 20)
            // The limit that counts is the one per user; a mesh carries many users' streams on one connection.
            .max_concurrent_streams(u32::try_from(config.limits.streams_per_user + 1000).ok());
        Ok(Self {
            address: incoming.local_addr().map_err(failed)?,
            incoming,
            transport: ConnectionTransport { tls, http, handshake_timeout: grpc.call_timeout }.into(),
        })
    }

    /// Serves one connection for each permit of `connection_slots`. After `shutdown` it takes no more requests, and
    /// returns when the open requests are answered.
    pub async fn serve(self, offer: ListenerService, connection_slots: Arc<Semaphore>, shutdown: CancellationToken) {
        let mut sockets = Box::pin(self.incoming.take_until(shutdown.cancelled()));
        let mut connections = JoinSet::new();
        let mut refusals = JoinSet::new();
        while let Some(accepted) = sockets.next().await {
            while refusals.try_join_next().is_some() {}
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok(socket) if let Ok(slot) = connection_slots.clone().try_acquire_owned() => {
                    let conversation = self.transport.clone().serve_connection(socket, offer.clone(), shutdown.clone());
                    connections.spawn(async move {
                        run_until_reply_reset(conversation).await;
                        drop(slot);
                    });
                }
                Ok(socket) if refusals.len() < MAX_REFUSED_CONNECTIONS => {
                    tracing::debug!("refusing a connection past the limit");
                    let conversation = self.transport.clone().serve_connection(
                        socket,
                        ListenerService::TooManyConnections,
                        shutdown.clone(),
                    );
                    refusals.spawn(timeout(REFUSED_CONNECTION_TIMEOUT, run_until_reply_reset(conversation)));
                }
                Ok(_) => tracing::debug!("closing a connection past the limit"),
                Err(error) => {
                    // Out of descriptors, most likely.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        drop(sockets);
        while connections.join_next().await.is_some() {}
    }
}

impl ConnectionTransport {
    async fn serve_connection(
        self: Arc<Self>,
        socket: TcpStream,
        offer: ListenerService,
        shutdown: CancellationToken,
    ) -> Option<()> {
        let (from, to) = (socket.peer_addr().ok()?.ip(), socket.local_addr().ok()?.ip());
        let greet = async {
            socket.peek(&mut [0]).await?;
            let Some(tls) = &self.tls else { return Ok((ConnectionPeer::new(from, to, None), Either::Left(socket))) };
            let socket = tls.current_acceptor().accept(socket).await?;
            let certificate = socket.get_ref().1.peer_certificates().and_then(<[_]>::first);
            std::io::Result::Ok((
                ConnectionPeer::new(from, to, certificate.map(AsRef::as_ref)),
                Either::Right(Box::new(socket)),
            ))
        };
        let greeted = shutdown.run_until_cancelled(timeout(self.handshake_timeout, greet)).await?.ok()?;
        let (peer, socket) = greeted.inspect_err(|error| tracing::debug!(%from, %error, "a handshake failed")).ok()?;
        let peer = Arc::new(peer);
        let answer = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer.clone());
            offer.clone().handle_request(request.map(Body::new))
        });
        let mut connection = std::pin::pin!(self.http.serve_connection_with_upgrades(TokioIo::new(socket), answer));
        if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            connection.await.ok()?;
        }
        Some(())
    }
}
