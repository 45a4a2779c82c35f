//! The part of libfabric's binary interface that we use, so that building needs no headers.
//!
//! Everything is declared through the two macros below, which also list it for the test that
//! compares it with the real headers.

/// Declares constants under their C names, in groups of one type.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i128)] = &[$($((stringify!($name), $name as i128),)*)*];
    };
}

/// Declares C structures. `<=` in place of `=` marks one that later versions extend, of which we
/// use only the start.
macro_rules! structures {
    ($($name:ident $relation:tt $c_name:ident { $($field:ident: $type:ty,)* })*) => {
        $(
            #[allow(dead_code, reason = "some are only checked, or only read by C")]
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }
        )*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::tests::Layout] = &[$(super::tests::Layout {
            name: concat!("struct ", stringify!($c_name)),
            size: size_of::<$name>(),
            extensible: stringify!($relation).len() == 2,
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        },)*];
    };
}

mod arguments;
mod attributes;
mod constants;
mod objects;
#[cfg(test)]
mod tests;
mod transfers;

pub use std::ffi::{c_char, c_int, c_void};

pub use crate::object::{Handle, Object, Out};

pub use self::{arguments::*, attributes::*, constants::*, objects::*, transfers::*};

/// What the application passes with a call, and gets back with its completion.
pub type Context = *mut c_void;

/// A local memory descriptor, which we never need.
pub type Desc = *mut c_void;

/// A peer, as an address vector numbers it.
pub type FiAddr = u64;

/// An entry for a call that we do not offer. C's caller cleans up, so any arguments will do.
pub type Missing = extern "C" fn() -> isize;

/// Fills a [`Missing`] entry. It has one address, which marks an object as ours.
#[inline(never)]
pub extern "C" fn missing() -> isize {
    -FI_ENOSYS as isize
}

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
