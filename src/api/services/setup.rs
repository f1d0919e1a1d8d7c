//! Implements SetupService, which exports and applies the installation's users, groups, virtual clusters, storages,
//! grants and shared templates as a whole.

use std::sync::Arc;

use tonic::Request;

use crate::{
    api::{Api, RpcResult, caller_and_message, ok_response},
    domain::{
        Result,
        base::error::AtField,
        submit::launch_checks::check_spec_size,
        tenancy::{access::Caller, edit::DirectoryEditor, setup::describe_kept_settings},
    },
    proto::{setup_service_server::SetupService, *},
};

/// The handlers of SetupService.
pub struct SetupApi(pub Arc<Api>);

impl SetupApi {
    /// Makes the checks that depend on the server's configuration.
    fn check_against_configuration(&self, setup: &Setup) -> Result<()> {
        let check_name = |name| self.0.access.identity_sources.check_provider_name(name);
        for (index, user) in setup.users.iter().enumerate() {
            check_name(&user.name).at_field(format_args!("setup.users[{index}].name"))?;
        }
        for (index, ace) in setup.access.iter().enumerate() {
            let names = ace.user_and_group();
            names.into_iter().try_for_each(check_name).at_field(format_args!("setup.access[{index}].principal"))?;
        }
        for (index, template) in setup.templates.iter().enumerate() {
            let size_check = template.spec.iter().try_for_each(|spec| check_spec_size(spec, &self.0.limits));
            size_check.at_field(format_args!("setup.templates[{index}].spec"))?;
        }
        Ok(())
    }

    /// Makes every check, and returns the changes that applying the set-up would make now.
    async fn preview(&self, caller: &Caller, setup: &Setup, prune: bool) -> Result<Vec<SetupChange>> {
        let edit = |editor: &mut DirectoryEditor| editor.apply_setup(setup.clone(), prune);
        let (changes, after) = self.0.store.preview_directory_edit(caller, edit).await?;
        self.check_against_configuration(setup)?;
        for (index, vc) in setup.virtual_clusters.iter().enumerate() {
            let pod_check = self.0.control.check_changed_pod_policy(caller.directory(), &after, &vc.name).await;
            pod_check.map_err(|error| error.under_field(&format!("setup.virtual_clusters[{index}]")))?;
        }
        Ok(changes)
    }
}

#[tonic::async_trait]
impl SetupService for SetupApi {
    async fn export_setup(&self, request: Request<ExportSetupRequest>) -> RpcResult<ExportSetupResponse> {
        let (caller, _) = caller_and_message(request)?;
        ok_response(ExportSetupResponse { setup: Some(caller.export_setup()?) })
    }

    async fn apply_setup(&self, request: Request<ApplySetupRequest>) -> RpcResult<ApplySetupResponse> {
        let (caller, ApplySetupRequest { setup, prune, validate_only }) = caller_and_message(request)?;
        let setup = setup.unwrap_or_default();
        let preview = self.preview(&caller, &setup, prune).await;
        let kept_settings = describe_kept_settings(caller.directory(), &setup);
        if validate_only {
            return ok_response(ApplySetupResponse { changes: preview?, running_jobs: Vec::new(), kept_settings });
        }

        let audit_entry = caller.audit_entry("the set-up".into());
        self.0.audit_if_refused(audit_entry.clone(), preview).await?;
        let changes =
            self.0.edit_directory(&caller, audit_entry, move |editor| editor.apply_setup(setup, prune)).await?;
        let running_jobs = self.0.running_jobs_of_removed_users(&caller).await?;
        ok_response(ApplySetupResponse { changes, running_jobs, kept_settings })
    }
}
