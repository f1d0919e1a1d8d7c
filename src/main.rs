//! The `yard` program, which runs the server, a client command, or both for `yard run --local`.

use std::{error::Error, io::Write, path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser};
use marshalyard::{
    cli,
    cli::ConnectionSettings,
    launcher::{local, local::supervisor},
    server,
    server::{DatabaseFlags, ServeFlags, Server, ServerSettings},
};

/// The store's writer thread frees memory that request handlers allocated, which is slow with glibc's allocator.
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
    /// Run the Marshalyard server
    Serve(ServeFlags),
    #[command(flatten)]
    Client(cli::ClientCommand),
    /// Print a new token for a cluster admin, using the database directly. Use it when all admin tokens are lost
    MintAdminToken {
        /// The user to make the token for, who is created, enabled and made a cluster admin if necessary
        #[arg(long, default_value = marshalyard::domain::tenancy::edit::ADMIN_USER)]
        user: String,
        #[command(flatten)]
        database: DatabaseFlags,
    },
    /// Copy the SQLite database into a new data folder. The server may keep running
    Backup {
        /// The folder to create for the backup
        #[arg(value_name = "DIR")]
        to: PathBuf,
        #[command(flatten)]
        database: DatabaseFlags,
    },
    /// Move the server's database
    #[command(subcommand)]
    Database(DatabaseCommand),
    /// Print a script that completes yard's commands in your shell
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
}

#[derive(clap::Subcommand)]
enum DatabaseCommand {
    /// Copy the whole installation from SQLite to PostgreSQL, and verify the copy. Stop the server first; its tasks
    /// keep running
    Copy {
        /// The empty PostgreSQL database, as postgres://USER:PASSWORD@HOST/DATABASE
        #[arg(long, value_name = "URL", env = "YARD_TARGET_DATABASE_URL", hide_env_values = true)]
        to: String,
        #[command(flatten)]
        database: DatabaseFlags,
    },
}

fn main() -> ExitCode {
    // The local launcher starts this same program under another name to supervise each replica.
    let mut arguments = std::env::args_os();
    if arguments.next().is_some_and(|name| name == supervisor::PROGRAM_NAME) {
        let outcome = supervisor::run_supervisor(arguments.next().unwrap_or_default().into());
        return ExitCode::from(u8::from(outcome.is_err()));
    }

    let command = YardArguments::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let data_dir = dirs::data_local_dir().map(|data| data.join("marshalyard"));
        let outcome = runtime.block_on(run_command(command, data_dir));
        // A write to a full pipe would otherwise hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| cli::report_error(&*error))
}

/// Runs a parsed command. `data_dir` is the default data folder of a server on this machine.
async fn run_command(command: TopLevelCommand, data_dir: Option<PathBuf>) -> Result<ExitCode, Box<dyn Error>> {
    match command {
        TopLevelCommand::Serve(flags) => {
            let mut settings = ServerSettings::load(flags, data_dir)?;
            settings.local.state_dir = dirs::state_dir().map(|state| state.join("marshalyard"));
            server::serve(&settings).await?;
        }
        TopLevelCommand::MintAdminToken { user, database } => {
            let settings = ServerSettings::load(ServeFlags { database, ..ServeFlags::default() }, data_dir)?;
            let token = server::mint_admin_token(&settings, &user).await?;
            writeln!(std::io::stdout(), "{token}").map_err(cli::CliError::Output)?;
        }
        TopLevelCommand::Backup { to, database } => {
            let settings = ServerSettings::load(ServeFlags { database, ..ServeFlags::default() }, data_dir)?;
            server::back_up_database(&settings, &to).await?;
            writeln!(std::io::stdout(), "The backup is in {}.", to.display()).map_err(cli::CliError::Output)?;
        }
        TopLevelCommand::Database(DatabaseCommand::Copy { to, database }) => {
            let settings = ServerSettings::load(ServeFlags { database, ..ServeFlags::default() }, data_dir)?;
            let outcome = server::copy_database(&settings, &to).await?;
            writeln!(std::io::stdout(), "{outcome}").map_err(cli::CliError::Output)?;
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

/// Runs one job on a temporary server, whose processes and data folder are removed afterwards.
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

    let connection = ConnectionSettings {
        address: server.address.clone(),
        token: server.admin_token.clone(),
        ..ConnectionSettings::default()
    };
    let outcome = run.execute(draft, &connection).await;

    server.stop().await;
    local::stop_all_replicas(&data_dir);
    Ok(outcome?)
}
