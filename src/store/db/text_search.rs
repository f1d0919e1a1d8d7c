//! Builds the conditions that search a text column for a piece of text, in SQL that both databases read alike. LIKE
//! would take `%` and `_` for wildcards, and ignores case only on SQLite.

use sea_orm::sea_query::{Expr, ExprTrait, Func};

/// Returns the condition that `column` contains `part`, which must not be empty.
pub fn contains(column: Expr, part: Expr) -> Expr {
    Expr::from(Func::cust("replace").args([column.clone(), part, Expr::val("")])).ne(column)
}

/// Works as `contains` does, but ignores case, at least in the letters A to Z.
pub fn contains_ignoring_case(column: Expr, part: &str) -> Expr {
    contains(Func::lower(column).into(), Func::lower(Expr::val(part)).into())
}
