//! From work requests to the entries of a send ring.

use tagwire_core::device::Direction;
use tagwire_core::rings::{CHUNK, Entry, Generation, MAX_ENTRY, UNIT};
use zerocopy::IntoBytes;

use super::layout::*;
use crate::rdma::{Piece, Work};

/// The length of the count before inline bytes.
const COUNT: usize = 4;

/// The most inline bytes in a slot of `stride` bytes, which is at least a chunk.
pub(super) fn inline_capacity(generation: Generation, stride: usize) -> usize {
    let len = stride.min(MAX_ENTRY);
    let segments = match generation {
        Generation::Hermon => len / CHUNK,
        Generation::Tavor | Generation::Arbel => 1,
    };
    len - UNIT - segments * COUNT
}

#[inline]
pub(super) fn data(piece: Piece) -> [u8; UNIT] {
    zerocopy::transmute!(Data {
        len: piece.len.into(),
        key: piece.key.into(),
        address: piece.address.into(),
    })
}

/// The entry for `work`. Inline bytes must fit an entry.
#[inline]
pub fn encode(generation: Generation, work: Work<'_>, signalled: bool) -> Entry {
    let start = |opcode, immediate: u32| {
        let flags = match (generation, signalled) {
            (Generation::Hermon, true) => HERMON_SIGNALLED,
            (Generation::Hermon, false) => 0,
            (_, true) => TAVOR_SEND | TAVOR_SIGNALLED,
            (_, false) => TAVOR_SEND,
        };
        let control = Control {
            flags: flags.into(),
            immediate: immediate.into(),
            ..Control::default()
        };
        let mut entry = Entry::new(opcode);
        entry.bytes[..UNIT].copy_from_slice(control.as_bytes());
        entry
    };
    let mut entry;
    match work {
        Work::Inline { immediate, parts } => {
            entry = start(OPCODE_SEND_IMMEDIATE, immediate);
            // On Hermon no inline segment may cross a chunk's end.
            let reach = if generation == Generation::Hermon {
                CHUNK
            } else {
                MAX_ENTRY
            };
            push_inline(&mut entry, parts, reach);
            entry.self_contained = true;
        }
        Work::Send { immediate, local } => {
            entry = start(OPCODE_SEND_IMMEDIATE, immediate);
            entry.push(&data(local));
        }
        Work::Transfer {
            direction,
            local,
            remote,
        } => {
            let is_read = direction == Direction::Read;
            entry = start(
                if is_read {
                    OPCODE_RDMA_READ
                } else {
                    OPCODE_RDMA_WRITE
                },
                0,
            );
            let remote = RemoteAddress {
                address: remote.address.into(),
                key: remote.key.into(),
                ..RemoteAddress::default()
            };
            entry.push(remote.as_bytes());
            entry.push(&data(local));
            entry.self_contained = is_read;
        }
        Work::Probe => {
            entry = start(OPCODE_RDMA_WRITE, 0);
            entry.push(RemoteAddress::default().as_bytes());
        }
    }
    entry
}

/// Appends inline segments, none of which crosses a multiple of `reach`.
#[inline]
fn push_inline(entry: &mut Entry, [mut first, mut second]: [&[u8]; 2], reach: usize) {
    while !(first.is_empty() && second.is_empty()) {
        let len = (first.len() + second.len()).min(reach - entry.len % reach - COUNT);
        entry.push(&(INLINE | len as u32).to_be_bytes());
        let (head, tail);
        (head, first) = first.split_at(len.min(first.len()));
        (tail, second) = second.split_at(len - head.len());
        entry.push(head);
        entry.push(tail);
    }
}
