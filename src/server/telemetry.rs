//! Sets up the server's log and traces, and serves the metrics page that Prometheus reads.

use std::{collections::HashMap, io::IsTerminal, time::Duration};

use axum::{
    extract::State,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use opentelemetry::{
    propagation::TextMapPropagator,
    trace::{Status, TraceContextExt, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use prometheus::{TEXT_FORMAT, TextEncoder};
use serde::Deserialize;
use tokio::time::timeout;
use tonic::{Code, transport::ClientTlsConfig};
use tracing::{Level, Span, field::display};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{
    Layer,
    filter::{LevelFilter, Targets},
    fmt,
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::{
    control::Controller,
    domain::{
        Result,
        base::error::{AtField, require},
        quoted,
    },
    metrics::{METRICS, MetricRegistry},
};

/// How long a scrape waits for the database, and how long a shutdown waits for the trace collector.
const TELEMETRY_TIMEOUT: Duration = Duration::from_secs(3);

/// The `telemetry` section of the configuration.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TelemetrySettings {
    /// The address that serves metrics and health checks, with neither TLS nor authentication.
    pub listen: Option<String>,
    log_format: LogFormat,
    /// The URL of the OpenTelemetry collector that traces are exported to.
    otlp_endpoint: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum LogFormat {
    #[default]
    Text,
    Json,
}

/// The process's trace exporter, if one is configured.
pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Installs the global log and trace subscriber. It may be called only once in a process.
    pub fn start(settings: &TelemetrySettings) -> Result<Self> {
        let provider = settings
            .otlp_endpoint
            .as_deref()
            .map(otlp_tracer_provider)
            .transpose()
            .at_field("telemetry.otlp_endpoint")?;
        let traces = provider.as_ref().map(|provider| {
            let own_targets = Targets::new().with_target("marshalyard", Level::INFO);
            tracing_opentelemetry::layer().with_tracer(provider.tracer("marshalyard")).with_filter(own_targets)
        });

        let log = fmt::layer().with_writer(std::io::stderr);
        let log = match settings.log_format {
            LogFormat::Text => log.with_ansi(std::io::stderr().is_terminal()).boxed(),
            LogFormat::Json => log.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let filter = parse_log_filter(&std::env::var("YARD_LOG").unwrap_or_default()).at_field("YARD_LOG")?;
        tracing_subscriber::registry().with(log.with_filter(filter)).with(traces).init();
        Ok(Self(provider))
    }

    /// Sends the spans that are still buffered.
    pub async fn stop(self) {
        let Some(provider) = self.0 else { return };
        let _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(TELEMETRY_TIMEOUT)).await;
    }
}

/// Parses `YARD_LOG`. The parser of `Targets` is not used, because it reads a mistyped level as the name of a target,
/// which would silence all other logging.
fn parse_log_filter(directives: &str) -> Result<Targets, String> {
    let directives = match directives.trim() {
        "" => "warn,marshalyard=info,kube=off",
        directives => directives,
    };
    let mut filter = Targets::new();
    for directive in directives.split_terminator(',') {
        let (target, level) = directive.split_once('=').unwrap_or(("", directive));
        let level = level.trim().parse::<LevelFilter>().ok().filter(|_| !level.trim().is_empty());
        let no_level = || format!("{} names no level; write off, error, warn, info, debug or trace", quoted(directive));
        filter = filter.with_target(target.trim(), level.ok_or_else(no_level)?);
    }
    Ok(filter)
}

fn otlp_tracer_provider(url: &str) -> Result<SdkTracerProvider, String> {
    let has_scheme = url.starts_with("http://") || url.starts_with("https://");
    require(has_scheme, || format!("{} is not a URL; write it like http://collector:4317", quoted(url)))?;
    let mut exporter = SpanExporter::builder().with_tonic().with_endpoint(url);
    if url.starts_with("https") {
        exporter = exporter.with_tls_config(ClientTlsConfig::new().with_native_roots());
    }
    let resource = Resource::builder().with_service_name("marshalyard").build();
    let exporter = exporter.build().map_err(|error| error.to_string())?;
    Ok(SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build())
}

/// Makes `span` part of the trace that the request's W3C headers name, and records the trace's id for the log.
pub fn join_caller_trace(span: &Span, headers: &HeaderMap, method: &'static str) {
    let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
    let trace_headers: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
    let caller_context = TraceContextPropagator::new().extract(&trace_headers);
    // Setting the parent fails if traces are not exported. The log then still shows the caller's trace id.
    let context = if span.set_parent(caller_context.clone()).is_ok() { span.context() } else { caller_context };
    span.context().span().update_name(method);
    if context.span().span_context().is_valid() {
        span.record("trace_id", display(context.span().span_context().trace_id()));
    }
}

/// Records a call's status code on its span. Only codes that point to a fault of the server mark the span as failed.
pub fn record_span_status(span: &Span, code: Code) {
    span.set_attribute("rpc.system", "grpc");
    span.set_attribute("rpc.grpc.status_code", code as i64);
    if matches!(code, Code::Internal | Code::Unavailable | Code::DeadlineExceeded) {
        span.set_status(Status::error(code.description()));
    }
}

/// Serves `/metrics`. While the database is down, the page lacks the gauges that are read from the database.
pub async fn serve_metrics(State(control): State<Controller>) -> Response {
    let gauges = MetricRegistry::default();
    control.add_scheduler_gauges(&gauges);
    let is_database_up = matches!(timeout(TELEMETRY_TIMEOUT, control.store.ping()).await, Ok(Ok(())));
    gauges.add_gauge("database_up", "1 if the database answered during this scrape").set(is_database_up.into());
    if is_database_up && let Ok(Err(error)) = timeout(TELEMETRY_TIMEOUT, control.add_store_gauges(&gauges)).await {
        tracing::warn!(%error, "cannot read the metrics that come from the database");
    }

    match TextEncoder::new().encode_to_string(&[METRICS.gather(), gauges.gather()].concat()) {
        Ok(page) => ([(CONTENT_TYPE, TEXT_FORMAT)], page).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
