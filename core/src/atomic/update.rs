//! Applies an operation to memory, with atomic instructions wherever the CPU has them.

use core::mem::transmute_copy;
use core::sync::atomic::{self, Ordering::SeqCst};

use super::element::{Complex, Element, next};
#[cfg(all(target_arch = "x86_64", not(target_os = "none")))]
use super::extended::Extended;
use super::{Datatype, Operation};
use crate::memory::{HAS_ROOM_FOR_CODE, Span};
use crate::region::words;

/// Applies `operation` to `count` elements at `target`, and stores their old values in `fetched`.
/// It does nothing unless the operation [supports](Operation::supports) the type, and stops where
/// a slice that it needs runs out.
///
/// # Safety
/// The elements are readable, writable if the operation writes, and apart from the slices. Unless
/// the type [is native](Datatype::is_native) and `target` is aligned to its size, nothing else
/// updates them meanwhile.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(crate) unsafe fn apply(
    datatype: Datatype,
    operation: Operation,
    target: *mut u8,
    count: usize,
    operand: &[u8],
    compare: &[u8],
    fetched: Option<&mut [u8]>,
) {
    if !operation.supports(datatype) {
        return;
    }
    let update = Update {
        operation,
        target,
        count,
        operand,
        compare,
        fetched,
    };
    // SAFETY: the caller's promise, and each element type has the size of its datatype.
    unsafe {
        match datatype {
            Datatype::I8 => update.run::<i8>(),
            Datatype::U8 => update.run::<u8>(),
            Datatype::I16 => update.run::<i16>(),
            Datatype::U16 => update.run::<u16>(),
            Datatype::I32 => update.run::<i32>(),
            Datatype::U32 => update.run::<u32>(),
            Datatype::I64 => update.run::<i64>(),
            Datatype::U64 => update.run::<u64>(),
            Datatype::I128 => update.run::<i128>(),
            Datatype::U128 => update.run::<u128>(),
            Datatype::F32 => update.run::<f32>(),
            Datatype::F64 => update.run::<f64>(),
            Datatype::ComplexF32 => update.run::<Complex<f32>>(),
            Datatype::ComplexF64 => update.run::<Complex<f64>>(),
            #[cfg(all(target_arch = "x86_64", not(target_os = "none")))]
            Datatype::LongDouble => update.run::<Extended>(),
            #[cfg(all(target_arch = "x86_64", not(target_os = "none")))]
            Datatype::ComplexLongDouble => update.run::<Complex<Extended>>(),
            #[cfg(not(all(target_arch = "x86_64", not(target_os = "none"))))]
            Datatype::LongDouble | Datatype::ComplexLongDouble => None,
        }
    };
}

struct Update<'a> {
    operation: Operation,
    target: *mut u8,
    count: usize,
    operand: &'a [u8],
    compare: &'a [u8],
    fetched: Option<&'a mut [u8]>,
}

impl Update<'_> {
    /// # Safety
    /// As for [`apply`].
    #[inline]
    unsafe fn run<T: Element>(mut self) -> Option<()> {
        let operation = self.operation;
        for index in 0..self.count {
            let range = index * size_of::<T>()..(index + 1) * size_of::<T>();
            let input = |bytes: &[u8], needed: bool| match needed {
                true => bytes.get(range.clone()).map(|element| {
                    // SAFETY: the range holds one element, and any bits are valid.
                    unsafe { element.as_ptr().cast::<T>().read_unaligned() }
                }),
                false => Some(T::ZERO),
            };
            let operand = input(self.operand, operation.takes_operand())?;
            let compare = input(self.compare, operation.takes_compare())?;
            // SAFETY: the caller's promise.
            let old = unsafe {
                let target = self.target.add(range.start).cast();
                update_one(operation, target, operand, compare)
            };
            if let Some(fetched) = &mut self.fetched {
                let place = fetched.get_mut(range)?.as_mut_ptr();
                // SAFETY: the range holds one element, which has no padding.
                unsafe { place.cast::<T>().write_unaligned(old) };
            }
        }
        Some(())
    }
}

/// Updates one element and returns its old value.
///
/// # Safety
/// As for [`apply`].
#[cfg_attr(not(target_os = "none"), inline(always))]
unsafe fn update_one<T: Element>(
    operation: Operation,
    target: *mut T,
    operand: T,
    compare: T,
) -> T {
    macro_rules! through {
        ($atomic:ident) => {{
            let cell = atomic::$atomic::from_ptr(target.cast());
            let bits = transmute_copy(&operand);
            let old = match operation {
                Operation::Read => cell.load(SeqCst),
                Operation::Write if HAS_ROOM_FOR_CODE => cell.swap(bits, SeqCst),
                Operation::Sum if T::INTEGER => cell.fetch_add(bits, SeqCst),
                Operation::BitOr if HAS_ROOM_FOR_CODE => cell.fetch_or(bits, SeqCst),
                Operation::BitAnd if HAS_ROOM_FOR_CODE => cell.fetch_and(bits, SeqCst),
                Operation::BitXor if HAS_ROOM_FOR_CODE => cell.fetch_xor(bits, SeqCst),
                Operation::SwapIfEqual if HAS_ROOM_FOR_CODE && T::INTEGER => cell
                    .compare_exchange(transmute_copy(&compare), bits, SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
                _ => cell
                    .try_update(SeqCst, SeqCst, |old| {
                        let new = next(operation, transmute_copy(&old), operand, compare)?;
                        Some(transmute_copy(&new))
                    })
                    .unwrap_or_else(|old| old),
            };
            transmute_copy(&old)
        }};
    }
    let aligned = target.addr().is_multiple_of(size_of::<T>());
    // SAFETY: the caller's promise. An atomic cell is used only where it is aligned and has the
    // size of `T`, and any bits are a valid `T`.
    unsafe {
        match size_of::<T>() {
            1 => through!(AtomicU8),
            2 if aligned => through!(AtomicU16),
            4 if aligned => through!(AtomicU32),
            #[cfg(target_has_atomic = "64")]
            8 if aligned => through!(AtomicU64),
            _ => {
                // The region's owner may be reading it meanwhile.
                let (start, len, mut old) = (target.cast(), size_of::<T>(), T::ZERO);
                words::copy_out(Span { start, len }, (&raw mut old).cast());
                if let Some(new) = next(operation, old, operand, compare) {
                    words::copy_in((&raw const new).cast(), Span { start, len });
                }
                old
            }
        }
    }
}
