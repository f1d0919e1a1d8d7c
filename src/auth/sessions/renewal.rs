//! Renews sessions at their OpenID Connect providers, and ends the sessions that a provider no longer vouches for.
//!
//! Many providers replace a refresh token each time that it is used, and revoke the whole session if an old refresh
//! token is used again. So only the leader renews sessions.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use crate::{
    auth::AccessControl,
    domain::{Result, base::time, tenancy::edit::SessionRenewal},
    store::SystemStore,
};

const CONCURRENT_RENEWALS: usize = 8;
/// How long a session waits after a renewal that could not be completed.
const RETRY_DELAY: Duration = Duration::from_secs(5);

impl AccessControl {
    /// Renews each session when its time comes, whenever this server leads. This function never returns.
    pub async fn renew_sessions(&self, store: &SystemStore) {
        let mut membership = store.watch_membership();
        let mut directory_updates = store.watch_directory();
        let mut retry_times = HashMap::<String, Timestamp>::new();
        loop {
            if membership.wait_for(|membership| membership.term.is_some()).await.is_err() {
                return std::future::pending().await;
            }

            let now = Timestamp::now();
            retry_times.retain(|_, retry_time| *retry_time > now);
            let renewals = directory_updates.borrow_and_update().session_renewals();
            let due_time = |renewal: &SessionRenewal| *retry_times.get(&renewal.token_id).unwrap_or(&renewal.time);
            let next_time = renewals.iter().map(due_time).min();
            let due = Vec::from_iter(renewals.into_iter().filter(|renewal| due_time(renewal) <= now));
            if due.is_empty() {
                let delay = next_time.map_or(Duration::MAX, |time| time::duration_until(time, now));
                let _ = timeout(delay, directory_updates.changed()).await;
                continue;
            }

            let tries = stream::iter(due).map(|renewal| async move {
                if let Err(error) = self.renew_session(store, &renewal).await {
                    tracing::warn!(%error, provider = renewal.provider, "cannot renew a session");
                }
                renewal.token_id
            });
            for token_id in tries.buffer_unordered(CONCURRENT_RENEWALS).collect::<Vec<_>>().await {
                retry_times.insert(token_id, time::saturating_add(Timestamp::now(), RETRY_DELAY));
            }
        }
    }

    async fn renew_session(&self, store: &SystemStore, renewal: &SessionRenewal) -> Result<()> {
        // A server that has just become the leader may not have the refresh token that its predecessor stored last.
        if !self.store.newest_directory().await?.is_current_renewal(renewal) {
            return Ok(());
        }
        if renewal.is_end {
            return store.end_session(renewal.token_id.clone(), None).await;
        }

        let refreshed = match self.identity_sources.sign_in_client(&renewal.provider) {
            Ok(client) => client.refresh(renewal.refresh_token.clone()).await,
            Err(error) => Err(error),
        };
        let grant = match refreshed {
            Ok(grant) => grant.with_session_lifetime(self.identity_sources.session_lifetime),
            Err(error) if error.is_refusal() => {
                return store.end_session(renewal.token_id.clone(), Some(error.to_string())).await;
            }
            Err(error) => return Err(error),
        };

        // The old refresh token may be spent, so the new one must not be lost to an outage of the database.
        loop {
            match store.renew_session(renewal.token_id.clone(), grant.clone()).await {
                Err(error) if !error.is_refusal() => sleep(RETRY_DELAY).await,
                Err(error) => return store.end_session(renewal.token_id.clone(), Some(error.to_string())).await,
                Ok(()) => return Ok(()),
            }
        }
    }
}
