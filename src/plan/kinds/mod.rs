//! This module chooses the program that the replicas of each kind of task run.

pub(crate) mod interactive;
pub(crate) mod job;
