//! Renews sessions at their OpenID Connect providers, and ends the sessions that a provider no longer vouches for.
//!
//! Many providers replace a refresh token each time that it is used, and revoke the whole session if an old refresh
//! token is used again. So only the leader renews sessions.

use std::{collections::HashMap, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    auth::AccessControl,
    domain::{Result, base::time, tenancy::edit::SessionRenewal},
    store::SystemStore,
};

const CONCURRENT_RENEWALS: usize = 8;
/// How long a session waits after a renewal that could not be completed. The wait grows with the length of the outage.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

impl AccessControl {
    /// Renews each session when its time comes, whenever this server leads. After `shutdown` is cancelled, the renewals
    /// that have begun are finished, because their new refresh tokens must be stored.
    pub async fn renew_sessions(&self, store: &SystemStore, shutdown: CancellationToken) {
        let membership = store.watch_membership();
        let may_renew = || membership.borrow().term.is_some() && !shutdown.is_cancelled();
        let mut membership_updates = store.watch_membership();
        let mut directory_updates = store.watch_directory();
        let mut retry_times = HashMap::<String, Timestamp>::new();
        while !shutdown.is_cancelled() {
            let now = Timestamp::now();
            retry_times.retain(|_, retry_time| *retry_time > now);
            let directory = directory_updates.borrow_and_update().clone();
            let renewals = if may_renew() { directory.session_renewals() } else { Vec::new() };
            let due_time = |renewal: &SessionRenewal| {
                retry_times.get(&renewal.token_id).map_or(renewal.time, |retry_time| renewal.time.max(*retry_time))
            };
            let next_time = renewals.iter().map(due_time).min();
            let due = Vec::from_iter(renewals.into_iter().filter(|renewal| due_time(renewal) <= now));
            if due.is_empty() {
                let delay = next_time.map_or(Duration::MAX, |time| time::duration_until(time, now));
                tokio::select! {
                    _ = timeout(delay, directory_updates.changed()) => {}
                    Ok(()) = membership_updates.changed() => {}
                    () = shutdown.cancelled() => {}
                }
                continue;
            }

            let may_renew = &may_renew;
            let tries = stream::iter(due).map(|renewal| async move {
                if may_renew()
                    && let Err(error) = self.renew_session(store, &renewal).await
                {
                    tracing::warn!(%error, provider = renewal.provider, "cannot renew a session");
                }
                renewal
            });
            for renewal in tries.buffer_unordered(CONCURRENT_RENEWALS).collect::<Vec<_>>().await {
                let delay = (time::duration_until(now, renewal.time) / 10).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
                retry_times.insert(renewal.token_id, time::saturating_add(Timestamp::now(), delay));
            }
        }
    }

    async fn renew_session(&self, store: &SystemStore, renewal: &SessionRenewal) -> Result<()> {
        // A server that has just become the leader may not have the refresh token that its predecessor stored last.
        if !self.store.newest_directory().await?.is_current_renewal(renewal) {
            return Ok(());
        }
        if renewal.is_removal {
            return store.end_session(renewal.token_id.clone(), None).await;
        }

        // During a rolling update this server may not know the provider yet, which must not end the session.
        let client = self.identity_sources.sign_in_client(&renewal.provider)?;
        let grant = match client.refresh(renewal.refresh_token.clone()).await {
            Ok(grant) => grant.with_session_lifetime(self.identity_sources.session_lifetime),
            Err(error) if error.is_refusal() => {
                return store.end_session(renewal.token_id.clone(), Some(error.to_string())).await;
            }
            Err(error) => return Err(error),
        };

        // The old refresh token may be spent, so the new one must not be lost to an outage of the database.
        loop {
            match store.renew_session(renewal.token_id.clone(), grant.clone()).await {
                Err(error) if !error.is_refusal() => sleep(MIN_RETRY_DELAY).await,
                Err(error) => return store.end_session(renewal.token_id.clone(), Some(error.to_string())).await,
                Ok(()) => return Ok(()),
            }
        }
    }
}
