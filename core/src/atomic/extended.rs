//! C's `long double` on x86-64. Rust has no such type, so the x87 unit does the arithmetic.

use core::arch::asm;
use core::cmp::Ordering;
use core::ops::{Add, Mul, Sub};

use super::element::Element;

/// An 80-bit number in the low bytes of 16.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Extended(u128);

/// Runs `$code` with `$right` in `st(0)` and `$left` in `st(1)`. It must pop both.
macro_rules! x87 {
    ($left:expr, $right:expr, $($code:literal),+; $($operands:tt)+) => {
        // SAFETY: it touches only the operands, and leaves the x87 stack empty, as it found it.
        unsafe {
            asm!(
                "fld tbyte ptr [{left}]", "fld tbyte ptr [{right}]", $($code),+,
                left = in(reg) $left, right = in(reg) $right, $($operands)+,
                out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
                options(nostack),
            )
        }
    };
}

macro_rules! operator {
    ($operator:ident, $method:ident, $instruction:literal) => {
        impl $operator for Extended {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                let mut result = Self::ZERO;
                x87!(&self, &other, $instruction, "fstp tbyte ptr [{result}]";
                    result = in(reg) &mut result);
                result
            }
        }
    };
}

operator!(Add, add, "faddp st(1), st");
operator!(Sub, sub, "fsubp st(1), st");
operator!(Mul, mul, "fmulp st(1), st");

impl PartialOrd for Extended {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let (above, below, unordered): (u8, u8, u8);
        x87!(other, self, "fucomip st, st(1)", "fstp st(0)",
            "seta {above}", "setb {below}", "setp {unordered}";
            above = out(reg_byte) above, below = out(reg_byte) below,
            unordered = out(reg_byte) unordered);
        (unordered == 0).then(|| above.cmp(&below))
    }
}

impl PartialEq for Extended {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

// SAFETY: it is an integer, and the x87 unit takes any bits, treating the invalid ones as NaN.
unsafe impl Element for Extended {
    const ZERO: Self = Self(0);
    const ONE: Self = Self(0x3fff_8000_0000_0000_0000);

    fn sum(self, other: Self) -> Self {
        self + other
    }

    fn product(self, other: Self) -> Self {
        self * other
    }
}
