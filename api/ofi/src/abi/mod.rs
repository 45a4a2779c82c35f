//! The part of libfabric's binary interface that we use, so that building needs no headers.

mod arguments;
mod attributes;
mod constants;
mod declare;
mod error;
mod handle;
mod info;
mod objects;
#[cfg(test)]
mod tests;
mod transfers;

pub use std::ffi::{c_char, c_int};

pub use self::{arguments::*, attributes::*, constants::*, error::*};
pub use self::{handle::*, info::*, objects::*, transfers::*};
