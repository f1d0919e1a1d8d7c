//! These modules store who may use the cluster and what they have used: the directory (users, groups, tokens, virtual
//! clusters and the like), credentials, the audit log and usage.

pub(in crate::store) mod audit;
pub(in crate::store) mod browser_sessions;
pub(in crate::store) mod directory;
pub(in crate::store) mod gpu_usage;
pub(in crate::store) mod keys;
mod last_seen;
pub(in crate::store) mod measured_usage;
pub(in crate::store) mod quota_usage;
mod sessions;
pub(in crate::store) mod usage_report;
