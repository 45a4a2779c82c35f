//! Host memory as a card sees it: what is there now, and what was there at the last fence.

use alloc::vec::Vec;

use tagwire_core::Result;
use tagwire_core::memory::try_vec;
use tagwire_core::mmio::{Dma, Region, Scratch};
use tagwire_core::rings::{Record, Slots};

/// The big-endian word at byte `at`.
pub(super) fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(core::array::from_fn(|byte| bytes[at + byte]))
}

pub(super) fn double_word(bytes: &[u8], at: usize) -> u64 {
    u64::from(word(bytes, at)) << 32 | u64::from(word(bytes, at + 4))
}

fn host_memory(len: usize) -> Result<Region<Dma>> {
    // SAFETY: owner bits, records and doorbells say whether the driver or the card may use a word.
    unsafe { Scratch::new(len)?.region::<Dma, _>() }.part(0, len)
}

pub(super) struct Ring {
    pub memory: Region<Dma>,
    pub count: u32,
    pub stride: usize,
    base: u32,
    fenced: Vec<u8>,
}

impl Ring {
    pub fn new(count: u32, stride: usize, base: u32) -> Result<Self> {
        let len = count as usize * stride;
        Ok(Self {
            memory: host_memory(len)?,
            count,
            stride,
            base,
            fenced: try_vec(0, len)?,
        })
    }

    /// Moves two unused rings into one block, where each lies at its own address.
    pub fn join(first: &mut Self, second: &mut Self) -> Result<Region<Dma>> {
        let block = host_memory(second.base as usize + second.memory.size())?;
        for ring in [first, second] {
            ring.memory = block.part(ring.base as usize, ring.memory.size())?;
        }
        Ok(block)
    }

    pub fn for_driver(&self) -> Result<Slots> {
        let memory = self.memory.part(0, self.memory.size())?;
        Slots::new(memory, self.count, self.stride, self.base)
    }

    pub fn offset(&self, n: u32) -> usize {
        (n % self.count) as usize * self.stride
    }

    pub fn address(&self, n: u32) -> u32 {
        self.base + self.offset(n) as u32
    }

    pub fn lap(&self, n: u32) -> u32 {
        n / self.count % 2
    }

    fn all(&self) -> &[u8] {
        // SAFETY: only the driver writes a work ring, and this runs within one of its calls.
        unsafe { self.memory.span().bytes() }
    }

    /// The slot of entry `n`. Only the driver's own thread may look.
    pub fn now(&self, n: u32) -> &[u8] {
        &self.all()[self.offset(n)..][..self.stride]
    }

    /// That slot at the last fence.
    pub fn fenced(&self, n: u32) -> &[u8] {
        &self.fenced[self.offset(n)..][..self.stride]
    }

    /// Whether nothing was written since the last fence. Only the driver's own thread may ask.
    pub fn is_fenced(&self) -> bool {
        self.all() == self.fenced
    }

    pub fn fence(&mut self) {
        let copied = self.memory.copy_out(0, &mut self.fenced);
        debug_assert!(copied);
    }
}

/// A doorbell record of two words.
pub(super) struct RecordMemory(pub Region<Dma>);

impl RecordMemory {
    pub fn new() -> Result<Self> {
        host_memory(8).map(Self)
    }

    pub fn for_driver(&self) -> Result<Record> {
        Record::new(&self.0, 0)
    }

    #[cfg(test)]
    pub fn write(&self, word: u32) {
        assert!(self.0.copy_in(0, &word.to_be_bytes()));
    }

    pub fn read(&self, index: usize) -> u32 {
        let word = self.0.at::<u32>(4 * index).map_or(0, |word| word.read());
        tagwire_core::mmio::fence::from_device();
        u32::from_be(word)
    }
}
