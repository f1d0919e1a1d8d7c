//! This module wraps the generated gRPC clients, with their default limits, in the calls and waits that tests use.
//!
//! A method whose name starts with `try_` returns the error of a failed call. Most others panic.

use futures::TryStreamExt;
use marshalyard::proto::{
    identity_service_client::IdentityServiceClient, job_service_client::JobServiceClient,
    task_service_client::TaskServiceClient, *,
};
use serde_json::Value;
use tonic::{
    Request, Response, Status, Streaming,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use super::{WAIT_TIMEOUT, spec_from_json, wait_until, with_timeout};

/// Adds a bearer token to every request.
#[derive(Clone)]
pub struct BearerInterceptor(pub(super) String);

impl Interceptor for BearerInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", format!("Bearer {}", self.0).parse().unwrap());
        Ok(request)
    }
}

/// A connection to a server, and the token that authenticates each call.
#[derive(Clone)]
pub struct Client {
    pub channel: Channel,
    pub(super) bearer: BearerInterceptor,
}

/// Waits up to `WAIT_TIMEOUT` for the next message of `stream`.
pub async fn next_message<T>(stream: &mut Streaming<T>) -> Result<Option<T>, Status> {
    with_timeout("a message", stream.message()).await
}

/// Reads the reply of a streaming call to its end, waiting up to `WAIT_TIMEOUT`.
pub async fn collect_stream<T>(response: Result<Response<Streaming<T>>, Status>) -> Result<Vec<T>, Status> {
    with_timeout("a stream to end", response?.into_inner().try_collect()).await
}

impl Client {
    /// Creates a client that connects to `address` on its first call.
    pub fn new(address: &str, token: &str) -> Self {
        Self {
            channel: Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy(),
            bearer: BearerInterceptor(token.into()),
        }
    }

    pub fn jobs(&self) -> JobServiceClient<InterceptedService<Channel, BearerInterceptor>> {
        JobServiceClient::with_interceptor(self.channel.clone(), self.bearer.clone())
    }

    pub fn identity(&self) -> IdentityServiceClient<InterceptedService<Channel, BearerInterceptor>> {
        IdentityServiceClient::with_interceptor(self.channel.clone(), self.bearer.clone())
    }

    pub fn tasks(&self) -> TaskServiceClient<InterceptedService<Channel, BearerInterceptor>> {
        TaskServiceClient::with_interceptor(self.channel.clone(), self.bearer.clone())
    }

    /// Submits a job whose spec is given as JSON. A non-empty `request_id` makes the submission idempotent.
    pub async fn try_submit(&self, spec: Value, request_id: &str) -> Result<Task, Status> {
        let request =
            SubmitJobRequest { spec: Some(spec_from_json(spec)), request_id: request_id.into(), validate_only: false };
        Ok(self.jobs().submit_job(request).await?.into_inner().job.unwrap().task.unwrap())
    }

    /// Submits a job whose spec is given as JSON, and returns its id.
    pub async fn submit(&self, spec: Value) -> String {
        self.try_submit(spec, "").await.unwrap().id
    }

    pub async fn try_get(&self, id: &str) -> Result<Task, Status> {
        Ok(self.tasks().get_task(GetTaskRequest { id: id.into(), last_attempt: 0 }).await?.into_inner().task.unwrap())
    }

    pub async fn get(&self, id: &str) -> Task {
        self.try_get(id).await.unwrap()
    }

    /// Returns the first page of tasks, with no filter.
    pub async fn list(&self) -> Vec<Task> {
        self.tasks().list_tasks(ListTasksRequest::default()).await.unwrap().into_inner().tasks
    }

    /// Kills a job, and returns its task as the reply shows it. The job may still be stopping.
    pub async fn kill(&self, id: &str) -> Task {
        self.jobs().kill_job(KillJobRequest { id: id.into() }).await.unwrap().into_inner().job.unwrap().task.unwrap()
    }

    pub async fn pause(&self, id: &str) {
        self.jobs().pause_job(PauseJobRequest { id: id.into() }).await.unwrap();
    }

    pub async fn resume(&self, id: &str) {
        self.jobs().resume_job(ResumeJobRequest { id: id.into() }).await.unwrap();
    }

    /// Waits until the task meets `condition`, and returns the task. Panics at once if the task ends first.
    pub async fn wait_for_task(&self, id: &str, description: &str, condition: impl Fn(&Task) -> bool) -> Task {
        let mut task = Task::default();
        let started_at = std::time::Instant::now();
        let check = async || {
            task = self.get(id).await;
            if started_at.elapsed() > WAIT_TIMEOUT.mul_f32(0.95) && !condition(&task) {
                // Give up just before `wait_until` would, so that the panic can show the task's events.
                let events = Vec::from_iter(self.events(id).await.into_iter().map(|event| event.message));
                panic!("gave up waiting for {description}: {events:#?}");
            }
            if !condition(&task) && task.state().has_ended() {
                panic!(
                    "it was {} before it was {description}: {}\n{}",
                    task.state().as_str(),
                    task.message,
                    self.log(id).await
                );
            }
            condition(&task)
        };

        wait_until(description, check).await;
        task
    }

    /// Polls until the task is in `state`, and returns the task. A state that lasts only briefly can be missed.
    pub async fn wait_for_state(&self, id: &str, state: TaskState) -> Task {
        self.wait_for_task(id, state.as_str(), |task| task.state() == state).await
    }

    /// Waits until the task is ready in the given attempt. An attempt is one run of a task, and the first has the
    /// number 1. A job is ready as soon as it runs, and any other task once it answers a probe.
    pub async fn wait_for_ready_attempt(&self, id: &str, attempt: i32) -> Task {
        let is_ready = |task: &Task| task.ready && task.attempt_number() == attempt;
        self.wait_for_task(id, &format!("running attempt {attempt}"), is_ready).await
    }

    /// Submits a job, and returns its log once it has succeeded.
    pub async fn run_and_get_log(&self, spec: Value) -> String {
        let id = self.submit(spec).await;
        self.wait_for_state(&id, TaskState::Succeeded).await;
        self.log(&id).await
    }

    /// Returns the stored events of a task. An empty `id` returns those of every task that the caller may see.
    pub async fn events(&self, id: &str) -> Vec<Event> {
        let request = WatchEventsRequest { task_id: id.into(), replay_only: true, ..Default::default() };
        let messages = collect_stream(self.tasks().watch_events(request).await).await.unwrap();
        messages.into_iter().filter_map(|message| message.event).collect()
    }

    /// Returns the messages of a task's warning events.
    pub async fn warnings(&self, id: &str) -> Vec<String> {
        let events = self.events(id).await.into_iter();
        events.filter(|event| event.r#type() == EventType::Warning).map(|event| event.message).collect()
    }

    /// Reads the log stream that `request` opens to its end, and joins its data.
    pub async fn log_bytes(&self, request: StreamLogsRequest) -> Vec<u8> {
        let messages = collect_stream(self.tasks().stream_logs(request).await).await.unwrap();
        messages.into_iter().map(|message| message.data).collect::<Vec<_>>().concat()
    }

    /// Returns all that is stored of a task's log so far.
    pub async fn log(&self, id: &str) -> String {
        String::from_utf8(self.log_bytes(StreamLogsRequest { task_id: id.into(), ..Default::default() }).await).unwrap()
    }

    pub async fn wait_for_log_text(&self, id: &str, text: &str) {
        wait_until(&format!("{text:?} in the log"), async || self.log(id).await.contains(text)).await;
    }
}
