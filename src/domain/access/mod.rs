//! Who may do what. The store takes only the proofs made in `domain`, so no handler can forget a check.

mod explain;
mod tasks;
mod views;

use std::sync::Arc;

use jiff::Timestamp;
pub use tasks::{Command, Errand, Inside, NewPort, Order, TaskHead, Upload, Visible, Visit};
pub use views::{AuditLog, Diagnosis};

use super::{
    Error, Result,
    audit::Deed,
    directory::Directory,
    external::Claimed,
    quoted, time,
    vc::{DEFAULT_VC, Vc},
};
use crate::proto::{Level, Token};

/// A user whose credentials were verified, and the directory that their call is judged by.
#[derive(Debug, Clone)]
pub struct Caller {
    user: String,
    token: Option<Token>,
    expiry: Option<Timestamp>,
    /// Whether `expiry` is the user's `session_expire_time`, which moves while the call lasts.
    is_browser_session: bool,
    /// The RPC that they are calling.
    call: &'static str,
    directory: Arc<Directory>,
}

/// Proof that a caller may act on `subject`.
#[derive(Debug, Clone)]
pub struct Permit<T> {
    user: String,
    call: &'static str,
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
    pub fn deed(&self, target: String) -> Deed {
        Deed::new(&self.user, self.call, target)
    }
}

impl Caller {
    /// The holder of the token with that id.
    pub fn with_token(directory: Arc<Directory>, id: &str, now: Timestamp) -> Result<Self> {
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
        let caller = Self::named(directory, &token.user)?;
        Ok(Self { expiry: time::from_proto(token.expire_time), token: Some(token), ..caller })
    }

    /// A user whom another system vouches for, and whom the directory has learnt of.
    pub fn vouched_for(directory: Arc<Directory>, claimed: &Claimed, now: Timestamp) -> Result<Self> {
        Self::named(directory, &claimed.user)?.until(claimed.expiry, now)
    }

    /// The caller behind the browser cookie of a user from another identity system. Fails once that user's
    /// `session_expire_time` has passed.
    pub fn with_browser_session(directory: Arc<Directory>, user: &str, now: Timestamp) -> Result<Self> {
        let expiry = directory.user(user).and_then(|user| time::from_proto(user.session_expire_time));
        if expiry.is_none_or(|end| end <= now) {
            return Err(Error::Unauthenticated("this login has lapsed; run `yard open ID` again"));
        }
        Ok(Self { expiry, is_browser_session: true, ..Self::named(directory, user)? })
    }

    fn until(self, expiry: Option<Timestamp>, now: Timestamp) -> Result<Self> {
        if expiry.is_some_and(|end| end <= now) {
            return Err(Error::Unauthenticated("those credentials have expired; get new ones"));
        }
        Ok(Self { expiry, ..self })
    }

    /// A user who is known by other means than a token.
    pub fn named(directory: Arc<Directory>, user: &str) -> Result<Self> {
        if directory.user(user).is_none_or(|user| user.disabled) {
            return Err(Error::Unauthenticated("that user is disabled; ask an admin"));
        }
        Ok(Self { user: user.to_owned(), token: None, expiry: None, is_browser_session: false, call: "", directory })
    }

    /// The same caller under a newer directory, unless that has shut them out.
    pub fn renewed(&self, directory: Arc<Directory>, now: Timestamp) -> Result<Self> {
        let caller = match &self.token {
            Some(token) => Self::with_token(directory, &token.id, now),
            None if self.is_browser_session => Self::with_browser_session(directory, &self.user, now),
            None => Self::named(directory, &self.user)?.until(self.expiry, now),
        };
        Ok(caller?.calling(self.call))
    }

    pub fn calling(self, call: &'static str) -> Self {
        Self { call, ..self }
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
    pub fn deed(&self, target: String) -> Deed {
        Deed::new(&self.user, self.call, target)
    }

    /// A deed for the log of the virtual cluster that `vc` stands for, whether or not the caller may use that.
    pub fn deed_in(&self, vc: &str, target: String) -> Deed {
        self.deed(target).within(self.vc_name(vc).ok().and_then(|name| self.directory.vc(name)))
    }

    pub(super) fn permit<T>(&self, subject: T) -> Permit<T> {
        Permit { user: self.user.clone(), call: self.call, subject }
    }

    /// On a virtual cluster, or with `""` on the cluster.
    pub fn level(&self, vc: &str) -> Level {
        Level::of(self.directory.grant(&self.user, vc))
    }

    /// `to` completes "only a cluster admin may".
    pub(super) fn be_cluster_admin(&self, to: &str) -> Result<()> {
        if self.level("") == Level::Admin {
            Ok(())
        } else {
            Err(Error::Denied(format!("only a cluster admin may {to}")))
        }
    }

    /// The user that a request means, who is the caller if it names none.
    pub(super) fn self_or_admin<'a>(&'a self, user: &'a str, to: &str) -> Result<&'a str> {
        if user.is_empty() || user == self.user {
            return Ok(&self.user);
        }
        self.be_cluster_admin(to)?;
        self.directory.user(user).map(|_| user).ok_or_else(|| Error::no_user(user))
    }

    /// The virtual clusters that the caller may use, by name.
    pub fn vcs(&self) -> Vec<&Vc> {
        if self.level("") >= Level::User {
            return self.directory.all_vcs().collect();
        }
        let mut vcs: Vec<_> =
            self.directory.grants_of(&self.user).filter_map(|ace| self.directory.vc(ace.on()[0])).collect();
        vcs.sort_by_key(|vc| vc.name());
        vcs.dedup_by_key(|vc| vc.id());
        vcs
    }

    pub(super) fn be_a_user_somewhere(&self) -> Result<()> {
        match self.directory.grants_of(&self.user).next() {
            Some(_) => Ok(()),
            None => Err(Error::Denied(format!("{} is a user of no virtual cluster; ask an admin of one", self.user))),
        }
    }

    /// The name that a request means when it may leave the virtual cluster out.
    fn vc_name<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        if !name.is_empty() {
            return Ok(name);
        } else if self.directory.vc(DEFAULT_VC).is_some() && self.level(DEFAULT_VC) >= Level::User {
            return Ok(DEFAULT_VC);
        }
        self.be_a_user_somewhere()?;
        match self.vcs().as_slice() {
            [only] => Ok(only.name()),
            [] => Err(Error::NotFound("there is no virtual cluster; create one".into())),
            several => {
                let names: Vec<_> = several.iter().take(10).map(|vc| vc.name()).collect();
                Err(Error::invalid("virtual_cluster", format!("name one (--vc); yours include {}", names.join(", "))))
            }
        }
    }

    /// The virtual cluster that a request means. An outsider is not told whether it exists.
    pub fn vc(&self, name: &str) -> Result<&Vc> {
        let name = self.vc_name(name)?;
        if self.level(name) < Level::User {
            let (user, name) = (&self.user, quoted(name));
            return Err(Error::Denied(format!("{user} is not a user of virtual cluster {name}, or there is none")));
        }
        self.directory.vc(name).ok_or_else(|| Error::missing("virtual cluster", name))
    }

    /// `to` completes "only an admin of the virtual cluster may".
    pub(super) fn administered_vc(&self, name: &str, to: &str) -> Result<&Vc> {
        match self.vc(name)? {
            vc if self.level(vc.name()) == Level::Admin => Ok(vc),
            vc => Err(Error::Denied(format!("only an admin of virtual cluster {} may {to}", vc.name()))),
        }
    }
}
