//! Implements what an operator with access to the database can do: give the first admin a token, mint a new token when
//! all are lost, back the database up, copy it to PostgreSQL, and start again after a restore.
//!
//! The directory is the part of the store that holds users, tokens, virtual clusters and access rights.

use std::{fs, io::Write, path::Path, time::Duration};

use tokio::time::timeout;

use super::{ServerSettings, config::SQLITE_FILE, data_dir};
use crate::{
    auth,
    domain::{
        ADMIN_TOKEN_FILE, Error, Result,
        base::{error::AtField, high_water_mark::HighWaterMark},
        tenancy::{access::Caller, audit::AuditEntry, edit::ADMIN_USER, token::short_token_id},
    },
    launcher::Launcher,
    private_file,
    proto::Level,
    store::{CopyOutcome, DIRECTORY_MAX_AGE, Database, Store},
};

/// How long the server's start waits for the launcher to load its copy of the high-water mark.
const HIGH_WATER_MARK_LOAD_TIMEOUT: Duration = Duration::from_secs(3);

/// Makes `user` a cluster admin who can log in with `token`, and records `action` in the audit log.
async fn grant_admin_with_token(
    store: &Store,
    action: &str,
    user: &str,
    token: &str,
    note: &'static str,
) -> Result<()> {
    let user = user.to_owned();
    let id = auth::token_id(token);
    let audit_entry =
        AuditEntry::for_operator(action, format!("token {} of cluster admin {user}", short_token_id(&id)));
    store.system().edit_directory(Some(audit_entry), move |editor| editor.bootstrap_admin(&user, id, note)).await
}

/// Returns the token in the admin's token file, and registers that token if the database is new. If the file is
/// missing, a new token is created, provided that the database is new or the user `admin` is still a cluster admin.
///
/// Starting the server never brings back a token that was revoked, or a right that `admin` has lost.
pub async fn bootstrap_admin_token(config: &ServerSettings, store: &Store) -> Result<Option<String>> {
    let token_file = config.admin_token_path()?;
    let folder = config.data_dir()?;
    let saved_token = data_dir::read_admin_token(&token_file)?;
    let directory = store.directory().await?;
    if saved_token.is_none() && config.admin_token_file.is_some() {
        let problem = format!(
            "there is no {}; put a token there, or leave this setting out to have a token created",
            token_file.display()
        );
        return Err(Error::invalid("admin_token_file", problem));
    }

    let is_admin =
        Caller::from_user_name(directory.clone(), ADMIN_USER).is_ok_and(|admin| admin.level_on("") == Level::Admin);
    let is_new_database = directory.revision() == 0;
    if !is_new_database && (saved_token.is_some() || !is_admin) {
        return Ok(saved_token);
    }

    let token = saved_token.clone().map_or_else(auth::new_token, Ok)?;
    grant_admin_with_token(store, "Start", ADMIN_USER, &token, ADMIN_TOKEN_FILE).await?;
    if saved_token.is_none() {
        data_dir::write_private_line(&folder, ADMIN_TOKEN_FILE, &token)?;
    }
    Ok(Some(token))
}

/// Detects whether the database was restored from a backup. If it was, every token but the admin's is suspended, and
/// all browser sessions end.
///
/// A high-water mark records how far the database has advanced, so a database that is behind an earlier mark was
/// restored. The launcher keeps one such mark, and `previous_mark` is the highest that this process has read.
pub async fn check_for_restore(
    config: &ServerSettings,
    store: &Store,
    launcher: &dyn Launcher,
    previous_mark: HighWaterMark,
) -> Result<()> {
    // If the launcher cannot load its mark from Kubernetes now, the control loops try again before they act.
    let saved_mark =
        timeout(HIGH_WATER_MARK_LOAD_TIMEOUT, launcher.load_high_water_mark()).await.ok().and_then(Result::ok);
    let admin_token = data_dir::read_admin_token(&config.admin_token_path()?)?;
    let highest_mark = previous_mark.max(saved_mark.unwrap_or_default());
    if store.system().handle_restore(highest_mark, admin_token.as_deref().map(auth::token_id)).await? {
        tracing::warn!("the database was restored, so only the admin's token is accepted; run `yard doctor`");
    }
    Ok(())
}

/// Returns the configured database, but refuses a missing SQLite file, which opening would create.
fn existing_database(config: &ServerSettings) -> Result<Database> {
    match config.database()? {
        Database::Sqlite(file) if !file.exists() => {
            Err(Error::NotFound(format!("there is no {}; give the server's --data-dir or --config", file.display())))
        }
        database => Ok(database),
    }
}

/// Implements `yard mint-admin-token`. It waits until the running servers' caches of the directory have expired, so
/// that those servers accept the token by the time it returns.
pub async fn mint_admin_token(config: &ServerSettings, user: &str) -> Result<String> {
    let store = Store::open(&existing_database(config)?, config.tasks.retry_policy()).await?;
    let token = auth::new_token()?;
    grant_admin_with_token(&store, "MintAdminToken", user, &token, "minted").await?;
    tokio::time::sleep(DIRECTORY_MAX_AGE).await;
    Ok(token)
}

/// Implements `yard database copy`, and returns what to tell the operator. Each copied table is reported on stderr.
pub async fn copy_database(config: &ServerSettings, target_url: &str) -> Result<&'static str> {
    let target = Database::from_url(target_url.trim()).at_field("--to")?;
    let report_table = |table: &str, rows| {
        let _ = writeln!(std::io::stderr(), "Copied and verified the table {table}. Rows: {rows}.");
    };
    let outcome = existing_database(config)?.copy_to_postgres(&target, report_table).await;
    match outcome {
        Ok(CopyOutcome::Copied) => Ok("The copy is complete. Start the server with the new URL as its database_url."),
        Ok(CopyOutcome::AlreadyInUse) => Ok("The installation was copied earlier, and has run on PostgreSQL since."),
        Err(Error::Invalid { problem, .. }) => Err(Error::invalid("--to", problem)),
        Err(error) => Err(error),
    }
}

/// Implements `yard backup`. It creates `destination` as a data folder that a server can start from. The folder appears
/// complete or not at all.
pub async fn back_up_database(config: &ServerSettings, destination: &Path) -> Result<()> {
    let database = existing_database(config)?;
    let io_error = data_dir::file_error(destination);
    if destination.exists() && !fs::read_dir(destination).is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(Error::AlreadyExists(format!(
            "{} is there already; name a new or empty folder",
            destination.display()
        )));
    }

    let absolute_destination = std::path::absolute(destination).map_err(&io_error)?;
    let parent = absolute_destination.parent().unwrap_or(&absolute_destination);
    private_file::make_folder(parent).map_err(&io_error)?;
    let scratch = tempfile::Builder::new().prefix(".yard-backup-").tempdir_in(parent).map_err(&io_error)?;
    let copy = scratch.path().join("data");
    data_dir::create_private_folder(&copy)?;
    database.back_up(&copy.join(SQLITE_FILE)).await?;
    if let Some(token) = data_dir::read_admin_token(&config.admin_token_path()?)? {
        data_dir::write_private_line(&copy, ADMIN_TOKEN_FILE, &token)?;
    }

    let sync_folder = |folder: &Path| fs::File::open(folder)?.sync_all();
    sync_folder(&copy)
        .and_then(|()| fs::rename(&copy, &absolute_destination))
        .and_then(|()| sync_folder(parent))
        .map_err(&io_error)
}
