//! What a port brings, and the platform that is made of it.

use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicU64, Ordering};

use siphasher::sip::SipHasher24;
use spin::Once;
use tagwire_core::{Error, ErrorKind, Instant, Platform, Result};

use crate::heap;

const LEAST_MEMORY: usize = 64 << 10;

/// All that tagwire needs to know of the machine under it.
pub struct Machine {
    /// The [`Heap`](crate::Heap), from which cards get their memory too.
    pub memory: &'static mut [MaybeUninit<u8>],
    /// Nanoseconds on a clock that never goes back.
    pub now: fn() -> u64,
    /// Bits that no one can predict, and that differ with each boot and between machines.
    pub seed: [u8; 16],
    /// The address at which cards reach a byte of `memory`.
    pub to_physical: fn(*const u8) -> u64,
    /// Makes so many bytes of a card, from a physical address, readable and writable for good.
    /// Returns where they are, or null if it cannot.
    pub map: fn(u64, usize) -> *mut u8,
    /// Called between the polls of a wait that has lasted a while: [`core::hint::spin_loop`], or
    /// a scheduler's yield.
    pub relax: fn(),
}

/// A machine that has started, less its memory.
pub struct Started {
    now: fn() -> u64,
    relax: fn(),
    pub to_physical: fn(*const u8) -> u64,
    pub map: fn(u64, usize) -> *mut u8,
    /// Random words are the hashes of a count, keyed by the seed.
    generator: SipHasher24,
    drawn: AtomicU64,
}

static STARTED: Once<Started> = Once::new();

impl Machine {
    /// Makes this the machine of the image. Call it once, before anything is allocated.
    ///
    /// # Safety
    /// `to_physical` and `map` do what their descriptions say. If a card is used, `memory` is
    /// contiguous as cards see it too, and coherent with them.
    pub unsafe fn start(self) -> Result<()> {
        let invalid = |why| Err(Error::new(ErrorKind::Invalid, why));
        if self.memory.len() < LEAST_MEMORY {
            return invalid("the machine's memory is under 64 KiB");
        }
        if self.seed == [0; 16] {
            return invalid("the machine's seed is all zeros; it must be random");
        }
        let mut outcome = invalid("the machine has been started already");
        STARTED.call_once(|| {
            heap::start(self.memory);
            outcome = Ok(());
            Started {
                now: self.now,
                relax: self.relax,
                to_physical: self.to_physical,
                map: self.map,
                generator: SipHasher24::new_with_key(&self.seed),
                drawn: AtomicU64::new(0),
            }
        });
        outcome
    }
}

pub fn started() -> Result<&'static Started> {
    let why = "the machine has not been started";
    STARTED.get().ok_or(Error::new(ErrorKind::Invalid, why))
}

impl Platform for &Started {
    fn now(&self) -> Instant {
        Instant((self.now)())
    }

    fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        for piece in bytes.chunks_mut(8) {
            let count = self.drawn.fetch_add(1, Ordering::Relaxed);
            let word = self.generator.hash(&count.to_le_bytes());
            piece.copy_from_slice(&word.to_le_bytes()[..piece.len()]);
        }
        Ok(())
    }

    fn yield_now(&self) {
        (self.relax)();
    }

    fn sleep(&self, _until: Instant) {
        (self.relax)();
    }
}
