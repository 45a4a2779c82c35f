//! Copies into and out of memory that other threads and processes use at the same time.
//!
//! A short copy goes by aligned atomic units, each touched once: an owner that sees a flag and
//! clears it must not see the same put again. A long one is left to `memcpy`, called in a way that
//! lets the compiler assume nothing of the memory, as if another process had done it.

use core::hint::black_box;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::memory::{self, Span};

/// The longest copy that goes by atomic units.
pub(crate) const SHORT: usize = 256;

/// Calls `$unit!` with the atomic type, the integer type and the offset of each unit of `$shared`.
macro_rules! each_unit {
    ($shared:ident, $unit:ident) => {{
        let mut at = 0;
        while at < $shared.len {
            let fits = |size: usize| {
                $shared.len - at >= size && ($shared.start.addr() + at).is_multiple_of(size)
            };
            at += if fits(8) {
                $unit!(AtomicU64, u64, at)
            } else if fits(4) {
                $unit!(AtomicU32, u32, at)
            } else if fits(2) {
                $unit!(AtomicU16, u16, at)
            } else {
                $unit!(AtomicU8, u8, at)
            };
        }
    }};
}

/// Fills `shared` from `from`.
///
/// # Safety
/// `shared` is writable, and as many bytes at `from` are readable and apart from it.
#[cfg_attr(not(target_os = "none"), inline)]
pub(crate) unsafe fn copy_in(from: *const u8, shared: Span) {
    macro_rules! store {
        ($atomic:ty, $integer:ty, $at:ident) => {{
            let value = from.add($at).cast::<$integer>().read_unaligned();
            <$atomic>::from_ptr(shared.start.add($at).cast()).store(value, Relaxed);
            size_of::<$integer>()
        }};
    }
    // SAFETY: both ranges are valid, and each unit is aligned and lies within them.
    unsafe {
        if shared.len > SHORT {
            return copy_unseen(from, shared.start, shared.len);
        }
        each_unit!(shared, store)
    }
}

/// Copies `shared` to `to`.
///
/// # Safety
/// `shared` is readable, and as many bytes at `to` are writable and apart from it.
#[cfg_attr(not(target_os = "none"), inline)]
pub(crate) unsafe fn copy_out(shared: Span, to: *mut u8) {
    macro_rules! load {
        ($atomic:ty, $integer:ty, $at:ident) => {{
            let value = <$atomic>::from_ptr(shared.start.add($at).cast()).load(Relaxed);
            to.add($at).cast::<$integer>().write_unaligned(value);
            size_of::<$integer>()
        }};
    }
    // SAFETY: both ranges are valid, and each unit is aligned and lies within them.
    unsafe {
        if shared.len > SHORT {
            return copy_unseen(shared.start, to, shared.len);
        }
        each_unit!(shared, load)
    }
}

/// # Safety
/// As for [`memory::copy`].
unsafe fn copy_unseen(from: *const u8, to: *mut u8, len: usize) {
    let copy: unsafe fn(*const u8, *mut u8, usize) = memory::copy;
    // SAFETY: this function has the same contract.
    unsafe { black_box(copy)(from, to, len) }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    #[test]
    fn a_copy_is_exact_at_any_alignment_and_length() {
        let source: Vec<u8> = (1..=255).cycle().take(300).collect();
        for len in (0..=33).chain([SHORT, SHORT + 1]) {
            for offset in 0..9 {
                let (mut memory, mut back) = ([0u8; 320], [0u8; 320]);
                let shared = Span::of_mut(&mut memory).skip(offset).take(len);
                // SAFETY: all three are long enough.
                unsafe {
                    copy_in(source.as_ptr(), shared);
                    copy_out(shared, back.as_mut_ptr().add(offset));
                }
                let mut expected = [0u8; 320];
                expected[offset..][..len].copy_from_slice(&source[..len]);
                assert!(memory == expected && back == expected, "{len} at {offset}");
            }
        }
    }
}
