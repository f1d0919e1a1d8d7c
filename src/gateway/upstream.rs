//! HTTP requests to a replica's port, over connections that are kept for the next.

use std::{
    error::Error as StdError,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::Body;
use futures::{FutureExt, future::BoxFuture};
use http::{HeaderValue, Request, Response, Uri, Version, header::AUTHORIZATION};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{
        Client,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};

use super::Gateway;
use crate::{
    domain::{Error, excerpt},
    launcher::{LaunchError, Launcher, ReplicaHandle, session::PortConnection},
    proto::{Task, TaskKind},
};

pub struct UpstreamClients {
    /// For Jupyter, which keeps a connection for an hour.
    long_keepalive: Client<ReplicaConnector, Body>,
    /// A forwarded port tells late that it was closed, so a connection is dropped before any usual server drops it.
    short_keepalive: Client<ReplicaConnector, Body>,
}

impl UpstreamClients {
    pub fn new(launcher: &Arc<dyn Launcher>) -> Self {
        let [patient, hasty] = [Duration::from_secs(90), Duration::from_millis(1500)].map(|idle| {
            let mut client = Client::builder(TokioExecutor::new());
            client.pool_timer(TokioTimer::new()).pool_idle_timeout(idle).pool_max_idle_per_host(8).set_host(false);
            client.build(ReplicaConnector(launcher.clone()))
        });
        Self { long_keepalive: patient, short_keepalive: hasty }
    }
}

impl Gateway {
    /// Adds Jupyter's token where that is who answers. An error says for people how it failed.
    pub(super) async fn send_to_replica(
        &self,
        task: &Task,
        replica: &ReplicaHandle,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, String> {
        let is_jupyter =
            task.kind() == TaskKind::Notebook && task.builtin_port().is_some_and(|own| own.number() == port);
        if is_jupyter {
            let token = format!("token {}", self.store.keys().notebook_token(replica.attempt));
            request
                .headers_mut()
                .insert(AUTHORIZATION, HeaderValue::try_from(token).map_err(|error| error.to_string())?);
        }
        // The pool keeps connections apart by this.
        let authority = format!("{}.{}:{port}", replica.object_name(), replica.namespace);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme("http").authority(authority).path_and_query(path).build();
        (*request.uri_mut(), *request.version_mut()) = (uri.map_err(|error| error.to_string())?, Version::HTTP_11);
        let client = if is_jupyter { &self.upstream.long_keepalive } else { &self.upstream.short_keepalive };
        client.request(request).await.map_err(|error| describe_upstream_error(&error, port))
    }
}

fn describe_upstream_error(error: &(dyn StdError + 'static), port: u16) -> String {
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    match (cause.downcast_ref(), cause.to_string()) {
        (_, text) if text.to_lowercase().contains("connection refused") => {
            format!("nothing listens on its port {port}")
        }
        (Some(LaunchError::Transient(why) | LaunchError::Forbidden(why)), _) => {
            tracing::warn!(why, "cannot connect to a replica");
            Error::LauncherFailed(why.clone()).client_message()
        }
        (_, text) => excerpt(&text, 300),
    }
}

#[derive(Clone)]
struct ReplicaConnector(Arc<dyn Launcher>);

impl Connection for Box<dyn PortConnection> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl tower::Service<Uri> for ReplicaConnector {
    type Response = TokioIo<Box<dyn PortConnection>>;
    type Error = LaunchError;
    type Future = BoxFuture<'static, Result<Self::Response, LaunchError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), LaunchError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (launcher, host) = (self.0.clone(), uri.host().and_then(|host| host.split_once('.')));
        let place =
            host.and_then(|(name, namespace)| ReplicaHandle::from_object_name(namespace, name)).zip(uri.port_u16());
        async move {
            let (replica, port) = place.ok_or_else(|| LaunchError::Transient(format!("{uri} names no replica")))?;
            launcher.connect_to_port(&replica, port).await.map(TokioIo::new)
        }
        .boxed()
    }
}
