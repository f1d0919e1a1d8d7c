//! Binds the server's ports, and decides what each port serves.
//!
//! The main port serves gRPC, the dashboard, and the gateway, which is the HTTP proxy to tasks' web pages. The gateway
//! may also have a port of its own, and the optional telemetry port serves metrics and health checks.

use std::sync::Arc;

use http::StatusCode;
use tokio::sync::Semaphore;
use tonic_health::ServingStatus;

use super::{
    ServerSettings,
    dashboard::dashboard_router,
    grpc_middleware,
    grpc_middleware::GrpcHealth,
    http_health::health_router,
    listener::{ListenerService, PortListener},
    telemetry, tls,
};
use crate::{api::Api, auth::OpenFileBudget, domain::Result};

/// The most connections to the telemetry port. That port has a limit of its own, so that health probes and metric
/// scrapes still get in when clients have used up the connections of the other ports.
const MAX_TELEMETRY_CONNECTIONS: usize = 32;

/// Returns how many connections clients may have, on the main port and the gateway's port together.
fn connection_limit(config: &ServerSettings) -> u64 {
    let allowed = OpenFileBudget::for_this_process().connections;
    if allowed < config.limits.connections {
        tracing::info!(
            connections = allowed,
            "the limit on open files allows fewer connections than limits.connections"
        );
    }
    allowed.min(config.limits.connections)
}

/// The server's bound ports. Only the main port is required.
pub struct ServerListeners {
    pub main: PortListener,
    pub gateway: Option<PortListener>,
    telemetry: Option<PortListener>,
}

impl ServerListeners {
    pub fn bind(config: &ServerSettings) -> Result<Self> {
        let bind_gateway = |address| {
            let tls = config.tls.as_ref().map(tls::ServerTlsSettings::without_client_certificates);
            PortListener::bind("gateway.listen", address, tls, config)
        };
        let bind_telemetry = |address| PortListener::bind("telemetry.listen", address, None, config);
        Ok(Self {
            main: PortListener::bind("listen", config.listen_address()?, config.tls.clone(), config)?,
            gateway: config.gateway_address()?.map(bind_gateway).transpose()?,
            telemetry: config.telemetry_address()?.map(bind_telemetry).transpose()?,
        })
    }

    /// Serves all ports until the server shuts down and the open requests are answered.
    pub fn serve(self, api: Arc<Api>, config: &ServerSettings) -> impl Future<Output = ()> + use<> {
        let health = GrpcHealth::new(config.limits.connections as usize);
        let metrics = axum::routing::get(telemetry::serve_metrics).with_state(api.control.clone());
        let connection_slots = Arc::new(Semaphore::new(connection_limit(config) as usize));
        let health_pages = health_router(api.control.clone());
        let telemetry_routes =
            health.router().merge(health_pages.clone()).route("/metrics", metrics).fallback(StatusCode::NOT_FOUND);
        let telemetry_slots = Arc::new(Semaphore::new(MAX_TELEMETRY_CONNECTIONS));
        let grpc_routes = grpc_middleware::grpc_router(&api, &config.grpc, &health);
        let dashboard_routes = dashboard_router(grpc_routes.clone(), api.shutdown.clone()).merge(health_pages);
        let ports = [
            (
                Some(self.main),
                ListenerService::Main { gateway: api.gateway.clone(), grpc_routes, dashboard_routes },
                connection_slots.clone(),
            ),
            (self.gateway, ListenerService::GatewayOnly(api.gateway.clone()), connection_slots),
            (self.telemetry, ListenerService::Telemetry(telemetry_routes), telemetry_slots),
        ];

        async move {
            health.set_serving_status(ServingStatus::Serving).await;
            let servers = ports.into_iter().filter_map(|(listener, service, connection_slots)| {
                Some(listener?.serve(service, connection_slots, api.shutdown.clone()))
            });
            let until_shutdown = async {
                api.shutdown.run_until_cancelled(api.access.poll_directory_during_calls()).await;
                health.set_serving_status(ServingStatus::NotServing).await;
            };
            tokio::join!(until_shutdown, futures::future::join_all(servers));
        }
    }
}
