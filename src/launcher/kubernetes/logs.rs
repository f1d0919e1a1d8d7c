//! Streams a pod's output from its log spool, or from the kubelet's log if the pod has no spool. The spool is a copy of
//! the output that a sidecar container keeps; see `log_spool`.

use std::time::Duration;

use async_trait::async_trait;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};

use super::{KubernetesLauncher, kubelet_log, log_spool::SpoolReader, pod::spool_sidecar};
use crate::launcher::{LaunchError, ReplicaHandle, ReplicaLogs, ReplicaOutput};

#[async_trait]
impl ReplicaLogs for KubernetesLauncher {
    fn stream_output(&self, replica: &ReplicaHandle, position: &[u8]) -> BoxStream<'static, ReplicaOutput> {
        let pod_changed = self.notifications.attempt_changes.subscribe(replica.attempt);
        let stored_position = self.stored_positions.subscribe(replica, position);
        let cluster = self.cluster.clone();
        let pods = self.pod_cache(&replica.namespace);
        let replica = replica.clone();
        let position = position.to_vec();

        let choose_source = async move {
            let cached = loop {
                match pods.get(&replica, false).await {
                    Ok(cached) => break cached,
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                }
            };
            match cached {
                Some(cached) if spool_sidecar::pod_has_spool(&cached.pod) => {
                    SpoolReader { cluster, pods, replica, pod_changed, stored_position }.stream_output().boxed()
                }
                Some(_) => kubelet_log::stream_log(cluster, pods, replica, position[..].into(), pod_changed).boxed(),
                None => stream::iter(SpoolReader::gap_for_removed_pod(&position)).boxed(),
            }
        };
        stream::once(choose_source).flatten().boxed()
    }

    async fn acknowledge_stored_output(&self, replica: &ReplicaHandle, position: &[u8]) {
        self.stored_positions.advance(replica, position);
    }

    async fn wait_for_stored_output(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        self.stored_positions.wait_until_caught_up(&self.cluster, replica).await
    }
}
