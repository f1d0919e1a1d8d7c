//! Users and the hashes of their tokens.

use sea_orm::{EntityTrait, IntoActiveModel, sea_query::OnConflict};

use super::{
    Store, System,
    connect::begin,
    entities::{token, user},
};
use crate::domain::{Result, access::Caller};

impl Store {
    pub async fn token_holder(&self, hash: &[u8]) -> Result<Option<Caller>> {
        let Some(token) = token::Entity::find_by_id(hash.to_vec()).one(&self.0.readers).await? else { return Ok(None) };
        let user = user::Entity::find_by_id(token.user_name).one(&self.0.readers).await?;
        Ok(user.map(|user| Caller { user: user.name, is_admin: user.is_admin }))
    }
}

impl System {
    /// Creates the user and the token, unless they exist.
    pub async fn add_token(&self, holder: &Caller, hash: &[u8]) -> Result<()> {
        let user = user::Model { name: holder.user.clone(), is_admin: holder.is_admin }.into_active_model();
        let token = token::Model { hash: hash.to_vec(), user_name: holder.user.clone() }.into_active_model();
        let transaction = begin(self.0.0.writer.connection()).await?;
        let keep = OnConflict::column(user::Column::Name).do_nothing().to_owned();
        user::Entity::insert(user).on_conflict(keep).exec_without_returning(&transaction).await?;
        let keep = OnConflict::column(token::Column::Hash).do_nothing().to_owned();
        token::Entity::insert(token).on_conflict(keep).exec_without_returning(&transaction).await?;
        Ok(transaction.commit().await?)
    }
}
