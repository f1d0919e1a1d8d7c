//! Implements TemplateService. A template is a named task spec that belongs to the cluster, to a virtual cluster or to
//! a user.

use std::sync::Arc;

use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response},
    domain::{
        base::error::AtField,
        submit::launch_checks::check_spec_size,
        tenancy::{access::Caller, audit::AuditEntry, edit::DirectoryEditor},
    },
    proto::{template_service_server::TemplateService, *},
};

/// The handlers of TemplateService.
pub struct TemplateApi(pub Arc<Api>);

fn template_audit_entry(caller: &Caller, template: &Template) -> AuditEntry {
    let Template { name, virtual_cluster, .. } = template;
    match template.scope() {
        TemplateScope::Cluster => caller.audit_entry(format!("template {name} of the cluster")),
        TemplateScope::Unspecified | TemplateScope::User if virtual_cluster.is_empty() => {
            caller.audit_entry(format!("template {name} of user {}", caller.user()))
        }
        _ => caller.audit_entry_in_vc(virtual_cluster, format!("template {name}")),
    }
}

#[tonic::async_trait]
impl TemplateService for TemplateApi {
    async fn put_template(&self, request: Request<PutTemplateRequest>) -> RpcResult<PutTemplateResponse> {
        let (caller, PutTemplateRequest { template }) = caller_and_message(request)?;
        let template = template.unwrap_or_default();
        let audit_entry = template_audit_entry(&caller, &template);
        let size_check = template.spec.iter().try_for_each(|spec| check_spec_size(spec, &self.0.limits));
        let edit = |editor: &mut DirectoryEditor| {
            size_check.at_field("template.spec")?;
            editor.put_template(template)
        };
        let template = self.0.edit_directory(&caller, audit_entry, edit).await?;
        ok_response(PutTemplateResponse { template: Some(template) })
    }

    async fn get_template(&self, request: Request<GetTemplateRequest>) -> RpcResult<GetTemplateResponse> {
        let (caller, request) = caller_and_message(request)?;
        let template = caller.find_template(request.scope(), &request.virtual_cluster, &request.name)?;
        ok_response(GetTemplateResponse { template: Some(template.clone()) })
    }

    async fn list_templates(&self, request: Request<ListTemplatesRequest>) -> RpcResult<ListTemplatesResponse> {
        let (caller, ListTemplatesRequest { page_size, page_token, virtual_cluster }) = caller_and_message(request)?;
        let (templates, next_page_token) =
            self.0.paginate(caller.list_templates(&virtual_cluster)?, page_size, &page_token)?;
        ok_response(ListTemplatesResponse { templates, next_page_token })
    }

    async fn delete_template(&self, request: Request<DeleteTemplateRequest>) -> RpcResult<DeleteTemplateResponse> {
        let (caller, DeleteTemplateRequest { name, scope, virtual_cluster }) = caller_and_message(request)?;
        let template = Template { name, scope, virtual_cluster, ..Template::default() };
        let audit_entry = template_audit_entry(&caller, &template);
        self.0.edit_directory(&caller, audit_entry, |editor| editor.delete_template(template)).await?;
        ok_response(DeleteTemplateResponse {})
    }
}
