//! The reading end of a ring.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::{INLINE, LETTER, LINE, PARKED, Position, Ring, UNFENCED};
use crate::shm::sync::{fence, prepare_to_read, reading};

/// What a slot holds.
pub enum Chunk<'a> {
    /// The next bytes of the stream. A hostile writer can still change them.
    Bytes(&'a [u8]),
    /// A letter waits on the line.
    Letter,
    /// A length that leads out of the ring.
    Corrupt,
}

pub struct Reader {
    ring: Ring,
    read: Position,
    /// How many bytes of the next chunk were taken already.
    taken: usize,
    returned: Position,
    /// The writer was unfenced when we parked, and no barrier has followed.
    owes_barrier: bool,
}

impl Reader {
    pub fn new(ring: Ring) -> Self {
        Self {
            ring,
            read: Position::default(),
            taken: 0,
            returned: Position::default(),
            owes_barrier: false,
        }
    }

    /// The most chunks that can wait.
    pub fn capacity(&self) -> u32 {
        self.ring.slot_count()
    }

    /// A number that changes with each chunk read.
    pub fn count(&self) -> u32 {
        self.read.slots
    }

    /// The length in the next slot, if that has been written.
    #[inline(always)]
    fn peek(&self) -> Option<u32> {
        // Pairs with the release in `Writer::publish`.
        let stamp = self.ring.slot(self.read.slots).stamp.load(Acquire);
        (stamp as u32 == self.read.slots.wrapping_add(1)).then_some((stamp >> 32) as u32)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// Keeps the start of the next piece in cache, so that it comes with its slot and not after.
    #[inline(always)]
    pub fn anticipate(&self) {
        let start = self.ring.piece(self.read.data).0;
        prepare_to_read(start);
        prepare_to_read(start.wrapping_add(LINE));
    }

    /// Takes the next chunk. Its place stays ours until `return_room`.
    #[inline(always)]
    pub fn next(&mut self) -> Option<Chunk<'_>> {
        let len = self.peek()?;
        // SAFETY: the result borrows `self`, so no room is returned while it lives.
        let chunk = unsafe { self.chunk(len) };
        self.pass(len);
        Some(chunk)
    }

    /// Shows `take` the next chunk, if it is one of bytes, and takes as many as that returns.
    #[inline(always)]
    pub fn take_some(&mut self, take: impl FnOnce(&[u8]) -> usize) {
        let Some(len) = self.peek() else { return };
        // SAFETY: the bytes are out of use before this returns.
        if let Chunk::Bytes(bytes) = unsafe { self.chunk(len) } {
            match take(bytes) {
                all if all >= bytes.len() => self.pass(len),
                some => self.taken += some,
            }
        }
    }

    /// What is left of the next chunk, whose stamp says `len`.
    ///
    /// # Safety
    /// The result is out of use before the chunk's room is returned.
    #[inline(always)]
    unsafe fn chunk<'a>(&self, len: u32) -> Chunk<'a> {
        let (start, most) = match len as usize {
            ..=INLINE => (self.ring.slot(self.read.slots).bytes.get().cast(), INLINE),
            _ if len == LETTER => return Chunk::Letter,
            _ => self.ring.piece(self.read.data),
        };
        let len = len as usize;
        if !(self.taken..=most).contains(&len) {
            return Chunk::Corrupt;
        }
        reading(start, len);
        // SAFETY: the bytes lie within the slot or the data area.
        Chunk::Bytes(unsafe {
            core::slice::from_raw_parts(start.add(self.taken), len - self.taken)
        })
    }

    #[inline(always)]
    fn pass(&mut self, len: u32) {
        (self.read.slots, self.taken) = (self.read.slots.wrapping_add(1), 0);
        if (INLINE as u32 + 1..=self.ring.data_len).contains(&len) {
            let whole_lines = len.next_multiple_of(LINE as u32);
            self.read.data = self.read.data.wrapping_add(whole_lines);
        }
    }

    /// Whether a quarter of the slots or of the data area waits to be returned.
    #[inline(always)]
    pub fn owes_room(&self) -> bool {
        self.read.slots.wrapping_sub(self.returned.slots) > self.ring.slot_mask / 4
            || self.read.data.wrapping_sub(self.returned.data) >= self.ring.data_len / 4
    }

    /// Gives back all that was read, and returns whether the writer needs its bell rung.
    pub fn return_room(&mut self) -> bool {
        let room = &self.ring.control.room;
        self.returned = self.read;
        // Pairs with the acquire in `Writer::write`.
        room.returned.store(self.read.pack(), Release);
        // Pairs with the fence in `Writer::await_room`.
        fence(SeqCst);
        room.wanted.load(Relaxed) != 0 && room.wanted.swap(0, Relaxed) != 0
    }

    /// Asks the writer to ring for its next chunk, and returns whether a barrier must follow.
    pub fn park(&mut self) -> bool {
        let before = self.ring.control.attention.swap(PARKED, Relaxed);
        // Pairs with the fence in `Writer::must_ring`.
        fence(SeqCst);
        self.owes_barrier = before == UNFENCED || (before == PARKED && self.owes_barrier);
        self.owes_barrier
    }

    /// After `park`, and a barrier if `fenced`: whether polling may stop.
    pub fn is_parked(&mut self, fenced: bool) -> bool {
        self.owes_barrier &= !fenced;
        !self.owes_barrier && self.is_empty()
    }
}
