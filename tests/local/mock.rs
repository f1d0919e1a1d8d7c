//! What a local task seems to serve. Its ports are this machine's, so the test can serve them itself.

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

/// Stands in for Jupyter's or TensorBoard's program, and prints the token and the flags that it was given.
pub fn stand_in() -> Value {
    json!(["sh", "-c", r#"echo "$JUPYTER_TOKEN" "$@"; exec sleep 300"#, "sh"])
}

/// By default it answers with the request's line and headers.
#[derive(Clone)]
pub struct Mock {
    pub port: u16,
    /// What Jupyter's lists of kernels and of terminals are. With `null` it fails.
    lists: Arc<Mutex<[Value; 2]>>,
    probes: Arc<Mutex<u32>>,
}

impl Mock {
    pub async fn on(port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let (port, lists) = (listener.local_addr().unwrap().port(), Arc::new([json!([]), json!([])].into()));
        let mock = Self { port, lists, probes: Arc::default() };
        let serving = mock.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let mock = serving.clone();
                let answer = service_fn(move |request| std::future::ready(Ok::<_, Infallible>(mock.answer(request))));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), answer).with_upgrades());
            }
        });
        mock
    }

    /// Serves the port of a task that runs `stand_in`.
    pub async fn behind(client: &Client, id: &str) -> Self {
        Self::on(client.wait_for_state(id, TaskState::Running).await.attempts[0].port as u16).await
    }

    pub fn list(&self, kernels: Value, terminals: Value) {
        *self.lists.lock().unwrap() = [kernels, terminals];
    }

    /// Waits for so many more probes.
    pub async fn probed(&self, times: u32) {
        let goal = *self.probes.lock().unwrap() + times;
        wait_until("more probes", async || *self.probes.lock().unwrap() >= goal).await;
    }

    fn answer(&self, mut request: Request<Incoming>) -> Response<Body> {
        let (response, path) = (Response::builder(), request.uri().path().to_owned());
        *self.probes.lock().unwrap() += u32::from(["/api/kernels", "/data/environment"].contains(&path.as_str()));
        let response = match path.as_str() {
            "/api/kernels" | "/api/terminals" => match &self.lists.lock().unwrap()[usize::from(path != "/api/kernels")]
            {
                Value::Null => response.status(500).body(Body::empty()),
                list => response.body(list.to_string().into()),
            },
            "/echo" => response.body(Body::new(request.into_body())),
            "/drip" => {
                let drop = |()| async {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                    Ok::<_, Infallible>(".")
                };
                response.body(Body::from_stream(stream::repeat(()).then(drop)))
            }
            "/cookies" => response
                .header("set-cookie", "yard-pass=planted; Path=/")
                .header("set-cookie", "theme=dark; DOMAIN=localhost; Path=/")
                .body(Body::empty()),
            "/socket" => {
                let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
                let upgrade = hyper::upgrade::on(&mut request);
                tokio::spawn(async move {
                    let socket = TokioIo::new(upgrade.await.unwrap());
                    let (to, from) = WebSocketStream::from_raw_socket(socket, Role::Server, None).await.split();
                    from.forward(to).await
                });
                let response = response.status(101).header("connection", "upgrade").header("upgrade", "websocket");
                response.header("sec-websocket-accept", accept).body(Body::empty())
            }
            _ => response.body(format!("{} {} {:?}", request.method(), request.uri(), request.headers()).into()),
        };
        response.unwrap()
    }
}
