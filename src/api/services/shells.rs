//! Implements ShellService: launching, reading and killing shells, which users reach by SSH.

use std::sync::Arc;

use getrandom::SysRng;
use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response, submit::SubmissionRequest},
    domain::{
        Error, Result,
        base::error::{AtField, require},
        submit::shell_spec_like_job,
        tenancy::{
            access::{Caller, TaskOperation},
            ssh,
        },
    },
    proto::{shell_service_server::ShellService, *},
};

const KIND: TaskKind = TaskKind::Shell;
const MAX_PASSPHRASE_BYTES: usize = 1024;

/// The handlers of ShellService.
pub struct ShellApi(pub Arc<Api>);

impl ShellApi {
    fn to_shell(&self, task: Task) -> Shell {
        Shell { task: Some(task), host_key: self.0.gateway.public_host_key() }
    }

    /// Returns the spec of a shell that is like the job `id`, with `changes` laid over it.
    async fn spec_like_job(&self, caller: &Caller, id: &str, changes: Option<TaskSpec>) -> Result<TaskSpec> {
        let api = &self.0;
        let describe = |id| format!("a shell like task {id}");
        let (job, audit_entry) =
            api.resolve_task_with_audit_entry(caller, Some(TaskKind::Job), ("like", id), describe).await?;
        let build_spec = async {
            let job = api.store.get_task(&caller.authorize_read(&job)?).await?;
            shell_spec_like_job(caller.user(), &job, changes.unwrap_or_default())
        };
        api.audit_if_refused(audit_entry, build_spec.await).await
    }
}

/// Returns the public key that the shell is to accept, and the matching private key.
///
/// If the caller gave a `public_key`, the private key is empty. Otherwise the server generates both keys, except that
/// with `validate_only` both are empty.
async fn parse_or_generate_ssh_keys(
    public_key: &str,
    passphrase: String,
    validate_only: bool,
) -> Result<(String, String)> {
    require(passphrase.len() <= MAX_PASSPHRASE_BYTES, || "is longer than the limit of 1Ki".into())
        .at_field("passphrase")?;
    if !public_key.trim().is_empty() {
        require(passphrase.is_empty(), || "is only for a key that the server makes".into()).at_field("passphrase")?;
        let key = ssh::parse_public_key(public_key).at_field("public_key")?;
        return Ok((ssh::format_public_key(&key), String::new()));
    }
    if validate_only {
        return Ok(Default::default());
    }

    let generate = move || {
        let key = ssh::generate_key(&mut SysRng)?;
        Ok((ssh::format_public_key(key.public_key()), ssh::format_private_key(&key, &passphrase, &mut SysRng)?))
    };
    tokio::task::spawn_blocking(generate).await.map_err(Error::internal)?.map_err(Error::Internal)
}

#[tonic::async_trait]
impl ShellService for ShellApi {
    async fn launch_shell(&self, request: Request<LaunchShellRequest>) -> RpcResult<LaunchShellResponse> {
        let (caller, LaunchShellRequest { spec, request_id, validate_only, public_key, passphrase, like }) =
            caller_and_message(request)?;
        let spec = if like.is_empty() { spec } else { Some(self.spec_like_job(&caller, &like, spec).await?) };
        let submission = SubmissionRequest::new(KIND, spec, request_id, validate_only);
        let keys = parse_or_generate_ssh_keys(&public_key, passphrase, validate_only).await;
        let (public, private) = if validate_only {
            keys?
        } else {
            self.0.audit_if_refused(submission.refusal_audit_entry(&caller), keys).await?
        };

        let task =
            self.0.submit_task(&caller, &SubmissionRequest { ssh_public_key: public.clone(), ..submission }).await?;
        // A repeated request returns the first request's shell, which does not accept the key that was generated now.
        let private_key = if task.ssh_public_key == public { private } else { String::new() };
        ok_response(LaunchShellResponse { shell: Some(self.to_shell(task)), private_key })
    }

    async fn get_shell(&self, request: Request<GetShellRequest>) -> RpcResult<GetShellResponse> {
        let (caller, request) = caller_and_message(request)?;
        let task = self.0.get_task(&caller, Some(KIND), &request.id, request.last_attempt).await?;
        ok_response(GetShellResponse { shell: Some(self.to_shell(task)) })
    }

    async fn list_shells(&self, request: Request<ListShellsRequest>) -> RpcResult<ListShellsResponse> {
        let (caller, ListShellsRequest { page_size, page_token, filter }) = caller_and_message(request)?;
        let (tasks, next_page_token) =
            self.0.list_tasks(&caller, Some(KIND), filter.unwrap_or_default(), page_size, &page_token).await?;
        ok_response(ListShellsResponse {
            shells: tasks.into_iter().map(|task| self.to_shell(task)).collect(),
            next_page_token,
        })
    }

    async fn kill_shell(&self, request: Request<KillShellRequest>) -> RpcResult<KillShellResponse> {
        let (caller, request) = caller_and_message(request)?;
        let task = self.0.apply_task_operation(&caller, Some(KIND), &request.id, TaskOperation::Kill).await?;
        ok_response(KillShellResponse { shell: Some(self.to_shell(task)) })
    }
}
