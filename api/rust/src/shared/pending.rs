//! An operation of a shared endpoint, as a future.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::SharedEndpoint;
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
        if let Some(Ok(request)) = &self.request {
            // With no timeout, it cannot fail.
            let _ = self
                .shared
                .wait_until(None, |endpoint| endpoint.is_done(request));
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
        let (outcome, _waker) = self.shared.0.turns.with(|inner| {
            let waker = request.id().and_then(|op| inner.wakers.remove(&op));
            (inner.endpoint.wait(request), waker)
        });
        outcome
    }
}

impl<B: Send> Future for Pending<B> {
    type Output = Outcome<B>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Outcome<B>> {
        if let Some(Ok(request)) = &self.request
            && let Some(op) = request.id()
        {
            let done = self.shared.0.turns.with(|inner| {
                let done = inner.endpoint.test(request);
                if !done {
                    inner.watch(op, task.waker());
                }
                done
            });
            if !done {
                // Without a thread, the task itself must keep making progress.
                if self.shared.0.run_for_tasks().is_err() {
                    task.waker().wake_by_ref();
                }
                return Poll::Pending;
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
            let _waker = self.shared.0.turns.with(|inner| inner.wakers.remove(&op));
        }
    }
}
