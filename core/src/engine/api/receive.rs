//! Posting receives.

use super::engine::Engine;
use crate::device::Device;
use crate::diagnosis::Event;
use crate::engine::buffers::{Buffers, Lent, LentSpan};
use crate::engine::credit::cost;
use crate::engine::entry::Entry;
use crate::engine::post::{Flags, OpId, OpKind, Post, Queue, Status};
use crate::engine::receives::Receive;
use crate::matching::Pattern;
use crate::memory::{HAS_ROOM_FOR_CODE, Span};
use crate::wire::first_message;
use crate::{Filter, Peer, Result};

impl<F: Device> Engine<F> {
    /// Receives the oldest message that `filter` takes, from `source` or from anyone. If `source`
    /// is lost and has left no such message, the receive fails.
    ///
    /// # Safety
    /// The buffers stay writable, and otherwise unused, until the operation ends.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn recv(
        &mut self,
        source: Option<Peer>,
        filter: Filter,
        buffers: Buffers,
        post: Post,
    ) -> Result<OpId> {
        // SAFETY: the caller's promise.
        let (buffers, source) = (unsafe { Lent::new(buffers) }, source.unwrap_or(Peer::ANY));
        if let Some(buffer) = buffers.as_span()
            && self.state.tables.arrivals.is_empty()
            && let Some(id) = self.try_post(source, filter, buffer, post)
        {
            return Ok(id);
        }
        self.recv_slowly(source, filter, buffers, post)
    }

    /// Posts a receive to [`Queue::FIRST`] if no message waits and nothing has to grow. It calls
    /// nothing, so a caller can make it a leaf and leave all else to [`recv`](Self::recv).
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn recv_express(
        &mut self,
        source: Option<Peer>,
        filter: Filter,
        buffer: Span,
        post: Post,
    ) -> Option<OpId> {
        // SAFETY: the caller's promise.
        let (buffer, source) = (
            unsafe { LentSpan::new(buffer) },
            source.unwrap_or(Peer::ANY),
        );
        (post.queue == Queue::FIRST && self.state.tables.arrivals.is_empty()).then_some(())?;
        self.try_post(source, filter, buffer, post)
    }

    /// For a receive that no waiting message matches.
    #[inline(always)]
    fn try_post(
        &mut self,
        source: Peer,
        filter: Filter,
        buffer: LentSpan,
        post: Post,
    ) -> Option<OpId> {
        let (state, wish) = (&mut self.state, (source, filter));
        if state.local.is_careful() || post.flags.contains(Flags::HELD) || !HAS_ROOM_FOR_CODE {
            return None;
        }
        // With a call in each arm, neither tests again which it is.
        let (receives, completions) = (&mut state.tables.receives, &mut state.tables.completions);
        match state.peers.get_mut(source).map(|from| from.rx.posted()) {
            Some(directed) => receives.try_post(Some(directed), wish, buffer, post, completions),
            None if source == Peer::ANY => receives.try_post(None, wish, buffer, post, completions),
            None => None,
        }
    }

    #[inline(never)]
    fn recv_slowly(
        &mut self,
        source: Peer,
        filter: Filter,
        buffers: Lent,
        post: Post,
    ) -> Result<OpId> {
        if let Some(buffer) = buffers.as_span().filter(|_| HAS_ROOM_FOR_CODE) {
            let waiting = self
                .state
                .tables
                .arrivals
                .find(&Pattern::new(filter, source));
            let id = match waiting {
                Some(entry) => self.try_complete(entry, buffer, post),
                None => self.try_post(source, filter, buffer, post),
            };
            if let Some(id) = id {
                return Ok(id);
            }
        }
        self.post_receive(source, filter, post, |post| {
            Receive::new(source, filter.key, buffers, post)
        })
    }

    /// Ends a receive with the waiting message `entry` and no record, if that is whole here and fits.
    #[inline(always)]
    fn try_complete(&mut self, entry: u32, buffer: LentSpan, post: Post) -> Option<OpId> {
        let unusual = Flags::HELD | Flags::QUIET | Flags::RETURNABLE;
        let is_plain = post.counter.is_none() && !post.flags.intersects(unusual);
        let tables = &mut self.state.tables;
        if !is_plain
            || self.state.local.is_careful()
            || !tables.completions.row(post.queue)?.has_room()
        {
            return None;
        }
        let id = tables.receives.records_mut().spend_id()?;
        let status = self.take_waiting(entry, buffer)?;
        let row = self.state.tables.completions.row(post.queue)?;
        let stored = buffer.span().take(status.len as usize);
        row.promise();
        row.push(id, Entry::new(OpKind::Receive, post, status, stored));
        self.serve_fresh_work();
        Some(id)
    }

    /// Copies the waiting message `entry` out and drops it, if it is whole here and fits.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn take_waiting(&mut self, entry: u32, buffer: LentSpan) -> Option<Status> {
        self.state.local.may_skip_records().then_some(())?;
        let arrivals = &mut self.state.tables.arrivals;
        let arrival = arrivals.get(entry);
        let payload = arrival
            .payload()
            .filter(|it| it.len() <= buffer.span().len)?;
        let (status, epoch, cost) = (arrival.status(), arrival.epoch, cost(payload.len()));
        buffer.store(payload);
        arrivals.delete(entry);
        self.state.release_credit(status.source, epoch, cost);
        Some(status)
    }

    /// Receives a message with no record, if it is whole at hand and fits: one that waits, or one
    /// that is next in line from `source` in its device. This is how a receiver that has fallen
    /// behind catches up. `None` means only that it takes a [`recv`](Self::recv).
    ///
    /// # Safety
    /// `buffer` is writable.
    #[doc(hidden)]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn recv_at_once(
        &mut self,
        source: Peer,
        filter: Filter,
        buffer: Span,
    ) -> Option<Status> {
        // SAFETY: the caller's promise.
        let (buffer, pattern) = (
            unsafe { LentSpan::new(buffer) },
            Pattern::new(filter, source),
        );
        HAS_ROOM_FOR_CODE.then_some(())?;
        let status = match self.state.tables.arrivals.find(&pattern) {
            Some(entry) => self.take_waiting(entry, buffer)?,
            None => self.read_ahead(source, filter, buffer)?,
        };
        self.serve_fresh_work();
        Some(status)
    }

    /// [`recv_at_once`](Self::recv_at_once), for the oldest message of all: the first that waits
    /// here, or else the next in line from `source`.
    ///
    /// # Safety
    /// `buffer` is writable.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn recv_ahead(
        &mut self,
        source: Peer,
        filter: Filter,
        buffer: Span,
    ) -> Option<Status> {
        // SAFETY: the caller's promise.
        let (buffer, arrivals) = (
            unsafe { LentSpan::new(buffer) },
            &self.state.tables.arrivals,
        );
        let status = if arrivals.is_empty() {
            self.read_ahead(source, filter, buffer)?
        } else {
            self.take_waiting(arrivals.first_if(&Pattern::new(filter, source))?, buffer)?
        };
        self.serve_fresh_work();
        Some(status)
    }

    /// False if [`recv_at_once`](Self::recv_at_once) is sure to find nothing, or not worth a try:
    /// no message waits, and `source` is anyone or has a receive posted already.
    #[doc(hidden)]
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn could_recv_at_once(&mut self, source: Option<Peer>) -> bool {
        let from = source.and_then(|source| self.state.peers.get_mut(source));
        from.is_some_and(|from| from.rx.posted().is_empty())
            || !self.state.tables.arrivals.is_empty()
    }

    /// How many messages wait to be matched. Claimed ones do not count.
    #[doc(hidden)]
    #[inline(always)]
    pub fn waiting_count(&self) -> usize {
        self.state.tables.arrivals.len()
    }

    #[inline(always)]
    fn read_ahead(&mut self, source: Peer, filter: Filter, buffer: LentSpan) -> Option<Status> {
        let state = &mut self.state;
        let from = state.peers.get_mut(source)?;
        let (path, mut status) = (from.tx.route().path, None);
        if !from.rx.expects_frame()
            || path.device != state.poller.primary()
            || !state
                .tables
                .receives
                .wants_nothing(from.rx.posted(), filter.key)
            || !state.local.may_skip_records()
        {
            return None;
        }
        self.devices.primary.as_mut()?.read_ahead(
            path.link,
            #[inline(always)]
            |bytes| match first_message(bytes) {
                Some((envelope, payload, rest))
                    if (envelope.key.0 ^ filter.key.0) & filter.mask == 0
                        && payload.len() <= buffer.span().len =>
                {
                    status = Some(Status::new(source, envelope, payload.len() as u64));
                    buffer.store(payload);
                    bytes.len() - rest.len()
                }
                _ => 0,
            },
        );
        let status = status?;
        if from.rx.note_matched(status.len as usize) {
            state.repay(source);
        }
        Some(status)
    }

    /// Receives message after message into `buffer`, each with its own completion, until fewer
    /// than `min_free` bytes are left. The last completion says that the buffer is released.
    ///
    /// # Safety
    /// The buffer stays writable until it is released. Only completed messages are read meanwhile.
    pub unsafe fn recv_many(
        &mut self,
        source: Option<Peer>,
        filter: Filter,
        buffer: Span,
        min_free: usize,
        post: Post,
    ) -> Result<OpId> {
        // SAFETY: the caller's promise.
        let (buffer, source) = (
            unsafe { LentSpan::new(buffer) },
            source.unwrap_or(Peer::ANY),
        );
        self.post_receive(source, filter, post, |post| {
            Receive::plain(source, filter.key, buffer, post).multi(min_free.max(1))
        })
    }

    /// Drops every message that `filter` takes, until this is cancelled. Their senders see them as
    /// received.
    pub(crate) fn discard_all(&mut self, filter: Filter) -> Result<OpId> {
        let unheard = Post {
            queue: Queue::NONE,
            flags: Flags::QUIET,
            ..Post::default()
        };
        self.post_receive(Peer::ANY, filter, unheard, |post| {
            Receive::plain(Peer::ANY, filter.key, LentSpan::NOWHERE, post).multi(0)
        })
    }

    #[inline(never)]
    fn post_receive(
        &mut self,
        source: Peer,
        filter: Filter,
        mut post: Post,
        make: impl FnOnce(Post) -> Result<Receive>,
    ) -> Result<OpId> {
        let state = &mut self.state;
        state.local.check_open()?;
        if source != Peer::ANY {
            state.peers.address(source)?;
        }
        state.tables.prepare(&mut post)?;
        let is_held = post.flags.contains(Flags::HELD);
        let receive = if is_held {
            make(post)?.held(filter.mask)?
        } else {
            make(post)?
        };
        let records = state.tables.receives.records_mut();
        let index = records.insert(receive, &mut state.tables.completions)?;
        let id = records.id(index);
        (state.tables.completions)
            .trace(|| Event::Began(id, records[index].wish(), filter.key.class()));
        if !is_held {
            state.start_receive(index, filter);
            self.serve_fresh_work();
        }
        Ok(id)
    }
}
