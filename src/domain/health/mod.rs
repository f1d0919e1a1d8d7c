//! This module finds what wastes a cluster's GPUs while tasks run: jobs that hang, nodes on which jobs keep failing,
//! and GPUs that are held but not used. The control loops feed it observations, and carry out its verdicts.

pub mod idle_gpus;
pub mod measured_usage;
pub mod sick_nodes;
pub mod stall;
pub mod stall_report;
mod summary;
