//! What whoever has the database can do: give the first admin a token, and make another when all are lost.

use std::path::Path;

use super::{Config, data_dir};
use crate::{
    auth,
    domain::{Error, Result, TOKEN_FILE, access::Caller, audit::Deed, edit::ADMIN, token::short_id},
    proto::Level,
    store::{Database, Store},
};

async fn enthrone(store: &Store, action: &str, user: &str, token: &str, note: &'static str) -> Result<()> {
    let (user, id) = (user.to_owned(), auth::token_id(token));
    let deed = Deed::of_operator(action, format!("token {} of cluster admin {user}", short_id(&id)));
    store.system().edit(Some(deed), move |edit| edit.enthrone(&user, id, note)).await
}

/// The token in the data folder, which a new database learns. A start brings back no token that was revoked, and no
/// right that `admin` has lost.
pub async fn first_token(folder: &Path, store: &Store) -> Result<Option<String>> {
    let (saved, directory) = (data_dir::read_token(folder)?, store.directory().await?);
    let is_admin = Caller::named(directory.clone(), ADMIN).is_ok_and(|admin| admin.level("") == Level::Admin);
    if directory.revision() > 0 && (saved.is_some() || !is_admin) {
        return Ok(saved);
    }
    let token = saved.clone().map_or_else(auth::new_token, Ok)?;
    enthrone(store, "Start", ADMIN, &token, TOKEN_FILE).await?;
    if saved.is_none() {
        data_dir::write(folder, TOKEN_FILE, &token)?;
    }
    Ok(Some(token))
}

/// `yard mint-admin-token`. A server that runs meanwhile accepts the token by the time this returns.
pub async fn mint(config: &Config, user: &str) -> Result<String> {
    let database = config.database()?;
    if let Database::Sqlite(file) = &database
        && !file.exists()
    {
        return Err(Error::NotFound(format!(
            "there is no {}; give the server's --data-dir or --config",
            file.display()
        )));
    }
    // A claim that fails shows that a server runs. One that cannot be tried says why the database is out of reach.
    let served = database.try_claim().await?.is_none();
    let token = auth::new_token()?;
    enthrone(&Store::open(&database, config.tasks.retry_rules()).await?, "MintAdminToken", user, &token, "minted")
        .await?;
    if served {
        tokio::time::sleep(crate::store::TRUST).await;
    }
    Ok(token)
}
