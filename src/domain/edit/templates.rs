//! Templates.

use super::{Editor, within_limit};
use crate::{
    domain::{
        Error, Result,
        error::{AtField, require},
        spec::{Spec, check_word},
    },
    proto::{Template, TemplateScope},
};

const MAX_PER_HOLDER: usize = 200;

impl Editor<'_> {
    pub fn put_template(&mut self, given: Template) -> Result<Template> {
        let template = self.placed(given)?;
        let spec = template.spec.clone().unwrap_or_default();
        check_word(&template.name).at("template.name")?;
        require(spec.template.is_none(), || "a template cannot name another".into()).at("template.spec.template")?;
        let own = template.scope() == TemplateScope::User;
        require(own || spec.virtual_cluster.is_none(), || "only a user's own template may name one".into())
            .at("template.spec.virtual_cluster")?;
        spec.check_names_no_task()
            .and_then(|()| Spec::parse_part(spec))
            .map_err(|error| error.within("template.spec"))?;

        let beside = self.directory.templates.under(&[template.scope().word(), template.holder()]);
        within_limit(beside.filter(|other| other.name != template.name).count(), MAX_PER_HOLDER, "templates")?;
        Ok(self.edit.put(template))
    }

    /// Only the name, the scope and the virtual cluster of `which` count.
    pub fn delete_template(&mut self, which: Template) -> Result<()> {
        let which = self.placed(which)?;
        self.edit.remove([self.caller.template(which.scope(), &which.virtual_cluster, &which.name)?]);
        Ok(())
    }

    /// Settles whose it is, and checks that the caller may write there.
    fn placed(&self, mut template: Template) -> Result<Template> {
        let named = !template.virtual_cluster.is_empty();
        let unknown = |_| format!("{} is not a scope; give USER, VIRTUAL_CLUSTER or CLUSTER", template.scope);
        match TemplateScope::try_from(template.scope).map_err(unknown).at("scope")? {
            TemplateScope::Unspecified | TemplateScope::User if !named => template.set_scope(TemplateScope::User),
            TemplateScope::Unspecified | TemplateScope::VirtualCluster => {
                let vc = self.caller.administered_vc(&template.virtual_cluster, "change its templates")?;
                template.set_scope(TemplateScope::VirtualCluster);
                template.virtual_cluster = vc.name().to_owned();
            }
            TemplateScope::Cluster if !named => self.caller.be_cluster_admin("change the cluster's templates")?,
            _ => return Err(Error::invalid("virtual_cluster", "goes only with the scope VIRTUAL_CLUSTER")),
        }
        Ok(Template { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..template })
    }
}
