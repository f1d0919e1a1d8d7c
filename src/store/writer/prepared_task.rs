//! Prepares new tasks for the task writer, which commits them, and lists what the writer must check before it creates
//! them.

use std::collections::BTreeSet;

use prost::Message;
use uuid::Uuid;

use crate::{
    domain::{
        Error, Result,
        base::id::TaskId,
        spec::dependency,
        submit::{NewTask, initial_task},
        tenancy::{access::Permit, quota},
    },
    proto::Task,
    scheduler::UserInVc,
};

/// A new task that has no state yet. The writer gives the task its first state.
pub struct PreparedTask {
    pub id: TaskId,
    pub task: Task,
    /// The GPUs that the task requests, over all its replicas.
    pub gpus: u64,
}

/// A `PreparedTask` in about a tenth of the memory. The jobs of a sweep (a set of jobs submitted together) wait for the
/// writer in this form.
pub struct EncodedPreparedTask {
    id: TaskId,
    encoded_task: Vec<u8>,
    gpus: u64,
}

impl PreparedTask {
    pub fn from_new_task(owner: &str, new_task: &NewTask) -> Self {
        Self { id: new_task.id, task: initial_task(owner, new_task), gpus: new_task.demand.requested.gpus }
    }

    /// Returns the GPUs that will count towards the owner's quota.
    pub fn quota_gpus(&self) -> u64 {
        quota::gpus_charged_to_owner(self.gpus, self.task.is_preemptible())
    }

    pub fn encode(&self) -> EncodedPreparedTask {
        EncodedPreparedTask { id: self.id, encoded_task: self.task.encode_to_vec(), gpus: self.gpus }
    }
}

impl EncodedPreparedTask {
    pub fn decode(&self) -> Result<PreparedTask> {
        Ok(PreparedTask {
            id: self.id,
            task: Task::decode(self.encoded_task.as_slice()).map_err(Error::internal)?,
            gpus: self.gpus,
        })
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
    /// The ids of the code uploads that the tasks use.
    pub code_ids: BTreeSet<String>,
    /// The jobs and sweeps that the tasks wait for, as named in their specs' `after` lists.
    pub awaited_ids: BTreeSet<Uuid>,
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
        self.code_ids.extend(new_task.spec.message().code.clone());
        let dependencies = dependency::parse_stored_dependencies(&new_task.spec.message().after);
        self.awaited_ids.extend(dependencies.map(|(awaited, _)| awaited.0));
    }
}
