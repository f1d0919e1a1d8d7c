//! Reads when each replica last wrote output and reported a step, and how far an attempt's checkpoints have come.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QuerySelect};

use super::checkpoints::load_checkpoints;
use crate::{
    domain::{
        Result,
        base::{id::AttemptId, time},
        health::stall::ReplicaActivity,
    },
    proto::Attempt,
    store::{
        Store, SystemStore,
        db::entities::{log_source, replica_progress},
    },
};

/// What an attempt has saved.
#[derive(Debug, Clone, Copy, Default)]
pub struct CheckpointProgress {
    /// When the attempt last reported a checkpoint.
    pub last_time: Option<Timestamp>,
    /// Whether the attempt has reported a checkpoint of a later step than the step that it resumed from.
    pub has_later_step: bool,
}

impl Store {
    /// Returns the activity of each replica of the attempt that has been active, by the replica's name.
    async fn replica_activity(
        &self,
        AttemptId { task, number }: AttemptId,
    ) -> Result<BTreeMap<String, ReplicaActivity>> {
        let readers = self.inner.logs.readers();
        let outputs = log_source::Entity::find()
            .select_only()
            .columns([log_source::Column::Replica, log_source::Column::OutputTime])
            .filter(log_source::Column::TaskId.eq(task.0))
            .filter(log_source::Column::Attempt.eq(number))
            .filter(log_source::Column::OutputTime.is_not_null());
        let steps = replica_progress::Entity::find()
            .select_only()
            .columns([replica_progress::Column::Replica, replica_progress::Column::Step])
            .column(replica_progress::Column::StepTime)
            .filter(replica_progress::Column::TaskId.eq(task.0))
            .filter(replica_progress::Column::Attempt.eq(number))
            .filter(replica_progress::Column::StepTime.is_not_null());

        let mut by_replica = BTreeMap::<_, ReplicaActivity>::new();
        for (replica, millis) in outputs.into_tuple::<(String, i64)>().all(readers).await? {
            by_replica.entry(replica).or_default().output_time = Timestamp::from_millisecond(millis).ok();
        }
        for (replica, step, millis) in steps.into_tuple::<(String, i64, i64)>().all(readers).await? {
            let activity = by_replica.entry(replica).or_default();
            activity.step = Some(step);
            activity.step_time = Timestamp::from_millisecond(millis).ok();
        }
        by_replica.iter_mut().for_each(|(replica, activity)| activity.replica.clone_from(replica));
        Ok(by_replica)
    }

    /// Fills in when each of the replicas of the attempt `id` was last active.
    pub(in crate::store) async fn fill_in_activity(&self, id: AttemptId, attempt: &mut Attempt) -> Result<()> {
        let by_replica = self.replica_activity(id).await?;
        for replica in &mut attempt.replicas {
            let Some(activity) = by_replica.get(&replica.name) else { continue };
            replica.last_output_time = activity.output_time.map(time::to_proto);
            replica.last_step_time = activity.step_time.map(time::to_proto);
            replica.last_step = activity.step;
        }
        Ok(())
    }
}

impl SystemStore {
    /// Returns the activity of the attempt's replicas that have been active, sorted by their names.
    pub async fn replica_activity(&self, id: AttemptId) -> Result<Vec<ReplicaActivity>> {
        Ok(self.store.replica_activity(id).await?.into_values().collect())
    }

    pub async fn checkpoint_progress(&self, AttemptId { task, number }: AttemptId) -> Result<CheckpointProgress> {
        let readers = self.store.inner.logs.readers();
        let mut checkpoints = load_checkpoints(readers, task).await?;
        checkpoints.retain(|checkpoint| checkpoint.reported && checkpoint.attempt == number);
        if checkpoints.is_empty() {
            return Ok(CheckpointProgress::default());
        }

        // The row with an empty replica name holds the step that the attempt resumed from.
        let resume_row = replica_progress::Entity::find_by_id((task.0, number, String::new())).one(readers).await?;
        let resume_step = resume_row.map(|row| row.step);
        Ok(CheckpointProgress {
            last_time: checkpoints.iter().filter_map(|checkpoint| time::from_proto(checkpoint.time)).max(),
            has_later_step: checkpoints.iter().any(|checkpoint| checkpoint.step > resume_step),
        })
    }
}
