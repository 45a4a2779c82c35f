//! Active messages. They are messages of a class of their own, so they share credit, order and
//! rendezvous with the rest, and cost nothing until someone asks for one.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::active_message::{ActiveMessage, Arriving, MAX_ACTIVE_ARGS, MAX_ACTIVE_PAYLOAD};
use super::engine::Engine;
use crate::device::Device;
use crate::engine::buffers::Buffers;
use crate::engine::post::{Flags, OpId, Post};
use crate::envelope::{Class, Key};
use crate::memory::Span;
use crate::{Envelope, Filter, Peer, Result, Tag, error};

/// How many may be arriving at once.
const MOST_ARRIVING: usize = 64;

impl<F: Device> Engine<F> {
    /// Sends an active message. The arguments and the payload are free when this returns.
    pub fn send_active(
        &mut self,
        peer: Peer,
        handler: u32,
        args: &[u64],
        payload: &[u8],
        post: Post,
    ) -> Result<Option<OpId>> {
        if args.len() > MAX_ACTIVE_ARGS || payload.len() > MAX_ACTIVE_PAYLOAD {
            return Err(error!(
                Invalid,
                "an active message has at most {MAX_ACTIVE_ARGS} arguments and {MAX_ACTIVE_PAYLOAD} bytes"
            ));
        }
        let mut bytes = self
            .state
            .tables
            .arrivals
            .pool()
            .take(8 * args.len() + payload.len())?;
        args.iter()
            .for_each(|arg| bytes.extend_from_slice(U64::new(*arg).as_bytes()));
        bytes.extend_from_slice(payload);
        let key = Key::new(Class::Active, Tag::wide(handler.into(), args.len() as u32));
        let post = Post {
            flags: post.flags | Flags::COPY,
            ..post
        };
        // SAFETY: the send copies what it cannot pass on at once.
        let sent = unsafe {
            self.send(
                peer,
                Envelope { key, data: None },
                Span::of(&bytes).into(),
                post,
            )
        };
        self.state.tables.arrivals.pool().give(bytes);
        sent
    }

    /// The next active message; those of one sender come in order. It makes no progress.
    pub fn next_active(&mut self) -> Option<ActiveMessage> {
        loop {
            if let Some(at) = (0..self.active.len()).find(|at| self.is_due(*at)) {
                let arrived = self.active.remove(at);
                // Its sender may have been lost meanwhile.
                let is_whole = self.take(arrived.op).is_some_and(|it| it.error.is_none());
                match arrived.into_message().filter(|_| is_whole) {
                    Some(message) => return Some(message),
                    None => continue,
                }
            }
            // With no memory to take it into, a message waits where it is.
            if self.state.tables.arrivals.is_empty()
                || self.active.len() == MOST_ARRIVING
                || !self.begin_active().unwrap_or(false)
            {
                return None;
            }
        }
    }

    /// Takes back a message that was handled, so that the next needs no allocation.
    pub fn recycle(&mut self, message: ActiveMessage) {
        self.state.tables.arrivals.pool().give(message.into_bytes());
    }

    fn is_due(&self, at: usize) -> bool {
        let (earlier, this) = (&self.active[..at], &self.active[at]);
        !self.is_pending(this.op)
            && earlier
                .iter()
                .all(|other| other.status.source != this.status.source)
    }

    fn begin_active(&mut self) -> Result<bool> {
        let Some(status) = self.probe(None, Filter::ACTIVE)? else {
            return Ok(false);
        };
        let len = status
            .len
            .min((8 * MAX_ACTIVE_ARGS + MAX_ACTIVE_PAYLOAD) as u64) as usize;
        self.active.try_reserve(1)?;
        let mut bytes = self.state.tables.arrivals.pool().take(len)?;
        bytes.resize(len, 0);
        let buffer = Buffers::from(Span::of_mut(&mut bytes));
        // SAFETY: the bytes stay in `active`, unused, until the receive has ended.
        let op = unsafe { self.recv(None, Filter::ACTIVE, buffer, Post::default())? };
        self.active.push(Arriving { op, status, bytes });
        Ok(true)
    }
}
