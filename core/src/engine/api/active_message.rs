//! An active message, as its handler sees it.

use alloc::vec::Vec;

use crate::Peer;
use crate::engine::post::{OpId, Status};

/// The most arguments of an active message.
pub const MAX_ACTIVE_ARGS: usize = 16;
/// The longest payload of an active message.
pub const MAX_ACTIVE_PAYLOAD: usize = 1 << 20;

/// An active message that has arrived.
pub struct ActiveMessage {
    source: Peer,
    handler: u32,
    args: heapless::Vec<u64, MAX_ACTIVE_ARGS>,
    /// The arguments, then the payload.
    bytes: Vec<u8>,
}

impl ActiveMessage {
    /// Who sent it.
    pub fn source(&self) -> Peer {
        self.source
    }

    /// The number of the handler that it is for.
    pub fn handler(&self) -> u32 {
        self.handler
    }

    /// Its arguments.
    pub fn args(&self) -> &[u64] {
        &self.args
    }

    /// Its payload.
    pub fn payload(&self) -> &[u8] {
        &self.bytes[8 * self.args.len()..]
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

/// An active message whose receive has been posted.
pub(super) struct Arriving {
    pub op: OpId,
    pub status: Status,
    pub bytes: Vec<u8>,
}

impl Arriving {
    /// `None` if its sender sent nonsense.
    pub fn into_message(self) -> Option<ActiveMessage> {
        let Self { status, bytes, .. } = self;
        let count = usize::try_from(status.tag.high())
            .ok()
            .filter(|count| *count <= MAX_ACTIVE_ARGS)?;
        let args = bytes.as_chunks().0.get(..count)?.iter();
        Some(ActiveMessage {
            source: status.source,
            handler: status.tag.low() as u32,
            args: args.map(|arg| u64::from_le_bytes(*arg)).collect(),
            bytes,
        })
    }
}
