//! Registered buffers of one size.

use alloc::vec::Vec;

use tagwire_core::Result;
use tagwire_core::mmio::{Dma, Region, Scratch};

use super::{Access, Piece, Registrar, Registration};

const CACHE_LINE: usize = 64;

/// A run of buffers under one registration, which its owner ends with `free`.
pub(super) struct Buffers {
    memory: Region<Dma>,
    size: usize,
    registration: Registration,
}

impl Buffers {
    /// Buffers of `size` bytes, as many as `len` bytes hold. The last may be short.
    pub fn new(card: &mut impl Registrar, size: usize, len: usize) -> Result<Self> {
        // SAFETY: each buffer belongs either to the card or to the device's one thread.
        let memory: Region<Dma> = unsafe { Scratch::new(len + CACHE_LINE)?.region() };
        let memory = memory.part(memory.span().start.align_offset(CACHE_LINE), len)?;
        // SAFETY: `free` deregisters the memory before it drops it.
        let registration = unsafe { card.register(memory.span(), Access::LOCAL_WRITE)? };
        Ok(Self {
            memory,
            size,
            registration,
        })
    }

    pub fn free(self, card: &mut impl Registrar) {
        card.deregister(self.registration);
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The first `len` bytes of a buffer.
    #[inline]
    pub fn piece(&self, index: u32, len: usize) -> Piece {
        Piece {
            address: (self.memory.span().start as usize + index as usize * self.size) as u64,
            len: len as u32,
            key: self.registration.local_key,
        }
    }

    /// Stores `bytes` from offset `at` of a buffer that has room for them.
    #[inline]
    pub fn fill(&self, index: u32, at: usize, bytes: &[u8]) {
        let fits = self.memory.copy_in(index as usize * self.size + at, bytes);
        debug_assert!(fits && at + bytes.len() <= self.size);
    }

    /// The first `len` bytes of a buffer, unless it is shorter.
    ///
    /// # Safety
    /// The card has completed the buffer, and does not get it back while the bytes are lent.
    #[inline]
    pub unsafe fn bytes(&self, index: u32, len: usize) -> Option<&[u8]> {
        // SAFETY: the caller's promise.
        unsafe { self.memory.bytes(index as usize * self.size, self.size) }?.get(..len)
    }
}

/// The send buffers that all links share. A send ends without the peer's help, so none is held
/// for long.
pub(super) struct SendBuffers {
    pub buffers: Buffers,
    pub free: Vec<u32>,
}

impl SendBuffers {
    pub fn new(card: &mut impl Registrar, size: usize, count: u32) -> Result<Self> {
        let mut free = Vec::new();
        free.try_reserve_exact(count as usize)?;
        free.extend(0..count);
        let buffers = Buffers::new(card, size, size * count as usize)?;
        Ok(Self { buffers, free })
    }
}
