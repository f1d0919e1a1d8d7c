//! Serves `/healthz` and `/readyz`, for load balancers that cannot make gRPC health checks.
//!
//! `/healthz` says that the process answers, so a failure calls for a restart. `/readyz` says that the server can also
//! reach its database, so a failure calls for sending requests to another server.

use std::{sync::Arc, time::Duration};

use axum::{Router, extract::State, routing::get};
use http::StatusCode;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::control::Controller;

const DATABASE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long one answer of the database is reused. Anyone can call `/readyz`, so not every request may cause a query.
const ANSWER_LIFETIME: Duration = Duration::from_secs(1);

struct ReadinessCheck {
    control: Controller,
    /// When the database was last asked, and whether it answered.
    last_answer: Mutex<Option<(Instant, bool)>>,
}

impl ReadinessCheck {
    async fn does_database_answer(&self) -> bool {
        let mut last_answer = self.last_answer.lock().await;
        if let Some((time, has_answered)) = *last_answer
            && time.elapsed() < ANSWER_LIFETIME
        {
            return has_answered;
        }
        let has_answered = matches!(timeout(DATABASE_TIMEOUT, self.control.store.ping()).await, Ok(Ok(())));
        *last_answer = Some((Instant::now(), has_answered));
        has_answered
    }
}

async fn serve_readiness(State(check): State<Arc<ReadinessCheck>>) -> (StatusCode, &'static str) {
    // The check continues even if the client hangs up, so that an impatient client cannot cause a query for each request.
    let is_ready = tokio::spawn(async move { check.does_database_answer().await }).await.unwrap_or(false);
    if is_ready {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "the database does not answer\n")
    }
}

pub fn health_router(control: Controller) -> Router {
    let check = Arc::new(ReadinessCheck { control, last_answer: Mutex::default() });
    Router::new().route("/healthz", get("ok\n")).route("/readyz", get(serve_readiness).with_state(check))
}
