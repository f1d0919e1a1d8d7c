//! The audit log. The record of a change commits with that change; that of a refusal, before it is told.

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait};

use crate::{
    domain::{
        Error, Result,
        tenancy::{
            access::{AuditLogAccess, Permit},
            audit::AuditEntry,
        },
    },
    proto::AuditRecord,
    store::{
        Store,
        db::entities::{audit_record, installation},
        writer::batch::WriteOperation,
    },
};

/// The next row of the log. The caller holds the write lock, and saves `head`.
pub fn next_audit_row(
    head: &mut installation::Model,
    deed: &AuditEntry,
    refusal: Option<&Error>,
    now: Timestamp,
) -> audit_record::Model {
    let record = deed.to_record(refusal, now);
    head.last_record += 1;
    let (vc, body) = (deed.vc().map(|vc| vc.0), record.encode_to_vec());
    audit_record::Model { seq: head.last_record, vc, user_name: record.user, body }
}

impl Store {
    /// For a deed that is refused, or that changes nothing in the store.
    pub async fn record_audit_entry(&self, deed: AuditEntry, refusal: Option<Error>) -> Result<()> {
        self.0.writer.write_tasks(WriteOperation::RecordAudit { audit_entry: deed, refusal }).await.map(drop)
    }

    /// Up to `rows` records and `bytes` before `before`, newest first, and the `before` of the next page.
    /// A page of one virtual cluster's log is cut before `user` is applied, so that it costs one walk of an index.
    pub async fn list_audit_records(
        &self,
        permit: &Permit<AuditLogAccess>,
        user: Option<&str>,
        before: Option<i64>,
        rows: u64,
        bytes: u64,
    ) -> Result<(Vec<AuditRecord>, Option<i64>)> {
        let AuditLogAccess(vc) = permit.subject();
        let mut found = audit_record::Entity::find()
            .apply_if(*vc, |query, vc| query.filter(audit_record::Column::Vc.eq(vc.0)))
            .apply_if(user.filter(|_| vc.is_none()), |query, user| {
                query.filter(audit_record::Column::UserName.eq(user))
            })
            .apply_if(before, |query, before| query.filter(audit_record::Column::Seq.lt(before)))
            .order_by_desc(audit_record::Column::Seq)
            .limit(rows + 1)
            .all(&self.0.readers)
            .await?;
        let (mut size, all) = (0, found.len());
        let fit = found.iter().take(rows as usize).take_while(|row| {
            size += row.body.len() as u64;
            size <= bytes
        });
        found.truncate(fit.count().max(1));
        let more = found.len() < all;
        let next = found.last().map(|row| row.seq).filter(|_| more);
        found.retain(|row| user.is_none_or(|user| row.user_name == user));
        let decode = |row: audit_record::Model| {
            let message = "This record is damaged.".to_owned();
            AuditRecord::decode(row.body.as_slice()).unwrap_or(AuditRecord {
                user: row.user_name,
                message,
                ..Default::default()
            })
        };
        Ok((found.into_iter().map(decode).collect(), next))
    }
}
