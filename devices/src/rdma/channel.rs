//! One queue pair as a stream of messages: its buffers, its credits and its send queue.
//!
//! Every message fills one of the peer's receive buffers and so costs a credit. Its immediate word
//! says what it is, and returns the credits that we owe. Where the buffers are shared, credits only
//! bound one link's part of them, and the sender's card waits if none is left.

use alloc::collections::VecDeque;

use tagwire_core::device::Direction;
use tagwire_core::handshake::Greeting;
use tagwire_core::{Result, error};
use zerocopy::IntoBytes;

use super::buffers::{Buffers, Pools, SendBuffers};
use super::card::Card;
use super::settings::{MIN_SLOT_SIZE, MIN_SLOTS};
use super::{Access, Adapter, PairFacts, Piece, Tuning, Work};

/// What a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Bytes of the stream, or none if it only returns credits.
    Bytes,
    Greeting,
    /// The sender has ended the link.
    Goodbye,
    Note,
}

/// The length, the immediate word and any shared buffer of a message that has arrived.
pub(super) type Arrival = (u32, u32, Option<u32>);

const KIND_SHIFT: u32 = 24;
const CREDIT_MASK: u32 = 0xffff;
// In the immediate word of a greeting. The first release sets neither, and ignores both.
const TAKES_NOTES: u32 = 1 << 16;
const NEEDS_SPOT: u32 = 1 << 17;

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
    /// `depth` receive buffers, unless the pair uses the shared queue.
    own_buffers: Option<Buffers>,
    depth: u32,
    next_arrival: u32,
    /// The longest message that fits both sides' buffers.
    message_len: usize,
    credits: u32,
    owed: u32,
    in_flight: u32,
    unsignalled: u32,
    /// How many send buffers it holds.
    held: u32,
    awaited: VecDeque<Awaited>,
    /// The calls of `age` that the oldest of those has been first in line for.
    age: u32,
    /// The bits that the peer's greetings had.
    wishes: u32,
    /// Where our probes write, if our card needs that.
    spot: Option<Piece>,
    owes_probe: bool,
    /// The card has reported an error, and so has stopped the pair.
    pub is_stopped: bool,
}

impl<A: Adapter> Channel<A> {
    /// Makes a queue pair that `shares` the receive queue, or else posts buffers of its own.
    pub fn new(card: &mut Card<A>, tuning: &Tuning, shares: bool) -> Result<Self> {
        let depth = tuning.slots;
        let mut awaited = VecDeque::new();
        awaited.try_reserve_exact(depth as usize)?;
        let ((pair, facts), own_buffers) = match shares {
            true => (card.adapter.create_sharing_pair(depth)?, None),
            false => Self::with_buffers(card, tuning).map(|(pair, all)| (pair, Some(all)))?,
        };
        Ok(Self {
            pair,
            facts,
            own_buffers,
            depth,
            next_arrival: 0,
            message_len: MIN_SLOT_SIZE,
            credits: MIN_SLOTS,
            owed: depth - MIN_SLOTS,
            in_flight: 0,
            unsignalled: 0,
            held: 0,
            awaited,
            age: 0,
            wishes: 0,
            spot: None,
            owes_probe: false,
            is_stopped: false,
        })
    }

    fn with_buffers(
        card: &mut Card<A>,
        tuning: &Tuning,
    ) -> Result<((A::Pair, PairFacts), Buffers)> {
        let (depth, size, adapter) = (tuning.slots, tuning.slot_size, &mut card.adapter);
        let buffers = Buffers::new(adapter, size, depth, Access::empty())?;
        let (mut pair, facts) = match adapter.create_pair(depth) {
            Ok(created) => created,
            Err(error) => {
                buffers.free(adapter);
                return Err(error);
            }
        };
        for index in 0..depth {
            // SAFETY: the buffers outlive the pair, whose queue holds `depth` buffers.
            unsafe { adapter.post_receive(&mut pair, buffers.piece(index, size)) };
        }
        Ok(((pair, facts), buffers))
    }

    /// See [`Adapter::insist_on_end`].
    pub fn insist_on_end(&self, card: &mut Card<A>) {
        if !self.is_stopped {
            card.adapter.insist_on_end(&self.pair);
        }
    }

    pub fn destroy(self, card: &mut Card<A>, pool: &mut SendBuffers) {
        card.destroy_pair(self.pair, self.facts.number, self.in_flight);
        (self.own_buffers.into_iter()).for_each(|it| it.free(&mut card.adapter));
        for awaited in self.awaited {
            if let Held::Buffer(index) = awaited.held {
                pool.give(index);
            }
        }
    }

    #[inline]
    pub fn number(&self) -> u32 {
        self.facts.number
    }

    pub fn shares(&self) -> bool {
        self.own_buffers.is_none()
    }

    pub fn peer_takes_notes(&self) -> bool {
        self.wishes & TAKES_NOTES != 0
    }

    pub fn peer_needs_spot(&self) -> bool {
        self.wishes & NEEDS_SPOT != 0
    }

    pub fn set_spot(&mut self, spot: Piece) {
        self.spot = Some(spot);
    }

    /// Takes note of the size of the peer's buffers.
    pub fn agree(&mut self, theirs: u64, ours: usize) {
        self.message_len = theirs.clamp(MIN_SLOT_SIZE as u64, ours as u64) as usize;
    }

    /// Whether the send queue and the completion queue have room.
    #[inline]
    pub fn has_room(&self, card: &mut Card<A>) -> bool {
        self.in_flight < self.depth && card.room.admits(self.awaited.is_empty())
    }

    /// Whether the peer's card has taken everything.
    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// Adds a request, for which there is room. With something `held`, it is signalled.
    ///
    /// # Safety
    /// The memory that `work` names stays valid until `complete` or `destroy` ends it.
    #[inline]
    pub unsafe fn post(&mut self, card: &mut Card<A>, work: Work<'_>, held: Option<Held>) {
        self.in_flight += 1;
        self.unsignalled += 1;
        card.room.take(1);
        // A full queue must have a completion to wait for.
        let is_due = self.unsignalled >= self.depth / 2 || card.room.is_tight();
        let held = held.or(is_due.then_some(Held::Nothing));
        if let Some(held) = held {
            let covers = core::mem::take(&mut self.unsignalled);
            self.awaited.push_back(Awaited { covers, held });
        }
        // SAFETY: the caller's promise.
        unsafe { card.adapter.post(&mut self.pair, work, held.is_some()) };
    }

    #[inline]
    pub fn announce(&mut self, card: &mut Card<A>) {
        card.adapter.announce(&mut self.pair);
    }

    /// Accounts for a send completion, and returns what it held.
    #[inline]
    pub fn complete(&mut self, card: &mut Card<A>, pool: &mut SendBuffers) -> Result<Held> {
        let awaited = self.awaited.pop_front();
        let awaited = awaited.ok_or_else(|| error!(Protocol, "the card completed a send twice"))?;
        self.in_flight -= awaited.covers;
        card.room.give(awaited.covers);
        self.age = 0;
        if let Held::Buffer(index) = awaited.held {
            self.held -= 1;
            pool.give(index);
        }
        Ok(awaited.held)
    }

    /// Returns how many earlier calls found it waiting for the completion that it still waits for.
    pub fn age(&mut self) -> u32 {
        let age = self.age;
        self.age = age.saturating_add((!self.awaited.is_empty()).into());
        age
    }

    /// Makes sure that a completion will come, which tells whether the peer's card is there.
    pub fn probe(&mut self, card: &mut Card<A>, pools: &Pools) {
        self.owes_probe = false;
        if !self.awaited.is_empty() {
            return;
        }
        let work = match (card.abilities.needs_spot, self.spot) {
            _ if !self.has_room(card) => None,
            (false, _) => Some(Work::Probe),
            (true, Some(remote)) => Some(Work::Transfer {
                direction: Direction::Write,
                local: pools.filler(),
                remote,
            }),
            (true, None) => (self.credits > KEPT_FROM_BYTES).then(|| Work::Inline {
                immediate: self.spend(Kind::Bytes),
                parts: [&[], &[]],
            }),
        };
        match work {
            // SAFETY: the filler outlives the pair, and the others name no memory.
            Some(work) => unsafe { self.post(card, work, Some(Held::Nothing)) },
            None => self.owes_probe = true,
        }
        self.announce(card);
    }

    #[inline]
    pub fn probe_if_owed(&mut self, card: &mut Card<A>, pools: &Pools) {
        if self.owes_probe {
            self.probe(card, pools);
        }
    }

    #[inline]
    fn may_send(&self, card: &mut Card<A>, kept: u32) -> bool {
        self.credits > kept && self.has_room(card)
    }

    /// Spends a credit, and returns the immediate word of the message that it pays for.
    #[inline]
    fn spend(&mut self, kind: Kind) -> u32 {
        self.credits -= 1;
        (kind as u32) << KIND_SHIFT | core::mem::take(&mut self.owed)
    }

    #[inline]
    fn post_inline(
        &mut self,
        card: &mut Card<A>,
        kind: Kind,
        parts: [&[u8]; 2],
        held: Option<Held>,
    ) {
        let immediate = self.spend(kind);
        // SAFETY: the bytes are copied.
        unsafe { self.post(card, Work::Inline { immediate, parts }, held) };
        self.announce(card);
    }

    /// A send buffer, if a message may leave now.
    #[inline]
    fn take_buffer(&self, card: &mut Card<A>, pool: &mut SendBuffers) -> Option<u32> {
        let may_send = self.may_send(card, KEPT_FROM_BYTES);
        may_send.then(|| pool.take(self.held, &mut card.room))?
    }

    #[inline]
    fn post_buffer(&mut self, card: &mut Card<A>, immediate: u32, index: u32, local: Piece) {
        self.held += 1;
        // SAFETY: the buffer stays out of the pool, which outlives the pair, until it completes.
        unsafe {
            self.post(
                card,
                Work::Send { immediate, local },
                Some(Held::Buffer(index)),
            )
        };
        self.announce(card);
    }

    /// Sends at most [`MIN_SLOT_SIZE`] bytes as one message, or nothing.
    #[inline]
    pub fn send(
        &mut self,
        card: &mut Card<A>,
        pool: &mut SendBuffers,
        kind: Kind,
        parts: [&[u8]; 2],
    ) -> bool {
        let len = parts[0].len() + parts[1].len();
        if len <= self.facts.inline && self.may_send(card, KEPT_FROM_BYTES) {
            self.post_inline(card, kind, parts, None);
        } else if len <= self.message_len
            && let Some(index) = self.take_buffer(card, pool)
        {
            pool.buffers.fill(index, 0, parts[0]);
            pool.buffers.fill(index, parts[0].len(), parts[1]);
            let immediate = self.spend(kind);
            self.post_buffer(card, immediate, index, pool.buffers.piece(index, len));
        } else {
            return false;
        }
        true
    }

    /// Sends as much of `parts` as there are credits and buffers for.
    pub fn write(&mut self, card: &mut Card<A>, pool: &mut SendBuffers, parts: &[&[u8]]) -> usize {
        let mut parts = parts.iter().copied().filter(|part| !part.is_empty());
        let (mut rest, mut written) = (parts.next(), 0);
        while rest.is_some()
            && let Some(index) = self.take_buffer(card, pool)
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
            // The card sends this buffer while we fill the next.
            let immediate = self.spend(Kind::Bytes);
            self.post_buffer(card, immediate, index, pool.buffers.piece(index, len));
            written += len;
        }
        written
    }

    /// Sends a greeting, if there is room.
    pub fn greet(
        &mut self,
        card: &mut Card<A>,
        pool: &mut SendBuffers,
        greeting: &Greeting,
    ) -> bool {
        let Some(index) = self.take_buffer(card, pool) else {
            return false;
        };
        pool.buffers.fill(index, 0, greeting.as_bytes());
        let spot = if card.abilities.needs_spot {
            NEEDS_SPOT
        } else {
            0
        };
        let immediate = self.spend(Kind::Greeting) | TAKES_NOTES | spot;
        self.post_buffer(
            card,
            immediate,
            index,
            pool.buffers.piece(index, Greeting::LEN),
        );
        true
    }

    /// Sends the last message, if there is room.
    pub fn say_goodbye(&mut self, card: &mut Card<A>) -> bool {
        let possible = self.may_send(card, 0);
        if possible {
            self.post_inline(card, Kind::Goodbye, [&[], &[]], Some(Held::Nothing));
        }
        possible
    }

    /// Returns credits in a message of their own, if many have found no other to travel with.
    #[inline]
    pub fn return_credits(&mut self, card: &mut Card<A>) {
        if self.owed >= self.depth / 2 && self.may_send(card, KEPT_FROM_RETURNS) {
            self.post_inline(card, Kind::Bytes, [&[], &[]], None);
        }
    }

    /// Lends `take` the message that a receive completion reported. A buffer of the pair's own is
    /// then posted again, and a shared one is left to the caller.
    #[inline]
    pub fn receive<T>(
        &mut self,
        card: &mut Card<A>,
        pools: &Pools,
        (len, immediate, shared): Arrival,
        take: impl FnOnce(Kind, &[u8]) -> T,
    ) -> Result<T> {
        let kinds = [Kind::Bytes, Kind::Greeting, Kind::Goodbye, Kind::Note];
        let kind = kinds.get((immediate >> KIND_SHIFT) as usize);
        let buffer = match &self.own_buffers {
            Some(own) => Some((own, self.next_arrival)),
            None => pools.shared.as_ref().zip(shared),
        };
        // SAFETY: the buffer has completed, as a pair's own do in order, and is posted again later.
        let bytes = buffer.and_then(|(all, index)| unsafe { all.bytes(index, len as usize) });
        let (Some(&kind), Some(bytes), true) = (kind, bytes, self.owed < self.depth) else {
            return Err(error!(
                Protocol,
                "a message of {len} bytes marked {immediate:#010x} is malformed or has no credit"
            ));
        };
        let taken = take(kind, bytes);

        if let Some(own) = &self.own_buffers {
            let buffer = own.piece(self.next_arrival, own.size());
            // SAFETY: the buffers outlive the pair, and the buffer has just left its queue.
            unsafe { card.adapter.post_receive(&mut self.pair, buffer) };
            self.next_arrival += 1;
            if self.next_arrival == self.depth {
                self.next_arrival = 0;
            }
        }
        self.wishes |= immediate & (TAKES_NOTES | NEEDS_SPOT);
        self.credits = self.credits.saturating_add(immediate & CREDIT_MASK);
        self.owed += 1;
        Ok(taken)
    }
}
