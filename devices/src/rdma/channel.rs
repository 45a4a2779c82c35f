//! One queue pair as a stream of messages: its buffers, its credits and its send queue.
//!
//! Every message fills one of the peer's receive buffers and so costs a credit. Its immediate word
//! says what it is, and returns the credits that we owe.

use alloc::collections::VecDeque;

use tagwire_core::handshake::Greeting;
use tagwire_core::{Result, error};
use zerocopy::IntoBytes;

use super::buffers::{Buffers, SendBuffers};
use super::settings::{MIN_SLOT_SIZE, MIN_SLOTS};
use super::{Adapter, PairFacts, Tuning, Work};

/// What a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Bytes of the stream, or none if it only returns credits.
    Bytes,
    Greeting,
    /// The sender has ended the link.
    Goodbye,
}

const KIND_SHIFT: u32 = 24;
const CREDIT_MASK: u32 = 0xffff;

// The last credit is kept for the goodbye and the one before for returning credits, so that two
// peers that have each filled the other's buffers can still free them.
const KEPT_FROM_RETURNS: u32 = 1;
const KEPT_FROM_BYTES: u32 = 2;

/// What a signalled request holds until it completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Held {
    Nothing,
    Buffer(u32),
    /// The transfer with this index, of which this is the last piece.
    Transfer(u32),
}

struct Awaited {
    /// How many requests its completion ends, itself included.
    covers: u32,
    held: Held,
}

pub(super) struct Channel<A: Adapter> {
    pair: A::Pair,
    facts: PairFacts,
    /// `depth` receive buffers, then a short one from which greetings are sent.
    receive_buffers: Buffers,
    depth: u32,
    next_arrival: u32,
    /// The longest message that fits both sides' buffers.
    message_len: usize,
    credits: u32,
    owed: u32,
    in_flight: u32,
    unsignalled: u32,
    awaited: VecDeque<Awaited>,
    /// The calls of `age` that the oldest of those has been first in line for.
    age: u32,
}

impl<A: Adapter> Channel<A> {
    /// Makes a queue pair, and posts all of its receive buffers.
    pub fn new(card: &mut A, tuning: &Tuning) -> Result<Self> {
        let (depth, size) = (tuning.slots, tuning.slot_size);
        let mut awaited = VecDeque::new();
        awaited.try_reserve_exact(depth as usize)?;
        let receive_buffers = Buffers::new(card, size, depth as usize * size + Greeting::LEN)?;
        let (mut pair, facts) = match card.create_pair(depth) {
            Ok(created) => created,
            Err(error) => {
                receive_buffers.free(card);
                return Err(error);
            }
        };
        for index in 0..depth {
            // SAFETY: the buffers outlive the pair, whose queue holds `depth` buffers.
            unsafe { card.post_receive(&mut pair, receive_buffers.piece(index, size)) };
        }
        Ok(Self {
            pair,
            facts,
            receive_buffers,
            depth,
            next_arrival: 0,
            message_len: MIN_SLOT_SIZE,
            credits: MIN_SLOTS,
            owed: depth - MIN_SLOTS,
            in_flight: 0,
            unsignalled: 0,
            awaited,
            age: 0,
        })
    }

    pub fn destroy(self, card: &mut A, pool: &mut SendBuffers) {
        card.destroy_pair(self.pair);
        self.receive_buffers.free(card);
        for awaited in self.awaited {
            if let Held::Buffer(index) = awaited.held {
                pool.free.push(index);
            }
        }
    }

    pub fn number(&self) -> u32 {
        self.facts.number
    }

    /// Takes note of the size of the peer's buffers.
    pub fn agree(&mut self, slot_size: u64) {
        let size = slot_size.clamp(MIN_SLOT_SIZE as u64, self.receive_buffers.size() as u64);
        self.message_len = size as usize;
    }

    /// Whether the send queue has room.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.in_flight < self.depth
    }

    /// Whether the peer's card has taken everything.
    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// Adds a request to a send queue that has room. With something `held`, it is signalled.
    ///
    /// # Safety
    /// The memory that `work` names stays valid until `complete` or `destroy` ends it.
    #[inline]
    pub unsafe fn post(&mut self, card: &mut A, work: Work<'_>, held: Option<Held>) {
        self.in_flight += 1;
        self.unsignalled += 1;
        // A full queue must have a completion to wait for.
        let held = held.or((self.unsignalled >= self.depth / 2).then_some(Held::Nothing));
        if let Some(held) = held {
            let covers = core::mem::take(&mut self.unsignalled);
            self.awaited.push_back(Awaited { covers, held });
        }
        // SAFETY: the caller's promise.
        unsafe { card.post(&mut self.pair, work, held.is_some()) };
    }

    #[inline]
    pub fn announce(&mut self, card: &mut A) {
        card.announce(&mut self.pair);
    }

    /// Accounts for a send completion, and returns what it held.
    #[inline]
    pub fn complete(&mut self) -> Result<Held> {
        let awaited = self.awaited.pop_front();
        let awaited = awaited.ok_or_else(|| error!(Protocol, "the card completed a send twice"))?;
        self.in_flight -= awaited.covers;
        self.age = 0;
        Ok(awaited.held)
    }

    /// Returns how many earlier calls found it waiting for the completion that it still waits for.
    pub fn age(&mut self) -> u32 {
        let age = self.age;
        self.age = age.saturating_add((!self.awaited.is_empty()).into());
        age
    }

    /// Makes sure that a completion will come, which tells whether the peer's card is there.
    pub fn probe(&mut self, card: &mut A) {
        if self.awaited.is_empty() {
            // SAFETY: a probe names no memory. Less than half of the queue is in use.
            unsafe { self.post(card, Work::Probe, Some(Held::Nothing)) };
            self.announce(card);
        }
    }

    #[inline]
    fn may_send(&self, kept: u32) -> bool {
        self.credits > kept && self.has_room()
    }

    /// Spends a credit, and returns the immediate word of the message that it pays for.
    #[inline]
    fn spend(&mut self, kind: Kind) -> u32 {
        self.credits -= 1;
        (kind as u32) << KIND_SHIFT | core::mem::take(&mut self.owed)
    }

    #[inline]
    fn post_inline(&mut self, card: &mut A, kind: Kind, parts: [&[u8]; 2], held: Option<Held>) {
        let immediate = self.spend(kind);
        // SAFETY: the bytes are copied.
        unsafe { self.post(card, Work::Inline { immediate, parts }, held) };
    }

    #[inline]
    fn post_buffer(&mut self, card: &mut A, pool: &SendBuffers, index: u32, len: usize) {
        let (immediate, local) = (self.spend(Kind::Bytes), pool.buffers.piece(index, len));
        let work = Work::Send { immediate, local };
        // SAFETY: the buffer stays out of the pool, which outlives the pair, until it completes.
        unsafe { self.post(card, work, Some(Held::Buffer(index))) };
    }

    /// Sends at most [`MIN_SLOT_SIZE`] bytes as one message, or nothing.
    #[inline]
    pub fn send(&mut self, card: &mut A, pool: &mut SendBuffers, parts: [&[u8]; 2]) -> bool {
        let len = parts[0].len() + parts[1].len();
        if !self.may_send(KEPT_FROM_BYTES) || len > self.message_len {
            return false;
        }
        if len <= self.facts.inline {
            self.post_inline(card, Kind::Bytes, parts, None);
        } else {
            let Some(index) = pool.free.pop() else {
                return false;
            };
            pool.buffers.fill(index, 0, parts[0]);
            pool.buffers.fill(index, parts[0].len(), parts[1]);
            self.post_buffer(card, pool, index, len);
        }
        self.announce(card);
        true
    }

    /// Sends as much of `parts` as there are credits and buffers for.
    pub fn write(&mut self, card: &mut A, pool: &mut SendBuffers, parts: &[&[u8]]) -> usize {
        let mut parts = parts.iter().copied().filter(|part| !part.is_empty());
        let (mut rest, mut written) = (parts.next(), 0);
        while rest.is_some()
            && self.may_send(KEPT_FROM_BYTES)
            && let Some(index) = pool.free.pop()
        {
            let mut len = 0;
            while len < self.message_len
                && let Some(part) = rest
            {
                let (now, later) = part.split_at(part.len().min(self.message_len - len));
                pool.buffers.fill(index, len, now);
                len += now.len();
                rest = if later.is_empty() {
                    parts.next()
                } else {
                    Some(later)
                };
            }
            self.post_buffer(card, pool, index, len);
            // The card sends this buffer while we fill the next.
            self.announce(card);
            written += len;
        }
        written
    }

    /// Sends a greeting, if there is room. Each side sends one only when its last was answered, so
    /// one buffer serves them all.
    pub fn greet(&mut self, card: &mut A, greeting: &Greeting) -> bool {
        if !self.may_send(KEPT_FROM_BYTES) {
            return false;
        }
        self.receive_buffers
            .fill(self.depth, 0, greeting.as_bytes());
        let local = self.receive_buffers.piece(self.depth, Greeting::LEN);
        let immediate = self.spend(Kind::Greeting);
        // SAFETY: the buffers outlive the pair.
        unsafe { self.post(card, Work::Send { immediate, local }, Some(Held::Nothing)) };
        self.announce(card);
        true
    }

    /// Sends the last message, if there is room.
    pub fn say_goodbye(&mut self, card: &mut A) -> bool {
        let possible = self.may_send(0);
        if possible {
            self.post_inline(card, Kind::Goodbye, [&[], &[]], Some(Held::Nothing));
            self.announce(card);
        }
        possible
    }

    /// Returns credits in a message of their own, if many have found no other to travel with.
    #[inline]
    pub fn return_credits(&mut self, card: &mut A) {
        if self.owed >= self.depth / 2 && self.may_send(KEPT_FROM_RETURNS) {
            self.post_inline(card, Kind::Bytes, [&[], &[]], None);
            self.announce(card);
        }
    }

    /// Lends `take` the message that a receive completion reported, then posts its buffer again.
    #[inline]
    pub fn receive<T>(
        &mut self,
        card: &mut A,
        len: u32,
        immediate: u32,
        take: impl FnOnce(Kind, &[u8]) -> T,
    ) -> Result<T> {
        let kinds = [Kind::Bytes, Kind::Greeting, Kind::Goodbye];
        let kind = kinds.get((immediate >> KIND_SHIFT) as usize);
        let index = self.next_arrival;
        // SAFETY: receives complete in order, and this one is posted again only below.
        let bytes = unsafe { self.receive_buffers.bytes(index, len as usize) };
        let (Some(&kind), Some(bytes), true) = (kind, bytes, self.owed < self.depth) else {
            return Err(error!(
                Protocol,
                "a message of {len} bytes marked {immediate:#010x} is malformed or has no credit"
            ));
        };
        let taken = take(kind, bytes);

        let buffer = self
            .receive_buffers
            .piece(index, self.receive_buffers.size());
        // SAFETY: the buffers outlive the pair, and the buffer has just left its queue.
        unsafe { card.post_receive(&mut self.pair, buffer) };
        self.next_arrival = if index + 1 == self.depth {
            0
        } else {
            index + 1
        };
        self.credits = self.credits.saturating_add(immediate & CREDIT_MASK);
        self.owed += 1;
        Ok(taken)
    }
}
