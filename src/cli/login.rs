//! `yard login`, `logout` and `whoami`, and the file that a login is saved in.

use std::{
    fs,
    io::{self, IsTerminal, Read},
    path::PathBuf,
    process::ExitCode,
};

use super::{
    Client, Common, Endpoint, Failure, Result,
    client::{given, same_server},
    print::{self, FULL_TIME, clock},
    ssh::forget_token,
    tls::TlsFiles,
};
use crate::{private_file, proto::WhoAmIRequest, text_file};

/// More than any token or secret has.
const MAX_INPUT_BYTES: u64 = 1 << 20;

fn file() -> Option<PathBuf> {
    Some(dirs::config_dir()?.join("marshalyard/login.json"))
}

pub fn saved() -> Result<Option<Endpoint>> {
    let Some(file) = file().filter(|file| file.exists()) else { return Ok(None) };
    let read = fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    read.map_err(|error| Failure::Input(format!("{}: {error}; `yard logout` removes it", file.display())))
}

fn save(login: &Endpoint) -> io::Result<PathBuf> {
    let file = file().ok_or_else(|| io::Error::other("there is no home folder"))?;
    private_file::write(&file, serde_json::to_string(login)? + "\n").map(|()| file)
}

/// From a prompt that does not echo, or else all of standard input but its last line end.
pub fn read_hidden(what: &str) -> Result<String> {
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
    read().map_err(|error: io::Error| Failure::Input(format!("cannot read standard input: {error}")))
}

#[derive(clap::Args)]
pub struct Login {
    /// The server, as HOST:PORT or a URL [default: as for any command]
    #[arg(value_name = "ADDRESS")]
    server: Option<String>,
    /// The token; other users of this machine can see a command line [default: YARD_TOKEN, or else standard input]
    #[arg(long)]
    token: Option<String>,
    #[command(flatten)]
    pub common: Common,
}

impl Login {
    /// `usual` is the server that other commands would call.
    pub async fn execute(&self, usual: impl FnOnce() -> Result<Endpoint>) -> Result<ExitCode> {
        let address = given(self.server.clone()).map_or_else(|| usual().map(|usual| usual.address), Ok)?;
        let from_env = given(std::env::var("YARD_TOKEN").ok());
        let (token, tls) = (given(self.token.clone()).or(from_env.clone()), TlsFiles::from_env());
        let none = || {
            Failure::Input("there is no token on standard input; an admin makes one with `yard token create`".into())
        };
        let token = match token {
            None if !tls.has_certificate() => Some(given(Some(read_hidden("Token")?)).ok_or_else(none)?),
            token => token,
        };
        let login = Endpoint { address, token, tls };
        let client = Client::new(&login)?;
        let reply = client.reply(client.identity().who_am_i(WhoAmIRequest {}).await)?;
        let file = save(&login).map_err(|error| Failure::Input(format!("cannot save the login: {error}")))?;
        forget_token(&login.address)?;
        let elsewhere =
            given(std::env::var("YARD_ADDRESS").ok()).is_some_and(|address| !same_server(&address, &login.address));
        if elsewhere || (from_env.is_some() && from_env != login.token) {
            print::note("YARD_ADDRESS and YARD_TOKEN come before a login, for as long as they are set.");
        }
        self.common.show(&reply, |reply| {
            let user = reply.user.as_ref().map_or("", |user| &user.name);
            print::plain(&format!("Logged in to {} as {user}; saved in {}.", login.address, file.display()))
        })
    }
}

pub fn logout() -> Result<ExitCode> {
    // A damaged login names no server, and is removed all the same.
    saved().ok().flatten().map_or(Ok(()), |login| forget_token(&login.address))?;
    match file().filter(|file| file.exists()) {
        Some(file) => fs::remove_file(&file).map_err(|error| Failure::Input(format!("{}: {error}", file.display())))?,
        None => print::note("No login was saved."),
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn whoami(client: &Client, common: &Common) -> Result<ExitCode> {
    common.show(&client.reply(client.identity().who_am_i(WhoAmIRequest {}).await)?, |reply| {
        let user = reply.user.clone().unwrap_or_default();
        let fields = [
            ("User", user.name),
            ("Server", client.address().to_owned()),
            ("Home", user.home),
            ("Uid", print::or_blank(user.uid)),
            ("Gid", print::or_blank(user.gid)),
            ("Groups", reply.groups.join(", ")),
            ("Expires", clock(reply.expire_time, FULL_TIME)),
        ];
        let none = reply.aces.is_empty().then(|| "none; ask an admin".to_owned());
        print::fields(
            fields.into_iter().chain(reply.aces.iter().map(|ace| ace.words()).chain(none).map(|ace| ("Access", ace))),
        )
    })
}
