//! Diagnose: what is wrong with an installation, and what would mend it. It changes nothing.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::time::timeout;

use super::Controller;
use crate::{
    domain::{
        Error, Result,
        base::time::format_duration,
        cluster::diagnosis,
        lifecycle::Cause,
        summarize_names,
        tenancy::{
            access::{DiagnosisAccess, Permit},
            directory::Directory,
            vc::Vc,
        },
    },
    launcher::{LaunchError, ReplicaHandle},
    metrics::METRICS,
    plan,
    plan::AttemptPlan,
    proto::{Assignment, Check, Reason, ReplicaState, Task, TaskState},
};

/// Store and cluster differ for a moment after every change, so only a difference that lasts this long counts.
const MISMATCH_GRACE_PERIOD: Duration = Duration::from_secs(2);
/// A dry run that takes longer says nothing.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(5);
const CONCURRENT_DRY_RUNS: usize = 16;
const MAX_ORPHANS_LISTED: usize = 1000;
const LEADER_LOG_ADVICE: &str = "If it lasts, read the leader's log.";

/// The names of replicas.
#[derive(Default)]
struct ReplicaComparison {
    missing: HashSet<String>,
    orphaned: HashSet<String>,
    matching_count: usize,
}

impl Controller {
    pub async fn diagnose(&self, _: &Permit<DiagnosisAccess>) -> Result<Vec<Check>> {
        let directory = self.store.directory().await?;
        let (launcher, comparison) =
            tokio::join!(self.launcher.run_diagnostic_checks(&directory), self.check_replicas(&directory));
        let capacity = self.launcher.capacity().borrow().clone();
        let gpus = diagnosis::diagnose_gpus(&directory, capacity.as_ref(), self.scheduler_settings.node_fit);
        let restore = self.check_restore(&directory).await?;
        Ok([
            vec![self.check_database().await?],
            restore,
            launcher,
            self.check_pods(&directory).await,
            gpus,
            comparison?,
        ]
        .concat())
    }

    /// Why the cluster would refuse the replicas of `task` however long it waited, if a dry run shows that.
    pub async fn admission_refusal(&self, task: &Task, directory: &Arc<Directory>) -> Option<Cause> {
        self.dry_run_refusal(&plan::plan_next_attempt(task, directory, &Assignment::default()).ok()?).await
    }

    async fn dry_run_refusal(&self, plan: &AttemptPlan) -> Option<Cause> {
        let names_account = plan.vc.message().pod.as_ref().is_some_and(|pod| !pod.service_account.is_empty());
        match timeout(DRY_RUN_TIMEOUT, self.launcher.dry_run(plan)).await.ok()?.err()? {
            // A full quota only makes a task wait.
            LaunchError::Permanent(cause) => Some(cause).filter(|cause| cause.reason != Reason::NamespaceQuota),
            // A new namespace's default ServiceAccount appears shortly. A ServiceAccount that the virtual cluster names
            // does not appear by itself.
            LaunchError::Forbidden(why) if names_account => {
                Some(Cause::new(Reason::ApiRefused, format!("would be refused, since {why}")))
            }
            LaunchError::Forbidden(_) | LaunchError::Transient(_) => None,
        }
    }

    /// Tries the plainest job of each virtual cluster, as a user who has no uid.
    async fn check_pods(&self, directory: &Arc<Directory>) -> Vec<Check> {
        let check = async |vc: Vc| {
            let cause = self.dry_run_refusal(&plan::plan_sample_job(directory, &vc).ok()?).await?;
            let message = format!("No task of {} can start. Its pod {}", vc.name(), cause.message);
            Some(Check::fault("pods", message, "Change the namespace's policy, or the virtual cluster's settings."))
        };
        let checks =
            stream::iter(Vec::from_iter(directory.all_vcs().cloned())).map(check).buffered(CONCURRENT_DRY_RUNS);
        checks.collect::<Vec<_>>().await.into_iter().flatten().collect()
    }

    async fn check_database(&self) -> Result<Check> {
        if let Err(Error::DiskFull(why)) = self.store.check_disk_space() {
            let message = format!("The disk is full: {why}. No task is accepted or started, and no log is stored.");
            return Ok(Check::fault(
                "database",
                message,
                "Free space there, or kill and delete tasks, which still works.",
            ));
        }
        if !self.store.is_postgres() {
            return Ok(Check::fine("database", "SQLite answers."));
        }
        let (servers, leader) = (self.store.connected_servers().await?, self.store.last_leader().await?);
        let answers = format!("PostgreSQL answers. Servers: {}.", servers.len());
        Ok(if servers.contains(&leader) {
            Check::fine("database", format!("{answers} Server {leader} leads."))
        } else {
            Check::fault(
                "database",
                format!("{answers} None leads."),
                "If it lasts ten seconds, read the servers' logs.",
            )
        })
    }

    /// What a restore has left for people to decide.
    async fn check_restore(&self, directory: &Directory) -> Result<Vec<Check>> {
        let mut checks = Vec::new();
        if let count @ 1.. = directory.unconfirmed_tokens().count() {
            let message = format!("The database was restored, and its tokens are refused. Tokens: {count}.");
            let fix = "See them with `yard token confirm --dry-run`, revoke any that was revoked after the backup, and run `yard token confirm`.";
            checks.push(Check::fault("restore", message, fix));
        }
        let mut paused = Vec::new();
        self.store
            .visit_tasks_in_states(&[TaskState::Paused], |task| {
                paused.extend((task.reason == Reason::Restored).then(|| task.id.to_string()))
            })
            .await?;
        if !paused.is_empty() {
            let message = format!(
                "These tasks are paused, since they may have run after the backup: {}.",
                summarize_names(&paused)
            );
            checks.push(Check::warning(
                "restore",
                message,
                "Resume or kill each; see `yard list --all --state paused`.",
            ));
        }
        Ok(checks)
    }

    async fn check_replicas(&self, directory: &Directory) -> Result<Vec<Check>> {
        let mut found = match self.compare_store_with_launcher(directory).await {
            Err(Error::LauncherFailed(why)) => {
                let message = format!("The store cannot be compared with what runs: {why}.");
                return Ok(vec![Check::fault("tasks", message, "Mend the launcher's faults first.")]);
            }
            found => found?,
        };
        if !found.missing.is_empty() || !found.orphaned.is_empty() {
            tokio::time::sleep(MISMATCH_GRACE_PERIOD).await;
            let later = self.compare_store_with_launcher(directory).await?;
            (found.missing, found.orphaned) = (&found.missing & &later.missing, &found.orphaned & &later.orphaned);
        }
        let mut checks = Vec::new();
        if !found.missing.is_empty() {
            let message =
                format!("These run as far as the store knows, but do not exist: {}.", summarize_names(&found.missing));
            checks.push(Check::fault(
                "tasks",
                message,
                format!("The leader should retry their tasks. {LEADER_LOG_ADVICE}"),
            ));
        }
        if !found.orphaned.is_empty() && self.store.restore_status().await?.was_restored {
            let mut names = Vec::from_iter(found.orphaned.iter().map(String::as_str));
            names.sort();
            let listed = names[..names.len().min(MAX_ORPHANS_LISTED)].join(", ");
            let message = format!(
                "These replicas exist, but the restored database has no live task for them ({} in all): {listed}.",
                names.len()
            );
            let fix = "They keep running, and are removed when they end. Their output is not stored. \
                To stop one, delete its pod; or with the local launcher, run `pkill -P \"$(pgrep -f '^keeper.*NAME')\"`.";
            checks.push(Check::warning("restore", message, fix));
        } else if !found.orphaned.is_empty() {
            let message = format!("These exist, but belong to no live task: {}.", summarize_names(&found.orphaned));
            checks.push(Check::fault(
                "tasks",
                message,
                "Check the server's right to delete them, and that their nodes are up.",
            ));
        }
        if let Some(stale) = Some(METRICS.max_watch_staleness()).filter(|stale| *stale > MISMATCH_GRACE_PERIOD) {
            let stale = format_duration(Duration::from_secs(stale.as_secs()));
            let message = format!("A watch of Kubernetes has been broken for {stale}, so changes go unseen.");
            checks.push(Check::fault("tasks", message, "The server's log says why, after `a watch broke`."));
        }
        if checks.is_empty() {
            checks.push(Check::fine(
                "tasks",
                format!("The store agrees with what runs. Replicas: {}.", found.matching_count),
            ));
        }
        Ok(checks)
    }

    async fn compare_store_with_launcher(&self, directory: &Directory) -> Result<ReplicaComparison> {
        let (mut allowed, mut expected) = (HashSet::new(), HashSet::new());
        for id in self.store.task_ids_in_states(&TaskState::LIVE).await? {
            let task = match self.store.get_task(id).await {
                Err(Error::NotFound(_)) => continue,
                task => task?,
            };
            let Some(attempt) = task.attempts.last().filter(|_| task.state().is_live()) else { continue };
            for (replica, handle) in attempt.replicas.iter().zip(ReplicaHandle::all_in_attempt(id, attempt)) {
                let must_exist = (ReplicaState::Created..ReplicaState::Exited).contains(&replica.state());
                expected.extend(must_exist.then(|| handle.clone()));
                allowed.insert(handle);
            }
        }
        let of_vcs = directory.all_vcs().map(|vc| vc.message().namespace.as_str());
        let namespaces = Vec::from_iter(of_vcs.chain(allowed.iter().map(|handle| handle.namespace.as_str())));
        let existing =
            self.launcher.list_replicas(&namespaces).await.map_err(|error| Error::LauncherFailed(error.to_string()))?;
        let stray = existing.difference(&allowed).filter(|handle| plan::file_access_server(handle.attempt).is_none());
        Ok(ReplicaComparison {
            missing: expected.difference(&existing).map(ReplicaHandle::object_name).collect(),
            orphaned: stray.map(ReplicaHandle::object_name).collect(),
            matching_count: existing.intersection(&allowed).count(),
        })
    }
}
