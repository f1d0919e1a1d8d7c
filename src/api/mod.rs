//! The gRPC services. A request goes one way: authenticate, validate, authorize, commit, reply.

mod audited_changes;
mod commands_and_endpoints;
mod explain;
mod metrics_and_checkpoints;
mod pagination;
mod removed_users;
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
        submit::storage_probe::DefaultImages,
        tenancy::access::Caller,
    },
    gateway::Gateway,
    launcher::Launcher,
    proto::{
        acl_service_server::AclServiceServer, cluster_service_server::ClusterServiceServer,
        identity_service_server::IdentityServiceServer, job_service_server::JobServiceServer,
        notebook_service_server::NotebookServiceServer, shell_service_server::ShellServiceServer,
        task_service_server::TaskServiceServer, template_service_server::TemplateServiceServer,
        tensorboard_service_server::TensorboardServiceServer,
    },
    store::Store,
};

/// What every service needs.
pub struct Api {
    pub store: Store,
    pub access: Arc<AccessControl>,
    pub gateway: Arc<Gateway>,
    pub limits: Limits,
    pub shutdown: CancellationToken,
    /// The longest that a stream stays silent.
    pub heartbeat_interval: Duration,
    /// It keeps secrets' values and knows the nodes. Only the control loops tell it to run anything.
    pub launcher: Arc<dyn Launcher>,
    pub images: DefaultImages,
    /// Held while a personal secret changes.
    pub secret_change_lock: Arc<tokio::sync::Mutex<()>>,
    pub explainer: ExplainQuerySender,
    /// For its diagnosis.
    pub control: Controller,
    /// What the launcher has, if that cannot grow: then a task that exceeds it would wait for ever.
    pub fixed_capacity: Option<ResourceAmount>,
}

/// The services. They expect a layer that has put the caller, as a `Following`, into each request.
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
        .add_service(ShellServiceServer::new(services::shells::ShellApi(api.clone())).max_decoding_message_size(limit))
        .add_service(
            TensorboardServiceServer::new(services::tensorboards::TensorboardApi(api.clone()))
                .max_decoding_message_size(limit),
        )
        .add_service(TaskServiceServer::new(services::tasks::TaskApi(api.clone())).max_decoding_message_size(limit))
}

type RpcResult<T> = Result<Response<T>, Status>;

/// The caller as they stand now: they chose how long after its headers the request's body came.
fn caller_and_message<T: prost::Name>(request: Request<T>) -> Result<(Caller, T), Error> {
    let (_, mut extensions, message) = request.into_parts();
    let mut following: CallerWatch =
        extensions.remove().ok_or_else(|| Error::internal("a request passed no authentication"))?;
    Ok((following.current_caller()?.clone().with_rpc_name(T::NAME.trim_end_matches("Request")), message))
}

/// The account that the output of the request's reply is charged to.
fn output_account<T>(request: &Request<T>) -> Result<OutputAccount, Error> {
    request.extensions().get().cloned().ok_or_else(|| Error::internal("a request passed no authentication"))
}

fn ok_response<T>(message: T) -> RpcResult<T> {
    Ok(Response::new(message))
}
