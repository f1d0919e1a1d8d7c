//! The commands for virtual clusters, storages, templates, GPU usage and the diagnosis of the cluster.

pub(crate) mod doctor;
pub(crate) mod storages;
pub(crate) mod templates;
pub(crate) mod top;
pub(crate) mod usage;
pub(crate) mod virtual_clusters;
