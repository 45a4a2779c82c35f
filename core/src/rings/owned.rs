//! Hermon's send ring, in which an owner bit hands each entry over.

use super::{Bus, CHUNK, Entry, Page, Slots, UNIT, register};
use crate::{Result, error};

const OWNER: u32 = 1 << 31;
/// In the first word of a chunk, this tells the prefetcher that the chunk is not written yet.
const STAMP: u32 = u32::MAX;
/// How many bytes the card reads ahead of the entry that it runs.
const PREFETCH: usize = 2048;

/// A send ring of Hermon.
pub struct OwnedRing {
    slots: Slots,
    pair: u32,
    spare: u32,
    posted: u32,
    announced: u32,
    /// The length of the last entry in whole chunks, if BlueFlame may carry it.
    copy_len: Option<usize>,
}

impl OwnedRing {
    /// How many slots must lie unused ahead of the last entry.
    pub const fn spare(stride: usize) -> u32 {
        (PREFETCH / stride) as u32 + 1
    }

    /// Prepares the ring of queue pair `pair`. A kernel may ask for more `headroom` than usual.
    pub fn new(slots: Slots, pair: u32, headroom: u32) -> Result<Self> {
        slots.require_stride(CHUNK)?;
        let (count, spare) = (slots.count(), Self::spare(slots.stride()).max(headroom));
        if spare >= count {
            return Err(error!(
                Protocol,
                "a send ring of {count} slots cannot keep {spare} spare"
            ));
        }
        let ring = Self {
            slots,
            pair,
            spare,
            posted: 0,
            announced: 0,
            copy_len: None,
        };
        for n in 0..count {
            ring.slots.set_word(n, 0, OWNER);
            ring.slots
                .set_word(n, 1, (ring.slots.stride() / UNIT) as u32 & 0x3f);
            ring.stamp(n);
        }
        Ok(ring)
    }

    /// How many entries may be incomplete at a time.
    pub fn capacity(&self) -> u32 {
        self.slots.count() - self.spare
    }

    /// Hands an entry over. The card may run it at once, but need not before `announce`.
    #[inline]
    pub fn post(&mut self, bus: &impl Bus, entry: &Entry) {
        let (n, slots) = (self.posted, &self.slots);
        let chunks = &entry.bytes.as_chunks::<CHUNK>().0[..entry.len.div_ceil(CHUNK)];
        // The first word of a chunk makes the rest valid, and that of the first chunk the entry.
        for (index, chunk) in chunks.iter().enumerate() {
            slots.copy_in(n, index * CHUNK + 4, &chunk[4..]);
        }
        slots.set_word(n, 1, entry.units());
        bus.barrier();
        if chunks.len() > 1 {
            for (index, &[a, b, c, d, ..]) in chunks.iter().enumerate().skip(1) {
                slots.store(n, index * CHUNK, u32::from_ne_bytes([a, b, c, d]));
            }
            bus.barrier();
        }
        let owner = if slots.is_odd_lap(n) { OWNER } else { 0 };
        slots.set_word(n, 0, owner | u32::from(entry.opcode));

        self.stamp(n.wrapping_add(self.spare));
        self.posted = n.wrapping_add(1);
        self.copy_len = (entry.self_contained && entry.len > UNIT).then_some(chunks.len() * CHUNK);
    }

    /// Tells the card of what was posted: by BlueFlame if that is one entry that fits.
    #[inline]
    pub fn announce<B: Bus>(&mut self, page: &Page<B>) {
        let first = core::mem::replace(&mut self.announced, self.posted);
        let slots = &self.slots;
        match (self.posted.wrapping_sub(first), self.copy_len) {
            (0, _) => {}
            (1, Some(len)) if len <= page.blueflame_len() => {
                slots.set_word(first, 0, slots.word(first, 0) | (first & 0xffff) << 8);
                slots.set_word(first, 1, slots.word(first, 1) | self.pair << 8);
                page.blueflame((0..len / 8).map(|index| slots.load(first, 8 * index)));
            }
            _ => {
                page.bus().barrier();
                page.bus().ring_word(register::HERMON_SEND, self.pair << 8);
            }
        }
    }

    #[inline]
    fn stamp(&self, n: u32) {
        for chunk in 1..self.slots.stride() / CHUNK {
            self.slots.store(n, chunk * CHUNK, STAMP);
        }
    }
}
