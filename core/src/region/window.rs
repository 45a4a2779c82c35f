//! Regions that peers on the same host map. A page in front of the data describes them.

use alloc::boxed::Box;
use core::sync::atomic::{AtomicU64, Ordering};

use super::{Bounds, Rights};
use crate::memory::{SharedMemory, Span};

#[repr(C)]
struct Header {
    /// 1 from when the rest is written until revocation.
    live: AtomicU64,
    key: AtomicU64,
    base: AtomicU64,
    len: AtomicU64,
    rights: AtomicU64,
}

/// One process's mapping of a window.
pub(crate) struct Window {
    memory: Box<dyn SharedMemory>,
    span: Span,
}

impl Window {
    /// The bytes in front of the data: a page, so that the data is aligned for anything.
    pub const OVERHEAD: usize = 4096;

    pub fn new(memory: Box<dyn SharedMemory>) -> Option<Self> {
        let span = memory.span();
        (span.len >= Self::OVERHEAD).then_some(Self { memory, span })
    }

    pub fn memory(&self) -> &dyn SharedMemory {
        self.memory.as_ref()
    }

    #[inline(always)]
    pub fn data(&self) -> Span {
        self.span.skip(Self::OVERHEAD)
    }

    pub fn publish(&self, key: u64, bounds: Bounds) {
        let header = self.header();
        header.key.store(key, Ordering::Relaxed);
        header.base.store(bounds.base, Ordering::Relaxed);
        header.len.store(bounds.len, Ordering::Relaxed);
        header
            .rights
            .store(bounds.rights.bits().into(), Ordering::Relaxed);
        // Pairs with the acquire in `is_live`.
        header.live.store(1, Ordering::Release);
    }

    /// The key and the bounds that the owner published, if they fit the mapping.
    pub fn published(&self) -> Option<(u64, Bounds)> {
        let header = self.is_live().then(|| self.header())?;
        let bounds = Bounds {
            base: header.base.load(Ordering::Relaxed),
            len: header.len.load(Ordering::Relaxed),
            rights: Rights::from_bits_truncate(header.rights.load(Ordering::Relaxed) as u8),
        };
        (bounds.len <= self.data().len as u64).then(|| (header.key.load(Ordering::Relaxed), bounds))
    }

    #[inline(always)]
    pub fn is_live(&self) -> bool {
        self.header().live.load(Ordering::Acquire) == 1
    }

    /// A forked child leaves its parent's window as it is.
    pub fn revoke(&self) {
        if !self.memory.is_inherited() {
            self.header().live.store(0, Ordering::SeqCst);
        }
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the mapping is page aligned, longer than a header and lives as long as `self`.
        unsafe { &*self.span.start.cast() }
    }
}
