//! Checks for `yard doctor` that the server has its RBAC permissions, that each storage has its claim or Secret, and
//! that no pod of another installation is in the tasks' namespaces.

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
    domain::{
        summarize_names,
        tenancy::{directory::Directory, storage::StorageLocation},
    },
    proto::{Check, Storage},
};

/// A resource, written as `kubectl auth can-i` takes it, and the verbs that the server needs on it.
type RbacPermission = (&'static str, &'static [&'static str]);

/// The permissions that the server needs in every namespace in which tasks run.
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
/// What the server also needs in its own namespace, for the Secrets that hold users' personal secrets and the
/// database's high-water mark.
const OWN_NAMESPACE_PERMISSION: RbacPermission = ("secrets", &["get", "patch"]);
/// What the server also needs in tasks' namespaces if `kubernetes.network_policies` is on.
const NETWORK_POLICY_PERMISSION: RbacPermission = ("networkpolicies.networking.k8s.io", &["create", "delete"]);
/// What the server needs across the cluster if `kubernetes.watch_nodes` is on.
const NODE_PERMISSION: RbacPermission = ("nodes", &["list", "watch"]);
/// What the server also needs across the cluster if `scheduler.node_fit` is on.
const ALL_PODS_PERMISSION: RbacPermission = ("pods", &["list", "watch"]);

impl KubernetesLauncher {
    /// Runs all checks. If the Kubernetes API fails, that failure is the only result.
    pub(super) async fn diagnose_cluster(&self, directory: &Directory) -> Vec<Check> {
        let checks = async {
            let mut checks = self.check_permissions(directory).await?;
            checks.extend(self.check_storages(directory).await?);
            checks.extend(self.check_foreign_pods(directory).await?);
            Ok(checks)
        };
        checks.await.unwrap_or_else(|error: kube::Error| {
            let message = format!("The Kubernetes API failed: {}.", describe_kube_error(&error));
            vec![Check::fault(
                "rights",
                message,
                "Check the API server, and this server's connection to it. Tasks wait meanwhile.",
            )]
        })
    }

    /// Returns a fault for each scope in which the server lacks a permission, or else one passed check.
    async fn check_permissions(&self, directory: &Directory) -> kube::Result<Vec<Check>> {
        let vc_namespaces = Vec::from_iter(directory.all_vcs().map(|vc| vc.message().namespace.as_str()));
        let namespaces = self.namespaces_with_own(&vc_namespaces);

        let mut checks = Vec::new();
        // The empty namespace stands for the whole cluster.
        for namespace in [""].into_iter().chain(namespaces.iter().copied()) {
            let reviews = self.needed_permissions(namespace).into_iter().flat_map(|(resource, verbs)| {
                verbs.iter().map(move |verb| self.cluster.missing_permission(namespace, resource, verb))
            });
            let missing = Vec::from_iter(try_join_all(reviews).await?.into_iter().flatten());
            if !missing.is_empty() {
                let scope = if namespace.is_empty() {
                    "the whole cluster".to_owned()
                } else {
                    format!("namespace {namespace}")
                };
                let message = format!("In {scope} the server may not {}.", missing.join(", "));
                let fix = "Give the server's service account those rights. With the Helm chart, name every \
                           namespace in tasks.otherNamespaces.";
                checks.push(Check::fault("rights", message, fix));
            }
        }

        if checks.is_empty() {
            let message = format!("The server has all the rights that it needs. Namespaces: {}.", namespaces.len());
            checks.push(Check::fine("rights", message));
        }
        Ok(checks)
    }

    /// The permissions that the server needs in `namespace`, or across the cluster if `namespace` is empty.
    fn needed_permissions(&self, namespace: &str) -> Vec<RbacPermission> {
        let mut permissions = Vec::new();
        if namespace.is_empty() {
            permissions.extend(self.settings.watch_nodes.then_some(NODE_PERMISSION));
            permissions.extend(self.settings.counts_other_pods.then_some(ALL_PODS_PERMISSION));
        } else {
            permissions.extend(TASK_NAMESPACE_PERMISSIONS);
            permissions.extend(self.settings.network_policies.then_some(NETWORK_POLICY_PERMISSION));
        }
        if namespace == self.namespace {
            permissions.push(OWN_NAMESPACE_PERMISSION);
        }
        permissions
    }

    /// Warns of the pods that Marshalyard created for another database, and that this server therefore leaves alone.
    async fn check_foreign_pods(&self, directory: &Directory) -> kube::Result<Vec<Check>> {
        let selector = format!("{INSTALLATION_LABEL},{INSTALLATION_LABEL}!={}", self.cluster.installation());
        let foreign_pods = ListParams::default().labels(&selector);
        let vc_namespaces = Vec::from_iter(directory.all_vcs().map(|vc| vc.message().namespace.as_str()));

        let mut checks = Vec::new();
        for namespace in self.namespaces_with_own(&vc_namespaces) {
            let pods = self.cluster.pod_api(namespace);
            let names = match self.cluster.call_with_timeout(pods.list_metadata(&foreign_pods)).await {
                // `check_permissions` reports the missing right.
                Err(kube::Error::Api(status)) if status.code == 403 => continue,
                listed => Vec::from_iter(listed?.iter().map(ResourceExt::name_any)),
            };
            if !names.is_empty() {
                let names = summarize_names(&names);
                let message =
                    format!("These pods in {namespace} belong to no installation that this server knows: {names}.");
                let fix = format!(
                    "If no other Marshalyard uses the namespace, the pods belong to an earlier database. Start the \
                     server on that database, or delete the pods and remove their finalizers. Their selector \
                     is '{selector}'."
                );
                checks.push(Check::warning("tasks", message, fix));
            }
        }
        Ok(checks)
    }

    /// Checks that each storage's claim or Secret exists in the namespace of its virtual cluster.
    async fn check_storages(&self, directory: &Directory) -> kube::Result<Vec<Check>> {
        let mut checks = Vec::new();
        for storage in directory.all_storages() {
            let namespace = directory.vc(&storage.virtual_cluster).map_or("", |vc| &vc.message().namespace);
            let namespace = self.namespace_or_default(namespace);
            let subject = format!("{} in {}", storage.name, storage.virtual_cluster);
            match self.cluster.missing_storage_object(namespace, storage).await {
                Ok(None) => {}
                Ok(Some(missing_object)) => {
                    let message = format!("{subject}: namespace {namespace} has no {missing_object}.");
                    checks.push(Check::fault(
                        "storages",
                        message,
                        "Create the missing object in that namespace, or use `yard storage update`.",
                    ));
                }
                Err(kube::Error::Api(status)) if status.code == 403 => {
                    let message = format!("{subject}: the server may not read the storage's claim or Secret.");
                    checks.push(Check::warning("storages", message, "Test the storage with `yard storage probe`."));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Check::storage_checks_or_fine(directory, checks))
    }
}

impl ClusterClient {
    /// Asks whether the server may use `verb` on `resource`. If it may not, returns the permission in words, such as
    /// `list pods`.
    async fn missing_permission(&self, namespace: &str, resource: &str, verb: &str) -> kube::Result<Option<String>> {
        let (kind_and_group, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        let (kind, group) = kind_and_group.split_once('.').unwrap_or((kind_and_group, ""));
        let attributes = ResourceAttributes {
            namespace: Some(namespace.to_owned()),
            group: Some(group.to_owned()),
            resource: Some(kind.to_owned()),
            subresource: Some(subresource.to_owned()),
            verb: Some(verb.to_owned()),
            ..Default::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
        let request = SelfSubjectAccessReview { spec, ..Default::default() };

        let review =
            self.call_with_timeout(Api::all(self.client.clone()).create(&PostParams::default(), &request)).await?;
        let is_allowed = review.status.is_some_and(|status| status.allowed);
        Ok((!is_allowed).then(|| format!("{verb} {resource}")))
    }

    /// Names the claim or Secret that `storage` needs, if `namespace` lacks it.
    async fn missing_storage_object(&self, namespace: &str, storage: &Storage) -> kube::Result<Option<String>> {
        if let Ok(StorageLocation::VolumeClaim(name)) = StorageLocation::from_storage(storage) {
            let claims = Api::<PersistentVolumeClaim>::namespaced(self.client.clone(), namespace);
            let claim = self.call_with_timeout(claims.get_opt(&name)).await?;
            let phase = claim.map(|claim| claim.status.and_then(|status| status.phase).unwrap_or_default());
            // A Pending claim counts as usable, because it may only be waiting for its first pod.
            let is_unusable = phase.is_none_or(|phase| phase == "Lost");
            return Ok(is_unusable.then(|| format!("usable PersistentVolumeClaim {name}")));
        }

        if storage.credentials_secret.is_empty() {
            return Ok(None);
        }
        let secrets = Api::<Secret>::namespaced(self.client.clone(), namespace);
        let secret = self.call_with_timeout(secrets.get_metadata_opt(&storage.credentials_secret)).await?;
        Ok(secret.is_none().then(|| format!("Secret {}", storage.credentials_secret)))
    }
}
