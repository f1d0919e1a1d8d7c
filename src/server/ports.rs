//! Which ports the server has, and what each serves.

use std::sync::Arc;

use http::StatusCode;
use tokio::sync::Semaphore;
use tonic_health::ServingStatus;

use super::{
    Config,
    grpc::{self, Health},
    listen::{Offer, Port},
    telemetry, tls,
};
use crate::{api::Api, auth::OpenFileBudget, domain::Result};

/// The telemetry port has a limit of its own, so that probes and scrapes get in when clients have filled the others.
const TELEMETRY_CONNECTIONS: usize = 32;

/// How many connections clients may have, on the main port and the gateway's together.
fn connection_limit(config: &Config) -> u64 {
    let allowed = OpenFileBudget::of_this_process().connections;
    if allowed < config.limits.connections {
        tracing::info!(
            connections = allowed,
            "the limit on open files allows fewer connections than limits.connections"
        );
    }
    allowed.min(config.limits.connections)
}

pub struct Ports {
    pub main: Port,
    pub gateway: Option<Port>,
    telemetry: Option<Port>,
}

impl Ports {
    pub fn bind(config: &Config) -> Result<Self> {
        let gateway = |address| {
            Port::bind("gateway.listen", address, config.tls.as_ref().map(tls::Settings::for_browsers), config)
        };
        let telemetry = |address| Port::bind("telemetry.listen", address, None, config);
        Ok(Self {
            main: Port::bind("listen", config.address()?, config.tls.clone(), config)?,
            gateway: config.gateway_address()?.map(gateway).transpose()?,
            telemetry: config.telemetry_address()?.map(telemetry).transpose()?,
        })
    }

    pub fn serve(self, api: Arc<Api>, config: &Config) -> impl Future<Output = ()> + use<> {
        let health = Health::new(config.limits.connections as usize);
        let metrics = axum::routing::get(telemetry::metrics).with_state(api.control.clone());
        let connection_slots = Arc::new(Semaphore::new(connection_limit(config) as usize));
        let telemetry_routes = health.router().route("/metrics", metrics).fallback(StatusCode::NOT_FOUND);
        let offers = [
            (
                Some(self.main),
                Offer::All(api.gateway.clone(), grpc::router(&api, &config.grpc, &health)),
                connection_slots.clone(),
            ),
            (self.gateway, Offer::Endpoints(api.gateway.clone()), connection_slots),
            (self.telemetry, Offer::Telemetry(telemetry_routes), Semaphore::new(TELEMETRY_CONNECTIONS).into()),
        ];
        async move {
            health.report(ServingStatus::Serving).await;
            let ports = offers.into_iter().filter_map(|(port, offer, connection_slots)| {
                Some(port?.serve(offer, connection_slots, api.shutdown.clone()))
            });
            let until_shutdown = async {
                api.shutdown.run_until_cancelled(api.access.keep_current()).await;
                health.report(ServingStatus::NotServing).await;
            };
            tokio::join!(until_shutdown, futures::future::join_all(ports));
        }
    }
}
