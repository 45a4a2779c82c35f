//! What the test suites share.

pub mod c_header;
pub mod station;
