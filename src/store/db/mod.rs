//! The database itself: its tables, connections and migration, and the statements that all other folders share.

pub(crate) mod bulk_insert;
pub(crate) mod connect;
pub(crate) mod disk_reserve;
pub(crate) mod entities;
pub(crate) mod padded_list;
pub(crate) mod planner_statistics;
pub(crate) mod pool;
