//! This module defines the limits that an admin can change, and their defaults.

use std::time::Duration;

use serde::Deserialize;

use super::yaml;

/// The `limits` section of the server's configuration. Sizes are in bytes.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The size of the largest request.
    #[serde(deserialize_with = "yaml::size")]
    pub message_size: u64,
    /// The size of the largest spec.
    #[serde(deserialize_with = "yaml::size")]
    pub spec_size: u64,
    /// The most rows in one page of a list.
    #[serde(deserialize_with = "yaml::positive")]
    pub page_rows: u64,
    /// The size of the largest page of a reply.
    #[serde(deserialize_with = "yaml::size")]
    pub page_bytes: u64,
    /// How much of a task's log is kept, measured before compression.
    #[serde(deserialize_with = "yaml::size")]
    pub log_size_per_task: u64,
    /// How many streams a user may have open. The user's open requests to the ports of tasks count too.
    #[serde(deserialize_with = "yaml::positive")]
    pub streams_per_user: u64,
    /// The rate limit for each user on each server. `None` means no limit.
    #[serde(deserialize_with = "yaml::some_positive")]
    pub calls_per_second: Option<u64>,
    /// How many calls a user may make in a burst. The default is ten seconds' worth of `calls_per_second`.
    #[serde(deserialize_with = "yaml::some_positive")]
    pub call_burst: Option<u64>,
    /// How many calls a server handles at once. One user may have at most half of these calls.
    #[serde(deserialize_with = "yaml::positive")]
    pub calls_in_flight: u64,
    /// How many connections clients may have to one server, on the main port and the gateway's port together.
    #[serde(deserialize_with = "yaml::positive")]
    pub connections: u64,
    /// How much unread output one server holds in memory, for all clients together.
    #[serde(deserialize_with = "yaml::size")]
    pub buffered_output: u64,
    /// The longest grace period that a spec may have. A task that ignores SIGTERM keeps its GPUs for that long after a
    /// kill.
    #[serde(deserialize_with = "yaml::duration")]
    pub grace_period: Duration,
    /// The most replicas in one job.
    #[serde(deserialize_with = "yaml::positive")]
    pub replicas: u64,
    /// The most specs in one request to submit a sweep, which is a set of jobs that are submitted together.
    #[serde(deserialize_with = "yaml::positive")]
    pub specs_per_batch: u64,
    /// The most jobs in one sweep, after the `matrix` of each spec is expanded.
    #[serde(deserialize_with = "yaml::positive")]
    pub jobs_per_sweep: u64,
    /// The size of the largest code upload, while it is packed.
    #[serde(deserialize_with = "yaml::size")]
    pub code_size: u64,
    /// The size of the largest code upload, after it is unpacked.
    #[serde(deserialize_with = "yaml::size")]
    pub code_size_unpacked: u64,
    /// The total size of the packed code uploads that one user may have stored.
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
