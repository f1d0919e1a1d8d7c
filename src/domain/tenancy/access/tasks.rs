//! Decides what a caller may do with a task: who may read it, who may open a notebook, who may kill it.
//!
//! The levels are `User` < `Collaborator` < `Admin`. A caller's level on a task is the highest that an access-control
//! entry gives them on the cluster, on the task's virtual cluster, or on the task itself (a share). The task's owner
//! counts as an admin of the task for as long as they are a user of its virtual cluster.
//!
//! | Action | Who may |
//! |---|---|
//! | Read the task, open a TensorBoard | the owner, an admin or a collaborator |
//! | Resume the task, add a command | the owner, an admin, or a collaborator of the virtual cluster |
//! | Open a notebook or any other endpoint, add or remove an endpoint, exec | the owner or an admin |
//! | Pause, kill, update or delete the task, set its priority | the owner or an admin |
//! | Approve the task | an admin of the virtual cluster |
//!
//! For example, ana shares her notebook with ben as a collaborator. Ben can read its spec and its log, but cannot open
//! it, because code in the notebook runs with ana's files and secrets. Cy is only a user of the same virtual cluster,
//! and gets NOT_FOUND: a task that a caller may not read does not exist for them.
//!
//! Each `authorize_*` method returns a [`Permit`], the proof of access that the store asks for. A permit's subject says
//! what is allowed.

use std::collections::BTreeSet;

use super::{Caller, Permit};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::{TaskId, VcId},
        },
        lifecycle::{Approval, TaskChange},
        spec::{ports::PortChange, update::SpecUpdate},
    },
    proto::{Ace, Level, Port, TaskKind, TaskState},
};

/// The part of a task that decides who may use it. These fields never change. A sweep, which is a set of jobs submitted
/// together, has an identity too, whose `kind` is `Unspecified`.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskIdentity {
    pub id: TaskId,
    pub kind: TaskKind,
    pub owner: String,
    pub vc: VcId,
}

impl TaskIdentity {
    /// Returns the identity of one of this sweep's jobs. `self` must be a sweep's identity.
    pub fn job_identity(&self, job_id: TaskId) -> Self {
        Self { id: job_id, kind: TaskKind::Job, ..self.clone() }
    }
}

/// A change to a task that a user can ask for.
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
    /// Whether the operation cannot be undone.
    pub fn is_destructive(self) -> bool {
        matches!(self, Self::Kill | Self::Delete)
    }

    /// Returns false if the operation never applies to a task in `state`. Otherwise the task's state machine may still
    /// refuse the operation, such as a pause of a task that is stopping because it was killed.
    pub fn may_apply_in_state(self, state: TaskState) -> bool {
        match self {
            Self::Approve => state == TaskState::Unapproved,
            Self::Resume => state == TaskState::Paused,
            Self::Pause => !state.has_ended() && state != TaskState::Paused,
            Self::Kill | Self::SetPriority(_) => !state.has_ended(),
            Self::Delete => state.has_ended(),
        }
    }

    /// Returns the priority that the operation sets, if it sets one.
    pub fn priority(self) -> Option<i32> {
        if let Self::SetPriority(priority) = self { Some(priority) } else { None }
    }

    /// Returns the change that the user `by` asks for with this operation, or `None` for a deletion, which removes the
    /// task. `approval` applies if the operation resumes the task.
    pub fn to_change(self, by: &str, approval: Approval) -> Option<TaskChange> {
        let by = by.to_owned();
        match self {
            Self::Approve => Some(TaskChange::Approve { by: Some(by) }),
            Self::Pause => Some(TaskChange::Pause { by }),
            Self::Resume => Some(TaskChange::Resume(approval)),
            Self::Kill => Some(TaskChange::Kill { by }),
            Self::SetPriority(priority) => Some(TaskChange::SetPriority { priority, by }),
            Self::Delete => None,
        }
    }

    /// Describes for the audit log what the operation acts on.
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

/// The subject of a permit to act inside a task as its owner could: to run a program there, or to copy its files.
#[derive(Debug, Clone)]
pub struct ExecAccess(pub TaskId);

/// The subject of a permit to see and open a task's endpoints, such as a notebook's JupyterLab.
#[derive(Debug, Clone)]
pub struct EndpointAccess(pub TaskId);

/// The subject of a permit to have a command run in a job.
#[derive(Debug, Clone)]
pub struct AddCommandAccess(pub TaskId);

/// The subject of a permit to upload code. Code is always stored as the caller's own.
#[derive(Debug, Clone)]
pub struct CodeUploadAccess;

/// The subject of a permit to add or remove one of this task's endpoints.
#[derive(Debug, Clone)]
pub struct PortChangeAccess(pub TaskId, pub PortChange);

/// The subject of a permit to make this update to this task's spec.
#[derive(Debug, Clone)]
pub struct UpdateAccess(pub TaskId, pub SpecUpdate);

impl Permit<ExecAccess> {
    /// The permit to read the same task, which the right to exec includes.
    pub fn to_read_permit(&self) -> Permit<TaskId> {
        Permit { user: self.user.clone(), origin: self.origin.clone(), subject: self.subject.0 }
    }
}

impl Permit<EndpointAccess> {
    /// The permit to read the same task, which the right to open its endpoints includes.
    pub fn to_read_permit(&self) -> Permit<TaskId> {
        Permit { user: self.user.clone(), origin: self.origin.clone(), subject: self.subject.0 }
    }
}

/// The subject of a permit to search: the tasks that the caller may read.
#[derive(Debug, Clone, PartialEq)]
pub enum VisibleTasks {
    All,
    Restricted {
        /// The virtual clusters in which the caller sees only their own tasks.
        own_tasks_in: BTreeSet<VcId>,
        /// The virtual clusters in which the caller sees everyone's tasks.
        all_tasks_in: BTreeSet<VcId>,
        shared_tasks: BTreeSet<TaskId>,
    },
}

/// Everything that gives one user rights on one task.
pub(super) struct TaskRights<'a> {
    /// The user's highest entry on the task's virtual cluster or on the whole cluster.
    pub vc_grant: Option<&'a Ace>,
    /// The user's highest entry on the task itself.
    pub task_share: Option<&'a Ace>,
    /// Whether the user owns the task and still has an owner's rights, which last only while they are a user of the
    /// virtual cluster.
    pub is_owner: bool,
}

impl TaskRights<'_> {
    /// The user's level on the task. The owner counts as an admin of the task.
    pub fn level(&self) -> Level {
        if self.is_owner { Level::Admin } else { Level::from_ace(self.vc_grant).max(Level::from_ace(self.task_share)) }
    }
}

impl Caller {
    pub(super) fn rights_on_task(&self, task: &TaskIdentity) -> TaskRights<'_> {
        // If the virtual cluster has been deleted, the empty name finds only the entries on the whole cluster.
        let vc = self.directory.vc_by_id(task.vc).map_or("", |vc| vc.name());
        let vc_grant = self.directory.highest_grant(&self.user, vc);
        let task_share = self.directory.highest_share(&self.user, &task.id.to_string());
        TaskRights { vc_grant, task_share, is_owner: task.owner == self.user && vc_grant.is_some() }
    }

    /// Lets the task's owner, an admin or a collaborator read the task. Anyone else is told that it does not exist.
    pub fn authorize_read(&self, task: &TaskIdentity) -> Result<Permit<TaskId>> {
        let may_read = self.rights_on_task(task).level() >= Level::Collaborator;
        if may_read { Ok(self.issue_permit(task.id)) } else { Err(Error::task_not_found(task.id)) }
    }

    /// Fails unless the caller is the task's owner or an admin of it. `action` completes the message "only the owner of
    /// task ID or an admin may".
    pub(in crate::domain) fn require_owner_or_admin(&self, task: &TaskIdentity, action: &str) -> Result<()> {
        self.authorize_read(task)?;
        match self.rights_on_task(task).level() {
            Level::Admin => Ok(()),
            _ => Err(Error::PermissionDenied(format!("only the owner of task {} or an admin may {action}", task.id))),
        }
    }

    /// Lets the task's owner or an admin run a program in the task, or copy its files.
    pub fn authorize_exec(&self, task: &TaskIdentity) -> Result<Permit<ExecAccess>> {
        self.require_owner_or_admin(task, "enter it")?;
        Ok(self.issue_permit(ExecAccess(task.id)))
    }

    /// Decides who may open a notebook, or any other endpoint of a task: only the task's owner or an admin.
    ///
    /// Anyone who may read a TensorBoard may also open it, because its only endpoint shows logs and runs nothing.
    ///
    /// The gateway adds one rule, in `require_admin_for_unconfined_notebook`: only a cluster admin may open a notebook
    /// that runs unconfined on the server's own machine.
    pub fn authorize_endpoint_access(&self, task: &TaskIdentity) -> Result<Permit<EndpointAccess>> {
        if task.kind == TaskKind::Tensorboard {
            self.authorize_read(task)?;
        } else {
            self.require_owner_or_admin(task, "see or open its endpoints")?;
        }
        Ok(self.issue_permit(EndpointAccess(task.id)))
    }

    /// Lets the task's owner or an admin add an endpoint, if `port` is valid and the virtual cluster allows the type of
    /// Kubernetes Service, if any, that `port` asks for.
    pub fn authorize_add_port(&self, task: &TaskIdentity, mut port: Port) -> Result<Permit<PortChangeAccess>> {
        self.require_owner_or_admin(task, "add endpoints")?;
        require(task.kind != TaskKind::Tensorboard, || "a TensorBoard has only its own endpoint".into())
            .at_field("id")?;

        port.check()
            .and_then(|()| task.kind.check_port_name(&port).at_field("name"))
            .map_err(|error| error.under_field("port"))?;
        port.replica.take_if(|replica| replica.is_empty());
        if let Some(service_type) = &port.expose
            && let Some(vc) = self.directory.vc_by_id(task.vc)
        {
            vc.check_exposure(service_type)?;
        }
        Ok(self.issue_permit(PortChangeAccess(task.id, PortChange::Add(port))))
    }

    pub fn authorize_remove_port(&self, task: &TaskIdentity, name: &str) -> Result<Permit<PortChangeAccess>> {
        self.require_owner_or_admin(task, "remove endpoints")?;
        require(!name.is_empty(), || "is empty".into()).at_field("name")?;
        Ok(self.issue_permit(PortChangeAccess(task.id, PortChange::Remove { name: name.to_owned() })))
    }

    /// Lets the task's owner or an admin update the task's spec, if the new values are valid and within the maximums of
    /// the virtual cluster.
    pub fn authorize_update(&self, task: &TaskIdentity, mut update: SpecUpdate) -> Result<Permit<UpdateAccess>> {
        self.require_owner_or_admin(task, "update it")?;
        let vc = self.directory.vc_by_id(task.vc);
        let max_run_time = vc.and_then(|vc| vc.message().maximums.as_ref()?.run_time.clone());
        let check = |update: &mut SpecUpdate| {
            let values = update.complete_and_parse(task.kind, max_run_time)?;
            vc.map_or(Ok(()), |vc| vc.check_max_run_time(&values))
        };
        check(&mut update).map_err(|error| error.under_field("spec"))?;
        Ok(self.issue_permit(UpdateAccess(task.id, update)))
    }

    /// Lets the task's owner, an admin, or a collaborator of its virtual cluster have a command run in the task.
    pub fn authorize_add_command(&self, task: &TaskIdentity) -> Result<Permit<AddCommandAccess>> {
        self.require_collaborator(task, "add commands to")?;
        Ok(self.issue_permit(AddCommandAccess(task.id)))
    }

    /// Fails unless the caller is the task's owner, an admin, or a collaborator of its virtual cluster. Being a
    /// collaborator of the task alone is not enough. In the message, `action` is followed by "task ID".
    fn require_collaborator(&self, task: &TaskIdentity, action: &str) -> Result<()> {
        self.authorize_read(task)?;
        let rights = self.rights_on_task(task);
        let is_allowed = Level::from_ace(rights.vc_grant) >= Level::Collaborator || rights.level() == Level::Admin;
        let allowed_callers = "only the owner, an admin or a collaborator of its virtual cluster";
        require(is_allowed, || format!("{allowed_callers} may {action} task {}", task.id))
            .map_err(Error::PermissionDenied)
    }

    /// Checks that the caller may do `operation` to the task. For `SetPriority`, the permit holds the priority after
    /// [`Level::clamp_priority`] has been applied.
    pub fn authorize_operation(
        &self,
        task: &TaskIdentity,
        mut operation: TaskOperation,
    ) -> Result<Permit<TaskOperationAccess>> {
        self.authorize_read(task)?;
        let vc_level = Level::from_ace(self.rights_on_task(task).vc_grant);

        match &mut operation {
            TaskOperation::Approve if vc_level == Level::Admin => {}
            TaskOperation::Approve => {
                let message = format!("only an admin of its virtual cluster may approve task {}", task.id);
                return Err(Error::PermissionDenied(message));
            }
            TaskOperation::Resume => self.require_collaborator(task, "resume")?,
            TaskOperation::Pause => self.require_owner_or_admin(task, "pause it")?,
            TaskOperation::Kill => self.require_owner_or_admin(task, "kill it")?,
            TaskOperation::Delete => self.require_owner_or_admin(task, "delete it")?,
            TaskOperation::SetPriority(priority) => {
                self.require_owner_or_admin(task, "set its priority")?;
                *priority = vc_level.clamp_priority(*priority);
            }
        }
        Ok(self.issue_permit(TaskOperationAccess { task: task.id, operation }))
    }

    /// Lets a user of any virtual cluster upload code.
    pub fn authorize_code_upload(&self) -> Result<Permit<CodeUploadAccess>> {
        self.require_user_of_any_vc()?;
        Ok(self.issue_permit(CodeUploadAccess))
    }

    /// Describes all the tasks that the caller may read, in a form that the store can filter by.
    pub fn authorize_search(&self) -> Permit<VisibleTasks> {
        if self.level_on("") >= Level::Collaborator {
            return self.issue_permit(VisibleTasks::All);
        }

        let mut own_tasks_in = BTreeSet::new();
        let mut all_tasks_in = BTreeSet::new();
        for vc in self.usable_vcs() {
            if self.level_on(vc.name()) >= Level::Collaborator {
                all_tasks_in.insert(vc.id());
            } else {
                own_tasks_in.insert(vc.id());
            }
        }
        // A user of the whole cluster also still sees their own tasks in virtual clusters that were deleted.
        if self.level_on("") == Level::User {
            own_tasks_in.insert(VcId::ANY);
        }

        let shares = self.directory.shares_for_user(&self.user).filter(|ace| ace.level() >= Level::Collaborator);
        let shared_tasks = shares.filter_map(|ace| ace.task_id().parse().ok()).collect();
        self.issue_permit(VisibleTasks::Restricted { own_tasks_in, all_tasks_in, shared_tasks })
    }
}

impl Level {
    /// Brings `priority` into the range that is allowed for a caller with this level on the task's virtual cluster.
    pub fn clamp_priority(self, priority: i32) -> i32 {
        if self == Self::Admin { priority.clamp(1, 1000) } else { priority.clamp(100, 200) }
    }
}
