//! Finds the descendants of a task, so that killing the task also kills them.

use std::collections::{HashMap, HashSet};

use sea_orm::Statement;
use uuid::Uuid;

use crate::{
    domain::{Result, base::id::TaskId},
    store::db::{row_source::RowSource, writer_connection::WriterTransaction},
};

/// The descendants of some tasks, as a map from each parent to its children.
#[derive(Default)]
pub struct TaskTree {
    children: HashMap<TaskId, Vec<TaskId>>,
}

impl TaskTree {
    /// Loads the tree below `roots`, and the ids of the descendants that have not ended. The tree includes ended tasks,
    /// because an ended task may have children that have not ended.
    pub async fn load_descendants(transaction: &WriterTransaction<'_>, roots: &[Uuid]) -> Result<(Self, Vec<Uuid>)> {
        let mut tree = Self::default();
        let mut active_ids = Vec::new();
        for roots in roots.chunks(1000) {
            let placeholders = Vec::from_iter((1..=roots.len()).map(|number| format!("${number}"))).join(", ");
            let sql = format!(
                "WITH RECURSIVE below (id, parent, charge) AS (
                     SELECT id, parent, charge FROM tasks WHERE parent IN ({placeholders})
                     UNION SELECT tasks.id, tasks.parent, tasks.charge FROM below JOIN tasks ON tasks.parent = below.id
                 ) SELECT id, parent, charge FROM below"
            );
            let values = roots.iter().map(|root| (*root).into());
            let statement = Statement::from_sql_and_values(transaction.backend(), sql, values);
            let rows = transaction.statement_rows(statement, |row| Ok((row.column()?, row.column()?, row.column()?)));
            let rows: Vec<(Uuid, Uuid, Option<i64>)> = rows.await?;
            for (id, parent, charge) in rows {
                tree.add_child(TaskId(parent), TaskId(id));
                // The `charge` column counts the task's GPUs towards its owner's quota. It is null only once the task
                // has ended.
                if charge.is_some() {
                    active_ids.push(id);
                }
            }
        }
        Ok((tree, active_ids))
    }

    pub fn add_child(&mut self, parent: TaskId, child: TaskId) {
        self.children.entry(parent).or_default().push(child);
    }

    /// Returns all tasks below `root`, breadth first and without `root` itself.
    pub fn descendants(&self, root: TaskId) -> Vec<TaskId> {
        let mut found = vec![root];
        let mut seen = HashSet::from([root]);
        let mut next = 0;
        while let Some(parent) = found.get(next).copied() {
            found.extend(self.children.get(&parent).into_iter().flatten().filter(|child| seen.insert(**child)));
            next += 1;
        }
        found.split_off(1)
    }
}
