//! Which task an id in a request means.

use super::Access;
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Permit, TaskHead},
        error::AtField,
        id::{IdPrefix, TaskId},
    },
    proto::TaskKind,
};

/// The tasks that an id in a request could mean, whoever may see them.
pub struct Candidates {
    /// Such as `task` or `sweep`.
    what: &'static str,
    field: String,
    prefix: IdPrefix,
    heads: Vec<TaskHead>,
}

impl Candidates {
    /// The one that the caller can see. The answer does not depend on any other.
    pub fn pick(&self, caller: &Caller) -> Result<&TaskHead> {
        let (mut visible, prefix) = (self.heads.iter().filter(|task| caller.may_read(task).is_ok()), &self.prefix);
        match (visible.next(), visible.next()) {
            (Some(only), None) => Ok(only),
            (None, _) => Err(Error::NotFound(format!("there is no {} {prefix}", self.what))),
            _ => Err(Error::invalid(
                &self.field,
                format!("several {}s start with {prefix}; give more of the id", self.what),
            )),
        }
    }

    /// The one that the call was about, for the audit log: also if the caller cannot see it.
    pub fn meant(&self, caller: &Caller) -> Option<&TaskHead> {
        self.pick(caller).ok().or(self.heads.first().filter(|_| self.heads.len() == 1))
    }
}

impl Access {
    /// `id` is the request's `field`.
    pub async fn candidates(&self, kind: Option<TaskKind>, field: &str, id: &str) -> Result<Candidates> {
        let prefix: IdPrefix = id.parse().at(field)?;
        Ok(Candidates { what: "task", heads: self.store.heads(&prefix, kind).await?, field: field.to_owned(), prefix })
    }

    /// As `candidates`.
    pub async fn sweeps(&self, field: &str, id: &str) -> Result<Candidates> {
        let prefix: IdPrefix = id.parse().at(field)?;
        Ok(Candidates { what: "sweep", heads: self.store.sweep_heads(&prefix).await?, field: field.to_owned(), prefix })
    }

    pub async fn readable_sweep(&self, caller: &Caller, field: &str, id: &str) -> Result<Permit<TaskId>> {
        caller.may_read(self.sweeps(field, id).await?.pick(caller)?)
    }

    pub async fn job_or_sweep(&self, caller: &Caller, field: &str, id: &str) -> Result<TaskHead> {
        let mut both = Candidates { what: "job or sweep", ..self.sweeps(field, id).await? };
        both.heads.extend(self.store.heads(&both.prefix, Some(TaskKind::Job)).await?);
        both.pick(caller).cloned()
    }

    /// The task that `id` stands for among those of `kind` that the caller can see.
    pub async fn task(&self, caller: &Caller, kind: Option<TaskKind>, field: &str, id: &str) -> Result<TaskHead> {
        self.candidates(kind, field, id).await?.pick(caller).cloned()
    }

    pub async fn readable(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        field: &str,
        id: &str,
    ) -> Result<Permit<TaskId>> {
        caller.may_read(&self.task(caller, kind, field, id).await?)
    }
}
