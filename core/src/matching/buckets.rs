//! A hash table from a pattern to the queue of entries that have it.
//!
//! Its links lie apart from the entries, since one message is in a table for each shape.

use alloc::vec::Vec;

use super::pattern::{Pattern, RUN_BITS, count_step};
use crate::Result;
use crate::memory::try_vec;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Links {
    hash: u32,
    /// The entries with one pattern form a circle, from the oldest to the newest.
    older: u32,
    newer: u32,
    /// For the oldest of them: the oldest of the next pattern in the same place.
    sibling: u32,
}

/// Entries are slab indices. Their patterns stay with the owner, who lends them through `of`.
#[derive(Default)]
pub(super) struct Buckets {
    /// A power of two of them, at most a quarter in use.
    places: Vec<u32>,
    links: Vec<Links>,
    patterns: usize,
}

impl Buckets {
    /// The oldest entry with this pattern.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn first(&self, pattern: &Pattern, of: impl Fn(u32) -> Pattern) -> Option<u32> {
        if self.patterns == 0 {
            return None;
        }
        let hash = pattern.hash();
        self.chain(hash)
            .find(|&entry| self.links[entry as usize].hash == hash && of(entry) == *pattern)
    }

    /// Adds an entry that is newer than all the others.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn push(&mut self, entry: u32, of: impl Fn(u32) -> Pattern) -> Result<()> {
        if entry as usize >= self.links.len() || 4 * self.patterns >= self.places.len() {
            self.make_room(entry)?;
        }
        let pattern = of(entry);
        let hash = pattern.hash();
        let same = |&other: &u32| self.links[other as usize].hash == hash && of(other) == pattern;
        let mut links = Links {
            hash,
            older: entry,
            newer: entry,
            sibling: NONE,
        };
        let oldest = self.chain(hash).find(same);
        if let Some(oldest) = oldest {
            let newest = core::mem::replace(&mut self.links[oldest as usize].older, entry);
            self.links[newest as usize].newer = entry;
            (links.older, links.newer) = (newest, oldest);
        } else {
            let place = self.place(hash);
            links.sibling = core::mem::replace(&mut self.places[place], entry);
            self.patterns += 1;
        }
        self.links[entry as usize] = links;
        Ok(())
    }

    /// Removes an entry that was pushed.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub fn remove(&mut self, entry: u32) {
        let links = self.links[entry as usize];
        let mut heir = links.sibling;
        if links.newer == entry {
            self.patterns -= 1;
        } else {
            self.links[links.older as usize].newer = links.newer;
            self.links[links.newer as usize].older = links.older;
            if !self.chain(links.hash).any(|oldest| oldest == entry) {
                return;
            }
            self.links[links.newer as usize].sibling = links.sibling;
            heir = links.newer;
        }
        let place = self.place(links.hash);
        let before = self.chain(links.hash).take_while(|&at| at != entry).last();
        match before {
            Some(before) => self.links[before as usize].sibling = heir,
            None => self.places[place] = heir,
        }
    }

    #[inline(always)]
    fn place(&self, hash: u32) -> usize {
        hash as usize & (self.places.len() - 1)
    }

    /// The oldest entry of each pattern that shares a place with `hash`.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn chain(&self, hash: u32) -> impl Iterator<Item = u32> {
        let some = |entry: u32| (entry != NONE).then_some(entry);
        core::iter::successors(some(self.places[self.place(hash)]), move |&entry| {
            count_step();
            some(self.links[entry as usize].sibling)
        })
    }

    #[cold]
    fn make_room(&mut self, entry: u32) -> Result<()> {
        if let Some(missing) = (entry as usize + 1).checked_sub(self.links.len()) {
            self.links.try_reserve(missing)?;
            self.links.resize(entry as usize + 1, Links::default());
        }
        if 4 * self.patterns < self.places.len() {
            return Ok(());
        }
        let larger = try_vec(NONE, (2 * self.places.len()).max(1 << RUN_BITS))?;
        for mut entry in core::mem::replace(&mut self.places, larger) {
            while let Some(&Links { hash, sibling, .. }) = self.links.get(entry as usize) {
                let place = self.place(hash);
                self.links[entry as usize].sibling =
                    core::mem::replace(&mut self.places[place], entry);
                entry = sibling;
            }
        }
        Ok(())
    }
}
