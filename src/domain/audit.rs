//! What the audit log is told about a call.

use jiff::Timestamp;
use prost_reflect::SerializeOptions;

use super::{
    Error,
    directory::Directory,
    excerpt,
    external::Claimed,
    time,
    vc::{Vc, VcId},
};
use crate::proto::{AuditRecord, to_json};

const ENROL: &str = "Enrol";

/// A call that would change something, before its outcome is known.
#[derive(Debug, Clone)]
pub struct Deed {
    record: AuditRecord,
    vc: Option<VcId>,
    new_vc: Option<String>,
}

impl Deed {
    pub(super) fn new(user: &str, action: &str, target: String) -> Self {
        let (user, action, target) = (user.to_owned(), action.to_owned(), excerpt(&target, 600));
        Self { record: AuditRecord { user, action, target, ..AuditRecord::default() }, vc: None, new_vc: None }
    }

    /// One that no user did, but whoever has the database.
    pub fn of_operator(action: &str, target: String) -> Self {
        Self::new(super::edit::OPERATOR, action, target)
    }

    /// The directory learns of a user from another system, or of their groups.
    pub fn of_enrolment(claimed: &Claimed) -> Self {
        let mut deed = Self::new(&claimed.user, ENROL, format!("user {}", claimed.user));
        deed.record.detail =
            serde_json::json!({"claimed_groups": claimed.groups.as_deref().unwrap_or_default()}).to_string();
        deed
    }

    /// Lets that virtual cluster's admins read the record.
    pub fn within(mut self, vc: Option<&Vc>) -> Self {
        (self.vc, self.record.virtual_cluster) = (vc.map(Vc::id), vc.map_or("", Vc::name).to_owned());
        self
    }

    /// For a virtual cluster that the deed creates, and that so has no id before it is `settled`.
    pub fn within_new(mut self, name: &str) -> Self {
        self.new_vc = Some(name.to_owned());
        self
    }

    /// Once it is done: with what it turned out to be about, and the directory that it led to.
    pub fn settled(mut self, target: Option<&str>, directory: &Directory) -> Self {
        self.record.target = target.map_or(self.record.target, str::to_owned);
        match self.new_vc.take() {
            Some(name) => self.within(directory.vc(&name)),
            None => self,
        }
    }

    pub fn with_detail(mut self, request: &impl prost::Name) -> Self {
        let json = to_json(request, &SerializeOptions::new().use_proto_field_name(true));
        self.record.detail = json.map(|json| json.to_string()).unwrap_or_default();
        self
    }

    pub fn is_enrolment(&self) -> bool {
        self.record.action == ENROL
    }

    pub fn vc(&self) -> Option<VcId> {
        self.vc
    }

    pub fn record(&self, refusal: Option<&Error>, now: Timestamp) -> AuditRecord {
        AuditRecord {
            time: Some(time::to_proto(now)),
            outcome: refusal.map_or("OK", Error::code).to_owned(),
            message: refusal.map(|error| excerpt(&error.to_string(), 500)).unwrap_or_default(),
            // Anyone can be refused, with a request of any size.
            detail: excerpt(&self.record.detail, refusal.map_or(usize::MAX, |_| 2000)),
            ..self.record.clone()
        }
    }
}
