//! This module holds what an admin has configured for each GPU type: the Kubernetes resource under which nodes offer
//! the type, and what a replica gets together with such GPUs.
//!
//! Most types need no configuration. Nodes offer them under the default GPU resource, and a node label names the type.
//! A type with a resource of its own, such as a MIG profile or an AMD GPU, can share a node with other types.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::domain::{
    Error, Result,
    base::{
        amount::ANY_GPU_TYPE,
        error::{AtField, require},
        yaml,
    },
    spec::{
        check_annotation_key, check_argument, check_env_name, check_gpu_type, check_labels,
        extended_resources::{ExtendedAmounts, MAX_NAMED_BY_GPU_TYPES, check_extended_resource_name},
    },
};

/// One entry of `kubernetes.gpu_types` in the configuration.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GpuTypeSettings {
    /// The resource under which nodes offer this type, if that is not the default GPU resource.
    pub resource: Option<String>,
    /// The labels that tell the nodes of this type from other nodes that offer `resource`.
    pub node_selector: BTreeMap<String, String>,
    /// The fewest GPUs with which a replica gets the four fields below.
    #[serde(deserialize_with = "yaml::count")]
    pub min_gpus: u16,
    /// The extended resources that each replica gets.
    pub extended: ExtendedAmounts,
    /// The extended resources that a replica gets for each of its GPUs.
    pub extended_per_gpu: ExtendedAmounts,
    /// Environment variables. A task's own value of a variable wins.
    pub env: BTreeMap<String, String>,
    /// Annotations for the replica's pod.
    pub annotations: BTreeMap<String, String>,
}

impl GpuTypeSettings {
    /// Whether a replica with `gpus` GPUs of this type gets the type's resources, variables and annotations.
    pub fn attaches_to(&self, gpus: u64) -> bool {
        gpus >= self.min_gpus.max(1).into()
    }
}

/// The configured GPU types, and the resource under which nodes offer all other types.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GpuTypes {
    pub default_resource: String,
    pub by_name: BTreeMap<String, GpuTypeSettings>,
}

impl GpuTypes {
    /// The resource under which nodes offer a type, if that is not the default GPU resource. A task gets such a type
    /// only by naming it, because most images cannot use another maker's GPU, or a slice of a GPU.
    pub fn own_resource(&self, gpu_type: &str) -> Option<&str> {
        self.by_name.get(gpu_type)?.resource.as_deref()
    }

    /// The resource that a pod asks for to get GPUs of a type. The type may be empty.
    pub fn resource_of(&self, gpu_type: &str) -> &str {
        self.own_resource(gpu_type).unwrap_or(&self.default_resource)
    }

    /// Every resource under which nodes offer GPUs.
    pub fn gpu_resources(&self) -> BTreeSet<&str> {
        let own_resources = self.by_name.values().filter_map(|settings| settings.resource.as_deref());
        own_resources.chain([self.default_resource.as_str()]).collect()
    }

    /// The extended resources that the scheduler must count for these types. The GPU resources are among them if there
    /// are several, because a node's total of GPUs then does not say how many of each type are free.
    pub fn counted_resources(&self) -> BTreeSet<&str> {
        let mut names = Some(self.gpu_resources()).filter(|names| names.len() > 1).unwrap_or_default();
        for settings in self.by_name.values() {
            names.extend(settings.extended.iter().chain(settings.extended_per_gpu.iter()).map(|(name, _)| name));
        }
        names
    }

    /// All extended resources of a replica: its GPUs, what comes with the GPUs, and what it has `requested` itself.
    /// Where two of these name the same resource, the larger amount counts.
    pub fn extended_for_replica(&self, gpu_type: &str, gpus: u64, requested: &ExtendedAmounts) -> ExtendedAmounts {
        let mut amounts = requested.clone();
        amounts.raise_to(self.resource_of(gpu_type), gpus);
        if let Some(settings) = self.by_name.get(gpu_type).filter(|settings| settings.attaches_to(gpus)) {
            amounts = amounts.max(&settings.extended);
            for (name, amount) in settings.extended_per_gpu.iter() {
                amounts.raise_to(name, amount.saturating_mul(gpus));
            }
        }
        amounts
    }

    /// Checks the configured types. The field of an error about one type starts with that type's name.
    pub fn validate(&self) -> Result<()> {
        for (name, settings) in &self.by_name {
            check_gpu_type(name).at_field(name)?;
            require(name != ANY_GPU_TYPE, || "stands for every type, so it cannot name one".into()).at_field(name)?;
            self.validate_type(settings).map_err(|error| error.under_field(name))?;
        }
        let count = self.counted_resources().len();
        require(count <= MAX_NAMED_BY_GPU_TYPES, || {
            format!("kubernetes.gpu_types names {count} resources, more than the limit of {MAX_NAMED_BY_GPU_TYPES}")
        })
        .map_err(Error::refused)
    }

    fn validate_type(&self, settings: &GpuTypeSettings) -> Result<()> {
        if let Some(resource) = &settings.resource {
            check_extended_resource_name(resource).at_field("resource")?;
            require(*resource != self.default_resource, || "is the default `gpu_resource`; leave it out".into())
                .at_field("resource")?;
            let sharers = self.by_name.values().filter(|other| other.resource == settings.resource);
            require(sharers.count() == 1 || !settings.node_selector.is_empty(), || {
                format!("is needed, because another type has the resource {resource} too")
            })
            .at_field("node_selector")?;
        }
        require(settings.resource.is_some() || settings.node_selector.is_empty(), || {
            "needs `resource`; without it, `gpu_type_label` says which nodes have the type".into()
        })
        .at_field("node_selector")?;
        check_labels("node_selector", &settings.node_selector)?;

        for (field, amounts) in [("extended", &settings.extended), ("extended_per_gpu", &settings.extended_per_gpu)] {
            amounts.iter().try_for_each(|(name, _)| self.check_is_no_gpu_resource(name)).at_field(field)?;
        }
        for (name, value) in &settings.env {
            check_env_name(name).and_then(|()| check_argument(value, name.len() + 1)).at_field("env")?;
        }
        settings.annotations.keys().try_for_each(|key| check_annotation_key(key)).at_field("annotations")
    }

    /// Refuses GPUs as an extended resource, because no quota would count them.
    pub fn check_is_no_gpu_resource(&self, name: &str) -> Result<(), String> {
        require(!self.gpu_resources().contains(name), || {
            format!("{name} is a GPU resource; ask for it with `gpus` and `gpu_type`")
        })
    }
}
