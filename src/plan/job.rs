//! A job: each of its replicas runs the user's program.

use super::Program;
use crate::proto::TaskSpec;

pub fn program(spec: &TaskSpec) -> Program {
    spec.script.clone().map_or_else(|| Program::Command(spec.command.clone()), Program::Script)
}
