//! The safe API. It is sound whatever is forgotten or unwinds: a nonblocking operation owns its
//! buffer, and a borrowed one is lent only inside a blocking call or a scope. Where a panic could
//! not take a borrowed buffer back, it aborts.
//!
//! Its calls are forced inline only in release builds. Each expands to a whole fast path, which
//! can more than double the time to compile a program that makes many.

mod buffer;
mod close;
mod contexts;
mod diagnosis;
mod exchange;
mod handlers;
mod lent;
mod multi;
mod notify;
mod one_sided;
mod op;
mod orphans;
mod peers;
mod probe;
mod queue;
mod registered;
mod request;
mod returnable;
mod scope;
mod timed;
mod trials;
mod whole;

use alloc::sync::Arc;
use core::fmt;
use core::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use buffer::{Borrowed, Element, Source, Target, Vectored};
pub use handlers::Reply;
pub use multi::MultiReceive;
pub use op::Op;
pub use probe::Claim;
pub use queue::{Entry, Queue};
pub use registered::Registered;
pub use request::{Failed, Request};
pub use returnable::Returnable;
pub use scope::{Scope, Scoped};
pub use whole::FromMessage;

use crate::device::{Device, Devices};
use crate::engine::{Completion, Engine, Flags, Idle, Inject, OpId, Post};
use crate::memory::{HAS_ROOM_FOR_CODE, Span};
use crate::slab::Slab;
use crate::{
    Config, Descriptor, Envelope, Error, ErrorKind, Filter, Instant, Peer, Platform, Result, Status,
};
use lent::{InUse, without_unwinding};
use op::{Handles, Plan, Started};

/// One party to a job. One thread owns it, and it takes no lock.
///
/// Operations move only while some call on the endpoint makes progress; every call that waits
/// does. Dropping it closes it gracefully.
pub struct Endpoint<F: Device> {
    // First, so that the devices let go of every buffer before the orphans are freed.
    engine: Engine<F>,
    orphans: orphans::Orphans,
    handlers: handlers::Handlers,
    /// The hash of each list of peers that groups were made of, in order, and how many were.
    group_lists: alloc::vec::Vec<(u64, u64)>,
    /// How many peers were removed, so that a group knows when to check its members.
    pub(crate) removals: u64,
    trials: trials::Trials,
    /// [`Flags::MORE`] inside a batch.
    batching: Flags,
    /// Counts blocking receives. Each time that it wraps, one makes progress in any case.
    receives: u8,
    /// The table of the last scope, kept for the next.
    scoped: Slab<OpId>,
    /// Where requests that tasks await are reported, once there has been one.
    ended: crate::engine::Queue,
}

impl<F: Device> Endpoint<F> {
    /// Opens an endpoint on these devices.
    pub fn new(config: &Config, platform: Arc<dyn Platform>, devices: Devices<F>) -> Result<Self> {
        Ok(Self {
            engine: Engine::new(config, platform, devices)?,
            orphans: orphans::Orphans::new()?,
            handlers: handlers::Handlers::default(),
            group_lists: alloc::vec::Vec::new(),
            removals: 0,
            trials: trials::Trials::default(),
            batching: Flags::empty(),
            receives: 0,
            scoped: Slab::default(),
            ended: crate::engine::Queue::NONE,
        })
    }

    /// Sends a message, and waits until `value` is free. The message then reaches its peer if that
    /// lives, however late, even if this endpoint is closed or dropped.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn send<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        value: &T,
    ) -> Result<()> {
        let (envelope, bytes) = (envelope.into(), value.as_bytes());
        if self.engine.send_express(peer, envelope, bytes) {
            return Ok(());
        }
        self.send_bytes(peer, envelope, bytes)
    }

    #[inline(never)]
    fn send_bytes(&mut self, peer: Peer, envelope: Envelope, bytes: &[u8]) -> Result<()> {
        if HAS_ROOM_FOR_CODE
            && self
                .engine
                .send_inline(peer, envelope, bytes, self.batching)
        {
            return Ok(());
        }
        self.run(Op::send(peer, envelope, bytes)).map(drop)
    }

    /// Waits for a message from `source`, or from anyone if that is `None`. A shorter one fills
    /// the start of `into`; a longer one fills it and is an [error](Error::sent_len).
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn recv<T: IntoBytes + FromBytes + ?Sized>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        into: &mut T,
    ) -> Result<Status> {
        let (source, filter, bytes) = (source.into(), filter.into(), into.as_mut_bytes());
        self.share_time();
        let (from, span) = (source.unwrap_or(Peer::ANY), Span::of_mut(bytes));
        // SAFETY: the bytes are borrowed for writing, and the engine keeps nothing of them.
        match unsafe { self.engine.recv_at_once(from, filter, span) } {
            Some(status) => Ok(status),
            None => self.await_message(source, filter, bytes),
        }
    }

    #[inline(never)]
    fn await_message(
        &mut self,
        source: Option<Peer>,
        filter: Filter,
        into: &mut [u8],
    ) -> Result<Status> {
        if let Some(source) = source.filter(|source| self.engine.is_silent(*source, 1)) {
            self.linger(source);
            // SAFETY: the bytes are borrowed for writing, and the engine keeps nothing of them.
            let answer = unsafe { self.engine.recv_ahead(source, filter, Span::of_mut(into)) };
            if let Some(status) = answer {
                return Ok(status);
            }
        }
        self.run(Op::recv(source, filter, into))
    }

    /// Gives an answer time to come, since one that is there is received with no record. The
    /// progress comes first, so that a lively pair starves no one.
    #[inline]
    fn linger(&mut self, source: Peer) {
        /// About a microsecond, which is a round trip between distant cores.
        const LOOKS: u32 = 1024;
        self.progress_apart();
        self.engine.is_silent(source, LOOKS);
    }

    /// Sends up to 4 KiB now, or returns false and sends nothing: the link is not open yet or is
    /// full, or the peer has no memory for another unmatched message.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn inject<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        value: &T,
    ) -> Result<bool> {
        Ok(self.try_inject(peer, envelope, value)? == Inject::Sent)
    }

    /// Like [`inject`](Self::inject), and says why nothing was sent. Trying again ends a
    /// [`Inject::Busy`], but a [`Inject::NoCredit`] may last until the peer receives.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn try_inject<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        value: &T,
    ) -> Result<Inject> {
        self.reap_orphans();
        self.engine.inject(peer, envelope.into(), value.as_bytes())
    }

    /// Runs any operation to its end.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn run<B>(&mut self, op: Op<B>) -> Result<Status> {
        self.run_until(op, Instant::NEVER)
    }

    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    fn run_until<B>(
        &mut self,
        Op {
            buffer,
            plan,
            handles,
        }: Op<B>,
        deadline: Instant,
    ) -> Result<Status> {
        if plan.is_receive() {
            self.share_time();
        }
        let mut buffer = InUse::new(buffer);
        // SAFETY: the post cannot unwind, and from then on `guard` ends the operation before the
        // buffer goes.
        let post = || unsafe { self.post(plan, handles, buffer.get_mut(), Post::default()) };
        let op = match without_unwinding(post)? {
            Started::Ended(status) => return Ok(status),
            Started::Pending(op) => op,
        };
        let guard = Unfinished { endpoint: self, op };
        let timed_out = !guard.endpoint.await_end(op, deadline) && guard.endpoint.engine.cancel(op);
        guard.endpoint.await_end(op, Instant::NEVER);
        core::mem::forget(guard);
        self.take_result(op).map_err(|error| {
            if timed_out {
                ErrorKind::TimedOut.into()
            } else {
                error
            }
        })
    }

    /// A receiver that is behind never has to wait, and must still serve its other peers.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    fn share_time(&mut self) {
        self.receives = self.receives.wrapping_add(1);
        if self.receives == 0 {
            self.progress_apart();
        }
    }

    #[inline(never)]
    fn progress_apart(&mut self) {
        self.progress();
    }

    /// Lets the nonblocking operations that `body` starts share system calls. They leave when it
    /// returns, or earlier if it makes progress.
    #[inline]
    pub fn batch<R>(&mut self, body: impl FnOnce(&mut Self) -> R) -> R {
        let outer = core::mem::replace(&mut self.batching, Flags::MORE);
        let batch = Batch {
            endpoint: self,
            outer,
        };
        body(batch.endpoint)
    }

    /// Moves every operation along and runs handlers, without waiting. Returns whether there was
    /// anything to do.
    #[inline]
    pub fn progress(&mut self) -> bool {
        self.reap_orphans();
        let worked = self.engine.progress();
        worked | (!self.handlers.is_empty() && self.run_handlers())
    }

    /// Makes progress until `done` says so, or fails after `timeout`. It spins, yields and then
    /// sleeps until a peer has news, so `done` should depend on this endpoint's work: on any
    /// number of its requests, queues and counters.
    #[inline]
    pub fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        done: impl FnMut(&mut Self) -> bool,
    ) -> Result<()> {
        let deadline = timeout.map_or(Instant::NEVER, |timeout| self.engine.deadline(timeout));
        if self.progress_until(deadline, done) {
            Ok(())
        } else {
            Err(ErrorKind::TimedOut.into())
        }
    }

    /// One descriptor that stands for the whole endpoint in an event loop; see [`arm`](Self::arm).
    pub fn descriptor(&self) -> Result<Descriptor> {
        self.engine.platform().descriptor()
    }

    /// Prepares for a sleep on the [descriptor](Self::descriptor), and says how long that may
    /// last: zero if there is work now. Make progress after it, and arm before each.
    pub fn arm(&mut self) -> Duration {
        self.engine
            .arm()
            .map_or(Duration::ZERO, |until| until - self.engine.platform().now())
    }

    /// The engine underneath.
    ///
    /// # Safety
    /// The engine is not replaced, and the caller takes, redirects or closes none of the
    /// operations and queues of the safe API in a way that outlives their handles.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub unsafe fn raw(&mut self) -> &mut Engine<F> {
        &mut self.engine
    }

    /// # Safety
    /// As for [`Plan::post`].
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    unsafe fn post<B>(
        &mut self,
        plan: Plan<B>,
        handles: Handles,
        buffer: &mut B,
        post: Post,
    ) -> Result<Started> {
        if let Some(Claim {
            owner: Some(owner), ..
        }) = &handles.claim
        {
            self.orphans.check(owner)?;
        }
        if !plan.is_receive() {
            self.reap_orphans();
        }
        // SAFETY: the caller's promise.
        unsafe {
            plan.post(
                handles,
                &mut self.engine,
                buffer,
                Post {
                    flags: self.batching,
                    ..post
                },
            )
        }
    }

    /// Comes before whatever may read a link, so that a receive which was dropped matches nothing.
    /// A send that cannot leave at once is such a call.
    #[inline(always)]
    fn reap_orphans(&mut self) {
        self.orphans.reap(&mut self.engine);
    }

    /// Repeats a copying post for as long as the send budget is spent, with progress in between.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    fn post_within_budget(
        &mut self,
        mut post: impl FnMut(&mut Engine<F>) -> Result<Option<OpId>>,
    ) -> Result<()> {
        self.reap_orphans();
        let mut outcome = Ok(());
        self.progress_until(Instant::NEVER, |endpoint| {
            outcome = post(&mut endpoint.engine).map(drop);
            !is_busy(&outcome)
        });
        outcome
    }

    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    fn await_end(&mut self, op: OpId, deadline: Instant) -> bool {
        !self.engine.is_pending(op) || self.await_pending(op, deadline)
    }

    #[inline(never)]
    fn await_pending(&mut self, op: OpId, deadline: Instant) -> bool {
        self.progress_until(deadline, |endpoint| !endpoint.engine.is_pending(op))
    }

    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    fn progress_until(
        &mut self,
        deadline: Instant,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let (mut idle, mut worked) = (Idle::default(), true);
        while !done(self) {
            if !self.engine.rest(&mut idle, worked, deadline) {
                return false;
            }
            worked = self.progress();
        }
        true
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn take_result(&mut self, op: OpId) -> Result<Status> {
        let completion = self.engine.take(op).ok_or(ErrorKind::Invalid)?;
        self.result_of(&completion)
    }

    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    fn result_of(&self, completion: &Completion) -> Result<Status> {
        let Completion { tag, len, data, .. } = *completion;
        match completion.error {
            None => Ok(Status {
                source: completion.peer.unwrap_or(Peer::ANY),
                tag,
                len,
                data,
            }),
            Some(kind) => Err(self
                .engine
                .explain(*completion)
                .unwrap_or_else(|| Error::from(kind))),
        }
    }
}

#[inline(always)]
fn is_busy<T>(outcome: &Result<T>) -> bool {
    matches!(outcome, Err(error) if error.kind() == ErrorKind::Busy)
}

/// Ends a batch, even if its body panics.
struct Batch<'a, F: Device> {
    endpoint: &'a mut Endpoint<F>,
    outer: Flags,
}

impl<F: Device> Drop for Batch<'_, F> {
    #[inline]
    fn drop(&mut self) {
        self.endpoint.batching = self.outer;
        if self.outer.is_empty() {
            self.endpoint.engine.end_batch();
        }
    }
}

/// Ends a blocking operation if a handler panics during its wait.
struct Unfinished<'a, F: Device> {
    endpoint: &'a mut Endpoint<F>,
    op: OpId,
}

impl<F: Device> Drop for Unfinished<'_, F> {
    fn drop(&mut self) {
        without_unwinding(|| self.endpoint.engine.give_up(|| [self.op]));
    }
}

/// Shows nothing of the address but its id, as the rest is secret.
impl<F: Device> fmt::Debug for Endpoint<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("id", &format_args!("{:#x}", self.engine.address().id()))
            .field("peers", &self.engine.peer_count())
            .finish_non_exhaustive()
    }
}
