//! Regions, and the blocking forms of the one-sided operations.

use alloc::vec::Vec;
use core::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::lent::without_unwinding;
use super::{Element, Endpoint, Failed, Op};
use crate::atomic::Operation;
use crate::device::Device;
use crate::engine::{Flags, Post, Queue};
use crate::memory::Span;
use crate::{ErrorKind, Peer, Region, RegionOptions, Remote, Result, Status, error};

/// Nothing wakes us when another endpoint of the domain lets go of a region.
const REVOCATION_CHECK: Duration = Duration::from_millis(1);
const POLLS_PER_YIELD: u32 = 512;

impl<F: Device> Endpoint<F> {
    /// Allocates a window: a region of zeros that peers on this host map, so that their puts, gets
    /// and native atomics need no help from us. Other peers reach it as any region.
    pub fn allocate(&mut self, len: usize, options: &RegionOptions) -> Result<Region> {
        let window = self.engine.allocate(len, options)?;
        self.engine.end_batch();
        Ok(window)
    }

    /// Makes one region of these segments, in order. Peers reach it while we make progress.
    pub fn register(
        &mut self,
        mut segments: Vec<Vec<u8>>,
        options: &RegionOptions,
    ) -> Result<Region, Failed<Vec<Vec<u8>>>> {
        self.engine
            .register(&mut segments, options)
            .map_err(|error| Failed {
                error,
                buffer: Some(segments),
            })
    }

    /// Ends the access of peers, and hands back the segments, which no peer touches after that. An
    /// operation that races with this may fail after it has changed a part of its range. On a
    /// window that its initiator maps, it may instead succeed too late to be in the result.
    pub fn revoke(&mut self, region: Region) -> Result<Vec<Vec<u8>>> {
        let deadline = self.engine.deadline(self.engine.close_timeout(None));
        while self
            .wait_until(Some(REVOCATION_CHECK), |_| region.try_revoke())
            .is_err()
        {
            if self.engine.platform().now() >= deadline {
                return Err(error!(
                    TimedOut,
                    "a transfer still uses the region, which is freed when it ends"
                ));
            }
        }
        region.into_segments()
    }

    /// Writes to a peer's region, and waits until the bytes are there.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn put<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        peer: Peer,
        at: Remote,
        value: &T,
    ) -> Result<()> {
        self.run(Op::put(peer, at, value)).map(drop)
    }

    /// Starts a put, copying the bytes if they cannot leave at once. Only the next
    /// [`flush`](Self::flush) tells that they are there, or that the put failed. It waits while
    /// such copies fill `TAGWIRE_SEND_BUDGET`.
    #[inline]
    pub fn inject_put<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        peer: Peer,
        at: Remote,
        value: &T,
    ) -> Result<()> {
        let post = Post {
            queue: Queue::NONE,
            flags: self.batching | Flags::COPY | Flags::LOCAL,
            ..Post::default()
        };
        let bytes = Span::of(value.as_bytes());
        self.post_within_budget(|engine| {
            // SAFETY: the put copies what it cannot pass on at once, and cannot unwind before that.
            without_unwinding(|| unsafe { engine.put(peer, at, bytes.into(), None, post) })
        })
    }

    /// Reads from a peer's region.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn get<T: IntoBytes + FromBytes + ?Sized>(
        &mut self,
        peer: Peer,
        at: Remote,
        into: &mut T,
    ) -> Result<()> {
        self.run(Op::get(peer, at, into)).map(drop)
    }

    /// Waits until all earlier one-sided operations to the peer have taken effect.
    #[inline]
    pub fn flush(&mut self, peer: Peer) -> Result<()> {
        self.run(Op::flush(peer)).map(drop)
    }

    /// Updates elements of a peer's region, each atomically, with an operand for each.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn atomic<T: Element>(
        &mut self,
        peer: Peer,
        at: Remote,
        operation: Operation,
        operands: &[T],
    ) -> Result<()> {
        self.run(Op::atomic(peer, at, T::DATATYPE, operation, operands))
            .map(drop)
    }

    /// Updates one element of a peer's region atomically, and returns its old value.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn fetch<T: Element>(
        &mut self,
        peer: Peer,
        at: Remote,
        operation: Operation,
        mut operand: T,
    ) -> Result<T> {
        self.run(Op::fetch(peer, at, T::DATATYPE, operation, &mut operand))?;
        Ok(operand)
    }

    /// [`fetch`](Self::fetch) with [`Operation::Sum`].
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn fetch_add<T: Element>(&mut self, peer: Peer, at: Remote, operand: T) -> Result<T> {
        self.fetch(peer, at, Operation::Sum, operand)
    }

    /// Stores `new` in a peer's element if that equals `expected`, and returns its old value.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn compare_swap<T: Element>(
        &mut self,
        peer: Peer,
        at: Remote,
        expected: T,
        mut new: T,
    ) -> Result<T> {
        self.run(Op::compare(
            peer,
            at,
            T::DATATYPE,
            Operation::SwapIfEqual,
            &mut new,
            &expected,
        ))?;
        Ok(new)
    }

    /// Like [`wait_until`](Self::wait_until), for a change in a window. A peer that maps the window
    /// wakes no one, so this spins and yields, but never sleeps.
    #[inline]
    pub fn watch_until(
        &mut self,
        timeout: Option<Duration>,
        mut done: impl FnMut(&mut Self) -> bool,
    ) -> Result<()> {
        let (mut polls, mut deadline) = (0u32, None);
        while !done(self) {
            self.progress();
            polls = polls.wrapping_add(1);
            if polls.is_multiple_of(POLLS_PER_YIELD) {
                let platform = self.engine.platform();
                platform.yield_now();
                let now = platform.now();
                if timeout.is_some_and(|timeout| now >= *deadline.get_or_insert(now + timeout)) {
                    return Err(ErrorKind::TimedOut.into());
                }
            }
        }
        Ok(())
    }

    /// The oldest unread put with immediate data that peers made to us. It makes no progress.
    pub fn next_put(&mut self) -> Option<Status> {
        let completion = self.engine.pop(Queue::REMOTE)?;
        self.result_of(&completion).ok()
    }
}
