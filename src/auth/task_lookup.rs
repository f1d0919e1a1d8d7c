//! Resolves the text by which a request names a task or a sweep. A sweep is a set of jobs that were submitted together.
//!
//! The text is an id, the beginning of an id, or the name of one of the caller's own tasks. A name stands for the
//! caller's only unfinished task of that name, or else for the newest task of that name. For example, ana has run
//! `train` three times, and the second run is still going. `train` then stands for the second run. Once that run has
//! ended, `train` stands for the third, except in a call that kills or deletes, which refuses to guess.

use super::AccessControl;
use crate::{
    domain::{
        Error, Result,
        base::{
            error::AtField,
            id::{IdPrefix, TaskId, check_id_or_name},
        },
        quoted,
        tenancy::access::{Caller, Permit, TaskIdentity, TaskOperation},
    },
    proto::TaskKind,
    store::NameMatch,
};

/// A method of `LookupMatches` that picks the one match which a call acts on.
pub type SelectMatch = for<'a> fn(&'a LookupMatches, &Caller) -> Result<&'a TaskIdentity>;

/// What a call accepts.
#[derive(Clone, Copy, PartialEq)]
pub enum LookupTarget {
    /// A task of this kind, or of any kind.
    Task(Option<TaskKind>),
    Sweep,
    JobOrSweep,
}

impl LookupTarget {
    fn noun(self) -> &'static str {
        match self {
            Self::Task(_) => "task",
            Self::Sweep => "sweep",
            Self::JobOrSweep => "job or sweep",
        }
    }
}

/// The tasks or sweeps that some text may stand for, including those that the caller cannot see.
pub struct LookupMatches {
    target: LookupTarget,
    /// The field of the request that held the text.
    request_field: String,
    text: String,
    by_id: Vec<TaskIdentity>,
    by_name: Vec<NameMatch>,
    /// If the text stands for nothing that the call accepts, what the caller can see under that text instead.
    unaccepted_match: Option<TaskIdentity>,
}

impl LookupMatches {
    fn visible_by_name(&self, caller: &Caller) -> Vec<&NameMatch> {
        self.by_name.iter().filter(|named| caller.authorize_read(&named.identity).is_ok()).collect()
    }

    /// Returns the one match that the text stands for. The matches that the caller cannot see never affect the result,
    /// so an error reveals nothing about them.
    pub fn only_visible_match(&self, caller: &Caller) -> Result<&TaskIdentity> {
        let text = &self.text;
        let noun = self.target.noun();
        let named = self.visible_by_name(caller);
        let chosen_by_name = match Vec::from_iter(named.iter().filter(|named| !named.has_ended))[..] {
            [only_unfinished] => Some(only_unfinished),
            _ => named.iter().max_by_key(|named| named.submission_order),
        };
        let by_id = Vec::from_iter(self.by_id.iter().filter(|task| caller.authorize_read(task).is_ok()));

        let problem = match (&by_id[..], chosen_by_name.map(|named| &named.identity)) {
            ([], None) => return Err(self.not_found_error()),
            (&[only], None) | (&[], Some(only)) => return Ok(only),
            (_, None) => format!("several {noun}s start with {text}; give more of the id"),
            (_, Some(_)) => format!("{text} is both a name and the start of an id; give more of the id"),
        };
        Err(Error::invalid(&self.request_field, problem))
    }

    /// Returns the method that picks the match to which `operation` is applied.
    pub fn selector_for(operation: TaskOperation) -> SelectMatch {
        if operation.is_destructive() { Self::only_match_to_destroy } else { Self::only_visible_match }
    }

    /// Works as `only_visible_match` does, but refuses a name that would stand for the newest of several matches.
    fn only_match_to_destroy(&self, caller: &Caller) -> Result<&TaskIdentity> {
        let named = self.visible_by_name(caller);
        if named.len() > 1 && named.iter().filter(|named| !named.has_ended).count() != 1 {
            let problem = format!("you have several {}s named {}; give an id", self.target.noun(), quoted(&self.text));
            return Err(Error::invalid(&self.request_field, problem));
        }
        self.only_visible_match(caller)
    }

    fn not_found_error(&self) -> Error {
        let text = &self.text;
        let noun = self.target.noun();
        Error::NotFound(match &self.unaccepted_match {
            Some(TaskIdentity { kind: TaskKind::Unspecified, id, .. }) => {
                format!("{text} is a sweep; name one of its jobs, from `yard list --sweep {id}`")
            }
            Some(TaskIdentity { kind, .. }) => {
                let accepted = if let LookupTarget::Task(Some(kind)) = self.target { kind.as_str() } else { noun };
                format!("{text} is a {}, not a {accepted}", kind.as_str())
            }
            None if text.parse::<IdPrefix>().is_ok() => format!("there is no {noun} {text}"),
            None => format!(
                "you have no {noun} named {}; give a name, an id, or an id's first four or more characters",
                quoted(text)
            ),
        })
    }

    /// Returns the match that the audit log should name: the single visible match, or else the only match by id, even
    /// if the caller cannot see it.
    pub fn audit_target(&self, caller: &Caller) -> Option<&TaskIdentity> {
        self.only_visible_match(caller).ok().or(self.by_id.first().filter(|_| self.by_id.len() == 1))
    }
}

impl AccessControl {
    /// Finds what `text` may stand for. `field` names the request's field in errors.
    pub async fn find_matches(
        &self,
        caller: &Caller,
        target: LookupTarget,
        field: &str,
        text: &str,
    ) -> Result<LookupMatches> {
        check_id_or_name(text).at_field(field)?;
        let mut matches = self.find_accepted_matches(caller, target, field, text.trim()).await?;
        if matches!(matches.only_visible_match(caller), Err(Error::NotFound(_))) {
            for other_target in [LookupTarget::Task(None), LookupTarget::Sweep] {
                if other_target != target && matches.unaccepted_match.is_none() {
                    let others = self.find_accepted_matches(caller, other_target, field, text.trim()).await?;
                    matches.unaccepted_match = others.only_visible_match(caller).ok().cloned();
                }
            }
        }
        Ok(matches)
    }

    async fn find_accepted_matches(
        &self,
        caller: &Caller,
        target: LookupTarget,
        field: &str,
        text: &str,
    ) -> Result<LookupMatches> {
        let task_kind = match target {
            LookupTarget::Task(kind) => Some(kind),
            LookupTarget::JobOrSweep => Some(Some(TaskKind::Job)),
            LookupTarget::Sweep => None,
        };
        let accepts_sweeps = !matches!(target, LookupTarget::Task(_));

        let mut by_id = Vec::new();
        if let Ok(prefix) = text.parse::<IdPrefix>() {
            if let Some(kind) = task_kind {
                by_id.extend(self.store.find_tasks_by_prefix(&prefix, kind).await?);
            }
            if accepts_sweeps {
                by_id.extend(self.store.find_sweeps_by_prefix(&prefix).await?);
            }
        }

        // A whole id is never taken for a name, so that no name can make a task unreachable.
        let mut by_name = Vec::new();
        if text.parse::<TaskId>().is_err() {
            if let Some(kind) = task_kind {
                by_name.extend(self.store.find_tasks_by_name(caller, text, kind).await?);
            }
            if accepts_sweeps {
                by_name.extend(self.store.find_sweeps_by_name(caller, text).await?);
            }
        }
        let request_field = field.to_owned();
        Ok(LookupMatches { target, request_field, text: text.to_owned(), by_id, by_name, unaccepted_match: None })
    }

    /// Resolves `text` among the tasks or sweeps that the caller can see.
    pub async fn resolve(
        &self,
        caller: &Caller,
        target: LookupTarget,
        field: &str,
        text: &str,
    ) -> Result<TaskIdentity> {
        self.find_matches(caller, target, field, text).await?.only_visible_match(caller).cloned()
    }

    /// Resolves `id` to a sweep, and returns the permit to read it.
    pub async fn authorize_sweep_read(&self, caller: &Caller, field: &str, id: &str) -> Result<Permit<TaskId>> {
        caller.authorize_read(&self.resolve(caller, LookupTarget::Sweep, field, id).await?)
    }

    /// Resolves `id` among the tasks that the caller can see. A `kind` of `None` matches every kind.
    pub async fn resolve_task(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        field: &str,
        id: &str,
    ) -> Result<TaskIdentity> {
        self.resolve(caller, LookupTarget::Task(kind), field, id).await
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
