//! Requests that can be given up at any moment without losing a message, as a future can.

use alloc::vec::Vec;

use super::op::Lend;
use super::{Endpoint, Failed, Op, Request};
use crate::device::Device;
use crate::engine::{Buffers, Flags};
use crate::{Error, ErrorKind, Result, Status, error};

/// A request that goes to [`finish`](Endpoint::finish) or to [`give_back`](Endpoint::give_back).
/// Dropping it instead leaks the record of its message.
#[derive(Debug)]
pub struct Returnable<B: Send + 'static> {
    request: Request<B>,
    /// Where a receive puts a payload that went to the engine's memory.
    lend: Option<Lend<B>>,
}

impl<B: Send> Returnable<B> {
    /// For the calls that only look at a request, or cancel it.
    pub fn request(&self) -> &Request<B> {
        &self.request
    }

    pub(super) fn into_request(self) -> Request<B> {
        self.request
    }
}

#[doc(hidden)]
impl<F: Device> Endpoint<F> {
    /// As [`start`](Self::start).
    pub fn start_returnable<B: Send>(&mut self, mut op: Op<B>) -> Result<Returnable<B>, Failed<B>> {
        let lend = op.plan.is_receive().then_some(op.plan.lend);
        op.plan.flags.set(Flags::RETURNABLE, lend.is_some());
        let request = self.start(op)?;
        Ok(Returnable { request, lend })
    }

    /// As [`wait`](Self::wait).
    pub fn finish<B: Send>(&mut self, it: Returnable<B>) -> Result<(Status, B), Failed<B>> {
        let (Some(lend), Some(_)) = (it.lend, self.own_id(&it.request)) else {
            return self.wait(it.request);
        };
        let (result, payload, mut buffer) = self.finish_apart(it.request);
        let result = match (payload, &mut buffer) {
            // SAFETY: `lend` gives the buffer that we own.
            (Some(payload), Some(buffer)) => unsafe { store(result, &payload, lend(buffer)) },
            _ => result,
        };
        match (result, buffer) {
            (Ok(status), Some(buffer)) => Ok((status, buffer)),
            (result, buffer) => Err(Failed {
                error: result.err().unwrap_or_else(|| ErrorKind::Invalid.into()),
                buffer,
            }),
        }
    }

    /// Waits for a returnable receive. Gives its payload too, if that is not in its buffer.
    pub(super) fn finish_apart<B: Send>(
        &mut self,
        request: Request<B>,
    ) -> (Result<Status>, Option<Vec<u8>>, Option<B>) {
        let op = self.own_id(&request);
        let (result, buffer) = match self.wait(request) {
            Ok((status, buffer)) => (Ok(status), Some(buffer)),
            Err(Failed { error, buffer }) => (Err(error), buffer),
        };
        let payload = op.and_then(|op| self.engine.take_payload(op));
        (result, payload, buffer)
    }

    /// Drops a request. If it is a receive that has matched, the next one gets its message.
    pub fn give_back<B: Send>(&mut self, it: Returnable<B>) {
        if let Some(op) = self.own_id(&it.request).filter(|_| it.lend.is_some()) {
            self.reap_orphans();
            // SAFETY: the request still owns the buffer, and leaves it to the orphans.
            unsafe { self.engine.give_back(op) };
        }
    }
}

/// Ends a receive whose payload went to the engine's memory.
///
/// # Safety
/// `into` is writable.
pub(super) unsafe fn store(
    result: Result<Status>,
    payload: &[u8],
    into: Result<(Buffers, Buffers)>,
) -> Result<Status> {
    let (len, source, tag) = match &result {
        Ok(status) => (status.len, Some(status.source), Some(status.tag)),
        Err(error) => match error.sent_len() {
            Some(len) => (len, error.peer(), error.tag()),
            None => return result,
        },
    };
    // SAFETY: the caller's promise.
    match unsafe { into?.0.store(payload) } {
        stored if stored as u64 == len => result,
        stored => Err(Error::truncated(len, stored).about(source, tag)),
    }
}

/// The error of a receive with no buffer, which is truncated only if there was no memory for it.
pub(super) fn explain_unsized(error: Error) -> Error {
    match error.sent_len() {
        Some(len) => error!(
            OutOfMemory,
            "there is no memory for a message of {len} bytes"
        )
        .about(error.peer(), error.tag()),
        None => error,
    }
}
