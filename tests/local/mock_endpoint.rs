//! Provides a mock HTTP server that plays Jupyter, TensorBoard or a job's own endpoint.
//!
//! A local task's ports are this machine's ports. So the task only sleeps, and the test process serves the task's port.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::body::Body;
use futures::{StreamExt, stream};
use http::{Request, Response};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use marshalyard::proto::TaskState;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{handshake::derive_accept_key, protocol::Role},
};

use crate::support::*;

/// Returns a command to run in place of Jupyter or TensorBoard. It prints its token and its flags, and then sleeps.
pub fn stand_in_command() -> Value {
    json!(["sh", "-c", r#"echo "$JUPYTER_TOKEN" "$@"; exec sleep 300"#, "sh"])
}

/// An HTTP server in the test process. On a path that `answer` does not name, it echoes the request line and headers.
#[derive(Clone)]
pub struct MockEndpoint {
    pub port: u16,
    /// The replies to Jupyter's `/api/kernels` and `/api/terminals`. A `null` makes the request fail with status 500.
    jupyter_lists: Arc<Mutex<[Value; 2]>>,
    /// How many times the server has probed the mock.
    probe_count: Arc<Mutex<u32>>,
}

impl MockEndpoint {
    /// Starts a mock on `port`, or on a free port if `port` is 0.
    pub async fn listen_on(port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let jupyter_lists = Arc::new([json!([]), json!([])].into());
        let mock = Self { port, jupyter_lists, probe_count: Arc::default() };

        let shared_mock = mock.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let mock = shared_mock.clone();
                let answer = service_fn(move |request| std::future::ready(Ok::<_, Infallible>(mock.answer(request))));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), answer).with_upgrades());
            }
        });
        mock
    }

    /// Waits until a task that runs `stand_in_command` is running, and starts a mock on the task's port.
    pub async fn for_task(client: &Client, id: &str) -> Self {
        let task = client.wait_for_state(id, TaskState::Running).await;
        Self::listen_on(task.attempts.last().unwrap().port as u16).await
    }

    /// Sets the kernels and the terminals that the mock reports as Jupyter.
    pub fn set_jupyter_lists(&self, kernels: Value, terminals: Value) {
        *self.jupyter_lists.lock().unwrap() = [kernels, terminals];
    }

    /// Waits until the server has probed the mock `times` more times.
    pub async fn wait_for_probes(&self, times: u32) {
        let goal = *self.probe_count.lock().unwrap() + times;
        wait_until("more probes", async || *self.probe_count.lock().unwrap() >= goal).await;
    }

    /// Builds the response to a request, and counts the request if it is one of the server's probes.
    fn answer(&self, mut request: Request<Incoming>) -> Response<Body> {
        let response = Response::builder();
        let path = request.uri().path().to_owned();
        let is_probe = ["/api/kernels", "/data/environment"].contains(&path.as_str());
        *self.probe_count.lock().unwrap() += u32::from(is_probe);
        let list_index = usize::from(path != "/api/kernels");

        let response = match path.as_str() {
            "/api/kernels" | "/api/terminals" => match &self.jupyter_lists.lock().unwrap()[list_index] {
                Value::Null => response.status(500).body(Body::empty()),
                list => response.body(list.to_string().into()),
            },
            "/echo" => response.body(Body::new(request.into_body())),
            // A body that never ends.
            "/drip" => {
                let next_chunk = |()| async {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    Ok::<_, Infallible>(".")
                };
                response.body(Body::from_stream(stream::repeat(()).then(next_chunk)))
            }
            // Cookies that the gateway must not pass on as they are.
            "/cookies" => response
                .header("set-cookie", "yard-pass=planted; Path=/")
                .header("set-cookie", "theme=dark; DOMAIN=localhost; Path=/")
                .body(Body::empty()),
            // A WebSocket that echoes.
            "/socket" => {
                let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
                let upgrade = hyper::upgrade::on(&mut request);
                tokio::spawn(async move {
                    let socket = TokioIo::new(upgrade.await.unwrap());
                    let (outgoing, incoming) =
                        WebSocketStream::from_raw_socket(socket, Role::Server, None).await.split();
                    incoming.forward(outgoing).await
                });
                let response = response.status(101).header("connection", "upgrade").header("upgrade", "websocket");
                response.header("sec-websocket-accept", accept).body(Body::empty())
            }
            _ => response.body(format!("{} {} {:?}", request.method(), request.uri(), request.headers()).into()),
        };
        response.unwrap()
    }
}
