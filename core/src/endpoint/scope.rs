//! Nonblocking operations on borrowed buffers.

use core::fmt;
use core::marker::PhantomData;
use core::ops::Deref;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::lent::{InUse, without_unwinding};
use super::op::Started;
use super::{Borrowed, Claim, Endpoint, FromMessage, Op};
use crate::device::Device;
use crate::engine::{OpId, Post};
use crate::slab::Slab;
use crate::{Envelope, Filter, Instant, Peer, Result, Status};

/// Starts operations on buffers that live for `'env`. None outlives [`Endpoint::scope`].
///
/// A buffer is declared before its scope, and read after it:
///
/// ```
/// # use tagwire_core::{Endpoint, Result, device::Device};
/// # fn example<F: Device>(endpoint: &mut Endpoint<F>) -> Result<()> {
/// let mut value = 0u64;
/// endpoint.scope(|scope| scope.recv(None, 1, &mut value).map(drop))?;
/// assert_ne!(value, 0);
/// Ok(())
/// # }
/// ```
///
/// It cannot be a local of the body, which ends before the scope waits:
///
/// ```compile_fail,E0597
/// # use tagwire_core::{Endpoint, Result, device::Device};
/// # fn example<F: Device>(endpoint: &mut Endpoint<F>) -> Result<()> {
/// endpoint.scope(|scope| {
///     let mut value = 0u64;
///     scope.recv(None, 1, &mut value)?;
///     Ok(())
/// })
/// # }
/// ```
///
/// Forgetting the handle does not end the borrow:
///
/// ```compile_fail,E0506
/// # use tagwire_core::{Endpoint, Result, device::Device};
/// # fn example<F: Device>(endpoint: &mut Endpoint<F>) -> Result<()> {
/// let mut value = 0u64;
/// endpoint.scope(|scope| {
///     core::mem::forget(scope.recv(None, 1, &mut value)?);
///     value = 1;
///     Ok(())
/// })
/// # }
/// ```
///
/// A handle cannot leave its scope:
///
/// ```compile_fail,E0521
/// # use tagwire_core::{Endpoint, Result, device::Device};
/// # fn example<F: Device>(endpoint: &mut Endpoint<F>) -> Result<()> {
/// let (mut value, mut escaped) = (0u64, None);
/// let lent = &mut value;
/// endpoint.scope(|scope| {
///     escaped = Some(scope.recv(None, 1, lent)?);
///     Ok(())
/// })
/// # }
/// ```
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
    buffer: InUse<B>,
    started: Result<Status, u32>,
    scope: Brand<'scope>,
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
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn start<B: Borrowed + 'env>(&mut self, op: Op<B>) -> Result<Scoped<'scope, B>> {
        self.pending.reserve()?;
        let mut buffer = InUse::new(op.buffer);
        // SAFETY: the bytes are borrowed for `'env`. The post cannot unwind, and from then on the
        // scope knows of the operation and outlasts it.
        let post = || unsafe {
            self.endpoint
                .post(op.plan, op.handles, buffer.get_mut(), Post::default())
        };
        let started = match without_unwinding(post)? {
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
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn send<T: IntoBytes + Immutable + ?Sized>(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        value: &'env T,
    ) -> Result<Scoped<'scope, &'env T>> {
        self.start(Op::send(peer, envelope, value))
    }

    /// Starts a receive from `source`, or from anyone if that is `None`.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn recv<T: IntoBytes + FromBytes + ?Sized>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        into: &'env mut T,
    ) -> Result<Scoped<'scope, &'env mut T>> {
        self.start(Op::recv(source, filter, into))
    }

    /// Waits for one operation, and hands back its buffer.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn wait<B>(&mut self, op: Scoped<'scope, B>) -> Result<(Status, B)> {
        let status = match op.started {
            Ok(status) => status,
            Err(index) => self
                .finish(index)
                .unwrap_or(Err(crate::ErrorKind::Invalid.into()))?,
        };
        Ok((status, op.buffer.into_inner()))
    }

    /// As [`Endpoint::claim`].
    pub fn claim(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
    ) -> Result<Claim> {
        self.endpoint.claim(source, filter)
    }

    /// As [`Endpoint::recv_whole`].
    pub fn recv_whole<M: FromMessage>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
    ) -> Result<(Status, M)> {
        self.endpoint.recv_whole(source, filter)
    }

    /// As [`Endpoint::run`].
    pub fn run<B>(&mut self, op: Op<B>) -> Result<Status> {
        self.endpoint.run(op)
    }

    /// As [`Endpoint::progress`].
    pub fn progress(&mut self) -> bool {
        self.endpoint.progress()
    }

    /// The caller must not replace it, as it holds borrowed buffers.
    pub(crate) fn endpoint(&mut self) -> &mut Endpoint<F> {
        self.endpoint
    }

    /// Returns false if it is too late.
    pub(crate) fn cancel<B>(&mut self, op: &Scoped<'scope, B>) -> bool {
        let id = op.started.err().and_then(|index| self.pending.get(index));
        id.is_some_and(|id| self.endpoint.engine.cancel(*id))
    }

    /// Cancels what can be, and waits for the rest however long that takes.
    #[cold]
    pub(crate) fn cancel_and_wait(&mut self) {
        for (_, op) in self.pending.iter() {
            self.endpoint.engine.cancel(*op);
        }
        for index in 0..self.pending.bound() {
            self.finish(index);
        }
    }

    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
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
            let ops = || self.pending.iter().map(|(_, op)| *op);
            without_unwinding(|| self.endpoint.engine.give_up(ops));
        }
    }
}

impl<F: Device> fmt::Debug for Scope<'_, '_, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope")
            .field("pending", &self.pending.len())
            .finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Scoped<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scoped").finish_non_exhaustive()
    }
}
