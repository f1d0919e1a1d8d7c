//! Limits each user's share of one server: calls per second, concurrent calls and streams, open files, and heavy
//! operations (uploads, downloads and sweeps).

use std::{collections::HashMap, num::NonZeroU32, sync::Arc, time::Duration};

use governor::{DefaultKeyedRateLimiter, Quota, clock::Clock};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{OpenFileBudget, OutputBudget};
use crate::domain::{Error, Result, base::limits::Limits};

const HEAVY_OPERATIONS_PER_USER: u64 = 4;
/// How many seconds' worth of calls a user may make at once, unless `limits.call_burst` is set.
const BURST_SECONDS: u64 = 10;

/// Hands out slots for calls, streams and sessions. A session is a command or a connection that leads into a task. A
/// slot is free again when its permit is dropped.
pub struct UserLimiter {
    rate_limiter: Option<DefaultKeyedRateLimiter<String>>,
    /// How many callers `rate_limiter` may track before it forgets the idle callers.
    rate_limiter_prune_threshold: Mutex<usize>,
    server_call_slots: Arc<Semaphore>,
    user_call_slots: PerUserSemaphores,
    user_stream_slots: PerUserSemaphores,
    heavy_operation_slots: PerUserSemaphores,
    /// The file descriptors for the sessions of all users together.
    server_session_files: Arc<Semaphore>,
    /// The file descriptors for each user's sessions.
    user_session_files: PerUserSemaphores,
    pub output_budget: OutputBudget,
}

/// A semaphore for each user, all with the same number of permits.
struct PerUserSemaphores {
    permits_per_user: u64,
    by_user: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl PerUserSemaphores {
    fn new(permits_per_user: u64) -> Self {
        Self { permits_per_user, by_user: Mutex::default() }
    }

    fn for_user(&self, user: &str) -> Arc<Semaphore> {
        let mut semaphores = self.by_user.lock();
        // Before the map grows, drop the semaphores that nobody is using.
        if semaphores.len() == semaphores.capacity() {
            semaphores.retain(|_, semaphore| Arc::strong_count(semaphore) > 1);
        }
        semaphores
            .entry(user.to_owned())
            .or_insert_with(|| Semaphore::new(self.permits_per_user as usize).into())
            .clone()
    }
}

impl UserLimiter {
    pub fn new(limits: &Limits) -> Self {
        let to_non_zero = |count: u64| u32::try_from(count).ok().and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MAX);
        let quota = |rate: u64| {
            let burst = limits.call_burst.unwrap_or(BURST_SECONDS * rate);
            Quota::per_second(to_non_zero(rate.min(1_000_000))).allow_burst(to_non_zero(burst))
        };
        let session_files = OpenFileBudget::for_this_process().sessions;
        Self {
            server_session_files: Semaphore::new(session_files as usize).into(),
            user_session_files: PerUserSemaphores::new(session_files.div_ceil(2)),
            output_budget: OutputBudget::new(limits.buffered_output),
            rate_limiter: limits.calls_per_second.map(quota).map(DefaultKeyedRateLimiter::keyed),
            rate_limiter_prune_threshold: Mutex::default(),
            server_call_slots: Semaphore::new(limits.calls_in_flight as usize).into(),
            user_call_slots: PerUserSemaphores::new(limits.calls_in_flight.div_ceil(2)),
            user_stream_slots: PerUserSemaphores::new(limits.streams_per_user),
            heavy_operation_slots: PerUserSemaphores::new(HEAVY_OPERATIONS_PER_USER),
        }
    }

    /// Takes one of the server's slots for calls. This happens before the caller is authenticated.
    pub fn acquire_server_call_slot(&self) -> Result<OwnedSemaphorePermit> {
        self.server_call_slots.clone().try_acquire_owned().map_err(|_| Error::Overloaded)
    }

    /// Takes one of the caller's slots for calls, and applies the rate limit. A refused call counts towards neither
    /// limit.
    pub fn acquire_user_call_slot(&self, caller: &str) -> Result<OwnedSemaphorePermit> {
        let slot = self.user_call_slots.for_user(caller).try_acquire_owned().map_err(|_| Error::Overloaded)?;
        let Some(rate_limiter) = &self.rate_limiter else { return Ok(slot) };

        let mut prune_threshold = self.rate_limiter_prune_threshold.lock();
        if rate_limiter.len() > *prune_threshold {
            rate_limiter.retain_recent();
            *prune_threshold = 2 * rate_limiter.len() + 64;
        }

        match rate_limiter.check_key(&caller.to_owned()) {
            Ok(()) => Ok(slot),
            Err(not_until) => {
                Err(Error::Throttled(not_until.wait_time_from(rate_limiter.clock().now()) + Duration::from_millis(1)))
            }
        }
    }

    /// Takes one of the user's slots for streams. An HTTP request to a task's endpoint counts as a stream.
    pub fn acquire_stream_slot(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        let limit = self.user_stream_slots.permits_per_user;
        let exhausted =
            |_| Error::ResourceExhausted(format!("you have {limit} open streams, which is the limit; close some"));
        self.user_stream_slots.for_user(user).try_acquire_owned().map_err(exhausted)
    }

    /// Reserves `count` file descriptors for a command or connection that leads into a task, from both the user's share
    /// and the server's.
    pub fn acquire_session_files(&self, user: &str, count: u32) -> Result<[OwnedSemaphorePermit; 2]> {
        let exhausted = |subject: &str| {
            Error::ResourceExhausted(format!(
                "{subject} too many commands and connections open in tasks for the server's limit on open files; \
                 close some, or ask an admin to raise that limit"
            ))
        };
        let user_permit =
            self.user_session_files.for_user(user).try_acquire_many_owned(count).map_err(|_| exhausted("you have"))?;
        let server_permit =
            self.server_session_files.clone().try_acquire_many_owned(count).map_err(|_| exhausted("users have"))?;
        Ok([user_permit, server_permit])
    }

    /// Waits until the user may start an operation that takes disk space or a pod: an upload, a download or a sweep.
    pub async fn acquire_heavy_operation_slot(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        self.heavy_operation_slots.for_user(user).acquire_owned().await.map_err(Error::internal)
    }
}
