//! JobService.

use std::sync::Arc;

use tonic::Request;

use super::{Api, Reply, reply, split, submit::Launch};
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Command},
    },
    proto::{job_service_server::JobService, *},
};

const KIND: Option<TaskKind> = Some(TaskKind::Job);

pub struct Jobs(pub Arc<Api>);

fn job(task: Task) -> Job {
    Job { task: Some(task) }
}

impl Jobs {
    async fn order(&self, caller: &Caller, id: &str, command: Command) -> Result<Option<Job>> {
        Ok(Some(job(self.0.order(caller, KIND, id, command).await?)))
    }
}

#[tonic::async_trait]
impl JobService for Jobs {
    async fn submit_job(&self, request: Request<SubmitJobRequest>) -> Reply<SubmitJobResponse> {
        let (caller, SubmitJobRequest { spec, request_id, validate_only }) = split(request)?;
        let task = self.0.launch(&caller, Launch::new(TaskKind::Job, spec, request_id, validate_only)).await?;
        reply(SubmitJobResponse { job: Some(job(task)) })
    }

    async fn submit_jobs(&self, request: Request<SubmitJobsRequest>) -> Reply<SubmitJobsResponse> {
        let (caller, request) = split(request)?;
        reply(self.0.submit_sweep(&caller, request).await?)
    }

    async fn get_sweep(&self, request: Request<GetSweepRequest>) -> Reply<GetSweepResponse> {
        let (caller, request) = split(request)?;
        let permit = self.0.access.readable_sweep(&caller, "id", &request.id).await?;
        reply(GetSweepResponse { sweep: Some(self.0.store.sweep(&permit).await?) })
    }

    async fn report_progress(&self, request: Request<ReportProgressRequest>) -> Reply<ReportProgressResponse> {
        let (_, extensions, request) = request.into_parts();
        let replica = extensions.get().ok_or_else(|| Error::internal("a request passed no authentication"))?;
        self.0.store.report(replica, request.report.unwrap_or_default()).await?;
        reply(ReportProgressResponse {})
    }

    async fn list_metrics(&self, request: Request<ListMetricsRequest>) -> Reply<ListMetricsResponse> {
        let (caller, request) = split(request)?;
        reply(self.0.metrics(&caller, request).await?)
    }

    async fn list_checkpoints(&self, request: Request<ListCheckpointsRequest>) -> Reply<ListCheckpointsResponse> {
        let (caller, request) = split(request)?;
        reply(self.0.checkpoints(&caller, request).await?)
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Reply<GetJobResponse> {
        let (caller, request) = split(request)?;
        reply(GetJobResponse { job: Some(job(self.0.get(&caller, KIND, &request.id, request.last_attempt).await?)) })
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let (caller, ListJobsRequest { page_size, page_token, filter }) = split(request)?;
        let (tasks, next_page_token) =
            self.0.list(&caller, KIND, filter.unwrap_or_default(), page_size, &page_token).await?;
        reply(ListJobsResponse { jobs: tasks.into_iter().map(job).collect(), next_page_token })
    }

    async fn approve_job(&self, request: Request<ApproveJobRequest>) -> Reply<ApproveJobResponse> {
        let (caller, request) = split(request)?;
        reply(ApproveJobResponse { job: self.order(&caller, &request.id, Command::Approve).await? })
    }

    async fn pause_job(&self, request: Request<PauseJobRequest>) -> Reply<PauseJobResponse> {
        let (caller, request) = split(request)?;
        reply(PauseJobResponse { job: self.order(&caller, &request.id, Command::Pause).await? })
    }

    async fn resume_job(&self, request: Request<ResumeJobRequest>) -> Reply<ResumeJobResponse> {
        let (caller, request) = split(request)?;
        reply(ResumeJobResponse { job: self.order(&caller, &request.id, Command::Resume).await? })
    }

    async fn kill_job(&self, request: Request<KillJobRequest>) -> Reply<KillJobResponse> {
        let (caller, request) = split(request)?;
        reply(KillJobResponse { job: self.order(&caller, &request.id, Command::Kill).await? })
    }

    async fn add_command(&self, request: Request<AddCommandRequest>) -> Reply<AddCommandResponse> {
        let (caller, request) = split(request)?;
        reply(AddCommandResponse { command: Some(self.0.add_command(&caller, request).await?) })
    }

    async fn list_commands(&self, request: Request<ListCommandsRequest>) -> Reply<ListCommandsResponse> {
        let (caller, request) = split(request)?;
        reply(self.0.commands(&caller, request).await?)
    }

    async fn add_endpoint(&self, request: Request<AddEndpointRequest>) -> Reply<AddEndpointResponse> {
        let (caller, AddEndpointRequest { id, port }) = split(request)?;
        reply(AddEndpointResponse {
            endpoint: Some(self.0.add_endpoint(&caller, &id, port.unwrap_or_default()).await?),
        })
    }

    async fn list_endpoints(&self, request: Request<ListEndpointsRequest>) -> Reply<ListEndpointsResponse> {
        let (caller, request) = split(request)?;
        reply(ListEndpointsResponse { endpoints: self.0.endpoints(&caller, &request.id).await? })
    }

    async fn set_job_priorities(&self, request: Request<SetJobPrioritiesRequest>) -> Reply<SetJobPrioritiesResponse> {
        let (caller, request) = split(request)?;
        reply(SetJobPrioritiesResponse { priorities: self.0.prioritize(&caller, KIND, request.priorities).await? })
    }
}
