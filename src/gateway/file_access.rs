//! Reaching a task's files: in a replica that runs, or else in a helper that has its folders.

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

pub enum FileAccessRoute {
    RunningReplica(AuthorizedReplica),
    FileAccessReplica(Box<AttemptPlan>),
}

impl Gateway {
    /// The way to `path`, and what a command that has come that way calls it.
    pub async fn resolve_file_access(
        &self,
        permit: Permit<ExecAccess>,
        replica: &str,
        path: &str,
    ) -> Result<(FileAccessRoute, String)> {
        let task = self.store.get_task(&permit.reading()).await?;
        let directory = self.store.directory().await?;
        let mut plan = plan::plan_file_access(
            &task,
            replica,
            &directory,
            self.store.server_id(),
            uuid::Uuid::new_v4().as_fields().1,
        );
        if let Ok(plan) = &mut plan {
            // Someone else may be reading a cluster admin's task.
            plan.inputs.needs_confinement |= !directory.is_cluster_admin(permit.user());
        }
        let locate =
            |plan: &AttemptPlan| self.launcher.locate_path(plan.attempt.task, task.spec.as_ref()?, &plan.inputs, path);
        let real = plan.as_ref().ok().and_then(locate).map(|at| at.real_path);
        match self.authorize_replica(permit, replica).await {
            Ok(door) => Ok((FileAccessRoute::RunningReplica(door), real.unwrap_or_else(|| path.to_owned()))),
            Err(Error::Refused { .. }) if task.attempts.is_empty() => {
                Err(wrong_state_error(&task, "it has not run, so it has no files"))
            }
            Err(Error::Refused { .. }) => {
                let gone = || {
                    wrong_state_error(
                        &task,
                        &format!("{} is on no storage, so it lasted only as long as its pod", quoted(path)),
                    )
                };
                Ok((FileAccessRoute::FileAccessReplica(plan?.into()), real.ok_or_else(gone)?))
            }
            Err(error) => Err(error),
        }
    }

    /// The command has no input.
    pub async fn run_file_command(&self, way: FileAccessRoute, argv: Vec<String>) -> Result<SessionOutputStream> {
        match way {
            FileAccessRoute::RunningReplica(door) => {
                self.open_session(&door, SessionTarget::Command { argv, terminal: None }, stream::empty().boxed()).await
            }
            FileAccessRoute::FileAccessReplica(plan) => {
                Ok(file_access::run_command(&self.launcher, &plan, argv).await?)
            }
        }
    }
}
