//! These modules build, read and write rows for both the task writer (`writer/`) and the store's methods. They work on
//! the connection or transaction that they are given, and commit nothing.

pub(in crate::store) mod audit;
pub(in crate::store) mod code_uploads;
pub(in crate::store) mod dependencies;
pub(in crate::store) mod gpu_usage;
pub(in crate::store) mod new_task;
pub(in crate::store) mod objects_in_use;
pub(in crate::store) mod quota_usage;
pub(in crate::store) mod replicas;
pub(in crate::store) mod reports;
pub(in crate::store) mod staged_jobs;
pub(in crate::store) mod stored_task;
pub(in crate::store) mod sweeps;
pub(in crate::store) mod task_deletion;
pub(in crate::store) mod task_record;
pub(in crate::store) mod task_status;
pub(in crate::store) mod tasks;

/// How many tasks one statement names at most.
const TASKS_PER_STATEMENT: usize = 1024;
