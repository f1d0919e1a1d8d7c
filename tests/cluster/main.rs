//! This test suite needs a Kubernetes cluster, PostgreSQL, and the real programs that talk to the server. It fails if
//! any is missing. `tests/cluster/run` provides them all; `docs/reference/testing.md` says how to bring your own.

#[path = "../contract/mod.rs"]
mod contract;
#[path = "../support/mod.rs"]
pub mod support;

mod api_faults;
mod browser;
mod buckets;
mod certificates;
mod chaos;
mod chart;
mod clients;
mod crash_injector;
mod crashes;
mod database_copy;
mod distributed;
mod endpoints;
mod examples;
mod failing_nodes;
mod failover;
mod frameworks;
mod full_disk;
mod gpu_exporter;
mod grpcurl;
mod hardware;
mod healing;
mod helm;
mod homes;
mod hostile;
mod log_bucket;
mod log_faults;
mod mailpit;
mod managed_clusters;
mod monitoring;
mod nginx;
mod no_landlock;
mod notebooks;
mod pod_endings;
mod pod_policy;
mod pods;
mod postgres;
mod postgres_urls;
mod production;
mod proxy;
mod python_package;
mod restricted;
mod scheduling;
mod servers;
mod site;
mod site_database;
mod ssh;
mod start_failures;
mod supervisor_signals;
mod tensorboards;
mod upgrade;
mod virtual_clusters;
mod workers;
