//! AclService.

use std::sync::Arc;

use tonic::Request;

use super::{Api, Reply, reply, split};
use crate::{
    domain::{
        Result,
        access::{Caller, TaskHead},
        edit::Editor,
        error::{AtField, require},
        id::position,
        spec::check_line,
    },
    proto::{acl_service_server::AclService, *},
};

pub struct Acl(pub Arc<Api>);

fn one_place(scope: &Scope, field: &str) -> Result<()> {
    let given = [scope.cluster, !scope.virtual_cluster.is_empty(), !scope.task_id.is_empty()];
    let is_one = given.into_iter().filter(|is_set| *is_set).count() == 1;
    require(is_one, || "set exactly one of `cluster`, `virtual_cluster` and `task_id`".into()).at(field)
}

impl Acl {
    /// The task that the scope of a read names, if it names one. A read may leave its scope out.
    async fn task(&self, caller: &Caller, scope: &Scope) -> Result<Option<TaskHead>> {
        if *scope != Scope::default() {
            one_place(scope, "scope")?;
        }
        match scope.task_id.as_str() {
            "" => Ok(None),
            id => self.0.access.task(caller, None, "scope.task_id", id).await.map(Some),
        }
    }

    /// `field` is where the request has the entry's scope.
    async fn change(
        &self,
        caller: &Caller,
        (field, ace): (&'static str, Ace),
        rule: impl FnOnce(&mut Editor, Ace, Option<&TaskHead>) -> Result<Ace> + Send + 'static,
    ) -> Result<Option<Ace>> {
        let scope = ace.scope.clone().unwrap_or_default();
        let checked = one_place(&scope, field);
        let (task, deed) = if checked.is_err() || scope.task_id.is_empty() {
            (None, caller.deed(ace.words()).within(caller.directory().vc(&scope.virtual_cluster)))
        } else {
            let target = |task_id| Ace { scope: Some(Scope { task_id, ..Scope::default() }), ..ace.clone() }.words();
            let (task, deed) = self.0.aim(caller, None, (&format!("{field}.task_id"), &scope.task_id), target).await?;
            (Some(task), deed)
        };
        let rule = move |editor: &mut Editor| checked.and_then(|()| rule(editor, ace, task.as_ref()));
        self.0.edit(caller, deed, rule).await.map(Some)
    }
}

#[tonic::async_trait]
impl AclService for Acl {
    async fn set_ace(&self, request: Request<SetAceRequest>) -> Reply<SetAceResponse> {
        let (caller, SetAceRequest { ace }) = split(request)?;
        let ace = ace.unwrap_or_default();
        let known = ace.who().into_iter().try_for_each(|name| self.0.access.sources.check_provider(name));
        let rule = |editor: &mut Editor, ace, task: Option<&TaskHead>| {
            editor.set_ace(ace, task).and_then(|ace| known.map(|()| ace).at("ace.principal"))
        };
        reply(SetAceResponse { ace: self.change(&caller, ("ace.scope", ace), rule).await? })
    }

    async fn delete_ace(&self, request: Request<DeleteAceRequest>) -> Reply<DeleteAceResponse> {
        let (caller, DeleteAceRequest { principal, scope, level }) = split(request)?;
        let ace = ("scope", Ace { principal, scope, level, ..Ace::default() });
        let ace = self.change(&caller, ace, |editor, ace, task| editor.delete_ace(ace, task)).await?;
        reply(DeleteAceResponse { ace, running_jobs: self.0.running_jobs_of_removed_users(&caller).await? })
    }

    async fn list_aces(&self, request: Request<ListAcesRequest>) -> Reply<ListAcesResponse> {
        let (caller, ListAcesRequest { page_size, page_token, scope }) = split(request)?;
        let scope = scope.unwrap_or_default();
        let aces = caller.aces(&scope, self.task(&caller, &scope).await?.as_ref())?;
        let (aces, next_page_token) = self.0.page(aces, page_size, &page_token)?;
        reply(ListAcesResponse { aces, next_page_token })
    }

    async fn check_access(&self, request: Request<CheckAccessRequest>) -> Reply<CheckAccessResponse> {
        let (caller, CheckAccessRequest { user, scope, level }) = split(request)?;
        let unknown = |_| format!("{level} is not a level; give USER, COLLABORATOR or ADMIN");
        let level = Level::try_from(level).map_err(unknown).at("level")?;
        let scope = scope.unwrap_or_default();
        reply(caller.explain(&user, &scope.virtual_cluster, self.task(&caller, &scope).await?.as_ref(), level)?)
    }

    async fn list_audit_records(&self, request: Request<ListAuditRecordsRequest>) -> Reply<ListAuditRecordsResponse> {
        let (caller, ListAuditRecordsRequest { page_size, page_token, virtual_cluster, user }) = split(request)?;
        check_line(&user, 256).at("user")?;
        let (before, user) =
            (position(&page_token).at("page_token")?, Some(user.as_str()).filter(|user| !user.is_empty()));
        let (permit, rows) = (caller.may_audit(&virtual_cluster)?, self.0.page_rows(page_size)?);
        let (records, next) = self.0.store.audit_records(&permit, user, before, rows, self.0.limits.page_bytes).await?;
        reply(ListAuditRecordsResponse {
            records,
            next_page_token: next.map(|next| next.to_string()).unwrap_or_default(),
        })
    }
}
