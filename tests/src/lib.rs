//! What the test suites share.

pub mod c_header;
pub mod collectives;
#[cfg(target_os = "linux")]
pub mod illumos;
mod pattern;
#[cfg(target_os = "linux")]
pub mod ranks;
pub mod station;
pub mod threads;

pub use pattern::pattern;
