//! For a diagnosis: the server's rights, the storages' claims, and the pods that are there.

use futures::future::try_join_all;
use k8s_openapi::api::{
    authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec},
    core::v1::{PersistentVolumeClaim, Secret},
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};

use super::{
    KubernetesLauncher,
    api::{ClusterClient, errors::describe_kube_error},
    pod::INSTALLATION_LABEL,
};
use crate::{
    domain::tenancy::{directory::Directory, storage::StorageLocation},
    launcher::{LaunchError, ReplicaHandle},
    proto::{Check, Storage},
};

/// A resource as `kubectl auth can-i` takes it, and verbs.
type RbacPermission = (&'static str, &'static [&'static str]);

const TASK_NAMESPACE_PERMISSIONS: [RbacPermission; 10] = [
    ("pods", &["create", "get", "list", "watch", "patch", "delete"]),
    ("pods/log", &["get"]),
    ("pods/exec", &["get", "create"]),
    ("pods/portforward", &["get", "create"]),
    ("events", &["list", "watch"]),
    ("services", &["create", "get", "delete"]),
    ("secrets", &["create", "delete"]),
    ("limitranges", &["list"]),
    ("resourcequotas", &["list"]),
    ("namespaces", &["get"]),
];
const OWN_NAMESPACE_PERMISSION: RbacPermission = ("secrets", &["get", "patch"]);
const NETWORK_POLICY_PERMISSION: RbacPermission = ("networkpolicies.networking.k8s.io", &["create", "delete"]);
const NODE_PERMISSION: RbacPermission = ("nodes", &["list", "watch"]);
const ALL_PODS_PERMISSION: RbacPermission = ("pods", &["list", "watch"]);

impl KubernetesLauncher {
    pub(super) async fn diagnose_cluster(&self, directory: &Directory) -> Vec<Check> {
        let checks =
            async { Ok([self.check_permissions(directory).await?, self.check_storages(directory).await?].concat()) };
        checks.await.unwrap_or_else(|error: kube::Error| {
            let message = format!("The Kubernetes API failed: {}.", describe_kube_error(&error));
            vec![Check::fault(
                "rights",
                message,
                "Check the API server, and the server's way to it. Tasks wait meanwhile.",
            )]
        })
    }

    async fn check_permissions(&self, directory: &Directory) -> kube::Result<Vec<Check>> {
        let namespaces =
            self.namespaces_with_own(&Vec::from_iter(directory.all_vcs().map(|vc| vc.message().namespace.as_str())));
        let mut checks = Vec::new();
        for namespace in [""].into_iter().chain(namespaces.iter().copied()) {
            let (mut rights, place) = match namespace {
                "" => (vec![NODE_PERMISSION], "the whole cluster".to_owned()),
                _ => (TASK_NAMESPACE_PERMISSIONS.to_vec(), format!("namespace {namespace}")),
            };
            rights.extend((namespace.is_empty() && self.settings.counts_other_pods).then_some(ALL_PODS_PERMISSION));
            rights
                .extend((!namespace.is_empty() && self.settings.network_policies).then_some(NETWORK_POLICY_PERMISSION));
            rights.extend((namespace == self.namespace).then_some(OWN_NAMESPACE_PERMISSION));
            let each = rights.into_iter().flat_map(|(resource, verbs)| verbs.iter().map(move |verb| (resource, *verb)));
            let lacks =
                try_join_all(each.map(|(resource, verb)| self.cluster.missing_permission(namespace, resource, verb)))
                    .await?;
            if let lacking @ [_, ..] = Vec::from_iter(lacks.into_iter().flatten()).as_slice() {
                let message = format!("In {place} the server may not {}.", lacking.join(", "));
                let fix = "Give its account those rights. With the Helm chart, name every namespace in tasks.otherNamespaces.";
                checks.push(Check::fault("rights", message, fix));
            }
        }
        let fine =
            || Check::fine("rights", format!("The server has all that it needs. Namespaces: {}.", namespaces.len()));
        Ok(if checks.is_empty() { vec![fine()] } else { checks })
    }

    async fn check_storages(&self, directory: &Directory) -> kube::Result<Vec<Check>> {
        let mut checks = Vec::new();
        for storage in directory.all_storages() {
            let namespace = directory.vc(&storage.virtual_cluster).map_or("", |vc| &vc.message().namespace);
            let (namespace, which) =
                (self.namespace_or_own(namespace), format!("{} in {}", storage.name, storage.virtual_cluster));
            match self.cluster.missing_storage_object(namespace, storage).await {
                Ok(None) => {}
                Ok(Some(lack)) => {
                    let message = format!("{which}: namespace {namespace} has no {lack}.");
                    checks.push(Check::fault("storages", message, "Create it there, or use `yard storage update`."));
                }
                Err(kube::Error::Api(status)) if status.code == 403 => {
                    let message = format!("{which}: the server may not look at its claim or Secret.");
                    checks.push(Check::warning("storages", message, "Try it with `yard storage probe`."));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Check::storage_checks_or_fine(directory, checks))
    }
}

impl ClusterClient {
    /// The right in words, if we lack it.
    async fn missing_permission(&self, namespace: &str, resource: &str, verb: &str) -> kube::Result<Option<String>> {
        let (kind, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
        let [namespace, group, kind, subresource, asked] =
            [namespace, group, kind, subresource, verb].map(|text| Some(text.to_owned()));
        let attributes =
            ResourceAttributes { namespace, group, resource: kind, subresource, verb: asked, ..Default::default() };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let review =
            self.call_with_timeout(Api::all(self.client.clone()).create(&PostParams::default(), &review)).await?;
        Ok((!review.status.is_some_and(|status| status.allowed)).then(|| format!("{verb} {resource}")))
    }

    async fn missing_storage_object(&self, namespace: &str, storage: &Storage) -> kube::Result<Option<String>> {
        if let Ok(StorageLocation::VolumeClaim(name)) = StorageLocation::from_storage(storage) {
            let claim = self
                .call_with_timeout(
                    Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace).get_opt(&name),
                )
                .await?;
            // One that is Pending may only wait for its first pod.
            let phase = claim.map(|claim| claim.status.and_then(|status| status.phase).unwrap_or_default());
            return Ok(phase
                .is_none_or(|phase| phase == "Lost")
                .then(|| format!("usable PersistentVolumeClaim {name}")));
        } else if storage.credentials_secret.is_empty() {
            return Ok(None);
        }
        let secret = self
            .call_with_timeout(
                Api::<Secret>::namespaced(self.client.clone(), namespace).get_metadata_opt(&storage.credentials_secret),
            )
            .await?;
        Ok(secret.is_none().then(|| format!("Secret {}", storage.credentials_secret)))
    }

    /// None where we may not look, which is a fault of its own.
    pub async fn list_replicas(&self, namespace: &str) -> Result<Vec<ReplicaHandle>, LaunchError> {
        let ours = ListParams::default().labels(&format!("{INSTALLATION_LABEL}={}", self.installation()));
        match self.call_with_timeout(self.pod_api(namespace).list_metadata(&ours)).await {
            Err(kube::Error::Api(status)) if status.code == 403 => Ok(Vec::new()),
            pods => {
                Ok(pods?.iter().filter_map(|pod| ReplicaHandle::from_object_name(namespace, &pod.name_any())).collect())
            }
        }
    }
}
