//! Templates.

use super::{DirectoryEditor, check_below_limit};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        spec::{ParsedSpec, check_simple_name},
    },
    proto::{Template, TemplateScope},
};

const MAX_TEMPLATES_PER_OWNER: usize = 200;

impl DirectoryEditor<'_> {
    pub fn put_template(&mut self, given: Template) -> Result<Template> {
        let template = self.authorize_template_scope(given)?;
        let spec = template.spec.clone().unwrap_or_default();
        check_simple_name(&template.name).at_field("template.name")?;
        require(spec.template.is_none(), || "a template cannot name another".into())
            .at_field("template.spec.template")?;
        let own = template.scope() == TemplateScope::User;
        require(own || spec.virtual_cluster.is_none(), || "only a user's own template may name one".into())
            .at_field("template.spec.virtual_cluster")?;
        spec.check_reusable_as_template()
            .and_then(|()| ParsedSpec::parse_partial(spec))
            .map_err(|error| error.under_field("template.spec"))?;

        let beside = self.directory.templates.values_under(&[template.scope().as_str(), template.owner_name()]);
        check_below_limit(
            beside.filter(|other| other.name != template.name).count(),
            MAX_TEMPLATES_PER_OWNER,
            "templates",
        )?;
        Ok(self.edit.put(template))
    }

    /// Only the name, the scope and the virtual cluster of `which` count.
    pub fn delete_template(&mut self, which: Template) -> Result<()> {
        let which = self.authorize_template_scope(which)?;
        self.edit.remove([self.caller.find_template(which.scope(), &which.virtual_cluster, &which.name)?]);
        Ok(())
    }

    /// Settles whose it is, and checks that the caller may write there.
    fn authorize_template_scope(&self, mut template: Template) -> Result<Template> {
        let named = !template.virtual_cluster.is_empty();
        let unknown = |_| format!("{} is not a scope; give USER, VIRTUAL_CLUSTER or CLUSTER", template.scope);
        match TemplateScope::try_from(template.scope).map_err(unknown).at_field("scope")? {
            TemplateScope::Unspecified | TemplateScope::User if !named => template.set_scope(TemplateScope::User),
            TemplateScope::Unspecified | TemplateScope::VirtualCluster => {
                let vc = self.caller.require_vc_admin(&template.virtual_cluster, "change its templates")?;
                template.set_scope(TemplateScope::VirtualCluster);
                template.virtual_cluster = vc.name().to_owned();
            }
            TemplateScope::Cluster if !named => self.caller.require_cluster_admin("change the cluster's templates")?,
            _ => return Err(Error::invalid("virtual_cluster", "goes only with the scope VIRTUAL_CLUSTER")),
        }
        Ok(Template { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..template })
    }
}
