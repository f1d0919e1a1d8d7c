//! Implements NotebookService: launching, reading and controlling Jupyter notebooks.

use std::sync::Arc;

use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response, submit::SubmissionRequest},
    domain::{
        Result,
        tenancy::access::{Caller, TaskOperation},
    },
    proto::{notebook_service_server::NotebookService, *},
};

const KIND: TaskKind = TaskKind::Notebook;

/// The handlers of NotebookService.
pub struct NotebookApi(pub Arc<Api>);

impl NotebookApi {
    fn to_notebook(&self, task: Task) -> Notebook {
        Notebook { url: self.0.gateway.builtin_endpoint_url(&task), task: Some(task) }
    }

    async fn apply_notebook_operation(
        &self,
        caller: &Caller,
        id: &str,
        operation: TaskOperation,
    ) -> Result<Option<Notebook>> {
        Ok(Some(self.to_notebook(self.0.apply_task_operation(caller, Some(KIND), id, operation).await?)))
    }
}

#[tonic::async_trait]
impl NotebookService for NotebookApi {
    async fn launch_notebook(&self, request: Request<LaunchNotebookRequest>) -> RpcResult<LaunchNotebookResponse> {
        let (caller, LaunchNotebookRequest { spec, request_id, validate_only }) = caller_and_message(request)?;
        let task = self.0.submit_task(&caller, &SubmissionRequest::new(KIND, spec, request_id, validate_only)).await?;
        ok_response(LaunchNotebookResponse { notebook: Some(self.to_notebook(task)) })
    }

    async fn get_notebook(&self, request: Request<GetNotebookRequest>) -> RpcResult<GetNotebookResponse> {
        let (caller, request) = caller_and_message(request)?;
        let task = self.0.get_task(&caller, Some(KIND), &request.id, request.last_attempt).await?;
        ok_response(GetNotebookResponse { notebook: Some(self.to_notebook(task)) })
    }

    async fn list_notebooks(&self, request: Request<ListNotebooksRequest>) -> RpcResult<ListNotebooksResponse> {
        let (caller, ListNotebooksRequest { page_size, page_token, filter }) = caller_and_message(request)?;
        let (tasks, next_page_token) =
            self.0.list_tasks(&caller, Some(KIND), filter.unwrap_or_default(), page_size, &page_token).await?;
        let notebooks = tasks.into_iter().map(|task| self.to_notebook(task)).collect();
        ok_response(ListNotebooksResponse { notebooks, next_page_token })
    }

    async fn pause_notebook(&self, request: Request<PauseNotebookRequest>) -> RpcResult<PauseNotebookResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(PauseNotebookResponse {
            notebook: self.apply_notebook_operation(&caller, &request.id, TaskOperation::Pause).await?,
        })
    }

    async fn resume_notebook(&self, request: Request<ResumeNotebookRequest>) -> RpcResult<ResumeNotebookResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(ResumeNotebookResponse {
            notebook: self.apply_notebook_operation(&caller, &request.id, TaskOperation::Resume).await?,
        })
    }

    async fn kill_notebook(&self, request: Request<KillNotebookRequest>) -> RpcResult<KillNotebookResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(KillNotebookResponse {
            notebook: self.apply_notebook_operation(&caller, &request.id, TaskOperation::Kill).await?,
        })
    }
}
