//! The layers around the services: gRPC-Web, tracing, deadlines, authentication, health and reflection.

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
/// Health and reflection, which need no token.
const PUBLIC_PATH_PREFIX: &str = "/grpc.";
const HEALTH_CHECK_PATH: &str = "/grpc.health.v1.Health/Check";
const REPORT_PROGRESS_PATH: &str = "/marshalyard.v1.JobService/ReportProgress";
/// It lasts as long as its caller sends.
const UPLOAD_CODE_PATH: &str = "/marshalyard.v1.TaskService/UploadCode";

/// As gRPC names and numbers them.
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

/// A caller can send any path, and only these become labels.
static KNOWN_METHOD_PATHS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let paths = |service: prost_reflect::ServiceDescriptor| {
        Vec::from_iter(service.methods().map(|method| format!("/{}/{}", service.full_name(), method.name())))
    };
    proto::services().flat_map(paths).collect()
});

/// Made when it is first asked, since it holds every comment of the API.
static REFLECTION_ROUTER: LazyLock<Router> = LazyLock::new(|| {
    let sets = [proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET, tonic_types::pb::FILE_DESCRIPTOR_SET];
    let builder = || sets.into_iter().fold(Builder::configure(), Builder::register_encoded_file_descriptor_set);
    let valid = "the descriptors are part of the program";
    Routes::new(builder().build_v1().expect(valid))
        .add_service(builder().build_v1alpha().expect(valid))
        .into_axum_router()
});

/// With room for the streams that need no token, which are reflection's too.
#[derive(Clone)]
pub struct GrpcHealth(HealthReporter, Arc<Semaphore>);

impl GrpcHealth {
    pub fn new(streams: usize) -> Self {
        Self(HealthReporter::default(), Semaphore::new(streams).into())
    }

    pub async fn set_serving_status(&self, status: ServingStatus) {
        for service in
            Vec::from_iter(proto::services().map(|service| service.full_name().to_owned()).chain([String::new()]))
        {
            self.0.set_service_status(service, status).await;
        }
    }

    fn service(&self) -> HealthServer<HealthService> {
        HealthServer::new(HealthService::from_health_reporter(self.0.clone()))
    }

    pub fn router(&self) -> Router {
        Routes::new(self.service()).into_axum_router().layer(from_fn_with_state(self.1.clone(), limit_public_streams))
    }
}

/// It expects each request to have its connection's `Peer`.
pub fn grpc_router(api: &Arc<Api>, settings: &GrpcSettings, health: &GrpcHealth) -> Router {
    let reflect = any(async |request: Request| REFLECTION_ROUTER.clone().oneshot(request).await);
    let routes = api::service_routes(api).add_service(health.service()).prepare().into_axum_router();
    let routes = ["v1", "v1alpha"].into_iter().fold(routes, |routes, version| {
        routes.route(&format!("/grpc.reflection.{version}.ServerReflection/{{*method}}"), reflect.clone())
    });
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::list(settings.web_origins.iter().map(|origin| origin.0.clone())))
        .allow_methods([Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([Status::GRPC_STATUS, Status::GRPC_MESSAGE, Status::GRPC_STATUS_DETAILS, REQUEST_ID_HEADER])
        .max_age(Duration::from_secs(3600));
    let layers = ServiceBuilder::new()
        .layer(from_fn(trace_call))
        .layer(from_fn_with_state(settings.call_timeout, enforce_deadline))
        .layer(from_fn_with_state(health.1.clone(), limit_public_streams))
        .layer(from_fn_with_state(api.clone(), authenticate_and_limit));
    let router = routes.layer(layers).layer(GrpcWebLayer::new());
    if settings.web_origins.is_empty() { router } else { router.layer(cors) }
}

/// One span and one line per call, under an id that the caller chose or is told. For a stream, the line is its start.
async fn trace_call(request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID_HEADER).and_then(|id| id.to_str().ok()).filter(|id| id.len() <= 64);
    let id = given.map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), str::to_owned);
    let path = request.uri().path();
    if path.starts_with(PUBLIC_PATH_PREFIX) {
        return next.run(request).await;
    }
    let method = KNOWN_METHOD_PATHS.get(path).map_or("unknown", |path| &path[1..]);
    let peer = request.extensions().get::<Arc<ConnectionPeer>>().map(|peer| tracing::field::display(peer.address));
    let span = tracing::info_span!("call", method = excerpt(path, 100), id, peer, user = Empty, trace_id = Empty);
    join_caller_trace(&span, request.headers(), method);
    let began = Instant::now();
    let mut response = next.run(request).instrument(span.clone()).await;
    let code = response.headers().get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    let code_name = STATUS_CODE_NAMES[code as usize];
    METRICS.record_call(method, code_name, began.elapsed());
    span.in_scope(|| tracing::info!(code = %code_name, elapsed = ?began.elapsed(), "answered"));
    record_span_status(&span, code);
    response.headers_mut().extend(HeaderValue::try_from(id).map(|id| (REQUEST_ID_HEADER, id)));
    response
}

/// Bounds the time until a reply, or until a stream opens.
async fn enforce_deadline(State(longest): State<Duration>, request: Request, next: Next) -> Response {
    let longest =
        if request.uri().path() == UPLOAD_CODE_PATH { Duration::from_secs(3600).max(longest) } else { longest };
    let asked = request.headers().get("grpc-timeout").and_then(|value| parse_grpc_timeout(value.to_str().ok()?));
    // A tonic client watches its deadline too, but calls it CANCELLED. Being a moment earlier gets the right code out.
    let limit = asked.map_or(longest, |asked| asked.saturating_sub(Duration::from_millis(2)).min(longest));
    let late =
        |_| Status::deadline_exceeded("the call ran out of time; what it asked for may still happen").into_http();
    timeout(limit, next.run(request)).await.unwrap_or_else(late)
}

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

/// A stream that needs no token holds its place until its body is dropped.
async fn limit_public_streams(State(room): State<Arc<Semaphore>>, request: Request, next: Next) -> Response {
    if !request.uri().path().starts_with(PUBLIC_PATH_PREFIX) || request.uri().path() == HEALTH_CHECK_PATH {
        return next.run(request).await;
    }
    let Ok(place) = room.try_acquire_owned() else { return Status::from(Error::Overloaded).into_http() };
    let holding = move |frame| {
        let _held = &place;
        frame
    };
    next.run(request).await.map(|body| Body::new(body.map_frame(holding)))
}

/// Runs before the request's body is read, so neither a stranger nor a call too many costs any decoding.
async fn authenticate_and_limit(
    State(api): State<Arc<Api>>,
    Extension(peer): Extension<Arc<ConnectionPeer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let header = request.headers_mut().remove(AUTHORIZATION);
    let (header, access) = (header.as_ref().map(|header| header.to_str().unwrap_or_default()), &api.access);
    if request.uri().path().starts_with(PUBLIC_PATH_PREFIX) {
        return next.run(request).await;
    }
    let answer = async {
        let (_among_all, (mut head, body)) = (access.user_limiter.acquire_server_call_slot()?, request.into_parts());
        let caller_name = if head.uri.path() == REPORT_PROGRESS_PATH {
            let replica = access.authenticate_replica(header)?;
            head.extensions.insert(replica.clone());
            // No user's name has a line feed.
            format!("{}\n{}", replica.attempt.task, replica.replica)
        } else {
            let caller = access.authenticate_request(header, &head.headers, &peer).await?;
            Span::current().record("user", caller.user());
            head.extensions.insert(access.watch_caller(&caller));
            caller.user().to_owned()
        };
        let _among_theirs = access.user_limiter.acquire_user_call_slot(&caller_name)?;
        let output =
            access.user_limiter.output_budget.open_account(&caller_name, head.extensions.remove().unwrap_or_default());
        head.extensions.insert(output.clone());
        Ok(next.run(Request::from_parts(head, body)).await.map(|body| output.meter_body(body)))
    };
    answer.await.unwrap_or_else(|error: Error| Status::from(error).into_http())
}
