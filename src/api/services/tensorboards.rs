//! Implements TensorboardService: launching, reading and killing TensorBoards.

use std::sync::Arc;

use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response, submit::SubmissionRequest},
    domain::tenancy::access::TaskOperation,
    proto::{tensorboard_service_server::TensorboardService, *},
};

const KIND: TaskKind = TaskKind::Tensorboard;

/// The handlers of TensorboardService.
pub struct TensorboardApi(pub Arc<Api>);

impl TensorboardApi {
    fn to_tensorboard(&self, task: Task) -> Tensorboard {
        Tensorboard { url: self.0.gateway.builtin_endpoint_url(&task), task: Some(task), endpoint: None }
    }
}

#[tonic::async_trait]
impl TensorboardService for TensorboardApi {
    async fn launch_tensorboard(
        &self,
        request: Request<LaunchTensorboardRequest>,
    ) -> RpcResult<LaunchTensorboardResponse> {
        let (caller, LaunchTensorboardRequest { spec, request_id, validate_only }) = caller_and_message(request)?;
        let task = self.0.submit_task(&caller, &SubmissionRequest::new(KIND, spec, request_id, validate_only)).await?;
        ok_response(LaunchTensorboardResponse { tensorboard: Some(self.to_tensorboard(task)) })
    }

    async fn get_tensorboard(&self, request: Request<GetTensorboardRequest>) -> RpcResult<GetTensorboardResponse> {
        let (caller, request) = caller_and_message(request)?;
        let task = self.0.get_task(&caller, Some(KIND), &request.id, request.last_attempt).await?;
        let endpoint = self.0.list_endpoints(&caller, &task.id).await?.pop();
        ok_response(GetTensorboardResponse { tensorboard: Some(Tensorboard { endpoint, ..self.to_tensorboard(task) }) })
    }

    async fn list_tensorboards(
        &self,
        request: Request<ListTensorboardsRequest>,
    ) -> RpcResult<ListTensorboardsResponse> {
        let (caller, ListTensorboardsRequest { page_size, page_token, filter }) = caller_and_message(request)?;
        let (tasks, next_page_token) =
            self.0.list_tasks(&caller, Some(KIND), filter.unwrap_or_default(), page_size, &page_token).await?;
        let tensorboards = tasks.into_iter().map(|task| self.to_tensorboard(task)).collect();
        ok_response(ListTensorboardsResponse { tensorboards, next_page_token })
    }

    async fn kill_tensorboard(&self, request: Request<KillTensorboardRequest>) -> RpcResult<KillTensorboardResponse> {
        let (caller, request) = caller_and_message(request)?;
        let task = self.0.apply_task_operation(&caller, Some(KIND), &request.id, TaskOperation::Kill).await?;
        ok_response(KillTensorboardResponse { tensorboard: Some(self.to_tensorboard(task)) })
    }
}
