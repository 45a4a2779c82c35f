//! The card's side of the header queue and the eager buffers.

use super::memory::{Area, Memory};
use super::{Config, Statistics};

const HEADER_TAIL: usize = 0;
const HEADER_HEAD: usize = 8;
const EAGER_TAIL: usize = 16;
const EAGER_HEAD: usize = 24;
const EAGER_OFFSET_TAIL: usize = 32;

const KIND_EAGER: u64 = 1 << 12;
const KIND_ERROR: u64 = 3 << 12;
const BAD_VERSION: u64 = 4 << 56;
const BAD_TID: u64 = 1 << 59;
const BAD_CRC: u64 = 1 << 63;

/// A receive queue that is turned on.
#[derive(Default)]
pub(super) struct Receiver {
    /// Entries written since it was.
    written: usize,
    /// The eager buffer being filled, and the bytes of it that are used.
    buffer: usize,
    used: usize,
}

impl Receiver {
    pub(super) fn start(memory: &Memory) -> Self {
        for area in [Area::Headers, Area::Tail, Area::Registers] {
            memory.fill(area, 0);
        }
        Self::default()
    }

    pub(super) fn has_entries(memory: &Memory) -> bool {
        head(memory) != memory.get(Area::Registers, HEADER_TAIL)
    }

    pub(super) fn deliver(
        &mut self,
        memory: &Memory,
        config: &Config,
        (header, payload): (&[u8; 56], &[u8]),
        is_corrupt: bool,
        statistics: &mut Statistics,
    ) {
        let mut flags = (56 + payload.len() as u64 + 4) / 4;
        flags |= match (header[23] >> 6, header[23] >> 2 & 3) {
            (1, 0) if payload.is_empty() => KIND_EAGER,
            // The payload is placed first, so it may use a buffer although its header is dropped.
            (1, 0) => KIND_EAGER | self.place(memory, config, payload, is_corrupt, statistics),
            // An expected packet, and no buffer is ever registered for one.
            (1, _) => BAD_TID,
            _ => KIND_ERROR | BAD_VERSION,
        };
        let next = ((self.written + 1) % config.entries * config.entry / 4) as u64;
        if next == head(memory) {
            statistics.header_overflows += 1;
            return;
        }
        let entry = self.written % config.entries * config.entry;
        let start = config.entry - 64;
        memory.write(Area::Headers, entry + start, header);
        if is_corrupt {
            memory.write(Area::Headers, entry + start + 48, b"garbled!");
            flags |= BAD_CRC;
        }
        if !config.tail {
            flags |= (self.written as u64 % 13 + 1) << 28;
        }
        memory.set(
            Area::Headers,
            entry + config.entry - 8,
            flags | (start as u64 / 4) << 44,
        );
        memory.set(Area::Registers, HEADER_TAIL, next);
        memory.set(Area::Tail, 0, next);
        self.written += 1;
        statistics.received += 1;
        statistics.header_laps += u64::from(next == 0);
    }

    /// Stores a payload, and returns the flags that say where, or that there was no room.
    fn place(
        &mut self,
        memory: &Memory,
        config: &Config,
        payload: &[u8],
        is_corrupt: bool,
        statistics: &mut Statistics,
    ) -> u64 {
        if payload.len() > config.buffer {
            return BAD_TID;
        }
        if self.used + payload.len() > config.buffer || (self.used > 0 && !config.packed) {
            let next = (self.buffer + 1) % config.buffers;
            if next as u64 == memory.get(Area::Registers, EAGER_HEAD) {
                statistics.eager_overflows += 1;
                return BAD_TID;
            }
            (self.buffer, self.used) = (next, 0);
            statistics.eager_laps += u64::from(next == 0);
        }
        let flags = 1 << 15 | (self.buffer as u64) << 16 | (self.used as u64 / 64) << 32;
        let offset = self.buffer * config.buffer + self.used;
        memory.write(Area::Eager, offset, payload);
        if is_corrupt {
            memory.write(Area::Eager, offset, &[!payload[0]]);
        }
        self.used += payload.len().next_multiple_of(64);
        memory.set(Area::Registers, EAGER_TAIL, self.buffer as u64);
        memory.set(Area::Registers, EAGER_OFFSET_TAIL, self.used as u64 / 64);
        flags
    }
}

fn head(memory: &Memory) -> u64 {
    memory.get(Area::Registers, HEADER_HEAD) & 0x7ffff
}
