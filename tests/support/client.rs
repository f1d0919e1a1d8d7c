//! The generated clients with their default limits, and the waits that tests are written in.

use futures::TryStreamExt;
use marshalyard::proto::{job_service_client::JobServiceClient, task_service_client::TaskServiceClient, *};
use serde_json::Value;
use tonic::{
    Request, Response, Status, Streaming,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};

use super::{PATIENCE, in_time, spec, until};

#[derive(Clone)]
pub struct Bearer(pub(super) String);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", format!("Bearer {}", self.0).parse().unwrap());
        Ok(request)
    }
}

#[derive(Clone)]
pub struct Client {
    pub channel: Channel,
    pub(super) bearer: Bearer,
}

pub async fn next<T>(stream: &mut Streaming<T>) -> Result<Option<T>, Status> {
    in_time("a message", stream.message()).await
}

pub async fn collect<T>(opened: Result<Response<Streaming<T>>, Status>) -> Result<Vec<T>, Status> {
    in_time("a stream to end", opened?.into_inner().try_collect()).await
}

impl Client {
    pub fn new(address: &str, token: &str) -> Self {
        Self {
            channel: Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy(),
            bearer: Bearer(token.into()),
        }
    }

    pub fn jobs(&self) -> JobServiceClient<InterceptedService<Channel, Bearer>> {
        JobServiceClient::with_interceptor(self.channel.clone(), self.bearer.clone())
    }

    pub fn tasks(&self) -> TaskServiceClient<InterceptedService<Channel, Bearer>> {
        TaskServiceClient::with_interceptor(self.channel.clone(), self.bearer.clone())
    }

    pub async fn try_submit(&self, fields: Value, request_id: &str) -> Result<Task, Status> {
        let request =
            SubmitJobRequest { spec: Some(spec(fields)), request_id: request_id.into(), validate_only: false };
        Ok(self.jobs().submit_job(request).await?.into_inner().job.unwrap().task.unwrap())
    }

    pub async fn submit(&self, fields: Value) -> String {
        self.try_submit(fields, "").await.unwrap().id
    }

    pub async fn try_get(&self, id: &str) -> Result<Task, Status> {
        Ok(self.tasks().get_task(GetTaskRequest { id: id.into(), last_attempt: 0 }).await?.into_inner().task.unwrap())
    }

    pub async fn get(&self, id: &str) -> Task {
        self.try_get(id).await.unwrap()
    }

    pub async fn list(&self) -> Vec<Task> {
        self.tasks().list_tasks(ListTasksRequest::default()).await.unwrap().into_inner().tasks
    }

    pub async fn kill(&self, id: &str) -> Task {
        self.jobs().kill_job(KillJobRequest { id: id.into() }).await.unwrap().into_inner().job.unwrap().task.unwrap()
    }

    pub async fn pause(&self, id: &str) {
        self.jobs().pause_job(PauseJobRequest { id: id.into() }).await.unwrap();
    }

    pub async fn resume(&self, id: &str) {
        self.jobs().resume_job(ResumeJobRequest { id: id.into() }).await.unwrap();
    }

    /// Fails at once if the task ends first.
    pub async fn until(&self, id: &str, what: &str, holds: impl Fn(&Task) -> bool) -> Task {
        let mut task = Task::default();
        let began = std::time::Instant::now();
        let check = async || {
            task = self.get(id).await;
            if began.elapsed() > PATIENCE.mul_f32(0.95) && !holds(&task) {
                let events = Vec::from_iter(self.events(id).await.into_iter().map(|event| event.message));
                panic!("gave up waiting for {what}: {events:#?}");
            }
            if !holds(&task) && task.state().has_ended() {
                panic!("it was {} before it was {what}: {}\n{}", task.state().word(), task.message, self.log(id).await);
            }
            holds(&task)
        };
        until(what, check).await;
        task
    }

    pub async fn reaches(&self, id: &str, state: TaskState) -> Task {
        self.until(id, state.word(), |task| task.state() == state).await
    }

    pub async fn runs_attempt(&self, id: &str, attempt: i32) -> Task {
        self.until(id, &format!("running attempt {attempt}"), |task| task.ready && task.attempt_number() == attempt)
            .await
    }

    /// Submits a job, and returns its log once it has succeeded.
    pub async fn output_of(&self, fields: Value) -> String {
        let id = self.submit(fields).await;
        self.reaches(&id, TaskState::Succeeded).await;
        self.log(&id).await
    }

    pub async fn events(&self, id: &str) -> Vec<Event> {
        let request = WatchEventsRequest { task_id: id.into(), replay_only: true, ..Default::default() };
        let messages = collect(self.tasks().watch_events(request).await).await.unwrap();
        messages.into_iter().filter_map(|message| message.event).collect()
    }

    pub async fn warnings(&self, id: &str) -> Vec<String> {
        let events = self.events(id).await.into_iter();
        events.filter(|event| event.r#type() == EventType::Warning).map(|event| event.message).collect()
    }

    pub async fn log_bytes(&self, request: StreamLogsRequest) -> Vec<u8> {
        let messages = collect(self.tasks().stream_logs(request).await).await.unwrap();
        messages.into_iter().map(|message| message.data).collect::<Vec<_>>().concat()
    }

    pub async fn log(&self, id: &str) -> String {
        String::from_utf8(self.log_bytes(StreamLogsRequest { task_id: id.into(), ..Default::default() }).await).unwrap()
    }

    pub async fn has_logged(&self, id: &str, text: &str) {
        until(&format!("{text:?} in the log"), async || self.log(id).await.contains(text)).await;
    }
}
