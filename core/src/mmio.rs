//! Memory that a card shares with us, and the fences that order access to it.
//!
//! A [`Region`] says in its type how it is cached and what access it allows, checks every offset,
//! and keeps its mapping alive. It is reached through volatile pointers, never references.

use alloc::sync::Arc;
use core::marker::PhantomData;
use core::ptr::NonNull;

use volatile::VolatilePtr;
pub use volatile::access::{Access, ReadOnly, ReadWrite, WriteOnly};
use volatile::access::{Readable, Writable};

use crate::memory::Span;
use crate::{Result, error};

/// Registers of a card. Every access reaches it, in program order.
pub enum Uncached {}
/// Buffers of a card. Stores are merged, reordered and held back until [`fence::flush_combined`].
pub enum WriteCombining {}
/// Host memory that a card reads or writes.
pub enum Dma {}

/// A value that the CPU moves in one access, and for which any bits are valid.
pub trait Word: Copy + zerocopy::FromBytes {}

impl Word for u8 {}
impl Word for u16 {}
impl Word for u32 {}
impl Word for u64 {}

/// Whatever must stay alive for a region to stay mapped.
pub type Owner = Arc<dyn Send + Sync>;

/// A mapped range of kind `K`, with access `A`.
pub struct Region<K, A = ReadWrite> {
    span: Span,
    owner: Owner,
    kind: PhantomData<fn() -> (K, A)>,
}

impl<K, A: Access> Region<K, A> {
    /// Takes over a mapping.
    ///
    /// # Safety
    /// `span` allows access `A` for as long as `owner` lives, and no Rust reference covers it
    /// other than those from [`bytes`](Region::bytes). Whoever hands the region to safe code
    /// answers for what the card does when that code writes to it.
    pub unsafe fn new(span: Span, owner: Owner) -> Self {
        let kind = PhantomData;
        Self { span, owner, kind }
    }

    /// Where it lies.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    /// Its length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.span.len
    }

    /// The `len` bytes from `offset`, as a region of their own.
    pub fn part(&self, offset: usize, len: usize) -> Result<Self> {
        let span = self.range(offset, len);
        let span = span.ok_or_else(|| self.misfit(offset, len))?;
        // SAFETY: the part lies within this region and has the same owner.
        Ok(unsafe { Self::new(span, self.owner.clone()) })
    }

    /// The word at `offset`, unless it is misaligned or out of range.
    #[inline]
    pub fn at<T: Word>(&self, offset: usize) -> Option<VolatilePtr<'_, T, A>> {
        let word = NonNull::new(self.range(offset, size_of::<T>())?.start)?.cast::<T>();
        // SAFETY: the word is aligned and lies within the mapping, which outlives `self`.
        word.is_aligned()
            .then(|| unsafe { VolatilePtr::new_restricted(A::default(), word) })
    }

    /// The word at `offset`, checked once so that using it costs one instruction.
    pub fn register<T: Word>(&self, offset: usize) -> Result<Register<T, A>> {
        let word = self.at::<T>(offset);
        let word = word.ok_or_else(|| self.misfit(offset, size_of::<T>()))?;
        Ok(Register {
            word: word.as_raw_ptr(),
            _owner: self.owner.clone(),
            access: PhantomData,
        })
    }

    #[inline]
    fn range(&self, offset: usize, len: usize) -> Option<Span> {
        let start = self.span.start.wrapping_add(offset);
        (offset.checked_add(len)? <= self.span.len).then_some(Span { start, len })
    }

    fn misfit(&self, offset: usize, len: usize) -> crate::Error {
        let size = self.span.len;
        error!(
            Protocol,
            "{len} bytes at offset {offset} are misaligned or outside a card's mapping of {size}"
        )
    }
}

impl<A: Writable> Region<WriteCombining, A> {
    /// Stores `words` from `offset` upwards, each once and whole. Returns false, having stored
    /// nothing, if they are misaligned or out of range.
    #[inline(always)]
    #[must_use]
    pub fn store(&self, offset: usize, words: impl ExactSizeIterator<Item = u64>) -> bool {
        let count = words.len();
        let place = count.checked_mul(8).and_then(|len| self.range(offset, len));
        let first = place.and_then(|place| NonNull::new(place.start.cast::<u64>()));
        let Some(first) = first.filter(|first| first.is_aligned()) else {
            return false;
        };
        for (index, word) in (0..count).zip(words) {
            // SAFETY: `count` aligned words from `first` lie within the writable mapping.
            unsafe { VolatilePtr::new_restricted(WriteOnly, first.add(index)) }.write(word);
        }
        true
    }
}

impl<A: Readable> Region<Dma, A> {
    /// Fills `bytes` from `offset`, or returns false if that is out of range.
    #[inline]
    #[must_use]
    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) -> bool {
        let Some(from) = self.range(offset, bytes.len()) else {
            return false;
        };
        // SAFETY: the range is readable, and no `&mut` covers the region.
        unsafe { crate::memory::copy(from.start, bytes.as_mut_ptr(), from.len) };
        true
    }

    /// Lends `len` bytes from `offset`, unless they are out of range.
    ///
    /// # Safety
    /// The card has handed these bytes over, and neither it nor we write them while they are lent.
    #[inline]
    pub unsafe fn bytes(&self, offset: usize, len: usize) -> Option<&[u8]> {
        // SAFETY: the range is readable while `self` lives, and the caller keeps it unchanged.
        self.range(offset, len).map(|span| unsafe { span.bytes() })
    }
}

impl<A: Writable> Region<Dma, A> {
    /// Stores `bytes` at `offset`, or returns false if that is out of range.
    #[inline]
    #[must_use]
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) -> bool {
        let place = self.range(offset, bytes.len());
        // SAFETY: the range is writable, and bytes lent from it may not be written at all.
        place.map(|place| unsafe { place.store(bytes) }).is_some()
    }
}

/// One word of a [`Region`].
pub struct Register<T, A = ReadWrite> {
    word: NonNull<T>,
    _owner: Owner,
    access: PhantomData<A>,
}

// SAFETY: the word is a card's, and is only ever moved whole by volatile accesses.
unsafe impl<T: Word, A> Send for Register<T, A> {}
// SAFETY: as above.
unsafe impl<T: Word, A> Sync for Register<T, A> {}

impl<T: Word, A: Readable> Register<T, A> {
    /// Loads it.
    #[inline(always)]
    pub fn read(&self) -> T {
        // SAFETY: `Region::register` checked the word, and `_owner` keeps it mapped.
        unsafe { VolatilePtr::new_read_only(self.word) }.read()
    }
}

impl<T: Word, A: Writable> Register<T, A> {
    /// Stores it.
    #[inline(always)]
    pub fn write(&self, value: T) {
        // SAFETY: `Region::register` checked the word, and `_owner` keeps it mapped.
        unsafe { VolatilePtr::new_restricted(WriteOnly, self.word) }.write(value);
    }
}

/// A run of bits in a word of a card's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    /// Its lowest bit.
    pub shift: u32,
    /// Its largest value.
    pub mask: u64,
}

impl Field {
    /// Bits `high` down to `low`, both included.
    pub const fn bits(high: u32, low: u32) -> Self {
        let mask = u64::MAX >> (63 - (high - low));
        Self { shift: low, mask }
    }

    /// A single bit.
    pub const fn bit(at: u32) -> Self {
        Self::bits(at, at)
    }

    /// Its value in `word`.
    #[inline(always)]
    pub const fn get(self, word: u64) -> u64 {
        word >> self.shift & self.mask
    }

    /// A word that holds as much of `value` as fits, and nothing else.
    #[inline(always)]
    pub const fn put(self, value: u64) -> u64 {
        (value & self.mask) << self.shift
    }
}

/// Orders our accesses as a card sees them. Each is a compiler barrier too. A card lies outside
/// the domain that the fences of `core::sync::atomic` cover, so those do not serve.
pub mod fence {
    macro_rules! barrier {
        (x86_64: $x86:literal, aarch64: $arm:literal, riscv64: $riscv:literal) => {
            // SAFETY: a fence changes no register, flag or memory.
            #[cfg(not(miri))]
            unsafe {
                #[cfg(target_arch = "x86_64")]
                core::arch::asm!($x86, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                core::arch::asm!($arm, options(nostack, preserves_flags));
                #[cfg(target_arch = "riscv64")]
                core::arch::asm!($riscv, options(nostack, preserves_flags));
            }
            #[cfg(any(
                miri,
                not(any(
                    target_arch = "x86_64",
                    target_arch = "aarch64",
                    target_arch = "riscv64"
                ))
            ))]
            core::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
        };
    }

    /// The card sees earlier stores to DMA memory before later stores to DMA memory or to an
    /// uncached register: put it between a descriptor and its owner bit or doorbell.
    #[inline(always)]
    pub fn to_device() {
        barrier!(x86_64: "", aarch64: "dmb oshst", riscv64: "fence ow,ow");
    }

    /// Earlier loads finish before any later load or store: put it after the test that finds a new
    /// entry, and again before the store that gives the entry back. x86-64 keeps that order anyway.
    #[inline(always)]
    pub fn from_device() {
        barrier!(x86_64: "", aarch64: "dmb oshld", riscv64: "fence ir,iorw");
    }

    /// Earlier stores of any kind, write-combining ones included, leave the CPU before later ones.
    #[inline(always)]
    pub fn flush_combined() {
        barrier!(x86_64: "sfence", aarch64: "dsb st", riscv64: "fence ow,ow");
    }
}

/// Zeroed heap memory that stands in for a mapping, aligned to 8 bytes. It serves tests and models.
#[derive(Clone)]
pub struct Scratch(Arc<alloc::vec::Vec<core::sync::atomic::AtomicU64>>);

impl Scratch {
    /// At least `len` bytes.
    pub fn new(len: usize) -> Result<Self> {
        let mut words = alloc::vec::Vec::new();
        words.try_reserve_exact(len.div_ceil(8))?;
        words.resize_with(len.div_ceil(8), Default::default);
        crate::memory::try_arc(words).map(Self)
    }

    /// All of it, as a region of any kind.
    ///
    /// # Safety
    /// Its regions are not used from two threads in a way that races.
    pub unsafe fn region<K, A: Access>(&self) -> Region<K, A> {
        let start = self.0.as_ptr().cast_mut().cast();
        let len = self.0.len() * 8;
        // SAFETY: the words are atomics, so they may change behind the vector that owns them.
        unsafe { Region::new(Span { start, len }, self.0.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn views() -> (Region<WriteCombining, WriteOnly>, Region<Dma>) {
        let memory = Scratch::new(64).unwrap();
        // SAFETY: one thread uses both.
        unsafe { (memory.region(), memory.region()) }
    }

    #[test]
    fn what_is_stored_is_read_back() {
        let (buffer, memory) = views();
        assert!(buffer.store(48, [7, 9].into_iter()));
        fence::flush_combined();
        let last = memory.part(56, 8).unwrap().register::<u64>(0).unwrap();
        drop((buffer, memory));
        assert_eq!(last.read(), 9);
    }

    #[test]
    fn misaligned_and_stray_accesses_are_refused() {
        let (buffer, memory) = views();
        assert!(!buffer.store(56, [1, 2].into_iter()));
        assert!(!buffer.store(4, [1].into_iter()));
        assert!(!memory.copy_in(60, &[1; 5]));
        assert!(!memory.copy_out(usize::MAX, &mut [0; 2]));
        assert!(memory.at::<u32>(2).is_none() && memory.at::<u8>(64).is_none());
        assert!(memory.register::<u64>(60).is_err() && memory.part(1, 64).is_err());
        let mut all = [1; 64];
        assert!(memory.copy_out(0, &mut all));
        assert_eq!(all, [0; 64]);
    }
}
