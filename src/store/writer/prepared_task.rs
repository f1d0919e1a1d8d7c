//! New tasks on their way to the writer.

use std::collections::BTreeSet;

use prost::Message;
use uuid::Uuid;

use crate::{
    domain::{
        Error, Result,
        base::id::TaskId,
        lifecycle,
        spec::dependency,
        submit::NewTask,
        tenancy::{access::Permit, quota},
    },
    proto::Task,
    scheduler::UserInVc,
};

/// A task that has no state yet.
pub struct PreparedTask {
    pub id: TaskId,
    pub task: Task,
    pub gpus: u64,
}

/// An outline in a tenth of the memory, as the jobs of a sweep wait.
pub struct EncodedPreparedTask {
    id: TaskId,
    encoded_task: Vec<u8>,
    gpus: u64,
}

impl PreparedTask {
    pub fn from_new_task(owner: &str, new: &NewTask) -> Self {
        Self { id: new.id, task: lifecycle::initial_task(owner, new), gpus: new.demand.requested.gpus }
    }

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

/// What the writer must look up for some new tasks of one account.
#[derive(Default)]
pub struct SubmissionPrerequisites {
    pub account: UserInVc,
    pub vc_name: String,
    pub task_count: u64,
    pub parents: BTreeSet<TaskId>,
    pub code_ids: BTreeSet<String>,
    pub awaited_ids: BTreeSet<Uuid>,
}

impl SubmissionPrerequisites {
    pub fn for_task(permit: &Permit<NewTask>) -> Self {
        let new = permit.subject();
        let (account, vc_name) = ((new.demand.vc, permit.user().into()), new.spec.message().virtual_cluster().into());
        let mut needs = Self { account, vc_name, ..Self::default() };
        needs.add_task(new);
        needs
    }

    pub fn add_task(&mut self, new: &NewTask) {
        self.task_count += new.with_own_tensorboard().count() as u64;
        self.parents.extend(new.parent);
        self.code_ids.extend(new.spec.message().code.clone());
        self.awaited_ids
            .extend(dependency::parse_stored_dependencies(&new.spec.message().after).map(|(awaited, _)| awaited.0));
    }
}
