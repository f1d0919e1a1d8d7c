//! Implements TaskService: the calls that apply to tasks of every kind. Its streams are implemented in `api::streams`.

use std::sync::Arc;

use tonic::{Request, Streaming};

use crate::{
    api::{
        Api, RpcResult, caller_and_message, ok_response, output_account,
        streams::{ResponseStream, code_upload, events, exec_and_tunnel, files, log_search, logs, readiness},
    },
    domain::tenancy::access::TaskOperation,
    proto::{task_service_server::TaskService, *},
};

/// The handlers of TaskService.
pub struct TaskApi(pub Arc<Api>);

#[tonic::async_trait]
impl TaskService for TaskApi {
    type WatchEventsStream = ResponseStream<WatchEventsResponse>;
    type WatchReadinessStream = ResponseStream<WatchReadinessResponse>;
    type SearchLogStream = ResponseStream<SearchLogResponse>;
    type StreamLogsStream = ResponseStream<StreamLogsResponse>;
    type DownloadFilesStream = ResponseStream<DownloadFilesResponse>;
    type ListFilesStream = ResponseStream<ListFilesResponse>;
    type ExecStream = ResponseStream<ExecResponse>;
    type TunnelStream = ResponseStream<TunnelResponse>;

    async fn get_task(&self, request: Request<GetTaskRequest>) -> RpcResult<GetTaskResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(GetTaskResponse {
            task: Some(self.0.get_task(&caller, None, &request.id, request.last_attempt).await?),
        })
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> RpcResult<ListTasksResponse> {
        let (caller, ListTasksRequest { page_size, page_token, filter }) = caller_and_message(request)?;
        let (tasks, next_page_token) =
            self.0.list_tasks(&caller, None, filter.unwrap_or_default(), page_size, &page_token).await?;
        ok_response(ListTasksResponse { tasks, next_page_token })
    }

    async fn count_tasks(&self, request: Request<CountTasksRequest>) -> RpcResult<CountTasksResponse> {
        let (caller, CountTasksRequest { filter }) = caller_and_message(request)?;
        ok_response(CountTasksResponse { counts: self.0.count_tasks(&caller, filter.unwrap_or_default()).await? })
    }

    async fn list_queue(&self, request: Request<ListQueueRequest>) -> RpcResult<ListQueueResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(self.0.list_queue(&caller, &request.virtual_cluster).await?)
    }

    async fn explain_task(&self, request: Request<ExplainTaskRequest>) -> RpcResult<ExplainTaskResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(ExplainTaskResponse { explanation: Some(self.0.explain_task(&caller, &request.id).await?) })
    }

    async fn approve_task(&self, request: Request<ApproveTaskRequest>) -> RpcResult<ApproveTaskResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(ApproveTaskResponse {
            task: Some(self.0.apply_task_operation(&caller, None, &request.id, TaskOperation::Approve).await?),
        })
    }

    async fn set_task_priorities(
        &self,
        request: Request<SetTaskPrioritiesRequest>,
    ) -> RpcResult<SetTaskPrioritiesResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(SetTaskPrioritiesResponse {
            priorities: self.0.set_priorities(&caller, None, request.priorities).await?,
        })
    }

    async fn update_task(&self, request: Request<UpdateTaskRequest>) -> RpcResult<UpdateTaskResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(UpdateTaskResponse { task: Some(self.0.update_task(&caller, request).await?) })
    }

    async fn resume_task(&self, request: Request<ResumeTaskRequest>) -> RpcResult<ResumeTaskResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(ResumeTaskResponse {
            task: Some(self.0.apply_task_operation(&caller, None, &request.id, TaskOperation::Resume).await?),
        })
    }

    async fn kill_tasks(&self, request: Request<KillTasksRequest>) -> RpcResult<KillTasksResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(KillTasksResponse { killed_count: self.0.kill_tasks(&caller, request).await? as i32 })
    }

    async fn upload_code(&self, request: Request<Streaming<UploadCodeRequest>>) -> RpcResult<UploadCodeResponse> {
        ok_response(code_upload::upload_code(&self.0, request).await?)
    }

    async fn download_files(&self, request: Request<DownloadFilesRequest>) -> RpcResult<Self::DownloadFilesStream> {
        let output = output_account(&request)?;
        let (caller, request) = caller_and_message(request)?;
        ok_response(files::download_files(&self.0, &caller, output, request).await?)
    }

    async fn list_files(&self, request: Request<ListFilesRequest>) -> RpcResult<Self::ListFilesStream> {
        let output = output_account(&request)?;
        let (caller, request) = caller_and_message(request)?;
        ok_response(files::list_files(&self.0, &caller, output, request).await?)
    }

    async fn delete_task(&self, request: Request<DeleteTaskRequest>) -> RpcResult<DeleteTaskResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(DeleteTaskResponse {
            id: self.0.apply_task_operation(&caller, None, &request.id, TaskOperation::Delete).await?.id,
        })
    }

    async fn create_open_link(&self, request: Request<CreateOpenLinkRequest>) -> RpcResult<CreateOpenLinkResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(self.0.create_open_link(&caller, request).await?)
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> RpcResult<Self::WatchEventsStream> {
        let output = output_account(&request)?;
        let (caller, request) = caller_and_message(request)?;
        let task = match request.task_id.as_str() {
            "" => None,
            id => Some(self.0.access.resolve_task(&caller, None, "task_id", id).await?),
        };
        let events = events::watch_events(self.0.clone(), &caller, output.clone(), task.as_ref(), request).await?;
        ok_response(self.0.open_read_stream(&caller, output, task, events)?)
    }

    async fn watch_readiness(&self, request: Request<WatchReadinessRequest>) -> RpcResult<Self::WatchReadinessStream> {
        let output = output_account(&request)?;
        let (caller, request) = caller_and_message(request)?;
        let task = self.0.access.resolve_task(&caller, None, "task_id", &request.task_id).await?;
        let statuses = readiness::watch_readiness(self.0.clone(), caller.authorize_read(&task)?);
        ok_response(self.0.open_read_stream(&caller, output, Some(task), statuses)?)
    }

    async fn stream_logs(&self, request: Request<StreamLogsRequest>) -> RpcResult<Self::StreamLogsStream> {
        let output = output_account(&request)?;
        let (caller, request) = caller_and_message(request)?;
        let task = self.0.access.resolve_task(&caller, None, "task_id", &request.task_id).await?;
        let chunks = logs::stream_logs(self.0.clone(), caller.authorize_read(&task)?, output.clone(), request).await?;
        ok_response(self.0.open_read_stream(&caller, output, Some(task), chunks)?)
    }

    async fn search_log(&self, request: Request<SearchLogRequest>) -> RpcResult<Self::SearchLogStream> {
        let output = output_account(&request)?;
        let (caller, request) = caller_and_message(request)?;
        let task = self.0.access.resolve_task(&caller, None, "task_id", &request.task_id).await?;
        let matches = log_search::search_log(self.0.clone(), caller.authorize_read(&task)?, request).await?;
        ok_response(self.0.open_read_stream(&caller, output, Some(task), matches)?)
    }

    async fn exec(&self, request: Request<Streaming<ExecRequest>>) -> RpcResult<Self::ExecStream> {
        ok_response(exec_and_tunnel::open_exec_session(&self.0, request).await?)
    }

    async fn tunnel(&self, request: Request<Streaming<TunnelRequest>>) -> RpcResult<Self::TunnelStream> {
        ok_response(exec_and_tunnel::open_tunnel_session(&self.0, request).await?)
    }
}
