//! Tests gRPC-Web over HTTP/1.1, as a browser speaks it.

use axum::body::{Body, to_bytes};
use http::Method;
use marshalyard::proto::{SubmitJobRequest, SubmitJobResponse, TaskState, WatchEventsRequest, WatchEventsResponse};
use prost::Message;
use serde_json::json;

use crate::{site::Site, support::*};

/// Returns the HTTP path of the RPC with this name.
pub fn rpc_path(rpc: &str) -> String {
    let service = all_rpcs().into_iter().find(|method| method.name() == rpc).unwrap().parent_service().clone();
    format!("/{}/{rpc}", service.full_name())
}

/// Wraps an encoded message in a gRPC frame: a zero flag byte, the length in four bytes, and the message.
pub fn frame(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

/// Calls `rpc` over gRPC-Web, checks that the trailers say OK, and returns the replies.
async fn call<R: Message + Default>(page: &HttpTestClient, rpc: &str, request: impl Message) -> Vec<R> {
    let response = page.send(Method::POST, &rpc_path(rpc), frame(&request.encode_to_vec()).into()).await;
    let body = with_timeout("the replies", to_bytes(Body::new(response.into_body()), usize::MAX)).await.unwrap();

    // A message frame starts with 0 and a four-byte length. The trailers follow the last message frame.
    let mut rest = &body[..];
    let mut replies = Vec::new();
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
    let page_at = |origin| HttpTestClient::anonymous(&site.server, "http://yard").with_header("origin", origin);
    let passes_preflight = async |origin| {
        let preflight = page_at(origin).with_header("access-control-request-method", "POST");
        let preflight = preflight.with_header("access-control-request-headers", "authorization,x-grpc-web");
        let response = preflight.request(Method::OPTIONS, &rpc_path("SubmitJob"), "").await;
        response.headers.contains_key("access-control-allow-origin")
    };
    assert!(passes_preflight("https://portal.example").await && !passes_preflight("https://other.example").await);

    // A page can read the details of an error. Status 16 is UNAUTHENTICATED.
    let anonymous = page_at("https://portal.example").with_header("content-type", "application/grpc-web+proto");
    let refusal = anonymous.request(Method::POST, &rpc_path("WhoAmI"), frame(&[])).await.headers;
    assert_eq!(refusal["grpc-status"], "16");
    assert_contains(refusal["access-control-expose-headers"].to_str().unwrap(), "grpc-status-details-bin");

    let page = anonymous.with_token_of(&admin);
    let request = message_from_json::<SubmitJobRequest>(json!({"spec": script_spec("true")}));
    let job = call::<SubmitJobResponse>(&page, "SubmitJob", request).await.remove(0).job.unwrap();
    let request = WatchEventsRequest { task_id: job.task.unwrap().id, ..Default::default() };
    let last = call::<WatchEventsResponse>(&page, "WatchEvents", request).await.pop().unwrap();
    assert_eq!(last.event.unwrap().state(), TaskState::Succeeded);
}
