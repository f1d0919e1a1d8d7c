//! The bounds that an admin can change: the `limits` section of the configuration.

use std::time::Duration;

use serde::Deserialize;

use super::yaml;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    #[serde(deserialize_with = "yaml::size")]
    pub message_size: u64,
    #[serde(deserialize_with = "yaml::size")]
    pub spec_size: u64,
    #[serde(deserialize_with = "yaml::positive")]
    pub page_rows: u64,
    #[serde(deserialize_with = "yaml::size")]
    pub page_bytes: u64,
    #[serde(deserialize_with = "yaml::size")]
    pub log_size_per_task: u64,
    #[serde(deserialize_with = "yaml::positive")]
    pub streams_per_user: u64,
    /// For each user, on each server.
    #[serde(deserialize_with = "yaml::some_positive")]
    pub calls_per_second: Option<u64>,
    /// By default those of ten seconds.
    #[serde(deserialize_with = "yaml::some_positive")]
    pub call_burst: Option<u64>,
    /// One user gets half.
    #[serde(deserialize_with = "yaml::positive")]
    pub calls_in_flight: u64,
    #[serde(deserialize_with = "yaml::positive")]
    pub connections: u64,
    /// The output that one server holds in memory for all clients that have not read it yet.
    #[serde(deserialize_with = "yaml::size")]
    pub buffered_output: u64,
    /// A task that ignores SIGTERM keeps its GPUs for this long after a kill.
    #[serde(deserialize_with = "yaml::duration")]
    pub grace_period: Duration,
    #[serde(deserialize_with = "yaml::positive")]
    pub replicas: u64,
    #[serde(deserialize_with = "yaml::positive")]
    pub specs_per_batch: u64,
    #[serde(deserialize_with = "yaml::positive")]
    pub jobs_per_sweep: u64,
    #[serde(deserialize_with = "yaml::size")]
    pub code_size: u64,
    #[serde(deserialize_with = "yaml::size")]
    pub code_size_unpacked: u64,
    #[serde(deserialize_with = "yaml::size")]
    pub code_size_per_user: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message_size: 4 << 20,
            spec_size: 256 << 10,
            page_rows: 1000,
            page_bytes: 2 << 20,
            log_size_per_task: 1 << 30,
            streams_per_user: 10_000,
            calls_per_second: None,
            call_burst: None,
            calls_in_flight: 4096,
            connections: 20_000,
            buffered_output: 256 << 20,
            grace_period: Duration::from_secs(3600),
            replicas: 4096,
            specs_per_batch: 1000,
            jobs_per_sweep: 100_000,
            code_size: 256 << 20,
            code_size_unpacked: 2 << 30,
            code_size_per_user: 10 << 30,
        }
    }
}
