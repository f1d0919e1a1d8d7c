//! Waits out a rate limit. A call that met one has done nothing, so any call can be made again.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tonic::{Code, Status, body::Body, transport::Channel};
use tonic_types::StatusExt;
use tower::{BoxError, Service, ServiceExt};

use crate::proto;

const TRIES: u32 = 20;

#[derive(Clone)]
pub struct Paced(pub Channel);

/// What its caller sends cannot be kept for another try.
fn is_streamed(path: &str) -> bool {
    let name = path.rsplit('/').next();
    proto::services().any(|service| service.methods().any(|rpc| rpc.is_client_streaming() && Some(rpc.name()) == name))
}

fn delay(refusal: &Status) -> Option<Duration> {
    refusal.get_details_retry_info().filter(|_| refusal.code() == Code::ResourceExhausted)?.retry_delay
}

async fn repeat<T, F: Future<Output = T>>(call: impl Fn() -> F, delay_for: impl Fn(&T) -> Option<Duration>) -> T {
    for _ in 1..TRIES {
        let outcome = call().await;
        match delay_for(&outcome) {
            Some(delay) => tokio::time::sleep(delay).await,
            None => return outcome,
        }
    }
    call().await
}

/// For a call that streams its request, and whose caller can send that again.
pub async fn patiently<T>(call: impl AsyncFn() -> Result<T, Status>) -> Result<T, Status> {
    repeat(|| call(), |outcome| delay(outcome.as_ref().err()?)).await
}

impl Service<Request<Body>> for Paced {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let channel = self.0.clone();
        Box::pin(async move {
            if is_streamed(request.uri().path()) {
                return Ok(channel.oneshot(request).await?);
            }
            let (head, body) = request.into_parts();
            let body = Full::new(body.collect().await?.to_bytes());
            let send = || channel.clone().oneshot(Request::from_parts(head.clone(), Body::new(body.clone())));
            Ok(repeat(send, |response| delay(&Status::from_header_map(response.as_ref().ok()?.headers())?)).await?)
        })
    }
}
