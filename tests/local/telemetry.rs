//! Tests the server's Prometheus metrics, JSON logs and OpenTelemetry traces.

use std::sync::{Arc, Mutex};

use marshalyard::proto::{TaskState, WhoAmIRequest, identity_service_client::IdentityServiceClient};
use nix::sys::signal::Signal;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    trace::v1::Span,
};
use serde_json::{Value, json};
use tonic::{Request, Response, Status, transport::server::TcpIncoming};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::{site::Site, support::*};

const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT_SPAN_ID: &str = "00f067aa0ba902b7";

/// Calls WhoAmI with a `traceparent` header that names `TRACE_ID` and `PARENT_SPAN_ID`.
async fn call_within_trace(client: &Client) {
    let mut request = Request::new(WhoAmIRequest {});
    request.metadata_mut().insert("authorization", format!("Bearer {}", client.token()).parse().unwrap());
    request.metadata_mut().insert("traceparent", format!("00-{TRACE_ID}-{PARENT_SPAN_ID}-01").parse().unwrap());
    IdentityServiceClient::new(client.channel.clone()).who_am_i(request).await.unwrap();
}

#[tokio::test]
async fn metrics_follow_the_work_and_take_no_label_from_a_caller() {
    let mut server =
        Server::new(json!({"local": {"gpus": 2}, "scheduler": {"min_run_time": "0s"}})).with_metrics_port();
    let admin = server.start().await;
    admin.update_vc(json!({"name": "default", "quota": {"gpus": {"any": 2}}}), "").await;
    let job = json!({"script": "echo hello; sleep 300", "resources": {"gpus": 1}});
    let preemptible = json!({"script": "sleep 300", "resources": {"gpus": 2}, "preemptible": true});
    admin.wait_for_state(&admin.submit(preemptible).await, TaskState::Running).await;
    admin.wait_for_state(&admin.submit(job).await, TaskState::Running).await;
    admin.call_expecting_error("GetJob", json!({"id": "0000"})).await;

    // A path that the caller has made up must not become a label.
    let anonymous =
        HttpTestClient::anonymous(&server, "http://yard").with_header("content-type", "application/grpc-web");
    anonymous.request(http::Method::POST, "/made.up/Path", "").await;

    // Each metric must reach its value.
    for (series, value) in [
        (r#"yard_calls_total{code="OK",method="marshalyard.v1.JobService/SubmitJob"}"#, 2),
        (r#"yard_calls_total{code="NOT_FOUND",method="marshalyard.v1.JobService/GetJob"}"#, 1),
        (r#"yard_calls_total{code="UNAUTHENTICATED",method="unknown"}"#, 1),
        (r#"yard_call_duration_seconds_count{method="marshalyard.v1.JobService/SubmitJob"}"#, 2),
        (r#"yard_queue_depth{state="queued",virtual_cluster="default"}"#, 1),
        (r#"yard_waiting_tasks{reason="PREEMPTED",virtual_cluster="default"}"#, 1),
        (r#"yard_gpus_held{preemptible="false",virtual_cluster="default"}"#, 1),
        (r#"yard_gpus_held{preemptible="true",virtual_cluster="default"}"#, 0),
        (r#"yard_gpus_quota{gpu_type="any",virtual_cluster="default"}"#, 2),
        (r#"yard_gpus_free{gpu_type="any"}"#, 1),
        (r#"yard_gpus_fragmented{gpu_type="any"}"#, 1),
        (r#"yard_attempts_ended_total{reason="PREEMPTED"}"#, 1),
        (r#"yard_attempts_ended_total{reason="NODE_LOST"}"#, 0),
        (r#"yard_preemptions_total{virtual_cluster="default"}"#, 1),
        ("yard_queue_wait_seconds_count", 2),
        ("yard_launch_duration_seconds_count", 2),
        ("yard_database_up", 1),
        ("yard_watch_staleness_seconds", 0),
        ("yard_leader", 1),
        ("yard_leader_terms_total", 1),
    ] {
        wait_until(series, async || server.metric(series).await == Some(value.into())).await;
    }
    let longest_wait = r#"yard_longest_wait_seconds{reason="PREEMPTED",virtual_cluster="default"}"#;
    assert!((0.0..600.0).contains(&server.metric(longest_wait).await.unwrap()));
    for series in [
        "yard_database_size_bytes",
        "yard_commit_duration_seconds_sum",
        "yard_scheduler_cycle_seconds_sum",
        "yard_log_lag_seconds_count",
    ] {
        wait_until(series, async || server.metric(series).await > Some(0.0)).await;
    }

    let docs = std::fs::read_to_string("docs/admins/monitoring.md").unwrap();
    for line in server.metrics_page().await.lines().filter_map(|line| line.strip_prefix("# TYPE ")) {
        assert_contains(&docs, &format!("| `{}` |", line.split(' ').next().unwrap()));
    }

    // The metrics port serves health checks, but not the API.
    let probe = Client::new(&server.address_with_port(9090), admin.token());
    HealthClient::new(probe.channel.clone()).check(HealthCheckRequest::default()).await.unwrap();
    assert_contains(probe.call_expecting_error("WhoAmI", json!({})).await, "Unimplemented");
    let visitor = HttpTestClient::anonymous(&server, "http://metrics").via_address(&server.address_with_port(9090));
    for path in ["/healthz", "/readyz"] {
        assert_eq!(visitor.get(path).await.to_string(), "ok\n");
        assert_eq!(HttpTestClient::anonymous(&server, "http://10.0.0.1").get(path).await.to_string(), "ok\n");
    }
}

#[tokio::test]
async fn each_line_of_a_json_log_is_json_and_a_calls_line_names_its_trace() {
    let (site, admin) = Site::started_with(json!({"telemetry": {"log_format": "json"}})).await;
    call_within_trace(&admin).await;

    let lines = Vec::from_iter(site.server.log().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let line = lines.iter().find(|line| line["message"] == "answered").unwrap();
    assert_eq!([&line["code"], &line["span"]["user"], &line["span"]["trace_id"]], ["OK", "admin", TRACE_ID]);
}

/// An OTLP collector that keeps the spans that it receives.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<Span>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let scopes = request.into_inner().resource_spans.into_iter().flat_map(|resource| resource.scope_spans);
        self.0.lock().unwrap().extend(scopes.flat_map(|scope| scope.spans));
        Ok(Response::new(Default::default()))
    }
}

#[tokio::test]
async fn a_calls_span_is_exported_as_a_child_of_its_callers_also_at_a_shutdown() {
    let collector = Collector::default();
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let settings = json!({"otlp_endpoint": format!("http://{}", incoming.local_addr().unwrap())});
    tokio::spawn(
        tonic::transport::Server::builder().serve_with_incoming(TraceServiceServer::new(collector.clone()), incoming),
    );
    let (mut site, admin) = Site::started_with(json!({"telemetry": settings})).await;

    call_within_trace(&admin).await;
    site.server.stop(Signal::SIGTERM).await;

    let span = collector.0.lock().unwrap().pop().unwrap();
    let exported = [span.name, hex::encode(span.trace_id), hex::encode(span.parent_span_id)];
    assert_eq!(exported, ["marshalyard.v1.IdentityService/WhoAmI", TRACE_ID, PARENT_SPAN_ID]);
}
