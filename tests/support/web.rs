//! This module sends HTTP and WebSocket requests to a task's endpoint (a named port) through the gateway, which is the
//! server's authenticating proxy.
//!
//! The client connects to the server's address and names the endpoint's origin in the `Host` header, so no DNS is
//! needed.

use std::ops::Deref;

use axum::body::{Body, to_bytes};
use http::{HeaderMap, Method, Request, Response, Uri};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Error, client::IntoClientRequest},
};

use super::{Client, Server, with_timeout};

/// An HTTP client for one origin, which sends the same headers with every request.
#[derive(Clone)]
pub struct HttpTestClient {
    server_address: String,
    /// The origin's scheme, host and port, without a final slash.
    pub origin: String,
    headers: HeaderMap,
}

/// A response whose body has been read. Dereferencing it asserts a 2xx status, and gives the body's text.
#[derive(Debug)]
pub struct HttpTestResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Deref for HttpTestResponse {
    type Target = str;

    #[track_caller]
    fn deref(&self) -> &str {
        assert!((200..300).contains(&self.status), "{self:?}");
        &self.text
    }
}

impl HttpTestResponse {
    /// Asserts a 2xx status, and parses the body as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self).unwrap()
    }
}

impl HttpTestClient {
    /// Creates a client with no credentials for the origin of `url`.
    pub fn anonymous(server: &Server, url: &str) -> Self {
        let url: Uri = url.trim().parse().unwrap();
        let origin = format!("{}://{}", url.scheme().unwrap(), url.authority().unwrap());
        Self { server_address: server.address.clone(), origin, headers: HeaderMap::new() }
    }

    /// Follows `link` as a browser would, and returns a client that sends the session cookie that it was given.
    pub async fn from_link(server: &Server, link: &str) -> Self {
        let client = Self::anonymous(server, link);
        let redirect = client.get(&link.trim()[client.origin.len()..]).await;
        assert_eq!((redirect.status, redirect.headers["location"].as_bytes()), (303, &b"/"[..]), "{redirect:?}");

        let cookie = redirect.headers["set-cookie"].to_str().unwrap().split(';').next().unwrap();
        client.with_header("cookie", cookie)
    }

    /// Returns a copy of this client that connects to another port or server.
    pub fn via_address(&self, address: &str) -> Self {
        Self { server_address: address.into(), ..self.clone() }
    }

    /// Returns a copy of this client that also sends this header.
    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.append(name, value.parse().unwrap());
        client
    }

    /// Returns a copy of this client that also sends the bearer token of the gRPC `client`.
    pub fn with_token_of(&self, client: &Client) -> Self {
        self.with_header("authorization", &format!("Bearer {}", client.token()))
    }

    /// Returns a copy of this client that sends the same headers to another origin.
    pub fn with_origin(&self, url: &str) -> Self {
        Self { origin: url.trim_end_matches('/').into(), ..self.clone() }
    }

    /// Sends one request on a new connection, and returns the response with its body unread.
    pub async fn send(&self, method: Method, path: &str, body: Body) -> Response<Incoming> {
        let socket = TcpStream::connect(&self.server_address).await.unwrap();
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.unwrap();
        tokio::spawn(connection);

        let host = self.origin.split_once("//").unwrap().1;
        let mut request = Request::builder().method(method).uri(path).header("host", host).body(body).unwrap();
        request.headers_mut().extend(self.headers.clone());
        with_timeout("an answer", sender.send_request(request)).await.unwrap()
    }

    /// Sends one request, and reads the whole response.
    pub async fn request(&self, method: Method, path: &str, body: impl Into<Body>) -> HttpTestResponse {
        let (head, body) = self.send(method, path, body.into()).await.into_parts();
        let bytes = with_timeout("a body", to_bytes(Body::new(body), usize::MAX)).await.unwrap();
        HttpTestResponse {
            status: head.status.as_u16(),
            headers: head.headers,
            text: String::from_utf8_lossy(&bytes).into(),
        }
    }

    pub async fn get(&self, path: &str) -> HttpTestResponse {
        self.request(Method::GET, path, Body::empty()).await
    }

    /// Opens a WebSocket, or returns the HTTP status with which the server refused it.
    pub async fn open_websocket(&self, path: &str) -> Result<WebSocketStream<TcpStream>, u16> {
        let mut request =
            format!("ws://{}{path}", self.origin.split_once("//").unwrap().1).into_client_request().unwrap();
        request.headers_mut().extend(self.headers.clone());

        let handshake =
            tokio_tungstenite::client_async(request, TcpStream::connect(&self.server_address).await.unwrap());
        match with_timeout("a WebSocket", handshake).await {
            Ok((socket, _)) => Ok(socket),
            Err(Error::Http(refusal)) => Err(refusal.status().as_u16()),
            Err(other) => panic!("{other}"),
        }
    }
}

impl Client {
    /// Returns the URL of a link that opens the task's `endpoint` in a browser.
    pub async fn create_open_link(&self, id: &str, endpoint: &str) -> String {
        self.call("CreateOpenLink", json!({"taskId": id, "endpoint": endpoint})).await["url"].as_str().unwrap().into()
    }

    /// Waits until the task is ready, and follows a link to its endpoint. Returns a client that has the session cookie.
    pub async fn open_in_browser(&self, server: &Server, id: &str) -> HttpTestClient {
        self.wait_for_task(id, "ready", |task| task.ready).await;
        HttpTestClient::from_link(server, &self.create_open_link(id, "").await).await
    }

    /// Launches a task of a `kind` such as `Notebook`, and returns its id.
    pub async fn launch(&self, kind: &str, spec: Value) -> String {
        let reply = self.call(&format!("Launch{kind}"), json!({"spec": spec})).await;
        reply[kind.to_lowercase()]["task"]["id"].as_str().unwrap().into()
    }

    /// Gives the virtual cluster `default` the storages `homes` and `sets` (for data sets), and puts its users' home
    /// folders on `homes`. Each storage is a folder of that name in the server's temporary folder.
    pub async fn add_folder_storages(&self, server: &Server) {
        for name in ["homes", "sets"] {
            let folder = server.folder.path().join(name);
            std::fs::create_dir(&folder).unwrap();
            self.add_storage("default", name, folder.to_str().unwrap()).await;
        }
        self.update_vc(json!({"name": "default", "homeStorage": "homes"}), "").await;
    }
}
