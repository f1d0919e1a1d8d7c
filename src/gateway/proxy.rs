//! Passes HTTP and WebSockets between a visitor and an endpoint. Bodies stream, and paths keep their encoding.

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

/// Headers that are about one connection, beside those that `Connection` names.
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

/// One request that was let in, for as long as any of it flows.
#[derive(Clone)]
struct ProxiedRequest {
    activity: Arc<TaskActivity>,
    /// Why it must end, once it must.
    termination: Shared<BoxFuture<'static, Error>>,
    /// The user's stream slot, and the file descriptor of the connection to the endpoint.
    _permits: Arc<(OwnedSemaphorePermit, [OwnedSemaphorePermit; 2])>,
}

/// Whoever uses a local notebook that is not confined can read all that the server can.
fn require_admin_for_unconfined_notebook(caller: &Caller, task: &Task) -> Result<()> {
    if task.kind() != TaskKind::Notebook || caller.directory().is_cluster_admin(caller.user()) {
        return Ok(());
    }
    let local_attempt = task.attempts.last().filter(|attempt| attempt.launcher == local::LAUNCHER_NAME);
    let mut replicas = local_attempt.into_iter().flat_map(|attempt| &attempt.replicas);
    if task.ready && !replicas.all(|replica| local::is_confined(&replica.definition)) {
        return Err(Error::PermissionDenied(
            "this notebook was started unconfined, so only a cluster admin may open it. \
             If its owner is no cluster admin, pause and resume it"
                .into(),
        ));
    }
    Ok(())
}

impl Gateway {
    pub async fn handle_http_request(&self, origin: EndpointOrigin, request: Request<Body>) -> Response {
        let answer = match request.uri().path() {
            LOGIN_LINK_PATH => self.handle_login_link(&origin, request).await,
            _ => self.proxy_to_endpoint(&origin, request).await,
        };
        answer.unwrap_or_else(error_response)
    }

    async fn handle_login_link(&self, origin: &EndpointOrigin, request: Request<Body>) -> Result<Response> {
        // Whatever only looks at a link must not use it up.
        if request.method() != Method::GET {
            return Ok((StatusCode::METHOD_NOT_ALLOWED, [(ALLOW, "GET")]).into_response());
        }
        let secret = request.uri().query().unwrap_or_default().to_owned();
        let cookie = self.redeem_login_link(origin, &secret).await?;
        Ok((StatusCode::SEE_OTHER, [(SET_COOKIE, &*cookie), (LOCATION, "/"), (CACHE_CONTROL, "no-store")])
            .into_response())
    }

    async fn proxy_to_endpoint(&self, origin: &EndpointOrigin, request: Request<Body>) -> Result<Response> {
        let (mut request, body) = request.into_parts();
        let caller = self.authenticate_request(origin, &mut request).await?;
        let head = self.access.resolve_task(&caller, None, "host", &origin.task.to_string()).await?;
        let permit = caller.authorize_endpoint_access(&head)?.reading();
        let task = self.store.get_task(&permit).await?;
        let port = task.find_port(&origin.endpoint)?;
        require_admin_for_unconfined_notebook(&caller, &task)?;
        let replica = ReplicaHandle::in_latest_attempt(&task, port.replica()).filter(|_| task.ready);
        let replica = replica.ok_or_else(|| {
            wrong_state_error(&task, &format!("this {} is not ready. {}", task.kind().as_str(), task.message))
        })?;

        let lost = self
            .access
            .watch_caller(&caller)
            .wait_for_access_loss(move |caller| caller.authorize_endpoint_access(&head).map(drop));
        let (stopped, shutdown) = (self.wait_for_replica_stop(permit, replica.clone()), self.shutdown.clone());
        let end = async move {
            tokio::select! { end = lost => end, end = stopped => end, () = shutdown.cancelled() => Error::ShuttingDown }
        };
        // A task of its own watches for the end. It reads the store, and a body is not polled while its client is stalled.
        let end = AbortOnDropHandle::new(tokio::spawn(end)).map(|end| end.unwrap_or_else(Error::internal));
        let shares = &self.access.user_limiter;
        let permits = (shares.acquire_stream_slot(caller.user())?, shares.acquire_session_files(caller.user(), 1)?);
        let visit = ProxiedRequest {
            activity: self.store.task_activity(origin.task),
            termination: end.boxed().shared(),
            _permits: permits.into(),
        };
        let output = shares.output_budget.open_account(caller.user(), request.extensions.remove().unwrap_or_default());

        let wants_socket =
            request.headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let visitor = request.extensions.remove::<OnUpgrade>().filter(|_| wants_socket);
        rewrite_hop_by_hop_headers(&mut request.headers, visitor.is_some());
        let host = HeaderValue::from_str(origin.authority.as_str()).map_err(Error::internal)?;
        request.headers.insert(HeaderName::from_static("x-forwarded-host"), host.clone());
        request.headers.insert("x-forwarded-proto", HeaderValue::from_static(self.settings.scheme()));
        request.headers.insert(HOST, host);

        let waiting = visit.activity.clone().begin_use();
        let sent = self.send_to_replica(
            &task,
            &replica,
            port.number(),
            Request::from_parts(request, visit.clone().relay_body(body)),
        );
        let mut response = match tokio::select! { sent = sent => sent, end = visit.termination.clone() => return Err(end) }
        {
            Ok(response) => response,
            Err(why) => {
                return Ok(text_response(StatusCode::BAD_GATEWAY, &format!("endpoint {} failed: {why}", port.name())));
            }
        };
        drop(waiting);

        let visitor = visitor.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let headers = response.headers_mut();
        rewrite_hop_by_hop_headers(headers, visitor.is_some());
        sanitize_response_cookies(headers);
        // For requests whose sender a browser does not name: it then keeps the answer from other origins itself.
        headers.insert("cross-origin-resource-policy", HeaderValue::from_static("same-origin"));
        headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("frame-ancestors 'self'"));
        if let Some(visitor) = visitor {
            tokio::spawn(visit.clone().relay_websocket(visitor, upgrade::on(&mut response)));
        }
        let (mut response, body) = response.into_parts();
        response.version = Default::default();
        Ok(Response::from_parts(response, output.meter_body(visit.relay_body(Body::new(body)))))
    }
}

impl ProxiedRequest {
    fn relay_body(self, body: Body) -> Body {
        if body.is_end_stream() {
            return body;
        }
        let mut chunks = body.into_data_stream();
        Body::from_stream(async_stream::stream! {
            let visit = self;
            loop {
                let chunk = tokio::select! {
                    biased;
                    end = visit.termination.clone() => break yield Err(axum::Error::new(end)),
                    chunk = chunks.next() => chunk,
                };
                let Some(chunk) = chunk else { break };
                visit.activity.record_use();
                yield chunk;
            }
        })
    }

    async fn relay_websocket(self, visitor: OnUpgrade, endpoint: OnUpgrade) {
        let copy = async {
            let (visitor, endpoint) = tokio::try_join!(visitor, endpoint).ok()?;
            let touch = |_: &[u8]| self.activity.record_use();
            let mut visitor = InspectReader::new(InspectWriter::new(TokioIo::new(visitor), touch), touch);
            copy_bidirectional_with_sizes(&mut visitor, &mut TokioIo::new(endpoint), CHUNK_BYTES, CHUNK_BYTES)
                .await
                .ok()
        };
        tokio::select! { biased; _ = self.termination.clone() => {}, _ = copy => {} }
    }
}

fn rewrite_hop_by_hop_headers(headers: &mut HeaderMap, is_socket: bool) {
    let named = headers.get_all(CONNECTION).iter().flat_map(|names| names.to_str().unwrap_or_default().split(','));
    for name in Vec::from_iter(named.chain(HOP_BY_HOP_HEADERS).map(|name| name.trim().to_owned())) {
        headers.remove(name);
    }
    if is_socket {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

fn text_response(status: StatusCode, text: &str) -> Response {
    let headers = [(X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
    (status, headers, challenge, format!("Marshalyard: {text}\n")).into_response()
}

fn error_response(error: Error) -> Response {
    let status = match error {
        Error::Invalid { .. } | Error::AlreadyExists(_) | Error::OutOfRange(_) => StatusCode::BAD_REQUEST,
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
        | Error::DatabaseUnavailable(_)
        | Error::Internal(_) => {
            tracing::warn!(%error, "a request to an endpoint failed");
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    text_response(status, &error.client_message())
}
