//! Repeats calls that the server has rate-limited, after the delay that the server asks for.
//!
//! A rate-limited call has had no effect, so repeating it is safe for every RPC.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;
use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use tonic::{Code, Status, body::Body, transport::Channel};
use tonic_types::StatusExt;
use tower::{BoxError, Service, ServiceExt};

use crate::proto;

const MAX_RATE_LIMITED_TRIES: u32 = 20;

/// A channel that repeats rate-limited calls, and turns a proxy's error pages into gRPC statuses.
#[derive(Clone)]
pub struct RateLimitRetryChannel(pub Channel);

/// Returns whether the RPC at `path` streams its request. The channel cannot keep such a request for another try.
fn is_client_streaming_rpc(path: &str) -> bool {
    let name = path.rsplit('/').next();
    proto::services().any(|service| service.methods().any(|rpc| rpc.is_client_streaming() && Some(rpc.name()) == name))
}

/// Returns the delay that the server asks for, if `status` is a refusal because of a rate limit.
fn rate_limit_delay(status: &Status) -> Option<Duration> {
    status.get_details_retry_info().filter(|_| status.code() == Code::ResourceExhausted)?.retry_delay
}

/// Repeats `call` while `delay_for` finds a delay in its outcome, up to [`MAX_RATE_LIMITED_TRIES`] tries in all.
async fn retry_with_delay<T, F: Future<Output = T>>(
    call: impl Fn() -> F,
    delay_for: impl Fn(&T) -> Option<Duration>,
) -> T {
    for _ in 1..MAX_RATE_LIMITED_TRIES {
        let outcome = call().await;
        match delay_for(&outcome) {
            Some(delay) => tokio::time::sleep(delay).await,
            None => return outcome,
        }
    }
    call().await
}

/// Repeats a rate-limited call that streams its request. The channel cannot repeat such a call by itself, so `call`
/// must build the request stream again for each try.
pub async fn retry_if_rate_limited<T>(call: impl AsyncFn() -> Result<T, Status>) -> Result<T, Status> {
    retry_with_delay(|| call(), |outcome| rate_limit_delay(outcome.as_ref().err()?)).await
}

/// Turns an answer that is not gRPC, such as a proxy's error page while the server restarts, into the matching gRPC
/// status. Otherwise tonic would try to decode the page as a message.
fn error_page_to_status(response: Response<Body>) -> Response<Body> {
    let is_grpc =
        response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    let status = response.status();
    if response.headers().contains_key(Status::GRPC_STATUS) || (is_grpc && status.is_success()) {
        return response;
    }

    let code = match status {
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT => Code::Unavailable,
        _ if status.is_server_error() => Code::Unavailable,
        _ => Code::Unimplemented,
    };
    Status::new(code, format!("a proxy or another web server answered with HTTP {status} in place of Marshalyard"))
        .into_http()
}

impl Service<Request<Body>> for RateLimitRetryChannel {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let channel = self.0.clone();
        Box::pin(async move {
            if is_client_streaming_rpc(request.uri().path()) {
                return Ok(error_page_to_status(channel.oneshot(request).await?));
            }

            let (head, body) = request.into_parts();
            let body = Full::new(body.collect().await?.to_bytes());
            let send = || channel.clone().oneshot(Request::from_parts(head.clone(), Body::new(body.clone())));
            let response = retry_with_delay(send, |response| {
                rate_limit_delay(&Status::from_header_map(response.as_ref().ok()?.headers())?)
            });
            Ok(error_page_to_status(response.await?))
        })
    }
}
