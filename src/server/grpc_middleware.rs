//! Wraps the gRPC services in their middleware: gRPC-Web, tracing, deadlines, authentication and limits. It also adds
//! the health and reflection services.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
    time::Duration,
};

use axum::{
    Extension, Router,
    body::Body,
    extract::{Request, State},
    middleware::{Next, from_fn, from_fn_with_state},
    response::Response,
    routing::any,
};
use http::{HeaderName, HeaderValue, Method, header::AUTHORIZATION};
use http_body_util::BodyExt;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};
use tonic::{Code, Status, service::Routes};
use tonic_health::{
    ServingStatus,
    pb::health_server::HealthServer,
    server::{HealthReporter, HealthService},
};
use tonic_reflection::server::Builder;
use tonic_web::GrpcWebLayer;
use tower::{ServiceBuilder, ServiceExt};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use tracing::{Instrument, Span, field::Empty};

use super::{
    config::GrpcSettings,
    telemetry::{join_caller_trace, record_span_status},
};
use crate::{
    api::{self, Api},
    auth::ConnectionPeer,
    domain::{Error, excerpt},
    metrics::METRICS,
    proto,
};

const REQUEST_ID_HEADER: HeaderName = HeaderName::from_static("x-request-id");
/// The prefix of the health and reflection services, which need no token.
const PUBLIC_PATH_PREFIX: &str = "/grpc.";
const HEALTH_CHECK_PATH: &str = "/grpc.health.v1.Health/Check";
/// The only call that a job's replica (one of its pods or processes) makes. The replica authenticates with a report
/// token of its own, in place of a user's token.
const REPORT_PROGRESS_PATH: &str = "/marshalyard.v1.JobService/ReportProgress";
/// The prefix of the calls with which a person signs in, and which need no token.
const SIGN_IN_PATH_PREFIX: &str = "/marshalyard.v1.SignInService/";
/// The call that gets a longer deadline, because its reply comes only after the whole upload.
const UPLOAD_CODE_PATH: &str = "/marshalyard.v1.TaskService/UploadCode";

/// The names of the gRPC status codes, indexed by their numbers.
const STATUS_CODE_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// The paths of the API's methods. A caller can send any path, so only these become metric labels.
static KNOWN_METHOD_PATHS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let paths = |service: prost_reflect::ServiceDescriptor| {
        Vec::from_iter(service.methods().map(|method| format!("/{}/{}", service.full_name(), method.name())))
    };
    proto::services().flat_map(paths).collect()
});

/// Returns the name of the RPC at `path`, such as `SubmitJob`, or an empty name if there is no such RPC.
fn rpc_name(path: &str) -> &'static str {
    KNOWN_METHOD_PATHS.get(path).and_then(|path| path.rsplit('/').next()).unwrap_or_default()
}

/// The reflection service. It is built on first use, because it holds every comment of the API in memory.
static REFLECTION_ROUTER: LazyLock<Router> = LazyLock::new(|| {
    let sets = [proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET, tonic_types::pb::FILE_DESCRIPTOR_SET];
    let builder = || sets.into_iter().fold(Builder::configure(), Builder::register_encoded_file_descriptor_set);
    let why_valid = "the descriptors are part of the program";
    Routes::new(builder().build_v1().expect(why_valid))
        .add_service(builder().build_v1alpha().expect(why_valid))
        .into_axum_router()
});

/// The standard gRPC health service.
#[derive(Clone)]
pub struct GrpcHealth {
    reporter: HealthReporter,
    /// The slots for streams that need no token: health watches and reflection.
    public_stream_slots: Arc<Semaphore>,
}

impl GrpcHealth {
    pub fn new(max_public_streams: usize) -> Self {
        Self { reporter: HealthReporter::default(), public_stream_slots: Semaphore::new(max_public_streams).into() }
    }

    /// Sets the health status of every service, and of the whole server, which the health protocol names with the empty
    /// string.
    pub async fn set_serving_status(&self, status: ServingStatus) {
        let mut services = Vec::from_iter(proto::services().map(|service| service.full_name().to_owned()));
        services.push(String::new());
        for service in services {
            self.reporter.set_service_status(service, status).await;
        }
    }

    fn service(&self) -> HealthServer<HealthService> {
        HealthServer::new(HealthService::from_health_reporter(self.reporter.clone()))
    }

    /// Returns a router with only the health service, for the telemetry port.
    pub fn router(&self) -> Router {
        Routes::new(self.service())
            .into_axum_router()
            .layer(from_fn_with_state(self.public_stream_slots.clone(), limit_public_streams))
    }
}

/// Builds the router for all gRPC services. Each request must have an `Arc<ConnectionPeer>` among its extensions.
pub fn grpc_router(api: &Arc<Api>, settings: &GrpcSettings, health: &GrpcHealth) -> Router {
    let reflect = any(async |request: Request| REFLECTION_ROUTER.clone().oneshot(request).await);
    let mut routes = api::service_routes(api).add_service(health.service()).prepare().into_axum_router();
    for version in ["v1", "v1alpha"] {
        routes = routes.route(&format!("/grpc.reflection.{version}.ServerReflection/{{*method}}"), reflect.clone());
    }

    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::list(settings.web_origins.iter().map(|origin| origin.0.clone())))
        .allow_methods([Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([Status::GRPC_STATUS, Status::GRPC_MESSAGE, Status::GRPC_STATUS_DETAILS, REQUEST_ID_HEADER])
        .max_age(Duration::from_secs(3600));
    let layers = ServiceBuilder::new()
        .layer(from_fn(trace_call))
        .layer(from_fn_with_state(settings.call_timeout, enforce_deadline))
        .layer(from_fn_with_state(health.public_stream_slots.clone(), limit_public_streams))
        .layer(from_fn_with_state(api.clone(), authenticate_and_limit));
    let router = routes.layer(layers).layer(GrpcWebLayer::new());
    if settings.web_origins.is_empty() { router } else { router.layer(cors) }
}

/// Records a span, a log line and metrics for each call, except calls to the health and reflection services. The call's
/// id comes from `x-request-id` or is generated, and is returned in the reply. A stream is logged when it opens.
async fn trace_call(request: Request, next: Next) -> Response {
    let caller_chosen_id =
        request.headers().get(REQUEST_ID_HEADER).and_then(|id| id.to_str().ok()).filter(|id| id.len() <= 64);
    let id = caller_chosen_id.map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), str::to_owned);
    let path = request.uri().path();
    if path.starts_with(PUBLIC_PATH_PREFIX) {
        return next.run(request).await;
    }

    let method = KNOWN_METHOD_PATHS.get(path).map_or("unknown", |path| &path[1..]);
    let peer = request.extensions().get::<Arc<ConnectionPeer>>().map(|peer| tracing::field::display(peer.address));
    let span = tracing::info_span!("call", method = excerpt(path, 100), id, peer, user = Empty, trace_id = Empty);
    join_caller_trace(&span, request.headers(), method);

    let started_at = Instant::now();
    let mut response = next.run(request).instrument(span.clone()).await;

    let code = response.headers().get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    let code_name = STATUS_CODE_NAMES[code as usize];
    METRICS.record_call(method, code_name, started_at.elapsed());
    span.in_scope(|| tracing::info!(code = %code_name, elapsed = ?started_at.elapsed(), "answered"));
    record_span_status(&span, code);
    response.headers_mut().extend(HeaderValue::try_from(id).map(|id| (REQUEST_ID_HEADER, id)));
    response
}

/// Limits the time until a reply is sent, or until a stream opens, to `max_timeout` or to the client's own deadline,
/// whichever is shorter.
async fn enforce_deadline(State(max_timeout): State<Duration>, request: Request, next: Next) -> Response {
    let max_timeout =
        if request.uri().path() == UPLOAD_CODE_PATH { Duration::from_secs(3600).max(max_timeout) } else { max_timeout };
    let requested = request.headers().get("grpc-timeout").and_then(|value| parse_grpc_timeout(value.to_str().ok()?));
    // A tonic client enforces its deadline too, but reports it as CANCELLED. Timing out a moment earlier gives the
    // client the right code.
    let limit =
        requested.map_or(max_timeout, |requested| requested.saturating_sub(Duration::from_millis(2)).min(max_timeout));
    let deadline_exceeded = |_| {
        Status::deadline_exceeded("the call ran out of time; the requested change may still take effect").into_http()
    };
    timeout(limit, next.run(request)).await.unwrap_or_else(deadline_exceeded)
}

/// Parses the value of a `grpc-timeout` header, such as `500m` for 500 milliseconds.
fn parse_grpc_timeout(value: &str) -> Option<Duration> {
    let (count, unit) = value.split_at_checked(value.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

/// Limits how many streams that need no token are open at once. Each stream holds a slot until its response body is
/// dropped.
async fn limit_public_streams(State(slots): State<Arc<Semaphore>>, request: Request, next: Next) -> Response {
    if !request.uri().path().starts_with(PUBLIC_PATH_PREFIX) || request.uri().path() == HEALTH_CHECK_PATH {
        return next.run(request).await;
    }
    let Ok(slot) = slots.try_acquire_owned() else { return Status::from(Error::Overloaded).into_http() };
    // The closure passes each frame on unchanged. It exists only to own the slot for as long as the body lives.
    let hold_slot = move |frame| {
        let _held = &slot;
        frame
    };
    next.run(request).await.map(|body| Body::new(body.map_frame(hold_slot)))
}

/// Authenticates a call, applies the limits on calls, and counts the buffered bytes of the reply towards
/// `limits.buffered_output`. This runs before the request's body is read, so a refused call costs no decoding.
async fn authenticate_and_limit(
    State(api): State<Arc<Api>>,
    Extension(peer): Extension<Arc<ConnectionPeer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let header = request.headers_mut().remove(AUTHORIZATION);
    let authorization = header.as_ref().map(|header| header.to_str().unwrap_or_default());
    if request.uri().path().starts_with(PUBLIC_PATH_PREFIX) {
        return next.run(request).await;
    }

    let access = &api.access;
    let handled = async {
        let _server_call_slot = access.user_limiter.acquire_server_call_slot()?;
        let (mut parts, body) = request.into_parts();
        let client_address = access.identity_sources.client_address(&parts.headers, &peer);
        parts.extensions.insert(client_address);
        let caller_name = if parts.uri.path() == REPORT_PROGRESS_PATH {
            let replica = access.authenticate_replica(authorization)?;
            parts.extensions.insert(replica.clone());
            // The limits are kept by caller name. No user's name has a line feed, so this name cannot match a user's.
            format!("{}\n{}", replica.attempt.task, replica.replica)
        } else if parts.uri.path().starts_with(SIGN_IN_PATH_PREFIX) {
            format!("signing in\n{}", client_address.0)
        } else {
            let caller = access.authenticate_request(authorization, &parts.headers, &peer).await?;
            Span::current().record("user", caller.user());
            access.note_user_seen(caller.user());
            let caller = caller.with_origin(rpc_name(parts.uri.path()), client_address.0);
            let caller = api.act_on_behalf_if_asked(caller, &parts.headers).await?;
            parts.extensions.insert(access.watch_caller(&caller));
            caller.user().to_owned()
        };
        let _user_call_slot = access.user_limiter.acquire_user_call_slot(&caller_name)?;

        let reply_reset = parts.extensions.remove().unwrap_or_default();
        let output_account = access.user_limiter.output_budget.open_account(&caller_name, reply_reset);
        parts.extensions.insert(output_account.clone());
        Ok(next.run(Request::from_parts(parts, body)).await.map(|body| output_account.meter_body(body)))
    };
    handled.await.unwrap_or_else(|error: Error| Status::from(error).into_http())
}
