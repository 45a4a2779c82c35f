//! Buffers that a link holds while it has bytes to keep, from one budget for all links.

use alloc::vec::Vec;
use core::mem;
use core::ops::Range;

use super::wire::MAX_WINDOW;
use crate::device::{MAX_HEADER, MAX_INJECT};
use crate::memory::{HAS_ROOM_FOR_CODE, copy_slice, try_push, try_vec};

const SMALLEST: usize = 256;
/// A link gets this much whatever the others hold, so that stalled peers cannot stop the rest.
pub const GUARANTEED: usize = (MAX_HEADER + MAX_INJECT).next_power_of_two();

/// Lends buffers whose sizes are powers of two.
pub struct RingPool {
    /// By the logarithm of their size.
    spare: [Vec<Vec<u8>>; MAX_WINDOW.ilog2() as usize + 1],
    spare_bytes: usize,
    lent_bytes: usize,
    budget: usize,
    /// While no more than this is lent, idle links keep a smallest buffer.
    leeway: usize,
}

impl RingPool {
    pub fn new(budget: usize) -> Self {
        Self {
            spare: Default::default(),
            spare_bytes: 0,
            lent_bytes: 0,
            budget,
            leeway: 0,
        }
    }

    /// Spares a link's next short send the borrowing, as long as that costs the others little.
    pub fn let_idle_links_keep_some(&mut self) {
        self.leeway = self.budget / 4;
    }

    /// No link gets more than half of what is left, so those who come later get some too.
    #[inline]
    fn lend(&mut self, size: usize) -> Option<Vec<u8>> {
        if size > GUARANTEED && size > self.budget.saturating_sub(self.lent_bytes) / 2 {
            return None;
        }
        let buffer = match self.spare.get_mut(size.ilog2() as usize)?.pop() {
            Some(buffer) => {
                self.spare_bytes -= size;
                buffer
            }
            None => self.allocate(size)?,
        };
        self.lent_bytes += size;
        Some(buffer)
    }

    #[cold]
    fn allocate(&mut self, size: usize) -> Option<Vec<u8>> {
        self.keep_spare(self.budget.saturating_sub(self.lent_bytes + size));
        try_vec(0, size).ok().or_else(|| {
            self.keep_spare(0);
            try_vec(0, size).ok()
        })
    }

    fn keep_spare(&mut self, most: usize) {
        for class in self.spare.iter_mut().rev() {
            while self.spare_bytes > most
                && let Some(buffer) = class.pop()
            {
                self.spare_bytes -= buffer.len();
            }
        }
    }

    #[inline]
    fn take_back(&mut self, buffer: Vec<u8>) {
        let size = buffer.len();
        let Some(class) = size.checked_ilog2() else {
            return;
        };
        self.lent_bytes -= size;
        if self.lent_bytes + self.spare_bytes + size <= self.budget
            && try_push(&mut self.spare[class as usize], buffer).is_ok()
        {
            self.spare_bytes += size;
        }
    }
}

/// A stretch of a stream, addressed by position. Its owner knows which positions it holds.
#[derive(Default)]
pub struct Ring {
    bytes: Vec<u8>,
    /// A position that lies at the start of `bytes`.
    origin: u64,
}

impl Ring {
    #[inline]
    pub fn capacity(&self) -> usize {
        self.bytes.len()
    }

    /// Makes room for `len` bytes from the start of `held`, which is kept. Returns whether it did.
    #[inline]
    pub fn reserve(&mut self, pool: &mut RingPool, held: Range<u64>, len: usize) -> bool {
        len <= self.capacity() || self.grow(pool, held, len)
    }

    fn grow(&mut self, pool: &mut RingPool, held: Range<u64>, len: usize) -> bool {
        let Some(bytes) = pool.lend(len.next_power_of_two().max(SMALLEST)) else {
            return false;
        };
        let origin = held.start;
        let old = mem::replace(self, Self { bytes, origin });
        let mut position = held.start;
        while position < held.end {
            let piece = old.piece(position..held.end);
            self.store(position, piece);
            position += piece.len() as u64;
        }
        pool.take_back(old.bytes);
        true
    }

    #[inline]
    pub fn release(&mut self, pool: &mut RingPool) {
        pool.take_back(mem::take(&mut self.bytes));
    }

    /// Releases a ring that is empty up to `position`, unless its link may keep it.
    #[inline]
    pub fn rest(&mut self, pool: &mut RingPool, position: u64) {
        match HAS_ROOM_FOR_CODE && self.capacity() == SMALLEST && pool.lent_bytes <= pool.leeway {
            true => self.origin = position,
            false => self.release(pool),
        }
    }

    /// Stores bytes for which there is room.
    #[inline]
    pub fn store(&mut self, position: u64, bytes: &[u8]) {
        let index = self.index(position);
        let wrapped = &bytes[copy_slice(bytes, &mut self.bytes[index..])..];
        if !wrapped.is_empty() {
            copy_slice(wrapped, &mut self.bytes);
        }
    }

    /// Like [`store`](Self::store), and returns the bytes, unless they would wrap.
    #[inline(always)]
    pub fn store_unbroken(&mut self, position: u64, [first, second]: [&[u8]; 2]) -> Option<&[u8]> {
        let index = (position - self.origin) as usize & self.capacity().wrapping_sub(1);
        let place = (self.bytes).get_mut(index..index + first.len() + second.len())?;
        let (front, back) = place.split_at_mut(first.len());
        copy_slice(first, front);
        copy_slice(second, back);
        Some(place)
    }

    /// As many of these bytes, from the first, as lie in one piece.
    #[inline]
    pub fn piece(&self, positions: Range<u64>) -> &[u8] {
        let rest = &self.bytes[self.index(positions.start)..];
        &rest[..rest.len().min((positions.end - positions.start) as usize)]
    }

    #[inline]
    fn index(&self, position: u64) -> usize {
        (position - self.origin) as usize & self.capacity().saturating_sub(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_keeps_bytes_that_wrapped() {
        let (mut pool, mut ring) = (RingPool::new(1 << 20), Ring::default());
        let bytes: Vec<u8> = (0..200).collect();
        assert!(ring.reserve(&mut pool, 1000..1000, 200));
        ring.store(1200, &bytes);
        assert_eq!(ring.piece(1200..1400), &bytes[..56]);
        assert!(ring.reserve(&mut pool, 1200..1400, 300));
        assert_eq!(ring.piece(1200..1400), bytes);
    }

    #[test]
    fn a_spent_budget_still_leaves_room_for_one_send() {
        let mut pool = RingPool::new(64 << 10);
        let mut rings: Vec<Ring> = (0..20).map(|_| Ring::default()).collect();
        assert!(rings[0].reserve(&mut pool, 0..0, 32 << 10));
        assert!(!rings[1].reserve(&mut pool, 0..0, 32 << 10));
        for ring in &mut rings[1..] {
            assert!(ring.reserve(&mut pool, 0..0, MAX_HEADER + MAX_INJECT));
        }
        rings.iter_mut().for_each(|ring| ring.release(&mut pool));
        assert_eq!(pool.lent_bytes, 0);
        assert!(pool.spare_bytes <= pool.budget);
    }
}
