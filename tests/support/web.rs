//! HTTP and WebSockets to an endpoint's origin, which no resolver needs to know.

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

/// Someone at one origin.
#[derive(Clone)]
pub struct HttpTestClient {
    server_address: String,
    /// Without a final slash.
    pub origin: String,
    headers: HeaderMap,
}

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
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self).unwrap()
    }
}

impl HttpTestClient {
    /// A stranger at the origin of `url`.
    pub fn anonymous(server: &Server, url: &str) -> Self {
        let url: Uri = url.trim().parse().unwrap();
        let origin = format!("{}://{}", url.scheme().unwrap(), url.authority().unwrap());
        Self { server_address: server.address.clone(), origin, headers: HeaderMap::new() }
    }

    /// A browser that has followed `link`.
    pub async fn from_link(server: &Server, link: &str) -> Self {
        let stranger = Self::anonymous(server, link);
        let landing = stranger.get(&link.trim()[stranger.origin.len()..]).await;
        assert_eq!((landing.status, landing.headers["location"].as_bytes()), (303, &b"/"[..]), "{landing:?}");
        stranger.with_header("cookie", landing.headers["set-cookie"].to_str().unwrap().split(';').next().unwrap())
    }

    /// The same, connecting to another port or server.
    pub fn via_address(&self, address: &str) -> Self {
        Self { server_address: address.into(), ..self.clone() }
    }

    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut visitor = self.clone();
        visitor.headers.append(name, value.parse().unwrap());
        visitor
    }

    pub fn with_token_of(&self, client: &Client) -> Self {
        self.with_header("authorization", &format!("Bearer {}", client.token()))
    }

    /// With the same headers at another origin.
    pub fn with_origin(&self, url: &str) -> Self {
        Self { origin: url.trim_end_matches('/').into(), ..self.clone() }
    }

    pub async fn send(&self, method: Method, path: &str, body: Body) -> Response<Incoming> {
        let socket = TcpStream::connect(&self.server_address).await.unwrap();
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.unwrap();
        tokio::spawn(connection);
        let request =
            Request::builder().method(method).uri(path).header("host", self.origin.split_once("//").unwrap().1);
        let mut request = request.body(body).unwrap();
        request.headers_mut().extend(self.headers.clone());
        with_timeout("an answer", sender.send_request(request)).await.unwrap()
    }

    pub async fn request(&self, method: Method, path: &str, body: impl Into<Body>) -> HttpTestResponse {
        let (head, body) = self.send(method, path, body.into()).await.into_parts();
        let text = with_timeout("a body", to_bytes(Body::new(body), usize::MAX)).await.unwrap();
        HttpTestResponse {
            status: head.status.as_u16(),
            headers: head.headers,
            text: String::from_utf8_lossy(&text).into(),
        }
    }

    pub async fn get(&self, path: &str) -> HttpTestResponse {
        self.request(Method::GET, path, Body::empty()).await
    }

    /// An error is the status that it was refused with.
    pub async fn open_websocket(&self, path: &str) -> Result<WebSocketStream<TcpStream>, u16> {
        let mut request =
            format!("ws://{}{path}", self.origin.split_once("//").unwrap().1).into_client_request().unwrap();
        request.headers_mut().extend(self.headers.clone());
        let opened = tokio_tungstenite::client_async(request, TcpStream::connect(&self.server_address).await.unwrap());
        match with_timeout("a WebSocket", opened).await {
            Ok((socket, _)) => Ok(socket),
            Err(Error::Http(refusal)) => Err(refusal.status().as_u16()),
            Err(other) => panic!("{other}"),
        }
    }
}

impl Client {
    pub async fn create_open_link(&self, id: &str, endpoint: &str) -> String {
        self.call("CreateOpenLink", json!({"taskId": id, "endpoint": endpoint})).await["url"].as_str().unwrap().into()
    }

    /// Waits until the task is ready, and follows a link to it.
    pub async fn open_in_browser(&self, server: &Server, id: &str) -> HttpTestClient {
        self.wait_for_task(id, "ready", |task| task.ready).await;
        HttpTestClient::from_link(server, &self.create_open_link(id, "").await).await
    }

    /// `kind` is such as `Notebook`. Returns the id.
    pub async fn launch(&self, kind: &str, spec: Value) -> String {
        let reply = self.call(&format!("Launch{kind}"), json!({"spec": spec})).await;
        reply[kind.to_lowercase()]["task"]["id"].as_str().unwrap().into()
    }

    /// Gives the virtual cluster `default` the storages `homes` and `sets`, as folders of those names in the server's.
    pub async fn add_folder_storages(&self, server: &Server) {
        for name in ["homes", "sets"] {
            let folder = server.folder.path().join(name);
            std::fs::create_dir(&folder).unwrap();
            self.add_storage("default", name, folder.to_str().unwrap()).await;
        }
        self.update_vc(json!({"name": "default", "homeStorage": "homes"}), "").await;
    }
}
