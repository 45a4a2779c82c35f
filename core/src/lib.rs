//! The state machines of tagwire. Nothing here calls an OS or reads a clock of its own.

#![no_std]

extern crate alloc;
#[cfg(test)]
extern crate std;

pub mod address;
pub mod atomic;
pub mod datagram;
pub mod device;
mod error;
pub mod handshake;
pub mod header_queue;
pub mod memory;
pub mod mmio;
pub mod pio;
mod platform;
pub mod rings;
pub mod settings;
pub mod slab;

pub use address::{Address, JobKey};
pub use device::Peer;
pub use error::{Error, ErrorKind, Result};
pub use platform::{Descriptor, Instant, Platform};
