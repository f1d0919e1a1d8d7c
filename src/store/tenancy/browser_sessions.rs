//! What lets a browser in to one endpoint: first a link, then the cookie that the link is traded for.

use jiff::Timestamp;
use sea_orm::{ColumnTrait, EntityTrait, IntoActiveModel, QueryFilter, Select, Set};

use crate::{
    domain::{
        Result,
        base::id::TaskId,
        tenancy::access::{Caller, EndpointAccess, Permit},
    },
    store::{Store, db::entities::browser_session},
};

/// Only the hash of a link's or a cookie's secret is stored.
pub struct BrowserSessionKey<'a> {
    pub secret_hash: String,
    pub task: TaskId,
    pub endpoint: &'a str,
}

/// Whom a pass stands for. It is worth no more than their token.
pub struct BrowserSessionOwner {
    pub user: String,
    pub token_id: String,
}

impl BrowserSessionKey<'_> {
    fn unexpired_session_query(&self, is_link: bool) -> Select<browser_session::Entity> {
        browser_session::Entity::find_by_id(&self.secret_hash)
            .filter(browser_session::Column::TaskId.eq(self.task.0))
            .filter(browser_session::Column::Endpoint.eq(self.endpoint))
            .filter(browser_session::Column::IsLink.eq(is_link))
            .filter(browser_session::Column::ExpireTime.gt(Timestamp::now().as_millisecond()))
    }
}

impl Store {
    /// Also forgets the passes that have expired.
    pub async fn add_browser_link(
        &self,
        caller: &Caller,
        permit: &Permit<EndpointAccess>,
        endpoint: &str,
        hash: String,
        until: Timestamp,
    ) -> Result<()> {
        let expired = browser_session::Column::ExpireTime.lte(Timestamp::now().as_millisecond());
        browser_session::Entity::delete_many().filter(expired).exec(self.0.writer.pool()).await?;
        let row = browser_session::Model {
            hash,
            task_id: permit.subject().0.0,
            endpoint: endpoint.to_owned(),
            user_name: caller.user().to_owned(),
            token_id: caller.token_id().to_owned(),
            is_link: true,
            expire_time: until.as_millisecond(),
        };
        browser_session::Entity::insert(row.into_active_model()).exec_without_returning(self.0.writer.pool()).await?;
        Ok(())
    }

    /// Turns a link into the cookie with that hash. Of several who try, one is told `true`.
    pub async fn exchange_link_for_cookie(
        &self,
        link: &BrowserSessionKey<'_>,
        cookie: String,
        until: Timestamp,
    ) -> Result<bool> {
        // A stranger's guess costs no write.
        if link.unexpired_session_query(true).one(&self.0.readers).await?.is_none() {
            return Ok(false);
        }
        let (hash, is_link, expire_time) = (Set(cookie), Set(false), Set(until.as_millisecond()));
        let traded = browser_session::Entity::update_many().set(browser_session::ActiveModel {
            hash,
            is_link,
            expire_time,
            ..Default::default()
        });
        Ok(traded
            .filter(browser_session::Column::Hash.eq(&link.secret_hash))
            .exec(self.0.writer.pool())
            .await?
            .rows_affected
            == 1)
    }

    pub async fn browser_session_owner(&self, cookie: &BrowserSessionKey<'_>) -> Result<Option<BrowserSessionOwner>> {
        let row = cookie.unexpired_session_query(false).one(&self.0.readers).await?;
        Ok(row.map(|row| BrowserSessionOwner { user: row.user_name, token_id: row.token_id }))
    }
}
