//! Stores and deletes templates, which are partial specs that belong to a user, a virtual cluster or the cluster.

use super::{DirectoryEditor, check_below_limit};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        spec::{ParsedSpec, check_simple_name},
        tenancy::directory::KeyedMessage,
    },
    proto::{Template, TemplateScope},
};

pub(super) const MAX_TEMPLATES_PER_OWNER: usize = 200;

/// Checks a template's name and spec. The template's scope must have been filled in.
pub(super) fn validate_template(template: &Template) -> Result<()> {
    let spec = template.spec.clone().unwrap_or_default();
    check_simple_name(&template.name).at_field("name")?;
    require(spec.template.is_none(), || "a template cannot name another template".into()).at_field("spec.template")?;
    let is_personal = template.scope() == TemplateScope::User;
    require(is_personal || spec.virtual_cluster.is_none(), || {
        "only a user's own template may name a virtual cluster".into()
    })
    .at_field("spec.virtual_cluster")?;
    spec.check_reusable_as_template()
        .and_then(|()| ParsedSpec::parse_partial(spec).map(drop))
        .map_err(|error| error.under_field("spec"))
}

impl DirectoryEditor<'_> {
    /// Creates a template, or replaces the template with the same name and owner.
    pub fn put_template(&mut self, template: Template) -> Result<Template> {
        let template = self.authorize_template_scope(template)?;
        validate_template(&template).map_err(|error| error.under_field("template"))?;

        let owners_templates =
            self.directory.templates.values_under(&[template.scope().as_str(), template.owner_name()]);
        let other_count = owners_templates.filter(|other| other.name != template.name).count();
        check_below_limit(other_count, MAX_TEMPLATES_PER_OWNER, "templates")?;

        let stored = self.directory.templates.get_by_key(&template.key());
        let is_stale = !template.etag.is_empty()
            && stored.is_none_or(|stored| stored.etag != template.etag && stored.spec != template.spec);
        if is_stale {
            return Err(Error::StaleEtag(format!("template {}", template.name)));
        }
        Ok(self.edit.put(template))
    }

    /// Deletes the template that has the name, the scope and the virtual cluster of `template`.
    pub fn delete_template(&mut self, template: Template) -> Result<()> {
        let template = self.authorize_template_scope(template)?;
        self.edit.remove([self.caller.find_template(template.scope(), &template.virtual_cluster, &template.name)?]);
        Ok(())
    }

    /// Fills in the template's scope and owner, and checks that the caller may change the templates of that scope.
    fn authorize_template_scope(&self, mut template: Template) -> Result<Template> {
        let names_vc = !template.virtual_cluster.is_empty();
        let describe_unknown_scope =
            |_| format!("{} is not a scope; give USER, VIRTUAL_CLUSTER or CLUSTER", template.scope);
        match TemplateScope::try_from(template.scope).map_err(describe_unknown_scope).at_field("scope")? {
            TemplateScope::Unspecified | TemplateScope::User if !names_vc => template.set_scope(TemplateScope::User),
            TemplateScope::Unspecified | TemplateScope::VirtualCluster => {
                let vc = self.caller.require_vc_admin(&template.virtual_cluster, "change its templates")?;
                template.set_scope(TemplateScope::VirtualCluster);
                template.virtual_cluster = vc.name().to_owned();
            }
            TemplateScope::Cluster if !names_vc => {
                self.caller.require_cluster_admin("change the cluster's templates")?
            }
            _ => return Err(Error::invalid("virtual_cluster", "is allowed only with the scope VIRTUAL_CLUSTER")),
        }
        Ok(Template { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..template })
    }
}
