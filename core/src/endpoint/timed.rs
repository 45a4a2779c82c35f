//! Blocking operations with a time limit, which holds whatever the peer does.

use core::time::Duration;

use super::op::{Action, Started};
use super::returnable::{explain_unsized, store};
use super::{Endpoint, Op};
use crate::device::Device;
use crate::engine::{Flags, OpId, Post, Queue};
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::{Error, ErrorKind, Result, Status};

/// How long a send whose time is up waits to hear whether it was withdrawn in time.
const ANSWER_TIME: Duration = Duration::from_millis(10);

impl<F: Device> Endpoint<F> {
    /// Like [`run`](Self::run), but fails with [`ErrorKind::TimedOut`] after `timeout`.
    ///
    /// A receive then leaves a message that is still arriving for the next one. A send is
    /// [withdrawn](Self::withdraw); if its peer has matched it or does not answer, it may still
    /// arrive, whole, and [`Error::may_still_arrive`] says so. To be able to let go, both copy their bytes once more.
    ///
    /// Any other operation, and every one without an OS, is waited for once it has matched or left.
    pub fn run_for<B>(&mut self, mut op: Op<B>, timeout: Duration) -> Result<Status> {
        let deadline = self.engine.deadline(timeout);
        let (origin, is_receive) = match op.plan.action {
            Action::Send(peer, it) if HAS_ROOM_FOR_CODE => ((Some(peer), it.key), false),
            Action::Receive(peer, it) if HAS_ROOM_FOR_CODE => ((peer, it.key), true),
            _ => return self.run_until(op, deadline),
        };
        if is_receive {
            self.share_time();
            op.plan.flags |= Flags::RETURNABLE;
        }
        op.plan.is_staged = true;
        let lend = op.plan.lend;
        // SAFETY: the engine keeps nothing of a buffer that is staged.
        let id = match unsafe { self.post(op.plan, op.handles, &mut op.buffer, Post::default()) }? {
            Started::Ended(status) => return Ok(status),
            Started::Pending(id) => id,
        };
        let wait = Staged {
            endpoint: self,
            id,
            is_receive,
        };
        let endpoint = &mut *wait.endpoint;
        let result = match endpoint.await_end(id, deadline) {
            true => endpoint.take_result(id),
            false if is_receive => Err(ErrorKind::TimedOut.into()),
            false => endpoint.withdraw_late(id),
        };
        let result = match endpoint.engine.take_payload(id) {
            // SAFETY: `lend` gives the buffer that the operation owns or borrows for writing.
            Some(payload) => unsafe { store(result, &payload, lend(&mut op.buffer)) },
            None => result.map_err(explain_unsized),
        };
        result.map_err(|error| match error.tag() {
            Some(_) => error,
            None => error.about(origin.0, Some(origin.1.tag())),
        })
    }

    fn withdraw_late(&mut self, send: OpId) -> Result<Status> {
        self.engine.withdraw(send);
        if !self.await_end(send, self.engine.deadline(ANSWER_TIME)) {
            return Err(Error::unconfirmed());
        }
        self.take_result(send).map_err(|error| match error.kind() {
            ErrorKind::Cancelled => ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

/// Lets go of a staged operation whose result was not taken, even if a handler panics.
struct Staged<'a, F: Device> {
    endpoint: &'a mut Endpoint<F>,
    id: OpId,
    is_receive: bool,
}

impl<F: Device> Drop for Staged<'_, F> {
    fn drop(&mut self) {
        let engine = &mut self.endpoint.engine;
        if self.is_receive {
            // SAFETY: it has no buffer of the caller's.
            unsafe { engine.give_back(self.id) };
        }
        if !engine.redirect(self.id, Queue::NONE, 0) {
            engine.take(self.id);
        }
    }
}
