//! What sets the kinds of task apart: their names, their programs, and the fields of a spec that each has a use for.

use crate::{
    domain::{Error, Result},
    proto::{TaskKind, TaskSpec},
};

/// The program of a kind that serves HTTP.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct HttpProgram {
    /// As people call it.
    pub title: &'static str,
    pub executable: &'static str,
    pub endpoint_name: &'static str,
    /// Where it listens if it has a network of its own.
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

    pub fn http_program(self) -> Option<HttpProgram> {
        let (title, program, endpoint, usual_port) = match self {
            Self::Notebook => ("JupyterLab", "jupyter-lab", "jupyter", 8888),
            Self::Tensorboard => ("TensorBoard", "tensorboard", "tensorboard", 6006),
            _ => return None,
        };
        Some(HttpProgram { title, executable: program, endpoint_name: endpoint, default_port: usual_port })
    }

    /// Clears the fields that this kind has no use for, and returns the first of them that was set.
    fn clear_unused_fields(self, spec: &mut TaskSpec) -> Option<&'static str> {
        use TaskKind::*;
        fn clear_unless<T: Default + PartialEq>(unless: bool, field: &mut T) -> bool {
            !unless && std::mem::take(field) != T::default()
        }
        let mut board = spec.tensorboard.take().unwrap_or_default();
        let has_board = self == Tensorboard || self == Job;
        let cleared = [
            ("command", clear_unless(self != Shell, &mut spec.command)),
            ("script", clear_unless(self == Job, &mut spec.script)),
            ("tensorflow", clear_unless(self == Job, &mut spec.tensorflow)),
            ("pytorch", clear_unless(self == Job, &mut spec.pytorch)),
            ("jax", clear_unless(self == Job, &mut spec.jax)),
            ("roles", clear_unless(self == Job, &mut spec.roles)),
            ("matrix", clear_unless(self == Job, &mut spec.matrix)),
            ("max_parallel", clear_unless(self == Job, &mut spec.max_parallel)),
            ("after", clear_unless(self == Job, &mut spec.after)),
            ("checkpoint_dir", clear_unless(self == Job, &mut spec.checkpoint_dir)),
            ("code", clear_unless(self != Tensorboard, &mut spec.code)),
            ("idle_timeout", clear_unless(self != Job, &mut spec.idle_timeout)),
            ("log_dir", clear_unless(has_board, &mut spec.log_dir)),
            ("ports", clear_unless(self != Tensorboard, &mut spec.ports)),
            ("working_dir", clear_unless(self != Tensorboard, &mut spec.working_dir)),
            ("tensorboard.sources", clear_unless(self == Tensorboard, &mut board.sources)),
            ("tensorboard.image", clear_unless(self == Job, &mut board.image)),
            ("tensorboard.expose", clear_unless(has_board, &mut board.expose)),
        ];
        spec.tensorboard = Some(board).filter(|board| *board != Default::default());
        let gpus = spec.resources.as_mut().filter(|_| self == Tensorboard).and_then(|resources| {
            resources.gpu_type = None;
            resources.gpus.take()
        });
        let mut cleared = cleared.into_iter().chain([("resources.gpus", gpus.is_some_and(|gpus| gpus != 0))]);
        cleared.find_map(|(field, was_set)| was_set.then_some(field))
    }

    /// For a spec that was written for this kind.
    pub fn check_no_unused_fields(self, spec: &TaskSpec) -> Result<()> {
        let unused = self.clear_unused_fields(&mut spec.clone());
        unused
            .map_or(Ok(()), |field| Err(Error::invalid(field, format!("a {} takes none; leave it out", self.as_str()))))
    }

    /// What this kind takes of a template, which may have been written for another. Its program is a job's.
    pub(crate) fn adapt_template(self, mut template: TaskSpec) -> TaskSpec {
        if self != Self::Job {
            (template.command, template.log_dir) = (Vec::new(), None);
        }
        self.clear_unused_fields(&mut template);
        template
    }
}
