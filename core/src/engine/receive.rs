//! Posting receives, and finding the one that a message belongs to.

use super::credit::cost;
use super::inbound::first_message;
use super::op::{Detail, Op, Stage};
use super::{Buffers, Engine, Flags, OpId, OpKind, Post, State, Status};
use crate::device::Device;
use crate::envelope::Key;
use crate::matching::{Pattern, Posted};
use crate::memory::Span;
use crate::{Envelope, ErrorKind, Filter, Peer, Result};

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
        let (state, source) = (&mut self.state, source.unwrap_or(Peer::ANY));
        let reachable = source == Peer::ANY || state.peers.get(source).is_some();
        if let Some(span) = buffers.contiguous()
            && state.unexpected.is_empty()
            && reachable
            && !state.closing
            && !post.flags.contains(Flags::HELD)
        {
            let receive = || new_receive(OpKind::Receive, source, filter, span.into(), post);
            let index = state.ops.insert(receive)?;
            let id = state.ops.id(index);
            state.list_receive(index, Pattern::new(filter, source));
            return Ok(id);
        }
        self.post_receive(move || Op {
            detail: Detail::Wanted { mask: filter.mask },
            ..new_receive(OpKind::Receive, source, filter, buffers, post)
        })
    }

    /// Receives a short message that is next in line from `source`, straight from its device and
    /// with no record. This is how a receiver that has fallen behind catches up. `None` means only
    /// that it takes a [`recv`](Self::recv).
    ///
    /// # Safety
    /// `buffer` is writable.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn recv_at_once(
        &mut self,
        source: Peer,
        filter: Filter,
        buffer: Span,
    ) -> Option<Status> {
        let state = &mut self.state;
        let first_in_line =
            queue_for(&mut state.posted, filter.key).is_empty() && state.unexpected.is_empty();
        let from = state
            .peers
            .get_mut(source)
            .filter(|from| first_in_line && from.can_read_ahead() && !state.closing)?;
        let (pattern, mut status) = (Pattern::new(filter, source), None);
        let device = self.devices.primary.as_mut()?;
        device.read_ahead(
            from.path.link,
            #[inline(always)]
            |bytes| match first_message(bytes) {
                Some((envelope, payload, rest))
                    if pattern.matches(envelope.key, source)
                        && payload.len() <= buffer.len
                        && from.loan.spend(cost(payload.len())) =>
                {
                    // SAFETY: the caller's promise.
                    let len = unsafe { buffer.store(payload) };
                    status = Some(Status::new(source, envelope, len as u64));
                    bytes.len() - rest.len()
                }
                _ => 0,
            },
        );
        let status = status?;
        // As `free_credit`, without its second look-up of the peer.
        if from.loan.free(cost(status.len as usize)) {
            state.repay(source);
        }
        self.serve_fresh_work();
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
        let source = source.unwrap_or(Peer::ANY);
        let detail = Detail::Multi {
            mask: filter.mask,
            min_free: min_free.max(1),
            arriving: 0,
        };
        self.post_receive(|| Op {
            detail,
            ..new_receive(OpKind::MultiReceive, source, filter, buffer.into(), post)
        })
    }

    #[inline(never)]
    fn post_receive(&mut self, make: impl FnOnce() -> Op) -> Result<OpId> {
        let state = &mut self.state;
        let index = state.ops.insert(make)?;
        let id = state.ops.id(index);
        let op = &state.ops[index];
        let held = op.post.flags.contains(Flags::HELD);
        if let Err(error) = state.check_source(op.peer) {
            state.ops.slab.delete(index);
            return Err(error);
        }
        if !held {
            state.start_receive(index);
            self.serve_fresh_work();
        }
        Ok(id)
    }

    #[inline(always)]
    pub(super) fn serve_fresh_work(&mut self) {
        if self.state.peers.has_fresh_work() {
            self.state.serve(&mut self.devices);
        }
    }
}

#[inline(always)]
fn new_receive(kind: OpKind, source: Peer, filter: Filter, buffers: Buffers, post: Post) -> Op {
    Op::new(
        kind,
        source,
        Envelope {
            key: filter.key,
            data: None,
        },
        buffers,
        post,
    )
}

#[inline(always)]
fn queue_for(posted: &mut [Posted; 2], key: Key) -> &mut Posted {
    &mut posted[usize::from(!key.is_tagged())]
}

impl State {
    pub(super) fn check_source(&self, source: Peer) -> Result<()> {
        self.check_open()?;
        if source != Peer::ANY {
            self.peers.address(source)?;
        }
        Ok(())
    }

    /// Gives a receive the messages that wait for it, and lists it if it wants more.
    pub(super) fn start_receive(&mut self, index: u32) {
        let op = &self.ops[index];
        let (Detail::Wanted { mask } | Detail::Multi { mask, .. }) = op.detail else {
            return;
        };
        let source = op.peer;
        let pattern = Pattern::new(
            Filter {
                key: op.envelope.key,
                mask,
            },
            source,
        );
        while let Some(entry) = self.unexpected.find(&pattern) {
            let Some((taker, used_up)) = self.taker(index, self.unexpected.get(entry).status.len)
            else {
                return self.ops.fail(index, ErrorKind::Exhausted);
            };
            if let Some(arrival) = self.unexpected.remove(entry) {
                self.consume(arrival, taker);
            }
            if used_up {
                return;
            }
        }
        // Connecting now is what brings news of the source's death, even before first contact.
        match (source != Peer::ANY).then(|| self.need_connection(source)) {
            Some(Err(error)) if !self.is_quiet(error.kind()) => self.ops.fail(index, error.kind()),
            _ => self.list_receive(index, pattern),
        }
    }

    #[inline(always)]
    fn list_receive(&mut self, index: u32, pattern: Pattern) {
        let op = &mut self.ops[index];
        match queue_for(&mut self.posted, op.envelope.key).push(pattern, index) {
            Ok(entry) => (op.stage, op.entry) = (Stage::Posted, entry),
            Err(_) => self.ops.fail(index, ErrorKind::OutOfMemory),
        }
    }

    pub(super) fn unlist_receive(&mut self, index: u32) {
        let op = &self.ops[index];
        queue_for(&mut self.posted, op.envelope.key).remove(op.entry);
    }

    /// Finds the receive for a message that has begun to arrive, and gives it the envelope.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) fn match_posted(
        &mut self,
        source: Peer,
        envelope: Envelope,
        len: u64,
    ) -> Option<u32> {
        let posted = queue_for(&mut self.posted, envelope.key);
        let (entry, mut index) = posted.find(envelope.key, source)?;
        if self.ops[index].kind == OpKind::Receive {
            posted.remove(entry);
        } else {
            index = self.match_part(index, source, envelope, len)?;
        }
        self.ops[index].assign(source, envelope, len);
        Some(index)
    }

    #[cold]
    fn match_part(
        &mut self,
        buffer: u32,
        source: Peer,
        envelope: Envelope,
        len: u64,
    ) -> Option<u32> {
        let taker = self.taker(buffer, len);
        if taker.is_none_or(|(_, used_up)| used_up) {
            self.unlist_receive(buffer);
        }
        if taker.is_none() {
            self.ops.fail(buffer, ErrorKind::Exhausted);
            return self.match_posted(source, envelope, len);
        }
        taker.map(|(part, _)| part)
    }

    /// The operation that takes a message for the receive `index`, and whether that receive is now
    /// used up. A multi-receive makes a part for each message, if there is room for the record.
    fn taker(&mut self, index: u32, len: u64) -> Option<(u32, bool)> {
        let op = &self.ops[index];
        if op.kind == OpKind::Receive {
            return Some((index, true));
        }
        let free = op.buffers.contiguous()?.skip(op.moved);
        let place = free.take(len.try_into().unwrap_or(usize::MAX));
        let part = Op::new(OpKind::Receive, op.peer, op.envelope, place.into(), op.post);
        let part = self
            .ops
            .insert(|| Op {
                detail: Detail::Part { parent: index },
                ..part
            })
            .ok()?;
        let op = &mut self.ops[index];
        let Detail::Multi {
            min_free, arriving, ..
        } = &mut op.detail
        else {
            return None;
        };
        let used_up = free.len - place.len < *min_free;
        *arriving += 1;
        op.moved += place.len;
        if used_up {
            op.stage = Stage::Retired;
        }
        Some((part, used_up))
    }
}
