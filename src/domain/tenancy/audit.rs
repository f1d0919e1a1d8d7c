//! What the audit log is told about a call.

use jiff::Timestamp;
use prost_reflect::SerializeOptions;

use super::{
    directory::Directory,
    external_identity::ExternalIdentity,
    vc::{Vc, VcId},
};
use crate::{
    domain::{Error, base::time, excerpt},
    proto::{AuditRecord, to_json},
};

const ENROL_ACTION: &str = "Enrol";

/// A call that would change something, before its outcome is known.
#[derive(Debug, Clone)]
pub struct AuditEntry {
    record: AuditRecord,
    vc: Option<VcId>,
    new_vc_name: Option<String>,
}

impl AuditEntry {
    pub(crate) fn new(user: &str, action: &str, target: String) -> Self {
        let (user, action, target) = (user.to_owned(), action.to_owned(), excerpt(&target, 600));
        Self { record: AuditRecord { user, action, target, ..AuditRecord::default() }, vc: None, new_vc_name: None }
    }

    /// One that no user did, but whoever has the database.
    pub fn for_operator(action: &str, target: String) -> Self {
        Self::new(super::edit::OPERATOR_USER, action, target)
    }

    /// The directory learns of a user from another system, or of their groups.
    pub fn for_enrolment(claimed: &ExternalIdentity) -> Self {
        let mut deed = Self::new(&claimed.user, ENROL_ACTION, format!("user {}", claimed.user));
        deed.record.detail =
            serde_json::json!({"claimed_groups": claimed.groups.as_deref().unwrap_or_default()}).to_string();
        deed
    }

    /// Lets that virtual cluster's admins read the record.
    pub fn in_vc(mut self, vc: Option<&Vc>) -> Self {
        (self.vc, self.record.virtual_cluster) = (vc.map(Vc::id), vc.map_or("", Vc::name).to_owned());
        self
    }

    /// For a virtual cluster that the deed creates, and that so has no id before it is `settled`.
    pub fn in_new_vc(mut self, name: &str) -> Self {
        self.new_vc_name = Some(name.to_owned());
        self
    }

    /// Once it is done: with what it turned out to be about, and the directory that it led to.
    pub fn with_result(mut self, target: Option<&str>, directory: &Directory) -> Self {
        self.record.target = target.map_or(self.record.target, str::to_owned);
        match self.new_vc_name.take() {
            Some(name) => self.in_vc(directory.vc(&name)),
            None => self,
        }
    }

    pub fn with_detail(mut self, request: &impl prost::Name) -> Self {
        let json = to_json(request, &SerializeOptions::new().use_proto_field_name(true));
        self.record.detail = json.map(|json| json.to_string()).unwrap_or_default();
        self
    }

    pub fn is_enrolment(&self) -> bool {
        self.record.action == ENROL_ACTION
    }

    pub fn vc(&self) -> Option<VcId> {
        self.vc
    }

    pub fn to_record(&self, refusal: Option<&Error>, now: Timestamp) -> AuditRecord {
        AuditRecord {
            time: Some(time::to_proto(now)),
            outcome: refusal.map_or("OK", Error::grpc_code_name).to_owned(),
            message: refusal.map(|error| excerpt(&error.to_string(), 500)).unwrap_or_default(),
            // Anyone can be refused, with a request of any size.
            detail: excerpt(&self.record.detail, refusal.map_or(usize::MAX, |_| 2000)),
            ..self.record.clone()
        }
    }
}
