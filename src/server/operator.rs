//! What whoever has the database can do: give the first admin a token, make another when all are lost, and back it up.

use std::{fs, path::Path, time::Duration};

use tokio::time::timeout;

use super::{Config, config::SQLITE_FILE, data_dir};
use crate::{
    auth,
    domain::{
        Error, Result, TOKEN_FILE, access::Caller, audit::Deed, edit::ADMIN, high_water_mark::HighWaterMark,
        token::short_id,
    },
    launcher::Launcher,
    private_file,
    proto::Level,
    store::{Database, Store, TRUST},
};

const MARK_TIMEOUT: Duration = Duration::from_secs(3);

async fn enthrone(store: &Store, action: &str, user: &str, token: &str, note: &'static str) -> Result<()> {
    let (user, id) = (user.to_owned(), auth::token_id(token));
    let deed = Deed::of_operator(action, format!("token {} of cluster admin {user}", short_id(&id)));
    store.system().edit(Some(deed), move |edit| edit.enthrone(&user, id, note)).await
}

/// The token in its file, which a new database learns. A start brings back no token that was revoked, and no
/// right that `admin` has lost.
pub async fn first_token(config: &Config, store: &Store) -> Result<Option<String>> {
    let (file, folder) = (config.token_file()?, config.data_dir()?);
    let (saved, directory) = (data_dir::read_token(&file)?, store.directory().await?);
    if saved.is_none() && config.admin_token_file.is_some() {
        let problem = format!("there is no {}; put a token there, or leave the key out to get one", file.display());
        return Err(Error::invalid("admin_token_file", problem));
    }
    let is_admin = Caller::named(directory.clone(), ADMIN).is_ok_and(|admin| admin.level("") == Level::Admin);
    if directory.revision() > 0 && (saved.is_some() || !is_admin) {
        return Ok(saved);
    }
    let token = saved.clone().map_or_else(auth::new_token, Ok)?;
    enthrone(store, "Start", ADMIN, &token, TOKEN_FILE).await?;
    if saved.is_none() {
        data_dir::write(&folder, TOKEN_FILE, &token)?;
    }
    Ok(Some(token))
}

/// Takes the first steps after a restore, if there was one. `previous_mark` is the highest mark that this process has
/// read from the database.
pub async fn check_for_restore(
    config: &Config,
    store: &Store,
    launcher: &dyn Launcher,
    previous_mark: HighWaterMark,
) -> Result<()> {
    // If Kubernetes does not answer now, the control loops ask again before they act.
    let saved = timeout(MARK_TIMEOUT, launcher.load_high_water_mark()).await.ok().and_then(Result::ok);
    let admin_token = data_dir::read_token(&config.token_file()?)?;
    if store
        .system()
        .handle_restore(previous_mark.max(saved.unwrap_or_default()), admin_token.as_deref().map(auth::token_id))
        .await?
    {
        tracing::warn!("the database was restored, so only the admin's token is accepted; run `yard doctor`");
    }
    Ok(())
}

fn existing_database(config: &Config) -> Result<Database> {
    match config.database()? {
        Database::Sqlite(file) if !file.exists() => {
            Err(Error::NotFound(format!("there is no {}; give the server's --data-dir or --config", file.display())))
        }
        database => Ok(database),
    }
}

/// `yard mint-admin-token`. A server that runs meanwhile accepts the token by the time this returns.
pub async fn mint(config: &Config, user: &str) -> Result<String> {
    let (store, token) =
        (Store::open(&existing_database(config)?, config.tasks.retry_rules()).await?, auth::new_token()?);
    enthrone(&store, "MintAdminToken", user, &token, "minted").await?;
    tokio::time::sleep(TRUST).await;
    Ok(token)
}

/// `yard backup`. It makes `to` a data folder, which appears whole or not at all.
pub async fn back_up(config: &Config, to: &Path) -> Result<()> {
    let (database, failed) = (existing_database(config)?, data_dir::failed(to));
    if to.exists() && !fs::read_dir(to).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(Error::AlreadyExists(format!("{} is there already; name a new or empty folder", to.display())));
    }
    let whole = std::path::absolute(to).map_err(&failed)?;
    let parent = whole.parent().unwrap_or(&whole);
    private_file::make_folder(parent).map_err(&failed)?;
    let scratch = tempfile::Builder::new().prefix(".yard-backup-").tempdir_in(parent).map_err(&failed)?;
    let copy = scratch.path().join("data");
    data_dir::create(&copy)?;
    database.back_up(&copy.join(SQLITE_FILE)).await?;
    if let Some(token) = data_dir::read_token(&config.token_file()?)? {
        data_dir::write(&copy, TOKEN_FILE, &token)?;
    }
    let synced = |folder: &Path| fs::File::open(folder)?.sync_all();
    synced(&copy).and_then(|()| fs::rename(&copy, &whole)).and_then(|()| synced(parent)).map_err(&failed)
}
