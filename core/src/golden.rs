//! For the tests that hold samples of docs/wire-format.md. Released versions send those bytes, so
//! a sample changes only together with [`WIRE_VERSION`](crate::handshake::WIRE_VERSION).

use std::format;
use std::string::String;

/// `sample` is in hexadecimal, with space between its fields.
#[track_caller]
pub fn assert_bytes(bytes: &[u8], sample: &str) {
    let found: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(found, sample.replace([' ', '\n'], ""));
}
