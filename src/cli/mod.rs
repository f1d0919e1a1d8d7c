//! The client's commands. They speak only gRPC.

pub mod access;
pub mod admin;
mod client;
pub mod connect;
mod error;
pub mod input;
pub mod output;
mod run;
mod ssh;
pub mod tasks;

use std::{path::Path, process::ExitCode};

pub use client::ConnectionSettings;
use client::{ApiClient, all_pages};
pub use error::{CliError, report_error};
use output::print::OutputFormat;
use prost_types::FieldMask;
pub use run::RunArgs;

use self::tasks::manage::{TaskAction, TaskIdsArgs};

type Result<T> = std::result::Result<T, CliError>;

#[derive(clap::Subcommand)]
pub enum ClientCommand {
    /// Run a job or a sweep: events go to stderr and its output to stdout, and its exit code becomes ours
    Run(Box<RunArgs>),
    /// JupyterLab, in your browser
    Notebook(Box<CommandGroup<run::interactive::NotebookCommand>>),
    /// TensorBoard, in your browser
    Tensorboard(Box<CommandGroup<run::interactive::TensorboardCommand>>),
    /// A place to log in to with SSH
    Shell(Box<CommandGroup<run::interactive::ShellCommand>>),
    /// Open a notebook, a TensorBoard or an endpoint in your browser
    Open(connect::endpoints::OpenArgs),
    /// Log in to a running task of any kind with OpenSSH
    Ssh(ssh::SshArgs),
    /// Print or install a Host block for ssh, scp, rsync and editors
    SshConfig(ssh::SshConfigArgs),
    /// Your public keys for SSH
    SshKey(CommandGroup<ssh::SshKeyCommand>),
    /// The ProxyCommand of `ssh` and `ssh-config`
    #[command(hide = true)]
    SshProxy(ssh::SshProxyArgs),
    /// List your tasks, newest first
    List(tasks::inspect::ListArgs),
    /// Show one task, or a sweep
    Get(tasks::inspect::GetArgs),
    /// Say why a task waits, what would help, and when it may start
    Explain(tasks::explain::ExplainArgs),
    /// Print a task's output
    Logs(tasks::logs::LogsArgs),
    /// Print the events of one task, or of all
    Events(tasks::events::EventsArgs),
    /// Draw a job's metrics, or rank the jobs of a sweep
    Metrics(tasks::metrics::MetricsArgs),
    /// List a job's checkpoints
    Checkpoints(tasks::metrics::CheckpointsArgs),
    /// Copy a file or a folder out of a task, also after it has ended
    Cp(connect::copy::CopyArgs),
    /// Wait for tasks or sweeps to end, and exit as the first that did not succeed
    Wait(TaskIdsArgs),
    /// Run a command, or a shell, inside a running task
    Exec(connect::exec::ExecArgs),
    /// Reach a port of a running task from this machine
    Forward(connect::port_forward::ForwardArgs),
    /// List the commands that `exec --detach` added to a job, or show one's output
    Commands(connect::detached_commands::ListCommandsArgs),
    /// The named HTTP ports of a task
    Endpoint(CommandGroup<connect::endpoints::EndpointCommand>),
    /// End tasks or sweeps for good, with their descendants
    Kill(tasks::manage::KillArgs),
    /// Stop jobs or notebooks until they are resumed
    Pause(TaskIdsArgs),
    /// Queue paused tasks again
    Resume(TaskIdsArgs),
    /// Let tasks past their owners' quota into the queue
    Approve(TaskIdsArgs),
    /// Set the priority of tasks: of all of them, or of none
    Priority(tasks::manage::PriorityArgs),
    /// Delete ended tasks with their logs
    Delete(TaskIdsArgs),
    /// Show who uses the GPUs: by node, virtual cluster and user
    Top(admin::top::TopArgs),
    /// Sum up GPU-hours by virtual cluster, user and GPU type
    Usage(admin::usage::UsageArgs),
    /// Virtual clusters: a team's quota and rules
    Vc(Box<CommandGroup<admin::virtual_clusters::VcCommand>>),
    /// Places for files that tasks can mount
    Storage(CommandGroup<admin::storages::StorageCommand>),
    /// Named parts of specs
    Template(CommandGroup<admin::templates::TemplateCommand>),
    /// Your personal secrets, for your own tasks
    Secret(CommandGroup<access::secrets::SecretCommand>),
    /// Who may do what
    Acl(CommandGroup<access::acl::AclCommand>),
    /// Users
    User(CommandGroup<access::users_and_groups::UserCommand>),
    /// Groups of users
    Group(CommandGroup<access::users_and_groups::GroupCommand>),
    /// Tokens to call the server with
    Token(CommandGroup<access::tokens::TokenCommand>),
    /// List changes and refused changes, newest first
    Audit(access::acl::AuditArgs),
    /// Check the database, the server's rights, the GPUs, the storages and the tasks, and say what to fix
    Doctor(GlobalFlags),
    /// Check a token, and save it with the server's address
    Login(access::login::LoginArgs),
    /// Forget the saved login; its token stays valid
    Logout,
    /// Show who the server takes you for, and your access
    Whoami(GlobalFlags),
}

// The flags of every command.
#[derive(clap::Args)]
pub struct GlobalFlags {
    /// How to print
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", display_order = 99)]
    output: OutputFormat,
    /// The server, as HOST:PORT or a URL. The token comes from YARD_TOKEN [default: those of `yard login`, or else the
    /// server on this machine]
    #[arg(long, global = true, env = "YARD_ADDRESS", display_order = 100)]
    address: Option<String>,
}

// A command that has commands of its own.
#[derive(clap::Args)]
pub struct CommandGroup<C: clap::Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    common: GlobalFlags,
}

trait ExecutableSubcommand: clap::Subcommand + Sized {
    async fn execute(self, client: &ApiClient, common: &GlobalFlags) -> Result<ExitCode>;
}

/// An empty mask would mean all fields that have a value.
fn non_empty_field_mask(paths: Vec<String>) -> Result<Option<FieldMask>> {
    if paths.is_empty() {
        Err(CliError::Message("nothing to change; see --help".into()))
    } else {
        Ok(Some(FieldMask { paths }))
    }
}

async fn execute_command_group(
    CommandGroup { command, common }: CommandGroup<impl ExecutableSubcommand>,
    data_dir: Option<&Path>,
) -> Result<ExitCode> {
    command.execute(&ApiClient::new(&common.connection_settings(data_dir)?)?, &common).await
}

/// `data_dir` is where a server on this machine keeps its files by default.
pub async fn execute(command: ClientCommand, data_dir: Option<&Path>) -> Result<ExitCode> {
    let connect = |common: &GlobalFlags| ApiClient::new(&common.connection_settings(data_dir)?);
    match command {
        ClientCommand::Run(run) => run.execute(run.build_draft()?, &run.common.connection_settings(data_dir)?).await,
        ClientCommand::Notebook(notebook) => execute_command_group(*notebook, data_dir).await,
        ClientCommand::Tensorboard(tensorboard) => execute_command_group(*tensorboard, data_dir).await,
        ClientCommand::Shell(shell) => execute_command_group(*shell, data_dir).await,
        ClientCommand::Open(open) => open.execute(&connect(&open.common)?).await,
        ClientCommand::Ssh(ssh) => ssh.execute(&connect(&ssh.which.common)?).await,
        ClientCommand::SshConfig(config) => config.execute(&connect(&config.common)?).await,
        ClientCommand::SshKey(key) => execute_command_group(key, data_dir).await,
        ClientCommand::SshProxy(proxy) => proxy.execute(proxy.common.connection_settings(data_dir)?).await,
        ClientCommand::Commands(commands) => commands.execute(&connect(&commands.common)?).await,
        ClientCommand::Endpoint(endpoint) => execute_command_group(endpoint, data_dir).await,
        ClientCommand::List(list) => list.execute(&connect(&list.common)?).await,
        ClientCommand::Get(get) => get.execute(&connect(&get.common)?).await,
        ClientCommand::Explain(explain) => explain.execute(&connect(&explain.common)?).await,
        ClientCommand::Usage(usage) => usage.execute(&connect(&usage.common)?).await,
        ClientCommand::Logs(logs) => logs.execute(&connect(&logs.common)?).await,
        ClientCommand::Events(events) => events.execute(&connect(&events.common)?).await,
        ClientCommand::Metrics(metrics) => metrics.execute(&connect(&metrics.common)?).await,
        ClientCommand::Checkpoints(checkpoints) => checkpoints.execute(&connect(&checkpoints.common)?).await,
        ClientCommand::Cp(copy) => copy.execute(&connect(&copy.common)?).await,
        ClientCommand::Wait(ids) => ids.wait_for_all(&connect(&ids.common)?).await,
        ClientCommand::Exec(exec) => exec.execute(&connect(&exec.which.common)?).await,
        ClientCommand::Forward(forward) => forward.execute(&connect(&forward.which.common)?).await,
        ClientCommand::Kill(kill) => kill.execute(&connect(&kill.ids.common)?).await,
        ClientCommand::Pause(ids) => ids.apply_to_all(&connect(&ids.common)?, TaskAction::Pause).await,
        ClientCommand::Resume(ids) => ids.apply_to_all(&connect(&ids.common)?, TaskAction::Resume).await,
        ClientCommand::Approve(ids) => ids.apply_to_all(&connect(&ids.common)?, TaskAction::Approve).await,
        ClientCommand::Priority(priority) => priority.execute(&connect(&priority.ids.common)?).await,
        ClientCommand::Delete(ids) => ids.apply_to_all(&connect(&ids.common)?, TaskAction::Delete).await,
        ClientCommand::Top(top) => top.execute(&connect(&top.common)?).await,
        ClientCommand::Vc(vc) => execute_command_group(*vc, data_dir).await,
        ClientCommand::Storage(storage) => execute_command_group(storage, data_dir).await,
        ClientCommand::Template(template) => execute_command_group(template, data_dir).await,
        ClientCommand::Secret(secret) => execute_command_group(secret, data_dir).await,
        ClientCommand::Acl(acl) => execute_command_group(acl, data_dir).await,
        ClientCommand::User(user) => execute_command_group(user, data_dir).await,
        ClientCommand::Group(group) => execute_command_group(group, data_dir).await,
        ClientCommand::Token(token) => execute_command_group(token, data_dir).await,
        ClientCommand::Audit(audit) => audit.execute(&connect(&audit.common)?).await,
        ClientCommand::Login(login) => login.execute(|| login.common.connection_settings(data_dir)).await,
        ClientCommand::Doctor(common) => admin::doctor::run_doctor(&connect(&common)?, &common).await,
        ClientCommand::Logout => access::login::logout(),
        ClientCommand::Whoami(common) => access::login::whoami(&connect(&common)?, &common).await,
    }
}
