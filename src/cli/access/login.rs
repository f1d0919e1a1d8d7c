//! Implements `yard login`, `yard logout` and `yard whoami`.

use std::{fs, io::IsTerminal, process::ExitCode, time::Duration};

use super::provider_login;
use crate::{
    cli::{
        ApiClient, CliError, ConnectionSettings, GlobalFlags, Result,
        client::{
            is_same_server,
            saved_login::{load_saved_login, login_file_path, save_login},
            tls::ClientTlsFiles,
            trimmed_non_empty,
        },
        input::secret_input::read_secret_input,
        output::{
            browser::has_browser,
            print,
            print::{FULL_TIME_FORMAT, format_local_time},
        },
        ssh::delete_saved_ssh_token,
    },
    proto::{RevokeTokenRequest, WhoAmIRequest},
};

/// How long `yard logout` waits for the server to end the session.
const SIGN_OUT_TIMEOUT: Duration = Duration::from_secs(5);

/// The arguments of `yard login`.
#[derive(clap::Args)]
pub struct LoginArgs {
    /// The server's address, as HOST:PORT or a URL [default: the server that other commands would use]
    #[arg(value_name = "ADDRESS")]
    server: Option<String>,
    /// Your token. Other users of this machine can see a command line, so prefer YARD_TOKEN or standard input. With
    /// `-`, a prompt asks for the token [default: sign in with the server's identity provider, or else ask for a token]
    #[arg(long, conflicts_with_all = ["provider", "device", "browser"])]
    token: Option<String>,
    /// The identity provider to sign in with [default: the server's first]
    #[arg(long, value_name = "NAME")]
    provider: Option<String>,
    /// Sign in on another device, with a code. This is the default on a machine with no browser
    #[arg(long, conflicts_with = "browser")]
    device: bool,
    /// Sign in with a browser even if `yard` cannot open one, such as over `ssh -L`
    #[arg(long)]
    browser: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl LoginArgs {
    /// Gets the token from the user, or by signing in at the server's identity provider. Returns `None` if a client
    /// certificate identifies the user.
    async fn obtain_token(&self, server: &ConnectionSettings, env_token: Option<String>) -> Result<Option<String>> {
        let read_token = || Ok::<_, CliError>(trimmed_non_empty(Some(read_secret_input("Token")?)));
        let missing_token = || {
            CliError::Message("there is no token on standard input; an admin makes one with `yard token create`".into())
        };
        if self.token.as_deref() == Some("-") {
            return read_token()?.ok_or_else(missing_token).map(Some);
        }

        let wants_provider = self.provider.is_some() || self.device || self.browser;
        let has_terminal = std::io::stdin().is_terminal();
        if !wants_provider {
            let given_token = trimmed_non_empty(self.token.clone()).or(env_token);
            if given_token.is_some() || server.tls.has_certificate() {
                return Ok(given_token);
            }
            if !has_terminal && let Some(piped_token) = read_token()? {
                return Ok(Some(piped_token));
            }
        }

        let client = ApiClient::new(server)?;
        match provider_login::find_provider(&client, self.provider.as_deref()).await? {
            Some(provider) => {
                let uses_device_flow = self.device || !(self.browser || has_browser());
                provider_login::sign_in(&client, &provider, uses_device_flow).await.map(Some)
            }
            None if wants_provider => {
                Err(CliError::Message("this server has no identity provider to sign in with; give a token".into()))
            }
            None => read_token()?.ok_or_else(missing_token).map(Some),
        }
    }

    /// Checks the credentials with the server and saves them. `default_connection` returns the settings that other
    /// commands would use.
    pub async fn execute(&self, default_connection: impl FnOnce() -> Result<ConnectionSettings>) -> Result<ExitCode> {
        let address = match trimmed_non_empty(self.server.clone()) {
            Some(address) => address,
            None => default_connection()?.address,
        };
        let env_token = trimmed_non_empty(std::env::var("YARD_TOKEN").ok());
        let mut login =
            ConnectionSettings { address, tls: ClientTlsFiles::from_env(), ..ConnectionSettings::default() };
        login.token = self.obtain_token(&login, env_token.clone()).await?;
        let client = ApiClient::new(&login)?;
        let reply = client.check_reply(client.identity().who_am_i(WhoAmIRequest {}).await)?;
        let file = save_login(&login).map_err(|error| CliError::Message(format!("cannot save the login: {error}")))?;
        delete_saved_ssh_token(&login.address)?;

        let env_names_another_server = trimmed_non_empty(std::env::var("YARD_ADDRESS").ok())
            .is_some_and(|address| !is_same_server(&address, &login.address));
        if env_names_another_server || (env_token.is_some() && env_token != login.token) {
            print::stderr_line("YARD_ADDRESS and YARD_TOKEN override the saved login for as long as they are set.");
        }
        self.global_flags.print_reply(&reply, |reply| {
            let user = reply.user.as_ref().map_or("", |user| &user.name);
            print::sanitize_for_terminal(&format!(
                "Logged in to {} as {user}; saved in {}.",
                login.address,
                file.display()
            ))
        })
    }
}

/// Revokes the saved token if it is a session. A token that the user gave may be in use elsewhere, so it is left alone.
async fn end_session(login: &ConnectionSettings) -> Result<()> {
    let client = ApiClient::new(login)?;
    let caller = match client.identity().who_am_i(WhoAmIRequest {}).await {
        Err(status) if status.code() == tonic::Code::Unauthenticated => return Ok(()),
        reply => client.check_reply(reply)?,
    };
    if let Some(session) = caller.token.filter(|token| token.session.is_some()) {
        client.check_reply(client.identity().revoke_token(RevokeTokenRequest { id: session.id }).await)?;
    }
    Ok(())
}

/// Ends the saved login's session. Then removes the saved login, and the token that was saved for SSH to its server.
pub async fn logout() -> Result<ExitCode> {
    // A damaged login file gives no address whose SSH token could be deleted, but the file itself is still removed.
    if let Ok(Some(login)) = load_saved_login() {
        if let Ok(Ok(())) = tokio::time::timeout(SIGN_OUT_TIMEOUT, end_session(&login)).await {
            print::stderr_line(print::sanitize_for_terminal(&format!("Logged out of {}.", login.address)));
        } else {
            print::stderr_line("The server could not be told. A session lasts until it expires or is revoked.");
        }
        delete_saved_ssh_token(&login.address)?;
    }
    match login_file_path().filter(|file| file.exists()) {
        Some(file) => {
            fs::remove_file(&file).map_err(|error| CliError::Message(format!("{}: {error}", file.display())))?
        }
        None => print::stderr_line("No login was saved."),
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints which user the server takes the caller to be, with that user's groups and access entries.
pub async fn whoami(client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
    let reply = client.check_reply(client.identity().who_am_i(WhoAmIRequest {}).await)?;
    global_flags.print_reply(&reply, |reply| {
        let user = reply.user.clone().unwrap_or_default();
        let fields = [
            ("User", user.name),
            ("Server", client.address().to_owned()),
            ("Home", user.home),
            ("Uid", print::display_or_blank(user.uid)),
            ("Gid", print::display_or_blank(user.gid)),
            ("Groups", reply.groups.join(", ")),
            ("Expires", format_local_time(reply.expire_time, FULL_TIME_FORMAT)),
        ];
        let no_access = reply.aces.is_empty().then(|| "none; ask an admin".to_owned());
        let access = reply.aces.iter().map(|ace| ace.describe()).chain(no_access);
        print::format_fields(fields.into_iter().chain(access.map(|description| ("Access", description))))
    })
}
