//! These are the checks behind `yard doctor`. They say what is wrong with an installation and how to fix it, and they
//! change nothing.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream};

use super::Controller;
use crate::{
    domain::{
        Error, Result,
        base::time::format_duration,
        cluster::diagnosis,
        summarize_names,
        tenancy::{
            access::{DiagnosisAccess, Permit},
            directory::Directory,
            vc::Vc,
        },
    },
    launcher::ReplicaHandle,
    metrics::METRICS,
    plan,
    proto::{Check, Reason, ReplicaState, TaskState},
};

/// The store and the cluster differ for a moment after every change, so only a difference that lasts this long counts.
const MISMATCH_GRACE_PERIOD: Duration = Duration::from_secs(2);
const CONCURRENT_DRY_RUNS: usize = 16;
const MAX_ORPHANS_LISTED: usize = 1000;
const LEADER_LOG_ADVICE: &str = "If the problem lasts, read the leader's log.";

/// The differences between the replicas in the store and the replicas that the launcher finds.
#[derive(Default)]
struct ReplicaComparison {
    /// The names of replicas that should exist but do not.
    missing: HashSet<String>,
    /// The names of replicas that exist but belong to no live attempt.
    orphaned: HashSet<String>,
    /// How many replicas exist and belong to a live attempt.
    matching_count: usize,
}

impl Controller {
    /// Runs every check. The `Permit` proves that the caller may see the results.
    pub async fn diagnose(&self, _: &Permit<DiagnosisAccess>) -> Result<Vec<Check>> {
        let directory = self.store.directory().await?;
        let (launcher_checks, replica_checks) =
            tokio::join!(self.launcher.run_diagnostic_checks(&directory), self.check_replicas(&directory));
        let capacity = self.launcher.capacity().borrow().clone();
        let capacity = capacity.map(|capacity| capacity.with_restrictions(directory.node_restrictions()));
        let gpu_checks = diagnosis::diagnose_gpus(&directory, capacity.as_ref(), self.scheduler_settings.node_fit);
        let restore_checks = self.check_restore(&directory).await?;
        let database_check = self.check_database().await?;
        let pod_checks = self.check_pods(&directory).await;
        let storage_checks = [database_check].into_iter().chain(self.check_log_bucket().await?).collect();
        Ok([storage_checks, restore_checks, launcher_checks, pod_checks, gpu_checks, replica_checks?].concat())
    }

    /// Makes a dry run of the simplest job in each virtual cluster, as a user who has no uid.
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

    /// Reports a full disk and, with PostgreSQL, whether one of the connected servers is the leader.
    async fn check_database(&self) -> Result<Check> {
        if let Err(Error::DiskFull(why)) = self.store.check_disk_space() {
            let message = format!("The disk is full: {why}. No task is accepted or started, and no log is stored.");
            return Ok(Check::fault(
                "database",
                message,
                "Free some space on that disk, or kill and delete tasks, which works on a full disk.",
            ));
        }
        if !self.store.is_postgres() {
            return Ok(Check::fine("database", "SQLite answers."));
        }

        let servers = self.store.connected_servers().await?;
        let leader = self.store.last_leader().await?;
        let summary = format!("PostgreSQL answers. Servers: {}.", servers.len());
        Ok(if servers.contains(&leader) {
            Check::fine("database", format!("{summary} Server {leader} leads."))
        } else {
            Check::fault(
                "database",
                format!("{summary} No server leads."),
                "If no server leads within ten seconds, read the servers' logs.",
            )
        })
    }

    /// Reports whether the bucket for logs can be read, if one is configured.
    async fn check_log_bucket(&self) -> Result<Option<Check>> {
        let Some(bucket) = self.store.log_bucket() else { return Ok(None) };
        Ok(Some(match self.store.probe_log_bucket(bucket).await {
            Ok(true) => Check::fine("logs", "The bucket for logs answers."),
            Ok(false) => Check::fault(
                "logs",
                "A log that has moved to the bucket is missing from it.",
                "Check log_bucket.url, and that no rule of the bucket expires objects.",
            ),
            Err(Error::BucketUnavailable(why)) => Check::fault(
                "logs",
                format!("The bucket for logs cannot be read: {why}"),
                "Check the section log_bucket, and the server's AWS credentials.",
            ),
            Err(error) => return Err(error),
        }))
    }

    /// Reports what still needs a person's decision after the database was restored from a backup: tokens that nobody
    /// has confirmed, and tasks that the restore has paused.
    async fn check_restore(&self, directory: &Directory) -> Result<Vec<Check>> {
        let mut checks = Vec::new();
        if let count @ 1.. = directory.unconfirmed_tokens().count() {
            let message = format!("The database was restored, and its tokens are refused. Tokens: {count}.");
            let fix = "See them with `yard token confirm --dry-run`, revoke any that was revoked after the backup, \
                and run `yard token confirm`.";
            checks.push(Check::fault("restore", message, fix));
        }

        let mut paused = Vec::new();
        self.store
            .visit_tasks_in_states(&[TaskState::Paused], |task| {
                if task.reason == Reason::Restored {
                    paused.push(task.id.to_string());
                }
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
                "Resume or kill each task; see `yard list --all --state paused`.",
            ));
        }
        Ok(checks)
    }

    /// Reports replicas that are missing or orphaned, and a broken watch of Kubernetes.
    async fn check_replicas(&self, directory: &Directory) -> Result<Vec<Check>> {
        let mut comparison = match self.compare_store_with_launcher(directory).await {
            Err(Error::LauncherFailed(why)) => {
                let message = format!("The store cannot be compared with the running replicas: {why}.");
                return Ok(vec![Check::fault("tasks", message, "Fix the launcher's faults first.")]);
            }
            result => result?,
        };
        if !comparison.missing.is_empty() || !comparison.orphaned.is_empty() {
            tokio::time::sleep(MISMATCH_GRACE_PERIOD).await;
            let later = self.compare_store_with_launcher(directory).await?;
            comparison.missing = &comparison.missing & &later.missing;
            comparison.orphaned = &comparison.orphaned & &later.orphaned;
        }
        let ReplicaComparison { missing, orphaned, matching_count } = comparison;

        let mut checks = Vec::new();
        if !missing.is_empty() {
            let message = format!(
                "These replicas are running according to the store, but do not exist: {}.",
                summarize_names(&missing)
            );
            let fix = format!("The leader should retry their tasks. {LEADER_LOG_ADVICE}");
            checks.push(Check::fault("tasks", message, fix));
        }
        if !orphaned.is_empty() && self.store.restore_status().await?.was_restored {
            let mut names = Vec::from_iter(orphaned.iter().map(String::as_str));
            names.sort();
            let listed = names[..names.len().min(MAX_ORPHANS_LISTED)].join(", ");
            let message = format!(
                "These replicas exist, but the restored database has no live task for them ({} in all): {listed}.",
                names.len()
            );
            let fix = "They keep running, and are removed when they end. Their output is not stored. \
                To stop a replica, delete its pod; or with the local launcher, \
                run `pkill -P \"$(pgrep -f '^keeper.*NAME')\"`.";
            checks.push(Check::warning("restore", message, fix));
        } else if !orphaned.is_empty() {
            let message = format!("These replicas exist, but belong to no live task: {}.", summarize_names(&orphaned));
            let fix = "Check the server's right to delete them, and that their nodes are up.";
            checks.push(Check::fault("tasks", message, fix));
        }

        let staleness = METRICS.max_watch_staleness();
        if staleness > MISMATCH_GRACE_PERIOD {
            let stale = format_duration(Duration::from_secs(staleness.as_secs()));
            let message = format!("A watch of Kubernetes has been broken for {stale}, so changes go unseen.");
            checks.push(Check::fault("tasks", message, "The server's log says why, after `a watch broke`."));
        }

        if checks.is_empty() {
            checks.push(Check::fine(
                "tasks",
                format!("The database agrees with the running replicas. Replicas: {matching_count}."),
            ));
        }
        Ok(checks)
    }

    /// Compares the replicas of live attempts with the replicas that exist. A file-access replica, which the server
    /// starts briefly to read a task's folders, belongs to no attempt and does not count as orphaned.
    async fn compare_store_with_launcher(&self, directory: &Directory) -> Result<ReplicaComparison> {
        // Every replica of a live attempt may exist, and a replica that was created and has not exited must exist.
        let mut may_exist = HashSet::new();
        let mut must_exist = HashSet::new();
        for id in self.store.task_ids_in_states(&TaskState::LIVE).await? {
            let task = match self.store.get_task(id).await {
                Err(Error::NotFound(_)) => continue,
                task => task?,
            };
            let Some(attempt) = task.attempts.last().filter(|_| task.state().is_live()) else { continue };
            for (replica, handle) in attempt.replicas.iter().zip(ReplicaHandle::all_in_attempt(id, attempt)) {
                if (ReplicaState::Created..ReplicaState::Exited).contains(&replica.state()) {
                    must_exist.insert(handle.clone());
                }
                may_exist.insert(handle);
            }
        }

        let vc_namespaces = directory.all_vcs().map(|vc| vc.message().namespace.as_str());
        let namespaces = Vec::from_iter(vc_namespaces.chain(may_exist.iter().map(|handle| handle.namespace.as_str())));
        let existing =
            self.launcher.list_replicas(&namespaces).await.map_err(|error| Error::LauncherFailed(error.to_string()))?;
        let orphans =
            existing.difference(&may_exist).filter(|handle| plan::file_access_server(handle.attempt).is_none());
        Ok(ReplicaComparison {
            missing: must_exist.difference(&existing).map(ReplicaHandle::object_name).collect(),
            orphaned: orphans.map(ReplicaHandle::object_name).collect(),
            matching_count: existing.intersection(&may_exist).count(),
        })
    }
}
