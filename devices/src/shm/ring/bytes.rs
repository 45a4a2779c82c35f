//! Getting bytes into and out of a ring.

use core::marker::PhantomData;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use zerocopy::IntoBytes;

use crate::shm::sync::reading;

/// How many words [`Bytes::copy_out`] takes at a time.
const COPIED_WORDS: usize = 128;

/// Bytes in a ring, which a hostile writer can still change.
#[derive(Clone, Copy)]
pub struct Bytes<'a> {
    start: *const u8,
    len: usize,
    ring: PhantomData<&'a ()>,
}

impl<'a> Bytes<'a> {
    /// # Safety
    /// Each aligned word that holds one of the bytes stays in the ring for `'a`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(super) unsafe fn new(start: *const u8, len: usize) -> Self {
        reading(start, len);
        let ring = PhantomData;
        Self { start, len, ring }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// The bytes, where they lie.
    ///
    /// # Safety
    /// The writer leaves them alone until their room is returned.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn in_place(self) -> &'a [u8] {
        // SAFETY: they are in the ring, and the caller vouches that they do not change.
        unsafe { core::slice::from_raw_parts(self.start, self.len) }
    }

    /// Shows `show` a private copy of the first bytes, and returns its result and the others.
    #[inline]
    pub fn copy_out<T>(self, show: impl FnOnce(&[u8]) -> T) -> (T, Self) {
        let lead = self.start.addr() % 8;
        let len = self.len.min(8 * COPIED_WORDS - lead);
        let first = self.start.wrapping_sub(lead).cast::<AtomicU64>();
        // SAFETY: these are the words that hold the bytes, and atomics may change at any time.
        let shared = unsafe { core::slice::from_raw_parts(first, (lead + len).div_ceil(8)) };
        let mut copy = heapless::Vec::<u64, COPIED_WORDS>::new();
        copy.extend(shared.iter().map(|word| word.load(Relaxed)));
        let rest = Self {
            start: self.start.wrapping_add(len),
            len: self.len - len,
            ..self
        };
        (show(&copy.as_bytes()[lead..][..len]), rest)
    }
}
