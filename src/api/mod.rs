//! The gRPC services. A request goes one way: authenticate, validate, authorize, commit, reply.

mod events;
mod jobs;
mod logs;
mod readiness;
mod requests;
mod status;
mod streams;
mod tasks;

use std::{sync::Arc, time::Duration};

pub use streams::Streams;
use tonic::{Request, Response, Status, service::Routes};

use crate::{
    auth::Access,
    domain::{Error, access::Caller, amount::Capacity, limits::Limits},
    proto::{job_service_server::JobServiceServer, task_service_server::TaskServiceServer},
    store::Store,
};

/// What every service needs.
pub struct Api {
    pub store: Store,
    pub access: Access,
    pub limits: Limits,
    pub streams: Streams,
    /// The longest that a stream stays silent.
    pub heartbeat: Duration,
    /// For a spec that names none.
    pub default_image: Option<String>,
    /// The launcher's capacity, if it cannot grow: then a task that exceeds it would wait for ever.
    pub fixed_capacity: Option<Capacity>,
}

/// The services. They expect a layer that has put the `Caller` into each request.
pub fn routes(api: &Arc<Api>) -> Routes {
    let limit = api.limits.message_size as usize;
    Routes::new(JobServiceServer::new(jobs::Jobs(api.clone())).max_decoding_message_size(limit))
        .add_service(TaskServiceServer::new(tasks::Tasks(api.clone())).max_decoding_message_size(limit))
}

pub const SERVICES: [&str; 2] =
    [crate::proto::job_service_server::SERVICE_NAME, crate::proto::task_service_server::SERVICE_NAME];

type Reply<T> = Result<Response<T>, Status>;

fn split<T>(request: Request<T>) -> Result<(Caller, T), Error> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Error::internal("a request passed no authentication"))?, message))
}

fn reply<T>(message: T) -> Reply<T> {
    Ok(Response::new(message))
}
