//! Nonblocking operations, which take their buffer and hand it back.

use core::fmt;
use core::mem::ManuallyDrop;
use core::time::Duration;

use super::lent::InUse;
use super::op::Started;
use super::orphans::{Owner, Resource};
use super::{Endpoint, Op, Source, Target};
use crate::device::Device;
use crate::engine::{OpId, Post};
use crate::{Envelope, Error, Filter, Instant, Peer, Result, Status};

/// An operation that has started, and owns its buffer until it is waited for.
///
/// Dropping it is safe, and the buffer is freed when the operation has ended. A receive is
/// cancelled if it has not matched, and else takes its message with it. Anything else goes on.
/// Forgetting it leaks the buffer.
#[must_use = "only waiting for a request tells whether it succeeded"]
pub struct Request<B: Send + 'static> {
    buffer: ManuallyDrop<InUse<B>>,
    state: State,
}

enum State {
    Ended(Status),
    Pending {
        op: OpId,
        owner: Owner,
        is_receive: bool,
    },
}

/// An operation that failed, and its buffer. The `?` operator turns it into its [`Error`].
pub struct Failed<B> {
    /// Why it failed.
    pub error: Error,
    /// The buffer. It is `None` only if the request was given to another endpoint than its own.
    pub buffer: Option<B>,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> core::error::Error for Failed<B> {}

#[cfg(feature = "std")]
impl<B> From<Failed<B>> for std::io::Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error.into()
    }
}

impl<B: Send + 'static> Request<B> {
    /// The engine's name for the operation, unless it ended as it started.
    #[doc(hidden)]
    pub fn id(&self) -> Option<OpId> {
        match self.state {
            State::Pending { op, .. } => Some(op),
            State::Ended(_) => None,
        }
    }

    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    fn into_parts(self) -> (InUse<B>, State) {
        let this = ManuallyDrop::new(self);
        // SAFETY: each field is moved out once, and `this` is never dropped.
        unsafe { (core::ptr::read(&*this.buffer), core::ptr::read(&this.state)) }
    }
}

impl<B: Send + 'static> Drop for Request<B> {
    fn drop(&mut self) {
        // SAFETY: the buffer is there until `into_parts`, which skips this.
        let buffer = unsafe { ManuallyDrop::take(&mut self.buffer) };
        if let State::Pending {
            op,
            owner,
            is_receive,
        } = &self.state
        {
            owner.abandon(
                Resource::Op {
                    id: *op,
                    cancel: *is_receive,
                },
                buffer,
            );
        }
    }
}

impl<F: Device> Endpoint<F> {
    /// Starts an operation without waiting for it.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn start<B: Send + 'static>(&mut self, op: Op<B>) -> Result<Request<B>, Failed<B>> {
        let is_receive = op.plan.is_receive();
        let mut buffer = ManuallyDrop::new(InUse::new(op.buffer));
        // SAFETY: the request owns the buffer, and gives it up only after the operation has ended.
        // If anything unwinds first, it is leaked.
        let posted = unsafe { self.post(op.plan, op.handles, buffer.get_mut(), Post::default()) };
        let state = match posted {
            Ok(Started::Ended(status)) => State::Ended(status),
            Ok(Started::Pending(op)) => State::Pending {
                op,
                owner: self.orphans.token(),
                is_receive,
            },
            Err(error) => {
                return Err(Failed {
                    error,
                    buffer: Some(ManuallyDrop::into_inner(buffer).into_inner()),
                });
            }
        };
        Ok(Request { buffer, state })
    }

    /// Starts a send.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn isend<B: Source + Send + 'static>(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        buffer: B,
    ) -> Result<Request<B>, Failed<B>> {
        self.start(Op::send(peer, envelope, buffer))
    }

    /// Starts a receive from `source`, or from anyone if that is `None`.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn irecv<B: Target + Send + 'static>(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        buffer: B,
    ) -> Result<Request<B>, Failed<B>> {
        self.start(Op::recv(source, filter, buffer))
    }

    /// Whether [`wait`](Self::wait) would return at once. It makes no progress.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn is_done<B: Send>(&self, request: &Request<B>) -> bool {
        match &request.state {
            State::Pending { op, owner, .. } => {
                self.orphans.check(owner).is_err() || !self.engine.is_pending(*op)
            }
            State::Ended(_) => true,
        }
    }

    /// Makes progress once, unless the request is done, and says whether it is.
    #[inline]
    pub fn test<B: Send>(&mut self, request: &Request<B>) -> bool {
        self.is_done(request) || {
            self.progress();
            self.is_done(request)
        }
    }

    /// Like [`test`](Self::test), but waits up to `timeout`.
    pub fn test_for<B: Send>(&mut self, request: &Request<B>, timeout: Duration) -> bool {
        self.wait_until(Some(timeout), |endpoint| endpoint.is_done(request))
            .is_ok()
    }

    /// Waits for the operation to end, and hands back its buffer.
    #[cfg_attr(not(any(debug_assertions, target_os = "none")), inline(always))]
    pub fn wait<B: Send>(&mut self, request: Request<B>) -> Result<(Status, B), Failed<B>> {
        if let State::Pending { op, owner, .. } = &request.state {
            self.orphans.check(owner).map_err(|error| Failed {
                error,
                buffer: None,
            })?;
            self.await_end(*op, Instant::NEVER);
        }
        let (buffer, state) = request.into_parts();
        let buffer = buffer.into_inner();
        match state {
            State::Ended(status) => Ok((status, buffer)),
            State::Pending { op, owner, .. } => {
                self.orphans.keep_token(owner);
                match self.take_result(op) {
                    Ok(status) => Ok((status, buffer)),
                    Err(error) => Err(Failed {
                        error,
                        buffer: Some(buffer),
                    }),
                }
            }
        }
    }

    /// Cancels a receive that has not matched, or any other operation that has not begun to leave.
    /// Waiting then gives [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled) and the buffer.
    /// Returns false if it is too late.
    pub fn cancel<B: Send>(&mut self, request: &Request<B>) -> bool {
        self.own_id(request)
            .is_some_and(|op| self.engine.cancel(op))
    }

    /// Like [`cancel`](Self::cancel), and also takes back a long or synchronous send that waits at
    /// its peer. That needs the peer's progress, and a receive may yet be first: waiting tells.
    /// Returns false if it is known to be too late.
    pub fn withdraw<B: Send>(&mut self, request: &Request<B>) -> bool {
        self.reap_orphans();
        self.own_id(request)
            .is_some_and(|op| self.engine.withdraw(op))
    }

    /// The engine's name for a request, if that is this endpoint's and did not end as it started.
    pub(super) fn own_id<B: Send>(&self, request: &Request<B>) -> Option<OpId> {
        match &request.state {
            State::Pending { op, owner, .. } => self.orphans.check(owner).ok().map(|()| *op),
            State::Ended(_) => None,
        }
    }
}

impl<B: Send> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("id", &self.id())
            .finish_non_exhaustive()
    }
}
