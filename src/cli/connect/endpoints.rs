//! Implements `yard open` and `yard endpoint`. An endpoint is a named HTTP port of a task.

use std::{
    io::{IsTerminal, stdout},
    process::ExitCode,
};

use crate::{
    cli::{
        ApiClient, CliError, ExecutableSubcommand, GlobalFlags, Result,
        output::{
            browser::open_in_browser,
            print,
            print::{abbreviate_id, format_table},
        },
        ssh::{OpenSshLogin, PassphraseFlag},
    },
    domain::spec::ports::SERVICE_TYPES,
    proto::*,
};

/// The arguments of `yard open`.
#[derive(clap::Args)]
pub struct OpenArgs {
    /// The task's name, its id, or the id's first four or more characters
    id: String,
    /// The name of the endpoint to open [default: the task's only endpoint; for a job that has none, its TensorBoard]
    endpoint: Option<String>,
    /// Print the link instead of opening a browser
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

/// Whether the task is not ready, but will become ready without anyone's help.
fn is_on_its_way_to_ready(task: &Task) -> bool {
    let is_queued = task.state() == TaskState::Queued && !task.reason().is_set_aside();
    !task.ready && (is_queued || matches!(task.state(), TaskState::Starting | TaskState::Running))
}

impl OpenArgs {
    /// Opens an endpoint of the task in a browser. For a task with no endpoint, the command instead logs in with SSH if
    /// the task is a shell, or opens the task's TensorBoard if it has one.
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let mut task = client.get_task(&self.id).await?;
        // A job's own TensorBoard can be open before the job runs.
        if is_on_its_way_to_ready(&task) && (task.kind() != TaskKind::Job || !task.ports().is_empty()) {
            print::stderr_line(format_args!("Waiting for {} to be ready.", abbreviate_id(&task.id)));
            task = client.poll_task_until(&task.id, |task| !is_on_its_way_to_ready(task)).await?;
        }
        let has_no_endpoint = self.endpoint.is_none() && task.ports().is_empty();
        if has_no_endpoint && task.kind() == TaskKind::Shell && task.ready && !self.print {
            return OpenSshLogin::prepare(client, &PassphraseFlag::default()).await?.run_ssh(&task.id, "", &[]).await;
        }

        let opens_tensorboard = has_no_endpoint && !task.tensorboard_id.is_empty();
        if opens_tensorboard && client.get_task(&task.tensorboard_id).await.is_err_and(|error| error.is_not_found()) {
            let problem = "the job's TensorBoard is deleted, or is not shared with you";
            return Err(CliError::Message(format!(
                "{problem}; start your own: yard tensorboard start --job {}",
                abbreviate_id(&task.id)
            )));
        }
        let id = if opens_tensorboard { task.tensorboard_id } else { task.id };
        open_or_print_link(client, &self.global_flags, id, self.endpoint.clone().unwrap_or_default(), self.print).await
    }
}

/// Asks the server for a single-use link to an endpoint, and opens it in a browser. The link is printed instead if
/// `print_only` is set, if the output is JSON, or if no browser can be opened.
pub async fn open_or_print_link(
    client: &ApiClient,
    global_flags: &GlobalFlags,
    task_id: String,
    endpoint: String,
    print_only: bool,
) -> Result<ExitCode> {
    let new_link_hint = format!("For a new link: yard open {} {endpoint}", abbreviate_id(&task_id));
    let link =
        client.check_reply(client.tasks().create_open_link(CreateOpenLinkRequest { task_id, endpoint }).await)?;
    if !print_only && !global_flags.is_json() && open_in_browser(&link.url) {
        print::stderr_line("Opened the link in your browser.");
        return Ok(ExitCode::SUCCESS);
    }

    let code = global_flags.print_reply(&link, |link| link.url.clone())?;
    if stdout().is_terminal() {
        let until = print::format_local_time(link.expire_time, "%H:%M:%S");
        print::stderr_line(format_args!("The link works once, until {until}. {}", new_link_hint.trim_end()));
    }
    Ok(code)
}

/// The subcommands of `yard endpoint`.
#[derive(clap::Subcommand)]
pub enum EndpointCommand {
    /// Give a name to an HTTP port of a task, so that `yard open ID NAME` opens it
    Add {
        /// The task's name, its id, or the id's first four or more characters
        id: String,
        /// A name for the endpoint, of up to 24 lower-case letters, digits and dashes
        name: String,
        /// The port that the task's program listens on
        port: i32,
        /// The replica (one pod or process of the task) that has the port, such as main-0 [default: the first]
        #[arg(long, value_name = "NAME")]
        replica: Option<String>,
        /// Also make the port reachable by anyone, with no login, through a Kubernetes Service of this type
        #[arg(long, value_name = "TYPE", value_parser = SERVICE_TYPES)]
        expose: Option<String>,
    },
    /// Remove an endpoint from a task, with the Service that exposes it. The task's program is left alone
    Remove {
        /// The task's name, its id, or the id's first four or more characters
        id: String,
        /// The endpoint's name
        name: String,
    },
    /// List a task's endpoints
    List {
        /// The task's name, its id, or the id's first four or more characters
        id: String,
    },
}

fn endpoints_table<'a>(endpoints: impl IntoIterator<Item = &'a Endpoint>) -> String {
    let row = |endpoint: &Endpoint| {
        let state = endpoint.state().as_str_name().trim_start_matches("ENDPOINT_STATE_").to_owned();
        let Endpoint { name, replica, node, port, url, message, .. } = endpoint.clone();
        [name, state, replica, node, port.to_string(), url, message]
    };
    format_table(["NAME", "STATE", "REPLICA", "NODE", "PORT", "URL", "MESSAGE"], endpoints.into_iter().map(row))
}

impl ExecutableSubcommand for EndpointCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        match self {
            Self::Add { id, name, port, replica, expose } => {
                let port = Some(Port { name: Some(name), port: Some(port), replica, expose });
                let reply = client.check_reply(client.jobs().add_endpoint(AddEndpointRequest { id, port }).await)?;
                global_flags.print_reply(&reply, |reply| endpoints_table(&reply.endpoint))
            }
            Self::Remove { id, name } => {
                let reply = client.jobs().remove_endpoint(RemoveEndpointRequest { id, name: name.clone() }).await;
                global_flags.print_deleted(&client.check_reply(reply)?, "endpoint", &name)
            }
            Self::List { id } => {
                let reply = client.check_reply(client.jobs().list_endpoints(ListEndpointsRequest { id }).await)?;
                global_flags.print_reply(&reply, |reply| endpoints_table(&reply.endpoints))
            }
        }
    }
}
