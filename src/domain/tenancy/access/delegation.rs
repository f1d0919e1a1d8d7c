//! Lets a portal or a pipeline, the delegate, make a call on behalf of a user.
//!
//! The call is checked against the user's rights alone, and the audit log names both. The delegate can only submit,
//! follow and kill tasks. It cannot make a token, so removing a group from `acts_for_groups` ends its access at once.

use std::sync::Arc;

use super::Caller;
use crate::domain::{Error, Result, quoted};

/// The header that names the user on whose behalf a call is made.
pub const ON_BEHALF_OF_HEADER: &str = "yard-on-behalf-of";

const DELEGABLE_RPCS: [&str; 33] = [
    "SubmitJob",
    "SubmitJobs",
    "RerunJob",
    "RerunSweep",
    "UploadCode",
    "LaunchNotebook",
    "LaunchShell",
    "LaunchTensorboard",
    "WhoAmI",
    "GetTask",
    "GetJob",
    "GetSweep",
    "GetNotebook",
    "GetShell",
    "GetTensorboard",
    "ExplainTask",
    "ListTasks",
    "ListJobs",
    "ListSweeps",
    "ListTrials",
    "ListMetrics",
    "ListCheckpoints",
    "ListNotebooks",
    "ListShells",
    "ListTensorboards",
    "WatchEvents",
    "WatchReadiness",
    "StreamLogs",
    "KillTasks",
    "KillJob",
    "KillNotebook",
    "KillShell",
    "KillTensorboard",
];

impl Caller {
    /// Returns `user` as the caller, if this caller may make the present RPC on that user's behalf.
    pub fn on_behalf_of(self, user: &str) -> Result<Self> {
        let rpc_name = self.origin.rpc_name;
        if !DELEGABLE_RPCS.contains(&rpc_name) {
            return Err(Error::PermissionDenied(format!(
                "{rpc_name} cannot be called on behalf of a user; only calls that submit, follow or kill tasks can"
            )));
        }

        let groups = self.directory.user(&self.user).map_or(&[][..], |delegate| &delegate.acts_for_groups);
        if !self.directory.groups_of(user).any(|group| groups.iter().any(|allowed| allowed == group)) {
            return Err(Error::PermissionDenied(format!(
                "{} may not act for {}: a cluster admin must name one of that user's groups in \
                 `yard user update --acts-for`",
                self.user,
                quoted(user)
            )));
        }

        let mut caller = Self::from_user_name(self.directory.clone(), user)
            .map_err(|_| Error::PermissionDenied(format!("{user} is disabled")))?;
        caller.origin = self.origin.clone();
        caller.origin.delegate_name = Some(self.user.clone());
        Ok(Self { expiry: self.expiry, delegate: Some(Arc::new(self)), ..caller })
    }
}
