//! What the test suites share.

pub mod c_header;
mod pattern;
pub mod station;
pub mod threads;

pub use pattern::pattern;
