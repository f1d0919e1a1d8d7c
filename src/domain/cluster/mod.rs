//! This module describes the cluster's nodes, what a task needs from nodes (the task's shape), and the reports on the
//! use and health of the nodes.

pub mod diagnosis;
pub mod gpu_types;
pub mod node;
pub mod prices;
pub mod shape;
pub mod topology;
pub mod usage;
