//! Finds a user's own tasks and sweeps by name.
//!
//! A user may have any number of tasks of one name. To choose among them, the caller needs the newest task, whether
//! several tasks have the name, and whether exactly one is unfinished. So each lookup reads just the newest two of each
//! state.

use sea_orm::{
    ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait,
    sea_query::{Expr, ExprTrait},
};
use uuid::Uuid;

use crate::{
    domain::{
        Result,
        base::id::{TaskId, VcId},
        tenancy::access::{Caller, TaskIdentity},
    },
    proto::{TaskKind, TaskState},
    store::{
        Store,
        db::entities::{sweep, task},
    },
};

/// A task or a sweep that has a name which a user gave.
#[derive(Debug, Clone)]
pub struct NameMatch {
    pub identity: TaskIdentity,
    pub has_ended: bool,
    /// A number that is larger for a task or sweep that was submitted later.
    pub submission_order: i64,
}

impl Store {
    /// Finds the newest of the caller's tasks that have this name. A `kind` of `None` matches every kind.
    pub async fn find_tasks_by_name(
        &self,
        caller: &Caller,
        name: &str,
        kind: Option<TaskKind>,
    ) -> Result<Vec<NameMatch>> {
        use task::Column::{Id, Kind, Name, Owner, Seq, State, Vc};
        let with_name = || task::Entity::find().select_only().filter(Name.eq(name)).filter(Owner.eq(caller.user()));
        // Most lookups are for id prefixes, so one query first checks whether any task has this name.
        if with_name().column(Seq).into_tuple::<i64>().one(&self.inner.readers).await?.is_none() {
            return Ok(Vec::new());
        }

        let mut matches = Vec::new();
        for state in (1..).map_while(|number| TaskState::try_from(number).ok()) {
            let in_state =
                with_name().filter(State.eq(state)).apply_if(kind, |query, kind| query.filter(Kind.eq(kind)));
            let newest = in_state.columns([Id, Kind, Vc, Seq]).order_by_desc(Seq).limit(2);
            for (id, kind, vc, seq) in newest.into_tuple::<(Uuid, _, _, _)>().all(&self.inner.readers).await? {
                let identity = TaskIdentity { id: TaskId(id), kind, owner: caller.user().to_owned(), vc: VcId(vc) };
                matches.push(NameMatch { identity, has_ended: state.has_ended(), submission_order: seq });
            }
        }
        Ok(matches)
    }

    /// Finds the newest of the caller's sweeps that have this name, and waits until they are whole.
    pub async fn find_sweeps_by_name(&self, caller: &Caller, name: &str) -> Result<Vec<NameMatch>> {
        use sweep::Column::{Count, Failed, FirstSeq, Killed, Name, Owner, Succeeded};
        let ended_jobs = || Expr::col(Succeeded).add(Expr::col(Failed)).add(Expr::col(Killed));

        let mut matches = Vec::new();
        for has_ended in [false, true] {
            let is_in_state =
                if has_ended { ended_jobs().gte(Expr::col(Count)) } else { ended_jobs().lt(Expr::col(Count)) };
            let with_name =
                sweep::Entity::find().filter(Expr::col(Name).eq(name)).filter(Expr::col(Owner).eq(caller.user()));
            let newest = with_name.filter(is_in_state).order_by_desc(FirstSeq).limit(2);
            for row in newest.all(&self.inner.readers).await? {
                self.create_staged_jobs(Some(row.id)).await?;
                // A sweep counts as newer than its own jobs, which may have the same name.
                matches.push(NameMatch { identity: row.to_task_identity(), has_ended, submission_order: row.last_seq });
            }
        }
        Ok(matches)
    }
}
