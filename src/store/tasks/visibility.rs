//! Task visibility: a search reads only the tasks that its caller may see.
//!
//! Reading all tasks and dropping the hidden ones would be slow, and would leak: how long a search takes, and where its
//! pages end, would reveal something about other teams' work. So the tasks that a caller may see are divided into sets,
//! called partitions, each of which can be read from one index. Lists and event streams read every partition, and merge
//! the results.
//!
//! For example, Ana has the role of user in the virtual cluster `vision` and the role of collaborator in `speech`, and
//! one task has been shared with her. She gets three partitions: her own tasks in `vision` (by the index on the owner),
//! all tasks in `speech` (by the index on the virtual cluster), and the shared task (by its id).
//!
//! Who may see what is decided in `domain::tenancy::access`, and arrives here as a `Permit<VisibleTasks>`.

use sea_orm::sea_query::{BinOper, Expr, ExprTrait, Query};

use crate::domain::{
    base::id::VcId,
    tenancy::access::{Permit, VisibleTasks},
};

/// Keeps a statement well below both databases' limits on parameters.
const TASK_IDS_PER_PARTITION: usize = 1000;

/// One set of tasks that an index can find. Each field that is set is a condition, which applies in the same way to the
/// tables `tasks`, `labels` and `events`. The default has no condition, so it is the set of all tasks.
#[derive(Debug, Clone, Default)]
pub struct VisibilityPartition {
    pub owner: Option<String>,
    pub vc: Option<VcId>,
    /// The task must be in one of these virtual clusters. No index serves this condition: it only filters the rows that
    /// the index on the owner finds.
    pub allowed_vcs: Option<Vec<VcId>>,
    /// The task must have one of these ids, which belong to tasks that have been shared with the caller.
    pub task_ids: Option<Vec<uuid::Uuid>>,
}

/// Returns partitions that together hold the tasks which the caller can see, narrowed to `owner` and `vc` if those are
/// given. The partitions may overlap.
pub fn visible_partitions(
    permit: &Permit<VisibleTasks>,
    owner: Option<&str>,
    vc: Option<VcId>,
) -> Vec<VisibilityPartition> {
    let requested = VisibilityPartition { owner: owner.map(str::to_owned), vc, ..VisibilityPartition::default() };
    let by_owner = |owner: &str, allowed_vcs| VisibilityPartition {
        owner: Some(owner.to_owned()),
        allowed_vcs,
        ..VisibilityPartition::default()
    };
    let requested_vcs = || vc.map(|vc| vec![vc]);
    let VisibleTasks::Restricted { own_tasks_in, all_tasks_in, shared_tasks } = permit.subject() else {
        return vec![owner.map_or(requested, |owner| by_owner(owner, requested_vcs()))];
    };
    let is_requested = |candidate: &&VcId| vc.is_none_or(|vc| vc == **candidate);
    let wants_only_own_tasks = owner == Some(permit.user());
    let mut partitions = Vec::new();

    // The caller's own tasks. If the search asks for only the caller's tasks, this partition also covers the virtual
    // clusters of `all_tasks_in`.
    if wants_only_own_tasks || owner.is_none() {
        let mut allowed_vcs: Vec<_> = own_tasks_in.iter().filter(is_requested).copied().collect();
        if wants_only_own_tasks {
            allowed_vcs.extend(all_tasks_in.iter().filter(is_requested));
        }
        if own_tasks_in.contains(&VcId::ANY) {
            partitions.push(by_owner(permit.user(), requested_vcs()));
        } else if !allowed_vcs.is_empty() {
            partitions.push(by_owner(permit.user(), Some(allowed_vcs)));
        }
    }

    // The virtual clusters in which the caller sees everyone's tasks.
    if !wants_only_own_tasks {
        for vc in all_tasks_in.iter().filter(is_requested) {
            partitions.push(VisibilityPartition { vc: Some(*vc), ..requested.clone() });
        }
    }

    // The tasks that have been shared with the caller.
    let shared_ids: Vec<_> = shared_tasks.iter().map(|task| task.0).collect();
    for ids in shared_ids.chunks(TASK_IDS_PER_PARTITION) {
        partitions.push(VisibilityPartition { task_ids: Some(ids.to_vec()), ..requested.clone() });
    }
    partitions
}

impl VisibilityPartition {
    /// Returns the one condition that an index of `table` serves, or `None` for the partition of all tasks.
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
            // If both are set, the index on the virtual cluster is used. The index on the owner would also scan that
            // owner's tasks in other virtual clusters, which the caller may not be allowed to see.
            Self { vc: Some(vc), .. } => Some(column("vc").eq(vc.0)),
            Self { owner: Some(owner), .. } => Some(column("owner").eq(owner)),
            _ => None,
        }
    }

    /// Returns the partition's conditions other than `indexed_condition`. They compare `vc + 0` and `owner || ''`, so
    /// that no query planner uses an index for them.
    pub fn unindexed_conditions(&self, table: &'static str) -> Vec<Expr> {
        let vc = || Expr::col((table, "vc")).add(0);
        let has_task_ids = self.task_ids.is_some();
        let owner = self.owner.as_ref().filter(|_| has_task_ids || self.vc.is_some());
        let conditions = [
            owner.map(|owner| Expr::col((table, "owner")).binary(BinOper::Custom("||"), Expr::cust("''")).eq(owner)),
            self.vc.filter(|_| has_task_ids).map(|required_vc| vc().eq(required_vc.0)),
            self.allowed_vcs.as_ref().map(|allowed_vcs| vc().is_in(allowed_vcs.iter().map(|vc| vc.0))),
        ];
        conditions.into_iter().flatten().collect()
    }
}
