//! Serves the dashboard: the files that `web/` builds, and a WebSocket for each of the dashboard's streaming calls.
//!
//! The dashboard is a client of the public API. Nothing in this module reads the store or knows a user.

mod files;
mod websocket_calls;

use axum::{Router, routing::get};
use tokio_util::sync::CancellationToken;
pub use websocket_calls::ConnectionSlot;

use self::websocket_calls::WebSocketCalls;

/// Builds the router for all requests to the main port that are neither gRPC nor for a task's endpoint.
pub fn dashboard_router(grpc_routes: Router, shutdown: CancellationToken) -> Router {
    let calls = WebSocketCalls { grpc_routes, shutdown };
    Router::new()
        .route("/stream/{service}/{method}", get(websocket_calls::accept).with_state(calls))
        .route("/assets/{name}", get(files::serve_asset))
        .fallback(get(files::serve_page))
}
