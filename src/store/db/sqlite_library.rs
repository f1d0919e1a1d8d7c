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

/// The thread name for the connections of `PoolKind::ListReaders`. sqlx runs each SQLite connection on its own thread.
pub const LIST_THREAD_NAME: &str = "sqlite-list";
/// How much is added to a list thread's nice value. Against one normal thread, a list thread gets about a quarter of a
/// core. So slow lists delay quick calls less, and still finish on a busy machine.
const LIST_THREAD_NICE_INCREMENT: i32 = 5;

/// Applies the settings. Call this before SQLite is first used. Later calls do nothing.
pub fn configure_sqlite() {
    static CONFIGURED: Once = Once::new();
    // SAFETY: The option takes one integer, and neither callback below opens or closes a connection. If SQLite is in
    // use already, it refuses the option, and works the same but more slowly.
    CONFIGURED.call_once(|| unsafe {
        // By default SQLite counts every allocation, under one lock for all connections.
        ffi::sqlite3_config(ffi::SQLITE_CONFIG_MEMSTATUS, 0);
        ffi::sqlite3_auto_extension(Some(keep_query_plans));
        ffi::sqlite3_auto_extension(Some(lower_priority_of_list_thread));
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

/// Lowers the CPU priority of the thread that has just opened a connection, if the connection is for lists. This
/// function is registered as a SQLite extension, because sqlx has no hook that runs on a connection's thread.
extern "C" fn lower_priority_of_list_thread(
    _connection: *mut ffi::sqlite3,
    _error_message: *mut *mut c_char,
    _routines: *const ffi::sqlite3_api_routines,
) -> c_int {
    // Only Linux has a nice value for each thread. Elsewhere the call would slow the whole server.
    if cfg!(target_os = "linux")
        && std::thread::current().name() == Some(LIST_THREAD_NAME)
        && let Err(error) = rustix::process::nice(LIST_THREAD_NICE_INCREMENT)
    {
        tracing::debug!(%error, "cannot lower the priority of a thread for lists");
    }
    ffi::SQLITE_OK
}
