//! The layers around the services: tracing, deadlines, authentication, health and reflection.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    middleware::{Next, from_fn, from_fn_with_state},
    response::Response,
};
use http::{HeaderValue, header::AUTHORIZATION};
use tokio::time::{Instant, timeout};

use tonic::{Code, Status, transport::server::TcpIncoming};
use tonic_health::ServingStatus;
use tower::ServiceBuilder;
use tracing::{Instrument, Span, field::Empty};

use super::{config::Grpc, listen};
use crate::{
    api::{self, Api},
    domain::{Error, Result, excerpt},
    proto,
};

const REQUEST_ID: &str = "x-request-id";
/// Health and reflection, which need no token.
const PUBLIC: &str = "/grpc.";
const REPORT: &str = "/marshalyard.v1.JobService/ReportProgress";
/// It lasts as long as its caller sends.
const UPLOAD: &str = "/marshalyard.v1.TaskService/UploadCode";

pub async fn serve(api: Arc<Api>, settings: Grpc, incoming: TcpIncoming) -> Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    let report = async |status| {
        for service in
            proto::services().map(|service| service.full_name().to_owned()).chain([String::new()]).collect::<Vec<_>>()
        {
            health.set_service_status(service, status).await;
        }
    };
    report(ServingStatus::Serving).await;
    let reflection = || {
        [proto::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET, tonic_types::pb::FILE_DESCRIPTOR_SET]
            .into_iter()
            .fold(tonic_reflection::server::Builder::configure(), |builder, set| {
                builder.register_encoded_file_descriptor_set(set)
            })
    };
    let routes = api::routes(&api)
        .add_service(health_service)
        .add_service(reflection().build_v1().map_err(Error::internal)?)
        .add_service(reflection().build_v1alpha().map_err(Error::internal)?);
    let layers = ServiceBuilder::new()
        .layer(from_fn(trace))
        .layer(from_fn_with_state(settings.call_timeout, deadline))
        .layer(from_fn_with_state(api.clone(), authenticate));

    let stopping = async {
        api.shutdown.run_until_cancelled(api.access.keep_current()).await;
        report(ServingStatus::NotServing).await;
    };
    let router = routes.prepare().into_axum_router().layer(layers);
    listen::serve(api.clone(), router, &settings, incoming, stopping).await;
    Ok(())
}

/// One span and one line per call, under an id that the caller chose or is told. For a stream, the line is its start.
async fn trace(request: Request, next: Next) -> Response {
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(|id| id.len() <= 64);
    let id = given.map_or_else(|| uuid::Uuid::new_v4().simple().to_string(), str::to_owned);
    let method = request.uri().path();
    let (span, public) =
        (tracing::info_span!("call", method = excerpt(method, 100), id, user = Empty), method.starts_with(PUBLIC));
    let began = Instant::now();
    let mut response = next.run(request).instrument(span.clone()).await;
    let code = response.headers().get(Status::GRPC_STATUS).map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()));
    if !public {
        tracing::info!(parent: &span, ?code, elapsed = ?began.elapsed(), "answered");
    }
    response.headers_mut().extend(HeaderValue::try_from(id).map(|id| (http::HeaderName::from_static(REQUEST_ID), id)));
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

/// Runs before the request's body is read, so a stranger costs no decoding.
async fn authenticate(State(api): State<Arc<Api>>, mut request: Request, next: Next) -> Response {
    let header = request.headers_mut().remove(AUTHORIZATION);
    let header = header.as_ref().and_then(|header| header.to_str().ok());
    let known = match request.uri().path() {
        path if path.starts_with(PUBLIC) => Ok(()),
        REPORT => api.access.reporter(header).map(|replica| drop(request.extensions_mut().insert(replica))),
        _ => api.access.authenticate(header).await.map(|caller| {
            Span::current().record("user", caller.user());
            request.extensions_mut().insert(api.access.follow(&caller));
        }),
    };
    match known {
        Ok(()) => next.run(request).await,
        Err(error) => Status::from(error).into_http(),
    }
}
