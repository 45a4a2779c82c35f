//! One buffer that receives many messages.

use alloc::vec::Vec;
use core::fmt;

use super::lent::{InUse, without_unwinding};
use super::orphans::{Owner, Resource};
use super::{Endpoint, Failed};
use crate::device::Device;
use crate::engine::{OpId, Post, Queue};
use crate::memory::Span;
use crate::{Filter, Peer, Result, Status};

/// A buffer that takes message after message, until too little of it is free. It is then
/// released, once, after its last message. Dropping it cancels it.
pub struct MultiReceive {
    buffer: Vec<u8>,
    op: OpId,
    queue: Queue,
    released: bool,
    owner: Owner,
}

impl MultiReceive {
    /// Whether its last message has been read.
    pub fn is_released(&self) -> bool {
        self.released
    }

    /// Takes the buffer out, if it is released.
    pub fn take_buffer(&mut self) -> Option<Vec<u8>> {
        self.released.then(|| core::mem::take(&mut self.buffer))
    }
}

impl Drop for MultiReceive {
    fn drop(&mut self) {
        self.owner.abandon(
            Resource::Queue(self.queue),
            InUse::new(core::mem::take(&mut self.buffer)),
        );
    }
}

impl<F: Device> Endpoint<F> {
    /// Posts `buffer` for the messages that `filter` takes, until fewer than `min_free` of its
    /// bytes are left. A message that is longer than what is left is truncated.
    pub fn recv_many(
        &mut self,
        source: impl Into<Option<Peer>>,
        filter: impl Into<Filter>,
        mut buffer: Vec<u8>,
        min_free: usize,
    ) -> Result<MultiReceive, Failed<Vec<u8>>> {
        let span = Span {
            start: buffer.as_mut_ptr(),
            len: buffer.len(),
        };
        self.orphans.reap(&mut self.engine);
        let posted = self.engine.open_queue().and_then(|queue| {
            let post = Post {
                queue,
                ..Post::default()
            };
            // SAFETY: the handle keeps the buffer until it is released, or hands it on as an orphan.
            let op = without_unwinding(|| unsafe {
                self.engine
                    .recv_many(source.into(), filter.into(), span, min_free, post)
            });
            op.inspect_err(|_| self.engine.close_queue(queue))
                .map(|op| (op, queue))
        });
        match posted {
            Ok((op, queue)) => Ok(MultiReceive {
                buffer,
                op,
                queue,
                released: false,
                owner: self.orphans.token(),
            }),
            Err(error) => Err(Failed {
                error,
                buffer: Some(buffer),
            }),
        }
    }

    /// The next message that has arrived in the buffer. It makes no progress. An error is that of
    /// one message, unless the buffer is released with it.
    pub fn next_message<'a>(
        &mut self,
        multi: &'a mut MultiReceive,
    ) -> Result<Option<(Status, &'a [u8])>> {
        self.orphans.check(&multi.owner)?;
        let Some(completion) = self.engine.pop(multi.queue) else {
            return Ok(None);
        };
        multi.released |= completion.released;
        // SAFETY: this part of the buffer is complete, and the borrow keeps the buffer in place.
        let bytes = unsafe {
            Span {
                start: completion.buffer,
                len: completion.stored,
            }
            .bytes()
        };
        self.result_of(&completion)
            .map(|status| Some((status, bytes)))
    }

    /// Has the buffer take no more messages. It is released, with an error that says so, after
    /// those that it has. Returns false if it was used up already.
    pub fn cancel_many(&mut self, multi: &MultiReceive) -> bool {
        self.orphans.check(&multi.owner).is_ok() && self.engine.cancel(multi.op)
    }
}

impl fmt::Debug for MultiReceive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MultiReceive")
            .field("released", &self.released)
            .finish_non_exhaustive()
    }
}
