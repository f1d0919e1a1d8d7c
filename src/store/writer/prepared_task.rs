//! Prepares new tasks for the task writer, and lists what the writer must check before it creates them.
//!
//! The writer commits one batch after another, so its time limits all writes. Whatever can be worked out without the
//! store's write lock is therefore worked out here, on the caller's thread, while the writer commits an earlier batch.

use std::collections::BTreeSet;

use jiff::Timestamp;
use prost::Message;

use crate::{
    domain::{
        Error, Result,
        base::id::{TaskId, VcId},
        cluster::shape::TaskShape,
        lifecycle,
        lifecycle::Approval,
        spec::dependency::parse_stored_dependencies,
        submit::{NewTask, initial_task},
        tenancy::{access::Permit, quota},
    },
    proto::{Task, TaskSpec},
    scheduler::UserInVc,
    store::rows::{new_task::NewTaskRows, stored_task::StoredTask, task_record::TaskRecord, tasks::SpecColumns},
};

/// A new task that has no state yet. The writer gives the task its first state.
#[derive(Clone)]
pub struct PreparedTask {
    pub id: TaskId,
    /// The task without its `submitted_spec`, which only Get calls show.
    pub task: Task,
    pub columns: SpecColumns,
}

/// A `PreparedTask` as a page of a sweep's jobs holds it. The field numbers are a part of the stored format.
#[derive(prost::Message)]
struct StagedJob {
    #[prost(message, required, tag = "1")]
    status: StoredTask,
    #[prost(message, required, tag = "2")]
    columns: SpecColumns,
}

impl PreparedTask {
    pub fn from_new_task(owner: &str, new_task: &NewTask) -> Self {
        let task = initial_task(owner, new_task);
        let columns = SpecColumns {
            spec: new_task.spec.message().encode_to_vec(),
            submitted_spec: new_task.submitted_spec.encode_to_vec(),
            shape: TaskShape::encode(&task),
            gpus: new_task.demand.requested.gpus,
        };
        Self { id: new_task.id, task, columns }
    }

    /// Returns the GPUs that will count towards the owner's quota.
    pub fn quota_gpus(&self) -> u64 {
        quota::gpus_charged_to_owner(self.columns.gpus, self.task.is_preemptible())
    }

    /// Returns the ids of the task's parent, and of the jobs and sweeps that it waits for.
    pub fn referenced_ids(&self) -> impl Iterator<Item = TaskId> {
        let awaited_ids = parse_stored_dependencies(&self.task.awaited).map(|(id, _)| id);
        awaited_ids.chain(self.task.parent_id.parse().ok())
    }

    /// Gives the task its first state, and builds its rows. `approval` is `None` for a job's own TensorBoard.
    pub fn into_rows(
        self,
        vc: VcId,
        approval: Option<Approval>,
        seq: i64,
        create_time: Timestamp,
    ) -> (TaskRecord, NewTaskRows) {
        let quota_gpus = self.quota_gpus();
        let Self { id, task, columns } = self;
        let sweep = task.sweep_id.parse().ok();
        let task = Task { version: 1, ..task };
        let mut record = TaskRecord { id, task, seq, sweep, vc, quota_gpus, is_newly_damaged: false };

        let events = lifecycle::submit(&mut record.task, approval, create_time);
        let rows = NewTaskRows::new(&record, columns, &events, create_time);
        (record, rows)
    }

    /// Appends the task to `bytes`, in the form that `decode_all` reads.
    pub fn encode_into(self, bytes: &mut Vec<u8>) -> Result<()> {
        let job = StagedJob { status: StoredTask::from(&self.task), columns: self.columns };
        job.encode_length_delimited(bytes).map_err(Error::internal)
    }

    pub fn decode_all(mut bytes: &[u8]) -> Result<Vec<Self>> {
        let mut tasks = Vec::new();
        while !bytes.is_empty() {
            let StagedJob { status, columns } =
                StagedJob::decode_length_delimited(&mut bytes).map_err(Error::internal)?;
            let spec = TaskSpec::decode(columns.spec.as_slice()).map_err(Error::internal)?;
            let task = Task { spec: Some(spec.into()), ..status.into() };
            tasks.push(Self { id: task.id.parse().map_err(Error::internal)?, task, columns });
        }
        Ok(tasks)
    }
}

/// What the writer must look up and check before it creates some tasks of one user in one virtual cluster.
#[derive(Default)]
pub struct SubmissionPrerequisites {
    /// The virtual cluster and the owner of the new tasks.
    pub account: UserInVc,
    pub vc_name: String,
    /// The number of new tasks, including each TensorBoard task that is created together with a job.
    pub task_count: u64,
    pub parents: BTreeSet<TaskId>,
    /// The jobs and sweeps that the new tasks wait for.
    pub awaited_ids: BTreeSet<TaskId>,
    /// The ids of the code uploads that the tasks use.
    pub code_ids: BTreeSet<String>,
}

impl SubmissionPrerequisites {
    pub fn for_task(permit: &Permit<NewTask>) -> Self {
        let new_task = permit.subject();
        let account = (new_task.demand.vc, permit.user().into());
        let vc_name = new_task.spec.message().virtual_cluster().into();
        let mut prerequisites = Self { account, vc_name, ..Self::default() };
        prerequisites.add_task(new_task);
        prerequisites
    }

    /// Adds what must be checked for one more task of the same user and virtual cluster.
    pub fn add_task(&mut self, new_task: &NewTask) {
        self.task_count += new_task.self_and_own_tensorboard().count() as u64;
        self.parents.extend(new_task.parent);
        self.awaited_ids.extend(parse_stored_dependencies(&new_task.spec.message().after).map(|(id, _)| id));
        self.code_ids.extend(new_task.spec.message().code.clone());
    }

    /// Adds what must be checked for more tasks of the same user and virtual cluster.
    pub fn append(&mut self, other: Self) {
        self.task_count += other.task_count;
        self.parents.extend(other.parents);
        self.awaited_ids.extend(other.awaited_ids);
        self.code_ids.extend(other.code_ids);
    }
}
