//! How the writers of parked rings notify an endpoint.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use tagwire_core::device::Link;
use tagwire_core::memory::SharedMemory;
use tagwire_core::{Result, error};

use super::sync::{AtomicU64, Shared};

const WORDS: usize = if cfg!(loom) { 2 } else { 32 };
/// Links whose numbers differ by this share a bit.
pub const BITS: usize = 64 * WORDS;
const ASLEEP: u64 = 1 << 63;
const _: () = assert!(WORDS <= 32, "`is_marked` reads 32 bits");

/// One per endpoint, mapped by all its peers. A poll reads `summary` alone.
#[derive(Default)]
#[repr(C)]
pub struct Doorbell {
    /// A bit for each word that may have one set, and [`ASLEEP`]. With both in one word, either
    /// the notifier sees the sleeper or the sleeper sees the notifier.
    summary: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl Doorbell {
    /// The doorbell at the start of `memory`.
    ///
    /// # Safety
    /// `memory` outlives the result.
    pub unsafe fn at(memory: &impl SharedMemory) -> Result<Shared<Self>> {
        let span = memory.span();
        if span.len < size_of::<Self>() || !span.start.cast::<Self>().is_aligned() {
            return Err(error!(Protocol, "the peer's doorbell is too small"));
        }
        // SAFETY: it fits, is made of atomics, and lives as long as the caller promised.
        Ok(unsafe { Shared::new(span.start.cast()) })
    }

    /// Marks the owner's `link`, and returns whether the owner must be woken. Every notifier wakes
    /// a sleeper, as the one before may have been stopped on its way to do so.
    #[must_use]
    pub fn notify(&self, link: Link) -> bool {
        let word = link as usize % BITS / 64;
        // Both pair with the acquires in `take_marks`.
        self.words[word].fetch_or(1 << (link % 64), Release);
        self.summary.fetch_or(1 << word, AcqRel) & ASLEEP != 0
    }

    #[inline(always)]
    pub fn is_marked(&self) -> bool {
        self.summary.load(Relaxed) as u32 != 0
    }

    /// Clears the marks, and calls `marked` with the bit of each.
    pub fn take_marks(&self, mut marked: impl FnMut(Link)) {
        let summary = self.summary.fetch_and(ASLEEP, Acquire);
        for word in ones(summary).filter(|word| (*word as usize) < WORDS) {
            ones(self.words[word as usize].swap(0, Acquire))
                .for_each(|bit| marked(word * 64 + bit));
        }
    }

    /// Asks to be woken by the next mark, and returns false if there has been one already.
    pub fn fall_asleep(&self) -> bool {
        self.summary.fetch_or(ASLEEP, AcqRel) & !ASLEEP == 0
    }

    pub fn wake_up(&self) {
        if self.summary.load(Relaxed) & ASLEEP != 0 {
            self.summary.fetch_and(!ASLEEP, Relaxed);
        }
    }
}

/// The positions of the bits that are set.
fn ones(mut word: u64) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros())?;
        word &= word - 1;
        Some(bit)
    })
}
