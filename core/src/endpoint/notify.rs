//! How an executor hears that the requests which its tasks await have ended.

use super::{Endpoint, Request};
use crate::device::Device;
use crate::engine::{OpId, Queue};
use crate::{ErrorKind, Result};

#[doc(hidden)]
impl<F: Device> Endpoint<F> {
    /// Has [`next_ended`](Self::next_ended) name the request when it ends. `None` if it is done.
    pub fn notify_when_ended<B: Send>(&mut self, request: &Request<B>) -> Result<Option<OpId>> {
        // A request of another endpoint counts as done, so ours alone are redirected.
        let Some(op) = request.id().filter(|_| !self.is_done(request)) else {
            return Ok(None);
        };
        if self.ended == Queue::NONE {
            self.ended = self.engine.open_queue()?;
        }
        match self.engine.redirect(op, self.ended, op.0) {
            true => Ok(Some(op)),
            false => Err(ErrorKind::OutOfMemory.into()),
        }
    }

    /// Whether [`next_ended`](Self::next_ended) has one to name.
    pub fn has_ended(&self) -> bool {
        self.ended != Queue::NONE && self.engine.peek(self.ended).is_some()
    }

    /// One of those requests that has ended. Its outcome is still there for `wait`.
    pub fn next_ended(&mut self) -> Option<OpId> {
        let queue = Some(self.ended).filter(|queue| *queue != Queue::NONE)?;
        self.engine.pop_and_keep(queue)
    }

    /// Whether the operation with this [id](Request::id) has yet to end.
    pub fn is_pending(&self, op: OpId) -> bool {
        self.engine.is_pending(op)
    }
}
