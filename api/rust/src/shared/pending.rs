//! An operation of a shared endpoint, as a future.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use tagwire_core::raw::Returnable;

use super::SharedEndpoint;
use crate::raw::OpId;
use crate::raw::host::Wait;
use crate::{Endpoint, Error, ErrorKind, Failed, FromMessage, Request, Result, Status};

type Outcome<B> = Result<(Status, B), Failed<B>>;

/// An operation that has started. Await it, or [`wait`](Self::wait) for it.
///
/// # Cancel safety
/// It can be dropped at any time, as by `select!` or `timeout`. Its buffer is freed later.
///
/// - A receive loses no message. One that it has matched, even in part, goes to the next receive
///   that takes it, ahead of its sender's later ones. Its sender sees it as received.
/// - A receive of a [claimed](crate::Op::recv_claimed) message drops that, as dropping the claim would.
/// - A send goes on, unless it is [withdrawn](Self::withdraw_on_drop).
/// - A put, get, atomic or flush goes on.
#[must_use = "only its outcome tells whether it succeeded"]
pub struct Pending<B: Send + 'static> {
    shared: SharedEndpoint,
    /// `None` once the outcome has been given.
    started: Option<Result<Returnable<B>, Failed<B>>>,
    withdraws_on_drop: bool,
}

// A buffer's bytes never move with its handle.
impl<B: Send> Unpin for Pending<B> {}

impl<B: Send> Pending<B> {
    pub(super) fn new(shared: SharedEndpoint, started: Result<Returnable<B>, Failed<B>>) -> Self {
        Self {
            shared,
            started: Some(started),
            withdraws_on_drop: false,
        }
    }

    /// Blocks this thread until the operation ends.
    pub fn wait(mut self) -> Outcome<B> {
        self.block();
        self.outcome(Endpoint::finish)
    }

    /// As [`Endpoint::cancel`].
    pub fn cancel(&self) -> bool {
        (self.request()).is_some_and(|it| self.shared.with(|endpoint| endpoint.cancel(it)))
    }

    /// As [`Endpoint::withdraw`].
    pub fn withdraw(&self) -> bool {
        (self.request()).is_some_and(|it| self.shared.with(|endpoint| endpoint.withdraw(it)))
    }

    /// Has a drop [withdraw](Self::withdraw) it, so that a long send which has timed out does not
    /// keep its buffer for as long as its peer lives.
    pub fn withdraw_on_drop(mut self) -> Self {
        self.withdraws_on_drop = true;
        self
    }

    fn request(&self) -> Option<&Request<B>> {
        Some(self.started.as_ref()?.as_ref().ok()?.request())
    }

    fn block(&self) {
        if let Some(op) = self.request().and_then(Request::id) {
            let shared = &self.shared.0;
            // Nothing but the operation's end ends this wait.
            Wait::new(&shared.wakeup, None)
                .until(&[&*shared.host], |state| !state.endpoint.is_pending(op));
        }
    }

    fn outcome<R, E: From<Failed<B>>>(
        &mut self,
        finish: impl FnOnce(&mut Endpoint, Returnable<B>) -> Result<R, E>,
    ) -> Result<R, E> {
        let spent = || Failed {
            error: Error::new(ErrorKind::Invalid, "the outcome was taken already"),
            buffer: None,
        };
        let started = self.started.take().ok_or_else(spent)??;
        let mut state = self.shared.0.host.lock();
        let op = started.request().id().filter(|_| !state.wakers.is_empty());
        let waker = op.and_then(|op| state.wakers.remove(&op));
        let outcome = finish(&mut state.endpoint, started);
        // Dropping a waker may drop a task, and with it another `Pending`.
        drop((state, waker));
        outcome
    }

    fn poll_end(&self, task: &Context<'_>) -> Poll<()> {
        match self.request().map(|it| self.watch(it, task.waker())) {
            None | Some(Ok(false)) => return Poll::Ready(()),
            Some(Ok(true)) => {}
            // With no thread or no memory, the task itself must keep making progress.
            Some(Err(_)) => task.waker().wake_by_ref(),
        }
        Poll::Pending
    }

    /// Has `waker` woken when the operation ends, or returns false if it has.
    fn watch(&self, request: &Request<B>, waker: &Waker) -> Result<bool> {
        let mut state = self.shared.0.host.lock();
        if !state.endpoint.is_done(request) {
            state.progress();
        }
        let Some(op) = state.endpoint.notify_when_ended(request)? else {
            return Ok(false);
        };
        state.wakers.try_reserve(1)?;
        let is_first = !state.has_tasks();
        let earlier = state.wakers.insert(op, waker.clone());
        drop((state, earlier));
        self.shared.serve_tasks(is_first).map(|()| true)
    }
}

impl<B: Send> Future for Pending<B> {
    type Output = Outcome<B>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Outcome<B>> {
        ready!(self.poll_end(task));
        Poll::Ready(self.outcome(Endpoint::finish))
    }
}

impl<B: Send> Drop for Pending<B> {
    fn drop(&mut self) {
        if let Some(Ok(started)) = self.started.take()
            && let Some(op) = started.request().id()
        {
            let mut state = self.shared.0.host.lock();
            if self.withdraws_on_drop {
                state.endpoint.withdraw(started.request());
            }
            state.endpoint.give_back(started);
            let waker = state.wakers.remove(&op);
            drop((state, waker));
        }
    }
}

impl<B: Send> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

/// A receive of any length that has started. Like a [`Pending`] one, it loses no message if dropped.
#[must_use = "only its outcome has the message"]
#[derive(Debug)]
pub struct PendingWhole<M>(Pending<Vec<u8>>, PhantomData<fn() -> M>);

impl<M: FromMessage> PendingWhole<M> {
    pub(super) fn new(receive: Pending<Vec<u8>>) -> Self {
        Self(receive, PhantomData)
    }

    /// Blocks this thread until the message is here.
    pub fn wait(mut self) -> Result<(Status, M)> {
        self.0.block();
        self.bytes().and_then(Status::decode)
    }

    pub(super) fn id(&self) -> Option<OpId> {
        self.0.request()?.id()
    }

    pub(super) fn poll_end(&self, task: &Context<'_>) -> Poll<()> {
        self.0.poll_end(task)
    }

    /// They are decoded later, since that runs the program's code and this takes the lock.
    pub(super) fn bytes(&mut self) -> Result<(Status, Vec<u8>)> {
        self.0.outcome(Endpoint::finish_whole)
    }
}

impl<M: FromMessage> Future for PendingWhole<M> {
    type Output = Result<(Status, M)>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(self.poll_end(task));
        Poll::Ready(self.bytes().and_then(Status::decode))
    }
}
