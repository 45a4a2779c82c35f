//! Raw ranges of memory, and allocation that can fail.

use alloc::alloc::{Layout, alloc};
use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::{ErrorKind, Result};

/// An image with no OS has a budget for code, so it does without the shortcuts that only repeat
/// what a general path does, and its tables do not shrink.
pub(crate) const HAS_ROOM_FOR_CODE: bool = cfg!(not(target_os = "none"));

/// An address and a length. It borrows nothing: whoever passes one says how long it stays valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    /// The first byte. It may be null when `len` is 0.
    pub start: *mut u8,
    /// The number of bytes.
    pub len: usize,
}

// SAFETY: a span is only a pair of numbers; every access through it is itself `unsafe`.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self::of(&[]);

    /// A span that must only be read.
    #[inline]
    pub const fn of(bytes: &[u8]) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
        }
    }

    /// A span that may be written.
    #[inline]
    pub const fn of_mut(bytes: &mut [u8]) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
        }
    }

    /// What is left after the first `count` bytes, which may be nothing.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self {
            start: self.start.wrapping_add(count),
            len: self.len - count,
        }
    }

    /// At most the first `count` bytes.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        Self {
            start: self.start,
            len: self.len.min(count),
        }
    }

    /// The bytes.
    ///
    /// # Safety
    /// The span is readable for `'a`.
    #[inline]
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe { core::slice::from_raw_parts(self.start, self.len) }
    }

    /// Stores as much of `bytes` as fits, and returns how much that was.
    ///
    /// # Safety
    /// The span is writable and does not overlap `bytes`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub unsafe fn store(self, bytes: &[u8]) -> usize {
        let len = self.len.min(bytes.len());
        // SAFETY: the caller's promise, and both sides hold `len` bytes.
        unsafe { copy(bytes.as_ptr(), self.start, len) };
        len
    }
}

/// The parts of `spans`, taken as one range, that hold `len` bytes from `offset`.
pub(crate) fn pieces(
    spans: &[Span],
    mut offset: usize,
    mut len: usize,
) -> impl Iterator<Item = Span> {
    let clipped = spans.iter().map_while(move |span| {
        let piece = (len > 0).then(|| span.skip(offset).take(len))?;
        (offset, len) = (offset.saturating_sub(span.len), len - piece.len);
        Some(piece)
    });
    clipped.filter(|piece| piece.len > 0)
}

/// Stores as much of `bytes` as fits in `pieces`, and returns how much that was.
///
/// # Safety
/// As for [`Span::store`], for each piece.
pub(crate) unsafe fn scatter(pieces: impl Iterator<Item = Span>, bytes: &[u8]) -> usize {
    pieces.fold(0, |stored, piece| {
        // SAFETY: the caller's promise.
        stored + unsafe { piece.store(&bytes[stored..]) }
    })
}

/// Copies `len` bytes, without the cost of a call when they are few. It may store a byte twice.
///
/// # Safety
/// As for [`core::ptr::copy_nonoverlapping`].
#[cfg_attr(not(target_os = "none"), inline(always))]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise; the two ends overlap each other but stay inside `len`.
    unsafe {
        let copy_ends = |size: usize| {
            to.copy_from_nonoverlapping(from, size);
            to.add(len - size)
                .copy_from_nonoverlapping(from.add(len - size), size);
        };
        if (8..=16).contains(&len) {
            copy_ends(8);
        } else if HAS_ROOM_FOR_CODE && (4..8).contains(&len) {
            copy_ends(4);
        } else if HAS_ROOM_FOR_CODE && (17..=32).contains(&len) {
            copy_ends(16);
        } else if len > STRIDE && (1..64).contains(&(to.addr().wrapping_sub(from.addr()) % 4096)) {
            copy_in_strides(from, to, len);
        } else {
            to.copy_from_nonoverlapping(from, len);
        }
    }
}

/// Copies up to 64 bytes without a call, as two blocks that may overlap.
///
/// # Safety
/// `from` has at most 64 bytes, and `to` is writable for as many.
#[inline(always)]
pub unsafe fn copy_short(from: &[u8], to: *mut u8) {
    let (from, len) = (from.as_ptr(), from.len());
    macro_rules! both_ends {
        ($block:ty) => {{
            let last = len - size_of::<$block>();
            let (head, tail) = (from.cast::<$block>(), from.add(last).cast::<$block>());
            let (head, tail) = (head.read_unaligned(), tail.read_unaligned());
            to.cast::<$block>().write_unaligned(head);
            to.add(last).cast::<$block>().write_unaligned(tail);
        }};
    }
    // SAFETY: each arm's block is no longer than `len`, and two of them cover it.
    unsafe {
        if !HAS_ROOM_FOR_CODE {
            to.copy_from_nonoverlapping(from, len);
        } else if (8..=16).contains(&len) {
            both_ends!(u64);
        } else if len > 32 {
            both_ends!([u128; 2]);
        } else if len > 16 {
            both_ends!(u128);
        } else if len >= 4 {
            both_ends!(u32);
        } else if len >= 2 {
            both_ends!(u16);
        } else if len == 1 {
            to.write(from.read());
        }
    }
}

/// Above this, glibc copies with `rep movsb`. AMD's CPUs run that twenty times slower if the target
/// lies just past the source within their pages, as it does behind a header.
const STRIDE: usize = 2048;

/// # Safety
/// As for [`copy`].
#[inline(never)]
unsafe fn copy_in_strides(from: *const u8, to: *mut u8, len: usize) {
    for at in (0..len).step_by(STRIDE) {
        // SAFETY: the caller's promise, and the stride ends within `len`.
        unsafe { (to.add(at)).copy_from_nonoverlapping(from.add(at), STRIDE.min(len - at)) }
    }
}

/// [`copy`] into the start of `to`, of as much as fits. Returns how much that was.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(crate) fn copy_slice(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    // SAFETY: both are that long, and a `&mut` overlaps nothing.
    unsafe { copy(from.as_ptr(), to.as_mut_ptr(), len) };
    len
}

/// Memory that another process on this host can map. Dropping it unmaps it here.
pub trait SharedMemory: Send + Sync {
    /// The mapping: page aligned, readable and writable until this is dropped, zero at first.
    fn span(&self) -> Span;

    /// What the device that made it needs in order to pass it on, such as a descriptor.
    fn handle(&self) -> u64;

    /// Whether this process is a forked child of the one that made it.
    fn is_inherited(&self) -> bool {
        false
    }
}

/// [`Box::new`] that reports a lack of memory.
pub fn try_box<T>(value: T) -> Result<Box<T>> {
    if size_of::<T>() == 0 {
        return Ok(Box::new(value));
    }
    // SAFETY: the layout is not empty.
    let place = unsafe { alloc(Layout::new::<T>()) }.cast::<T>();
    if place.is_null() {
        return Err(ErrorKind::OutOfMemory.into());
    }
    // SAFETY: `place` is fresh from the global allocator, with the layout of `T`.
    unsafe {
        place.write(value);
        Ok(Box::from_raw(place))
    }
}

/// [`Arc::new`] after a trial allocation of the same size, as stable Rust has no fallible form.
/// That is exact on a heap with one thread, which is where memory really runs out.
pub fn try_arc<T>(value: T) -> Result<Arc<T>> {
    let trial = try_box(core::mem::MaybeUninit::<([usize; 2], T)>::uninit())?;
    drop(core::hint::black_box(trial));
    Ok(Arc::new(value))
}

/// A vector of `len` copies of `value`.
pub fn try_vec<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len)?;
    items.resize(len, value);
    Ok(items)
}

/// [`Vec::push`] that reports a lack of memory.
#[inline]
pub fn try_push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    items.try_reserve(1)?;
    items.push(item);
    Ok(())
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn a_copy_is_exact_at_any_distance_within_a_page() {
        let before: Vec<u8> = (0..20_000u32).map(|at| (at % 251) as u8).collect();
        for len in (0..=33).chain([STRIDE, STRIDE + 1, 2 * STRIDE, 5000]) {
            for place in [0, 1, 13, 63, 64].map(|offset| 8192 + offset) {
                let (mut bytes, mut expected) = (before.clone(), before.clone());
                expected.copy_within(..len, place);
                let (from, to) = bytes.split_at_mut(place);
                assert_eq!(copy_slice(&from[..len], to), len);
                assert!(bytes == expected, "{len} bytes to {place}");
            }
        }
    }
}
