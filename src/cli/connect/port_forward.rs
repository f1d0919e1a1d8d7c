//! Implements `yard forward`, which tunnels a port of this machine to a port of a task.

use std::{net::Ipv4Addr, process::ExitCode};

use futures::{StreamExt, stream};
use tokio::net::{TcpListener, TcpStream};

use crate::{
    cli::{
        ApiClient, CliError, Result,
        client::relay::run_tunnel,
        input::replica_args::ReplicaArgs,
        output::{print, print::abbreviate_id},
        report_error,
    },
    proto::{ExecRequest, Task, TaskKind, TunnelRequest},
};

/// The arguments of `yard forward`.
#[derive(clap::Args)]
pub struct ForwardArgs {
    #[command(flatten)]
    pub target: ReplicaArgs,
    /// The task's port. Put LOCAL: before it to listen on a different port of this machine, or 0: for any free port
    /// [default: the port of Jupyter, of TensorBoard, or of the task's only endpoint]
    #[arg(value_name = "[LOCAL:]PORT", value_parser = parse_port_pair)]
    ports: Option<(u16, u16)>,
}

/// Parses `[LOCAL:]PORT` into the local port and the task's port.
fn parse_port_pair(text: &str) -> std::result::Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let ports = local.parse().ok().zip(remote.parse().ok().filter(|port| *port > 0));
    ports.ok_or("write a port such as 8888, or two such as 9000:8888")
}

impl ForwardArgs {
    /// Returns the local port to listen on (0 for any free port), the task's port, and the replica (one pod or process
    /// of the task) that has the port.
    fn resolve_ports_and_replica(&self, task: &Task) -> Result<(u16, u16, String)> {
        let named_replica = &self.target.replica;
        if let Some((local, port)) = self.ports {
            return Ok((local, port, named_replica.clone()));
        }
        let port = task.find_port("").map_err(|_| {
            let id = abbreviate_id(&task.id);
            let endpoints = if task.ports().is_empty() { "no endpoint" } else { "several endpoints" };
            CliError::Message(format!("task {id} has {endpoints}; name the port, as in `yard forward {id} 8000`"))
        })?;
        let replica = if named_replica.is_empty() { port.replica() } else { named_replica.as_str() };
        Ok((0, port.number(), replica.to_owned()))
    }

    /// Forwards connections until the process is interrupted. If the task is retried or resumed in the meantime, new
    /// connections go to its new run.
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let task = client.get_task(&self.target.id).await?;
        if task.state().has_ended() {
            return Err(CliError::Message(format!(
                "task {} is {}, so it has no ports",
                task.id,
                task.state().as_str()
            )));
        }

        let (local, port, replica) = self.resolve_ports_and_replica(&task)?;
        let listen_error = |error| {
            CliError::Message(format!(
                "cannot listen on port {local}: {error}; choose another local port, as in 0:{port}"
            ))
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.map_err(listen_error)?;
        print::stdout_line(listener.local_addr()?)?;
        print::stderr_line(format_args!(
            "Forwarding to port {port} of task {}, for anyone on this machine. Press Ctrl-C to stop.",
            abbreviate_id(&task.id)
        ));
        if task.kind() == TaskKind::Notebook && task.builtin_port().is_some_and(|builtin| builtin.number() == port) {
            let token = fetch_jupyter_token(client, &task).await?;
            print::stderr_line(format_args!(
                "Open http://{}/?token={}",
                listener.local_addr()?,
                print::sanitize_for_terminal(&token)
            ));
        }

        let first_request = TunnelRequest { task_id: task.id, replica, port: port.into(), ..TunnelRequest::default() };
        let sockets = stream::poll_fn(|context| listener.poll_accept(context).map(Some)).filter_map(async |accepted| {
            if let Err(error) = &accepted {
                print::stderr_line(format_args!("Cannot accept a connection: {error}"));
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
            accepted.ok()
        });
        let forward = async |(socket, _)| match tunnel_socket(client, first_request.clone(), socket).await {
            // An I/O error means that the local program closed its connection, which is not worth reporting.
            Ok(()) | Err(CliError::Output(_)) => {}
            Err(error) => drop(report_error(&error)),
        };
        sockets.for_each_concurrent(None, forward).await;
        Err(CliError::Message("cannot accept connections any more".into()))
    }
}

/// Reads a notebook's Jupyter token from the notebook's environment. The gateway, which is the server's HTTP proxy,
/// normally adds the token to each request, but a forwarded port bypasses the gateway.
async fn fetch_jupyter_token(client: &ApiClient, notebook: &Task) -> Result<String> {
    let command = ["/bin/sh", "-c", r#"printf %s "$JUPYTER_TOKEN""#].map(str::to_owned).into();
    let request = ExecRequest { task_id: notebook.id.clone(), command, ..ExecRequest::default() };
    let mut replies = client.check_reply(client.tasks().exec(stream::iter([request])).await)?;

    let mut token = Vec::new();
    while let Some(reply) = replies.message().await.map_err(|status| client.rpc_error(status))? {
        token.extend(reply.stdout);
    }
    Ok(String::from_utf8_lossy(&token).into_owned())
}

async fn tunnel_socket(client: &ApiClient, first_request: TunnelRequest, socket: TcpStream) -> Result<()> {
    socket.set_nodelay(true)?;
    let (reader, writer) = socket.into_split();
    run_tunnel(client, first_request, reader, writer).await
}
