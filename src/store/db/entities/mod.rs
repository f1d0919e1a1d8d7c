//! Defines the tables as SeaORM entities. Most blob columns hold protobuf messages. The other columns of such a table
//! repeat the fields that queries filter and sort by.
//!
//! Some tables and columns are stored under names that differ from their Rust names, as `table_name` and `column_name`
//! show. A `vc` column holds the `VcId` of a virtual cluster.

/// Adds what SeaORM requires of an entity that has no relations and no hooks.
macro_rules! standalone {
    () => {
        #[derive(Copy, Clone, Debug, EnumIter, DeriveRelation)]
        pub enum Relation {}

        impl ActiveModelBehavior for ActiveModel {}
    };
}

mod installation_tables;
mod log_tables;
mod task_tables;

pub use installation_tables::*;
pub use log_tables::*;
pub use task_tables::*;
