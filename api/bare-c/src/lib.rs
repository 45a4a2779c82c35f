//! [`tagwire_bare`] for C: `make bare-library` builds it, and `include/tagwire.h` declares it.
//!
//! The comments of the public items are those of the header.

#![no_std]

extern crate alloc;

mod endpoint;
mod machine;
mod status;

pub use endpoint::*;
pub use machine::*;
pub use status::*;
