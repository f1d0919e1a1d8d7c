//! Writes and lists the audit log. The record of a change commits with that change, and the record of a refusal commits
//! before the caller is told.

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
    store::{Store, db::entities::audit_record, writer::batch::WriteOperation},
};

impl Store {
    /// Commits an audit record by itself, for an action that was refused or that changes nothing in the store.
    pub async fn record_audit_entry(&self, audit_entry: AuditEntry, refusal: Option<Error>) -> Result<()> {
        self.inner.writer.write_tasks(WriteOperation::RecordAudit { audit_entry, refusal }).await.map(drop)
    }

    /// Lists the records whose numbers are below `before`, newest first, within `max_rows` and `max_bytes`. Also
    /// returns the value of `before` for the next page, or `None` at the end of the log.
    ///
    /// For one virtual cluster's log, the page is read first and filtered by `user` afterwards, so that a page costs
    /// one scan of an index. Such a page may be short, or even empty, although more records follow.
    pub async fn list_audit_records(
        &self,
        permit: &Permit<AuditLogAccess>,
        user: Option<&str>,
        before: Option<i64>,
        max_rows: u64,
        max_bytes: u64,
    ) -> Result<(Vec<AuditRecord>, Option<i64>)> {
        let AuditLogAccess(vc) = permit.subject();
        let mut found = audit_record::Entity::find()
            .apply_if(*vc, |query, vc| query.filter(audit_record::Column::Vc.eq(vc.0)))
            .apply_if(user.filter(|_| vc.is_none()), |query, user| {
                query.filter(audit_record::Column::UserName.eq(user))
            })
            .apply_if(before, |query, before| query.filter(audit_record::Column::Seq.lt(before)))
            .order_by_desc(audit_record::Column::Seq)
            .limit(max_rows + 1)
            .all(&self.inner.readers)
            .await?;

        let found_count = found.len();
        let mut size = 0;
        let fitting = found.iter().take(max_rows as usize).take_while(|row| {
            size += row.body.len() as u64;
            size <= max_bytes
        });
        found.truncate(fitting.count().max(1));
        let has_more = found.len() < found_count;
        let next_cursor = found.last().map(|row| row.seq).filter(|_| has_more);

        found.retain(|row| user.is_none_or(|user| row.user_name == user));
        let decode = |row: audit_record::Model| {
            let message = "This record is damaged.".to_owned();
            AuditRecord::decode(row.body.as_slice()).unwrap_or(AuditRecord {
                user: row.user_name,
                message,
                ..Default::default()
            })
        };
        Ok((found.into_iter().map(decode).collect(), next_cursor))
    }
}
