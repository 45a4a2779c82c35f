//! How Hermon reads a send ring: owner bits, stamps, the doorbell and BlueFlame.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use tagwire_core::rings::Generation;

use super::request::{READ, Request, WRITE};
use super::ring::{Ring, word};
use super::violation::Violation::*;
use super::violation::{Checked, require};

const STAMP: u32 = 0xffff_ffff;

pub(super) fn headroom(stride: usize) -> u32 {
    2048 / stride as u32 + 1
}

pub(super) struct SendQueue {
    pub ring: Ring,
    /// The number of the next entry to be handed over.
    next: u32,
    /// Entries as they were when handed over. A card may run them then; the model waits to be told,
    /// which a driver must not leave out either.
    owned: VecDeque<(u32, Vec<u8>)>,
}

impl SendQueue {
    pub fn new(ring: Ring) -> Self {
        Self {
            ring,
            next: 0,
            owned: VecDeque::new(),
        }
    }

    fn is_owned(&self, n: u32) -> bool {
        word(self.ring.now(n), 0) >> 31 == self.ring.lap(n)
    }

    /// Checks that the `count` slots from entry `first` could be prefetched without harm.
    pub fn check_unused(&self, first: u32, count: u32) -> Checked {
        for n in (0..count).map(|ahead| first.wrapping_add(ahead)) {
            require(!self.is_owned(n), EarlyOwner)?;
            let mut chunks = self.ring.now(n).chunks(64).skip(1);
            require(chunks.all(|chunk| word(chunk, 0) == STAMP), MissingStamp)?;
        }
        Ok(())
    }

    /// Judges the stores since the last fence, any subset of which a card could have seen.
    pub fn observe(&mut self, running: usize) -> Checked {
        let n = self.next;
        let (now, before) = (self.ring.now(n), self.ring.fenced(n));
        for (now, before) in now.chunks(64).zip(before.chunks(64)).skip(1) {
            require(word(now, 0) == STAMP || now[4..] == before[4..], EarlyChunk)?;
        }
        if !self.is_owned(n) {
            return Ok(());
        }
        require(now[7..] == before[7..], EarlyOwner)?;
        let len = 16 * usize::from(now[7] & 0x3f);
        let entry = now.get(..len).filter(|entry| !entry.is_empty());
        let entry = entry.ok_or(BadRequest("does not fit its slot"))?;
        let is_written = |chunk: &[u8]| word(chunk, 0) != STAMP;
        require(entry.chunks(64).skip(1).all(is_written), EarlyOwner)?;

        let spare = headroom(self.ring.stride);
        let has_room = running + self.owned.len() < (self.ring.count - spare) as usize;
        require(has_room, Overrun("send queue"))?;
        self.next = n.wrapping_add(1);
        self.check_unused(self.next, spare - 1)?;
        self.owned.push_back((n, entry.to_vec()));
        Ok(())
    }

    /// The requests that a doorbell announces.
    pub fn doorbell(&mut self) -> Checked<Vec<Request>> {
        require(!self.is_owned(self.next), MissingFence)?;
        let read = |(n, entry): (u32, Vec<u8>)| {
            let now = &self.ring.now(n)[..entry.len()];
            require(now[3] == entry[3] && now[7..] == entry[7..], EarlyOwner)?;
            Request::parse(Generation::Hermon, entry[3] & 0x1f, &entry, n << 16)
        };
        self.owned.drain(..).map(read).collect()
    }

    /// The request that a BlueFlame copy announces.
    pub fn blueflame(&mut self, copy: &[u8]) -> Checked<Vec<Request>> {
        require(self.ring.is_fenced(), MissingFence)?;
        let ([(n, entry)], []) = self.owned.as_slices() else {
            return Err(BadBlueFlame("must be of the one entry that waits"));
        };
        let is_whole = copy.len() == entry.len().next_multiple_of(64);
        require(
            is_whole,
            BadBlueFlame("is not its entry, rounded up to 64 bytes"),
        )?;
        require(self.ring.now(*n).starts_with(copy), CopyDiffers)?;
        let counter = word(copy, 0) >> 8 & 0xffff;
        require(counter == n & 0xffff, BadBlueFlame("has the wrong counter"))?;
        let requests = self.doorbell()?;
        let needs_no_fetch = |it: &Request| match it.opcode {
            READ => true,
            opcode => it.extents.is_empty() && (opcode == WRITE || !it.bytes.is_empty()),
        };
        let is_allowed = requests.iter().all(needs_no_fetch);
        require(is_allowed, BadBlueFlame("has no inline data"))?;
        Ok(requests)
    }
}

/// The BlueFlame page, which all queue pairs share.
pub(super) struct BlueFlame {
    buffer_len: usize,
    expected: usize,
    /// What waits in the CPU's write-combining buffers.
    pub pending: Option<Vec<u8>>,
}

impl BlueFlame {
    pub fn new(buffer_len: usize) -> Self {
        Self {
            buffer_len,
            expected: 0,
            pending: None,
        }
    }

    pub fn write(&mut self, offset: usize, copy: Vec<u8>) -> Checked {
        let fits = (8..=self.buffer_len).contains(&copy.len());
        require(fits, BadBlueFlame("does not fit a buffer"))?;
        require(offset == self.expected, WrongToggle)?;
        self.expected ^= self.buffer_len;
        self.pending = Some(copy);
        Ok(())
    }
}
