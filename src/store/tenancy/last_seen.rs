//! Stores when each user last made a call. The times are kept apart from the directory, where every write would make
//! all servers check their open streams again.

use sea_orm::{ColumnTrait, EntityTrait, IntoActiveModel, QueryFilter, sea_query::OnConflict};

use crate::{
    clock,
    domain::{Result, base::time},
    proto::User,
    store::{Store, db::entities::last_seen},
};

impl Store {
    pub async fn record_user_seen(&self, user_name: String) -> Result<()> {
        let row = last_seen::Model { user_name, time: clock::now().as_millisecond() };
        let replace_time =
            OnConflict::column(last_seen::Column::UserName).update_column(last_seen::Column::Time).to_owned();
        let insert = last_seen::Entity::insert(row.into_active_model()).on_conflict(replace_time);
        insert.exec_without_returning(self.inner.logs.writer()).await?;
        Ok(())
    }

    /// Sets the `last_seen_time` of each of `users` who has made a call.
    pub async fn fill_in_last_seen(&self, users: &mut [User]) -> Result<()> {
        let names = users.iter().map(|user| user.name.as_str());
        let query = last_seen::Entity::find().filter(last_seen::Column::UserName.is_in(names));
        let rows = query.all(self.inner.logs.readers()).await?;
        let times = std::collections::HashMap::<_, _>::from_iter(rows.into_iter().map(|row| (row.user_name, row.time)));
        for user in users {
            let time = times.get(&user.name).and_then(|millis| jiff::Timestamp::from_millisecond(*millis).ok());
            user.last_seen_time = time.map(time::to_proto);
        }
        Ok(())
    }
}
