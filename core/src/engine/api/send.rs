//! Posting sends, and the queue that all outgoing operations share.

use super::engine::Engine;
use crate::device::{Device, DeviceList, MAX_INJECT};
use crate::diagnosis::Event;
use crate::engine::buffers::{Buffers, Lent};
use crate::engine::completions::leaves_entry;
use crate::engine::credit::{RECORD, Verdict};
use crate::engine::entry::{Entry, NAMELESS};
use crate::engine::outgoing::{Outgoing, Work};
use crate::engine::post::{Flags, Inject, OpId, OpKind, Post, Status};
use crate::memory::{HAS_ROOM_FOR_CODE, Span};
use crate::{Envelope, ErrorKind, Peer, Result, error};

/// Sends that cannot end within their call.
const SLOW: Flags = Flags::SYNC
    .union(Flags::DELIVERED)
    .union(Flags::FENCE)
    .union(Flags::HELD);
/// A caller whose operations are taken at once may never wait, so one in this many of those that
/// have to queue makes progress.
const POSTS_PER_PROGRESS: u8 = 16;

impl<F: Device> Engine<F> {
    /// Sends up to [`MAX_INJECT`] bytes now or not at all, with no completion.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn inject(&mut self, peer: Peer, envelope: Envelope, payload: &[u8]) -> Result<Inject> {
        if self.send_express(peer, envelope, payload) {
            return Ok(Inject::Sent);
        }
        self.inject_slowly(peer, envelope, payload)
    }

    /// Sends a message.
    ///
    /// # Safety
    /// The buffers stay readable and unchanged until the operation ends; with [`Flags::COPY`],
    /// until this returns.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn send(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        buffers: Buffers,
        post: Post,
    ) -> Result<Option<OpId>> {
        // SAFETY: the caller's promise. A copy takes their place before this returns.
        let bytes = unsafe { Lent::new(buffers) };
        if let Some(span) = bytes.as_span().map(|it| it.span())
            // SAFETY: the caller's promise.
            && self.send_express_with(peer, envelope, unsafe { span.bytes() }, post)
        {
            return Ok(None);
        }
        self.send_slowly(peer, envelope, bytes, post)
    }

    /// Whether `peer` is sure to have room for `count` more eager messages, of `bytes` in all.
    #[doc(hidden)]
    pub fn has_credit_for(&self, peer: Peer, count: u32, bytes: usize) -> bool {
        let most = u64::from(count) * RECORD + 2 * bytes as u64;
        (self.state.peers.get(peer)).is_some_and(|to| to.tx.has_credit_for(most))
    }

    /// Sends what [`Flags::MORE`] has held back.
    pub fn end_batch(&mut self) {
        self.state.serve(&mut self.devices);
    }

    /// Sends up to 32 bytes on the primary device if nothing stands in the way, with no completion.
    /// It calls nothing, so a caller can make it a leaf and leave all else to [`send`](Self::send).
    #[doc(hidden)]
    #[inline(always)]
    pub fn send_express(&mut self, peer: Peer, envelope: Envelope, payload: &[u8]) -> bool {
        match (self.state.peers.get_mut(peer), &mut self.devices.primary) {
            (Some(to), Some(primary)) if HAS_ROOM_FOR_CODE => {
                to.tx.send_express(primary, envelope, payload)
            }
            _ => false,
        }
    }

    /// Like [`send_express`](Self::send_express), and reports the send as `post` says, if that
    /// names no counter.
    #[doc(hidden)]
    #[inline(always)]
    pub fn send_express_with(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        payload: &[u8],
        post: Post,
    ) -> bool {
        let (state, is_plain) = (
            &mut self.state,
            post.counter.is_none() && !post.flags.intersects(SLOW),
        );
        if !is_plain || !leaves_entry(post) {
            return is_plain && self.send_express(peer, envelope, payload);
        }
        let row = state
            .tables
            .completions
            .row(post.queue)
            .filter(|it| it.has_room());
        let (Some(row), Some(to), Some(primary)) =
            (row, state.peers.get_mut(peer), &mut self.devices.primary)
        else {
            return false;
        };
        let is_sent = HAS_ROOM_FOR_CODE && to.tx.send_express(primary, envelope, payload);
        if is_sent {
            let status = Status::new(peer, envelope, payload.len() as u64);
            row.promise();
            row.push(
                NAMELESS,
                Entry::new(OpKind::Send, post, status, Span::of(payload).take(0)),
            );
        }
        is_sent
    }

    /// Sends within this call on any open link, with no completion, or returns false.
    #[inline(always)]
    pub(crate) fn send_inline(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        payload: &[u8],
        flags: Flags,
    ) -> bool {
        !self.state.local.is_traced()
            && self.send_with_credit(peer, envelope, payload, Some(flags)) == Some(true)
    }

    /// Whether it could send within this call, or `None` before the peer's first credit.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn send_with_credit(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        payload: &[u8],
        flags: Option<Flags>,
    ) -> Option<bool> {
        let tx = &mut self.state.peers.get_mut(peer)?.tx;
        tx.has_credit_come().then_some(())?;
        if !tx.is_clear_for(payload.len(), flags) {
            return Some(false);
        }
        let place = tx.route().path.device;
        self.state.poller.set_polled(place, true);
        Some(tx.send_inline(self.devices.at(place), envelope, payload))
    }

    /// Sends within this call, if it can. `flags` are those of a send; an inject has none, and no
    /// limit but the device's.
    fn send_now(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        payload: &[u8],
        flags: Option<Flags>,
    ) -> bool {
        (self.state.tables.completions).trace(|| Event::Trying(envelope.key.class()));
        if let Some(is_sent) = self.send_with_credit(peer, envelope, payload, flags) {
            return is_sent;
        }
        let tuning = &self.state.local.tuning;
        let limit = (tuning.inline_limit).min(tuning.eager_limit.unwrap_or(usize::MAX));
        HAS_ROOM_FOR_CODE
            && (flags.is_none() || payload.len() <= limit)
            && (self.state).send_first(peer, envelope, payload, &mut self.devices)
    }

    #[inline(never)]
    fn inject_slowly(&mut self, peer: Peer, envelope: Envelope, payload: &[u8]) -> Result<Inject> {
        let len = payload.len();
        if len > MAX_INJECT {
            return Err(error!(
                Invalid,
                "an inject has at most {MAX_INJECT} bytes, not {len}"
            ));
        }
        if self.send_now(peer, envelope, payload, None) {
            self.state.tables.completions.trace(|| {
                let status = Status::new(peer, envelope, len as u64);
                let entry = Entry::new(OpKind::Send, Post::default(), status, Span::EMPTY);
                Event::Ended(None, entry.completion())
            });
            return Ok(Inject::Sent);
        }
        self.state.need_link(peer)?;
        let tx = &mut self.state.peers.connection(peer)?.tx;
        let is_denied =
            tx.is_clear_for(len, None) && tx.judge(envelope, len) == Verdict::EnvelopeOnly;
        if tx.is_due() {
            self.state.peers.schedule(peer);
        }
        self.serve_fresh_work();
        Ok(if is_denied {
            Inject::NoCredit
        } else {
            Inject::Busy
        })
    }

    #[inline(never)]
    fn send_slowly(
        &mut self,
        peer: Peer,
        envelope: Envelope,
        bytes: Lent,
        mut post: Post,
    ) -> Result<Option<OpId>> {
        if let (Some(span), Some(payload)) = (bytes.as_span(), bytes.as_slice())
            && !post.flags.intersects(SLOW)
            && self
                .state
                .peers
                .get(peer)
                .is_none_or(|to| payload.len() <= MAX_INJECT.max(to.tx.route().inline_limit))
        {
            // Sending can take news from a device, so the room has to be promised and not just made.
            let is_listed = leaves_entry(post);
            if is_listed {
                self.state.tables.prepare(&mut post)?;
                self.state.tables.completions.promise(post.queue);
            }
            let is_sent = self.send_now(peer, envelope, payload, Some(post.flags));
            let completions = &mut self.state.tables.completions;
            if is_listed {
                completions.withdraw(post.queue);
            }
            if is_sent {
                let status = Status::new(peer, envelope, payload.len() as u64);
                completions.finish_at_once(
                    post,
                    Entry::new(OpKind::Send, post, status, span.span().take(0)),
                );
                return Ok(None);
            }
        }
        self.post_outgoing(Outgoing::new(peer, Work::Send(envelope), bytes, post))
    }

    /// Records an outgoing operation and, unless it is held, starts it.
    pub(super) fn post_outgoing(&mut self, mut op: Outgoing) -> Result<Option<OpId>> {
        let (peer, flags) = (op.peer, op.post.flags);
        if flags.intersects(Flags::COPY | Flags::THROTTLE) {
            self.make_progress_if_behind(peer, matches!(op.work, Work::Send(_)));
        }
        let state = &mut self.state;
        state.tables.prepare(&mut op.post)?;
        state.need_link(peer)?;
        let (tx, tables) = (&mut state.peers.connection(peer)?.tx, &mut state.tables);
        let index = tables.backlog.insert(op, &mut tables.completions);
        if HAS_ROOM_FOR_CODE && index.as_ref().is_err_and(|it| it.kind() == ErrorKind::Busy) {
            let now = || state.local.platform.now();
            tables.backlog.note_refusal(tables.arrivals.stalled(), now);
        }
        let index = index?;
        let id = tables.backlog.records().id(index);
        let records = tables.backlog.records();
        (tables.completions).trace(|| {
            let op = &records[index];
            Event::Began(id, op.entry(None).completion(), op.key().class())
        });
        if flags.contains(Flags::HELD) {
            return Ok(Some(id));
        }
        // A system call for each post would not get a full link any further.
        let is_backed_up = !tx.is_flushed() && !tx.route().limits.shares_memory;
        let gathers = tx.is_flowing() && tx.gathers(flags);
        tx.enqueue(index, &mut tables.backlog);
        if gathers || (is_backed_up && state.peers.is_scheduled(peer)) {
            state.peers.schedule(peer);
        } else {
            state.serve_peer(peer, &mut self.devices);
        }
        Ok(Some(id))
    }

    /// The first send that has to queue looks too, since credit for it may be waiting to be read.
    fn make_progress_if_behind(&mut self, peer: Peer, is_send: bool) {
        let count = &mut self.state.local.queued_posts;
        let is_due = match self.state.peers.get(peer) {
            Some(to) if !to.tx.is_idle() => {
                *count = (*count + 1) % POSTS_PER_PROGRESS;
                *count == 0
            }
            Some(to) => is_send && to.tx.has_credit_come(),
            None => false,
        };
        if is_due {
            self.progress_apart();
        }
    }

    /// Progress, for callers that are not worth their own copy of it.
    #[inline(never)]
    pub(super) fn progress_apart(&mut self) -> bool {
        self.progress()
    }

    /// Fails a held operation whose trigger there was no memory for.
    pub(crate) fn fail_held(&mut self, op: OpId) {
        self.state.cancel(op, ErrorKind::OutOfMemory);
    }
}
