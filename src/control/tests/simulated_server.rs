//! A `SimulatedServer` is a server without its API: a store on SQLite, the control loops, and a fake launcher.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use prost_reflect::DynamicMessage;
use serde_json::Value;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    clock,
    control::{Controller, ExplainQuerySender, TaskControlSettings},
    domain::{
        base::{id::TaskId, limits::Limits, time},
        spec::update::SpecUpdate,
        submit::{ProposedTask, ReferencedTask},
        tenancy::{
            access::{Caller, Permit, TaskIdentity, TaskOperation, TaskOperationAccess},
            edit::{ADMIN_USER, DirectoryEditor},
        },
    },
    launcher::fake::{FakeLauncher, ReplicaScript},
    proto::{Event, Task, TaskKind, TaskSpec, TaskState, descriptor},
    store::{Database, LeaderElection, LogFilter, Store, TaskSubmission},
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
    _control_loops: AbortOnDropHandle<()>,
    _election: LeaderElection,
    _folder: tempfile::TempDir,
}

/// Runs the control loops. When the launcher's `crash_countdown` runs out, the loops are dropped, as in a crash, and
/// start afresh after `DOWNTIME`.
async fn run_control_loops(control: Controller, launcher: Arc<FakeLauncher>) {
    loop {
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
            () = control.clone().run(explain_queries) => {}
        }
        sleep(DOWNTIME).await;
    }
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
        clock::pause();
        let _clock_guard = clock::hold_still();
        let settings = TaskControlSettings::default();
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
        let control_loops = AbortOnDropHandle::new(tokio::spawn(run_control_loops(control, launcher.clone())));
        Self { launcher, store, _control_loops: control_loops, _election: election, _folder: folder }
    }

    async fn admin(&self) -> Caller {
        Caller::from_user_name(self.store.directory().await.unwrap(), ADMIN_USER).unwrap()
    }

    async fn identity(&self, id: TaskId) -> TaskIdentity {
        self.store.find_tasks_by_prefix(&id.to_string().parse().unwrap(), None).await.unwrap().remove(0)
    }

    async fn read_permit(&self, id: TaskId) -> Permit<TaskId> {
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
        mut spec: Value,
        script: impl Fn(i32, &str) -> ReplicaScript + Send + 'static,
    ) -> TaskSubmission {
        let id = TaskId(uuid::Uuid::new_v4());
        self.launcher.script_task(id, script);

        let mut referenced_tasks = BTreeMap::new();
        if let Some(parent) = spec["parent"].as_str() {
            let identity = self.identity(parent.parse().unwrap()).await;
            referenced_tasks.insert(parent.to_owned(), ReferencedTask::new(identity, Task::default()));
        }

        spec["command"] = serde_json::json!(["train"]);
        let sent_spec = message_from_json::<TaskSpec>(spec);
        let proposal = ProposedTask {
            id: Some(id),
            kind: TaskKind::Job,
            sent_spec: &sent_spec,
            referenced_tasks: &referenced_tasks,
            images: &Default::default(),
            ssh_public_key: "",
            now: clock::now(),
            sweep_member: None,
            rerun: None,
            notices: &[],
        };
        let permit = self.admin().await.authorize_submit(&proposal).unwrap();
        TaskSubmission::new(permit, "", &sent_spec)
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
