//! Nonblocking operations on borrowed buffers.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ops::Deref;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::op::Started;
use super::{Borrowed, Endpoint, Op};
use crate::device::Device;
use crate::engine::{OpId, Post};
use crate::slab::Slab;
use crate::{Envelope, Filter, Instant, Peer, Result, Status};

/// Starts operations on buffers that live for `'env`. None outlives [`Endpoint::scope`].
pub struct Scope<'scope, 'env, F: Device> {
    endpoint: &'scope mut Endpoint<F>,
    pending: Slab<OpId>,
    env: PhantomData<&'env mut &'env ()>,
    scope: Brand<'scope>,
}

/// Keeps the handles of one scope out of any other.
type Brand<'scope> = PhantomData<fn(&'scope ()) -> &'scope ()>;

/// An operation of a scope. Waiting for it is optional, and gives its borrow back early.
pub struct Scoped<'scope, B> {
    buffer: Lent<B>,
    started: Result<Status, u32>,
    scope: Brand<'scope>,
}

/// Not a plain `B`, as moving a `&mut` would claim that nothing else points into it.
struct Lent<B>(MaybeUninit<B>);

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: it is there unless `wait` took it. A borrowed buffer frees none of its bytes.
        unsafe { self.0.assume_init_drop() }
    }
}

impl<F: Device> Endpoint<F> {
    /// Runs `body`, then waits for all that it started, and returns the first error.
    ///
    /// After an error or a panic, what can be cancelled is. The rest gets the time of a close;
    /// after that, its peers are disconnected.
    #[inline]
    pub fn scope<'env, R>(
        &mut self,
        body: impl for<'scope> FnOnce(&mut Scope<'scope, 'env, F>) -> Result<R>,
    ) -> Result<R> {
        let pending = core::mem::take(&mut self.scoped);
        let mut scope = Scope {
            endpoint: self,
            pending,
            env: PhantomData,
            scope: PhantomData,
        };
        let value = body(&mut scope)?;
        for index in 0..scope.pending.bound() {
            if scope.pending.is_empty() {
                break;
            }
            scope.finish(index).transpose()?;
        }
        Ok(value)
    }
}

impl<'scope, 'env, F: Device> Scope<'scope, 'env, F> {
    /// Starts an operation.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn start<B: Borrowed + 'env>(&mut self, op: Op<B>) -> Result<Scoped<'scope, B>> {
        self.pending.reserve()?;
        let mut buffer = Lent(MaybeUninit::new(op.buffer));
        // SAFETY: the bytes are borrowed for `'env`, and the scope outlasts the operation.
        let started = match unsafe {
            self.endpoint.post(
                op.plan,
                op.handles,
                buffer.0.assume_init_mut(),
                Post::default(),
            )?
        } {
            Started::Ended(status) => Ok(status),
            Started::Pending(op) => Err(self.pending.insert(op)?),
        };
        Ok(Scoped {
            buffer,
            started,
            scope: PhantomData,
        })
    }

    /// Starts a send.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn send<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        value: &'env T,
    ) -> Result<Scoped<'scope, &'env T>> {
        self.start(Op::send(peer, envelope, value))
    }

    /// Starts a receive from `source`, or from anyone if that is `None`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn recv<T: IntoBytes + FromBytes + ?Sized>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        into: &'env mut T,
    ) -> Result<Scoped<'scope, &'env mut T>> {
        self.start(Op::recv(source, filter, into))
    }

    /// Waits for one operation, and hands back its buffer.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn wait<B>(&mut self, op: Scoped<'scope, B>) -> Result<(Status, B)> {
        let status = match op.started {
            Ok(status) => status,
            Err(index) => self
                .finish(index)
                .unwrap_or(Err(crate::ErrorKind::Invalid.into()))?,
        };
        let buffer = core::mem::ManuallyDrop::new(op.buffer);
        // SAFETY: the operation has ended, and the buffer is not dropped in its old place.
        Ok((status, unsafe { buffer.0.assume_init_read() }))
    }

    /// As [`Endpoint::progress`].
    pub fn progress(&mut self) -> bool {
        self.endpoint.progress()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn finish(&mut self, index: u32) -> Option<Result<Status>> {
        let op = *self.pending.get(index)?;
        self.endpoint.await_end(op, Instant::NEVER);
        self.pending.delete(index);
        Some(self.endpoint.take_result(op))
    }
}

impl<F: Device> Deref for Scope<'_, '_, F> {
    type Target = Endpoint<F>;

    fn deref(&self) -> &Endpoint<F> {
        self.endpoint
    }
}

impl<F: Device> Drop for Scope<'_, '_, F> {
    #[inline]
    fn drop(&mut self) {
        if self.pending.is_empty() {
            self.endpoint.scoped = core::mem::take(&mut self.pending);
        } else {
            self.endpoint
                .engine
                .give_up(|| self.pending.iter().map(|(_, op)| *op));
        }
    }
}
