//! The reading end of a ring.

use core::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::{Bytes, INLINE, LINE, MARKER, PADDING_SHIFT, PARKED, Position, Ring, Slot, UNFENCED};
use crate::shm::sync::{fence, prepare_to_read};

/// Room goes back after a quarter of the slots, or this many if that is fewer.
const MOST_HELD: u32 = 128;
/// Fetching the start of the next piece early pays only if that is most of it. From a long piece it
/// would take the cache lines away while the writer is filling them.
const MOST_ANTICIPATED: usize = 8 * LINE;

/// What a slot holds.
pub enum Chunk<'a> {
    /// The next bytes of the stream.
    Bytes(Bytes<'a>),
    /// Control messages wait on the socket.
    Marker,
    /// A length that leads out of the ring.
    Corrupt,
}

pub struct Reader {
    /// The slot of the next chunk, and the count in its stamp once it is written.
    next: *const Slot,
    expected: u32,
    /// The value of `expected` at which room must be returned.
    due: u32,
    /// Lengths below this take the short path. It is 0 while the next chunk is partly `taken`.
    short: u32,
    taken: u32,
    /// What a poll keeps in cache.
    anticipated: *const u8,
    /// The counts of data that were read, and returned.
    data: u32,
    returned_data: u32,
    ring: Ring,
}

// SAFETY: the pointers lead into the ring, which belongs to no thread.
unsafe impl Send for Reader {}

impl Reader {
    pub fn new(ring: Ring) -> Self {
        Self {
            next: ring.slots,
            expected: 1,
            due: 1 + Self::held_slots(&ring),
            short: INLINE as u32 + 1,
            taken: 0,
            anticipated: core::ptr::from_ref(&*ring.control).cast(),
            data: 0,
            returned_data: 0,
            ring,
        }
    }

    fn held_slots(ring: &Ring) -> u32 {
        (ring.slot_count() / 4).clamp(1, MOST_HELD)
    }

    /// The most chunks that can wait.
    pub fn capacity(&self) -> u32 {
        self.ring.slot_count()
    }

    /// How many chunks were read. It wraps round.
    pub fn count(&self) -> u32 {
        self.expected.wrapping_sub(1)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn slot(&self) -> &Slot {
        // SAFETY: `next` is always one of the ring's slots.
        unsafe { &*self.next }
    }

    /// The length in the next slot, if that has been written.
    #[inline(always)]
    fn peek(&self) -> Option<u32> {
        self.slot().len_if_stamped(self.expected)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// Keeps the start of the next piece in cache, so that it comes with its slot and not after.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn anticipate(&self) {
        prepare_to_read::<0>(self.anticipated);
        prepare_to_read::<LINE>(self.anticipated);
    }

    /// Whether the next chunk is here, and lies whole in its slot.
    #[inline(always)]
    pub fn has_short(&self) -> bool {
        self.peek().is_some_and(|len| len < self.short)
    }

    /// Up to `most` such chunks, if the next is one. They end with the lap, or where room is owed.
    #[inline(always)]
    pub fn short_chunks(&self, most: usize) -> impl Iterator<Item = Bytes<'_>> {
        let in_lap = self.ring.slot_count() - (self.count() & self.ring.slot_mask);
        let until_due = self.due.wrapping_sub(self.expected);
        let count = most.min(in_lap.min(until_due) as usize);
        // SAFETY: `next` is one of the ring's slots, and so are those up to the end of the lap.
        let slots = unsafe { core::slice::from_raw_parts(self.next, count) };
        let mut expected = self.expected;
        slots.iter().map_while(
            #[inline(always)]
            move |slot| {
                let len = slot
                    .len_if_stamped(expected)
                    .filter(|len| *len as usize <= INLINE)?;
                expected = expected.wrapping_add(1);
                // SAFETY: they lie in the slot, whose room is not returned while `self` is borrowed.
                Some(unsafe { Bytes::new(slot.bytes.get().cast(), len as usize) })
            },
        )
    }

    /// Takes so many of those.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn pass_slots(&mut self, count: u32) {
        self.expected = self.expected.wrapping_add(count);
        self.next = self.ring.slot_at(self.count());
    }

    /// Takes the next chunk. Its place stays ours until `return_room`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn next(&mut self) -> Option<Chunk<'_>> {
        let slot = self.next;
        let len = self.peek()?;
        if len >= self.short {
            core::hint::cold_path();
            return Some(self.next_long(len));
        }
        // SAFETY: they lie in the slot. The result borrows `self`, so no room is returned meanwhile.
        let bytes = unsafe { Bytes::new((*slot).bytes.get().cast(), len as usize) };
        self.pass_slots(1);
        Some(Chunk::Bytes(bytes))
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn next_long(&mut self, len: u32) -> Chunk<'_> {
        // SAFETY: the result borrows `self`, so no room is returned while it lives.
        let chunk = unsafe { self.chunk(len) };
        self.pass(len);
        chunk
    }

    /// Shows `take` the next chunk, if it is one of bytes, and takes as many as that returns.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn take_some(&mut self, take: impl FnOnce(Bytes<'_>) -> usize) {
        let Some(len) = self.peek() else { return };
        let is_short = len < self.short;
        // SAFETY: a short chunk lies in its slot, and the bytes are out of use before this returns.
        let chunk = unsafe {
            if is_short {
                Chunk::Bytes(Bytes::new(self.slot().bytes.get().cast(), len as usize))
            } else {
                self.chunk(len)
            }
        };
        let Chunk::Bytes(bytes) = chunk else { return };
        match take(bytes) {
            all if all >= bytes.len() && is_short => self.pass_slots(1),
            all if all >= bytes.len() => self.pass(len),
            0 => {}
            some => (self.taken, self.short) = (self.taken + some as u32, 0),
        }
    }

    /// What is left of the next chunk, whose stamp says `len`.
    ///
    /// # Safety
    /// The result is out of use before the chunk's room is returned.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    unsafe fn chunk<'a>(&self, len: u32) -> Chunk<'a> {
        let (start, most) = match len as usize {
            ..=INLINE => (self.slot().bytes.get().cast(), INLINE),
            _ if len == MARKER => return Chunk::Marker,
            _ => self.ring.piece(self.data),
        };
        let (first, end) = ((len >> PADDING_SHIFT) + self.taken, end_of(len));
        if first > end || end as usize > most {
            return Chunk::Corrupt;
        }
        // SAFETY: the bytes lie within the slot or the data area, which are whole words.
        Chunk::Bytes(unsafe { Bytes::new(start.add(first as usize), (end - first) as usize) })
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn pass(&mut self, len: u32) {
        self.pass_slots(1);
        (self.taken, self.short) = (0, INLINE as u32 + 1);
        let end = end_of(len);
        if len as usize <= INLINE || end > self.ring.data_len {
            return;
        }
        self.data = self.data.wrapping_add(end.next_multiple_of(LINE as u32));
        if self.data.wrapping_sub(self.returned_data) >= self.ring.data_len / 4 {
            self.due = self.expected;
        }
        self.anticipated = if end as usize <= MOST_ANTICIPATED {
            self.ring.piece(self.data).0
        } else {
            // It is seldom written, so fetching it costs the writer nothing.
            core::ptr::from_ref(&*self.ring.control).cast()
        };
    }

    /// Whether enough slots or data wait to be returned.
    #[inline(always)]
    pub fn owes_room(&self) -> bool {
        self.expected.wrapping_sub(self.due).cast_signed() >= 0
    }

    /// Gives back all that was read, and returns whether the writer must be notified.
    pub fn return_room(&mut self) -> bool {
        let room = &self.ring.control.room;
        let (slots, data) = (self.count(), self.data);
        self.due = self.expected.wrapping_add(Self::held_slots(&self.ring));
        self.returned_data = data;
        // Pairs with the acquire in `Writer::write`.
        room.returned
            .store(Position { slots, data }.pack(), Release);
        // Pairs with the fence in `Writer::await_room`.
        fence(SeqCst);
        room.wanted.load(Relaxed) != 0 && room.wanted.swap(0, Relaxed) != 0
    }

    /// Asks the writer to notify us of its next chunk. Polling may stop if the ring is then found
    /// empty: after a grace period if this returns true, and else at once.
    pub fn park(&mut self) -> bool {
        let before = self.ring.control.attention.swap(PARKED, Relaxed);
        // Pairs with the fence in `Writer::must_notify`.
        fence(SeqCst);
        before == UNFENCED
    }
}

/// Where a chunk ends, counted from the start of its padding.
#[inline(always)]
fn end_of(len: u32) -> u32 {
    (len >> PADDING_SHIFT) + (len & ((1 << PADDING_SHIFT) - 1))
}
