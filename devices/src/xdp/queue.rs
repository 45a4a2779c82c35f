//! The two directions of an AF_XDP socket. Each passes its frames round a pair of rings.
//!
//! | Direction | We hand a frame over in | The kernel hands it back in |
//! |---|---|---|
//! | Receive | the fill ring, empty | the receive ring, with a packet |
//! | Transmit | the transmit ring, with a packet | the completion ring |

use alloc::vec::Vec;
use core::ops::Range;

use tagwire_core::Result;

use super::ring::{FrameEntry, Ring, RingMemory};

/// The memory of one frame.
pub const FRAME: usize = 2048;
/// What a frame holds behind the room that the kernel leaves for programs.
pub const LONGEST_FRAME: usize = FRAME - 256;

/// The frames of one direction: those at `offsets` from `start`.
struct Frames {
    start: *mut u8,
    offsets: Range<u64>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Frames {}

impl Frames {
    fn new(start: *mut u8, first: u32, count: u32) -> Self {
        let offset = |number: u32| u64::from(number) * FRAME as u64;
        let offsets = offset(first)..offset(first + count);
        Self { start, offsets }
    }

    fn all(&self) -> impl Iterator<Item = u64> + use<> {
        self.offsets.clone().step_by(FRAME)
    }

    /// The start of the frame that an offset from the kernel lies in, if it is one of these.
    #[inline]
    fn containing(&self, offset: u64) -> Option<u64> {
        (self.offsets.contains(&offset)).then_some(offset & !(FRAME as u64 - 1))
    }
}

/// Receives the frames of one queue.
pub struct Receiver {
    frames: Frames,
    fill: Ring<u64>,
    filled: Ring<FrameEntry>,
}

impl Receiver {
    /// Uses the first frames of the socket's `memory`, one for each place in the rings.
    ///
    /// # Safety
    /// The rings are new and of one length. They and those frames stay mapped while it is used,
    /// and the kernel writes only to frames that it has been handed.
    pub unsafe fn new(
        memory: *mut u8,
        fill: RingMemory<u64>,
        filled: RingMemory<FrameEntry>,
    ) -> Self {
        let frames = Frames::new(memory, 0, fill.len);
        // SAFETY: the caller's promise.
        let (mut fill, filled) = unsafe { (Ring::new(fill), Ring::new(filled)) };
        frames.all().for_each(|frame| fill.push(frame));
        fill.publish();
        Self {
            frames,
            fill,
            filled,
        }
    }

    pub(super) fn depth(&self) -> usize {
        self.frames.offsets.end as usize / FRAME
    }

    #[inline]
    pub(super) fn has_frames(&self) -> bool {
        self.filled.waiting() > 0
    }

    /// Whether the driver ran out of frames, and has to be told that there are more.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        self.fill.needs_wakeup()
    }

    /// Lends up to `most` frames to `take`, and returns how many there were.
    #[inline]
    pub(super) fn receive(&mut self, most: u32, mut take: impl FnMut(&[u8])) -> u32 {
        let count = self.filled.waiting().min(most);
        if count == 0 {
            return 0;
        }
        for _ in 0..count {
            let FrameEntry { offset, len, .. } = self.filled.pop();
            let Some(frame) = self.frames.containing(offset) else {
                continue;
            };
            if offset - frame + u64::from(len) <= FRAME as u64 {
                // SAFETY: the bytes lie in one of our frames, which the kernel has handed back.
                take(unsafe {
                    let start = self.frames.start.add(offset as usize);
                    core::slice::from_raw_parts(start, len as usize)
                });
            }
            self.fill.push(frame);
        }
        self.filled.release();
        self.fill.publish();
        count
    }
}

/// Sends frames on one queue.
pub struct Transmitter {
    frames: Frames,
    /// The last one was the last in use, and so is likeliest to be in the cache.
    free: Vec<u64>,
    outgoing: Ring<FrameEntry>,
    completed: Ring<u64>,
}

impl Transmitter {
    /// Uses the frames of the socket's `memory` from number `first`, one for each place in the rings.
    ///
    /// # Safety
    /// The rings are new and of one length. They and those frames stay mapped while it is used,
    /// and nothing else writes to the frames.
    pub unsafe fn new(
        memory: *mut u8,
        first: u32,
        outgoing: RingMemory<FrameEntry>,
        completed: RingMemory<u64>,
    ) -> Result<Self> {
        let (frames, mut free) = (Frames::new(memory, first, outgoing.len), Vec::new());
        free.try_reserve_exact(outgoing.len as usize)?;
        free.extend(frames.all());
        // SAFETY: the caller's promise.
        let (outgoing, completed) = unsafe { (Ring::new(outgoing), Ring::new(completed)) };
        Ok(Self {
            frames,
            free,
            outgoing,
            completed,
        })
    }

    /// How many frames [`push`](Self::push) has.
    #[inline]
    pub(super) fn room(&self) -> usize {
        self.free.len()
    }

    /// Adds a frame of the `len` bytes that `fill` writes. Without room for it, it is lost.
    #[inline]
    pub(super) fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        let Some(offset) = self.free.pop_if(|_| len <= FRAME) else {
            return;
        };
        // SAFETY: the bytes lie in one of our frames, which the kernel has handed back.
        fill(unsafe {
            let start = self.frames.start.add(offset as usize);
            core::slice::from_raw_parts_mut(start, len)
        });
        self.outgoing.push(FrameEntry {
            offset,
            len: len as u32,
            options: 0,
        });
        self.outgoing.publish();
    }

    /// Whether the kernel sends nothing until a system call tells it to.
    #[inline]
    pub(super) fn needs_wakeup(&self) -> bool {
        self.outgoing.needs_wakeup()
    }

    /// Whether the kernel has taken every frame.
    #[inline]
    pub(super) fn is_flushed(&self) -> bool {
        self.outgoing.is_taken()
    }

    /// Takes back the frames that have been sent.
    #[inline]
    pub(super) fn reclaim(&mut self) {
        for _ in 0..self.completed.waiting() {
            let frame = self.frames.containing(self.completed.pop());
            if self.free.len() < self.free.capacity() {
                self.free.extend(frame);
            }
        }
        self.completed.release();
    }
}
