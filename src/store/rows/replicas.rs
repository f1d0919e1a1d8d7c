//! Stores the replicas of a live attempt as rows, so that a change to one replica of thousands writes one small row.
//!
//! The rows are inserted when an attempt with several replicas is admitted. When the attempt ends, its replicas move
//! into the task's status, since they no longer change. A single replica is always in the status, where it costs no
//! write of its own.

use prost::Message;
use sea_orm::{DbBackend, EntityTrait, QueryFilter, Set, sea_query::Expr};

use super::{TASKS_PER_STATEMENT, stored_task::StoredReplica};
use crate::{
    domain::Result,
    proto::{Replica, TaskState},
    store::db::{
        bulk_update::RowUpdate, entities::replica, padded_list::in_padded_list, writer_connection::WriterTransaction,
    },
};

/// Returns a column for a query of tasks: the bodies of a task's replica rows joined together, or null if it has none.
/// One query thus reads a task and its replicas from the same commit.
pub fn joined_replica_rows(backend: DbBackend) -> Expr {
    let joined_bodies = match backend {
        DbBackend::Postgres => "string_agg(body, ''::bytea)",
        // SQLite can join only text.
        _ => "unhex(group_concat(hex(body), ''))",
    };
    let live_states = TaskState::LIVE.map(|state| (state as i32).to_string()).join(", ");
    Expr::cust(format!(
        "CASE WHEN tasks.state IN ({live_states}) \
         THEN (SELECT {joined_bodies} FROM replicas WHERE replicas.task_seq = tasks.seq) END"
    ))
}

/// Decodes a value of `joined_replica_rows`. Returns `None` if a row is damaged or missing.
pub fn decode_replica_rows(mut joined_bodies: &[u8]) -> Option<Vec<StoredReplica>> {
    let mut replicas = Vec::new();
    while !joined_bodies.is_empty() {
        replicas.push(StoredReplica::decode_length_delimited(&mut joined_bodies).ok()?);
    }
    replicas.sort_by_key(|replica| replica.position);
    (0..).zip(&replicas).all(|(position, replica)| replica.position == position).then_some(replicas)
}

fn encode_body(position: i32, replica: &Replica) -> Vec<u8> {
    let mut stored = StoredReplica::from(replica);
    stored.position = position;
    stored.encode_length_delimited_to_vec()
}

/// The changes that one commit makes to the rows of replicas.
#[derive(Default)]
pub struct ReplicaRowChanges {
    /// The `seq` of each task whose rows are all deleted.
    cleared_tasks: Vec<i64>,
    inserts: Vec<replica::Model>,
    updates: Vec<RowUpdate<replica::ActiveModel>>,
}

impl ReplicaRowChanges {
    /// Adds the changes that make a task's rows hold `wanted` in place of `stored`. Either list may be empty.
    pub fn add_task(&mut self, task_seq: i64, stored: &[Replica], wanted: &[Replica]) {
        if stored.len() == wanted.len() {
            let changed = (0..).zip(wanted).zip(stored).filter(|((_, wanted), stored)| wanted != stored);
            self.updates.extend(changed.map(|((position, replica), _)| RowUpdate {
                expected: replica::ActiveModel {
                    task_seq: Set(task_seq),
                    position: Set(position),
                    ..Default::default()
                },
                changes: replica::ActiveModel { body: Set(encode_body(position, replica)), ..Default::default() },
            }));
        } else {
            self.cleared_tasks.push(task_seq);
            let to_row =
                |(position, replica)| replica::Model { task_seq, position, body: encode_body(position, replica) };
            self.inserts.extend((0..).zip(wanted).map(to_row));
        }
    }

    pub async fn save(self, transaction: &WriterTransaction<'_>) -> Result<()> {
        delete_replica_rows(transaction, &self.cleared_tasks).await?;
        transaction.insert_rows(self.inserts).await?;
        transaction.update_rows(self.updates).await.map(drop)
    }
}

/// Deletes all the replica rows of the tasks that have these `seq`s.
pub async fn delete_replica_rows(transaction: &WriterTransaction<'_>, task_seqs: &[i64]) -> Result<()> {
    for seqs in task_seqs.chunks(TASKS_PER_STATEMENT) {
        let of_tasks = in_padded_list(replica::Column::TaskSeq, seqs);
        transaction.execute(replica::Entity::delete_many().filter(of_tasks)).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_to_one_replica_of_thousands_writes_one_row_and_the_rows_read_back_in_order() {
        let stored = Vec::from_iter((0..4096).map(|index| Replica { index, ..Replica::default() }));
        let mut wanted = stored.clone();
        wanted[1234].node = "node-1".into();
        let mut changes = ReplicaRowChanges::default();
        changes.add_task(7, &stored, &wanted);
        assert_eq!((changes.cleared_tasks.len(), changes.inserts.len(), changes.updates.len()), (0, 0, 1));
        assert_eq!(changes.updates[0].expected.position, Set(1234));

        changes.add_task(8, &[], &wanted);
        let join = |rows: &[replica::Model]| Vec::from_iter(rows.iter().rev().flat_map(|row| row.body.clone()));
        let decoded = decode_replica_rows(&join(&changes.inserts)).unwrap();
        assert_eq!(Vec::from_iter(decoded.into_iter().map(Replica::from)), wanted);
        assert_eq!(decode_replica_rows(&join(&changes.inserts[1..])), None);
    }
}
