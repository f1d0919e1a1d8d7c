//! This module finds the other tasks that a spec names, and checks that a template or a default names no task.

use super::output_folders::source_field_path;
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
    },
    proto::TaskSpec,
};

impl TaskSpec {
    /// The spec's parent and the jobs among its TensorBoard's sources, each as the path of the field and the id in it.
    pub fn task_references(&self) -> impl Iterator<Item = (String, &str)> {
        let parent = self.parent.as_deref().map(|parent| ("parent".to_owned(), parent));
        let sources = self.tensorboard.iter().flat_map(|tensorboard| &tensorboard.sources).enumerate();
        let jobs =
            sources.filter_map(|(index, source)| Some((source_field_path(index) + ".job", source.job.as_deref()?)));
        parent.into_iter().chain(jobs)
    }

    /// Checks that the spec can serve as a template or as defaults. Both outlast any task, so they must not name a
    /// task, or have a field that belongs to a single submission.
    pub(in crate::domain) fn check_reusable_as_template(&self) -> Result<()> {
        let names_a_task = |field: &str| Err(Error::invalid(field, "only a task's own spec can name another task"));
        if let Some((field, _)) = self.task_references().next() {
            return names_a_task(&field);
        }
        if !self.after.is_empty() {
            return names_a_task("after");
        }
        if self.tensorboard.iter().flat_map(|tensorboard| &tensorboard.sources).any(|source| source.sweep.is_some()) {
            return names_a_task("tensorboard.sources");
        }

        for (field, is_set) in [
            ("code", self.code.is_some()),
            ("matrix", !self.matrix.is_empty()),
            ("max_parallel", self.max_parallel.is_some()),
        ] {
            require(!is_set, || "belongs in a task's own spec".into()).at_field(field)?;
        }
        Ok(())
    }
}
