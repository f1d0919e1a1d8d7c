//! Builds and numbers the rows of the audit log.

use jiff::Timestamp;
use prost::Message;

use crate::{
    domain::{Error, tenancy::audit::AuditEntry},
    store::db::entities::{audit_record, installation},
};

/// Builds the next row of the audit log, and advances `last_record`, which is the number of the newest audit record.
/// The caller must hold the store's write lock, and must save the new `last_record`.
pub fn next_audit_row(
    installation_row: &mut installation::Model,
    audit_entry: &AuditEntry,
    refusal: Option<&Error>,
    now: Timestamp,
) -> audit_record::Model {
    let record = audit_entry.to_record(refusal, now);
    installation_row.last_record += 1;
    let vc = audit_entry.vc().map(|vc| vc.0);
    let body = record.encode_to_vec();
    audit_record::Model { seq: installation_row.last_record, vc, user_name: record.user, body }
}
