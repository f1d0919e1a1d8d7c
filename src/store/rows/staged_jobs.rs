//! Finds the rows of staged jobs, which are the jobs of a large sweep that is stored but whose tasks have not all been
//! created yet. `tasks/staged_sweeps.rs` explains staging.

use std::{collections::HashSet, ops::RangeInclusive};

use sea_orm::{
    ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait, Statement,
    sea_query::{Expr, ExprTrait},
};
use uuid::Uuid;

use crate::{
    domain::{Result, base::id::VcId},
    store::db::{
        entities::{staged_page, staged_page::Column, sweep},
        row_source::RowSource,
    },
};

/// Selects the `seq`s of the sweeps that have staged jobs, and all `seq`s that no task has yet.
const SELECT_HIDDEN_SEQS: &str = "SELECT first_seq, last_seq FROM sweeps WHERE id IN (SELECT sweep FROM staged_pages) \
    UNION ALL SELECT last_event + 1, 9223372036854775807 FROM installation";

/// Counts the staged jobs in a virtual cluster, of one owner or of all.
pub async fn count_staged_jobs(source: &impl RowSource, vc: VcId, owner: Option<&str>) -> Result<u64> {
    let query = staged_page::Entity::find()
        .select_only()
        .expr(Expr::col(Column::JobCount).sum())
        .filter(ColumnTrait::eq(&Column::Vc, vc.0))
        .apply_if(owner, |query, owner| query.filter(ColumnTrait::eq(&Column::Owner, owner)));
    Ok(source.values::<Option<i64>>(query).await?.pop().flatten().map_or(0, i64::unsigned_abs))
}

/// Returns, in order, the keys of the staged pages whose jobs name any of `ids` as their `parent` or in their `after`.
pub async fn pages_referring_to(source: &impl RowSource, ids: &HashSet<Uuid>) -> Result<Vec<i64>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let query = staged_page::Entity::find()
        .select_only()
        .columns([Column::FirstSeq, Column::ReferencedIds])
        .filter(ColumnTrait::is_not_null(&Column::ReferencedIds))
        .order_by_asc(Column::FirstSeq);
    let pages: Vec<(i64, Vec<u8>)> = source.rows(query, |row| Ok((row.column()?, row.column()?))).await?;
    let has_any_id = |bytes: &[u8]| bytes.as_chunks().0.iter().any(|id| ids.contains(Uuid::from_bytes_ref(id)));
    Ok(pages.into_iter().filter(|(_, referenced_ids)| has_any_id(referenced_ids)).map(|(key, _)| key).collect())
}

/// Returns the ranges of `seq`s that a list of tasks must leave out, so that the list shows no part of a sweep that is
/// still being created. The last range covers any sweep that is stored after this call.
pub async fn hidden_seq_ranges(source: &impl RowSource) -> Result<Vec<RangeInclusive<i64>>> {
    let statement = Statement::from_string(source.backend(), SELECT_HIDDEN_SEQS);
    source.statement_rows(statement, |row| Ok(row.column()?..=row.column()?)).await
}

/// Returns the condition that a sweep has no staged jobs left.
pub fn no_staged_jobs_condition() -> Expr {
    sweep::Column::Id.not_in_subquery(staged_page::Entity::find().select_only().column(Column::Sweep).into_query())
}
