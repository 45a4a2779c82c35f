//! The receive ring of every generation.

use super::chained::DOORBELLED;
use super::{Bus, CHUNK, Generation, Record, Slots, UNIT, register};
use crate::Result;

/// The key that ends a list of data segments which does not fill its slot.
pub const INVALID_KEY: u32 = 0x100;
/// Tavor needs this bit in every receive link, because of an erratum.
const TAVOR_LINK: u32 = 1;
const WANTS_COMPLETION: u32 = 1 << 3;
/// A Tavor entry is its link and one data segment.
const TAVOR_UNITS: u32 = 2;

/// A ring of entries that each name one buffer.
pub struct ReceiveRing {
    slots: Slots,
    pair: u32,
    /// The count of entries, which Tavor learns from doorbells instead.
    record: Option<Record>,
    /// Where the data segments start in a slot.
    data: usize,
    posted: u32,
}

impl ReceiveRing {
    /// Prepares the ring of queue pair `pair`. Arbel and Hermon need the `record`.
    pub fn new(
        generation: Generation,
        slots: Slots,
        pair: u32,
        record: Option<Record>,
    ) -> Result<Self> {
        let (data, record) = match generation {
            Generation::Tavor => (UNIT, None),
            Generation::Arbel => (UNIT, Some(Record::required(record, false)?)),
            Generation::Hermon => (0, Some(Record::required(record, false)?)),
        };
        slots.require_stride(if data == 0 { UNIT } else { CHUNK })?;
        let units = slots.stride() / UNIT;
        for n in 0..slots.count() {
            for unit in 0..units {
                let segment = [0, INVALID_KEY, 0, 0].map(u32::to_be_bytes);
                slots.copy_in(n, unit * UNIT, segment.as_flattened());
            }
            let link = match generation {
                Generation::Tavor => [slots.address(n + 1) | TAVOR_LINK, 0],
                Generation::Arbel => [slots.address(n + 1), units.min(0x3f) as u32],
                Generation::Hermon => continue,
            };
            slots.copy_in(n, 0, link.map(u32::to_be_bytes).as_flattened());
        }
        Ok(Self {
            slots,
            pair,
            record,
            data,
            posted: 0,
        })
    }

    /// How many entries may be incomplete at a time.
    pub fn capacity(&self) -> u32 {
        self.slots.count()
    }

    /// Gives the card the buffer that a data `segment` names.
    #[inline]
    pub fn post(&mut self, bus: &impl Bus, segment: &[u8; UNIT]) {
        let (n, slots) = (self.posted, &self.slots);
        self.posted = n.wrapping_add(1);
        slots.copy_in(n, self.data, segment);
        if let Some(record) = &self.record {
            bus.barrier();
            return record.set(self.posted & 0xffff);
        }
        slots.set_word(n, 1, DOORBELLED);
        slots.set_word(n, 2, WANTS_COMPLETION);
        slots.set_word(n.wrapping_sub(1), 1, DOORBELLED | TAVOR_UNITS);
        bus.barrier();
        let words = [slots.address(n) | TAVOR_UNITS, self.pair << 8 | 1];
        bus.ring(register::RECEIVE, words);
    }
}
