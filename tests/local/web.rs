//! gRPC-Web, over HTTP/1.1 as a browser speaks it.

use axum::body::{Body, to_bytes};
use http::Method;
use marshalyard::proto::{SubmitJobRequest, SubmitJobResponse, TaskState, WatchEventsRequest, WatchEventsResponse};
use prost::Message;
use serde_json::json;

use crate::{site::Site, support::*};

pub fn path_of(rpc: &str) -> String {
    let service = all_rpcs().into_iter().find(|it| it.name() == rpc).unwrap().parent_service().clone();
    format!("/{}/{rpc}", service.full_name())
}

pub fn frame(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

/// The replies, if the trailers behind them say OK.
async fn call<R: Message + Default>(page: &HttpTestClient, rpc: &str, request: impl Message) -> Vec<R> {
    let response = page.send(Method::POST, &path_of(rpc), frame(&request.encode_to_vec()).into()).await;
    let body = with_timeout("the replies", to_bytes(Body::new(response.into_body()), usize::MAX)).await.unwrap();
    let (mut rest, mut replies) = (&body[..], Vec::new());
    while let [0, a, b, c, d, after @ ..] = rest {
        let message;
        (message, rest) = after.split_at(u32::from_be_bytes([*a, *b, *c, *d]) as usize);
        replies.push(R::decode(message).unwrap());
    }
    assert_contains(String::from_utf8_lossy(rest), "grpc-status:0");
    replies
}

#[tokio::test]
async fn a_page_of_an_allowed_origin_submits_a_job_and_watches_it() {
    let (site, admin) = Site::started_with(json!({"grpc": {"web_origins": ["https://Portal.example:443/"]}})).await;
    let from = |origin| HttpTestClient::anonymous(&site.server, "http://yard").with_header("origin", origin);
    let may = async |origin| {
        let asking = from(origin).with_header("access-control-request-method", "POST");
        let asking = asking.with_header("access-control-request-headers", "authorization,x-grpc-web");
        asking
            .request(Method::OPTIONS, &path_of("SubmitJob"), "")
            .await
            .headers
            .contains_key("access-control-allow-origin")
    };
    assert!(may("https://portal.example").await && !may("https://other.example").await);

    let stranger = from("https://portal.example").with_header("content-type", "application/grpc-web+proto");
    let refusal = stranger.request(Method::POST, &path_of("WhoAmI"), frame(&[])).await.headers;
    assert_eq!(refusal["grpc-status"], "16");
    assert_contains(refusal["access-control-expose-headers"].to_str().unwrap(), "grpc-status-details-bin");

    let (page, request) =
        (stranger.with_token_of(&admin), message_from_json::<SubmitJobRequest>(json!({"spec": script_spec("true")})));
    let job = call::<SubmitJobResponse>(&page, "SubmitJob", request).await.remove(0).job.unwrap();
    let request = WatchEventsRequest { task_id: job.task.unwrap().id, ..Default::default() };
    let last = call::<WatchEventsResponse>(&page, "WatchEvents", request).await.pop().unwrap();
    assert_eq!(last.event.unwrap().state(), TaskState::Succeeded);
}
