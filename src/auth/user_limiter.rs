//! How much of one server each user gets: calls a second, calls and streams at once, and turns at heavy work.

use std::{collections::HashMap, num::NonZeroU32, sync::Arc, time::Duration};

use governor::{DefaultKeyedRateLimiter, Quota, clock::Clock};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{OpenFileBudget, OutputBudget};
use crate::domain::{Error, Result, base::limits::Limits};

const HEAVY_OPERATIONS_PER_USER: u64 = 4;
const BURST_SECONDS: u64 = 10;

pub struct UserLimiter {
    rate_limiter: Option<DefaultKeyedRateLimiter<String>>,
    /// How many callers `rates` may have before it forgets those who are quiet.
    rate_limiter_prune_threshold: Mutex<usize>,
    server_call_slots: Arc<Semaphore>,
    user_call_slots: PerUserSemaphores,
    user_stream_slots: PerUserSemaphores,
    heavy_operation_slots: PerUserSemaphores,
    /// The file descriptors of everybody's sessions, and of each user's.
    server_session_files: Arc<Semaphore>,
    user_session_files: PerUserSemaphores,
    pub output_budget: OutputBudget,
}

/// One of the same size for each user.
struct PerUserSemaphores {
    permits_per_user: u64,
    by_user: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl PerUserSemaphores {
    fn new(size: u64) -> Self {
        Self { permits_per_user: size, by_user: Mutex::default() }
    }

    fn for_user(&self, user: &str) -> Arc<Semaphore> {
        let mut rooms = self.by_user.lock();
        if rooms.len() == rooms.capacity() {
            rooms.retain(|_, room| Arc::strong_count(room) > 1);
        }
        rooms.entry(user.to_owned()).or_insert_with(|| Semaphore::new(self.permits_per_user as usize).into()).clone()
    }
}

impl UserLimiter {
    pub fn new(limits: &Limits) -> Self {
        let count = |count: u64| u32::try_from(count).ok().and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MAX);
        let quota = |rate: u64| {
            let burst = limits.call_burst.unwrap_or(BURST_SECONDS * rate);
            Quota::per_second(count(rate.min(1_000_000))).allow_burst(count(burst))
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

    /// Room for a call whose caller is not known yet.
    pub fn acquire_server_call_slot(&self) -> Result<OwnedSemaphorePermit> {
        self.server_call_slots.clone().try_acquire_owned().map_err(|_| Error::Overloaded)
    }

    /// Room for one more call of this caller's. One that is refused does not count.
    pub fn acquire_user_call_slot(&self, caller: &str) -> Result<OwnedSemaphorePermit> {
        let room = self.user_call_slots.for_user(caller).try_acquire_owned().map_err(|_| Error::Overloaded)?;
        let Some(rates) = &self.rate_limiter else { return Ok(room) };
        let mut remembered = self.rate_limiter_prune_threshold.lock();
        if rates.len() > *remembered {
            rates.retain_recent();
            *remembered = 2 * rates.len() + 64;
        }
        match rates.check_key(&caller.to_owned()) {
            Ok(()) => Ok(room),
            Err(early) => Err(Error::Throttled(early.wait_time_from(rates.clock().now()) + Duration::from_millis(1))),
        }
    }

    /// Room for one more stream of the user's, or one more request to an endpoint.
    pub fn acquire_stream_slot(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        let limit = self.user_stream_slots.permits_per_user;
        let full =
            |_| Error::ResourceExhausted(format!("you have {limit} open streams, which is the limit; close some"));
        self.user_stream_slots.for_user(user).try_acquire_owned().map_err(full)
    }

    /// Room for the `count` file descriptors of one more command or connection that leads into a task.
    pub fn acquire_session_files(&self, user: &str, count: u32) -> Result<[OwnedSemaphorePermit; 2]> {
        let full = |whose: &str| {
            Error::ResourceExhausted(format!(
                "{whose} too many commands and connections open in tasks for the server's limit on open files; \
                 close some, or ask an admin to raise that limit"
            ))
        };
        let own = self.user_session_files.for_user(user).try_acquire_many_owned(count).map_err(|_| full("you have"))?;
        let shared = self.server_session_files.clone().try_acquire_many_owned(count).map_err(|_| full("users have"))?;
        Ok([own, shared])
    }

    /// Waits for the user's turn at something that takes disk or a pod: an upload, a download, or a sweep.
    pub async fn acquire_heavy_operation_slot(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        self.heavy_operation_slots.for_user(user).acquire_owned().await.map_err(Error::internal)
    }
}
