//! `yard forward`, and the tunnel that SSH uses too.

use std::{net::Ipv4Addr, process::ExitCode};

use futures::{StreamExt, future::ready, stream};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    cli::{
        ApiClient, CliError, Result,
        output::{print, print::abbreviate_id},
        report_error,
    },
    proto::{ExecRequest, Task, TaskKind, TunnelRequest},
};

use super::exec::{ReplicaArgs, read_chunks};

#[derive(clap::Args)]
pub struct ForwardArgs {
    #[command(flatten)]
    pub which: ReplicaArgs,
    /// The task's port, after the one to listen on here if that differs; 0 takes any that is free [default: that of
    /// Jupyter, of TensorBoard, or of its only endpoint]

    #[arg(value_name = "[LOCAL:]PORT", value_parser = parse_port_pair)]
    ports: Option<(u16, u16)>,
}

fn parse_port_pair(text: &str) -> std::result::Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let ports = local.parse().ok().zip(remote.parse().ok().filter(|port| *port > 0));
    ports.ok_or("write a port such as 8888, or two such as 9000:8888")
}

impl ForwardArgs {
    /// The port to listen on, the task's port, and its replica.
    fn resolve_ports_and_replica(&self, task: &Task) -> Result<(u16, u16, String)> {
        let named = &self.which.replica;
        if let Some((local, port)) = self.ports {
            return Ok((local, port, named.clone()));
        }
        let port = task.find_port("").map_err(|_| {
            let (id, has) =
                (abbreviate_id(&task.id), if task.ports().is_empty() { "no endpoint" } else { "several endpoints" });
            CliError::Message(format!("task {id} has {has}; name the port, as in `yard forward {id} 8000`"))
        })?;
        Ok((0, port.number(), if named.is_empty() { port.replica() } else { named }.to_owned()))
    }

    /// Runs until it is interrupted. Each connection finds the attempt that runs at that moment.
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let task = client.get_task(&self.which.id).await?;
        if task.state().has_ended() {
            return Err(CliError::Message(format!(
                "task {} is {}, so it has no ports",
                task.id,
                task.state().as_str()
            )));
        }
        let (local, port, replica) = self.resolve_ports_and_replica(&task)?;
        let taken = |error| {
            CliError::Message(format!("cannot listen on port {local}: {error}; choose another, as in 0:{port}"))
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.map_err(taken)?;
        print::stdout_line(listener.local_addr()?)?;
        print::stderr_line(format_args!(
            "That leads to port {port} of {}, for anyone on this machine. Ctrl-C ends it.",
            abbreviate_id(&task.id)
        ));
        if task.kind() == TaskKind::Notebook && task.builtin_port().is_some_and(|own| own.number() == port) {
            let token = fetch_jupyter_token(client, &task).await?;
            print::stderr_line(format_args!(
                "Open http://{}/?token={}",
                listener.local_addr()?,
                print::sanitize_for_terminal(&token)
            ));
        }
        let first = TunnelRequest { task_id: task.id, replica, port: port.into(), ..TunnelRequest::default() };
        let sockets = stream::poll_fn(|context| listener.poll_accept(context).map(Some)).filter_map(async |accepted| {
            if let Err(error) = &accepted {
                print::stderr_line(format_args!("Cannot accept a connection: {error}"));
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
            accepted.ok()
        });
        let carry = async |(socket, _)| match tunnel_socket(client, first.clone(), socket).await {
            // The program on this side has hung up.
            Ok(()) | Err(CliError::Output(_)) => {}
            Err(failure) => drop(report_error(&failure)),
        };
        sockets.for_each_concurrent(None, carry).await;
        Err(CliError::Message("cannot accept connections any more".into()))
    }
}

/// Past the gateway nothing adds it.
async fn fetch_jupyter_token(client: &ApiClient, notebook: &Task) -> Result<String> {
    let command = ["/bin/sh", "-c", r#"printf %s "$JUPYTER_TOKEN""#].map(str::to_owned).into();
    let request = ExecRequest { task_id: notebook.id.clone(), command, ..ExecRequest::default() };
    let (mut replies, mut token) =
        (client.check_reply(client.tasks().exec(stream::iter([request])).await)?, Vec::new());
    while let Some(reply) = replies.message().await.map_err(|status| client.rpc_error(status))? {
        token.extend(reply.stdout);
    }
    Ok(String::from_utf8_lossy(&token).into_owned())
}

async fn tunnel_socket(client: &ApiClient, first: TunnelRequest, socket: TcpStream) -> Result<()> {
    socket.set_nodelay(true)?;
    let (from, to) = socket.into_split();
    run_tunnel(client, first, from, to).await
}

/// One tunnel, to its end.
pub async fn run_tunnel(
    client: &ApiClient,
    first: TunnelRequest,
    from: impl AsyncRead + Send + 'static,
    mut to: impl AsyncWrite + Unpin,
) -> Result<()> {
    let (input, broken) = read_chunks(from);
    // Ends the input with the output, or the socket would stay open for a peer that says no more.
    let (input, stop) = stream::abortable(input.map(|data| TunnelRequest { data, ..TunnelRequest::default() }));
    let copy = async {
        let mut replies = client.check_reply(client.tasks().tunnel(stream::once(ready(first)).chain(input)).await)?;
        while let Some(reply) = replies.message().await.map_err(|status| client.rpc_error(status))? {
            to.write_all(&reply.data).await?;
            if reply.finished { to.shutdown().await } else { to.flush().await }?;
        }
        Ok(())
    };
    let outcome = tokio::select! { outcome = copy => outcome, error = broken => Err(error.into()) };
    stop.abort();
    outcome
}
