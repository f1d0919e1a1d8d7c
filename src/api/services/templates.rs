//! TemplateService.

use std::sync::Arc;

use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response},
    domain::{
        base::error::AtField,
        tenancy::{access::Caller, audit::AuditEntry},
    },
    proto::{template_service_server::TemplateService, *},
};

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
        let (deed, size) = (
            template_audit_entry(&caller, &template),
            template.spec.iter().try_for_each(|spec| self.0.check_spec_size(spec)),
        );
        let put = self.0.edit_directory(&caller, deed, |editor| {
            size.at_field("template.spec").and_then(|()| editor.put_template(template))
        });
        ok_response(PutTemplateResponse { template: Some(put.await?) })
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
        let which = Template { name, scope, virtual_cluster, ..Template::default() };
        self.0
            .edit_directory(&caller, template_audit_entry(&caller, &which), |editor| editor.delete_template(which))
            .await?;
        ok_response(DeleteTemplateResponse {})
    }
}
