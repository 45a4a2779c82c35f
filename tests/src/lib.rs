//! What the test suites share.

pub mod c_header;
#[cfg(target_os = "linux")]
pub mod illumos;
mod pattern;
#[cfg(target_os = "linux")]
pub mod ranks;
pub mod station;
pub mod threads;

pub use pattern::pattern;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust-api.md")]
struct TheExamplesOfTheRustPageRun;
