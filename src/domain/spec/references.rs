//! This module finds the other tasks that a spec names, and checks that a template or a virtual cluster's default spec
//! names no task.

use super::output_folders::source_field_path;
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
    },
    proto::TaskSpec,
};

impl TaskSpec {
    /// Yields the spec's `parent` and the jobs in `tensorboard.sources`. Each item is the path of a field and the task
    /// id in that field.
    pub fn task_references(&self) -> impl Iterator<Item = (String, &str)> {
        let parent = self.parent.as_deref().map(|parent| ("parent".to_owned(), parent));
        let sources = self.tensorboard.iter().flat_map(|tensorboard| &tensorboard.sources).enumerate();
        let jobs =
            sources.filter_map(|(index, source)| Some((source_field_path(index) + ".job", source.job.as_deref()?)));
        parent.into_iter().chain(jobs)
    }

    /// Checks that the spec can serve as a template or as defaults. Templates and defaults outlast any task, so they
    /// must neither name a task nor have a field that belongs to a single submission.
    pub(in crate::domain) fn check_reusable_as_template(&self) -> Result<()> {
        let refuse = |field: &str| Err(Error::invalid(field, "only a task's own spec can name another task"));
        if let Some((field, _)) = self.task_references().next() {
            return refuse(&field);
        }
        if !self.after.is_empty() {
            return refuse("after");
        }
        if !self.inputs.is_empty() {
            return refuse("inputs");
        }
        if self.tensorboard.iter().flat_map(|tensorboard| &tensorboard.sources).any(|source| source.sweep.is_some()) {
            return refuse("tensorboard.sources");
        }

        for (field, is_set) in [
            ("code", self.code.is_some()),
            ("git", self.git.is_some()),
            (self.sweep_field().unwrap_or_default(), self.sweep_field().is_some()),
            ("max_parallel", self.max_parallel.is_some()),
        ] {
            require(!is_set, || "belongs in a task's own spec".into()).at_field(field)?;
        }
        Ok(())
    }
}
