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
    Gateway, Origin,
    visitor::{LINK_PATH, confine_cookies},
};
use crate::{
    domain::{Error, Result, access::Caller, lifecycle::refusal},
    launcher::{Handle, local, session::CHUNK_BYTES},
    proto::{Task, TaskKind},
    store::Presence,
};

/// Headers that are about one connection, beside those that `Connection` names.
const HOP_BY_HOP: [&str; 9] = [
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
struct Visit {
    presence: Arc<Presence>,
    /// Why it must end, once it must.
    end: Shared<BoxFuture<'static, Error>>,
    /// The user's stream slot, and the file descriptor of the connection to the endpoint.
    _permits: Arc<(OwnedSemaphorePermit, [OwnedSemaphorePermit; 2])>,
}

/// Whoever uses a local notebook that is not confined can read all that the server can.
fn require_admin_for_unconfined_notebook(caller: &Caller, task: &Task) -> Result<()> {
    if task.kind() != TaskKind::Notebook || caller.directory().is_cluster_admin(caller.user()) {
        return Ok(());
    }
    let local_attempt = task.attempts.last().filter(|attempt| attempt.launcher == local::NAME);
    let mut replicas = local_attempt.into_iter().flat_map(|attempt| &attempt.replicas);
    if task.ready && !replicas.all(|replica| local::is_confined(&replica.definition)) {
        return Err(Error::Denied(
            "this notebook was started unconfined, so only a cluster admin may open it. \
             If its owner is no cluster admin, pause and resume it"
                .into(),
        ));
    }
    Ok(())
}

impl Gateway {
    pub async fn answer(&self, origin: Origin, request: Request<Body>) -> Response {
        let answer = match request.uri().path() {
            LINK_PATH => self.follow_link(&origin, request).await,
            _ => self.forward(&origin, request).await,
        };
        answer.unwrap_or_else(page_of)
    }

    async fn follow_link(&self, origin: &Origin, request: Request<Body>) -> Result<Response> {
        // Whatever only looks at a link must not use it up.
        if request.method() != Method::GET {
            return Ok((StatusCode::METHOD_NOT_ALLOWED, [(ALLOW, "GET")]).into_response());
        }
        let secret = request.uri().query().unwrap_or_default().to_owned();
        let cookie = self.redeem(origin, &secret).await?;
        Ok((StatusCode::SEE_OTHER, [(SET_COOKIE, &*cookie), (LOCATION, "/"), (CACHE_CONTROL, "no-store")])
            .into_response())
    }

    async fn forward(&self, origin: &Origin, request: Request<Body>) -> Result<Response> {
        let (mut request, body) = request.into_parts();
        let caller = self.identify(origin, &mut request).await?;
        let head = self.access.task(&caller, None, "host", &origin.task.to_string()).await?;
        let permit = caller.may_visit(&head)?.reading();
        let task = self.store.task(&permit).await?;
        let port = task.port(&origin.endpoint)?;
        require_admin_for_unconfined_notebook(&caller, &task)?;
        let replica = Handle::of(&task, port.replica()).filter(|_| task.ready);
        let replica = replica
            .ok_or_else(|| refusal(&task, &format!("this {} is not ready. {}", task.kind().word(), task.message)))?;

        let lost = self.access.follow(&caller).lost(move |caller| caller.may_visit(&head).map(drop));
        let (stopped, shutdown) = (self.stopped(permit, replica.clone()), self.shutdown.clone());
        let end = async move {
            tokio::select! { end = lost => end, end = stopped => end, () = shutdown.cancelled() => Error::ShuttingDown }
        };
        // A task of its own watches for the end. It reads the store, and a body is not polled while its client is stalled.
        let end = AbortOnDropHandle::new(tokio::spawn(end)).map(|end| end.unwrap_or_else(Error::internal));
        let shares = &self.access.shares;
        let permits = (shares.slot(caller.user())?, shares.session_files(caller.user(), 1)?);
        let visit =
            Visit { presence: self.store.presence(origin.task), end: end.boxed().shared(), _permits: permits.into() };
        let output = shares.output.open_account(caller.user(), request.extensions.remove().unwrap_or_default());

        let wants_socket =
            request.headers.get(UPGRADE).is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let visitor = request.extensions.remove::<OnUpgrade>().filter(|_| wants_socket);
        for_next_hop(&mut request.headers, visitor.is_some());
        let host = HeaderValue::from_str(origin.authority.as_str()).map_err(Error::internal)?;
        request.headers.insert(HeaderName::from_static("x-forwarded-host"), host.clone());
        request.headers.insert("x-forwarded-proto", HeaderValue::from_static(self.settings.scheme()));
        request.headers.insert(HOST, host);

        let waiting = visit.presence.clone().stay();
        let sent = self.send(&task, &replica, port.number(), Request::from_parts(request, visit.clone().carry(body)));
        let mut response = match tokio::select! { sent = sent => sent, end = visit.end.clone() => return Err(end) } {
            Ok(response) => response,
            Err(why) => return Ok(page(StatusCode::BAD_GATEWAY, &format!("endpoint {} failed: {why}", port.name()))),
        };
        drop(waiting);

        let visitor = visitor.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
        let headers = response.headers_mut();
        for_next_hop(headers, visitor.is_some());
        confine_cookies(headers);
        // For requests whose sender a browser does not name: it then keeps the answer from other origins itself.
        headers.insert("cross-origin-resource-policy", HeaderValue::from_static("same-origin"));
        headers.append(CONTENT_SECURITY_POLICY, HeaderValue::from_static("frame-ancestors 'self'"));
        if let Some(visitor) = visitor {
            tokio::spawn(visit.clone().join(visitor, upgrade::on(&mut response)));
        }
        let (mut response, body) = response.into_parts();
        response.version = Default::default();
        Ok(Response::from_parts(response, output.meter(visit.carry(Body::new(body)))))
    }
}

impl Visit {
    fn carry(self, body: Body) -> Body {
        if body.is_end_stream() {
            return body;
        }
        let mut chunks = body.into_data_stream();
        Body::from_stream(async_stream::stream! {
            let visit = self;
            loop {
                let chunk = tokio::select! {
                    biased;
                    end = visit.end.clone() => break yield Err(axum::Error::new(end)),
                    chunk = chunks.next() => chunk,
                };
                let Some(chunk) = chunk else { break };
                visit.presence.touch();
                yield chunk;
            }
        })
    }

    async fn join(self, visitor: OnUpgrade, endpoint: OnUpgrade) {
        let copy = async {
            let (visitor, endpoint) = tokio::try_join!(visitor, endpoint).ok()?;
            let touch = |_: &[u8]| self.presence.touch();
            let mut visitor = InspectReader::new(InspectWriter::new(TokioIo::new(visitor), touch), touch);
            copy_bidirectional_with_sizes(&mut visitor, &mut TokioIo::new(endpoint), CHUNK_BYTES, CHUNK_BYTES)
                .await
                .ok()
        };
        tokio::select! { biased; _ = self.end.clone() => {}, _ = copy => {} }
    }
}

fn for_next_hop(headers: &mut HeaderMap, is_socket: bool) {
    let named = headers.get_all(CONNECTION).iter().flat_map(|names| names.to_str().unwrap_or_default().split(','));
    for name in Vec::from_iter(named.chain(HOP_BY_HOP).map(|name| name.trim().to_owned())) {
        headers.remove(name);
    }
    if is_socket {
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

fn page(status: StatusCode, text: &str) -> Response {
    let headers = [(X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")];
    let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(WWW_AUTHENTICATE, "Bearer")]);
    (status, headers, challenge, format!("Marshalyard: {text}\n")).into_response()
}

fn page_of(error: Error) -> Response {
    let status = match error {
        Error::Invalid { .. } | Error::AlreadyExists(_) | Error::OutOfRange(_) => StatusCode::BAD_REQUEST,
        Error::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
        Error::Denied(_) => StatusCode::FORBIDDEN,
        Error::NotFound(_) => StatusCode::NOT_FOUND,
        Error::Exhausted(_) | Error::Throttled(_) => StatusCode::TOO_MANY_REQUESTS,
        Error::Refused { .. } | Error::ShuttingDown | Error::Overloaded | Error::Restored => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        Error::Issuer(_) | Error::Launcher(_) | Error::DiskFull(_) | Error::Unavailable(_) | Error::Internal(_) => {
            tracing::warn!(%error, "a request to an endpoint failed");
            StatusCode::SERVICE_UNAVAILABLE
        }
    };
    page(status, &error.for_clients())
}
