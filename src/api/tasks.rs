//! TaskService. Each of its streams has a file of its own.

use std::sync::Arc;

use tonic::{Request, Streaming};

use super::{
    Api, Reply, code, events, files, logs, output_account, readiness, reply, sessions, split, streams::Outgoing,
};
use crate::{
    domain::access::Command,
    proto::{task_service_server::TaskService, *},
};

pub struct Tasks(pub Arc<Api>);

#[tonic::async_trait]
impl TaskService for Tasks {
    type WatchEventsStream = Outgoing<WatchEventsResponse>;
    type WatchReadinessStream = Outgoing<WatchReadinessResponse>;
    type StreamLogsStream = Outgoing<StreamLogsResponse>;
    type DownloadFilesStream = Outgoing<DownloadFilesResponse>;
    type ExecStream = Outgoing<ExecResponse>;
    type TunnelStream = Outgoing<TunnelResponse>;

    async fn get_task(&self, request: Request<GetTaskRequest>) -> Reply<GetTaskResponse> {
        let (caller, request) = split(request)?;
        reply(GetTaskResponse { task: Some(self.0.get(&caller, None, &request.id, request.last_attempt).await?) })
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> Reply<ListTasksResponse> {
        let (caller, ListTasksRequest { page_size, page_token, filter }) = split(request)?;
        let (tasks, next_page_token) =
            self.0.list(&caller, None, filter.unwrap_or_default(), page_size, &page_token).await?;
        reply(ListTasksResponse { tasks, next_page_token })
    }

    async fn explain_task(&self, request: Request<ExplainTaskRequest>) -> Reply<ExplainTaskResponse> {
        let (caller, request) = split(request)?;
        reply(ExplainTaskResponse { explanation: Some(self.0.explain(&caller, &request.id).await?) })
    }

    async fn approve_task(&self, request: Request<ApproveTaskRequest>) -> Reply<ApproveTaskResponse> {
        let (caller, request) = split(request)?;
        reply(ApproveTaskResponse { task: Some(self.0.order(&caller, None, &request.id, Command::Approve).await?) })
    }

    async fn set_task_priorities(
        &self,
        request: Request<SetTaskPrioritiesRequest>,
    ) -> Reply<SetTaskPrioritiesResponse> {
        let (caller, request) = split(request)?;
        reply(SetTaskPrioritiesResponse { priorities: self.0.prioritize(&caller, None, request.priorities).await? })
    }

    async fn resume_task(&self, request: Request<ResumeTaskRequest>) -> Reply<ResumeTaskResponse> {
        let (caller, request) = split(request)?;
        reply(ResumeTaskResponse { task: Some(self.0.order(&caller, None, &request.id, Command::Resume).await?) })
    }

    async fn kill_tasks(&self, request: Request<KillTasksRequest>) -> Reply<KillTasksResponse> {
        let (caller, request) = split(request)?;
        reply(KillTasksResponse { killed_count: self.0.kill(&caller, request).await? as i32 })
    }

    async fn upload_code(&self, request: Request<Streaming<UploadCodeRequest>>) -> Reply<UploadCodeResponse> {
        reply(code::upload(&self.0, request).await?)
    }

    async fn download_files(&self, request: Request<DownloadFilesRequest>) -> Reply<Self::DownloadFilesStream> {
        let output = output_account(&request)?;
        let (caller, request) = split(request)?;
        reply(files::download(&self.0, &caller, output, request).await?)
    }

    async fn delete_task(&self, request: Request<DeleteTaskRequest>) -> Reply<DeleteTaskResponse> {
        let (caller, request) = split(request)?;
        reply(DeleteTaskResponse { id: self.0.order(&caller, None, &request.id, Command::Delete).await?.id })
    }

    async fn create_open_link(&self, request: Request<CreateOpenLinkRequest>) -> Reply<CreateOpenLinkResponse> {
        let (caller, request) = split(request)?;
        reply(self.0.link(&caller, request).await?)
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Reply<Self::WatchEventsStream> {
        let output = output_account(&request)?;
        let (caller, request) = split(request)?;
        let task = match request.task_id.as_str() {
            "" => None,
            id => Some(self.0.access.task(&caller, None, "task_id", id).await?),
        };
        let events = events::watch(self.0.clone(), &caller, output.clone(), task.as_ref(), request).await?;
        reply(self.0.open(&caller, output, task, events)?)
    }

    async fn watch_readiness(&self, request: Request<WatchReadinessRequest>) -> Reply<Self::WatchReadinessStream> {
        let output = output_account(&request)?;
        let (caller, request) = split(request)?;
        let task = self.0.access.task(&caller, None, "task_id", &request.task_id).await?;
        let statuses = readiness::watch(self.0.clone(), caller.may_read(&task)?);
        reply(self.0.open(&caller, output, Some(task), statuses)?)
    }

    async fn stream_logs(&self, request: Request<StreamLogsRequest>) -> Reply<Self::StreamLogsStream> {
        let output = output_account(&request)?;
        let (caller, request) = split(request)?;
        let task = self.0.access.task(&caller, None, "task_id", &request.task_id).await?;
        let chunks = logs::stream(self.0.clone(), caller.may_read(&task)?, output.clone(), request).await?;
        reply(self.0.open(&caller, output, Some(task), chunks)?)
    }

    async fn exec(&self, request: Request<Streaming<ExecRequest>>) -> Reply<Self::ExecStream> {
        reply(sessions::exec(&self.0, request).await?)
    }

    async fn tunnel(&self, request: Request<Streaming<TunnelRequest>>) -> Reply<Self::TunnelStream> {
        reply(sessions::tunnel(&self.0, request).await?)
    }
}
