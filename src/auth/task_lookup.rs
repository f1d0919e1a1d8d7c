//! Resolves an id in a request, which may be only a prefix, to a task or a sweep that the caller can see. A sweep is a
//! set of jobs that were submitted together.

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

/// The tasks or sweeps whose ids start with a prefix, including those that the caller cannot see.
pub struct IdMatches {
    /// What error messages call a match, such as `task` or `sweep`.
    kind_name: &'static str,
    /// The field of the request that held the id.
    request_field: String,
    prefix: IdPrefix,
    identities: Vec<TaskIdentity>,
}

impl IdMatches {
    /// Returns the single match that the caller can see. The matches that the caller cannot see never affect the
    /// result, so an error reveals nothing about them.
    pub fn only_visible_match(&self, caller: &Caller) -> Result<&TaskIdentity> {
        let prefix = &self.prefix;
        let mut visible = self.identities.iter().filter(|task| caller.authorize_read(task).is_ok());
        match (visible.next(), visible.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => Err(Error::NotFound(format!("there is no {} {prefix}", self.kind_name))),
            _ => Err(Error::invalid(
                &self.request_field,
                format!("several {}s start with {prefix}; give more of the id", self.kind_name),
            )),
        }
    }

    /// Returns the match that the audit log should name: the single visible match, or else the only match, even if the
    /// caller cannot see it.
    pub fn audit_target(&self, caller: &Caller) -> Option<&TaskIdentity> {
        self.only_visible_match(caller).ok().or(self.identities.first().filter(|_| self.identities.len() == 1))
    }
}

impl AccessControl {
    /// Finds the tasks whose ids start with `id`. `field` names the request's field in errors.
    pub async fn find_task_matches(&self, kind: Option<TaskKind>, field: &str, id: &str) -> Result<IdMatches> {
        let prefix: IdPrefix = id.parse().at_field(field)?;
        Ok(IdMatches {
            kind_name: "task",
            identities: self.store.find_tasks_by_prefix(&prefix, kind).await?,
            request_field: field.to_owned(),
            prefix,
        })
    }

    /// Finds the sweeps whose ids start with `id`. `field` names the request's field in errors.
    pub async fn find_sweep_matches(&self, field: &str, id: &str) -> Result<IdMatches> {
        let prefix: IdPrefix = id.parse().at_field(field)?;
        Ok(IdMatches {
            kind_name: "sweep",
            identities: self.store.find_sweeps_by_prefix(&prefix).await?,
            request_field: field.to_owned(),
            prefix,
        })
    }

    /// Resolves `id` to a sweep, and returns the permit to read it.
    pub async fn authorize_sweep_read(&self, caller: &Caller, field: &str, id: &str) -> Result<Permit<TaskId>> {
        caller.authorize_read(self.find_sweep_matches(field, id).await?.only_visible_match(caller)?)
    }

    /// Resolves `id` among the jobs and sweeps that the caller can see.
    pub async fn resolve_job_or_sweep(&self, caller: &Caller, field: &str, id: &str) -> Result<TaskIdentity> {
        let mut matches = IdMatches { kind_name: "job or sweep", ..self.find_sweep_matches(field, id).await? };
        matches.identities.extend(self.store.find_tasks_by_prefix(&matches.prefix, Some(TaskKind::Job)).await?);
        matches.only_visible_match(caller).cloned()
    }

    /// Resolves `id` among the tasks that the caller can see. A `kind` of `None` matches every kind.
    pub async fn resolve_task(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        field: &str,
        id: &str,
    ) -> Result<TaskIdentity> {
        self.find_task_matches(kind, field, id).await?.only_visible_match(caller).cloned()
    }

    /// Resolves `id` to a task, and returns the permit to read it.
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
