//! The completion ring of every generation.

use super::{Bus, Generation, Record, Slots, register};
use crate::mmio::fence;
use crate::{Result, error};

/// The length of a completion. In a slot of 64 bytes it is the second half.
pub const COMPLETION_LEN: usize = 32;

const OWNER: u8 = 0x80;
const INDEX_MASK: u32 = 0xff_ffff;
const TAVOR_CONSUMED: u32 = 1 << 24;
/// Asks for an event on any completion.
const NOTIFY: u32 = 2;
const ARBEL_ARM_RECORD: u32 = 2 << 5;

/// A completion queue, as a kernel made it.
pub struct CompletionMemory {
    /// The card's number for it.
    pub number: u32,
    /// Its ring.
    pub slots: Slots,
    /// The record of entries consumed. Tavor has none.
    pub consumed: Option<Record>,
    /// The record of the last request for an event. Tavor has none.
    pub arm: Option<Record>,
}

enum Records {
    Tavor,
    Arbel { consumed: Record, arm: Record },
    Hermon { consumed: Record, arm: Record },
}

/// Takes completions from a card.
pub struct CompletionRing {
    slots: Slots,
    number: u32,
    records: Records,
    consumed: u32,
    /// How many of those the card knows to be consumed.
    released: u32,
    /// One more than the number of events so far.
    sequence: u32,
}

impl CompletionRing {
    /// Takes over a queue that nothing has completed on.
    pub fn new(generation: Generation, memory: CompletionMemory) -> Result<Self> {
        let stride = memory.slots.stride();
        if stride != COMPLETION_LEN && (generation, stride) != (Generation::Hermon, 64) {
            return Err(error!(
                Unsupported,
                "{generation:?} has no completions of {stride} bytes"
            ));
        }
        let records = match generation {
            Generation::Tavor => Records::Tavor,
            Generation::Arbel => Records::Arbel {
                consumed: Record::required(memory.consumed, false)?,
                arm: Record::required(memory.arm, true)?,
            },
            Generation::Hermon => {
                let consumed = Record::required(memory.consumed, false)?;
                let arm = Record::required(memory.arm, false)?;
                arm.set(1 << 28);
                Records::Hermon { consumed, arm }
            }
        };
        for n in 0..memory.slots.count() {
            memory.slots.store(n, stride - 1, OWNER);
        }
        Ok(Self {
            slots: memory.slots,
            number: memory.number,
            records,
            consumed: 0,
            released: 0,
            sequence: 1,
        })
    }

    /// How many completions may wait in it.
    pub fn capacity(&self) -> u32 {
        self.slots.count() - 1
    }

    #[inline]
    fn is_ready(&self, n: u32) -> bool {
        let owner = self.slots.load::<u8>(n, self.slots.stride() - 1) & OWNER != 0;
        let ready = match self.records {
            Records::Hermon { .. } => owner == self.slots.is_odd_lap(n),
            _ => !owner,
        };
        if ready {
            fence::from_device();
        }
        ready
    }

    /// Copies out the next completion. Its slot stays ours until `release`.
    #[inline]
    pub fn take(&mut self) -> Option<[u8; COMPLETION_LEN]> {
        let n = self.consumed;
        if !self.is_ready(n) {
            return None;
        }
        let start = self.slots.stride() - COMPLETION_LEN;
        let words: [u64; 4] = core::array::from_fn(|at| self.slots.load(n, start + 8 * at));
        fence::from_device();
        if !matches!(self.records, Records::Hermon { .. }) {
            self.slots.store(n, COMPLETION_LEN - 1, OWNER);
        }
        self.consumed = n.wrapping_add(1);
        Some(zerocopy::transmute!(words))
    }

    /// Gives the card back the slots of what was taken.
    #[inline]
    pub fn release(&mut self, bus: &impl Bus) {
        let count = self.consumed.wrapping_sub(self.released);
        if count == 0 {
            return;
        }
        self.released = self.consumed;
        match &self.records {
            Records::Hermon { consumed, .. } => consumed.set(self.consumed & INDEX_MASK),
            Records::Arbel { consumed, .. } => {
                bus.barrier();
                consumed.set(self.consumed);
            }
            Records::Tavor => {
                bus.barrier();
                let words = [TAVOR_CONSUMED | self.number, count - 1];
                bus.ring(register::COMPLETION, words);
            }
        }
    }

    /// Renumbers the waiting completions of a destroyed queue pair as those of pair 0, which is
    /// never a user's, so that a new pair with its number does not get them.
    pub fn disown(&mut self, pair: u32) {
        let first_word = (self.slots.stride() - COMPLETION_LEN) / 4;
        let waiting = (0..self.slots.count()).map(|ahead| self.consumed.wrapping_add(ahead));
        for n in waiting.take_while(|&n| self.is_ready(n)) {
            if self.slots.word(n, first_word) & INDEX_MASK == pair {
                self.slots.set_word(n, first_word, 0);
            }
        }
    }

    /// Asks for one event, when there is a completion beyond those taken.
    pub fn arm(&mut self, bus: &impl Bus) {
        let sequence = self.sequence & 3;
        let command = sequence << 28 | NOTIFY << 24;
        let words = match &self.records {
            Records::Tavor => [NOTIFY << 24 | self.number, u32::MAX],
            Records::Arbel { arm, .. } => {
                let request = self.number << 8 | ARBEL_ARM_RECORD | sequence << 3 | NOTIFY;
                arm.set_both([self.consumed, request]);
                [command | self.number, self.consumed]
            }
            Records::Hermon { arm, .. } => {
                arm.set(command | self.consumed & INDEX_MASK);
                [command | self.number, self.consumed & INDEX_MASK]
            }
        };
        bus.barrier();
        bus.ring(register::COMPLETION, words);
    }

    /// Notes that the event came. The card ignores a request that repeats an earlier one's number.
    pub fn notified(&mut self) {
        self.sequence = self.sequence.wrapping_add(1);
    }
}
