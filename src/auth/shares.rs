//! How much of one server each user gets: calls a second, calls and streams at once, and turns at heavy work.

use std::{
    collections::HashMap,
    num::NonZeroU32,
    sync::{Arc, Mutex},
    time::Duration,
};

use governor::{DefaultKeyedRateLimiter, Quota, clock::Clock};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{OpenFileBudget, OutputBudget};
use crate::{
    bell::lock,
    domain::{Error, Result, limits::Limits},
};

const TURNS_PER_USER: u64 = 4;
const BURST_SECONDS: u64 = 10;

pub struct Shares {
    rates: Option<DefaultKeyedRateLimiter<String>>,
    /// How many callers `rates` may have before it forgets those who are quiet.
    remembered: Mutex<usize>,
    all_calls: Arc<Semaphore>,
    calls: Rooms,
    streams: Rooms,
    turns: Rooms,
    /// The file descriptors of everybody's sessions, and of each user's.
    all_session_files: Arc<Semaphore>,
    session_files: Rooms,
    pub output: OutputBudget,
}

/// One of the same size for each user.
struct Rooms {
    size: u64,
    rooms: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Rooms {
    fn new(size: u64) -> Self {
        Self { size, rooms: Mutex::default() }
    }

    fn of(&self, user: &str) -> Arc<Semaphore> {
        let mut rooms = lock(&self.rooms);
        if rooms.len() == rooms.capacity() {
            rooms.retain(|_, room| Arc::strong_count(room) > 1);
        }
        rooms.entry(user.to_owned()).or_insert_with(|| Semaphore::new(self.size as usize).into()).clone()
    }
}

impl Shares {
    pub fn new(limits: &Limits) -> Self {
        let count = |count: u64| u32::try_from(count).ok().and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MAX);
        let quota = |rate: u64| {
            let burst = limits.call_burst.unwrap_or(BURST_SECONDS * rate);
            Quota::per_second(count(rate.min(1_000_000))).allow_burst(count(burst))
        };
        let session_files = OpenFileBudget::of_this_process().sessions;
        Self {
            all_session_files: Semaphore::new(session_files as usize).into(),
            session_files: Rooms::new(session_files.div_ceil(2)),
            output: OutputBudget::new(limits.buffered_output),
            rates: limits.calls_per_second.map(quota).map(DefaultKeyedRateLimiter::keyed),
            remembered: Mutex::default(),
            all_calls: Semaphore::new(limits.calls_in_flight as usize).into(),
            calls: Rooms::new(limits.calls_in_flight.div_ceil(2)),
            streams: Rooms::new(limits.streams_per_user),
            turns: Rooms::new(TURNS_PER_USER),
        }
    }

    /// Room for a call whose caller is not known yet.
    pub fn enter(&self) -> Result<OwnedSemaphorePermit> {
        self.all_calls.clone().try_acquire_owned().map_err(|_| Error::Overloaded)
    }

    /// Room for one more call of this caller's. One that is refused does not count.
    pub fn call(&self, caller: &str) -> Result<OwnedSemaphorePermit> {
        let room = self.calls.of(caller).try_acquire_owned().map_err(|_| Error::Overloaded)?;
        let Some(rates) = &self.rates else { return Ok(room) };
        let mut remembered = lock(&self.remembered);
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
    pub fn slot(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        let limit = self.streams.size;
        let full = |_| Error::Exhausted(format!("you have {limit} open streams, which is the limit; close some"));
        self.streams.of(user).try_acquire_owned().map_err(full)
    }

    /// Room for the `count` file descriptors of one more command or connection that leads into a task.
    pub fn session_files(&self, user: &str, count: u32) -> Result<[OwnedSemaphorePermit; 2]> {
        let full = |whose: &str| {
            Error::Exhausted(format!(
                "{whose} too many commands and connections open in tasks for the server's limit on open files; \
                 close some, or ask an admin to raise that limit"
            ))
        };
        let own = self.session_files.of(user).try_acquire_many_owned(count).map_err(|_| full("you have"))?;
        let shared = self.all_session_files.clone().try_acquire_many_owned(count).map_err(|_| full("users have"))?;
        Ok([own, shared])
    }

    /// Waits for the user's turn at something that takes disk or a pod: an upload, a download, or a sweep.
    pub async fn turn(&self, user: &str) -> Result<OwnedSemaphorePermit> {
        self.turns.of(user).acquire_owned().await.map_err(Error::internal)
    }
}
