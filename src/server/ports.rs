//! Which ports the server has, and what each serves.

use std::sync::Arc;

use http::StatusCode;
use tonic_health::ServingStatus;

use super::{
    Config,
    grpc::{self, Health},
    listen::{Offer, Port},
    telemetry, tls,
};
use crate::{api::Api, domain::Result};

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
        let offers = [
            (Some(self.main), Offer::All(api.gateway.clone(), grpc::router(&api, &config.grpc, &health))),
            (self.gateway, Offer::Endpoints(api.gateway.clone())),
            (
                self.telemetry,
                Offer::Telemetry(health.router().route("/metrics", metrics).fallback(StatusCode::NOT_FOUND)),
            ),
        ];
        async move {
            health.report(ServingStatus::Serving).await;
            let ports = offers.into_iter().filter_map(|(port, offer)| Some(port?.serve(offer, api.shutdown.clone())));
            let until_shutdown = async {
                api.shutdown.run_until_cancelled(api.access.keep_current()).await;
                health.report(ServingStatus::NotServing).await;
            };
            tokio::join!(until_shutdown, futures::future::join_all(ports));
        }
    }
}
