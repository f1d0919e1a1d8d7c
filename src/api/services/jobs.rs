//! Implements JobService: submitting, reading and controlling batch jobs and sweeps. A sweep is a group of jobs that
//! one SubmitJobs call creates.

use std::sync::Arc;

use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response, submit::SubmissionRequest},
    domain::{
        Error, Result,
        tenancy::access::{Caller, TaskOperation},
    },
    proto::{job_service_server::JobService, *},
};

const KIND: Option<TaskKind> = Some(TaskKind::Job);

/// The handlers of JobService.
pub struct JobApi(pub Arc<Api>);

fn to_job(task: Task) -> Job {
    Job { task: Some(task) }
}

impl JobApi {
    async fn apply_job_operation(&self, caller: &Caller, id: &str, operation: TaskOperation) -> Result<Option<Job>> {
        Ok(Some(to_job(self.0.apply_task_operation(caller, KIND, id, operation).await?)))
    }
}

#[tonic::async_trait]
impl JobService for JobApi {
    async fn submit_job(&self, request: Request<SubmitJobRequest>) -> RpcResult<SubmitJobResponse> {
        let (caller, SubmitJobRequest { spec, request_id, validate_only }) = caller_and_message(request)?;
        let task = self
            .0
            .submit_task(&caller, &SubmissionRequest::new(TaskKind::Job, spec, request_id, validate_only))
            .await?;
        ok_response(SubmitJobResponse { job: Some(to_job(task)) })
    }

    async fn submit_jobs(&self, request: Request<SubmitJobsRequest>) -> RpcResult<SubmitJobsResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(self.0.submit_sweep(&caller, request).await?)
    }

    async fn rerun_job(&self, request: Request<RerunJobRequest>) -> RpcResult<RerunJobResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(RerunJobResponse { job: Some(to_job(self.0.rerun_job(&caller, request).await?)) })
    }

    async fn rerun_sweep(&self, request: Request<RerunSweepRequest>) -> RpcResult<RerunSweepResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(RerunSweepResponse { submitted: Some(self.0.rerun_sweep(&caller, request).await?) })
    }

    async fn list_sweeps(&self, request: Request<ListSweepsRequest>) -> RpcResult<ListSweepsResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(self.0.list_sweeps(&caller, request).await?)
    }

    async fn list_trials(&self, request: Request<ListTrialsRequest>) -> RpcResult<ListTrialsResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(self.0.list_trials(&caller, request).await?)
    }

    async fn get_sweep(&self, request: Request<GetSweepRequest>) -> RpcResult<GetSweepResponse> {
        let (caller, request) = caller_and_message(request)?;
        let permit = self.0.access.authorize_sweep_read(&caller, "id", &request.id).await?;
        ok_response(GetSweepResponse { sweep: Some(self.0.store.get_sweep(&permit).await?) })
    }

    async fn pause_sweep(&self, request: Request<PauseSweepRequest>) -> RpcResult<PauseSweepResponse> {
        let (caller, request) = caller_and_message(request)?;
        let outcome = self.0.apply_sweep_operation(&caller, ("id", &request.id), TaskOperation::Pause).await?;
        ok_response(PauseSweepResponse { job_count: outcome.job_count })
    }

    async fn resume_sweep(&self, request: Request<ResumeSweepRequest>) -> RpcResult<ResumeSweepResponse> {
        let (caller, request) = caller_and_message(request)?;
        let outcome = self.0.apply_sweep_operation(&caller, ("id", &request.id), TaskOperation::Resume).await?;
        ok_response(ResumeSweepResponse { job_count: outcome.job_count })
    }

    async fn approve_sweep(&self, request: Request<ApproveSweepRequest>) -> RpcResult<ApproveSweepResponse> {
        let (caller, request) = caller_and_message(request)?;
        let outcome = self.0.apply_sweep_operation(&caller, ("id", &request.id), TaskOperation::Approve).await?;
        ok_response(ApproveSweepResponse { job_count: outcome.job_count })
    }

    async fn delete_sweep(&self, request: Request<DeleteSweepRequest>) -> RpcResult<DeleteSweepResponse> {
        let (caller, request) = caller_and_message(request)?;
        let outcome = self.0.apply_sweep_operation(&caller, ("id", &request.id), TaskOperation::Delete).await?;
        ok_response(DeleteSweepResponse { job_count: outcome.job_count })
    }

    async fn set_sweep_priority(
        &self,
        request: Request<SetSweepPriorityRequest>,
    ) -> RpcResult<SetSweepPriorityResponse> {
        let (caller, request) = caller_and_message(request)?;
        let operation = TaskOperation::SetPriority(request.priority);
        let outcome = self.0.apply_sweep_operation(&caller, ("id", &request.id), operation).await?;
        let priority = outcome.operation.priority().unwrap_or_default();
        ok_response(SetSweepPriorityResponse { job_count: outcome.job_count, priority })
    }

    async fn report_progress(&self, request: Request<ReportProgressRequest>) -> RpcResult<ReportProgressResponse> {
        let (_, extensions, request) = request.into_parts();
        // The caller is not a user but one of a job's replicas. The middleware has authenticated the replica by the
        // token that the replica was given for its progress reports.
        let replica =
            extensions.get().ok_or_else(|| Error::internal("a request reached its handler without authentication"))?;
        self.0.store.report_progress(replica, request.report.unwrap_or_default()).await?;
        ok_response(ReportProgressResponse {})
    }

    async fn list_metrics(&self, request: Request<ListMetricsRequest>) -> RpcResult<ListMetricsResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(self.0.list_metrics(&caller, request).await?)
    }

    async fn list_checkpoints(&self, request: Request<ListCheckpointsRequest>) -> RpcResult<ListCheckpointsResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(self.0.list_checkpoints(&caller, request).await?)
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> RpcResult<GetJobResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(GetJobResponse {
            job: Some(to_job(self.0.get_task(&caller, KIND, &request.id, request.last_attempt).await?)),
        })
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> RpcResult<ListJobsResponse> {
        let (caller, ListJobsRequest { page_size, page_token, filter }) = caller_and_message(request)?;
        let (tasks, next_page_token) =
            self.0.list_tasks(&caller, KIND, filter.unwrap_or_default(), page_size, &page_token).await?;
        ok_response(ListJobsResponse { jobs: tasks.into_iter().map(to_job).collect(), next_page_token })
    }

    async fn approve_job(&self, request: Request<ApproveJobRequest>) -> RpcResult<ApproveJobResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(ApproveJobResponse {
            job: self.apply_job_operation(&caller, &request.id, TaskOperation::Approve).await?,
        })
    }

    async fn pause_job(&self, request: Request<PauseJobRequest>) -> RpcResult<PauseJobResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(PauseJobResponse {
            job: self.apply_job_operation(&caller, &request.id, TaskOperation::Pause).await?,
        })
    }

    async fn resume_job(&self, request: Request<ResumeJobRequest>) -> RpcResult<ResumeJobResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(ResumeJobResponse {
            job: self.apply_job_operation(&caller, &request.id, TaskOperation::Resume).await?,
        })
    }

    async fn kill_job(&self, request: Request<KillJobRequest>) -> RpcResult<KillJobResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(KillJobResponse { job: self.apply_job_operation(&caller, &request.id, TaskOperation::Kill).await? })
    }

    async fn add_command(&self, request: Request<AddCommandRequest>) -> RpcResult<AddCommandResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(AddCommandResponse { command: Some(self.0.add_command(&caller, request).await?) })
    }

    async fn list_commands(&self, request: Request<ListCommandsRequest>) -> RpcResult<ListCommandsResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(self.0.list_commands(&caller, request).await?)
    }

    async fn add_endpoint(&self, request: Request<AddEndpointRequest>) -> RpcResult<AddEndpointResponse> {
        let (caller, AddEndpointRequest { id, port }) = caller_and_message(request)?;
        ok_response(AddEndpointResponse {
            endpoint: Some(self.0.add_endpoint(&caller, &id, port.unwrap_or_default()).await?),
        })
    }

    async fn remove_endpoint(&self, request: Request<RemoveEndpointRequest>) -> RpcResult<RemoveEndpointResponse> {
        let (caller, RemoveEndpointRequest { id, name }) = caller_and_message(request)?;
        self.0.remove_endpoint(&caller, &id, &name).await?;
        ok_response(RemoveEndpointResponse {})
    }

    async fn list_endpoints(&self, request: Request<ListEndpointsRequest>) -> RpcResult<ListEndpointsResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(ListEndpointsResponse { endpoints: self.0.list_endpoints(&caller, &request.id).await? })
    }

    async fn set_job_priorities(
        &self,
        request: Request<SetJobPrioritiesRequest>,
    ) -> RpcResult<SetJobPrioritiesResponse> {
        let (caller, request) = caller_and_message(request)?;
        ok_response(SetJobPrioritiesResponse {
            priorities: self.0.set_priorities(&caller, KIND, request.priorities).await?,
        })
    }
}
