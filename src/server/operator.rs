//! What whoever has the database can do: give the first admin a token, make another when all are lost, and back it up.

use std::{fs, path::Path, time::Duration};

use tokio::time::timeout;

use super::{ServerSettings, config::SQLITE_FILE, data_dir};
use crate::{
    auth,
    domain::{
        ADMIN_TOKEN_FILE, Error, Result,
        base::high_water_mark::HighWaterMark,
        tenancy::{access::Caller, audit::AuditEntry, edit::ADMIN_USER, token::short_token_id},
    },
    launcher::Launcher,
    private_file,
    proto::Level,
    store::{DIRECTORY_MAX_AGE, Database, Store},
};

const HIGH_WATER_MARK_LOAD_TIMEOUT: Duration = Duration::from_secs(3);

async fn grant_admin_with_token(
    store: &Store,
    action: &str,
    user: &str,
    token: &str,
    note: &'static str,
) -> Result<()> {
    let (user, id) = (user.to_owned(), auth::token_id(token));
    let deed = AuditEntry::for_operator(action, format!("token {} of cluster admin {user}", short_token_id(&id)));
    store.system().edit_directory(Some(deed), move |edit| edit.bootstrap_admin(&user, id, note)).await
}

/// The token in its file, which a new database learns. A start brings back no token that was revoked, and no
/// right that `admin` has lost.
pub async fn bootstrap_admin_token(config: &ServerSettings, store: &Store) -> Result<Option<String>> {
    let (file, folder) = (config.admin_token_path()?, config.data_dir()?);
    let (saved, directory) = (data_dir::read_admin_token(&file)?, store.directory().await?);
    if saved.is_none() && config.admin_token_file.is_some() {
        let problem = format!("there is no {}; put a token there, or leave the key out to get one", file.display());
        return Err(Error::invalid("admin_token_file", problem));
    }
    let is_admin =
        Caller::from_user_name(directory.clone(), ADMIN_USER).is_ok_and(|admin| admin.level_on("") == Level::Admin);
    if directory.revision() > 0 && (saved.is_some() || !is_admin) {
        return Ok(saved);
    }
    let token = saved.clone().map_or_else(auth::new_token, Ok)?;
    grant_admin_with_token(store, "Start", ADMIN_USER, &token, ADMIN_TOKEN_FILE).await?;
    if saved.is_none() {
        data_dir::write_private_line(&folder, ADMIN_TOKEN_FILE, &token)?;
    }
    Ok(Some(token))
}

/// Takes the first steps after a restore, if there was one. `previous_mark` is the highest mark that this process has
/// read from the database.
pub async fn check_for_restore(
    config: &ServerSettings,
    store: &Store,
    launcher: &dyn Launcher,
    previous_mark: HighWaterMark,
) -> Result<()> {
    // If Kubernetes does not answer now, the control loops ask again before they act.
    let saved = timeout(HIGH_WATER_MARK_LOAD_TIMEOUT, launcher.load_high_water_mark()).await.ok().and_then(Result::ok);
    let admin_token = data_dir::read_admin_token(&config.admin_token_path()?)?;
    if store
        .system()
        .handle_restore(previous_mark.max(saved.unwrap_or_default()), admin_token.as_deref().map(auth::token_id))
        .await?
    {
        tracing::warn!("the database was restored, so only the admin's token is accepted; run `yard doctor`");
    }
    Ok(())
}

fn existing_database(config: &ServerSettings) -> Result<Database> {
    match config.database()? {
        Database::Sqlite(file) if !file.exists() => {
            Err(Error::NotFound(format!("there is no {}; give the server's --data-dir or --config", file.display())))
        }
        database => Ok(database),
    }
}

/// `yard mint-admin-token`. A server that runs meanwhile accepts the token by the time this returns.
pub async fn mint_admin_token(config: &ServerSettings, user: &str) -> Result<String> {
    let (store, token) =
        (Store::open(&existing_database(config)?, config.tasks.retry_rules()).await?, auth::new_token()?);
    grant_admin_with_token(&store, "MintAdminToken", user, &token, "minted").await?;
    tokio::time::sleep(DIRECTORY_MAX_AGE).await;
    Ok(token)
}

/// `yard backup`. It makes `to` a data folder, which appears whole or not at all.
pub async fn back_up_database(config: &ServerSettings, to: &Path) -> Result<()> {
    let (database, failed) = (existing_database(config)?, data_dir::file_error(to));
    if to.exists() && !fs::read_dir(to).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(Error::AlreadyExists(format!("{} is there already; name a new or empty folder", to.display())));
    }
    let whole = std::path::absolute(to).map_err(&failed)?;
    let parent = whole.parent().unwrap_or(&whole);
    private_file::make_folder(parent).map_err(&failed)?;
    let scratch = tempfile::Builder::new().prefix(".yard-backup-").tempdir_in(parent).map_err(&failed)?;
    let copy = scratch.path().join("data");
    data_dir::create_private_folder(&copy)?;
    database.back_up(&copy.join(SQLITE_FILE)).await?;
    if let Some(token) = data_dir::read_admin_token(&config.admin_token_path()?)? {
        data_dir::write_private_line(&copy, ADMIN_TOKEN_FILE, &token)?;
    }
    let synced = |folder: &Path| fs::File::open(folder)?.sync_all();
    synced(&copy).and_then(|()| fs::rename(&copy, &whole)).and_then(|()| synced(parent)).map_err(&failed)
}
