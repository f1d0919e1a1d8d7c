//! Which tasks descend from which.

use std::collections::{HashMap, HashSet};

use sea_orm::{ConnectionTrait, Statement};
use uuid::Uuid;

use crate::{
    domain::{Result, base::id::TaskId},
    store::db::pool::Transaction,
};

/// The children of some tasks, and theirs.
#[derive(Default)]
pub struct TaskTree(HashMap<TaskId, Vec<TaskId>>);

impl TaskTree {
    /// All below `roots`, and the ids of those of them that have not ended. One that has may still have active
    /// children.
    pub async fn load_descendants(transaction: &Transaction, roots: &[Uuid]) -> Result<(Self, Vec<Uuid>)> {
        let (mut family, mut active) = (Self::default(), Vec::new());
        for roots in roots.chunks(1000) {
            let places = Vec::from_iter((1..=roots.len()).map(|place| format!("${place}"))).join(", ");
            let sql = format!(
                "WITH RECURSIVE below (id, parent, charge) AS (
                     SELECT id, parent, charge FROM tasks WHERE parent IN ({places})
                     UNION SELECT tasks.id, tasks.parent, tasks.charge FROM below JOIN tasks ON tasks.parent = below.id
                 ) SELECT id, parent, charge FROM below"
            );
            let values = roots.iter().map(|root| (*root).into());
            let statement = Statement::from_sql_and_values(transaction.get_database_backend(), sql, values);
            for row in transaction.query_all_raw(statement).await? {
                let id = row.try_get_by_index(0)?;
                family.add_child(TaskId(row.try_get_by_index(1)?), TaskId(id));
                active.extend(row.try_get_by_index::<Option<i64>>(2)?.map(|_| id));
            }
        }
        Ok((family, active))
    }

    pub fn add_child(&mut self, parent: TaskId, child: TaskId) {
        self.0.entry(parent).or_default().push(child);
    }

    pub fn descendants(&self, root: TaskId) -> Vec<TaskId> {
        let (mut found, mut seen, mut next) = (vec![root], HashSet::from([root]), 0);
        while let Some(parent) = found.get(next).copied() {
            found.extend(self.0.get(&parent).into_iter().flatten().filter(|child| seen.insert(**child)));
            next += 1;
        }
        found.split_off(1)
    }
}
