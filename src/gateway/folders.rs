//! Reaching a task's files: in a replica that runs, or else in a helper that has its folders.

use futures::{StreamExt, stream};

use super::{Door, Gateway};
use crate::{
    domain::{
        Error, Result,
        access::{Inside, Permit},
        lifecycle::refusal,
        quoted,
    },
    launcher::{
        session::{Outflows, Target},
        visit,
    },
    plan::{self, Plan},
};

pub enum Way {
    Door(Door),
    Visit(Box<Plan>),
}

impl Gateway {
    /// The way to `path`, and what a command that has come that way calls it.
    pub async fn way_to(&self, permit: Permit<Inside>, replica: &str, path: &str) -> Result<(Way, String)> {
        let task = self.store.task(&permit.reading()).await?;
        let directory = self.store.directory().await?;
        let mut plan = plan::visit(&task, replica, &directory, self.store.server(), uuid::Uuid::new_v4().as_fields().1);
        if let Ok(plan) = &mut plan {
            // Someone else may be reading a cluster admin's task.
            plan.supplies.needs_confinement |= !directory.is_cluster_admin(permit.user());
        }
        let locate = |plan: &Plan| self.launcher.locate(plan.attempt.task, task.spec.as_ref()?, &plan.supplies, path);
        let real = plan.as_ref().ok().and_then(locate).map(|at| at.real);
        match self.door(permit, replica).await {
            Ok(door) => Ok((Way::Door(door), real.unwrap_or_else(|| path.to_owned()))),
            Err(Error::Refused { .. }) if task.attempts.is_empty() => {
                Err(refusal(&task, "it has not run, so it has no files"))
            }
            Err(Error::Refused { .. }) => {
                let gone = || {
                    refusal(&task, &format!("{} is on no storage, so it lasted only as long as its pod", quoted(path)))
                };
                Ok((Way::Visit(plan?.into()), real.ok_or_else(gone)?))
            }
            Err(error) => Err(error),
        }
    }

    /// The command has no input.
    pub async fn run(&self, way: Way, argv: Vec<String>) -> Result<Outflows> {
        match way {
            Way::Door(door) => {
                self.open(&door, Target::Command { argv, terminal: None }, stream::empty().boxed()).await
            }
            Way::Visit(plan) => Ok(visit::run(&self.launcher, &plan, argv).await?),
        }
    }
}
