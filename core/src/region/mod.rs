//! Memory that peers may read, write and update.

mod domain;
mod exposed;
mod lasting;
mod window;
pub(crate) mod words;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::{AtomicU8, AtomicU64, Ordering, fence};

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use domain::Domain;
pub(crate) use exposed::{Backing, Exposed};
pub use lasting::Lasting;
pub(crate) use window::Window;

use crate::memory::Span;
use crate::{Counter, ErrorKind, Result};

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Rights: u8 {
        /// Get, and fetch with an atomic.
        const READ = 1;
        /// Put, and update with an atomic.
        const WRITE = 2;
    }
}

/// How to register a region. By default it has all rights, a random key and offset addressing.
#[derive(Clone, Debug)]
pub struct RegionOptions {
    pub(crate) rights: Rights,
    pub(crate) key: Option<u64>,
    pub(crate) virtual_addresses: bool,
    pub(crate) counter: Option<Counter>,
    pub(crate) is_lasting: bool,
}

impl Default for RegionOptions {
    fn default() -> Self {
        Self {
            rights: Rights::all(),
            key: None,
            virtual_addresses: false,
            counter: None,
            is_lasting: false,
        }
    }
}

impl RegionOptions {
    /// Grants only these rights.
    pub fn rights(self, rights: Rights) -> Self {
        Self { rights, ..self }
    }

    /// Uses this key, which must be free in the domain.
    pub fn key(self, key: u64) -> Self {
        Self {
            key: Some(key),
            ..self
        }
    }

    /// Has peers count from the address of the first byte, not from 0.
    pub fn virtual_addresses(self) -> Self {
        Self {
            virtual_addresses: true,
            ..self
        }
    }

    /// Promises [`Domain::register`] that the memory stays on the same pages while the region lasts,
    /// so that a card may keep it registered. Memory that a region owns always does.
    pub fn lasting(self) -> Self {
        Self {
            is_lasting: true,
            ..self
        }
    }

    /// Counts each put and each updating atomic. Peers then never map the region, since they
    /// could not count for it.
    pub fn counter(self, counter: &Counter) -> Self {
        Self {
            counter: Some(counter.clone()),
            ..self
        }
    }
}

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub(crate) key: u64,
    pub(crate) address: u64,
    pub(crate) context: u16,
}

impl Remote {
    /// `address` is an offset into the region with this key, unless it has virtual addresses.
    #[inline]
    pub const fn new(key: u64, address: u64) -> Self {
        Self {
            key,
            address,
            context: 0,
        }
    }

    /// The place `bytes` further on.
    #[inline]
    pub const fn offset(self, bytes: u64) -> Self {
        Self {
            address: self.address.saturating_add(bytes),
            ..self
        }
    }

    /// Has the peer report the access to one of its receive contexts, in place of context 0.
    #[inline]
    pub const fn to_context(self, context: u16) -> Self {
        Self { context, ..self }
    }
}

/// Registered memory. Peers may change it at any time, so it is copied in and out, never lent as a
/// slice. Dropping it ends their access.
///
/// A put or a get of up to 256 bytes touches each aligned word once and whole, so a word can serve
/// as a flag. A longer one moves its bytes in any order and may store one twice: they mean
/// something only once it has completed.
pub struct Region {
    exposed: Arc<Exposed>,
    domain: Domain,
}

impl Region {
    /// What peers name it by.
    pub fn key(&self) -> u64 {
        self.exposed.key
    }

    /// What peers call its first byte: 0, unless it has virtual addresses.
    pub fn base(&self) -> u64 {
        self.exposed.bounds.base
    }

    /// Its length in bytes, over all segments.
    pub fn len(&self) -> usize {
        self.exposed.bounds.len as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies out the bytes at `offset`. Each aligned word is read whole.
    pub fn read<T: FromBytes + IntoBytes + ?Sized>(
        &self,
        offset: usize,
        into: &mut T,
    ) -> Result<()> {
        let into = into.as_mut_bytes();
        let read = self.each_unit(offset, into.len(), |at, unit| match unit {
            Unit::Byte(byte) => into[at] = byte.load(Ordering::Relaxed),
            Unit::Word(word, part) => {
                let bytes = word.load(Ordering::Relaxed).to_ne_bytes();
                into[at..at + part.len()].copy_from_slice(&bytes[part]);
            }
        });
        fence(Ordering::Acquire);
        read
    }

    /// Copies `value` in at `offset`. Each aligned word is written whole.
    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, offset: usize, value: &T) -> Result<()> {
        let from = value.as_bytes();
        fence(Ordering::Release);
        self.each_unit(offset, from.len(), |at, unit| match unit {
            Unit::Byte(byte) => byte.store(from[at], Ordering::Relaxed),
            Unit::Word(word, part) => {
                let with_part = |old: u64| {
                    let mut bytes = old.to_ne_bytes();
                    bytes[part.clone()].copy_from_slice(&from[at..at + part.len()]);
                    u64::from_ne_bytes(bytes)
                };
                if part.len() == 8 {
                    word.store(with_part(0), Ordering::Relaxed);
                } else {
                    word.update(Ordering::Relaxed, Ordering::Relaxed, with_part);
                }
            }
        })
    }

    /// The word at `offset`, which is atomic with what peers do to it. It must be aligned.
    pub fn word(&self, offset: usize) -> Result<&AtomicU64> {
        self.exposed.claim_atomics();
        let mut found = None;
        self.each_unit(offset, 8, |_, unit| {
            if let Unit::Word(word, Range { start: 0, end: 8 }) = unit {
                found = Some(word);
            }
        })?;
        found.ok_or(ErrorKind::BadRange.into())
    }

    #[inline]
    fn each_unit<'a>(
        &'a self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(usize, Unit<'a>),
    ) -> Result<()> {
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            return Err(ErrorKind::BadRange.into());
        }
        let mut at = 0;
        for mut piece in self.exposed.pieces(offset, len) {
            while piece.len > 0 {
                let skipped = piece.start.addr() % 8;
                let (word, part) = (
                    piece.start.wrapping_sub(skipped),
                    skipped..8.min(skipped + piece.len),
                );
                // Two threads must not reach one byte through atomics of different sizes.
                let is_whole = part.len() == 8 || self.exposed.holds_word(word);
                let size = if is_whole { part.len() } else { 1 };
                // SAFETY: the memory lives as long as `self`, and the word is aligned and within it.
                visit(at, unsafe {
                    if is_whole {
                        Unit::Word(AtomicU64::from_ptr(word.cast()), part)
                    } else {
                        Unit::Byte(AtomicU8::from_ptr(piece.start))
                    }
                });
                (piece, at) = (piece.skip(size), at + size);
            }
        }
        Ok(())
    }

    /// Counts each later put and updating atomic that the endpoint serves. Peers that have mapped
    /// the region bypass it; [`RegionOptions::counter`] prevents that.
    pub fn bind(&self, counter: &Counter) {
        *self.exposed.counter.lock() = Some(counter.clone());
        self.exposed.start_counting();
    }

    /// Ends the access of peers, and returns whether the last one has let go. Until then, make
    /// progress on the endpoints of the domain and ask again.
    pub fn try_revoke(&self) -> bool {
        self.domain.remove(&self.exposed);
        self.exposed.revoke()
    }

    pub(crate) fn exposed(&self) -> &Arc<Exposed> {
        &self.exposed
    }

    /// The segments, once `try_revoke` has succeeded. Peers may still map a window, so it is copied.
    pub(crate) fn into_segments(self) -> Result<Vec<Vec<u8>>> {
        if let Backing::Owned(segments) = &self.exposed.backing {
            return Ok(core::mem::take(&mut *segments.lock()));
        }
        let mut copy = crate::memory::try_vec(0, self.len())?;
        self.read(0, &mut copy[..])?;
        let mut segments = Vec::new();
        crate::memory::try_push(&mut segments, copy)?;
        Ok(segments)
    }
}

enum Unit<'a> {
    Byte(&'a AtomicU8),
    /// A word, and which of its bytes are meant.
    Word(&'a AtomicU64, Range<usize>),
}

impl core::fmt::Debug for Region {
    /// It leaves the key out, since that is what grants access.
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        let mut region = f.debug_struct("Region");
        region.field("len", &self.len()).finish_non_exhaustive()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.try_revoke();
    }
}

/// The range and the rights that an access is checked against.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub base: u64,
    pub len: u64,
    pub rights: Rights,
}

impl Bounds {
    fn of(spans: &[Span], options: &RegionOptions) -> Option<Self> {
        let len = spans
            .iter()
            .try_fold(0usize, |sum, span| sum.checked_add(span.len))?;
        let first = spans.first().filter(|_| options.virtual_addresses);
        let base = first.map_or(0, |span| span.start.addr() as u64);
        Some(Self {
            base,
            len: len as u64,
            rights: options.rights,
        })
    }

    /// The offset of an access that is allowed.
    #[inline(always)]
    pub fn check(&self, address: u64, len: u64, needs: Rights) -> Result<usize, ErrorKind> {
        if !self.rights.contains(needs) {
            return Err(ErrorKind::Denied);
        }
        let offset = address
            .checked_sub(self.base)
            .filter(|offset| len <= self.len && *offset <= self.len - len);
        offset
            .map(|offset| offset as usize)
            .ok_or(ErrorKind::BadRange)
    }
}
