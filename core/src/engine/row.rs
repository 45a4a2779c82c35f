//! The entries of completion queues.
//!
//! Those of one queue lie in a row, which starts again from its first slot whenever it has been read to its end.
//! So a caller that keeps up uses the same few cache lines, and reads its entries as one slice.

use alloc::vec::Vec;

use super::entry::{Entry, NAMELESS};
use super::post::{OpId, Queue};
use crate::memory::{HAS_ROOM_FOR_CODE, try_push, try_vec};
use crate::slab::{growth, is_oversized};
use crate::{Result, error};

const FEWEST_SLOTS: usize = 8;

/// `head <= tail <= end <= slots.len()` while it is open. One that is not has no slots.
#[derive(Default)]
pub(super) struct Row {
    slots: Vec<(OpId, Entry)>,
    head: usize,
    tail: usize,
    /// The slots from `tail` to here are promised to pending operations.
    end: usize,
    is_open: bool,
}

impl Row {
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
        if self.head > self.slots.len() / 8 {
            self.slots.copy_within(self.head..self.tail, 0);
            self.rewind();
            return Ok(());
        }
        let more = growth(self.slots.len()).max(FEWEST_SLOTS);
        self.slots.try_reserve_exact(more)?;
        self.slots
            .resize(self.slots.len() + more, (NAMELESS, Entry::BLANK));
        Ok(())
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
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
    pub fn withdraw(&mut self, promises: usize) {
        self.end -= promises;
    }

    /// Whether an operation that has a promise can [`push`](Self::push), which is while it is open.
    #[inline(always)]
    pub fn takes_entry(&self) -> bool {
        self.tail < self.slots.len()
    }

    /// Fills a slot that was promised.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn push(&mut self, id: OpId, entry: Entry) {
        let tail = self.tail;
        self.tail = tail + 1;
        self.slots[tail] = (id, entry);
    }

    #[inline(always)]
    pub fn unread(&self) -> &[(OpId, Entry)] {
        self.slots.get(self.head..self.tail).unwrap_or_default()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// Drops the oldest `count` entries.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn advance(&mut self, count: usize) {
        self.head += count;
        if self.head == self.tail {
            self.rewind();
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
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
    #[cfg_attr(not(target_os = "none"), inline(always))]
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

/// The rows of all queues, by number. Those of `KEEP` and `NONE` never open.
pub(super) struct Rows {
    /// That of the first queue to be opened. Most callers have no other, so it is not behind a pointer.
    usual: Row,
    /// Its place here is unused, except in an image.
    others: Vec<Row>,
}

impl Rows {
    pub fn new() -> Result<Self> {
        let (usual, mut others) = (Row::default(), Vec::new());
        others.try_reserve(Queue::BUILT_IN + 1)?;
        others.resize_with(Queue::BUILT_IN + 1, Row::default);
        others[usize::from(Queue::REMOTE.0)].open();
        Ok(Self { usual, others })
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn get(&self, queue: Queue) -> Option<&Row> {
        match usize::from(queue.0) {
            Queue::BUILT_IN if HAS_ROOM_FOR_CODE => Some(&self.usual),
            place => self.others.get(place),
        }
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn get_mut(&mut self, queue: Queue) -> Option<&mut Row> {
        match usize::from(queue.0) {
            Queue::BUILT_IN if HAS_ROOM_FOR_CODE => Some(&mut self.usual),
            place => self.others.get_mut(place),
        }
    }

    /// [`Row::try_promise`], which a queue that lists nothing always keeps.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn try_promise(&mut self, queue: Queue) -> bool {
        if HAS_ROOM_FOR_CODE && queue == Queue::FIRST {
            return self.usual.try_promise();
        }
        !queue.is_listed() || self.get_mut(queue).is_some_and(Row::try_promise)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Row> {
        self.others.iter().chain([&self.usual])
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Row> {
        self.others.iter_mut().chain([&mut self.usual])
    }

    /// A number is used again only when the last operation of its old queue has ended.
    pub fn open(&mut self) -> Result<Queue> {
        let is_free = |row: &Row| !row.is_open() && row.pending() == 0;
        let mut queues = (Queue::BUILT_IN as u16..=u16::MAX).map(Queue);
        let queue = queues.find(|queue| self.get(*queue).is_none_or(is_free));
        let queue =
            queue.ok_or_else(|| error!(Exhausted, "an endpoint has at most 65,533 queues"))?;
        if self.get(queue).is_none() {
            try_push(&mut self.others, Row::default())?;
        }
        self.get_mut(queue).into_iter().for_each(Row::open);
        Ok(queue)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_always_lags_gets_its_entries_in_order_from_bounded_memory() {
        let mut row = Row::default();
        row.open();
        for id in 0..10_000 {
            row.make_room().unwrap();
            assert!(row.try_promise());
            row.push(OpId(id), Entry::BLANK);
            if id >= 5 {
                assert_eq!(row.pop().unwrap().0, OpId(id - 5));
            }
        }
        assert_eq!((row.slots.len(), row.promised(), row.pending()), (8, 5, 0));
    }
}
