//! TensorboardService.

use std::sync::Arc;

use tonic::Request;

use super::{Api, Reply, reply, split, submit::Launch};
use crate::{
    domain::access::Command,
    proto::{tensorboard_service_server::TensorboardService, *},
};

const KIND: TaskKind = TaskKind::Tensorboard;

pub struct Tensorboards(pub Arc<Api>);

impl Tensorboards {
    fn board(&self, task: Task) -> Tensorboard {
        Tensorboard { url: self.0.gateway.own_url(&task), task: Some(task), endpoint: None }
    }
}

#[tonic::async_trait]
impl TensorboardService for Tensorboards {
    async fn launch_tensorboard(&self, request: Request<LaunchTensorboardRequest>) -> Reply<LaunchTensorboardResponse> {
        let (caller, LaunchTensorboardRequest { spec, request_id, validate_only }) = split(request)?;
        let task = self.0.launch(&caller, Launch::new(KIND, spec, request_id, validate_only)).await?;
        reply(LaunchTensorboardResponse { tensorboard: Some(self.board(task)) })
    }

    async fn get_tensorboard(&self, request: Request<GetTensorboardRequest>) -> Reply<GetTensorboardResponse> {
        let (caller, request) = split(request)?;
        let task = self.0.get(&caller, Some(KIND), &request.id, request.last_attempt).await?;
        let endpoint = self.0.endpoints(&caller, &task.id).await?.pop();
        reply(GetTensorboardResponse { tensorboard: Some(Tensorboard { endpoint, ..self.board(task) }) })
    }

    async fn list_tensorboards(&self, request: Request<ListTensorboardsRequest>) -> Reply<ListTensorboardsResponse> {
        let (caller, ListTensorboardsRequest { page_size, page_token, filter }) = split(request)?;
        let (tasks, next_page_token) =
            self.0.list(&caller, Some(KIND), filter.unwrap_or_default(), page_size, &page_token).await?;
        let tensorboards = tasks.into_iter().map(|task| self.board(task)).collect();
        reply(ListTensorboardsResponse { tensorboards, next_page_token })
    }

    async fn kill_tensorboard(&self, request: Request<KillTensorboardRequest>) -> Reply<KillTensorboardResponse> {
        let (caller, request) = split(request)?;
        let task = self.0.order(&caller, Some(KIND), &request.id, Command::Kill).await?;
        reply(KillTensorboardResponse { tensorboard: Some(self.board(task)) })
    }
}
