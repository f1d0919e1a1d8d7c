//! Stores browser sessions, each of which gives a browser access to one endpoint of a task. A session starts as a link
//! that works once, and the link is exchanged for a cookie.

use jiff::Timestamp;
use sea_orm::{ColumnTrait, EntityTrait, IntoActiveModel, QueryFilter, Select, Set};

use crate::{
    clock,
    domain::{
        Result,
        base::id::TaskId,
        tenancy::access::{Caller, EndpointAccess, Permit},
    },
    store::{Store, db::entities::browser_session},
};

/// Identifies a link or a cookie for one endpoint. Only the hash of its secret is stored.
pub struct BrowserSessionKey<'a> {
    pub secret_hash: String,
    pub task: TaskId,
    pub endpoint: &'a str,
}

/// The user whom a browser session stands for. The session grants no more than the token that created it.
pub struct BrowserSessionOwner {
    pub user: String,
    pub token_id: String,
}

impl BrowserSessionKey<'_> {
    /// Builds the query for this key's session, if it has not expired. `is_link` chooses between a link and a cookie.
    fn unexpired_session_query(&self, is_link: bool) -> Select<browser_session::Entity> {
        browser_session::Entity::find_by_id(&self.secret_hash)
            .filter(browser_session::Column::TaskId.eq(self.task.0))
            .filter(browser_session::Column::Endpoint.eq(self.endpoint))
            .filter(browser_session::Column::IsLink.eq(is_link))
            .filter(browser_session::Column::ExpireTime.gt(clock::now().as_millisecond()))
    }
}

impl Store {
    /// Stores a new link for the caller, and deletes all browser sessions that have expired. `hash` is the hash of the
    /// link's secret.
    pub async fn add_browser_link(
        &self,
        caller: &Caller,
        permit: &Permit<EndpointAccess>,
        endpoint: &str,
        hash: String,
        expire_time: Timestamp,
    ) -> Result<()> {
        let expired = browser_session::Column::ExpireTime.lte(clock::now().as_millisecond());
        browser_session::Entity::delete_many().filter(expired).exec(self.inner.writer.pool()).await?;

        let task = permit.subject().0;
        let row = browser_session::Model {
            hash,
            task_id: task.0,
            endpoint: endpoint.to_owned(),
            user_name: caller.user().to_owned(),
            token_id: caller.token_id().to_owned(),
            is_link: true,
            expire_time: expire_time.as_millisecond(),
        };
        browser_session::Entity::insert(row.into_active_model())
            .exec_without_returning(self.inner.writer.pool())
            .await?;
        Ok(())
    }

    /// Turns a link into a cookie, and returns whether it did. If several callers try the same link, only one succeeds.
    pub async fn exchange_link_for_cookie(
        &self,
        link: &BrowserSessionKey<'_>,
        cookie_hash: String,
        expire_time: Timestamp,
    ) -> Result<bool> {
        // The link is looked up first, so that a wrong guess at a secret costs no write.
        if link.unexpired_session_query(true).one(&self.inner.readers).await?.is_none() {
            return Ok(false);
        }

        let cookie_row = browser_session::ActiveModel {
            hash: Set(cookie_hash),
            is_link: Set(false),
            expire_time: Set(expire_time.as_millisecond()),
            ..Default::default()
        };
        let exchange = browser_session::Entity::update_many()
            .set(cookie_row)
            .filter(browser_session::Column::Hash.eq(&link.secret_hash));
        Ok(exchange.exec(self.inner.writer.pool()).await?.rows_affected == 1)
    }

    /// Returns the owner of a cookie, or `None` if the cookie is unknown or has expired.
    pub async fn browser_session_owner(&self, cookie: &BrowserSessionKey<'_>) -> Result<Option<BrowserSessionOwner>> {
        let row = cookie.unexpired_session_query(false).one(&self.inner.readers).await?;
        Ok(row.map(|row| BrowserSessionOwner { user: row.user_name, token_id: row.token_id }))
    }
}
