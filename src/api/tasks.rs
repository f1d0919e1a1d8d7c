//! TaskService. Each of its streams has a file of its own.

use std::sync::Arc;

use tonic::Request;

use super::{Api, Reply, events, logs, readiness, reply, split, streams::Outgoing};
use crate::proto::{task_service_server::TaskService, *};

pub struct Tasks(pub Arc<Api>);

#[tonic::async_trait]
impl TaskService for Tasks {
    type WatchEventsStream = Outgoing<WatchEventsResponse>;
    type WatchReadinessStream = Outgoing<WatchReadinessResponse>;
    type StreamLogsStream = Outgoing<StreamLogsResponse>;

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

    async fn delete_task(&self, request: Request<DeleteTaskRequest>) -> Reply<DeleteTaskResponse> {
        let (caller, request) = split(request)?;
        let permit = self.0.access.task(&caller, None, "id", &request.id).await?;
        reply(DeleteTaskResponse { id: self.0.store.delete(&permit).await?.id })
    }

    async fn watch_events(&self, request: Request<WatchEventsRequest>) -> Reply<Self::WatchEventsStream> {
        let (caller, request) = split(request)?;
        reply(self.0.streams.open(&caller, events::watch(self.0.clone(), &caller, request).await?)?)
    }

    async fn watch_readiness(&self, request: Request<WatchReadinessRequest>) -> Reply<Self::WatchReadinessStream> {
        let (caller, request) = split(request)?;
        let permit = self.0.access.task(&caller, None, "task_id", &request.task_id).await?;
        reply(self.0.streams.open(&caller, readiness::watch(self.0.clone(), permit))?)
    }

    async fn stream_logs(&self, request: Request<StreamLogsRequest>) -> Reply<Self::StreamLogsStream> {
        let (caller, request) = split(request)?;
        reply(self.0.streams.open(&caller, logs::stream(self.0.clone(), &caller, request).await?)?)
    }
}
