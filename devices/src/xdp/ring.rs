//! One ring of an AF_XDP socket: we are its producer or its consumer, and the kernel is the other.
//!
//! Each ring has a place for every frame that could be in it, so a producer never finds it full.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::FromBytes;

/// `XDP_RING_NEED_WAKEUP`.
const NEEDS_WAKEUP: u32 = 1;

/// An entry of the receive and transmit rings: `xdp_desc`. Those of the other two are offsets.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct FrameEntry {
    /// Where the bytes start in the socket's memory.
    pub offset: u64,
    /// How many there are.
    pub len: u32,
    /// None that we use.
    pub options: u32,
}

/// Where the parts of a ring with entries of type `T` lie.
#[derive(Clone, Copy)]
pub struct RingMemory<T> {
    /// How many entries were ever added. It wraps round.
    pub producer: *mut u32,
    /// How many were taken.
    pub consumer: *mut u32,
    /// What the kernel wants of us.
    pub flags: *mut u32,
    /// The first entry.
    pub entries: *mut T,
    /// The number of entries, a power of two.
    pub len: u32,
}

pub struct Ring<T> {
    memory: RingMemory<T>,
    /// Our own count, which we never read back.
    ours: u32,
}

// SAFETY: the memory belongs to no thread, and only the ring's owner plays our part.
unsafe impl<T> Send for Ring<T> {}

impl<T: Copy + FromBytes> Ring<T> {
    /// # Safety
    /// The memory is that of a new ring, is aligned, and stays mapped while the ring is used.
    pub unsafe fn new(memory: RingMemory<T>) -> Self {
        Self { memory, ours: 0 }
    }

    #[inline]
    fn word(&self, which: fn(&RingMemory<T>) -> *mut u32) -> &AtomicU32 {
        // SAFETY: the promise of `new`; both sides use these words only atomically.
        unsafe { AtomicU32::from_ptr(which(&self.memory)) }
    }

    #[inline]
    fn next_place(&mut self) -> *mut T {
        let index = self.ours & (self.memory.len - 1);
        self.ours = self.ours.wrapping_add(1);
        self.memory.entries.wrapping_add(index as usize)
    }

    /// Whether the kernel will do nothing with this ring until a system call tells it to.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.word(|it| it.flags).load(Relaxed) & NEEDS_WAKEUP != 0
    }

    /// Adds an entry, which the kernel sees after [`publish`](Self::publish).
    #[inline]
    pub fn push(&mut self, entry: T) {
        // SAFETY: the place is within the ring.
        unsafe { self.next_place().write_volatile(entry) }
    }

    /// Pairs with the kernel's acquiring load of the producer's count.
    #[inline]
    pub fn publish(&mut self) {
        self.word(|it| it.producer).store(self.ours, Release);
    }

    /// Whether the kernel has taken every entry that was pushed.
    #[inline]
    pub fn is_taken(&self) -> bool {
        self.word(|it| it.consumer).load(Relaxed) == self.ours
    }

    /// How many entries there are to [`pop`](Self::pop). Pairs with the kernel's releasing store.
    #[inline]
    pub fn waiting(&self) -> u32 {
        let produced = self.word(|it| it.producer).load(Acquire);
        produced.wrapping_sub(self.ours).min(self.memory.len)
    }

    /// Takes an entry, whose place the kernel gets back at [`release`](Self::release).
    #[inline]
    pub fn pop(&mut self) -> T {
        // SAFETY: the place is within the ring, and any bytes are a `T`.
        unsafe { self.next_place().read_volatile() }
    }

    /// Pairs with the kernel's load of the consumer's count.
    #[inline]
    pub fn release(&mut self) {
        self.word(|it| it.consumer).store(self.ours, Release);
    }
}
