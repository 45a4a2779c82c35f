//! A region as the endpoints that serve it see it.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use spin::Mutex;

use super::lasting::Kept;
use super::{Bounds, Window, words};
use crate::Counter;
use crate::atomic::{self, Datatype, Operation};
use crate::memory::{self, HAS_ROOM_FOR_CODE, Span};

const REVOKED: usize = 1 << (usize::BITS - 1);

/// What keeps the memory alive.
pub(crate) enum Backing {
    /// The caller does, until revocation succeeds.
    Borrowed,
    Owned(Mutex<Vec<Vec<u8>>>),
    Aligned {
        _words: Vec<u128>,
    },
    Shared(Window),
}

pub(crate) struct Exposed {
    /// The cards' registrations. They come first, so that they end before the memory is freed.
    pub(super) kept: Mutex<Kept>,
    /// Whether someone counts accesses, so that none may bypass the endpoint.
    pub(super) is_counted: AtomicBool,
    /// Whether a CPU has done atomics on it, so that no card may whose own are atomic only there.
    pub(super) has_cpu_atomics: AtomicBool,
    pub(super) is_remappable: bool,
    pub key: u64,
    pub bounds: Bounds,
    pub backing: Backing,
    pub(super) spans: Vec<Span>,
    pub(super) counter: Mutex<Option<Counter>>,
    /// How many accesses are under way, and whether new ones are barred.
    pub(super) users: AtomicUsize,
}

impl Exposed {
    /// Starts an access, unless the region is revoked. [`leave`](Self::leave) ends it.
    pub fn enter(&self) -> bool {
        let admit = |users| (users & REVOKED == 0).then_some(users + 1);
        self.users
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, admit)
            .is_ok()
    }

    /// Pairs with the acquire in `revoke`, so that the owner sees all that was written.
    pub fn leave(&self) {
        self.users.fetch_sub(1, Ordering::Release);
    }

    /// Runs `access` while the memory is sure to stay, or not at all.
    pub fn with<R>(&self, access: impl FnOnce() -> R) -> Option<R> {
        self.enter().then(|| {
            let result = access();
            self.leave();
            result
        })
    }

    pub(super) fn revoke(&self) -> bool {
        if let Backing::Shared(window) = &self.backing {
            window.revoke();
        }
        let is_unused = self.users.fetch_or(REVOKED, Ordering::AcqRel) & !REVOKED == 0;
        if HAS_ROOM_FOR_CODE {
            // Under the lock, so that a second caller too returns only once the cards have let go.
            self.kept.lock().clear();
        }
        is_unused
    }

    pub(super) fn is_counted(&self) -> bool {
        self.is_counted.load(Ordering::Relaxed)
    }

    /// Closes it to peers' cards.
    pub(super) fn start_counting(&self) {
        if HAS_ROOM_FOR_CODE {
            let mut kept = self.kept.lock();
            self.is_counted.store(true, Ordering::Relaxed);
            kept.clear();
        }
    }

    /// Comes before any atomic that a CPU does on it, ours or that of a peer which maps it.
    #[inline]
    pub fn claim_atomics(&self) {
        // Pairs with the release below, which follows the card's last atomic.
        if HAS_ROOM_FOR_CODE && !self.has_cpu_atomics.load(Ordering::Acquire) {
            let mut kept = self.kept.lock();
            kept.end_atomics();
            self.has_cpu_atomics.store(true, Ordering::Release);
        }
    }

    pub fn pieces(&self, offset: usize, len: usize) -> impl Iterator<Item = Span> {
        memory::pieces(&self.spans, offset, len)
    }

    /// Whether the eight bytes from `word` lie in one segment.
    pub(super) fn holds_word(&self, word: *mut u8) -> bool {
        let offset_in = |span: &Span| word.addr().wrapping_sub(span.start.addr());
        self.spans
            .iter()
            .any(|span| span.len >= 8 && offset_in(span) <= span.len - 8)
    }

    /// Stores a peer's bytes, or returns false if the region is revoked.
    pub fn write(&self, offset: usize, mut bytes: &[u8]) -> bool {
        let write = || {
            for piece in self.pieces(offset, bytes.len()) {
                // SAFETY: the piece is the region's, which stays while we are in it.
                unsafe { words::copy_in(bytes.as_ptr(), piece) };
                bytes = &bytes[piece.len..];
            }
        };
        self.with(write).is_some()
    }

    /// Appends `len` bytes to `copy`, which has room, or returns false if the region is revoked.
    pub fn read(&self, offset: usize, len: usize, copy: &mut Vec<u8>) -> bool {
        let read = || {
            for piece in self.pieces(offset, len.min(copy.capacity() - copy.len())) {
                // SAFETY: the piece is the region's, which stays while we are in it, and it fits.
                unsafe {
                    words::copy_out(piece, copy.as_mut_ptr().add(copy.len()));
                    copy.set_len(copy.len() + piece.len);
                }
            }
        };
        self.with(read).is_some()
    }

    /// Applies an atomic to as many elements as `old` holds, and stores their old values there.
    /// `lock` makes it the only one that updates without atomic instructions. Returns false if the
    /// region is revoked.
    pub fn update<G>(
        &self,
        offset: usize,
        (datatype, operation): (Datatype, Operation),
        (operands, compare): (&[u8], &[u8]),
        old: &mut [u8],
        lock: impl Fn() -> G,
    ) -> bool {
        self.claim_atomics();
        let (size, mut done) = (datatype.size(), 0);
        let update = || {
            for piece in self.pieces(offset, old.len()) {
                let is_native = datatype.is_native() && piece.start.addr().is_multiple_of(size);
                let _in_turn = (!is_native).then(&lock);
                let range = done..done + piece.len;
                let [operands, compare] =
                    [operands, compare].map(|all| all.get(range.clone()).unwrap_or_default());
                let (count, old) = (piece.len / size, Some(&mut old[range]));
                // SAFETY: the piece is the region's, which stays while we are in it.
                unsafe {
                    atomic::apply(
                        datatype,
                        operation,
                        piece.start,
                        count,
                        operands,
                        compare,
                        old,
                    )
                };
                done += piece.len;
            }
        };
        self.with(update).is_some()
    }

    pub fn count_write(&self) {
        if let Some(counter) = &*self.counter.lock() {
            counter.add(1);
        }
    }
}
