//! A watch that never ends: after any error it backs off and lists again.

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

pub fn watch_forever<K>(
    cluster: &ClusterClient,
    api: Api<K>,
    config: Config,
) -> impl Stream<Item = Event<K>> + Send + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // kube reconnects a watch that stays silent past this.
    let config = config.timeout(cluster.watch_timeout.as_secs().max(1) as u32);
    let list_timeout = cluster.request_timeout;
    async_stream::stream! {
        let (mut failures, mut stale) = (0, Some(StaleWatchGuard::from_now()));
        loop {
            // A new watcher each time: kube's own recovery would retry a refused resource version for ever.
            let mut events = watcher(api.clone(), config.clone()).boxed();
            let (began, mut listed) = (Instant::now(), false);
            let error = loop {
                match timeout(if listed { Duration::MAX } else { list_timeout }, events.next()).await {
                    Ok(Some(Ok(event))) => {
                        listed |= matches!(event, Event::InitDone);
                        stale.take_if(|_| listed);
                        yield event;
                    }
                    Ok(Some(Err(error))) => break error.to_string(),
                    Ok(None) | Err(_) => break "no answer".to_owned(),
                }
            };
            stale.get_or_insert_with(StaleWatchGuard::from_now);
            failures = if listed && began.elapsed() > MAX_BACKOFF { 1 } else { failures + 1 };
            tracing::warn!(kind = %K::kind(&()), error, "a watch broke; listing again");
            sleep(backoff(INITIAL_BACKOFF, MAX_BACKOFF, failures)).await;
        }
    }
}
