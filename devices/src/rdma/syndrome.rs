//! Why a card failed a request.

use core::fmt;

/// The cause of an error completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syndrome {
    /// The cause, as Mellanox cards number it.
    pub code: u8,
    /// The maker's own detail.
    pub vendor: u32,
}

impl Syndrome {
    /// Stands for a completion that makes no sense, or a cause that has no number here.
    pub const UNEXPECTED: u8 = 0xff;
    /// The peer's card knows no such key, or the key does not allow this.
    pub(super) const REMOTE_ACCESS: u8 = 0x13;
    /// The peer's card could not finish the request.
    pub(super) const REMOTE_OPERATION: u8 = 0x14;

    fn name(self) -> &'static str {
        match self.code {
            0x01 => "local length error",
            0x02 => "local operation error",
            0x04 => "local protection error",
            0x05 => "flushed, as the queue pair had failed",
            0x06 => "memory window bind error",
            0x10 => "bad response",
            0x11 => "local access error",
            0x12 => "invalid request",
            0x13 => "remote access error",
            0x14 => "remote operation error",
            0x15 => "retries used up, as the peer is dead or the fabric does not lead to it",
            0x16 => "receiver-not-ready retries used up",
            0x22 => "aborted by the peer",
            _ => "unexpected completion",
        }
    }
}

impl fmt::Display for Syndrome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, Self { code, vendor }) = (self.name(), self);
        write!(f, "{name} (syndrome {code:#04x}, vendor code {vendor:#x})")
    }
}
