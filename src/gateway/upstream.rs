//! Sends HTTP requests to a replica's port, over pooled connections.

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

/// Two HTTP clients, which differ in how long they keep an idle connection.
pub struct UpstreamClients {
    /// The client for Jupyter. Jupyter leaves an idle connection open for an hour, so this client can safely keep an
    /// idle connection for 90 seconds.
    long_keepalive: Client<ReplicaConnector, Body>,
    /// The client for all other servers. Through a forwarded port, the client learns late that the server has closed a
    /// connection. So this client drops an idle connection before any common server would close it.
    short_keepalive: Client<ReplicaConnector, Body>,
}

impl UpstreamClients {
    pub fn new(launcher: &Arc<dyn Launcher>) -> Self {
        let build_client = |idle_timeout: Duration| {
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(idle_timeout)
                .pool_max_idle_per_host(8)
                .set_host(false)
                .build(ReplicaConnector(launcher.clone()))
        };
        Self {
            long_keepalive: build_client(Duration::from_secs(90)),
            short_keepalive: build_client(Duration::from_millis(1500)),
        }
    }
}

impl Gateway {
    /// Sends a request to a port of the replica, and adds Jupyter's token if the port is Jupyter's. The error is a
    /// message for the user.
    pub(super) async fn send_to_replica(
        &self,
        task: &Task,
        replica: &ReplicaHandle,
        port: u16,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, String> {
        let is_jupyter =
            task.kind() == TaskKind::Notebook && task.builtin_port().is_some_and(|builtin| builtin.number() == port);
        if is_jupyter {
            let token = format!("token {}", self.store.keys().notebook_token(replica.attempt));
            let header = HeaderValue::try_from(token).map_err(|error| error.to_string())?;
            request.headers_mut().insert(AUTHORIZATION, header);
        }

        // The pool keys its connections by the authority, and `ReplicaConnector` reads the replica and the port from
        // the authority too.
        let authority = format!("{}.{}:{port}", replica.object_name(), replica.namespace);
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme("http").authority(authority).path_and_query(path).build();
        *request.uri_mut() = uri.map_err(|error| error.to_string())?;
        *request.version_mut() = Version::HTTP_11;

        let client = if is_jupyter { &self.upstream.long_keepalive } else { &self.upstream.short_keepalive };
        client.request(request).await.map_err(|error| describe_upstream_error(&error, port))
    }
}

/// Turns the root cause of a failed request into a message for the user.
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

/// Connects, through the launcher, to the replica that a URI of the form `http://OBJECT.NAMESPACE:PORT` names.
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
        let launcher = self.0.clone();
        let host = uri.host().and_then(|host| host.split_once('.'));
        let destination =
            host.and_then(|(name, namespace)| ReplicaHandle::from_object_name(namespace, name)).zip(uri.port_u16());
        async move {
            let (replica, port) =
                destination.ok_or_else(|| LaunchError::Transient(format!("{uri} names no replica")))?;
            launcher.connect_to_port(&replica, port).await.map(TokioIo::new)
        }
        .boxed()
    }
}
