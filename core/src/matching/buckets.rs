//! A hash table from a pattern to the queue of entries that have it.

use alloc::vec::Vec;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::Pattern;
use crate::Result;
use crate::hash::{fold, widen};

const NONE: u32 = u32::MAX;

struct Bucket {
    hash: u32,
    head: u32,
    tail: u32,
}

#[derive(Clone, Copy)]
struct Links {
    previous: u32,
    next: u32,
}

/// Entries are slab indices. Their patterns stay with the owner, who lends them through `of`.
#[derive(Default)]
pub(super) struct Buckets {
    table: HashTable<Bucket>,
    links: Vec<Links>,
}

fn hash(pattern: &Pattern) -> u32 {
    #[cfg(test)]
    super::tests::count_step();
    let high = (pattern.key >> 64) as u64 ^ (pattern.mask as u64).rotate_left(17);
    fold(fold(pattern.key as u64, high), pattern.source.0.into()) as u32
}

impl Buckets {
    /// The oldest entry with this pattern.
    #[inline]
    pub fn first(&self, pattern: &Pattern, of: impl Fn(u32) -> Pattern) -> Option<u32> {
        if self.table.is_empty() {
            return None;
        }
        let hash = hash(pattern);
        let same = |bucket: &Bucket| bucket.hash == hash && of(bucket.head) == *pattern;
        Some(self.table.find(widen(hash), same)?.head)
    }

    /// Adds an entry that is newer than all the others.
    #[inline]
    pub fn push(&mut self, entry: u32, of: impl Fn(u32) -> Pattern) -> Result<()> {
        let rehash = |bucket: &Bucket| widen(bucket.hash);
        let mut links = Links {
            previous: NONE,
            next: NONE,
        };
        self.table.try_reserve(1, rehash)?;
        if let Some(missing @ 1..) = (entry as usize + 1).checked_sub(self.links.len()) {
            self.links.try_reserve(missing)?;
            self.links.resize(entry as usize + 1, links);
        }
        let pattern = of(entry);
        let hash = hash(&pattern);
        let same = |bucket: &Bucket| bucket.hash == hash && of(bucket.head) == pattern;
        match self.table.entry(widen(hash), same, rehash) {
            Entry::Occupied(mut bucket) => {
                links.previous = core::mem::replace(&mut bucket.get_mut().tail, entry);
                self.links[links.previous as usize].next = entry;
            }
            Entry::Vacant(place) => drop(place.insert(Bucket {
                hash,
                head: entry,
                tail: entry,
            })),
        }
        self.links[entry as usize] = links;
        Ok(())
    }

    /// Removes an entry that was pushed with `pattern`.
    #[inline]
    pub fn remove(&mut self, entry: u32, pattern: &Pattern) {
        let Links { previous, next } = self.links[entry as usize];
        if let Some(links) = self.links.get_mut(previous as usize) {
            links.next = next;
        }
        if let Some(links) = self.links.get_mut(next as usize) {
            links.previous = previous;
        }
        let ends_here = |bucket: &Bucket| bucket.head == entry || bucket.tail == entry;
        if (previous == NONE || next == NONE)
            && let Ok(mut bucket) = self.table.find_entry(widen(hash(pattern)), ends_here)
        {
            match (previous, next) {
                (NONE, NONE) => drop(bucket.remove()),
                (NONE, _) => bucket.get_mut().head = next,
                _ => bucket.get_mut().tail = previous,
            }
        }
    }
}
