//! Makes the enums of the API and of `domain` usable as column types. Each variant is stored as its number.
//!
//! SeaORM's `DeriveActiveEnum` does the same for the store's own enums. It does not suit the enums here, because their
//! modules may not depend on SeaORM, and because it fails a whole query for one unknown number. Here an unknown number
//! reads as a fixed value, so that one damaged row harms no other task.

use rusqlite::types::{FromSqlResult, ValueRef};
use sea_orm::{
    ColIdx, QueryResult, TryGetError, TryGetable, Value,
    sea_query::{ArrayType, ColumnType, Nullable, ValueType, ValueTypeErr},
};

use super::row_source::ColumnValue;
use crate::{
    domain::{artifacts::report::Reduction, spec::dependency::DependencyOutcome},
    proto::{CommandState, EventType, Reason, TaskKind, TaskState},
};

/// Makes an enum a column type. `from_number` converts any stored number to a variant.
macro_rules! store_as_number {
    ($name:ident, $from_number:expr) => {
        impl From<$name> for Value {
            fn from(variant: $name) -> Self {
                (variant as i32).into()
            }
        }

        impl TryGetable for $name {
            fn try_get_by<I: ColIdx>(row: &QueryResult, index: I) -> Result<Self, TryGetError> {
                i32::try_get_by(row, index).map($from_number)
            }
        }

        impl ColumnValue for $name {
            fn from_sqlite(value: ValueRef) -> FromSqlResult<Self> {
                i32::from_sqlite(value).map($from_number)
            }
        }

        impl Nullable for $name {
            fn null() -> Value {
                i32::null()
            }
        }

        impl ValueType for $name {
            fn try_from(value: Value) -> Result<Self, ValueTypeErr> {
                <i32 as ValueType>::try_from(value).map($from_number)
            }

            fn type_name() -> String {
                stringify!($name).into()
            }

            fn array_type() -> ArrayType {
                ArrayType::Int
            }

            fn column_type() -> ColumnType {
                ColumnType::Integer
            }
        }
    };
}

/// Converts a number to a protobuf enum. An unknown number becomes the variant `Unspecified`.
fn known_or_unspecified<E: TryFrom<i32> + Default>(number: i32) -> E {
    E::try_from(number).unwrap_or_default()
}

store_as_number!(CommandState, known_or_unspecified);
store_as_number!(EventType, known_or_unspecified);
store_as_number!(Reason, known_or_unspecified);
store_as_number!(TaskKind, known_or_unspecified);
store_as_number!(TaskState, known_or_unspecified);
store_as_number!(DependencyOutcome, DependencyOutcome::from_number);
store_as_number!(Reduction, Reduction::from_number);
