//! Implements `yard login`, `yard logout` and `yard whoami`, and reads and writes the saved login.

use std::{
    fs,
    io::{self, IsTerminal, Read},
    path::PathBuf,
    process::ExitCode,
};

use crate::{
    cli::{
        ApiClient, CliError, ConnectionSettings, GlobalFlags, Result,
        client::{is_same_server, tls::ClientTlsFiles, trimmed_non_empty},
        output::{
            print,
            print::{FULL_TIME_FORMAT, format_local_time},
        },
        ssh::delete_saved_ssh_token,
    },
    private_file,
    proto::WhoAmIRequest,
    text_file,
};

/// The most bytes that are read from standard input, which is more than any token or secret has.
const MAX_INPUT_BYTES: u64 = 1 << 20;

fn login_file_path() -> Option<PathBuf> {
    Some(dirs::config_dir()?.join("marshalyard/login.json"))
}

/// Reads the login that `yard login` saved, if there is one.
pub fn load_saved_login() -> Result<Option<ConnectionSettings>> {
    let Some(file) = login_file_path().filter(|file| file.exists()) else { return Ok(None) };
    let login = fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    login.map_err(|error| CliError::Message(format!("{}: {error}; `yard logout` removes it", file.display())))
}

/// Saves a login in a file that only the user can read, and returns the file's path.
fn save_login(login: &ConnectionSettings) -> io::Result<PathBuf> {
    let file = login_file_path().ok_or_else(|| io::Error::other("there is no home folder"))?;
    private_file::write(&file, serde_json::to_string(login)? + "\n").map(|()| file)
}

/// Reads a secret from a prompt that does not echo. If standard input is not a terminal, reads all of it except the
/// last line end.
pub fn read_secret_input(prompt: &str) -> Result<String> {
    let read = || {
        if io::stdin().is_terminal() {
            let terminal = console::Term::stderr();
            terminal.write_str(&format!("{prompt}: "))?;
            return terminal.read_secure_line();
        }
        let text = text_file::decode(io::stdin().take(MAX_INPUT_BYTES))?;
        let line = text.strip_suffix('\n').map_or(text.as_str(), |line| line.strip_suffix('\r').unwrap_or(line));
        Ok(line.to_owned())
    };
    read().map_err(|error: io::Error| CliError::Message(format!("cannot read standard input: {error}")))
}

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
    pub common: GlobalFlags,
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
            print::stderr_line("YARD_ADDRESS and YARD_TOKEN come before a login, for as long as they are set.");
        }
        self.common.print_reply(&reply, |reply| {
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
    // A damaged login names no server, but its file is still removed.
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

/// Prints the user that the server authenticates the caller as, with their groups and access entries.
pub async fn whoami(client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
    let reply = client.check_reply(client.identity().who_am_i(WhoAmIRequest {}).await)?;
    common.print_reply(&reply, |reply| {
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
