//! What lets a browser in to one endpoint: first a link, then the cookie that the link is traded for.

use jiff::Timestamp;
use sea_orm::{ColumnTrait, EntityTrait, IntoActiveModel, QueryFilter, Select, Set};

use super::{Store, entities::pass};
use crate::domain::{
    Result,
    access::{Caller, Permit, Visit},
    id::TaskId,
};

/// Only the hash of a link's or a cookie's secret is stored.
pub struct Pass<'a> {
    pub hash: String,
    pub task: TaskId,
    pub endpoint: &'a str,
}

/// Whom a pass stands for. It is worth no more than their token.
pub struct Holder {
    pub user: String,
    pub token_id: String,
}

impl Pass<'_> {
    fn find(&self, is_link: bool) -> Select<pass::Entity> {
        pass::Entity::find_by_id(&self.hash)
            .filter(pass::Column::TaskId.eq(self.task.0))
            .filter(pass::Column::Endpoint.eq(self.endpoint))
            .filter(pass::Column::IsLink.eq(is_link))
            .filter(pass::Column::ExpireTime.gt(Timestamp::now().as_millisecond()))
    }
}

impl Store {
    /// Also forgets the passes that have expired.
    pub async fn add_link(
        &self,
        caller: &Caller,
        permit: &Permit<Visit>,
        endpoint: &str,
        hash: String,
        until: Timestamp,
    ) -> Result<()> {
        let expired = pass::Column::ExpireTime.lte(Timestamp::now().as_millisecond());
        pass::Entity::delete_many().filter(expired).exec(self.0.writer.connection()).await?;
        let row = pass::Model {
            hash,
            task_id: permit.subject().0.0,
            endpoint: endpoint.to_owned(),
            user_name: caller.user().to_owned(),
            token_id: caller.token_id().to_owned(),
            is_link: true,
            expire_time: until.as_millisecond(),
        };
        pass::Entity::insert(row.into_active_model()).exec_without_returning(self.0.writer.connection()).await?;
        Ok(())
    }

    /// Turns a link into the cookie with that hash. Of several who try, one is told `true`.
    pub async fn trade_link(&self, link: &Pass<'_>, cookie: String, until: Timestamp) -> Result<bool> {
        // A stranger's guess costs no write.
        if link.find(true).one(&self.0.readers).await?.is_none() {
            return Ok(false);
        }
        let (hash, is_link, expire_time) = (Set(cookie), Set(false), Set(until.as_millisecond()));
        let traded =
            pass::Entity::update_many().set(pass::ActiveModel { hash, is_link, expire_time, ..Default::default() });
        Ok(traded.filter(pass::Column::Hash.eq(&link.hash)).exec(self.0.writer.connection()).await?.rows_affected == 1)
    }

    pub async fn cookie_holder(&self, cookie: &Pass<'_>) -> Result<Option<Holder>> {
        let row = cookie.find(false).one(&self.0.readers).await?;
        Ok(row.map(|row| Holder { user: row.user_name, token_id: row.token_id }))
    }
}
