//! Pads SQL `IN` lists to a few standard lengths. Each length makes a different statement, so with few lengths a
//! connection can usually reuse a prepared statement.

use sea_orm::{ColumnTrait, Value, sea_query::Expr};

/// Builds `column IN (values)`, with the last value repeated until the list's length is a power of two.
pub fn in_padded_list(column: impl ColumnTrait, values: &[impl Into<Value> + Copy]) -> Expr {
    let padded = values.iter().chain(values.last().into_iter().cycle());
    column.is_in(padded.take(values.len().next_power_of_two()).copied())
}
