//! The `kubernetes` section of the configuration.

use std::time::Duration;

use serde::Deserialize;

use crate::domain::{
    Result,
    base::{
        error::{AtField, require},
        limits::Limits,
        yaml,
    },
    spec::{check_dns_label, check_image, check_label_key},
};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KubernetesSettings {
    pub namespace: Option<String>,
    pub helper_image: String,
    /// For probing buckets.
    pub rclone_image: String,
    pub notebook_image: String,
    pub tensorboard_image: String,
    pub reach: PodConnectionMode,
    pub gpu_resource: String,
    pub gpu_type_label: String,
    #[serde(deserialize_with = "yaml::some_size")]
    pub shared_memory: Option<u64>,
    #[serde(deserialize_with = "yaml::duration")]
    pub request_timeout: Duration,
    #[serde(deserialize_with = "yaml::duration")]
    pub watch_timeout: Duration,
    #[serde(deserialize_with = "yaml::duration")]
    pub peer_timeout: Duration,
    /// How long a pod stays on a node after Kubernetes has found that node silent or not ready.
    #[serde(deserialize_with = "yaml::duration")]
    pub node_timeout: Duration,
    /// Whether a NetworkPolicy keeps all but the server from our pods, so that we must let in whoever else may come.
    pub network_policies: bool,
    /// Follows `scheduler.node_fit`.
    #[serde(skip)]
    pub counts_other_pods: bool,
    /// Follows `limits.log_size_per_task`.
    #[serde(skip)]
    pub log_limit: u64,
}

/// How the gateway gets to a pod's port.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PodConnectionMode {
    /// Directly if the server is a pod itself.
    Auto,
    Direct,
    /// Through the API server.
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
            shared_memory: None,
            request_timeout: Duration::from_secs(20),
            watch_timeout: Duration::from_secs(60),
            peer_timeout: Duration::from_secs(600),
            network_policies: false,
            counts_other_pods: true,
            node_timeout: Duration::from_secs(60),
            log_limit: Limits::default().log_size_per_task,
        }
    }
}

impl KubernetesSettings {
    pub fn validate(&self) -> Result<()> {
        self.namespace.as_deref().map_or(Ok(()), check_dns_label).at_field("namespace")?;
        require(self.watch_timeout.as_secs() <= 290, || "must be at most 290s".into()).at_field("watch_timeout")?;
        check_image(&self.helper_image).at_field("helper_image")?;
        check_image(&self.rclone_image).at_field("rclone_image")?;
        check_image(&self.notebook_image).at_field("notebook_image")?;
        check_image(&self.tensorboard_image).at_field("tensorboard_image")?;
        check_label_key(&self.gpu_resource).at_field("gpu_resource")?;
        check_label_key(&self.gpu_type_label).at_field("gpu_type_label")
    }
}
