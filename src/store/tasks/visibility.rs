//! What a caller can see, cut into parts that each have an index of their own. So a search reads nothing of other
//! teams, and neither its cost nor where its pages end tells anything about them.

use sea_orm::sea_query::{BinOper, Expr, ExprTrait, Query};

use crate::domain::tenancy::{
    access::{Permit, VisibleTasks},
    vc::VcId,
};

/// Keeps a statement well below both databases' limits on parameters.
const TASK_IDS_PER_PARTITION: usize = 1000;

/// Conditions on the columns that the tables of tasks, labels and events share.
#[derive(Debug, Clone, Default)]
pub struct VisibilityPartition {
    pub owner: Option<String>,
    pub vc: Option<VcId>,
    /// Any of these. No index serves it: it only thins out an owner's rows.
    pub allowed_vcs: Option<Vec<VcId>>,
    pub task_ids: Option<Vec<uuid::Uuid>>,
}

/// Together they hold what is visible, of `owner` and in `vc` if those are given. They may overlap.
pub fn visible_partitions(
    permit: &Permit<VisibleTasks>,
    owner: Option<&str>,
    vc: Option<VcId>,
) -> Vec<VisibilityPartition> {
    let asked = VisibilityPartition { owner: owner.map(str::to_owned), vc, ..VisibilityPartition::default() };
    let by_owner = |owner: &str, among| VisibilityPartition {
        owner: Some(owner.to_owned()),
        allowed_vcs: among,
        ..VisibilityPartition::default()
    };
    let anywhere = || vc.map(|vc| vec![vc]);
    let VisibleTasks::Restricted { own_tasks_in: own_in, all_tasks_in: all_in, shared_tasks: shared } =
        permit.subject()
    else {
        return vec![owner.map_or(asked, |owner| by_owner(owner, anywhere()))];
    };
    let wanted = |each: &&VcId| vc.is_none_or(|vc| vc == **each);
    let mut parts = Vec::new();
    let only_own = owner == Some(permit.user());
    if only_own || owner.is_none() {
        let among: Vec<_> = own_in.iter().chain(all_in.iter().filter(|_| only_own)).filter(wanted).copied().collect();
        if own_in.contains(&VcId::ANY) {
            parts.push(by_owner(permit.user(), anywhere()));
        } else if !among.is_empty() {
            parts.push(by_owner(permit.user(), Some(among)));
        }
    }
    if !only_own {
        parts.extend(all_in.iter().filter(wanted).map(|vc| VisibilityPartition { vc: Some(*vc), ..asked.clone() }));
    }
    let shared: Vec<_> = shared.iter().map(|task| task.0).collect();
    parts.extend(
        shared
            .chunks(TASK_IDS_PER_PARTITION)
            .map(|tasks| VisibilityPartition { task_ids: Some(tasks.to_vec()), ..asked.clone() }),
    );
    parts
}

impl VisibilityPartition {
    /// The one condition that an index of `table` serves.
    pub fn indexed_condition(&self, table: &'static str) -> Option<Expr> {
        let column = |name| Expr::col((table, name));
        match self {
            Self { task_ids: Some(tasks), .. } if table == "tasks" => Some(column("id").is_in(tasks.clone())),
            Self { task_ids: Some(_), .. } => {
                let seqs = Query::select()
                    .column("seq")
                    .from("tasks")
                    .and_where_option(self.indexed_condition("tasks"))
                    .take();
                Some(column("task_seq").in_subquery(seqs))
            }
            // A teammate's tasks in other teams must not be what a walk comes across.
            Self { vc: Some(vc), .. } => Some(column("vc").eq(vc.0)),
            Self { owner: Some(owner), .. } => Some(column("owner").eq(owner)),
            _ => None,
        }
    }

    /// The other conditions, written so that no planner takes an index for them.
    pub fn unindexed_conditions(&self, table: &'static str) -> Vec<Expr> {
        let vc = || Expr::col((table, "vc")).add(0);
        let by_tasks = self.task_ids.is_some();
        let owner = self.owner.as_ref().filter(|_| by_tasks || self.vc.is_some());
        let conditions = [
            owner.map(|owner| Expr::col((table, "owner")).binary(BinOper::Custom("||"), Expr::cust("''")).eq(owner)),
            self.vc.filter(|_| by_tasks).map(|only| vc().eq(only.0)),
            self.allowed_vcs.as_ref().map(|among| vc().is_in(among.iter().map(|vc| vc.0))),
        ];
        conditions.into_iter().flatten().collect()
    }
}
