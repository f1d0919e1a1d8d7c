//! Who may use the cluster and what they have used: the directory, credentials, the audit log and GPU usage.

pub(crate) mod audit;
pub(crate) mod browser_sessions;
pub(crate) mod directory;
pub(crate) mod gpu_usage;
pub(crate) mod keys;
pub(crate) mod quota_usage;
