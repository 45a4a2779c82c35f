//! Posting puts, gets, atomics and flushes.

use super::engine::Engine;
use crate::atomic::{Datatype, Operation};
use crate::device::Device;
use crate::engine::buffers::{Buffers, Lent};
use crate::engine::completions::leaves_entry;
use crate::engine::outgoing::{Outgoing, Update, Work};
use crate::engine::post::{OpId, Post};
use crate::engine::target::MAX_ATOMIC;
use crate::engine::windows::PeerWindows;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{Peer, Remote, Result, error};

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
    #[cfg_attr(not(target_os = "none"), inline(always))]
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
        // SAFETY: the caller's promise.
        let bytes = unsafe { Lent::new(buffers) };
        if data.is_none()
            && self
                .shortcut(peer, post)
                .is_some_and(|it| it.put(at, &bytes, post.flags))
        {
            return self.end_unlisted(post);
        }
        self.post_one_sided(peer, Work::Put { at, data }, bytes, post)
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
        // SAFETY: the caller's promise.
        let into = unsafe { Lent::new(buffers) };
        if self
            .shortcut(peer, post)
            .is_some_and(|it| it.get(at, &into))
        {
            return self.end_unlisted(post);
        }
        self.post_one_sided(peer, Work::Get(at), into, post)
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
        let len = atomic.check()?;
        // SAFETY: the caller's promise.
        let lend = |buffers| unsafe { Lent::new(buffers) };
        let update = Update {
            at,
            datatype: atomic.datatype,
            operation: atomic.operation,
            compare: lend(atomic.compare),
            results: atomic.results.map(lend),
        };
        let operands = lend(atomic.operands);
        if let Some(windows) = self.shortcut(peer, post)
            && windows.update(&update, &operands, len).is_some()
        {
            return self.end_unlisted(post);
        }
        self.post_one_sided(peer, Work::Atomic(update), operands, post)
    }

    /// Ends when all earlier one-sided operations to the peer have taken effect.
    pub fn flush(&mut self, peer: Peer, post: Post) -> Result<Option<OpId>> {
        self.post_one_sided(peer, Work::Flush, Lent::nothing(), post)
    }

    /// The peer's mapped windows, if an access to one of them would need no record at all.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn shortcut(&self, peer: Peer, post: Post) -> Option<&PeerWindows> {
        let to = self.state.peers.get(peer)?;
        let is_usable = HAS_ROOM_FOR_CODE && !leaves_entry(post);
        (is_usable && to.tx.may_apply_in_place(post.flags)).then_some(&to.windows)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn end_unlisted(&self, post: Post) -> Result<Option<OpId>> {
        self.count(post.counter);
        Ok(None)
    }

    #[inline(never)]
    fn post_one_sided(
        &mut self,
        peer: Peer,
        work: Work,
        bytes: Lent,
        mut post: Post,
    ) -> Result<Option<OpId>> {
        let state = &mut self.state;
        if leaves_entry(post) {
            state.tables.prepare(&mut post)?;
        }
        let (is_flush, op) = (
            matches!(work, Work::Flush),
            Outgoing::new(peer, work, bytes, post),
        );
        if let Some(to) = state.peers.get(peer)
            && to.tx.may_apply_in_place(post.flags)
            && !(is_flush && to.tx.has_late_error())
            && to.windows.apply(&op)
        {
            state
                .tables
                .completions
                .finish_at_once(post, op.entry(None));
            return Ok(None);
        }
        self.post_outgoing(op)
    }
}
