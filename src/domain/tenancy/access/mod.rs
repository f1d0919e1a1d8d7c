//! Who may do what. The store takes only the proofs made in `domain`, so no handler can forget a check.

mod directory_reads;
mod explain;
mod tasks;

use std::sync::Arc;

pub use directory_reads::{AuditLogAccess, DiagnosisAccess};
use jiff::Timestamp;
pub use tasks::{
    AddCommandAccess, AddPortAccess, CodeUploadAccess, EndpointAccess, ExecAccess, TaskIdentity, TaskOperation,
    TaskOperationAccess, VisibleTasks,
};

use super::{
    audit::AuditEntry,
    directory::Directory,
    external_identity::ExternalIdentity,
    vc::{DEFAULT_VC, Vc},
};
use crate::{
    domain::{Error, Result, base::time, quoted},
    proto::{Level, Token},
};

/// A user whose credentials were verified, and the directory that their call is judged by.
#[derive(Debug, Clone)]
pub struct Caller {
    user: String,
    token: Option<Token>,
    expiry: Option<Timestamp>,
    /// Whether `expiry` is the user's `session_expire_time`, which moves while the call lasts.
    is_browser_session: bool,
    /// The RPC that they are calling.
    rpc_name: &'static str,
    directory: Arc<Directory>,
}

/// Proof that a caller may act on `subject`.
#[derive(Debug, Clone)]
pub struct Permit<T> {
    user: String,
    rpc_name: &'static str,
    subject: T,
}

impl<T> Permit<T> {
    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn subject(&self) -> &T {
        &self.subject
    }

    /// What the audit log says of acting on it.
    pub fn audit_entry(&self, target: String) -> AuditEntry {
        AuditEntry::new(&self.user, self.rpc_name, target)
    }
}

impl Caller {
    /// The holder of the token with that id.
    pub fn from_token(directory: Arc<Directory>, id: &str, now: Timestamp) -> Result<Self> {
        let unknown = Error::Unauthenticated("this server does not know that token, or it was revoked");
        let token = directory.tokens.get(&[id]).ok_or(unknown)?.clone();
        if time::from_proto(token.expire_time).is_some_and(|end| end <= now) {
            return Err(Error::Unauthenticated("that token has expired; ask an admin for another"));
        }
        if token.unconfirmed {
            return Err(Error::Unauthenticated(
                "the database was restored, so that token is refused until an admin runs `yard token confirm`",
            ));
        }
        let caller = Self::from_user_name(directory, &token.user)?;
        Ok(Self { expiry: time::from_proto(token.expire_time), token: Some(token), ..caller })
    }

    /// A user whom another system vouches for, and whom the directory has learnt of.
    pub fn from_external_identity(
        directory: Arc<Directory>,
        claimed: &ExternalIdentity,
        now: Timestamp,
    ) -> Result<Self> {
        Self::from_user_name(directory, &claimed.user)?.with_expiry(claimed.expiry, now)
    }

    /// The caller behind the browser cookie of a user from another identity system. Fails once that user's
    /// `session_expire_time` has passed.
    pub fn from_browser_session(directory: Arc<Directory>, user: &str, now: Timestamp) -> Result<Self> {
        let expiry = directory.user(user).and_then(|user| time::from_proto(user.session_expire_time));
        if expiry.is_none_or(|end| end <= now) {
            return Err(Error::Unauthenticated("this login has lapsed; run `yard open ID` again"));
        }
        Ok(Self { expiry, is_browser_session: true, ..Self::from_user_name(directory, user)? })
    }

    fn with_expiry(self, expiry: Option<Timestamp>, now: Timestamp) -> Result<Self> {
        if expiry.is_some_and(|end| end <= now) {
            return Err(Error::Unauthenticated("those credentials have expired; get new ones"));
        }
        Ok(Self { expiry, ..self })
    }

    /// A user who is known by other means than a token.
    pub fn from_user_name(directory: Arc<Directory>, user: &str) -> Result<Self> {
        if directory.user(user).is_none_or(|user| user.disabled) {
            return Err(Error::Unauthenticated("that user is disabled; ask an admin"));
        }
        Ok(Self {
            user: user.to_owned(),
            token: None,
            expiry: None,
            is_browser_session: false,
            rpc_name: "",
            directory,
        })
    }

    /// The same caller under a newer directory, unless that has shut them out.
    pub fn revalidate(&self, directory: Arc<Directory>, now: Timestamp) -> Result<Self> {
        let caller = match &self.token {
            Some(token) => Self::from_token(directory, &token.id, now),
            None if self.is_browser_session => Self::from_browser_session(directory, &self.user, now),
            None => Self::from_user_name(directory, &self.user)?.with_expiry(self.expiry, now),
        };
        Ok(caller?.with_rpc_name(self.rpc_name))
    }

    pub fn with_rpc_name(self, call: &'static str) -> Self {
        Self { rpc_name: call, ..self }
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// Empty if they are known by other means.
    pub fn token_id(&self) -> &str {
        self.token.as_ref().map_or("", |token| &token.id)
    }

    /// When their credentials stop working.
    pub fn expiry(&self) -> Option<Timestamp> {
        self.expiry
    }

    /// What the audit log says of this call.
    pub fn audit_entry(&self, target: String) -> AuditEntry {
        AuditEntry::new(&self.user, self.rpc_name, target)
    }

    /// A deed for the log of the virtual cluster that `vc` stands for, whether or not the caller may use that.
    pub fn audit_entry_in_vc(&self, vc: &str, target: String) -> AuditEntry {
        self.audit_entry(target).in_vc(self.resolve_vc_name(vc).ok().and_then(|name| self.directory.vc(name)))
    }

    pub(crate) fn issue_permit<T>(&self, subject: T) -> Permit<T> {
        Permit { user: self.user.clone(), rpc_name: self.rpc_name, subject }
    }

    /// On a virtual cluster, or with `""` on the cluster.
    pub fn level_on(&self, vc: &str) -> Level {
        Level::from_ace(self.directory.highest_grant(&self.user, vc))
    }

    /// `to` completes "only a cluster admin may".
    pub(crate) fn require_cluster_admin(&self, to: &str) -> Result<()> {
        if self.level_on("") == Level::Admin {
            Ok(())
        } else {
            Err(Error::PermissionDenied(format!("only a cluster admin may {to}")))
        }
    }

    /// The user that a request means, who is the caller if it names none.
    pub(crate) fn require_self_or_admin<'a>(&'a self, user: &'a str, to: &str) -> Result<&'a str> {
        if user.is_empty() || user == self.user {
            return Ok(&self.user);
        }
        self.require_cluster_admin(to)?;
        self.directory.user(user).map(|_| user).ok_or_else(|| Error::user_not_found(user))
    }

    /// The virtual clusters that the caller may use, by name.
    pub fn usable_vcs(&self) -> Vec<&Vc> {
        if self.level_on("") >= Level::User {
            return self.directory.all_vcs().collect();
        }
        let mut vcs: Vec<_> = self
            .directory
            .grants_for_user(&self.user)
            .filter_map(|ace| self.directory.vc(ace.vc_and_task()[0]))
            .collect();
        vcs.sort_by_key(|vc| vc.name());
        vcs.dedup_by_key(|vc| vc.id());
        vcs
    }

    pub(crate) fn require_user_of_any_vc(&self) -> Result<()> {
        match self.directory.grants_for_user(&self.user).next() {
            Some(_) => Ok(()),
            None => Err(Error::PermissionDenied(format!(
                "{} is a user of no virtual cluster; ask an admin of one",
                self.user
            ))),
        }
    }

    /// The name that a request means when it may leave the virtual cluster out.
    fn resolve_vc_name<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        if !name.is_empty() {
            return Ok(name);
        } else if self.directory.vc(DEFAULT_VC).is_some() && self.level_on(DEFAULT_VC) >= Level::User {
            return Ok(DEFAULT_VC);
        }
        self.require_user_of_any_vc()?;
        match self.usable_vcs().as_slice() {
            [only] => Ok(only.name()),
            [] => Err(Error::NotFound("there is no virtual cluster; create one".into())),
            several => {
                let names: Vec<_> = several.iter().take(10).map(|vc| vc.name()).collect();
                Err(Error::invalid("virtual_cluster", format!("name one (--vc); yours include {}", names.join(", "))))
            }
        }
    }

    /// The virtual cluster that a request means. An outsider is not told whether it exists.
    pub fn resolve_vc(&self, name: &str) -> Result<&Vc> {
        let name = self.resolve_vc_name(name)?;
        if self.level_on(name) < Level::User {
            let (user, name) = (&self.user, quoted(name));
            return Err(Error::PermissionDenied(format!(
                "{user} is not a user of virtual cluster {name}, or there is none"
            )));
        }
        self.directory.vc(name).ok_or_else(|| Error::not_found("virtual cluster", name))
    }

    /// `to` completes "only an admin of the virtual cluster may".
    pub(crate) fn require_vc_admin(&self, name: &str, to: &str) -> Result<&Vc> {
        match self.resolve_vc(name)? {
            vc if self.level_on(vc.name()) == Level::Admin => Ok(vc),
            vc => Err(Error::PermissionDenied(format!("only an admin of virtual cluster {} may {to}", vc.name()))),
        }
    }
}
