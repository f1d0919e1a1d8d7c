//! A job: each of its replicas runs the user's program.

use crate::{domain::spec::script::Script, plan::ReplicaProgram, proto::TaskSpec};

pub fn job_program(spec: &TaskSpec) -> ReplicaProgram {
    spec.script
        .as_deref()
        .map(Script::parse)
        .map_or_else(|| ReplicaProgram::Command(spec.command.clone()), ReplicaProgram::Script)
}
