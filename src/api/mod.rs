//! Implements the gRPC services. Every request takes the same steps: authenticate, validate, authorize, commit, reply.

mod audited_changes;
mod commands_and_endpoints;
mod explain;
mod metrics_and_checkpoints;
mod pagination;
mod queue;
mod removed_users;
mod rerun;
pub mod services;
mod status;
mod streams;
mod submit;
mod sweeps;
mod task_queries;

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, service::Routes};

use crate::{
    auth::{AccessControl, CallerWatch, OutputAccount},
    control::{Controller, ExplainQuerySender},
    domain::{
        Error,
        base::{amount::ResourceAmount, limits::Limits},
        cluster::prices::Prices,
        submit::storage_probe::DefaultImages,
        tenancy::access::Caller,
    },
    gateway::Gateway,
    launcher::Launcher,
    proto::{
        acl_service_server::AclServiceServer, cluster_service_server::ClusterServiceServer,
        identity_service_server::IdentityServiceServer, job_service_server::JobServiceServer,
        notebook_service_server::NotebookServiceServer, notification_service_server::NotificationServiceServer,
        setup_service_server::SetupServiceServer, shell_service_server::ShellServiceServer,
        sign_in_service_server::SignInServiceServer, task_service_server::TaskServiceServer,
        template_service_server::TemplateServiceServer, tensorboard_service_server::TensorboardServiceServer,
    },
    store::Store,
};

/// The largest request of SignInService, which anyone can call.
const MAX_SIGN_IN_MESSAGE_BYTES: usize = 64 << 10;

/// The state that all services share.
pub struct Api {
    pub store: Store,
    /// Authenticates callers, resolves the task ids that they give, and enforces the limits per user.
    pub access: Arc<AccessControl>,
    /// Connects users to running tasks: their ports, commands, files and SSH sessions.
    pub gateway: Arc<Gateway>,
    pub limits: Limits,
    /// The token that is cancelled when the server shuts down, which ends every response stream.
    pub shutdown: CancellationToken,
    /// The longest time that a stream stays silent before it sends a heartbeat.
    pub heartbeat_interval: Duration,
    /// The API uses the launcher to keep personal secrets, to check submissions and to list the nodes. Only the control
    /// loops launch tasks.
    pub launcher: Arc<dyn Launcher>,
    pub images: DefaultImages,
    /// A call holds this lock while it changes a personal secret.
    pub secret_change_lock: Arc<tokio::sync::Mutex<()>>,
    /// The channel through which the API asks the scheduler why a task waits.
    pub explainer: ExplainQuerySender,
    /// The controller, which the API uses for diagnoses and to test channels. The API does not run the control loops.
    pub control: Controller,
    /// The capacity of the local launcher's machine, or `None` on Kubernetes, where a cluster can grow. A task that
    /// exceeds this capacity is refused, because the task would wait forever.
    pub fixed_capacity: Option<ResourceAmount>,
    pub prices: Option<Prices>,
    pub started_at: tokio::time::Instant,
}

/// Returns the routes of all services. Middleware must have put two extensions into each request: a `CallerWatch`,
/// which holds the authenticated caller, and an `OutputAccount`, which counts the reply's buffered bytes.
pub fn service_routes(api: &Arc<Api>) -> Routes {
    let limit = api.limits.message_size as usize;
    Routes::new(JobServiceServer::new(services::jobs::JobApi(api.clone())).max_decoding_message_size(limit))
        .add_service(AclServiceServer::new(services::acl::AclApi(api.clone())).max_decoding_message_size(limit))
        .add_service(
            IdentityServiceServer::new(services::identity::IdentityApi(api.clone())).max_decoding_message_size(limit),
        )
        .add_service(
            ClusterServiceServer::new(services::cluster::ClusterApi(api.clone())).max_decoding_message_size(limit),
        )
        .add_service(
            TemplateServiceServer::new(services::templates::TemplateApi(api.clone())).max_decoding_message_size(limit),
        )
        .add_service(
            NotebookServiceServer::new(services::notebooks::NotebookApi(api.clone())).max_decoding_message_size(limit),
        )
        .add_service(
            NotificationServiceServer::new(services::notifications::NotificationApi(api.clone()))
                .max_decoding_message_size(limit),
        )
        .add_service(SetupServiceServer::new(services::setup::SetupApi(api.clone())).max_decoding_message_size(limit))
        .add_service(ShellServiceServer::new(services::shells::ShellApi(api.clone())).max_decoding_message_size(limit))
        .add_service(
            TensorboardServiceServer::new(services::tensorboards::TensorboardApi(api.clone()))
                .max_decoding_message_size(limit),
        )
        .add_service(
            SignInServiceServer::new(services::sign_in::SignInApi(api.clone()))
                .max_decoding_message_size(MAX_SIGN_IN_MESSAGE_BYTES),
        )
        .add_service(TaskServiceServer::new(services::tasks::TaskApi(api.clone())).max_decoding_message_size(limit))
}

type RpcResult<T> = Result<Response<T>, Status>;

/// Splits a request into its caller and its message. The caller's credentials are checked again, because a client can
/// send the body long after its headers were authenticated.
fn caller_and_message<T>(request: Request<T>) -> Result<(Caller, T), Error> {
    let (_, mut extensions, message) = request.into_parts();
    let mut caller_watch: CallerWatch =
        extensions.remove().ok_or_else(|| Error::internal("a request reached its handler without authentication"))?;
    Ok((caller_watch.current_caller()?.clone(), message))
}

/// Returns the account that counts the reply's buffered bytes towards `limits.buffered_output`.
fn output_account<T>(request: &Request<T>) -> Result<OutputAccount, Error> {
    request
        .extensions()
        .get()
        .cloned()
        .ok_or_else(|| Error::internal("a request reached its handler without authentication"))
}

fn ok_response<T>(message: T) -> RpcResult<T> {
    Ok(Response::new(message))
}
