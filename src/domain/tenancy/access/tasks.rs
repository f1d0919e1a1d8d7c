//! What a caller may do with tasks. One that they may not read does not exist for them.

use std::collections::BTreeSet;

use super::{Caller, Permit};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::TaskId,
        },
        tenancy::vc::VcId,
    },
    proto::{Ace, Level, Port, TaskKind},
};

/// As much of a task as decides who may use it. It never changes. A sweep has one too, of no kind.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskIdentity {
    pub id: TaskId,
    pub kind: TaskKind,
    pub owner: String,
    pub vc: VcId,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TaskOperation {
    Approve,
    Pause,
    Resume,
    Kill,
    Delete,
    SetPriority(i32),
}

impl TaskOperation {
    /// What the audit log says that it is about.
    pub fn audit_target(self, task: impl std::fmt::Display) -> String {
        match self {
            Self::SetPriority(priority) => format!("task {task}, to priority {priority}"),
            _ => format!("task {task}"),
        }
    }
}

/// The subject of a permit to change a task.
#[derive(Debug, Clone)]
pub struct TaskOperationAccess {
    pub task: TaskId,
    pub operation: TaskOperation,
}

/// The subject of a permit to act inside a task, as its owner could.
#[derive(Debug, Clone)]
pub struct ExecAccess(pub TaskId);

/// The subject of a permit to reach a task's endpoints.
#[derive(Debug, Clone)]
pub struct EndpointAccess(pub TaskId);

/// The subject of a permit to have a command run in a job.
#[derive(Debug, Clone)]
pub struct AddCommandAccess(pub TaskId);

/// The subject of a permit to store code, which is only ever the caller's own.
#[derive(Debug, Clone)]
pub struct CodeUploadAccess;

/// The subject of a permit to add an endpoint.
#[derive(Debug, Clone)]
pub struct AddPortAccess(pub TaskId, pub Port);

/// Each of these rights includes that to read the task.
macro_rules! reading {
    ($($subject:ty),*) => {$(
        impl Permit<$subject> {
            pub fn reading(&self) -> Permit<TaskId> {
                Permit { user: self.user.clone(), rpc_name: self.rpc_name, subject: self.subject.0 }
            }
        }
    )*};
}

reading!(ExecAccess, EndpointAccess);

/// The subject of a permit to search.
#[derive(Debug, Clone, PartialEq)]
pub enum VisibleTasks {
    All,
    Restricted {
        /// Where the caller's own tasks are visible, and no others.
        own_tasks_in: BTreeSet<VcId>,
        all_tasks_in: BTreeSet<VcId>,
        shared_tasks: BTreeSet<TaskId>,
    },
}

/// The entries that reach from one user to one task.
pub(super) struct TaskRights<'a> {
    /// On its virtual cluster or above.
    pub vc_grant: Option<&'a Ace>,
    pub task_share: Option<&'a Ace>,
    /// An owner's rights last only while they are a user of the virtual cluster.
    pub is_owner: bool,
}

impl TaskRights<'_> {
    pub fn level(&self) -> Level {
        if self.is_owner { Level::Admin } else { Level::from_ace(self.vc_grant).max(Level::from_ace(self.task_share)) }
    }
}

impl Caller {
    pub(super) fn rights_on_task(&self, task: &TaskIdentity) -> TaskRights<'_> {
        let vc = self.directory.vc_by_id(task.vc).map_or("", |vc| vc.name());
        let grant = self.directory.highest_grant(&self.user, vc);
        let share = self.directory.highest_share(&self.user, &task.id.to_string());
        TaskRights { vc_grant: grant, task_share: share, is_owner: task.owner == self.user && grant.is_some() }
    }

    pub fn authorize_read(&self, task: &TaskIdentity) -> Result<Permit<TaskId>> {
        let readable = self.rights_on_task(task).level() >= Level::Collaborator;
        if readable { Ok(self.issue_permit(task.id)) } else { Err(Error::task_not_found(task.id)) }
    }

    /// `to` completes "only its owner or an admin may".
    pub(in crate::domain) fn require_owner_or_admin(&self, task: &TaskIdentity, to: &str) -> Result<()> {
        self.authorize_read(task)?;
        match self.rights_on_task(task).level() {
            Level::Admin => Ok(()),
            _ => Err(Error::PermissionDenied(format!("only the owner of task {} or an admin may {to}", task.id))),
        }
    }

    pub fn authorize_exec(&self, task: &TaskIdentity) -> Result<Permit<ExecAccess>> {
        self.require_owner_or_admin(task, "enter it").map(|()| self.issue_permit(ExecAccess(task.id)))
    }

    /// A TensorBoard has no endpoint but its own, which only shows things.
    pub fn authorize_endpoint_access(&self, task: &TaskIdentity) -> Result<Permit<EndpointAccess>> {
        match task.kind {
            TaskKind::Tensorboard => self.authorize_read(task).map(drop),
            _ => self.require_owner_or_admin(task, "see or open its endpoints"),
        }?;
        Ok(self.issue_permit(EndpointAccess(task.id)))
    }

    pub fn authorize_add_port(&self, task: &TaskIdentity, mut port: Port) -> Result<Permit<AddPortAccess>> {
        self.require_owner_or_admin(task, "add endpoints")?;
        require(task.kind != TaskKind::Tensorboard, || "a TensorBoard has only its own endpoint".into())
            .at_field("id")?;
        port.check()
            .and_then(|()| task.kind.check_port_name(&port).at_field("name"))
            .map_err(|error| error.under_field("port"))?;
        port.replica.take_if(|replica| replica.is_empty());
        if let (Some(service_type), Some(vc)) = (&port.expose, self.directory.vc_by_id(task.vc)) {
            vc.check_exposure(service_type)?;
        }
        Ok(self.issue_permit(AddPortAccess(task.id, port)))
    }

    pub fn authorize_add_command(&self, task: &TaskIdentity) -> Result<Permit<AddCommandAccess>> {
        self.require_collaborator(task, "add commands to").map(|()| self.issue_permit(AddCommandAccess(task.id)))
    }

    /// `to` lacks only its object.
    fn require_collaborator(&self, task: &TaskIdentity, to: &str) -> Result<()> {
        self.authorize_read(task)?;
        let standing = self.rights_on_task(task);
        let allowed = Level::from_ace(standing.vc_grant) >= Level::Collaborator || standing.level() == Level::Admin;
        let who = "only the owner, an admin or a collaborator of its virtual cluster";
        require(allowed, || format!("{who} may {to} task {}", task.id)).map_err(Error::PermissionDenied)
    }

    /// A priority in the permit is the one that will be in effect.
    pub fn authorize_operation(
        &self,
        task: &TaskIdentity,
        mut command: TaskOperation,
    ) -> Result<Permit<TaskOperationAccess>> {
        self.authorize_read(task)?;
        let on_vc = Level::from_ace(self.rights_on_task(task).vc_grant);
        match &mut command {
            TaskOperation::Approve if on_vc == Level::Admin => {}
            TaskOperation::Approve => {
                return Err(Error::PermissionDenied(format!(
                    "only an admin of its virtual cluster may approve task {}",
                    task.id
                )));
            }
            TaskOperation::Resume => self.require_collaborator(task, "resume")?,
            TaskOperation::Pause => self.require_owner_or_admin(task, "pause it")?,
            TaskOperation::Kill => self.require_owner_or_admin(task, "kill it")?,
            TaskOperation::Delete => self.require_owner_or_admin(task, "delete it")?,
            TaskOperation::SetPriority(priority) => {
                self.require_owner_or_admin(task, "set its priority")?;
                *priority = on_vc.clamp_priority(*priority);
            }
        }
        Ok(self.issue_permit(TaskOperationAccess { task: task.id, operation: command }))
    }

    pub fn authorize_code_upload(&self) -> Result<Permit<CodeUploadAccess>> {
        self.require_user_of_any_vc().map(|()| self.issue_permit(CodeUploadAccess))
    }

    pub fn authorize_search(&self) -> Permit<VisibleTasks> {
        if self.level_on("") >= Level::Collaborator {
            return self.issue_permit(VisibleTasks::All);
        }
        let (mut own_in, mut all_in) = (BTreeSet::new(), BTreeSet::new());
        for vc in self.usable_vcs() {
            if self.level_on(vc.name()) >= Level::Collaborator { &mut all_in } else { &mut own_in }.insert(vc.id());
        }
        // A user of the whole cluster also keeps their tasks in virtual clusters that were deleted.
        own_in.extend((self.level_on("") == Level::User).then_some(VcId::ANY));
        let shares = self.directory.shares_for_user(&self.user).filter(|ace| ace.level() >= Level::Collaborator);
        self.issue_permit(VisibleTasks::Restricted {
            own_tasks_in: own_in,
            all_tasks_in: all_in,
            shared_tasks: shares.filter_map(|ace| ace.vc_and_task()[1].parse().ok()).collect(),
        })
    }
}

impl Level {
    /// For a caller with this level on the task's virtual cluster.
    pub fn clamp_priority(self, priority: i32) -> i32 {
        if self == Self::Admin { priority.clamp(1, 1000) } else { priority.clamp(100, 200) }
    }
}
