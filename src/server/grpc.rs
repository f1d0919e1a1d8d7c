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
    config::Grpc,
    telemetry::{join_trace, mark_outcome},
};
use crate::{
    api::{self, Api},
    auth::Peer,
    domain::{Error, excerpt},
    metrics::METRICS,
    proto,
};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Health and reflection, which need no token.
const PUBLIC: &str = "/grpc.";
const PROBE: &str = "/grpc.health.v1.Health/Check";
const REPORT: &str = "/marshalyard.v1.JobService/ReportProgress";
/// It lasts as long as its caller sends.
const UPLOAD: &str = "/marshalyard.v1.TaskService/UploadCode";

/// As gRPC names and numbers them.
const CODES: [&str; 17] = [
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
static METHODS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let paths = |service: prost_reflect::ServiceDescriptor| {
        Vec::from_iter(service.methods().map(|method| format!("/{}/{}", service.full_name(), method.name())))
    };
    proto::services().flat_map(paths).collect()
});

/// Made when it is first asked, since it holds every comment of the API.
static REFLECTION: LazyLock<Router> = LazyLock::new(|| {
    let sets = [proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET, tonic_types::pb::FILE_DESCRIPTOR_SET];
    let builder = || sets.into_iter().fold(Builder::configure(), Builder::register_encoded_file_descriptor_set);
    let valid = "the descriptors are part of the program";
    Routes::new(builder().build_v1().expect(valid))
        .add_service(builder().build_v1alpha().expect(valid))
        .into_axum_router()
});

/// With room for the streams that need no token, which are reflection's too.
#[derive(Clone)]
pub struct Health(HealthReporter, Arc<Semaphore>);

impl Health {
    pub fn new(streams: usize) -> Self {
        Self(HealthReporter::default(), Semaphore::new(streams).into())
    }

    pub async fn report(&self, status: ServingStatus) {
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
        Routes::new(self.service()).into_axum_router().layer(from_fn_with_state(self.1.clone(), ration))
    }
}

/// It expects each request to have its connection's `Peer`.
pub fn router(api: &Arc<Api>, settings: &Grpc, health: &Health) -> Router {
    let reflect = any(async |request: Request| REFLECTION.clone().oneshot(request).await);
    let routes = api::routes(api).add_service(health.service()).prepare().into_axum_router();
    let routes = ["v1", "v1alpha"].into_iter().fold(routes, |routes, version| {
        routes.route(&format!("/grpc.reflection.{version}.ServerReflection/{{*method}}"), reflect.clone())
    });
    let cors = CorsLayer::new()
        .allow_origin(AllowOrigin::list(settings.web_origins.iter().map(|origin| origin.0.clone())))
        .allow_methods([Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([Status::GRPC_STATUS, Status::GRPC_MESSAGE, Status::GRPC_STATUS_DETAILS, REQUEST_ID])
        .max_age(Duration::from_secs(3600));
    let layers = ServiceBuilder::new()
        .layer(from_fn(trace))
        .layer(from_fn_with_state(settings.call_timeout, deadline))
        .layer(from_fn_with_state(health.1.clone(), ration))
        .layer(from_fn_with_state(api.clone(), admit));
    let router = routes.layer(layers).layer(GrpcWebLayer::new());
    if settings.web_origins.is_empty() { router } else { router.layer(cors) }
}

/// One span and one line per call, under an id that the caller chose or is told. For a stream, the line is its start.
async fn trace(request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| id.len() <= 64);
    let id = given.map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), str::to_owned);
    let path = request.uri().path();
    if path.starts_with(PUBLIC) {
        return next.run(request).await;
    }
    let method = METHODS.get(path).map_or("unknown", |path| &path[1..]);
    let peer = request.extensions().get::<Arc<Peer>>().map(|peer| tracing::field::display(peer.address));
    let span = tracing::info_span!("call", method = excerpt(path, 100), id, peer, user = Empty, trace_id = Empty);
    join_trace(&span, request.headers(), method);
    let began = Instant::now();
    let mut response = next.run(request).instrument(span.clone()).await;
    let code = response.headers().get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    let code_name = CODES[code as usize];
    METRICS.count_call(method, code_name, began.elapsed());
    span.in_scope(|| tracing::info!(code = %code_name, elapsed = ?began.elapsed(), "answered"));
    mark_outcome(&span, code);
    response.headers_mut().extend(HeaderValue::try_from(id).map(|id| (REQUEST_ID, id)));
    response
}

/// Bounds the time until a reply, or until a stream opens.
async fn deadline(State(longest): State<Duration>, request: Request, next: Next) -> Response {
    let longest = if request.uri().path() == UPLOAD { Duration::from_secs(3600).max(longest) } else { longest };
    let asked = request.headers().get("grpc-timeout").and_then(|value| grpc_timeout(value.to_str().ok()?));
    // A tonic client watches its deadline too, but calls it CANCELLED. Being a moment earlier gets the right code out.
    let limit = asked.map_or(longest, |asked| asked.saturating_sub(Duration::from_millis(2)).min(longest));
    let late =
        |_| Status::deadline_exceeded("the call ran out of time; what it asked for may still happen").into_http();
    timeout(limit, next.run(request)).await.unwrap_or_else(late)
}

fn grpc_timeout(value: &str) -> Option<Duration> {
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
async fn ration(State(room): State<Arc<Semaphore>>, request: Request, next: Next) -> Response {
    if !request.uri().path().starts_with(PUBLIC) || request.uri().path() == PROBE {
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
async fn admit(
    State(api): State<Arc<Api>>,
    Extension(peer): Extension<Arc<Peer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let header = request.headers_mut().remove(AUTHORIZATION);
    let (header, access) = (header.as_ref().map(|header| header.to_str().unwrap_or_default()), &api.access);
    if request.uri().path().starts_with(PUBLIC) {
        return next.run(request).await;
    }
    let answer = async {
        let (_among_all, (mut head, body)) = (access.shares.enter()?, request.into_parts());
        let caller_name = if head.uri.path() == REPORT {
            let replica = access.reporter(header)?;
            head.extensions.insert(replica.clone());
            // No user's name has a line feed.
            format!("{}\n{}", replica.attempt.task, replica.replica)
        } else {
            let caller = access.identify(header, &head.headers, &peer).await?;
            Span::current().record("user", caller.user());
            head.extensions.insert(access.follow(&caller));
            caller.user().to_owned()
        };
        let _among_theirs = access.shares.call(&caller_name)?;
        let output = access.shares.output.open_account(&caller_name, head.extensions.remove().unwrap_or_default());
        head.extensions.insert(output.clone());
        Ok(next.run(Request::from_parts(head, body)).await.map(|body| output.meter(body)))
    };
    answer.await.unwrap_or_else(|error: Error| Status::from(error).into_http())
}
