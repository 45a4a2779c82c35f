//! The operations that reductions and scans combine elements with.
//!
//! Besides those here, any `Fn(T, T) -> T` is one, if it is associative:
//!
//! ```
//! # use tagwire_core::{Collectives, Result, device::Device};
//! # fn example<F: Device>(mut world: Collectives<'_, F>, cost: u64) -> Result<()> {
//! let own = [cost, world.rank() as u64];
//! let [least, rank] = world.all_reduce_one(own, |a: [u64; 2], b: [u64; 2]| a.min(b))?;
//! # Ok(())
//! # }
//! ```

use core::marker::PhantomData;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An element of a collective: a number, or an array or struct of them without padding.
pub trait Plain: IntoBytes + FromBytes + Immutable + Copy + Send + Sync + 'static {}
impl<T: IntoBytes + FromBytes + Immutable + Copy + Send + Sync + 'static> Plain for T {}

/// An associative operation.
pub trait Reduction<T>: Sync {
    /// Whether the operands may be taken out of the order of rank. That lets the members of a host
    /// combine theirs first, even if their ranks are not consecutive.
    const COMMUTES: bool = false;

    /// `left` comes from lower ranks than `right`, unless the operation commutes.
    fn combine(&self, left: T, right: T) -> T;
}

impl<T, F: Fn(T, T) -> T + Sync> Reduction<T> for F {
    #[inline(always)]
    fn combine(&self, left: T, right: T) -> T {
        self(left, right)
    }
}

/// Adds. Integers wrap.
#[derive(Clone, Copy, Debug)]
pub struct Sum;
/// Multiplies. Integers wrap.
#[derive(Clone, Copy, Debug)]
pub struct Product;
/// The least, or a NaN if there is one.
#[derive(Clone, Copy, Debug)]
pub struct Min;
/// The greatest, or a NaN if there is one.
#[derive(Clone, Copy, Debug)]
pub struct Max;
/// The bits that are set in all.
#[derive(Clone, Copy, Debug)]
pub struct BitAnd;
/// The bits that are set in any.
#[derive(Clone, Copy, Debug)]
pub struct BitOr;
/// The bits that are set in an odd number.
#[derive(Clone, Copy, Debug)]
pub struct BitXor;

macro_rules! built_in {
    ($type:ty: $($name:ident => $combine:expr),*) => {$(
        impl Reduction<$type> for $name {
            const COMMUTES: bool = true;

            #[inline(always)]
            fn combine(&self, left: $type, right: $type) -> $type {
                $combine(left, right)
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        built_in!($type:
            Sum => <$type>::wrapping_add,
            Product => <$type>::wrapping_mul,
            Min => Ord::min,
            Max => Ord::max,
            BitAnd => core::ops::BitAnd::bitand,
            BitOr => core::ops::BitOr::bitor,
            BitXor => core::ops::BitXor::bitxor
        );
    )*};
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        const _: () = {
            /// Which NaN comes out of arithmetic depends on the CPU and the compiler, and all
            /// members must get the same bits.
            #[inline(always)]
            fn settled(value: $type) -> $type {
                if value.is_nan() { <$type>::from_bits(!0) } else { value }
            }

            built_in!($type:
                Sum => |a: $type, b: $type| settled(a + b),
                Product => |a: $type, b: $type| settled(a * b),
                Min => |a: $type, b: $type| if a.is_nan() | (a < b) { a } else { b },
                Max => |a: $type, b: $type| if a.is_nan() | (a > b) { a } else { b }
            );
        };
    )*};
}

integers!(
    i8, u8, i16, u16, i32, u32, i64, u64, i128, u128, isize, usize
);
floats!(f32, f64);

/// Which operand the buffer that takes the result holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Left,
    Right,
}

/// An operation on bytes, so that the algorithms are compiled once for all types.
#[derive(Clone, Copy)]
pub(super) struct Fold<'a> {
    pub unit: usize,
    pub align: usize,
    pub commutes: bool,
    pub kernel: &'a (dyn Kernel + 'a),
}

pub(super) trait Kernel: Sync {
    /// Both have the same number of whole, aligned elements.
    fn apply(&self, into: &mut [u8], side: Side, other: &[u8]);
}

pub(super) struct Typed<T, R>(R, PhantomData<T>);

impl<T: Plain, R: Reduction<T>> Typed<T, R> {
    pub fn new(reduction: R) -> Self {
        Self(reduction, PhantomData)
    }

    #[inline]
    pub fn fold(&self) -> Fold<'_> {
        Fold {
            unit: size_of::<T>().max(1),
            align: align_of::<T>(),
            commutes: R::COMMUTES,
            kernel: self,
        }
    }

    #[inline(always)]
    fn combine_all(&self, into: &mut [T], side: Side, other: &[T]) {
        let pairs = into.iter_mut().zip(other);
        match side {
            Side::Left => pairs.for_each(|(into, other)| *into = self.0.combine(*into, *other)),
            Side::Right => pairs.for_each(|(into, other)| *into = self.0.combine(*other, *into)),
        }
    }

    #[cfg(all(target_arch = "x86_64", not(target_os = "none")))]
    #[target_feature(enable = "avx2")]
    fn combine_with_avx2(&self, into: &mut [T], side: Side, other: &[T]) {
        self.combine_all(into, side, other);
    }
}

#[cfg(all(target_arch = "x86_64", not(target_os = "none")))]
cpufeatures::new!(avx2, "avx2");

impl<T: Plain, R: Reduction<T>> Kernel for Typed<T, R> {
    #[inline]
    fn apply(&self, into: &mut [u8], side: Side, other: &[u8]) {
        if into.is_empty() {
            return;
        }
        let (Ok(into), Ok(other)) = (<[T]>::mut_from_bytes(into), <[T]>::ref_from_bytes(other))
        else {
            unreachable!("buffers are cut between elements");
        };
        #[cfg(all(target_arch = "x86_64", not(target_os = "none")))]
        if into.len() >= 16 && avx2::get() {
            // SAFETY: this CPU has AVX2.
            #[allow(unsafe_code)]
            return unsafe { self.combine_with_avx2(into, side, other) };
        }
        self.combine_all(into, side, other);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_operation_does_what_it_is_named_for() {
        let on_bytes = [
            Sum.combine(204u8, 106),
            Product.combine(204, 106),
            Min.combine(204, 106),
            Max.combine(204, 106),
            BitAnd.combine(204, 106),
            BitOr.combine(204, 106),
            BitXor.combine(204, 106),
        ];
        assert_eq!(on_bytes, [54, 120, 106, 204, 72, 238, 166]);
        let on_floats = [
            Sum.combine(-3.0f32, 0.5),
            Product.combine(-3.0, 0.5),
            Min.combine(-3.0, 0.5),
            Max.combine(-3.0, 0.5),
        ];
        assert_eq!(on_floats, [-2.5, -1.5, -3.0, 0.5]);
    }

    #[test]
    fn a_nan_is_never_lost_and_a_sum_of_two_has_the_same_bits_from_either_side() {
        for (a, b) in [(f64::NAN, 1.0), (1.0, f64::NAN)] {
            assert!(Min.combine(a, b).is_nan() && Max.combine(a, b).is_nan());
        }
        let [first, second] = [1, 2].map(|mark| [f64::from_bits(f64::NAN.to_bits() | mark); 40]);
        let (sum, mut left, mut right) = (Typed::<f64, _>::new(Sum), first, second);
        sum.apply(left.as_mut_bytes(), Side::Left, second.as_bytes());
        sum.apply(right.as_mut_bytes(), Side::Right, first.as_bytes());
        assert!(left[0].is_nan() && left.as_bytes() == right.as_bytes());
    }
}
