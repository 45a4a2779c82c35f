//! Active messages. They are messages of a class of their own, so they share credit, order and
//! rendezvous with the rest, and cost nothing until someone asks for one.

use alloc::vec::Vec;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::{Buffers, Engine, Flags, OpId, Post, Status};
use crate::device::Device;
use crate::envelope::{Class, Key};
use crate::memory::Span;
use crate::{Envelope, Filter, Peer, Result, Tag, error};

/// The most arguments of an active message.
pub const MAX_ACTIVE_ARGS: usize = 16;
/// The longest payload of an active message.
pub const MAX_ACTIVE_PAYLOAD: usize = 1 << 20;
/// How many may be arriving at once.
const MOST_ARRIVING: usize = 64;

/// An active message that has arrived.
pub struct ActiveMessage {
    source: Peer,
    handler: u32,
    args: heapless::Vec<u64, MAX_ACTIVE_ARGS>,
    /// The arguments, then the payload.
    bytes: Vec<u8>,
}

impl ActiveMessage {
    /// Who sent it.
    pub fn source(&self) -> Peer {
        self.source
    }

    /// The number of the handler that it is for.
    pub fn handler(&self) -> u32 {
        self.handler
    }

    /// Its arguments.
    pub fn args(&self) -> &[u64] {
        &self.args
    }

    /// Its payload.
    pub fn payload(&self) -> &[u8] {
        &self.bytes[8 * self.args.len()..]
    }
}

pub(super) struct Arriving {
    op: OpId,
    status: Status,
    bytes: Vec<u8>,
}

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
        let mut bytes = self.state.pool.take(8 * args.len() + payload.len())?;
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
        self.state.pool.give(bytes);
        sent
    }

    /// The next active message; those of one sender come in order. It makes no progress.
    pub fn next_active(&mut self) -> Option<ActiveMessage> {
        loop {
            if let Some(at) = (0..self.state.active.len()).find(|at| self.is_due(*at)) {
                let arrived = self.state.active.remove(at);
                match self.finish_active(arrived) {
                    Some(message) => return Some(message),
                    None => continue,
                }
            }
            // With no memory to take it into, a message waits where it is.
            if self.state.unexpected.is_empty()
                || self.state.active.len() == MOST_ARRIVING
                || !self.begin_active().unwrap_or(false)
            {
                return None;
            }
        }
    }

    /// Takes back a message that was handled, so that the next needs no allocation.
    pub fn recycle(&mut self, message: ActiveMessage) {
        self.state.pool.give(message.bytes);
    }

    fn is_due(&self, at: usize) -> bool {
        let (earlier, this) = (&self.state.active[..at], &self.state.active[at]);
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
        self.state.active.try_reserve(1)?;
        let mut bytes = self.state.pool.take(len)?;
        bytes.resize(len, 0);
        let buffer = Buffers::from(Span::of_mut(&mut bytes));
        // SAFETY: the bytes stay in `active`, unused, until the receive has ended.
        let op = unsafe { self.recv(None, Filter::ACTIVE, buffer, Post::default())? };
        self.state.active.push(Arriving { op, status, bytes });
        Ok(true)
    }

    /// `None` if its sender was lost meanwhile, or sent nonsense.
    fn finish_active(&mut self, Arriving { op, status, bytes }: Arriving) -> Option<ActiveMessage> {
        self.take(op)
            .filter(|completion| completion.error.is_none())?;
        let count = usize::try_from(status.tag.high())
            .ok()
            .filter(|count| *count <= MAX_ACTIVE_ARGS)?;
        let args = bytes
            .as_chunks()
            .0
            .get(..count)?
            .iter()
            .map(|arg| u64::from_le_bytes(*arg))
            .collect();
        Some(ActiveMessage {
            source: status.source,
            handler: status.tag.low() as u32,
            args,
            bytes,
        })
    }
}
