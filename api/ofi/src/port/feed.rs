//! What one port has for one completion queue.

use std::collections::VecDeque;

use tagwire::raw::Queue;

use super::entry::{Cause, Entry};
use crate::abi::*;

/// Tells completion queues apart.
#[derive(Clone, Copy, PartialEq)]
pub struct QueueId(pub usize);

pub struct Feed {
    pub reader: QueueId,
    pub queue: Queue,
    /// What is read before the engine's queue.
    pub set_aside: SetAside,
}

/// Entries that wait outside the engine: errors, the answers to peeks, and what a search for an
/// error passed over. Errors keep their place in the order, and can also be taken out of turn.
#[derive(Default)]
pub struct SetAside {
    len: usize,
    /// Those from `next` on are unread.
    successes: Vec<Entry>,
    next: usize,
    /// Each with the number of successes that ever came before it.
    errors: VecDeque<(usize, Entry, Cause)>,
    /// How many successes have been taken.
    taken: usize,
}

impl SetAside {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn has_error(&self) -> bool {
        !self.errors.is_empty()
    }

    #[inline(always)]
    pub fn starts_with_error(&self) -> bool {
        self.errors
            .front()
            .is_some_and(|error| error.0 == self.taken)
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.successes.len() < self.successes.capacity()
            && self.errors.len() < self.errors.capacity()
    }

    /// Makes room for one [`push`](Self::push).
    pub fn reserve(&mut self) -> Result {
        if self.successes.len() == self.successes.capacity() {
            self.successes.drain(..std::mem::take(&mut self.next));
            self.successes.try_reserve(self.successes.len() + 1)?;
        }
        Ok(self.errors.try_reserve(1)?)
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry, cause: Option<Cause>) {
        let ahead = self.taken + self.successes.len() - self.next;
        match cause {
            None => self.successes.push(entry),
            Some(cause) => self.errors.push_back((ahead, entry, cause)),
        }
        self.len += 1;
    }

    /// Takes the next entry, unless that is an error.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Entry> {
        if self.starts_with_error() {
            return None;
        }
        let entry = *self.successes.get(self.next)?;
        self.next += 1;
        if self.next == self.successes.len() {
            self.successes.clear();
            self.next = 0;
        }
        self.taken += 1;
        self.len -= 1;
        Some(entry)
    }

    /// Takes the oldest error, wherever it is.
    pub fn pop_error(&mut self) -> Option<(Entry, Cause)> {
        let (_, entry, cause) = self.errors.pop_front()?;
        self.len -= 1;
        Some((entry, cause))
    }

    /// Adds all of `later`, as far as there is memory.
    pub fn append(&mut self, mut later: Self) {
        while self.reserve().is_ok() {
            if let Some(entry) = later.pop() {
                self.push(entry, None);
            } else if let Some((entry, cause)) = later.pop_error() {
                self.push(entry, Some(cause));
            } else {
                break;
            }
        }
    }
}
