//! What the safe API takes as a buffer.
//!
//! A buffer is any plain data that stays where it is when its handle moves: a reference, a `Box`,
//! an `Arc`, a `Vec` or a `Registered`.
//! "Plain" is what zerocopy says, so slices and structs of numbers qualify.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::registered::Registered;
use crate::Result;
use crate::atomic::Datatype;
use crate::engine::Buffers;
use crate::memory::Span;

/// Several buffers that count as one, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vectored<B>(pub Vec<B>);

/// Bytes to send: plain data behind a reference, `Box`, `Arc` or `Vec`; a `String`; a number; or,
/// with the feature of that name, `bytes::Bytes`. The trait is sealed.
pub trait Source: sealed::Readable {}
impl<B: sealed::Readable> Source for B {}

/// Room to receive into: all of it, so a `Vec` needs its length, not just capacity. The trait is
/// sealed.
pub trait Target: sealed::Writable {}
impl<B: sealed::Writable> Target for B {}

/// A buffer that owns none of its bytes, which is what a [`Scope`](super::Scope) takes. The trait
/// is sealed.
pub trait Borrowed: sealed::Lent {}
impl<B: sealed::Lent> Borrowed for B {}

pub(super) mod sealed {
    use super::{Buffers, Result, Span};

    pub trait OnePiece {
        fn span(&self) -> Span;
    }

    pub trait OnePieceMut {
        fn span_mut(&mut self) -> Span;
    }

    pub trait Readable {
        fn readable(&self) -> Result<Buffers>;
    }

    pub trait Writable {
        fn writable(&mut self) -> Result<Buffers>;
    }

    pub trait Lent {}
}

use sealed::{Lent, OnePiece, OnePieceMut, Readable, Writable};

macro_rules! one_piece {
    (mut $($handle:ty: [$($bound:tt)*]),*) => {$(
        impl<T: IntoBytes + FromBytes $($bound)*> OnePieceMut for $handle {
            #[inline(always)]
            fn span_mut(&mut self) -> Span {
                Span::of_mut((**self).as_mut_bytes())
            }
        }

        impl<T: IntoBytes + FromBytes $($bound)*> Writable for $handle {
            #[inline(always)]
            fn writable(&mut self) -> Result<Buffers> {
                Ok(self.span_mut().into())
            }
        }
    )*};
    ($($handle:ty: [$($bound:tt)*]),*) => {$(
        impl<T: IntoBytes + Immutable $($bound)*> OnePiece for $handle {
            #[inline(always)]
            fn span(&self) -> Span {
                Span::of((**self).as_bytes())
            }
        }

        impl<T: IntoBytes + Immutable $($bound)*> Readable for $handle {
            #[inline(always)]
            fn readable(&self) -> Result<Buffers> {
                Ok(self.span().into())
            }
        }
    )*};
}

one_piece!(&T: [+ ?Sized], &mut T: [+ ?Sized], Box<T>: [+ ?Sized], Arc<T>: [+ ?Sized], Vec<T>: []);
one_piece!(Registered<T>: []);
one_piece!(mut Registered<T>: []);
one_piece!(mut &mut T: [+ ?Sized], Box<T>: [+ ?Sized], Vec<T>: []);

macro_rules! bytes {
    ($($handle:ty),*) => {$(
        impl OnePiece for $handle {
            #[inline(always)]
            fn span(&self) -> Span {
                Span::of(self.as_ref())
            }
        }

        impl Readable for $handle {
            #[inline(always)]
            fn readable(&self) -> Result<Buffers> {
                Ok(self.span().into())
            }
        }
    )*};
}

bytes!(String);
#[cfg(feature = "bytes")]
bytes!(bytes::Bytes);

/// A number moves with its request, so the engine gets a copy.
macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Readable for $number {
            fn readable(&self) -> Result<Buffers> {
                // SAFETY: the bytes are borrowed.
                unsafe { Buffers::from(Span::of(self.as_bytes())).copy() }
            }
        }
    )*};
}

numbers!(
    i8, u8, i16, u16, i32, u32, i64, u64, i128, u128, isize, usize, f32, f64
);

impl<B: OnePiece> Readable for Vectored<B> {
    fn readable(&self) -> Result<Buffers> {
        Buffers::vectored(self.0.iter().map(B::span))
    }
}

impl<B: OnePieceMut> Writable for Vectored<B> {
    fn writable(&mut self) -> Result<Buffers> {
        Buffers::vectored(self.0.iter_mut().map(B::span_mut))
    }
}

impl Lent for () {}
impl<T: ?Sized> Lent for &T {}
impl<T: ?Sized> Lent for &mut T {}
impl<B: Lent> Lent for Vectored<B> {}
impl<A: Lent, B: Lent> Lent for (A, B) {}

/// A number that remote atomics work on. Complex numbers are pairs, the real part first.
pub trait Element: IntoBytes + FromBytes + Immutable + Copy {
    /// Its name on the wire.
    const DATATYPE: Datatype;
}

macro_rules! elements {
    ($($type:ty => $name:ident),*) => {$(
        impl Element for $type {
            const DATATYPE: Datatype = Datatype::$name;
        }
    )*};
}

elements!(
    i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64,
    i128 => I128, u128 => U128, f32 => F32, f64 => F64, [f32; 2] => ComplexF32, [f64; 2] => ComplexF64
);
