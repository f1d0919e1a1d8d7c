//! Creates a pod, for real or as a dry run. If the namespace's LimitRanges or ResourceQuotas demand other requests and
//! limits, the pod is adjusted to them.

use std::time::{Duration, Instant};

use k8s_openapi::{
    api::core::v1::{Namespace, Pod},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Api, Error as KubeError, Resource, api::PostParams};

use super::{ClusterClient, errors::permanent_refusal};
use crate::{
    domain::lifecycle::Cause,
    launcher::{LaunchError, ReplicaHandle},
    proto::Reason,
};

/// How long the owner reference to a namespace, which holds the namespace's uid, is cached. Deleting a namespace and
/// creating another of the same name takes longer, so the new namespace's pods do not get the old uid.
const OWNER_CACHE_TIME: Duration = Duration::from_secs(3);

impl ClusterClient {
    /// Creates `pod`, or adopts it if an earlier call created it, and returns the pod as the API has it.
    ///
    /// If the namespace is missing and the server may create it, this call creates the namespace and returns a
    /// transient error, so that the next try creates the pod.
    pub async fn create_or_adopt_pod(&self, replica: &ReplicaHandle, mut pod: Pod) -> Result<Pod, LaunchError> {
        pod.metadata.owner_references = self.owner_of_pods(&replica.namespace).await?.map(|owner| vec![owner]);
        let error = match self.post_pod(&replica.namespace, &pod, &PostParams::default()).await {
            Ok(created) => return Ok(created),
            Err(error) => error,
        };

        if matches!(&error, KubeError::Api(status) if status.is_not_found()) {
            match self.call_with_timeout(self.create_namespace(&replica.namespace)).await {
                Ok(()) => return Err(error.into()),
                Err(denied) if permanent_refusal(&denied).is_some() => {}
                Err(namespace_error) => return Err(namespace_error.into()),
            }
        }

        // The API runs admission before it checks for a duplicate, so a repeated create can fail with any error
        // although the pod exists.
        match (self.get_pod(replica).await, permanent_refusal(&error)) {
            (Ok(Some(adopted)), _) => Ok(adopted),
            (Ok(None) | Err(LaunchError::Forbidden(_)), Some(refusal)) => Err(LaunchError::Permanent(refusal)),
            _ => Err(error.into()),
        }
    }

    /// Asks the API whether it would admit `pods` together. Each pod comes with its number of copies.
    ///
    /// The error's reason is `NamespaceQuota` if a ResourceQuota is too full for the pods now, and `ExceedsCapacity` if
    /// the quota is too small ever to hold them.
    pub async fn dry_run_pods(&self, namespace: &str, pods: Vec<(Pod, u64)>) -> Result<(), LaunchError> {
        let outcome = self.dry_run_each_pod(namespace, &pods).await;
        if matches!(&outcome, Err(LaunchError::Permanent(cause)) if cause.reason == Reason::NamespaceQuota) {
            let policy = self.read_resource_policy(namespace).await.unwrap_or_default();
            let adjusted = Vec::from_iter(pods.iter().map(|(pod, copies)| (policy.adjusted_pod(pod), *copies)));
            if let Some(excess) = policy.hard_limit_excess(&adjusted) {
                let message = format!("can never fit the namespace's ResourceQuota: {excess}");
                return Err(LaunchError::Permanent(Cause::new(Reason::ExceedsCapacity, message)));
            }
        }
        outcome
    }

    /// Posts one copy of each pod as a dry run, and then checks that the ResourceQuotas have room for all copies.
    async fn dry_run_each_pod(&self, namespace: &str, pods: &[(Pod, u64)]) -> Result<(), LaunchError> {
        let options = PostParams { dry_run: true, ..PostParams::default() };
        let mut admitted = Vec::new();
        for (pod, copies) in pods {
            match self.post_pod(namespace, pod, &options).await {
                Ok(pod) => admitted.push((pod, *copies)),
                Err(error) => {
                    return Err(permanent_refusal(&error).map_or_else(|| error.into(), LaunchError::Permanent));
                }
            }
        }

        let total_copies: u64 = admitted.iter().map(|(_, copies)| copies).sum();
        if total_copies > 1
            && let Some(shortage) =
                self.read_resource_policy(namespace).await.unwrap_or_default().quota_shortage(&admitted)
        {
            let message = format!("did not fit the namespace's ResourceQuota: {shortage}");
            return Err(LaunchError::Permanent(Cause::new(Reason::NamespaceQuota, message)));
        }
        Ok(())
    }

    /// Posts `pod`. If the namespace's resource policy (its LimitRanges and ResourceQuotas) refuses the pod, posts the
    /// pod again with the requests and limits that the policy demands.
    async fn post_pod(&self, namespace: &str, pod: &Pod, options: &PostParams) -> kube::Result<Pod> {
        let pods = self.pod_api(namespace);
        let mut status = match self.call_with_timeout(pods.create(options, pod)).await {
            Err(KubeError::Api(status)) if is_resource_policy_refusal(status.code, &status.message) => status,
            outcome => return outcome,
        };

        match self.read_resource_policy(namespace).await {
            Ok(policy) => self.call_with_timeout(pods.create(options, &policy.adjusted_pod(pod))).await,
            Err(KubeError::Api(denial)) if denial.code == 403 => {
                status.message += ". Let the server list limitranges and resourcequotas, and it adjusts the pod's \
                                   requests and limits";
                Err(KubeError::Api(status))
            }
            Err(error) => Err(error),
        }
    }

    /// Returns the reference that makes a namespace the owner of its pods, or `None` if the namespace is missing or the
    /// server may not read it.
    ///
    /// EKS enforces NetworkPolicies only on pods that have an owner, and `kubectl drain` needs `--force` for pods with
    /// no owner. The namespace is a safe owner, because deleting it deletes its pods anyway.
    async fn owner_of_pods(&self, namespace: &str) -> Result<Option<OwnerReference>, LaunchError> {
        if let Some((read_at, owner)) = self.pod_owner_cache.lock().get(namespace)
            && read_at.elapsed() < OWNER_CACHE_TIME
        {
            return Ok(owner.clone());
        }

        let read_at = Instant::now();
        let owner = match self.call_with_timeout(Api::<Namespace>::all(self.client.clone()).get_opt(namespace)).await {
            Ok(None) => return Ok(None),
            Ok(Some(found)) => found.owner_ref(&()).map(|owner| OwnerReference { controller: Some(true), ..owner }),
            Err(KubeError::Api(status)) if status.code == 403 => None,
            Err(error) => return Err(error.into()),
        };
        self.pod_owner_cache.lock().insert(namespace.to_owned(), (read_at, owner.clone()));
        Ok(owner)
    }
}

/// Whether a pod was refused by a LimitRange, or by a ResourceQuota that demands a request or a limit.
fn is_resource_policy_refusal(code: u16, message: &str) -> bool {
    const MESSAGE_FRAGMENTS: [&str; 4] =
        [" usage per ", "limit to request ratio", "must specify", "resources.requests"];
    matches!(code, 403 | 422) && MESSAGE_FRAGMENTS.iter().any(|fragment| message.contains(fragment))
}
