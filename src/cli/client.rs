//! Finding the server, and the generated clients with our token on every call.

use std::{error::Error as _, path::Path, time::Duration};

use tonic::{
    Code, Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{self, Channel, ClientTlsConfig},
};

use super::{Failure, Result};
use crate::{
    domain::{ADDRESS_FILE, DEFAULT_ADDRESS, TOKEN_FILE, quoted},
    proto::{GetTaskRequest, Task, job_service_client::JobServiceClient, task_service_client::TaskServiceClient},
};

/// Admins can raise the server's limits; the client need not stand in the way.
const MAX_REPLY_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
pub struct Connection {
    /// The server, as HOST:PORT or a URL. The token comes from YARD_TOKEN [default: the server on this machine]
    #[arg(long, env = "YARD_ADDRESS", display_order = 100)]
    address: Option<String>,
}

pub struct Endpoint {
    pub address: String,
    pub token: Option<String>,
}

impl Connection {
    pub fn endpoint(&self, data_dir: Option<&Path>) -> Endpoint {
        let given = |text: Option<String>| text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let saved = |name| given(std::fs::read_to_string(data_dir?.join(name)).ok());
        let own = saved(ADDRESS_FILE).unwrap_or_else(|| DEFAULT_ADDRESS.into());
        let address = given(self.address.clone()).unwrap_or_else(|| own.clone());
        // The admin's token goes to no server but the one that it belongs to.
        let is_own =
            address.trim_start_matches("http://").trim_end_matches('/').replace("localhost", "127.0.0.1") == own;
        Endpoint {
            address,
            token: given(std::env::var("YARD_TOKEN").ok()).or_else(|| saved(TOKEN_FILE).filter(|_| is_own)),
        }
    }
}

#[derive(Clone)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> std::result::Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

type Service = InterceptedService<Channel, Bearer>;

/// Connects on the first call, and again whenever the connection is lost.
pub struct Client {
    service: Service,
    address: String,
}

impl Client {
    pub fn new(Endpoint { address, token }: &Endpoint) -> Result<Self> {
        let unusable = || Failure::Input(format!("{} is not an address; write HOST:PORT or a URL", quoted(address)));
        let url = if address.contains("://") { address.clone() } else { format!("http://{address}") };
        let mut endpoint = transport::Endpoint::from_shared(url).map_err(|_| unusable())?;
        match endpoint.uri().scheme_str() {
            Some("http") if address.contains("://") || endpoint.uri().port().is_some() => {}
            Some("https") => {
                let tls = endpoint.tls_config(ClientTlsConfig::new().with_native_roots());
                endpoint = tls.map_err(|error| Failure::Input(format!("cannot set up TLS: {error:?}")))?;
            }
            _ => return Err(unusable()),
        }
        let channel = endpoint
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(60))
            .http2_keep_alive_interval(Duration::from_secs(20))
            .connect_lazy();
        let header = token.as_ref().map(|token| format!("Bearer {token}").parse()).transpose();
        let header = header
            .map_err(|_| Failure::Input("the token has characters that no token has; check YARD_TOKEN".into()))?;
        Ok(Self { service: InterceptedService::new(channel, Bearer(header)), address: address.clone() })
    }

    pub fn jobs(&self) -> JobServiceClient<Service> {
        JobServiceClient::new(self.service.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub fn tasks(&self) -> TaskServiceClient<Service> {
        TaskServiceClient::new(self.service.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    pub fn failure(&self, status: Status) -> Failure {
        Failure::Call(Box::new(status), self.address.clone())
    }

    pub fn reply<T>(&self, reply: std::result::Result<Response<T>, Status>) -> Result<T> {
        reply.map(Response::into_inner).map_err(|status| self.failure(status))
    }

    pub async fn task(&self, id: &str) -> Result<Task> {
        let request = GetTaskRequest { id: id.to_owned(), last_attempt: 0 };
        Ok(self.reply(self.tasks().get_task(request).await)?.task.unwrap_or_default())
    }
}

/// Whether the same call may work later. A status with a source was made by our own transport.
pub fn may_pass(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::Unknown)
        || status.source().is_some()
}

/// Whether the call certainly never reached a server.
pub fn never_connected(status: &Status) -> bool {
    std::iter::successors(status.source(), |&cause| cause.source()).any(|cause| cause.is::<tonic::ConnectError>())
}
