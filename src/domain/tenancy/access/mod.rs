//! Decides who may do what. This file identifies the caller and checks their level on the cluster and on virtual
//! clusters. `tasks.rs` has the rules for a single task, such as who may open a notebook.
//!
//! An access-control entry (`Ace`) gives a user or a group a level on one scope: the cluster, a virtual cluster or a
//! task. The levels are `User` < `Collaborator` < `Admin`. An entry also applies to everything inside its scope, and
//! the highest level that applies to a caller counts.
//!
//! A handler must not be able to forget a check. So the store acts for a user only when it is given a [`Permit`], and
//! every permit comes from `Caller::issue_permit`, which only the checks in `domain` may call. For example, a handler
//! that kills a task calls `caller.authorize_operation(&task, TaskOperation::Kill)`, and hands the store the permit
//! that it gets back.

mod delegation;
mod directory_reads;
mod explain;
mod tasks;
mod tokens;

use core::net::IpAddr;
use std::sync::Arc;

pub use delegation::ON_BEHALF_OF_HEADER;
pub use directory_reads::{AuditLogAccess, DiagnosisAccess};
use jiff::Timestamp;
pub use tasks::{
    AddCommandAccess, CodeUploadAccess, EndpointAccess, ExecAccess, PortChangeAccess, TaskIdentity, TaskOperation,
    TaskOperationAccess, UpdateAccess, VisibleTasks,
};

use super::{
    audit::AuditEntry,
    directory::Directory,
    external_identity::ExternalIdentity,
    vc::{DEFAULT_VC, Vc},
};
use crate::{
    domain::{Error, Result, base::time, quoted},
    proto::{Level, SessionKind, Token},
};

/// A user whose credentials have been verified, together with the snapshot of the directory (users, permissions and
/// virtual clusters) against which their call is checked.
#[derive(Debug, Clone)]
pub struct Caller {
    user: String,
    /// The token that the caller presented, or `None` if they were identified in another way.
    token: Option<Token>,
    expiry: Option<Timestamp>,
    /// Whether `expiry` is the user's `session_expire_time`, which can be extended during the call.
    is_browser_session: bool,
    /// The caller whose credentials were presented, if that caller acts on behalf of `user`.
    delegate: Option<Arc<Caller>>,
    origin: CallOrigin,
    directory: Arc<Directory>,
}

/// What the audit log says about how a call was made.
#[derive(Debug, Clone, Default)]
struct CallOrigin {
    rpc_name: &'static str,
    address: Option<IpAddr>,
    /// The user who made the call on behalf of another user.
    delegate_name: Option<String>,
}

impl CallOrigin {
    fn audit_entry(&self, user: &str, target: String) -> AuditEntry {
        AuditEntry::new(user, self.rpc_name, target)
            .with_address(self.address)
            .with_delegate(self.delegate_name.as_deref())
    }
}

/// Proof that a caller has passed an access check. The type of `subject` says what the caller may do, and its value
/// names the object of the action. For example, a `Permit<ExecAccess>` allows running a program in one task.
#[derive(Debug, Clone)]
pub struct Permit<T> {
    user: String,
    origin: CallOrigin,
    subject: T,
}

impl<T> Permit<T> {
    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn subject(&self) -> &T {
        &self.subject
    }

    /// Starts the audit entry for the permitted action. `target` describes what is acted on.
    pub fn audit_entry(&self, target: String) -> AuditEntry {
        self.origin.audit_entry(&self.user, target)
    }
}

impl Caller {
    /// Identifies the holder of the token with this id. Fails if the token does not work, or if its user is disabled.
    pub fn from_token(directory: Arc<Directory>, id: &str, now: Timestamp) -> Result<Self> {
        let (token, expiry) = directory.find_working_token(id, now)?;
        if token.session_kind() == SessionKind::Link {
            return Err(Error::Unauthenticated("that is the secret of a sign-in link, which only a browser can use"));
        }
        let token = token.clone();
        let caller = Self::from_user_name(directory, &token.user)?;
        Ok(Self { expiry, token: Some(token), ..caller })
    }

    /// Identifies a user whom another identity system vouches for. The user must be in the directory already.
    pub fn from_external_identity(
        directory: Arc<Directory>,
        identity: &ExternalIdentity,
        now: Timestamp,
    ) -> Result<Self> {
        Self::from_user_name(directory, &identity.user)?.with_expiry(identity.expiry, now)
    }

    /// Identifies a user from another identity system who presented a browser session's cookie. Fails once that user's
    /// `session_expire_time` has passed.
    pub fn from_browser_session(directory: Arc<Directory>, user: &str, now: Timestamp) -> Result<Self> {
        let expiry = directory.user(user).and_then(|user| time::from_proto(user.session_expire_time));
        if expiry.is_none_or(|expiry| expiry <= now) {
            return Err(Error::Unauthenticated("this browser session has expired; run `yard open ID` again"));
        }
        Ok(Self { expiry, is_browser_session: true, ..Self::from_user_name(directory, user)? })
    }

    /// Sets when the caller's credentials expire. Fails if that time has passed.
    fn with_expiry(self, expiry: Option<Timestamp>, now: Timestamp) -> Result<Self> {
        if expiry.is_some_and(|expiry| expiry <= now) {
            return Err(Error::Unauthenticated("those credentials have expired; get new ones"));
        }
        Ok(Self { expiry, ..self })
    }

    /// Makes a caller for an enabled user without checking any credentials, for code that knows the user by other
    /// means.
    pub fn from_user_name(directory: Arc<Directory>, user: &str) -> Result<Self> {
        if directory.user(user).is_none_or(|user| user.disabled) {
            return Err(Error::Unauthenticated("that user is disabled; ask an admin"));
        }
        Ok(Self {
            user: user.to_owned(),
            token: None,
            expiry: None,
            is_browser_session: false,
            delegate: None,
            origin: CallOrigin::default(),
            directory,
        })
    }

    /// Checks the caller's credentials again, against a newer directory. Fails if the credentials no longer work.
    pub fn revalidate(&self, directory: Arc<Directory>, now: Timestamp) -> Result<Self> {
        if let Some(delegate) = &self.delegate {
            return delegate.revalidate(directory, now)?.on_behalf_of(&self.user);
        }
        let caller = match &self.token {
            Some(token) => Self::from_token(directory, &token.id, now),
            None if self.is_browser_session => Self::from_browser_session(directory, &self.user, now),
            None => Self::from_user_name(directory, &self.user)?.with_expiry(self.expiry, now),
        };
        Ok(Self { origin: self.origin.clone(), ..caller? })
    }

    /// Notes the RPC that is being called and the address that the call comes from.
    pub fn with_origin(self, rpc_name: &'static str, address: IpAddr) -> Self {
        Self { origin: CallOrigin { rpc_name, address: Some(address), delegate_name: None }, ..self }
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// The id of the caller's token, or `""` if the caller was identified in another way.
    pub fn token_id(&self) -> &str {
        self.token.as_ref().map_or("", |token| &token.id)
    }

    /// When the caller's credentials stop working unless they are renewed, if ever.
    pub fn expiry(&self) -> Option<Timestamp> {
        self.expiry
    }

    /// Starts the audit entry for this call. `target` describes what is acted on.
    pub fn audit_entry(&self, target: String) -> AuditEntry {
        self.origin.audit_entry(&self.user, target)
    }

    /// Starts an audit entry that the admins of the virtual cluster `vc` may read, whether or not the caller may use
    /// that virtual cluster. An empty `vc` is resolved as in `resolve_vc_name`.
    pub fn audit_entry_in_vc(&self, vc: &str, target: String) -> AuditEntry {
        let vc = self.resolve_vc_name(vc).ok().and_then(|name| self.directory.vc(name));
        self.audit_entry(target).in_vc(vc)
    }

    /// Makes a permit without checking anything. Call this only after the check that the permit stands for.
    pub(in crate::domain) fn issue_permit<T>(&self, subject: T) -> Permit<T> {
        Permit { user: self.user.clone(), origin: self.origin.clone(), subject }
    }

    /// The caller's level on the virtual cluster `vc`, or on the whole cluster if `vc` is empty.
    pub fn level_on(&self, vc: &str) -> Level {
        Level::from_ace(self.directory.highest_grant(&self.user, vc))
    }

    /// Fails unless the caller is a cluster admin. `action` completes the message "only a cluster admin may".
    pub(crate) fn require_cluster_admin(&self, action: &str) -> Result<()> {
        if self.level_on("") == Level::Admin {
            Ok(())
        } else {
            Err(Error::PermissionDenied(format!("only a cluster admin may {action}")))
        }
    }

    /// Returns the user that a request is about, who is the caller if `user` is empty. Only a cluster admin may name
    /// another user.
    pub(crate) fn require_self_or_admin<'a>(&'a self, user: &'a str, action: &str) -> Result<&'a str> {
        if user.is_empty() || user == self.user {
            return Ok(&self.user);
        }
        self.require_cluster_admin(action)?;
        self.directory.user(user).map(|_| user).ok_or_else(|| Error::user_not_found(user))
    }

    /// The virtual clusters that the caller may use, sorted by name.
    pub fn usable_vcs(&self) -> Vec<&Vc> {
        if self.level_on("") >= Level::User {
            return self.directory.all_vcs().collect();
        }
        let mut vcs: Vec<_> =
            self.directory.grants_for_user(&self.user).filter_map(|ace| self.directory.vc(ace.vc_name())).collect();
        vcs.sort_by_key(|vc| vc.name());
        vcs.dedup_by_key(|vc| vc.id());
        vcs
    }

    /// Fails unless the caller has some level on the cluster or on at least one virtual cluster.
    pub(crate) fn require_user_of_any_vc(&self) -> Result<()> {
        match self.directory.grants_for_user(&self.user).next() {
            Some(_) => Ok(()),
            None => Err(Error::PermissionDenied(format!(
                "{} is a user of no virtual cluster; ask an admin for access",
                self.user
            ))),
        }
    }

    /// Returns `name`, unless it is empty. An empty name means `default` if the caller may use that virtual cluster,
    /// and otherwise the only virtual cluster that the caller may use.
    fn resolve_vc_name<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        if !name.is_empty() {
            return Ok(name);
        }
        if self.directory.vc(DEFAULT_VC).is_some() && self.level_on(DEFAULT_VC) >= Level::User {
            return Ok(DEFAULT_VC);
        }
        self.require_user_of_any_vc()?;
        match self.usable_vcs().as_slice() {
            [only] => Ok(only.name()),
            [] => Err(Error::NotFound("there is no virtual cluster; create one".into())),
            several => {
                let names: Vec<_> = several.iter().take(10).map(|vc| vc.name()).collect();
                Err(Error::invalid(
                    "virtual_cluster",
                    format!("name a virtual cluster (--vc); yours include {}", names.join(", ")),
                ))
            }
        }
    }

    /// Finds the virtual cluster `name`, or the caller's default if `name` is empty, and checks that the caller is a
    /// user of it. A caller who is not a user is not told whether the virtual cluster exists.
    pub fn resolve_vc(&self, name: &str) -> Result<&Vc> {
        let name = self.resolve_vc_name(name)?;
        if self.level_on(name) < Level::User {
            let message =
                format!("{} is not a user of virtual cluster {}, or it does not exist", self.user, quoted(name));
            return Err(Error::PermissionDenied(message));
        }
        self.directory.vc(name).ok_or_else(|| Error::vc_not_found(name))
    }

    /// Finds a virtual cluster that the caller is an admin of. `action` completes the message "only an admin of virtual
    /// cluster NAME may".
    pub(crate) fn require_vc_admin(&self, name: &str, action: &str) -> Result<&Vc> {
        let vc = self.resolve_vc(name)?;
        if self.level_on(vc.name()) == Level::Admin {
            Ok(vc)
        } else {
            Err(Error::PermissionDenied(format!("only an admin of virtual cluster {} may {action}", vc.name())))
        }
    }
}
