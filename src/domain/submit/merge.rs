//! Merges the spec that a caller sent over the template that it names, and the result over the virtual cluster's
//! defaults.

use std::collections::HashSet;

use super::ProposedTask;
use crate::{
    domain::{
        Error, Result,
        base::{overlay, path},
        spec::notify_field,
        tenancy::{access::Caller, vc::Vc},
    },
    proto::{Mount, TaskKind, TaskSpec, TemplateScope},
};

const DEFAULT_PRIORITY: i32 = 100;

impl Caller {
    /// Returns the sent spec merged over its template and the defaults, with its virtual cluster, priority and maximum
    /// run time filled in. The result has not been validated yet.
    pub(super) fn merge_template_and_defaults(&self, vc: &Vc, proposal: &ProposedTask) -> Result<TaskSpec> {
        let &ProposedTask { kind, sent_spec, .. } = proposal;
        kind.check_no_unused_fields(sent_spec)?;
        if let Some(request) = &sent_spec.notify {
            notify_field::check_notify(request).map_err(|error| error.under_field("notify"))?;
            self.check_notified_channels(request)?;
        }
        let template_spec = match sent_spec.template.as_ref().filter(|name| !name.is_empty()) {
            Some(name) => {
                let template = self
                    .find_template(TemplateScope::Unspecified, vc.name(), name)
                    .map_err(|error| Error::invalid("template", error.to_string()))?;
                template.spec.clone().map(|spec| kind.adapt_template(spec))
            }
            None => None,
        };

        let mut spec = self.with_mount_paths(vc, sent_spec.clone());
        for base in template_spec.into_iter().chain(vc.defaults(kind).cloned()) {
            spec = merge_specs(self.with_mount_paths(vc, base), spec)?;
        }
        spec.rename_master_to_chief()?;
        spec.check_sent_roles_exist(sent_spec)?;

        vc.apply_quota_resource_defaults(kind, &mut spec);
        spec.virtual_cluster = Some(vc.name().to_owned());
        spec.priority = Some(self.level_on(vc.name()).clamp_priority(spec.priority.unwrap_or(DEFAULT_PRIORITY)));
        spec.max_run_time = spec.max_run_time.or_else(|| vc.message().maximums.as_ref()?.run_time.clone());
        if kind != TaskKind::Job && spec.name().is_empty() {
            spec.name = Some(kind.as_str().into());
        }
        Ok(spec)
    }

    /// Normalizes each mount's path, or fills in its storage's default path, because mounts are merged by path. An
    /// invalid mount is left as it is, and is reported when the merged spec is validated.
    fn with_mount_paths(&self, vc: &Vc, mut spec: TaskSpec) -> TaskSpec {
        for mount in &mut spec.mounts {
            mount.path = match &mount.path {
                Some(text) => Some(path::parse_absolute(text).unwrap_or(text.clone())),
                None => self.find_storage(vc.name(), mount.storage()).ok().map(|storage| storage.mount_path.clone()),
            };
        }
        spec
    }
}

/// Merges `top` over `base`. A field of `top` also removes the fields of `base` that it would conflict with.
pub(super) fn merge_specs(mut base: TaskSpec, mut top: TaskSpec) -> Result<TaskSpec> {
    if !top.command_or_args().is_empty() || top.script.is_some() {
        base.args = Vec::new();
        base.command = Vec::new();
        base.script = None;
    }
    if top.code.is_some() {
        base.working_dir = None;
        base.git = None;
    }

    // A job's replicas are defined either by one framework's field, such as `tensorflow`, or by the counts in `roles`.
    // If `top` has counts or another framework, it replaces the definition in `base`.
    let has_role_counts = top.roles.values().any(|role| role.count.is_some());
    let has_other_framework = top.framework_name().is_some_and(|framework| Some(framework) != base.framework_name());
    if has_role_counts || has_other_framework {
        base.clear_frameworks();
        for role in base.roles.values_mut() {
            role.count = None;
        }
    }
    base.rename_master_to_chief()?;
    top.rename_master_to_chief()?;

    base.env.retain(|name, _| !top.secret_env.contains_key(name));
    base.secret_env.retain(|name, _| !top.env.contains_key(name));

    let top_paths: HashSet<_> = top.mounts.iter().filter_map(|mount| mount.path.clone()).collect();
    let is_overridden = |mount: &Mount| mount.path.as_ref().is_some_and(|path| top_paths.contains(path));
    // The caller's own mounts come first, so that the index in an error is the index in the caller's spec.
    top.mounts.extend(base.mounts.drain(..).filter(|mount| !is_overridden(mount)));

    overlay::merge(&base, &top)
}
