//! This module defines how the kinds of task (job, notebook, shell and TensorBoard) differ: in their names, in their
//! programs, and in the spec fields that they use.

use crate::{
    domain::{Error, Result},
    proto::{TaskKind, TaskSpec},
};

/// The program of a kind of task that serves HTTP: JupyterLab or TensorBoard.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HttpProgram {
    /// The program's name in messages.
    pub title: &'static str,
    pub executable: &'static str,
    /// The name of the task's built-in endpoint.
    pub endpoint_name: &'static str,
    /// The port that the program listens on when the task has a network of its own.
    pub default_port: u16,
}

impl TaskKind {
    pub const ALL: [Self; 4] = [Self::Job, Self::Notebook, Self::Shell, Self::Tensorboard];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unspecified => "task",
            Self::Job => "job",
            Self::Notebook => "notebook",
            Self::Shell => "shell",
            Self::Tensorboard => "tensorboard",
        }
    }

    /// Returns the HTTP server that this kind of task runs, or `None` for a job or a shell.
    pub fn http_program(self) -> Option<HttpProgram> {
        let (title, executable, endpoint_name, default_port) = match self {
            Self::Notebook => ("JupyterLab", "jupyter-lab", "jupyter", 8888),
            Self::Tensorboard => ("TensorBoard", "tensorboard", "tensorboard", 6006),
            _ => return None,
        };
        Some(HttpProgram { title, executable, endpoint_name, default_port })
    }

    /// Clears the fields that this kind does not use, and returns the name of the first such field that was set.
    fn clear_unused_fields(self, spec: &mut TaskSpec) -> Option<&'static str> {
        use TaskKind::*;

        /// Clears `field` unless `is_used` is true, and returns whether a value was removed.
        fn clear_unless<T: Default + PartialEq>(is_used: bool, field: &mut T) -> bool {
            !is_used && std::mem::take(field) != T::default()
        }

        let unused_framework = spec.framework_name().filter(|_| self != Job);
        if unused_framework.is_some() {
            spec.clear_frameworks();
        }

        let mut requested_unused_gpus = false;
        if self == Tensorboard
            && let Some(resources) = &mut spec.resources
        {
            resources.gpu_type = None;
            requested_unused_gpus = resources.gpus.take().is_some_and(|gpus| gpus != 0);
        }

        let mut tensorboard = spec.tensorboard.take().unwrap_or_default();
        let has_tensorboard = self == Tensorboard || self == Job;
        let cleared = [
            ("command", clear_unless(self != Shell, &mut spec.command)),
            ("args", clear_unless(self == Job, &mut spec.args)),
            ("script", clear_unless(self == Job, &mut spec.script)),
            (unused_framework.unwrap_or_default(), unused_framework.is_some()),
            ("roles", clear_unless(self == Job, &mut spec.roles)),
            ("topology", clear_unless(self == Job, &mut spec.topology)),
            ("matrix", clear_unless(self == Job, &mut spec.matrix)),
            ("parameter_sets", clear_unless(self == Job, &mut spec.parameter_sets)),
            ("search", clear_unless(self == Job, &mut spec.search)),
            ("max_requeues", clear_unless(self == Job, &mut spec.max_requeues)),
            ("setup", clear_unless(self == Job || self == Notebook, &mut spec.setup)),
            ("inputs", clear_unless(self != Tensorboard, &mut spec.inputs)),
            ("keep_on_failure", clear_unless(self == Job, &mut spec.keep_on_failure)),
            ("stall_timeout", clear_unless(self == Job, &mut spec.stall_timeout)),
            ("max_parallel", clear_unless(self == Job, &mut spec.max_parallel)),
            ("after", clear_unless(self == Job, &mut spec.after)),
            ("checkpoint_dir", clear_unless(self == Job, &mut spec.checkpoint_dir)),
            ("code", clear_unless(self != Tensorboard, &mut spec.code)),
            ("idle_timeout", clear_unless(self != Job, &mut spec.idle_timeout)),
            ("log_dir", clear_unless(has_tensorboard, &mut spec.log_dir)),
            ("ports", clear_unless(self != Tensorboard, &mut spec.ports)),
            ("working_dir", clear_unless(self != Tensorboard, &mut spec.working_dir)),
            ("tensorboard.sources", clear_unless(self == Tensorboard, &mut tensorboard.sources)),
            ("tensorboard.image", clear_unless(self == Job, &mut tensorboard.image)),
            ("tensorboard.expose", clear_unless(has_tensorboard, &mut tensorboard.expose)),
            ("resources.gpus", requested_unused_gpus),
        ];
        spec.tensorboard = Some(tensorboard).filter(|tensorboard| *tensorboard != Default::default());
        cleared.into_iter().find_map(|(field, was_set)| was_set.then_some(field))
    }

    /// Refuses a spec that was written for this kind, but sets a field that this kind does not use.
    pub fn check_no_unused_fields(self, spec: &TaskSpec) -> Result<()> {
        match self.clear_unused_fields(&mut spec.clone()) {
            Some(field) => Err(Error::invalid(field, format!("a {} takes none; leave it out", self.as_str()))),
            None => Ok(()),
        }
    }

    /// Returns the part of a template that this kind uses. The template may have been written for another kind. A
    /// template's `command` and `log_dir` are assumed to be for jobs, so no other kind gets them.
    pub(crate) fn adapt_template(self, mut template: TaskSpec) -> TaskSpec {
        if self != Self::Job {
            template.command = Vec::new();
            template.log_dir = None;
        }
        self.clear_unused_fields(&mut template);
        template
    }
}
