//! This module is an HTTP server in the test process that receives notifications, as Slack or a team's service would.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use axum::body::Body;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{Client, wait_until};

/// One request that the receiver has got.
#[derive(Debug, Clone)]
pub struct ReceivedPost {
    pub headers: HeaderMap,
    pub body: String,
    pub time: SystemTime,
}

impl ReceivedPost {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// How the receiver answers one request.
pub enum PlannedAnswer {
    Status(u16),
    StatusWithHeader(u16, &'static str, String),
    Never,
}

#[derive(Default)]
struct PathState {
    posts: Vec<ReceivedPost>,
    /// The answers to the next requests. After them, every request is answered with 200.
    answers: VecDeque<PlannedAnswer>,
}

/// A receiver on a loopback port. Each channel posts to a path of its own.
#[derive(Clone)]
pub struct WebhookReceiver {
    port: u16,
    paths: Arc<Mutex<HashMap<String, PathState>>>,
}

impl WebhookReceiver {
    /// The word in every URL that stands for the secret part of a real URL.
    pub const URL_SECRET: &str = "s3cr3t";

    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let receiver = Self { port: listener.local_addr().unwrap().port(), paths: Arc::default() };
        let shared = receiver.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let receiver = shared.clone();
                let answer = service_fn(move |request| receiver.clone().answer(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), answer));
            }
        });
        receiver
    }

    async fn answer(self, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        let answer = {
            let mut paths = self.paths.lock().unwrap();
            let state = paths.entry(head.uri.path()[1..].to_owned()).or_default();
            state.posts.push(ReceivedPost { headers: head.headers, body, time: SystemTime::now() });
            state.answers.pop_front()
        };
        let response = match answer.unwrap_or(PlannedAnswer::Status(200)) {
            PlannedAnswer::Status(status) => Response::builder().status(status),
            PlannedAnswer::StatusWithHeader(status, name, value) => {
                Response::builder().status(status).header(name, value)
            }
            PlannedAnswer::Never => std::future::pending().await,
        };
        Ok(response.body(Body::from("a private page")).unwrap())
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}/{path}?{}", self.port, Self::URL_SECRET)
    }

    /// Makes a webhook channel that is named `name` and posts to that path, and returns its signing key. `fields` has
    /// further fields of the channel.
    pub async fn add_channel(&self, client: &Client, name: &str, fields: Value) -> String {
        let mut channel = json!({"name": name, "type": "CHANNEL_TYPE_WEBHOOK", "address": self.url(name)});
        channel.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        client.call("PutChannel", json!({"channel": channel})).await["signingKey"].as_str().unwrap_or_default().into()
    }

    pub fn plan_answers(&self, path: &str, answers: impl IntoIterator<Item = PlannedAnswer>) {
        self.paths.lock().unwrap().entry(path.into()).or_default().answers.extend(answers);
    }

    pub fn posts(&self, path: &str) -> Vec<ReceivedPost> {
        self.paths.lock().unwrap().entry(path.into()).or_default().posts.clone()
    }

    /// Waits until `path` has had at least `count` requests, and returns all of its requests.
    pub async fn wait_for_posts(&self, path: &str, count: usize) -> Vec<ReceivedPost> {
        wait_until(&format!("{count} posts to {path}"), async || self.posts(path).len() >= count).await;
        self.posts(path)
    }
}
