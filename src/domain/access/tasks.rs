//! What a caller may do with tasks. One that they may not read does not exist for them.

use std::collections::BTreeSet;

use super::{Caller, Permit};
use crate::{
    domain::{
        Error, Result,
        error::{AtField, require},
        id::TaskId,
        vc::VcId,
    },
    proto::{Ace, Level, Port, TaskKind},
};

/// As much of a task as decides who may use it. It never changes. A sweep has one too, of no kind.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskHead {
    pub id: TaskId,
    pub kind: TaskKind,
    pub owner: String,
    pub vc: VcId,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Command {
    Approve,
    Pause,
    Resume,
    Kill,
    Delete,
    Prioritize(i32),
}

impl Command {
    /// What the audit log says that it is about.
    pub fn target(self, task: impl std::fmt::Display) -> String {
        match self {
            Self::Prioritize(priority) => format!("task {task}, to priority {priority}"),
            _ => format!("task {task}"),
        }
    }
}

/// The subject of a permit to change a task.
#[derive(Debug, Clone)]
pub struct Order {
    pub task: TaskId,
    pub command: Command,
}

/// The subject of a permit to act inside a task, as its owner could.
#[derive(Debug, Clone)]
pub struct Inside(pub TaskId);

/// The subject of a permit to reach a task's endpoints.
#[derive(Debug, Clone)]
pub struct Visit(pub TaskId);

/// The subject of a permit to have a command run in a job.
#[derive(Debug, Clone)]
pub struct Errand(pub TaskId);

/// The subject of a permit to store code, which is only ever the caller's own.
#[derive(Debug, Clone)]
pub struct Upload;

/// The subject of a permit to add an endpoint.
#[derive(Debug, Clone)]
pub struct NewPort(pub TaskId, pub Port);

/// Each of these rights includes that to read the task.
macro_rules! reading {
    ($($subject:ty),*) => {$(
        impl Permit<$subject> {
            pub fn reading(&self) -> Permit<TaskId> {
                Permit { user: self.user.clone(), call: self.call, subject: self.subject.0 }
            }
        }
    )*};
}

reading!(Inside, Visit);

/// The subject of a permit to search.
#[derive(Debug, Clone, PartialEq)]
pub enum Visible {
    Everything,
    Some {
        /// Where the caller's own tasks are visible, and no others.
        own_in: BTreeSet<VcId>,
        all_in: BTreeSet<VcId>,
        shared: BTreeSet<TaskId>,
    },
}

/// The entries that reach from one user to one task.
pub(super) struct Standing<'a> {
    /// On its virtual cluster or above.
    pub grant: Option<&'a Ace>,
    pub share: Option<&'a Ace>,
    /// An owner's rights last only while they are a user of the virtual cluster.
    pub owns: bool,
}

impl Standing<'_> {
    pub fn level(&self) -> Level {
        if self.owns { Level::Admin } else { Level::of(self.grant).max(Level::of(self.share)) }
    }
}

impl Caller {
    pub(super) fn standing(&self, task: &TaskHead) -> Standing<'_> {
        let vc = self.directory.vc_by_id(task.vc).map_or("", |vc| vc.name());
        let grant = self.directory.grant(&self.user, vc);
        let share = self.directory.share(&self.user, &task.id.to_string());
        Standing { grant, share, owns: task.owner == self.user && grant.is_some() }
    }

    pub fn may_read(&self, task: &TaskHead) -> Result<Permit<TaskId>> {
        let readable = self.standing(task).level() >= Level::Collaborator;
        if readable { Ok(self.permit(task.id)) } else { Err(Error::no_task(task.id)) }
    }

    /// `to` completes "only its owner or an admin may".
    pub(in crate::domain) fn manage(&self, task: &TaskHead, to: &str) -> Result<()> {
        self.may_read(task)?;
        match self.standing(task).level() {
            Level::Admin => Ok(()),
            _ => Err(Error::Denied(format!("only the owner of task {} or an admin may {to}", task.id))),
        }
    }

    pub fn may_enter(&self, task: &TaskHead) -> Result<Permit<Inside>> {
        self.manage(task, "enter it").map(|()| self.permit(Inside(task.id)))
    }

    /// A TensorBoard has no endpoint but its own, which only shows things.
    pub fn may_visit(&self, task: &TaskHead) -> Result<Permit<Visit>> {
        match task.kind {
            TaskKind::Tensorboard => self.may_read(task).map(drop),
            _ => self.manage(task, "see or open its endpoints"),
        }?;
        Ok(self.permit(Visit(task.id)))
    }

    pub fn may_add_port(&self, task: &TaskHead, mut port: Port) -> Result<Permit<NewPort>> {
        self.manage(task, "add endpoints")?;
        require(task.kind != TaskKind::Tensorboard, || "a TensorBoard has only its own endpoint".into()).at("id")?;
        port.check()
            .and_then(|()| task.kind.check_port_name(&port).at("name"))
            .map_err(|error| error.within("port"))?;
        port.replica.take_if(|replica| replica.is_empty());
        if let (Some(service_type), Some(vc)) = (&port.expose, self.directory.vc_by_id(task.vc)) {
            vc.check_exposure(service_type)?;
        }
        Ok(self.permit(NewPort(task.id, port)))
    }

    pub fn may_add_command(&self, task: &TaskHead) -> Result<Permit<Errand>> {
        self.collaborate(task, "add commands to").map(|()| self.permit(Errand(task.id)))
    }

    /// `to` lacks only its object.
    fn collaborate(&self, task: &TaskHead, to: &str) -> Result<()> {
        self.may_read(task)?;
        let standing = self.standing(task);
        let allowed = Level::of(standing.grant) >= Level::Collaborator || standing.level() == Level::Admin;
        let who = "only the owner, an admin or a collaborator of its virtual cluster";
        require(allowed, || format!("{who} may {to} task {}", task.id)).map_err(Error::Denied)
    }

    /// A priority in the permit is the one that will be in effect.
    pub fn may_order(&self, task: &TaskHead, mut command: Command) -> Result<Permit<Order>> {
        self.may_read(task)?;
        let on_vc = Level::of(self.standing(task).grant);
        match &mut command {
            Command::Approve if on_vc == Level::Admin => {}
            Command::Approve => {
                return Err(Error::Denied(format!(
                    "only an admin of its virtual cluster may approve task {}",
                    task.id
                )));
            }
            Command::Resume => self.collaborate(task, "resume")?,
            Command::Pause => self.manage(task, "pause it")?,
            Command::Kill => self.manage(task, "kill it")?,
            Command::Delete => self.manage(task, "delete it")?,
            Command::Prioritize(priority) => {
                self.manage(task, "set its priority")?;
                *priority = on_vc.clamp_priority(*priority);
            }
        }
        Ok(self.permit(Order { task: task.id, command }))
    }

    pub fn may_upload(&self) -> Result<Permit<Upload>> {
        self.be_a_user_somewhere().map(|()| self.permit(Upload))
    }

    pub fn may_search(&self) -> Permit<Visible> {
        if self.level("") >= Level::Collaborator {
            return self.permit(Visible::Everything);
        }
        let (mut own_in, mut all_in) = (BTreeSet::new(), BTreeSet::new());
        for vc in self.vcs() {
            if self.level(vc.name()) >= Level::Collaborator { &mut all_in } else { &mut own_in }.insert(vc.id());
        }
        // A user of the whole cluster also keeps their tasks in virtual clusters that were deleted.
        own_in.extend((self.level("") == Level::User).then_some(VcId::ANY));
        let shares = self.directory.shares_of(&self.user).filter(|ace| ace.level() >= Level::Collaborator);
        self.permit(Visible::Some {
            own_in,
            all_in,
            shared: shares.filter_map(|ace| ace.on()[1].parse().ok()).collect(),
        })
    }
}

impl Level {
    /// For a caller with this level on the task's virtual cluster.
    pub fn clamp_priority(self, priority: i32) -> i32 {
        if self == Self::Admin { priority.clamp(1, 1000) } else { priority.clamp(100, 200) }
    }
}
