//! The client's commands. They speak only gRPC.

mod acl;
mod chart;
mod client;
mod code;
mod code_files;
mod commands;
mod copy;
mod doctor;
mod draft;
mod endpoints;
mod events;
mod exec;
mod explain;
mod failure;
mod follow;
mod forward;
mod inspect;
mod login;
mod logs;
mod manage;
mod metrics;
mod moment;
mod paced;
mod people;
mod print;
mod progress_bars;
mod run;
mod secrets;
mod spec_file;
mod ssh;
mod start;
mod storages;
mod submit;
mod sweep;
mod templates;
mod tls;
mod tokens;
mod top;
mod usage;
mod vcs;

use std::{path::Path, process::ExitCode};

pub use client::Endpoint;
use client::{Client, all_pages};
pub use failure::{Failure, report};
use print::Format;
use prost_types::FieldMask;
pub use run::Run;

use self::manage::{Action, Ids};

type Result<T> = std::result::Result<T, Failure>;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a job or a sweep: events go to stderr and its output to stdout, and its exit code becomes ours
    Run(Box<Run>),
    /// JupyterLab, in your browser
    Notebook(Box<Family<start::Notebooks>>),
    /// TensorBoard, in your browser
    Tensorboard(Box<Family<start::Tensorboards>>),
    /// A place to log in to with SSH
    Shell(Box<Family<start::Shells>>),
    /// Open a notebook, a TensorBoard or an endpoint in your browser
    Open(endpoints::Open),
    /// Log in to a running task of any kind with OpenSSH
    Ssh(ssh::Ssh),
    /// Print or install a Host block for ssh, scp, rsync and editors
    SshConfig(ssh::Config),
    /// Your public keys for SSH
    SshKey(Family<ssh::Keys>),
    /// The ProxyCommand of `ssh` and `ssh-config`
    #[command(hide = true)]
    SshProxy(ssh::Proxy),
    /// List your tasks, newest first
    List(inspect::List),
    /// Show one task, or a sweep
    Get(inspect::Get),
    /// Say why a task waits, what would help, and when it may start
    Explain(explain::Explain),
    /// Print a task's output
    Logs(logs::Logs),
    /// Print the events of one task, or of all
    Events(events::Events),
    /// Draw a job's metrics, or rank the jobs of a sweep
    Metrics(metrics::Metrics),
    /// List a job's checkpoints
    Checkpoints(metrics::Checkpoints),
    /// Copy a file or a folder out of a task, also after it has ended
    Cp(copy::Copy),
    /// Wait for tasks or sweeps to end, and exit as the first that did not succeed
    Wait(Ids),
    /// Run a command, or a shell, inside a running task
    Exec(exec::Exec),
    /// Reach a port of a running task from this machine
    Forward(forward::Forward),
    /// List the commands that `exec --detach` added to a job, or show one's output
    Commands(commands::Commands),
    /// The named HTTP ports of a task
    Endpoint(Family<endpoints::Endpoints>),
    /// End tasks or sweeps for good, with their descendants
    Kill(manage::Kill),
    /// Stop jobs or notebooks until they are resumed
    Pause(Ids),
    /// Queue paused tasks again
    Resume(Ids),
    /// Let tasks past their owners' quota into the queue
    Approve(Ids),
    /// Set the priority of tasks: of all of them, or of none
    Priority(manage::Priority),
    /// Delete ended tasks with their logs
    Delete(Ids),
    /// Show who uses the GPUs: by node, virtual cluster and user
    Top(top::Top),
    /// Sum up GPU-hours by virtual cluster, user and GPU type
    Usage(usage::Usage),
    /// Virtual clusters: a team's quota and rules
    Vc(Box<Family<vcs::Vcs>>),
    /// Places for files that tasks can mount
    Storage(Family<storages::Storages>),
    /// Named parts of specs
    Template(Family<templates::Templates>),
    /// Your personal secrets, for your own tasks
    Secret(Family<secrets::Secrets>),
    /// Who may do what
    Acl(Family<acl::Acl>),
    /// Users
    User(Family<people::Users>),
    /// Groups of users
    Group(Family<people::Groups>),
    /// Tokens to call the server with
    Token(Family<tokens::Tokens>),
    /// List changes and refused changes, newest first
    Audit(acl::Audit),
    /// Check the database, the server's rights, the GPUs, the storages and the tasks, and say what to fix
    Doctor(Common),
    /// Check a token, and save it with the server's address
    Login(login::Login),
    /// Forget the saved login; its token stays valid
    Logout,
    /// Show who the server takes you for, and your access
    Whoami(Common),
}

// The flags of every command.
#[derive(clap::Args)]
pub struct Common {
    /// How to print
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "text", display_order = 99)]
    output: Format,
    /// The server, as HOST:PORT or a URL. The token comes from YARD_TOKEN [default: those of `yard login`, or else the
    /// server on this machine]
    #[arg(long, global = true, env = "YARD_ADDRESS", display_order = 100)]
    address: Option<String>,
}

// A command that has commands of its own.
#[derive(clap::Args)]
pub struct Family<C: clap::Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    common: Common,
}

trait Subcommand: clap::Subcommand + Sized {
    async fn execute(self, client: &Client, common: &Common) -> Result<ExitCode>;
}

/// An empty mask would mean all fields that have a value.
fn mask(paths: Vec<String>) -> Result<Option<FieldMask>> {
    if paths.is_empty() {
        Err(Failure::Input("nothing to change; see --help".into()))
    } else {
        Ok(Some(FieldMask { paths }))
    }
}

async fn family(Family { command, common }: Family<impl Subcommand>, data_dir: Option<&Path>) -> Result<ExitCode> {
    command.execute(&Client::new(&common.endpoint(data_dir)?)?, &common).await
}

/// `data_dir` is where a server on this machine keeps its files by default.
pub async fn execute(command: Command, data_dir: Option<&Path>) -> Result<ExitCode> {
    let connect = |common: &Common| Client::new(&common.endpoint(data_dir)?);
    match command {
        Command::Run(run) => run.execute(run.draft()?, &run.common.endpoint(data_dir)?).await,
        Command::Notebook(notebook) => family(*notebook, data_dir).await,
        Command::Tensorboard(tensorboard) => family(*tensorboard, data_dir).await,
        Command::Shell(shell) => family(*shell, data_dir).await,
        Command::Open(open) => open.execute(&connect(&open.common)?).await,
        Command::Ssh(ssh) => ssh.execute(&connect(&ssh.which.common)?).await,
        Command::SshConfig(config) => config.execute(&connect(&config.common)?).await,
        Command::SshKey(key) => family(key, data_dir).await,
        Command::SshProxy(proxy) => proxy.execute(proxy.common.endpoint(data_dir)?).await,
        Command::Commands(commands) => commands.execute(&connect(&commands.common)?).await,
        Command::Endpoint(endpoint) => family(endpoint, data_dir).await,
        Command::List(list) => list.execute(&connect(&list.common)?).await,
        Command::Get(get) => get.execute(&connect(&get.common)?).await,
        Command::Explain(explain) => explain.execute(&connect(&explain.common)?).await,
        Command::Usage(usage) => usage.execute(&connect(&usage.common)?).await,
        Command::Logs(logs) => logs.execute(&connect(&logs.common)?).await,
        Command::Events(events) => events.execute(&connect(&events.common)?).await,
        Command::Metrics(metrics) => metrics.execute(&connect(&metrics.common)?).await,
        Command::Checkpoints(checkpoints) => checkpoints.execute(&connect(&checkpoints.common)?).await,
        Command::Cp(copy) => copy.execute(&connect(&copy.common)?).await,
        Command::Wait(ids) => ids.wait(&connect(&ids.common)?).await,
        Command::Exec(exec) => exec.execute(&connect(&exec.which.common)?).await,
        Command::Forward(forward) => forward.execute(&connect(&forward.which.common)?).await,
        Command::Kill(kill) => kill.execute(&connect(&kill.ids.common)?).await,
        Command::Pause(ids) => ids.act(&connect(&ids.common)?, Action::Pause).await,
        Command::Resume(ids) => ids.act(&connect(&ids.common)?, Action::Resume).await,
        Command::Approve(ids) => ids.act(&connect(&ids.common)?, Action::Approve).await,
        Command::Priority(priority) => priority.execute(&connect(&priority.ids.common)?).await,
        Command::Delete(ids) => ids.act(&connect(&ids.common)?, Action::Delete).await,
        Command::Top(top) => top.execute(&connect(&top.common)?).await,
        Command::Vc(vc) => family(*vc, data_dir).await,
        Command::Storage(storage) => family(storage, data_dir).await,
        Command::Template(template) => family(template, data_dir).await,
        Command::Secret(secret) => family(secret, data_dir).await,
        Command::Acl(acl) => family(acl, data_dir).await,
        Command::User(user) => family(user, data_dir).await,
        Command::Group(group) => family(group, data_dir).await,
        Command::Token(token) => family(token, data_dir).await,
        Command::Audit(audit) => audit.execute(&connect(&audit.common)?).await,
        Command::Login(login) => login.execute(|| login.common.endpoint(data_dir)).await,
        Command::Doctor(common) => doctor::execute(&connect(&common)?, &common).await,
        Command::Logout => login::logout(),
        Command::Whoami(common) => login::whoami(&connect(&common)?, &common).await,
    }
}
