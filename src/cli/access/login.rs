//! Implements `yard login`, `yard logout` and `yard whoami`.

use std::{fs, process::ExitCode};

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
            print,
            print::{FULL_TIME_FORMAT, format_local_time},
        },
        ssh::delete_saved_ssh_token,
    },
    proto::WhoAmIRequest,
};

/// The arguments of `yard login`.
#[derive(clap::Args)]
pub struct LoginArgs {
    /// The server's address, as HOST:PORT or a URL [default: the server that other commands would use]
    #[arg(value_name = "ADDRESS")]
    server: Option<String>,
    /// Your token. Other users of this machine can see a command line, so prefer the default [default: YARD_TOKEN, or
    /// else standard input or a prompt]
    #[arg(long)]
    token: Option<String>,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl LoginArgs {
    /// Checks the credentials with the server and saves them. `default_connection` returns the settings that other
    /// commands would use.
    pub async fn execute(&self, default_connection: impl FnOnce() -> Result<ConnectionSettings>) -> Result<ExitCode> {
        let address = match trimmed_non_empty(self.server.clone()) {
            Some(address) => address,
            None => default_connection()?.address,
        };
        let env_token = trimmed_non_empty(std::env::var("YARD_TOKEN").ok());
        let token = trimmed_non_empty(self.token.clone()).or(env_token.clone());
        let tls = ClientTlsFiles::from_env();
        let missing_token = || {
            CliError::Message("there is no token on standard input; an admin makes one with `yard token create`".into())
        };
        let token = match token {
            None if !tls.has_certificate() => {
                Some(trimmed_non_empty(Some(read_secret_input("Token")?)).ok_or_else(missing_token)?)
            }
            token => token,
        };

        let login = ConnectionSettings { address, token, tls };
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

/// Removes the saved login, and the token that was saved for SSH to the same server.
pub fn logout() -> Result<ExitCode> {
    // A damaged login file gives no address whose SSH token could be deleted, but the file itself is still removed.
    if let Ok(Some(login)) = load_saved_login() {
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
