//! The card's side of the send ring.
//!
//! Plain memory cannot tell us of a store. So both views are filled with a random marker, and a
//! block has been written once none of its words is the marker.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use tagwire_core::Result;

use super::memory::{Area, Memory};
use super::{Port, QUEUE_PAIR};

/// Where in its page the credit word lies.
pub(super) const CREDIT_OFFSET: usize = 0x1c0;
pub(super) const BY_REQUEST: u64 = 1 << 12;
pub(super) const BY_THRESHOLD: u64 = 1 << 13;
pub(super) const BY_FORCE: u64 = 1 << 15;
pub(super) const HALTED_BY_ERROR: u64 = 1 << 11 | 1 << 14;

/// A rule of the card that the driver broke.
pub type Violation = &'static str;

/// The keys that a context's packets must carry.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    pub(super) job: u16,
    pub(super) partition: Option<u16>,
}

pub(super) struct Sender {
    blocks: usize,
    marker: u64,
    /// Blocks taken from the ring since the last reset.
    taken: usize,
    /// How many of them have been paid back.
    returned: usize,
    /// The blocks of the packet that waits for the wire, if one does.
    staged: Vec<u8>,
}

impl Sender {
    pub(super) fn new(blocks: usize, marker: u64) -> Result<Self> {
        let mut staged = Vec::new();
        staged.try_reserve(blocks * 64)?;
        Ok(Self {
            blocks,
            marker,
            taken: 0,
            returned: 0,
            staged,
        })
    }

    pub(super) fn reset(&mut self, memory: &Memory) {
        memory.fill(Area::PioStart, self.marker);
        memory.fill(Area::PioBody, self.marker);
        (self.taken, self.returned) = (0, 0);
        self.staged.clear();
        memory.set(Area::Credits, CREDIT_OFFSET, 0);
    }

    /// The packet that waits for the wire, without its control word.
    pub(super) fn packet(&self) -> Option<&[u8]> {
        let control = u64::from_le_bytes(*self.staged.first_chunk()?);
        self.staged.get(8..4 * (control & 0xfff) as usize)
    }

    /// Takes the next packet out of the ring, if all of it has been written.
    pub(super) fn stage(
        &mut self,
        memory: &Memory,
        port: &Port,
        keys: Keys,
    ) -> Result<bool, Violation> {
        let block =
            |area, ahead: usize| &memory.words(area)[(self.taken + ahead) % self.blocks * 8..][..8];
        let written = |word: &AtomicU64| word.load(Acquire) != self.marker;
        let beyond_ring = |area| memory.words(area)[self.blocks * 8..].iter().take(8);
        if beyond_ring(Area::PioStart)
            .chain(beyond_ring(Area::PioBody))
            .any(written)
        {
            return Err("a write outside the ring");
        }
        if block(Area::PioBody, 0).iter().any(written) {
            return Err("a packet that starts in the body view");
        }
        let first = block(Area::PioStart, 0);
        if !first.iter().all(written) {
            return Ok(false);
        }
        let dwords = (u64::from_le(first[0].load(Relaxed)) & 0xfff) as usize;
        let count = dwords.div_ceil(16);
        if dwords < 16 {
            return Err("a packet shorter than its header");
        }
        if self.taken - self.returned + count > self.blocks {
            return Err("more blocks than credits");
        }
        for ahead in 1..count {
            if block(Area::PioStart, ahead).iter().any(written) {
                return Err("a packet's body in the start view");
            }
            if !block(Area::PioBody, ahead).iter().all(written) {
                return Ok(false);
            }
        }
        for word in first
            .iter()
            .chain((1..count).flat_map(|ahead| block(Area::PioBody, ahead)))
        {
            self.staged
                .extend_from_slice(&word.load(Relaxed).to_ne_bytes());
            word.store(self.marker, Relaxed);
        }
        self.taken += count;
        check(&self.staged, port, keys).map(|()| true)
    }

    /// The staged packet has left. Returns how many blocks it took.
    pub(super) fn finish(&mut self, memory: &Memory) -> Result<usize, Violation> {
        let (asked, count) = (self.staged[3] & 2 != 0, self.staged.len() / 64);
        self.staged.clear();
        if asked {
            self.return_credits(memory, BY_REQUEST)?;
        } else if (self.taken - self.returned) * 100 >= self.blocks * 33 {
            self.return_credits(memory, BY_THRESHOLD)?;
        }
        Ok(count)
    }

    pub(super) fn return_credits(&mut self, memory: &Memory, cause: u64) -> Result<(), Violation> {
        let gone = self.taken - self.staged.len() / 64;
        for at in (self.returned..gone).map(|block| block % self.blocks * 8) {
            let written = |area| memory.words(area)[at].load(Acquire) != self.marker;
            if written(Area::PioStart) || written(Area::PioBody) {
                return Err("a write to a block whose credit is still out");
            }
        }
        self.returned = gone;
        self.publish(memory, cause);
        Ok(())
    }

    pub(super) fn publish(&self, memory: &Memory, cause: u64) {
        memory.set(
            Area::Credits,
            CREDIT_OFFSET,
            self.returned as u64 & 0x7ff | cause,
        );
    }
}

/// The checks that the card makes of a packet's first block.
fn check(block: &[u8], port: &Port, keys: Keys) -> Result<(), Violation> {
    let control = u32::from_le_bytes([block[0], block[1], block[2], block[3]]);
    let header = &block[8..];
    let big = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
    let dwords = (control & 0xfff) as usize;
    let channel = header[0] >> 4 | ((control >> 30 & 1) << 4) as u8;
    let rules = [
        (control & (1 << 23 | 1 << 29) == 0, "a test packet"),
        (control & (1 << 24 | 1 << 28) == 0, "a bypass packet"),
        (control >> 26 & 3 == 0, "no header CRC in its usual place"),
        (
            header[1] & 3 == 2,
            "no transport header after the route header",
        ),
        (
            usize::from(big(4) & 0xfff) == dwords - 1,
            "two lengths that disagree",
        ),
        (
            4 * dwords - 64 <= port.config.mtu,
            "a payload longer than the MTU",
        ),
        (big(6) == port.lid, "a source LID that is not the port's"),
        (
            port.lane(channel) == Some((control >> 12 & 15) as u8),
            "a lane that is not its channel's",
        ),
        (header[8] >= 0xc0, "an opcode that is not for users"),
        (
            Some(big(10)) == keys.partition,
            "a partition key that was not set",
        ),
        (
            header[13] == QUEUE_PAIR,
            "a packet that is not for a user context",
        ),
        (
            big(24).swap_bytes() == keys.job,
            "a job key that is not the context's",
        ),
    ];
    let broken = rules.into_iter().find(|(kept, _)| !kept);
    broken.map_or(Ok(()), |(_, violation)| Err(violation))
}
