//! These modules deal with the database itself: its tables, connections and migration, and the statements that the
//! other folders share.

pub(in crate::store) mod bulk_insert;
pub(in crate::store) mod bulk_update;
pub(in crate::store) mod connect;
pub(in crate::store) mod disk_reserve;
pub(in crate::store) mod entities;
mod enum_columns;
pub(in crate::store) mod errors;
pub(in crate::store) mod padded_list;
pub(in crate::store) mod planner_statistics;
pub(in crate::store) mod pool;
pub(in crate::store) mod postgres_hosts;
pub(in crate::store) mod restore_detector;
pub(in crate::store) mod row_source;
#[cfg(test)]
pub mod simulated_faults;
pub(in crate::store) mod sqlite_files;
mod sqlite_library;
pub(in crate::store) mod text_search;
pub(in crate::store) mod writer_connection;
