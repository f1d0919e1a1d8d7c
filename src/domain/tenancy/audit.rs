//! Builds the audit log's record of a call that changes something, whether the call succeeds or is refused.

use core::net::IpAddr;

use jiff::Timestamp;
use prost_reflect::SerializeOptions;

use super::{directory::Directory, external_identity::ExternalIdentity, vc::Vc};
use crate::{
    domain::{
        Error,
        base::{id::VcId, time},
        excerpt,
    },
    proto::{AuditRecord, to_json},
};

const ENROL_ACTION: &str = "Enrol";

/// An action that a user attempts, and the action's target. The entry becomes an `AuditRecord` once the call's outcome
/// is known.
#[derive(Debug, Clone)]
pub struct AuditEntry {
    record: AuditRecord,
    /// The virtual cluster whose admins may read the record.
    vc: Option<VcId>,
    /// The name of a virtual cluster that the call creates, and that therefore has no id yet.
    new_vc_name: Option<String>,
}

impl AuditEntry {
    pub(crate) fn new(user: &str, action: &str, target: String) -> Self {
        let record = AuditRecord {
            user: user.to_owned(),
            action: action.to_owned(),
            target: excerpt(&target, 600),
            ..AuditRecord::default()
        };
        Self { record, vc: None, new_vc_name: None }
    }

    /// An entry for an action by the operator, who has direct access to the database and is not a user.
    pub fn for_operator(action: &str, target: String) -> Self {
        Self::new(super::edit::OPERATOR_USER, action, target)
    }

    /// An entry for storing a user from another identity system, or a change to that user's groups.
    pub fn for_enrolment(identity: &ExternalIdentity) -> Self {
        let mut entry = Self::new(&identity.user, ENROL_ACTION, format!("user {}", identity.user));
        entry.record.detail =
            serde_json::json!({"claimed_groups": identity.groups.as_deref().unwrap_or_default()}).to_string();
        entry
    }

    pub fn with_address(mut self, address: Option<IpAddr>) -> Self {
        self.record.address = address.map(|address| address.to_string()).unwrap_or_default();
        self
    }

    /// Records that `delegate`, if there is one, made the call on behalf of the entry's user.
    pub(super) fn with_delegate(mut self, delegate: Option<&str>) -> Self {
        if let Some(delegate) = delegate {
            self.record.on_behalf_of = std::mem::replace(&mut self.record.user, delegate.to_owned());
        }
        self
    }

    /// Lets the admins of `vc` read the record.
    pub fn in_vc(mut self, vc: Option<&Vc>) -> Self {
        self.vc = vc.map(Vc::id);
        self.record.virtual_cluster = vc.map_or("", Vc::name).to_owned();
        self
    }

    /// Like [`Self::in_vc`], for a virtual cluster that the call creates. [`Self::with_result`] looks up its id.
    pub fn in_new_vc(mut self, name: &str) -> Self {
        self.new_vc_name = Some(name.to_owned());
        self
    }

    /// Completes the entry after an edit. `target` and `detail` replace the entry's own if the edit found a more exact
    /// description, and `directory` is the directory after the edit.
    pub fn with_result(mut self, target: Option<&str>, detail: Option<String>, directory: &Directory) -> Self {
        self.record.detail = detail.unwrap_or(self.record.detail);
        self.record.target = target.map_or(self.record.target, str::to_owned);
        match self.new_vc_name.take() {
            Some(name) => self.in_vc(directory.vc(&name)),
            None => self,
        }
    }

    /// Adds the call's request to the record, as JSON.
    pub fn with_detail(mut self, request: &impl prost::Name) -> Self {
        let json = to_json(request, &SerializeOptions::new().use_proto_field_name(true));
        self.record.detail = json.map(|json| json.to_string()).unwrap_or_default();
        self
    }

    /// Whether the entry was made by [`Self::for_enrolment`].
    pub fn is_enrolment(&self) -> bool {
        self.record.action == ENROL_ACTION
    }

    /// The virtual cluster whose admins may read the record, if any.
    pub fn vc(&self) -> Option<VcId> {
        self.vc
    }

    /// Makes the record to store. `refusal` is the error that the call failed with, or `None` if it succeeded.
    pub fn to_record(&self, refusal: Option<&Error>, now: Timestamp) -> AuditRecord {
        AuditRecord {
            time: Some(time::to_proto(now)),
            outcome: refusal.map_or("OK", Error::grpc_code_name).to_owned(),
            message: refusal.map(|error| excerpt(&error.to_string(), 500)).unwrap_or_default(),
            // The JSON of a refused request is truncated, because a caller with no rights can send one of any size.
            detail: excerpt(&self.record.detail, refusal.map_or(usize::MAX, |_| 2000)),
            ..self.record.clone()
        }
    }
}
