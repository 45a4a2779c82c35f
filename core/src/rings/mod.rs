//! Work and completion rings, doorbells and BlueFlame, as Mellanox cards define them.
//!
//! This module knows in which order a card must see stores, and who owns which slot. What the
//! entries ask for is the device's business. All that a card reads or writes is big-endian.

mod blueflame;
mod chained;
mod completion;
mod doorbell;
mod entry;
mod owned;
mod receive;

pub use blueflame::Page;
pub use chained::ChainedRing;
pub use completion::{COMPLETION_LEN, CompletionMemory, CompletionRing};
pub use doorbell::{Bus, MappedBus, Record, register};
pub use entry::{CHUNK, Entry, MAX_ENTRY, UNIT};
pub use owned::OwnedRing;
pub use receive::{INVALID_KEY, ReceiveRing};

use crate::mmio::{Dma, Region, Word};
use crate::{Result, error};

/// A family of cards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    /// InfiniHost, and InfiniHost III in its compatibility mode.
    Tavor,
    /// InfiniHost III without memory of its own.
    Arbel,
    /// ConnectX to ConnectX-3.
    Hermon,
}

/// The memory of a ring: a power of two of slots, each a power of two of bytes.
pub struct Slots {
    memory: Region<Dma>,
    count: u32,
    stride: usize,
    base: u32,
}

impl Slots {
    /// Checks what a kernel reported. Tavor and Arbel know the first slot by the address `base`.
    pub fn new(memory: Region<Dma>, count: u32, stride: usize, base: u32) -> Result<Self> {
        let len = stride.saturating_mul(count as usize);
        let aligned = memory.at::<u64>(0).is_some();
        if !(count.is_power_of_two() && stride.is_power_of_two() && stride >= UNIT && aligned) {
            return Err(error!(
                Protocol,
                "a card's ring cannot have {count} slots of {stride} bytes"
            ));
        }
        Ok(Self {
            memory: memory.part(0, len)?,
            count,
            stride,
            base,
        })
    }

    /// The number of slots.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The length of a slot.
    pub fn stride(&self) -> usize {
        self.stride
    }

    fn require_stride(&self, least: usize) -> Result<()> {
        match self.stride {
            stride if stride >= least => Ok(()),
            stride => Err(error!(
                Protocol,
                "this ring needs slots of {least} bytes, not {stride}"
            )),
        }
    }

    /// Where entry number `n` lies. Entries are numbered from 0, across laps.
    #[inline]
    fn offset(&self, n: u32) -> usize {
        (n & (self.count - 1)) as usize * self.stride
    }

    #[inline]
    fn address(&self, n: u32) -> u32 {
        self.base.wrapping_add(self.offset(n) as u32)
    }

    #[inline]
    fn is_odd_lap(&self, n: u32) -> bool {
        n & self.count != 0
    }

    // Every caller stays within a stride that its constructor checked, so these always hit.
    #[inline]
    fn load<T: Word>(&self, n: u32, at: usize) -> T {
        let word = self.memory.at::<T>(self.offset(n) + at);
        word.map_or(T::new_zeroed(), |word| word.read())
    }

    #[inline]
    fn store<T: Word>(&self, n: u32, at: usize, value: T) {
        if let Some(word) = self.memory.at::<T>(self.offset(n) + at) {
            word.write(value);
        }
    }

    #[inline]
    fn word(&self, n: u32, index: usize) -> u32 {
        u32::from_be(self.load(n, 4 * index))
    }

    #[inline]
    fn set_word(&self, n: u32, index: usize, value: u32) {
        self.store(n, 4 * index, value.to_be());
    }

    #[inline]
    fn copy_in(&self, n: u32, at: usize, bytes: &[u8]) {
        let fits = self.memory.copy_in(self.offset(n) + at, bytes);
        debug_assert!(fits);
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests;
