//! Finds and lists sweeps. A sweep is a set of jobs that were submitted together. `staged_sweeps.rs` submits them.

use std::collections::BTreeMap;

use futures::Stream;
use sea_orm::{ColumnTrait, Condition, EntityTrait, Order, QueryFilter, QueryOrder, QuerySelect, sea_query::Expr};
use uuid::Uuid;

use super::{list::TaskListQuery, visibility::visible_partitions};

use crate::{
    domain::{
        Error, Result,
        base::id::{IdPrefix, TaskId, VcId},
        quoted,
        tenancy::access::{Caller, Permit, TaskIdentity, VisibleTasks},
    },
    proto::{Sweep, TaskState},
    store::{
        Store,
        db::{
            entities::{sweep, sweep::Column, task},
            text_search::contains_ignoring_case,
        },
        rows::{staged_jobs::no_staged_jobs_condition, sweeps::find_sweep_by_request_key, tasks::request_key},
        writer::submission::SweepRequest,
    },
};

/// The size of a page of `sweep_job_pages`. An operation on a whole sweep changes one page in each commit, and other
/// writes wait for that commit.
const JOBS_PER_PAGE: u64 = 256;

/// The order in which a sweep's jobs are read.
#[derive(Clone, Copy, PartialEq)]
pub enum SweepJobOrder {
    OldestFirst,
    NewestFirst,
}

/// One job of a sweep, with its state at the time when it was read.
pub struct SweepJob {
    pub id: TaskId,
    pub state: TaskState,
}

impl Store {
    /// Finds the sweep that the caller has created under this request id. Fails if that sweep was created by a request
    /// that asked for something else.
    pub async fn find_repeated_sweep(&self, caller: &Caller, request: &SweepRequest) -> Result<Option<TaskIdentity>> {
        let request_id = &request.request_id;
        match find_sweep_by_request_key(&self.inner.readers, request_key(caller.user(), request_id)).await? {
            Some(earlier) if earlier.request_digest != request.digest => Err(Error::AlreadyExists(format!(
                "request_id {} has made a sweep from other specs; use a new request_id",
                quoted(request_id)
            ))),
            Some(earlier) => {
                self.create_staged_jobs(Some(earlier.id)).await?;
                Ok(Some(earlier.to_task_identity()))
            }
            None => Ok(None),
        }
    }

    /// Finds the sweeps whose ids start with `prefix`, so that the caller's rights to them can be checked. It waits
    /// until each of those sweeps is whole.
    pub async fn find_sweeps_by_prefix(&self, prefix: &IdPrefix) -> Result<Vec<TaskIdentity>> {
        let query = sweep::Entity::find().filter(ColumnTrait::between(
            &Column::Id,
            *prefix.id_range().start(),
            *prefix.id_range().end(),
        ));
        let sweeps = query.all(&self.inner.readers).await?;
        for sweep in &sweeps {
            self.create_staged_jobs(Some(sweep.id)).await?;
        }
        Ok(sweeps.iter().map(sweep::Model::to_task_identity).collect())
    }

    pub async fn get_sweep(&self, permit: &Permit<TaskId>) -> Result<Sweep> {
        let row = sweep::Entity::find_by_id(permit.subject().0).one(&self.inner.readers).await?;
        let row = row.ok_or_else(|| Error::NotFound(format!("there is no sweep {}", permit.subject())))?;
        self.sweep_with_vc_name(&row).await
    }

    /// Reads the id and the state of each of the sweep's jobs, a page at a time. A deleted sweep has no pages.
    pub fn sweep_job_pages(
        &self,
        permit: Permit<TaskId>,
        order: SweepJobOrder,
    ) -> impl Stream<Item = Result<Vec<SweepJob>>> {
        use task::Column::{Id, Seq, State};
        async_stream::try_stream! {
            let sweep = sweep::Entity::find_by_id(permit.subject().0).one(&self.inner.readers).await?;
            let mut unread_seqs = sweep.map_or(0..0, |sweep| sweep.first_seq..sweep.last_seq + 1);
            loop {
                let rows: Vec<(i64, Uuid, TaskState)> = task::Entity::find()
                    .select_only()
                    .columns([Seq, Id, State])
                    .filter(Seq.between(unread_seqs.start, unread_seqs.end - 1))
                    .order_by(Seq, if order == SweepJobOrder::OldestFirst { Order::Asc } else { Order::Desc })
                    .limit(JOBS_PER_PAGE)
                    .into_tuple()
                    .all(&self.inner.readers)
                    .await?;
                let Some(&(last_seq, ..)) = rows.last() else { break };
                match order {
                    SweepJobOrder::OldestFirst => unread_seqs.start = last_seq + 1,
                    SweepJobOrder::NewestFirst => unread_seqs.end = last_seq,
                }
                yield Vec::from_iter(rows.into_iter().map(|(_, id, state)| SweepJob { id: TaskId(id), state }));
            }
        }
    }

    pub(super) async fn sweep_with_vc_name(&self, row: &sweep::Model) -> Result<Sweep> {
        let vc = self.directory().await?.vc_by_id(VcId(row.vc)).map(|vc| vc.name().to_owned());
        Ok(Sweep { virtual_cluster: vc.unwrap_or_default(), ..row.to_proto() })
    }

    /// Returns the sweeps whose jobs count as trials of one search, newest first: the sweep that first ran the jobs,
    /// and the sweeps that rerun its failed jobs. `permit` may be for any of them, since they all have one owner and
    /// one virtual cluster.
    pub async fn sweep_with_reruns(&self, permit: &Permit<TaskId>) -> Result<Vec<TaskId>> {
        let sweep = self.get_sweep(permit).await?;
        let first = sweep.rerun_of.parse().unwrap_or(permit.subject().0);
        let is_related = Condition::any().add(Column::Id.eq(first)).add(Column::RerunOf.eq(first));
        let related =
            sweep::Entity::find().filter(is_related).filter(no_staged_jobs_condition()).order_by_desc(Column::FirstSeq);
        Ok(related.all(&self.inner.readers).await?.iter().map(|row| TaskId(row.id)).collect())
    }

    /// Returns one page of the sweeps that the caller may see, newest first, and the `before_seq` of the next page. Of
    /// the query's filters, only those on the owner, the virtual cluster, the name and the time apply.
    pub async fn list_sweeps(
        &self,
        permit: &Permit<VisibleTasks>,
        query: &TaskListQuery,
    ) -> Result<(Vec<Sweep>, Option<i64>)> {
        let mut rows = BTreeMap::new();
        // Only tasks can be shared, so a partition of shared tasks holds no sweep.
        let partitions = visible_partitions(permit, query.owner.as_deref(), query.vc);
        for partition in partitions.iter().filter(|partition| partition.task_ids.is_none()) {
            let conditions = [
                partition.indexed_condition("sweeps"),
                Some(no_staged_jobs_condition()),
                query.before_seq.map(|seq| Column::FirstSeq.lt(seq)),
                query.created_since.map(|since| Column::CreateTime.gte(since.as_millisecond())),
                query.created_before.map(|until| Column::CreateTime.lt(until.as_millisecond())),
                query.name.as_deref().map(|name| Column::Name.eq(name)),
                query.name_contains.as_deref().map(|text| contains_ignoring_case(Expr::col(Column::Name), text)),
            ];
            let conditions = conditions.into_iter().flatten().chain(partition.unindexed_conditions("sweeps"));
            let matching = sweep::Entity::find().filter(conditions.fold(Condition::all(), Condition::add));
            let newest = matching.order_by_desc(Column::FirstSeq).limit(query.max_rows + 1);
            rows.extend(newest.all(&self.inner.list_readers).await?.into_iter().map(|row| (row.first_seq, row)));
        }

        let mut sweeps = Vec::new();
        let mut last_seq = None;
        for (seq, row) in rows.iter().rev().take(query.max_rows as usize) {
            sweeps.push(self.sweep_with_vc_name(row).await?);
            last_seq = Some(*seq);
        }
        let has_more = rows.len() > sweeps.len();
        Ok((sweeps, last_seq.filter(|_| has_more)))
    }
}
