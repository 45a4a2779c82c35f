//! A description of one operation, which can then be run in any manner.

use core::fmt;

use super::buffer::{Source, Target};
use super::probe::Claim;
use crate::atomic::{Datatype, Operation};
use crate::device::Device;
use crate::engine::{Atomic, Buffers, Engine, Flags, LONGEST_RESCUE, OpId, Post, Queue};
use crate::memory::Span;
use crate::{Counter, Envelope, Error, Filter, Peer, Remote, Result};

/// An operation with its buffer `B`, not yet started. Pass it to
/// [`Endpoint::run`](super::Endpoint::run) to block, [`Endpoint::start`](super::Endpoint::start)
/// or [`Scope::start`](super::Scope::start) not to, or
/// [`Endpoint::submit`](super::Endpoint::submit) to hear of it through a queue.
#[must_use = "an operation does nothing until it is started"]
pub struct Op<B> {
    pub(super) buffer: B,
    pub(super) plan: Plan<B>,
    pub(super) handles: Handles,
}

/// Gives a buffer's bytes, and what an atomic compares with.
pub(super) type Lend<B> = fn(&mut B) -> Result<(Buffers, Buffers)>;

/// What an [`Op`] does with its buffer, which must be in its final place before it is lent.
pub(super) struct Plan<B> {
    pub action: Action,
    pub lend: Lend<B>,
    pub flags: Flags,
    /// The engine works on memory of its own, so that the buffer is free at any time.
    pub is_staged: bool,
}

/// What some operations hold. Kept apart, as only a plan that needs no drop stays in registers.
#[derive(Default)]
pub(super) struct Handles {
    counter: Option<Counter>,
    trigger: Option<(Counter, u64)>,
    pub claim: Option<Claim>,
}

#[derive(Debug)]
pub(super) enum Action {
    Send(Peer, Envelope),
    Receive(Option<Peer>, Filter),
    Claimed,
    Put(Peer, Remote, Option<u64>),
    Get(Peer, Remote),
    Atomic {
        peer: Peer,
        at: Remote,
        datatype: Datatype,
        operation: Operation,
        fetches: bool,
    },
    Flush(Peer),
}

#[inline(always)]
fn nothing() -> Buffers {
    Span::EMPTY.into()
}

impl<B: Source> Op<B> {
    /// Sends a message.
    #[inline(always)]
    pub fn send(peer: Peer, envelope: impl Into<Envelope>, buffer: B) -> Self {
        Self::reading(Action::Send(peer, envelope.into()), buffer)
    }

    /// Writes to a peer's region. It ends when the bytes are there.
    #[inline(always)]
    pub fn put(peer: Peer, at: Remote, buffer: B) -> Self {
        Self::reading(Action::Put(peer, at, None), buffer)
    }

    /// A put that the peer hears of, through
    /// [`Endpoint::next_put`](super::Endpoint::next_put), once the bytes are there.
    pub fn put_with_data(peer: Peer, at: Remote, buffer: B, data: u64) -> Self {
        Self::reading(Action::Put(peer, at, Some(data)), buffer)
    }

    /// Updates elements of a peer's region with the operands in `buffer`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn atomic(
        peer: Peer,
        at: Remote,
        datatype: Datatype,
        operation: Operation,
        buffer: B,
    ) -> Self {
        Self::reading(
            Action::Atomic {
                peer,
                at,
                datatype,
                operation,
                fetches: false,
            },
            buffer,
        )
    }

    #[inline(always)]
    fn reading(action: Action, buffer: B) -> Self {
        Self::new(action, buffer, |buffer| Ok((buffer.readable()?, nothing())))
    }
}

impl<B: Target> Op<B> {
    /// Receives a message from `source`, or from anyone if that is `None`.
    #[inline(always)]
    pub fn recv(source: impl Into<Option<Peer>>, filter: impl Into<Filter>, buffer: B) -> Self {
        Self::writing(Action::Receive(source.into(), filter.into()), buffer).with(Flags::PERSIST)
    }

    /// Receives a claimed message.
    pub fn recv_claimed(claim: Claim, buffer: B) -> Self {
        let mut op = Self::writing(Action::Claimed, buffer);
        op.handles.claim = Some(claim);
        op
    }

    /// Reads from a peer's region.
    #[inline(always)]
    pub fn get(peer: Peer, at: Remote, buffer: B) -> Self {
        Self::writing(Action::Get(peer, at), buffer)
    }

    /// Like [`atomic`](Op::atomic), and replaces each operand in `buffer` by the old value.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn fetch(
        peer: Peer,
        at: Remote,
        datatype: Datatype,
        operation: Operation,
        buffer: B,
    ) -> Self {
        Self::writing(
            Action::Atomic {
                peer,
                at,
                datatype,
                operation,
                fetches: true,
            },
            buffer,
        )
    }

    #[inline(always)]
    fn writing(action: Action, buffer: B) -> Self {
        Self::new(action, buffer, |buffer| Ok((buffer.writable()?, nothing())))
    }
}

impl<B: Target, C: Source> Op<(B, C)> {
    /// Like [`fetch`](Op::fetch), for the operations that compare.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn compare(
        peer: Peer,
        at: Remote,
        datatype: Datatype,
        operation: Operation,
        buffer: B,
        compare: C,
    ) -> Self {
        let action = Action::Atomic {
            peer,
            at,
            datatype,
            operation,
            fetches: true,
        };
        Self::new(action, (buffer, compare), |(buffer, compare)| {
            Ok((buffer.writable()?, compare.readable()?))
        })
    }
}

impl Op<()> {
    /// Ends when all earlier one-sided operations to the peer have taken effect.
    #[inline(always)]
    pub fn flush(peer: Peer) -> Self {
        Self::new(Action::Flush(peer), (), |()| Ok((nothing(), nothing())))
    }
}

impl<B> Op<B> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn new(action: Action, buffer: B, lend: Lend<B>) -> Self {
        Self {
            buffer,
            plan: Plan {
                action,
                lend,
                flags: Flags::empty(),
                is_staged: false,
            },
            handles: Handles::default(),
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn with(mut self, flags: Flags) -> Self {
        self.plan.flags |= flags;
        self
    }

    /// Has a send end only once a receive has matched it.
    pub fn synchronous(self) -> Self {
        self.with(Flags::SYNC)
    }

    /// Has a send end only once the peer's endpoint has it, matched or not.
    pub fn delivered(self) -> Self {
        self.with(Flags::DELIVERED)
    }

    /// Has a put end as soon as its buffer is free. If it fails later, so does the next flush.
    pub fn local(self) -> Self {
        self.with(Flags::LOCAL)
    }

    /// Holds this operation, and all later ones to its peer, until the earlier ones have ended.
    pub fn fenced(self) -> Self {
        self.with(Flags::FENCE)
    }

    /// In a queue, leaves an entry only if it fails.
    pub fn quiet(self) -> Self {
        self.with(Flags::QUIET)
    }

    /// Counts its end, as a success or an error.
    pub fn counted(mut self, counter: &Counter) -> Self {
        self.handles.counter = Some(counter.clone());
        self
    }

    /// Holds it, with its buffer untouched, until the value of `counter` is at least `threshold`.
    pub fn after(mut self, counter: &Counter, threshold: u64) -> Self {
        self.handles.trigger = Some((counter.clone(), threshold));
        self
    }
}

impl<B> Plan<B> {
    /// Whether giving up on it should cancel it. What carries data to a peer goes on.
    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        matches!(self.action, Action::Receive(..))
    }

    /// What an operation that ended within its call reports.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn status(&self, len: usize) -> crate::Status {
        let (source, envelope) = match self.action {
            Action::Send(peer, envelope) => (peer, envelope),
            Action::Put(peer, ..)
            | Action::Get(peer, _)
            | Action::Atomic { peer, .. }
            | Action::Flush(peer) => (peer, Envelope::untagged()),
            Action::Receive(..) | Action::Claimed => (Peer::ANY, Envelope::untagged()),
        };
        crate::Status::new(source, envelope, len as u64)
    }

    /// # Safety
    /// `buffer` is neither used nor dropped until the operation has ended.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn post<F: Device>(
        self,
        handles: Handles,
        engine: &mut Engine<F>,
        buffer: &mut B,
        mut post: Post,
    ) -> Result<Started> {
        let (buffers, compare) = (self.lend)(buffer)?;
        let at_once = self.status(buffers.len());
        post.flags |= self.flags - Flags::QUIET;
        if let Some(counter) = &handles.counter {
            post.counter = Some(engine.attach(counter)?);
        }
        let mut trigger = None;
        if let Some((counter, threshold)) = &handles.trigger {
            if handles.claim.is_some() {
                return Err(crate::error!(
                    Invalid,
                    "a claimed message cannot wait for a trigger"
                ));
            }
            post.flags |= Flags::HELD;
            trigger = Some((engine.attach(counter)?, *threshold));
        }
        // SAFETY: the caller's promise; `lend` gives writable bytes wherever they are written.
        let pending = unsafe {
            match self.action {
                Action::Send(peer, envelope) => {
                    let buffers = if self.is_staged {
                        buffers.copy()?
                    } else {
                        buffers
                    };
                    let about = |error: Error| error.about(Some(peer), Some(envelope.key.tag()));
                    engine.send(peer, envelope, buffers, post).map_err(about)?
                }
                Action::Receive(source, filter) if post.flags.contains(Flags::RETURNABLE) => {
                    // A loan keeps track of one piece.
                    let place = buffers.contiguous().filter(|_| !self.is_staged);
                    if place.is_none() && buffers.len() as u64 > LONGEST_RESCUE {
                        post.flags |= Flags::UNSIZED;
                    }
                    let place = place.unwrap_or(Span::EMPTY).into();
                    Some(engine.recv(source, filter, place, post)?)
                }
                Action::Receive(source, filter) => {
                    if let Some(span) = buffers.contiguous()
                        && (post.queue, post.counter, trigger) == (Queue::KEEP, None, None)
                        && engine.could_recv_at_once(source)
                        && let Some(status) =
                            engine.recv_at_once(source.unwrap_or(Peer::ANY), filter, span)
                    {
                        return Ok(Started::Ended(status));
                    }
                    Some(engine.recv(source, filter, buffers, post)?)
                }
                Action::Claimed => (handles.claim)
                    .map(|claim| claim.receive(engine, buffers, post))
                    .transpose()?,
                Action::Put(peer, at, data) => engine.put(peer, at, buffers, data, post)?,
                Action::Get(peer, at) => engine.get(peer, at, buffers, post)?,
                Action::Flush(peer) => engine.flush(peer, post)?,
                Action::Atomic {
                    peer,
                    at,
                    datatype,
                    operation,
                    fetches,
                } => {
                    let results = if fetches {
                        Some(buffers.alias()?)
                    } else {
                        None
                    };
                    let operands = if operation.takes_operand() {
                        buffers
                    } else {
                        nothing()
                    };
                    engine.atomic(
                        peer,
                        at,
                        Atomic {
                            datatype,
                            operation,
                            operands,
                            compare,
                            results,
                        },
                        post,
                    )?
                }
            }
        };
        if let Some((op, (counter, threshold))) = pending.zip(trigger)
            && engine.start_when(op, counter, threshold).is_err()
        {
            engine.fail_held(op);
        }
        Ok(pending.map_or(Started::Ended(at_once), Started::Pending))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Started {
    Ended(crate::Status),
    Pending(OpId),
}

impl<B> fmt::Debug for Op<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Op")
            .field("action", &self.plan.action)
            .field("flags", &self.plan.flags)
            .finish_non_exhaustive()
    }
}
