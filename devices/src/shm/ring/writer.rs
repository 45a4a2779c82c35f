//! The writing end of a ring.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use tagwire_core::memory::copy_short;

use super::stores::{LEAST_STREAMED, Stores};
use super::{
    COMPACT, INLINE, LINE, MARKER, PADDING_SHIFT, PARKED, POLLED, Position, Ring, Slot, UNFENCED,
};
use crate::shm::sync::{compiler_fence, fence, prepare_to_write, writing};

/// The reader copies one piece out while the next is copied in. Shorter pieces start that sooner,
/// and longer ones spend less on slots.
const SHORTEST_PIECE: usize = if cfg!(loom) { LINE } else { 4 << 10 };
const LONGEST_PIECE: usize = (8 << 10) + 2 * LINE;
/// Two pieces cost more than they save up to here, which leaves room for 8 KiB and a header.
const LEAST_DIVIDED: usize = 2 * SHORTEST_PIECE + if cfg!(loom) { 0 } else { LINE };
/// A part of this length lies in the ring as it lay in its source, relative to cache lines. Neither
/// its copy in nor, to a like buffer, its copy out then straddles them.
const LEAST_ALIGNED: usize = 512;
/// The writer asks early for the cache lines that it will write, which the reader still holds. A
/// stream then waits for many at once, and a lone message for none but its slot. Slots that are
/// asked for much earlier than this are taken back by the reader's own prefetching.
const SLOTS_AHEAD: u32 = if cfg!(loom) { 0 } else { 4 };
const DATA_AHEAD: usize = 2 << 10;
/// Parking an unfenced ring costs a sleeping reader one more wake-up, which takes this many chunks
/// to repay.
const FENCED_CHUNKS: u32 = if cfg!(loom) { 1 } else { 64 };

pub struct Writer {
    ring: Ring,
    /// The slot to write next, unless `stop` is reached.
    next: *const Slot,
    written: Position,
    /// The count of slots at which the short paths must stop and look around. It is never past
    /// the last slot of a lap.
    stop: u32,
    /// The count of slots when the other side last had its turn.
    last_turn: u32,
    /// What the reader had returned when we last looked.
    returned: Position,
    /// The count of data up to which cache lines were asked for.
    prepared: u32,
    /// Chunks since the reader last parked.
    streak: u32,
    stores: Stores,
    extended: bool,
    owes_marker: bool,
    shut: bool,
}

// SAFETY: `next` leads into the ring, which belongs to no thread.
unsafe impl Send for Writer {}

impl Writer {
    /// An `extended` reader takes padded pieces, and gives an unfenced writer its grace period.
    pub fn new(ring: Ring, extended: bool) -> Self {
        Self {
            ring,
            next: ring.slots,
            written: Position::default(),
            stop: 0,
            last_turn: 0,
            returned: Position::default(),
            prepared: 0,
            streak: 0,
            stores: Stores::default(),
            extended,
            owes_marker: false,
            shut: false,
        }
    }

    /// Makes the ring turn everything down, or take bytes again.
    pub fn set_shut(&mut self, shut: bool) {
        self.shut = shut;
        self.stop = self.written.slots;
    }

    /// Has the reader take its control messages before it reads any later byte.
    pub fn mark_control(&mut self) {
        self.owes_marker = true;
        self.stop = self.written.slots;
    }

    /// Appends both parts if they fit one slot that is known to be free.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn send_short(&mut self, header: &[u8], payload: &[u8]) -> bool {
        let (len, count) = (header.len() + payload.len(), self.written.slots);
        if len > INLINE || count == self.stop {
            return false;
        }
        // SAFETY: `stop` keeps it among the slots.
        let (next, slot) = (self.next, unsafe { &*self.next });
        let place = slot.bytes.get().cast::<u8>();
        writing(place, len);
        // SAFETY: the slot holds `len` bytes, and the reader has returned it.
        unsafe {
            // A header's length is a constant here, so its fields go from registers to the slot.
            place.copy_from_nonoverlapping(header.as_ptr(), header.len());
            copy_short(payload, place.add(header.len()));
        }
        self.written.slots = publish(slot, count, len as u32);
        self.next = next.wrapping_add(1);
        // `stop` keeps this many slots free. Past the last slot it is a harmless miss.
        prepare_to_write::<{ SLOTS_AHEAD as usize * LINE }>(slot.start());
        true
    }

    /// Appends both parts, or nothing.
    #[inline]
    pub fn send(&mut self, header: &[u8], payload: &[u8]) -> bool {
        let len = header.len() + payload.len();
        let padding = self.padding_for(&[header, payload]);
        let taken = (padding + len).next_multiple_of(LINE);
        let (start, most) = self.ring.piece(self.written.data);
        let is_one_piece = (INLINE + 1..LEAST_DIVIDED).contains(&len) && taken <= most;
        let has_room =
            self.written.slots != self.stop && taken + DATA_AHEAD <= self.free_data() as usize;
        if COMPACT || !is_one_piece || !has_room {
            return self.write(&[header, payload], len) == len;
        }
        let is_reply = self.is_reply();
        writing(start, padding + len);
        // SAFETY: the piece holds the padding and both parts, and the reader has returned it.
        unsafe {
            self.stores.copy(header, start.add(padding));
            self.stores.copy(payload, start.add(padding + header.len()));
        }
        self.written.data = self.written.data.wrapping_add(taken as u32);
        self.publish((padding as u32) << PADDING_SHIFT | len as u32);
        self.prepare_data(len, is_reply);
        true
    }

    /// Appends as much of `parts` as fits, unless that is under `least`, and returns how much.
    #[inline(never)]
    pub fn write(&mut self, parts: &[&[u8]], least: usize) -> usize {
        let mut padding = self.padding_for(parts);
        let total = padding + parts.iter().map(|part| part.len()).sum::<usize>();
        let piece = self.piece_for(total);
        if self.room(piece) < total + DATA_AHEAD {
            // Pairs with the release in `Reader::return_room`.
            self.returned = Position::unpack(self.ring.control.room.returned.load(Acquire));
        }
        let mut left = total.min(self.room(piece));
        let len = left.saturating_sub(padding);
        if len < least.max(1) {
            return 0;
        }
        let is_reply = self.is_reply();
        if core::mem::take(&mut self.owes_marker) {
            self.publish(MARKER);
        }
        let mut source = Gather { first: &[], parts };
        while left > 0 {
            left -= self.write_chunk(&mut source, core::mem::take(&mut padding), left.min(piece));
        }
        let free = self.free_slots().saturating_sub(SLOTS_AHEAD);
        let left_in_lap = self.ring.slot_count() - (self.written.slots & self.ring.slot_mask);
        self.stop = self.written.slots.wrapping_add(free.min(left_in_lap));
        if len > INLINE {
            self.prepare_data(len, is_reply);
        }
        len
    }

    /// The bytes to leave out before `parts`, so that the first long one keeps its alignment.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn padding_for(&self, parts: &[&[u8]]) -> usize {
        let mut before = 0;
        for part in parts {
            if part.len() >= LEAST_ALIGNED && self.extended {
                return part.as_ptr().addr().wrapping_sub(before) % LINE;
            }
            before += part.len();
        }
        0
    }

    /// Called when an awaited chunk has come the other way. If the two sides take turns, a reply
    /// follows, and its slot can be won back from the polling reader while the caller works.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn prepare_reply(&mut self) {
        if core::mem::replace(&mut self.last_turn, self.written.slots) != self.written.slots {
            prepare_to_write::<0>(self.ring.slot(self.written.slots).start());
        }
    }

    /// Whether the other side has had its turn since our last chunk.
    #[inline(always)]
    fn is_reply(&self) -> bool {
        self.last_turn == self.written.slots
    }

    /// After `len` bytes, asks for the cache lines of as many again. Long writes do so only when
    /// the sides take turns, since the wait for the lines then passes while the reader is copying.
    #[inline]
    fn prepare_data(&mut self, len: usize, is_reply: bool) {
        let wanted = if len < LEAST_STREAMED {
            DATA_AHEAD
        } else if is_reply
            && self.stores.will_cache()
            && (len <= DATA_AHEAD + LINE || Stores::may_fetch_many())
        {
            LONGEST_PIECE.min(len + LINE)
        } else {
            return;
        };
        let (next, ahead) = (self.written.data, self.free_data().min(wanted as u32));
        let prepared = self.prepared.wrapping_sub(next).cast_signed();
        let mut done = prepared.max(0).cast_unsigned();
        while done < ahead {
            prepare_to_write::<0>(self.ring.piece(next.wrapping_add(done)).0);
            done += LINE as u32;
        }
        self.prepared = next.wrapping_add(done);
    }

    /// Equal pieces, so that no short one is left over.
    fn piece_for(&self, total: usize) -> usize {
        let count = (total / SHORTEST_PIECE).clamp(1, 4) as u32;
        let longest = LONGEST_PIECE.min(self.ring.data_len as usize / 4).max(LINE);
        let share = (total.min(4 * LONGEST_PIECE) as u32).div_ceil(count) as usize;
        share.next_multiple_of(LINE).min(longest)
    }

    /// A count that the reader made up leaves no room, or harms only what it is sent.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn free_slots(&self) -> u32 {
        let used = self.written.slots.wrapping_sub(self.returned.slots);
        self.ring.slot_count().saturating_sub(used)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn free_data(&self) -> u32 {
        let used = self.written.data.wrapping_sub(self.returned.data);
        self.ring.data_len.saturating_sub(used)
    }

    /// How many bytes surely fit, in pieces of `piece`.
    fn room(&self, piece: usize) -> usize {
        // The end of the data area may cut one piece in two.
        let spare = 1 + u32::from(self.owes_marker);
        let pieces = self.free_slots().saturating_sub(spare) as usize;
        let data = self.free_data() as usize / LINE * LINE;
        if self.shut {
            0
        } else {
            data.min(pieces * piece)
        }
    }

    /// Fills one slot with up to `len` bytes, `padding` included, and returns how many. Padding
    /// comes only with a `len` of a cache line or more.
    fn write_chunk(&mut self, source: &mut Gather<'_>, padding: usize, mut len: usize) -> usize {
        let mut place = self.ring.slot(self.written.slots).bytes.get().cast::<u8>();
        if len > INLINE {
            let (start, most) = self.ring.piece(self.written.data);
            (place, len) = (start, len.min(most));
            let taken = len.next_multiple_of(LINE) as u32;
            self.written.data = self.written.data.wrapping_add(taken);
        }
        writing(place, len);
        // SAFETY: `len` bytes fit the slot or the piece, which `room` found to be free.
        unsafe { source.copy_to(place.add(padding), len - padding, &mut self.stores) };
        self.publish((padding as u32) << PADDING_SHIFT | (len - padding) as u32);
        len
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn publish(&mut self, len: u32) {
        self.written.slots = publish(self.ring.slot(self.written.slots), self.written.slots, len);
        self.next = self.ring.slot_at(self.written.slots);
        if self.free_slots() >= SLOTS_AHEAD {
            let last = self.written.slots.wrapping_add(SLOTS_AHEAD).wrapping_sub(1);
            prepare_to_write::<0>(self.ring.slot(last).start());
        }
    }

    /// After writing: whether the reader is sure to see it. If not, ask `must_notify`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn is_watched(&self) -> bool {
        // The stamp must be in the store buffer, at least, when the reader's grace period starts.
        compiler_fence(SeqCst);
        self.ring.control.attention.load(Relaxed) == UNFENCED
    }

    /// After writing: whether the reader has parked the ring.
    pub fn must_notify(&mut self) -> bool {
        let attention = &self.ring.control.attention;
        // Pairs with the fence in `Reader::park`: it sees our stamp, or we see it park.
        fence(SeqCst);
        if attention.load(Relaxed) == PARKED {
            attention.swap(POLLED, Relaxed);
            self.streak = 0;
            return true;
        }
        self.streak = self.streak.saturating_add(1);
        if self.extended && self.streak >= FENCED_CHUNKS {
            let _ = attention.compare_exchange(POLLED, UNFENCED, Relaxed, Relaxed);
        }
        false
    }

    /// Asks to be notified when room comes back. Returns false if some has since we last looked.
    pub fn await_room(&mut self) -> bool {
        let room = &self.ring.control.room;
        room.wanted.swap(1, Relaxed);
        // Pairs with the fence in `Reader::return_room`.
        fence(SeqCst);
        room.returned.load(Relaxed) == self.returned.pack()
    }
}

/// Stamps `slot`, which `before` slots came before, and returns the new count.
#[cfg_attr(not(target_os = "none"), inline(always))]
fn publish(slot: &Slot, before: u32, len: u32) -> u32 {
    let count = before.wrapping_add(1);
    // Pairs with the acquire in `Slot::len_if_stamped`.
    let stamp = u64::from(len) << 32 | u64::from(count);
    slot.stamp.store(stamp, Release);
    count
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
            // SAFETY: `to` has room for `len` bytes, and `now` is no longer.
            unsafe { stores.copy(now, to) };
            (self.first, to, len) = (later, to.wrapping_add(now.len()), len - now.len());
            match self.parts.split_first() {
                Some((next, rest)) if len > 0 => (self.first, self.parts) = (next, rest),
                _ => return,
            }
        }
    }
}
