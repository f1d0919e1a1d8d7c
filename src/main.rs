//! `yard`: the server, its client, or for `run --local` both.

use std::{error::Error, io::Write, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser};
use marshalyard::{
    cli,
    cli::ConnectionSettings,
    launcher::{local, local::supervisor},
    server,
    server::{DatabaseFlags, ServeFlags, Server, ServerSettings},
};

/// What a call allocates, the writer's thread frees, which is slow with glibc's.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Share a GPU cluster: queue jobs, run them, and stream back what happens.
#[derive(Parser)]
#[command(name = "yard", version)]
struct YardArguments {
    #[command(subcommand)]
    command: TopLevelCommand,
}

#[derive(clap::Subcommand)]
enum TopLevelCommand {
    /// Run the server
    Serve(ServeFlags),
    #[command(flatten)]
    Client(cli::ClientCommand),
    /// Print a new token for a cluster admin, straight from the database: the way back in when all are lost
    MintAdminToken {
        /// The user, who is created, enabled and made a cluster admin if need be
        #[arg(long, default_value = marshalyard::domain::tenancy::edit::ADMIN_USER)]
        user: String,
        #[command(flatten)]
        database: DatabaseFlags,
    },
    /// Copy the SQLite database, also while its server runs, into a new data folder
    Backup {
        /// The folder to make
        #[arg(value_name = "DIR")]
        to: PathBuf,
        #[command(flatten)]
        database: DatabaseFlags,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    if arguments.next().is_some_and(|name| name == supervisor::PROGRAM_NAME) {
        return ExitCode::from(u8::from(
            supervisor::run_supervisor(arguments.next().unwrap_or_default().into()).is_err(),
        ));
    }
    let command = YardArguments::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome =
            runtime.block_on(run_command(command, dirs::data_local_dir().map(|data| data.join("marshalyard"))));
        // A write to a full pipe would otherwise hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| cli::report_error(&*error))
}

async fn run_command(command: TopLevelCommand, data_dir: Option<PathBuf>) -> Result<ExitCode, Box<dyn Error>> {
    match command {
        TopLevelCommand::Serve(flags) => {
            let mut config = ServerSettings::load(flags, data_dir)?;
            config.local.state_dir = dirs::state_dir().map(|state| state.join("marshalyard"));
            server::serve(&config).await?;
        }
        TopLevelCommand::MintAdminToken { user, database } => {
            let token = server::mint_admin_token(
                &ServerSettings::load(ServeFlags { database, ..ServeFlags::default() }, data_dir)?,
                &user,
            )
            .await?;
            writeln!(std::io::stdout(), "{token}").map_err(cli::CliError::Output)?;
        }
        TopLevelCommand::Backup { to, database } => {
            server::back_up_database(
                &ServerSettings::load(ServeFlags { database, ..ServeFlags::default() }, data_dir)?,
                &to,
            )
            .await?;
            writeln!(std::io::stdout(), "The backup is in {}.", to.display()).map_err(cli::CliError::Output)?;
        }
        TopLevelCommand::Client(cli::ClientCommand::Run(run)) if run.local => return run_locally(&run).await,
        TopLevelCommand::Client(command) => return Ok(cli::execute(command, data_dir.as_deref()).await?),
        TopLevelCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut YardArguments::command(), "yard", &mut script);
            std::io::stdout().write_all(&script).map_err(cli::CliError::Output)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs one job on a server of its own, which leaves nothing behind.
async fn run_locally(run: &cli::RunArgs) -> Result<ExitCode, Box<dyn Error>> {
    let draft = run.build_draft()?;
    let folder = tempfile::Builder::new().prefix("yard-").tempdir()?;
    let flags = ServeFlags {
        listen: Some("127.0.0.1:0".into()),
        local_gpus: Some(draft.total_gpus()),
        ..ServeFlags::default()
    };
    let data_dir = folder.path().join("data");
    let server = Server::start(&ServerSettings::load(flags, Some(data_dir.clone()))?).await?;
    let endpoint = ConnectionSettings {
        address: server.address.clone(),
        token: server.admin_token.clone(),
        ..ConnectionSettings::default()
    };
    let outcome = run.execute(draft, &endpoint).await;
    server.stop().await;
    local::stop_all_replicas(&data_dir);
    Ok(outcome?)
}
