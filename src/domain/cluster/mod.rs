//! This module describes the cluster's nodes, the shape of a task that is placed on them, and the reports of their use
//! and health.

pub mod diagnosis;
pub mod node;
pub mod shape;
pub mod usage;
