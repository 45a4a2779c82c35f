//! The writing end of a ring.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use tagwire_core::memory::copy;

use super::stores::{LEAST_STREAMED, Stores};
use super::{INLINE, LETTER, LINE, PARKED, POLLED, Position, Ring, UNFENCED};
use crate::shm::sync::{compiler_fence, fence, prepare_to_write, writing};

/// The reader copies one piece out while the next is copied in. Shorter pieces start that sooner,
/// and longer ones spend less on slots.
const SHORTEST_PIECE: usize = if cfg!(loom) { LINE } else { 4 << 10 };
const LONGEST_PIECE: usize = (8 << 10) + LINE;
/// The writer asks early for the cache lines that it will write, which the reader still holds. A
/// stream then waits for many at once, and a lone message for none but its slot. Slots that are
/// asked for much earlier than this are taken back by the reader's own prefetching.
const SLOTS_AHEAD: u32 = 4;
const DATA_AHEAD: usize = 2 << 10;
/// A barrier interrupts other CPUs, so it takes this many chunks to earn the reader one.
const FENCED_CHUNKS: u32 = if cfg!(loom) { 1 } else { 1024 };

pub struct Writer {
    ring: Ring,
    written: Position,
    /// The count of slots at which the short path must stop and look around.
    stop: u32,
    /// What the reader had returned when we last looked.
    returned: Position,
    /// The count of data up to which cache lines were asked for.
    prepared: u32,
    /// The count of slots when the other side last had its turn.
    last_turn: u32,
    stores: Stores,
    /// Chunks since the reader last parked.
    streak: u32,
    barriers: bool,
    owes_letter: bool,
    shut: bool,
}

impl Writer {
    /// With `barriers`, the reader can fence on our behalf.
    pub fn new(ring: Ring, barriers: bool) -> Self {
        Self {
            ring,
            written: Position::default(),
            stop: 0,
            returned: Position::default(),
            prepared: 0,
            last_turn: 0,
            stores: Stores::default(),
            streak: 0,
            barriers,
            owes_letter: false,
            shut: false,
        }
    }

    /// Makes the ring turn everything down, or take bytes again.
    pub fn set_shut(&mut self, shut: bool) {
        self.shut = shut;
        self.stop = self.written.slots;
    }

    /// Has the reader collect its letters before it reads any later byte.
    pub fn mention_letter(&mut self) {
        self.owes_letter = true;
        self.stop = self.written.slots;
    }

    /// Appends both parts if they fit one slot that is known to be free.
    #[inline(always)]
    pub fn send_short(&mut self, header: &[u8], payload: &[u8]) -> bool {
        let len = header.len() + payload.len();
        if len > INLINE || self.written.slots == self.stop {
            return false;
        }
        let place = self.ring.slot(self.written.slots).bytes.get().cast::<u8>();
        writing(place, len);
        // SAFETY: the slot holds `len` bytes, and the reader has returned it.
        unsafe {
            place.copy_from_nonoverlapping(header.as_ptr(), header.len());
            copy(payload.as_ptr(), place.add(header.len()), payload.len());
        }
        self.publish(len as u32);
        self.prepare_slot();
        true
    }

    /// Appends as much of `parts` as fits, unless that is under `least`, and returns how much.
    pub fn write(&mut self, parts: &[&[u8]], least: usize) -> usize {
        let total: usize = parts.iter().map(|part| part.len()).sum();
        let piece = self.piece_for(total);
        let mut len = total.min(self.room(piece));
        if self.room(piece) < total + DATA_AHEAD {
            // Pairs with the release in `Reader::return_room`.
            self.returned = Position::unpack(self.ring.control.room.returned.load(Acquire));
            len = total.min(self.room(piece));
        }
        if len < least.max(1) {
            return 0;
        }
        self.stop = self.written.slots.wrapping_add(self.free_slots());
        if core::mem::take(&mut self.owes_letter) {
            self.publish(LETTER);
        }
        let mut source = Gather { first: &[], parts };
        let mut left = len;
        while left > 0 {
            left -= self.write_chunk(&mut source, left.min(piece));
            self.prepare_slot();
        }
        if (INLINE + 1..LEAST_STREAMED).contains(&len) {
            self.prepare_data();
        }
        len
    }

    #[inline(always)]
    fn prepare_slot(&self) {
        if self.stop.wrapping_sub(self.written.slots) > SLOTS_AHEAD {
            prepare_to_write(self.ring.slot(self.written.slots.wrapping_add(SLOTS_AHEAD)));
        }
    }

    /// Called when an awaited chunk has come the other way. If the two sides take turns, a reply
    /// follows, and its slot can be won back from the polling reader while the caller works.
    #[inline(always)]
    pub fn prepare_reply(&mut self) {
        if core::mem::replace(&mut self.last_turn, self.written.slots) != self.written.slots {
            prepare_to_write(self.ring.slot(self.written.slots));
        }
    }

    fn prepare_data(&mut self) {
        let (next, ahead) = (self.written.data, self.free_data().min(DATA_AHEAD as u32));
        let mut done = self
            .prepared
            .wrapping_sub(next)
            .cast_signed()
            .max(0)
            .cast_unsigned();
        while done < ahead {
            prepare_to_write(self.ring.piece(next.wrapping_add(done)).0);
            done += LINE as u32;
        }
        self.prepared = next.wrapping_add(done);
    }

    /// Equal pieces, so that no short one is left over.
    fn piece_for(&self, total: usize) -> usize {
        let count = (total / SHORTEST_PIECE).clamp(1, 4);
        let longest = LONGEST_PIECE.min(self.ring.data_len as usize / 4).max(LINE);
        total.div_ceil(count).next_multiple_of(LINE).min(longest)
    }

    /// A count that the reader made up leaves no room, or harms only what it is sent.
    fn free_slots(&self) -> u32 {
        let used = self.written.slots.wrapping_sub(self.returned.slots);
        self.ring.slot_count().saturating_sub(used)
    }

    fn free_data(&self) -> u32 {
        let used = self.written.data.wrapping_sub(self.returned.data);
        self.ring.data_len.saturating_sub(used)
    }

    /// How many bytes surely fit, in pieces of `piece`.
    fn room(&self, piece: usize) -> usize {
        // The end of the data area may cut one piece in two.
        let spare = 1 + u32::from(self.owes_letter);
        let pieces = self.free_slots().saturating_sub(spare) as usize;
        let data = self.free_data() as usize / LINE * LINE;
        if self.shut {
            0
        } else {
            data.min(pieces * piece)
        }
    }

    /// Fills one slot with up to `len` bytes, and returns how many.
    fn write_chunk(&mut self, source: &mut Gather<'_>, mut len: usize) -> usize {
        let mut place = self.ring.slot(self.written.slots).bytes.get().cast::<u8>();
        if len > INLINE {
            let (start, most) = self.ring.piece(self.written.data);
            (place, len) = (start, len.min(most));
            let taken = len.next_multiple_of(LINE) as u32;
            self.written.data = self.written.data.wrapping_add(taken);
        }
        writing(place, len);
        // SAFETY: `len` bytes fit the slot or the piece, which `room` found to be free.
        unsafe { source.copy_to(place, len, &mut self.stores) };
        self.publish(len as u32);
        len
    }

    #[inline(always)]
    fn publish(&mut self, len: u32) {
        let count = self.written.slots.wrapping_add(1);
        let stamp = u64::from(len) << 32 | u64::from(count);
        // Pairs with the acquire in `Reader::peek`.
        self.ring
            .slot(self.written.slots)
            .stamp
            .store(stamp, Release);
        self.written.slots = count;
    }

    /// After writing: whether the reader is sure to see it. If not, ask `must_ring`.
    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        // Pairs with the barrier that follows `Reader::park`.
        compiler_fence(SeqCst);
        self.ring.control.attention.load(Relaxed) == UNFENCED
    }

    /// After writing: whether the reader has parked the ring, and needs its bell rung.
    pub fn must_ring(&mut self) -> bool {
        let attention = &self.ring.control.attention;
        // Pairs with the fence in `Reader::park`: it sees our stamp, or we see it park.
        fence(SeqCst);
        if attention.load(Relaxed) == PARKED {
            attention.swap(POLLED, Relaxed);
            self.streak = 0;
            return true;
        }
        self.streak = self.streak.saturating_add(1);
        if self.barriers && self.streak >= FENCED_CHUNKS {
            let _ = attention.compare_exchange(POLLED, UNFENCED, Relaxed, Relaxed);
        }
        false
    }

    /// Asks to be rung when room comes back. Returns false if some has since we last looked.
    pub fn await_room(&mut self) -> bool {
        let room = &self.ring.control.room;
        room.wanted.swap(1, Relaxed);
        // Pairs with the fence in `Reader::return_room`.
        fence(SeqCst);
        room.returned.load(Relaxed) == self.returned.pack()
    }
}

/// Several slices, read as one.
struct Gather<'a> {
    first: &'a [u8],
    parts: &'a [&'a [u8]],
}

impl Gather<'_> {
    /// # Safety
    /// `to` is writable for `len` bytes.
    unsafe fn copy_to(&mut self, mut to: *mut u8, mut len: usize, stores: &mut Stores) {
        loop {
            let (now, later) = self.first.split_at(len.min(self.first.len()));
            if !now.is_empty() {
                // SAFETY: the caller's promise, and `now` is no longer than `len`.
                unsafe { stores.copy(now, to) };
            }
            (self.first, to, len) = (later, to.wrapping_add(now.len()), len - now.len());
            match self.parts.split_first() {
                Some((next, rest)) if len > 0 => (self.first, self.parts) = (next, rest),
                _ => return,
            }
        }
    }
}
