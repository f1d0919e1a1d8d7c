//! A caller for as long as their call lasts: the directory changes meanwhile, and credentials expire.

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
    /// Follows the caller through the directory's changes, for as long as their call lasts.
    pub fn watch_caller(&self, caller: &Caller) -> CallerWatch {
        let counted = self.open_calls.subscribe();
        self.open_calls.send_replace(());
        CallerWatch {
            caller: caller.clone(),
            directory_updates: self.store.watch_directory(),
            _open_call_guard: counted,
        }
    }

    /// Never returns. While any call is open, it keeps another process's edits from going unnoticed.
    pub async fn poll_directory_during_calls(&self) {
        loop {
            if self.open_calls.is_closed() {
                // Our own receiver is dropped before the next look.
                let mut opened = self.open_calls.subscribe();
                if self.open_calls.receiver_count() == 1 {
                    let _ = opened.changed().await;
                }
            }
            tokio::time::sleep(DIRECTORY_MAX_AGE).await;
            if let Err(error) = self.store.directory().await {
                tracing::debug!(%error, "cannot look for changes to the directory");
            }
        }
    }
}

#[derive(Clone)]
pub struct CallerWatch {
    caller: Caller,
    directory_updates: watch::Receiver<Arc<Directory>>,
    _open_call_guard: watch::Receiver<()>,
}

impl CallerWatch {
    /// The caller as they stand now.
    pub fn current_caller(&mut self) -> Result<&Caller> {
        let (directory, now) = (self.directory_updates.borrow_and_update().clone(), Timestamp::now());
        if directory.revision() > self.caller.directory().revision()
            || self.caller.expiry().is_some_and(|end| end <= now)
        {
            self.caller = self.caller.revalidate(directory, now)?;
        }
        Ok(&self.caller)
    }

    /// The caller as they stand now, if that may differ from the last answer.
    pub fn caller_if_changed(&mut self) -> Result<Option<&Caller>> {
        let before = self.caller.directory().revision();
        Ok(Some(self.current_caller()?).filter(|caller| caller.directory().revision() != before))
    }

    /// Passes `messages` on for as long as the caller's credentials last, and `may_stay` holds.
    pub fn forward_while_authorized<T: Send + 'static>(
        mut self,
        may_stay: impl Fn(&Caller) -> Result<()> + Send + 'static,
        messages: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> impl Stream<Item = Result<T>> + Send {
        let mut messages = messages.boxed();
        async_stream::try_stream! {
            loop {
                let next = tokio::select! { next = messages.next() => Some(next), () = self.changed() => None };
                self.caller_if_changed()?.map_or(Ok(()), &may_stay)?;
                match next {
                    Some(Some(message)) => yield message?,
                    Some(None) => break,
                    None => {}
                }
            }
        }
    }

    /// Returns once their credentials have stopped working, or `may_stay` fails.
    pub async fn wait_for_access_loss(mut self, may_stay: impl Fn(&Caller) -> Result<()>) -> Error {
        loop {
            if let Err(error) = self.caller_if_changed().and_then(|caller| caller.map_or(Ok(()), &may_stay)) {
                return error;
            }
            self.changed().await;
        }
    }

    /// Returns once `caller` may give another answer. Safe to cancel.
    pub async fn changed(&mut self) {
        let left = self.caller.expiry().map_or(Duration::MAX, |end| time::duration_until(end, Timestamp::now()));
        // The store that sends outlives every call.
        let _ = tokio::time::timeout(left, self.directory_updates.changed()).await;
    }
}
