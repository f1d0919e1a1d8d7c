//! Waits out a rate limit. A call that met one has done nothing, so any call can be made again.

use std::task::{Context, Poll};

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
            for _ in 1..TRIES {
                let response = send().await?;
                let refusal =
                    Status::from_header_map(response.headers()).filter(|it| it.code() == Code::ResourceExhausted);
                match refusal.and_then(|refusal| refusal.get_details_retry_info()?.retry_delay) {
                    Some(delay) => tokio::time::sleep(delay).await,
                    None => return Ok(response),
                }
            }
            Ok(send().await?)
        })
    }
}
