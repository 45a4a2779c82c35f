//! The illumos shim: the platform, and Mellanox cards through the `daplt` driver.
//!
//! Whatever only illumos can answer goes through [`Calls`]. The rest builds and runs on Linux too,
//! where the tests put a stand-in kernel behind that trait.
//!
//! Programs reach it through the `tagwire` crate.

#![doc(hidden)]

#[cfg(target_os = "illumos")]
pub mod affinity;
mod calls;
pub mod mellanox;
#[cfg(target_os = "illumos")]
mod native;
mod platform;

pub use calls::{Calls, Doorbells, Links, Partition, Process};
#[cfg(target_os = "illumos")]
pub use native::Native;
pub use platform::Illumos;
