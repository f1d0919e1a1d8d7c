//! Users, groups, tokens, permissions, virtual clusters, quotas and storages, with the rules for changing them.

pub mod access;
pub mod audit;
pub mod directory;
pub mod edit;
pub mod external_identity;
pub mod quota;
pub mod ssh;
pub mod storage;
pub mod token;
pub mod vc;
