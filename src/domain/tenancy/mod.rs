//! Describes who shares the cluster and what each of them may use: users, groups, tokens, permissions, virtual
//! clusters, quotas and storages. `directory` holds them, `access` checks a caller against them, and `edit` changes
//! them. `task_inputs` finds the folders, storages and secrets that a task may be given.

pub mod access;
pub mod audit;
pub mod directory;
pub mod edit;
pub mod external_identity;
pub mod pod_policy;
pub mod quota;
pub mod setup;
pub mod ssh;
pub mod storage;
pub mod task_inputs;
pub mod token;
pub mod vc;
