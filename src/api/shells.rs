//! ShellService.

use std::sync::Arc;

use getrandom::SysRng;
use tonic::Request;

use super::{Api, Reply, reply, split, submit::Launch};
use crate::{
    domain::{
        Error, Result,
        access::Command,
        error::{AtField, require},
        ssh,
    },
    proto::{shell_service_server::ShellService, *},
};

const KIND: TaskKind = TaskKind::Shell;
const MAX_PASSPHRASE_BYTES: usize = 1024;

pub struct Shells(pub Arc<Api>);

impl Shells {
    fn shell(&self, task: Task) -> Shell {
        Shell { task: Some(task), host_key: self.0.gateway.public_host_key() }
    }
}

/// The public key that the shell is to accept, and the private one if we have made the pair.
async fn keys(given: &str, passphrase: String, validate_only: bool) -> Result<(String, String)> {
    require(passphrase.len() <= MAX_PASSPHRASE_BYTES, || "is longer than the limit of 1Ki".into()).at("passphrase")?;
    if !given.trim().is_empty() {
        require(passphrase.is_empty(), || "is only for a key that the server makes".into()).at("passphrase")?;
        return Ok((ssh::public_text(&ssh::public_key(given).at("public_key")?), String::new()));
    } else if validate_only {
        return Ok(Default::default());
    }
    let make = move || {
        let key = ssh::new_key(&mut SysRng)?;
        Ok((ssh::public_text(key.public_key()), ssh::private_text(&key, &passphrase, &mut SysRng)?))
    };
    tokio::task::spawn_blocking(make).await.map_err(Error::internal)?.map_err(Error::Internal)
}

#[tonic::async_trait]
impl ShellService for Shells {
    async fn launch_shell(&self, request: Request<LaunchShellRequest>) -> Reply<LaunchShellResponse> {
        let (caller, LaunchShellRequest { spec, request_id, validate_only, public_key, passphrase }) = split(request)?;
        let launch = Launch::new(KIND, spec, request_id, validate_only);
        let keys = keys(&public_key, passphrase, validate_only).await;
        let (public, private) = if validate_only { keys } else { self.0.audited(launch.deed(&caller), keys).await }?;
        let task = self.0.launch(&caller, Launch { ssh_public_key: public.clone(), ..launch }).await?;
        // The shell of a repeated request has the key of the first.
        let private_key = if task.ssh_public_key == public { private } else { String::new() };
        reply(LaunchShellResponse { shell: Some(self.shell(task)), private_key })
    }

    async fn get_shell(&self, request: Request<GetShellRequest>) -> Reply<GetShellResponse> {
        let (caller, request) = split(request)?;
        let task = self.0.get(&caller, Some(KIND), &request.id, request.last_attempt).await?;
        reply(GetShellResponse { shell: Some(self.shell(task)) })
    }

    async fn list_shells(&self, request: Request<ListShellsRequest>) -> Reply<ListShellsResponse> {
        let (caller, ListShellsRequest { page_size, page_token, filter }) = split(request)?;
        let (tasks, next_page_token) =
            self.0.list(&caller, Some(KIND), filter.unwrap_or_default(), page_size, &page_token).await?;
        reply(ListShellsResponse { shells: tasks.into_iter().map(|task| self.shell(task)).collect(), next_page_token })
    }

    async fn kill_shell(&self, request: Request<KillShellRequest>) -> Reply<KillShellResponse> {
        let (caller, request) = split(request)?;
        let task = self.0.order(&caller, Some(KIND), &request.id, Command::Kill).await?;
        reply(KillShellResponse { shell: Some(self.shell(task)) })
    }
}
