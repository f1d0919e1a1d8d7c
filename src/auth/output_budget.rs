//! Enforces one limit on all the output that the server holds in memory for its clients.
//!
//! When a client stops reading, the server is left holding the client's next output: a page of a log, say, and the
//! message that the transport is sending. Each reply therefore has an account, an [`OutputAccount`], to which those
//! bytes are charged for as long as they are in memory.
//!
//! No reply ever waits for memory, because stalled readers would then hold up everybody else. Instead, when the total
//! passes the limit, the server resets replies until an eighth of the limit is free. A reset ends the reply at once and
//! frees its buffers. Stalled replies go first, starting with the replies of the user who has the most bytes buffered.
//! A client resumes a reset stream from its last cursor.
//!
//! For example, Ana opens hundreds of log streams and suspends her laptop, while Ben reads one log. When the limit is
//! reached, Ana's longest-stalled streams are reset, and Ben's stream goes on.

use std::{
    cmp::Reverse,
    collections::HashMap,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use slab::Slab;
use tokio_util::sync::CancellationToken;

/// A reply counts as stalled once its client has taken nothing for this long.
const STALLED_AFTER: Duration = Duration::from_secs(1);
/// The most bytes that are handed to the transport at once. The limit is needed because a reset cannot always free
/// bytes that the transport already has.
pub const MAX_FRAME_BYTES: usize = 64 << 10;

/// A token that ends one reply at once when cancelled, which frees the transport's buffers for that reply. The server's
/// listener puts such a token into each request.
#[derive(Clone, Default)]
pub struct ReplyReset(pub CancellationToken);

/// The output that one server holds for all of its clients.
pub struct OutputBudget(Arc<Mutex<OutputLedger>>);

/// The state that the budget shares with its accounts.
struct OutputLedger {
    limit_bytes: u64,
    /// The sum of `bytes` over `replies`.
    total_bytes: u64,
    replies: Slab<BufferedReply>,
}

/// The ledger's record of one open reply.
struct BufferedReply {
    user: String,
    reset: ReplyReset,
    /// The bytes that are charged to the reply. The number stays 0 once the reply has been reset.
    bytes: u64,
    /// When the client last read something, or when the reply began to wait for the client.
    waiting_since: Instant,
}

impl OutputBudget {
    pub fn new(limit_bytes: u64) -> Self {
        Self(Arc::new(Mutex::new(OutputLedger { limit_bytes, total_bytes: 0, replies: Slab::new() })))
    }

    /// Opens the account of one reply to `user`.
    pub fn open_account(&self, user: &str, reset: ReplyReset) -> OutputAccount {
        let reply = BufferedReply { user: user.to_owned(), reset, bytes: 0, waiting_since: Instant::now() };
        let key = self.0.lock().replies.insert(reply);
        OutputAccount(Arc::new(OutputLedgerEntry { ledger: self.0.clone(), key }))
    }

    pub fn buffered_bytes(&self) -> u64 {
        self.0.lock().total_bytes
    }
}

impl OutputLedger {
    /// Resets replies until an eighth of the limit is free, so that the search is not repeated for every message.
    fn reset_replies_over_limit(&mut self, now: Instant) {
        let charged_replies = || self.replies.iter().filter(|(_, reply)| reply.bytes > 0);

        let mut bytes_by_user = HashMap::<&str, u64>::new();
        for (_, reply) in charged_replies() {
            *bytes_by_user.entry(&reply.user).or_default() += reply.bytes;
        }

        // Replies sort in the order in which they are reset: stalled first, then by their user's total, then the
        // longest waiting.
        let rank = |(key, reply): (usize, &BufferedReply)| {
            let is_reading = now.duration_since(reply.waiting_since) < STALLED_AFTER;
            (is_reading, Reverse(bytes_by_user[reply.user.as_str()]), reply.waiting_since, key)
        };
        let mut candidates = Vec::from_iter(charged_replies().map(rank));
        candidates.sort_unstable();

        for (.., key) in candidates {
            if self.total_bytes <= self.limit_bytes - self.limit_bytes / 8 {
                break;
            }
            let reply = &mut self.replies[key];
            tracing::debug!(
                user = reply.user,
                bytes = reply.bytes,
                "resetting a reply to stay within limits.buffered_output"
            );
            self.total_bytes -= std::mem::take(&mut reply.bytes);
            reply.reset.0.cancel();
        }
    }
}

/// The account that the output of one reply is charged to.
#[derive(Clone)]
pub struct OutputAccount(Arc<OutputLedgerEntry>);

/// Removes a reply from the ledger when the last clone of its account is dropped.
struct OutputLedgerEntry {
    ledger: Arc<Mutex<OutputLedger>>,
    key: usize,
}

impl Drop for OutputLedgerEntry {
    fn drop(&mut self) {
        self.ledger.lock().replies.remove(self.key);
    }
}

impl OutputAccount {
    /// Charges `bytes` until the result is dropped. If the total passes the limit, replies are reset, and this reply
    /// may be among them.
    pub fn charge(&self, bytes: usize) -> OutputCharge {
        let now = Instant::now();
        let mut ledger = self.0.ledger.lock();
        let reply = &mut ledger.replies[self.0.key];
        let bytes = if reply.reset.0.is_cancelled() { 0 } else { bytes as u64 };

        if reply.bytes == 0 {
            reply.waiting_since = now;
        }
        reply.bytes += bytes;
        ledger.total_bytes += bytes;
        if ledger.total_bytes > ledger.limit_bytes {
            ledger.reset_replies_over_limit(now);
        }
        OutputCharge { account: self.clone(), bytes }
    }

    /// Wraps the body of the reply, so that each of its frames is charged until the transport asks for the next.
    pub fn meter_body(self, body: Body) -> Body {
        Body::new(MeteredBody { body, account: self, unsent: Bytes::new(), charge: None })
    }
}

/// Bytes that count towards the budget for as long as this value lives.
pub struct OutputCharge {
    account: OutputAccount,
    bytes: u64,
}

impl Drop for OutputCharge {
    fn drop(&mut self) {
        let mut ledger = self.account.0.ledger.lock();
        let reply = &mut ledger.replies[self.account.0.key];
        let released = self.bytes.min(reply.bytes);
        reply.bytes -= released;
        reply.waiting_since = Instant::now();
        ledger.total_bytes -= released;
    }
}

/// A response body that charges each frame to an account, and splits frames larger than `MAX_FRAME_BYTES`.
struct MeteredBody {
    body: Body,
    account: OutputAccount,
    /// The rest of a frame that was too large to hand over at once.
    unsent: Bytes,
    /// The charge for the frame that is being sent.
    charge: Option<OutputCharge>,
}

impl HttpBody for MeteredBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if self.unsent.is_empty() {
            // An empty `Bytes` still keeps the frame that it was cut from in memory.
            self.unsent = Bytes::new();
            self.charge = None;
            let data = match ready!(Pin::new(&mut self.body).poll_frame(context)) {
                Some(Ok(frame)) if frame.is_data() => frame.into_data().unwrap_or_default(),
                other => return Poll::Ready(other),
            };
            self.charge = Some(self.account.charge(data.len()));
            if data.len() <= MAX_FRAME_BYTES {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
            self.unsent = data;
        }

        let length = self.unsent.len().min(MAX_FRAME_BYTES);
        // The part is copied, because a slice would keep the whole frame in memory after its charge has ended.
        let part = Bytes::copy_from_slice(&self.unsent.split_to(length));
        Poll::Ready(Some(Ok(Frame::data(part))))
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.unsent.is_empty() { self.body.size_hint() } else { SizeHint::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn charge_new_reply(budget: &OutputBudget, user: &str, bytes: usize) -> (ReplyReset, OutputCharge) {
        let reset = ReplyReset::default();
        (reset.clone(), budget.open_account(user, reset).charge(bytes))
    }

    #[test]
    fn the_oldest_replies_of_the_user_who_holds_most_are_reset() {
        let budget = OutputBudget::new(800);
        let replies = ["ben", "ana", "ana", "ana", "ben"].map(|user| charge_new_reply(&budget, user, 170));
        assert_eq!(replies.each_ref().map(|(reset, _)| reset.0.is_cancelled()), [false, true, false, false, false]);
        assert_eq!(budget.buffered_bytes(), 680);
        drop(replies);
        assert_eq!(budget.buffered_bytes(), 0);
    }

    #[test]
    fn a_stalled_reply_is_reset_before_a_larger_one_that_is_being_read() {
        let budget = OutputBudget::new(800);
        let (stalled, _charge) = charge_new_reply(&budget, "ben", 200);
        budget.0.lock().replies[0].waiting_since -= STALLED_AFTER;
        let (reading, _charge) = charge_new_reply(&budget, "ana", 650);
        assert_eq!([stalled.0.is_cancelled(), reading.0.is_cancelled()], [true, false]);
    }
}
