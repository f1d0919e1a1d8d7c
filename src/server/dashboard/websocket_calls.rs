//! Carries one gRPC call over one WebSocket.
//!
//! gRPC-Web cannot stream a request, which a terminal needs. And a browser opens only six HTTP/1.1 connections to a
//! host, which the streams of a few tabs would use up. WebSockets have neither limit. The call goes through the same
//! routes and middleware as any other call, so the same checks and limits apply.
//!
//! 1. The client opens `/stream/SERVICE/METHOD`, and sends the value of its `authorization` header as a text message.
//! 2. Binary messages carry the bytes of the gRPC request body and of the response body. An empty binary message from
//!    the server only shows that the connection is alive. A further text message from the client ends the request.
//! 3. The server's last message is the call's status, as text such as `{"code": 0, "message": ""}`.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{Sink, SinkExt, Stream, StreamExt, channel::mpsc};
use http::{HeaderValue, Method, StatusCode, Version, header, request::Parts};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{sync::OwnedSemaphorePermit, time::timeout};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        self, Message,
        handshake::derive_accept_key,
        protocol::{Role, WebSocketConfig},
    },
};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::ServiceExt;

use crate::auth::ReplyReset;

/// How long a client has to send its credentials.
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that the server stays silent, so that the client notices a connection that has died.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
/// How long a call has to send its status once the server shuts down, and how long a client has to close its socket.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// A connection's place under `limits.connections`. A WebSocket keeps the place after its HTTP connection has ended.
#[derive(Clone)]
pub struct ConnectionSlot {
    pub _permit: Arc<OwnedSemaphorePermit>,
}

/// What is needed to run calls that arrive over WebSockets.
#[derive(Clone)]
pub struct WebSocketCalls {
    pub grpc_routes: Router,
    pub shutdown: CancellationToken,
}

/// Answers the WebSocket handshake, and runs the call in a Tokio task of its own.
pub async fn accept(State(calls): State<WebSocketCalls>, request: Request) -> Response {
    let (mut head, _) = request.into_parts();
    let accept_key = head.headers.get(header::SEC_WEBSOCKET_KEY).map(|key| derive_accept_key(key.as_bytes()));
    let (Some(accept_key), Some(upgrade)) = (accept_key, head.extensions.remove::<OnUpgrade>()) else {
        let message = "Marshalyard: this path needs a WebSocket. A proxy must pass the Upgrade header on.\n";
        return (StatusCode::UPGRADE_REQUIRED, message).into_response();
    };

    let slot = head.extensions.remove::<ConnectionSlot>();
    let reset = ReplyReset::default();
    head.extensions.insert(reset.clone());
    tokio::spawn(async move {
        let _slot = slot;
        let shut_down = async {
            calls.shutdown.cancelled().await;
            tokio::time::sleep(CLOSING_TIMEOUT).await;
        };
        tokio::select! {
            _ = run_call(upgrade, head, calls.grpc_routes) => {}
            () = reset.0.cancelled() => {}
            () = shut_down => {}
        }
    });

    let headers = [("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &accept_key)];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}

/// Runs the call until it ends or the client leaves. The result is an `Option` only so that `?` can return early.
async fn run_call(upgrade: OnUpgrade, head: Parts, grpc_routes: Router) -> Option<()> {
    let config = WebSocketConfig::default()
        .read_buffer_size(4096)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    let socket = WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await.ok()?), Role::Server, Some(config)).await;
    let (mut outgoing, mut incoming) = socket.split();
    let credentials = timeout(CREDENTIALS_TIMEOUT, incoming.next()).await.ok()??.ok()?;

    let (body_sender, body) = mpsc::channel(0);
    let body = Body::from_stream(body.map(Ok::<_, Infallible>));
    let request = build_grpc_request(head, credentials.to_text().ok()?, body)?;
    let respond = async {
        let mut call = std::pin::pin!(grpc_routes.oneshot(request));
        let response = loop {
            match timeout(KEEPALIVE_INTERVAL, &mut call).await {
                Ok(Ok(response)) => break response,
                Err(_) => outgoing.send(Message::Binary(Bytes::new())).await.ok()?,
            }
        };
        let status = send_response_body(response, &mut outgoing).await?;
        let status = serde_json::json!({"code": status.code() as i32, "message": status.message()});
        outgoing.send(Message::text(status.to_string())).await.ok()?;
        // Closing a socket that has unread input would reset the connection, and could lose the status.
        tokio::time::sleep(CLOSING_TIMEOUT).await;
        Some(())
    };
    tokio::select! {
        outcome = respond => outcome,
        () = forward_request_body(incoming, body_sender) => None,
    }
}

/// Turns the WebSocket's handshake into a gRPC request.
///
/// The request always has an `authorization` header. Any page can open a WebSocket to any host, so a client certificate
/// that the browser presents by itself must not count.
fn build_grpc_request(mut head: Parts, authorization: &str, body: Body) -> Option<Request> {
    head.uri = head.uri.path().strip_prefix("/stream")?.parse().ok()?;
    head.method = Method::POST;
    head.version = Version::HTTP_2;
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    head.headers.insert(header::AUTHORIZATION, authorization.parse().ok()?);
    Some(Request::from_parts(head, body))
}

/// Passes the client's binary messages to the call, and returns when the client has left.
async fn forward_request_body(
    mut incoming: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    mut body: mpsc::Sender<Bytes>,
) {
    while let Some(Ok(message)) = incoming.next().await {
        match message {
            // The call may have stopped reading its request.
            Message::Binary(bytes) => drop(body.send(bytes).await),
            Message::Text(_) => body.close_channel(),
            Message::Close(_) => return,
            _ => {}
        }
    }
}

/// Sends the body of a gRPC response, and returns the call's status. Returns `None` if the connection fails.
async fn send_response_body(response: Response, outgoing: &mut (impl Sink<Message> + Unpin)) -> Option<Status> {
    if let Some(status) = Status::from_header_map(response.headers()) {
        return Some(status);
    }
    let mut body = response.into_body();
    let mut bytes = Bytes::new();
    loop {
        outgoing.send(Message::Binary(bytes)).await.ok()?;
        bytes = match timeout(KEEPALIVE_INTERVAL, body.frame()).await {
            Err(_) => Bytes::new(),
            Ok(frame) => match frame?.ok()?.into_data() {
                Ok(data) => data,
                Err(frame) => return Status::from_header_map(frame.trailers_ref()?),
            },
        };
    }
}
