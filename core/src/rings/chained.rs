//! The send ring of Tavor and Arbel, in which each entry describes the next.

use super::{Bus, CHUNK, Entry, Generation, Record, Slots, UNIT, register};
use crate::Result;

/// In a link: a doorbell announces the next entry too.
pub(super) const DOORBELLED: u32 = 1 << 7;
/// Arbel's doorbell counts entries in eight bits.
const MAX_BATCH: u32 = 255;

/// A send ring of Tavor or Arbel.
pub struct ChainedRing {
    slots: Slots,
    pair: u32,
    /// Arbel's count of entries.
    record: Option<Record>,
    posted: u32,
    batch: Option<Batch>,
}

/// The first entry that no doorbell has announced.
#[derive(Clone, Copy)]
struct Batch {
    first: u32,
    opcode: u32,
    units: u32,
}

impl ChainedRing {
    /// Prepares the ring of queue pair `pair`. Arbel needs the `record`.
    pub fn new(
        generation: Generation,
        slots: Slots,
        pair: u32,
        record: Option<Record>,
    ) -> Result<Self> {
        slots.require_stride(CHUNK)?;
        let record = match generation {
            Generation::Tavor => None,
            _ => Some(Record::required(record, false)?),
        };
        for n in 0..slots.count() {
            // Arbel prefetches along the links, so they must always lead somewhere.
            let next = record.as_ref().map_or(0, |_| slots.address(n + 1));
            slots.set_word(n, 0, next);
            slots.set_word(n, 1, 0);
        }
        Ok(Self {
            slots,
            pair,
            record,
            posted: 0,
            batch: None,
        })
    }

    /// How many entries may be incomplete at a time.
    pub fn capacity(&self) -> u32 {
        self.slots.count()
    }

    /// Links an entry to the one before. The card may run it at once, but need not before
    /// `announce`.
    pub fn post(&mut self, bus: &impl Bus, entry: &Entry) {
        let n = self.posted;
        if (self.batch).is_some_and(|batch| n.wrapping_sub(batch.first) == MAX_BATCH) {
            self.announce(bus);
        }
        let (opcode, units) = (u32::from(entry.opcode), entry.units());
        let is_tavor = self.record.is_none();
        if is_tavor {
            self.slots.store(n, 0, 0u64);
        }
        let body = &entry.bytes[8..units as usize * UNIT];
        self.slots.copy_in(n, 8, body);

        let previous = n.wrapping_sub(1);
        let doorbelled = !is_tavor || self.batch.is_none();
        let flags = if doorbelled { DOORBELLED } else { 0 };
        self.slots
            .set_word(previous, 0, self.slots.address(n) | opcode);
        // The size is what extends the chain.
        bus.barrier();
        self.slots.set_word(previous, 1, flags | units);

        self.posted = n.wrapping_add(1);
        self.batch.get_or_insert(Batch {
            first: n,
            opcode,
            units,
        });
    }

    /// Tells the card of what was posted.
    pub fn announce(&mut self, bus: &impl Bus) {
        let Some(batch) = self.batch.take() else {
            return;
        };
        bus.barrier();
        let place = match &self.record {
            None => self.slots.address(batch.first),
            Some(record) => {
                record.set(self.posted & 0xffff);
                bus.flush();
                self.posted.wrapping_sub(batch.first) << 24 | (batch.first & 0xffff) << 8
            }
        };
        let words = [place | batch.opcode, self.pair << 8 | batch.units];
        bus.ring(register::SEND, words);
    }
}
