//! Puts, gets, atomics and flushes, on the side that starts them.
//!
//! They take effect at the target in the order posted. Most do so by being applied as they arrive.
//! A long get or a direct put takes effect later, so what could conflict with it waits here.
//! Only long gets overlap each other.

use super::connection::Connection;
use super::op::{Detail, Op, Stage};
use super::ops::is_listed;
use super::{Buffers, Engine, Flags, OpId, OpKind, Post, State};
use crate::atomic::{Datatype, Operation};
use crate::device::{Device, Direction};
use crate::memory::Span;
use crate::wire::{self, ANONYMOUS, Access, Get, Put, PutOffer};
use crate::{Envelope, Peer, Remote, Result, error};

/// The most bytes that one atomic operation updates.
pub const MAX_ATOMIC: usize = 4096;
/// The longest get that the target reads as soon as it arrives.
pub(super) const PROMPT_GET: usize = 4096;

/// An atomic operation on an array. Each element is updated atomically; the array is not.
pub struct Atomic {
    /// The type of the elements.
    pub datatype: Datatype,
    /// What to do to each.
    pub operation: Operation,
    /// An operand for each element; empty for [`Operation::Read`].
    pub operands: Buffers,
    /// For the operations that compare, a value for each element; else empty.
    pub compare: Buffers,
    /// Where the old values go, if they are wanted. It may overlap the others.
    pub results: Option<Buffers>,
}

impl Atomic {
    /// How many bytes of the region it touches.
    #[inline(always)]
    fn check(&self) -> Result<usize> {
        let Self {
            datatype,
            operation,
            ..
        } = *self;
        let len = self.results.as_ref().unwrap_or(&self.operands).len();
        let share = |taken| if taken { len } else { 0 };
        if !operation.supports(datatype) {
            Err(error!(
                Unsupported,
                "{operation:?} is not defined for {datatype:?}"
            ))
        } else if len > MAX_ATOMIC || !len.is_multiple_of(datatype.size()) {
            Err(error!(
                Invalid,
                "an atomic takes whole elements, and at most {MAX_ATOMIC} bytes, not {len}"
            ))
        } else if self.operands.len() != share(operation.takes_operand())
            || self.compare.len() != share(operation.takes_compare())
        {
            Err(error!(
                Invalid,
                "the operands, comparands and results do not fit {operation:?} or each other"
            ))
        } else {
            Ok(len)
        }
    }
}

impl<F: Device> Engine<F> {
    /// Writes to a peer's region. With `data`, the peer also gets a completion.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn put(
        &mut self,
        peer: Peer,
        at: Remote,
        buffers: Buffers,
        data: Option<u64>,
        post: Post,
    ) -> Result<Option<OpId>> {
        if data.is_none()
            && let Some(to) = self.state.shortcut(peer, post)
            // SAFETY: the caller's promise.
            && unsafe { to.put_in_place(at, &buffers, post.flags) }
        {
            return self.state.end_unlisted(post);
        }
        let envelope = Envelope {
            data,
            ..Envelope::untagged()
        };
        let op = Op {
            detail: Detail::Remote(at),
            ..Op::new(OpKind::Put, peer, envelope, buffers, post)
        };
        // SAFETY: the caller's promise.
        unsafe { self.post_one_sided(op) }
    }

    /// Reads from a peer's region.
    ///
    /// # Safety
    /// As for [`recv`](Self::recv).
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn get(
        &mut self,
        peer: Peer,
        at: Remote,
        buffers: Buffers,
        post: Post,
    ) -> Result<Option<OpId>> {
        if let Some(to) = self.state.shortcut(peer, post)
            // SAFETY: the caller's promise.
            && unsafe { to.get_in_place(at, &buffers) }
        {
            return self.state.end_unlisted(post);
        }
        let op = Op {
            detail: Detail::Remote(at),
            ..Op::new(OpKind::Get, peer, Envelope::untagged(), buffers, post)
        };
        // SAFETY: the caller's promise.
        unsafe { self.post_one_sided(op) }
    }

    /// Updates a peer's region, exactly once.
    ///
    /// # Safety
    /// As for [`send`](Self::send) for the operands and comparands, and as for
    /// [`recv`](Self::recv) for the results.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn atomic(
        &mut self,
        peer: Peer,
        at: Remote,
        atomic: Atomic,
        post: Post,
    ) -> Result<Option<OpId>> {
        let len = atomic.check()? as u64;
        let update = (atomic.datatype, atomic.operation);
        let buffers = (&atomic.operands, &atomic.compare, atomic.results.as_ref());
        if let Some(to) = self.state.shortcut(peer, post)
            // SAFETY: the caller's promise.
            && unsafe { to.update_in_place(at, len, update, buffers) }.is_some()
        {
            return self.state.end_unlisted(post);
        }
        let Atomic {
            datatype,
            operation,
            operands,
            compare,
            results,
        } = atomic;
        let detail = Detail::Atomic {
            at,
            datatype,
            operation,
            compare,
            results,
        };
        let op = Op {
            detail,
            len,
            ..Op::new(OpKind::Atomic, peer, Envelope::untagged(), operands, post)
        };
        // SAFETY: the caller's promise.
        unsafe { self.post_one_sided(op) }
    }

    /// Ends when all earlier one-sided operations to the peer have taken effect.
    pub fn flush(&mut self, peer: Peer, post: Post) -> Result<Option<OpId>> {
        let op = Op::new(
            OpKind::Flush,
            peer,
            Envelope::untagged(),
            Span::EMPTY.into(),
            post,
        );
        // SAFETY: there is no buffer.
        unsafe { self.post_one_sided(op) }
    }

    #[inline(never)]
    unsafe fn post_one_sided(&mut self, op: Op) -> Result<Option<OpId>> {
        let state = &mut self.state;
        if is_listed(op.post) {
            state.ops.reserve()?;
        }
        if let Some(connection) = state.free_to_start(op.peer, op.post)
            // SAFETY: the caller's promise.
            && unsafe { connection.apply_in_place(&op) }
        {
            state.ops.complete_at_once(op.post, || op);
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        unsafe { state.post_outgoing(op, &mut self.devices) }.map(Some)
    }
}

impl State {
    /// The connection to `peer`, if such an operation need wait for nothing there.
    #[inline(always)]
    fn free_to_start(&self, peer: Peer, post: Post) -> Option<&Connection> {
        let waits = post.flags.intersects(Flags::HELD | Flags::FENCE);
        (self.peers.get(peer)).filter(|to| !waits && to.flowing && to.waiting.is_empty())
    }

    /// That connection, if an access to a mapped window there needs no record at all.
    #[inline(always)]
    fn shortcut(&self, peer: Peer, post: Post) -> Option<&Connection> {
        (self.free_to_start(peer, post)).filter(|to| !is_listed(post) && to.is_settled())
    }

    #[inline(always)]
    fn end_unlisted(&self, post: Post) -> Result<Option<OpId>> {
        self.ops.count(post, None);
        Ok(None)
    }

    /// Starts the operation at the head of the queue, unless it must wait for earlier ones.
    pub(super) fn admit_one_sided(
        &mut self,
        peer: Peer,
        index: u32,
        device: &mut dyn Device,
    ) -> bool {
        let (op, connection) = (&self.ops[index], &mut self.peers[peer]);
        let counts = &connection.in_flight;
        let conflicts = match op.kind {
            OpKind::Flush => counts.one_sided,
            OpKind::Get if op.buffers.len() > PROMPT_GET => counts.slow_puts,
            _ => counts.slow_puts + counts.slow_gets,
        };
        if conflicts > 0 {
            return false;
        }
        // SAFETY: the promise made when the operation was posted.
        let applied = unsafe { connection.apply_in_place(op) };
        let kind = op.kind;
        connection.waiting.unlink(&mut self.ops.slab, index);
        connection.in_flight.one_sided += 1;
        match kind {
            _ if applied => self.end_in_flight(index, None),
            OpKind::Put => self.send_put(peer, index, device),
            OpKind::Get => self.send_get(peer, index, device),
            OpKind::Atomic => self.send_atomic(peer, index),
            _ => {
                let error = connection.late_error.take();
                self.end_in_flight(index, error);
            }
        }
        true
    }

    fn access(&self, index: u32) -> Access {
        let op = &self.ops[index];
        let at = op.remote();
        let local = op.kind == OpKind::Put && op.post.flags.contains(Flags::LOCAL);
        Access {
            ticket: if local {
                ANONYMOUS
            } else {
                self.ops.id(index).0
            }
            .into(),
            key: at.key.into(),
            address: at.address.into(),
            len: op.len.into(),
            context: at.context.into(),
        }
    }

    fn send_put(&mut self, peer: Peer, index: u32, device: &mut dyn Device) {
        let (access, data) = (self.access(index), self.ops[index].envelope.data);
        let put = Put {
            access,
            has_data: data.is_some().into(),
            data: data.unwrap_or(0).into(),
        };
        let exposure =
            (access.ticket != ANONYMOUS).then(|| self.expose(peer, index, Direction::Read, device));
        let (op, connection) = (&mut self.ops[index], &mut self.peers[peer]);
        if let Some(exposure) = exposure.flatten() {
            (op.stage, op.slow) = (Stage::Awaiting, true);
            connection.in_flight.slow_puts += 1;
            return connection.outbox.frame(PutOffer { put, exposure });
        }
        connection.outbox.frame(put);
        self.queue_payload(peer, index, self.ops[index].buffers.len());
        self.leave(peer, index);
    }

    fn send_get(&mut self, peer: Peer, index: u32, device: &mut dyn Device) {
        let (access, exposure) = (
            self.access(index),
            self.expose(peer, index, Direction::Write, device),
        );
        let (op, connection) = (&mut self.ops[index], &mut self.peers[peer]);
        (op.stage, op.wanted) = (Stage::Awaiting, op.buffers.len());
        op.slow = exposure.is_some() || op.wanted > PROMPT_GET;
        connection.in_flight.slow_gets += u32::from(op.slow);
        connection.outbox.frame(Get {
            access,
            exposure: exposure.unwrap_or_default(),
        });
    }

    fn send_atomic(&mut self, peer: Peer, index: u32) {
        let access = self.access(index);
        let (op, outbox) = (&mut self.ops[index], &mut self.peers[peer].outbox);
        let Detail::Atomic {
            datatype,
            operation,
            compare,
            results,
            ..
        } = &mut op.detail
        else {
            return;
        };
        outbox.frame(wire::Atomic {
            access,
            datatype: *datatype as u8,
            operation: *operation as u8,
            fetches: results.is_some().into(),
            payload: ((op.buffers.len() + compare.len()) as u16).into(),
        });
        for piece in op
            .buffers
            .pieces(0, usize::MAX)
            .chain(compare.pieces(0, usize::MAX))
        {
            // SAFETY: the promise made when the operation was posted.
            outbox.copy(unsafe { piece.bytes() });
        }
        let results = results.take().unwrap_or(Span::EMPTY.into());
        self.drop_copy(index);
        let op = &mut self.ops[index];
        (op.stage, op.wanted, op.buffers) = (Stage::Awaiting, results.len(), results);
    }
}
