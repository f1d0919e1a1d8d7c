//! Asks the launcher whether it would accept a task's replicas, without starting any.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::Controller;
use crate::{
    domain::{
        Error, Result,
        lifecycle::Cause,
        tenancy::{directory::Directory, vc::Vc},
    },
    launcher::LaunchError,
    plan,
    plan::AttemptPlan,
    proto::{Assignment, Reason, Task},
};

/// A task's dry run that takes longer than this counts as neither a success nor a refusal.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(5);

/// The settings of a virtual cluster that only Kubernetes can check: the pod patch and the priority class, with the
/// namespace that they are used in. `None` if the virtual cluster has neither setting.
fn settings_for_dry_run(vc: &Vc) -> Option<[&String; 3]> {
    let pod = vc.message().pod.as_ref().filter(|pod| vc.pod_patch.is_some() || !pod.priority_class.is_empty())?;
    Some([&pod.patch, &pod.priority_class, &vc.message().namespace])
}

impl Controller {
    /// Makes a dry run of the next attempt of `task`. Returns the cause if the cluster would refuse the task's replicas
    /// however long the task waited.
    pub async fn admission_refusal(&self, task: &Task, directory: &Arc<Directory>) -> Option<Cause> {
        let mut plan = plan::plan_next_attempt(task, directory, &Assignment::default()).ok()?;
        // The attempt may begin during the dry run, so the dry run must not use the names of the attempt's objects.
        plan.attempt.task.0 = uuid::Uuid::new_v4();
        self.dry_run_refusal(&plan).await
    }

    /// The cause with which a dry run of `plan` is refused, if waiting would not help.
    pub(super) async fn dry_run_refusal(&self, plan: &AttemptPlan) -> Option<Cause> {
        let names_service_account = plan.vc.message().pod.as_ref().is_some_and(|pod| !pod.service_account.is_empty());
        match timeout(DRY_RUN_TIMEOUT, self.launcher.dry_run(plan)).await.ok()?.err()? {
            // A full quota only makes a task wait.
            LaunchError::Permanent(cause) => Some(cause).filter(|cause| cause.reason != Reason::NamespaceQuota),
            // A new namespace's default ServiceAccount appears shortly. A ServiceAccount that the virtual cluster names
            // does not appear by itself.
            LaunchError::Forbidden(why) if names_service_account => {
                Some(Cause::new(Reason::ApiRefused, format!("would be refused, since {why}")))
            }
            LaunchError::Forbidden(_) | LaunchError::Transient(_) => None,
        }
    }

    /// If an edit from `before` to `after` changes the pod patch or the priority class of the virtual cluster `name`,
    /// makes a dry run of that virtual cluster's simplest job. Fails unless the dry run shows that the pod is accepted.
    pub async fn check_changed_pod_policy(&self, before: &Directory, after: &Directory, name: &str) -> Result<()> {
        let Some(vc) = after.vc(name) else { return Ok(()) };
        let settings = settings_for_dry_run(vc);
        if settings.is_none() || settings == before.vc(name).and_then(settings_for_dry_run) {
            return Ok(());
        }

        match self.launcher.dry_run(&plan::plan_sample_job(after, vc)?).await {
            Ok(()) => Ok(()),
            Err(LaunchError::Permanent(cause)) if cause.reason == Reason::NamespaceQuota => Ok(()),
            Err(LaunchError::Permanent(cause)) => {
                Err(Error::invalid("pod", format!("in a dry run, the pod {}", cause.message)))
            }
            Err(LaunchError::Transient(why)) => Err(Error::LauncherFailed(why)),
            Err(LaunchError::Forbidden(why)) => {
                Err(Error::refused(format!("the pods of {name} cannot be checked by a dry run now, since {why}")))
            }
        }
    }
}
