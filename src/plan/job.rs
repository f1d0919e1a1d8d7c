//! A plain job: one replica that runs the user's program.

use super::{Program, ReplicaPlan};
use crate::domain::spec::Spec;

pub fn replicas(spec: &Spec) -> Vec<ReplicaPlan> {
    let spec = spec.message();
    let program = spec.script.clone().map_or_else(|| Program::Command(spec.command.clone()), Program::Script);
    vec![ReplicaPlan { role: "main", index: 0, program, env: spec.env.clone() }]
}
