//! Holds the commands for logins, users, groups, tokens, personal secrets, notification channels, ACLs and the audit
//! log.

pub(crate) mod acl;
pub(crate) mod audit;
pub(crate) mod dashboard;
pub(crate) mod login;
pub(crate) mod notifications;
mod offboard;
mod provider_login;
pub(crate) mod secrets;
pub(crate) mod tokens;
pub(crate) mod users_and_groups;
