//! `yard login`, `logout` and `whoami`, and the file that a login is saved in.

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

/// More than any token or secret has.
const MAX_INPUT_BYTES: u64 = 1 << 20;

fn login_file_path() -> Option<PathBuf> {
    Some(dirs::config_dir()?.join("marshalyard/login.json"))
}

pub fn load_saved_login() -> Result<Option<ConnectionSettings>> {
    let Some(file) = login_file_path().filter(|file| file.exists()) else { return Ok(None) };
    let read = fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    read.map_err(|error| CliError::Message(format!("{}: {error}; `yard logout` removes it", file.display())))
}

fn save_login(login: &ConnectionSettings) -> io::Result<PathBuf> {
    let file = login_file_path().ok_or_else(|| io::Error::other("there is no home folder"))?;
    private_file::write(&file, serde_json::to_string(login)? + "\n").map(|()| file)
}

/// From a prompt that does not echo, or else all of standard input but its last line end.
pub fn read_secret_input(what: &str) -> Result<String> {
    let read = || {
        if io::stdin().is_terminal() {
            let terminal = console::Term::stderr();
            terminal.write_str(&format!("{what}: "))?;
            return terminal.read_secure_line();
        }
        let text = text_file::decode(io::stdin().take(MAX_INPUT_BYTES))?;
        let line = text.strip_suffix('\n').map_or(text.as_str(), |line| line.strip_suffix('\r').unwrap_or(line));
        Ok(line.to_owned())
    };
    read().map_err(|error: io::Error| CliError::Message(format!("cannot read standard input: {error}")))
}

#[derive(clap::Args)]
pub struct LoginArgs {
    /// The server, as HOST:PORT or a URL [default: as for any command]
    #[arg(value_name = "ADDRESS")]
    server: Option<String>,
    /// The token; other users of this machine can see a command line [default: YARD_TOKEN, or else standard input]
    #[arg(long)]
    token: Option<String>,
    #[command(flatten)]
    pub common: GlobalFlags,
}

impl LoginArgs {
    /// `usual` is the server that other commands would call.
    pub async fn execute(&self, usual: impl FnOnce() -> Result<ConnectionSettings>) -> Result<ExitCode> {
        let address = trimmed_non_empty(self.server.clone()).map_or_else(|| usual().map(|usual| usual.address), Ok)?;
        let from_env = trimmed_non_empty(std::env::var("YARD_TOKEN").ok());
        let (token, tls) = (trimmed_non_empty(self.token.clone()).or(from_env.clone()), ClientTlsFiles::from_env());
        let none = || {
            CliError::Message("there is no token on standard input; an admin makes one with `yard token create`".into())
        };
        let token = match token {
            None if !tls.has_certificate() => {
                Some(trimmed_non_empty(Some(read_secret_input("Token")?)).ok_or_else(none)?)
            }
            token => token,
        };
        let login = ConnectionSettings { address, token, tls };
        let client = ApiClient::new(&login)?;
        let reply = client.check_reply(client.identity().who_am_i(WhoAmIRequest {}).await)?;
        let file = save_login(&login).map_err(|error| CliError::Message(format!("cannot save the login: {error}")))?;
        delete_saved_ssh_token(&login.address)?;
        let elsewhere = trimmed_non_empty(std::env::var("YARD_ADDRESS").ok())
            .is_some_and(|address| !is_same_server(&address, &login.address));
        if elsewhere || (from_env.is_some() && from_env != login.token) {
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

pub fn logout() -> Result<ExitCode> {
    // A damaged login names no server, and is removed all the same.
    load_saved_login().ok().flatten().map_or(Ok(()), |login| delete_saved_ssh_token(&login.address))?;
    match login_file_path().filter(|file| file.exists()) {
        Some(file) => {
            fs::remove_file(&file).map_err(|error| CliError::Message(format!("{}: {error}", file.display())))?
        }
        None => print::stderr_line("No login was saved."),
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn whoami(client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode> {
    common.print_reply(&client.check_reply(client.identity().who_am_i(WhoAmIRequest {}).await)?, |reply| {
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
        let none = reply.aces.is_empty().then(|| "none; ask an admin".to_owned());
        print::format_fields(
            fields
                .into_iter()
                .chain(reply.aces.iter().map(|ace| ace.describe()).chain(none).map(|ace| ("Access", ace))),
        )
    })
}
