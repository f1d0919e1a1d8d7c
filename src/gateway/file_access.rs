//! Runs commands that read a task's files. A command runs in the task's replica if that is running, and otherwise in a
//! temporary file-access replica that mounts the same folders.

use futures::{StreamExt, stream};

use super::{AuthorizedReplica, Gateway};
use crate::{
    domain::{
        Error, Result,
        lifecycle::wrong_state_error,
        quoted,
        tenancy::access::{ExecAccess, Permit},
    },
    launcher::{
        file_access,
        session::{SessionOutputStream, SessionTarget},
    },
    plan,
    plan::AttemptPlan,
};

/// Where a command that reads a task's files runs.
pub enum FileAccessRoute {
    RunningReplica(AuthorizedReplica),
    /// The plan of a replica that is started only for this command.
    FileAccessReplica(Box<AttemptPlan>),
}

impl Gateway {
    /// Chooses where a command that reads `path` runs. Returns that route, and the path that the command must use
    /// there.
    pub async fn resolve_file_access(
        &self,
        permit: Permit<ExecAccess>,
        replica: &str,
        path: &str,
    ) -> Result<(FileAccessRoute, String)> {
        let task = self.store.get_task(&permit.to_read_permit()).await?;
        let directory = self.store.directory().await?;
        let server = self.store.server_id();
        let mut plan = plan::plan_file_access(&task, replica, permit.user(), &directory, server, fastrand::u16(..));
        if let Ok(plan) = &mut plan {
            // A cluster admin's task is not confined, which means that as a local process it can reach the whole
            // machine. A user who is not a cluster admin may be reading such a task, and must be confined all the same.
            plan.inputs.needs_confinement |= !directory.is_cluster_admin(permit.user());
        }

        let locate =
            |plan: &AttemptPlan| self.launcher.locate_path(plan.attempt.task, task.spec.as_ref()?, &plan.inputs, path);
        let real_path = plan.as_ref().ok().and_then(locate).map(|location| location.real_path);

        match self.find_running_replica(permit, replica).await {
            Ok(replica) => Ok((FileAccessRoute::RunningReplica(replica), real_path.unwrap_or_else(|| path.to_owned()))),
            Err(Error::Refused { .. }) if task.attempts.is_empty() => {
                Err(wrong_state_error(&task, "it has not run, so it has no files"))
            }
            Err(Error::Refused { .. }) => {
                let not_on_storage = || {
                    let problem =
                        format!("{} is on no storage, so it lasted only as long as the task's pod", quoted(path));
                    wrong_state_error(&task, &problem)
                };
                Ok((FileAccessRoute::FileAccessReplica(plan?.into()), real_path.ok_or_else(not_on_storage)?))
            }
            Err(error) => Err(error),
        }
    }

    /// Runs a command on `route`, with empty input.
    pub async fn run_file_command(&self, route: FileAccessRoute, argv: Vec<String>) -> Result<SessionOutputStream> {
        match route {
            FileAccessRoute::RunningReplica(replica) => {
                self.open_session(&replica, SessionTarget::Command { argv, terminal: None }, stream::empty().boxed())
                    .await
            }
            FileAccessRoute::FileAccessReplica(plan) => {
                Ok(file_access::run_command(&self.launcher, &plan, argv).await?)
            }
        }
    }
}
