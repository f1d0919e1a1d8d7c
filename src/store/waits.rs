//! Who waits for whom. A fate is noted in the commit that decides it, and told to the waiting job afterwards, so that
//! neither a crash nor a deletion loses it and a long chain is no long transaction.

use std::collections::{HashMap, HashSet};

use sea_orm::{ColumnTrait, Condition, EntityTrait, QueryFilter, QuerySelect, Set};
use uuid::Uuid;

use super::{
    System,
    batch::Write,
    entities::{
        sweep, task,
        wait::{self, Column},
    },
    feed::Signal,
    pool::Transaction,
};
use crate::{
    bell::Bell,
    domain::{Error, Result, dependency::Fate, id::TaskId},
    proto::TaskState,
};

/// What a waiting job is to be told.
#[derive(Debug, Clone, Copy)]
pub struct Told {
    pub waiter: TaskId,
    pub awaited: TaskId,
    pub fate: Fate,
}

/// For those who need its success, and for those who take any end.
async fn fates(transaction: &Transaction, id: Uuid, ended: &HashMap<TaskId, TaskState>) -> Result<[Option<Fate>; 2]> {
    if let Some(state) = ended.get(&TaskId(id)) {
        return Ok([Fate::of_job(*state); 2]);
    }
    if let Some(sweep) = sweep::Entity::find_by_id(id).one(transaction).await? {
        return Ok([false, true].map(|any_end| Fate::of_sweep(&sweep.message(), any_end)));
    }
    let state = task::Entity::find().select_only().column(task::Column::State).filter(task::Column::Id.eq(id));
    let state = state.into_tuple::<i32>().one(transaction).await?;
    Ok([state.map_or(Some(Fate::Deleted), |state| Fate::of_job(state.try_into().unwrap_or_default())); 2])
}

/// Notes the fates of those `suspects` that have one now. Returns whether anyone is to be told.
pub(super) async fn settle(
    transaction: &Transaction,
    suspects: HashSet<Uuid>,
    ended: &HashMap<TaskId, TaskState>,
) -> Result<bool> {
    let mut any = false;
    for suspects in Vec::from_iter(suspects).chunks(1000) {
        let open = wait::Entity::find().select_only().column(Column::Awaited).distinct().filter(Column::Fate.is_null());
        for id in open.filter(Column::Awaited.is_in(suspects.to_vec())).into_tuple::<Uuid>().all(transaction).await? {
            for (any_end, fate) in [false, true].into_iter().zip(fates(transaction, id, ended).await?) {
                let Some(fate) = fate else { continue };
                let update = wait::Entity::update_many()
                    .set(wait::ActiveModel { fate: Set(Some(fate as i32)), ..Default::default() });
                let update = update
                    .filter(Column::Awaited.eq(id))
                    .filter(Column::AnyEnd.eq(any_end))
                    .filter(Column::Fate.is_null());
                any |= update.exec(transaction).await?.rows_affected > 0;
            }
        }
    }
    Ok(any)
}

impl System {
    /// Rings after a fate is noted.
    pub fn listen_for_fates(&self) -> Bell<Signal> {
        self.0.0.feed.others.listen(Signal::Fate)
    }

    /// Some of what is still to be told.
    pub async fn untold(&self) -> Result<Vec<Told>> {
        let rows = wait::Entity::find().filter(Column::Fate.is_not_null()).limit(128).all(&self.0.0.readers).await?;
        let told = |row: wait::Model| Told {
            waiter: TaskId(row.waiter),
            awaited: TaskId(row.awaited),
            fate: Fate::from_number(row.fate.unwrap_or(0)),
        };
        Ok(rows.into_iter().map(told).collect())
    }

    /// Telling it twice does no harm.
    pub async fn tell(&self, all: &[Told]) -> Result<()> {
        for outcome in futures::future::join_all(all.iter().map(|told| self.write(Write::Tell(*told)))).await {
            if let Err(error) = outcome
                && !matches!(error, Error::NotFound(_))
            {
                return Err(error);
            }
        }
        let key = |told: &Told| {
            Condition::all().add(Column::Awaited.eq(told.awaited.0)).add(Column::Waiter.eq(told.waiter.0))
        };
        let keys = all.iter().map(key).fold(Condition::any(), Condition::add);
        Ok(wait::Entity::delete_many().filter(keys).exec(self.0.0.writer.connection()).await.map(drop)?)
    }
}
