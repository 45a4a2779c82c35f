//! An operation of a shared endpoint, as a future.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::SharedEndpoint;
use crate::raw::host::Wait;
use crate::{ErrorKind, Failed, Request, Status};

type Outcome<B> = Result<(Status, B), Failed<B>>;

/// An operation that has started. Await it, or [`wait`](Self::wait) for it. Dropping it is as
/// dropping a [`Request`]: a receive is cancelled if it has not matched, and anything else goes on.
#[must_use = "only its outcome tells whether it succeeded"]
pub struct Pending<B: Send + 'static> {
    shared: SharedEndpoint,
    /// `None` once the outcome has been given.
    request: Option<Result<Request<B>, Failed<B>>>,
}

// A buffer's bytes never move with its handle.
impl<B: Send> Unpin for Pending<B> {}

impl<B: Send> Pending<B> {
    pub(super) fn new(shared: SharedEndpoint, request: Result<Request<B>, Failed<B>>) -> Self {
        Self {
            shared,
            request: Some(request),
        }
    }

    /// Blocks this thread until the operation ends.
    pub fn wait(mut self) -> Outcome<B> {
        if let Some(Ok(request)) = &self.request
            && let Some(op) = request.id()
        {
            let shared = &self.shared.0;
            // Nothing but the operation's end ends this wait.
            Wait::new(&shared.wakeup, None)
                .until(&[&*shared.host], |state| !state.endpoint.is_pending(op));
        }
        self.outcome()
    }

    /// As [`Endpoint::cancel`](crate::Endpoint::cancel).
    pub fn cancel(&self) -> bool {
        matches!(&self.request, Some(Ok(request)) if self.shared.with(|endpoint| endpoint.cancel(request)))
    }

    fn outcome(&mut self) -> Outcome<B> {
        let spent = || Failed {
            error: crate::Error::new(ErrorKind::Invalid, "the outcome was taken already"),
            buffer: None,
        };
        let request = self.request.take().ok_or_else(spent)??;
        let mut state = self.shared.0.host.lock();
        let op = request.id().filter(|_| !state.wakers.is_empty());
        let waker = op.and_then(|op| state.wakers.remove(&op));
        let outcome = state.endpoint.wait(request);
        // Dropping a waker may drop a task, and with it another `Pending`.
        drop((state, waker));
        outcome
    }

    /// Has `waker` woken when the operation ends, or returns false if it has.
    fn watch(&self, request: &Request<B>, waker: &Waker) -> crate::Result<bool> {
        let mut state = self.shared.0.host.lock();
        if !state.endpoint.is_done(request) {
            state.progress();
        }
        let Some(op) = state.endpoint.notify_when_ended(request)? else {
            return Ok(false);
        };
        state.wakers.try_reserve(1)?;
        let is_first = state.wakers.is_empty();
        let earlier = state.wakers.insert(op, waker.clone());
        drop((state, earlier));
        self.shared.serve_tasks(is_first).map(|()| true)
    }
}

impl<B: Send> Future for Pending<B> {
    type Output = Outcome<B>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Outcome<B>> {
        if let Some(Ok(request)) = &self.request {
            match self.watch(request, task.waker()) {
                Ok(false) => {}
                Ok(true) => return Poll::Pending,
                // With no thread or no memory, the task itself must keep making progress.
                Err(_) => {
                    task.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(self.outcome())
    }
}

impl<B: Send> Drop for Pending<B> {
    fn drop(&mut self) {
        if let Some(Ok(request)) = self.request.take()
            && let Some(op) = request.id()
        {
            // Dropped first, so that a receive is cancelled before any thread matches again.
            drop(request);
            let _waker = self.shared.0.host.lock().wakers.remove(&op);
        }
    }
}

impl<B: Send> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
