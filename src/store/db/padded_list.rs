//! Lists of values that make few different statements, so that a connection has them prepared already.

use sea_orm::{ColumnTrait, Value, sea_query::Expr};

/// `column IN (values)`, with the last of them repeated up to a power of two.
pub fn in_padded_list(column: impl ColumnTrait, values: &[impl Into<Value> + Copy]) -> Expr {
    let padded = values.iter().chain(values.last().into_iter().cycle());
    column.is_in(padded.take(values.len().next_power_of_two()).copied())
}
