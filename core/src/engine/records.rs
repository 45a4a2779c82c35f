//! A table of the caller's operations of one kind, which gives each its [`OpId`].

use core::ops::{Index, IndexMut};

use super::completions::Completions;
use super::entry::Entry;
use super::post::{OpId, Post};
use crate::Result;
use crate::slab::Slab;

/// The tables that hand out tickets. A ticket has its table in the two bits above its index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Receives,
    Outgoing,
    Transfers,
}

const INDEX_BITS: u32 = 30;

impl Owner {
    /// Marks the ticket of a slab as this owner's.
    #[inline(always)]
    pub const fn mark(self, ticket: u64) -> u64 {
        ticket | (self as u64) << INDEX_BITS
    }

    /// The index in `slab` that `ticket` names, if it is this owner's and its entry is still there.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn find<T>(self, slab: &Slab<T>, ticket: u64) -> Option<u32> {
        // Another owner's ticket is left with an index that no slab reaches.
        slab.find(ticket ^ self.mark(0))
    }
}

pub(super) enum Record<T> {
    Pending(T),
    /// It was posted with no queue, and waits for the caller to take it.
    Ended(Entry),
}

/// The record of an operation.
pub(super) trait Operation {
    const OWNER: Owner;

    fn post(&self) -> Post;
    fn post_mut(&mut self) -> &mut Post;
}

pub(super) struct Records<T> {
    slab: Slab<Record<T>>,
    ended: usize,
}

impl<T> Default for Records<T> {
    fn default() -> Self {
        Self {
            slab: Slab::default(),
            ended: 0,
        }
    }
}

impl<T: Operation> Records<T> {
    #[inline(always)]
    pub fn slab(&self) -> &Slab<Record<T>> {
        &self.slab
    }

    /// For threading lists through the records.
    #[inline(always)]
    pub fn slab_mut(&mut self) -> &mut Slab<Record<T>> {
        &mut self.slab
    }

    #[inline(always)]
    pub fn has_pending(&self) -> bool {
        self.slab.len() > self.ended
    }

    pub fn pending_count(&self) -> usize {
        self.slab.len() - self.ended
    }

    /// Records an operation whose queue is ready.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn insert(&mut self, operation: T, completions: &mut Completions) -> Result<u32> {
        let queue = operation.post().queue;
        let index = self.slab.insert(Record::Pending(operation))?;
        completions.promise(queue);
        Ok(index)
    }

    #[inline(always)]
    pub fn id(&self, index: u32) -> OpId {
        OpId(T::OWNER.mark(self.slab.ticket(index)))
    }

    /// The index of the operation that `ticket` names, if it has yet to end.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn find_pending(&self, ticket: u64) -> Option<u32> {
        let index = T::OWNER.find(&self.slab, ticket)?;
        self.get(index).map(|_| index)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn get(&self, index: u32) -> Option<&T> {
        match self.slab.get(index)? {
            Record::Pending(operation) => Some(operation),
            Record::Ended(_) => None,
        }
    }

    /// Ends an operation that is on no list.
    pub fn finish(&mut self, index: u32, post: Post, entry: Entry, completions: &mut Completions) {
        if completions.finish(self.id(index), post, entry) {
            self.keep(index, entry);
        } else {
            self.slab.delete(index);
        }
    }

    /// Puts the entry of an operation in the place of its record, which it returns.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn keep(&mut self, index: u32, entry: Entry) -> Record<T> {
        self.ended += 1;
        core::mem::replace(&mut self.slab[index], Record::Ended(entry))
    }

    /// An id for an operation that ends within its call, which no other has.
    #[inline(always)]
    pub fn spend_id(&mut self) -> Option<OpId> {
        Some(OpId(T::OWNER.mark(self.slab.spend_ticket()?)))
    }

    /// Takes the entry of an operation that has ended with no queue.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn take(&mut self, id: OpId) -> Option<Entry> {
        let index = T::OWNER.find(&self.slab, id.0)?;
        let Record::Ended(entry) = self.slab[index] else {
            return None;
        };
        // An entry owns nothing.
        core::mem::forget(self.slab.remove(index));
        self.ended -= 1;
        Some(entry)
    }

    /// The pending operations, with their indices.
    pub fn pending(&self) -> impl Iterator<Item = (u32, &T)> {
        self.slab.iter().filter_map(|(index, record)| match record {
            Record::Pending(operation) => Some((index, operation)),
            Record::Ended(_) => None,
        })
    }

    /// The entries that wait to be taken.
    pub fn ended(&self) -> impl Iterator<Item = &Entry> {
        self.slab.iter().filter_map(|(_, record)| match record {
            Record::Pending(_) => None,
            Record::Ended(entry) => Some(entry),
        })
    }

    /// Gives back the memory of a burst.
    pub fn trim(&mut self) {
        if self.slab.is_oversized() {
            self.slab.trim();
        }
    }
}

/// For an operation that we know to be pending, since it is on a list of ours.
impl<T: Operation> Index<u32> for Records<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: u32) -> &T {
        self.get(index).expect("a pending operation")
    }
}

impl<T: Operation> IndexMut<u32> for Records<T> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn index_mut(&mut self, index: u32) -> &mut T {
        match self.slab.get_mut(index) {
            Some(Record::Pending(operation)) => operation,
            _ => panic!("a pending operation"),
        }
    }
}
