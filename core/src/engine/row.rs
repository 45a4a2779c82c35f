//! The entries of one completion queue.
//!
//! They lie in a row, which starts again from its first slot whenever it has been read to its end.
//! So a caller that keeps up uses the same few cache lines, and reads its entries as one slice.

use alloc::vec::Vec;

use super::entry::{Entry, NAMELESS};
use super::post::OpId;
use crate::Result;
use crate::memory::try_vec;
use crate::slab::is_oversized;

const FEWEST_SLOTS: usize = 8;

/// `head <= tail <= end <= slots.len()` while it is open. One that is not has no slots.
#[derive(Default)]
pub(super) struct Ring {
    slots: Vec<(OpId, Entry)>,
    head: usize,
    tail: usize,
    /// The slots from `tail` to here are promised to pending operations.
    end: usize,
    is_open: bool,
}

impl Ring {
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn open(&mut self) {
        self.is_open = true;
    }

    /// Drops the entries. The promises stay, until their operations have ended.
    pub fn close(&mut self) {
        *self = Self {
            end: self.pending(),
            ..Self::default()
        };
    }

    pub fn pending(&self) -> usize {
        self.end - self.tail
    }

    /// Its entries, and the pending operations that may add one.
    pub fn promised(&self) -> usize {
        self.end - self.head
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.end < self.slots.len()
    }

    pub fn make_room(&mut self) -> Result<()> {
        if self.has_room() {
            return Ok(());
        }
        if self.promised() < self.slots.len() / 2 {
            self.slots.copy_within(self.head..self.tail, 0);
            self.rewind();
            return Ok(());
        }
        self.move_to(2 * self.slots.len())
    }

    #[inline(always)]
    pub fn try_promise(&mut self) -> bool {
        let has_room = self.has_room();
        if has_room {
            self.promise();
        }
        has_room
    }

    #[inline(always)]
    pub fn promise(&mut self) {
        self.end += 1;
    }

    #[inline(always)]
    pub fn withdraw(&mut self) {
        self.end -= 1;
    }

    /// Whether an operation that has a promise can [`push`](Self::push), which is while it is open.
    #[inline(always)]
    pub fn takes_entry(&self) -> bool {
        self.tail < self.slots.len()
    }

    /// Fills a slot that was promised.
    #[inline(always)]
    pub fn push(&mut self, id: OpId, entry: Entry) {
        let tail = self.tail;
        self.tail = tail + 1;
        self.slots[tail] = (id, entry);
    }

    #[inline(always)]
    pub fn unread(&self) -> &[(OpId, Entry)] {
        self.slots.get(self.head..self.tail).unwrap_or_default()
    }

    /// Drops the oldest `count` entries.
    #[inline(always)]
    pub fn advance(&mut self, count: usize) {
        self.head += count;
        if self.head == self.tail {
            self.rewind();
        }
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<(OpId, Entry)> {
        if self.head == self.tail {
            return None;
        }
        let first = *self.slots.get(self.head)?;
        self.advance(1);
        Some(first)
    }

    /// Takes out the entry of one operation. The older ones move up.
    pub fn take(&mut self, id: OpId) -> Option<Entry> {
        let place = self.head + self.unread().iter().position(|it| it.0 == id)?;
        let (_, entry) = self.slots[place];
        self.slots.copy_within(self.head..place, self.head + 1);
        self.advance(1);
        Some(entry)
    }

    pub fn is_oversized(&self) -> bool {
        is_oversized(self.promised(), self.slots.len())
    }

    /// Gives back the memory of a burst, if there is some for the smaller row.
    pub fn trim(&mut self) {
        if self.is_oversized() {
            let _ = self.move_to(2 * self.promised());
        }
    }

    /// For when the entries have been moved to the first slots.
    #[inline(always)]
    fn rewind(&mut self) {
        let head = core::mem::take(&mut self.head);
        self.tail -= head;
        self.end -= head;
    }

    #[cold]
    fn move_to(&mut self, slots: usize) -> Result<()> {
        let mut slots = try_vec((NAMELESS, Entry::BLANK), slots.max(FEWEST_SLOTS))?;
        slots[..self.unread().len()].copy_from_slice(self.unread());
        self.slots = slots;
        self.rewind();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_always_lags_gets_its_entries_in_order_from_bounded_memory() {
        let mut ring = Ring::default();
        ring.open();
        for id in 0..10_000 {
            ring.make_room().unwrap();
            assert!(ring.try_promise());
            ring.push(OpId(id), Entry::BLANK);
            if id >= 5 {
                assert_eq!(ring.pop().unwrap().0, OpId(id - 5));
            }
        }
        assert_eq!(
            (ring.slots.len(), ring.promised(), ring.pending()),
            (16, 5, 0)
        );
    }
}
