//! A `SimulatedServer` is a server without its API: a store on SQLite, the control loops, and a fake launcher.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use prost_reflect::DynamicMessage;
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    clock,
    control::{Controller, ExplainQuerySender, TaskControlSettings},
    domain::{
        Result,
        base::{id::TaskId, limits::Limits, time},
        spec::update::SpecUpdate,
        submit::{NewTask, ProposedTask, ReferencedTask, SweepMember},
        tenancy::{
            access::{Caller, Permit, TaskIdentity, TaskOperation, TaskOperationAccess},
            edit::{ADMIN_USER, DirectoryEditor},
        },
    },
    launcher::fake::{FakeLauncher, ReplicaScript},
    proto::{Event, Task, TaskKind, TaskSpec, TaskState, descriptor},
    store::{
        Database, LeaderElection, LeaderTerm, LogFilter, Membership, Store, SweepRequest, SweepSubmission,
        TaskSubmission, simulated_faults::newest_term,
    },
};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);

/// How long a test waits for any condition, measured on the paused clock.
const WAIT_TIMEOUT: Duration = Duration::from_secs(48 * 3600);
/// How long the control loops stay down after a crash.
const DOWNTIME: Duration = Duration::from_secs(5);

/// The server of one test. Its methods act as the cluster admin.
pub struct SimulatedServer {
    pub launcher: Arc<FakeLauncher>,
    pub store: Store,
    control: Controller,
    control_loops: Mutex<AbortOnDropHandle<()>>,
    _election: LeaderElection,
    folder: tempfile::TempDir,
}

/// Runs the control loops as the leader of `term`. When the launcher's `crash_countdown` runs out, the loops are
/// dropped, as in a crash, and start afresh after `DOWNTIME`.
async fn run_control_loops(control: Controller, launcher: Arc<FakeLauncher>, term: LeaderTerm) {
    let (_election, membership) = watch::channel(Membership { term: Some(term), ..Membership::default() });
    loop {
        launcher.report_all_replicas();
        let mut commits = control.store.subscribe_to_task_changes(None);
        let count_commits = async {
            loop {
                commits.notified().await;
                launcher.crash_countdown.count_step().await;
            }
        };
        let (_explain_sender, explain_queries) = ExplainQuerySender::new();
        tokio::select! {
            biased;
            () = launcher.crash_countdown.wait_for_crash() => {}
            () = count_commits => {}
            () = control.clone().run_as_member(membership.clone(), explain_queries) => {}
        }
        sleep(DOWNTIME).await;
    }
}

/// The control loops of a server that has lost its term and does not know. Dropping this value stops them.
pub struct FormerLeader {
    _control_loops: AbortOnDropHandle<()>,
    launcher: Arc<FakeLauncher>,
}

impl Drop for FormerLeader {
    /// Real servers each have a launcher of their own. Here the former leader may have taken reports of orphaned
    /// replicas that were meant for the new leader.
    fn drop(&mut self) {
        self.launcher.report_all_replicas();
    }
}

/// Authorizes a job with a new id. `spec` is the job's spec as JSON, without a command. Also returns the spec as sent.
fn authorize_job(
    caller: &Caller,
    mut spec: Value,
    referenced_tasks: &BTreeMap<String, ReferencedTask>,
    sweep_member: Option<SweepMember>,
) -> (Permit<NewTask>, TaskSpec) {
    spec["command"] = serde_json::json!(["train"]);
    let sent_spec = message_from_json::<TaskSpec>(spec);
    let proposal = ProposedTask {
        id: Some(TaskId(uuid::Uuid::new_v4())),
        kind: TaskKind::Job,
        sent_spec: &sent_spec,
        referenced_tasks,
        images: &Default::default(),
        ssh_public_key: "",
        now: clock::now(),
        sweep_member,
        rerun: None,
        notices: &[],
    };
    (caller.authorize_submit(&proposal).unwrap(), sent_spec)
}

fn message_from_json<M: prost::Name + Default>(fields: Value) -> M {
    DynamicMessage::deserialize(descriptor::<M>(), fields).unwrap().transcode_to().unwrap()
}

/// Returns the whole seconds between two times of a task or an attempt.
pub fn seconds_between(start: Option<prost_types::Timestamp>, end: Option<prost_types::Timestamp>) -> u64 {
    let [start, end]: [Timestamp; 2] = [start, end].map(|time| time::from_proto(time).unwrap());
    time::duration_until(end, start).as_secs()
}

impl SimulatedServer {
    /// Pauses the clock, and starts a server with the default settings on a cluster of `node_count` nodes.
    pub async fn start(node_count: usize) -> Self {
        Self::start_with_settings(node_count, TaskControlSettings::default()).await
    }

    pub async fn start_with_settings(node_count: usize, settings: TaskControlSettings) -> Self {
        clock::pause();
        let _clock_guard = clock::hold_still();
        let folder = tempfile::tempdir().unwrap();
        let database = Database::Sqlite(folder.path().join("yard.db"));
        let election = LeaderElection::join(&database, true).await.unwrap();
        let store = Store::open_as_server(&election, &database, settings.retry_policy()).await.unwrap();
        store
            .system()
            .edit_directory(None, |editor| editor.bootstrap_admin(ADMIN_USER, "0".repeat(64), ""))
            .await
            .unwrap();

        let launcher = Arc::new(FakeLauncher::with_nodes(node_count));
        let control = Controller {
            store: store.system(),
            launcher: launcher.clone(),
            prober: launcher.clone(),
            settings,
            scheduler_settings: Default::default(),
            log_limit_bytes: Limits::default().log_size_per_task,
            retention: Default::default(),
            session_lifetime: 12 * HOUR,
            sender: Default::default(),
            sick_nodes: Default::default(),
            free_gpus: Default::default(),
        };
        let control_loops =
            tokio::spawn(run_control_loops(control.clone(), launcher.clone(), LeaderTerm(newest_term())));
        let control_loops = Mutex::new(AbortOnDropHandle::new(control_loops));
        Self { launcher, store, control, control_loops, _election: election, folder }
    }

    /// Starts new control loops in a new term. The old loops run on until the result is dropped.
    pub async fn elect_new_leader(&self) -> Result<FormerLeader> {
        let _clock_guard = clock::hold_still();
        let term = self.store.system().begin_next_term().await?;
        let new_loops = tokio::spawn(run_control_loops(self.control.clone(), self.launcher.clone(), term));
        let old_loops = std::mem::replace(&mut *self.control_loops.lock(), AbortOnDropHandle::new(new_loops));
        Ok(FormerLeader { _control_loops: old_loops, launcher: self.launcher.clone() })
    }

    /// Runs a statement on the task database from outside the store.
    pub async fn execute_sql(&self, sql: &'static str) {
        let file = self.folder.path().join("yard.db");
        let execute = move || rusqlite::Connection::open(file)?.execute_batch(sql);
        tokio::task::spawn_blocking(execute).await.unwrap().unwrap();
    }

    pub async fn admin(&self) -> Caller {
        Caller::from_user_name(self.store.directory().await.unwrap(), ADMIN_USER).unwrap()
    }

    async fn identity(&self, id: TaskId) -> TaskIdentity {
        self.store.find_tasks_by_prefix(&id.to_string().parse().unwrap(), None).await.unwrap().remove(0)
    }

    pub async fn read_permit(&self, id: TaskId) -> Permit<TaskId> {
        self.admin().await.authorize_read(&self.identity(id).await).unwrap()
    }

    /// Creates a virtual cluster from its settings as JSON.
    pub async fn add_vc(&self, settings: Value) {
        let admin = self.admin().await;
        let vc = message_from_json(settings);
        let create = move |editor: &mut DirectoryEditor| editor.create_vc(vc);
        self.store.edit_directory(&admin, admin.audit_entry("a virtual cluster".into()), create).await.unwrap();
    }

    /// Submits a job. `spec` is the job's spec as JSON, without a command. `script` chooses what each replica does,
    /// given the attempt's number and the replica's name.
    pub async fn submit(&self, spec: Value, script: impl Fn(i32, &str) -> ReplicaScript + Send + 'static) -> TaskId {
        let submission = self.prepare_submission(spec, script).await;
        self.store.submit_task(submission).await.unwrap().id.parse().unwrap()
    }

    /// Does all that `submit` does, except that it stores nothing.
    pub async fn prepare_submission(
        &self,
        spec: Value,
        script: impl Fn(i32, &str) -> ReplicaScript + Send + 'static,
    ) -> TaskSubmission {
        let referenced_tasks = self.load_referenced_tasks(&spec).await;
        self.build_submission(&self.admin().await, spec, &referenced_tasks, "", script)
    }

    /// Works as `prepare_submission` does, but without reading the store.
    pub fn build_submission(
        &self,
        caller: &Caller,
        spec: Value,
        referenced_tasks: &BTreeMap<String, ReferencedTask>,
        request_id: &str,
        script: impl Fn(i32, &str) -> ReplicaScript + Send + 'static,
    ) -> TaskSubmission {
        let (permit, sent_spec) = authorize_job(caller, spec, referenced_tasks, None);
        self.launcher.script_task(permit.subject().id, script);
        TaskSubmission::new(permit, request_id, &sent_spec)
    }

    /// Builds a sweep of `job_count` equal jobs, without storing it. Also returns the sweep's id.
    pub async fn prepare_sweep(&self, spec: Value, job_count: usize) -> (TaskId, SweepSubmission) {
        let sweep = TaskId(uuid::Uuid::new_v4());
        let admin = self.admin().await;
        let referenced_tasks = self.load_referenced_tasks(&spec).await;
        let parameters = &BTreeMap::new();
        let job = || authorize_job(&admin, spec.clone(), &referenced_tasks, Some(SweepMember { sweep, parameters })).0;
        let mut submission = SweepSubmission::new(sweep, job(), SweepRequest::for_specs(&Default::default())).unwrap();
        (1..job_count).for_each(|_| submission.add_job(&job()).unwrap());
        (sweep, submission)
    }

    /// Returns the tasks that `spec` names as its parent and as the first entry of `after`.
    async fn load_referenced_tasks(&self, spec: &Value) -> BTreeMap<String, ReferencedTask> {
        let mut referenced_tasks = BTreeMap::new();
        for id in [&spec["parent"], &spec["after"][0]].into_iter().filter_map(Value::as_str) {
            let identity = self.identity(id.parse().unwrap()).await;
            referenced_tasks.insert(id.to_owned(), ReferencedTask::new(identity, Task::default()));
        }
        referenced_tasks
    }

    pub async fn authorize(&self, id: TaskId, operation: TaskOperation) -> Permit<TaskOperationAccess> {
        self.admin().await.authorize_operation(&self.identity(id).await, operation).unwrap()
    }

    /// Applies an operation, such as pause or kill, to the task.
    pub async fn apply(&self, id: TaskId, operation: TaskOperation) {
        self.store.apply_user_operations(vec![self.authorize(id, operation).await]).await.unwrap();
    }

    /// Sets the fields that `values` has, as JSON, in the task's spec.
    pub async fn update(&self, id: TaskId, values: Value) {
        let update = SpecUpdate::new(&message_from_json(values), None).unwrap();
        let permit = self.admin().await.authorize_update(&self.identity(id).await, update).unwrap();
        self.store.update_spec(permit).await.unwrap();
    }

    /// Returns the task with its newest attempts.
    pub async fn get(&self, id: TaskId) -> Task {
        self.store.get_task_with_attempts(&self.read_permit(id).await, None).await.unwrap()
    }

    /// Waits until the task meets `condition`, which sees only the task's latest attempt. Returns the task as `get`
    /// does, and panics after `WAIT_TIMEOUT`.
    pub async fn wait_for(&self, id: TaskId, condition: impl Fn(&Task) -> bool) -> Task {
        let store = self.store.system();
        let mut changes = store.subscribe_to_task_changes(Some(id));
        let wait = async {
            while !condition(&store.get_task(id).await.unwrap()) {
                changes.notified().await;
            }
        };
        let outcome = timeout(WAIT_TIMEOUT, wait).await;
        let task = self.get(id).await;
        assert!(outcome.is_ok(), "gave up waiting, and the task is {task:#?}");
        task
    }

    pub async fn wait_for_state(&self, id: TaskId, state: TaskState) -> Task {
        self.wait_for(id, |task| task.state() == state).await
    }

    /// Waits until the attempt with this number runs, and returns the nodes of its replicas.
    pub async fn wait_for_running_attempt(&self, id: TaskId, number: i32) -> Vec<String> {
        let is_running = |task: &Task| task.state() == TaskState::Running && task.attempt_number() == number;
        let attempt = self.wait_for(id, is_running).await.attempts.pop().unwrap();
        attempt.replicas.into_iter().map(|replica| replica.node).collect()
    }

    /// Returns the output of the replica with this name, over all attempts.
    pub async fn log(&self, id: TaskId, replica: &str) -> String {
        let filter = LogFilter { replica: Some(replica.into()), ..LogFilter::default() };
        let chunks = self.store.read_log(&self.read_permit(id).await, &filter, 0).await.unwrap();
        String::from_utf8(chunks.into_iter().flat_map(|chunk| chunk.data).collect()).unwrap()
    }

    pub async fn events(&self, id: TaskId) -> Vec<Event> {
        let scope = self.store.task_event_scope(&self.read_permit(id).await).await.unwrap();
        let page = self.store.read_events(&scope, 0).await.unwrap();
        assert!(!page.has_more);
        page.events.into_iter().map(|(_, event)| event).collect()
    }
}
