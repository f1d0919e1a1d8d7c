//! Keeps a caller's permissions current during a long call, such as a stream. Meanwhile the directory, which holds the
//! users and their permissions, may change, and the caller's credentials may expire.

use std::{sync::Arc, time::Duration};

use futures::{Stream, StreamExt};
use jiff::Timestamp;
use tokio::sync::watch;

use super::AccessControl;
use crate::{
    domain::{
        Error, Result,
        base::time,
        tenancy::{access::Caller, directory::Directory},
    },
    store::DIRECTORY_MAX_AGE,
};

impl AccessControl {
    /// Starts to track `caller` through changes of the directory. The call counts as open until the result is dropped.
    pub fn watch_caller(&self, caller: &Caller) -> CallerWatch {
        let open_call_guard = self.open_calls.subscribe();
        self.open_calls.send_replace(());
        CallerWatch {
            caller: caller.clone(),
            directory_updates: self.store.watch_directory(),
            _open_call_guard: open_call_guard,
        }
    }

    /// Polls the directory while any call is open, so that edits by other processes are noticed. This function never
    /// returns.
    pub async fn poll_directory_during_calls(&self) {
        loop {
            if self.open_calls.is_closed() {
                // This receiver must not count as an open call, so it is dropped before the next check.
                let mut call_opened = self.open_calls.subscribe();
                if self.open_calls.receiver_count() == 1 {
                    let _ = call_opened.changed().await;
                }
            }
            tokio::time::sleep(DIRECTORY_MAX_AGE).await;
            if let Err(error) = self.store.directory().await {
                tracing::debug!(%error, "cannot look for changes to the directory");
            }
        }
    }
}

/// A caller who is validated again whenever the directory changes or the caller's credentials expire.
#[derive(Clone)]
pub struct CallerWatch {
    caller: Caller,
    directory_updates: watch::Receiver<Arc<Directory>>,
    /// Makes this call count as open in `AccessControl::open_calls` until the watch is dropped.
    _open_call_guard: watch::Receiver<()>,
}

impl CallerWatch {
    /// Returns the caller with current permissions, or an error if the credentials no longer work.
    pub fn current_caller(&mut self) -> Result<&Caller> {
        let directory = self.directory_updates.borrow_and_update().clone();
        let now = Timestamp::now();
        let is_outdated = directory.revision() > self.caller.directory().revision();
        let has_expired = self.caller.expiry().is_some_and(|expiry| expiry <= now);
        if is_outdated || has_expired {
            self.caller = self.caller.revalidate(directory, now)?;
        }
        Ok(&self.caller)
    }

    /// Returns the current caller if the directory has changed since the last check, and `None` if it has not.
    pub fn caller_if_changed(&mut self) -> Result<Option<&Caller>> {
        let previous_revision = self.caller.directory().revision();
        let caller = self.current_caller()?;
        Ok((caller.directory().revision() != previous_revision).then_some(caller))
    }

    /// Forwards `messages` until the caller's credentials stop working or `check_access` fails, and then yields the
    /// error.
    pub fn forward_while_authorized<T: Send + 'static>(
        mut self,
        check_access: impl Fn(&Caller) -> Result<()> + Send + 'static,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> impl Stream<Item = Result<T>> + Send {
        let mut messages = messages.boxed();
        async_stream::try_stream! {
            loop {
                let next = tokio::select! {
                    message = messages.next() => Some(message),
                    () = self.changed() => None,
                };
                if let Some(caller) = self.caller_if_changed()? {
                    check_access(caller)?;
                }
                match next {
                    Some(Some(message)) => yield message?,
                    Some(None) => break,
                    // The directory changed or the credentials expired, and the check above has passed.
                    None => {}
                }
            }
        }
    }

    /// Waits until the caller's credentials stop working or `check_access` fails, and returns the error.
    pub async fn wait_for_access_loss(mut self, check_access: impl Fn(&Caller) -> Result<()>) -> Error {
        loop {
            if let Err(error) = self.caller_if_changed().and_then(|caller| caller.map_or(Ok(()), &check_access)) {
                return error;
            }
            self.changed().await;
        }
    }

    /// Waits until the directory changes or the caller's credentials expire. It is safe to cancel.
    pub async fn changed(&mut self) {
        let until_expiry =
            self.caller.expiry().map_or(Duration::MAX, |expiry| time::duration_until(expiry, Timestamp::now()));
        // The channel cannot close, because the store that sends on it outlives every call.
        let _ = tokio::time::timeout(until_expiry, self.directory_updates.changed()).await;
    }
}
