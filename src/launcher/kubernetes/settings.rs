//! Parses and validates the `kubernetes` section of the server's configuration.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;

use crate::domain::{
    Result,
    base::{
        error::{AtField, require},
        limits::Limits,
        yaml,
    },
    cluster::{
        gpu_types::{GpuTypeSettings, GpuTypes},
        topology::TopologyLevels,
    },
    spec::{check_dns_label, check_image, check_label_key},
};

/// The conditions with which node-problem-detector, and the node monitoring agent of Amazon EKS, report a broken node.
const DEFAULT_UNHEALTHY_CONDITIONS: [(&str, bool); 8] = [
    ("KernelDeadlock", true),
    ("ReadonlyFilesystem", true),
    ("CorruptDockerOverlay2", true),
    ("AcceleratedHardwareReady", false),
    ("ContainerRuntimeReady", false),
    ("KernelReady", false),
    ("NetworkingReady", false),
    ("StorageReady", false),
];

/// The `kubernetes` section of the server's configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesSettings {
    /// The server's own namespace. By default it is the namespace of the kubeconfig or the service account.
    pub namespace: Option<String>,
    /// The image of the helper containers, which must hold a static busybox.
    pub helper_image: String,
    /// The image of the job that tests access to a bucket.
    pub rclone_image: String,
    /// The image of a notebook whose spec names none.
    pub notebook_image: String,
    /// The image of a TensorBoard whose spec names none.
    pub tensorboard_image: String,
    /// How the server connects to a pod's port when it proxies a user's connection.
    pub reach: PodConnectionMode,
    /// The name of the extended resource under which nodes offer GPUs.
    pub gpu_resource: String,
    /// The node label that names a node's type of GPU.
    pub gpu_type_label: String,
    /// The GPU types that have a resource of their own, or that come with resources, variables or annotations.
    pub gpu_types: BTreeMap<String, GpuTypeSettings>,
    /// For each type of node condition that can report a fault, the status that does so.
    #[serde(deserialize_with = "yaml::boolean_map")]
    pub unhealthy_node_conditions: BTreeMap<String, bool>,
    /// Where the pods of NVIDIA's DCGM exporter are.
    pub gpu_exporter: GpuExporterSettings,
    /// The size of a pod's `/dev/shm` in bytes. By default it may grow up to the pod's memory limit.
    #[serde(deserialize_with = "yaml::some_size")]
    pub shared_memory: Option<u64>,
    /// The deadline of a single call to the Kubernetes API.
    #[serde(deserialize_with = "yaml::duration")]
    pub request_timeout: Duration,
    /// How often a watch is renewed.
    #[serde(deserialize_with = "yaml::duration")]
    pub watch_timeout: Duration,
    /// How long a replica waits for the names of the other replicas to resolve.
    #[serde(deserialize_with = "yaml::duration")]
    pub peer_timeout: Duration,
    /// How long a pod stays on a node after Kubernetes has found that node silent or not ready.
    #[serde(deserialize_with = "yaml::duration")]
    pub node_timeout: Duration,
    /// Whether a NetworkPolicy lets only the server reach tasks' pods. If so, the launcher creates further policies for
    /// everyone else who may connect.
    pub network_policies: bool,
    /// Whether the server watches the nodes. If not, it needs no cluster-wide rights, and knows of no node.
    pub watch_nodes: bool,
    /// Whether pods that this Marshalyard installation did not create count against a node's resources. Copied from
    /// `scheduler.node_fit`.
    #[serde(skip)]
    pub counts_other_pods: bool,
    /// The most bytes of log that a task may keep. Copied from `limits.log_size_per_task`.
    #[serde(skip)]
    pub log_limit: u64,
    /// The levels of the cluster's network. Copied from `scheduler.topology`.
    #[serde(skip)]
    pub topology: TopologyLevels,
}

/// The `kubernetes.gpu_exporter` section of the configuration. The defaults are those of NVIDIA's GPU Operator.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GpuExporterSettings {
    /// The namespace of the exporter's pods. Whoever can create pods there can make GPUs look idle.
    pub namespace: String,
    /// The label selector of the exporter's pods.
    pub selector: String,
    #[serde(deserialize_with = "yaml::count")]
    pub port: u16,
}

impl Default for GpuExporterSettings {
    fn default() -> Self {
        Self { namespace: "gpu-operator".into(), selector: "app=nvidia-dcgm-exporter".into(), port: 9400 }
    }
}

/// How the server connects to a pod's port.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PodConnectionMode {
    /// Like `Direct` if the server runs in a pod itself, and like `Forward` otherwise.
    Auto,
    /// To the pod's IP address.
    Direct,
    /// Through the API server's port forwarding.
    Forward,
}

impl Default for KubernetesSettings {
    fn default() -> Self {
        Self {
            namespace: None,
            helper_image: "docker.io/library/busybox:1.37.0-musl".into(),
            rclone_image: "docker.io/rclone/rclone:1.73".into(),
            notebook_image: "quay.io/jupyter/base-notebook:python-3.12".into(),
            tensorboard_image: "docker.io/tensorflow/tensorflow:2.19.0".into(),
            reach: PodConnectionMode::Auto,
            gpu_resource: "nvidia.com/gpu".into(),
            gpu_type_label: "nvidia.com/gpu.product".into(),
            gpu_types: BTreeMap::new(),
            unhealthy_node_conditions: DEFAULT_UNHEALTHY_CONDITIONS.map(|(name, status)| (name.into(), status)).into(),
            topology: TopologyLevels::default(),
            gpu_exporter: GpuExporterSettings::default(),
            shared_memory: None,
            request_timeout: Duration::from_secs(20),
            watch_timeout: Duration::from_secs(60),
            peer_timeout: Duration::from_secs(600),
            network_policies: false,
            watch_nodes: true,
            counts_other_pods: true,
            node_timeout: Duration::from_secs(60),
            log_limit: Limits::default().log_size_per_task,
        }
    }
}

impl KubernetesSettings {
    /// The configured GPU types, together with the resource of all other types.
    pub fn all_gpu_types(&self) -> GpuTypes {
        GpuTypes { default_resource: self.gpu_resource.clone(), by_name: self.gpu_types.clone() }
    }

    /// Checks the names, the images and the watch timeout. An error names the field that is wrong.
    pub fn validate(&self) -> Result<()> {
        self.namespace.as_deref().map_or(Ok(()), check_dns_label).at_field("namespace")?;
        require(self.watch_timeout.as_secs() <= 290, || "must be at most 290s".into()).at_field("watch_timeout")?;
        check_dns_label(&self.gpu_exporter.namespace).at_field("gpu_exporter.namespace")?;
        require(!self.gpu_exporter.selector.trim().is_empty(), || "is empty".into())
            .at_field("gpu_exporter.selector")?;
        check_image(&self.helper_image).at_field("helper_image")?;
        check_image(&self.rclone_image).at_field("rclone_image")?;
        check_image(&self.notebook_image).at_field("notebook_image")?;
        check_image(&self.tensorboard_image).at_field("tensorboard_image")?;
        check_label_key(&self.gpu_resource).at_field("gpu_resource")?;
        self.all_gpu_types().validate().map_err(|error| error.under_field("gpu_types"))?;
        check_label_key(&self.gpu_type_label).at_field("gpu_type_label")
    }
}
