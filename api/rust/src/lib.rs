//! Tagged messages, remote reads and writes, and atomics for parallel jobs.

pub mod names;
#[doc(hidden)]
pub mod pmi;
pub mod raw;
mod vector;

pub use tagwire_core::{Address, Error, ErrorKind, JobKey, Peer, Result};
pub use vector::AddressVector;
