//! A job: each of its replicas runs the user's program.

use super::Program;
use crate::{domain::script::Script, proto::TaskSpec};

pub fn program(spec: &TaskSpec) -> Program {
    spec.script.as_deref().map(Script::parse).map_or_else(|| Program::Command(spec.command.clone()), Program::Script)
}
