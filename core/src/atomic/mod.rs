//! The types and operations of remote atomics, and how they change memory.
//!
//! Elements travel and are stored in the machine's own byte order.

mod element;
#[cfg(all(target_arch = "x86_64", not(target_os = "none")))]
mod extended;
#[cfg(test)]
mod tests;
mod update;

pub(crate) use update::apply;

/// The type of the elements that an atomic operation works on. The numbers are libfabric's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Datatype {
    /// `i8`.
    I8,
    /// `u8`.
    U8,
    /// `i16`.
    I16,
    /// `u16`.
    U16,
    /// `i32`.
    I32,
    /// `u32`.
    U32,
    /// `i64`.
    I64,
    /// `u64`.
    U64,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// Two `f32`, the real part first.
    ComplexF32,
    /// Two `f64`, the real part first.
    ComplexF64,
    /// C's `long double`, which only x86-64 hosts support.
    LongDouble,
    /// Two `long double`, the real part first.
    ComplexLongDouble,
    /// `i128`.
    I128,
    /// `u128`.
    U128,
}

impl Datatype {
    /// Every type, in the order of their numbers.
    pub const ALL: [Self; 16] = [
        Self::I8,
        Self::U8,
        Self::I16,
        Self::U16,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::U64,
        Self::F32,
        Self::F64,
        Self::ComplexF32,
        Self::ComplexF64,
        Self::LongDouble,
        Self::ComplexLongDouble,
        Self::I128,
        Self::U128,
    ];

    /// The type with this number.
    #[inline]
    pub fn from_wire(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number)).copied()
    }

    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::ComplexF32 => 8,
            Self::ComplexF64 | Self::LongDouble | Self::I128 | Self::U128 => 16,
            Self::ComplexLongDouble => 32,
        }
    }

    /// Whether the CPU can update an aligned element atomically, with no lock.
    #[inline]
    pub const fn is_native(self) -> bool {
        self.size() <= if cfg!(target_has_atomic = "64") { 8 } else { 4 }
    }

    const fn is_integer(self) -> bool {
        self as u8 <= Self::U64 as u8 || matches!(self, Self::I128 | Self::U128)
    }

    const fn is_complex(self) -> bool {
        matches!(
            self,
            Self::ComplexF32 | Self::ComplexF64 | Self::ComplexLongDouble
        )
    }

    const fn is_available(self) -> bool {
        cfg!(all(target_arch = "x86_64", not(target_os = "none")))
            || !matches!(self, Self::LongDouble | Self::ComplexLongDouble)
    }
}

/// What an atomic operation makes of each target element. Integers wrap. The numbers are
/// libfabric's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Operation {
    /// The operand, if that is less.
    Min,
    /// The operand, if that is greater.
    Max,
    /// Its sum with the operand.
    Sum,
    /// Its product with the operand.
    Product,
    /// 1 if it or the operand is not zero, else 0.
    LogicalOr,
    /// 1 if neither it nor the operand is zero, else 0.
    LogicalAnd,
    /// `target | operand`.
    BitOr,
    /// `target & operand`.
    BitAnd,
    /// 1 if exactly one of it and the operand is zero, else 0.
    LogicalXor,
    /// `target ^ operand`.
    BitXor,
    /// Nothing: the element is only fetched.
    Read,
    /// The operand.
    Write,
    /// The operand, if `compare == target`.
    SwapIfEqual,
    /// The operand, if `compare != target`.
    SwapIfNotEqual,
    /// The operand, if `compare <= target`.
    SwapIfLessOrEqual,
    /// The operand, if `compare < target`.
    SwapIfLess,
    /// The operand, if `compare >= target`.
    SwapIfGreaterOrEqual,
    /// The operand, if `compare > target`.
    SwapIfGreater,
    /// The operand in the bits that are set in `compare`.
    MaskedSwap,
}

impl Operation {
    /// Every operation, in the order of their numbers.
    pub const ALL: [Self; 19] = [
        Self::Min,
        Self::Max,
        Self::Sum,
        Self::Product,
        Self::LogicalOr,
        Self::LogicalAnd,
        Self::BitOr,
        Self::BitAnd,
        Self::LogicalXor,
        Self::BitXor,
        Self::Read,
        Self::Write,
        Self::SwapIfEqual,
        Self::SwapIfNotEqual,
        Self::SwapIfLessOrEqual,
        Self::SwapIfLess,
        Self::SwapIfGreaterOrEqual,
        Self::SwapIfGreater,
        Self::MaskedSwap,
    ];

    /// The operation with this number.
    #[inline]
    pub fn from_wire(number: u8) -> Option<Self> {
        Self::ALL.get(usize::from(number)).copied()
    }

    /// Whether it needs an operand for each element.
    #[inline]
    pub const fn takes_operand(self) -> bool {
        self.writes()
    }

    /// Whether it needs a value to compare with, or a mask, for each element.
    #[inline]
    pub const fn takes_compare(self) -> bool {
        self as u8 >= Self::SwapIfEqual as u8
    }

    /// Whether it may change the target.
    #[inline]
    pub const fn writes(self) -> bool {
        !matches!(self, Self::Read)
    }

    /// Whether it is defined for `datatype` on this machine.
    #[inline]
    pub const fn supports(self, datatype: Datatype) -> bool {
        let defined = match self {
            Self::BitOr | Self::BitAnd | Self::BitXor | Self::MaskedSwap => datatype.is_integer(),
            Self::Min
            | Self::Max
            | Self::SwapIfLessOrEqual
            | Self::SwapIfLess
            | Self::SwapIfGreaterOrEqual
            | Self::SwapIfGreater => !datatype.is_complex(),
            _ => true,
        };
        defined && datatype.is_available()
    }
}
