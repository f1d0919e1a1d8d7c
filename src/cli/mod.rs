//! Defines the client commands of `yard` and dispatches them. They reach the server only through its gRPC API.

pub mod access;
pub mod admin;
mod client;
pub mod connect;
mod error;
pub mod input;
pub mod output;
mod reports;
mod run;
mod ssh;
pub mod tasks;

use std::{path::Path, process::ExitCode};

pub use client::ConnectionSettings;
use client::{ApiClient, all_pages, for_each_page};
pub use error::{CliError, report_error};
use output::print::OutputFormat;
use prost_types::FieldMask;
pub use run::RunArgs;

use self::tasks::{manage::TaskIdsArgs, task_action::TaskAction};

type Result<T> = std::result::Result<T, CliError>;

/// The commands of `yard` that act as a client. The comments on the variants are the text of `yard --help`.
#[derive(clap::Subcommand)]
pub enum ClientCommand {
    /// Run a job or a sweep of jobs. Prints the job's output on stdout and its events on stderr, and exits with the
    /// job's exit code
    Run(Box<RunArgs>),
    /// Run an earlier job or sweep again, with the same spec and code. The flags change the spec
    Rerun(Box<run::rerun::RerunArgs>),
    /// Upload a folder, and print the id by which a spec's `code` can name it
    Upload(run::upload::UploadArgs),
    /// Start a JupyterLab notebook and open it in your browser
    Notebook(Box<CommandGroup<run::interactive::NotebookCommand>>),
    /// Start a TensorBoard and open it in your browser
    Tensorboard(Box<CommandGroup<run::interactive::TensorboardCommand>>),
    /// Start a shell on the cluster and log in to it with SSH
    Shell(Box<CommandGroup<run::interactive::ShellCommand>>),
    /// Open a notebook, a TensorBoard or another endpoint of a task in your browser
    Open(connect::endpoints::OpenArgs),
    /// Log in to a running task of any kind with OpenSSH
    Ssh(ssh::SshArgs),
    /// Print or install the SSH configuration that lets ssh, scp, rsync and editors reach your tasks
    SshConfig(ssh::SshConfigArgs),
    /// Manage the public keys that you log in to tasks with
    SshKey(CommandGroup<ssh::SshKeyCommand>),
    /// Carry an SSH connection to a task. OpenSSH runs this as its ProxyCommand
    #[command(hide = true)]
    SshProxy(ssh::SshProxyArgs),
    /// List your tasks (jobs, notebooks, shells and TensorBoards) or your sweeps, newest first
    List(Box<tasks::list::ListArgs>),
    /// Show the details of a task or a sweep
    Get(tasks::inspect::GetArgs),
    /// Explain why a task is waiting, what would help and when it may start, or how a running task is doing
    Explain(tasks::explain::ExplainArgs),
    /// Print a task's output
    Logs(tasks::logs::LogsArgs),
    /// Print the events, such as changes of state, of one task or of all tasks
    Events(tasks::events::EventsArgs),
    /// Chart or export the metrics that jobs have reported, or rank the jobs of a sweep by a metric
    Metrics(reports::metrics::MetricsArgs),
    /// List a job's checkpoints
    Checkpoints(reports::checkpoints::CheckpointsArgs),
    /// List a folder of a task, even after the task has ended
    Ls(connect::list_files::ListFilesArgs),
    /// Copy a file, a folder or the matches of a pattern out of a task, even after the task has ended
    Cp(connect::copy::CopyArgs),
    /// Wait for tasks or sweeps to end, and exit with the code of the first that did not succeed
    Wait(TaskIdsArgs),
    /// Run a command, or a shell, inside a running task
    Exec(connect::exec::ExecArgs),
    /// Forward a port on this machine to a port of a running task
    Forward(connect::port_forward::ForwardArgs),
    /// List the commands that `yard exec --detach` added to a job, or print the output of one command
    Commands(connect::detached_commands::ListCommandsArgs),
    /// Add, list or remove a task's endpoints, which are its named HTTP ports
    Endpoint(CommandGroup<connect::endpoints::EndpointCommand>),
    /// Change a task's time limit, name, labels or retries
    Update(tasks::update::UpdateArgs),
    /// End tasks or sweeps permanently, together with their child tasks. Name them, or select them as in `yard list`
    Kill(Box<tasks::kill::KillArgs>),
    /// Stop jobs or notebooks until they are resumed
    Pause(TaskIdsArgs),
    /// Put paused tasks back in the queue
    Resume(TaskIdsArgs),
    /// Approve tasks that exceed their owner's GPU quota, so that they enter the queue
    Approve(TaskIdsArgs),
    /// Set the priority of tasks or sweeps. If the change is refused for one of the named tasks, nothing changes
    Priority(tasks::priority::PriorityArgs),
    /// Delete tasks that have ended, with their logs
    Delete(TaskIdsArgs),
    /// Show who is using the GPUs now, by node, virtual cluster and user
    Top(admin::top::TopArgs),
    /// Sum up GPU, CPU and memory hours and their cost, by virtual cluster, user, GPU type or label
    Usage(admin::usage::UsageArgs),
    /// Manage virtual clusters, each of which holds a team's quota and rules
    Vc(Box<CommandGroup<admin::virtual_clusters::VcCommand>>),
    /// List the nodes, and close them to new work or open them again
    Node(CommandGroup<admin::nodes::NodeCommand>),
    /// Manage storages, the volumes and buckets that tasks can mount
    Storage(CommandGroup<admin::storages::StorageCommand>),
    /// Manage templates, the named partial specs that tasks can start from
    Template(CommandGroup<admin::templates::TemplateCommand>),
    /// Manage the personal secrets that your own tasks can use
    Secret(CommandGroup<access::secrets::SecretCommand>),
    /// Manage the channels (email, Slack and webhooks) through which you are told about tasks
    Notify(CommandGroup<access::notifications::NotifyCommand>),
    /// Grant, revoke and check access to the cluster, a virtual cluster or a task
    Acl(CommandGroup<access::acl::AclCommand>),
    /// Manage users
    User(CommandGroup<access::users_and_groups::UserCommand>),
    /// Manage groups of users
    Group(CommandGroup<access::users_and_groups::GroupCommand>),
    /// Manage the tokens that users log in with
    Token(CommandGroup<access::tokens::TokenCommand>),
    /// Print the set-up as YAML: users, groups, virtual clusters, storages, access entries and shared templates
    Export(GlobalFlags),
    /// Make the server's set-up match files such as `yard export` prints. Either every change is made, or none is
    Apply(admin::setup::ApplyArgs),
    /// List the audit log of changes and refused changes, newest first, or follow it
    Audit(access::audit::AuditArgs),
    /// Check the database, the server's permissions, the GPUs, the storages and the tasks, and say what to fix
    Doctor(GlobalFlags),
    /// Sign in with your company's account or with a token, and save the login for later commands
    Login(access::login::LoginArgs),
    /// Open the dashboard in a browser, signed in as you
    Dashboard(access::dashboard::DashboardArgs),
    /// Forget the saved login, and end its session. A token that you gave stays valid
    Logout,
    /// Show which user you are logged in as, and what access you have
    Whoami(GlobalFlags),
    /// Print as JSON the address, the token and the TLS files that `yard` uses. The Python client runs this
    #[command(hide = true)]
    Credentials(GlobalFlags),
}

/// The flags that every command which calls the server accepts.
#[derive(clap::Args)]
pub struct GlobalFlags {
    /// The output format
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", display_order = 99)]
    output: OutputFormat,
    /// The server's address, as HOST:PORT or a URL. The token comes from YARD_TOKEN [default: the address and token
    /// saved by `yard login`, or else the server on this machine]
    #[arg(long, global = true, env = "YARD_ADDRESS", display_order = 100)]
    address: Option<String>,
    /// Submit, follow or kill tasks on behalf of this user, if an admin has let you act for one of the user's groups
    #[arg(long = "as", global = true, value_name = "USER", display_order = 101)]
    on_behalf_of: Option<String>,
}

/// A command that has subcommands, such as `yard vc`.
#[derive(clap::Args)]
pub struct CommandGroup<C: clap::Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    global_flags: GlobalFlags,
}

/// The subcommands of a [`CommandGroup`].
trait ExecutableSubcommand: clap::Subcommand + Sized {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode>;
}

/// Builds the field mask of an update. An empty mask is refused, because the server would take it to mean every field
/// that has a value.
fn non_empty_field_mask(paths: Vec<String>) -> Result<Option<FieldMask>> {
    if paths.is_empty() {
        Err(CliError::Message("nothing to change; see --help".into()))
    } else {
        Ok(Some(FieldMask { paths }))
    }
}

/// Creates a client for the server that the global flags select, and runs the subcommand with that client.
async fn execute_command_group(
    CommandGroup { command, global_flags }: CommandGroup<impl ExecutableSubcommand>,
    data_dir: Option<&Path>,
) -> Result<ExitCode> {
    command.execute(&ApiClient::new(&global_flags.connection_settings(data_dir)?)?, &global_flags).await
}

/// Runs a client command. `data_dir` is the default data folder of a server on this machine.
pub async fn execute(command: ClientCommand, data_dir: Option<&Path>) -> Result<ExitCode> {
    let connect = |global_flags: &GlobalFlags| ApiClient::new(&global_flags.connection_settings(data_dir)?);
    match command {
        ClientCommand::Run(run) => {
            run.execute(run.build_draft()?, &run.global_flags.connection_settings(data_dir)?).await
        }
        ClientCommand::Rerun(rerun) => rerun.execute(&connect(&rerun.run.global_flags)?).await,
        ClientCommand::Update(update) => update.execute(&connect(&update.global_flags)?).await,
        ClientCommand::Notebook(notebook) => execute_command_group(*notebook, data_dir).await,
        ClientCommand::Tensorboard(tensorboard) => execute_command_group(*tensorboard, data_dir).await,
        ClientCommand::Shell(shell) => execute_command_group(*shell, data_dir).await,
        ClientCommand::Open(open) => open.execute(&connect(&open.global_flags)?).await,
        ClientCommand::Ssh(ssh) => ssh.execute(&connect(&ssh.target.global_flags)?).await,
        ClientCommand::SshConfig(config) => config.execute(&connect(&config.global_flags)?).await,
        ClientCommand::SshKey(key) => execute_command_group(key, data_dir).await,
        ClientCommand::SshProxy(proxy) => proxy.execute(proxy.global_flags.connection_settings(data_dir)?).await,
        ClientCommand::Commands(commands) => commands.execute(&connect(&commands.global_flags)?).await,
        ClientCommand::Endpoint(endpoint) => execute_command_group(endpoint, data_dir).await,
        ClientCommand::List(list) => list.execute(&connect(&list.global_flags)?).await,
        ClientCommand::Get(get) => get.execute(&connect(&get.global_flags)?).await,
        ClientCommand::Explain(explain) => explain.execute(&connect(&explain.global_flags)?).await,
        ClientCommand::Usage(usage) => usage.execute(&connect(&usage.global_flags)?).await,
        ClientCommand::Logs(logs) => logs.execute(&connect(&logs.global_flags)?).await,
        ClientCommand::Events(events) => events.execute(&connect(&events.global_flags)?).await,
        ClientCommand::Metrics(metrics) => metrics.execute(&connect(&metrics.global_flags)?).await,
        ClientCommand::Checkpoints(checkpoints) => checkpoints.execute(&connect(&checkpoints.global_flags)?).await,
        ClientCommand::Ls(files) => files.execute(&connect(&files.global_flags)?).await,
        ClientCommand::Cp(copy) => copy.execute(&connect(&copy.global_flags)?).await,
        ClientCommand::Wait(ids) => ids.wait_for_all(&connect(&ids.global_flags)?).await,
        ClientCommand::Exec(exec) => exec.execute(&connect(&exec.target.global_flags)?).await,
        ClientCommand::Forward(forward) => forward.execute(&connect(&forward.target.global_flags)?).await,
        ClientCommand::Kill(kill) => kill.execute(&connect(&kill.ids.global_flags)?).await,
        ClientCommand::Pause(ids) => ids.apply_to_all(&connect(&ids.global_flags)?, TaskAction::Pause).await,
        ClientCommand::Resume(ids) => ids.apply_to_all(&connect(&ids.global_flags)?, TaskAction::Resume).await,
        ClientCommand::Approve(ids) => ids.apply_to_all(&connect(&ids.global_flags)?, TaskAction::Approve).await,
        ClientCommand::Priority(priority) => priority.execute(&connect(&priority.ids.global_flags)?).await,
        ClientCommand::Delete(ids) => ids.apply_to_all(&connect(&ids.global_flags)?, TaskAction::Delete).await,
        ClientCommand::Top(top) => top.execute(&connect(&top.global_flags)?).await,
        ClientCommand::Vc(vc) => execute_command_group(*vc, data_dir).await,
        ClientCommand::Storage(storage) => execute_command_group(storage, data_dir).await,
        ClientCommand::Template(template) => execute_command_group(template, data_dir).await,
        ClientCommand::Secret(secret) => execute_command_group(secret, data_dir).await,
        ClientCommand::Node(node) => execute_command_group(node, data_dir).await,
        ClientCommand::Notify(channels) => execute_command_group(channels, data_dir).await,
        ClientCommand::Acl(acl) => execute_command_group(acl, data_dir).await,
        ClientCommand::User(user) => execute_command_group(user, data_dir).await,
        ClientCommand::Group(group) => execute_command_group(group, data_dir).await,
        ClientCommand::Token(token) => execute_command_group(token, data_dir).await,
        ClientCommand::Export(global_flags) => {
            admin::setup::export_setup(&connect(&global_flags)?, &global_flags).await
        }
        ClientCommand::Apply(apply) => apply.execute(&connect(&apply.global_flags)?).await,
        ClientCommand::Audit(audit) => audit.execute(&connect(&audit.global_flags)?).await,
        ClientCommand::Login(login) => login.execute(|| login.global_flags.connection_settings(data_dir)).await,
        ClientCommand::Doctor(global_flags) => admin::doctor::run_doctor(&connect(&global_flags)?, &global_flags).await,
        ClientCommand::Upload(upload) => upload.execute(&connect(&upload.global_flags)?).await,
        ClientCommand::Credentials(global_flags) => {
            output::print::stdout_line(serde_json::json!(global_flags.connection_settings(data_dir)?))?;
            Ok(ExitCode::SUCCESS)
        }
        ClientCommand::Dashboard(dashboard) => dashboard.execute(&connect(&dashboard.global_flags)?).await,
        ClientCommand::Logout => access::login::logout().await,
        ClientCommand::Whoami(global_flags) => access::login::whoami(&connect(&global_flags)?, &global_flags).await,
    }
}
