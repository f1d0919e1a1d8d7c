//! Watches Kubernetes objects without ever giving up: after any error, a watch backs off and lists the objects again.

pub(crate) mod node_capacity;
pub(crate) mod pod_cache;

use std::{fmt::Debug, time::Duration};

use futures::{Stream, StreamExt};
use kube::{
    Api, Resource,
    runtime::watcher::{Config, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use super::api::ClusterClient;
use crate::{domain::base::time::backoff, metrics::StaleWatchGuard};

const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(15);

/// Streams the events of the objects that `config` selects. After each error, the stream starts over with
/// `Event::Init`.
pub fn watch_forever<K>(
    cluster: &ClusterClient,
    api: Api<K>,
    config: Config,
) -> impl Stream<Item = Event<K>> + Send + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // kube reconnects a watch that stays silent for longer than this timeout.
    let config = config.timeout(cluster.watch_timeout.as_secs().max(1) as u32);
    let list_timeout = cluster.request_timeout;

    async_stream::stream! {
        let mut failures = 0;
        // While this guard exists, the metrics count the watch as stale.
        let mut stale_guard = Some(StaleWatchGuard::from_now());
        loop {
            // Each try gets a new watcher, because kube's own recovery would retry a refused resource version for ever.
            let mut events = watcher(api.clone(), config.clone()).boxed();
            let started_at = Instant::now();
            let mut has_listed = false;
            let error = loop {
                let time_limit = if has_listed { Duration::MAX } else { list_timeout };
                match timeout(time_limit, events.next()).await {
                    Ok(Some(Ok(event))) => {
                        has_listed |= matches!(event, Event::InitDone);
                        if has_listed {
                            drop(stale_guard.take());
                        }
                        yield event;
                    }
                    Ok(Some(Err(error))) => break error.to_string(),
                    Ok(None) | Err(_) => break "no answer".to_owned(),
                }
            };

            stale_guard.get_or_insert_with(StaleWatchGuard::from_now);
            let was_healthy = has_listed && started_at.elapsed() > MAX_BACKOFF;
            failures = if was_healthy { 1 } else { failures + 1 };
            tracing::warn!(kind = %K::kind(&()), error, "a watch broke; listing again");
            sleep(backoff(INITIAL_BACKOFF, MAX_BACKOFF, failures)).await;
        }
    }
}
