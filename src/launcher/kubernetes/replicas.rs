//! Starts, observes, stops and removes the pods of replicas.

use std::collections::HashSet;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::{EnvVar, Pod};

use super::{
    KubernetesLauncher,
    api::scheduling_gate,
    kubelet_log, observation, pod,
    pod::{peer_addresses::peer_service_name, spool_sidecar},
    watch::pod_cache::CachedPod,
};
use crate::{
    domain::lifecycle::ReplicaObservation,
    launcher::{
        AwaitedDelivery, LaunchError, LauncherNotifications, ObserveOptions, ReplicaHandle, ReplicaRunner,
        StartParameters, parse_definition, session::SessionInputStream,
    },
};

/// The grace period with which the server deletes a running pod that has a log spool, which is the copy of the pod's
/// output that a sidecar container keeps.
///
/// The supervisor, the script that runs the program in the pod, enforces the task's own grace period. This longer
/// period lets the sidecar stay until its spool has been read, even if the server is down for a while.
const SPOOL_GRACE_SECONDS: u32 = 24 * 3600;

#[async_trait]
impl ReplicaRunner for KubernetesLauncher {
    fn notifications(&self) -> &LauncherNotifications {
        &self.notifications
    }

    fn watch_namespaces(&self, namespaces: &[&str]) {
        let wanted = self.namespaces_with_own(namespaces);
        for namespace in wanted.iter().filter(|namespace| !self.pod_watches.lock().contains_key(**namespace)) {
            self.pod_cache(namespace);
            // The namespace is created now, so that an admin can put PersistentVolumeClaims and Secrets in it. If the
            // creation fails, it is tried again for the first pod, and the error is reported then.
            let cluster = self.cluster.clone();
            let namespace = (*namespace).to_owned();
            tokio::spawn(async move { cluster.call_with_timeout(cluster.ensure_namespace(&namespace)).await });
        }

        let mut watches = self.pod_watches.lock();
        let ended_watches = watches
            .extract_if(|namespace, (cache, _)| !wanted.contains(namespace.as_str()) && cache.is_empty())
            .count();
        if ended_watches > 0 {
            // A watch may have been ended before it showed some attempt's new pod. The notification makes that attempt
            // look up its pod again, which starts a new watch.
            self.notifications.attempt_changes.notify_all();
        }
    }

    async fn list_replicas(&self, namespaces: &[&str]) -> Result<HashSet<ReplicaHandle>, LaunchError> {
        let mut replicas = HashSet::new();
        for namespace in self.namespaces_with_own(namespaces) {
            replicas.extend(self.cluster.list_replicas(namespace).await?);
        }
        Ok(replicas)
    }

    async fn create_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        self.cluster.create_peer_service(replica).await
    }

    async fn delete_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        self.cluster.delete_service(replica, &peer_service_name(replica.attempt)).await
    }

    async fn start_replica(
        &self,
        replica: &ReplicaHandle,
        definition: &str,
        parameters: &StartParameters,
    ) -> Result<(), LaunchError> {
        let mut pod: Pod = parse_definition(definition)?;
        let to_env_var = |(name, value): (&String, &String)| EnvVar {
            name: name.clone(),
            value: Some(pod::escape_variable_expansion(value)),
            value_from: None,
        };
        let mut containers = pod.spec.iter_mut().flat_map(|spec| &mut spec.containers);
        if let Some(main) = containers.find(|container| container.name == pod::MAIN_CONTAINER) {
            main.env.get_or_insert_default().extend(parameters.env.iter().map(to_env_var));
        }

        let secret_data = self.cluster.read_pod_secret_data(&self.namespace, &pod, &parameters.notebook_token).await?;
        // A scheduling gate holds the pod back until this server has confirmed below that it is still the leader.
        if parameters.leadership_check.is_some() {
            scheduling_gate::add_leader_gate(&mut pod);
        }
        let created = self.cluster.create_or_adopt_pod(replica, pod).await?;
        self.cluster.create_pod_secret(replica, &created, secret_data).await?;

        if let Some(leadership_check) = &parameters.leadership_check
            && scheduling_gate::has_leader_gate(&created)
        {
            leadership_check.confirm_still_leader().await?;
            self.cluster.remove_leader_gate(replica, &created).await?;
        }
        Ok(())
    }

    async fn awaited_delivery(&self, replica: &ReplicaHandle) -> Result<Option<AwaitedDelivery>, LaunchError> {
        let cached = self.pod_cache(&replica.namespace).get(replica, false).await?;
        Ok(cached.and_then(|cached| pod::startup_gates::awaited_delivery(&cached.pod)))
    }

    async fn deliver_to_replica(
        &self,
        replica: &ReplicaHandle,
        delivery: AwaitedDelivery,
        size: u64,
        bytes: SessionInputStream,
    ) -> Result<(), LaunchError> {
        self.cluster.deliver_to_gate(replica, delivery, size, bytes).await
    }

    async fn observe_replica(
        &self,
        replica: &ReplicaHandle,
        options: ObserveOptions,
    ) -> Result<Option<ReplicaObservation>, LaunchError> {
        let cache = self.pod_cache(&replica.namespace);
        let mut lookup = cache.get(replica, options.should_bypass_cache).await;
        let is_unexpectedly_gated =
            |cached: &CachedPod| !options.is_start_unconfirmed && scheduling_gate::has_leader_gate(&cached.pod);
        if matches!(&lookup, Ok(Some(cached)) if is_unexpectedly_gated(cached)) {
            // The replica's start is confirmed, so the scheduling gate has been removed from its pod. Either the watch
            // is behind, or a delayed create request has made another pod of the same name, which is not the replica.
            lookup = cache.get(replica, true).await.map(|found| found.filter(|cached| !is_unexpectedly_gated(cached)));
        }
        if options.is_start_unconfirmed {
            lookup = none_if_forbidden(lookup);
        }
        let Some(cached) = lookup? else { return Ok(None) };

        // Without evidence that the program finished by itself, its exit does not count as a success.
        let was_interrupted =
            cached.was_interrupted.or_else(|| observation::was_interrupted(&cached.pod)).unwrap_or(true);
        let mut observed = observation::observe_pod(&cached.pod, &cached.event_summary, was_interrupted);

        // Reading the time of the last output costs an API call, and that time serves only to tell which of several
        // replicas failed first. So it is read only for a failed replica that has peers.
        let has_peers = cached.pod.spec.as_ref().is_some_and(|spec| spec.subdomain.is_some());
        if has_peers && !options.may_be_stopping && observed.exit_code.is_some_and(|code| code != 0) {
            observed.last_output_time = kubelet_log::first_line_timestamp(&self.cluster, replica, Some(1)).await;
        }
        Ok(Some(observed))
    }

    async fn stop_replica(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        match self.pod_cache(&replica.namespace).get(replica, true).await? {
            // A pod that has ended is left alone. Deleting it would lose its log, and would make it seem that the
            // server had stopped the program.
            Some(CachedPod { pod, .. }) if !observation::has_ended(&pod) => {
                let is_supervised = spool_sidecar::pod_has_spool(&pod) && observation::is_running(&pod);
                self.cluster.delete_pod(replica, &pod, is_supervised.then_some(SPOOL_GRACE_SECONDS)).await.map(drop)
            }
            _ => Ok(()),
        }
    }

    async fn remove_replica(&self, replica: &ReplicaHandle, force: bool) -> Result<bool, LaunchError> {
        self.stored_positions.remove(replica);
        let Some(cached) = none_if_forbidden(self.pod_cache(&replica.namespace).get(replica, true).await)? else {
            return Ok(true);
        };

        self.cluster.delete_pod_secret(replica, &cached.pod).await?;
        self.cluster.remove_finalizer(replica, &cached.pod).await?;
        // Once the program has ended, its GPUs are free, and the pod's helper containers need not be waited for.
        let grace_seconds = (force || observation::has_ended(&cached.pod)).then_some(0);
        let is_gone = self.cluster.delete_pod(replica, &cached.pod, grace_seconds).await?;
        Ok(is_gone || self.cluster.get_pod(replica).await?.is_none())
    }
}

/// Treats a pod that the server may not read as absent.
///
/// If the server lacks the permission in the pod's namespace, then either the server could not create the pod, or the
/// watch will find the pod once the permission is back. Waiting for the permission could hold the task's quota for
/// ever.
fn none_if_forbidden(lookup: Result<Option<CachedPod>, LaunchError>) -> Result<Option<CachedPod>, LaunchError> {
    if let Err(LaunchError::Forbidden(_)) = lookup { Ok(None) } else { lookup }
}
