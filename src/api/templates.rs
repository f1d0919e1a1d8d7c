//! TemplateService.

use std::sync::Arc;

use tonic::Request;

use super::{Api, Reply, reply, split};
use crate::{
    domain::{access::Caller, audit::Deed, error::AtField},
    proto::{template_service_server::TemplateService, *},
};

pub struct Templates(pub Arc<Api>);

fn deed(caller: &Caller, template: &Template) -> Deed {
    let Template { name, virtual_cluster, .. } = template;
    match template.scope() {
        TemplateScope::Cluster => caller.deed(format!("template {name} of the cluster")),
        TemplateScope::Unspecified | TemplateScope::User if virtual_cluster.is_empty() => {
            caller.deed(format!("template {name} of user {}", caller.user()))
        }
        _ => caller.deed_in(virtual_cluster, format!("template {name}")),
    }
}

#[tonic::async_trait]
impl TemplateService for Templates {
    async fn put_template(&self, request: Request<PutTemplateRequest>) -> Reply<PutTemplateResponse> {
        let (caller, PutTemplateRequest { template }) = split(request)?;
        let template = template.unwrap_or_default();
        let (deed, size) =
            (deed(&caller, &template), template.spec.iter().try_for_each(|spec| self.0.check_size(spec)));
        let put =
            self.0.edit(&caller, deed, |editor| size.at("template.spec").and_then(|()| editor.put_template(template)));
        reply(PutTemplateResponse { template: Some(put.await?) })
    }

    async fn get_template(&self, request: Request<GetTemplateRequest>) -> Reply<GetTemplateResponse> {
        let (caller, request) = split(request)?;
        let template = caller.template(request.scope(), &request.virtual_cluster, &request.name)?;
        reply(GetTemplateResponse { template: Some(template.clone()) })
    }

    async fn list_templates(&self, request: Request<ListTemplatesRequest>) -> Reply<ListTemplatesResponse> {
        let (caller, ListTemplatesRequest { page_size, page_token, virtual_cluster }) = split(request)?;
        let (templates, next_page_token) = self.0.page(caller.templates(&virtual_cluster)?, page_size, &page_token)?;
        reply(ListTemplatesResponse { templates, next_page_token })
    }

    async fn delete_template(&self, request: Request<DeleteTemplateRequest>) -> Reply<DeleteTemplateResponse> {
        let (caller, DeleteTemplateRequest { name, scope, virtual_cluster }) = split(request)?;
        let which = Template { name, scope, virtual_cluster, ..Template::default() };
        self.0.edit(&caller, deed(&caller, &which), |editor| editor.delete_template(which)).await?;
        reply(DeleteTemplateResponse {})
    }
}
