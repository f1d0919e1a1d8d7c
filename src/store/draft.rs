//! New tasks on their way to the writer.

use std::collections::BTreeSet;

use prost::Message;
use uuid::Uuid;

use crate::{
    domain::{Error, Result, access::Permit, dependency, id::TaskId, lifecycle, quota, submit::NewTask},
    proto::Task,
    scheduler::Account,
};

/// A task that has no state yet.
pub struct Outline {
    pub id: TaskId,
    pub task: Task,
    pub gpus: u64,
}

/// An outline in a tenth of the memory, as the jobs of a sweep wait.
pub struct Packed {
    id: TaskId,
    task: Vec<u8>,
    gpus: u64,
}

impl Outline {
    pub fn of(owner: &str, new: &NewTask) -> Self {
        Self { id: new.id, task: lifecycle::outline(owner, new), gpus: new.demand.need.gpus }
    }

    pub fn charge(&self) -> u64 {
        quota::charge(self.gpus, self.task.is_preemptible())
    }

    pub fn pack(&self) -> Packed {
        Packed { id: self.id, task: self.task.encode_to_vec(), gpus: self.gpus }
    }
}

impl Packed {
    pub fn unpack(&self) -> Result<Outline> {
        Ok(Outline { id: self.id, task: Task::decode(self.task.as_slice()).map_err(Error::internal)?, gpus: self.gpus })
    }
}

/// What the writer must look up for some new tasks of one account.
#[derive(Default)]
pub struct Needs {
    pub account: Account,
    pub vc_name: String,
    pub tasks: u64,
    pub parents: BTreeSet<TaskId>,
    pub codes: BTreeSet<String>,
    pub awaited: BTreeSet<Uuid>,
}

impl Needs {
    pub fn of(permit: &Permit<NewTask>) -> Self {
        let new = permit.subject();
        let (account, vc_name) = ((new.demand.vc, permit.user().into()), new.spec.message().virtual_cluster().into());
        let mut needs = Self { account, vc_name, ..Self::default() };
        needs.add(new);
        needs
    }

    pub fn add(&mut self, new: &NewTask) {
        self.tasks += new.all().count() as u64;
        self.parents.extend(new.parent);
        self.codes.extend(new.spec.message().code.clone());
        self.awaited.extend(dependency::stored(&new.spec.message().after).map(|(awaited, _)| awaited.0));
    }
}
