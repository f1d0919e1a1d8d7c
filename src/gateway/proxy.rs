//! Proxies HTTP and WebSockets between a client and an endpoint, which is a named port of a task. Bodies are streamed,
//! and paths keep their encoding.

use std::sync::Arc;

use axum::{
    body::{Body, HttpBody},
    response::{IntoResponse, Response},
};
use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, header::*};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{io::copy_bidirectional_with_sizes, sync::OwnedSemaphorePermit};
use tokio_util::{
    io::{InspectReader, InspectWriter},
    task::AbortOnDropHandle,
};

use super::{
    EndpointOrigin, Gateway,
    http_auth::{LOGIN_LINK_PATH, sanitize_response_cookies},
};
use crate::{
    domain::{Error, Result, lifecycle::wrong_state_error, tenancy::access::Caller},
    launcher::{ReplicaHandle, local, session::CHUNK_BYTES},
    proto::{Task, TaskKind},
    store::TaskActivity,
};

/// The headers that apply to a single connection and are not forwarded. `Connection` can name more.
const HOP_BY_HOP_HEADERS: [&str; 9] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// The state of an authorized request. It lives as long as the request's body, the response's body or the WebSocket is
/// being relayed.
#[derive(Clone)]
struct ProxiedRequest {
    /// Records use of the task, which postpones its idle timeout.
    activity: Arc<TaskActivity>,
    /// Resolves when the request must be cut off, with the reason: the caller has lost access, the replica has stopped,
    /// or the server is shutting down.
    termination: Shared<BoxFuture<'static, Error>>,
    /// What the request takes of the limits: one of the user's open streams, and one file descriptor from both the
    /// user's share and the server's.
    _permits: Arc<(OwnedSemaphorePermit, [OwnedSemaphorePermit; 2])>,
}

/// Lets only cluster admins open an unconfined notebook: one that runs as a local process, and is not kept from the
/// rest of the machine. Whoever uses such a notebook can read everything that the server can.
fn require_admin_for_unconfined_notebook(caller: &Caller, task: &Task) -> Result<()> {
    if task.kind() != TaskKind::Notebook || caller.directory().is_cluster_admin(caller.user()) {
        return Ok(());
    }
    let local_attempt = task.attempts.last().filter(|attempt| attempt.launcher == local::LAUNCHER_NAME);
    let mut replicas = local_attempt.into_iter().flat_map(|attempt| &attempt.replicas);
    if task.ready && !replicas.all(|replica| local::is_confined(&replica.definition)) {
        return Err(Error::PermissionDenied(
            "this notebook was started unconfined, so only a cluster admin may open it. \
             If its owner is not a cluster admin, pause and resume the notebook"
                .into(),
        ));
    }
    Ok(())
}

impl Gateway {
    /// Answers a request to an endpoint's origin: it redeems a login link, or proxies the request.
    pub async fn handle_http_request(&self, origin: EndpointOrigin, request: Request<Body>) -> Response {
        let response = match request.uri().path() {
            LOGIN_LINK_PATH => self.handle_login_link(&origin, request).await,
            _ => self.proxy_to_endpoint(&origin, request).await,
        };
        response.unwrap_or_else(error_response)
    }

    /// Exchanges a login link for a session cookie, and redirects the browser to the endpoint's root.
    async fn handle_login_link(&self, origin: &EndpointOrigin, request: Request<Body>) -> Result<Response> {
        // A client that only inspects the link, with HEAD for example, must not use it up.
        if request.method() != Method::GET {
            return Ok((StatusCode::METHOD_NOT_ALLOWED, [(ALLOW, "GET")]).into_response());
        }
        let secret = request.uri().query().unwrap_or_default().to_owned();
        let cookie = self.redeem_login_link(origin, &secret).await?;
        let headers = [(SET_COOKIE, &*cookie), (LOCATION, "/"), (CACHE_CONTROL, "no-store")];
        Ok((StatusCode::SEE_OTHER, headers).into_response())
    }

    /// Authenticates and authorizes a request, forwards it to the endpoint's replica, and relays the response.
    async fn proxy_to_endpoint(&self, origin: &EndpointOrigin, request: Request<Body>) -> Result<Response> {
        let (mut request, body) = request.into_parts();
        let caller = self.authenticate_request(origin, &mut request).await?;
        let identity = self.access.resolve_task(&caller, None, "host", &origin.task.to_string()).await?;
        let permit = caller.authorize_endpoint_access(&identity)?.to_read_permit();

        let task = self.store.get_task(&permit).await?;
        let port = task.find_port(&origin.endpoint)?;
        require_admin_for_unconfined_notebook(&caller, &task)?;
        let replica = ReplicaHandle::in_latest_attempt(&task, port.replica()).filter(|_| task.ready);
        let replica = replica.ok_or_else(|| {
            wrong_state_error(&task, &format!("this {} is not ready. {}", task.kind().as_str(), task.message))
        })?;

        let access_lost = self
            .access
            .watch_caller(&caller)
            .wait_for_access_loss(move |caller| caller.authorize_endpoint_access(&identity).map(drop));
        let replica_stopped = self.wait_for_replica_stop(permit, replica.clone());
        let shutdown = self.shutdown.clone();
        // The watcher is a separate Tokio task because it reads the store. If a body polled the watcher, a stalled
        // client could suspend the watcher in the middle of a read.
        let watcher = tokio::spawn(async move {
            tokio::select! {
                error = access_lost => error,
                error = replica_stopped => error,
                () = shutdown.cancelled() => Error::ShuttingDown,
            }
        });
        let termination = AbortOnDropHandle::new(watcher).map(|joined| joined.unwrap_or_else(Error::internal));

        let limiter = &self.access.user_limiter;
        let stream_slot = limiter.acquire_stream_slot(caller.user())?;
        let file_permits = limiter.acquire_session_files(caller.user(), 1)?;
        let proxied = ProxiedRequest {
            activity: self.store.task_activity(origin.task),
            termination: termination.boxed().shared(),
            _permits: Arc::new((stream_slot, file_permits)),
        };
        // The response counts against the limit on output that is buffered for slow clients.
        let reply_reset = request.extensions.remove().unwrap_or_default();
        let output_account = limiter.output_budget.open_account(caller.user(), reply_reset);

        let wants_websocket =
            request.headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let client_upgrade = request.extensions.remove::<OnUpgrade>().filter(|_| wants_websocket);
        rewrite_hop_by_hop_headers(&mut request.headers, client_upgrade.is_some());
        let host = HeaderValue::from_str(origin.authority.as_str()).map_err(Error::internal)?;
        request.headers.insert(HeaderName::from_static("x-forwarded-host"), host.clone());
        request.headers.insert("x-forwarded-proto", HeaderValue::from_static(self.settings.scheme()));
        request.headers.insert(HOST, host);

        let use_guard = proxied.activity.clone().begin_use();
        let request = Request::from_parts(request, proxied.clone().relay_body(body));
        let upstream_result = tokio::select! {
            result = self.send_to_replica(&task, &replica, port.number(), request) => result,
            error = proxied.termination.clone() => return Err(error),
        };
        let mut response = match upstream_result {
            Ok(response) => response,
            Err(problem) => {
                return Ok(text_response(
                    StatusCode::BAD_GATEWAY,
                    &format!("endpoint {} failed: {problem}", port.name()),
                ));
            }
        };
        drop(use_guard);

        let client_upgrade = client_upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let headers = response.headers_mut();
        rewrite_hop_by_hop_headers(headers, client_upgrade.is_some());
        sanitize_response_cookies(headers);
        // A browser does not always say which origin made a request. With these headers, the browser itself keeps pages
        // of other origins from embedding the response.
        headers.insert("cross-origin-resource-policy", HeaderValue::from_static("same-origin"));
        headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("frame-ancestors 'self'"));

        if let Some(client_upgrade) = client_upgrade {
            tokio::spawn(proxied.clone().relay_websocket(client_upgrade, upgrade::on(&mut response)));
        }
        let (mut response, body) = response.into_parts();
        response.version = Default::default();
        Ok(Response::from_parts(response, output_account.meter_body(proxied.relay_body(Body::new(body)))))
    }
}

impl ProxiedRequest {
    /// Wraps a body so that each chunk counts as use of the task, and the body fails when the request is cut off.
    fn relay_body(self, body: Body) -> Body {
        if body.is_end_stream() {
            return body;
        }
        let mut chunks = body.into_data_stream();
        Body::from_stream(async_stream::stream! {
            let proxied = self;
            loop {
                let chunk = tokio::select! {
                    biased;
                    error = proxied.termination.clone() => break yield Err(axum::Error::new(error)),
                    chunk = chunks.next() => chunk,
                };
                let Some(chunk) = chunk else { break };
                proxied.activity.record_use();
                yield chunk;
            }
        })
    }

    /// Copies bytes in both directions after the upgrade, until the connections close or the request is cut off.
    async fn relay_websocket(self, client: OnUpgrade, endpoint: OnUpgrade) {
        let copy = async {
            let (client, endpoint) = tokio::try_join!(client, endpoint).ok()?;
            let record_use = |_: &[u8]| self.activity.record_use();
            let mut client = InspectReader::new(InspectWriter::new(TokioIo::new(client), record_use), record_use);
            copy_bidirectional_with_sizes(&mut client, &mut TokioIo::new(endpoint), CHUNK_BYTES, CHUNK_BYTES).await.ok()
        };
        tokio::select! {
            biased;
            _ = self.termination.clone() => {}
            _ = copy => {}
        }
    }
}

/// Removes the hop-by-hop headers. For a WebSocket, it adds back the two headers that ask for the upgrade.
fn rewrite_hop_by_hop_headers(headers: &mut HeaderMap, is_websocket: bool) {
    let listed_names =
        headers.get_all(CONNECTION).iter().flat_map(|names| names.to_str().unwrap_or_default().split(','));
    for name in Vec::from_iter(listed_names.chain(HOP_BY_HOP_HEADERS).map(|name| name.trim().to_owned())) {
        headers.remove(name);
    }
    if is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

/// Builds a plain-text response from the gateway itself.
fn text_response(status: StatusCode, text: &str) -> Response {
    let headers = [(X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
    (status, headers, challenge, format!("Marshalyard: {text}\n")).into_response()
}

fn error_response(error: Error) -> Response {
    let status = match error {
        Error::Invalid { .. } | Error::AlreadyExists(_) | Error::OutOfRange(_) => StatusCode::BAD_REQUEST,
        Error::StaleEtag(_) => StatusCode::CONFLICT,
        Error::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
        Error::PermissionDenied(_) => StatusCode::FORBIDDEN,
        Error::NotFound(_) => StatusCode::NOT_FOUND,
        Error::ResourceExhausted(_) | Error::Throttled(_) => StatusCode::TOO_MANY_REQUESTS,
        Error::Refused { .. } | Error::ShuttingDown | Error::Overloaded | Error::Restored => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        Error::IssuerUnavailable(_)
        | Error::LauncherFailed(_)
        | Error::DiskFull(_)
        | Error::BucketUnavailable(_)
        | Error::DatabaseUnavailable(_)
        | Error::Internal(_) => {
            tracing::warn!(%error, "a request to an endpoint failed");
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    text_response(status, &error.client_message())
}
