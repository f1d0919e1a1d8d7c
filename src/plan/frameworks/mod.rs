//! The environment variables that each distributed training framework needs, one file for each framework.

pub(crate) mod jax;
pub(crate) mod pytorch;
pub(crate) mod tensorflow;
