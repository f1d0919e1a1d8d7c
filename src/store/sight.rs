//! What a caller can see, cut into parts that each have an index of their own. So a search reads nothing of other
//! teams, and neither its cost nor where its pages end tells anything about them.

use sea_orm::sea_query::{BinOper, Expr, ExprTrait, Query};

use crate::domain::{
    access::{Permit, Visible},
    vc::VcId,
};

/// Keeps a statement well below both databases' limits on parameters.
const IDS_PER_PART: usize = 1000;

/// Conditions on the columns that the tables of tasks, labels and events share.
#[derive(Debug, Clone, Default)]
pub struct Part {
    pub owner: Option<String>,
    pub vc: Option<VcId>,
    /// Any of these. No index serves it: it only thins out an owner's rows.
    pub among: Option<Vec<VcId>>,
    pub tasks: Option<Vec<uuid::Uuid>>,
}

/// Together they hold what is visible, of `owner` and in `vc` if those are given. They may overlap.
pub fn parts(permit: &Permit<Visible>, owner: Option<&str>, vc: Option<VcId>) -> Vec<Part> {
    let asked = Part { owner: owner.map(str::to_owned), vc, ..Part::default() };
    let by_owner = |owner: &str, among| Part { owner: Some(owner.to_owned()), among, ..Part::default() };
    let anywhere = || vc.map(|vc| vec![vc]);
    let Visible::Some { own_in, all_in, shared } = permit.subject() else {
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
        parts.extend(all_in.iter().filter(wanted).map(|vc| Part { vc: Some(*vc), ..asked.clone() }));
    }
    let shared: Vec<_> = shared.iter().map(|task| task.0).collect();
    parts.extend(shared.chunks(IDS_PER_PART).map(|tasks| Part { tasks: Some(tasks.to_vec()), ..asked.clone() }));
    parts
}

impl Part {
    /// The one condition that an index of `table` serves.
    pub fn guide(&self, table: &'static str) -> Option<Expr> {
        let column = |name| Expr::col((table, name));
        match self {
            Self { tasks: Some(tasks), .. } if table == "tasks" => Some(column("id").is_in(tasks.clone())),
            Self { tasks: Some(_), .. } => {
                let seqs = Query::select().column("seq").from("tasks").and_where_option(self.guide("tasks")).take();
                Some(column("task_seq").in_subquery(seqs))
            }
            // A teammate's tasks in other teams must not be what a walk comes across.
            Self { vc: Some(vc), .. } => Some(column("vc").eq(vc.0)),
            Self { owner: Some(owner), .. } => Some(column("owner").eq(owner)),
            _ => None,
        }
    }

    /// The other conditions, written so that no planner takes an index for them.
    pub fn rest(&self, table: &'static str) -> Vec<Expr> {
        let vc = || Expr::col((table, "vc")).add(0);
        let by_tasks = self.tasks.is_some();
        let owner = self.owner.as_ref().filter(|_| by_tasks || self.vc.is_some());
        let conditions = [
            owner.map(|owner| Expr::col((table, "owner")).binary(BinOper::Custom("||"), Expr::cust("''")).eq(owner)),
            self.vc.filter(|_| by_tasks).map(|only| vc().eq(only.0)),
            self.among.as_ref().map(|among| vc().is_in(among.iter().map(|vc| vc.0))),
        ];
        conditions.into_iter().flatten().collect()
    }
}
