//! What the two sides of a link share in order to copy together.

use core::ops::Range;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::shm::fabric::RemoteRange;
use crate::shm::sync::{Apart, AtomicU32, AtomicU64};

/// How many transfers of one side the other can help with at once.
pub const JOBS: usize = 8;

/// Part of a segment's header.
#[derive(Default)]
#[repr(C)]
pub struct Board {
    /// The transfers of the segment's writer, with which its reader may help.
    pub claims: Apart<[Claims; JOBS]>,
    pub jobs: [Job; JOBS],
    /// Admits the writer to the reader's private memory.
    pub guard: Apart<CopyGuard>,
}

/// What a helper must know of a transfer. It does not change while the helper holds a claim.
#[derive(Default)]
#[repr(C)]
pub struct Job {
    /// The helper's ticket for its exposed buffer.
    pub exposure: AtomicU64,
    /// The owner's buffer.
    pub address: AtomicU64,
    pub len: AtomicU64,
}

/// Claims are counted in these.
const UNIT: usize = 4096;
const UNIT_BITS: u32 = 30;
const UNITS: u64 = (1 << UNIT_BITS) - 1;
const UNAIDED: u64 = 1 << 61;
const HELPING: u64 = 1 << 62;
const SPOILT: u64 = 1 << 63;

/// The part of a transfer that no one has taken: its first unit, above that the unit after its
/// last, then three flags. The owner takes from the front and the helper from the back, so that
/// each stays in its own page tables and, when buffers are reused, its own cache.
#[derive(Default)]
#[repr(transparent)]
pub struct Claims(AtomicU64);

/// How a transfer stands, for its owner.
///
/// | Standing    | Event                                        | Next                          |
/// |-------------|----------------------------------------------|-------------------------------|
/// | `Unclaimed` | the last part is claimed                     | `Helped`, `Done` or `Spoilt`  |
/// | `Helped`    | the helper ends its part                     | `Done`, or `Spoilt`           |
/// | `Spoilt`    | the owner starts again, and allows no helper | `Unclaimed`                   |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Unclaimed,
    /// All is claimed, and the helper is still copying.
    Helped,
    Done,
    /// All is claimed, but the helper failed at a part.
    Spoilt,
}

fn all_of(len: usize) -> u64 {
    (len.div_ceil(UNIT) as u64) << UNIT_BITS
}

fn unclaimed(word: u64) -> u64 {
    (word >> UNIT_BITS & UNITS).saturating_sub(word & UNITS)
}

fn bytes(first: u64, count: u64) -> Range<usize> {
    (first as usize).saturating_mul(UNIT)..((first + count) as usize).saturating_mul(UNIT)
}

impl Claims {
    /// The longest transfer.
    pub const MOST: u64 = UNITS * UNIT as u64;

    /// Offers `len` bytes, once the job is written.
    pub fn open(&self, len: usize) {
        // Pairs with the acquire in `take_back`.
        self.0.store(all_of(len), Release);
    }

    /// Offers `len` bytes to the owner alone, after the helper has spoilt a part.
    pub fn start_again(&self, len: usize) {
        self.0.store(all_of(len) | UNAIDED, Relaxed);
    }

    /// Withdraws what is not yet claimed.
    pub fn close(&self) {
        self.0.fetch_and(HELPING | SPOILT, Relaxed);
    }

    pub fn standing(&self) -> Standing {
        // Pairs with the release in `finish_helping`.
        match self.0.load(Acquire) {
            word if unclaimed(word) > 0 => Standing::Unclaimed,
            word if word & HELPING != 0 => Standing::Helped,
            word if word & SPOILT != 0 => Standing::Spoilt,
            _ => Standing::Done,
        }
    }

    pub fn wants_help(&self) -> bool {
        let word = self.0.load(Relaxed);
        unclaimed(word) > 0 && word & (SPOILT | UNAIDED) == 0
    }

    /// Claims for the owner what `portion` makes of the bytes left. The range is whole units.
    pub fn take_front(&self, portion: impl Fn(usize) -> usize) -> Option<Range<usize>> {
        let (word, count) = self.take(portion, |word, count| word + count)?;
        Some(bytes(word & UNITS, count))
    }

    /// Likewise for the helper, who then calls `finish_helping`.
    pub fn take_back(&self, portion: impl Fn(usize) -> usize) -> Option<Range<usize>> {
        let (word, count) = self.take(portion, |word, count| {
            (word - (count << UNIT_BITS)) | HELPING
        })?;
        Some(bytes((word >> UNIT_BITS & UNITS) - count, count))
    }

    fn take(
        &self,
        portion: impl Fn(usize) -> usize,
        without: impl Fn(u64, u64) -> u64,
    ) -> Option<(u64, u64)> {
        let mut count = 0;
        let word = self.0.fetch_update(AcqRel, Relaxed, |word| {
            let left = unclaimed(word);
            count = left.min(portion(bytes(0, left).end).div_ceil(UNIT) as u64);
            (count > 0).then(|| without(word, count))
        });
        Some((word.ok()?, count))
    }

    /// Returns whether nothing is left to claim, so that the owner may be waiting for us.
    pub fn finish_helping(&self, copied: bool) -> bool {
        if !copied {
            self.0.fetch_or(SPOILT, Relaxed);
        }
        unclaimed(self.0.fetch_and(!HELPING, Release)) == 0
    }
}

const INSIDE: u32 = 1;
const CLOSED: u32 = 2;

/// Lets a process end a peer's copies to and from its memory.
///
/// | `state`            | The peer calls `pass` | The peer's copy returns | The owner calls `close` |
/// |--------------------|-----------------------|-------------------------|-------------------------|
/// | 0                  | `INSIDE`              |                         | `CLOSED`                |
/// | `INSIDE`           |                       | 0                       | `INSIDE` and `CLOSED`   |
/// | `INSIDE`, `CLOSED` |                       | `CLOSED`                |                         |
/// | `CLOSED`           | is refused            |                         |                         |
#[derive(Default)]
#[repr(C)]
pub struct CopyGuard {
    state: AtomicU32,
    /// Set by the peer once it has found that the system lets it reach the owner's memory.
    pub reachable: AtomicU32,
    range: RemoteRange,
    /// Where the owner keeps `cookie` in private memory, or 0 if it allows no copies.
    pub cookie_address: AtomicU64,
    pub cookie: AtomicU64,
}

impl CopyGuard {
    /// Runs `copy` on a range of the owner's memory, unless the guard is closed.
    pub fn pass<T>(
        &self,
        address: u64,
        len: usize,
        copy: impl FnOnce(&RemoteRange) -> T,
    ) -> Option<T> {
        self.range.address.store(address, Relaxed);
        self.range.len.store(len as u64, Relaxed);
        self.state
            .compare_exchange(0, INSIDE, AcqRel, Relaxed)
            .ok()?;
        let result = copy(&self.range);
        // Pairs with the acquires below.
        self.state.fetch_and(!INSIDE, Release);
        Some(result)
    }

    /// After this no copy begins, even by a peer that was stopped just inside `pass`.
    pub fn close(&self) {
        self.state.fetch_or(CLOSED, AcqRel);
        self.range.len.swap(0, AcqRel);
    }

    pub fn is_occupied(&self) -> bool {
        self.state.load(Acquire) & INSIDE != 0
    }
}
