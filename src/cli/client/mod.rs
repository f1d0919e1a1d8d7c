//! Finds the server's address and the user's token, and builds gRPC clients that send the token with every call.

pub(crate) mod metric_series;
pub(crate) mod rate_limit_retry;
pub(crate) mod relay;
pub(crate) mod resumable_streams;
pub(crate) mod saved_login;
pub(crate) mod tls;

use std::{error::Error as _, path::Path, time::Duration};

use tonic::{
    Code, Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport,
};
use tonic_types::StatusExt;

use super::{CliError, GlobalFlags, Result};
use crate::{
    domain::{
        ADDRESS_FILE, ADMIN_TOKEN_FILE, DEFAULT_ADDRESS, base::time::backoff, quoted,
        tenancy::access::ON_BEHALF_OF_HEADER,
    },
    proto::{self, GetTaskRequest, ListTasksRequest, Task, TaskFilter},
};
use rate_limit_retry::RateLimitRetryChannel;
use tls::ClientTlsFiles;

/// The largest reply that the client accepts. It is generous because admins can raise the server's limits.
const MAX_REPLY_BYTES: usize = 256 << 20;

/// The address of a server and the credentials for it. `yard login` saves this as JSON.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct ConnectionSettings {
    pub address: String,
    pub token: Option<String>,
    #[serde(flatten)]
    pub tls: ClientTlsFiles,
    /// The user on whose behalf every call is made.
    #[serde(skip)]
    pub on_behalf_of: Option<String>,
}

/// Removes the spaces and line ends that pasting adds, and returns `None` if nothing is left.
pub fn trimmed_non_empty(text: Option<String>) -> Option<String> {
    text.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Normalizes an address, so that `http://localhost:1/` and `127.0.0.1:1` compare equal.
pub fn canonical_address(address: &str) -> String {
    let address = address.trim_start_matches("http://").trim_end_matches('/');
    let authority_start = address.find("://").map_or(0, |index| index + "://".len());
    let (scheme, authority) = address.split_at(authority_start);
    match authority.strip_prefix("localhost") {
        Some(port) if port.is_empty() || port.starts_with(':') => format!("{scheme}127.0.0.1{port}"),
        _ => address.to_owned(),
    }
}

/// Returns the URL of a server's address. An address without a scheme means plain HTTP.
pub fn address_to_url(address: &str) -> String {
    if address.contains("://") { address.to_owned() } else { format!("http://{address}") }
}

pub fn is_same_server(a: &str, b: &str) -> bool {
    canonical_address(a) == canonical_address(b)
}

impl GlobalFlags {
    /// Chooses the server and the credentials. `--address` and the environment come first, then the saved login, and
    /// last the files that a server on this machine wrote to `data_dir`.
    pub fn connection_settings(&self, data_dir: Option<&Path>) -> Result<ConnectionSettings> {
        let address = trimmed_non_empty(self.address.clone());
        let token = trimmed_non_empty(std::env::var("YARD_TOKEN").ok());
        // A damaged login file must not stop a user who has given both the address and the token.
        let login = if address.is_some() && token.is_some() {
            saved_login::load_saved_login().unwrap_or_default()
        } else {
            saved_login::load_saved_login()?
        };

        let read_data_file = |name| trimmed_non_empty(crate::text_file::read(&data_dir?.join(name)).ok());
        let local_server = ConnectionSettings {
            address: read_data_file(ADDRESS_FILE).unwrap_or_else(|| DEFAULT_ADDRESS.into()),
            token: read_data_file(ADMIN_TOKEN_FILE),
            ..ConnectionSettings::default()
        };
        let address = address.unwrap_or_else(|| login.as_ref().unwrap_or(&local_server).address.clone());

        // A saved token is sent only to the server that it was saved for.
        let saved = login.into_iter().chain([local_server]).find(|saved| is_same_server(&saved.address, &address));
        let saved = saved.unwrap_or_default();
        let tls = ClientTlsFiles::from_env();
        // The server prefers a token to a certificate, so a saved token would override a certificate that the user has
        // named in the environment.
        let token = token.or(saved.token.filter(|_| !tls.has_certificate()));
        Ok(ConnectionSettings {
            address,
            token,
            tls: tls.with_fallback(saved.tls),
            on_behalf_of: self.on_behalf_of.clone(),
        })
    }
}

/// Calls a List RPC page by page until it has all `$items`, or `$limit` of them, and merges the pages into one reply.
macro_rules! all_pages {
    (
        $client:ident,
        $service:ident.$list:ident($request:ident { $($field:ident: $value:expr),* }),
        $items:ident
    ) => {
        all_pages!($client, $service.$list($request { $($field: $value),* }), $items, i32::MAX)
    };
    (
        $client:ident,
        $service:ident.$list:ident($request:ident { $($field:ident: $value:expr),* }),
        $items:ident,
        $limit:expr
    ) => {{
        let mut pages = Vec::new();
        $crate::cli::for_each_page!($client, $service.$list($request { $($field: $value),* }), $items, $limit, |page| {
            pages.push(page)
        });
        let mut merged = pages.remove(0);
        for page in pages {
            merged.$items.extend(page.$items);
            merged.next_page_token = page.next_page_token;
        }
        merged
    }};
}
pub(super) use all_pages;

/// Calls a List RPC page by page, and runs `$visit` on each page before it asks for the next page. It stops after the
/// last page, or after `$limit` entries of `$items`. Its value is the `next_page_token` of the last page that it got.
macro_rules! for_each_page {
    (
        $client:ident,
        $service:ident.$list:ident($request:ident { $($field:ident: $value:expr),* }),
        $items:ident,
        $limit:expr,
        |$page:ident| $visit:expr
    ) => {{
        let mut request = $request { page_size: $limit, page_token: String::new(), $($field: $value),* };
        loop {
            let $page = $client.check_reply($service.$list(request.clone()).await)?;
            request.page_size -= $page.$items.len() as i32;
            request.page_token.clone_from(&$page.next_page_token);
            $visit;
            if request.page_token.is_empty() || request.page_size <= 0 {
                break request.page_token;
            }
        }
    }};
}
pub(super) use for_each_page;

/// Defines a method of [`ApiClient`] for each service, which returns that service's generated client.
macro_rules! services {
    ($($name:ident: $module:ident::$client:ident),*) => {$(
        pub fn $name(&self) -> proto::$module::$client<AuthenticatedChannel> {
            proto::$module::$client::new(self.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES)
        }
    )*};
}

/// Adds the same headers to every call: the token and the user on whose behalf the call is made, if there are any.
#[derive(Clone)]
pub struct CredentialsInterceptor(Vec<(&'static str, AsciiMetadataValue)>);

impl Interceptor for CredentialsInterceptor {
    fn call(&mut self, mut request: Request<()>) -> std::result::Result<Request<()>, Status> {
        for (name, value) in &self.0 {
            request.metadata_mut().insert(*name, value.clone());
        }
        Ok(request)
    }
}

type AuthenticatedChannel = InterceptedService<RateLimitRetryChannel, CredentialsInterceptor>;

/// The client of all the server's services. It connects on the first call, and again whenever the connection is lost.
pub struct ApiClient {
    channel: AuthenticatedChannel,
    /// A channel for calls that may take any time to be answered, such as uploads.
    channel_without_timeout: AuthenticatedChannel,
    address: String,
}

impl ApiClient {
    pub fn new(ConnectionSettings { address, token, tls, on_behalf_of }: &ConnectionSettings) -> Result<Self> {
        let invalid_address =
            || CliError::Message(format!("{} is not an address; write HOST:PORT or a URL", quoted(address)));
        let mut endpoint = transport::Endpoint::from_shared(address_to_url(address)).map_err(|_| invalid_address())?;
        match endpoint.uri().scheme_str() {
            // An address that was written without a scheme must have a port.
            Some("http") if address.contains("://") || endpoint.uri().port().is_some() => {}
            Some("https") => {
                endpoint = tls.configure_endpoint(endpoint)?;
            }
            _ => return Err(invalid_address()),
        }

        let endpoint = endpoint
            .connect_timeout(Duration::from_secs(10))
            .http2_keep_alive_interval(Duration::from_secs(20))
            // The connection's window is much larger than a stream's, so that a few streams that are not being read,
            // such as forwarded connections, cannot stall the other streams.
            .initial_stream_window_size(1 << 20)
            .initial_connection_window_size(32 << 20);

        let mut headers = Vec::new();
        if let Some(token) = token {
            let invalid = |_| CliError::Message("the token has invalid characters; check YARD_TOKEN".into());
            headers.push(("authorization", format!("Bearer {token}").parse().map_err(invalid)?));
        }
        if let Some(user) = on_behalf_of {
            let invalid = |_| CliError::Message(format!("--as: {} is not a user's name", quoted(user)));
            headers.push((ON_BEHALF_OF_HEADER, user.as_bytes().try_into().map_err(invalid)?));
        }

        let endpoints = [endpoint.clone().timeout(Duration::from_secs(60)), endpoint];
        let [channel, channel_without_timeout] = endpoints.map(|endpoint| {
            InterceptedService::new(
                RateLimitRetryChannel(endpoint.connect_lazy()),
                CredentialsInterceptor(headers.clone()),
            )
        });
        Ok(Self { channel, channel_without_timeout, address: address.clone() })
    }

    pub fn tasks_without_timeout(&self) -> proto::task_service_client::TaskServiceClient<AuthenticatedChannel> {
        proto::task_service_client::TaskServiceClient::new(self.channel_without_timeout.clone())
    }

    services! {
        jobs: job_service_client::JobServiceClient,
        tasks: task_service_client::TaskServiceClient,
        notebooks: notebook_service_client::NotebookServiceClient,
        shells: shell_service_client::ShellServiceClient,
        tensorboards: tensorboard_service_client::TensorboardServiceClient,
        notifications: notification_service_client::NotificationServiceClient,
        acl: acl_service_client::AclServiceClient,
        identity: identity_service_client::IdentityServiceClient,
        sign_in: sign_in_service_client::SignInServiceClient,
        cluster: cluster_service_client::ClusterServiceClient,
        setup: setup_service_client::SetupServiceClient,
        templates: template_service_client::TemplateServiceClient
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Turns the status of a failed call into a [`CliError`] that also records the server's address.
    pub fn rpc_error(&self, status: Status) -> CliError {
        CliError::Rpc(Box::new(status), self.address.clone())
    }

    /// Returns the message of a successful call, or turns the call's status into a [`CliError`].
    pub fn check_reply<T>(&self, reply: std::result::Result<Response<T>, Status>) -> Result<T> {
        reply.map(Response::into_inner).map_err(|status| self.rpc_error(status))
    }

    pub async fn get_task(&self, id: &str) -> Result<Task> {
        let request = GetTaskRequest { id: id.to_owned(), last_attempt: 0 };
        Ok(self.check_reply(self.tasks().get_task(request).await)?.task.unwrap_or_default())
    }

    pub async fn newest_job_of_sweep(&self, sweep_id: &str) -> Result<Option<Task>> {
        let filter = Some(TaskFilter { sweep_id: sweep_id.to_owned(), ..TaskFilter::default() });
        let request = ListTasksRequest { filter, page_size: 1, ..ListTasksRequest::default() };
        Ok(self.check_reply(self.tasks().list_tasks(request).await)?.tasks.pop())
    }

    /// Returns all tasks that `filter` selects, newest first.
    pub async fn list_all_tasks(&self, filter: TaskFilter) -> Result<Vec<Task>> {
        let mut tasks = self.tasks();
        Ok(all_pages!(self, tasks.list_tasks(ListTasksRequest { filter: Some(filter) }), tasks).tasks)
    }

    /// Reads a task again and again until it meets `condition`, and returns it.
    pub async fn poll_task_until(&self, id: &str, condition: impl Fn(&Task) -> bool) -> Result<Task> {
        let mut polls = 0;
        loop {
            let task = self.get_task(id).await?;
            if condition(&task) {
                return Ok(task);
            }
            polls += 1;
            tokio::time::sleep(backoff(Duration::from_millis(100), Duration::from_secs(1), polls)).await;
        }
    }
}

/// Returns whether a failed call may succeed later. A status that has a source error comes from the client's own
/// transport, and is always retryable.
pub fn is_retryable(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::Unknown)
        || status.source().is_some()
        || status.get_details_retry_info().is_some()
}

/// Returns whether the call failed while connecting, and so certainly never reached a server.
pub fn is_connect_error(status: &Status) -> bool {
    std::iter::successors(status.source(), |&cause| cause.source()).any(|cause| cause.is::<tonic::ConnectError>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_host_localhost_is_the_same_server_as_the_loopback_address() {
        assert!(is_same_server("http://localhost:50051/", "127.0.0.1:50051"));
        assert!(is_same_server("https://localhost", "https://127.0.0.1"));
        assert!(!is_same_server("localhost.example.com:443", "127.0.0.1.example.com:443"));
        assert!(!is_same_server("a.localhost:443", "a.127.0.0.1:443"));
    }
}
