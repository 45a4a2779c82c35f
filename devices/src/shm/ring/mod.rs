//! A stream of bytes from one writer to one reader, neither of which trusts the other.
//!
//! The reader polls a ring of slots, each a cache line that starts with a stamp. A short chunk
//! lies in its slot; a longer one lies in the data area, in pieces that take a slot each. Both
//! sides count their own way through slots and data, so no offset crosses over. Chunks never lie
//! where a stamp does, and a stamp differs from that of the lap before, so nothing is cleared.
//!
//! [`Control::attention`] says whether the writer must notify the reader of a chunk:
//!
//! | State      | Event                             | Next       | Then                                |
//! |------------|-----------------------------------|------------|-------------------------------------|
//! | `PARKED`   | a chunk is written                | `POLLED`   | the writer notifies the reader      |
//! | `POLLED`   | many chunks in a row are written  | `UNFENCED` | the writer leaves out its fence     |
//! | `POLLED`   | the reader parks the ring         | `PARKED`   | the reader looks once more          |
//! | `UNFENCED` | the reader parks the ring         | `PARKED`   | the reader polls for a grace period |
//!
//! Without a fence, a writer may find `UNFENCED` while its stamp is still in its CPU's store buffer.
//! That drains within microseconds, even if the thread stops, and the grace period outlasts it.

mod bytes;
mod reader;
mod stores;
#[cfg(all(test, not(loom)))]
mod tests;
mod writer;

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{Acquire, Release};

pub use bytes::Bytes;
pub use reader::{Chunk, Reader};
pub use writer::Writer;

use super::sync::{Apart, AtomicU32, AtomicU64, Shared};

/// The size of a slot, and the alignment of a piece.
pub const LINE: usize = 64;
/// The most bytes that lie in a slot.
pub const INLINE: usize = LINE - 8;
/// An image without an OS has a budget for code, so it does without the paths that only add speed.
const COMPACT: bool = cfg!(target_os = "none");
/// In place of a length: the writer has sent control messages, to be read before what follows.
const MARKER: u32 = u32::MAX;
/// The bits of a length from this one up say how far into its first cache line a piece starts.
const PADDING_SHIFT: u32 = 26;

/// The reader has stopped polling, so the writer must notify it. A new ring starts so.
const PARKED: u32 = 0;
/// The reader polls, and the writer fences before it believes so.
const POLLED: u32 = 1;
/// The reader polls, and the writer does not fence.
const UNFENCED: u32 = 2;

#[repr(C, align(64))]
pub struct Slot {
    /// The number of slots written, this one included, below the chunk's length.
    stamp: AtomicU64,
    bytes: UnsafeCell<[u8; INLINE]>,
}

impl Slot {
    /// The length of its chunk, if that is the ring's `count`th.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn len_if_stamped(&self, count: u32) -> Option<u32> {
        // Pairs with the release in `Writer::publish`.
        let stamp = self.stamp.load(Acquire);
        (stamp as u32 == count).then_some((stamp >> 32) as u32)
    }

    #[inline(always)]
    fn start(&self) -> *const u8 {
        core::ptr::from_ref(self).cast()
    }
}

#[cfg(test)]
impl Default for Slot {
    fn default() -> Self {
        Self {
            stamp: AtomicU64::new(0),
            bytes: UnsafeCell::new([0; INLINE]),
        }
    }
}

#[derive(Default)]
#[repr(C)]
pub struct Control {
    /// Both sides write it, but seldom, so the writer's look after each chunk hits its cache.
    attention: Apart<AtomicU32>,
    room: Apart<Room>,
}

#[derive(Default)]
#[repr(C)]
struct Room {
    /// The [`Position`] up to which the reader has finished.
    returned: AtomicU64,
    /// Set by a writer that goes to sleep for lack of room, and cleared by the reader.
    wanted: AtomicU32,
    /// Set by the reader before it ends the link on purpose.
    closed: AtomicU32,
}

/// Counts of slots and of bytes of the data area, which wrap round.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    slots: u32,
    data: u32,
}

impl Position {
    fn pack(self) -> u64 {
        u64::from(self.data) << 32 | u64::from(self.slots)
    }

    fn unpack(word: u64) -> Self {
        Self {
            slots: word as u32,
            data: (word >> 32) as u32,
        }
    }
}

/// Where the parts of a ring are.
#[derive(Clone, Copy)]
pub struct Ring {
    control: Shared<Control>,
    slots: *const Slot,
    data: *mut u8,
    slot_mask: u32,
    data_len: u32,
}

// SAFETY: the memory belongs to no thread, and the stamps order all plain accesses to it.
unsafe impl Send for Ring {}

impl Ring {
    /// # Safety
    /// The parts outlive this and every copy. Their lengths are powers of two below 2^31, and
    /// `data` holds at least a line.
    pub unsafe fn new(control: Shared<Control>, slots: *const [Slot], data: *mut [u8]) -> Self {
        Self {
            control,
            slots: slots.cast(),
            data: data.cast(),
            slot_mask: slots.len() as u32 - 1,
            data_len: data.len() as u32,
        }
    }

    /// A ring that leads nowhere, for a link that is not open. Nothing may be written to it.
    pub fn nowhere() -> Self {
        use core::sync::atomic::AtomicU64 as Word;
        const WORDS: usize = size_of::<Control>() / 8;
        static ZEROS: Apart<[Word; WORDS]> = Apart([const { Word::new(0) }; WORDS]);
        let zeros = core::ptr::from_ref(&ZEROS);
        Self {
            // SAFETY: it is static, aligned and large enough, and a control is made of atomics.
            control: unsafe { Shared::new(zeros.cast()) },
            slots: zeros.cast(),
            data: zeros.cast_mut().cast(),
            slot_mask: 0,
            data_len: LINE as u32,
        }
    }

    /// Lets the writer tell the end of the link that follows from a death.
    pub fn mark_closed(&self) {
        // Pairs with the acquire below.
        self.control.room.closed.store(1, Release);
    }

    pub fn is_closed(&self) -> bool {
        self.control.room.closed.load(Acquire) != 0
    }

    pub fn slot_count(&self) -> u32 {
        self.slot_mask + 1
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn slot(&self, count: u32) -> &Slot {
        // SAFETY: the mask keeps it among the slots.
        unsafe { &*self.slot_at(count) }
    }

    #[inline(always)]
    fn slot_at(&self, count: u32) -> *const Slot {
        self.slots.wrapping_add((count & self.slot_mask) as usize)
    }

    /// Where the piece at `count` starts, and the most bytes that it can have.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn piece(&self, count: u32) -> (*mut u8, usize) {
        let offset = count & (self.data_len - 1);
        let start = self.data.wrapping_add(offset as usize);
        (start, (self.data_len - offset) as usize)
    }
}
