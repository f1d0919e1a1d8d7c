//! Which task an id in a request means.

use super::AccessControl;
use crate::{
    domain::{
        Error, Result,
        base::{
            error::AtField,
            id::{IdPrefix, TaskId},
        },
        tenancy::access::{Caller, Permit, TaskIdentity},
    },
    proto::TaskKind,
};

/// The tasks that an id in a request could mean, whoever may see them.
pub struct IdMatches {
    /// Such as `task` or `sweep`.
    kind_name: &'static str,
    request_field: String,
    prefix: IdPrefix,
    identities: Vec<TaskIdentity>,
}

impl IdMatches {
    /// The one that the caller can see. The answer does not depend on any other.
    pub fn only_visible_match(&self, caller: &Caller) -> Result<&TaskIdentity> {
        let (mut visible, prefix) =
            (self.identities.iter().filter(|task| caller.authorize_read(task).is_ok()), &self.prefix);
        match (visible.next(), visible.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => Err(Error::NotFound(format!("there is no {} {prefix}", self.kind_name))),
            _ => Err(Error::invalid(
                &self.request_field,
                format!("several {}s start with {prefix}; give more of the id", self.kind_name),
            )),
        }
    }

    /// The one that the call was about, for the audit log: also if the caller cannot see it.
    pub fn audit_target(&self, caller: &Caller) -> Option<&TaskIdentity> {
        self.only_visible_match(caller).ok().or(self.identities.first().filter(|_| self.identities.len() == 1))
    }
}

impl AccessControl {
    /// `id` is the request's `field`.
    pub async fn find_task_matches(&self, kind: Option<TaskKind>, field: &str, id: &str) -> Result<IdMatches> {
        let prefix: IdPrefix = id.parse().at_field(field)?;
        Ok(IdMatches {
            kind_name: "task",
            identities: self.store.find_tasks_by_prefix(&prefix, kind).await?,
            request_field: field.to_owned(),
            prefix,
        })
    }

    /// As `candidates`.
    pub async fn find_sweep_matches(&self, field: &str, id: &str) -> Result<IdMatches> {
        let prefix: IdPrefix = id.parse().at_field(field)?;
        Ok(IdMatches {
            kind_name: "sweep",
            identities: self.store.find_sweeps_by_prefix(&prefix).await?,
            request_field: field.to_owned(),
            prefix,
        })
    }

    pub async fn authorize_sweep_read(&self, caller: &Caller, field: &str, id: &str) -> Result<Permit<TaskId>> {
        caller.authorize_read(self.find_sweep_matches(field, id).await?.only_visible_match(caller)?)
    }

    pub async fn resolve_job_or_sweep(&self, caller: &Caller, field: &str, id: &str) -> Result<TaskIdentity> {
        let mut both = IdMatches { kind_name: "job or sweep", ..self.find_sweep_matches(field, id).await? };
        both.identities.extend(self.store.find_tasks_by_prefix(&both.prefix, Some(TaskKind::Job)).await?);
        both.only_visible_match(caller).cloned()
    }

    /// The task that `id` stands for among those of `kind` that the caller can see.
    pub async fn resolve_task(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        field: &str,
        id: &str,
    ) -> Result<TaskIdentity> {
        self.find_task_matches(kind, field, id).await?.only_visible_match(caller).cloned()
    }

    pub async fn authorize_task_read(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        field: &str,
        id: &str,
    ) -> Result<Permit<TaskId>> {
        caller.authorize_read(&self.resolve_task(caller, kind, field, id).await?)
    }
}
