//! Writes, reads and expires the audit log. The record of a change commits with that change, and the record of a
//! refusal commits before the caller is told.

use jiff::Timestamp;
use prost::Message;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Set};

use crate::{
    domain::{
        Error, Result,
        base::time,
        tenancy::{
            access::{AuditLogAccess, Permit},
            audit::AuditEntry,
        },
    },
    proto::AuditRecord,
    store::{
        Store, SystemStore,
        db::entities::{audit_record, installation},
        writer::batch::WriteOperation,
    },
};

/// How many records a stream reads, or retention removes, at once.
const RECORDS_PER_BATCH: u64 = 256;

/// The audit records that follow a cursor, oldest first.
pub struct AuditPage {
    /// Each record with its number.
    pub records: Vec<(i64, AuditRecord)>,
    /// The cursor for the next read. It may lie past the last of `records`, if the records in between are out of scope.
    pub next_cursor: i64,
    /// Whether more records may be stored already.
    pub has_more: bool,
}

fn decode_record(row: audit_record::Model) -> AuditRecord {
    let message = "This record is damaged.".to_owned();
    AuditRecord::decode(row.body.as_slice()).unwrap_or(AuditRecord {
        user: row.user_name,
        message,
        ..Default::default()
    })
}

impl SystemStore {
    /// Removes one batch of the records from before `horizon`, and returns whether there may be more.
    pub async fn expire_audit_records(&self, horizon: Timestamp) -> Result<bool> {
        let oldest = audit_record::Entity::find().order_by_asc(audit_record::Column::Seq).limit(RECORDS_PER_BATCH);
        let rows = oldest.all(&self.store.inner.readers).await?.into_iter();
        // A damaged record has no time. It expires together with the next record that has one.
        let times = rows.filter_map(|row| Some((row.seq, time::from_proto(decode_record(row).time)?)));
        let Some((last_seq, _)) = times.take_while(|(_, time)| *time < horizon).last() else { return Ok(false) };

        let transaction = self.begin_task_transaction().await?;
        audit_record::Entity::delete_many().filter(audit_record::Column::Seq.lte(last_seq)).exec(&transaction).await?;
        let progress = installation::ActiveModel { last_expired_record: Set(last_seq), ..Default::default() };
        installation::Entity::update_many().set(progress).exec(&transaction).await?;
        transaction.commit().await?;
        Ok(true)
    }
}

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
        Ok((found.into_iter().map(decode_record).collect(), next_cursor))
    }

    /// Reads one page of the records after `cursor`, or of the oldest records if there is no cursor. Fails if records
    /// after the cursor have expired.
    pub async fn read_audit_records(&self, permit: &Permit<AuditLogAccess>, cursor: Option<i64>) -> Result<AuditPage> {
        let AuditLogAccess(vc) = permit.subject();
        let read_counters = || installation::Entity::find().require_one(&self.inner.readers);
        let newest = read_counters().await?.last_record;
        let rows = audit_record::Entity::find()
            .apply_if(*vc, |query, vc| query.filter(audit_record::Column::Vc.eq(vc.0)))
            .apply_if(cursor, |query, cursor| query.filter(audit_record::Column::Seq.gt(cursor)))
            .filter(audit_record::Column::Seq.lte(newest))
            .order_by_asc(audit_record::Column::Seq)
            .limit(RECORDS_PER_BATCH)
            .all(&self.inner.readers)
            .await?;

        // The number of the last expired record is read after the page, so it covers whatever the page lacks.
        if let Some(cursor) = cursor
            && !(read_counters().await?.last_expired_record..=newest).contains(&cursor)
        {
            let problem =
                if cursor > newest { "is not in this server's audit log" } else { "is older than the oldest record" };
            return Err(Error::OutOfRange(format!("cursor {cursor} {problem}; start again without a cursor")));
        }

        let has_more = rows.len() as u64 == RECORDS_PER_BATCH;
        let next_cursor = rows.last().filter(|_| has_more).map_or(newest, |row| row.seq);
        Ok(AuditPage {
            records: rows.into_iter().map(|row| (row.seq, decode_record(row))).collect(),
            next_cursor,
            has_more,
        })
    }
}
