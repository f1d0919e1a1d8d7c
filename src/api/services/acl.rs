//! Implements AclService: access control entries (ACEs), checks of access, and the audit log.

use std::sync::Arc;

use futures::TryStreamExt;
use tonic::Request;

use crate::{
    api::{
        Api, RpcResult, caller_and_message, ok_response, output_account,
        streams::{ResponseStream, audit},
    },
    auth::{LookupMatches, LookupTarget},
    domain::{
        Result,
        base::{
            error::{AtField, require},
            id::parse_cursor,
            text::check_single_line,
        },
        tenancy::{
            access::{Caller, TaskIdentity},
            edit::DirectoryEditor,
        },
    },
    proto::{acl_service_server::AclService, *},
    store::SweepJobOrder,
};

/// The handlers of AclService.
pub struct AclApi(pub Arc<Api>);

/// Checks that `scope` names exactly one thing: the cluster, a virtual cluster or a task.
fn check_single_scope(scope: &Scope, field: &str) -> Result<()> {
    let choices = [scope.cluster, !scope.virtual_cluster.is_empty(), !scope.task_id.is_empty()];
    let has_one_choice = choices.into_iter().filter(|is_set| *is_set).count() == 1;
    require(has_one_choice, || "set exactly one of `cluster`, `virtual_cluster` and `task_id`".into()).at_field(field)
}

impl AclApi {
    /// Resolves the task that a read request's scope names, if it names a task. A read may leave its scope out.
    async fn task_of_scope(&self, caller: &Caller, scope: &Scope) -> Result<Option<TaskIdentity>> {
        if *scope != Scope::default() {
            check_single_scope(scope, "scope")?;
        }
        match scope.task_id.as_str() {
            "" => Ok(None),
            id => self.0.access.resolve_task(caller, None, "scope.task_id", id).await.map(Some),
        }
    }

    /// Resolves the task that the scope of `ace` names, if any, and commits `edit`, which sets or deletes `ace`.
    /// `field` names the request's field that holds the scope.
    async fn edit_ace(
        &self,
        caller: &Caller,
        (field, ace): (&'static str, Ace),
        edit: impl FnOnce(&mut DirectoryEditor, Ace, Option<&TaskIdentity>) -> Result<Ace> + Send + 'static,
    ) -> Result<Option<Ace>> {
        let scope = ace.scope.clone().unwrap_or_default();
        let scope_check = check_single_scope(&scope, field);
        let (task, audit_entry) = if scope_check.is_err() || scope.task_id.is_empty() {
            (None, caller.audit_entry(ace.audit_target()).in_vc(caller.directory().vc(&scope.virtual_cluster)))
        } else {
            let describe_target =
                |task_id| Ace { scope: Some(Scope { task_id, ..Scope::default() }), ..ace.clone() }.audit_target();
            let (task, audit_entry) = self
                .0
                .resolve_task_with_audit_entry(
                    caller,
                    None,
                    (&format!("{field}.task_id"), &scope.task_id),
                    describe_target,
                )
                .await?;
            (Some(task), audit_entry)
        };
        let edit = move |editor: &mut DirectoryEditor| scope_check.and_then(|()| edit(editor, ace, task.as_ref()));
        self.0.edit_directory(caller, audit_entry, edit).await.map(Some)
    }

    /// Finds the jobs of the sweep `sweep_id`, and commits `edit`, which sets or deletes `ace` on those jobs. Returns
    /// the number of jobs that `edit` has reported.
    async fn edit_ace_on_sweep(
        &self,
        caller: &Caller,
        sweep_id: &str,
        ace: Ace,
        edit: impl FnOnce(&mut DirectoryEditor, &Ace, &[TaskIdentity]) -> Result<usize> + Send + 'static,
    ) -> Result<i32> {
        let matches = self.0.access.find_matches(caller, LookupTarget::Sweep, "sweep_id", sweep_id).await;
        let describe_target = |id| format!("{} on sweep {id}", ace.describe_level_and_principal());
        let select = LookupMatches::only_visible_match;
        let (sweep, audit_entry) =
            self.0.select_task_and_audit_entry(caller, matches, select, sweep_id, describe_target).await?;

        let pages = self.0.store.sweep_job_pages(caller.authorize_read(&sweep)?, SweepJobOrder::OldestFirst);
        let jobs = Vec::from_iter(pages.try_concat().await?.into_iter().map(|job| sweep.job_identity(job.id)));
        let edit = move |editor: &mut DirectoryEditor| {
            require(ace.scope.is_none(), || "give either a scope or `sweep_id`, not both".into())
                .at_field("sweep_id")?;
            edit(editor, &ace, &jobs)
        };
        Ok(self.0.edit_directory(caller, audit_entry, edit).await? as i32)
    }
}

#[tonic::async_trait]
impl AclService for AclApi {
    type WatchAuditRecordsStream = ResponseStream<WatchAuditRecordsResponse>;

    async fn set_ace(&self, request: Request<SetAceRequest>) -> RpcResult<SetAceResponse> {
        let (caller, SetAceRequest { ace, sweep_id }) = caller_and_message(request)?;
        let ace = ace.unwrap_or_default();
        let provider_check = ace
            .user_and_group()
            .into_iter()
            .try_for_each(|name| self.0.access.identity_sources.check_provider_name(name));
        if !sweep_id.is_empty() {
            let edit = |editor: &mut DirectoryEditor, ace: &Ace, jobs: &[TaskIdentity]| {
                editor.set_ace_on_jobs(ace, jobs)?;
                provider_check.at_field("ace.principal")?;
                Ok(jobs.len())
            };
            let job_count = self.edit_ace_on_sweep(&caller, &sweep_id, ace.clone(), edit).await?;
            let ace = Ace { principal: ace.principal, level: ace.level, ..Ace::default() };
            return ok_response(SetAceResponse { ace: Some(ace), job_count });
        }

        let edit = |editor: &mut DirectoryEditor, ace, task: Option<&TaskIdentity>| {
            let ace = editor.set_ace(ace, task)?;
            provider_check.at_field("ace.principal")?;
            Ok(ace)
        };
        ok_response(SetAceResponse { ace: self.edit_ace(&caller, ("ace.scope", ace), edit).await?, job_count: 0 })
    }

    async fn delete_ace(&self, request: Request<DeleteAceRequest>) -> RpcResult<DeleteAceResponse> {
        let (caller, DeleteAceRequest { principal, scope, level, sweep_id }) = caller_and_message(request)?;
        let ace = Ace { principal, scope, level, ..Ace::default() };
        if !sweep_id.is_empty() {
            let edit = |editor: &mut DirectoryEditor, ace: &Ace, jobs: &[_]| editor.delete_ace_from_jobs(ace, jobs);
            let job_count = self.edit_ace_on_sweep(&caller, &sweep_id, ace.clone(), edit).await?;
            return ok_response(DeleteAceResponse { ace: Some(ace), running_jobs: Vec::new(), job_count });
        }

        let ace = self.edit_ace(&caller, ("scope", ace), |editor, ace, task| editor.delete_ace(ace, task)).await?;
        let running_jobs = self.0.running_jobs_of_removed_users(&caller).await?;
        ok_response(DeleteAceResponse { ace, running_jobs, job_count: 0 })
    }

    async fn list_aces(&self, request: Request<ListAcesRequest>) -> RpcResult<ListAcesResponse> {
        let (caller, ListAcesRequest { page_size, page_token, scope }) = caller_and_message(request)?;
        let scope = scope.unwrap_or_default();
        let aces = caller.list_aces(&scope, self.task_of_scope(&caller, &scope).await?.as_ref())?;
        let (aces, next_page_token) = self.0.paginate(aces, page_size, &page_token)?;
        ok_response(ListAcesResponse { aces, next_page_token })
    }

    async fn check_access(&self, request: Request<CheckAccessRequest>) -> RpcResult<CheckAccessResponse> {
        let (caller, CheckAccessRequest { user, scope, level }) = caller_and_message(request)?;
        let unknown_level = |_| format!("{level} is not a level; give USER, COLLABORATOR or ADMIN");
        let level = Level::try_from(level).map_err(unknown_level).at_field("level")?;
        let scope = scope.unwrap_or_default();
        let task = self.task_of_scope(&caller, &scope).await?;
        ok_response(caller.explain_access(&user, &scope.virtual_cluster, task.as_ref(), level)?)
    }

    async fn list_audit_records(
        &self,
        request: Request<ListAuditRecordsRequest>,
    ) -> RpcResult<ListAuditRecordsResponse> {
        let (caller, ListAuditRecordsRequest { page_size, page_token, virtual_cluster, user }) =
            caller_and_message(request)?;
        check_single_line(&user, 256).at_field("user")?;
        let user = Some(user.as_str()).filter(|user| !user.is_empty());
        let before = parse_cursor(&page_token).at_field("page_token")?;
        let permit = caller.authorize_audit_log(&virtual_cluster)?;
        let max_rows = self.0.effective_page_size(page_size)?;

        let (records, next) =
            self.0.store.list_audit_records(&permit, user, before, max_rows, self.0.limits.page_bytes).await?;
        ok_response(ListAuditRecordsResponse {
            records,
            next_page_token: next.map(|next| next.to_string()).unwrap_or_default(),
        })
    }

    async fn watch_audit_records(
        &self,
        request: Request<WatchAuditRecordsRequest>,
    ) -> RpcResult<Self::WatchAuditRecordsStream> {
        let output = output_account(&request)?;
        let (caller, request) = caller_and_message(request)?;
        ok_response(audit::watch_audit_records(&self.0, &caller, output, request).await?)
    }
}
