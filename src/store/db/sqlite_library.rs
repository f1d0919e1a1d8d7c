//! Tunes the SQLite library that is built into the program.
//!
//! Compiler flags could do the same, but Cargo cannot pass flags to a dependency's C code unless every user sets an
//! environment variable.

use std::{
    ffi::{c_char, c_int},
    ptr::null_mut,
    sync::Once,
};

use rusqlite::ffi;

/// Applies the settings. Call this before SQLite is first used. Later calls do nothing.
pub fn configure_sqlite() {
    static CONFIGURED: Once = Once::new();
    // SAFETY: The option takes one integer, and `keep_query_plans` opens and closes no connection. If SQLite is in use
    // already, it refuses the option, and works the same but more slowly.
    CONFIGURED.call_once(|| unsafe {
        // By default SQLite counts every allocation, under one lock for all connections.
        ffi::sqlite3_config(ffi::SQLITE_CONFIG_MEMSTATUS, 0);
        ffi::sqlite3_auto_extension(Some(keep_query_plans));
    });
}

/// Stops a new connection from planning a prepared statement again whenever a value such as its `LIMIT` is bound.
unsafe extern "C" fn keep_query_plans(
    connection: *mut ffi::sqlite3,
    _error_message: *mut *mut c_char,
    _routines: *const ffi::sqlite3_api_routines,
) -> c_int {
    // SAFETY: SQLite passes a connection that it has just opened. The option takes an integer and an optional pointer.
    unsafe { ffi::sqlite3_db_config(connection, ffi::SQLITE_DBCONFIG_ENABLE_QPSG, 1, null_mut::<c_int>()) }
}
