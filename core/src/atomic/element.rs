//! The arithmetic of one element.

use core::cmp::Ordering;
use core::ops::{Add, Mul, Sub};

use super::Operation;

/// A number that atomics work on.
///
/// # Safety
/// It has no padding, and any bits are a valid value.
pub(super) unsafe trait Element: Copy + PartialOrd {
    const ZERO: Self;
    const ONE: Self;
    const INTEGER: bool = false;

    fn sum(self, other: Self) -> Self;

    fn product(self, other: Self) -> Self;

    /// Takes the bits of `mask` from `other`. Only integers have bits.
    fn blend(self, _other: Self, _mask: Self) -> Self {
        self
    }
}

/// What `operation` stores over `old`, if anything.
#[cfg_attr(not(target_os = "none"), inline(always))]
pub(super) fn next<T: Element>(operation: Operation, old: T, operand: T, compare: T) -> Option<T> {
    let truth = |holds| Some(if holds { T::ONE } else { T::ZERO });
    let swap_if = |holds: bool| holds.then_some(operand);
    match operation {
        Operation::Min => swap_if(operand < old),
        Operation::Max => swap_if(operand > old),
        Operation::Sum => Some(old.sum(operand)),
        Operation::Product => Some(old.product(operand)),
        Operation::LogicalOr => truth(old != T::ZERO || operand != T::ZERO),
        Operation::LogicalAnd => truth(old != T::ZERO && operand != T::ZERO),
        Operation::LogicalXor => truth((old != T::ZERO) != (operand != T::ZERO)),
        Operation::BitOr => Some(old.blend(operand, operand)),
        Operation::BitAnd => Some(T::ZERO.blend(old, operand)),
        Operation::BitXor => Some(old.blend(operand.blend(T::ZERO, old), operand)),
        Operation::Read => None,
        Operation::Write => Some(operand),
        Operation::SwapIfEqual => swap_if(compare == old),
        Operation::SwapIfNotEqual => swap_if(compare != old),
        Operation::SwapIfLessOrEqual => swap_if(compare <= old),
        Operation::SwapIfLess => swap_if(compare < old),
        Operation::SwapIfGreaterOrEqual => swap_if(compare >= old),
        Operation::SwapIfGreater => swap_if(compare > old),
        Operation::MaskedSwap => Some(old.blend(operand, compare)),
    }
}

macro_rules! integers {
    ($($integer:ty)*) => {$(
        // SAFETY: true of every integer.
        unsafe impl Element for $integer {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const INTEGER: bool = true;

            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }

            fn blend(self, other: Self, mask: Self) -> Self {
                other & mask | self & !mask
            }
        }
    )*};
}

integers!(i8 u8 i16 u16 i32 u32 i64 u64 i128 u128);

macro_rules! reals {
    ($($real:ty)*) => {$(
        // SAFETY: true of every floating-point number.
        unsafe impl Element for $real {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;

            fn sum(self, other: Self) -> Self {
                self + other
            }

            fn product(self, other: Self) -> Self {
                self * other
            }
        }
    )*};
}

reals!(f32 f64);

/// A real and an imaginary part.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(super) struct Complex<T>(T, T);

impl<T: PartialEq> PartialOrd for Complex<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

// SAFETY: two elements of one type lie side by side.
unsafe impl<T> Element for Complex<T>
where
    T: Element + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    const ZERO: Self = Self(T::ZERO, T::ZERO);
    const ONE: Self = Self(T::ONE, T::ZERO);

    fn sum(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1 + other.1)
    }

    fn product(self, other: Self) -> Self {
        Self(
            self.0 * other.0 - self.1 * other.1,
            self.0 * other.1 + self.1 * other.0,
        )
    }
}
