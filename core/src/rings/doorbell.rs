//! The two ways to tell a card something: a store to its doorbell page, and a record in memory.

use crate::Result;
use crate::mmio::{Dma, Region, Register, Uncached, WriteCombining, WriteOnly, fence};

/// Offsets in the doorbell page (the UAR).
pub mod register {
    /// Announces sends on Tavor and Arbel.
    pub const SEND: usize = 0x10;
    /// Announces sends on Hermon.
    pub const HERMON_SEND: usize = 0x14;
    /// Announces receives on Tavor.
    pub const RECEIVE: usize = 0x18;
    /// Arms a completion queue and, on Tavor, frees its entries.
    pub const COMPLETION: usize = 0x20;
}

/// Every fence and every store that reaches a card other than through memory. A model implements
/// it in order to see them, and their order.
pub trait Bus: Send + Sync {
    /// [`fence::to_device`].
    fn barrier(&self);

    /// [`fence::flush_combined`].
    fn flush(&self);

    /// Stores one word in the doorbell page.
    fn ring_word(&self, register: usize, word: u32);

    /// Stores two words in the doorbell page, at once.
    fn ring(&self, register: usize, words: [u32; 2]);

    /// Stores bytes in the BlueFlame page, eight at a time and in ascending order.
    fn combine(&self, offset: usize, words: impl ExactSizeIterator<Item = u64>);
}

/// The pages of a real card.
pub struct MappedBus {
    pub(super) doorbells: Region<Uncached, WriteOnly>,
    pub(super) blueflame: Option<Region<WriteCombining, WriteOnly>>,
    /// Keeps the halves of two threads' doorbells apart where a store has only 32 bits.
    #[cfg(not(target_pointer_width = "64"))]
    pub(super) halves: spin::Mutex<()>,
}

impl Bus for MappedBus {
    #[inline]
    fn barrier(&self) {
        fence::to_device();
    }

    #[inline]
    fn flush(&self) {
        fence::flush_combined();
    }

    #[inline]
    fn ring_word(&self, register: usize, word: u32) {
        if let Some(register) = self.doorbells.at::<u32>(register) {
            register.write(word.to_be());
        }
    }

    #[cfg(target_pointer_width = "64")]
    #[inline]
    fn ring(&self, register: usize, words: [u32; 2]) {
        if let Some(register) = self.doorbells.at::<u64>(register) {
            register.write(join(words));
        }
    }

    #[cfg(not(target_pointer_width = "64"))]
    fn ring(&self, register: usize, words: [u32; 2]) {
        let _alone = self.halves.lock();
        self.ring_word(register, words[0]);
        self.ring_word(register + 4, words[1]);
    }

    #[inline]
    fn combine(&self, offset: usize, words: impl ExactSizeIterator<Item = u64>) {
        let page = self.blueflame.as_ref();
        let stored = page.is_some_and(|page| page.store(offset, words));
        debug_assert!(stored, "`Page::mapped` checked the size");
    }
}

#[inline]
fn join(words: [u32; 2]) -> u64 {
    (u64::from(words[0]) << 32 | u64::from(words[1])).to_be()
}

/// A doorbell record: a word of ordinary memory that the card reads. Arbel's have a second word.
pub struct Record {
    first: Register<u32>,
    both: Option<Register<u64>>,
}

impl Record {
    /// The record at `offset` in `page`.
    pub fn new(page: &Region<Dma>, offset: usize) -> Result<Self> {
        Ok(Self {
            first: page.register(offset)?,
            both: page.register(offset).ok(),
        })
    }

    #[inline]
    pub(super) fn set(&self, word: u32) {
        self.first.write(word.to_be());
    }

    pub(super) fn set_both(&self, words: [u32; 2]) {
        if let Some(both) = &self.both {
            both.write(join(words));
        }
    }

    /// Unwraps a record that the generation cannot do without.
    pub(super) fn required(record: Option<Self>, wide: bool) -> Result<Self> {
        let record = record.filter(|record| !wide || record.both.is_some());
        record.ok_or_else(|| crate::error!(Protocol, "a doorbell record is missing or misaligned"))
    }
}
