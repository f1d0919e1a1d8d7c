//! Starts, observes, stops and removes local replicas, each through its supervisor, the process that runs the replica's
//! program.

use std::{collections::HashSet, io, path::Path, sync::Arc};

use async_trait::async_trait;
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;

use super::{
    LocalLauncher,
    definition::ProcessDefinition,
    remove_tree,
    replica_folder::{STATUS_CHANGED, SupervisorStatus},
    supervisor::{code_archive::receive_archive, processes::kill_orphaned_processes, spawn_supervisor},
};
use crate::{
    domain::lifecycle::ReplicaObservation,
    launcher::{
        AwaitedDelivery, LaunchError, LauncherNotifications, ObserveOptions, ReplicaHandle, ReplicaRunner,
        StartParameters, parse_definition, session::SessionInputStream,
    },
};

#[async_trait]
impl ReplicaRunner for LocalLauncher {
    fn notifications(&self) -> &LauncherNotifications {
        &self.0.notifications
    }

    async fn list_replicas(&self, _: &[&str]) -> Result<HashSet<ReplicaHandle>, LaunchError> {
        let names = std::fs::read_dir(&self.0.run_dir)?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| ReplicaHandle::from_object_name("", name.to_str()?)).collect())
    }

    /// Returns `--data-dir` with the data folder in which the replica was started, if that folder still exists and is
    /// not this server's data folder. A folder that is gone was either moved here or deleted along with its replicas.
    fn flag_needed_to_adopt(&self, definition: &str) -> Option<String> {
        let ProcessDefinition { data_dir, .. } = parse_definition(definition).ok()?;
        let original_run_dir =
            Path::new(&data_dir).join("run").join(self.0.run_dir.file_name()?).canonicalize().ok()?;
        (original_run_dir != self.0.run_dir.canonicalize().ok()?).then(|| format!("--data-dir {data_dir}"))
    }

    async fn start_replica(
        &self,
        replica: &ReplicaHandle,
        definition: &str,
        parameters: &StartParameters,
    ) -> Result<(), LaunchError> {
        let mut definition: ProcessDefinition = parse_definition(definition)?;
        definition.add_start_parameters(parameters);
        self.run_blocking(replica, move |launcher, replica| launcher.start_or_adopt_supervisor(replica, definition))
            .await
    }

    async fn awaited_delivery(&self, replica: &ReplicaHandle) -> Result<Option<AwaitedDelivery>, LaunchError> {
        let status =
            self.run_blocking(replica, |launcher, replica| launcher.replica_folder(replica).read_status()).await?;
        Ok(matches!(status, Some(SupervisorStatus::AwaitingCode)).then_some(AwaitedDelivery::Code))
    }

    async fn deliver_to_replica(
        &self,
        replica: &ReplicaHandle,
        _: AwaitedDelivery,
        size: u64,
        bytes: SessionInputStream,
    ) -> Result<(), LaunchError> {
        Ok(receive_archive(&self.replica_folder(replica), size, bytes).await?)
    }

    async fn observe_replica(
        &self,
        replica: &ReplicaHandle,
        _: ObserveOptions,
    ) -> Result<Option<ReplicaObservation>, LaunchError> {
        self.run_blocking(replica, Self::read_observation).await
    }

    async fn stop_replica(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        Ok(self.replica_folder(replica).request_stop()?)
    }

    async fn remove_replica(&self, replica: &ReplicaHandle, force: bool) -> Result<bool, LaunchError> {
        self.run_blocking(replica, move |launcher, replica| launcher.clean_up_replica(replica, force)).await
    }
}

impl LocalLauncher {
    /// If the replica's supervisor is alive, adds the replica to `supervised_replicas`, and forwards the supervisor's
    /// notifications until the supervisor is gone.
    pub(super) fn watch_supervisor(&self, replica: &ReplicaHandle) -> io::Result<()> {
        let Some(mut pipe) = self.replica_folder(replica).open_notification_pipe()? else { return Ok(()) };
        self.0.supervised_replicas.lock().insert(replica.clone());

        // The reference is weak, because a launcher that was dropped must not consume the notifications that are meant
        // for the next launcher.
        let launcher = Arc::downgrade(&self.0);
        let replica = replica.clone();
        let launcher_dropped = self.0.cancel_on_drop.token().clone();
        tokio::spawn(launcher_dropped.run_until_cancelled_owned(async move {
            let mut buffer = [0; 4096];
            loop {
                let count = pipe.read(&mut buffer).await.unwrap_or(0);
                let is_supervisor_gone = count == 0;
                let Some(launcher) = launcher.upgrade() else { return };

                if is_supervisor_gone {
                    launcher.supervised_replicas.lock().remove(&replica);
                }
                launcher.output_notifier.notify(&replica);
                if is_supervisor_gone || buffer[..count].contains(&STATUS_CHANGED) {
                    launcher.notifications.notify_replica_changed(replica.clone());
                }
                if is_supervisor_gone {
                    return;
                }
            }
        }));
        Ok(())
    }

    /// Starts a supervisor for the replica, unless a supervisor is alive already, or an earlier supervisor has written
    /// a status.
    fn start_or_adopt_supervisor(&self, replica: &ReplicaHandle, mut definition: ProcessDefinition) -> io::Result<()> {
        let folder = self.replica_folder(replica);
        if self.is_supervisor_alive(replica) || folder.read_status()?.is_some() {
            return Ok(());
        }

        definition.set_gpu_devices(&self.assign_gpus(replica, definition.gpus)?);
        let mut supervisor = spawn_supervisor(&self.0.supervisor_program, &folder, &definition)?;
        // Waiting for the supervisor keeps it from becoming a zombie.
        tokio::spawn(async move { supervisor.wait().await });
        self.watch_supervisor(replica)?;
        self.0.notifications.notify_replica_changed(replica.clone());
        Ok(())
    }

    /// Removes the replica's processes and folders, frees its GPUs, and returns `true`. Without `force`, a supervisor
    /// that is still alive is only asked to stop, and the result is `false`.
    fn clean_up_replica(&self, replica: &ReplicaHandle, force: bool) -> io::Result<bool> {
        let folder = self.replica_folder(replica);
        if self.is_supervisor_alive(replica) && !force {
            folder.request_stop()?;
            return Ok(false);
        }

        match folder.read_status()? {
            Some(SupervisorStatus::Running { group, .. }) => {
                kill_orphaned_processes(Some(Pid::from_raw(group)), replica.attempt)
            }
            Some(SupervisorStatus::Starting) => kill_orphaned_processes(None, replica.attempt),
            // The supervisor knows nothing of commands that the server ran beside the program.
            _ if folder.has_had_session() => kill_orphaned_processes(None, replica.attempt),
            _ => {}
        }

        if let Some(confinement) = folder.read_definition().ok().and_then(|definition| definition.confinement) {
            // Files that a task has made impossible to remove must not keep the task from ending.
            let _ = remove_tree(&confinement.temporary_folder);
        }
        remove_tree(&folder.0)?;

        self.0.assigned_gpus.lock().remove(replica);
        // Otherwise the replica's log stream would keep waiting for a supervisor that is stuck.
        self.0.supervised_replicas.lock().remove(replica);
        self.0.output_notifier.notify(replica);
        Ok(true)
    }
}
