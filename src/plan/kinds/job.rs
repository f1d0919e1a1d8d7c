//! This module plans the program of a job, in which every replica runs the user's script or command.

use crate::{domain::spec::script::Script, plan::ReplicaProgram, proto::TaskSpec};

pub fn job_program(spec: &TaskSpec) -> ReplicaProgram {
    match &spec.script {
        Some(text) => ReplicaProgram::Script(Script::parse(text)),
        None => {
            let command = spec.command_or_args().to_vec();
            ReplicaProgram::Command(
                spec.frameworks().fold(command, |command, framework| framework.complete_command(command)),
            )
        }
    }
}
