//! Accepts and serves the connections of one port.
//!
//! The main port serves gRPC, the dashboard, and the gateway, which is the HTTP proxy to tasks' endpoints (their named
//! HTTP ports). A request whose host name belongs to an endpoint goes to the gateway. Of the other requests, gRPC
//! requests go to the API, and the rest go to the dashboard.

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
    dashboard::ConnectionSlot,
    tls::{self, ReloadingTlsAcceptor},
};
use crate::{
    auth::{ConnectionPeer, MAX_FRAME_BYTES, ReplyReset},
    domain::{Error, Result},
    gateway::Gateway,
};

const NO_PAGE_MESSAGE: &str = "Marshalyard: this host has no pages. `yard open ID` opens a task's page.\n";

const TOO_MANY_CONNECTIONS_MESSAGE: &str =
    "the server has as many connections as limits.connections and its limit on open files allow; call again";
/// How many connections past the limit may be open at once to receive an error message. Further connections are closed.
const MAX_REFUSED_CONNECTIONS: usize = 16;
/// How long a connection past the limit is kept open.
const REFUSED_CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);

tokio::task_local! {
    /// The cancellation token of the Tokio task that serves the current request. Such a task serves one HTTP/2 stream,
    /// or one HTTP/1 connection.
    static REPLY_RESET: ReplyReset;
}

/// Runs `work` until it ends, or until the server aborts one of its replies by cancelling [`REPLY_RESET`].
async fn run_until_reply_reset(work: impl Future) {
    let reset = ReplyReset::default();
    REPLY_RESET.scope(reset.clone(), reset.0.run_until_cancelled(work)).await;
}

/// Runs each HTTP/2 stream in a Tokio task that can be cancelled. hyper offers no other way to end a reply that the
/// client is not reading.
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
    Main {
        gateway: Arc<Gateway>,
        grpc_routes: Router,
        dashboard_routes: Router,
    },
    GatewayOnly(Arc<Gateway>),
    Telemetry(Router),
    /// Answers every request with the reason for refusing it. This serves connections past the limit on connections.
    TooManyConnections,
}

impl ListenerService {
    async fn handle_request(self, mut request: Request<Body>) -> Result<Response, Infallible> {
        request.extensions_mut().insert(REPLY_RESET.get());
        if let Self::Main { gateway, .. } | Self::GatewayOnly(gateway) = &self
            && let Some(origin) = gateway.endpoint_origin(&request)
        {
            return Ok(gateway.handle_http_request(origin, request).await);
        }

        let is_grpc = request
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|content_type| content_type.as_bytes().starts_with(b"application/grpc"));
        match self {
            // A browser sends a CORS preflight request before a gRPC-Web call.
            Self::Main { grpc_routes, .. } if is_grpc || request.method() == Method::OPTIONS => {
                grpc_routes.oneshot(request).await
            }
            Self::Main { dashboard_routes, .. } => dashboard_routes.oneshot(request).await,
            Self::Telemetry(routes) => routes.oneshot(request).await,
            Self::TooManyConnections if is_grpc => Ok(Status::unavailable(TOO_MANY_CONNECTIONS_MESSAGE).into_http()),
            Self::TooManyConnections => {
                let message = format!("Marshalyard: {TOO_MANY_CONNECTIONS_MESSAGE}\n");
                Ok((StatusCode::SERVICE_UNAVAILABLE, message).into_response())
            }
            Self::GatewayOnly(_) => Ok((StatusCode::NOT_FOUND, NO_PAGE_MESSAGE).into_response()),
        }
    }
}

/// A bound TCP port.
pub struct PortListener {
    pub address: SocketAddr,
    incoming: TcpIncoming,
    transport: Arc<ConnectionTransport>,
}

/// The TLS and HTTP settings for the connections of one port.
struct ConnectionTransport {
    tls: Option<ReloadingTlsAcceptor>,
    http: Builder<ResettableExecutor>,
    /// How long a client has to send its first byte and finish the TLS handshake.
    handshake_timeout: Duration,
}

impl PortListener {
    /// Binds `address`. `config_key` is the setting that the address came from, and is named in errors.
    pub fn bind(
        config_key: &str,
        address: SocketAddr,
        tls: Option<tls::ServerTlsSettings>,
        config: &ServerSettings,
    ) -> Result<Self> {
        let bind_error =
            |error| Error::invalid(config_key, format!("cannot listen on {address}: {error}; choose another address"));
        let grpc = &config.grpc;
        let tls = tls.map(ReloadingTlsAcceptor::load).transpose()?;
        let incoming = TcpIncoming::bind(address).map_err(bind_error)?;
        let incoming =
            incoming.with_nodelay(Some(true)).with_keepalive(Some(grpc.keepalive.max(Duration::from_secs(1))));

        let mut http = Builder::new(ResettableExecutor);
        http.http1().timer(TokioTimer::new()).header_read_timeout(grpc.call_timeout);
        http.http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(grpc.keepalive)
            // The send buffer is kept small, because it does not count towards `limits.buffered_output`.
            .max_send_buf_size(2 * MAX_FRAME_BYTES)
            // By default one stream that is not read could take its connection's whole window.
            .initial_stream_window_size(1 << 20)
            .initial_connection_window_size(32 << 20)
            // The limit on streams that matters is enforced for each user. This limit for a connection is higher,
            // because a service mesh carries many users' streams on one connection.
            .max_concurrent_streams(u32::try_from(config.limits.streams_per_user + 1000).ok());

        Ok(Self {
            address: incoming.local_addr().map_err(bind_error)?,
            incoming,
            transport: ConnectionTransport { tls, http, handshake_timeout: grpc.call_timeout }.into(),
        })
    }

    /// Accepts and serves connections, each of which holds one permit of `connection_slots`. After `shutdown` is
    /// cancelled no more requests are accepted, and the function returns when the open requests are answered.
    pub async fn serve(self, service: ListenerService, connection_slots: Arc<Semaphore>, shutdown: CancellationToken) {
        let mut sockets = Box::pin(self.incoming.take_until(shutdown.cancelled()));
        let mut connections = JoinSet::new();
        let mut refusals = JoinSet::new();
        while let Some(accepted) = sockets.next().await {
            while refusals.try_join_next().is_some() {}
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok(socket) if let Ok(slot) = connection_slots.clone().try_acquire_owned() => {
                    let slot = Some(ConnectionSlot { _permit: slot.into() });
                    let connection =
                        self.transport.clone().serve_connection(socket, service.clone(), slot, shutdown.clone());
                    connections.spawn(run_until_reply_reset(connection));
                }
                Ok(socket) if refusals.len() < MAX_REFUSED_CONNECTIONS => {
                    tracing::debug!("refusing a connection: too many are open");
                    let connection = self.transport.clone().serve_connection(
                        socket,
                        ListenerService::TooManyConnections,
                        None,
                        shutdown.clone(),
                    );
                    refusals.spawn(timeout(REFUSED_CONNECTION_TIMEOUT, run_until_reply_reset(connection)));
                }
                Ok(_) => tracing::debug!("closing a connection: too many are open"),
                Err(error) => {
                    // The process has most likely run out of file descriptors.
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
    /// Serves one connection until it closes. The result is an `Option` only so that `?` can return early.
    async fn serve_connection(
        self: Arc<Self>,
        socket: TcpStream,
        service: ListenerService,
        slot: Option<ConnectionSlot>,
        shutdown: CancellationToken,
    ) -> Option<()> {
        let from = socket.peer_addr().ok()?.ip();
        let to = socket.local_addr().ok()?.ip();
        let handshake = async {
            socket.peek(&mut [0]).await?;
            let Some(tls) = &self.tls else { return Ok((ConnectionPeer::new(from, to, None), Either::Left(socket))) };
            let socket = tls.current_acceptor().accept(socket).await?;
            let certificate = socket.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let peer = ConnectionPeer::new(from, to, certificate.map(AsRef::as_ref));
            std::io::Result::Ok((peer, Either::Right(Box::new(socket))))
        };
        let accepted = shutdown.run_until_cancelled(timeout(self.handshake_timeout, handshake)).await?.ok()?;
        let (peer, socket) = accepted.inspect_err(|error| tracing::debug!(%from, %error, "a handshake failed")).ok()?;

        let peer = Arc::new(peer);
        let handler = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer.clone());
            if let Some(slot) = &slot {
                request.extensions_mut().insert(slot.clone());
            }
            service.clone().handle_request(request.map(Body::new))
        });
        let mut connection = std::pin::pin!(self.http.serve_connection_with_upgrades(TokioIo::new(socket), handler));
        if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            connection.await.ok()?;
        }
        Some(())
    }
}
