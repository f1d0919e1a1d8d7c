//! The one port. A request for an endpoint's host goes to the gateway, and any other to gRPC.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{Router, body::Body, response::IntoResponse};
use futures::StreamExt;
use http::{Request, StatusCode, header::CONTENT_TYPE};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::task::JoinSet;
use tonic::transport::server::TcpIncoming;
use tower::ServiceExt;

use super::config::Grpc;
use crate::{
    api::Api,
    domain::{Error, Result},
};

const NO_PAGE: &str = "Marshalyard: this host speaks gRPC. `yard open ID` leads to a task's pages.\n";

pub fn bind(address: SocketAddr, settings: &Grpc) -> Result<TcpIncoming> {
    let incoming = TcpIncoming::bind(address).map_err(|error| {
        Error::internal(format!("cannot listen on {address}: {error}; choose another with --listen"))
    })?;
    Ok(incoming.with_nodelay(Some(true)).with_keepalive(Some(settings.keepalive.max(Duration::from_secs(1)))))
}

/// After `stopping` it takes no more requests, and returns when those that it has are answered.
pub async fn serve(api: Arc<Api>, grpc: Router, settings: &Grpc, incoming: TcpIncoming, stopping: impl Future) {
    let mut http = Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(settings.call_timeout);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(settings.keepalive)
        // By default one stream that is not read could take its connection's whole window.
        .initial_stream_window_size(1 << 20)
        .initial_connection_window_size(32 << 20)
        // The limit that counts is the one per user; a mesh carries many users' streams on one connection.
        .max_concurrent_streams(u32::try_from(api.limits.streams_per_user + 1000).ok());
    let (gateway, shutdown) = (api.gateway.clone(), api.shutdown.clone());
    let route = service_fn(move |request: Request<Incoming>| {
        let (gateway, grpc, request) = (gateway.clone(), grpc.clone(), request.map(Body::new));
        let is_grpc =
            request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        async move {
            match gateway.origin_of(&request) {
                Some(origin) => Ok::<_, Infallible>(gateway.answer(origin, request).await),
                None if is_grpc => grpc.oneshot(request).await,
                None => Ok((StatusCode::NOT_FOUND, NO_PAGE).into_response()),
            }
        }
    });

    let (mut sockets, mut connections) = (Box::pin(incoming.take_until(stopping)), JoinSet::new());
    while let Some(accepted) = sockets.next().await {
        while connections.try_join_next().is_some() {}
        let Ok(socket) = accepted.inspect_err(|error| tracing::warn!(%error, "cannot accept a connection")) else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let connection = http.serve_connection_with_upgrades(TokioIo::new(socket), route.clone()).into_owned();
        let shutdown = shutdown.clone();
        connections.spawn(async move {
            let mut connection = std::pin::pin!(connection);
            if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        });
    }
    drop(sockets);
    while connections.join_next().await.is_some() {}
}
