//! NotebookService.

use std::sync::Arc;

use tonic::Request;

use super::{Api, Reply, reply, split, submit::Launch};
use crate::{
    domain::{
        Result,
        access::{Caller, Command},
    },
    proto::{notebook_service_server::NotebookService, *},
};

const KIND: TaskKind = TaskKind::Notebook;

pub struct Notebooks(pub Arc<Api>);

impl Notebooks {
    fn notebook(&self, task: Task) -> Notebook {
        Notebook { url: self.0.gateway.own_url(&task), task: Some(task) }
    }

    async fn order(&self, caller: &Caller, id: &str, command: Command) -> Result<Option<Notebook>> {
        Ok(Some(self.notebook(self.0.order(caller, Some(KIND), id, command).await?)))
    }
}

#[tonic::async_trait]
impl NotebookService for Notebooks {
    async fn launch_notebook(&self, request: Request<LaunchNotebookRequest>) -> Reply<LaunchNotebookResponse> {
        let (caller, LaunchNotebookRequest { spec, request_id, validate_only }) = split(request)?;
        let task = self.0.launch(&caller, Launch::new(KIND, spec, request_id, validate_only)).await?;
        reply(LaunchNotebookResponse { notebook: Some(self.notebook(task)) })
    }

    async fn get_notebook(&self, request: Request<GetNotebookRequest>) -> Reply<GetNotebookResponse> {
        let (caller, request) = split(request)?;
        let task = self.0.get(&caller, Some(KIND), &request.id, request.last_attempt).await?;
        reply(GetNotebookResponse { notebook: Some(self.notebook(task)) })
    }

    async fn list_notebooks(&self, request: Request<ListNotebooksRequest>) -> Reply<ListNotebooksResponse> {
        let (caller, ListNotebooksRequest { page_size, page_token, filter }) = split(request)?;
        let (tasks, next_page_token) =
            self.0.list(&caller, Some(KIND), filter.unwrap_or_default(), page_size, &page_token).await?;
        let notebooks = tasks.into_iter().map(|task| self.notebook(task)).collect();
        reply(ListNotebooksResponse { notebooks, next_page_token })
    }

    async fn pause_notebook(&self, request: Request<PauseNotebookRequest>) -> Reply<PauseNotebookResponse> {
        let (caller, request) = split(request)?;
        reply(PauseNotebookResponse { notebook: self.order(&caller, &request.id, Command::Pause).await? })
    }

    async fn resume_notebook(&self, request: Request<ResumeNotebookRequest>) -> Reply<ResumeNotebookResponse> {
        let (caller, request) = split(request)?;
        reply(ResumeNotebookResponse { notebook: self.order(&caller, &request.id, Command::Resume).await? })
    }

    async fn kill_notebook(&self, request: Request<KillNotebookRequest>) -> Reply<KillNotebookResponse> {
        let (caller, request) = split(request)?;
        reply(KillNotebookResponse { notebook: self.order(&caller, &request.id, Command::Kill).await? })
    }
}
