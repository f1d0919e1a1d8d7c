//! The S3-compatible bucket that holds the logs of ended attempts, if one is configured.
//!
//! An object holds the compressed bodies of some chunks of one attempt, one after another. Its name is
//! `PREFIX/INSTALLATION/TASK/OBJECT`. The chunks' rows stay in the database, and say where in which object each body
//! is.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use object_store::{
    ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder},
    path::Path,
};
use serde::Deserialize;
use uuid::Uuid;

use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            yaml,
        },
        quoted,
    },
    tls_provider,
};

/// How often and for how long a failed request is repeated. Someone may be waiting to read a log, so both are small.
const MAX_RETRIES: usize = 2;
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);

/// The `log_bucket` section of the configuration. Credentials come from the `AWS_*` environment variables.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogBucketSettings {
    /// The bucket and an optional prefix, as `s3://BUCKET/PREFIX`.
    url: String,
    /// The address of a service other than Amazon S3.
    endpoint: Option<String>,
    region: Option<String>,
    /// How often the server looks for logs to move and for objects to delete.
    #[serde(default = "default_interval", deserialize_with = "yaml::duration")]
    interval: Duration,
}

fn default_interval() -> Duration {
    Duration::from_secs(60)
}

/// Identifies an object among those of one installation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LogObjectKey {
    pub task: Uuid,
    pub object: Uuid,
}

/// A client for one installation's part of the bucket.
pub struct LogBucket {
    client: AmazonS3,
    /// The part of each object's name that comes before the task's id.
    prefix: Path,
    pub interval: Duration,
}

fn unavailable(error: object_store::Error) -> Error {
    Error::BucketUnavailable(error.to_string())
}

impl LogBucket {
    /// Checks the settings and builds the client. It sends no request, so a server starts while its bucket is down.
    pub fn new(settings: &LogBucketSettings, installation: Uuid) -> Result<Self> {
        let location = settings.url.strip_prefix("s3://").unwrap_or_default();
        let (name, prefix) = location.split_once('/').unwrap_or((location, ""));
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        require(is_name, || format!("{} is not a bucket's URL; write s3://BUCKET/PREFIX", quoted(&settings.url)))
            .at_field("url")?;
        let bad_prefix =
            |_| format!("the prefix {} has an empty part, `.`, `..` or a control character", quoted(prefix));
        let prefix = Path::parse(prefix).map_err(bad_prefix).at_field("url")?;

        let retry = RetryConfig { max_retries: MAX_RETRIES, retry_timeout: RETRY_TIMEOUT, ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry);
        if let Some(endpoint) = &settings.endpoint {
            let url = endpoint.parse::<reqwest::Url>().ok().filter(|url| ["http", "https"].contains(&url.scheme()));
            let problem = || format!("{} is not a URL; write it like https://s3.example.com", quoted(endpoint));
            let url = url.ok_or_else(problem).at_field("endpoint")?;
            builder = builder.with_allow_http(url.scheme() == "http").with_endpoint(url.as_str().trim_end_matches('/'));
        }
        if let Some(region) = &settings.region {
            require(!region.is_empty(), || "is empty; leave it out, or write it like eu-west-1".into())
                .at_field("region")?;
            builder = builder.with_region(region);
        }

        tls_provider::install_default();
        let client = builder.build().map_err(|error| error.to_string()).at_field("url")?;
        Ok(Self { client, prefix: prefix.join(installation.to_string()), interval: settings.interval })
    }

    fn path(&self, key: LogObjectKey) -> Path {
        self.prefix.clone().join(key.task.to_string()).join(key.object.to_string())
    }

    pub(super) async fn put(&self, key: LogObjectKey, contents: Vec<u8>) -> Result<()> {
        self.client.put(&self.path(key), contents.into()).await.map(drop).map_err(unavailable)
    }

    /// Reads some ranges of an object's bytes. Returns `None` if the object does not exist.
    pub(super) async fn get_ranges(&self, key: LogObjectKey, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        match self.client.get_ranges(&self.path(key), ranges).await {
            Err(object_store::Error::NotFound { .. }) => {
                tracing::warn!(object = %self.path(key), "a log's object is missing from the bucket");
                Ok(None)
            }
            outcome => outcome.map(Some).map_err(unavailable),
        }
    }

    /// Returns whether an object exists.
    pub(super) async fn exists(&self, key: LogObjectKey) -> Result<bool> {
        match self.client.head(&self.path(key)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            outcome => outcome.map(|_| true).map_err(unavailable),
        }
    }

    /// Deletes an object, if it exists.
    pub(super) async fn delete(&self, key: LogObjectKey) -> Result<()> {
        match self.client.delete(&self.path(key)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            outcome => outcome.map_err(unavailable),
        }
    }
}
