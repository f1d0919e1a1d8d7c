//! Holds the commands for virtual clusters, nodes, storages, templates, the set-up as a whole, usage, and checking the
//! installation.

pub(crate) mod doctor;
mod gpu_tables;
pub(crate) mod nodes;
pub(crate) mod setup;
pub(crate) mod storages;
pub(crate) mod templates;
pub(crate) mod top;
pub(crate) mod usage;
pub(crate) mod virtual_clusters;
